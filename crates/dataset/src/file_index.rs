//! Media files by name and directory, for labels that hold bare names or paths from another machine.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::path::{Component, Path, PathBuf};

use checkrail_findings::{lowercase_extension, normalize_name, parent_directory};

use crate::{Media, Splits};

/// Substrings of directory names that describe the type of the files, and so do not identify the samples.
const CONTENT_TYPE_TOKENS: [&str; 17] = [
    "image",
    "img",
    "jpeg",
    "jpg",
    "png",
    "photo",
    "picture",
    "wav",
    "audio",
    "clip",
    "label",
    "annot",
    "xml",
    "txt",
    "json",
    "transcript",
    "text",
];
const MASK_TOKENS: [&str; 4] = ["mask", "seg", "panoptic", "depth"];
/// Keys with more files than this also get an index by directory.
const MAX_LINEAR_SEARCH: usize = 8;
/// More candidates than this are ambiguous without being ranked, which keeps a lookup constant in time.
const MAX_RANKED_COUNT: usize = 256;

/// Returns `name` in NFC and lower case. Invalid UTF-8 is escaped, so that different names stay different.
fn casefold_name(name: &OsStr) -> String {
    match name.to_str() {
        Some(name) => normalize_name(name).to_lowercase(),
        None => name.as_encoded_bytes().escape_ascii().to_string(),
    }
}

/// Returns the lookup key of a file, which ignores its directory, case, Unicode form and extension. A name without a
/// media extension keeps its dots.
pub fn get_file_key(name: &Path, is_media: fn(&Path) -> bool) -> String {
    casefold_name(if is_media(name) { name.file_stem() } else { name.file_name() }.unwrap_or_default())
}

/// Returns the other names that a labeling tool may mean by `name`: percent-decoded, without the query of a URL, and
/// without the eight hexadecimal digits that Label Studio puts before an uploaded file's name.
pub fn get_name_variants(name: &Path) -> Vec<PathBuf> {
    let Some(text) = name.to_str() else { return Vec::new() };
    let path_text = match text.split_once('?') {
        Some((path, query)) => query.strip_prefix("d=").unwrap_or(path),
        None => text,
    };
    let decoded = PathBuf::from(percent_encoding::percent_decode_str(path_text).decode_utf8_lossy().replace('\\', "/"));
    let strip_prefix = |path: &Path| {
        let (prefix, rest) = path.file_name()?.to_str()?.split_at_checked(8)?;
        let rest = rest.strip_prefix('-').or(rest.strip_prefix("__"))?;
        prefix.bytes().all(|byte| byte.is_ascii_hexdigit()).then(|| path.with_file_name(rest))
    };
    let mut variants: Vec<PathBuf> = [strip_prefix(name), strip_prefix(&decoded)].into_iter().flatten().collect();
    variants.insert(0, decoded);
    variants.dedup();
    variants.retain(|variant| variant != name);
    variants
}

fn list_components(directory: &Path) -> Vec<String> {
    let names = directory.components().filter(|component| matches!(component, Component::Normal(_)));
    names.map(|name| casefold_name(name.as_os_str())).collect()
}

/// The properties by which directories are matched.
#[derive(Debug, Default)]
pub(crate) struct DirectoryInfo {
    /// The case-folded components of its path.
    components: Vec<String>,
    /// The tokens of its path below the root that a sample and its label file have in common: `labels/cam_1` and
    /// `cam_1/JPEGImages` both have `cam`, `1`.
    pub identity_tokens: Vec<String>,
    pub splits: Splits,
    contains_masks: bool,
}

impl DirectoryInfo {
    pub fn new(path: &Path, root: &Path) -> Self {
        let relative = path.strip_prefix(root).unwrap_or(path);
        let relative_components = list_components(relative);
        let words =
            relative_components.iter().flat_map(|name| name.split(|character: char| !character.is_alphanumeric()));
        let canonicalize_word = |word: &str| match Splits::from_name(word).join_names() {
            split if split.is_empty() => word.to_string(),
            split => split + word.trim_matches(char::is_alphabetic),
        };
        let words =
            words.filter(|word| !word.is_empty() && !CONTENT_TYPE_TOKENS.iter().any(|token| word.contains(token)));
        Self {
            components: list_components(path),
            identity_tokens: words.map(canonicalize_word).collect(),
            splits: Splits::from_path(relative),
            contains_masks: relative_components
                .last()
                .is_some_and(|name| MASK_TOKENS.iter().any(|word| name.contains(word))),
        }
    }
}

pub(crate) struct Candidate<'a> {
    pub path: &'a Path,
    pub directory: &'a DirectoryInfo,
    /// The number of trailing directory names that it shares with the name in the label.
    pub shared_suffix_length: usize,
    /// Whether files in other directories, or with other extensions, have the same key.
    pub has_duplicate_name: bool,
}

impl Candidate<'_> {
    pub fn is_mask(&self) -> bool {
        self.directory.contains_masks && lowercase_extension(self.path) == "png"
    }
}

