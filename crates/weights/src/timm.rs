//! The `config.json` that timm publishes with a model's weights.

use std::fs;
use std::path::{Path, PathBuf};

use checkrail_engine::Normalization;
use checkrail_findings::{Code, Finding, Result};
use serde::Deserialize;
use serde_json::Value;

#[derive(Clone, Debug)]
pub struct TimmConfig {
    pub path: PathBuf,
    /// timm's name for the model, such as `resnet18`.
    pub architecture: String,
    /// `None` if the config has neither `mean` nor `std`.
    pub normalization: Option<Normalization>,
}

#[derive(Deserialize)]
struct Preprocessing {
    mean: Option<[f32; 3]>,
    std: Option<[f32; 3]>,
}

impl TimmConfig {
    pub const FILE_NAME: &str = "config.json";

    /// Returns `None` for valid JSON that is not a timm config.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        let describe_error = |cause: &dyn std::fmt::Display| {
            Finding::error(Code::BadWeights, format!("cannot parse the model's config: {cause}"))
                .file(path)
                .hint("download the file again, or remove it and set `mean` and `deviation`")
        };
        let bytes = fs::read(path).map_err(|cause| Finding::cannot_read(path, cause))?;
        let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        let config: Value = serde_json::from_slice(json).map_err(|cause| describe_error(&cause))?;
        let Some(architecture) = config["architecture"].as_str() else { return Ok(None) };
        // Before timm 0.8, the preprocessing was at the top level.
        let preprocessing = Preprocessing::deserialize(config.get("pretrained_cfg").unwrap_or(&config))
            .map_err(|cause| describe_error(&format_args!("`mean` and `std` must hold 3 numbers each: {cause}")))?;
        let normalization = match (preprocessing.mean, preprocessing.std) {
            (Some(mean), Some(deviation)) => Some(Normalization { mean, deviation }),
            (None, None) => None,
            _ => return Err(describe_error(&"it has only one of `mean` and `std`")),
        };
        Ok(Some(Self { path: path.into(), architecture: architecture.into(), normalization }))
    }
}
