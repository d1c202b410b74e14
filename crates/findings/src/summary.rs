//! The result of checking a data set: counts, splits, the status of each file, and findings.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::{Serialize, Serializer};

use crate::{Code, Finding, Level, Result, escape_control_chars, format_count, group_findings, print_findings};

/// The usable data, summed over all splits.
#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub enum Counts {
    Images { images: usize, boxes: usize, classes: Vec<String> },
    Speech { clips: usize, seconds: f32, symbols: Vec<String> },
}

impl Default for Counts {
    fn default() -> Self {
        Self::Images { images: 0, boxes: 0, classes: Vec::new() }
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let format_list = |names: &[String], max_count: usize, separator: &str| {
            escape_control_chars(&names[..names.len().min(max_count)].join(separator))
                + if names.len() > max_count { " ..." } else { "" }
        };
        match self {
            Self::Images { images, boxes, classes } => {
                let counts =
                    [format_count(*images, "image"), format_count(*boxes, "box"), format_count(classes.len(), "class")];
                write!(formatter, "data    {}: {}", counts.join(", "), format_list(classes, 20, ", "))
            }
            Self::Speech { clips, symbols, .. } => {
                let counts = [format_count(*clips, "clip"), format_count(symbols.len(), "symbol")];
                write!(formatter, "data    {}: {}", counts.join(", "), format_list(symbols, 80, ""))
            }
        }
    }
}

/// The location of one record in a TFRecord file.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RecordLocation {
    /// Counted from 1.
    pub number: usize,
    /// The offsets in the file of its `tf.train.Example`, without the length and the checksums.
    pub byte_range: Range<u64>,
}

/// A finding that a report can draw on its image.
#[derive(Clone, Debug)]
pub struct FindingPreview {
    pub finding: Finding,
    pub image: PathBuf,
    /// Set for an image inside a TFRecord file.
    pub record: Option<RecordLocation>,
    /// The pixel value of white, for a 16-bit image.
    pub white_level: u16,
    /// The box that the finding is about, in pixels of the image after its EXIF orientation is applied.
    pub xyxy: Option<[f32; 4]>,
}

/// The names of the samples in each split of a run.
#[derive(Clone, Debug, Default, Serialize)]
pub struct SplitMembers {
    pub train: Vec<String>,
    pub val: Vec<String>,
    pub test: Vec<String>,
}

fn serialize_split_counts<S: Serializer>(splits: &SplitMembers, serializer: S) -> std::result::Result<S::Ok, S::Error> {
    serializer.collect_map([("train", splits.train.len()), ("val", splits.val.len()), ("test", splits.test.len())])
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct FileNote {
    pub file: String,
    pub reason: String,
}

/// The status of every file under the data's directory.
#[derive(Clone, Debug, Default, Serialize)]
pub struct FileReport {
    pub used: usize,
    /// Files that belong to the data, but are invalid.
    pub skipped: Vec<FileNote>,
    /// Files that do not belong to the data. An entry for a directory covers its contents.
    pub excluded: Vec<FileNote>,
}

impl FileReport {
    pub fn add_skipped(&mut self, file: &Path, reason: &str) {
        self.skipped.push(FileNote { file: file.display().to_string(), reason: reason.into() });
    }

    pub fn add_excluded(&mut self, file: &Path, reason: &str) {
        self.excluded.push(FileNote { file: file.display().to_string(), reason: reason.into() });
    }

    /// Moves a file that was counted as used to the excluded ones.
    pub fn exclude_used(&mut self, file: &Path, reason: &str) {
        self.used = self.used.saturating_sub(1);
        self.add_excluded(file, reason);
    }

    pub fn merge(&mut self, other: Self) {
        self.used += other.used;
        for (notes, added) in [(&mut self.skipped, other.skipped), (&mut self.excluded, other.excluded)] {
            notes.extend(added);
            notes.sort_unstable();
        }
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Summary {
    #[serde(flatten)]
    pub counts: Counts,
    /// Serialized as the number of samples in each.
    #[serde(serialize_with = "serialize_split_counts")]
    pub splits: SplitMembers,
    pub files: FileReport,
    pub findings: Vec<Finding>,
    /// A few for each code.
    #[serde(skip)]
    pub previews: Vec<FindingPreview>,
}

impl Summary {
    /// Applies [`group_findings`] to the findings.
    pub fn group_findings(&mut self) {
        self.findings = group_findings(std::mem::take(&mut self.findings));
    }

    /// Groups the findings, and fails with the first error among them.
    pub fn ensure_no_errors(&mut self) -> Result<()> {
        self.group_findings();
        self.findings.iter().find(|finding| finding.level == Level::Error).cloned().map_or(Ok(()), Err)
    }

    /// Returns the findings without `error`, at whatever level it is listed. The caller reports that one last.
    pub fn list_findings_except(&self, error: Option<&Finding>) -> Vec<Finding> {
        let is_error =
            |finding: &Finding| error.is_some_and(|error| error.clone().with_level(finding.level) == *finding);
        self.findings.iter().filter(|finding| !is_error(finding)).cloned().collect()
    }

    /// Groups the findings without `error`, and prints up to `max_per_code` of each code.
    pub fn print_findings_except(&self, error: Option<&Finding>, max_per_code: usize) {
        print_findings(&group_findings(self.list_findings_except(error)), max_per_code);
    }
}

impl Finding {
    /// Returns whether the finding skips a sample or a label that belongs to the data.
    pub fn drops_data(&self) -> bool {
        self.level == Level::Skipped && self.code != Code::Splits
    }

    /// Returns the error that `subject` would be skipped, with an example of the most frequent code among `findings`.
    pub fn too_much_skipped<'a>(subject: &str, findings: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut findings_by_code: BTreeMap<Code, Vec<&Self>> = BTreeMap::new();
        findings.into_iter().for_each(|finding| findings_by_code.entry(finding.code).or_default().push(finding));
        let example = findings_by_code.values().max_by_key(|group| group.len()).and_then(|group| group.first());
        let cause = example.map_or(String::new(), |finding| {
            format!(", mostly for errors like this: {}", finding.format_with_location())
        });
        Self::error(Code::TooMuchSkipped, format!("{subject} would be skipped{cause}"))
            .hint(example.map_or("", |finding| &finding.hint))
    }
}
