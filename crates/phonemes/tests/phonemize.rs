use checkrail_phonemes::{find_nearest_phoneme, phonemize};

const INVENTORY: &str = "bdfɡhjklmnŋpɹsʃtθðvwzʒʧʤaɑæəʌɔɛɚɝeɪioʊuˈˌ";

#[track_caller]
fn assert_phonemes(cases: &[(&str, &str)]) {
    for (text, expected) in cases {
        assert_eq!(phonemize(text), *expected, "text: {text:?}");
    }
}

#[test]
fn keeps_punctuation_and_splits_words() {
    assert_phonemes(&[
        ("", ""),
        ("Hello, WORLD!", "həlˈo, wˈɝld!"),
        ("don’t 'quote'", "dˈont 'kwˈot'"),
        ("well-known - yes", "wˈɛl nˈon - jˈɛs"),
        ("café cafe\u{301}", "kəfˈe kəfˈe"),
    ]);
}

#[test]
fn keeps_digits_and_non_latin_letters() {
    assert_phonemes(&[("mp3 42", "ˈɛmpˈi3 42"), ("й и\u{306} 한 日本 ² ™", "й и\u{306} 한 日本 ² ™")]);
}

#[test]
fn uses_weak_forms_within_a_phrase() {
    assert_phonemes(&[
        ("the apple and the pear", "ði ˈæpəl ənd ðə pˈɛɹ"),
        ("the hour of the U S", "ði ˈaʊɚ əv ðə jˈu ˈɛs"),
        ("for what is it for?", "fɚ wˈʌt ɪz ɪt fˈɔɹ?"),
    ]);
}

#[test]
fn distinguishes_letter_names_from_words() {
    assert_phonemes(&[
        ("A dog", "ə dˈɔɡ"),
        ("said \"A dog\"", "sˈɛd \"ə dˈɔɡ\""),
        ("IN A BOX", "ɪn ə bˈɑks"),
        ("A B C", "ˈe bˈi sˈi"),
        ("plan A is a plan", "plˈæn ˈe ɪz ə plˈæn"),
        ("tell us", "tˈɛl əs"),
        ("the US", "ðə jˈuˈɛs"),
    ]);
}

#[test]
fn resolves_homographs_by_previous_word() {
    assert_phonemes(&[
        ("to read", "tə ɹˈid"),
        ("have read", "hæv ɹˈɛd"),
        ("we live", "wi lˈɪv"),
        ("a live", "ə lˈaɪv"),
        ("to use", "tə jˈuz"),
        ("the use", "ðə jˈus"),
    ]);
}

#[test]
fn spells_unknown_initialisms() {
    assert_phonemes(&[("GPU", "ʤˈipˈijˈu"), ("GPUs", "ʤˈipˈijˈuz"), ("xkcd's", "ˈɛkskˈesˈidˈiz")]);
}

#[test]
fn selects_suffix_allomorphs() {
    for (word, stem, suffix) in [
        ("zorblax's", "zorblax", "ɪz"),
        ("giraffed", "giraffe", "t"),
        ("walnutted", "walnut", "ɪd"),
        ("oxygens", "oxygen", "z"),
        ("giraffing", "giraffe", "ɪŋ"),
    ] {
        assert_eq!(phonemize(word), phonemize(stem) + suffix);
    }
}

#[test]
fn predicts_unknown_words_with_one_primary_stress() {
    assert_phonemes(&[("checkrail", "ʧˈɛkɹˌel")]);
    for word in ["vocoder", "hyperparameter", "qzaxj", "o'zorblax", "aaaaaaaa"] {
        let phonemes = phonemize(word);
        assert_eq!(phonemes.matches('ˈ').count(), 1, "{word}: {phonemes}");
        assert!(phonemes.chars().all(|phoneme| INVENTORY.contains(phoneme)), "{word}: {phonemes}");
    }
}

#[test]
fn handles_long_words_and_every_character() {
    assert_eq!(phonemize(&"ab".repeat(50_000)), "ˈebˈi".repeat(50_000));
    assert!(!phonemize(&"b's".repeat(30_000)).is_empty());
    assert!(!phonemize(&('\0'..=char::MAX).collect::<String>()).is_empty());
}

#[test]
fn finds_only_close_substitutes() {
    assert_eq!(['ʒ', 'ˌ', 'm', '7'].map(find_nearest_phoneme), [Some("ʃ"), Some(""), None, None]);
    for phoneme in INVENTORY.chars() {
        let substitute = find_nearest_phoneme(phoneme).unwrap_or_default();
        assert!(substitute.chars().all(|other| other != phoneme && INVENTORY.contains(other)), "{phoneme}");
    }
}