#[derive(Default)]
pub(crate) struct FileIndex {
    directories: Vec<DirectoryInfo>,
    /// Each path, with the index of its directory in `directories`.
    files: Vec<(PathBuf, usize)>,
    by_key: HashMap<String, Vec<usize>>,
    /// Every trailing part of a directory's path, joined with slashes.
    suffixes: HashSet<String>,
    /// For keys that many directories share, such as a video's frames: by `suffix/key`, and by `identity/key`.
    by_suffix: HashMap<String, Vec<usize>>,
    by_identity: HashMap<String, Vec<usize>>,
}

fn list_suffixes(components: &[String]) -> impl Iterator<Item = String> {
    (0..components.len()).map(|start| components[start..].join("/"))
}

impl FileIndex {
    /// Indexes the media files among `files`, which are under `root`.
    pub fn new(media: Media, root: &Path, files: &[PathBuf]) -> Self {
        let mut index = Self::default();
        let mut directory_indices: HashMap<&OsStr, usize> = HashMap::new();
        for path in files.iter().filter(|path| (media.is_media)(path)) {
            let directory_index = *directory_indices.entry(parent_directory(path).as_os_str()).or_insert_with(|| {
                let directory = DirectoryInfo::new(parent_directory(path), root);
                index.suffixes.extend(list_suffixes(&directory.components));
                index.directories.push(directory);
                index.directories.len() - 1
            });
            index
                .by_key
                .entry(casefold_name(path.file_stem().unwrap_or_default()))
                .or_default()
                .push(index.files.len());
            index.files.push((path.clone(), directory_index));
        }
        for (key, file_indices) in index.by_key.iter().filter(|(_, files)| files.len() > MAX_LINEAR_SEARCH) {
            for &file_index in file_indices {
                let DirectoryInfo { components, identity_tokens: identity, .. } =
                    &index.directories[index.files[file_index].1];
                for suffix in list_suffixes(components) {
                    index.by_suffix.entry(format!("{suffix}/{key}")).or_default().push(file_index);
                }
                index.by_identity.entry(format!("{}/{key}", identity.join("/"))).or_default().push(file_index);
            }
        }
        index
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    /// Returns the best matches for `name`, for a label in `label_directory` that assigns its sample to `splits`.
    ///
    /// If the directory in `name` exists here, only files in it match: `cam1/0.png` never means `cam2/0.png`.
    pub fn find_candidates(
        &self,
        media: Media,
        name: &Path,
        label_directory: &DirectoryInfo,
        splits: Splits,
    ) -> Vec<Candidate<'_>> {
        let key = get_file_key(name, media.is_media);
        let Some(mut file_indices) = self.by_key.get(&key) else { return Vec::new() };
        let has_duplicate_name = file_indices.len() > 1;
        let declared_components = list_components(parent_directory(name));
        let declared_components =
            &declared_components[declared_components.len().saturating_sub(checkrail_findings::MAX_DIRECTORY_DEPTH)..];
        let unmatched_count =
            list_suffixes(declared_components).take_while(|suffix| !self.suffixes.contains(suffix)).count();
        let suffix = &declared_components[unmatched_count..];
        if file_indices.len() > MAX_LINEAR_SEARCH {
            let by_suffix = self.by_suffix.get(&format!("{}/{key}", suffix.join("/")));
            if by_suffix.is_none() && !suffix.is_empty() {
                return Vec::new();
            }
            let by_identity = self.by_identity.get(&format!("{}/{key}", label_directory.identity_tokens.join("/")));
            let by_identity = by_identity.filter(|_| by_suffix.is_none_or(|files| files.len() > MAX_LINEAR_SEARCH));
            file_indices = by_identity.or(by_suffix).unwrap_or(file_indices);
        }
        let candidates = file_indices.iter().take(MAX_RANKED_COUNT).map(|&index| {
            let (path, directory_index) = &self.files[index];
            Candidate {
                path,
                directory: &self.directories[*directory_index],
                shared_suffix_length: suffix.len(),
                has_duplicate_name,
            }
        });
        let mut candidates: Vec<_> = candidates.filter(|file| file.directory.components.ends_with(suffix)).collect();
        let rank = |file: &Candidate| {
            let identity = &file.directory.identity_tokens;
            let file_extension = lowercase_extension(file.path);
            (
                file.directory.components == label_directory.components,
                !file.is_mask(),
                file.directory.splits == splits,
                identity.iter().filter(|word| label_directory.identity_tokens.contains(word)).count(),
                *identity == label_directory.identity_tokens,
                file_extension == lowercase_extension(name),
                media.preferred_extensions.iter().rev().position(|preferred| *preferred == file_extension),
                file.path.file_stem() == if (media.is_media)(name) { name.file_stem() } else { name.file_name() },
            )
        };
        if candidates.len() > 1 && file_indices.len() <= MAX_RANKED_COUNT {
            let best_rank = candidates.iter().map(rank).max();
            candidates.retain(|file| Some(rank(file)) == best_rank);
        }
        candidates
    }
}
