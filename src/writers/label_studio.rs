//! Label Studio's tasks, with a file for each split, and the labeling configuration that they refer to.

use checkrail_engine::Size;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use super::dataset::{LabelFiles, LabeledImage, Subsets, create_class_file};
use super::xml::escape_xml;

const ESCAPED_IN_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

/// Coordinates are percentages of the image's sides.
fn create_task(image: &LabeledImage, classes: &[String]) -> Value {
    let Size { width, height } = image.size;
    let to_percentages = |[x, y]: [f32; 2]| [100.0 * f64::from(x) / width as f64, 100.0 * f64::from(y) / height as f64];
    let regions = image.objects.iter().enumerate().map(|(index, object)| {
        let labels = [&classes[object.class]];
        let (control, kind, value) = match &object.segmentation {
            Some(segmentation) => {
                let points = Vec::from_iter(segmentation.to_polygon(image.size).into_iter().map(to_percentages));
                ("outline", "polygonlabels", json!({"points": points, "closed": true, "polygonlabels": labels}))
            }
            None => {
                let [[x, y], [width, height]] =
                    [[object.rect.x1, object.rect.y1], object.rect.size().into()].map(to_percentages);
                (
                    "label",
                    "rectanglelabels",
                    json!({"x": x, "y": y, "width": width, "height": height, "rotation": 0, "rectanglelabels": labels}),
                )
            }
        };
        let mut region = json!({
            "id": format!("region{index}"), "type": kind, "from_name": control, "to_name": "image",
            "original_width": width, "original_height": height, "image_rotation": 0, "value": value,
        });
        if let Some(scores) = &image.scores {
            region["score"] = scores[index].into();
        }
        region
    });
    let regions = Vec::from_iter(regions);
    let data = json!({"image": format!("/data/local-files/?d={}", utf8_percent_encode(&image.get_relative_path(), ESCAPED_IN_PATH))});
    match image.scores {
        Some(_) => json!({"data": data, "predictions": [{"model_version": "checkrail", "result": regions}]}),
        None => json!({"data": data, "annotations": [{"result": regions}]}),
    }
}

fn format_configuration(classes: &[String], has_outlines: bool) -> String {
    let labels = String::from_iter(classes.iter().map(|name| format!("    <Label value=\"{}\"/>\n", escape_xml(name))));
    let format_control =
        |tag: &str, name: &str| format!("  <{tag} name=\"{name}\" toName=\"image\">\n{labels}  </{tag}>\n");
    let polygon_control = if has_outlines { format_control("PolygonLabels", "outline") } else { String::new() };
    format!(
        "<View>\n  <Image name=\"image\" value=\"$image\"/>\n{}{polygon_control}</View>\n",
        format_control("RectangleLabels", "label")
    )
}

pub(super) fn format_dataset(subsets: &Subsets, classes: &[String]) -> LabelFiles {
    let has_outlines =
        subsets.values().flatten().flat_map(|image| &image.objects).any(|object| object.segmentation.is_some());
    let mut files =
        vec![create_class_file(classes), ("label_config.xml".into(), format_configuration(classes, has_outlines))];
    files.extend(subsets.iter().map(|(subset, images)| {
        (format!("{subset}.json"), Value::from_iter(images.iter().map(|image| create_task(image, classes))).to_string())
    }));
    files
}
