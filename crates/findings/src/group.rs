//! Merging the many findings of one cause into one.

use std::collections::HashMap;

use crate::finding::{Finding, Occurrence};

/// The maximum number of findings with one cause that are listed separately.
const MAX_UNGROUPED_COUNT: usize = 20;

/// Merges findings with the same code, level and hint into the first of them, if there are more than 20. The others
/// become its `occurrences`, so every location is kept.
pub fn group_findings(findings: Vec<Finding>) -> Vec<Finding> {
    let mut groups: Vec<Vec<Finding>> = Vec::new();
    let mut group_indices = HashMap::new();
    for finding in findings {
        let index = *group_indices.entry((finding.code, finding.level, finding.hint.clone())).or_insert(groups.len());
        groups.resize_with(groups.len().max(index + 1), Vec::new);
        groups[index].push(finding);
    }
    for group in groups.iter_mut().filter(|group| group.len() > MAX_UNGROUPED_COUNT) {
        let mut occurrences = std::mem::take(&mut group[0].occurrences).into_vec();
        for Finding { file, place, message, occurrences: nested, .. } in group.drain(1..) {
            occurrences.push(Occurrence { file, place, message });
            occurrences.extend(nested);
        }
        group[0].occurrences = occurrences.into();
    }
    groups.into_iter().flatten().collect()
}
