//! The versions of the rules for reading transcripts.

use std::path::Path;

use checkrail_dataset::Splits;

/// The version of the rules by which transcripts are chosen and parsed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rules {
    Current,
    /// The rules of runs that began in checkpoint format 1. To resume, such a run must select the same clips.
    Format1,
}

/// Returns the splits that `path` declares under [`Rules::Format1`], where `dev` and `holdout` are not split names.
pub fn get_format_1_splits(path: &Path) -> Splits {
    Splits::from_name(&path.to_string_lossy().to_lowercase().replace("dev", "x").replace("holdout", "x"))
        .resolve_trainval()
}
