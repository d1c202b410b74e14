//! Decoding every clip, and validating it and its text.

use std::collections::{BTreeMap, HashMap};
use std::io;

use checkrail_dataset::{Inventory, SampleId, SplitSample, Splits};
use checkrail_findings::{Code, Finding, Level, Result, Summary, format_count};
use rayon::prelude::*;

use super::cache::{FeatureCache, FeatureLoader, Features, hash_file, hash_segment};
use super::clip::{Clip, hash_clip};
use super::formats::Location;
use super::index::DatasetIndex;
use super::utterance::Utterance;
use crate::audio::{AudioReader, Segment};
use crate::text::{Vocabulary, format_characters};

/// The silent time steps appended to each clip, which train Text2Mel to end with silence.
const TRAILING_SILENCE_STEPS: usize = 2;
/// A clip whose RMS amplitude is below this, -70 dBFS, is silent.
const SILENCE_RMS: f32 = 3e-4;
const MIN_CLIP_SECONDS: f32 = 0.05;
const MAX_CLIPPED_FRACTION: f32 = 0.002;
/// The plausible range of speaking rates, in symbols per second.
const MIN_SPEAKING_RATE: f32 = 1.0;
const MAX_SPEAKING_RATE: f32 = 50.0;
/// The largest ratio between one clip's speaking rate and the median.
const MAX_RATE_RATIO: f32 = 2.5;
/// A segment from 0 that ends within this time of the end of its file is the whole file, with a rounded duration.
const DURATION_TOLERANCE_SECONDS: f64 = 0.06;

/// Decodes clips, and checks their texts against `vocabulary` and their durations against `max_seconds`.
#[derive(Clone, Copy)]
pub struct ClipValidator<'a> {
    pub vocabulary: &'a Vocabulary,
    pub cache: &'a FeatureCache,
    pub max_seconds: f32,
}

struct ValidationResult {
    /// The index of the utterance.
    index: usize,
    clip: Result<Clip>,
    /// Findings that do not cause the clip to be skipped.
    notes: Vec<Finding>,
    cache_error: Option<io::Error>,
}

fn covers_whole_file(utterance: &Utterance) -> bool {
    let Segment { channel: None, start_microseconds: 0, .. } = utterance.segment else { return false };
    utterance.segment.get_end_seconds().is_none_or(|end_seconds| {
        let file_seconds =
            AudioReader::open(&utterance.audio_path, None).ok().and_then(|reader| reader.get_declared_seconds());
        file_seconds.is_some_and(|file_seconds| (file_seconds - end_seconds).abs() <= DURATION_TOLERANCE_SECONDS)
    })
}

