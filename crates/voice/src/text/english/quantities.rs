//! Money, units, fractions, ordinals, ranges and telephone numbers.

use super::numbers::{NUMBER_PATTERN, spell_cardinal, spell_digits, spell_number, spell_ordinal};
use super::rule::{Match, Rule};

/// Each symbol's singular and plural, separated by `|`, and those of its hundredth.
const CURRENCIES: [(&str, &str, &str); 5] = [
    ("$", "dollar|dollars", "cent|cents"),
    ("€", "euro|euros", "cent|cents"),
    ("£", "pound|pounds", "penny|pence"),
    ("₹", "rupee|rupees", "paisa|paise"),
    ("¥", "yen", "sen"),
];
/// `in` and `s` are absent, because they usually mean something else after a number.
const UNITS: [(&str, &str); 52] = [
    ("km/h", "kilometer per hour|kilometers per hour"),
    ("mph", "mile per hour|miles per hour"),
    ("m/s", "meter per second|meters per second"),
    ("m²", "square meter|square meters"),
    ("km²", "square kilometer|square kilometers"),
    ("m³", "cubic meter|cubic meters"),
    ("km", "kilometer|kilometers"),
    ("cm", "centimeter|centimeters"),
    ("mm", "millimeter|millimeters"),
    ("m", "meter|meters"),
    ("mi", "mile|miles"),
    ("ft", "foot|feet"),
    ("yd", "yard|yards"),
    ("kg", "kilogram|kilograms"),
    ("mg", "milligram|milligrams"),
    ("g", "gram|grams"),
    ("lbs", "pound|pounds"),
    ("lb", "pound|pounds"),
    ("oz", "ounce|ounces"),
    ("ml", "milliliter|milliliters"),
    ("mL", "milliliter|milliliters"),
    ("L", "liter|liters"),
    ("tsp", "teaspoon|teaspoons"),
    ("tbsp", "tablespoon|tablespoons"),
    ("ms", "millisecond|milliseconds"),
    ("sec", "second|seconds"),
    ("min", "minute|minutes"),
    ("hrs", "hour|hours"),
    ("hr", "hour|hours"),
    ("h", "hour|hours"),
    ("kB", "kilobyte|kilobytes"),
    ("KB", "kilobyte|kilobytes"),
    ("MB", "megabyte|megabytes"),
    ("GB", "gigabyte|gigabytes"),
    ("TB", "terabyte|terabytes"),
    ("Hz", "hertz"),
    ("kHz", "kilohertz"),
    ("MHz", "megahertz"),
    ("GHz", "gigahertz"),
    ("kWh", "kilowatt hour|kilowatt hours"),
    ("kW", "kilowatt|kilowatts"),
    ("W", "watt|watts"),
    ("V", "volt|volts"),
    ("dB", "decibel|decibels"),
    ("°C", "degree Celsius|degrees Celsius"),
    ("°F", "degree Fahrenheit|degrees Fahrenheit"),
    ("°", "degree|degrees"),
    ("%", "percent"),
    ("¢", "cent|cents"),
    ("€", "euro|euros"),
    ("£", "pound|pounds"),
    ("$", "dollar|dollars"),
];
const VULGAR_FRACTIONS: [(&str, &str); 6] =
    [("½", "1/2"), ("⅓", "1/3"), ("⅔", "2/3"), ("¼", "1/4"), ("¾", "3/4"), ("⅛", "1/8")];

/// `forms` is a singular and a plural separated by `|`, or one form for both.
fn select_form(forms: &str, is_singular: bool) -> &str {
    forms.split_once('|').map_or(forms, |(singular, plural)| if is_singular { singular } else { plural })
}

fn spell_quantity(number: &str, forms: &str) -> String {
    format!("{} {}", spell_number(number), select_form(forms, number == "1"))
}

/// Returns whether a quantity describes the noun after it, as in `a $5 bill`, and so has a singular unit.
fn is_attributive(found: &Match) -> bool {
    matches!(found.get_previous_word(), "a" | "A" | "an" | "An") && !found.get_next_word().is_empty()
}

fn expand_money(found: &Match) -> Option<String> {
    let (_, major, minor) = CURRENCIES.into_iter().find(|(symbol, ..)| *symbol == found.get_group(1))?;
    let amount = found.get_group(2);
    let scale = match found.get_group(3).trim_start() {
        "k" | "K" => "thousand",
        "m" | "M" => "million",
        "bn" | "B" => "billion",
        scale => scale,
    };
    let major = if is_attributive(found) { select_form(major, true) } else { major };
    if !scale.is_empty() {
        return Some(format!("{} {} {}", spell_number(amount), scale.to_lowercase(), select_form(major, false)));
    }
    Some(match amount.split_once('.').filter(|(_, hundredths)| hundredths.len() == 2) {
        None => spell_quantity(amount, major),
        Some((whole, "00")) if !whole.is_empty() => spell_quantity(whole, major),
        Some((whole, hundredths)) => {
            let hundredths = spell_quantity(hundredths.strip_prefix('0').unwrap_or(hundredths), minor);
            if matches!(whole, "" | "0") {
                hundredths
            } else {
                format!("{} and {hundredths}", spell_quantity(whole, major))
            }
        }
    })
}

