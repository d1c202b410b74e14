//! The vocabulary of a voice, and the encoding of text as token ids. A symbol is one character: a letter or a phoneme.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};

use checkrail_config::bad_setting;
use checkrail_findings::Result;
use checkrail_phonemes::{find_nearest_phoneme, is_phonetic_symbol, phonemize};
use rayon::prelude::*;
use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;
use unicode_properties::{GeneralCategory, UnicodeGeneralCategory};

/// How a symbol string writes the token ids 0 (padding) and 1 (end of sequence).
const RESERVED_SYMBOLS: &str = "PE";
const EOS_TOKEN_ID: usize = 1;
/// The vocabulary of DC-TTS's published checkpoints.
pub const DEFAULT_VOCABULARY: &str = "PE abcdefghijklmnopqrstuvwxyz'.?";
const MAX_SYMBOL_COUNT: usize = 20_000;
const MAX_LISTED_COUNT: usize = 30;
/// Pairs of punctuation characters and the substitute that is used if the vocabulary lacks them.
const FALLBACK_SYMBOLS: [(&str, char); 5] = [("‘’ʼ`", '\''), ("“”„«»", '"'), ("–—", '-'), (";:", ','), ("!?", '.')];
/// A vocabulary of phonemes that lacks one of these encodes it as a comma, which keeps the pause.
const CLAUSE_BREAKS: &str = "-–—()[]";

#[derive(Clone, Debug)]
pub struct Vocabulary {
    /// In the order of their token ids, from 2.
    characters: Vec<char>,
    token_ids: HashMap<char, usize>,
    /// Whether English words are converted to phonemes before they are encoded.
    has_phonemes: bool,
}

/// What a token contributes to the audio.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenKind {
    Spoken,
    /// A stress or length mark, which changes its neighbor and takes no time.
    Modifier,
    /// Seldom a pause.
    Space,
    /// Often a pause. The reserved tokens are of this kind.
    Punctuation,
}

#[derive(Default)]
pub struct EncodedText {
    /// Ends with the end-of-sequence token.
    pub token_ids: Vec<usize>,
    /// Out-of-vocabulary characters that were encoded as a fallback, or as a space because they are not alphanumeric.
    pub replaced: BTreeSet<char>,
    /// Out-of-vocabulary letters and digits that have no fallback.
    pub unknown: BTreeSet<char>,
}

/// Returns whether `character` is pronounced as a word although it is not alphanumeric, as `%`, `$`, `+` and `°` are.
fn is_spoken_symbol(character: char) -> bool {
    use GeneralCategory::{CurrencySymbol, MathSymbol, OtherSymbol};
    let is_symbol = matches!(character.general_category(), CurrencySymbol | MathSymbol | OtherSymbol);
    (is_symbol && !"|~".contains(character)) || "%％٪‰‱&＆@＠#＃§¶".contains(character)
}

fn convert_to_symbols(text: &str, has_phonemes: bool) -> Cow<'_, str> {
    if has_phonemes { phonemize(text).into() } else { text.into() }
}

/// Formats `characters` for a message, each in backticks. A long list is truncated.
pub fn format_characters(characters: impl IntoIterator<Item = char>) -> String {
    let mut items: Vec<String> = characters.into_iter().map(|character| format!("`{character}`")).collect();
    if items.len() > MAX_LISTED_COUNT {
        items.splice(MAX_LISTED_COUNT.., [format!("and {} more", items.len() - MAX_LISTED_COUNT)]);
    }
    items.join(" ")
}

impl Vocabulary {
    fn from_characters(characters: Vec<char>) -> Self {
        Self {
            token_ids: characters.iter().copied().zip(RESERVED_SYMBOLS.len()..).collect(),
            characters,
            has_phonemes: false,
        }
    }

    pub fn with_phonemes(self, has_phonemes: bool) -> Self {
        Self { has_phonemes, ..self }
    }

