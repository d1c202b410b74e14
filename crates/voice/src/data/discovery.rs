//! Finding the transcripts under a directory, and choosing those that make up the data.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use checkrail_dataset::{Inventory, Splits};
use checkrail_findings::{
    Code, DecodedText, Finding, Result, lowercase_extension, lowercase_file_name, parent_directory,
};

use super::formats::manifest::parse_manifest;
use super::formats::subtitles::{get_recording_name, parse_subtitles};
use super::formats::table::parse_table;
use super::formats::{Entry, Format, Location, ReadContext, Transcript, kaldi};
use super::rules::{Rules, get_format_1_splits};

/// The conventional file names of transcripts, in order of priority.
const CONVENTIONAL_NAMES: [&str; 8] = [
    "metadata.csv",
    "transcript.csv",
    "metadata.txt",
    "transcript.txt",
    "metadata.jsonl",
    "manifest.jsonl",
    "manifest.json",
    kaldi::RECORDINGS_FILE,
];
/// Names of data directories in Kaldi's and ESPnet's recipes, whose words suggest another split.
const RECIPE_SPLITS: [(&str, Splits); 4] = [
    ("tr_no_dev", Splits::TRAIN),
    ("train_no_dev", Splits::TRAIN),
    ("train_dev", Splits::VAL),
    ("eval1", Splits::TEST),
];
/// A file is read in full only if a prefix of this length names a clip. One clip's text is never longer.
const HEAD_BYTES: u64 = 64 << 10;
/// Text files with these stems are documentation, and not the texts of missing clips.
const DOCUMENT_STEMS: [&str; 5] = ["readme", "license", "licence", "copying", "notes"];

/// Returns the index of the name of `file` in [`CONVENTIONAL_NAMES`].
pub fn get_name_priority(file: &Path) -> Option<usize> {
    let name = lowercase_file_name(file);
    CONVENTIONAL_NAMES.iter().position(|conventional| *conventional == name)
}

/// A transcript that is part of the data.
pub struct TranscriptSource {
    /// The files that it is read from.
    pub files: Vec<PathBuf>,
    /// The splits that its path declares.
    pub splits: Splits,
    pub transcript: Transcript,
}

fn parse_text(format: Format, file: &Path, text: &str, context: &ReadContext) -> Transcript {
    match format {
        Format::Manifest => parse_manifest(file, text, context),
        Format::Subtitles => parse_subtitles(file, text, context),
        _ => parse_table(file, text, context),
    }
}

/// Reads all of the transcript `file`. With invalid bytes it has an error, and also entries by which it can be ranked.
pub fn read_source(format: Format, file: &Path, splits: Splits, context: &ReadContext) -> TranscriptSource {
    let encoding = context.options.encoding;
    let parse = |DecodedText { text, error }| {
        let transcript = parse_text(format, file, &text, context);
        Transcript { error: error.or(transcript.error), ..transcript }
    };
    let result = match format {
        Format::Kaldi => kaldi::read_kaldi(file, encoding),
        _ => encoding.decode_file(file, u64::MAX).map(parse),
    };
    let mut transcript = result.unwrap_or_else(|error| Transcript { error: Some(error), ..Transcript::default() });
    if transcript.entries.is_empty() {
        let finding = Finding::error(Code::NoLabels, "this transcript lists no clip").file(file);
        transcript.error.get_or_insert(finding.hint(match format {
            Format::Subtitles => "write cues with times, such as 00:01:02,500 --> 00:01:04,000, and a text",
            _ => "write a line for each clip, such as NAME|TEXT",
        }));
    }
    transcript.notes.insert(0, Finding::note(Code::Format, format!("read as {}", format.get_description())).file(file));
    TranscriptSource {
        files: if format == Format::Kaldi { kaldi::list_files(file) } else { vec![file.into()] },
        splits,
        transcript,
    }
}

fn has_letters(entry: &Entry) -> bool {
    entry.text.contains(char::is_alphabetic)
}

/// Returns whether the start of `file` has a clip's name with a text.
fn probe_transcript(format: Format, file: &Path, context: &ReadContext) -> Result<bool> {
    // Without its NULs, UTF-16 that lacks a byte order mark is recognized, and then gets the error about its encoding.
    let head = context.options.encoding.decode_file(file, HEAD_BYTES)?.text.replace('\0', "");
    let is_small = file.metadata().is_ok_and(|metadata| metadata.len() <= HEAD_BYTES);
    let Transcript { entries, error, .. } = parse_text(format, file, &head, context);
    let has_text = |entry: &Entry| error.is_some() || has_letters(entry) || (is_small && !entry.text.is_empty());
    Ok(entries.iter().any(|entry| context.is_clip_name(&entry.name) && has_text(entry)))
}

