//! Listing the files under a user's directory.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::path::{Path, PathBuf};

use crate::{Finding, Level};

pub const MAX_DIRECTORY_DEPTH: usize = 32;
pub const UNREAD_MASK_REASON: &str = "class masks, which only a model that segments reads";
/// The number of symbolic links that may lead into one directory. The folds of a cross-validation need several.
const MAX_VISIT_COUNT: usize = 16;

/// Returns an empty string if `path` has no extension.
pub fn lowercase_extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

pub fn lowercase_file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
}

pub fn parent_directory(path: &Path) -> &Path {
    path.parent().unwrap_or(Path::new(""))
}

/// A file or a whole directory that a scan omits, because it is never data.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PrunedPath {
    pub path: PathBuf,
    pub reason: &'static str,
}

/// The result of a directory traversal.
#[derive(Debug, Default)]
pub struct DirectoryScan {
    /// Sorted by their bytes.
    pub files: Vec<PathBuf>,
    /// Sorted by path.
    pub pruned: Vec<PrunedPath>,
    /// One for each path that could not be read.
    pub errors: Vec<Finding>,
}

struct PendingDirectory {
    path: PathBuf,
    /// With links resolved.
    real_path: PathBuf,
    depth: usize,
    /// The number of symbolic links in `path`, below the root.
    link_count: usize,
}

fn get_prune_reason(directory: &Path) -> Option<&'static str> {
    match &*lowercase_file_name(directory) {
        "__macosx" => Some("macOS archive metadata"),
        "segmentationclass" | "segmentationclassaug" => Some(UNREAD_MASK_REASON),
        "segmentationobject" => Some("instance masks, which are read with Pascal VOC labels or without other labels"),
        _ if ["metrics.jsonl", "config.toml"].iter().all(|name| directory.join(name).exists()) => {
            Some("a run directory")
        }
        _ => None,
    }
}

impl DirectoryScan {
    /// Lists `root` down to `max_depth` directories below it, and stops early once it has `max_file_count` files.
    pub fn new(root: &Path, max_depth: usize, max_file_count: usize) -> Self {
        let mut scan = Self::default();
        let real_path = Path::new(".").join(root).canonicalize().unwrap_or_default();
        let mut queue = VecDeque::from([PendingDirectory { path: root.into(), real_path, depth: 0, link_count: 0 }]);
        let mut visit_counts: HashMap<PathBuf, usize> = HashMap::new();
        while let Some(directory) = queue.pop_front().filter(|_| scan.files.len() < max_file_count) {
            let visit_count = visit_counts.entry(directory.real_path.clone()).or_default();
            *visit_count += 1;
            let max_visit_count = if directory.link_count > 1 { 1 } else { MAX_VISIT_COUNT };
            if directory.link_count > 0 && *visit_count > max_visit_count {
                let reason = "a link to a directory that is listed already";
                scan.pruned.push(PrunedPath { path: directory.path, reason });
            } else if directory.depth > MAX_DIRECTORY_DEPTH {
                scan.add_error(&directory.path, format!("it is more than {MAX_DIRECTORY_DEPTH} directories deep"));
            } else if let Err(cause) = scan.list_directory(&directory, max_depth, max_file_count, &mut queue) {
                scan.add_error(&directory.path, cause);
            }
        }
        scan.files.sort_unstable_by(|first, second| first.as_os_str().cmp(second.as_os_str()));
        scan.pruned.sort_unstable();
        scan
    }

    /// Lists everything under `root`.
    pub fn recursive(root: &Path) -> Self {
        Self::new(root, usize::MAX, usize::MAX)
    }

    /// Lists the files that are directly in `directory`.
    pub fn non_recursive(directory: &Path) -> Self {
        Self::new(directory, 0, usize::MAX)
    }

    fn add_error(&mut self, path: &Path, cause: impl std::fmt::Display) {
        self.errors.push(Finding::cannot_read(path, cause).with_level(Level::Skipped));
    }

    /// Real subdirectories go to the front of `queue` and links to its back, so a directory is first visited by its real path.
    fn list_directory(
        &mut self,
        directory: &PendingDirectory,
        max_depth: usize,
        max_file_count: usize,
        queue: &mut VecDeque<PendingDirectory>,
    ) -> io::Result<()> {
        let mut subdirectories = Vec::new();
        for entry in Path::new(".").join(&directory.path).read_dir()?.take(max_file_count) {
            let entry = entry?;
            let name = entry.file_name();
            let path = directory.path.join(&name);
            if name.as_encoded_bytes().starts_with(b".") {
                self.pruned.push(PrunedPath { path, reason: "hidden" });
                continue;
            }
            let entry_type = entry.file_type()?;
            let is_link = entry_type.is_symlink();
            match if is_link { path.metadata().map(|metadata| metadata.file_type()) } else { Ok(entry_type) } {
                Err(cause) => self.add_error(&path, cause),
                Ok(target_type) if target_type.is_file() => self.files.push(path),
                Ok(target_type) if !target_type.is_dir() => {
                    self.pruned.push(PrunedPath { path, reason: "not a regular file" })
                }
                Ok(_) if directory.depth >= max_depth => {}
                Ok(_) => {
                    let real_path = if is_link { path.canonicalize()? } else { directory.real_path.join(&name) };
                    let is_cycle = is_link && directory.real_path.starts_with(&real_path);
                    let link_count = directory.link_count + usize::from(is_link);
                    match get_prune_reason(&path).or(is_cycle.then_some("a link to a parent directory")) {
                        Some(reason) => self.pruned.push(PrunedPath { path, reason }),
                        None => subdirectories.push(PendingDirectory {
                            path,
                            real_path,
                            depth: directory.depth + 1,
                            link_count,
                        }),
                    }
                }
            }
        }
        subdirectories.sort_unstable_by(|first, second| first.path.cmp(&second.path));
        for subdirectory in subdirectories {
            if subdirectory.link_count > directory.link_count {
                queue.push_back(subdirectory);
            } else {
                queue.push_front(subdirectory);
            }
        }
        Ok(())
    }
}
