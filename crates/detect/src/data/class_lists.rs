//! Finding and parsing the files that list a dataset's classes, and choosing those that apply to a label directory.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use checkrail_dataset::{Splits, list_parent_directories};
use checkrail_findings::{
    Code, DirectoryScan, Encoding, Finding, Result, lowercase_extension, lowercase_file_name, parent_directory,
};
use serde_json::Value;

use super::class_list::ClassList;
use super::data_yaml::DataYaml;
use super::formats::read_label_map;
use super::image_files::find_closest;
use super::record::{clean_class_name, parse_number};
use super::{ClassNames, DatasetOptions, is_image};

const MAX_LIST_BYTES: u64 = 16 << 20;
const LIST_STEMS: [&str; 7] = ["names", "class_names", "classnames", "labels", "labelmap", "label_list", "label_names"];
/// Directories of these names are part of a dataset, whose class list may be above them.
const DATASET_SUBDIRECTORY_TOKENS: [&str; 3] = ["label", "annot", "image"];

fn parse_lines(path: &Path, text: &str) -> Option<ClassList> {
    let mut lines: Vec<&str> =
        text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with("# ")).collect();
    let is_label_row = |line: &&str| {
        let cells = || line.split([' ', ',', ';', '\t']);
        cells().any(|cell| is_image(Path::new(cell)))
            || (!line.contains(':') && cells().filter(|cell| parse_number(cell).is_ok()).count() >= 4)
    };
    if lines.is_empty() || lines.iter().any(is_label_row) {
        return None;
    }
    // CVAT writes `name:r,g,b::`, and lists the background, as LabelMe does.
    if lines.iter().all(|line| line.matches(':').count() == 3) {
        lines = lines.iter().filter_map(|line| line.split(':').next()).filter(|&name| name != "background").collect();
    }
    lines.retain(|name| !matches!(*name, "__ignore__" | "_background_"));
    let unnumbered = lines.iter().enumerate().map(|(index, line)| {
        let (number, name) = line.split_once([' ', '\t', ':', ','])?;
        (number.parse() == Ok(index) && !name.trim().is_empty()).then_some(name)
    });
    let names = unnumbered.collect::<Option<Vec<_>>>().unwrap_or(lines);
    Some(ClassList::new(path, names.into_iter().map(clean_class_name).collect()))
}

/// keras-retinanet's rows of `name,index`.
fn parse_indexed_names(path: &Path, text: &str) -> Option<ClassList> {
    let parse_row = |line: &str| {
        let (name, index) = line.rsplit_once([',', ';', '\t'])?;
        Some((index.trim().parse().ok()?, clean_class_name(name.trim_matches('"'))))
    };
    let rows = text.lines().filter(|line| !line.trim().is_empty()).map(parse_row);
    let mut rows: Vec<(usize, String)> = rows.collect::<Option<_>>()?;
    rows.sort_unstable();
    let is_list = !rows.is_empty() && rows.iter().map(|(index, _)| *index).eq(0..rows.len());
    is_list.then(|| ClassList::new(path, rows.into_iter().map(|(_, name)| name).collect()))
}

/// Label Studio's `notes.json`.
fn parse_notes(path: &Path, text: &str) -> Option<ClassList> {
    let document: Value = serde_json::from_str(text).ok()?;
    let mut categories = Vec::from_iter(document["categories"].as_array()?);
    categories.sort_by_key(|category| category["id"].as_i64());
    let names = categories.iter().map(|category| category["name"].as_str().map(clean_class_name));
    Some(ClassList::new(path, names.collect::<Option<_>>()?))
}

pub fn has_class_list_name(path: &Path) -> bool {
    let name = lowercase_file_name(path);
    name.strip_suffix(".txt").is_some_and(|stem| stem.ends_with("classes") || LIST_STEMS.contains(&stem))
        || matches!(&*name, "notes.json" | "classes.csv")
        || matches!(&*lowercase_extension(path), "names" | "labels" | "yaml" | "yml" | "pbtxt")
}

/// Returns `None` if the file at `path` does not list classes.
pub fn read_class_list(path: &Path, encoding: Encoding) -> Option<Result<ClassList>> {
    let parse = match &*lowercase_extension(path) {
        "yaml" | "yml" => return Some(DataYaml::read(path, encoding)?.map(|yaml| yaml.classes)),
        "pbtxt" => {
            let map = read_label_map(path, encoding)?;
            return Some(
                map.map(|map| ClassList::new(path, map.list_classes().into_iter().map(|class| class.name).collect())),
            );
        }
        "json" => parse_notes,
        "csv" => parse_indexed_names,
        _ => parse_lines,
    };
    match encoding.decode_file(path, MAX_LIST_BYTES) {
        Ok(decoded) => parse(path, &decoded.text).map(|list| decoded.error.map_or(Ok(list), Err)),
        Err(finding) => Some(Err(finding)),
    }
}

struct Candidate {
    path: PathBuf,
    list: Result<ClassList>,
}

/// The class lists in and around a dataset.
#[derive(Default)]
pub struct ClassLists {
    /// From the setting `class_names`.
    pub configured: Option<ClassList>,
    candidates: Vec<Candidate>,
    /// Like `global` and `distant`, it holds indices into `candidates`.
    by_directory: HashMap<PathBuf, Vec<usize>>,
    /// The candidates that apply to every directory: the defining `data.yaml`, and lists in the dataset that contains
    /// DATA.
    global: Vec<usize>,
    /// The candidates in a parent directory that may be unrelated. They apply only to class indices that have no other
    /// list.
    distant: Vec<usize>,
}

