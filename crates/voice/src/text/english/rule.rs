//! A rewriting rule: a pattern, and a function that gives the words for a match.

use regex::{Captures, Regex};

/// A match, with the text around it.
pub struct Match<'a> {
    captures: Captures<'a>,
    pub before: &'a str,
    pub after: &'a str,
}

/// The number of characters that are searched for a neighboring word, which keeps expansion linear.
const MAX_WORD_LENGTH: usize = 40;

impl<'a> Match<'a> {
    /// Returns the text of a capture group, which is empty if the group did not take part.
    pub fn get_group(&self, index: usize) -> &'a str {
        self.captures.get(index).map_or("", |group| group.as_str())
    }

    /// Returns the letters that follow after one space.
    pub fn get_next_word(&self) -> &'a str {
        let text = self.after.strip_prefix(' ').unwrap_or_default();
        let letters = text.chars().take(MAX_WORD_LENGTH).take_while(|character| character.is_alphabetic());
        &text[..letters.map(char::len_utf8).sum()]
    }

    /// Returns the letters and digits that precede before one space.
    pub fn get_previous_word(&self) -> &'a str {
        let text = self.before.strip_suffix(' ').unwrap_or_default();
        let letters = text.chars().rev().take(MAX_WORD_LENGTH).take_while(|character| character.is_alphanumeric());
        &text[text.len() - letters.map(char::len_utf8).sum::<usize>()..]
    }

    /// Returns whether the match's last digits are only the start of a number, a time or a percentage.
    pub fn continues_number(&self) -> bool {
        let count_digits = |text: &str| text.bytes().take(4).take_while(u8::is_ascii_digit).count();
        self.after.starts_with('%')
            || self.after.strip_prefix(['.', ':']).is_some_and(|text| count_digits(text) > 0)
            || self.after.strip_prefix(',').is_some_and(|text| count_digits(text) == 3)
    }

    pub fn precedes_digit(&self) -> bool {
        self.after.starts_with(|character: char| character.is_ascii_digit())
    }

    pub fn precedes_capital(&self) -> bool {
        self.get_next_word().starts_with(char::is_uppercase)
    }

    /// Returns `words`, with a period if the match's own also ends a sentence.
    pub fn keep_final_period(&self, words: &str) -> String {
        let ends_sentence = self.get_group(0).ends_with('.') && (self.after.is_empty() || self.precedes_capital());
        format!("{words}{}", if ends_sentence { "." } else { "" })
    }
}

pub struct Rule {
    pattern: Regex,
    /// Returns `None` to leave the match as it is.
    expand: fn(&Match) -> Option<String>,
}

impl Rule {
    pub fn new(pattern: &str, expand: fn(&Match) -> Option<String>) -> Self {
        #[expect(clippy::expect_used, reason = "the patterns are constants, and the tests apply every rule")]
        Self { pattern: Regex::new(pattern).expect("a valid pattern"), expand }
    }

    /// Replaces every match in `text`. A space separates a replacement from an adjacent word.
    pub fn apply(&self, text: &str) -> String {
        let mut output = String::new();
        let mut copied_end = 0;
        for captures in self.pattern.captures_iter(text) {
            let range = captures.get_match().range();
            let after = &text[range.end..];
            let Some(words) = (self.expand)(&Match { captures, before: &text[..range.start], after }) else { continue };
            output += &text[copied_end..range.start];
            output.extend(output.ends_with(char::is_alphanumeric).then_some(' '));
            output += &words;
            output.extend(after.starts_with(char::is_alphanumeric).then_some(' '));
            copied_end = range.end;
        }
        output + &text[copied_end..]
    }
}
