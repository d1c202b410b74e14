//! Aligns the letters of a dictionary word with its phonemes.

use crate::symbols::STRESS_MARKS;

/// The phoneme sequences that each letter from a to z can produce. Any letter can also be silent.
#[rustfmt::skip]
const LETTER_PHONEMES: [&[&str]; 26] = [
    &["æ", "ə", "ɑ", "e", "ɔ", "ɛ", "ɪ", "ʌ", "i", "o", "aɪ", "aʊ"], &["b"], &["k", "s", "ʧ", "ʃ", "kə", "ts"],
    &["d", "t", "ʤ"], &["ɛ", "i", "ə", "ɪ", "e", "u", "ju", "aɪ", "ɑ", "ɔɪ", "ʊ", "jʊ", "j"], &["f", "v"],
    &["ɡ", "ʤ", "ʒ", "f", "k"], &["h"], &["ɪ", "i", "aɪ", "ə", "j", "æ"], &["ʤ", "j", "h", "ʒ"], &["k"], &["l", "əl"],
    &["m", "əm"], &["n", "ŋ", "ən", "nj"], &["o", "ɑ", "ə", "ɔ", "u", "ʌ", "ʊ", "aʊ", "ɔɪ", "ɪ", "wʌ", "w"],
    &["p", "f"], &["k"], &["ɹ", "ɚ", "ɝ"], &["s", "z", "ʃ", "ʒ", "ɪz", "əz"], &["t", "θ", "ð", "ʃ", "ʧ"],
    &["ʌ", "u", "ə", "ʊ", "ju", "jə", "jʊ", "w", "ɪ", "j", "əw", "jəw", "uw"], &["v", "f"], &["w", "v", "f"],
    &["ks", "ɡz", "z", "kʃ"], &["i", "ɪ", "aɪ", "j", "ə"], &["z", "s", "ts", "ʒ", "ʃ"],
];

/// Returns the byte length of the prefix of `phonemes` that equals `expected` when stress marks are ignored.
fn match_prefix(phonemes: &str, expected: &str) -> Option<usize> {
    let remainder = expected
        .chars()
        .try_fold(phonemes, |rest, phoneme| rest.trim_start_matches(STRESS_MARKS).strip_prefix(phoneme));
    Some(phonemes.len() - remainder?.len())
}

/// Splits `phonemes` into one slice per byte of `word`, or returns `None` if the spelling is too irregular.
///
/// Earlier letters take phonemes first, so a digraph is aligned the same way in every word.
pub fn align_letters<'a>(word: &[u8], phonemes: &'a str) -> Option<Vec<&'a str>> {
    let Some((&letter, remaining_letters)) = word.split_first() else {
        return phonemes.is_empty().then(Vec::new);
    };
    let options = if letter.is_ascii_lowercase() { LETTER_PHONEMES[usize::from(letter - b'a')] } else { &[] };
    options.iter().filter_map(|option| match_prefix(phonemes, option)).chain([0]).find_map(|length| {
        let mut slices = align_letters(remaining_letters, &phonemes[length..])?;
        slices.insert(0, &phonemes[..length]);
        Some(slices)
    })
}
