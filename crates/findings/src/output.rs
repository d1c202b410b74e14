//! The writer of every file whose path the user chose.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use file_id::{FileId, get_file_id};
use tempfile::NamedTempFile;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use crate::output_log::OutputLog;
use crate::{Code, Finding, Result, get_cache_directory, sync_file};

/// Writes a command's outputs, each atomically. Threads may share it.
///
/// An existing file is replaced only if it holds exactly the bytes that checkrail last wrote there, or if `overwrite`
/// is set. An input is never replaced, even through a link.
#[derive(Debug)]
pub struct OutputWriter {
    overwrite: bool,
    input_ids: HashSet<FileId>,
    log_directory: PathBuf,
    /// By the canonical path of the output directory.
    logs: Mutex<HashMap<PathBuf, OutputLog>>,
}

/// Returns the directory that holds `path`, which is `.` for a bare file name.
fn get_parent_directory(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Returns whether `path` is a device or a pipe, which is written to but never replaced.
pub fn is_stream(path: &Path) -> bool {
    path.metadata().is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir())
}

fn hash_file(path: &Path) -> io::Result<u128> {
    let mut hasher = Xxh3::new();
    io::copy(&mut File::open(path)?, &mut hasher)?;
    Ok(hasher.digest128())
}

/// Creates a file with a new, random name beside `path`.
fn create_temporary_file(path: &Path) -> io::Result<NamedTempFile> {
    tempfile::Builder::new()
        .prefix(".checkrail-")
        .make_in(get_parent_directory(path), |temporary_path| File::create_new(temporary_path))
}

/// A link at `path` is replaced, and what it points to stays as it is.
fn persist_file(temporary_file: NamedTempFile, path: &Path) -> io::Result<()> {
    sync_file(temporary_file.as_file())?;
    Ok(temporary_file.persist(path).map(drop)?)
}

fn replace_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut temporary_file = create_temporary_file(path)?;
    temporary_file.as_file_mut().write_all(bytes)?;
    persist_file(temporary_file, path)
}

/// An output that another program writes. It is deleted unless it is committed.
pub struct PendingFile {
    temporary_file: NamedTempFile,
    target_path: PathBuf,
}

impl PendingFile {
    pub fn get_temporary_path(&self) -> &Path {
        self.temporary_file.path()
    }
}

impl OutputWriter {
    pub fn new(overwrite: bool) -> Self {
        let log_directory = get_cache_directory().join(".outputs");
        Self { overwrite, input_ids: HashSet::new(), log_directory, logs: Mutex::default() }
    }

    /// Protects the file at `path`, which the command reads. A path that does not exist is ignored.
    pub fn add_input(&mut self, path: &Path) {
        self.input_ids.extend(get_file_id(path));
    }

    /// Calls [`add_input`](Self::add_input) for each of `paths`.
    pub fn add_inputs(&mut self, paths: impl IntoIterator<Item = impl AsRef<Path>>) {
        paths.into_iter().for_each(|path| self.add_input(path.as_ref()));
    }

    /// Creates an output directory and its parents.
    pub fn create_directory(&self, path: &Path) -> Result<()> {
        fs::create_dir_all(path).map_err(|cause| Finding::cannot_write(path, cause))
    }

    /// Fails if [`write_file`](Self::write_file) would refuse `path`, or if its directory does not exist.
    pub fn check_target(&self, path: &Path) -> Result<()> {
        match path.symlink_metadata() {
            Ok(_) => {}
            Err(cause) if cause.kind() == io::ErrorKind::NotFound && get_parent_directory(path).is_dir() => {
                return Ok(());
            }
            Err(cause) => return Err(Finding::cannot_write(path, cause)),
        }
        let refuse = |message: &str, hint: &str| Err(Finding::error(Code::CannotWrite, message).file(path).hint(hint));
        if get_file_id(path).is_ok_and(|id| self.input_ids.contains(&id)) {
            return refuse("the output would replace an input of this command", "give another output path");
        }
        if path.is_dir() {
            return refuse("the output is a file, but this is a directory", "give another output path");
        }
        if self.overwrite || is_stream(path) {
            return Ok(());
        }
        let hint = "give another output path, or --overwrite (overwrite=True in Python) to replace it";
        match self.with_log(path, |log, file_name| log.get_content_hash(file_name)).flatten() {
            Some(recorded_hash) if hash_file(path).is_ok_and(|hash| hash == recorded_hash) => Ok(()),
            Some(_) => refuse("this file has changed since checkrail wrote it", hint),
            None => refuse("this file exists already, and checkrail has no record of writing it", hint),
        }
    }

