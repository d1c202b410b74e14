//! The split and the fingerprint of runs that began in checkpoint format 1. Nothing here may change, or they cannot
//! resume.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use checkrail_dataset::{Partition, SplitRecord, SplitRule, Splits};
use checkrail_engine::derive_rng;
use checkrail_findings::{Result, Summary, parent_directory};
use checkrail_weights::Metadata;
use rand::seq::SliceRandom;
use xxhash_rust::xxh3::Xxh3;

use super::clip::Clip;
use super::index::DatasetIndex;
use super::rules::{Rules, get_format_1_splits};
use super::validate::ClipValidator;
use crate::settings::Settings;

const HOLDOUT_FRACTION: f64 = 0.03;
const MAX_HOLDOUT_COUNT: usize = 24;
const MIN_COUNT_FOR_HOLDOUT: usize = 5;

pub fn is_format_1_run(metadata: &Metadata) -> bool {
    metadata.split.as_ref().is_none_or(|record| record.rule == SplitRule::Shuffle)
}

pub fn compute_fingerprint(train: &[Clip], val: &[Clip]) -> String {
    let mut hasher = Xxh3::new();
    for clip in train.iter().chain(val) {
        hasher.update(&clip.file_hash.to_le_bytes());
        hasher.update(clip.utterance.text.as_bytes());
    }
    format!("{:016x}", hasher.digest())
}

/// Returns whether format 1 skips the file at `path`: for its container, or for a RIFF length below the file size.
fn was_unreadable(path: &Path) -> bool {
    let mut header = [0; 36];
    let Ok(metadata) = File::open(path).and_then(|mut file| file.read_exact(&mut header).and(file.metadata())) else {
        return true;
    };
    match header {
        [b'R', b'I', b'F', b'F', ..] => {
            u64::from(u32::from_le_bytes([4, 5, 6, 7].map(|index| header[index]))) + 8 < metadata.len()
        }
        [0xff, 0xf0 | 0xf1 | 0xf8 | 0xf9, ..] | [_, _, _, _, b'f', b't', b'y', b'p', ..] => true,
        _ => matches!(&header[..4], b"RF64" | b"BW64" | b"FORM") || header.ends_with(b"OpusHead"),
    }
}

/// Returns the usable clips at `path`. `skips_new_containers` omits the files for which [`was_unreadable`] holds.
fn read_clips(
    path: &Path,
    settings: &Settings,
    validator: ClipValidator,
    skips_new_containers: bool,
    summary: &mut Summary,
) -> Result<Vec<Clip>> {
    let mut index = DatasetIndex::read(path, &settings.read_options, Rules::Format1)?;
    if skips_new_containers {
        index.retain_utterances("unreadable when this run began", |utterance| !was_unreadable(&utterance.audio_path));
    }
    let mut clips = validator.validate_clips(index, None, summary);
    for Clip { utterance, .. } in clips.iter_mut().filter(|_| path.is_dir()) {
        let file = utterance.location.file.strip_prefix(path).unwrap_or(&utterance.location.file);
        utterance.splits =
            get_format_1_splits(if utterance.location.line_number.is_some() { file } else { parent_directory(file) });
    }
    summary.ensure_no_errors().map(|()| clips)
}

fn split_train_val(
    mut clips: Vec<Clip>,
    external_val: Option<Vec<Clip>>,
    seed: u64,
    history: Option<&SplitRecord>,
) -> Partition<Clip> {
    let declared: Splits = clips.iter().map(|clip| clip.utterance.splits).collect();
    let mut val = Vec::new();
    let mut is_held_out = false;
    if let [(train_split, _), (val_split, _), ..] = declared.iter().collect::<Vec<_>>()[..] {
        let is_trained = |splits: Splits| splits.is_empty() || splits.intersects(train_split);
        val.extend(clips.extract_if(.., |clip| !is_trained(clip.utterance.splits)));
        val.retain(|clip| clip.utterance.splits.intersects(val_split));
    } else if external_val.is_none() && clips.len() >= MIN_COUNT_FOR_HOLDOUT {
        let mut hashes: Vec<u64> = clips.iter().map(|clip| clip.file_hash).collect();
        hashes.shuffle(&mut derive_rng(seed, "hold out", []));
        hashes.truncate(((HOLDOUT_FRACTION * clips.len() as f64).ceil() as usize).min(MAX_HOLDOUT_COUNT));
        val.extend(clips.extract_if(.., |clip| hashes.contains(&clip.file_hash)));
        is_held_out = true;
    }
    Partition::new(clips, external_val.unwrap_or(val), SplitRule::Shuffle, is_held_out, history)
}

/// Returns the split of `data` for the run with these `settings` and `metadata`. Its fingerprint is the run's unless
/// the data has changed.
pub fn load_partition(
    data: &Path,
    settings: &Settings,
    metadata: &Metadata,
    validator: ClipValidator,
    summary: &mut Summary,
) -> Result<Partition<Clip>> {
    let load = |skips_new_containers: bool, summary: &mut Summary| {
        let clips = read_clips(data, settings, validator, skips_new_containers, summary)?;
        let external_val = match settings.val.as_deref() {
            None => None,
            Some("none") => Some(Vec::new()),
            Some(path) => Some(read_clips(Path::new(path), settings, validator, skips_new_containers, summary)?),
        };
        Ok(split_train_val(clips, external_val, settings.training.seed, metadata.split.as_ref()))
    };
    let mut trial_summary = summary.clone();
    match load(false, &mut trial_summary) {
        Ok(partition) if compute_fingerprint(&partition.train, &partition.val) == metadata.fingerprint => {
            *summary = trial_summary;
            Ok(partition)
        }
        _ => load(true, summary),
    }
}

/// Returns the record that a format 1 checkpoint lacks, if `data` or the run's `data` setting still has the run's
/// fingerprint.
pub fn recover_record(
    data: &Path,
    settings: &Settings,
    metadata: &Metadata,
    validator: ClipValidator,
) -> Option<SplitRecord> {
    [Path::new(&settings.data), data].into_iter().find_map(|path| {
        let partition = load_partition(path, settings, metadata, validator, &mut Summary::default()).ok()?;
        (compute_fingerprint(&partition.train, &partition.val) == metadata.fingerprint).then_some(partition.record)
    })
}
