//! Classifying images without labels as background, skipped or excluded.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use checkrail_dataset::{Inventory, PathNormalizer};
use checkrail_findings::{
    Code, DirectoryScan, Finding, Level, UNREAD_MASK_REASON, format_count, lowercase_extension, parent_directory,
};

use super::formats::Format;
use super::image_files::get_image_key;
use super::label_files::Labels;
use super::named_splits::NamedSplits;
use super::record::{ImageRecord, IndexEntry};
use super::scan::DatasetScan;
use super::split_lists::SplitLists;
use super::yaml_images::get_label_directory;
use super::{DatasetOptions, Splits, is_image};

/// The status of an image without labels.
enum Outcome {
    /// Its split has no labels at all, which one finding reports for all of its images.
    InUnlabeledSplit,
    Background(Finding),
    Excluded(Finding),
    Skipped(Splits, Finding),
}

/// Returns the images without a record that are listed in a split, or are beside labeled ones, sorted by directory.
fn list_unlabeled_images(records: &[ImageRecord], lists: &SplitLists, scan: &mut DatasetScan) -> Vec<PathBuf> {
    let sources = records.iter().filter_map(|record| record.source.as_ref()).filter(|source| source.record.is_none());
    let labeled: HashSet<&OsStr> = sources.map(|source| source.path.as_os_str()).collect();
    let directories: HashSet<&OsStr> =
        labeled.iter().map(|path| parent_directory(Path::new(path)).as_os_str()).collect();
    let is_unlabeled = |path: &&PathBuf| is_image(path) && !labeled.contains(path.as_os_str());
    let mut images: Vec<PathBuf> = lists.splits_by_image.keys().filter(is_unlabeled).cloned().collect();
    if scan.declared_images.is_none() {
        let scanned: HashSet<&OsStr> =
            scan.files.iter().filter(|_| scan.is_recursive).map(|file| parent_directory(file).as_os_str()).collect();
        let outside = directories
            .difference(&scanned)
            .flat_map(|directory| DirectoryScan::non_recursive(directory.as_ref()).files);
        let outside: Vec<PathBuf> = outside.filter(|path| is_image(path)).collect();
        outside.iter().for_each(|image| scan.inventory.add_file(image));
        let neighbors = scan.files.iter().chain(&outside).filter(is_unlabeled);
        images.extend(neighbors.filter(|image| directories.contains(parent_directory(image).as_os_str())).cloned());
    }
    images.sort_unstable_by(|first, second| {
        (parent_directory(first), first.as_os_str()).cmp(&(parent_directory(second), second.as_os_str()))
    });
    images.dedup();
    images
}

/// Fails each declared train or val split in which no image has a label file, and returns those splits with the test
/// split if it is so too. Test images are often published without labels.
fn check_splits_have_labels(records: &[ImageRecord], lists: &SplitLists, inventory: &mut Inventory) -> Splits {
    let labeled: Splits =
        records.iter().filter_map(|record| lists.splits_by_image.get(&record.source.as_ref()?.path)).copied().collect();
    let mut unlabeled = Splits::NONE;
    for (split, name) in lists
        .splits_by_image
        .values()
        .copied()
        .collect::<Splits>()
        .iter()
        .filter(|(split, _)| !labeled.intersects(*split))
    {
        let images =
            || lists.splits_by_image.iter().filter(|(_, splits)| splits.intersects(split)).map(|(image, _)| image);
        let Some(directory) = images().min().map(|image| parent_directory(image)) else { continue };
        let message = format!("none of the {} of the {name} split has labels", format_count(images().count(), "image"));
        let finding = Finding::error(Code::UnreadableSplit, message).file(directory);
        let label_directory = get_label_directory(directory);
        match split {
            Splits::TEST => inventory.add_finding(finding.with_level(Level::Note)),
            _ => inventory.fail_split(
                split,
                finding.hint(format!("add them; YOLO labels belong in {}", label_directory.display())),
            ),
        }
        unlabeled |= split;
    }
    unlabeled
}

/// Returns the pending files that could be label files, by the key of the image that they would label.
fn index_unclaimed_files(scan: &DatasetScan) -> HashMap<String, Vec<&PathBuf>> {
    let mut files: HashMap<String, Vec<&PathBuf>> = HashMap::new();
    let is_label_like = |file: &&PathBuf| {
        matches!(&*lowercase_extension(file), "txt" | "xml" | "json" | "csv") && scan.inventory.is_pending(file)
    };
    for file in scan.files.iter().filter(is_label_like) {
        // Windows hides extensions, so `a.txt.txt` is a common mistake.
        let stem = Path::new(file.file_stem().unwrap_or_default());
        let stem =
            if lowercase_extension(stem) == "txt" { stem.file_stem().unwrap_or_default().as_ref() } else { stem };
        files.entry(get_image_key(stem)).or_default().push(file);
    }
    files
}

