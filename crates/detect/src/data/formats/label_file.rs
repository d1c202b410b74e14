//! The input and the result of a label file reader.

use std::path::Path;
use std::sync::Arc;

use checkrail_findings::{Code, Encoding, Finding, Level};

use crate::data::format::Format;
use crate::data::record::ImageRecord;

/// The settings that readers need in addition to a file's content.
#[derive(Clone, Copy, Default)]
pub struct ReadOptions<'a> {
    pub encoding: Encoding,
    /// The number of values after the box in a YOLO pose row, from `kpt_shape`.
    pub keypoint_value_count: Option<usize>,
    /// The CSV column or VIA attribute that holds the class.
    pub class_field: Option<&'a str>,
}

/// A class that a label file lists, whether or not it has objects.
#[derive(Clone, Debug, PartialEq)]
pub struct DeclaredClass {
    pub id: i64,
    pub name: String,
}

/// The parsed content of one label file.
pub struct LabelFile {
    pub path: Arc<Path>,
    pub format: Format,
    pub records: Vec<ImageRecord>,
    pub classes: Vec<DeclaredClass>,
    /// Notes, and objects that belong to no image.
    pub findings: Vec<Finding>,
    /// Entries that cannot be read, each as the number of images that it covers and a finding.
    pub skipped_entries: Vec<(usize, Finding)>,
    /// An error that affects an unknown part of the file.
    pub error: Option<Finding>,
    /// Its boxes have confidence scores, so a model may have written it.
    pub has_scores: bool,
}

impl LabelFile {
    pub fn new(path: &Arc<Path>, format: Format, records: Vec<ImageRecord>) -> Self {
        Self {
            path: path.clone(),
            format,
            records,
            classes: Vec::new(),
            findings: Vec::new(),
            skipped_entries: Vec::new(),
            error: None,
            has_scores: false,
        }
    }

    pub(super) fn from_record(record: ImageRecord) -> Self {
        Self::new(&record.file.clone(), record.format, vec![record])
    }

    /// In a per-image format, `finding` skips one image. In the others it fails the whole file.
    pub(super) fn from_error(path: &Arc<Path>, format: Format, finding: Finding) -> Self {
        let finding = Finding { code: Code::BadLabelFile, level: Level::Error, ..finding.file(path) };
        if format.has_file_per_image() {
            return Self::from_record(ImageRecord {
                error: Some(finding.into()),
                ..ImageRecord::for_sidecar_file(path, format, "")
            });
        }
        Self { error: Some(finding), ..Self::new(path, format, Vec::new()) }
    }

    /// Sets [`ImageRecord::is_tentative`] on every record.
    pub(super) fn into_tentative(mut self) -> Self {
        self.records.iter_mut().for_each(|record| record.is_tentative = true);
        self
    }

    /// Whether it may not be a label file at all: it counts as one only if an image has its name.
    pub fn is_tentative(&self) -> bool {
        !self.records.is_empty() && self.records.iter().all(|record| record.is_tentative)
    }

    pub(super) fn add_note(&mut self, code: Code, message: impl std::fmt::Display, hint: &str) {
        self.findings.push(Finding::note(code, message).file(&self.path).hint(hint));
    }
}
