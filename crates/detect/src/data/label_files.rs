//! Reading a dataset's label files into records whose classes all have names.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use checkrail_dataset::{Inventory, list_parent_directories};
use checkrail_findings::{Code, DirectoryScan, Finding, Result, lowercase_extension, lowercase_file_name};
use rayon::prelude::*;

use super::class_lists::ClassLists;
use super::class_order::resolve_classes;
use super::formats::{
    Format, LabelFile, LabelMap, ReadOptions, apply_label_maps, read_label_file, read_label_map,
    read_open_images_names, read_tfrecord,
};
use super::geometry::BoxEncoding;
use super::instance_pngs::{attach_voc_masks, read_mask_directories};
use super::record::ImageRecord;
use super::scan::DatasetScan;
use super::selection::{Selection, get_file_splits, is_coco_instances, is_other_coco_task, select_label_files};
use super::video_frames::name_video_frames;
use super::yaml_labels::{pair_labels, report_orphans};
use super::{DatasetOptions, Splits, is_image};
use crate::tf_od_config::InputFiles;

#[derive(Default)]
pub struct Labels {
    pub records: Vec<ImageRecord>,
    /// In order; empty if the data declares no order.
    pub declared_classes: Vec<String>,
    /// The splits of each orphan, which is a label file or entry whose image is missing.
    pub orphan_splits: Vec<Splits>,
    /// The keys of the images that files of an unused format label.
    pub keys_in_unused_formats: HashSet<String>,
}

/// Returns the results of `read` on the files among `files` that it accepts, or else on those just outside `root`.
fn read_sidecar_files<T>(root: &Path, files: &[PathBuf], read: impl Fn(&Path) -> Option<T>) -> Vec<T> {
    let read_all = |files: &[PathBuf]| files.iter().filter_map(|path| read(path)).collect::<Vec<T>>();
    let outside = [root.into()].into_iter().chain(list_parent_directories(root).into_iter().take(2));
    let outside = outside.map(|directory| read_all(&DirectoryScan::non_recursive(&directory).files));
    [read_all(files)].into_iter().chain(outside).find(|results| !results.is_empty()).unwrap_or_default()
}

fn name_tfrecord_classes(files: &mut [LabelFile], maps: &[LabelMap], inventory: &mut Inventory) {
    let mut findings = Vec::new();
    let files = files.iter_mut().filter(|file| file.format == Format::TfRecord).collect();
    apply_label_maps(files, maps, &mut findings).into_iter().for_each(|path| inventory.use_file(path));
    findings.into_iter().for_each(|finding| inventory.add_finding(finding));
}

/// Replaces ids such as `/m/0k4j` with the display names of a class description file.
fn name_open_images_classes(files: &mut [LabelFile], scan: &mut DatasetScan, options: &DatasetOptions) -> Result<()> {
    let metadata = DirectoryScan::non_recursive(&scan.root.join("../metadata")).files;
    let descriptions = read_sidecar_files(&scan.root, &[&scan.files[..], &metadata].concat(), |path| {
        let text = (lowercase_extension(path) == "csv" && lowercase_file_name(path).contains("class"))
            .then(|| options.encoding.read_file(path))?;
        Some(text.map(|text| (path.to_path_buf(), read_open_images_names(&text))))
    });
    let mut names = HashMap::new();
    for (path, display_names) in
        descriptions.into_iter().collect::<Result<Vec<_>>>()?.into_iter().filter(|(_, names)| !names.is_empty())
    {
        scan.inventory.use_file(&path);
        names.extend(display_names);
    }
    let mut has_unnamed = false;
    let records = files.iter_mut().filter(|file| file.format == Format::OpenImages).flat_map(|file| &mut file.records);
    for class in records.flat_map(|record| &mut record.annotations).map(|annotation| &mut annotation.class) {
        match names.get(&class.name) {
            Some(name) => class.name = name.clone(),
            None => has_unnamed |= class.name.starts_with('/'),
        }
    }
    if has_unnamed {
        let finding =
            Finding::note(Code::UnknownClass, "no file describes some of the classes, so their ids serve as names");
        scan.inventory.add_finding(finding.hint("put Open Images' class-descriptions CSV file into DATA"));
    }
    Ok(())
}

fn read_all_files(path: &Path, scan: &mut DatasetScan, lists: &ClassLists, read_options: ReadOptions) -> Selection {
    let list_paths: HashSet<&Path> = lists.list_paths().collect();
    let has_instances = scan.files.iter().any(|path| is_coco_instances(path));
    let mut image_count = 0;
    let mut candidates = Vec::new();
    for file in &scan.files {
        if is_image(file) {
            image_count += 1;
        } else if has_instances && is_other_coco_task(file) {
            scan.inventory.exclude_without_finding(file, "the labels of another COCO task");
        } else if !list_paths.contains(&**file) && scan.inventory.is_pending(file) {
            candidates.push(file);
        }
    }
    let files = candidates.par_iter().filter_map(|file| read_label_file(file, *file == path, read_options)).collect();
    select_label_files(files, &scan.root, image_count, &mut scan.inventory)
}

