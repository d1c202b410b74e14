//! Selecting the label files to use where a directory has several formats, or a model's predictions.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use checkrail_dataset::Inventory;
use checkrail_findings::{Code, Finding, format_count, lowercase_file_name, parent_directory};

use super::Splits;
use super::formats::{Format, LabelFile};
use super::image_files::get_image_key;
use super::record::ImageRecord;

/// Returns the split that the path of `file` below `root` names. A per-image file's own name is its image's.
pub fn get_file_splits(file: &LabelFile, root: &Path) -> Splits {
    let relative = file.path.strip_prefix(root).unwrap_or(Path::new(""));
    Splits::from_path(if file.format.has_file_per_image() { parent_directory(relative) } else { relative })
}

/// COCO keeps the labels of its other tasks beside the instances, for the same images.
pub fn is_other_coco_task(path: &Path) -> bool {
    let prefixes = ["captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_", "labels_"];
    let name = lowercase_file_name(path);
    name.ends_with(".json") && prefixes.iter().any(|prefix| name.starts_with(prefix))
}

pub fn is_coco_instances(path: &Path) -> bool {
    let name = lowercase_file_name(path);
    name.starts_with("instances") && name.ends_with(".json")
}

fn get_record_key(record: &ImageRecord) -> String {
    let by_name = record.names.first().map(|name| get_image_key(name));
    by_name.or_else(|| record.source.as_ref().map(ToString::to_string)).unwrap_or_default()
}

/// Removes the files that a model wrote. A COCO file with scores is labels, unless others label the same images; other
/// files with scores are labels where nothing else is, or among per-image files without scores.
fn exclude_predictions(files: &mut Vec<LabelFile>, inventory: &mut Inventory) {
    if !files.iter().any(|file| file.has_scores) {
        return;
    }
    let unscored = || files.iter().filter(|file| !file.has_scores && !file.is_tentative());
    let labeled_keys: HashSet<String> = unscored().flat_map(|file| &file.records).map(get_record_key).collect();
    let labeled_directories: HashSet<_> =
        unscored().map(|file| (parent_directory(&file.path).to_path_buf(), file.format)).collect();
    let is_predicted = |file: &mut LabelFile| match file.format {
        _ if !file.has_scores || labeled_keys.is_empty() => false,
        Format::Coco => file.records.iter().all(|record| labeled_keys.contains(&get_record_key(record))),
        format if format.has_file_per_image() => {
            !labeled_directories.contains(&(parent_directory(&file.path).into(), format))
        }
        _ => true,
    };
    for file in files.extract_if(.., is_predicted) {
        let finding = Finding::note(
            Code::AmbiguousFormat,
            "the boxes here have scores, so these are a model's detections, and are not used",
        );
        inventory.exclude_file(&file.path, finding.hint("to train on them, give their file or directory as DATA"));
    }
}

/// How much of the data the files of one format cover. The greatest value selects the format.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Coverage {
    has_objects: bool,
    image_count: usize,
    object_count: usize,
    has_splits: bool,
}

struct FormatGroup {
    format: Format,
    files: Vec<LabelFile>,
    coverage: Coverage,
    splits: Splits,
}

impl FormatGroup {
    fn new(format: Format, files: Vec<LabelFile>, root: &Path, is_only_format: bool) -> Self {
        let mut object_counts: HashMap<String, usize> = HashMap::new();
        for record in files.iter().flat_map(|file| &file.records).filter(|_| !is_only_format) {
            let count = object_counts.entry(get_record_key(record)).or_default();
            *count = record.annotations.len().max(*count);
        }
        let readable = files.iter().filter(|file| !file.records.is_empty());
        let splits: Splits = readable.map(|file| get_file_splits(file, root).resolve_trainval()).collect();
        let object_count = object_counts.values().sum();
        let coverage = Coverage {
            has_objects: object_count > 0,
            image_count: object_counts.len(),
            object_count,
            has_splits: splits.count() > 1,
        };
        Self { format, files, coverage, splits }
    }
}

