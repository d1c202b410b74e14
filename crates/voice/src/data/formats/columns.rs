//! Which column of a table holds what: from the names in its header, or else from its values.

use std::collections::HashSet;

use checkrail_dataset::Splits;
use checkrail_findings::{Code, Finding, normalize_name};

use super::rows::Row;

pub const CLIP_NAMES: [&str; 12] = [
    "audio_file",
    "audio_filepath",
    "audio_path",
    "audio",
    "wav_filename",
    "wav",
    "file_name",
    "filename",
    "file",
    "path",
    "clip",
    "id",
];
/// The most processed text comes first. Phonemes are the text only if there is no other.
pub const TEXT_NAMES: [&str; 12] = [
    "normalized_text",
    "normalised_text",
    "normalized_transcription",
    "normalized",
    "transcription",
    "transcript",
    "text",
    "sentence",
    "raw_text",
    "text_normalized",
    "phonemes",
    "ipa",
];
pub const SPEAKER_NAMES: [&str; 8] =
    ["speaker", "speaker_name", "speaker_id", "speakerid", "client_id", "spk_id", "spk", "voice"];
pub const SPLIT_NAMES: [&str; 4] = ["split", "subset", "set", "partition"];
/// Columns beyond these are not examined for their role.
const MAX_COLUMN_COUNT: usize = 16;
/// The text column is chosen from this many rows.
const MAX_SAMPLED_ROW_COUNT: usize = 2000;
/// In a table with fewer rows than this, a speaker's name need not repeat.
const MIN_ROW_COUNT_FOR_REPEATS: usize = 12;

/// Returns the form in which column names and manifest keys are compared.
pub fn normalize_column_name(name: &str) -> String {
    normalize_name(name.trim()).to_lowercase().replace([' ', '-'], "_")
}

/// Returns the note that the column `used_label`, which holds `example`, was preferred to the column `other_label`.
pub fn report_text_choice(used_label: &str, example: &str, other_label: &str) -> Finding {
    let example: String = example.trim().chars().take(60).collect();
    let message =
        format!("texts are read from column {used_label}, as in `{example}`; column {other_label} has others");
    let hint = format!("`speak` needs text of the same kind; --set text_column={other_label} chooses the other column");
    Finding::note(Code::AmbiguousFormat, message).hint(hint)
}

/// The role of each column of a table. Column indices count from 0.
pub struct Columns {
    pub count: usize,
    pub clip: usize,
    /// The columns that hold texts. The first is the one to use.
    pub texts: Vec<usize>,
    pub speaker: Option<usize>,
    pub split: Option<usize>,
    /// The names in the header, if there is one.
    pub names: Option<Vec<String>>,
}

fn list_values(rows: &[Row], column: usize) -> impl Iterator<Item = &str> {
    rows.iter()
        .filter_map(move |row| row.fields.get(column))
        .map(|field| field.trim())
        .filter(|value| !value.is_empty())
}

fn count_distinct(rows: &[Row], column: usize) -> usize {
    list_values(rows, column).collect::<HashSet<_>>().len()
}

/// Returns the columns whose values vary and have many letters, the last one first.
fn infer_text_columns(rows: &[Row], column_count: usize) -> Vec<usize> {
    struct Statistics {
        column: usize,
        letter_count: usize,
        distinct_count: usize,
    }
    let measure_column = |column: usize| {
        let values =
            || rows.iter().take(MAX_SAMPLED_ROW_COUNT).filter_map(|row| row.fields.get(column).or(row.fields.last()));
        let letter_count = values().flat_map(|value| value.matches(char::is_alphabetic)).count();
        Statistics { column, letter_count, distinct_count: values().collect::<HashSet<_>>().len().min(letter_count) }
    };
    let mut candidates: Vec<Statistics> = (1..column_count.min(MAX_COLUMN_COUNT)).map(measure_column).collect();
    let max_distinct_count = candidates.iter().map(|column| column.distinct_count).max().unwrap_or(0);
    candidates.retain(|column| 3 * column.distinct_count > 2 * max_distinct_count);
    let max_letter_count = candidates.iter().map(|column| column.letter_count).max().unwrap_or(0);
    candidates.retain(|column| 2 * column.letter_count >= max_letter_count);
    if candidates.is_empty() { vec![1] } else { candidates.iter().rev().map(|text| text.column).collect() }
}

