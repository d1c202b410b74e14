//! A trained voice that is loaded from a checkpoint, and text-to-speech with it.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use checkrail_config::ensure_setting;
use checkrail_engine::{Backend, Params};
use checkrail_findings::{Code, Finding, Result};
use checkrail_train::{Device, resolve_model_path};
use checkrail_weights::{Metadata, WeightFile, load_strict};
use rayon::prelude::*;

use crate::audio::Stft;
use crate::checkpoint::CheckpointInfo;
use crate::data::FeatureCache;
use crate::models::VoiceModel;
use crate::settings::{Settings, Stage};
use crate::speech::Speech;
use crate::stream::SpeechStream;
use crate::synthesis::{Synthesizer, count_pause_samples};
use crate::text::{EncodedText, TokenKind, Vocabulary, format_characters, normalize_text, split_sentences};

/// The maximum number of characters in one call of [`Voice::speak`].
pub const MAX_TEXT_LENGTH: usize = 100_000;
const SPEED_RANGE: RangeInclusive<f32> = 0.25..=4.0;

/// Returns the error for a text of more than [`MAX_TEXT_LENGTH`] characters.
pub fn report_long_text() -> Finding {
    Finding::error(Code::TextLength, format!("this text has more than {MAX_TEXT_LENGTH} characters"))
        .hint("speak it in parts")
}

pub struct Voice {
    pub vocabulary: Vocabulary,
    /// The settings of the run that trained the voice.
    pub settings: Settings,
    /// The checkpoint file.
    pub path: PathBuf,
    pub(crate) metadata: Metadata,
    pub(crate) trained_stage: Stage,
    pub(crate) cache: FeatureCache,
    model: VoiceModel,
    params: Params,
    backend: Arc<dyn Backend>,
}

impl Voice {
    /// Loads the checkpoint at `path`, or the best checkpoint of the run directory at `path`. No other file is needed.
    pub fn load(path: &Path, device: &Device) -> Result<Self> {
        Self::from_weight_file(&WeightFile::open(&resolve_model_path(path)?)?, device)
    }

    pub fn from_weight_file(file: &WeightFile, device: &Device) -> Result<Self> {
        let CheckpointInfo { settings, vocabulary, trained_stage } = CheckpointInfo::parse(file)?;
        let (model, mut params) = VoiceModel::new(&settings, &vocabulary)?;
        load_strict(&mut params, file)?;
        let cache = FeatureCache::new(Stft::new(&settings.audio));
        let path = file.path.clone();
        let metadata = file.get_metadata()?.clone();
        let backend = device.open_backend()?;
        Ok(Self { vocabulary, settings, path, metadata, trained_stage, cache, model, params, backend })
    }

