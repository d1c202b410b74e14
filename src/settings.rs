//! The settings of all models together.

use checkrail_config::{Setting, SettingGroup};

/// Returns the declaration of every setting. A key that several models have can appear once for each.
pub fn list_settings() -> Vec<Setting> {
    [checkrail_detect::Settings::declarations(), checkrail_voice::Settings::declarations()].concat()
}

/// Returns the distinct keys of the settings that satisfy `predicate`, in declaration order.
pub(crate) fn select_keys(predicate: fn(&Setting) -> bool) -> Vec<&'static str> {
    let mut keys = Vec::new();
    for setting in list_settings().into_iter().filter(predicate) {
        if !keys.contains(&setting.key) {
            keys.push(setting.key);
        }
    }
    keys
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use checkrail_config::to_json_map;

    use super::*;

    const TABLE_HEADER: &str = "| Key | Standard term | Range | Default | Meaning |";

    /// Returns the first three cells of the row that documents `setting`.
    fn format_row(setting: &Setting) -> String {
        let term = setting.standard_term.map_or(String::new(), |term| format!("`{term}` "));
        let range = setting.constraint.as_ref().map_or(String::new(), |constraint| format!("{constraint} "));
        format!("| `{}` | {term}| {range}|", setting.key)
    }

    /// Returns the first three cells of each row of the settings tables in `markdown`.
    fn parse_rows(markdown: &str) -> BTreeSet<String> {
        let tables = markdown.split(TABLE_HEADER).skip(1);
        let rows = tables.flat_map(|table| table.lines().skip(2).take_while(|line| line.starts_with('|')));
        rows.map(|row| row.split_inclusive('|').take(4).collect()).collect()
    }

    #[test]
    fn the_documentation_matches_the_declarations() {
        let documented = parse_rows(include_str!("../docs/settings.md"));
        let declared: BTreeSet<String> = list_settings().iter().map(format_row).collect();
        let missing: Vec<_> = declared.difference(&documented).collect();
        let undeclared: Vec<_> = documented.difference(&declared).collect();
        assert!(
            missing.is_empty() && undeclared.is_empty(),
            "docs/settings.md lacks rows that start with {missing:#?}\nand has no declaration for {undeclared:#?}"
        );
    }

    #[test]
    fn every_serialized_key_is_declared() {
        let declared = select_keys(|_| true);
        let detector_defaults = to_json_map(&checkrail_detect::Settings::default());
        let voice_defaults = to_json_map(&checkrail_voice::Settings::default());
        for key in detector_defaults.keys().chain(voice_defaults.keys()) {
            assert!(declared.contains(&key.as_str()), "{key}");
        }
    }

    #[test]
    fn every_setting_has_a_description_and_no_standard_term_is_a_key() {
        let keys = select_keys(|_| true);
        for setting in list_settings() {
            assert!(!setting.description.is_empty(), "{}", setting.key);
            assert!(setting.standard_term.is_none_or(|term| !keys.contains(&term)), "{}", setting.key);
        }
    }
}
