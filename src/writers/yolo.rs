//! YOLO label files, and their `classes.txt` or `data.yaml`.

use std::collections::HashSet;
use std::fmt::Write as _;
use std::path::{Path, PathBuf};

use checkrail_detect::Instance;
use checkrail_detect::structures::Annotation;
use checkrail_engine::{Rect, Size};
use checkrail_findings::{Code, DirectoryScan, Finding, Result, lowercase_extension, parent_directory, read_text};

use super::dataset::{DEFAULT_SUBSET, LabelFiles, Subsets, format_class_yaml};

/// Returns the label file for the `detections` in an image of `image_size`. Each line has the class index and the box's
/// center x, center y, width and height, or the vertices of a mask's polygon, normalized to the image's size.
pub fn format_yolo_labels(detections: &[Instance], image_size: Size) -> String {
    let has_outlines = detections.iter().any(|detection| detection.mask.is_some());
    format_objects(&Vec::from_iter(detections.iter().map(Annotation::from)), image_size, has_outlines)
}

/// Ultralytics reads labels either as boxes or as polygons, so with `has_outlines` a box is written as its corners.
fn format_objects(objects: &[Annotation], image_size: Size, has_outlines: bool) -> String {
    let Size { width, height } = image_size.to_f32();
    objects.iter().fold(String::new(), |mut text, Annotation { rect, class, segmentation, .. }| {
        let Rect { x1, y1, x2, y2 } = *rect;
        let pairs = match segmentation {
            Some(segmentation) => segmentation.to_polygon(image_size),
            None if has_outlines => vec![[x1, y1], [x2, y1], [x2, y2], [x1, y2]],
            None => vec![rect.center(), rect.size().into()],
        };
        let normalized_pairs =
            pairs.iter().map(|[x, y]| [x / width, y / height].map(|fraction| fraction.clamp(0.0, 1.0)));
        let numbers: String = normalized_pairs.map(|[x, y]| format!(" {x:.6} {y:.6}")).collect();
        let _ = writeln!(text, "{class}{numbers}");
        text
    })
}

/// Ultralytics requires the keys `train` and `val`, so a split that is absent is replaced by one that exists.
pub(super) fn format_dataset(subsets: &Subsets, classes: &[String]) -> LabelFiles {
    let has_outlines =
        subsets.values().flatten().flat_map(|image| &image.objects).any(|object| object.segmentation.is_some());
    let splits: [(&str, &[&str]); 3] = [
        ("train", &["train", DEFAULT_SUBSET]),
        ("val", &["val", "test", "train", DEFAULT_SUBSET]),
        ("test", &["test"]),
    ];
    let entries = splits.iter().filter_map(|(key, names)| {
        Some(format!("{key}: images/{}\n", names.iter().find(|name| subsets.contains_key(*name))?))
    });
    let mut files = vec![("data.yaml".into(), String::from_iter(entries) + &format_class_yaml(classes))];
    files.extend(subsets.values().flatten().map(|image| {
        (
            format!("labels/{}/{}.txt", image.get_subset(), image.stem),
            format_objects(&image.objects, image.size, has_outlines),
        )
    }));
    files
}

/// Returns the content of `classes.txt`: exactly one line for each of `classes`, even if a name has line breaks.
pub fn format_yolo_class_list(classes: &[String]) -> String {
    let is_line_break = |character: char| character.is_control() || matches!(character, '\u{2028}' | '\u{2029}');
    let format_name = |name: &String| {
        let parts = name.split(is_line_break).map(str::trim).filter(|part| !part.is_empty());
        parts.collect::<Vec<_>>().join(" ") + "\n"
    };
    classes.iter().map(format_name).collect()
}

/// Fails if writing `content` to the class list at `path` would change the meaning of the class indices in a label file
/// that is not among `rewritten_files`.
pub fn check_yolo_class_list(path: &Path, content: &str, rewritten_files: &HashSet<&PathBuf>) -> Result<()> {
    if !read_text(path).is_ok_and(|old_content| !content.starts_with(&old_content)) {
        return Ok(());
    }
    let files = DirectoryScan::non_recursive(parent_directory(path)).files;
    let is_retained =
        |file: &&PathBuf| lowercase_extension(file) == "txt" && *file != path && !rewritten_files.contains(file);
    let Some(label_file) = files.iter().find(is_retained) else { return Ok(()) };
    let message = format!("this lists other classes than the model has, and {} refers to them", label_file.display());
    Err(Finding::error(Code::CannotWrite, message).file(path).hint("give --yolo another directory, or --overwrite"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_class_name_with_line_breaks_takes_one_line() {
        let classes = ["traffic\r\n  light", "a\u{2028}b", "zebra"].map(String::from);
        assert_eq!(super::format_yolo_class_list(&classes), "traffic light\na b\nzebra\n");
    }
}
