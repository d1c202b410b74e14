//! The words for numbers, in American usage and without hyphens.

/// Digits, with any thousands separators and decimal points.
pub const NUMBER_PATTERN: &str = r"(?:[0-9]+(?:[,.][0-9]+)*|\B\.[0-9]+)";

const SMALL_NUMBERS: [&str; 20] = [
    "zero",
    "one",
    "two",
    "three",
    "four",
    "five",
    "six",
    "seven",
    "eight",
    "nine",
    "ten",
    "eleven",
    "twelve",
    "thirteen",
    "fourteen",
    "fifteen",
    "sixteen",
    "seventeen",
    "eighteen",
    "nineteen",
];
const TENS: [&str; 8] = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"];
const SCALES: [(u64, &str); 5] = [
    (1_000_000_000_000, "trillion"),
    (1_000_000_000, "billion"),
    (1_000_000, "million"),
    (1000, "thousand"),
    (100, "hundred"),
];
/// Longer numbers without separators are identifiers, and are read digit by digit.
const MAX_UNGROUPED_DIGIT_COUNT: usize = 9;
const MAX_GROUPED_DIGIT_COUNT: usize = 15;
const IRREGULAR_ORDINALS: [(&str, &str); 8] = [
    ("one", "first"),
    ("two", "second"),
    ("three", "third"),
    ("five", "fifth"),
    ("eight", "eighth"),
    ("nine", "ninth"),
    ("twelve", "twelfth"),
    ("ty", "tieth"),
];

pub fn spell_cardinal(value: u64) -> String {
    let (head, remainder) = match SCALES.into_iter().find(|&(scale, _)| value >= scale) {
        Some((scale, name)) => (format!("{} {name}", spell_cardinal(value / scale)), value % scale),
        None if value >= 20 => (TENS[value as usize / 10 - 2].into(), value % 10),
        None => (SMALL_NUMBERS[value as usize].into(), 0),
    };
    if remainder == 0 { head } else { format!("{head} {}", spell_cardinal(remainder)) }
}

pub fn spell_ordinal(value: u64) -> String {
    let cardinal = spell_cardinal(value);
    let mut irregular = IRREGULAR_ORDINALS.into_iter();
    (irregular.find_map(|(ending, ordinal)| Some(format!("{}{ordinal}", cardinal.strip_suffix(ending)?))))
        .unwrap_or(cardinal + "th")
}

/// Spells the digits of `text` one by one, and omits its other characters.
pub fn spell_digits(text: &str) -> String {
    let digits = text.chars().filter_map(|character| character.to_digit(10));
    digits.map(|digit| SMALL_NUMBERS[digit as usize]).collect::<Vec<_>>().join(" ")
}

/// Spells the minutes of a time, or the last two digits of a year.
pub fn spell_two_digits(value: u64) -> String {
    format!("{}{}", if value < 10 { "oh " } else { "" }, spell_cardinal(value))
}

pub fn spell_year(year: u64) -> String {
    match year % 100 {
        _ if year % 1000 < 10 => spell_cardinal(year),
        0 => format!("{} hundred", spell_cardinal(year / 100)),
        remainder => format!("{} {}", spell_cardinal(year / 100), spell_two_digits(remainder)),
    }
}

/// Commas that do not separate thousands separate the numbers of a list.
fn spell_integer(text: &str) -> String {
    let groups: Vec<&str> = text.split(',').collect();
    if groups.len() > 1 && (groups[0].len() > 3 || groups[1..].iter().any(|group| group.len() != 3)) {
        return groups.into_iter().map(spell_integer).collect::<Vec<_>>().join(", ");
    }
    let digits = groups.concat();
    let max_digit_count = if groups.len() > 1 { MAX_GROUPED_DIGIT_COUNT } else { MAX_UNGROUPED_DIGIT_COUNT };
    let value = digits.parse().ok().filter(|_| digits.len() <= max_digit_count && !digits.starts_with('0'));
    value.map_or_else(|| spell_digits(&digits), spell_cardinal)
}

/// Spells a match of [`NUMBER_PATTERN`]. With several points, it is a version or an address.
pub fn spell_number(text: &str) -> String {
    let parts: Vec<&str> = text.split('.').collect();
    match parts[..] {
        [whole, fraction] if !fraction.contains(',') => {
            format!("{} point {}", spell_integer(whole), spell_digits(fraction)).trim_start().into()
        }
        _ => parts.into_iter().map(spell_integer).collect::<Vec<_>>().join(" point "),
    }
}

/// Parses a Roman numeral of the letters I, V and X.
pub fn parse_roman_numeral(text: &str) -> Option<u64> {
    const ONES: [&str; 10] = ["", "I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX"];
    let ones = text.trim_start_matches('X');
    Some((10 * (text.len() - ones.len()) + ONES.iter().position(|numeral| *numeral == ones)?) as u64)
}
