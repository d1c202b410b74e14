//! Path normalization, so that a path from a label equals the path of the same file in a directory scan.

use std::path::{Component, Path, PathBuf};

/// Removes `.` and `name/..` without consulting the file system.
fn normalize_lexically(path: &Path) -> PathBuf {
    let mut normalized = PathBuf::new();
    for component in path.components() {
        match component {
            Component::CurDir => {}
            Component::ParentDir if normalized.file_name().is_some() => drop(normalized.pop()),
            other => normalized.push(other),
        }
    }
    normalized
}

/// Normalizes paths to the form that a scan of `root` returns.
pub struct PathNormalizer {
    root: PathBuf,
    working_directory: PathBuf,
    absolute_root: PathBuf,
    /// `absolute_root` with its symbolic links resolved.
    canonical_root: PathBuf,
}

impl PathNormalizer {
    pub fn new(root: &Path) -> Self {
        let working_directory = std::env::current_dir().unwrap_or_default();
        let absolute = working_directory.join(root);
        let absolute_root = normalize_lexically(&absolute);
        let canonical_root = absolute.canonicalize().unwrap_or(absolute);
        Self { root: root.into(), working_directory, absolute_root, canonical_root }
    }

    /// Returns the existing `path` as `root/...` if it is under the root, and otherwise without `.` and `..` inside.
    pub fn normalize_path(&self, path: &Path) -> PathBuf {
        let join_root =
            |relative: &Path| self.root.join(PathBuf::from_iter(relative.components())).components().as_path().into();
        let is_normalized =
            |relative: &&Path| relative.components().all(|component| matches!(component, Component::Normal(_)));
        if let Some(relative) = path.strip_prefix(&self.root).ok().filter(is_normalized) {
            return join_root(relative);
        }
        let mut normalized = normalize_lexically(path);
        // After a symbolic link, `..` differs from the lexical parent.
        if path.components().any(|component| component == Component::ParentDir)
            && let Ok(real_path) = path.canonicalize()
            && Path::new(".").join(&normalized).canonicalize().ok().as_ref() != Some(&real_path)
        {
            normalized = real_path;
        }
        let absolute = normalize_lexically(&self.working_directory.join(&normalized));
        [&self.absolute_root, &self.canonical_root]
            .iter()
            .find_map(|root| absolute.strip_prefix(root).ok())
            .map_or(normalized, join_root)
    }
}
