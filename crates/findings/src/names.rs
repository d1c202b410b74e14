//! The rule by which class names are compared: in data, in `eval` and in weight transfer.

use std::collections::HashMap;

use unicode_normalization::UnicodeNormalization;

/// Returns `name` in Unicode normalization form C.
pub fn normalize_name(name: &str) -> String {
    if name.is_ascii() { name.into() } else { name.nfc().collect() }
}

/// Returns what the spellings of one class have in common: NFC, in lower case, with single spaces for white space and
/// underscores. Names of one or two characters keep their case, because `a` and `A` are different symbols.
pub fn class_key(name: &str) -> String {
    let name = normalize_name(name);
    if name.chars().count() <= 2 {
        return name;
    }
    let words = name.split(|character: char| character.is_whitespace() || character == '_');
    words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ").to_lowercase()
}

/// Finds a name in a list of classes in constant time.
#[derive(Clone, Debug, Default)]
pub struct ClassIndex {
    by_name: HashMap<String, usize>,
    by_key: HashMap<String, usize>,
}

impl ClassIndex {
    pub fn new(classes: &[String]) -> Self {
        let mut class_index = Self::default();
        classes.iter().enumerate().for_each(|(index, name)| class_index.insert(name, index));
        class_index
    }

    /// Maps `name` to `index`, unless an earlier class has that name.
    pub fn insert(&mut self, name: &str, index: usize) {
        self.by_name.entry(normalize_name(name)).or_insert(index);
        self.by_key.entry(class_key(name)).or_insert(index);
    }

    /// Returns the index of the class `name`. An exact spelling has priority over one with the same [`class_key`].
    pub fn find(&self, name: &str) -> Option<usize> {
        self.by_name.get(&normalize_name(name)).or_else(|| self.by_key.get(&class_key(name))).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spelling_variants_match_and_exact_names_have_priority() {
        let index = ClassIndex::new(&["traffic light", "caf\u{e9}", "a", "Cat", "cat"].map(String::from));
        let names = ["Traffic_Light", "cafe\u{301}", "A", "cat", "CAT"];
        assert_eq!(names.map(|name| index.find(name)), [Some(0), Some(1), None, Some(4), Some(3)]);
    }
}
