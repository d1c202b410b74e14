//! The `metadata.jsonl` of a Hugging Face `ImageFolder`: a line for each image, with boxes as `[x, y, width, height]`.

use std::path::Path;
use std::sync::Arc;

use checkrail_engine::Size;
use checkrail_findings::{Code, Finding};
use serde_json::Value;

use super::json_values::{list_items, to_number, to_numbers, to_text};
use super::{Format, LabelFile, ReadOptions};
use crate::data::BoxFormat;
use crate::data::geometry::{BoxEncoding, Geometry};
use crate::data::record::{ClassRef, ImageRecord, Location, Role, is_true};

const CLASS_KEYS: [&str; 6] = ["category", "categories", "category_id", "label", "labels", "class"];

fn find_classes(objects: &Value) -> &Value {
    CLASS_KEYS.iter().find_map(|key| objects.get(key)).unwrap_or(&Value::Null)
}

struct ObjectFields<'a> {
    bbox: &'a Value,
    class: &'a Value,
    is_crowd: &'a Value,
}

/// `objects` is a list of objects, or an object of parallel lists.
fn list_objects(objects: &Value) -> Result<Vec<ObjectFields<'_>>, String> {
    if let Some(objects) = objects.as_array() {
        let fields = objects.iter().map(|object| ObjectFields {
            bbox: &object["bbox"],
            class: find_classes(object),
            is_crowd: &object["iscrowd"],
        });
        return Ok(fields.collect());
    }
    let boxes = ["bbox", "bboxes"].iter().find_map(|key| objects[key].as_array()).ok_or("it has no `objects.bbox`")?;
    let classes = list_items(find_classes(objects));
    if classes.len() != boxes.len() {
        return Err(format!("it has {} boxes and {} categories", boxes.len(), classes.len()));
    }
    let get_fields =
        |index| ObjectFields { bbox: &boxes[index], class: &classes[index], is_crowd: &objects["iscrowd"][index] };
    Ok((0..boxes.len()).map(get_fields).collect())
}

fn read_line(path: &Arc<Path>, line: &str, line_number: usize) -> Result<ImageRecord, String> {
    let entry: Value = serde_json::from_str(line).map_err(|cause| cause.to_string())?;
    let mut record =
        ImageRecord::new(path, Format::HuggingFace, entry["file_name"].as_str().ok_or("it has no `file_name`")?);
    if let [Ok(width), Ok(height)] = ["width", "height"].map(|key| to_number(&entry[key])) {
        record.declared_size = Some(Size::new(width, height));
    }
    match list_objects(&entry["objects"]) {
        Err(cause) => record.add_unreadable_object(Location::Line(line_number), cause),
        Ok(objects) => {
            for (ObjectFields { bbox, class, is_crowd }, number) in objects.into_iter().zip(1..) {
                let encoding = BoxEncoding::in_pixels(BoxFormat::Xywh);
                let geometry = to_numbers(bbox).and_then(|numbers| Geometry::from_slice(&numbers, encoding));
                let class = class.as_i64().map_or_else(|| ClassRef::from(&*to_text(class)), ClassRef::from);
                record.add_annotation(
                    Location::Record(line_number, number),
                    class,
                    geometry,
                    Role::ignored_if(is_true(&to_text(is_crowd))),
                );
            }
        }
    }
    Ok(record)
}

pub fn read_metadata(path: &Arc<Path>, text: &str, _: ReadOptions) -> Option<LabelFile> {
    if !(text.contains("\"file_name\"") && text.contains("\"objects\"")) {
        return None;
    }
    let mut file = LabelFile::new(path, Format::HuggingFace, Vec::new());
    for (line, number) in text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty()) {
        match read_line(path, line, number) {
            Ok(record) => file.records.push(record),
            Err(cause) => {
                let finding =
                    Finding::skipped(Code::BadLabelFile, format!("cannot read this line: {cause}")).file(path);
                file.skipped_entries.push((1, finding.place(Location::Line(number)).hint("correct or remove it")));
            }
        }
    }
    Some(file)
}
