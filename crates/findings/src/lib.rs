//! Findings: the diagnostics that checkrail reports about a user's input. An error is the finding that stopped a command.

mod code;
mod encoding;
mod files;
mod finding;
mod group;
mod names;
mod output;
mod output_log;
mod storage;
mod summary;
mod synonyms;
mod text;

pub use code::Code;
pub use encoding::{DecodedText, Encoding};
pub use files::{
    DirectoryScan, MAX_DIRECTORY_DEPTH, PrunedPath, UNREAD_MASK_REASON, lowercase_extension, lowercase_file_name,
    parent_directory,
};
pub use finding::{Finding, Level, MAX_PRINTED_PER_CODE, Occurrence, Result, print_findings};
pub use group::group_findings;
pub use names::{ClassIndex, class_key, normalize_name};
pub use output::{OutputWriter, PendingFile, is_stream};
pub use storage::{get_cache_directory, sync_file, write_atomically};
pub use summary::{Counts, FileNote, FileReport, FindingPreview, RecordLocation, SplitMembers, Summary};
pub use synonyms::{format_class_match, match_class_names};
pub use text::{
    closest_match, escape_control_chars, format_count, open_text, read_text, transcode_to_utf8, write_stderr,
};