fn is_dataset_subdirectory(directory: &Path) -> bool {
    let name = lowercase_file_name(directory);
    DATASET_SUBDIRECTORY_TOKENS.iter().any(|word| name.contains(word)) || !Splits::from_name(&name).is_empty()
}

impl ClassLists {
    /// `files` are those under `root`. If `definitions` has any, other YAML files do not count.
    pub fn find(root: &Path, files: &[PathBuf], definitions: &[DataYaml], options: &DatasetOptions) -> Result<Self> {
        let configured = match &options.class_names {
            None => None,
            Some(ClassNames::List(names)) => Some(ClassList::new(
                Path::new("the setting `class_names`"),
                names.iter().map(|name| clean_class_name(name)).collect(),
            )),
            Some(ClassNames::File(path)) => {
                let path = [Path::new(path), &root.join(path)]
                    .into_iter()
                    .find(|path| path.is_file())
                    .unwrap_or(path.as_ref())
                    .to_path_buf();
                path.metadata().map_err(|cause| Finding::cannot_read(&path, cause))?;
                let unrecognized = Finding::error(Code::ClassList, "this file does not list class names").file(&path);
                Some(
                    read_class_list(&path, options.encoding)
                        .unwrap_or(Err(unrecognized.hint("write one name on each line")))?,
                )
            }
        };
        let mut lists = Self { configured, ..Self::default() };
        let is_relevant = |path: &&PathBuf| {
            let is_other_yaml = matches!(&*lowercase_extension(path), "yaml" | "yml") && !definitions.is_empty();
            has_class_list_name(path) && !(is_other_yaml && definitions.iter().all(|yaml| yaml.path != **path))
        };
        let add = |lists: &mut Self, files: &[PathBuf]| {
            let start = lists.candidates.len();
            let read =
                |path: &PathBuf| Some(Candidate { path: path.clone(), list: read_class_list(path, options.encoding)? });
            lists.candidates.extend(files.iter().filter(is_relevant).filter_map(read));
            Vec::from_iter(start..lists.candidates.len())
        };
        for index in add(&mut lists, files) {
            lists.by_directory.entry(parent_directory(&lists.candidates[index].path).into()).or_default().push(index);
        }
        if let [definition] = definitions {
            lists.global = add(&mut lists, std::slice::from_ref(&definition.path));
        } else if definitions.is_empty() {
            let mut is_inside = is_dataset_subdirectory(&Path::new(".").join(root).canonicalize().unwrap_or_default());
            for parent in list_parent_directories(root).iter().take(2) {
                if !is_inside && !lists.candidates.is_empty() {
                    break;
                }
                let indices = add(&mut lists, &DirectoryScan::non_recursive(parent).files);
                if is_inside { &mut lists.global } else { &mut lists.distant }.extend(indices);
                is_inside &= is_dataset_subdirectory(parent);
            }
        }
        Ok(lists)
    }

    pub fn list_paths(&self) -> impl Iterator<Item = &Path> {
        self.candidates.iter().map(|candidate| &*candidate.path)
    }

    pub fn get_keypoint_value_count(&self) -> Option<usize> {
        self.candidates.iter().find_map(|candidate| candidate.list.as_ref().ok()?.keypoint_value_count)
    }

    /// Returns the lists that apply to the labels in `directory`, the longest last: those in it and its ancestors, or
    /// else the closest one. `is_numbered` means that the labels have class indices instead of names.
    pub fn find_for_directory(&self, directory: &Path, is_numbered: bool) -> Result<Vec<&ClassList>> {
        if let Some(configured) = &self.configured {
            return Ok(vec![configured]);
        }
        // A label map does not apply to class indices: its ids start at 1, and are for TFRecord files.
        let applies = |&index: &usize| !(is_numbered && lowercase_extension(&self.candidates[index].path) == "pbtxt");
        let in_ancestors = directory.ancestors().filter_map(|ancestor| self.by_directory.get(ancestor)).flatten();
        let mut indices: Vec<usize> = in_ancestors.chain(&self.global).copied().filter(applies).collect();
        if indices.is_empty() {
            let others = (0..self.candidates.len()).filter(|index| is_numbered || !self.distant.contains(index));
            let others: Vec<usize> = others.filter(applies).take(1000).collect();
            let closest = find_closest(directory, others.iter().map(|&index| &*self.candidates[index].path));
            let closest_directory = closest.map(|closest| parent_directory(&self.candidates[others[closest]].path));
            indices.extend(
                others
                    .iter()
                    .filter(|&&index| Some(parent_directory(&self.candidates[index].path)) == closest_directory),
            );
        }
        let lists = indices.iter().map(|&index| self.candidates[index].list.as_ref().map_err(Finding::clone));
        let mut lists: Vec<&ClassList> =
            if is_numbered { lists.collect::<Result<_>>()? } else { lists.flatten().collect() };
        if !is_numbered || lists.iter().any(|list| !list.is_fallback) {
            lists.retain(|list| !list.is_fallback);
        }
        lists.sort_by_key(|list| list.names.len());
        Ok(lists)
    }
}
