//! The cache layout of `huggingface_hub`. Within `models--OWNER--MODEL`:
//!
//! - `blobs/ETAG` holds the content of a file.
//! - `snapshots/COMMIT/FILE` is a relative symbolic link to a blob.
//! - `refs/REVISION` holds the commit hash of a branch or tag.
//! - `.no_exist/COMMIT/FILE` records that a commit has no such file.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use checkrail_findings::{Finding, Result, write_stderr};
use tempfile::NamedTempFile;

use super::model_id::{ModelId, is_commit_hash, is_relative_path};

#[derive(Clone)]
pub enum CacheEntry {
    Present(PathBuf),
    /// The hub reported that the commit has no such file.
    Missing,
}

impl CacheEntry {
    pub fn into_path(self) -> Option<PathBuf> {
        match self {
            Self::Present(path) => Some(path),
            Self::Missing => None,
        }
    }
}

/// The response headers that identify a file's content. Both are safe to use as file names.
pub struct FileVersion<'a> {
    commit: &'a str,
    etag: &'a str,
}

impl<'a> FileVersion<'a> {
    pub fn new(commit: Option<&'a str>, etag: Option<&'a str>) -> Option<Self> {
        let commit = commit.filter(|commit| is_commit_hash(commit))?;
        let etag = etag?.trim_start_matches("W/").trim_matches('"');
        (is_relative_path(etag) && !etag.contains('/')).then_some(Self { commit, etag })
    }
}

pub struct RepositoryCache {
    directory: PathBuf,
    lock_directory: PathBuf,
    model: ModelId,
}

fn create_parent_directory(path: &Path) -> io::Result<&Path> {
    let directory = path.parent().unwrap_or(Path::new(""));
    fs::create_dir_all(directory).map(|()| directory)
}

/// Creates a file that can be renamed to `destination`. It has the default permissions, since a cache may be shared.
pub fn create_temporary_file(destination: &Path) -> Result<NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    create_parent_directory(destination)
        .and_then(|directory| builder.suffix(".incomplete").make_in(directory, |path| File::create_new(path)))
        .map_err(|cause| {
            Finding::cannot_write(destination, cause)
                .hint("set HF_HUB_CACHE and CHECKRAIL_CACHE to writable directories")
        })
}

/// Links `snapshot_path` to its blob, or copies the blob on a file system without symbolic links.
fn link_blob(blob_path: &Path, snapshot_path: &Path, link_target: &Path) -> io::Result<()> {
    #[cfg(unix)]
    use std::os::unix::fs::symlink;
    #[cfg(windows)]
    use std::os::windows::fs::symlink_file as symlink;

    let directory = create_parent_directory(snapshot_path)?;
    let create_entry = |path: &Path| symlink(link_target, path).or_else(|_| fs::copy(blob_path, path).map(drop));
    Ok(tempfile::Builder::new().make_in(directory, create_entry)?.persist(snapshot_path)?)
}

impl RepositoryCache {
    pub fn new(cache_directory: &Path, model: &ModelId) -> Self {
        let name = format!("models--{}", model.repository().replace('/', "--"));
        Self {
            directory: cache_directory.join(&name),
            lock_directory: cache_directory.join(".locks").join(name),
            model: model.clone(),
        }
    }

    fn get_ref_path(&self) -> PathBuf {
        self.directory.join("refs").join(self.model.revision())
    }

    fn get_snapshot_path(&self, commit: &str, file_name: &str) -> PathBuf {
        self.directory.join("snapshots").join(commit).join(file_name)
    }

    fn get_missing_marker_path(&self, commit: &str, file_name: &str) -> PathBuf {
        self.directory.join(".no_exist").join(commit).join(file_name)
    }

    /// Returns the commit that the model's revision last resolved to.
    fn read_commit(&self) -> Option<String> {
        if self.model.is_pinned() {
            return Some(self.model.revision().into());
        }
        let text = fs::read_to_string(self.get_ref_path()).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_commit_hash(commit))
    }

    fn write_commit(&self, commit: &str) -> Result<()> {
        if self.model.is_pinned() || self.read_commit().as_deref() == Some(commit) {
            return Ok(());
        }
        let path = self.get_ref_path();
        let mut file = create_temporary_file(&path)?;
        file.write_all(commit.as_bytes())
            .and_then(|()| Ok(file.persist(&path).map(drop)?))
            .map_err(|cause| Finding::cannot_write(&path, cause))
    }

    /// Returns `None` if the cache has no record of `file_name` at the model's revision.
    pub fn find_file(&self, file_name: &str) -> Option<CacheEntry> {
        let commit = self.read_commit()?;
        let snapshot_path = self.get_snapshot_path(&commit, file_name);
        if snapshot_path.is_file() {
            return Some(CacheEntry::Present(snapshot_path));
        }
        self.get_missing_marker_path(&commit, file_name).is_file().then_some(CacheEntry::Missing)
    }

    /// The record only saves a later request, so a read-only cache is not an error.
    pub fn record_missing_file(&self, commit: &str, file_name: &str) {
        let path = self.get_missing_marker_path(commit, file_name);
        if is_commit_hash(commit) && create_parent_directory(&path).and_then(|_| File::create(&path)).is_ok() {
            let _ = self.write_commit(commit);
        }
    }

    /// Takes the lock that `huggingface_hub` holds while it downloads a blob. Blobs are renamed into the cache, so on
    /// a file system without locks the only cost is a duplicate download.
    fn lock_blob(&self, etag: &str) -> Option<File> {
        let path = self.lock_directory.join(format!("{etag}.lock"));
        let file = create_parent_directory(&path).and_then(|_| File::create(&path)).ok()?;
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            write_stderr(format_args!("waiting for another process that is downloading {}", self.model));
            file.lock().ok()?;
        }
        Some(file)
    }

    /// Returns the snapshot path of `file_name`. `download_to` is called with the blob's path if that is not cached.
    pub fn insert_file(
        &self,
        version: &FileVersion,
        file_name: &str,
        download_to: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let snapshot_path = self.get_snapshot_path(version.commit, file_name);
        if snapshot_path.is_file() {
            // A read-only cache still serves the file.
            let _ = self.write_commit(version.commit);
            return Ok(snapshot_path);
        }
        let _lock = self.lock_blob(version.etag);
        let blob_path = self.directory.join("blobs").join(version.etag);
        if !blob_path.is_file() {
            download_to(&blob_path)?;
        }
        let link_target = format!("{}../blobs/{}", "../".repeat(file_name.split('/').count()), version.etag);
        link_blob(&blob_path, &snapshot_path, Path::new(&link_target))
            .map_err(|cause| Finding::cannot_write(&snapshot_path, cause))?;
        self.write_commit(version.commit).map(|()| snapshot_path)
    }
}
