//! Where and how checkrail stores its own files: the cache, and the files of a run directory.

use std::env;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use crate::{Finding, Result};

/// Returns the directory for what checkrail can download or compute again.
pub fn get_cache_directory() -> PathBuf {
    env::var_os("CHECKRAIL_CACHE")
        .map_or_else(|| dirs::cache_dir().unwrap_or_default().join("checkrail"), PathBuf::from)
}

/// Flushes `file` to its storage device.
pub fn sync_file(file: &File) -> io::Result<()> {
    let result = file.sync_all();
    // On macOS that is `F_FULLFSYNC`, which network shares refuse. They accept a plain `fsync`.
    #[cfg(unix)]
    if let Err(cause) = &result {
        use rustix::io::Errno;
        let refusals = [Errno::NOTSUP, Errno::OPNOTSUPP, Errno::INVAL, Errno::NOTTY];
        if Errno::from_io_error(cause).is_some_and(|errno| refusals.contains(&errno)) {
            return Ok(rustix::fs::fsync(file)?);
        }
    }
    result
}

/// Calls `write` on `PATH.partial`, and renames that to `path` once it is on disk. Both names must belong to checkrail;
/// a path that the user chose goes through [`OutputWriter`](crate::OutputWriter).
pub fn write_atomically(path: &Path, write: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
    let partial_path = path.with_added_extension("partial");
    let result = File::create(&partial_path).and_then(|mut file| write(&mut file).and_then(|()| sync_file(&file)));
    result.and_then(|()| fs::rename(&partial_path, path)).map_err(|cause| {
        let _ = fs::remove_file(&partial_path);
        Finding::cannot_write(path, cause)
    })
}
