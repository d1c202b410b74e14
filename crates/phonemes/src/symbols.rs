//! The phoneme inventory.

pub const PRIMARY_STRESS: char = 'ˈ';
pub const SECONDARY_STRESS: char = 'ˌ';
pub const STRESS_MARKS: [char; 2] = [PRIMARY_STRESS, SECONDARY_STRESS];

pub fn is_vowel(phoneme: char) -> bool {
    "aɑæəʌɔɛɚɝeɪioʊu".contains(phoneme)
}

/// Removes the stress marks from `phonemes` and replaces stressed-only vowels with their unstressed counterparts.
pub fn remove_stress(phonemes: &str) -> String {
    phonemes.replace(STRESS_MARKS, "").replace('ʌ', "ə").replace('ɝ', "ɚ")
}

/// Returns a substitute for `phoneme`, for a voice whose training data lacked it, or `None` if no other is close.
///
/// The substitute has zero to two phonemes. Some pairs map to each other, so do not apply this recursively.
pub fn find_nearest_phoneme(phoneme: char) -> Option<&'static str> {
    Some(match phoneme {
        'ʒ' => "ʃ",
        'ʤ' => "ʧ",
        'ʧ' => "tʃ",
        'ð' => "θ",
        'θ' => "ð",
        'z' => "s",
        'ŋ' => "n",
        'ɝ' => "ɚ",
        'ɚ' => "ɝ",
        'ʌ' => "ə",
        'ə' => "ʌ",
        'ɔ' | 'a' => "ɑ",
        'ɑ' => "ɔ",
        'ʊ' => "u",
        'u' => "ʊ",
        PRIMARY_STRESS | SECONDARY_STRESS => "",
        _ => return None,
    })
}
