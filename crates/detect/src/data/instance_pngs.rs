//! PNG files in which each pixel value other than 0 is one object: beside Pascal VOC's XML files, or as the only labels.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use checkrail_dataset::Inventory;
use checkrail_engine::Size;
use checkrail_findings::{
    Code, DirectoryScan, Finding, Result, format_count, lowercase_extension, lowercase_file_name, parent_directory,
};
use rayon::prelude::*;

use super::formats::{Format, LabelFile};
use super::geometry::{Geometry, RawSegmentation};
use super::image_files::get_image_key;
use super::image_io::read_image_file;
use super::is_image;
use super::mask_file::{VOID_VALUES, decode_object_masks};
use super::mask_search::find_mask_directories;
use super::record::{ImageRecord, Location, Role};
use super::scan::DatasetScan;
use super::segmentations::{MIN_BOX_IOU, compute_bounds_iou};
use crate::structures::{InstanceMask, RectIndex};

const VOC_DIRECTORY_NAME: &str = "segmentationobject";
/// A mask's stem is its image's, with one of these suffixes or with none.
const STEM_SUFFIXES: [&str; 6] = ["_mask", "-mask", "_masks", "_instance", "_instances", "_instanceids"];
const CLASS_NAME: &str = "object";
/// If a larger fraction of the pixel values covers separate regions, the values are probably classes.
const MAX_SCATTERED_FRACTION: f64 = 0.25;

/// Returns the size of the file at `path`, and its objects in ascending order of value.
fn read_objects(path: &Path) -> std::result::Result<(Size, Vec<InstanceMask>), String> {
    let (size, mut masks) = decode_object_masks(&read_image_file(path).map_err(|cause| cause.to_string())?)?;
    // In a binary mask, and after 254 other objects, 255 is an object.
    if masks.len() > 1 && !masks.contains_key(&254) {
        masks.retain(|value, _| !VOID_VALUES.contains(value));
    }
    Ok((size, masks.into_values().collect()))
}

/// Gives each object of `record` the mask in the file at `path` whose bounds fit its box best.
fn attach_file_masks(record: &mut ImageRecord, path: &Path) -> Option<Finding> {
    let (size, masks) = match read_objects(path) {
        Ok(objects) => objects,
        Err(cause) => {
            let finding = Finding::skipped(
                Code::BadMask,
                format!("cannot read these masks, so their image trains boxes only: {cause}"),
            );
            return Some(finding.file(path).hint("save it as a PNG with one value for each object"));
        }
    };
    let to_rect = |geometry: &Geometry| geometry.encoding.to_rect(geometry.coordinates, size.to_f32());
    let rects = Vec::from_iter(record.annotations.iter().map(|annotation| to_rect(&annotation.geometry)));
    let rect_index = RectIndex::new(rects.iter().copied());
    let mut pairs = Vec::new();
    for (mask_index, bounds) in masks.iter().filter_map(InstanceMask::compute_bounds).enumerate() {
        let ious = rect_index
            .find_intersecting(&bounds)
            .map(|index| (compute_bounds_iou(bounds, rects[index]), index, mask_index));
        pairs.extend(ious.filter(|&(iou, ..)| iou >= MIN_BOX_IOU));
    }
    pairs.sort_by(|first, second| second.0.total_cmp(&first.0).then((first.1, first.2).cmp(&(second.1, second.2))));
    let mut masks = Vec::from_iter(masks.into_iter().map(Some));
    for (_, index, mask_index) in pairs {
        let segmentation = &mut record.annotations[index].geometry.segmentation;
        if segmentation.is_none() {
            *segmentation = masks[mask_index].take().map(|mask| RawSegmentation::Mask { mask, image_size: Some(size) });
        }
    }
    let unmatched_count = masks.iter().flatten().count();
    (unmatched_count > 0).then(|| {
        let message =
            format!("no box of {} fits {} of this file", record.file.display(), format_count(unmatched_count, "mask"));
        Finding::skipped(Code::MaskMismatch, message).file(path).hint("correct the boxes or the masks")
    })
}

