//! Kaldi's data directories: `wav.scp` and `text`, and optionally `segments` and `utt2spk`.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use checkrail_dataset::list_parent_directories;
use checkrail_findings::{Encoding, Result, parent_directory};

use super::transcript::{Entry, Location, Transcript};
use crate::audio::Segment;

pub const RECORDINGS_FILE: &str = "wav.scp";
pub const TEXTS_FILE: &str = "text";
const SEGMENTS_FILE: &str = "segments";
const SPEAKERS_FILE: &str = "utt2spk";
const ID_HINT: &str = "give each id one line in each file, as Kaldi's utils/fix_data_dir.sh does";

/// Returns the files that are read along with `recordings_file`, and that file.
pub fn list_files(recordings_file: &Path) -> Vec<PathBuf> {
    let paths =
        [RECORDINGS_FILE, TEXTS_FILE, SEGMENTS_FILE, SPEAKERS_FILE].map(|name| recordings_file.with_file_name(name));
    paths.into_iter().filter(|path| path.is_file()).collect()
}

/// Returns the `wav.scp` of the data directory that `file` is part of.
pub fn find_recordings_file(file: &Path) -> Option<PathBuf> {
    let recordings_file = file.with_file_name(RECORDINGS_FILE);
    (recordings_file.is_file() && list_files(&recordings_file).iter().any(|path| path == file))
        .then_some(recordings_file)
}

struct Line {
    location: Location,
    id: String,
    value: String,
}

/// A file whose lines are an id, white space and a value.
struct KeyedFile {
    name: &'static str,
    lines: Vec<Line>,
    /// Indices into `lines`. `None` for an id with different values.
    indices: HashMap<String, Option<usize>>,
}

impl KeyedFile {
    fn read(directory: &Path, name: &'static str, encoding: Encoding) -> Result<Self> {
        let path = directory.join(name);
        let mut file = Self { name, lines: Vec::new(), indices: HashMap::new() };
        for (line_number, text) in (1..).zip(encoding.read_file(&path)?.lines().map(str::trim)) {
            let (id, value) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
            if id.is_empty() {
                continue;
            }
            let line =
                Line { location: Location::at_line(&path, line_number), id: id.into(), value: value.trim().into() };
            let index = file.indices.entry(id.into()).or_insert(Some(file.lines.len()));
            *index = index.filter(|&index| file.lines.get(index).is_none_or(|first| first.value == line.value));
            file.lines.push(line);
        }
        Ok(file)
    }

    fn read_optional(directory: &Path, name: &'static str, encoding: Encoding) -> Result<Option<Self>> {
        directory.join(name).symlink_metadata().is_ok().then(|| Self::read(directory, name, encoding)).transpose()
    }

    /// Returns the value for `id`, or else sets the error of `entry`.
    fn look_up(&self, id: &str, entry: &mut Entry) -> Option<&str> {
        match self.indices.get(id) {
            Some(Some(index)) => return Some(&self.lines[*index].value),
            Some(None) => entry.set_error(format!("`{}` has different lines for `{id}`", self.name), ID_HINT),
            None => entry.set_error(format!("`{}` has no line for `{id}`", self.name), ID_HINT),
        }
        None
    }
}

/// Parses `START END [CHANNEL]`. An end of -1 is the end of the recording, and channels count from 0.
fn parse_segment(fields: &[&str]) -> Option<Segment> {
    let ([start, end] | [start, end, _]) = fields else { return None };
    let end_seconds = Some(end.parse().ok()?).filter(|&seconds| seconds != -1.0);
    let channel = fields.get(2).map(|channel| channel.parse()).transpose().ok()?;
    Some(Segment { channel, ..Segment::from_seconds(start.parse().ok()?, end_seconds)? })
}

struct DataDirectory {
    /// The directory and those above it. Paths in `wav.scp` are relative to the recipe's directory, which is one of
    /// them.
    base_directories: Vec<PathBuf>,
    recordings: KeyedFile,
    segments: Option<KeyedFile>,
    speakers: Option<KeyedFile>,
}

impl DataDirectory {
    /// Sets the clip and the speaker of `entry`, or else its error.
    fn complete_entry(&self, id: &str, entry: &mut Entry) -> Option<()> {
        let mut recording_id = id;
        if let Some(segments) = &self.segments {
            let fields: Vec<&str> = segments.look_up(id, entry)?.split_whitespace().collect();
            let Some(segment) = fields.get(1..).and_then(parse_segment) else {
                let hint = "write a line as UTTERANCE RECORDING START END, with times in seconds";
                entry.set_error(format!("`{SEGMENTS_FILE}` has an invalid line for `{id}`"), hint);
                return None;
            };
            recording_id = fields[0];
            entry.segment = segment;
        }
        let path = self.recordings.look_up(recording_id, entry)?;
        if path.ends_with('|') {
            let message = format!("`{RECORDINGS_FILE}` has a command for `{recording_id}`, and commands are never run");
            entry.set_error(message, "write the command's output to a file, and put that file's path in wav.scp");
            return None;
        }
        let name = PathBuf::from(path.replace('\\', "/"));
        entry.name =
            self.base_directories.iter().map(|base| base.join(&name)).find(|path| path.is_file()).unwrap_or(name);
        // Kaldi's convention for an unknown speaker is the utterance's own id.
        let speaker = self.speakers.as_ref()?.look_up(id, entry)?;
        entry.speaker = (speaker != id).then(|| speaker.into());
        Some(())
    }
}

/// Reads the data directory of `recordings_file`. It has an entry for each utterance that `text`, `segments` or,
/// without segments, `wav.scp` lists.
pub fn read_kaldi(recordings_file: &Path, encoding: Encoding) -> Result<Transcript> {
    let directory = parent_directory(recordings_file);
    let texts = KeyedFile::read(directory, TEXTS_FILE, encoding)?;
    let real_directory = Path::new(".").join(directory).canonicalize();
    let data = DataDirectory {
        base_directories: real_directory.into_iter().chain(list_parent_directories(directory)).collect(),
        recordings: KeyedFile::read(directory, RECORDINGS_FILE, encoding)?,
        segments: KeyedFile::read_optional(directory, SEGMENTS_FILE, encoding)?,
        speakers: KeyedFile::read_optional(directory, SPEAKERS_FILE, encoding)?,
    };
    let utterances = &data.segments.as_ref().unwrap_or(&data.recordings).lines;
    let untranscribed = utterances.iter().filter(|line| !texts.indices.contains_key(&line.id));
    let read_entry = |line: &Line| {
        let mut entry = Entry::new(line.location.clone(), "", "");
        entry.text = texts.look_up(&line.id, &mut entry).unwrap_or_default().into();
        data.complete_entry(&line.id, &mut entry);
        entry
    };
    Ok(Transcript {
        entries: texts.lines.iter().chain(untranscribed).map(read_entry).collect(),
        ..Transcript::default()
    })
}
