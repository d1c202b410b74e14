//! Pronunciations that depend on the adjacent words: weak forms, letter names and homographs.

use crate::symbols::{STRESS_MARKS, is_vowel, remove_stress};
use crate::word::{is_uppercase, pronounce_word, spell_word};

/// A word and its neighbors. A neighbor is `None` across punctuation or at either end of the text.
pub struct Context<'a> {
    pub previous: Option<&'a str>,
    pub word: &'a str,
    pub next: Option<&'a str>,
    pub next_phonemes: &'a str,
    /// Whether the text has lowercase letters, so that a word in capitals stands out.
    pub has_lowercase: bool,
}

const BEFORE_VERB: &str = "to will would shall should can could may might must do does did don't doesn't didn't won't \
    can't cannot couldn't wouldn't shouldn't please let's i you we they who i'll you'll we'll they'll he'll she'll";
const BEFORE_NOUN: &str = "a an the this my your his her its our their no any some of in for on with";
const BEFORE_PARTICIPLE: &str =
    "have has had having was were been be is are being i've you've we've they've he she well widely";
const BEFORE_ADJECTIVE: &str = "a the is are was were be been it's so too very how as go goes went going get got stay";

/// Returns the pronunciation of a frequent homograph. Both arguments are lowercase.
fn resolve_homograph(word: &str, previous: &str) -> Option<&'static str> {
    let (triggers, triggered, default) = match word {
        "read" => (BEFORE_PARTICIPLE, "ɹˈɛd", "ɹˈid"),
        "live" => (BEFORE_ADJECTIVE, "lˈaɪv", "lˈɪv"),
        "close" => (BEFORE_ADJECTIVE, "klˈos", "klˈoz"),
        "lives" => ("the our their your many of own human daily save saved", "lˈaɪvz", "lˈɪvz"),
        "lead" => ("of with", "lˈɛd", "lˈid"),
        "use" => (BEFORE_NOUN, "jˈus", "jˈuz"),
        "uses" => ("the its their many of other", "jˈusɪz", "jˈuzɪz"),
        "wind" => (BEFORE_VERB, "wˈaɪnd", "wˈɪnd"),
        "winds" => ("it he she road", "wˈaɪndz", "wˈɪndz"),
        "wound" => (BEFORE_PARTICIPLE, "wˈaʊnd", "wˈund"),
        "tear" => ("a single", "tˈɪɹ", "tˈɛɹ"),
        "tears" => ("he she it", "tˈɛɹz", "tˈɪɹz"),
        "record" => (BEFORE_VERB, "ɹɪkˈɔɹd", "ɹˈɛkɚd"),
        "records" => ("he she it", "ɹɪkˈɔɹdz", "ɹˈɛkɚdz"),
        "present" => (BEFORE_VERB, "pɹɪzˈɛnt", "pɹˈɛzənt"),
        "object" => (BEFORE_VERB, "əbʤˈɛkt", "ˈɑbʤɛkt"),
        "subject" => (BEFORE_VERB, "səbʤˈɛkt", "sˈʌbʤɪkt"),
        "project" => (BEFORE_VERB, "pɹəʤˈɛkt", "pɹˈɑʤɛkt"),
        "perfect" => (BEFORE_VERB, "pɚfˈɛkt", "pˈɝfɪkt"),
        _ => return None,
    };
    Some(if triggers.split(' ').any(|trigger| trigger == previous) { triggered } else { default })
}

/// Returns the unstressed form of the lowercase function word `word` when another word follows it.
fn find_weak_form(word: &str, is_before_vowel: bool) -> Option<String> {
    let phonemes = match word {
        "a" => "ə",
        "an" => "ən",
        "and" => "ənd",
        "the" if is_before_vowel => "ði",
        "the" => "ðə",
        "to" if is_before_vowel => "tu",
        "to" => "tə",
        "of" => "əv",
        "was" => "wəz",
        "for" => "fɚ",
        "than" => "ðən",
        "can" => "kən",
        "am" | "are" | "as" | "at" | "be" | "been" | "but" | "by" | "from" | "had" | "has" | "have" | "he" | "her"
        | "him" | "his" | "if" | "in" | "is" | "it" | "its" | "it's" | "me" | "my" | "on" | "or" | "she" | "that"
        | "their" | "them" | "they" | "us" | "we" | "were" | "will" | "with" | "would" | "you" | "your" => {
            return Some(remove_stress(&pronounce_word(word)));
        }
        _ => return None,
    };
    Some(phonemes.to_owned())
}

/// Returns whether the word "A" is a letter name ("plan A", "A B C") and not the article ("A dog", "IN A BOX").
fn is_letter_name(context: &Context) -> bool {
    let is_capital = |word: &str| word.len() == 1 && is_uppercase(word);
    let Some(next) = context.next else { return true };
    let is_next_lowercase = next.starts_with(char::is_lowercase);
    is_capital(next)
        || context.previous.is_some_and(|previous| is_next_lowercase || (is_capital(previous) && previous != "I"))
}

pub fn pronounce_in_context(context: &Context) -> String {
    let Context { previous, word, next, next_phonemes, has_lowercase } = *context;
    let lowercase = word.to_ascii_lowercase();
    let is_spelled = match word {
        "a" => next.is_none(),
        "A" => is_letter_name(context),
        // CMUdict has no case, and lists these initialisms as ordinary words.
        "AI" | "ID" | "OS" | "UN" => true,
        "AM" | "ER" | "IT" | "LED" | "US" | "WHO" => has_lowercase,
        _ => false,
    };
    if is_spelled {
        return spell_word(&lowercase);
    }
    let is_before_vowel = next_phonemes.trim_start_matches(STRESS_MARKS).starts_with(is_vowel);
    // At the end of a phrase, function words keep their stress ("What is it for?"), except object pronouns.
    let is_weak = next.is_some() || (previous.is_some() && matches!(&*lowercase, "it" | "him" | "them" | "us"));
    is_weak
        .then(|| find_weak_form(&lowercase, is_before_vowel))
        .flatten()
        .or_else(|| resolve_homograph(&lowercase, &previous.unwrap_or("").to_ascii_lowercase()).map(String::from))
        .unwrap_or_else(|| pronounce_word(word))
}
