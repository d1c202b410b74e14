//! Assertions on the output of a command.
//!
//! A test identifies a finding by its code, its level and its *facts*: substrings such as a file name, a location, a
//! number or a flag. It does not match whole sentences, so that a message can be reworded.

use checkrail::{Code, Finding, Level};
use serde_json::{Value, json};

pub struct CommandOutput {
    pub stdout: String,
    pub stderr: String,
}

impl CommandOutput {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }

    /// Asserts that each of `substrings` is in stdout or stderr. It is for output that is not a finding.
    #[track_caller]
    pub fn assert_output_contains(&self, substrings: &[&str]) -> &Self {
        for substring in substrings {
            let is_present = self.stderr.contains(substring) || self.stdout.contains(substring);
            assert!(is_present, "expected `{substring}` in:\n{}{}", self.stderr, self.stdout);
        }
        self
    }

    /// Returns the findings with `code`, each as `LEVEL[CODE]: FILE, PLACE: MESSAGE` and its indented lines. They come
    /// from stdout for `check --json`, and otherwise from stderr.
    #[track_caller]
    pub fn findings_with_code(&self, code: &str) -> Vec<String> {
        assert!(Code::ALL.iter().any(|known| known.to_string() == code), "`{code}` is not a finding code");
        let report: Value = serde_json::from_str(&self.stdout).unwrap_or_default();
        let text = match report.get("findings") {
            Some(findings) => {
                let findings: Vec<Finding> = serde_json::from_value(findings.clone()).unwrap();
                findings.iter().map(|finding| format!("{finding}\n")).collect()
            }
            None => self.stderr.clone(),
        };
        let lines = Vec::from_iter(text.split_inclusive('\n'));
        let entries = lines.chunk_by(|_, next_line| next_line.starts_with("  ")).map(<[&str]>::concat);
        let header_end = format!("{code}]: ");
        let has_code = |entry: &String| entry.split_once('[').is_some_and(|(_, rest)| rest.starts_with(&header_end));
        entries.filter(has_code).collect()
    }

    /// Asserts that one finding with `code`, at any level, contains all of `facts`.
    #[track_caller]
    pub fn assert_finding(&self, code: &str, facts: &[&str]) -> &Self {
        self.assert_matching_finding(None, code, facts)
    }

    #[track_caller]
    pub fn assert_error(&self, code: &str, facts: &[&str]) -> &Self {
        self.assert_matching_finding(Some(Level::Error), code, facts)
    }

    #[track_caller]
    pub fn assert_skipped(&self, code: &str, facts: &[&str]) -> &Self {
        self.assert_matching_finding(Some(Level::Skipped), code, facts)
    }

    #[track_caller]
    pub fn assert_repaired(&self, code: &str, facts: &[&str]) -> &Self {
        self.assert_matching_finding(Some(Level::Repaired), code, facts)
    }

    #[track_caller]
    pub fn assert_note(&self, code: &str, facts: &[&str]) -> &Self {
        self.assert_matching_finding(Some(Level::Note), code, facts)
    }

    #[track_caller]
    fn assert_matching_finding(&self, level: Option<Level>, code: &str, facts: &[&str]) -> &Self {
        let level = level.map_or(String::new(), |level| level.to_string());
        let is_match =
            |finding: &String| finding.starts_with(&level) && facts.iter().all(|fact| finding.contains(fact));
        let findings = self.findings_with_code(code);
        if !findings.iter().any(is_match) {
            let actual = if findings.is_empty() { self.stderr.clone() + &self.stdout } else { findings.concat() };
            panic!("expected {level}[{code}] with {facts:?}, got:\n{actual}");
        }
        self
    }

    #[track_caller]
    pub fn assert_no_finding(&self, code: &str) -> &Self {
        assert_eq!(self.findings_with_code(code), [""; 0]);
        self
    }

    /// Asserts the numbers of training and validation samples in the output of `check --json`.
    #[track_caller]
    pub fn assert_splits(&self, train_count: usize, val_count: usize) -> &Self {
        self.assert_json_value("/splits/train", json!(train_count)).assert_json_value("/splits/val", json!(val_count))
    }

    /// Asserts the numbers of samples in all three splits in the output of `check --json`.
    #[track_caller]
    pub fn assert_split_sizes(&self, train_count: usize, val_count: usize, test_count: usize) -> &Self {
        self.assert_json_value("/splits", json!({"train": train_count, "val": val_count, "test": test_count}))
    }

    /// Asserts the numbers of images and boxes in the output of `check --json`.
    #[track_caller]
    pub fn assert_counts(&self, image_count: usize, box_count: usize) -> &Self {
        self.assert_json_value("/images", json!(image_count)).assert_json_value("/boxes", json!(box_count))
    }

    #[track_caller]
    pub fn assert_clip_count(&self, clip_count: usize) -> &Self {
        self.assert_json_value("/clips", json!(clip_count))
    }

    #[track_caller]
    fn assert_json_value(&self, pointer: &str, expected: Value) -> &Self {
        let report = self.json();
        assert_eq!(report.pointer(pointer), Some(&expected), "{pointer}, with the findings {:#}", report["findings"]);
        self
    }
}
