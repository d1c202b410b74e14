//! The clips that a run trains and validates on, and those that `eval` scores.

use checkrail_dataset::{
    Partition, SplitRecord, SplitRule, Splits, ValidationSource, choose_scored_splits, partition_samples,
    select_scored_samples,
};
use checkrail_findings::{Counts, Result, Summary};
use xxhash_rust::xxh3::Xxh3;

use super::clip::Clip;
use super::format_1;
use super::index::DatasetIndex;
use super::validate::ClipValidator;
use crate::settings::Settings;
use crate::text::Vocabulary;

pub fn count_clips<'a>(clips: impl Iterator<Item = &'a Clip> + Clone, vocabulary: &Vocabulary) -> Counts {
    let seconds = clips.clone().fold(0.0, |seconds, clip| seconds + clip.seconds);
    Counts::Speech { clips: clips.count(), seconds, symbols: vocabulary.list_symbols() }
}

/// Returns the usable clips of `splits`, or all of them for `None`.
fn load_splits(
    mut index: DatasetIndex,
    splits: Option<Splits>,
    validator: ClipValidator,
    summary: &mut Summary,
) -> Result<Vec<Clip>> {
    index.retain_utterances("in a split that is not scored", |utterance| {
        splits.is_none_or(|splits| utterance.splits.intersects(splits))
    });
    let clips = validator.validate_clips(index, splits, summary);
    summary.ensure_no_errors().map(|()| clips)
}

/// Splits the clips of `index` into training and validation. `val_index` is the dataset of the `val` setting.
/// `history` is the split record of the initial weights, or of the checkpoint that is resumed.
pub fn load_partition(
    index: DatasetIndex,
    val_index: Option<DatasetIndex>,
    settings: &Settings,
    history: Option<&SplitRecord>,
    validator: ClipValidator,
    summary: &mut Summary,
) -> Result<Partition<Clip>> {
    let needs_only_train = settings.val.is_some() && index.get_declared_splits().intersects(Splits::TRAIN);
    let clips = validator.validate_clips(index, needs_only_train.then_some(Splits::TRAIN), summary);
    summary.counts = count_clips(clips.iter(), validator.vocabulary);
    summary.ensure_no_errors()?;
    let source = match val_index {
        None if settings.val.is_none() => ValidationSource::Data,
        None => ValidationSource::Disabled,
        Some(index) => {
            let splits = choose_scored_splits(index.get_declared_splits(), None, None)?;
            ValidationSource::External(load_splits(index, splits, validator, summary)?)
        }
    };
    partition_samples(clips, source, history, settings.training.seed, &mut summary.findings)
}

/// Returns the clips of `index` that `requested_split` selects, for the model that `record` describes.
pub fn load_scored_clips(
    index: DatasetIndex,
    requested_split: Option<&str>,
    record: Option<&SplitRecord>,
    validator: ClipValidator,
    summary: &mut Summary,
) -> Result<Vec<Clip>> {
    let splits = choose_scored_splits(index.get_declared_splits(), requested_split, record)
        .map_err(|error| error.file(&index.root))?;
    let clips = load_splits(index, splits, validator, summary)?;
    select_scored_samples(clips, splits, requested_split, record, &mut summary.findings)
}

/// Returns a hash of the audio, the text, the split and the order of every clip of a run.
pub fn compute_fingerprint(train: &[Clip], val: &[Clip], rule: SplitRule) -> String {
    if rule == SplitRule::Shuffle {
        return format_1::compute_fingerprint(train, val);
    }
    let mut hasher = Xxh3::new();
    hasher.update(&(train.len() as u64).to_le_bytes());
    for Clip { sample_id, utterance, .. } in train.iter().chain(val) {
        hasher.update(&sample_id.content.to_le_bytes());
        hasher.update(&(utterance.text.len() as u64).to_le_bytes());
        hasher.update(utterance.text.as_bytes());
    }
    format!("{:016x}", hasher.digest())
}