/// Returns whether `column` holds a few labels, such as speakers' names, and neither texts nor measurements.
fn is_categorical(rows: &[Row], column: usize, text_column: usize) -> bool {
    let is_measurement = |value: &str| value.contains(['.', ',']) && value.replace(',', ".").parse::<f64>().is_ok();
    let has_phrases = |column: usize| list_values(rows, column).any(|value| value.contains(' '));
    let has_repeats = 3 * count_distinct(rows, column) <= 2 * count_distinct(rows, text_column);
    let has_short_labels = rows.len() < MIN_ROW_COUNT_FOR_REPEATS && !has_phrases(column) && has_phrases(text_column);
    2 * list_values(rows, column).count() > rows.len()
        && !list_values(rows, column).any(is_measurement)
        && (has_repeats || has_short_labels)
}

/// Returns whether `column` is the flag in DC-TTS's `path|unused|text|flag|seconds`.
fn is_quotation_flag(rows: &[Row], column: usize, column_count: usize) -> bool {
    column == 3 && column_count == 5 && list_values(rows, column).all(|value| matches!(value, "0" | "1"))
}

fn is_split_name(value: &str) -> bool {
    value.chars().all(char::is_alphabetic) && !Splits::from_name(value).is_empty()
}

impl Columns {
    /// Returns the columns if `header` names those of the clip and of the text. `text_name` is the user's choice.
    pub fn from_header(header: &[String], rows: &[Row], text_name: Option<&str>) -> Option<Self> {
        let names: Vec<String> = header.iter().map(|name| normalize_column_name(name)).collect();
        let find_name = |known: &str| names.iter().position(|name| name == known);
        let find_any = |known: &[&str]| known.iter().find_map(|known| find_name(known));
        let chosen_text = text_name.and_then(|name| find_name(&normalize_column_name(name)));
        let texts: Vec<usize> = chosen_text.into_iter().chain(TEXT_NAMES.into_iter().filter_map(find_name)).collect();
        let clip = find_any(&CLIP_NAMES).or(chosen_text.map(|_| 0))?;
        let has_splits = |&column: &usize| list_values(rows, column).any(|value| !Splits::from_name(value).is_empty());
        (!texts.is_empty()).then(|| Self {
            count: header.len(),
            clip,
            texts,
            speaker: find_any(&SPEAKER_NAMES),
            split: SPLIT_NAMES.into_iter().filter_map(find_name).find(has_splits),
            names: Some(header.iter().map(|name| name.trim().into()).collect()),
        })
    }

    /// Returns the columns of a table without a header. `may_hold_separator` is whether texts may contain the
    /// separator.
    pub fn infer(rows: &[Row], may_hold_separator: bool) -> Self {
        let mut counts: Vec<usize> = rows.iter().map(|row| row.fields.len()).filter(|&count| count > 1).collect();
        counts.sort_unstable();
        // Where some rows have fewer commas than others, the rest are part of the texts, unless the shortest rows have
        // only a speaker's name.
        let median_count = counts.get(counts.len() / 2).copied().unwrap_or(2);
        let has_speakers = median_count > 2 && 3 * count_distinct(rows, 1) <= 2 * count_distinct(rows, 2);
        let min_count = counts.iter().copied().find(|&count| count > 2 || !has_speakers).unwrap_or(2);
        let count = if may_hold_separator { min_count } else { median_count };
        let texts = infer_text_columns(rows, count);
        let others = || (1..count.min(MAX_COLUMN_COUNT)).filter(|column| !texts.contains(column));
        let has_splits =
            |&column: &usize| 2 * list_values(rows, column).filter(|value| is_split_name(value)).count() > rows.len();
        let split = others().find(has_splits);
        let may_name_speakers = |&column: &usize| {
            Some(column) != split && is_categorical(rows, column, texts[0]) && !is_quotation_flag(rows, column, count)
        };
        // A column that varies has priority over a constant one, such as a language.
        let speaker = others().filter(may_name_speakers).min_by_key(|&column| count_distinct(rows, column) == 1);
        Self { count, clip: 0, texts, speaker, split, names: None }
    }

    /// Returns the name of `column`, or else its number from 1. The setting `text_column` accepts either.
    pub fn get_label(&self, column: usize) -> String {
        self.names.as_ref().and_then(|names| names.get(column).cloned()).unwrap_or_else(|| (column + 1).to_string())
    }
}
