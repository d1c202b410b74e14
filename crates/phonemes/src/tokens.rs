//! Splits text into words and the separators between them.

use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;

/// A word of ASCII letters and internal apostrophes, and the text up to the next word.
#[derive(Default)]
pub struct Token {
    pub word: String,
    pub separator: String,
}

/// Returns the ASCII spelling of a Latin letter, or `None` for any other character.
fn transliterate_letter(character: char) -> Option<String> {
    let mut letters = String::new();
    for base in character.nfkd().filter(|&part| !is_combining_mark(part)) {
        let ascii = match base.to_lowercase().next()? {
            'a'..='z' if base.is_ascii() => &base.to_string(),
            'æ' => "ae",
            'œ' => "oe",
            'ß' => "ss",
            'ð' | 'þ' => "th",
            'ø' => "o",
            'ł' => "l",
            'đ' => "d",
            'ı' => "i",
            _ => return None,
        };
        letters += &if base.is_uppercase() { ascii.to_ascii_uppercase() } else { ascii.to_owned() };
    }
    (character.is_alphabetic() && !letters.is_empty()).then_some(letters)
}

/// The soft hyphen, the zero-width space, the word joiner and the byte order mark, which do not end a word.
const INVISIBLE_CHARACTERS: &str = "\u{ad}\u{200b}\u{2060}\u{feff}";

/// Splits `text` into tokens. Only the first token can have an empty word.
pub fn split_tokens(text: &str) -> Vec<Token> {
    let mut tokens = Vec::new();
    let mut token = Token::default();
    for character in text.chars().filter(|&character| !INVISIBLE_CHARACTERS.contains(character)) {
        let has_word = !token.word.is_empty();
        if let Some(letters) = transliterate_letter(character) {
            match token.separator.as_str() {
                "" => {}
                "'" | "’" | "‘" | "ʼ" | "`" | "´" if has_word => {
                    token.word.push('\'');
                    token.separator.clear();
                }
                separator => {
                    if has_word && matches!(separator, "-" | "\u{2010}" | "\u{2011}") {
                        token.separator = " ".to_owned();
                    }
                    tokens.push(std::mem::take(&mut token));
                }
            }
            token.word += &letters;
        } else if !(has_word && token.separator.is_empty() && ('\u{300}'..='\u{36f}').contains(&character)) {
            token.separator.push(character);
        }
    }
    tokens.push(token);
    tokens
}
