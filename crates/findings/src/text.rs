//! Decoding text files, and formatting text for the terminal.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use crate::{Code, Finding, Result};

/// Returns a UTF-8 reader over `bytes`, which are UTF-8, or UTF-16 with a byte order mark. The mark is removed.
pub fn transcode_to_utf8<R: Read>(bytes: R) -> impl Read + use<R> {
    encoding_rs_io::DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)
}

pub fn open_text(path: &Path) -> Result<impl Read + use<>> {
    File::open(path).map(transcode_to_utf8).map_err(|cause| Finding::cannot_read(path, cause))
}

pub fn read_text(path: &Path) -> Result<String> {
    let mut text = String::new();
    match open_text(path)?.read_to_string(&mut text) {
        Ok(_) => Ok(text),
        Err(cause) if cause.kind() == io::ErrorKind::InvalidData => {
            Err(Finding::error(Code::CannotRead, "this is not UTF-8 text")
                .file(path)
                .hint("save it with the encoding UTF-8"))
        }
        Err(cause) => Err(Finding::cannot_read(path, cause)),
    }
}

/// Returns `text` with its control characters escaped, so that a terminal does not interpret them.
pub fn escape_control_chars(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() { escaped.extend(character.escape_default()) } else { escaped.push(character) }
    }
    escaped
}

/// Writes `line` to standard error. Unlike `eprintln!`, it does not panic if that is closed.
pub fn write_stderr(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// Returns `count` and the singular or plural of `noun`, as in `1 box` and `2 boxes`.
pub fn format_count(count: usize, noun: &str) -> String {
    let plural_suffix = if noun.ends_with(['x', 's']) { "es" } else { "s" };
    format!("{count} {noun}{}", if count == 1 { "" } else { plural_suffix })
}

/// Returns the one of `candidates` with the highest Jaro-Winkler similarity to `word`, ignoring case.
pub fn closest_match<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let similarity = |candidate: &str| strsim::jaro_winkler(&word.to_lowercase(), &candidate.to_lowercase());
    candidates.into_iter().max_by(|left, right| similarity(left).total_cmp(&similarity(right)))
}
