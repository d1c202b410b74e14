//! Building the class list from the names in the labels, with one entry for all spellings of a class.

use std::collections::{BTreeMap, HashMap};

use checkrail_findings::{ClassIndex, Code, Finding, class_key, format_count};

pub const MAX_CLASS_COUNT: usize = 5000;
/// Each name is compared with at most this many names for each of its single-character deletions.
const MAX_COMPARED_COUNT: usize = 64;

pub struct Classes {
    /// The declared classes in their order, and then the others: numbers by value, and names by code point.
    pub names: Vec<String>,
    /// By each spelling that a label has.
    pub indices: HashMap<String, usize>,
}

/// Returns the most frequent spelling of each class in `object_counts` that `index` lacks, in sorted order.
fn list_undeclared(object_counts: &BTreeMap<&str, usize>, index: &ClassIndex) -> Vec<String> {
    let mut spellings: HashMap<String, (&str, usize)> = HashMap::new();
    for (&name, &count) in object_counts.iter().filter(|(name, _)| index.find(name).is_none()) {
        let (best_name, best_count) = spellings.entry(class_key(name)).or_insert((name, count));
        if count > *best_count {
            *best_name = name;
            *best_count = count;
        }
    }
    let mut names: Vec<String> = spellings.into_values().map(|(name, _)| name.into()).collect();
    names.sort_by_cached_key(|name| (name.parse::<u64>().unwrap_or(u64::MAX), name.clone()));
    names
}

impl Classes {
    /// `object_counts` has the number of objects of each spelling.
    pub fn new(declared: Vec<String>, object_counts: &BTreeMap<&str, usize>, findings: &mut Vec<Finding>) -> Self {
        let undeclared = list_undeclared(object_counts, &ClassIndex::new(&declared));
        if !declared.is_empty() {
            findings.extend(undeclared.iter().map(|name| {
                let finding = Finding::note(
                    Code::ClassList,
                    format!("the class `{name}` is not in the class list, and follows its classes"),
                );
                finding.hint("add it to the list, or correct its spelling")
            }));
        }
        let names = [declared, undeclared].concat();
        let index = ClassIndex::new(&names);
        let mut indices = HashMap::new();
        let mut class_counts = vec![0; names.len()];
        for (&name, &count) in object_counts {
            let Some(class) = index.find(name) else { continue };
            indices.insert(name.to_string(), class);
            class_counts[class] += count;
            if names[class] != name {
                let message =
                    format!("{} of the class `{name}` count as `{}`", format_count(count, "object"), names[class]);
                findings.push(
                    Finding::repaired(Code::ClassSpelling, message).hint("if they are different classes, rename one"),
                );
            }
        }
        if names.len() > MAX_CLASS_COUNT {
            let message = format!("there are {} classes, and a model may have {MAX_CLASS_COUNT}", names.len());
            let hint = "check that the class field holds classes, not ids or captions";
            findings.push(Finding::error(Code::UnknownClass, message).hint(hint));
        } else {
            findings.extend(report_similar_names(&names, &class_counts));
        }
        Self { names, indices }
    }
}

/// Returns `name` itself, and each string that deleting one of its characters gives.
fn list_deletions(name: &str) -> impl Iterator<Item = String> {
    let deletions = name
        .char_indices()
        .map(|(offset, character)| [&name[..offset], &name[offset + character.len_utf8()..]].concat());
    deletions.chain([name.into()])
}

/// Reports each class that is one edit away from a more frequent one, since it may be a typo. Two such names have a
/// single-character deletion in common, so unrelated names are never compared.
fn report_similar_names(names: &[String], object_counts: &[usize]) -> Vec<Finding> {
    let keys: Vec<String> = names.iter().map(|name| class_key(name)).collect();
    let is_word = |&class: &usize| object_counts[class] > 0 && (3..100).contains(&keys[class].len());
    let mut by_deletion: HashMap<String, Vec<usize>> = HashMap::new();
    for class in (0..names.len()).filter(is_word) {
        list_deletions(&keys[class]).for_each(|deletion| by_deletion.entry(deletion).or_default().push(class));
    }
    let report = |class: usize| {
        let key = &keys[class];
        let is_similar = |other: usize| {
            let is_typo =
                key.len() >= 4 && !key.ends_with(char::is_numeric) && strsim::osa_distance(key, &keys[other]) == 1;
            (object_counts[other], &names[other]) > (object_counts[class], &names[class])
                && (is_typo || *key == keys[other])
        };
        let mut neighbors =
            list_deletions(key).flat_map(|deletion| by_deletion[&deletion].iter().take(MAX_COMPARED_COUNT));
        let &other = neighbors.find(|&&other| is_similar(other))?;
        let message = format!(
            "`{}` ({}) is spelled nearly like `{}` ({}); they stay two classes",
            names[class],
            format_count(object_counts[class], "object"),
            names[other],
            object_counts[other]
        );
        Some(Finding::note(Code::ClassSpelling, message).hint("if they are one class, spell it one way"))
    };
    (0..names.len()).filter(is_word).filter_map(report).collect()
}
