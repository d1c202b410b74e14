//! The transcript formats. Each parser turns a file into entries, and decides nothing about clips or splits.

mod columns;
pub mod kaldi;
pub mod manifest;
mod rows;
pub mod subtitles;
pub mod table;
mod times;
mod transcript;

use std::path::Path;

use checkrail_findings::lowercase_extension;
pub use transcript::{Entry, Location, ReadContext, Transcript};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Table,
    Manifest,
    Kaldi,
    Subtitles,
}

impl Format {
    /// Returns the format that a file of this name has if it is a transcript.
    pub fn from_path(path: &Path) -> Option<Self> {
        match &*lowercase_extension(path) {
            "csv" | "tsv" | "txt" | "list" => Some(Self::Table),
            "json" | "jsonl" | "ndjson" => Some(Self::Manifest),
            "srt" | "vtt" => Some(Self::Subtitles),
            _ => path.ends_with(kaldi::RECORDINGS_FILE).then_some(Self::Kaldi),
        }
    }

    pub fn get_description(self) -> &'static str {
        match self {
            Self::Table => "a transcript",
            Self::Manifest => "a JSON Lines manifest",
            Self::Kaldi => "a Kaldi data directory",
            Self::Subtitles => "subtitles",
        }
    }
}
