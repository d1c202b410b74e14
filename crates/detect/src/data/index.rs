//! The index of a dataset's images, with their labels and splits. It is built without opening an image.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use checkrail_dataset::{Inventory, Locator, Query, Resolution};
use checkrail_findings::{Code, Finding, Result, parent_directory};

use super::image_files::{IMAGES, get_image_key};
use super::label_files::{Labels, read_labels, read_pipeline_labels};
use super::named_splits::NamedSplits;
use super::record::{ImageRecord, IndexEntry};
use super::scan::DatasetScan;
use super::split_lists::SplitLists;
use super::unlabeled::{add_unlabeled_images, exclude_undeclared};
use super::{DatasetOptions, Splits};
use crate::tf_od_config::PipelineConfig;

/// A dataset whose labels have been read and whose images have been found, but not yet opened.
pub struct DatasetIndex {
    pub entries: Vec<IndexEntry>,
    /// In order; empty if the data declares no order.
    pub declared_classes: Vec<String>,
    /// The `num_classes` of a `pipeline.config`.
    pub declared_class_count: Option<usize>,
    /// The label map of a `pipeline.config`.
    pub label_map_path: Option<PathBuf>,
    /// Whether file and directory names declare the splits.
    pub has_named_splits: bool,
    pub inventory: Inventory,
}

/// Returns `finding` with the label file of `record`, and its location in a file that labels many images.
fn locate_in_record(record: &ImageRecord, finding: Finding) -> Finding {
    let annotation = record.annotations.first().filter(|_| !record.format.has_file_per_image());
    finding.file(&record.file).place(annotation.map(|annotation| annotation.location.to_string()).unwrap_or_default())
}

fn has_same_labels(first: &ImageRecord, second: &ImageRecord) -> bool {
    let list_boxes = |record: &ImageRecord| {
        Vec::from_iter(
            record.annotations.iter().map(|annotation| (annotation.class.clone(), annotation.geometry.coordinates)),
        )
    };
    list_boxes(first) == list_boxes(second)
}

/// Sets the image source of each of `records`. Removes and returns those without an image, each with its finding.
fn locate_images(
    records: &mut Vec<ImageRecord>,
    locator: &Locator,
    inventory: &mut Inventory,
) -> Vec<(ImageRecord, Finding)> {
    let indices: Vec<usize> = (0..records.len()).filter(|&index| records[index].source.is_none()).collect();
    let queries = indices.iter().map(|&index| &records[index]).map(|record| Query {
        label_file: &record.file,
        names: &record.names,
        is_per_sample: record.format.has_file_per_image(),
        splits: record.splits,
        searches_outside: !record.is_tentative,
    });
    let resolutions = locator.resolve(&Vec::from_iter(queries));
    // A label directory is a backup if other labels supersede all of its labels.
    let mut is_backup: HashMap<_, bool> = HashMap::new();
    let get_directory = |record: &ImageRecord| {
        if record.format.has_file_per_image() { parent_directory(&record.file) } else { &record.file }
            .as_os_str()
            .to_owned()
    };
    if resolutions.iter().any(|resolution| matches!(resolution, Resolution::Superseded(..))) {
        for (&index, resolution) in
            indices.iter().zip(&resolutions).filter(|(_, resolution)| **resolution != Resolution::Missing)
        {
            *is_backup.entry(get_directory(&records[index])).or_insert(true) &=
                matches!(resolution, Resolution::Superseded(..));
        }
    }
    let mut failures: HashMap<usize, Finding> = HashMap::new();
    for (&index, resolution) in indices.iter().zip(resolutions) {
        let record = &records[index];
        let name = record.names.first().map_or(Path::new(""), |name| name).display();
        let report_missing = || {
            let hint = "give the directory of the images as --images, or correct the name";
            Finding::skipped(Code::MissingImage, format!("cannot find the image `{name}`")).hint(hint)
        };
        let image = match resolution {
            Resolution::Found(image) => Ok(image),
            Resolution::Moved(image) => {
                let message = format!("`{name}` is not where its label implies, so {} is used", image.display());
                let hint = "if that is another image, restore the right one, or give its directory as --images";
                inventory
                    .add_finding(locate_in_record(record, Finding::repaired(Code::MovedImage, message).hint(hint)));
                Ok(image)
            }
            Resolution::Superseded(image, owner) if has_same_labels(record, &records[indices[owner]]) => Ok(image),
            Resolution::Superseded(image, owner) if is_backup[&get_directory(record)] => {
                let message = format!(
                    "these labels are not used, since {} labels {}",
                    records[indices[owner]].file.display(),
                    image.display()
                );
                Err(Finding::note(Code::AmbiguousFormat, message)
                    .hint("to use these, give their file or directory as DATA"))
            }
            Resolution::Superseded(..) | Resolution::Missing => Err(report_missing()),
            Resolution::Ambiguous(first, second) => {
                let finding = Finding::skipped(
                    Code::AmbiguousImage,
                    format!("`{name}` could be {} or {}", first.display(), second.display()),
                );
                Err(finding.hint("give the right directory as --images, or remove one file"))
            }
        };
        match image {
            Ok(image) => records[index].source = Some(image.into()),
            Err(finding) => drop(failures.insert(index, locate_in_record(record, finding))),
        }
    }
    let failed_indices = indices.into_iter().filter(|index| failures.contains_key(index)).collect::<Vec<_>>();
    let failed = records.extract_if(.., |record| record.source.is_none());
    let failed = failed.zip(failed_indices).filter_map(|(record, index)| Some((record, failures.remove(&index)?)));
    failed.filter(|(record, _)| !record.is_tentative).collect()
}

