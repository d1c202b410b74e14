//! Resolving class indices to names, and merging the class orders that the data declares.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};

use checkrail_dataset::Inventory;
use checkrail_findings::{ClassIndex, Code, Finding, Result, class_key, format_count, parent_directory};

use super::class_list::{ClassList, check_agreement};
use super::class_lists::ClassLists;
use super::classes::MAX_CLASS_COUNT;
use super::formats::{DeclaredClass, LabelFile};
use super::record::{ClassRef, RawAnnotation, Role};
use super::selection::get_file_splits;
use super::{DatasetOptions, Splits};

/// One file's list of classes, in ascending order of id.
struct Declaration {
    path: PathBuf,
    splits: Splits,
    classes: Vec<DeclaredClass>,
}

fn list_annotations(file: &LabelFile) -> impl Iterator<Item = &RawAnnotation> {
    file.records
        .iter()
        .flat_map(|record| &record.annotations)
        .filter(|annotation| annotation.role != Role::IgnoredRegion)
}

/// Returns the names of `list`, with a suffix on each that repeats an earlier one, so that every index keeps a class.
fn make_names_unique(list: &ClassList, inventory: &mut Inventory) -> Vec<String> {
    let mut seen = HashSet::new();
    let make_unique = |(index, name): (usize, &String)| {
        if !name.is_empty() && seen.insert(name.clone()) {
            return name.clone();
        }
        let unique = format!("{name} ({index})").trim_start().to_string();
        let message =
            format!("the name of class {index} is empty or repeats another, so that class is called `{unique}`");
        inventory.add_finding(
            Finding::repaired(Code::ClassList, message).file(&list.path).hint("give each class a name of its own"),
        );
        unique
    };
    list.names.iter().enumerate().map(make_unique).collect()
}

/// Replaces the class indices in `files` with the names in `list`, or with their own digits, and returns those names.
fn name_indices(
    files: &mut [&mut LabelFile],
    list: Option<&ClassList>,
    options: &DatasetOptions,
    inventory: &mut Inventory,
) -> Result<Vec<String>> {
    let first_index = i64::from(options.first_class_index.unwrap_or(0));
    let indices: HashSet<i64> =
        files.iter().flat_map(|file| list_annotations(file)).filter_map(|annotation| annotation.class.id).collect();
    let names = match list {
        Some(list) => make_names_unique(list, inventory),
        None => {
            let finding =
                Finding::note(Code::UnknownClass, "no file names the classes, so their numbers serve as names");
            inventory.add_finding(finding.hint("put a data.yaml or a classes.txt beside the labels"));
            let last_index = indices.iter().copied().filter(|&index| index < MAX_CLASS_COUNT as i64).max();
            (first_index..=last_index.unwrap_or(-1)).map(|index| index.to_string()).collect()
        }
    };
    let count = names.len();
    if let Some(list) = list
        .filter(|_| options.first_class_index.is_none() && !indices.contains(&0) && indices.contains(&(count as i64)))
    {
        let message = format!(
            "the class indices seem to start at 1: no label has the index 0, and some have {count}, while this list has {}",
            format_count(count, "name")
        );
        let hint = format!(
            "add --set first_class_index=1 if index 1 means `{}`; otherwise add the missing name",
            names.first().map_or("", String::as_str)
        );
        return Err(Finding::error(Code::ClassList, message).file(&list.path).hint(hint));
    }
    let source = list.map_or(format!("a model has at most {MAX_CLASS_COUNT} classes"), |list| {
        format!("{} names {count}", list.path.display())
    });
    for record in files.iter_mut().flat_map(|file| &mut file.records) {
        for mut annotation in std::mem::take(&mut record.annotations) {
            if let Some(index) = annotation.class.id {
                let Some(name) =
                    usize::try_from(index.saturating_sub(first_index)).ok().and_then(|index| names.get(index))
                else {
                    let finding = Finding::skipped(
                        Code::UnknownClass,
                        format!("there is no class {index}: {source}, counted from {first_index}"),
                    );
                    record.add_object_error(annotation.location, finding.hint("add its name, or correct the number"));
                    continue;
                };
                annotation.class = ClassRef { name: name.clone(), id: None };
            }
            record.annotations.push(annotation);
        }
    }
    Ok(names)
}

fn to_declaration(path: &Path, splits: Splits, names: Vec<String>) -> Declaration {
    Declaration {
        path: path.into(),
        splits,
        classes: (0..).zip(names).map(|(id, name)| DeclaredClass { id, name }).collect(),
    }
}

/// Gives a name to every class index in `files`, and returns what the class lists that did so declare.
fn apply_to_indices(
    files: &mut [LabelFile],
    root: &Path,
    lists: &ClassLists,
    options: &DatasetOptions,
    inventory: &mut Inventory,
) -> Result<Vec<Declaration>> {
    let mut lists_by_directory: HashMap<PathBuf, Option<&ClassList>> = HashMap::new();
    let mut groups: BTreeMap<Option<&Path>, (Option<&ClassList>, Vec<&mut LabelFile>)> = BTreeMap::new();
    for file in files.iter_mut().filter(|file| list_annotations(file).any(|annotation| annotation.class.id.is_some())) {
        let directory = parent_directory(&file.path);
        if !lists_by_directory.contains_key(directory) {
            let applicable_lists = lists.find_for_directory(directory, true)?;
            check_agreement(&applicable_lists)?;
            applicable_lists.iter().filter(|list| list.path.is_file()).for_each(|list| inventory.use_file(&list.path));
            lists_by_directory.insert(directory.into(), applicable_lists.last().copied());
        }
        let list = lists_by_directory[directory];
        groups.entry(list.map(|list| &*list.path)).or_insert((list, Vec::new())).1.push(file);
    }
    let declare = |(list, mut files): (Option<&ClassList>, Vec<&mut LabelFile>)| {
        let splits = files.iter().map(|file| get_file_splits(file, root)).collect();
        let names = name_indices(&mut files, list, options, inventory)?;
        Ok(to_declaration(list.map_or(root, |list| &list.path), splits, names))
    };
    groups.into_values().map(declare).collect()
}

