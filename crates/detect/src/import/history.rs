//! The train/validation split of the run that wrote a checkpoint.

use std::path::Path;

use checkrail_dataset::SplitRecord;
use checkrail_findings::{Code, Finding};
use checkrail_weights::{Metadata, TaskMetadata};

use crate::data::recover_split_record;
use crate::settings::Settings;

/// Returns the split of the checkpoint that has `metadata` and `settings`. Format 1 does not record it, but it can be
/// recomputed if the data is unchanged, at its original path or at `data_path`.
pub fn find_split_record(metadata: &Metadata, settings: &Settings, data_path: &Path) -> Option<SplitRecord> {
    let TaskMetadata::Detect { classes } = &metadata.task else { return None };
    let recompute = || recover_split_record(settings.get_data_source(), &[data_path], classes, &metadata.fingerprint);
    metadata.split.clone().or_else(recompute)
}

/// Returns the note for a checkpoint whose split [`find_split_record`] cannot find.
pub fn report_unknown_history() -> Finding {
    let message = "this format 1 model does not record its training images, and its data has changed or moved";
    Finding::note(Code::TrainingSamples, message)
        .hint("scores are too high if it was trained on any of the scored images")
}
