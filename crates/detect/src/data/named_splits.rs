//! The splits that file and directory names declare, such as `images/val` or `instances_train2017.json`.

use std::borrow::Cow;
use std::collections::HashSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use checkrail_dataset::{SplitTree, Splits, split_words};
use checkrail_findings::{class_key, parent_directory};

use super::record::ImageRecord;

/// The classes whose names combine a split's name with other words, such as `test tube`. A directory or label file
/// that is named after one of them declares no split.
struct SplitLikeClasses(HashSet<String>);

fn get_name_key(name: &str) -> String {
    class_key(&name.replace('-', " ")).trim_end_matches('s').into()
}

impl SplitLikeClasses {
    fn new<'a>(class_names: impl Iterator<Item = &'a str>) -> Self {
        let distinct_names: HashSet<&str> = class_names.collect();
        let is_split_like = |name: &&str| !Splits::from_name(name).is_empty() && split_words(name).count() > 1;
        Self(distinct_names.into_iter().filter(is_split_like).map(get_name_key).collect())
    }

    /// Returns `path` without the components that are named after one of these classes.
    fn remove_from<'a>(&self, path: &'a Path) -> Cow<'a, Path> {
        if self.0.is_empty() {
            return path.into();
        }
        let is_class_name = |name: &OsStr| {
            self.0.contains(&get_name_key(&Path::new(name).file_stem().unwrap_or_default().to_string_lossy()))
        };
        path.iter().filter(|name| !is_class_name(name)).collect::<PathBuf>().into()
    }
}

pub struct NamedSplits {
    root: PathBuf,
    classes: SplitLikeClasses,
    tree: SplitTree,
}

fn get_relative_path<'a>(path: &'a Path, root: &Path) -> &'a Path {
    path.strip_prefix(root).unwrap_or(Path::new(""))
}

/// Returns the paths below `root` whose names may declare the split of `record`: its label file's and its image's.
fn get_naming_paths<'a>(record: &'a ImageRecord, root: &Path) -> [&'a Path; 2] {
    let label_path = get_relative_path(&record.file, root);
    let image = record.source.as_ref().filter(|source| source.record.is_none());
    [
        if record.format.has_file_per_image() { parent_directory(label_path) } else { label_path },
        image.map_or(Path::new(""), |source| get_relative_path(parent_directory(&source.path), root)),
    ]
}

impl NamedSplits {
    /// `records` are all those of the dataset in the directory `root`.
    pub fn new<'a>(
        root: &Path,
        records: impl Iterator<Item = &'a ImageRecord> + Clone,
        declared_classes: &'a [String],
    ) -> Self {
        let annotations = records.clone().flat_map(|record| &record.annotations);
        let class_names = annotations.map(|annotation| &annotation.class.name).chain(declared_classes);
        let classes = SplitLikeClasses::new(class_names.map(String::as_str));
        let paths = records.flat_map(|record| get_naming_paths(record, root));
        let paths: Vec<Cow<Path>> = paths.map(|path| classes.remove_from(path)).collect();
        let tree = SplitTree::new(paths.iter().map(AsRef::as_ref));
        Self { root: root.into(), classes, tree }
    }

    /// Returns the splits that the label file or else the image directory of `record` declares. The `listed` splits
    /// have list files, which take precedence over names.
    pub fn get_record_splits(&self, record: &ImageRecord, listed: Splits) -> Splits {
        let paths = get_naming_paths(record, &self.root);
        let mut declared = paths.into_iter().map(|path| self.tree.get_splits(&self.classes.remove_from(path)));
        declared.find(|&splits| !splits.is_empty() && !listed.intersects(splits)).unwrap_or_default()
    }

    /// Returns the split that the path of `directory` below the root names last.
    pub fn get_directory_splits(&self, directory: &Path) -> Splits {
        Splits::from_path(&self.classes.remove_from(get_relative_path(directory, &self.root)))
    }
}
