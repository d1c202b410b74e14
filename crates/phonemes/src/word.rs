//! Pronounces one word without context: by dictionary, spelling, suffix rules or analogy, in that order.

use crate::analogy::predict_pronunciation;
use crate::dictionary::find_pronunciation;

const MAX_INITIALISM_LENGTH: usize = 5;
/// Longer words are spelled, because analogy scans the dictionary once per letter.
const MAX_WORD_LENGTH: usize = 64;

/// Regular suffixes. `append_suffix` selects the allomorphs of `z` and `d`.
#[rustfmt::skip]
const SUFFIXES: [(&str, &str); 13] = [
    ("s", "z"), ("es", "z"), ("ed", "d"), ("ing", "ɪŋ"), ("ings", "ɪŋz"), ("ly", "li"), ("er", "ɚ"), ("ers", "ɚz"),
    ("ness", "nəs"), ("less", "ləs"), ("ful", "fəl"), ("ment", "mənt"), ("able", "əbəl"),
];
const CLITICS: [(&str, &str); 5] = [("'s", "z"), ("'d", "d"), ("'ll", "əl"), ("'ve", "əv"), ("'re", "ɚ")];
const VOWEL_LETTERS: [char; 6] = ['a', 'e', 'i', 'o', 'u', 'y'];

pub fn is_uppercase(word: &str) -> bool {
    !word.contains(char::is_lowercase)
}

/// Returns the names of the letters in the lowercase `word`.
pub fn spell_word(word: &str) -> String {
    let letters = word.matches(char::is_alphabetic);
    letters.filter_map(|letter| if letter == "a" { Some("ˈe") } else { find_pronunciation(letter) }).collect()
}

fn append_suffix(stem: &str, suffix: &str) -> String {
    let allomorph = match (suffix, stem.chars().next_back()) {
        ("z", Some('s' | 'z' | 'ʃ' | 'ʒ' | 'ʧ' | 'ʤ')) => "ɪz",
        ("z", Some('p' | 't' | 'k' | 'f' | 'θ')) => "s",
        ("d", Some('t' | 'd')) => "ɪd",
        ("d", Some('p' | 'k' | 'f' | 'θ' | 's' | 'ʃ' | 'ʧ')) => "t",
        ("li", Some('l')) => "i",
        _ => suffix,
    };
    format!("{stem}{allomorph}")
}

/// Finds the pronunciation of `stem`, reversing the spelling change that `suffix` may have caused.
fn find_stem(stem: &str, suffix: &str) -> Option<&'static str> {
    let &[.., second_last, last] = stem.as_bytes() else { return None };
    let shortened = &stem[..stem.len() - 1];
    let has_vowel_suffix = suffix.starts_with(VOWEL_LETTERS);
    let candidates = [
        (last == b'i' && suffix != "s").then(|| format!("{shortened}y")),
        (has_vowel_suffix && last != second_last).then(|| format!("{stem}e")),
        Some(stem.to_owned()),
        (has_vowel_suffix && last == second_last).then(|| shortened.to_owned()),
    ];
    // Shorter dictionary entries are mostly abbreviations.
    candidates.iter().flatten().filter(|stem| stem.len() >= 3).find_map(|stem| find_pronunciation(stem))
}

fn pronounce_suffixed_word(word: &str) -> Option<String> {
    SUFFIXES.iter().find_map(|(suffix, phonemes)| {
        let stem = word.strip_suffix(suffix).filter(|stem| !(*suffix == "s" && stem.ends_with('s')))?;
        Some(append_suffix(find_stem(stem, suffix)?, phonemes))
    })
}

/// Returns the phonemes of `word`, which consists of ASCII letters in any case and internal apostrophes.
pub fn pronounce_word(word: &str) -> String {
    let lowercase = word.to_ascii_lowercase();
    if word.len() > MAX_WORD_LENGTH {
        return spell_word(&lowercase);
    }
    if let Some(phonemes) = find_pronunciation(&lowercase) {
        return phonemes.to_owned();
    }
    if let Some((clitic, phonemes)) = CLITICS.iter().find(|(clitic, _)| lowercase.ends_with(clitic)) {
        return append_suffix(&pronounce_word(&word[..word.len() - clitic.len()]), phonemes);
    }
    let is_initialism = |word: &str| is_uppercase(word) && word.len() <= MAX_INITIALISM_LENGTH;
    if let Some(stem) = word.strip_suffix('s').filter(|stem| stem.len() > 1 && is_initialism(stem)) {
        return append_suffix(&pronounce_word(stem), "z");
    }
    if is_initialism(word) || !lowercase.contains(VOWEL_LETTERS) {
        return spell_word(&lowercase);
    }
    pronounce_suffixed_word(&lowercase)
        .or_else(|| predict_pronunciation(&lowercase))
        .unwrap_or_else(|| spell_word(&lowercase))
}