    /// `symbols` has the characters in the order of their token ids, with or without the leading `PE`.
    pub fn parse(symbols: &str) -> Result<Self> {
        let vocabulary =
            Self::from_characters(symbols.strip_prefix(RESERVED_SYMBOLS).unwrap_or(symbols).chars().collect());
        let symbol_count = vocabulary.characters.len();
        let mut entries = vocabulary.characters.iter().zip(RESERVED_SYMBOLS.len()..);
        match entries.find(|(character, token_id)| vocabulary.token_ids[character] != *token_id) {
            Some((duplicate, _)) => Err(bad_setting("vocab", format!("has `{duplicate}` twice"))),
            None if (1..=MAX_SYMBOL_COUNT).contains(&symbol_count) => Ok(vocabulary),
            None => {
                Err(bad_setting("vocab", format!("must have from 1 to {MAX_SYMBOL_COUNT} symbols, got {symbol_count}")))
            }
        }
    }

    /// Returns `base`, extended by the lowercase form of each symbol of `texts` that it lacks.
    pub fn from_texts(base: Option<&Self>, texts: &[&str], has_phonemes: bool) -> Result<Self> {
        let base = base.cloned().unwrap_or_else(|| Self::from_characters(Vec::new()));
        let is_missing = |character: &char| base.get_token_id(*character).is_none();
        let texts: Vec<Cow<str>> = texts.par_iter().map(|text| convert_to_symbols(text, has_phonemes)).collect();
        let missing: BTreeSet<char> = texts.iter().flat_map(|text| text.chars()).filter(is_missing).collect();
        let added: BTreeSet<char> = missing.into_iter().flat_map(char::to_lowercase).filter(is_missing).collect();
        Ok(Self::parse(&base.to_symbol_string().chars().chain(added).collect::<String>())?.with_phonemes(has_phonemes))
    }

    /// The inverse of [`parse`](Self::parse).
    pub fn to_symbol_string(&self) -> String {
        RESERVED_SYMBOLS.chars().chain(self.characters.iter().copied()).collect()
    }

    /// Returns the symbol of each token id, including the reserved ones.
    pub fn list_symbols(&self) -> Vec<String> {
        self.to_symbol_string().chars().map(String::from).collect()
    }

    /// Returns the kind of each token id.
    pub fn list_token_kinds(&self) -> Vec<TokenKind> {
        let classify = |&character: &char| match character {
            'ˈ' | 'ˌ' | 'ː' => TokenKind::Modifier,
            ' ' | '\'' | '’' | '-' => TokenKind::Space,
            _ if character.is_alphanumeric() || is_combining_mark(character) || is_spoken_symbol(character) => {
                TokenKind::Spoken
            }
            _ => TokenKind::Punctuation,
        };
        RESERVED_SYMBOLS.chars().map(|_| TokenKind::Punctuation).chain(self.characters.iter().map(classify)).collect()
    }

    /// Returns the characters, without the reserved symbols.
    pub fn get_characters(&self) -> &[char] {
        &self.characters
    }

    /// Returns the number of token ids, including the reserved ones.
    pub fn get_size(&self) -> usize {
        RESERVED_SYMBOLS.len() + self.characters.len()
    }

    pub fn get_token_id(&self, character: char) -> Option<usize> {
        self.token_ids.get(&character).copied()
    }

    /// Returns, for each token id, the id that the same symbol has in `target`.
    pub fn map_token_ids_to(&self, target: &Self) -> Vec<Option<usize>> {
        let reserved_ids = (0..RESERVED_SYMBOLS.len()).map(Some);
        reserved_ids.chain(self.characters.iter().map(|&character| target.get_token_id(character))).collect()
    }

    /// Returns the characters that `other` lacks.
    pub fn difference(&self, other: &Self) -> Vec<char> {
        self.characters.iter().copied().filter(|&character| other.get_token_id(character).is_none()).collect()
    }

    /// Returns `None` if `characters` is empty, or if the vocabulary lacks any of them.
    fn encode_exactly(&self, characters: impl IntoIterator<Item = char>) -> Option<Vec<usize>> {
        let token_ids: Vec<usize> =
            characters.into_iter().map(|character| self.get_token_id(character)).collect::<Option<_>>()?;
        (!token_ids.is_empty()).then_some(token_ids)
    }

