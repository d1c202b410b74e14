//! The record of what checkrail wrote into one output directory.
//!
//! It is an append-only text file in the cache. A line has the hash of a file name and the hash of the content, and the
//! last line for a name counts. A lost line only makes the writer refuse that file, so I/O errors are ignored here.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::xxh3_128;

use crate::write_atomically;

/// A log is compacted once it has more than this many lines for each file.
const MAX_LINES_PER_FILE: usize = 2;

#[derive(Debug)]
pub struct OutputLog {
    path: PathBuf,
    /// By the hash of the file name.
    content_hashes: HashMap<u128, u128>,
}

fn hash_name(name: &OsStr) -> u128 {
    xxh3_128(name.as_encoded_bytes())
}

fn format_line(name_hash: u128, content_hash: u128) -> String {
    format!("{name_hash:032x} {content_hash:032x}\n")
}

fn parse_line(line: &str) -> Option<(u128, u128)> {
    let (name_hash, content_hash) = line.split_once(' ')?;
    u128::from_str_radix(name_hash, 16).ok().zip(u128::from_str_radix(content_hash, 16).ok())
}

impl OutputLog {
    /// Loads the log of `output_directory`, a canonical path, from `log_directory`.
    pub fn load(log_directory: &Path, output_directory: &Path) -> Self {
        let path = log_directory.join(format!("{:032x}.log", hash_name(output_directory.as_os_str())));
        let bytes = fs::read(&path).unwrap_or_default();
        let text = String::from_utf8_lossy(&bytes);
        let log = Self { path, content_hashes: text.lines().filter_map(parse_line).collect() };
        let has_partial_line = !text.is_empty() && !text.ends_with('\n');
        if has_partial_line || text.lines().count() > MAX_LINES_PER_FILE * log.content_hashes.len() {
            log.compact();
        }
        log
    }

    fn compact(&self) {
        let text: String = self.content_hashes.iter().map(|(&name, &content)| format_line(name, content)).collect();
        let _ = write_atomically(&self.path, |file| file.write_all(text.as_bytes()));
    }

    /// Returns the hash of what was last written as `file_name`.
    pub fn get_content_hash(&self, file_name: &OsStr) -> Option<u128> {
        self.content_hashes.get(&hash_name(file_name)).copied()
    }

    pub fn set_content_hash(&mut self, file_name: &OsStr, content_hash: u128) {
        let name_hash = hash_name(file_name);
        if self.content_hashes.insert(name_hash, content_hash) != Some(content_hash) {
            let _ = self.append_line(&format_line(name_hash, content_hash));
        }
    }

    fn append_line(&self, line: &str) -> io::Result<()> {
        self.path.parent().map_or(Ok(()), fs::create_dir_all)?;
        File::options().create(true).append(true).open(&self.path)?.write_all(line.as_bytes())
    }
}
