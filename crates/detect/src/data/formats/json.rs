//! Detecting the format of a JSON label file.

use std::path::Path;
use std::sync::Arc;

use checkrail_findings::{Code, Finding};
use serde_json::Value;

use super::{Format, LabelFile, ReadOptions, coco, create_ml, label_studio, labelme, via};

/// Returns the format whose keys occur in `text`. This also works for a truncated file.
fn detect_format(text: &str) -> Option<Format> {
    let has_key = |key: &str| text.contains(&format!("\"{key}\""));
    let is_list = text.trim_start().starts_with('[');
    let prefix = &text[..text.floor_char_boundary(1 << 20)];
    let prefix_has_key = |key: &str| prefix.contains(&format!("\"{key}\""));
    let is_task = prefix_has_key("data") && (prefix_has_key("result") || prefix_has_key("annotations"));
    Some(match is_list {
        false if prefix_has_key("shapes") => Format::LabelMe,
        false if prefix_has_key("regions") && prefix_has_key("filename") => Format::Via,
        false if prefix_has_key("_via_settings") => Format::Via,
        false if is_task && prefix_has_key("original_width") && !prefix_has_key("images") => Format::LabelStudio,
        false if has_key("images") || has_key("annotations") => Format::Coco,
        true if is_task || prefix_has_key("original_width") => Format::LabelStudio,
        true if prefix_has_key("annotations") || prefix_has_key("annotation") => Format::CreateMl,
        _ => return None,
    })
}

pub fn read_json(path: &Arc<Path>, text: &str, options: ReadOptions) -> Option<LabelFile> {
    let report = |format: Format, cause: serde_json::Error| {
        let finding = Finding::error(Code::BadLabelFile, format!("cannot read this as {format} labels: {cause}"));
        LabelFile::from_error(path, format, finding.hint("correct it, or export the labels again"))
    };
    let Some(format) = detect_format(text) else {
        // A LabelMe file may be truncated before its first key.
        let cause = serde_json::from_str::<serde::de::IgnoredAny>(text).err()?;
        return Some(report(Format::LabelMe, cause).into_tentative());
    };
    let parsed = match format {
        Format::Coco => serde_json::from_str(text).map(|document| coco::read_coco(path, document)),
        _ => serde_json::from_str(text).map(|document: Value| match format {
            Format::LabelMe => labelme::read_labelme(path, &document),
            Format::Via => via::read_via_json(path, &document, options),
            Format::LabelStudio => label_studio::read_tasks(path, &document),
            _ => create_ml::read_create_ml(path, &document),
        }),
    };
    match parsed {
        // Valid JSON of another shape, with none of the keys that only labels have, is some other file.
        Err(cause) if cause.is_data() && !text.contains("\"bbox\"") && !text.contains("\"categories\"") => None,
        Err(cause) => Some(report(format, cause)),
        Ok(file) => file,
    }
}
