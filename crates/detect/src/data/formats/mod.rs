//! Detecting the format of a label file from its content. A reader reports what the file contains; later stages decide
//! what is used.

mod brush_rle;
mod coco;
mod create_ml;
mod csv_rows;
mod cvat;
mod hugging_face;
mod image_list;
mod json;
mod json_values;
mod label_file;
mod label_map;
mod label_studio;
mod labelme;
mod table;
mod text_rows;
mod tfrecord;
mod via;
mod voc;
mod xml;
mod xml_nodes;

use std::path::Path;
use std::sync::Arc;

use checkrail_findings::{DecodedText, Finding, lowercase_extension};
pub use coco::parse_coco_segmentation;
pub use label_file::{DeclaredClass, LabelFile, ReadOptions};
pub use label_map::{LabelMap, apply_label_maps, read_label_map, read_label_map_names};
pub use table::read_open_images_names;
pub use tfrecord::read_tfrecord;

pub use super::format::Format;

/// The limit on an XML or text label file.
const MAX_TEXT_BYTES: u64 = 2 << 30;
/// A longer table or text file is read whole only if this much of it holds labels.
const SNIFF_BYTES: u64 = 256 << 10;

/// Parses the text of the file at a path; `None` means that it is not a label file.
type TextReader = fn(&Arc<Path>, &str, ReadOptions) -> Option<LabelFile>;

fn read_delimited(path: &Arc<Path>, text: &str, options: ReadOptions) -> Option<LabelFile> {
    table::read_table(path, text, options).or_else(|| image_list::read_image_list(path, text))
}

fn read_plain_text(path: &Arc<Path>, text: &str, options: ReadOptions) -> Option<LabelFile> {
    // Most text files in a dataset are YOLO labels, which contain no letters.
    let has_letters = text.bytes().any(|byte| byte.is_ascii_alphabetic());
    let table = has_letters.then(|| read_delimited(path, text, options)).flatten();
    table.or_else(|| Some(text_rows::read_text_rows(path, text, options)))
}

/// Reads the file at `path`, or returns `None` if it is not a label file. `is_explicit` means that the user named this
/// file, so that any extension is accepted.
pub fn read_label_file(path: &Path, is_explicit: bool, options: ReadOptions) -> Option<LabelFile> {
    let (format, read): (Format, TextReader) = match &*lowercase_extension(path) {
        "xml" => (Format::Voc, xml::read_xml),
        "json" => (Format::LabelMe, json::read_json),
        "jsonl" => (Format::HuggingFace, hugging_face::read_metadata),
        "txt" => (Format::Yolo, read_plain_text),
        "csv" | "tsv" => (Format::Table, read_delimited),
        _ if tfrecord::is_tfrecord(path, is_explicit) => return Some(read_tfrecord(&path.into())),
        _ if is_explicit => (Format::Table, read_delimited),
        _ => return None,
    };
    let path: &Arc<Path> = &path.into();
    let is_line_based = !matches!(format, Format::Voc | Format::LabelMe);
    let decode = |max_bytes| options.encoding.decode_file(path, max_bytes);
    let mut decoded = decode(SNIFF_BYTES);
    if let Ok(DecodedText { text, .. }) = &decoded
        && let Some(size) = (text.len() as u64 > SNIFF_BYTES / 4).then(|| path.metadata().map_or(0, |file| file.len()))
        && size > SNIFF_BYTES
    {
        if is_line_based {
            let whole_lines = text.rsplit_once('\n').map_or(&**text, |(lines, _)| lines);
            let sniffed = read(path, whole_lines, options);
            if sniffed.as_ref().is_none_or(LabelFile::is_tentative) && format != Format::HuggingFace {
                return sniffed;
            }
        }
        decoded = match size {
            ..=MAX_TEXT_BYTES => decode(u64::MAX),
            _ if format == Format::LabelMe => decode(u64::MAX),
            _ => Err(Finding::cannot_read(path, "it is larger than 2 GiB").hint("split it into several files")),
        };
    }
    let DecodedText { text, error } = match decoded {
        Ok(decoded) => decoded,
        Err(finding) => return Some(LabelFile::from_error(path, format, finding).into_tentative()),
    };
    // Without its NULs, UTF-16 that lacks a byte order mark is still recognized, and so gets its error.
    let text = if error.is_some() { text.replace('\0', "") } else { text };
    let mut file = read(path, &text, options)?;
    if error.is_some() && !file.is_tentative() {
        file.error = error;
    }
    Some(file)
}