pub struct Selection {
    pub files: Vec<LabelFile>,
    /// The keys of the images that the unused files label.
    pub keys_in_unused_formats: HashSet<String>,
}

/// Adds the `tentative` files whose format is in use: a malformed XML or JSON file, and a text file that is empty or is
/// in a label directory.
fn add_tentative_files(selected: &mut Vec<LabelFile>, tentative: Vec<LabelFile>) {
    let formats: HashSet<Format> = selected.iter().map(|file| file.format).collect();
    let text_files = selected.iter().filter(|file| file.format.has_text_rows());
    let text_directories: HashMap<_, Format> =
        text_files.map(|file| (parent_directory(&file.path).to_path_buf(), file.format)).collect();
    for mut file in tentative {
        let is_empty = file.records.iter().all(|record| record.object_errors.is_empty() && record.error.is_none());
        let format = match text_directories.get(parent_directory(&file.path)) {
            Some(&format) if file.format.has_text_rows() => format,
            _ if formats.contains(&file.format) && (is_empty || !file.format.has_text_rows()) => file.format,
            _ => continue,
        };
        file.format = format;
        file.records.iter_mut().for_each(|record| record.format = format);
        selected.push(file);
    }
}

/// Keeps the format that covers most, and the files of other formats for splits that it lacks. `image_count` is the
/// number of images under `root`.
pub fn select_label_files(
    mut files: Vec<LabelFile>,
    root: &Path,
    image_count: usize,
    inventory: &mut Inventory,
) -> Selection {
    exclude_predictions(&mut files, inventory);
    let tentative: Vec<LabelFile> = files.extract_if(.., |file| file.is_tentative()).collect();
    let mut by_format: BTreeMap<Format, Vec<LabelFile>> = BTreeMap::new();
    files.into_iter().for_each(|file| by_format.entry(file.format).or_default().push(file));
    let is_only_format = by_format.len() == 1;
    let mut groups: Vec<FormatGroup> =
        by_format.into_iter().map(|(format, files)| FormatGroup::new(format, files, root, is_only_format)).collect();
    groups.sort_by(|first, second| second.coverage.cmp(&first.coverage));
    let mut groups = groups.into_iter();
    let mut selection = Selection { files: Vec::new(), keys_in_unused_formats: HashSet::new() };
    let Some(primary) = groups.next() else { return selection };
    selection.files = primary.files;
    let mut covered = primary.splits;
    for FormatGroup { format, mut files, coverage, .. } in groups {
        let is_needed = |file: &mut LabelFile| match get_file_splits(file, root).resolve_trainval() {
            // A file that cannot be read may be the labels that most images lack.
            _ if file.error.is_some() && 2 * primary.coverage.image_count < image_count => true,
            splits => !covered.is_empty() && !splits.is_empty() && !covered.intersects(splits),
        };
        let needed: Vec<LabelFile> = files.extract_if(.., is_needed).collect();
        covered |= needed
            .iter()
            .filter(|file| file.error.is_none())
            .map(|file| get_file_splits(file, root).resolve_trainval())
            .collect();
        selection.files.extend(needed);
        let reason = format!("{format} labels, while the {} labels are used", primary.format);
        for file in &files {
            inventory.exclude_without_finding(&file.path, &reason);
            file.error.iter().for_each(|error| inventory.exclude_file(&file.path, error.clone()));
            selection.keys_in_unused_formats.extend(file.records.iter().map(get_record_key));
        }
        if let Some(file) = files.iter().find(|file| !file.records.is_empty()) {
            let message = format!(
                "there are also {format} labels, for {} with {}; the {} labels are used",
                format_count(coverage.image_count, "image"),
                format_count(coverage.object_count, "box"),
                primary.format
            );
            let finding = Finding::note(Code::AmbiguousFormat, message).file(&file.path);
            inventory.add_finding(finding.hint("to use these, give their file or directory as DATA"));
        }
    }
    add_tentative_files(&mut selection.files, tentative);
    selection.files.sort_by(|first, second| first.path.as_os_str().cmp(second.path.as_os_str()));
    selection
}