impl ClipValidator<'_> {
    fn encode_text(&self, utterance: &Utterance) -> Result<Vec<usize>> {
        let encoded = self.vocabulary.encode(&utterance.text);
        if encoded.unknown.is_empty() && encoded.token_ids.len() > 1 {
            return Ok(encoded.token_ids);
        }
        let missing = format_characters(if encoded.unknown.is_empty() { encoded.replaced } else { encoded.unknown });
        let finding = Finding::error(Code::UnknownSymbol, format!("the vocabulary lacks {missing}"));
        Err(utterance.location.locate_finding(
            finding.hint("remove them from the text, or train a voice whose vocabulary (--vocab) has them"),
        ))
    }

    /// Fails if the audio is unusable, and else returns the findings about it.
    fn check_audio(&self, Features { stats, .. }: &Features, seconds: f32) -> Result<Vec<Finding>> {
        if stats.rms < SILENCE_RMS || seconds < MIN_CLIP_SECONDS {
            return Err(Finding::error(Code::SilentClip, "this clip is silent").hint("record or export it again"));
        } else if seconds > self.max_seconds {
            let message = format!("this clip is {seconds:.1} s long, and `max_seconds` is {} s", self.max_seconds);
            return Err(
                Finding::error(Code::LongClip, message).hint("cut it into sentences, or raise --set max_seconds=N")
            );
        }
        let mut notes = Vec::new();
        if stats.clipped_fraction > MAX_CLIPPED_FRACTION {
            let message =
                format!("{:.1}% of this clip's samples are clipped at full scale", 100.0 * stats.clipped_fraction);
            let hint = "the voice will learn the distortion; record at a lower gain";
            notes.push(Finding::note(Code::ClippedClip, message).hint(hint));
        }
        if stats.is_damaged > 0 {
            let finding = Finding::repaired(
                Code::UnreadableClip,
                "this file is truncated or damaged, and the part that can be decoded is used",
            );
            notes.push(finding.hint("check that the audio still covers all of its text"));
        }
        Ok(notes)
    }

    fn load_clip(&self, utterance: &Utterance, loader: &mut FeatureLoader, notes: &mut Vec<Finding>) -> Result<Clip> {
        let config = &self.cache.stft.config;
        let locate = |finding: Finding| utterance.locate_at_clip(finding);
        let token_ids = self.encode_text(utterance)?;
        let features = loader.load_features(utterance.segment).map_err(locate)?;
        let seconds = features.waveform.len() as f32 / config.sample_rate as f32;
        notes.extend(self.check_audio(&features, seconds).map_err(locate)?.into_iter().map(locate));
        let file_hash = loader.file_hash;
        let content = hash_segment(file_hash, utterance.segment);
        let sample_id = SampleId { content, perceptual: hash_clip(&features.mels, &utterance.text, config) };
        let time_step_count = config.count_time_steps(features.waveform.len()) + TRAILING_SILENCE_STEPS;
        Ok(Clip { utterance: utterance.clone(), token_ids, seconds, time_step_count, sample_id, file_hash })
    }

    /// Loads the `utterances` at `indices`, which share a file and a channel and are sorted by their start.
    fn load_clips_of_file(&self, utterances: &[Utterance], indices: &[usize]) -> Vec<ValidationResult> {
        let path = &utterances[indices[0]].audio_path;
        let mut loader = hash_file(path).map(|file_hash| FeatureLoader::new(self.cache, path, file_hash));
        let load = |&index: &usize| {
            let mut notes = Vec::new();
            let clip = loader.as_mut().map_err(|finding| finding.clone());
            let clip = clip.and_then(|loader| self.load_clip(&utterances[index], loader, &mut notes));
            let cache_error = loader.as_mut().ok().and_then(|loader| loader.write_error.take());
            ValidationResult { index, clip, notes, cache_error }
        };
        indices.iter().map(load).collect()
    }

    /// Returns the clips that can be loaded, in the order of `utterances`.
    fn load_clips(&self, mut utterances: Vec<Utterance>, inventory: &mut Inventory) -> Vec<Clip> {
        let whole_files = utterances.par_iter_mut().filter(|utterance| covers_whole_file(utterance));
        whole_files.for_each(|utterance| utterance.segment = Segment::default());
        let mut indices: Vec<usize> = (0..utterances.len()).collect();
        indices.sort_by_key(|&index| (utterances[index].audio_path.as_os_str(), utterances[index].segment));
        let get_source = |index: usize| (&utterances[index].audio_path, utterances[index].segment.channel);
        let progress = indicatif::ProgressBar::new(indices.len() as u64);
        let files = indices.par_chunk_by(|&first, &second| get_source(first) == get_source(second));
        let results =
            files.flat_map_iter(|indices| self.load_clips_of_file(&utterances, indices)).inspect(|_| progress.inc(1));
        let mut results: Vec<ValidationResult> = results.collect();
        progress.finish_and_clear();
        results.sort_by_key(|result| result.index);
        if let Some(cause) = results.iter().find_map(|result| result.cache_error.as_ref()) {
            let message = format!("features cannot be cached, which slows training: {}", cause.kind());
            let finding = Finding::note(Code::CannotWrite, message).file(&self.cache.directory);
            inventory.add_finding(finding.hint("CHECKRAIL_CACHE names another directory"));
        }
        let mut clips = Vec::new();
        for (ValidationResult { clip, notes, .. }, utterance) in results.into_iter().zip(&utterances) {
            notes.into_iter().for_each(|note| inventory.add_finding(note));
            match clip {
                Ok(clip) => clips.push(clip),
                Err(finding) => skip_utterance(utterance, finding, inventory),
            }
        }
        clips
    }

    /// Returns the usable clips of `index`, and closes it. Adds an error to `summary` if too many clips of
    /// `required_splits` are skipped.
    pub fn validate_clips(
        &self,
        mut index: DatasetIndex,
        required_splits: Option<Splits>,
        summary: &mut Summary,
    ) -> Vec<Clip> {
        let inventory = &mut index.inventory;
        let mut clips = self.load_clips(std::mem::take(&mut index.utterances), inventory);
        remove_duration_outliers(&mut clips, inventory);
        remove_duplicates(&mut clips, inventory);
        report_substitutions(&clips, self.vocabulary).for_each(|finding| inventory.add_finding(finding));
        clips.iter().for_each(|clip| inventory.use_sample(clip.utterance.splits, clip.utterance.list_files()));
        let no_clips = Finding::error(Code::NoLabels, "there is no usable clip here").file(&index.root);
        index.close(required_splits, summary);
        if clips.is_empty() && summary.findings.iter().all(|finding| finding.level != Level::Error) {
            summary.findings.push(no_clips);
        }
        clips
    }
}

fn skip_utterance(utterance: &Utterance, finding: Finding, inventory: &mut Inventory) {
    inventory.skip_samples(1, utterance.splits, utterance.list_files(), finding);
}

