//! The Object Detection API's label maps: `item { id: 1 name: 'cat' }`, in protobuf's text format.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use checkrail_findings::{Code, Encoding, Finding, Result, closest_match, format_count, lowercase_extension};

use super::{DeclaredClass, LabelFile};
use crate::data::image_files::find_closest;
use crate::data::record::{ClassRef, clean_class_name};
use crate::tf_od_config::prototext;
use crate::tf_od_config::prototext::Field;

const MAX_BYTES: u64 = 1 << 24;

pub struct LabelMap {
    pub path: PathBuf,
    /// Each id's `name`, then its `display_name` if it has one.
    names: BTreeMap<i64, Vec<String>>,
    ids: HashMap<String, i64>,
}

impl LabelMap {
    fn get_display_name(&self, id: i64) -> Option<&String> {
        self.names.get(&id)?.last()
    }

    pub fn list_classes(&self) -> Vec<DeclaredClass> {
        self.names.iter().filter_map(|(&id, names)| Some(DeclaredClass { id, name: names.last()?.clone() })).collect()
    }
}

fn parse_item(item: &Field) -> Option<(i64, Vec<String>)> {
    let find_value =
        |key: &str| item.fields.iter().filter(|field| field.name == key).find_map(|field| field.value.as_deref());
    let names = ["name", "display_name"].into_iter().filter_map(find_value).map(clean_class_name);
    let names: Vec<String> = names.filter(|name| !name.is_empty()).collect();
    find_value("id")?.trim().parse().ok().zip(Some(names).filter(|names| !names.is_empty()))
}

/// Returns `None` if the file at `path` is something else.
pub fn read_label_map(path: &Path, encoding: Encoding) -> Option<Result<LabelMap>> {
    let decoded = encoding
        .decode_file(path, MAX_BYTES)
        .ok()
        .filter(|decoded| prototext::starts_with_message(&decoded.text, &["item"]))?;
    let parse = || {
        let mut map = LabelMap { path: path.into(), names: BTreeMap::new(), ids: HashMap::new() };
        let items =
            prototext::parse(path, &decoded.text).map_err(|finding| Finding { code: Code::BadLabelFile, ..finding })?;
        // Id 0 is the background.
        for (id, names) in
            items.iter().filter_map(parse_item).filter(|(id, names)| *id != 0 || !names[0].contains("background"))
        {
            map.ids.extend(names.iter().map(|name| (name.clone(), id)));
            if let Some(other) = map.names.insert(id, names.clone()).filter(|other| *other != names) {
                let message = format!("the id {id} has two names, `{}` and `{}`", other[0], names[0]);
                return Err(Finding::error(Code::ClassList, message)
                    .file(path)
                    .hint("give each class an id of its own"));
            }
        }
        Ok(map)
    };
    Some(decoded.error.clone().map_or_else(parse, Err))
}

/// Returns the class of each id from 1 on, with a dash for an unused one, if the file is a label map whose last id is
/// `count`.
pub fn read_label_map_names(path: &Path, count: usize) -> Option<Vec<String>> {
    let map = (lowercase_extension(path) == "pbtxt").then(|| read_label_map(path, Encoding::default()))??.ok()?;
    let get_name = |id| map.get_display_name(id).map_or("-".into(), String::clone);
    (map.names.keys().last() == Some(&(count as i64))).then(|| (1..=count as i64).map(get_name).collect())
}

/// Returns the name of `class` by `map`, or `None` if it has only an id that `map` lacks. Where its text and its id
/// disagree, a finding about `count` such objects says which is used.
fn resolve_class(map: &LabelMap, class: &ClassRef, count: usize, findings: &mut Vec<Finding>) -> Option<String> {
    let ClassRef { name: text, id } = class;
    let name_by_id = id.and_then(|id| map.get_display_name(id));
    if text.is_empty() || id.and_then(|id| map.names.get(&id)).is_some_and(|names| names.contains(text)) {
        return name_by_id.cloned();
    }
    let objects = format!("the records have {} of the class `{text}`", format_count(count, "object"));
    if let Some(name) = map.ids.get(text).and_then(|&id| map.get_display_name(id)) {
        if let Some(id) = id {
            let meaning = name_by_id.map_or("lacks".into(), |name| format!("gives to `{name}`"));
            let finding = Finding::repaired(
                Code::ClassList,
                format!("{objects} with the id {id}, which this label map {meaning}; the text is used"),
            );
            findings.push(finding.file(&map.path).hint("write the records again with this label map's ids"));
        }
        return Some(name.clone());
    }
    let is_misspelled =
        |name: &&String| strsim::normalized_damerau_levenshtein(&name.to_lowercase(), &text.to_lowercase()) >= 0.7;
    let similar_name =
        id.and_then(|id| map.names.get(&id)).and_then(|names| names.iter().find(is_misspelled)).and(name_by_id);
    let nearest_name =
        closest_match(text, map.names.values().flatten().take(1000).map(String::as_str)).unwrap_or_default();
    let message = format!("{objects}, which is not in this label map; the nearest name is `{nearest_name}`");
    let finding = match similar_name {
        Some(name) => Finding::repaired(Code::UnknownClass, message)
            .hint(format!("they count as `{name}`, whose id they have; spell the class one way")),
        None => Finding::note(Code::UnknownClass, message).hint("they keep their own name; spell the class one way"),
    };
    findings.push(finding.file(&map.path));
    Some(similar_name.unwrap_or(text).clone())
}

