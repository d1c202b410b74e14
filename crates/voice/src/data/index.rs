//! The utterances that a dataset lists, each with its clip and its splits. No clip is opened here.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use checkrail_dataset::{Inventory, Splits, get_file_key};
use checkrail_findings::{Code, DirectoryScan, Finding, Result, Summary, format_count, parent_directory};
use rayon::prelude::*;

use super::clip_lookup::{ResolvedClip, resolve_clips};
use super::discovery::{Discovery, TranscriptSource, read_source};
use super::formats::{Entry, Format, ReadContext, kaldi};
use super::media::MEDIA;
use super::rules::Rules;
use super::speakers::select_speaker;
use super::utterance::Utterance;
use crate::audio::is_audio;
use crate::settings::ReadOptions;
use crate::text::{Language, normalize_text};

pub struct DatasetIndex {
    pub utterances: Vec<Utterance>,
    /// Whether each file is used, skipped or excluded. The clips of `utterances` are pending until they are validated.
    pub inventory: Inventory,
    /// The directory that holds the data.
    pub root: PathBuf,
    /// The splits that the transcripts declare, for any speaker.
    named_splits: Splits,
    /// The maximum fraction of a split's clips that may be skipped.
    max_skipped: f64,
}

/// Returns the split that the directories of a clip declare. The path of a missing clip counts only if it is relative.
fn get_clip_splits(entry: &Entry, clip: &Result<ResolvedClip>, root: &Path) -> Splits {
    let relative_path = match clip {
        Ok(clip) => clip.audio_path.strip_prefix(root).ok(),
        Err(_) => Some(&*entry.name),
    };
    let directory = relative_path.filter(|path| path.is_relative() && !path.starts_with("..")).map(parent_directory);
    directory.map_or(Splits::NONE, |directory| Splits::from_path(directory).resolve_trainval())
}

impl DatasetIndex {
    /// Reads the transcript or the directory at `path`. Findings stay in the inventory until [`close`](Self::close).
    pub fn read(path: &Path, options: &ReadOptions, rules: Rules) -> Result<Self> {
        let path: PathBuf = path.components().collect();
        let is_directory = path.metadata().map_err(|cause| Finding::cannot_read(&path, cause))?.is_dir();
        let root = if is_directory { &path } else { parent_directory(&path) };
        let scan = DirectoryScan::recursive(root);
        let clip_keys = scan.files.iter().filter(|file| is_audio(file)).map(|file| get_file_key(file, is_audio));
        let context = ReadContext { options, rules, clip_keys: clip_keys.collect() };
        let mut inventory = Inventory::new(MEDIA, root);
        let sources = if is_directory {
            inventory.add_scan(&scan);
            Discovery { root, context: &context, inventory: &mut inventory }.choose_sources(&scan.files)
        } else {
            let file = kaldi::find_recordings_file(&path).unwrap_or(path.clone());
            vec![read_source(Format::from_path(&file).unwrap_or(Format::Table), &file, Splits::NONE, &context)]
        };
        if sources.is_empty() {
            let hint =
                "write metadata.csv with a line NAME|TEXT for each clip, or put a .txt, .srt or .vtt file beside each";
            let no_transcript = Finding::error(Code::NoLabels, "there is no transcript here").file(root).hint(hint);
            inventory.fail_split(Splits::NONE, no_transcript);
        }
        let mut index = Self {
            utterances: Vec::new(),
            inventory,
            root: root.into(),
            named_splits: Splits::NONE,
            max_skipped: options.max_skipped,
        };
        let mut entries: Vec<Entry> =
            sources.into_iter().flat_map(|source| index.take_entries(source, rules)).collect();
        let clips = resolve_clips(&entries, root, &scan.files);
        let mut selection = vec![true; entries.len()];
        if rules == Rules::Current {
            let mut notes = Vec::new();
            selection =
                select_speaker(&entries, options.speaker.as_deref(), &mut notes).map_err(|error| error.file(&path))?;
            notes.into_iter().for_each(|note| index.inventory.add_finding(note.file(&path)));
            index.assign_splits(&mut entries, &clips, &mut selection);
        }
        index.exclude_other_containers(&scan.files, &clips);
        for ((entry, clip), is_selected) in entries.into_iter().zip(clips).zip(selection) {
            match clip {
                clip if is_selected => index.add_entry(entry, clip),
                Ok(clip) => index.inventory.exclude_without_finding(&clip.audio_path, "spoken by another speaker"),
                Err(_) => {}
            }
        }
        index.merge_cross_split_duplicates();
        Ok(index)
    }

    /// Records the files of `source`, and returns its entries with the splits that it declares.
    fn take_entries(&mut self, source: TranscriptSource, rules: Rules) -> Vec<Entry> {
        let TranscriptSource { files, splits, transcript } = source;
        if let Some(error) = transcript.error {
            self.inventory.fail_split(splits, error);
            return Vec::new();
        }
        transcript.notes.into_iter().for_each(|note| self.inventory.add_finding(note));
        let mut entries = transcript.entries;
        if entries.iter().any(|entry| entry.location.line_number.is_some()) {
            files.iter().for_each(|file| self.inventory.use_file(file));
        }
        for entry in &mut entries {
            if rules == Rules::Format1 {
                entry.splits = Splits::NONE;
            } else if entry.splits.is_empty() {
                entry.splits = splits;
            } else if !splits.is_empty() && splits != entry.splits {
                let message = format!(
                    "this line's split is {}, and its file's is {}",
                    entry.splits.join_names(),
                    splits.join_names()
                );
                entry.set_error(message, "move the line, or give this file as DATA so that its name does not count");
            }
        }
        entries
    }

