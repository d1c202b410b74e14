//! Finding the image or clip that each label names.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use checkrail_findings::{DirectoryScan, lowercase_file_name, parent_directory};
use rayon::prelude::*;

use crate::file_index::{DirectoryInfo, FileIndex};
use crate::{Media, PathNormalizer, Splits, get_name_variants};

const MEDIA_DIRECTORY_TOKENS: [&str; 9] = ["image", "img", "jpeg", "jpg", "photo", "picture", "wav", "audio", "clip"];

/// One sample's entry in a label file.
pub struct Query<'a> {
    pub label_file: &'a Path,
    /// The candidate names of the sample's file, in order of priority.
    pub names: &'a [PathBuf],
    /// Whether `label_file` labels only this sample.
    pub is_per_sample: bool,
    /// The splits that the entry itself declares.
    pub splits: Splits,
    /// Whether the search extends to the sibling directories of the data.
    pub searches_outside: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Resolution {
    Found(PathBuf),
    /// The only file of that name, in another directory than the label implies. The user must be told.
    Moved(PathBuf),
    Missing,
    /// Two different files match equally well.
    Ambiguous(PathBuf, PathBuf),
    /// The file of that name belongs to the query with this index, whose directory matches it better.
    Superseded(PathBuf, usize),
}

/// How the location of a matched file relates to its label.
#[derive(Clone, Copy, Default)]
struct MatchEvidence {
    /// The path in the label resolves to it.
    is_explicit: bool,
    /// Its directory corresponds to the label file's, or is below the one that does.
    is_below_label: bool,
    /// Its directory corresponds to the label file's exactly.
    is_mirrored: bool,
    /// The label declares another directory or split.
    is_contradicted: bool,
    is_mask: bool,
    has_duplicate_name: bool,
}

impl MatchEvidence {
    fn is_consistent(self) -> bool {
        !self.is_contradicted && (self.is_explicit || self.is_below_label)
    }
}

/// Returns up to three canonical ancestors of `directory`, nearest first, without the root of the file system.
pub fn list_parent_directories(directory: &Path) -> Vec<PathBuf> {
    let real_path = Path::new(".").join(directory).canonicalize().unwrap_or_default();
    real_path.ancestors().skip(1).take(3).filter(|parent| parent.parent().is_some()).map(Path::to_path_buf).collect()
}

/// Where a file is searched, in order of priority.
#[derive(Clone, Copy)]
enum SearchScope {
    MediaDirectory,
    Root,
    SiblingDirectories,
}

pub struct Locator<'a> {
    media: Media,
    root: &'a Path,
    path_normalizer: PathNormalizer,
    media_directory: Option<&'a Path>,
    /// By [`SearchScope`]. Each is built on first use.
    indices: [OnceLock<FileIndex>; 3],
}

impl<'a> Locator<'a> {
    /// `files` are those under `root`, if they are known already. `media_directory` is searched first.
    pub fn new(media: Media, root: &'a Path, files: Option<&[PathBuf]>, media_directory: Option<&'a Path>) -> Self {
        let root_index = files.map_or_else(OnceLock::new, |files| FileIndex::new(media, root, files).into());
        Self {
            media,
            root,
            path_normalizer: PathNormalizer::new(root),
            media_directory,
            indices: [OnceLock::new(), root_index, OnceLock::new()],
        }
    }

    fn get_index(&self, scope: SearchScope) -> &FileIndex {
        let index_tree = |root: &Path| FileIndex::new(self.media, root, &DirectoryScan::recursive(root).files);
        self.indices[scope as usize].get_or_init(|| match (scope, self.media_directory) {
            (SearchScope::MediaDirectory, Some(directory)) => {
                index_tree(&self.path_normalizer.normalize_path(directory))
            }
            (SearchScope::Root, _) => index_tree(self.root),
            (SearchScope::SiblingDirectories, None) => list_parent_directories(self.root)
                .iter()
                .find_map(|parent| self.index_siblings(parent))
                .unwrap_or_default(),
            _ => FileIndex::default(),
        })
    }

