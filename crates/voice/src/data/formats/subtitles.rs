//! SRT and WebVTT subtitles, whose cues give the segments of one long recording.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::LazyLock;

use checkrail_findings::{Code, Finding, format_count};
use regex::Regex;

use super::transcript::{Entry, Location, ReadContext, Transcript};
use crate::audio::Segment;

/// Cues are joined into a sentence while it is no longer than this, and the pause between them is short.
const MAX_JOINED_SECONDS: f64 = 12.0;
const MAX_PAUSE_SECONDS: f64 = 0.5;
const TIME_ARROW: &str = "-->";
/// WebVTT's blocks that are not cues.
const BLOCK_KEYWORDS: [&str; 3] = ["NOTE", "STYLE", "REGION"];

/// Formatting tags, inline times, direction marks, and descriptions of sounds.
#[expect(clippy::expect_used, reason = "the pattern is a constant")]
static UNSPOKEN_TEXT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?m)</?\w[^<>]*>|\{\\[^{}]*\}|\[[^\[\]]*\]|^\([^()]*\)|&(?:lrm|rlm);|[♪♫]").expect("a valid pattern")
});

struct Cue {
    line_number: usize,
    /// The start and the end in seconds, or `None` if they are invalid.
    times: Option<[f64; 2]>,
    speaker: Option<String>,
    lines: Vec<String>,
}

/// Parses `[HOURS:]MINUTES:SECONDS`, where the seconds have a decimal point or comma.
fn parse_time(text: &str) -> Option<f64> {
    let fields: Vec<f64> = text.split(':').map(|field| field.replace(',', ".").parse().ok()).collect::<Option<_>>()?;
    let is_valid = matches!(fields.len(), 2 | 3) && fields.iter().all(|field| (0.0..1e6).contains(field));
    is_valid.then(|| fields.into_iter().fold(0.0, |seconds, field| 60.0 * seconds + field))
}

impl Cue {
    fn parse(line_number: usize, time_line: &str, text_lines: &[&str]) -> Self {
        let (start, remainder) = time_line.split_once(TIME_ARROW).unwrap_or_default();
        let times = parse_time(start.trim()).zip(remainder.split_whitespace().next().and_then(parse_time));
        let times = times.filter(|(start, end)| end > start).map(Into::into);
        let voice_tags = text_lines.iter().filter_map(|line| line.strip_prefix("<v")?.split_once('>'));
        let names = BTreeSet::from_iter(voice_tags.filter_map(|(tag, _)| Some(tag.split_once(' ')?.1)));
        // A cue with two speakers belongs to neither.
        let speaker = (!names.is_empty()).then(|| Vec::from_iter(names).join(" and "));
        let markup = text_lines.join("\n");
        let escaped_text = UNSPOKEN_TEXT.replace_all(&markup, "");
        let text = html_escape::decode_html_entities(&escaped_text);
        let lines = text.lines().map(|line| line.trim().trim_start_matches("- ").trim_start_matches(">>").trim());
        Self { line_number, times, speaker, lines: lines.filter(|line| !line.is_empty()).map(String::from).collect() }
    }

    /// Appends `next` if it continues this cue's sentence, and returns whether it did.
    fn try_join(&mut self, next: &mut Self) -> bool {
        let (Some([start, end]), Some([next_start, next_end])) = (self.times, next.times) else { return false };
        let last_line = self.lines.last().map_or("", |line| line.trim_end_matches(['"', '”', '\'', '’']));
        let is_continued = !last_line.ends_with(['.', '?', '!', '。', '？', '！', '।', '؟'])
            && self.speaker == next.speaker
            && (start..=end + MAX_PAUSE_SECONDS).contains(&next_start)
            && (end..=start + MAX_JOINED_SECONDS).contains(&next_end);
        if is_continued {
            self.times = Some([start, next_end]);
            self.lines.append(&mut next.lines);
        }
        is_continued
    }
}

