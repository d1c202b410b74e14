//! Detecting the format of an XML label file.

use std::path::Path;
use std::sync::Arc;

use checkrail_findings::{Code, Finding};
use roxmltree::{Document, ParsingOptions};

use super::xml_nodes::is_named;
use super::{Format, LabelFile, ReadOptions, cvat, voc};

pub fn read_xml(path: &Arc<Path>, text: &str, _: ReadOptions) -> Option<LabelFile> {
    let options = ParsingOptions { allow_dtd: true, ..ParsingOptions::default() };
    match Document::parse_with_options(text.trim_start(), options) {
        Ok(document) => match document.root_element() {
            root if is_named(&root, "annotation") => Some(voc::read_voc(path, root)),
            root if is_named(&root, "annotations") => Some(cvat::read_cvat(path, root)),
            _ => None,
        },
        Err(cause) => {
            let finding = Finding::error(Code::BadLabelFile, format!("this is not well-formed XML: {cause}"));
            let format = if text.contains("<annotations") { Format::Cvat } else { Format::Voc };
            let file = LabelFile::from_error(path, format, finding.hint("correct it, or save the labels again"));
            Some(if text.contains("<annotation") { file } else { file.into_tentative() })
        }
    }
}
