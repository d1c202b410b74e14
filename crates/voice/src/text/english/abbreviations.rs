//! Abbreviations, initials, Roman numerals, addresses and symbols.

use super::numbers::{parse_roman_numeral, spell_cardinal, spell_ordinal};
use super::rule::{Match, Rule};

/// These precede a capitalized name, and so end no sentence.
const TITLES: [(&str, &str); 16] = [
    ("Mr", "Mister"),
    ("Mrs", "Missus"),
    ("Ms", "Miz"),
    ("Dr", "Doctor"),
    ("Prof", "Professor"),
    ("St", "Saint"),
    ("Mt", "Mount"),
    ("Rev", "Reverend"),
    ("Gen", "General"),
    ("Capt", "Captain"),
    ("Lt", "Lieutenant"),
    ("Sgt", "Sergeant"),
    ("Col", "Colonel"),
    ("Gov", "Governor"),
    ("Sen", "Senator"),
    ("Rep", "Representative"),
];
/// These follow a capitalized name.
const SUFFIXES: [(&str, &str); 11] = [
    ("St", "Street"),
    ("Dr", "Drive"),
    ("Ave", "Avenue"),
    ("Rd", "Road"),
    ("Blvd", "Boulevard"),
    ("Jr", "Junior"),
    ("Sr", "Senior"),
    ("Inc", "Incorporated"),
    ("Ltd", "Limited"),
    ("Co", "Company"),
    ("Corp", "Corporation"),
];
/// These precede a number.
const REFERENCES: [(&str, &str); 7] = [
    ("no", "number"),
    ("fig", "figure"),
    ("vol", "volume"),
    ("ch", "chapter"),
    ("p", "page"),
    ("pp", "pages"),
    ("apt", "apartment"),
];
/// These end no sentence.
const CONNECTIVES: [(&str, &str); 6] = [
    ("e.g", "for example"),
    ("i.e", "that is"),
    ("vs", "versus"),
    ("approx", "approximately"),
    ("cf", "compare"),
    ("dept", "department"),
];
const SYMBOLS: [(&str, &str); 10] = [
    ("&", "and"),
    ("+", "plus"),
    ("=", "equals"),
    ("@", "at"),
    ("%", "percent"),
    ("×", "times"),
    ("÷", "divided by"),
    ("±", "plus or minus"),
    ("§", "section"),
    ("°", "degrees"),
];
/// `St.` after these is a saint.
const PLACE_PREFIXES: [&str; 7] = ["Mount", "Port", "Fort", "North", "East", "South", "West"];
/// A lowercase `no.` means a number after these, and else ends a sentence.
const NUMBERED_ITEMS: [&str; 6] = ["item", "room", "order", "track", "issue", "serial"];
const NUMBERED_NOUNS: &str = "Chapter|Part|Act|Volume|Book|War|Phase|Type";
const REGNAL_NAMES: &str =
    "Henry|Edward|George|Charles|James|William|Richard|Elizabeth|Louis|Philip|Paul|Pius|Napoleon";