/// Returns the class list beside labels that hold names, if it has most of those names.
fn find_list_for_names(
    files: &[LabelFile],
    lists: &ClassLists,
    inventory: &mut Inventory,
) -> Result<Option<Declaration>> {
    let Some(first) = files.first() else { return Ok(None) };
    let names: HashSet<&str> =
        files.iter().flat_map(list_annotations).map(|annotation| &*annotation.class.name).collect();
    let mut applicable_lists = lists.find_for_directory(parent_directory(&first.path), false)?;
    applicable_lists.retain(|list| {
        let index = ClassIndex::new(&list.names);
        2 * names.iter().filter(|name| index.find(name).is_some()).count() > names.len()
    });
    check_agreement(&applicable_lists)?;
    applicable_lists.iter().for_each(|list| inventory.use_file(&list.path));
    Ok(applicable_lists.last().map(|list| to_declaration(&list.path, Splits::NONE, make_names_unique(list, inventory))))
}

/// Returns one class order for all `declarations`. Classes are matched by name, so different ids for the same classes
/// give only a finding. It is an error if two splits give one id names that the other split lacks.
fn merge_declarations(mut declarations: Vec<Declaration>, inventory: &mut Inventory) -> Result<Vec<String>> {
    declarations.sort_by_key(|declaration| !declaration.splits.intersects(Splits::TRAIN));
    let mut by_id: BTreeMap<i64, (&str, &Declaration)> = BTreeMap::new();
    let mut conflict = None;
    for declaration in &declarations {
        for DeclaredClass { id, name } in &declaration.classes {
            let &mut (first_name, first) = by_id.entry(*id).or_insert((name, declaration));
            if class_key(first_name) == class_key(name) || (conflict.is_some() && first.splits == declaration.splits) {
                continue;
            }
            let message = format!("the class id {id} is `{name}` here, and `{first_name}` in {}", first.path.display());
            let lacks = |declaration: &Declaration, name: &str| {
                declaration.classes.iter().all(|class| class_key(&class.name) != class_key(name))
            };
            let finding = Finding::error(Code::ClassList, message).file(&declaration.path);
            if conflict.is_none()
                && first.splits != declaration.splits
                && lacks(first, name)
                && lacks(declaration, first_name)
            {
                let hint = "if they are one class, give it one name; if they are two, list all classes with --set 'class_names=[\"first\", \"second\"]'";
                return Err(finding.hint(hint));
            }
            conflict.get_or_insert(finding);
        }
    }
    let mut names: Vec<(&str, &Declaration)> = by_id.into_values().collect();
    if let Some(mut finding) = conflict {
        finding.message += &format!("; classes are joined by name, in the order of {}", declarations[0].path.display());
        inventory.add_finding(
            finding.with_level(checkrail_findings::Level::Repaired).hint("number the classes alike in every file"),
        );
        names = declarations
            .iter()
            .flat_map(|declaration| declaration.classes.iter().map(move |class| (&*class.name, declaration)))
            .collect();
    }
    // Names that differ only in spelling are one class, unless one file declares both.
    let mut first_declarations: HashMap<String, &Declaration> = HashMap::new();
    let mut seen = HashSet::new();
    names.retain(|&(name, declaration)| {
        std::ptr::eq(*first_declarations.entry(class_key(name)).or_insert(declaration), declaration)
            && seen.insert(name)
    });
    Ok(names.into_iter().map(|(name, _)| name.into()).collect())
}

/// Resolves the class of every annotation in `files` to a name, and returns the declared classes in order, if the data
/// declares any.
pub fn resolve_classes(
    files: &mut [LabelFile],
    root: &Path,
    lists: &ClassLists,
    options: &DatasetOptions,
    inventory: &mut Inventory,
) -> Result<Vec<String>> {
    let mut declarations = apply_to_indices(files, root, lists, options, inventory)?;
    if let Some(chosen) = &lists.configured {
        if chosen.path.is_file() {
            inventory.use_file(&chosen.path);
        }
        return Ok(make_names_unique(chosen, inventory));
    }
    let mut previous: &[DeclaredClass] = &[];
    for file in files.iter().filter(|file| !file.classes.is_empty()) {
        if std::mem::replace(&mut previous, &file.classes) != file.classes {
            let mut classes = file.classes.clone();
            classes.sort_by_key(|class| class.id);
            declarations.push(Declaration {
                path: file.path.to_path_buf(),
                splits: get_file_splits(file, root),
                classes,
            });
        }
    }
    if declarations.is_empty() {
        declarations.extend(find_list_for_names(files, lists, inventory)?);
    }
    merge_declarations(declarations, inventory)
}
