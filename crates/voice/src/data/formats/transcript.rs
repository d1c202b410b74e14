//! The inputs and the outputs of the transcript parsers.

use std::collections::HashSet;
use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

use checkrail_dataset::{Splits, get_file_key};
use checkrail_findings::{Code, Finding};

use crate::audio::{Segment, is_audio};
use crate::data::rules::Rules;
use crate::settings::ReadOptions;

/// A line of a transcript, or a whole file.
#[derive(Clone, Debug)]
pub struct Location {
    pub file: PathBuf,
    /// From 1.
    pub line_number: Option<usize>,
}

impl Location {
    pub fn at_line(file: &Path, line_number: usize) -> Self {
        Self { file: file.into(), line_number: Some(line_number) }
    }

    pub fn locate_finding(&self, finding: Finding) -> Finding {
        finding.file(&self.file).place(self.line_number.map_or(String::new(), |number| format!("line {number}")))
    }
}

impl Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", self.file.display())?;
        self.line_number.map_or(Ok(()), |number| write!(formatter, ", line {number}"))
    }
}

/// What a transcript says about one clip.
pub struct Entry {
    pub location: Location,
    /// The clip's path or id as it is written, with forward slashes. Empty if the line has none.
    pub name: PathBuf,
    pub segment: Segment,
    pub text: String,
    /// `None` if the transcript names no speakers.
    pub speaker: Option<String>,
    /// From a split column.
    pub splits: Splits,
    /// Why the entry cannot be used.
    pub error: Option<Finding>,
}

impl Entry {
    pub fn new(location: Location, name: &str, text: &str) -> Self {
        Self {
            location,
            name: name.trim().replace('\\', "/").into(),
            segment: Segment::default(),
            text: text.into(),
            speaker: None,
            splits: Splits::NONE,
            error: None,
        }
    }

    /// Marks the entry as unusable, unless it already has an error.
    pub fn set_error(&mut self, message: impl Display, hint: &str) {
        let finding = || self.location.locate_finding(Finding::skipped(Code::BadLabelFile, message).hint(hint));
        self.error = self.error.take().or_else(|| Some(finding()));
    }

    /// Sets `splits` from the `value` of a split column.
    pub(super) fn parse_split(&mut self, value: &str) {
        self.splits = Splits::from_name(value).resolve_trainval();
        if self.splits.is_empty() && !value.trim().is_empty() {
            self.set_error(format!("`{value}` is not the name of a split"), "write train, val, dev or test");
        }
    }
}

#[derive(Default)]
pub struct Transcript {
    pub entries: Vec<Entry>,
    /// Findings that do not cause an entry to be skipped.
    pub notes: Vec<Finding>,
    /// An error that makes the whole transcript unusable.
    pub error: Option<Finding>,
}

/// What the parsers need to know besides a file's text.
pub struct ReadContext<'a> {
    pub options: &'a ReadOptions,
    pub rules: Rules,
    /// The [`get_file_key`] of each clip under the data's directory.
    pub clip_keys: HashSet<String>,
}

impl ReadContext<'_> {
    /// Returns whether a clip under the data's directory has this name.
    pub fn has_clip(&self, name: &Path) -> bool {
        self.clip_keys.contains(&get_file_key(name, is_audio))
    }

    /// Returns whether `name` is that of a clip, which may be missing.
    pub fn is_clip_name(&self, name: &Path) -> bool {
        is_audio(name) || self.has_clip(name)
    }
}