fn expand_unit(found: &Match) -> Option<String> {
    let (_, forms) = UNITS.into_iter().find(|(symbol, _)| *symbol == found.get_group(2))?;
    let is_initial = matches!(found.get_group(2), "W" | "V" | "L") && found.get_group(3).is_empty();
    if is_initial && found.precedes_capital() && found.get_group(0).contains(' ') {
        return None;
    }
    let words =
        spell_quantity(found.get_group(1), if is_attributive(found) { select_form(forms, true) } else { forms });
    let continues_sentence = found.get_next_word().starts_with(char::is_lowercase);
    Some(words + if continues_sentence { "" } else { found.get_group(3) })
}

/// Only a proper fraction with a usual denominator is read as one, so that `24/7` and `9/11` are not.
fn expand_fraction(found: &Match) -> Option<String> {
    let [numerator, denominator] = [2, 3].map(|index| found.get_group(index).parse::<u64>().ok());
    let [numerator, denominator] = [numerator?, denominator?];
    let whole = found.get_group(1);
    if numerator >= denominator || !matches!(denominator, 2..=10 | 16 | 32 | 100) {
        return Some(found.get_group(0).replacen('/', " ", 1));
    }
    let name = match denominator {
        2 => "half".into(),
        4 => "quarter".into(),
        100 => "hundredth".into(),
        _ => spell_ordinal(denominator),
    };
    let fraction = format!("{} {name}{}", spell_cardinal(numerator), if numerator == 1 { "" } else { "s" });
    let unit = UNITS.into_iter().find(|(symbol, _)| *symbol == found.get_group(4));
    let unit = unit.map_or(String::new(), |(_, forms)| format!(" {}", select_form(forms, whole.is_empty())));
    Some(if whole.is_empty() { fraction } else { format!("{} and {fraction}", spell_number(whole)) } + &unit)
}

fn expand_sign(found: &Match) -> Option<String> {
    let starts_number = |text: &str| text.starts_with(|character: char| character.is_ascii_digit());
    if !starts_number(found.after.trim_start_matches(['$', '€', '£', '₹', '¥'])) {
        return None;
    }
    let follows_number = found.before.ends_with(|character: char| character.is_ascii_digit() || character == '%');
    let starts_word = found.before.is_empty() || found.before.ends_with([' ', '(']);
    match found.get_group(0) {
        "-" | "–" | ":" if follows_number => Some(" to ".into()),
        ":" => None,
        sign => (starts_word || sign == "−").then(|| "minus ".into()),
    }
}

pub fn list_quantity_rules() -> Vec<Rule> {
    // Longer symbols come first, and a symbol that ends in a letter must end a word.
    let mut symbols = UNITS.map(|(symbol, _)| symbol);
    symbols.sort_by_key(|symbol| std::cmp::Reverse(symbol.len()));
    let get_boundary = |symbol: &str| if symbol.ends_with(char::is_alphabetic) { r"\b" } else { "" };
    let units = symbols.map(|symbol| regex::escape(symbol) + get_boundary(symbol)).join("|");
    let scales = r"(?: (?i:thousand|million|billion|trillion)|bn|[kKmMB])\b";
    vec![
        Rule::new(r"(?:\b1-)?(?:\([0-9]{3}\) ?|\b[0-9]{3}[-.])[0-9]{3}[-.][0-9]{4}\b", |found| {
            let groups = found.get_group(0).split(|character: char| !character.is_ascii_digit());
            Some(groups.filter(|group| !group.is_empty()).map(spell_digits).collect::<Vec<_>>().join(", "))
        }),
        Rule::new(r" - ([0-9.]+ ?=)", |found| Some(format!(" minus {}", found.get_group(1)))),
        // The currency of `$5-10` is spoken after the range.
        Rule::new(&format!("([$€£₹¥])({NUMBER_PATTERN})[-–]"), |found| {
            found.precedes_digit().then(|| format!("{} to {}", found.get_group(2), found.get_group(1)))
        }),
        Rule::new("[-–−:]", expand_sign),
        Rule::new(&format!("([$€£₹¥]) ?({NUMBER_PATTERN})({scales})?"), expand_money),
        Rule::new("[½⅓⅔¼¾⅛]", |found| {
            VULGAR_FRACTIONS.into_iter().find(|(symbol, _)| *symbol == found.get_group(0)).map(|(_, text)| text.into())
        }),
        // A slash between longer numbers.
        Rule::new("/", |found| {
            let is_decimal =
                found.before.trim_end_matches(|character: char| character.is_ascii_digit()).ends_with(['.', ',']);
            let follows_digit = found.before.ends_with(|character: char| character.is_ascii_digit());
            let digit_count = found.after.bytes().take(5).take_while(u8::is_ascii_digit).count();
            let is_continued = matches!(found.after.as_bytes()[digit_count..], [b'.' | b',', b'0'..=b'9', ..]);
            (follows_digit && digit_count > 0 && (is_decimal || is_continued)).then(|| " over ".into())
        }),
        Rule::new(&format!(r"\b(?:([0-9]{{1,3}}) )?([0-9]{{1,4}})/([0-9]{{1,4}})\b(?: ({units}))?"), expand_fraction),
        Rule::new(&format!(r"({NUMBER_PATTERN}) ?({units})(\.?)"), expand_unit),
        Rule::new(r"\b([0-9]{1,3}(?:,[0-9]{3})+|[0-9]+)(?:st|nd|rd|th)\b", |found| {
            Some(spell_ordinal(found.get_group(1).replace(',', "").parse().ok()?))
        }),
    ]
}
