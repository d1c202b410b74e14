//! A list of class names by index, and the comparison of several such lists.

use std::path::{Path, PathBuf};

use checkrail_findings::{Code, Finding, Result, class_key, lowercase_file_name};

#[derive(Clone, Debug)]
pub struct ClassList {
    pub path: PathBuf,
    /// By class index.
    pub names: Vec<String>,
    /// It applies only where no other list does: LabelImg's template, and a `data.yaml` with `nc` alone.
    pub is_fallback: bool,
    /// The number of values after the box in a pose row.
    pub keypoint_value_count: Option<usize>,
}

impl ClassList {
    pub fn new(path: &Path, names: Vec<String>) -> Self {
        Self {
            path: path.into(),
            names,
            is_fallback: lowercase_file_name(path) == "predefined_classes.txt",
            keypoint_value_count: None,
        }
    }

    /// A list that only adds names to the end of another does not contradict it.
    fn find_first_mismatch(&self, other: &Self) -> Option<usize> {
        self.names.iter().zip(&other.names).position(|(first, second)| class_key(first) != class_key(second))
    }

    /// Returns the path and up to 12 names from `start` on.
    fn describe(&self, start: usize) -> String {
        let names = &self.names[start..self.names.len().min(start + 12)];
        let ellipsis = |is_truncated: bool, text| if is_truncated { text } else { "" };
        let suffix = ellipsis(start + names.len() < self.names.len(), ", ...");
        format!("{} has [{}{}{suffix}]", self.path.display(), ellipsis(start > 0, "..., "), names.join(", "))
    }
}

/// Returns an error if `lists`, whose longest is last, give one index two names.
pub fn check_agreement(lists: &[&ClassList]) -> Result<()> {
    let Some((longest, others)) = lists.split_last() else { return Ok(()) };
    let Some((other, index)) = others.iter().find_map(|other| Some((other, other.find_first_mismatch(longest)?)))
    else {
        return Ok(());
    };
    let start = if index < 12 { 0 } else { index };
    let message = format!(
        "two class lists disagree from index {index} on: {}, and {}",
        other.describe(start),
        longest.describe(start)
    );
    let hint = format!(
        "choose the list that the labels were made with: --set class_names={} or --set class_names={}",
        other.path.display(),
        longest.path.display()
    );
    Err(Finding::error(Code::ClassList, message).file(&longest.path).hint(hint))
}
