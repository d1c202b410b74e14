//! Finding each image's mask file.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use checkrail_dataset::{Locator, Query, Resolution};
use checkrail_findings::{Code, Finding, lowercase_file_name, parent_directory};

use super::image_files::IMAGES;
use super::{Sample, Splits};

/// In order of preference.
const DIRECTORY_NAMES: [&str; 2] = ["segmentationclass", "segmentationclassaug"];

fn get_parent(directory: &Path) -> PathBuf {
    if directory.file_name().is_some() { parent_directory(directory).into() } else { directory.join("..") }
}

/// Returns the directories with one of the lowercase `directory_names` in `directory` or up to two levels above it.
/// `cache` caches each level.
pub fn find_mask_directories(
    directory: &Path,
    directory_names: &[&str],
    cache: &mut HashMap<PathBuf, Vec<PathBuf>>,
) -> Vec<PathBuf> {
    let list_masks = |parent: &PathBuf| {
        let names =
            Path::new(".").join(parent).read_dir().into_iter().flatten().flatten().map(|entry| entry.file_name());
        let mut mask_directories: Vec<PathBuf> = names
            .map(|name| parent.join(name))
            .filter(|path| directory_names.contains(&&*lowercase_file_name(path)))
            .collect();
        mask_directories.sort_by_key(|path| lowercase_file_name(path));
        mask_directories
    };
    let levels = std::iter::successors(Some(directory.to_path_buf()), |level| Some(get_parent(level))).take(3);
    levels
        .map(|level| cache.entry(level).or_insert_with_key(list_masks).clone())
        .find(|mask_directories| !mask_directories.is_empty())
        .unwrap_or_default()
}

/// Returns the deepest directory that holds all of `images`.
fn find_common_directory<'a>(mut images: impl Iterator<Item = &'a Path>) -> &'a Path {
    let first = images.next().map_or(Path::new(""), parent_directory);
    images.fold(first, |common, image| {
        common.ancestors().find(|ancestor| image.starts_with(ancestor)).unwrap_or(Path::new(""))
    })
}

pub struct MaskSearch {
    /// For each sample that is a file and has a mask.
    pub paths: Vec<Option<PathBuf>>,
    /// The directories that were searched.
    pub directories: Vec<PathBuf>,
}

/// Finds the masks in `configured_directory`, or else in the nearest mask directories. Where names repeat, an image's
/// directories must correspond to its mask's: `train/0001.jpg` never gets `val/0001.png`.
pub fn find_masks(
    samples: &[&mut Sample],
    configured_directory: Option<&str>,
    findings: &mut Vec<Finding>,
) -> MaskSearch {
    let mut cache = HashMap::new();
    let mut groups: BTreeMap<Vec<PathBuf>, Vec<usize>> = BTreeMap::new();
    for (index, sample) in samples.iter().enumerate().filter(|(_, sample)| sample.source.record.is_none()) {
        let directories = configured_directory.map_or_else(
            || find_mask_directories(parent_directory(&sample.source.path), &DIRECTORY_NAMES, &mut cache),
            |configured| vec![configured.into()],
        );
        groups.entry(directories).or_default().push(index);
    }
    let mut paths = vec![None; samples.len()];
    let mut skip_mask = |index: usize, message: String| {
        let finding = Finding::skipped(Code::Masks, format!("{message}, so this image trains boxes only"));
        findings.push(
            samples[index]
                .source
                .attach_location(finding.hint("arrange the masks in directories named like those of their images")),
        );
    };
    for (directories, indices) in &groups {
        let get_image = |index: usize| &*samples[index].source.path;
        let root = find_common_directory(indices.iter().map(|&index| get_image(index)));
        for directory in directories {
            let pending: Vec<usize> = indices.iter().copied().filter(|&index| paths[index].is_none()).collect();
            let names: Vec<[PathBuf; 1]> =
                pending.iter().map(|&index| [get_image(index).file_stem().unwrap_or_default().into()]).collect();
            let queries = pending.iter().zip(&names).map(|(&index, names)| Query {
                label_file: get_image(index),
                names,
                is_per_sample: true,
                splits: Splits::NONE,
                searches_outside: false,
            });
            let resolutions = Locator::new(IMAGES, root, Some(&[]), Some(directory)).resolve(&Vec::from_iter(queries));
            for (&index, resolution) in pending.iter().zip(resolutions) {
                match resolution {
                    Resolution::Found(path) | Resolution::Moved(path) if path != get_image(index) => {
                        paths[index] = Some(path)
                    }
                    Resolution::Ambiguous(first, second) => {
                        skip_mask(index, format!("its mask could be {} or {}", first.display(), second.display()))
                    }
                    _ => {}
                }
            }
        }
    }
    // The content hash of each mask's image, or `None` if different images match the mask.
    let mut content_by_mask: HashMap<PathBuf, Option<u64>> = HashMap::new();
    for (sample, path) in samples.iter().zip(&paths).filter_map(|(sample, path)| Some((sample, path.clone()?))) {
        content_by_mask.entry(path).or_insert(Some(sample.id.content)).take_if(|content| *content != sample.id.content);
    }
    for (index, path) in paths.iter_mut().enumerate() {
        if let Some(ambiguous_mask) = path.take_if(|path| content_by_mask[path].is_none()) {
            skip_mask(index, format!("the mask {} could also be another image's", ambiguous_mask.display()));
        }
    }
    MaskSearch { paths, directories: groups.into_keys().flatten().collect() }
}