/// Adds a record without objects for each background image, and records the status of the other unlabeled images. A
/// missing label file means background only in YOLO, and never if a label file may have failed to match.
pub fn add_unlabeled_images(
    labels: &mut Labels,
    lists: &SplitLists,
    named_splits: &NamedSplits,
    scan: &mut DatasetScan,
    options: &DatasetOptions,
) {
    let unlabeled_splits = check_splits_have_labels(&labels.records, lists, &mut scan.inventory);
    let mask_directory =
        options.masks.as_deref().map(|masks| PathNormalizer::new(&scan.root).normalize_path(masks.as_ref()));
    for mask in
        scan.files.iter().filter(|file| mask_directory.as_ref().is_some_and(|directory| file.starts_with(directory)))
    {
        scan.inventory.exclude_without_finding(mask, UNREAD_MASK_REASON);
    }
    let images = list_unlabeled_images(&labels.records, lists, scan);
    let is_yolo = labels.records.iter().any(|record| record.format == Format::Yolo);
    // If most images are unlabeled, their labeling is probably unfinished, unless a split lists them.
    let is_minority = images.len() <= labels.records.len();
    let unclaimed = if images.is_empty() { HashMap::new() } else { index_unclaimed_files(scan) };
    let orphan_splits: HashSet<Splits> = labels.orphan_splits.iter().copied().collect();
    let image_counts = LazyCell::new(|| {
        let mut counts: HashMap<String, usize> = HashMap::new();
        let images = scan.files.iter().filter(|file| is_image(file));
        images.for_each(|image| *counts.entry(get_image_key(image)).or_default() += 1);
        counts
    });
    let mut outcomes = Vec::new();
    for image in &images {
        let listed = lists.splits_by_image.get(image).copied();
        let splits = listed.unwrap_or_else(|| named_splits.get_directory_splits(parent_directory(image)));
        let key = get_image_key(image);
        let may_be_sidecar = |file: &&&PathBuf| {
            scan.declared_images.is_none()
                || parent_directory(file) == parent_directory(image)
                || parent_directory(file) == get_label_directory(parent_directory(image))
                || image_counts.get(&key) == Some(&1)
        };
        let sidecar_file = unclaimed.get(&key).and_then(|files| files.iter().take(64).find(may_be_sidecar));
        let has_orphans =
            orphan_splits.iter().any(|orphan| orphan.is_empty() || splits.is_empty() || orphan.intersects(splits));
        let is_in_unlabeled_split = listed.is_some_and(|splits| {
            splits.iter().all(|(split, _)| unlabeled_splits.intersects(split)) && unlabeled_splits.intersects(splits)
        });
        let skip = |message: &str, hint: &str| {
            Outcome::Skipped(splits, Finding::skipped(Code::UnlabelledImage, message).file(image).hint(hint))
        };
        let create_note =
            |message: &str, hint: &str| Finding::note(Code::UnlabelledImage, message).file(image).hint(hint);
        outcomes.push(match sidecar_file {
            _ if is_in_unlabeled_split => Outcome::InUnlabeledSplit,
            _ if labels.keys_in_unused_formats.contains(&key) => {
                skip("this image is labeled only in another format", "convert its labels to the format that is used")
            }
            Some(file) if is_yolo => skip(
                &format!("this image has no labels, and {} may be meant for it", file.display()),
                "save its labels as the others are, or give it an empty label file to train on it as background",
            ),
            _ if is_yolo && has_orphans => skip(
                "this image has no label file, while some label files have no image, so it may not be background",
                "rename or remove the label files without an image, or give this image an empty one",
            ),
            _ if is_yolo && (is_minority || listed.is_some()) => Outcome::Background(create_note(
                "this image has no label file, and counts as background, as in YOLO",
                "if it shows objects, label or remove it",
            )),
            _ if listed.is_some() => {
                skip("this image is listed in a split, and has no labels", "add its labels, or remove its line")
            }
            _ => Outcome::Excluded(create_note(
                "this image has no labels, and is not used",
                "to train on it as background, give it an empty entry or label file",
            )),
        });
    }
    drop(image_counts);
    for (image, outcome) in images.iter().zip(outcomes) {
        match outcome {
            Outcome::InUnlabeledSplit => scan.inventory.exclude_without_finding(image, "in a split without labels"),
            Outcome::Background(finding) => {
                let record = ImageRecord::new(&image.as_path().into(), Format::Yolo, "");
                labels.records.push(ImageRecord { source: Some(image.clone().into()), ..record });
                scan.inventory.add_finding(finding);
            }
            Outcome::Excluded(finding) => scan.inventory.exclude_file(image, finding),
            Outcome::Skipped(splits, finding) => scan.inventory.skip_samples(1, splits, [&**image], finding),
        }
    }
}

/// Removes the `entries` that no YAML file declares, and excludes the other images and label files, with a note for
/// each directory.
pub fn exclude_undeclared(entries: &mut Vec<IndexEntry>, scan: &mut DatasetScan) {
    let Some(yaml) = scan.definitions.first() else { return };
    let reason = format!("not part of the data that {} defines", yaml.path.file_name().unwrap_or_default().display());
    let undeclared: Vec<IndexEntry> = entries.extract_if(.., |entry| entry.splits.is_empty()).collect();
    entries.iter().for_each(|entry| scan.inventory.claim_file(&entry.source.path));
    let root = scan.root.components().as_path();
    let is_undeclared = |file: &&PathBuf| {
        (is_image(file) || (lowercase_extension(file) == "txt" && parent_directory(file) != root))
            && scan.inventory.is_pending(file)
    };
    let pending = scan.files.iter().filter(is_undeclared).map(PathBuf::as_path);
    let files: BTreeSet<&Path> = pending.chain(undeclared.iter().flat_map(IndexEntry::list_files)).collect();
    let mut files_by_directory: BTreeMap<&Path, Vec<&Path>> = BTreeMap::new();
    for file in files {
        scan.inventory.exclude_without_finding(file, &reason);
        files_by_directory.entry(parent_directory(file)).or_default().push(file);
    }
    for (directory, files) in files_by_directory {
        let example = files[0].file_name().unwrap_or_default().display();
        let finding = Finding::note(
            Code::UnusedFile,
            format!(
                "{reason}, and not used: {} in this directory, such as {example}",
                format_count(files.len(), "file")
            ),
        );
        scan.inventory.add_finding(finding.file(directory).hint("to use images, add them to `train` or `val` there"));
    }
}
