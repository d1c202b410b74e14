//! Files that list the images of a split, such as `ImageSets/Main/train.txt`.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::path::{Path, PathBuf};

use checkrail_dataset::{Inventory, Locator, Query, Resolution, split_words};
use checkrail_findings::{Code, Encoding, Finding, lowercase_extension, lowercase_file_name, parent_directory};

use super::image_files::get_image_key;
use super::record::ImageRecord;
use super::{Splits, is_image};

const MAX_LIST_BYTES: u64 = 1 << 30;
/// The number of bytes that are read to rule out a file of prose or numbers.
const SNIFF_BYTES: u64 = 4096;

/// A line that names no image file.
pub struct UnmatchedLine {
    pub splits: Splits,
    pub finding: Finding,
}

#[derive(Default)]
pub struct SplitLists {
    /// The splits that have a list.
    pub splits: Splits,
    pub splits_by_image: HashMap<PathBuf, Splits>,
    /// By the key of the image that they name.
    pub unmatched: HashMap<String, UnmatchedLine>,
}

/// `train.txt` or `val2017.txt`. Failing those, `train_list.txt`, but never Pascal VOC's `cat_train.txt`.
fn find_list_files<'a>(files: &'a [PathBuf], inventory: &mut Inventory) -> Vec<&'a PathBuf> {
    let mut lists = Vec::new();
    for path in files.iter().filter(|path| lowercase_extension(path) == "txt") {
        let directory = parent_directory(path);
        let name = lowercase_file_name(path);
        let image_sets = directory.ancestors().take(2).find(|ancestor| lowercase_file_name(ancestor) == "imagesets");
        let is_other_task = |sets: &Path| {
            split_words(&name).count() > 2 || (lowercase_file_name(directory) != "main" && sets.join("Main").is_dir())
        };
        if image_sets.is_some_and(is_other_task) {
            inventory.exclude_without_finding(path, "a Pascal VOC list for one class or for another task");
        } else if !Splits::from_name(&name).is_empty() && inventory.is_pending(path) {
            lists.push(path);
        }
    }
    let has_exact_name = |path: &&PathBuf| split_words(&lowercase_file_name(path)).count() == 2;
    if lists.iter().any(has_exact_name) {
        lists.retain(has_exact_name);
    }
    lists
}

/// PaddleDetection's lines have the image and then its label file.
fn parse_line(line: &str) -> PathBuf {
    let line = line.trim().trim_matches('"').replace('\\', "/");
    let first_field =
        line.split_whitespace().next().map(Path::new).filter(|field| is_image(field) && !is_image(line.as_ref()));
    first_field.unwrap_or(line.as_ref()).into()
}

/// Returns the images of `records` by their keys, with `None` for a key that several have.
fn index_labeled_images(records: &[ImageRecord]) -> HashMap<String, Option<&Path>> {
    let mut images: HashMap<String, Option<&Path>> = HashMap::new();
    for path in records.iter().filter_map(|record| Some(&*record.source.as_ref()?.path)) {
        let image = images.entry(get_image_key(path)).or_insert(Some(path));
        *image = image.filter(|&other| other == path);
    }
    images
}

