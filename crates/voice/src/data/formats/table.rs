//! Transcripts as tables: a row for each clip, with the clip's name and its text among the columns.

use std::collections::HashMap;
use std::path::Path;

use checkrail_config::bad_setting;
use checkrail_findings::{Code, Finding, Result};

use super::columns::{Columns, normalize_column_name, report_text_choice};
use super::rows::{Row, Table};
use super::times::{SegmentTimes, apply_times};
use super::transcript::{Entry, Location, ReadContext, Transcript};
use crate::data::rules::Rules;

/// The maximum number of title rows above the header.
const MAX_TITLE_ROW_COUNT: usize = 4;
const ROW_HINT: &str = "write a line as NAME|TEXT";

/// Makes the column that the `text_column` setting names the first of `columns.texts`.
fn choose_text_column(columns: &mut Columns, setting: &str) -> Result<()> {
    let others = (0..columns.count).filter(|&column| column != columns.clip);
    let is_chosen = |&column: &usize| {
        setting.parse() == Ok(column + 1)
            || normalize_column_name(&columns.get_label(column)) == normalize_column_name(setting)
    };
    let Some(column) = others.clone().find(is_chosen) else {
        let labels: Vec<String> = others.take(20).map(|column| columns.get_label(column)).collect();
        let finding = bad_setting("text_column", format!("this transcript has no column `{setting}` of texts"));
        return Err(finding.hint(format!("it can be {}", labels.join(", "))));
    };
    columns.texts.insert(0, column);
    columns.speaker = columns.speaker.filter(|&speaker| speaker != column);
    Ok(())
}

/// Returns a note if another column holds other texts than the one that is used.
fn report_alternative_text(file: &Path, rows: &[Row], columns: &Columns) -> Option<Finding> {
    let (&used, others) = columns.texts.split_first()?;
    others.iter().find_map(|&other| {
        let differs = |row: &&Row| {
            let texts = row.fields.get(used).zip(row.fields.get(other));
            texts.is_some_and(|(text, other_text)| text.trim() != other_text.trim() && !other_text.trim().is_empty())
        };
        let row = rows.iter().find(differs)?;
        let finding = report_text_choice(&columns.get_label(used), &row.fields[used], &columns.get_label(other));
        Some(Location::at_line(file, row.line_number).locate_finding(finding))
    })
}

fn read_entry(file: &Path, row: &Row, columns: &Columns, separator: char, is_text_chosen: bool) -> Entry {
    let fields = &row.fields;
    let get_field = |column: usize| fields.get(column).map_or("", String::as_str);
    let mut entry = Entry::new(Location::at_line(file, row.line_number), get_field(columns.clip), "");
    let text_column = columns.texts[0];
    let is_inferred = columns.names.is_none() && !is_text_chosen;
    match fields.len() {
        field_count
            if field_count > columns.count && matches!(separator, ',' | ';') && text_column + 1 == columns.count =>
        {
            entry.text = fields[text_column..].join(&separator.to_string());
        }
        // In LJ Speech's layout, the normalized text may be omitted where it equals the raw one.
        3 if columns.count == 2 && is_inferred => entry.text = fields[2].clone(),
        2 if is_inferred && columns.texts.contains(&1) => entry.text = fields[1].clone(),
        field_count if field_count > columns.count => {
            entry.set_error(format!("this line has {field_count} columns, and most have {}", columns.count), ROW_HINT);
        }
        ..=1 => entry.set_error("this line has no text", ROW_HINT),
        _ => entry.text = get_field(text_column).into(),
    }
    if entry.error.is_none() {
        entry.speaker = columns.speaker.map(|column| get_field(column).trim().into());
        columns.split.inspect(|&column| entry.parse_split(get_field(column)));
    }
    entry
}

