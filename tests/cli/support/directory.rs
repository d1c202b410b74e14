//! The temporary working directory of a test.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

/// Commands run in this directory, and every `name` is relative to it. It is deleted on drop.
pub struct TestDirectory(tempfile::TempDir);

impl TestDirectory {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// Returns a directory with a copy of `tests/fixtures/FIXTURE_NAME`.
    pub fn from_fixture(fixture_name: &str) -> Self {
        let test_dir = Self::new();
        let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(fixture_name);
        for directory in ["", "data", "run"] {
            let entries = fixture.join(directory).read_dir().unwrap().map(Result::unwrap);
            for entry in entries.filter(|entry| entry.path().is_file()) {
                let name = format!("./{directory}/{}", entry.file_name().display());
                fs::copy(entry.path(), test_dir.create_parent_directories(&name)).unwrap();
            }
        }
        test_dir
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join("project").join(name)
    }

    /// Creates the parent directories of `name`, and returns its path.
    pub fn create_parent_directories(&self, name: &str) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.create_parent_directories(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn read_text(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn read_json(&self, name: &str) -> Value {
        serde_json::from_slice(&self.read(name)).unwrap()
    }

    /// Deletes the file or directory `name`.
    pub fn remove(&self, name: &str) {
        let path = self.path(name);
        if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }.unwrap();
    }
}
