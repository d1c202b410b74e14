//! The language of a voice, which decides how its text is expanded.

use serde::{Deserialize, Serialize};

use super::expand_english;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Language {
    #[serde(rename = "en")]
    English,
    /// The text is spoken as it is written.
    #[default]
    #[serde(rename = "other")]
    Other,
}

impl Language {
    /// Returns the normalized `text` as it is spoken.
    pub fn expand_text(self, text: &str) -> String {
        match self {
            Self::English => expand_english(text),
            Self::Other => text.into(),
        }
    }
}
