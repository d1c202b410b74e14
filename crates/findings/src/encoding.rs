//! Reading a data set's text files in the encoding that the `encoding` setting names.

use std::borrow::Cow;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::{Code, Finding, Result};

/// A text encoding, by its WHATWG label. A byte order mark overrides it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Encoding(&'static encoding_rs::Encoding);

impl Default for Encoding {
    fn default() -> Self {
        Self(encoding_rs::UTF_8)
    }
}

impl TryFrom<String> for Encoding {
    type Error = &'static str;

    fn try_from(label: String) -> std::result::Result<Self, Self::Error> {
        let encoding = encoding_rs::Encoding::for_label_no_replacement(label.as_bytes());
        encoding.map(Self).ok_or("give a name such as utf-8, gbk, shift_jis, euc-kr, windows-1252 or utf-16le")
    }
}

impl From<Encoding> for String {
    fn from(Encoding(encoding): Encoding) -> Self {
        encoding.name().to_lowercase()
    }
}

/// The text of a file whose role is not known yet.
pub struct DecodedText {
    /// With line feeds as its only line ends, and U+FFFD for invalid bytes.
    pub text: String,
    /// The error to report if the text is used although it has invalid bytes.
    pub error: Option<Finding>,
}

impl Encoding {
    /// Decodes the first `max_bytes` of the file at `path`.
    pub fn decode_file(self, path: &Path, max_bytes: u64) -> Result<DecodedText> {
        let mut bytes = Vec::new();
        let result = File::open(path).and_then(|file| file.take(max_bytes).read_to_end(&mut bytes));
        result.map_err(|cause| Finding::cannot_read(path, cause))?;
        let (decoded, encoding, is_malformed) = self.0.decode(&bytes);
        let mut text = match decoded {
            Cow::Owned(text) => text,
            // The buffer is reused, since a label file can have gigabytes.
            Cow::Borrowed(text) => {
                bytes.drain(..bytes.len() - text.len());
                String::from_utf8(bytes).unwrap_or_default()
            }
        };
        if text.contains('\r') {
            text = text.replace("\r\n", "\n").replace('\r', "\n");
        }
        // NUL is valid UTF-8, but it is what UTF-16 without a byte order mark looks like.
        let invalid_offset = if is_malformed { text.find(char::REPLACEMENT_CHARACTER) } else { text.find('\0') };
        let error = invalid_offset.map(|offset| {
            let hint = "save it as UTF-8, or name the encoding of the data's text files, as in --set encoding=gbk \
                        (or shift_jis, euc-kr, windows-1252, utf-16le)";
            Finding::error(Code::BadEncoding, format!("this text is not valid {}", encoding.name()))
                .file(path)
                .place(format!("line {}", text[..offset].matches('\n').count() + 1))
                .hint(hint)
        });
        Ok(DecodedText { text, error })
    }

    /// Returns the whole text of the file at `path`, or an error if it is not valid in this encoding.
    pub fn read_file(self, path: &Path) -> Result<String> {
        let DecodedText { text, error } = self.decode_file(path, u64::MAX)?;
        error.map_or(Ok(text), Err)
    }
}
