//! Splitting the text of a table into rows and fields.
//!
//! Many transcripts are not CSV: LJ Speech and Common Voice do not escape the quotation marks in their texts. Quoting
//! therefore applies only where a row is well-formed.

use std::path::Path;

use super::transcript::ReadContext;
use crate::audio::is_audio;
use crate::data::rules::Rules;

/// The maximum number of line breaks in one quoted field.
const MAX_CONTINUATION_COUNT: usize = 8;

pub struct Row {
    /// From 1.
    pub line_number: usize,
    /// Without trailing blank fields.
    pub fields: Vec<String>,
}

struct Line<'a> {
    number: usize,
    text: &'a str,
}

fn detect_separator(lines: &[Line]) -> char {
    let count_lines = |predicate: &dyn Fn(&str) -> bool| lines.iter().filter(|line| predicate(line.text)).count();
    let is_common = |separator: &char| 3 * count_lines(&|text| text.contains(*separator)) > lines.len();
    // A text may hold commas, but a clip's name ends at the real separator.
    let semicolon_count = count_lines(&|text| text.matches([',', ';']).next() == Some(";"));
    ['|', '\t'].into_iter().find(is_common).unwrap_or(if 2 * semicolon_count > lines.len() { ';' } else { ',' })
}

fn has_open_quote(text: &str) -> bool {
    !text.matches('"').count().is_multiple_of(2)
}

/// Returns whether each field of `line` that starts with a quotation mark also ends with the one that closes it.
fn is_well_quoted(line: &str, separator: char) -> bool {
    let mut is_inside_quotes = false;
    let is_well_formed = |part: &str| {
        let Some(content) = (if is_inside_quotes { Some(part) } else { part.strip_prefix('"') }) else { return true };
        let unescaped = content.trim_end().replace("\"\"", "");
        is_inside_quotes = !unescaped.ends_with('"');
        unescaped.matches('"').count() == usize::from(!is_inside_quotes)
    };
    line.split(separator).all(is_well_formed) && !is_inside_quotes
}

fn split_fields(line: &str, separator: char, rules: Rules) -> Vec<String> {
    let split_literally = |text: &str| text.split(separator).map(String::from).collect();
    let is_quoted = match rules {
        Rules::Format1 => line.starts_with('"') || (separator != '|' && !has_open_quote(line)),
        Rules::Current => {
            is_well_quoted(line, separator) && (separator != '|' || line.starts_with('"') || line.contains("\"\""))
        }
    };
    if !(is_quoted && line.contains('"')) {
        return split_literally(line);
    }
    let mut reader =
        csv::ReaderBuilder::new().has_headers(false).delimiter(separator as u8).from_reader(line.as_bytes());
    match reader.records().next() {
        // A spreadsheet program quoted the whole line as one field.
        Some(Ok(record)) if record.len() == 1 => split_literally(&record[0]),
        Some(Ok(record)) => record.iter().map(String::from).collect(),
        _ => split_literally(line),
    }
}

/// Returns how many of the `later` lines continue a quoted field of `first`.
fn count_continuations(first: &str, later: &[Line], separator: char, is_row: impl Fn(&str) -> bool) -> usize {
    if separator == '|' || !has_open_quote(first) || !first.contains(&format!("{separator}\"")) {
        return 0;
    }
    let Some(last_index) = later.iter().take(MAX_CONTINUATION_COUNT).position(|line| line.text.contains('"')) else {
        return 0;
    };
    let last = later[last_index].text;
    let closes_field =
        has_open_quote(last) && (last.contains(&format!("\"{separator}")) || last.trim_end().ends_with('"'));
    if closes_field && !later[..=last_index].iter().any(|line| is_row(line.text)) { last_index + 1 } else { 0 }
}

pub struct Table {
    pub separator: char,
    pub rows: Vec<Row>,
}

impl Table {
    pub fn parse(text: &str, context: &ReadContext) -> Self {
        let is_blank =
            |line: &str| line.chars().all(|character| character.is_whitespace() || "|,;\"".contains(character));
        let lines = (1..).zip(text.lines()).map(|(number, text)| Line { number, text });
        let lines: Vec<Line> = lines.filter(|line| !is_blank(line.text)).collect();
        let separator = detect_separator(&lines);
        // A quotation that spans several clips must not join their rows.
        let is_row = |line: &str| {
            let names_clip = |field: &str| context.is_clip_name(Path::new(field.trim()));
            let is_recognized = line.contains(separator) && line.split(separator).take(2).any(names_clip);
            let has_audio_path = line.split(separator).any(|field| is_audio(Path::new(field.trim())));
            context.rules == Rules::Current && (is_recognized || has_audio_path)
        };
        let mut rows = Vec::new();
        let mut remaining = &lines[..];
        while let [first, later @ ..] = remaining {
            let continuation_count = count_continuations(first.text, later, separator, is_row);
            let row_lines: Vec<&str> = remaining[..=continuation_count].iter().map(|line| line.text).collect();
            let mut fields = split_fields(&row_lines.join(" "), separator, context.rules);
            while fields.pop_if(|last| last.trim().is_empty()).is_some() {}
            rows.push(Row { line_number: first.number, fields });
            remaining = &later[continuation_count..];
        }
        Self { separator, rows }
    }
}