    /// Gives the entries that have no split the one of their clip's directory. If there are splits, the rest are for
    /// training, except those whose clip is already in a split: they are cleared in `selection`.
    fn assign_splits(&mut self, entries: &mut [Entry], clips: &[Result<ResolvedClip>], selection: &mut [bool]) {
        let get_key = |index: usize, entry: &Entry| Some((&clips[index].as_ref().ok()?.audio_path, entry.segment));
        let declared = entries.iter().enumerate().filter(|(_, entry)| !entry.splits.is_empty());
        let declared: HashSet<_> = declared.filter_map(|(index, entry)| get_key(index, entry)).collect();
        for (index, entry) in entries.iter_mut().enumerate().filter(|(_, entry)| entry.splits.is_empty()) {
            if get_key(index, entry).is_some_and(|key| declared.contains(&key)) {
                selection[index] = false;
            } else {
                entry.splits = get_clip_splits(entry, &clips[index], &self.root);
            }
        }
        self.named_splits = entries.iter().map(|entry| entry.splits).collect();
        if (self.named_splits | self.inventory.get_splits_with_errors()).is_empty() {
            return;
        }
        let mut unassigned_count = 0;
        for (entry, is_selected) in entries.iter_mut().zip(selection).filter(|(entry, _)| entry.splits.is_empty()) {
            entry.splits = Splits::TRAIN;
            unassigned_count += usize::from(*is_selected);
        }
        if unassigned_count > 0 {
            let message =
                format!("in no split, and therefore in the train split: {}", format_count(unassigned_count, "clip"));
            self.inventory.add_finding(Finding::note(Code::Splits, message).file(&self.root));
        }
    }

    /// Excludes the `files` that have the directory and the stem of a listed clip.
    fn exclude_other_containers(&mut self, files: &[PathBuf], clips: &[Result<ResolvedClip>]) {
        let stems: HashSet<PathBuf> = clips.iter().flatten().map(|clip| clip.audio_path.with_extension("")).collect();
        for file in files.iter().filter(|file| is_audio(file) && stems.contains(&file.with_extension(""))) {
            if self.inventory.is_pending(file) {
                self.inventory.exclude_without_finding(file, "a listed clip in another container");
            }
        }
    }

    fn add_entry(&mut self, mut entry: Entry, clip: Result<ResolvedClip>) {
        let text = normalize_text(&entry.text);
        if text.is_empty() {
            entry.set_error("this clip's text is empty", "write what is said, or remove it");
        }
        let Entry { location, segment, splits, error, .. } = entry;
        match (clip, error) {
            (Ok(ResolvedClip { audio_path, repair }), None) => {
                repair.into_iter().for_each(|finding| self.inventory.add_finding(finding));
                self.utterances.push(Utterance { audio_path, segment, text, location, splits });
            }
            (Ok(clip), Some(error)) => {
                self.inventory.skip_samples(1, splits, [&*clip.audio_path, &location.file], error)
            }
            (Err(missing), error) => {
                self.inventory.skip_samples(1, splits, [&*location.file], error.unwrap_or(missing))
            }
        }
    }

    /// Merges the utterances that differ only in their splits into one that has all of those splits.
    fn merge_cross_split_duplicates(&mut self) {
        let mut merged: Vec<Utterance> = Vec::new();
        let mut indices = HashMap::new();
        for utterance in std::mem::take(&mut self.utterances) {
            let key = (utterance.audio_path.clone(), utterance.segment, utterance.text.clone());
            let first_index = *indices.entry(key).or_insert(merged.len());
            match merged.get_mut(first_index) {
                Some(first) if !utterance.splits.is_empty() && !first.splits.intersects(utterance.splits) => {
                    first.splits |= utterance.splits;
                    utterance.list_files().for_each(|file| self.inventory.use_file(file));
                }
                _ => merged.push(utterance),
            }
        }
        self.utterances = merged;
    }

    /// Returns the splits that the data declares, including those that cannot be read.
    pub fn get_declared_splits(&self) -> Splits {
        self.utterances.iter().map(|utterance| utterance.splits).collect::<Splits>()
            | self.inventory.get_splits_with_errors()
    }

    /// Rewrites each text as it is spoken in `language`.
    pub fn expand_texts(&mut self, language: Language) {
        self.utterances.par_iter_mut().for_each(|utterance| utterance.text = language.expand_text(&utterance.text));
    }

    /// Keeps the utterances for which `predicate` holds. The files of the others are excluded for `reason`.
    pub fn retain_utterances(&mut self, reason: &str, mut predicate: impl FnMut(&Utterance) -> bool) {
        for utterance in self.utterances.extract_if(.., |utterance| !predicate(utterance)) {
            utterance.list_files().for_each(|file| self.inventory.exclude_without_finding(file, reason));
        }
    }

    /// Moves the findings and the file report into `summary`. `required_splits` is `None` if all are used.
    pub fn close(mut self, required_splits: Option<Splits>, summary: &mut Summary) {
        self.inventory.check_named_splits(self.named_splits);
        self.inventory.close(required_splits, self.max_skipped, summary);
    }
}