    pub(crate) fn get_synthesizer(&self) -> Synthesizer<'_> {
        Synthesizer { backend: &*self.backend, params: &self.params, model: &self.model, stft: &self.cache.stft }
    }

    fn check_trained(&self) -> Result<()> {
        let (network, stage) = match self.trained_stage {
            Stage::Both => return Ok(()),
            Stage::Ssrn => ("Text2Mel", "text2mel"),
            Stage::Text2Mel => ("SSRN", "ssrn"),
        };
        let finding = Finding::error(Code::WeightsMismatch, format!("this voice's {network} has not been trained"));
        Err(finding.hint(format!("train with --stage {stage} and this run as --weights")))
    }

    fn describe_vocabulary(&self) -> String {
        format!("the vocabulary has {}", format_characters(self.vocabulary.get_characters().iter().copied()))
    }

    /// Fails if `encoded` has an unspeakable character. Returns a finding if it has one that is replaced.
    fn check_characters(&self, mut encoded: EncodedText) -> Result<Option<Finding>> {
        let unspeakable = self.vocabulary.list_unspeakable(&encoded);
        if !unspeakable.is_empty() {
            let message = format!("the voice cannot say {}", format_characters(unspeakable));
            let hint =
                format!("write numbers, symbols and foreign words as they are spoken; {}", self.describe_vocabulary());
            return Err(Finding::error(Code::UnknownSymbol, message).hint(hint));
        }
        encoded.replaced.remove(&' ');
        Ok((!encoded.replaced.is_empty()).then(|| {
            let characters = format_characters(encoded.replaced);
            let message =
                format!("the vocabulary lacks {characters}; each is replaced by its nearest symbol or by a space");
            Finding::repaired(Code::UnknownSymbol, message)
        }))
    }

    /// Returns the token ids of each sentence of `text`, and a finding if punctuation or accents were replaced. Fails if
    /// `text` has a letter, a digit or a spoken symbol that the vocabulary cannot encode, or nothing that it can.
    pub fn tokenize(&self, text: &str) -> Result<(Vec<Vec<usize>>, Vec<Finding>)> {
        if text.chars().nth(MAX_TEXT_LENGTH).is_some() {
            return Err(report_long_text());
        }
        let text = self.settings.language.unwrap_or_default().expand_text(&normalize_text(text));
        // A voice without a space token was trained on single words.
        let split_words = self.vocabulary.get_token_id(' ').is_none();
        let encoded_sentences: Vec<EncodedText> = split_sentences(&text, split_words)
            .into_par_iter()
            .map(|sentence| self.vocabulary.encode(sentence))
            .collect();
        let token_kinds = self.vocabulary.list_token_kinds();
        // DC-TTS also makes a sound for punctuation alone.
        let is_audible =
            |&token_id: &usize| token_kinds[token_id] == TokenKind::Spoken || !self.settings.is_parametric();
        let mut whole_text = EncodedText::default();
        let mut sentences = Vec::new();
        for EncodedText { token_ids, replaced, unknown } in encoded_sentences {
            whole_text.replaced.extend(replaced);
            whole_text.unknown.extend(unknown);
            sentences.extend((token_ids.len() > 1 && token_ids.iter().any(is_audible)).then_some(token_ids));
        }
        let replacement_finding = self.check_characters(whole_text)?;
        if sentences.is_empty() {
            let finding = Finding::error(Code::UnknownSymbol, "this text holds nothing that the voice can say");
            return Err(finding.hint(self.describe_vocabulary()));
        }
        Ok((sentences, Vec::from_iter(replacement_finding)))
    }

    /// Checks `text` as [`tokenize`](Self::tokenize) does, and returns its speech as a stream. `speed` multiplies the
    /// speaking rate.
    pub fn stream(&self, text: &str, speed: f32) -> Result<(SpeechStream<'_>, Vec<Finding>)> {
        self.check_trained()?;
        ensure_setting(SPEED_RANGE.contains(&speed), "speed", format!("must be in {SPEED_RANGE:?}, got {speed}"))?;
        let requirement = format!("must be 1 for DC-TTS, which has no durations, got {speed}");
        ensure_setting(speed == 1.0 || self.settings.is_parametric(), "speed", requirement)?;
        let (sentences, findings) = self.tokenize(text)?;
        Ok((SpeechStream { synthesizer: self.get_synthesizer(), sentences, next_sentence: 0, speed }, findings))
    }

    /// Synthesizes all of `text` at a speed of 1; see [`stream`](Self::stream).
    pub fn speak(&self, text: &str) -> Result<(Speech, Vec<Finding>)> {
        let (stream, findings) = self.stream(text, 1.0)?;
        Ok((stream.into_speech()?, findings))
    }

    /// Returns an ONNX model that maps the `tokens` of one sentence to its `audio`. Fails for DC-TTS.
    pub fn to_onnx(&self) -> Result<Vec<u8>> {
        let VoiceModel::Parametric(model) = &self.model else {
            let finding = Finding::error(Code::CannotExport, "a DC-TTS voice is not exported").file(&self.path);
            return Err(finding.hint("use `checkrail speak`, or train the voice with --model parametric"));
        };
        let metadata = [
            ("symbols", serde_json::json!(self.vocabulary.list_symbols()).to_string()),
            ("phonemes", self.settings.has_phonemes().to_string()),
            ("sample_rate", self.settings.audio.sample_rate.to_string()),
        ];
        model.to_onnx(&self.params, count_pause_samples(self.settings.audio.sample_rate, 1.0), &metadata)
    }
}