impl SplitLists {
    /// Reads the lists among those of `files` that nothing else has claimed. A file that names none of the images stays
    /// unclaimed.
    pub fn read(
        files: &[PathBuf],
        records: &[ImageRecord],
        locator: &Locator,
        encoding: Encoding,
        inventory: &mut Inventory,
    ) -> Self {
        let labeled_images = LazyCell::new(|| index_labeled_images(records));
        let mut empty_val_list = None;
        let mut lists = Self::default();
        let mut list_directories: HashMap<PathBuf, (&Path, Splits)> = HashMap::new();
        let paths = find_list_files(files, inventory);
        for &path in &paths {
            let splits = Splits::from_name(&lowercase_file_name(path));
            let resolve_lines = |max_bytes| {
                let decoded = encoding.decode_file(path, max_bytes).ok()?;
                let lines =
                    decoded.text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty() && !line.starts_with('#'));
                let lines: Vec<([PathBuf; 1], usize)> =
                    lines.map(|(line, number)| ([parse_line(line)], number)).collect();
                let to_query =
                    |names| Query { label_file: path, names, is_per_sample: false, splits, searches_outside: false };
                let resolutions = locator.resolve(&Vec::from_iter(lines.iter().map(|(names, _)| to_query(&names[..]))));
                Some((lines, resolutions, decoded.error))
            };
            let is_list_like = |text: &str| {
                text.lines().all(|line| line.split_whitespace().count() <= 3 || is_image(&parse_line(line)))
            };
            let sniffed = encoding
                .decode_file(path, SNIFF_BYTES)
                .ok()
                .filter(|decoded| is_list_like(decoded.text.rsplit_once('\n').map_or("", |(lines, _)| lines)));
            let Some((lines, resolutions, encoding_error)) = sniffed.and_then(|_| resolve_lines(MAX_LIST_BYTES)) else {
                continue;
            };
            if resolutions.iter().all(|resolution| *resolution == Resolution::Missing) {
                if lines.is_empty() && splits != Splits::TRAIN {
                    inventory.exclude_without_finding(path, "an empty list");
                    empty_val_list = empty_val_list.or((splits == Splits::VAL).then_some(path));
                }
                continue;
            }
            inventory.use_file(path);
            encoding_error.into_iter().for_each(|finding| inventory.fail_split(splits, finding));
            lists.splits |= splits;
            let mut conflicting_list = None;
            for (([name], number), resolution) in lines.into_iter().zip(resolutions) {
                // KITTI repeats its ids for the unlabeled test images, and for each camera.
                let is_ambiguous = matches!(resolution, Resolution::Ambiguous(..));
                let labeled = is_ambiguous.then(|| *labeled_images.get(&get_image_key(&name))?).flatten();
                let resolution = match labeled {
                    Some(image) if splits != Splits::TEST => Resolution::Found(image.into()),
                    _ => resolution,
                };
                let finding = match resolution {
                    Resolution::Found(image) | Resolution::Moved(image) | Resolution::Superseded(image, _) => {
                        let (other, other_splits) = *list_directories.entry(image.clone()).or_insert((path, splits));
                        conflicting_list = conflicting_list
                            .or((parent_directory(other) != parent_directory(path) && other_splits != splits)
                                .then_some(other));
                        *lists.splits_by_image.entry(image).or_default() |= splits;
                        continue;
                    }
                    Resolution::Missing => {
                        Finding::skipped(Code::MissingImage, format!("cannot find the image `{}`", name.display()))
                    }
                    Resolution::Ambiguous(first, second) => Finding::skipped(
                        Code::AmbiguousImage,
                        format!("`{}` could be {} or {}", name.display(), first.display(), second.display()),
                    ),
                };
                let finding = finding.file(path).place(format!("line {number}")).hint("correct or remove the line");
                lists
                    .unmatched
                    .entry(get_image_key(&name))
                    .or_insert(UnmatchedLine { splits: Splits::NONE, finding })
                    .splits |= splits;
            }
            if let Some(other) = conflicting_list {
                let finding = Finding::error(
                    Code::Splits,
                    format!("this list and {} put the same images in different splits", other.display()),
                );
                inventory.fail_split(
                    Splits::NONE,
                    finding
                        .file(path)
                        .hint("keep one set of lists, or name one set in a data.yaml and give that as DATA"),
                );
            }
        }
        let is_val_replaced = lists.splits.intersects(Splits::TEST) && !lists.splits.intersects(Splits::VAL);
        if let Some(path) = empty_val_list.filter(|_| is_val_replaced) {
            let finding = Finding::error(Code::UnreadableSplit, "this list of the val split is empty").file(path);
            let hint = "list the validation images, give --val none, or remove the file to validate on the test split";
            inventory.fail_split(Splits::VAL, finding.hint(hint));
        }
        // Otherwise every image that the other lists leave would be trained on.
        let lacks_train = !lists.splits.is_empty() && !lists.splits.intersects(Splits::TRAIN | Splits::TRAINVAL);
        if let Some(path) = paths.iter().find(|path| {
            lacks_train && Splits::from_name(&lowercase_file_name(path)).resolve_trainval() == Splits::TRAIN
        }) {
            let finding =
                Finding::error(Code::UnreadableSplit, "this list of the train split names none of the images");
            inventory.fail_split(
                Splits::TRAIN,
                finding.file(path).hint("correct it, or remove it to train on all unlisted images"),
            );
        }
        lists
    }
}
