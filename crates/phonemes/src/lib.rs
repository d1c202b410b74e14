//! Converts English text to General American phonemes in IPA, using the CMU Pronouncing Dictionary.

mod alignment;
mod analogy;
mod context;
mod dictionary;
mod symbols;
mod tokens;
mod word;

use context::{Context, pronounce_in_context};
pub use symbols::find_nearest_phoneme;
use tokens::{Token, split_tokens};

/// The dictionary is compiled in, so every binary must carry this notice.
pub const DICTIONARY_LICENSE: &str = include_str!(concat!(env!("OUT_DIR"), "/license.txt"));

/// Returns whether only spaces, quotes and opening brackets separate `token` from the next word.
fn is_joined_to_next(token: &Token) -> bool {
    token.separator.chars().all(|character| " \"'“‘([".contains(character))
}

/// Returns whether `character` occurs in the output of [`phonemize`] as a phoneme, and is no letter of an English word.
pub fn is_phonetic_symbol(character: char) -> bool {
    "ɑəʌɔɛɚɝɪʊɡŋɹʃθʒʧʤˈˌ".contains(character)
}

/// Returns the fraction of the words of `text` that are in the dictionary, or 0 if it has none.
pub fn compute_dictionary_coverage(text: &str) -> f32 {
    let is_known = |word: &&str| {
        dictionary::find_pronunciation(&word.trim_matches(|character: char| !character.is_alphabetic()).to_lowercase())
            .is_some()
    };
    text.split_whitespace().filter(is_known).count() as f32 / text.split_whitespace().count().max(1) as f32
}

/// Replaces each word of `text` with its phonemes. Numbers and abbreviations must already be written out.
///
/// Each phoneme is one `char`, except `aɪ`, `aʊ` and `ɔɪ`. `ˈ` or `ˌ` directly precedes a stressed vowel. A hyphen
/// between words becomes a space. Spaces, other punctuation, digits and non-Latin letters are copied unchanged.
pub fn phonemize(text: &str) -> String {
    let tokens = split_tokens(text);
    let has_lowercase = text.contains(char::is_lowercase);
    // In reverse order, because "the" and "to" depend on the first phoneme of the next word.
    let mut pronunciations = vec![String::new(); tokens.len() + 1];
    for (index, token) in tokens.iter().enumerate().rev().filter(|(_, token)| !token.word.is_empty()) {
        pronunciations[index] = pronounce_in_context(&Context {
            previous: tokens[..index]
                .last()
                .filter(|token| !token.word.is_empty() && token.separator == " ")
                .map(|token| &*token.word),
            word: &token.word,
            next: tokens.get(index + 1).filter(|_| is_joined_to_next(token)).map(|token| &*token.word),
            next_phonemes: &pronunciations[index + 1],
            has_lowercase,
        });
    }
    pronunciations.iter().zip(&tokens).flat_map(|(phonemes, token)| [phonemes.as_str(), &token.separator]).collect()
}
