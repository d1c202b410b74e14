//! The normalization that transcripts and the input of synthesis share.

use unicode_normalization::UnicodeNormalization;

/// Returns `text` in NFC and trimmed, with each run of whitespace and control characters replaced by one space.
pub fn normalize_text(text: &str) -> String {
    let composed: String = text.nfc().map(|character| if character.is_control() { ' ' } else { character }).collect();
    composed.split_whitespace().collect::<Vec<_>>().join(" ")
}
