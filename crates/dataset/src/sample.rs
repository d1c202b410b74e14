//! The interface between the shared dataset rules and a kind of media.

use std::path::Path;

use checkrail_findings::{Code, Finding};

/// The dataset rules that differ between images and audio clips.
#[derive(Clone, Copy)]
pub struct Media {
    /// `image` or `clip`
    pub noun: &'static str,
    /// Whether a path has the extension of such a file.
    pub is_media: fn(&Path) -> bool,
    /// Of several files with one stem, the first of these extensions is used. Other ties are ambiguous.
    pub preferred_extensions: &'static [&'static str],
    /// The codes of findings about a file without labels, and about a repeated one.
    pub unlabeled_code: Code,
    pub duplicate_code: Code,
    /// The fraction of the samples that is held out of data without a validation split, and the cap on their number.
    pub holdout_fraction: f64,
    pub max_holdout_count: usize,
    /// Nothing is held out of fewer samples than this.
    pub min_count_for_holdout: usize,
    /// Samples whose perceptual hashes differ in at most this many bits are near-duplicates. At most 7.
    pub near_duplicate_distance: u32,
}

/// Identifies a sample whatever its path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SampleId {
    /// A hash of the file's bytes.
    pub content: u64,
    /// From [`compute_perceptual_hash`](crate::compute_perceptual_hash); 0 for a sample without structure.
    pub perceptual: u64,
}

pub trait SplitSample: Clone {
    const MEDIA: Media;

    fn get_id(&self) -> SampleId;

    /// Returns the splits that the data declares for it.
    fn get_splits(&self) -> crate::Splits;

    /// Returns its file, unless it is a record inside one.
    fn get_file(&self) -> Option<&Path>;

    /// Returns its name in messages and in a run's list of splits.
    fn get_name(&self) -> String;

    /// Returns `finding` with this sample's file and location.
    fn locate_finding(&self, finding: Finding) -> Finding;

    /// Returns the classes of its objects, or `None` for data without classes.
    fn list_classes(&self) -> Option<Vec<usize>> {
        None
    }

    /// Returns a key that samples derived from one original share, if its name shows that.
    fn get_group_key(&self) -> Option<String> {
        None
    }

    /// Whether it contributes to a validation score: background images alone cannot rank models.
    fn is_scorable(&self) -> bool {
        self.list_classes().is_none_or(|classes| !classes.is_empty())
    }
}
