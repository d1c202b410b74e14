//! TFRecord files with the feature keys of the TensorFlow Object Detection API.

use std::fs::File;
use std::io::BufReader;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use checkrail_engine::Size;
use checkrail_findings::{Code, Finding, RecordLocation, lowercase_file_name};

use super::{Format, LabelFile};
use crate::data::geometry::{BoxEncoding, Geometry, RawSegmentation};
use crate::data::mask_file::decode_binary_mask;
use crate::data::record::{ClassRef, ImageRecord, Location, Role};
use crate::data::tf_example::{Example, read_example, read_length};
use crate::data::{BoxFormat, ImageSource};
use crate::structures::InstanceMask;

const MASK_KEY: &str = "image/object/mask";

/// Detects a TFRecord file by its name, or with `is_explicit` (the user named this file) by its content.
pub fn is_tfrecord(path: &Path, is_explicit: bool) -> bool {
    let has_tfrecord_name = [".record", ".tfrec"].iter().any(|suffix| lowercase_file_name(path).contains(suffix));
    has_tfrecord_name || (is_explicit && File::open(path).and_then(|mut file| read_length(&mut file)).is_ok())
}

pub fn read_tfrecord(path: &Arc<Path>) -> LabelFile {
    let (size, mut reader) = match File::open(path).and_then(|opened| Ok((opened.metadata()?.len(), opened))) {
        Ok((size, opened)) => (size, BufReader::new(opened)),
        Err(cause) => return LabelFile::from_error(path, Format::TfRecord, Finding::cannot_read(path, cause)),
    };
    let mut file = LabelFile::new(path, Format::TfRecord, Vec::new());
    let report_corruption = |number: usize, cause: &dyn std::fmt::Display| {
        let finding = Finding::skipped(Code::BadLabelFile, format!("cannot read this record: {cause}")).file(path);
        finding.place(format!("record {number}")).hint("write the file again, uncompressed, and close its writer")
    };
    if size == 0 {
        file.error = Some(report_corruption(1, &"the file is empty"));
    }
    let mut offset = 0;
    let mut number = 0;
    while offset < size {
        number += 1;
        let remaining = size - offset;
        let Some(length) = read_length(&mut reader).ok().filter(|&length| length.saturating_add(16) <= remaining)
        else {
            // Without this length the later records cannot be located, so their number is estimated.
            let finding = report_corruption(
                number,
                &format_args!("the last {remaining} bytes of the file are truncated or corrupt"),
            );
            match offset {
                0 => file.error = Some(finding),
                _ => file
                    .skipped_entries
                    .push(((remaining as f64 / offset as f64 * (number - 1) as f64).ceil() as usize, finding)),
            }
            break;
        };
        match read_example(&mut reader, length) {
            Ok(example) => file.records.push(build_record(path, &example, number, offset + 12..offset + 12 + length)),
            Err(cause) => file.skipped_entries.push((1, report_corruption(number, &cause))),
        }
        offset += length + 16;
    }
    file
}

/// Returns the mask of the object `index` of `object_count`. Masks are PNG files, or one list of floats for an image of
/// `declared_size`.
fn read_mask(example: &Example, index: usize, object_count: usize, declared_size: Size) -> Option<RawSegmentation> {
    let pixel_count = declared_size.width.saturating_mul(declared_size.height);
    let decoded = match (example.get_bytes(MASK_KEY), example.get_floats(MASK_KEY)) {
        ([], []) => return None,
        (files, _) if files.len() == object_count => decode_binary_mask(&files[index]),
        ([], values) if Some(values.len()) == pixel_count.checked_mul(object_count) => {
            let runs = values[index * pixel_count..][..pixel_count]
                .chunk_by(|first, second| (*first > 0.0) == (*second > 0.0));
            let first_gap = (values[index * pixel_count] > 0.0).then_some(0);
            let lengths = Vec::from_iter(first_gap.into_iter().chain(runs.map(|run| run.len() as u64)));
            InstanceMask::from_row_lengths(&lengths, declared_size).map(|mask| (declared_size, mask))
        }
        _ => Err(format!("`{MASK_KEY}` does not hold one mask for each of the {object_count} boxes")),
    };
    Some(decoded.map_or_else(RawSegmentation::Unreadable, |(size, mask)| RawSegmentation::Mask {
        mask,
        image_size: Some(size),
    }))
}

/// `example` is the record `number`, counted from 1, at `byte_range` of the file.
fn build_record(path: &Arc<Path>, example: &Example, number: usize, byte_range: Range<u64>) -> ImageRecord {
    let mut record = ImageRecord::new(path, Format::TfRecord, &example.get_text("image/filename", 0));
    if example.get_bytes("image/encoded").first().is_some_and(|bytes| !bytes.is_empty()) {
        record.source =
            Some(ImageSource { path: path.to_path_buf(), record: Some(RecordLocation { number, byte_range }) });
    }
    record.set_declared_size(
        Size::new("image/width", "image/height").map(|key| example.get_integers(key).first().map(|&side| side as f32)),
    );
    let edges = ["xmin", "ymin", "xmax", "ymax"].map(|edge| example.get_floats(&format!("image/object/bbox/{edge}")));
    let count = edges.iter().map(|edge| edge.len()).max().unwrap_or(0);
    // A list of another length cannot be aligned with the boxes.
    let is_aligned = edges.iter().all(|edge| edge.len() == count);
    let has_texts = example.get_bytes("image/object/class/text").len() == count;
    let ids = Some(example.get_integers("image/object/class/label")).filter(|ids| ids.len() == count);
    let flags = ["difficult", "difficulty", "is_crowd", "group_of"]
        .map(|key| example.get_integers(&format!("image/object/{key}")));
    let declared_size = record.declared_size.unwrap_or_default().map(|side| side as usize);
    for index in 0..count {
        let coordinates = edges.map(|edge| {
            edge.get(index).copied().filter(|_| is_aligned).ok_or("the lists of edges differ in length".into())
        });
        let geometry = Geometry::from_coordinates(coordinates, BoxEncoding::normalized(BoxFormat::Xyxy));
        let text = if has_texts { example.get_text("image/object/class/text", index) } else { String::new() };
        let class = ClassRef { id: ids.map(|ids| ids[index]), ..ClassRef::from(&*text) };
        let role = Role::ignored_if(flags.iter().any(|flags| flags.get(index).is_some_and(|&flag| flag != 0)));
        record.add_annotation(
            Location::Record(number, index + 1),
            class,
            geometry
                .map(|geometry| Geometry { segmentation: read_mask(example, index, count, declared_size), ..geometry }),
            role,
        );
    }
    record
}
