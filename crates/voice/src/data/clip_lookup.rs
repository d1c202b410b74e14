//! Finding the clip that each entry of a transcript names.

use std::path::{Path, PathBuf};

use checkrail_dataset::{Locator, Query, Resolution};
use checkrail_findings::{Code, Finding, Result};

use super::formats::Entry;
use super::media::MEDIA;

/// The clip of an entry.
pub struct ResolvedClip {
    pub audio_path: PathBuf,
    /// Reports that the clip was found in another directory than the entry names.
    pub repair: Option<Finding>,
}

/// Returns the clip of each of `entries`, or why it has none. `files` are those under `root`.
pub fn resolve_clips(entries: &[Entry], root: &Path, files: &[PathBuf]) -> Vec<Result<ResolvedClip>> {
    let queries = entries.iter().map(|entry| Query {
        label_file: &entry.location.file,
        names: if entry.name.as_os_str().is_empty() { &[] } else { std::slice::from_ref(&entry.name) },
        is_per_sample: entry.location.line_number.is_none(),
        splits: entry.splits,
        searches_outside: false,
    });
    let resolutions = Locator::new(MEDIA, root, Some(files), None).resolve(&queries.collect::<Vec<_>>());
    let interpret = |(entry, resolution): (&Entry, Resolution)| {
        let name = entry.name.display();
        let message = match resolution {
            Resolution::Found(audio_path) => return Ok(ResolvedClip { audio_path, repair: None }),
            Resolution::Moved(audio_path) => {
                let message =
                    format!("`{name}` is read from another directory than this line implies: {}", audio_path.display());
                let finding = Finding::repaired(Code::MissingClip, message).hint("check that it is the same clip");
                let repair = Some(entry.location.locate_finding(finding));
                return Ok(ResolvedClip { audio_path, repair });
            }
            Resolution::Missing if entry.name.as_os_str().is_empty() => "this line names no clip".into(),
            Resolution::Missing => format!("there is no clip `{name}`"),
            Resolution::Ambiguous(first, second) => {
                format!("`{name}` could be {} or {}", first.display(), second.display())
            }
            Resolution::Superseded(audio_path, owner) => {
                format!("there is no clip `{name}`; {} belongs to {}", audio_path.display(), entries[owner].location)
            }
        };
        let hint = "put the clip in the transcript's directory or below it, or correct its path";
        Err(entry.location.locate_finding(Finding::skipped(Code::MissingClip, message).hint(hint)))
    };
    entries.iter().zip(resolutions).map(interpret).collect()
}
