//! The split record of a checkpoint: which clips it was trained and validated on.

use std::path::Path;

use checkrail_dataset::SplitRecord;
use checkrail_findings::{Code, Finding, Result};
use checkrail_weights::Metadata;

use crate::audio::Stft;
use crate::data::{ClipValidator, FeatureCache, format_1};
use crate::settings::Settings;
use crate::text::Vocabulary;

/// Returns the split record of the `checkpoint` that has these `settings` and `metadata`. Format 1 stores none, so it
/// is recomputed from the run's dataset or from `data`. If both have changed, adds a note to `findings` and returns
/// `None`.
pub fn load_split_record(
    settings: &Settings,
    metadata: &Metadata,
    checkpoint: &Path,
    data: &Path,
    findings: &mut Vec<Finding>,
) -> Result<Option<SplitRecord>> {
    if metadata.split.is_some() {
        return Ok(metadata.split.clone());
    }
    let vocabulary = Vocabulary::parse(settings.vocab.as_deref().unwrap_or_default())?;
    let cache = FeatureCache::new(Stft::new(&settings.audio));
    let validator = ClipValidator { vocabulary: &vocabulary, cache: &cache, max_seconds: settings.max_seconds };
    let record = format_1::recover_record(data, settings, metadata, validator);
    if record.is_none() {
        let message = "this checkpoint does not list its training clips, and its data has changed or is gone";
        let hint = "scores are too high if it was trained on the scored clips";
        findings.push(Finding::note(Code::TrainingSamples, message).file(checkpoint).hint(hint));
    }
    Ok(record)
}
