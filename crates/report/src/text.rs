//! Preparing numbers, and names and messages from the user's data, for display.

use checkrail_findings::escape_control_chars;

const MAX_TEXT_BYTES: usize = 600;

/// Returns at most [`MAX_TEXT_BYTES`] of `text` with control characters escaped, and an ellipsis if it was truncated.
pub fn truncate_text(text: &str) -> String {
    let end = text.floor_char_boundary(MAX_TEXT_BYTES);
    escape_control_chars(&text[..end]) + if end < text.len() { "…" } else { "" }
}

/// Returns a whole `number` without decimals, and any other with three.
pub fn format_number(number: f64) -> String {
    format!("{number:.*}", if number.fract() == 0.0 { 0 } else { 3 })
}