/// Adds the masks in the nearest `SegmentationObject` directory to the objects of the VOC files among `files`.
pub fn attach_voc_masks(files: &mut [LabelFile], inventory: &mut Inventory) {
    let mut directory_cache = HashMap::new();
    let mut paths_by_directory: HashMap<PathBuf, HashMap<String, PathBuf>> = HashMap::new();
    let mut jobs = Vec::new();
    for record in files.iter_mut().filter(|file| file.format == Format::Voc).flat_map(|file| &mut file.records) {
        let directories =
            find_mask_directories(parent_directory(&record.file), &[VOC_DIRECTORY_NAME], &mut directory_cache);
        let Some(directory) = directories.into_iter().next() else { continue };
        let paths = paths_by_directory.entry(directory).or_insert_with_key(|directory| {
            inventory.use_file(directory);
            DirectoryScan::non_recursive(directory).files.into_iter().map(|path| (get_image_key(&path), path)).collect()
        });
        let path = record.names.first().and_then(|name| paths.remove(&get_image_key(name)));
        jobs.extend(path.map(|path| (record, path)));
    }
    let findings: Vec<Finding> =
        jobs.par_iter_mut().filter_map(|(record, path)| attach_file_masks(record, path)).collect();
    jobs.iter().for_each(|(_, path)| inventory.use_file(path));
    findings.into_iter().for_each(|finding| inventory.add_finding(finding));
    for path in paths_by_directory.into_values().flat_map(HashMap::into_values) {
        inventory.exclude_without_finding(&path, "instance masks without a Pascal VOC file of the same name");
    }
}

/// Lists the lowercase names of the directories between `root` and `path`.
fn list_directory_names(path: &Path, root: &Path) -> Vec<String> {
    let relative = parent_directory(path).strip_prefix(root).unwrap_or(Path::new(""));
    relative.iter().map(|name| name.to_string_lossy().to_lowercase()).collect()
}

fn names_instances(directory_name: &str) -> bool {
    directory_name.contains("instance") || directory_name == VOC_DIRECTORY_NAME
}

/// The images that have one name, indexed by the names of their directories.
#[derive(Default)]
struct NamesakeImages<'a> {
    /// Each with the names of its directories.
    images: Vec<(&'a Path, HashSet<String>)>,
    indices_by_directory: HashMap<String, Vec<usize>>,
}

impl<'a> NamesakeImages<'a> {
    fn add_image(&mut self, path: &'a Path, root: &Path) {
        let names = HashSet::from_iter(list_directory_names(path, root));
        for name in &names {
            self.indices_by_directory.entry(name.clone()).or_default().push(self.images.len());
        }
        self.images.push((path, names));
    }

    /// Returns the images whose directories have the most of `names`.
    fn find_nearest(&self, names: &HashSet<String>) -> Vec<&'a Path> {
        let index_lists = Vec::from_iter(names.iter().filter_map(|name| self.indices_by_directory.get(name)));
        let count_common = |&index: &usize| self.images[index].1.intersection(names).count();
        // An image that has all of the names is in the shortest list, which spares a search of every image.
        let shortest = index_lists.iter().min_by_key(|indices| indices.len());
        let complete = shortest.into_iter().copied().flatten().filter(|index| count_common(index) == index_lists.len());
        let mut indices = Vec::from_iter(complete.copied());
        if indices.is_empty() {
            let max_count = (0..self.images.len()).map(|index| count_common(&index)).max();
            indices.extend((0..self.images.len()).filter(|index| Some(count_common(index)) == max_count));
        }
        indices.into_iter().map(|index| self.images[index].0).collect()
    }
}

/// Returns the image of the mask at `path`. Of several with its name, that is the one whose directories have the most
/// names in common with the mask's.
fn find_image<'a>(path: &Path, root: &Path, images_by_key: &HashMap<String, NamesakeImages<'a>>) -> Result<&'a Path> {
    let key = get_image_key(path);
    let mut keys = [&*key].into_iter().chain(STEM_SUFFIXES.iter().filter_map(|suffix| key.strip_suffix(suffix)));
    let names = HashSet::from_iter(list_directory_names(path, root));
    let nearest = keys.find_map(|key| images_by_key.get(key)).map(|images| images.find_nearest(&names));
    let finding = match nearest.unwrap_or_default()[..] {
        [image] => return Ok(image),
        [] => Finding::skipped(Code::MissingImage, "no image has the name of this mask"),
        [first, second, ..] => Finding::skipped(
            Code::AmbiguousImage,
            format!("this mask could belong to {} or {}", first.display(), second.display()),
        ),
    };
    Err(finding.file(path).hint("name each mask and its directories like its image"))
}