    /// Indexes the directories in `parent` that are named for media or for splits, if they hold any media.
    fn index_siblings(&self, parent: &Path) -> Option<FileIndex> {
        let is_relevant = |path: &PathBuf| {
            let name = lowercase_file_name(path);
            MEDIA_DIRECTORY_TOKENS.iter().any(|word| name.contains(word)) || !Splits::from_name(&name).is_empty()
        };
        let mut directories: Vec<PathBuf> =
            parent.read_dir().ok()?.flatten().map(|entry| entry.path()).filter(is_relevant).collect();
        directories.sort();
        let files: Vec<PathBuf> =
            directories.iter().flat_map(|directory| DirectoryScan::recursive(directory).files).collect();
        Some(FileIndex::new(self.media, parent, &files)).filter(|index| !index.is_empty())
    }

    /// Returns the path in the label, if it exists relative to the label file or to the data.
    fn find_as_written(&self, query: &Query, name: &Path) -> Option<PathBuf> {
        if query.is_per_sample && !(self.media.is_media)(name) {
            return None;
        }
        let bases = [self.media_directory.unwrap_or(parent_directory(query.label_file)), self.root];
        let paths = bases.iter().take(if query.is_per_sample { 1 } else { 2 }).map(|base| base.join(name));
        let path = paths.into_iter().find(|path| path.is_file() && path != query.label_file)?;
        Some(self.path_normalizer.normalize_path(&path))
    }

    fn find_by_name(
        &self,
        query: &Query,
        name: &Path,
        label_directory: &DirectoryInfo,
    ) -> Option<(Resolution, MatchEvidence)> {
        let relative_label = query.label_file.strip_prefix(self.root).unwrap_or(query.label_file);
        let splits = match query.splits {
            Splits::NONE if query.is_per_sample => label_directory.splits,
            Splits::NONE => Splits::from_path(relative_label),
            splits => splits,
        };
        let conflicts = |other: Splits| !splits.is_empty() && !other.is_empty() && !splits.intersects(other);
        let searches_outside = query.searches_outside || self.get_index(SearchScope::Root).is_empty();
        let outer_scope = searches_outside.then_some(SearchScope::SiblingDirectories);
        [SearchScope::MediaDirectory, SearchScope::Root].into_iter().chain(outer_scope).find_map(|scope| {
            let mut candidates = self.get_index(scope).find_candidates(self.media, name, label_directory, splits);
            // val/1.txt does not label train/1.jpg.
            candidates.retain(|file| !(query.is_per_sample && conflicts(file.directory.splits)));
            let (first, others) = candidates.split_first()?;
            let read_bytes = |path: &Path| std::fs::read(path).ok();
            let first_bytes = others.first().and_then(|_| read_bytes(first.path));
            if let Some(other) = others.iter().find(|other| read_bytes(other.path) != first_bytes) {
                return Some((Resolution::Ambiguous(first.path.into(), other.path.into()), MatchEvidence::default()));
            }
            let declared_tokens = DirectoryInfo::new(parent_directory(name), Path::new("")).identity_tokens;
            let declares_other_directory = first.shared_suffix_length == 0 && !declared_tokens.is_empty();
            let evidence = MatchEvidence {
                is_explicit: first.shared_suffix_length > 0 && !query.is_per_sample,
                is_below_label: first.directory.identity_tokens.starts_with(&label_directory.identity_tokens),
                is_mirrored: first.directory.identity_tokens == label_directory.identity_tokens,
                is_contradicted: declares_other_directory
                    || (first.shared_suffix_length == 0 && conflicts(first.directory.splits)),
                is_mask: first.is_mask(),
                has_duplicate_name: first.has_duplicate_name,
            };
            Some((Resolution::Found(first.path.into()), evidence))
        })
    }