/// Reads the table `text`, which is the content of `file`.
pub fn parse_table(file: &Path, text: &str, context: &ReadContext) -> Transcript {
    let Table { separator, rows } = Table::parse(text, context);
    let text_setting = context.options.text_column.as_deref();
    let text_name = text_setting.filter(|setting| setting.parse::<usize>().is_err());
    let find_header = |(index, row): (usize, &Row)| {
        Columns::from_header(&row.fields, &rows[index + 1..], text_name).map(|columns| (&rows[index + 1..], columns))
    };
    let mut transcript = Transcript::default();
    let header = rows.iter().enumerate().take(MAX_TITLE_ROW_COUNT + 1).find_map(find_header);
    let (rows, mut columns) = header.unwrap_or_else(|| {
        let is_title =
            |row: &&Row| matches!(&row.fields[..], [field] if !context.is_clip_name(Path::new(field.trim())));
        let title_count = rows.iter().take(MAX_TITLE_ROW_COUNT).take_while(is_title).count();
        let (titles, rows) = rows.split_at(title_count);
        let note = Finding::note(Code::BadLabelFile, "this line has no text, and is treated as a title");
        transcript
            .notes
            .extend(titles.iter().map(|row| Location::at_line(file, row.line_number).locate_finding(note.clone())));
        (rows, Columns::infer(rows, matches!(separator, ',' | ';')))
    });
    match text_setting {
        Some(setting) => {
            transcript.error = choose_text_column(&mut columns, setting).err().map(|error| error.file(file))
        }
        None => transcript.notes.extend(report_alternative_text(file, rows, &columns)),
    }
    transcript.entries =
        rows.iter().map(|row| read_entry(file, row, &columns, separator, text_setting.is_some())).collect();
    if let Some(names) = columns.names.as_ref().filter(|_| context.rules == Rules::Current) {
        let indices: HashMap<String, usize> = names.iter().map(|name| normalize_column_name(name)).zip(0..).collect();
        let parse_times = |row: &Row| {
            SegmentTimes::parse(|name| {
                row.fields.get(*indices.get(name)?).filter(|field| !field.trim().is_empty()).cloned()
            })
        };
        apply_times(&mut transcript, rows.iter().map(parse_times).collect(), false);
    }
    transcript
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::ReadOptions;

    fn parse_rows(text: &str) -> Vec<String> {
        let clip_keys = ["a", "b", "c"].map(String::from).into();
        let context = ReadContext { options: &ReadOptions::default(), rules: Rules::Current, clip_keys };
        let entries = parse_table(Path::new("metadata.csv"), text, &context).entries;
        entries.iter().map(|entry| format!("{}: {}", entry.name.display(), entry.text)).collect()
    }

    #[test]
    fn layouts_give_the_same_texts() {
        let layouts = [
            "a|\"Yes,\" he said\nb|No 2\nc|So",
            "a|\"Y\" he said|\"Yes,\" he said\r\n\r\nb|No 2|\r\nc|So|So\r\n",
            "a||\"Yes,\" he said|0|3.1\nb||No 2|1|0.5\nc||So|0|0.4",
            "a|\"Yes,\" he said|Elizabeth\nb|No 2|Elizabeth\nc|So|Elizabeth",
            "a|\"\"\"Yes,\"\" he said\"\nb|No 2\nc|So",
            "a\t\"Yes,\" he said\nb\tNo 2\nc\tSo",
            "a,\"Yes,\" he said\nb,No 2\nc,So",
            "My clips\nSpeaker\tPath\tSentence\nx\ta\t\"\"\"Yes,\"\" he said\"\nx\tb\tNo 2\nx\tc\tSo",
            "\"a|\"\"Yes,\"\" he said\"\nb|No 2\nc|So",
            "a;\"\"\"Yes,\"\" he said\";\nb;No 2;\n;;\nc;So;",
            "file_name,text\r\na,\"\"\"Yes,\"\" he\r\nsaid\"\r\nb,\"No\n2\"\r\nc,So",
            "file_name,text\na,\"\"\"Yes,\"\" he said\"\nb,No 2\nc,So",
        ];
        for layout in layouts {
            assert_eq!(parse_rows(layout), ["a: \"Yes,\" he said", "b: No 2", "c: So"], "{layout}");
        }
    }

    #[test]
    fn an_open_quotation_joins_neither_rows_nor_columns() {
        for layout in ["a,\"One\nb,Two\nc,Three\"", "a\t\"One\t\"One\nb\tTwo\tTwo\nc\tThree\"\tThree\""] {
            assert_eq!(parse_rows(layout), ["a: \"One", "b: Two", "c: Three\""], "{layout}");
        }
    }
}
