//! The expansion of English text. `english.tsv` has a sentence and its spoken form on each line.

use checkrail_voice::text::{expand_english, is_english, split_sentences};
use rand::prelude::*;

fn list_examples() -> impl Iterator<Item = (&'static str, &'static str)> {
    include_str!("english.tsv").lines().map(|line| line.split_once('\t').unwrap())
}

#[test]
fn sentences_expand_as_expected() {
    assert!(list_examples().count() >= 100);
    let results = list_examples().map(|(text, expected)| (expand_english(text), expected));
    let mismatches: Vec<_> = results.filter(|(actual, expected)| actual != expected).collect();
    assert!(mismatches.is_empty(), "{mismatches:#?}");
}

#[test]
fn spoken_text_is_unchanged() {
    for (_, spoken) in list_examples() {
        assert_eq!(expand_english(spoken), spoken);
    }
}

#[test]
fn an_abbreviation_ends_no_sentence() {
    let text = expand_english("Dr. J. Smith paid $3.50 at 5 p.m. today. Mr. Lee did not.");
    assert_eq!(split_sentences(&text, false).len(), 2, "{text}");
}

#[test]
fn no_digit_remains_in_random_text() {
    let pieces = [
        "0",
        "1",
        "12",
        "1999",
        "99999999999999999999999",
        ",",
        ".",
        ":",
        "/",
        "-",
        " ",
        " ",
        "$",
        "%",
        "th",
        "s",
        "km",
        "½",
        "é",
        "Dr",
        "May",
        "pm",
        "No",
        "XIV",
        "Chapter ",
        "'",
        "#",
        ".com",
    ];
    let mut rng = rand::rngs::Xoshiro256PlusPlus::seed_from_u64(0);
    for _ in 0..5000 {
        let text: String = (0..10).map(|_| *pieces.choose(&mut rng).unwrap()).collect();
        let expanded = expand_english(&text);
        assert!(!expanded.contains(char::is_numeric), "{text:?} gives {expanded:?}");
    }
}

#[test]
fn english_is_told_from_other_languages_and_from_single_words() {
    assert!(is_english(list_examples().map(|(text, _)| text)));
    for text in [
        "Het was een mooie dag en de kinderen speelden de hele middag buiten in het park bij de rivier.",
        "Was hast du gestern gemacht, als der Regen endlich aufhörte und die Sonne schien?",
        "To jest bardzo stary dom, w którym mieszkała kiedyś moja babcia ze swoją siostrą.",
        "one two three",
    ] {
        assert!(!is_english([text; 20].into_iter()), "{text}");
    }
}
