//! Create ML: one JSON list, with each box as its center and size.

use std::path::Path;
use std::sync::Arc;

use checkrail_findings::{Code, Finding};
use serde_json::Value;

use super::json_values::{to_number, to_text};
use super::{Format, LabelFile};
use crate::data::BoxFormat;
use crate::data::geometry::{BoxEncoding, Geometry};
use crate::data::record::{ImageRecord, Location, Role};

fn read_entry(path: &Arc<Path>, entry: &Value, entry_number: usize) -> Option<ImageRecord> {
    let name = ["image", "imagefilename", "imageFilename"].iter().find_map(|key| entry[key].as_str())?;
    let objects = ["annotations", "annotation"].iter().find_map(|key| entry[key].as_array())?;
    let mut record = ImageRecord::new(path, Format::CreateMl, name);
    for (object, number) in objects.iter().zip(1..) {
        let numbers = ["x", "y", "width", "height"].map(|key| to_number(&object["coordinates"][key]));
        let geometry = Geometry::from_coordinates(numbers, BoxEncoding::in_pixels(BoxFormat::Cxcywh));
        record.add_annotation(
            Location::Record(entry_number, number),
            &*to_text(&object["label"]),
            geometry,
            Role::Object,
        );
    }
    Some(record)
}

pub fn read_create_ml(path: &Arc<Path>, document: &Value) -> Option<LabelFile> {
    let mut file = LabelFile::new(path, Format::CreateMl, Vec::new());
    for (entry, number) in document.as_array()?.iter().zip(1..) {
        match read_entry(path, entry, number) {
            Some(record) => file.records.push(record),
            None => {
                let finding = Finding::skipped(Code::BadLabelFile, "this entry lacks `image` or `annotations`");
                file.skipped_entries
                    .push((1, finding.file(path).place(format!("record {number}")).hint("correct or remove it")));
            }
        }
    }
    (!file.records.is_empty()).then_some(file)
}
