//! Selecting the clips of one speaker, since a voice models a single speaker.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use checkrail_config::bad_setting;
use checkrail_findings::{Code, Finding, Result, format_count, normalize_name};

use super::formats::Entry;
use crate::settings::ALL_SPEAKERS;

const MAX_LISTED_COUNT: usize = 10;

/// Returns the speakers that `entries` name, each with a count of clips, the most frequent first.
fn count_speakers(entries: &[Entry]) -> Vec<(String, usize)> {
    let mut counts: BTreeMap<String, usize> = BTreeMap::new();
    let clip_entries = entries.iter().filter(|entry| !entry.name.as_os_str().is_empty());
    for speaker in clip_entries.filter_map(|entry| entry.speaker.as_deref()).filter(|speaker| !speaker.is_empty()) {
        *counts.entry(normalize_name(speaker)).or_default() += 1;
    }
    let mut counts = Vec::from_iter(counts);
    counts.sort_by_key(|&(_, count)| Reverse(count));
    counts
}

fn format_speakers(counts: &[(String, usize)]) -> String {
    let names = counts
        .iter()
        .take(MAX_LISTED_COUNT)
        .map(|(name, count)| format!("`{name}` ({})", format_count(*count, "clip")));
    names.collect::<Vec<_>>().join(", ") + if counts.len() > MAX_LISTED_COUNT { ", ..." } else { "" }
}

/// Returns, for each of `entries`, whether it is of the speaker that `setting` chooses. Entries of transcripts that
/// name no speakers are kept. Fails if there are several speakers and no choice.
pub fn select_speaker(entries: &[Entry], setting: Option<&str>, notes: &mut Vec<Finding>) -> Result<Vec<bool>> {
    let counts = count_speakers(entries);
    let has_speaker = |chosen: &str| counts.iter().any(|(name, _)| name == chosen);
    match setting.map(normalize_name) {
        Some(chosen) if has_speaker(&chosen) => {
            let is_chosen = |entry: &Entry| entry.speaker.as_deref().is_none_or(|name| normalize_name(name) == chosen);
            let selection: Vec<bool> = entries.iter().map(is_chosen).collect();
            let other_count = selection.iter().filter(|is_kept| !**is_kept).count();
            let message = format!("excluded, as not spoken by `{chosen}`: {}", format_count(other_count, "clip"));
            notes.extend((other_count > 0).then(|| Finding::note(Code::Speakers, message)));
            return Ok(selection);
        }
        Some(chosen) if chosen == ALL_SPEAKERS => {}
        Some(chosen) if counts.is_empty() => {
            let message = format!("the transcripts name no speakers, so every clip counts as spoken by `{chosen}`");
            notes.push(Finding::note(Code::Speakers, message));
        }
        Some(chosen) => {
            let finding = bad_setting("speaker", format!("the transcripts have no speaker `{chosen}`"));
            return Err(finding.hint(format!("they have {}", format_speakers(&counts))));
        }
        None if counts.len() > 1 => {
            let message = format!(
                "a voice has one speaker, and the transcripts have {}: {}",
                counts.len(),
                format_speakers(&counts)
            );
            let hint = format!(
                "choose one, as in --set speaker={}; --set speaker={ALL_SPEAKERS} uses every clip, if they are one person's",
                counts[0].0
            );
            return Err(Finding::error(Code::Speakers, message).hint(hint));
        }
        None => {}
    }
    Ok(vec![true; entries.len()])
}
