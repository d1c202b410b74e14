//! Reading the metadata of a voice checkpoint.

use checkrail_findings::{Code, Finding, Result};
use checkrail_weights::{TaskMetadata, WeightFile};

use crate::settings::{Settings, Stage};
use crate::text::Vocabulary;

pub struct CheckpointInfo {
    /// The settings of the run that wrote the checkpoint.
    pub settings: Settings,
    pub vocabulary: Vocabulary,
    /// The networks that have been trained.
    pub trained_stage: Stage,
}

impl CheckpointInfo {
    /// Fails if `file` is not a voice checkpoint, or if its settings are invalid.
    pub fn parse(file: &WeightFile) -> Result<Self> {
        let TaskMetadata::Voice { trained_stage, .. } = file.get_metadata()?.task else {
            let finding = Finding::error(Code::WeightsMismatch, "this file holds a detector, not a voice");
            return Err(finding.file(&file.path).hint("`checkrail predict` uses a detector"));
        };
        let settings: Settings = file.parse_settings()?;
        let vocabulary =
            settings.check().and_then(|()| Vocabulary::parse(settings.vocab.as_deref().unwrap_or_default()));
        let vocabulary =
            vocabulary.map_err(|finding| Finding { code: Code::BadWeights, ..finding.file(&file.path) })?;
        Ok(Self { vocabulary: vocabulary.with_phonemes(settings.has_phonemes()), settings, trained_stage })
    }
}