/// Groups `records` by image, in order of first occurrence.
fn group_by_image(records: Vec<ImageRecord>) -> Vec<IndexEntry> {
    let mut entries: Vec<IndexEntry> = Vec::new();
    let mut indices = HashMap::new();
    for record in records {
        let source = record.source.clone().unwrap_or_default();
        let index =
            *indices.entry((source.path.clone().into_os_string(), source.record.clone())).or_insert(entries.len());
        if index == entries.len() {
            entries.push(IndexEntry { source, records: Vec::new(), splits: Splits::NONE });
        }
        entries[index].splits |= record.splits.resolve_trainval();
        entries[index].records.push(record);
    }
    entries
}

impl DatasetIndex {
    pub fn new(path: &Path, options: &DatasetOptions, findings: &mut Vec<Finding>) -> Result<Self> {
        options.check()?;
        let image_directory = options.images.as_deref().map(Path::new);
        if let Some(directory) = image_directory {
            directory.read_dir().map_err(|cause| Finding::cannot_read(directory, cause))?;
        }
        let Some(config) = PipelineConfig::open(path)? else {
            let mut scan = DatasetScan::new(path, options)?;
            let labels = read_labels(path, &mut scan, options)?;
            return Ok(Self::from_labels(labels, scan, options));
        };
        let inputs = config.resolve_input_files(findings)?;
        let declared_class_count = Some(inputs.class_count);
        let label_map_path = inputs.label_map.clone();
        let root = parent_directory(path);
        let mut inventory = Inventory::new(IMAGES, root);
        let labels = read_pipeline_labels(inputs, root, options, &mut inventory)?;
        let scan = DatasetScan {
            root: root.into(),
            files: Vec::new(),
            is_recursive: false,
            definitions: Vec::new(),
            declared_images: None,
            inventory,
        };
        Ok(Self { declared_class_count, label_map_path, ..Self::from_labels(labels, scan, options) })
    }

    fn from_labels(mut labels: Labels, mut scan: DatasetScan, options: &DatasetOptions) -> Self {
        let DatasetScan { root, files, is_recursive, declared_images: declared, inventory, .. } = &mut scan;
        let is_located = labels.records.iter().all(|record| record.source.is_some());
        let known_files = (*is_recursive && !(is_located && declared.is_some())).then_some(&files[..]);
        let locator = Locator::new(IMAGES, root, known_files, options.images.as_deref().map(Path::new));
        let failures = locate_images(&mut labels.records, &locator, inventory);
        let all_records = labels.records.iter().chain(failures.iter().map(|(record, _)| record));
        all_records.clone().for_each(|record| inventory.claim_file(&record.file));
        let named_splits = NamedSplits::new(root, all_records, &labels.declared_classes);
        let mut lists = match declared {
            Some(declared) => SplitLists { splits_by_image: declared.splits_by_image.clone(), ..SplitLists::default() },
            None => SplitLists::read(files, &labels.records, &locator, options.encoding, inventory),
        };
        for (record, finding) in failures {
            let line = record.names.iter().find_map(|name| lists.unmatched.remove(&get_image_key(name)));
            let splits = [
                record.splits,
                line.map_or(Splits::NONE, |line| line.splits),
                named_splits.get_record_splits(&record, lists.splits),
            ];
            let splits = splits.into_iter().find(|splits| !splits.is_empty()).unwrap_or_default();
            if finding.code == Code::AmbiguousFormat {
                inventory.exclude_file(&record.file, finding);
                continue;
            }
            labels.orphan_splits.push(splits);
            inventory.skip_samples(1, splits, [&*record.file], finding);
        }
        let mut unmatched = Vec::from_iter(std::mem::take(&mut lists.unmatched));
        unmatched.sort_unstable_by(|(first_key, _), (second_key, _)| first_key.cmp(second_key));
        unmatched.into_iter().for_each(|(_, line)| inventory.skip_samples(1, line.splits, [], line.finding));
        add_unlabeled_images(&mut labels, &lists, &named_splits, &mut scan, options);
        for record in
            labels.records.iter_mut().filter(|record| record.splits.is_empty() || scan.declared_images.is_some())
        {
            let listed = record.source.as_ref().and_then(|source| lists.splits_by_image.get(&source.path));
            record.splits = match listed {
                Some(&splits) => splits,
                None if scan.declared_images.is_some() => Splits::NONE,
                None => named_splits.get_record_splits(record, lists.splits),
            };
        }
        let mut entries = group_by_image(labels.records);
        if scan.declared_images.is_some() {
            exclude_undeclared(&mut entries, &mut scan);
        }
        let has_named_splits = scan.is_recursive && scan.declared_images.is_none();
        let mut index = Self {
            entries,
            declared_classes: labels.declared_classes,
            declared_class_count: None,
            label_map_path: None,
            has_named_splits,
            inventory: scan.inventory,
        };
        index.resolve_unassigned_entries(!lists.splits.is_empty());
        index
    }

    pub fn get_splits(&self) -> Splits {
        self.entries.iter().map(|entry| entry.splits).collect()
    }

    /// If some images have a split, the others become the train split where there is none, and are otherwise skipped.
    fn resolve_unassigned_entries(&mut self, has_lists: bool) {
        let declared = self.get_splits();
        if declared.intersects(Splits::TRAIN) && (has_lists || declared.count() > 1) {
            for entry in self.entries.extract_if(.., |entry| entry.splits.is_empty()) {
                let finding = Finding::skipped(Code::Splits, "this labeled image is in none of the splits")
                    .hint("add it to a split to use it");
                self.inventory.skip_samples(1, Splits::NONE, entry.list_files(), entry.source.attach_location(finding));
            }
        } else if !declared.is_empty() {
            self.entries
                .iter_mut()
                .filter(|entry| entry.splits.is_empty())
                .for_each(|entry| entry.splits = Splits::TRAIN);
        }
    }
}
