//! JSON Lines manifests: NeMo's, with `audio_filepath`, and Hugging Face's `metadata.jsonl`, with `file_name`.

use std::collections::HashMap;
use std::path::Path;

use checkrail_config::bad_setting;
use checkrail_dataset::Splits;
use serde_json::{Map, Value};

use super::columns::{CLIP_NAMES, SPEAKER_NAMES, SPLIT_NAMES, TEXT_NAMES, normalize_column_name, report_text_choice};
use super::times::{SegmentTimes, apply_times};
use super::transcript::{Entry, Location, ReadContext, Transcript};

const RECORD_HINT: &str = r#"write a line as {"audio_filepath": "a.wav", "text": "..."}"#;

/// The values of one line that are not null, by their normalized keys.
struct Record(HashMap<String, Value>);

impl Record {
    fn parse(line: &str) -> serde_json::Result<Self> {
        let object: Map<String, Value> = serde_json::from_str(line)?;
        let fields = object.into_iter().filter(|(_, value)| !value.is_null());
        Ok(Self(fields.map(|(key, value)| (normalize_column_name(&key), value)).collect()))
    }

    fn get_text(&self, key: &str) -> Option<String> {
        match self.0.get(key)? {
            Value::String(text) => Some(text.clone()),
            Value::Number(number) => Some(number.to_string()),
            // Hugging Face's `Audio` feature.
            Value::Object(audio) => audio.get("path")?.as_str().map(String::from),
            _ => None,
        }
    }

    fn find_text(&self, keys: &[&str]) -> Option<String> {
        keys.iter().find_map(|key| self.get_text(key))
    }
}

/// Reads the manifest `text`, which is the content of `file`.
pub fn parse_manifest(file: &Path, text: &str, context: &ReadContext) -> Transcript {
    let chosen_key = context.options.text_column.as_deref().map(normalize_column_name);
    let text_keys = chosen_key.as_deref().map_or(TEXT_NAMES.to_vec(), |key| vec![key]);
    let mut transcript = Transcript::default();
    let mut times = Vec::new();
    let mut has_text = false;
    for (line_number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()) {
        let parsed = Record::parse(line);
        let empty_record = Record(HashMap::new());
        let record = parsed.as_ref().unwrap_or(&empty_record);
        let name = record.find_text(&CLIP_NAMES).unwrap_or_default();
        let mut entry = Entry::new(Location::at_line(file, line_number), &name, "");
        if let Err(cause) = &parsed {
            entry.set_error(format!("this line is not a JSON object, at column {}", cause.column()), RECORD_HINT);
        }
        let mut texts = text_keys.iter().filter_map(|key| Some((key, record.get_text(key)?)));
        match texts.next() {
            None => entry.set_error("this line has no text", RECORD_HINT),
            Some((key, text)) => {
                if let Some((other_key, _)) = texts.find(|(_, other)| transcript.notes.is_empty() && *other != text) {
                    transcript.notes.push(entry.location.locate_finding(report_text_choice(key, &text, other_key)));
                }
                entry.text = text;
                has_text = true;
            }
        }
        entry.speaker = record.find_text(&SPEAKER_NAMES).map(|speaker| speaker.trim().into());
        // The other keys for a split are also used for other things.
        let declares_split = |value: &String| record.0.contains_key("split") || !Splits::from_name(value).is_empty();
        record.find_text(&SPLIT_NAMES).filter(declares_split).inspect(|value| entry.parse_split(value));
        times.push(SegmentTimes::parse(|key| {
            record.0.contains_key(key).then(|| record.get_text(key).unwrap_or_default())
        }));
        transcript.entries.push(entry);
    }
    let has_offsets = times.iter().any(|times| times.start_name == Some("offset"));
    apply_times(&mut transcript, times, has_offsets);
    if let Some(key) = chosen_key.filter(|_| !has_text) {
        let finding = bad_setting("text_column", format!("no line of this manifest has the key `{key}`"));
        transcript.error = Some(finding.file(file).hint("give the name of the key that holds the texts"));
    }
    transcript
}