    /// Writes `bytes` to `path`, if [`check_target`](Self::check_target) allows it.
    pub fn write_file(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        self.check_target(path)?;
        if is_stream(path) {
            return fs::write(path, bytes).map_err(|cause| Finding::cannot_write(path, cause));
        }
        replace_file(path, bytes).map_err(|cause| Finding::cannot_write(path, cause))?;
        let content_hash = xxh3_128(bytes);
        self.with_log(path, |log, file_name| log.set_content_hash(file_name, content_hash));
        Ok(())
    }

    /// Starts the output `path`, if [`check_target`](Self::check_target) allows it.
    pub fn begin_file(&self, path: &Path) -> Result<PendingFile> {
        self.check_target(path)?;
        let temporary_file = create_temporary_file(path).map_err(|cause| Finding::cannot_write(path, cause))?;
        Ok(PendingFile { temporary_file, target_path: path.into() })
    }

    /// Moves a complete output to its path.
    pub fn commit_file(&self, PendingFile { temporary_file, target_path }: PendingFile) -> Result<()> {
        self.check_target(&target_path)?;
        let result =
            hash_file(temporary_file.path()).and_then(|hash| persist_file(temporary_file, &target_path).map(|()| hash));
        let content_hash = result.map_err(|cause| Finding::cannot_write(&target_path, cause))?;
        self.with_log(&target_path, |log, file_name| log.set_content_hash(file_name, content_hash));
        Ok(())
    }

    pub fn may_overwrite(&self) -> bool {
        self.overwrite
    }

    /// Calls `action` with the log of `path`'s directory and with its file name. Returns `None` if either is missing.
    fn with_log<T>(&self, path: &Path, action: impl FnOnce(&mut OutputLog, &std::ffi::OsStr) -> T) -> Option<T> {
        let directory = get_parent_directory(path).canonicalize().ok()?;
        let mut logs = self.logs.lock().unwrap_or_else(PoisonError::into_inner);
        let log = logs.entry(directory).or_insert_with_key(|directory| OutputLog::load(&self.log_directory, directory));
        Some(action(log, path.file_name()?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_writer(root: &Path, overwrite: bool) -> OutputWriter {
        OutputWriter { log_directory: root.join("cache"), ..OutputWriter::new(overwrite) }
    }

    #[test]
    fn only_an_unchanged_output_is_replaced() {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join("a.txt");
        create_writer(root.path(), false).write_file(&path, b"first").unwrap();
        create_writer(root.path(), false).write_file(&path, b"second").unwrap();
        fs::write(&path, "edited").unwrap();
        let error = create_writer(root.path(), false).write_file(&path, b"third").unwrap_err();
        assert!(error.hint.contains("--overwrite"), "{error}");
        assert_eq!(fs::read(&path).unwrap(), b"edited");
        create_writer(root.path(), true).write_file(&path, b"third").unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"third");
        fs::remove_dir_all(root.path().join("cache")).unwrap();
        assert!(create_writer(root.path(), false).check_target(&path).unwrap_err().hint.contains("--overwrite"));
    }

    #[test]
    fn a_stale_or_truncated_log_is_compacted() {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join("a.txt");
        for version in 0..20 {
            create_writer(root.path(), false).write_file(&path, &[version]).unwrap();
        }
        let log_path = root.path().join("cache").read_dir().unwrap().next().unwrap().unwrap().path();
        assert!(fs::read_to_string(&log_path).unwrap().lines().count() <= 3);
        File::options().append(true).open(&log_path).unwrap().write_all(b"12ab").unwrap();
        for version in 20..22 {
            create_writer(root.path(), false).write_file(&path, &[version]).unwrap();
        }
    }

    #[cfg(unix)]
    #[test]
    fn an_input_is_refused_under_every_name() {
        use std::os::unix::fs::symlink;

        let root = tempfile::tempdir().unwrap();
        let input = root.path().join("input.txt");
        fs::write(&input, "input").unwrap();
        symlink(&input, root.path().join("soft.txt")).unwrap();
        fs::hard_link(&input, root.path().join("hard.txt")).unwrap();
        symlink(root.path(), root.path().join("linked")).unwrap();
        symlink(&input, root.path().join("other.txt.partial")).unwrap();
        let mut writer = create_writer(root.path(), true);
        writer.add_input(&input);
        for name in ["input.txt", "soft.txt", "hard.txt", "linked/input.txt"] {
            assert!(writer.write_file(&root.path().join(name), b"output").unwrap_err().message.contains("an input"));
        }
        writer.write_file(&root.path().join("other.txt"), b"output").unwrap();
        assert_eq!(fs::read(root.path().join("other.txt.partial")).unwrap(), b"input");
    }
}
