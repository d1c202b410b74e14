//! Reads the metadata of a detection checkpoint.

use checkrail_findings::{Code, Finding, Result};
use checkrail_weights::{TaskMetadata, WeightFile};

use crate::settings::Settings;

/// Everything that is needed to build the model of a checkpoint.
pub struct ModelDescription {
    pub settings: Settings,
    pub classes: Vec<String>,
}

/// Returns the validated settings and the classes of the checkpoint `file`.
pub fn read_model_description(file: &WeightFile) -> Result<ModelDescription> {
    let TaskMetadata::Detect { classes } = &file.get_metadata()?.task else {
        let finding = Finding::error(Code::WeightsMismatch, "this file holds a voice, not a detector");
        return Err(finding.file(&file.path).hint("`checkrail speak` uses a voice"));
    };
    let settings: Settings = file.parse_settings()?;
    settings.check().map_err(|finding| Finding { code: Code::BadWeights, ..finding.file(&file.path) })?;
    Ok(ModelDescription { settings, classes: classes.clone() })
}
