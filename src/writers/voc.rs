//! Pascal VOC: an XML file for each image, and a list for each split.

use checkrail_detect::structures::Annotation;
use checkrail_engine::{Rect, Size};

use super::dataset::{LabelFiles, LabeledImage, Subsets, create_class_file};
use super::xml::{XML_DECLARATION, escape_xml};

pub(super) fn get_image_path(image: &LabeledImage) -> String {
    format!("JPEGImages/{}", image.get_file_name())
}

fn format_image(image: &LabeledImage, classes: &[String]) -> String {
    let objects = image.objects.iter().map(|&Annotation { rect: Rect { x1, y1, x2, y2 }, class, is_ignored, .. }| {
        format!(
            "  <object>\n    <name>{}</name>\n    <pose>Unspecified</pose>\n    <truncated>0</truncated>\n    <difficult>{}</difficult>\n    \
             <bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox>\n  </object>\n",
            escape_xml(&classes[class]),
            u8::from(is_ignored)
        )
    });
    let Size { width, height } = image.size;
    format!(
        "{XML_DECLARATION}<annotation>\n  <filename>{}</filename>\n  \
         <size><width>{width}</width><height>{height}</height><depth>3</depth></size>\n{}</annotation>\n",
        escape_xml(&image.get_file_name()),
        String::from_iter(objects)
    )
}

/// CVAT and Datumaro need `labelmap.txt`, but it has no escapes and reserves the name `background`.
fn create_label_map(classes: &[String]) -> (String, String) {
    if classes.iter().any(|name| name.contains(':') || name.starts_with('#') || name == "background") {
        return create_class_file(classes);
    }
    ("labelmap.txt".into(), classes.iter().map(|name| format!("{name}:::\n")).collect())
}

pub(super) fn format_dataset(subsets: &Subsets, classes: &[String]) -> LabelFiles {
    let mut files = vec![create_label_map(classes)];
    for (subset, images) in subsets {
        files.push((
            format!("ImageSets/Main/{subset}.txt"),
            images.iter().map(|image| format!("{}\n", image.stem)).collect(),
        ));
        files.extend(
            images.iter().map(|image| (format!("Annotations/{}.xml", image.stem), format_image(image, classes))),
        );
    }
    files
}
