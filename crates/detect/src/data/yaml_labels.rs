//! Pairing the images of a `data.yaml` with the label files that Ultralytics would read for them.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use checkrail_dataset::{Inventory, get_name_variants};
use checkrail_findings::{Code, DirectoryScan, Finding, lowercase_extension, parent_directory};
use rayon::prelude::*;

use super::class_lists::has_class_list_name;
use super::formats::{Format, LabelFile, ReadOptions, read_label_file};
use super::image_files::get_image_key;
use super::record::ImageRecord;
use super::yaml_images::{DeclaredImages, get_label_directory};
use super::{Splits, is_image};

/// A label file, the images that it labels, and the splits of their directory.
struct LabelMatch {
    path: PathBuf,
    images: Vec<PathBuf>,
    splits: Splits,
}

#[derive(Default)]
pub struct PairedLabels {
    /// Their records have their images.
    pub files: Vec<LabelFile>,
    /// Label files with objects and without an image, each with the splits of the images beside it.
    pub orphans: Vec<(PathBuf, Splits)>,
}

/// Returns each of `label_files` with those of `images` that it labels.
fn match_directory(label_files: Vec<PathBuf>, images: &[PathBuf]) -> Vec<(PathBuf, Vec<PathBuf>)> {
    let mut by_key: HashMap<String, Vec<&PathBuf>> = HashMap::new();
    images.iter().for_each(|image| by_key.entry(get_image_key(image)).or_default().push(image));
    let get_name = |file: &Path| PathBuf::from(file.file_stem().unwrap_or_default());
    let mut matches: Vec<(PathBuf, Vec<PathBuf>)> = label_files.into_iter().map(|file| (file, Vec::new())).collect();
    // Exact names come first, so that an inexact match cannot take an image from its own label file.
    for is_exact in [true, false] {
        for (file, matched_images) in matches.iter_mut().filter(|(_, matched_images)| matched_images.is_empty()) {
            let name = get_name(file);
            let variants = if is_exact { Vec::new() } else { get_name_variants(&name) };
            for key in [&name].into_iter().chain(&variants).map(|name| get_image_key(name)) {
                let Some(candidates) = by_key.get_mut(&key).filter(|_| matched_images.is_empty()) else { continue };
                matched_images.extend(
                    candidates
                        .extract_if(.., |image| !is_exact || image.file_stem() == Some(name.as_os_str()))
                        .cloned(),
                );
            }
        }
    }
    matches
}

/// Reads the label files of the `declared` images. The result has no files if none of them has YOLO labels there.
pub fn pair_labels(declared: &DeclaredImages, options: ReadOptions, inventory: &mut Inventory) -> PairedLabels {
    let mut splits_by_directory: BTreeMap<&Path, Splits> = BTreeMap::new();
    declared
        .splits_by_image
        .iter()
        .for_each(|(image, &splits)| *splits_by_directory.entry(parent_directory(image)).or_default() |= splits);
    let mut matches = Vec::new();
    for (&directory, &splits) in &splits_by_directory {
        let list_files = |directory: &Path| DirectoryScan::non_recursive(directory).files;
        let label_files = list_files(&get_label_directory(directory));
        let neighbors = list_files(directory);
        label_files.iter().chain(&neighbors).for_each(|file| inventory.add_file(file));
        let label_files = label_files
            .into_iter()
            .filter(|file| lowercase_extension(file) == "txt" && inventory.is_pending(file))
            .collect();
        let images: Vec<PathBuf> = neighbors.into_iter().filter(|file| is_image(file)).collect();
        let to_match = |(path, images)| LabelMatch { path, images, splits };
        matches.extend(match_directory(label_files, &images).into_iter().map(to_match));
    }
    matches.sort_unstable_by(|first, second| first.path.as_os_str().cmp(second.path.as_os_str()));
    matches.retain(|LabelMatch { path, images, .. }| match &images[..] {
        [] => !has_class_list_name(path),
        images => images.iter().any(|image| declared.splits_by_image.contains_key(image)),
    });
    let files: Vec<Option<LabelFile>> =
        matches.par_iter().map(|LabelMatch { path, .. }| read_label_file(path, false, options)).collect();
    let mut paired = PairedLabels::default();
    for (file, LabelMatch { path, images, splits }) in files.into_iter().zip(matches) {
        let Some(mut file) = file.filter(|file| file.format.has_text_rows()) else { continue };
        if images.is_empty() {
            paired.orphans.extend((!file.is_tentative()).then_some((path, splits)));
            continue;
        }
        let template = file.records.pop();
        let declared_images =
            images.into_iter().filter_map(|image| Some((*declared.splits_by_image.get(&image)?, image)));
        file.records.extend(declared_images.filter_map(|(splits, image)| {
            Some(ImageRecord { source: Some(image.into()), splits, ..template.clone()? })
        }));
        paired.files.push(file);
    }
    if paired.files.iter().all(|file| file.is_tentative() || file.format != Format::Yolo) && paired.orphans.is_empty() {
        return PairedLabels::default();
    }
    paired
}

/// Records the `orphans`. They count as skipped samples only if a whole directory is declared, and not a list of
/// images.
pub fn report_orphans(orphans: &[(PathBuf, Splits)], declared: &DeclaredImages, inventory: &mut Inventory) {
    let label_directories: Vec<PathBuf> =
        declared.directories.iter().map(|(directory, _)| get_label_directory(directory)).collect();
    for (file, splits) in orphans {
        let name = file.file_stem().unwrap_or_default().display();
        let finding = Finding::skipped(Code::MissingImage, format!("cannot find the image `{name}`")).file(file);
        let finding = finding.hint("name the label file like its image, or remove it");
        match label_directories.iter().any(|directory| file.starts_with(directory)) {
            true => inventory.skip_samples(1, *splits, [&**file], finding),
            false => inventory.exclude_file(file, finding),
        }
    }
}