/// Moves the errors and findings of `files` into `inventory`, and removes the files that cannot be used.
fn record_outcomes(files: &mut Vec<LabelFile>, get_splits: impl Fn(&LabelFile) -> Splits, inventory: &mut Inventory) {
    files.retain_mut(|file| {
        let splits = get_splits(file);
        if let Some(error) = file.error.take() {
            inventory.fail_split(splits, error);
            return false;
        }
        file.skipped_entries
            .drain(..)
            .for_each(|(count, finding)| inventory.skip_samples(count, splits, [&*file.path], finding));
        for finding in file.findings.drain(..) {
            match finding.code {
                Code::NoBoxes => inventory.exclude_file(&file.path, finding),
                _ => inventory.add_finding(finding),
            }
        }
        true
    });
}

fn collect_records(files: Vec<LabelFile>, options: &DatasetOptions) -> Vec<ImageRecord> {
    let mut records: Vec<ImageRecord> = files.into_iter().flat_map(|file| file.records).collect();
    for annotation in records.iter_mut().flat_map(|record| &mut record.annotations) {
        let BoxEncoding { format, units } = &mut annotation.geometry.encoding;
        *format = options.box_format.unwrap_or(*format);
        *units = options.box_units.unwrap_or(*units);
    }
    records
}

/// Reads the labels of the data at `path`.
pub fn read_labels(path: &Path, scan: &mut DatasetScan, options: &DatasetOptions) -> Result<Labels> {
    let neighbors = if scan.is_recursive { Vec::new() } else { DirectoryScan::non_recursive(&scan.root).files };
    let lists = ClassLists::find(
        &scan.root,
        if scan.is_recursive { &scan.files } else { &neighbors },
        &scan.definitions,
        options,
    )?;
    let read_options = ReadOptions {
        encoding: options.encoding,
        keypoint_value_count: lists.get_keypoint_value_count(),
        class_field: options.class_field.as_deref(),
    };
    let mut labels = Labels::default();
    let mut files = Vec::new();
    if let Some(declared) = &scan.declared_images {
        let paired = pair_labels(declared, read_options, &mut scan.inventory);
        report_orphans(&paired.orphans, declared, &mut scan.inventory);
        labels.orphan_splits = paired.orphans.iter().map(|(_, splits)| *splits).collect();
        files = paired.files;
    }
    if files.is_empty() && labels.orphan_splits.is_empty() {
        Selection { files, keys_in_unused_formats: labels.keys_in_unused_formats } =
            read_all_files(path, scan, &lists, read_options);
        if files.is_empty() && scan.declared_images.is_none() {
            files = read_mask_directories(scan)?;
        }
        if files.is_empty() && scan.declared_images.is_none() {
            let hint = "give labels in one of the formats of docs/data.md, such as COCO, YOLO or Pascal VOC, or a CSV file \
                        with a header such as filename,class,xmin,ymin,xmax,ymax";
            return Err(Finding::error(Code::NoLabels, "found no labels with boxes here").file(path).hint(hint));
        }
    }
    let root = scan.root.clone();
    let get_splits = |file: &LabelFile| if scan.is_recursive { get_file_splits(file, &root) } else { Splits::NONE };
    record_outcomes(&mut files, get_splits, &mut scan.inventory);
    attach_voc_masks(&mut files, &mut scan.inventory);
    files.iter_mut().try_for_each(|file| name_video_frames(file, options))?;
    if files.iter().any(|file| file.format == Format::TfRecord) {
        let read_map =
            |path: &Path| (lowercase_extension(path) == "pbtxt").then(|| read_label_map(path, options.encoding))?;
        let maps: Vec<LabelMap> =
            read_sidecar_files(&root, &scan.files, read_map).into_iter().collect::<Result<_>>()?;
        name_tfrecord_classes(&mut files, &maps, &mut scan.inventory);
    }
    if files.iter().any(|file| file.format == Format::OpenImages) {
        name_open_images_classes(&mut files, scan, options)?;
    }
    labels.declared_classes = resolve_classes(&mut files, &root, &lists, options, &mut scan.inventory)?;
    Ok(Labels { records: collect_records(files, options), ..labels })
}

/// Reads the records that a `pipeline.config` in `root` names.
pub fn read_pipeline_labels(
    inputs: InputFiles,
    root: &Path,
    options: &DatasetOptions,
    inventory: &mut Inventory,
) -> Result<Labels> {
    inputs.errors.into_iter().for_each(|(splits, finding)| inventory.fail_split(splits, finding));
    let read = |(path, splits): &(PathBuf, Splits)| {
        let mut file = read_tfrecord(&path.as_path().into());
        file.records.iter_mut().for_each(|record| record.splits = *splits);
        file
    };
    let mut files: Vec<LabelFile> = inputs.records.par_iter().map(read).collect();
    let mut splits_by_path: HashMap<&Path, Splits> = HashMap::new();
    inputs.records.iter().for_each(|(path, splits)| *splits_by_path.entry(path).or_default() |= *splits);
    record_outcomes(&mut files, |file| splits_by_path[&*file.path], inventory);
    let map = inputs.label_map.and_then(|path| read_label_map(&path, options.encoding)).transpose()?;
    name_tfrecord_classes(&mut files, map.as_slice(), inventory);
    let lists = ClassLists::find(root, &[], &[], options)?;
    let declared_classes = resolve_classes(&mut files, root, &lists, options, inventory)?;
    Ok(Labels { records: collect_records(files, options), declared_classes, ..Labels::default() })
}