    /// Encodes the NFKD decomposition of `character`, or else that without combining marks, or else its substitute in
    /// [`FALLBACK_SYMBOLS`]. A phoneme is encoded as its nearest one.
    fn encode_with_fallback(&self, character: char) -> Option<Vec<usize>> {
        if let Some(nearest) = find_nearest_phoneme(character).filter(|_| self.has_phonemes) {
            return nearest.chars().map(|phoneme| self.get_token_id(phoneme)).collect();
        }
        if self.has_phonemes && CLAUSE_BREAKS.contains(character) {
            return self.encode_exactly([',']);
        }
        let decompose = || character.to_lowercase().nfkd();
        let fallback = FALLBACK_SYMBOLS.into_iter().find(|(originals, _)| originals.contains(character));
        self.encode_exactly(decompose())
            .or_else(|| self.encode_exactly(decompose().filter(|&component| !is_combining_mark(component))))
            .or_else(|| self.encode_exactly(fallback.map(|(_, substitute)| substitute)))
    }

    /// Returns the letters, digits and spoken symbols of `encoded` that have neither a token nor a fallback.
    pub fn list_unspeakable(&self, encoded: &EncodedText) -> BTreeSet<char> {
        let is_dropped =
            |&character: &char| is_spoken_symbol(character) && self.encode_with_fallback(character).is_none();
        encoded.replaced.iter().copied().filter(is_dropped).chain(encoded.unknown.iter().copied()).collect()
    }

    /// Encodes the normalized `text`. The result has no leading, trailing or repeated space tokens.
    pub fn encode(&self, text: &str) -> EncodedText {
        let mut encoded = EncodedText::default();
        let space_id = self.get_token_id(' ');
        // Such a letter in the text, as the Greek `θ`, would be taken for a phoneme.
        encoded.unknown.extend(text.chars().filter(|&character| self.has_phonemes && is_phonetic_symbol(character)));
        for character in convert_to_symbols(text, self.has_phonemes).chars() {
            let exact_ids = self.encode_exactly([character]).or_else(|| self.encode_exactly(character.to_lowercase()));
            let token_ids = exact_ids.unwrap_or_else(|| {
                let fallback_ids = self.encode_with_fallback(character);
                let is_unknown = fallback_ids.is_none() && character.is_alphanumeric();
                (if is_unknown { &mut encoded.unknown } else { &mut encoded.replaced }).insert(character);
                fallback_ids.unwrap_or(space_id.into_iter().collect())
            });
            for token_id in token_ids {
                let is_redundant_space =
                    Some(token_id) == space_id && encoded.token_ids.last().is_none_or(|&last_id| last_id == token_id);
                if !is_redundant_space {
                    encoded.token_ids.push(token_id);
                }
            }
        }
        encoded.token_ids.pop_if(|last_id| Some(*last_id) == space_id);
        encoded.token_ids.push(EOS_TOKEN_ID);
        encoded
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::normalize_text;

    #[test]
    fn every_character_is_encoded_or_reported() {
        let vocabulary = Vocabulary::parse(DEFAULT_VOCABULARY).unwrap();
        let EncodedText { token_ids, replaced, unknown } =
            vocabulary.encode(&normalize_text(" Cafe\u{301},  PE 4 you’re! "));
        assert_eq!(token_ids.iter().map(|&id| &DEFAULT_VOCABULARY[id..=id]).collect::<String>(), "cafe pe you're.E");
        assert_eq!(String::from_iter(replaced), "!,é’");
        assert_eq!(String::from_iter(unknown), "4");
    }

    #[test]
    fn new_characters_are_appended_in_lowercase() {
        let base = Vocabulary::parse(DEFAULT_VOCABULARY).unwrap();
        let extended = Vocabulary::from_texts(Some(&base), &["Éa, বা"], false).unwrap();
        assert_eq!(extended.difference(&base), [',', 'é', 'ব', 'া']);
    }
}
