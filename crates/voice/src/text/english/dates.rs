//! Dates, years and times of day.

use super::numbers::{spell_cardinal, spell_number, spell_ordinal, spell_two_digits, spell_year};
use super::rule::{Match, Rule};

const MONTHS: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];
const DAY_PATTERN: &str = r"(3[01]|[12][0-9]|0?[1-9])(?:st|nd|rd|th)?\b";
const YEAR_PATTERN: &str = "(?:1[0-9]|20)[0-9]{2}";

fn find_month(prefix: &str) -> Option<&'static str> {
    MONTHS.into_iter().find(|month| month.starts_with(prefix.trim_end_matches('.')))
}

fn expand_iso_date(found: &Match) -> Option<String> {
    let [year, month, day] = [1, 2, 3].map(|index| found.get_group(index).parse::<u64>().ok());
    let month = MONTHS.get(month?.checked_sub(1)? as usize)?;
    Some(format!("{month} {} {}", spell_ordinal(day?), spell_year(year?)))
}

/// The order of the day and the month is unknown, so the numbers are read as they are written.
fn expand_numeric_date(found: &Match) -> Option<String> {
    let [first, second, year] = [1, 2, 3].map(|index| found.get_group(index).parse::<u64>().ok());
    let year = if year? < 100 { spell_two_digits(year?) } else { spell_year(year?) };
    Some(format!("{} {} {year}", spell_cardinal(first?), spell_cardinal(second?)))
}

fn expand_day_and_month(found: &Match) -> Option<String> {
    let article = if found.get_previous_word().eq_ignore_ascii_case("the") { "" } else { "the " };
    let words =
        format!("{article}{} of {}", spell_ordinal(found.get_group(1).parse().ok()?), find_month(found.get_group(2))?);
    Some(found.keep_final_period(&words))
}

fn expand_time(found: &Match) -> Option<String> {
    let hour: u64 = found.get_group(1).parse().ok()?;
    let minutes = match found.get_group(2).parse().ok()? {
        0 if ["A M", "P M"].iter().any(|half| found.after.trim_start().starts_with(half)) => String::new(),
        0 if (1..=12).contains(&hour) => " o'clock".into(),
        0 => " hundred".into(),
        minutes => format!(" {}", spell_two_digits(minutes)),
    };
    let seconds = match found.get_group(3).parse() {
        Ok(1) => " and one second".into(),
        Ok(seconds) => format!(" and {} seconds", spell_cardinal(seconds)),
        Err(_) => String::new(),
    };
    Some(format!("{}{minutes}{seconds}", spell_cardinal(hour)))
}

pub fn list_date_rules() -> Vec<Rule> {
    let abbreviations = "Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept|Sep|Oct|Nov|Dec";
    let month = format!(r"((?:{})\b|(?:{abbreviations})\b\.?)", MONTHS.join("|"));
    vec![
        Rule::new(r"\b([12][0-9]{3})-([01][0-9])-([0-3][0-9])\b", expand_iso_date),
        Rule::new(r"\b([0-3]?[0-9])/([0-3]?[0-9])/([12][0-9]{3}|[0-9]{2})\b", expand_numeric_date),
        Rule::new(&format!(r"\b{month} {DAY_PATTERN}(?:[-–]{DAY_PATTERN})?"), |found| {
            let days = [2, 3].into_iter().filter_map(|index| found.get_group(index).parse().ok()).map(spell_ordinal);
            let words = format!("{} {}", find_month(found.get_group(1))?, Vec::from_iter(days).join(" to "));
            (!found.continues_number()).then_some(words)
        }),
        Rule::new("[-–]", |found| {
            let follows_time = matches!(
                found.before.trim_end_matches('.').as_bytes(),
                [.., b':', b'0'..=b'5', b'0'..=b'9']
                    | [.., b'0'..=b'9' | b' ', b'a' | b'p' | b'A' | b'P', b'm' | b'M']
                    | [.., b'a' | b'p', b'.', b'm']
            );
            (follows_time && found.precedes_digit()).then(|| " to ".into())
        }),
        Rule::new(&format!(r"\b{DAY_PATTERN} (?:of )?{month}"), expand_day_and_month),
        Rule::new(&format!(r"\b{month} ({YEAR_PATTERN})\b"), |found| {
            Some(format!("{} {}", find_month(found.get_group(1))?, spell_year(found.get_group(2).parse().ok()?)))
        }),
        Rule::new(r"(?i) ?([ap])(?:\.m\.|\.?m\b)", |found| {
            let half = format!("{} M", found.get_group(1).to_uppercase());
            found.before.ends_with(|character: char| character.is_ascii_digit()).then(|| found.keep_final_period(&half))
        }),
        Rule::new(r"\b([01]?[0-9]|2[0-4]):([0-5][0-9])(?::([0-5][0-9]))?\b", expand_time),
        Rule::new(r"(?:\b|['’])((?:1[0-9]|20)?[1-9]0|(?:1[0-9]|20)00)['’]?s\b", |found| {
            let value = found.get_group(1).parse().ok()?;
            let words = if value < 100 { spell_cardinal(value) } else { spell_year(value) };
            Some(words.strip_suffix('y').map_or(format!("{words}s"), |stem| format!("{stem}ies")))
        }),
    ]
}

/// Spells a number that has no unit. One from 1100 to 2099 is a year, unless it counts a plural noun.
pub fn expand_bare_number(found: &Match) -> Option<String> {
    let text = found.get_group(0);
    let next_word = found.get_next_word();
    let has_plural_ending = next_word.len() > 3
        && next_word.ends_with('s')
        && !["ss", "is", "us", "does"].iter().any(|ending| next_word.ends_with(ending));
    let precedes_plural = (has_plural_ending && !found.precedes_capital())
        || ["people", "men", "women", "children", "feet"].contains(&next_word);
    let is_count =
        precedes_plural && !["in", "since", "until", "the"].contains(&&*found.get_previous_word().to_lowercase());
    let year = text.parse().ok().filter(|year| (1100..2100).contains(year) && text.len() == 4 && !is_count);
    Some(year.map_or_else(|| spell_number(text), spell_year))
}
