//! The models of a voice.

mod config;
pub mod dctts;
mod padding;
pub mod parametric;

use checkrail_engine::{Params, Result};
pub use config::ModelConfig;
use dctts::DcTts;
use parametric::ParametricModel;

use crate::settings::Settings;
use crate::text::Vocabulary;

pub enum VoiceModel {
    DcTts(Box<DcTts>),
    Parametric(Box<ParametricModel>),
}

impl VoiceModel {
    /// Returns the model and its parameters, which are not initialized.
    pub fn new(settings: &Settings, vocabulary: &Vocabulary) -> Result<(Self, Params)> {
        let Settings { architecture, audio, .. } = settings;
        if settings.is_parametric() {
            let (model, params) = ParametricModel::new(architecture, audio, vocabulary.list_token_kinds())?;
            return Ok((Self::Parametric(model.into()), params));
        }
        let (model, params) = DcTts::new(architecture, audio, vocabulary.get_size())?;
        Ok((Self::DcTts(model.into()), params))
    }

    pub fn get_embedding_name(&self) -> &'static str {
        match self {
            Self::DcTts(_) => dctts::EMBEDDING_WEIGHT_NAME,
            Self::Parametric(_) => parametric::EMBEDDING_WEIGHT_NAME,
        }
    }
}
