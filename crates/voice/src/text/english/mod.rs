//! Writing English text as it is spoken. What no rule covers stays, so that the vocabulary reports it.

mod abbreviations;
mod dates;
mod numbers;
mod quantities;
mod rule;

use std::sync::LazyLock;

use rule::Rule;

use super::normalize_text;

/// Words that make up about a quarter of English text, and little of any other language.
const FUNCTION_WORDS: [&str; 20] = [
    "the", "and", "of", "to", "that", "it", "was", "is", "with", "you", "for", "this", "his", "had", "he", "she",
    "not", "have", "they", "but",
];
const MIN_FUNCTION_WORD_FRACTION: f64 = 0.12;
const MIN_FUNCTION_WORD_COUNT: usize = 5;

/// In the order in which they apply.
static RULES: LazyLock<Vec<Rule>> = LazyLock::new(|| {
    let final_rules =
        [Rule::new(numbers::NUMBER_PATTERN, dates::expand_bare_number), abbreviations::create_symbol_rule()];
    (abbreviations::list_abbreviation_rules().into_iter())
        .chain(dates::list_date_rules())
        .chain(quantities::list_quantity_rules())
        .chain(final_rules)
        .collect()
});

/// Expands the numbers, dates, money, units, abbreviations and symbols of the normalized `text`.
pub fn expand_english(text: &str) -> String {
    normalize_text(&RULES.iter().fold(text.into(), |text: String, rule| rule.apply(&text)))
}

/// Returns whether `texts` have as many of English's function words as English prose has.
pub fn is_english<'a>(texts: impl Iterator<Item = &'a str>) -> bool {
    let words = texts.flat_map(str::split_whitespace).map(|word| word.trim_matches(|c: char| !c.is_alphabetic()));
    let (mut word_count, mut function_word_count) = (0, 0);
    for word in words {
        word_count += 1;
        function_word_count += usize::from(FUNCTION_WORDS.iter().any(|known| word.eq_ignore_ascii_case(known)));
    }
    function_word_count >= MIN_FUNCTION_WORD_COUNT
        && function_word_count as f64 >= MIN_FUNCTION_WORD_FRACTION * f64::from(word_count)
}