/// Removes the clips whose text is far too long or short for them.
fn remove_duration_outliers(clips: &mut Vec<Clip>, inventory: &mut Inventory) {
    let mut rates: Vec<f32> = clips.iter().map(|clip| clip.token_ids.len() as f32 / clip.seconds).collect();
    rates.sort_by(f32::total_cmp);
    let Some(median_rate) = rates.get(rates.len() / 2) else { return };
    let rate = median_rate.clamp(MAX_RATE_RATIO * MIN_SPEAKING_RATE, MAX_SPEAKING_RATE / MAX_RATE_RATIO);
    clips.retain(|clip| {
        let expected_seconds = clip.token_ids.len() as f32 / rate;
        // The margins in seconds are for single words, whose rate varies most.
        let is_plausible =
            (expected_seconds / MAX_RATE_RATIO - 0.3..MAX_RATE_RATIO * expected_seconds + 1.0).contains(&clip.seconds);
        if !is_plausible {
            let message = format!(
                "a text of {} would take about {expected_seconds:.1} s, and {} takes {:.1} s",
                format_count(clip.token_ids.len() - 1, "symbol"),
                clip.get_name(),
                clip.seconds
            );
            let finding =
                Finding::skipped(Code::TextLength, message).hint("check that the text is this clip's, and is whole");
            skip_utterance(&clip.utterance, clip.utterance.location.locate_finding(finding), inventory);
        }
        is_plausible
    });
}

/// Removes duplicate audio within a split. Where their texts differ, at most one can be right, so all are removed.
/// Copies in different splits are left to the leak check.
fn remove_duplicates(clips: &mut Vec<Clip>, inventory: &mut Inventory) {
    struct Group {
        first_index: usize,
        /// The index of a clip whose text differs from the first's.
        conflicting_index: Option<usize>,
    }
    let get_key = |clip: &Clip| (clip.sample_id.content, clip.utterance.splits);
    let mut groups = HashMap::new();
    for (index, clip) in clips.iter().enumerate() {
        let group = groups.entry(get_key(clip)).or_insert(Group { first_index: index, conflicting_index: None });
        if clips[group.first_index].token_ids != clip.token_ids {
            group.conflicting_index.get_or_insert(index);
        }
    }
    let mut is_kept = Vec::new();
    for (index, clip) in clips.iter().enumerate() {
        let Group { first_index, conflicting_index } = groups[&get_key(clip)];
        let first = &clips[first_index];
        let locate =
            |finding: Finding| clip.utterance.location.locate_finding(finding.hint("keep one line for each clip"));
        if let Some(conflicting_index) = conflicting_index {
            let other = if clip.token_ids == first.token_ids { &clips[conflicting_index] } else { first };
            let message = format!("this audio has a different text at {}; neither is used", other.utterance.location);
            skip_utterance(&clip.utterance, locate(Finding::skipped(Code::DuplicateClip, message)), inventory);
        } else if index != first_index {
            let message = format!("this duplicates {}; it is used once", first.utterance.location);
            clip.utterance.list_files().for_each(|file| inventory.exclude_without_finding(file, &message));
            inventory.add_finding(locate(Finding::repaired(Code::DuplicateClip, message)));
        }
        is_kept.push(index == first_index && conflicting_index.is_none());
    }
    let mut is_kept = is_kept.into_iter();
    clips.retain(|_| is_kept.next() == Some(true));
}

/// Returns a finding for each character that is replaced in any text, and one about digits.
fn report_substitutions(clips: &[Clip], vocabulary: &Vocabulary) -> impl Iterator<Item = Finding> {
    let mut replaced: BTreeMap<char, Vec<&Location>> = BTreeMap::new();
    for Clip { utterance, .. } in clips {
        for character in vocabulary.encode(&utterance.text).replaced {
            replaced.entry(character).or_default().push(&utterance.location);
        }
    }
    let replacements = replaced.into_iter().map(|(character, locations)| {
        let message = format!(
            "the vocabulary lacks `{character}`, which is replaced by its nearest symbol or by a space, in {}",
            format_count(locations.len(), "text")
        );
        let finding =
            Finding::repaired(Code::UnknownSymbol, message).hint("add it to --vocab for the voice to learn it");
        locations[0].locate_finding(finding)
    });
    let with_digits: Vec<&Clip> = clips.iter().filter(|clip| clip.utterance.text.contains(char::is_numeric)).collect();
    let digits = with_digits.first().map(|first| {
        let message =
            format!("digits are tokenized like letters, and occur in {}", format_count(with_digits.len(), "text"));
        first
            .utterance
            .location
            .locate_finding(Finding::note(Code::Digits, message).hint("write numbers as they are spoken"))
    });
    replacements.chain(digits)
}