fn look_up(table: &[(&str, &'static str)], key: &str) -> Option<&'static str> {
    table.iter().find(|(abbreviation, _)| *abbreviation == key).map(|(_, words)| *words)
}

/// Returns whether a name precedes the match. A capital letter at the start of a sentence does not show one.
fn follows_name(found: &Match) -> bool {
    let word = found.get_previous_word();
    let earlier = found.before.trim_end().strip_suffix(word).unwrap_or_default().trim_end();
    let starts_sentence = earlier.is_empty() || earlier.ends_with(['.', '?', '!', '"', '“']);
    let is_ordinal = word.starts_with(char::is_numeric) && word.ends_with(char::is_alphabetic);
    is_ordinal || (word.starts_with(char::is_uppercase) && !starts_sentence && !PLACE_PREFIXES.contains(&word))
}

fn expand_name_part(found: &Match) -> Option<String> {
    let key = found.get_group(1);
    let has_period = found.get_group(0).ends_with('.');
    let needs_no_period = ["Mr", "Mrs", "Ms", "Dr", "St", "Jr", "Ltd", "Inc"].contains(&key);
    let title = look_up(&TITLES, key).filter(|_| found.precedes_capital() || key.starts_with("Mr"));
    match (title, look_up(&SUFFIXES, key)) {
        _ if !has_period && !needs_no_period => None,
        (Some(title), None) => Some(title.into()),
        (None, _) if key == "Dr" && !follows_name(found) => Some(found.keep_final_period("Doctor")),
        // A doctor follows a name more often than a drive ends a sentence.
        (Some(title), Some(_)) if key == "Dr" || !follows_name(found) => Some(title.into()),
        (_, suffix) => Some(found.keep_final_period(suffix?)),
    }
}

fn expand_address(found: &Match) -> Option<String> {
    let separators = [("://", " "), (".", " dot "), ("/", " slash "), ("-", " dash "), ("_", " underscore ")];
    let words = separators
        .into_iter()
        .fold(found.get_group(0).into(), |text: String, (symbol, words)| text.replace(symbol, words));
    Some(words.replace("www", "W W W"))
}

pub fn list_abbreviation_rules() -> Vec<Rule> {
    vec![
        Rule::new(r"\b(?:https?://)?[\w.@-]+\.(?:com|org|net|edu|gov|io)\b(?:[\w./-]*\w)?", expand_address),
        Rule::new(r"(?i)\b(e\.g|i\.e|vs|approx|cf|dept)\b\.?", |found| {
            look_up(&CONNECTIVES, &found.get_group(1).to_lowercase()).map(String::from)
        }),
        Rule::new(r"\betc\b\.?", |found| Some(found.keep_final_period("et cetera"))),
        Rule::new(r"\b([A-Za-z]{1,3})\. ?|#", |found| {
            let words = look_up(&REFERENCES, &found.get_group(1).to_lowercase())
                .or((found.get_group(0) == "#").then_some("number"))?;
            let is_answer =
                found.get_group(1) == "no" && !NUMBERED_ITEMS.contains(&&*found.get_previous_word().to_lowercase());
            (found.precedes_digit() && !is_answer).then(|| words.into())
        }),
        Rule::new(r"\b([A-Z][a-z]{1,3})\b\.?", expand_name_part),
        Rule::new(&format!(r"\b(?:({NUMBERED_NOUNS}) ([IVX]{{1,7}})|({REGNAL_NAMES}) ([IVX]{{2,7}}))\b"), |found| {
            let is_pronoun = found.get_group(2) == "I"
                && found.get_previous_word() != "World"
                && (!["", "of", "is"].contains(&found.get_next_word()) || found.after.starts_with(['\'', '’']));
            Some(match found.get_group(1) {
                _ if is_pronoun => return None,
                "" => format!("{} the {}", found.get_group(3), spell_ordinal(parse_roman_numeral(found.get_group(4))?)),
                noun => format!("{noun} {}", spell_cardinal(parse_roman_numeral(found.get_group(2))?)),
            })
        }),
        // Before a capital letter, the last period is taken as part of the name, as in `U.S. Army`.
        Rule::new(r"\b(?:Ph\.D\.|(?:[A-Z]\.){2,})", |found| {
            let letters: Vec<String> =
                found.get_group(0).chars().filter(char::is_ascii_alphabetic).map(String::from).collect();
            Some(letters.join(" ").to_uppercase() + if found.after.is_empty() { "." } else { "" })
        }),
        Rule::new(r"\b([A-HJ-Z])\.", |found| {
            // A letter after a bare letter ends a spelled word, such as `P M`.
            (found.precedes_capital() && found.get_previous_word().len() != 1).then(|| found.get_group(1).into())
        }),
    ]
}

/// These follow the rules for numbers, which use some of the symbols.
pub fn create_symbol_rule() -> Rule {
    Rule::new("[&+=@%×÷±§°]", |found| look_up(&SYMBOLS, found.get_group(0)).map(String::from))
}
