//! A text together with the recording that it transcribes.

use std::path::{Path, PathBuf};

use checkrail_dataset::Splits;
use checkrail_findings::Finding;

use super::formats::Location;
use crate::audio::Segment;

#[derive(Clone, Debug)]
pub struct Utterance {
    pub audio_path: PathBuf,
    pub segment: Segment,
    /// Normalized, and not empty.
    pub text: String,
    /// Where the text is written.
    pub location: Location,
    pub splits: Splits,
}

impl Utterance {
    /// Returns `finding` with the clip's file and segment.
    pub fn locate_at_clip(&self, finding: Finding) -> Finding {
        let finding = finding.file(&self.audio_path);
        if self.segment.is_whole() { finding } else { finding.place(self.segment) }
    }

    /// Returns the audio file, and the text file unless that also lists other utterances.
    pub fn list_files(&self) -> impl Iterator<Item = &Path> {
        [&*self.audio_path].into_iter().chain(self.location.line_number.is_none().then_some(&*self.location.file))
    }
}
