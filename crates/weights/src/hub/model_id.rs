//! The name of a hub model: `owner/model` or `owner/model@revision`.

use std::fmt;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const DEFAULT_REVISION: &str = "main";
/// Every character that RFC 3986 does not list as unreserved.
const SEGMENT_ESCAPES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
const PATH_ESCAPES: &AsciiSet = &SEGMENT_ESCAPES.remove(b'/');

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelId {
    repository: String,
    revision: String,
}

/// Whether joining `path` to a directory stays within that directory on every platform.
pub(super) fn is_relative_path(path: &str) -> bool {
    path.split('/').all(|segment| !matches!(segment, "" | "." | "..") && !segment.contains(['\\', ':', '\0']))
}

/// Whether `text` is a full SHA-1 or SHA-256 commit hash.
pub(super) fn is_commit_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

fn is_valid_name(name: &str) -> bool {
    name.starts_with(|character: char| character.is_ascii_alphanumeric())
        && name.chars().all(|character| character.is_ascii_alphanumeric() || "-_.".contains(character))
}

impl ModelId {
    /// Returns `None` unless `text` has the form `owner/model` or `owner/model@revision`.
    pub fn parse(text: &str) -> Option<Self> {
        let (repository, revision) = text.split_once('@').unwrap_or((text, DEFAULT_REVISION));
        let (owner, model) = repository.split_once('/')?;
        let is_valid = is_valid_name(owner) && is_valid_name(model) && is_relative_path(revision);
        is_valid.then(|| Self { repository: repository.into(), revision: revision.into() })
    }

    /// `owner/model`
    pub fn repository(&self) -> &str {
        &self.repository
    }

    pub(super) fn revision(&self) -> &str {
        &self.revision
    }

    /// Whether the revision is a commit hash, whose files never change.
    pub(super) fn is_pinned(&self) -> bool {
        is_commit_hash(&self.revision)
    }

    pub(super) fn get_file_url(&self, endpoint: &str, file_name: &str) -> String {
        let revision = utf8_percent_encode(&self.revision, SEGMENT_ESCAPES);
        let file_name = utf8_percent_encode(file_name, PATH_ESCAPES);
        format!("{endpoint}/{}/resolve/{revision}/{file_name}", self.repository)
    }
}

impl fmt::Display for ModelId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.revision.as_str() {
            DEFAULT_REVISION => formatter.write_str(&self.repository),
            revision => write!(formatter, "{}@{revision}", self.repository),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn url_escapes_revision_and_file_name() {
        let model = ModelId::parse("owner/model.v1@refs/pr/1").unwrap();
        assert_eq!(
            model.get_file_url("http://host", "onnx/a b.json"),
            "http://host/owner/model.v1/resolve/refs%2Fpr%2F1/onnx/a%20b.json"
        );
    }

    #[test]
    fn paths_are_not_model_ids() {
        for text in ["model", "./model", "../model", "a/b/c", "/a/b", "a/b@", "a/b@../c", "a/b@/c"] {
            assert_eq!(ModelId::parse(text), None, "{text}");
        }
    }
}
