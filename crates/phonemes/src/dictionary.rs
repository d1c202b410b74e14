//! The first CMUdict pronunciation of each word, in tables written by `build.rs`.

/// Lowercase words in sorted order, with a newline before and after each.
pub static WORDS: &str = include_str!(concat!(env!("OUT_DIR"), "/words.txt"));
static PRONUNCIATIONS: &str = include_str!(concat!(env!("OUT_DIR"), "/pronunciations.txt"));
/// For each entry, the offsets of its leading newline in `WORDS` and of its start in `PRONUNCIATIONS`, as
/// little-endian `u32`. A final row holds the end offsets.
static OFFSETS: &[[[u8; 4]; 2]] = include_bytes!(concat!(env!("OUT_DIR"), "/offsets.bin")).as_chunks().0.as_chunks().0;

pub struct Entry {
    pub word: &'static str,
    pub phonemes: &'static str,
    /// Offset of the word's first letter in `WORDS`.
    pub word_offset: usize,
}

fn decode_offset(bytes: [u8; 4]) -> usize {
    u32::from_le_bytes(bytes) as usize
}

/// Returns the entry that contains byte `offset` of `WORDS`. The final newline belongs to no entry.
pub fn get_entry_at(offset: usize) -> Entry {
    let index = OFFSETS.partition_point(|row| decode_offset(row[0]) <= offset) - 1;
    let [newline, phonemes_start] = OFFSETS[index].map(decode_offset);
    let [word_end, phonemes_end] = OFFSETS[index + 1].map(decode_offset);
    let word_offset = newline + 1;
    Entry { word: &WORDS[word_offset..word_end], phonemes: &PRONUNCIATIONS[phonemes_start..phonemes_end], word_offset }
}

/// Returns the pronunciation of the lowercase `word`.
pub fn find_pronunciation(word: &str) -> Option<&'static str> {
    let get_entry = |row: &[[u8; 4]; 2]| get_entry_at(decode_offset(row[0]));
    let rows = &OFFSETS[..OFFSETS.len() - 1];
    let index = rows.binary_search_by_key(&word, |row| get_entry(row).word).ok()?;
    Some(get_entry(&rows[index]).phonemes)
}
