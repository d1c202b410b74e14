//! The columns and keys that give a segment of a longer recording.

use std::collections::HashSet;

use checkrail_findings::{Code, Finding};

use super::transcript::Transcript;
use crate::audio::Segment;

const START_NAMES: [&str; 4] = ["offset", "start", "start_time", "begin_time"];
const END_NAMES: [&str; 2] = ["end", "end_time"];

/// The start and the end of the segment that one line of a transcript gives.
pub struct SegmentTimes {
    /// The column or key of the start time, or `None` if the line has none.
    pub start_name: Option<&'static str>,
    /// `None` if the times are invalid.
    segment: Option<Segment>,
}

impl SegmentTimes {
    /// `get_value` returns the text under a normalized name. In NeMo, a `duration` of 0 means the rest of the
    /// recording.
    pub fn parse(get_value: impl Fn(&str) -> Option<String>) -> Self {
        let get_seconds = |name: &str| Some(get_value(name)?.trim().replace(',', ".").parse().unwrap_or(f64::NAN));
        let start_name = START_NAMES.into_iter().find(|name| get_value(name).is_some());
        let start = start_name.and_then(get_seconds).unwrap_or(0.0);
        let end = get_seconds("duration").filter(|&duration| duration != 0.0).map(|duration| start + duration);
        let declared_end = END_NAMES.into_iter().find_map(get_seconds).filter(|_| start_name != Some("offset"));
        Self { start_name, segment: Segment::from_seconds(start, declared_end.or(end)) }
    }
}

/// Gives each entry of `transcript` the segment of its `times`, if `is_declared` or several entries name one recording.
/// Otherwise the times may refer to a source from which the clips were already cut.
pub fn apply_times(transcript: &mut Transcript, times: Vec<SegmentTimes>, is_declared: bool) {
    let mut lines = transcript.entries.iter().zip(&times);
    let Some((first, name)) = lines.find_map(|(entry, times)| Some((entry, times.start_name?))) else { return };
    let recordings: HashSet<_> = transcript.entries.iter().map(|entry| &entry.name).collect();
    if !is_declared && 2 * recordings.len() > transcript.entries.len() {
        let message = format!("`{name}` is not used, and the clips are read whole, since most have a single line");
        let hint = "to read segments, give a JSON Lines manifest with `offset` and `duration`";
        transcript.notes.push(first.location.locate_finding(Finding::note(Code::AmbiguousFormat, message).hint(hint)));
        return;
    }
    for (entry, times) in transcript.entries.iter_mut().zip(times) {
        match times.segment {
            Some(segment) => entry.segment = segment,
            None => entry.set_error(format!("`{name}` or the end is negative or not a number"), "give both in seconds"),
        }
    }
}