/// Returns whether `file` is in one of the parts that Kaldi's `split_data.sh` copies from a data directory.
fn is_kaldi_part(file: &Path) -> bool {
    let parts_directory = parent_directory(parent_directory(file));
    lowercase_file_name(parts_directory).starts_with("split")
        && parts_directory.with_file_name(kaldi::RECORDINGS_FILE).is_file()
}

pub struct Discovery<'a> {
    pub root: &'a Path,
    pub context: &'a ReadContext<'a>,
    pub inventory: &'a mut Inventory,
}

impl Discovery<'_> {
    fn get_path_splits(&self, path: &Path) -> Splits {
        let relative = path.strip_prefix(self.root).unwrap_or(path);
        let recipe_split = RECIPE_SPLITS.into_iter().find(|(name, _)| parent_directory(relative).ends_with(name));
        match self.context.rules {
            Rules::Current => recipe_split.map_or(Splits::from_path(relative), |(_, split)| split).resolve_trainval(),
            Rules::Format1 => get_format_1_splits(relative),
        }
    }

    /// Returns the transcripts among `files`, the most likely first.
    fn read_candidates(&mut self, files: &[&Path]) -> Vec<TranscriptSource> {
        let context = self.context;
        let mut candidates = Vec::new();
        let recordings_files = files.iter().filter(|file| Format::from_path(file) == Some(Format::Kaldi));
        let recipe_directories: HashSet<&Path> =
            recordings_files.map(|file| parent_directory(parent_directory(file))).collect();
        for &file in files {
            let lacks_recordings = file.ends_with(kaldi::TEXTS_FILE)
                && recipe_directories.contains(parent_directory(parent_directory(file)))
                && kaldi::find_recordings_file(file).is_none();
            if lacks_recordings
                && let splits = self.get_path_splits(file)
                && !splits.is_empty()
            {
                let message = format!("this Kaldi data directory has no `{}`", kaldi::RECORDINGS_FILE);
                let finding = Finding::error(Code::UnreadableSplit, message).file(file);
                self.inventory.fail_split(splits, finding.hint("add it, or remove the directory"));
            }
            let is_supported = |&format: &Format| format == Format::Table || context.rules == Rules::Current;
            let Some(format) = Format::from_path(file).filter(is_supported) else { continue };
            let splits = self.get_path_splits(file);
            if is_kaldi_part(file) {
                self.inventory.exclude_without_finding(file, "a copy of a part of a Kaldi data directory");
                continue;
            }
            match if get_name_priority(file).is_some() { Ok(true) } else { probe_transcript(format, file, context) } {
                Ok(true) => candidates.push(read_source(format, file, splits, context)),
                Ok(false) => {}
                Err(finding) => self.inventory.skip_samples(0, Splits::NONE, [file], finding),
            }
        }
        if context.rules == Rules::Format1 {
            candidates.retain(|TranscriptSource { files, transcript, .. }| {
                let names_clip =
                    transcript.entries.iter().any(|entry| context.has_clip(&entry.name) || entry.name.is_absolute());
                get_name_priority(&files[0]).is_some() || (transcript.error.is_none() && names_clip)
            });
        }
        candidates.sort_by_cached_key(|TranscriptSource { files, transcript, .. }| {
            let resolved_count = transcript.entries.iter().filter(|entry| context.has_clip(&entry.name)).count();
            let text_count = transcript.entries.iter().filter(|entry| has_letters(entry)).count();
            let name_priority = get_name_priority(&files[0]).unwrap_or(usize::MAX);
            (name_priority, 2 * text_count < transcript.entries.len(), Reverse(resolved_count))
        });
        candidates
    }

    /// Reads a file that holds the text of the clip with the same stem.
    fn read_text_file(&self, file: &Path) -> TranscriptSource {
        let mut transcript = Transcript::default();
        let name = file.file_stem().unwrap_or_default();
        let mut entry =
            Entry { name: name.into(), ..Entry::new(Location { file: file.into(), line_number: None }, "", "") };
        match self.context.options.encoding.decode_file(file, HEAD_BYTES) {
            Ok(_) if file.metadata().is_ok_and(|metadata| metadata.len() > HEAD_BYTES) => {
                entry
                    .set_error("this file is too long for one clip's text", "cut the clip and its text into sentences");
            }
            Ok(DecodedText { error: Some(error), .. }) if self.context.rules == Rules::Format1 => {
                entry.error = Some(error)
            }
            Ok(DecodedText { text, error }) => {
                entry.text = text;
                transcript.error = error;
            }
            Err(finding) => entry.error = Some(finding),
        }
        transcript.entries.push(entry);
        TranscriptSource { files: vec![file.into()], splits: self.get_path_splits(parent_directory(file)), transcript }
    }

    /// Reads `sidecar_files`, each of which has the stem of a clip, and the text files among `others` in the same
    /// directories, whose clips are missing.
    fn read_text_files(
        &mut self,
        sidecar_files: &[&Path],
        others: &[&Path],
        candidates: &[TranscriptSource],
    ) -> Vec<TranscriptSource> {
        let directories: HashSet<&Path> = sidecar_files.iter().map(|file| parent_directory(file)).collect();
        let transcripts: HashSet<&Path> = candidates.iter().map(|source| &*source.files[0]).collect();
        let is_orphan = |file: &&&Path| {
            let is_document = DOCUMENT_STEMS.contains(&&*lowercase_file_name(&file.with_extension("")));
            is_text_file(file)
                && directories.contains(parent_directory(file))
                && !is_document
                && !transcripts.contains(**file)
        };
        let orphans = others.iter().filter(is_orphan).filter(|_| self.context.rules == Rules::Current);
        let sources = sidecar_files.iter().chain(orphans).map(|file| self.read_text_file(file)).collect();
        self.inventory
            .add_finding(Finding::note(Code::Format, "read as clips with a text file for each").file(self.root));
        sources
    }

    /// Reads the subtitle `files`. Two for one recording may be in different languages, so they are an error.
    fn read_subtitles(&self, files: &[&Path]) -> Vec<TranscriptSource> {
        let mut files_by_recording = HashMap::new();
        let read_file = |&file: &&'_ Path| {
            let mut source =
                read_source(Format::Subtitles, file, self.get_path_splits(parent_directory(file)), self.context);
            let recording = file.with_file_name(get_recording_name(file, self.context));
            if let Some(other) = files_by_recording.insert(recording, file.display().to_string()) {
                let finding =
                    Finding::error(Code::AmbiguousFormat, format!("{other} has subtitles for the same recording"));
                source.transcript.error =
                    Some(finding.file(file).hint("move one of the two away, or give one as DATA"));
            }
            source
        };
        files.iter().map(read_file).collect()
    }

    /// Returns the transcripts among `files`: those of the splits if one is for training, else those with a
    /// conventional name, else a text file for each clip, else the one that names the most clips, else subtitles.
    /// Apart from subtitles, at most one transcript is chosen for each directory and split.
    pub fn choose_sources(&mut self, files: &[PathBuf]) -> Vec<TranscriptSource> {
        let is_sidecar = |file: &&Path| is_text_file(file) && self.context.has_clip(&file.with_extension("wav"));
        let (sidecar_files, others): (Vec<&Path>, Vec<&Path>) =
            files.iter().map(PathBuf::as_path).partition(is_sidecar);
        let (subtitle_files, others): (Vec<&Path>, Vec<&Path>) =
            others.into_iter().partition(|file| Format::from_path(file) == Some(Format::Subtitles));
        let candidates = self.read_candidates(&others);
        let is_conventional = |source: &TranscriptSource| get_name_priority(&source.files[0]).is_some();
        let has_train = candidates.iter().any(|source| source.splits.intersects(Splits::TRAIN));
        let has_conventional = candidates.iter().any(is_conventional);
        let mut sources = Vec::new();
        if has_train || has_conventional || sidecar_files.is_empty() {
            let note =
                Finding::note(Code::AmbiguousFormat, "this text file is not used, because there is a transcript");
            sidecar_files.iter().for_each(|file| self.inventory.exclude_file(file, note.clone()));
        } else {
            sources = self.read_text_files(&sidecar_files, &others, &candidates);
        }
        let mut needs_main_source = sources.is_empty() && !has_conventional;
        let mut chosen_keys = HashSet::new();
        for source in candidates {
            let is_split = !source.splits.is_empty() && (has_train || self.context.rules == Rules::Current);
            let is_eligible =
                is_split || (!has_train && (is_conventional(&source) || std::mem::take(&mut needs_main_source)));
            if is_eligible && chosen_keys.insert((parent_directory(&source.files[0]).to_path_buf(), source.splits)) {
                sources.push(source);
            } else {
                let note = Finding::note(Code::AmbiguousFormat, "this transcript is not used");
                self.inventory.exclude_file(&source.files[0], note.hint("give its path as DATA to use it"));
            }
        }
        if sources.is_empty() {
            return self.read_subtitles(&subtitle_files);
        }
        for file in subtitle_files {
            let note =
                Finding::note(Code::AmbiguousFormat, "these subtitles are not used, because there is a transcript");
            self.inventory.exclude_file(file, note.hint("give their path as DATA to use them"));
        }
        sources
    }
}

fn is_text_file(file: &Path) -> bool {
    matches!(&*lowercase_extension(file), "txt" | "lab")
}
