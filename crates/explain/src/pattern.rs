//! Regular expressions that are part of this crate's source.

use regex::Regex;

/// `source` never comes from the user, and the tests compile every pattern.
pub fn compile_regex(source: &str) -> Regex {
    Regex::new(source).expect("the patterns of this crate are valid")
}