/// A cue's text is everything up to the next cue, apart from that cue's identifier and WebVTT's other blocks.
fn parse_cues(text: &str) -> Vec<Cue> {
    let mut lines: Vec<(usize, &str)> = (1..).zip(text.lines().map(str::trim)).collect();
    // A second conversion of line endings leaves an empty line after each.
    if lines.iter().skip(1).step_by(2).all(|(_, line)| line.is_empty()) {
        lines = lines.into_iter().step_by(2).collect();
    }
    let starts = Vec::from_iter((0..lines.len()).filter(|&index| lines[index].1.contains(TIME_ARROW)));
    let header = lines[..starts.first().copied().unwrap_or(0)].iter().map(|&(_, line)| line);
    let is_vtt = header.clone().any(|line| line.starts_with("WEBVTT"));
    let is_number = |line: &str| line.parse::<u32>().is_ok();
    let has_numbers = !is_vtt && header.rev().find(|line| !line.is_empty()).is_some_and(is_number);
    let ends = starts.iter().skip(1).copied().chain([lines.len()]);
    let parse_cue = |(&start, end): (&usize, usize)| {
        let body = Vec::from_iter(lines[start + 1..end].iter().map(|&(_, line)| line));
        let has_next = end < lines.len();
        let has_identifier = has_next && is_vtt && matches!(body[..], [.., "", last] if !last.is_empty());
        let blocks = body[..body.len() - usize::from(has_identifier)].split(|line| line.is_empty()).enumerate();
        let is_text = |&(index, block): &(usize, &[&str])| {
            let keyword = block.first().and_then(|line| line.split_whitespace().next()).unwrap_or_default();
            !(is_vtt && index > 0 && BLOCK_KEYWORDS.contains(&keyword))
        };
        let mut text_lines = Vec::from_iter(blocks.filter(is_text).flat_map(|(_, block)| block).copied());
        text_lines.pop_if(|line| has_next && has_numbers && is_number(line));
        Cue::parse(lines[start].0, lines[start].1, &text_lines)
    };
    starts.iter().zip(ends).map(parse_cue).collect()
}

/// Removes the lines that a cue repeats from the one before it, if the captions scroll.
fn remove_scrolled_lines(cues: &mut [Cue]) {
    let pairs = cues.array_windows();
    let scroll_count =
        pairs.filter(|[cue, next]| next.lines.len() > 1 && cue.lines.last() == next.lines.first()).count();
    if 4 * scroll_count < cues.len() {
        return;
    }
    let mut last_line = String::new();
    for cue in cues {
        cue.lines.retain(|line| *line != last_line);
        last_line = cue.lines.last().cloned().unwrap_or(last_line);
    }
}

/// Returns the name of the recording of `file`: its stem, without a language such as `.en`.
pub fn get_recording_name(file: &Path, context: &ReadContext) -> String {
    let stem = Path::new(file.file_stem().unwrap_or_default());
    let short_stem = stem.with_extension("");
    let has_clip = |stem: &Path| context.has_clip(&stem.with_added_extension("wav"));
    (if has_clip(stem) || !has_clip(&short_stem) { stem } else { &short_stem }).to_string_lossy().into_owned()
}

pub fn parse_subtitles(file: &Path, text: &str, context: &ReadContext) -> Transcript {
    let mut cues = parse_cues(text);
    remove_scrolled_lines(&mut cues);
    let mut transcript = Transcript::default();
    let unspoken_count = cues.extract_if(.., |cue| cue.lines.is_empty()).count();
    if unspoken_count > 0 {
        let message = format!("without new spoken text, and not used: {}", format_count(unspoken_count, "cue"));
        transcript.notes.push(Finding::note(Code::Format, message).file(file));
    }
    cues.dedup_by(|next, cue| cue.try_join(next));
    let name = get_recording_name(file, context);
    for Cue { line_number, times, speaker, lines } in cues {
        let mut entry = Entry { speaker, ..Entry::new(Location::at_line(file, line_number), &name, &lines.join(" ")) };
        match times.and_then(|[start, end]| Segment::from_seconds(start, Some(end))) {
            Some(segment) => entry.segment = segment,
            None => entry.set_error("this cue's times are invalid", "write them as 00:01:02,500 --> 00:01:04,000"),
        }
        transcript.entries.push(entry);
    }
    transcript
}