fn read_mask_file(path: &Path, image: Result<&Path>) -> LabelFile {
    let path: Arc<Path> = path.into();
    let mut record = ImageRecord::for_sidecar_file(&path, Format::InstancePng, "");
    let mut file = LabelFile::new(&path, Format::InstancePng, Vec::new());
    let report_unreadable = |cause| {
        Finding::skipped(Code::BadLabelFile, format!("cannot read these masks: {cause}"))
            .file(&path)
            .hint("save it as a PNG with one value for each object")
    };
    match image.and_then(|image| Ok((image, read_objects(&path).map_err(report_unreadable)?))) {
        Ok((image, (size, masks))) => {
            record.source = Some(image.to_path_buf().into());
            record.set_declared_size(size.map(|side| Some(side as f32)));
            for (mask, number) in masks.into_iter().zip(1..) {
                record.add_annotation(
                    Location::Object(number),
                    CLASS_NAME,
                    Geometry::from_mask(mask, Some(size)),
                    Role::Object,
                );
            }
            file.records.push(record);
        }
        Err(finding) => file.skipped_entries.push((1, finding)),
    }
    file
}

/// Whether a whole row or column of background separates parts of `mask`.
fn is_scattered(mask: &InstanceMask) -> bool {
    let has_gap = |mask: &InstanceMask| mask.get_runs().array_windows().any(|[first, second]| second.x > first.x + 1);
    has_gap(mask) || has_gap(&mask.transpose())
}

/// Fails if the pixel values of `files` seem to be classes, which would merge all objects of a class into one.
fn check_values_are_instances(files: &[LabelFile]) -> Result<()> {
    let annotations = files.iter().flat_map(|file| {
        file.records
            .iter()
            .flat_map(move |record| record.annotations.iter().map(move |annotation| (&file.path, annotation)))
    });
    let scattered = Vec::from_iter(annotations.clone().filter(|(_, annotation)| {
        matches!(&annotation.geometry.segmentation, Some(RawSegmentation::Mask { mask, .. }) if is_scattered(mask))
    }));
    let object_count = annotations.count();
    let Some((path, _)) =
        scattered.first().filter(|_| scattered.len() as f64 > MAX_SCATTERED_FRACTION * object_count as f64)
    else {
        return Ok(());
    };
    let message = format!(
        "{} of the {object_count} pixel values in these masks cover separate regions, so they seem to be classes and not objects",
        scattered.len()
    );
    let hint = "give each object a value of its own; if each has one already, name the directory `instances`";
    Err(Finding::error(Code::BadLabelFile, message).file(path).hint(hint))
}

/// Reads the PNG files in directories with a name such as `masks` or `instances`. Returns none unless one has an image.
pub fn read_mask_directories(scan: &mut DatasetScan) -> Result<Vec<LabelFile>> {
    let root = &scan.root;
    let is_in_mask_directory = |path: &Path| {
        list_directory_names(path, root).iter().any(|name| names_instances(name) || name.contains("mask"))
    };
    let (mut paths, images): (Vec<&PathBuf>, Vec<&PathBuf>) =
        scan.files.iter().filter(|path| is_image(path)).partition(|path| is_in_mask_directory(path));
    // The scan does not enter VOC's mask directory.
    let mut directory_cache = HashMap::new();
    let voc_directories: BTreeSet<PathBuf> = images
        .iter()
        .flat_map(|image| find_mask_directories(parent_directory(image), &[VOC_DIRECTORY_NAME], &mut directory_cache))
        .collect();
    let voc_paths =
        Vec::from_iter(voc_directories.iter().flat_map(|directory| DirectoryScan::non_recursive(directory).files));
    paths.extend(&voc_paths);
    paths.retain(|path| lowercase_extension(path) == "png");
    let declares_instances = |path: &&PathBuf| {
        list_directory_names(path, root).iter().any(|name| names_instances(name))
            || lowercase_file_name(parent_directory(path)) == VOC_DIRECTORY_NAME
    };
    // Beside a directory of instances, one of masks holds classes.
    let has_declared_instances = paths.iter().any(declares_instances);
    paths.retain(|path| !has_declared_instances || declares_instances(path));
    let mut images_by_key: HashMap<String, NamesakeImages> = HashMap::new();
    images.into_iter().for_each(|image| images_by_key.entry(get_image_key(image)).or_default().add_image(image, root));
    let files: Vec<LabelFile> =
        paths.par_iter().map(|path| read_mask_file(path, find_image(path, root, &images_by_key))).collect();
    if files.iter().all(|file| file.records.is_empty()) {
        return Ok(Vec::new());
    } else if !has_declared_instances {
        check_values_are_instances(&files)?;
    }
    voc_directories.iter().for_each(|directory| scan.inventory.use_file(directory));
    let message = format!("each pixel value of a mask is one object, and has the class `{CLASS_NAME}`");
    scan.inventory.add_finding(
        Finding::note(Code::InstanceMasks, message)
            .file(root)
            .hint("for several classes, use COCO or Pascal VOC labels"),
    );
    Ok(files)
}
