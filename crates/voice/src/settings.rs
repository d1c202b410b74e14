//! The settings of a voice's training run.

use checkrail_config::{SettingGroup, ensure_setting, settings};
use checkrail_dataset::DEFAULT_MAX_SKIPPED;
use checkrail_findings::{Encoding, Result};
use checkrail_train::{Device, TrainerConfig};
pub use checkrail_weights::Stage;
use serde::{Deserialize, Serialize};

use crate::audio::AudioConfig;
use crate::models::ModelConfig;
use crate::text::{Language, Vocabulary};

/// The value of `speaker` that keeps every speaker.
pub const ALL_SPEAKERS: &str = "all";
/// The value of `model` for the parametric model. Any other is a DC-TTS once a run is planned.
pub const PARAMETRIC_MODEL: &str = "parametric";

settings! {
    /// The settings that control how a speech dataset is read.
    #[derive(Clone, Debug, Serialize, Deserialize)]
    pub struct ReadOptions {
        /// The text encoding of the transcripts.
        #[setting(mutable_on_resume)]
        pub encoding: Encoding = Encoding::default(),
        /// The maximum fraction of a split's clips that may be skipped.
        #[setting(range = 0..=1, mutable_on_resume)]
        pub max_skipped: f64 = DEFAULT_MAX_SKIPPED,
        /// The speaker whose clips are used, or `all`.
        pub speaker: Option<String> = None,
        /// The column of texts: a name in the header, a key of a manifest, or a column number from 1.
        pub text_column: Option<String> = None,
    }
}

settings! {
    #[derive(Clone, Debug, Serialize, Deserialize)]
    pub struct Settings {
        /// `auto`, `parametric` or `dctts`.
        pub model: String = "auto".into(),
        /// The initial weights: a run directory, a checkpoint, DC-TTS's TensorFlow checkpoints, or `none`.
        #[setting(path)]
        pub weights: Option<String> = None,
        /// The vocabulary of initial weights that do not store one.
        pub weight_vocab: Option<String> = None,
        /// The dataset: a directory or a transcript.
        #[setting(path, mutable_on_resume)]
        pub data: String = String::new(),
        /// A separate validation dataset, or `none`.
        #[setting(path, mutable_on_resume)]
        pub val: Option<String> = None,
        /// The symbols of the vocabulary, in the order of their token ids.
        pub vocab: Option<String> = None,
        /// The language of the texts: `en`, whose numbers and abbreviations are expanded, or `other`. A new run infers it.
        pub language: Option<Language> = None,
        /// Whether English words are converted to phonemes. A new run infers it.
        pub phonemes: Option<bool> = None,
        /// The networks to train: `text2mel`, `ssrn` or `both`.
        pub stage: Stage = Stage::Both,
        /// The maximum duration of a clip. Longer clips are skipped.
        #[setting(range = 0.1..=300.0)]
        pub max_seconds: f32 = 20.0,
        /// The length in time steps of the random segment of each clip that SSRN is trained on.
        #[setting(range = 1..=10_000)]
        #[serde(rename = "crop_steps")]
        pub ssrn_segment_steps: usize = 12,
        /// The weight of the guided attention loss, which is a mean over time steps.
        #[setting(range = 0..=100)]
        #[serde(rename = "guide_weight")]
        pub guided_attention_weight: f32 = 0.2,
        /// The standard deviation of the noise on Text2Mel's teacher-forced input. It reduces exposure bias.
        #[setting(range = 0..=1)]
        pub input_noise: f32 = 0.03,
        #[serde(flatten)]
        pub read_options: ReadOptions = ReadOptions::default(),
        #[serde(flatten)]
        pub device: Device = Device::default(),
        #[serde(flatten)]
        pub training: TrainerConfig = TrainerConfig::default(),
        #[serde(flatten)]
        pub audio: AudioConfig = AudioConfig::default(),
        #[serde(flatten)]
        pub architecture: ModelConfig = ModelConfig::default(),
    }
}

impl Settings {
    /// Returns `None` if `vocab` is not set.
    pub fn parse_vocabulary(&self) -> Result<Option<Vocabulary>> {
        let vocabulary = self.vocab.as_deref().map(Vocabulary::parse).transpose()?;
        Ok(vocabulary.map(|vocabulary| vocabulary.with_phonemes(self.has_phonemes())))
    }

    pub fn has_phonemes(&self) -> bool {
        self.phonemes == Some(true)
    }

    pub fn is_parametric(&self) -> bool {
        self.model == PARAMETRIC_MODEL
    }

    pub fn check(&self) -> Result<()> {
        self.check_ranges()?;
        let requirement = format!("must be auto, parametric or dctts for speech, got {}", self.model);
        ensure_setting(matches!(&*self.model, "auto" | PARAMETRIC_MODEL | "dctts"), "model", requirement)?;
        let has_dictionary = !self.has_phonemes() || self.language != Some(Language::Other);
        ensure_setting(
            has_dictionary,
            "phonemes",
            "needs language=en; for another language, give phonemes as the text",
        )?;
        self.parse_vocabulary()?;
        self.training.check()?;
        self.audio.check()
    }
}