/// Without a label map, an object is named by its text or else its id, and the ids give the order of the classes.
fn name_without_map(file: &mut LabelFile, findings: &mut Vec<Finding>) {
    let mut names_by_id: BTreeMap<i64, String> = BTreeMap::new();
    let mut conflict = None;
    let mut has_unnamed = false;
    for ClassRef { name, id } in
        file.records.iter_mut().flat_map(|record| &mut record.annotations).map(|annotation| &mut annotation.class)
    {
        let Some(id) = id.take() else { continue };
        if name.is_empty() {
            has_unnamed = true;
            *name = id.to_string();
        }
        let first_name = names_by_id.entry(id).or_insert_with(|| name.clone());
        if first_name != name {
            conflict.get_or_insert_with(|| {
                format!("the id {id} has two names, `{first_name}` and `{name}`; the names are used")
            });
        }
    }
    match conflict {
        Some(message) => findings.push(
            Finding::repaired(Code::ClassList, message).file(&file.path).hint("give each class an id of its own"),
        ),
        None => file.classes = names_by_id.into_iter().map(|(id, name)| DeclaredClass { id, name }).collect(),
    }
    let finding = Finding::note(Code::UnknownClass, "no label map names the classes, so their ids serve as names");
    let finding = finding.hint("put the label map, a .pbtxt file, beside the records");
    findings.extend((has_unnamed && !findings.contains(&finding)).then_some(finding));
}

/// Names each object of the TFRecord `files` by its own text, or else by its id in the closest of `maps`. Returns the
/// paths of the maps that were used.
pub fn apply_label_maps<'a>(
    files: Vec<&mut LabelFile>,
    maps: &'a [LabelMap],
    findings: &mut Vec<Finding>,
) -> Vec<&'a Path> {
    let mut files_by_map: BTreeMap<usize, Vec<&mut LabelFile>> = BTreeMap::new();
    for file in files {
        match find_closest(&file.path, maps.iter().map(|map| &*map.path)) {
            Some(index) => files_by_map.entry(index).or_default().push(file),
            None => name_without_map(file, findings),
        }
    }
    let used_paths = files_by_map.keys().map(|&index| &*maps[index].path).collect();
    for (index, mut files) in files_by_map {
        let map = &maps[index];
        let mut counts: BTreeMap<ClassRef, usize> = BTreeMap::new();
        let annotations = files.iter().flat_map(|file| &file.records).flat_map(|record| &record.annotations);
        annotations.for_each(|annotation| *counts.entry(annotation.class.clone()).or_default() += 1);
        let names: HashMap<&ClassRef, Option<String>> =
            counts.iter().map(|(class, &count)| (class, resolve_class(map, class, count, findings))).collect();
        files.iter_mut().for_each(|file| file.classes = map.list_classes());
        for record in files.into_iter().flat_map(|file| &mut file.records) {
            for mut annotation in std::mem::take(&mut record.annotations) {
                let Some(name) = &names[&annotation.class] else {
                    let message =
                        format!("{} has no id {}", map.path.display(), annotation.class.id.unwrap_or_default());
                    let finding = Finding::skipped(Code::UnknownClass, message).hint("add the class to the label map");
                    record.add_object_error(annotation.location, finding);
                    continue;
                };
                annotation.class = ClassRef { name: name.clone(), id: None };
                record.annotations.push(annotation);
            }
        }
    }
    used_paths
}