    fn resolve_query(&self, query: &Query, label_directory: &DirectoryInfo) -> (Resolution, MatchEvidence) {
        let explicit =
            MatchEvidence { is_explicit: true, is_below_label: true, is_mirrored: true, ..MatchEvidence::default() };
        let find = |name: &Path| {
            let as_written = self.find_as_written(query, name).map(|path| (Resolution::Found(path), explicit));
            as_written.or_else(|| self.find_by_name(query, name, label_directory))
        };
        // keras-frcnn's lists are relative to the working directory.
        let find_in_working_directory = || {
            let name = query.names.iter().find(|name| !query.is_per_sample && name.is_file())?;
            Some((Resolution::Found(self.path_normalizer.normalize_path(name)), explicit))
        };
        (query.names.iter().find_map(|name| find(name)))
            .or_else(|| query.names.iter().flat_map(|name| get_name_variants(name)).find_map(|name| find(&name)))
            .or_else(find_in_working_directory)
            .unwrap_or((Resolution::Missing, MatchEvidence::default()))
    }

    /// Returns a resolution for each of `queries`.
    ///
    /// They are resolved together, because the other labels of a directory or file show where its samples are. A file
    /// with the right name that is somewhere else, or that a better-matching label claims, is another sample.
    pub fn resolve(&self, queries: &[Query]) -> Vec<Resolution> {
        let mut directories: HashMap<&OsStr, DirectoryInfo> = HashMap::new();
        for directory in queries.iter().map(|query| parent_directory(query.label_file)) {
            directories.entry(directory.as_os_str()).or_insert_with(|| DirectoryInfo::new(directory, self.root));
        }
        let resolve =
            |query: &Query| self.resolve_query(query, &directories[parent_directory(query.label_file).as_os_str()]);
        let results: Vec<(Resolution, MatchEvidence)> = queries.par_iter().map(resolve).collect();

        #[derive(Default)]
        struct MatchCounts {
            total: usize,
            below_label: usize,
            mirrored: usize,
            masks: usize,
            /// The matches that were chosen among files of the same name, without contradicting their label.
            with_duplicate_name: usize,
        }
        let get_group = |index: usize| {
            let Query { label_file, is_per_sample, .. } = queries[index];
            if is_per_sample { parent_directory(label_file) } else { label_file }.as_os_str()
        };
        let mut counts_by_group: HashMap<&OsStr, MatchCounts> = HashMap::new();
        let mut owners: HashMap<&OsStr, usize> = HashMap::new();
        for (index, (resolution, evidence)) in results.iter().enumerate() {
            let Resolution::Found(path) = resolution else { continue };
            let group = counts_by_group.entry(get_group(index)).or_default();
            group.total += 1;
            group.below_label += usize::from(evidence.is_below_label);
            group.mirrored += usize::from(evidence.is_mirrored);
            group.masks += usize::from(evidence.is_mask);
            group.with_duplicate_name += usize::from(evidence.has_duplicate_name && !evidence.is_contradicted);
            if evidence.is_consistent() {
                owners.entry(path.as_os_str()).or_insert(index);
            }
        }
        let decide = |(index, (resolution, evidence)): (usize, &(Resolution, MatchEvidence))| {
            let Resolution::Found(path) = resolution else { return resolution.clone() };
            let group = &counts_by_group[get_group(index)];
            let is_unrelated = (!evidence.is_below_label && group.below_label > 0)
                || (evidence.is_mask && 2 * group.masks < group.total);
            let is_outlier = !evidence.is_mirrored && 2 * group.mirrored > group.total;
            match owners.get(path.as_os_str()) {
                _ if evidence.is_explicit && !evidence.is_contradicted => resolution.clone(),
                _ if is_unrelated => Resolution::Missing,
                Some(&owner) if !evidence.is_consistent() => Resolution::Superseded(path.clone(), owner),
                // Where names repeat, a name alone does not identify a sample.
                _ if (evidence.is_contradicted || is_outlier) && 2 * group.with_duplicate_name >= group.total => {
                    Resolution::Missing
                }
                _ if evidence.is_contradicted || is_outlier => Resolution::Moved(path.clone()),
                _ => resolution.clone(),
            }
        };
        results.iter().enumerate().map(decide).collect()
    }
}
