//! The text front end: normalization, expansion, sentence splitting and tokenization into characters or phonemes.

mod english;
mod language;
mod normalize;
mod sentences;
mod vocabulary;

pub use checkrail_phonemes::DICTIONARY_LICENSE;
pub use english::{expand_english, is_english};
pub use language::Language;
pub use normalize::normalize_text;
pub use sentences::split_sentences;
pub use vocabulary::{DEFAULT_VOCABULARY, EncodedText, TokenKind, Vocabulary, format_characters};
