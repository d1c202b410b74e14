//! The default settings of a voice that depend on its data.

use checkrail_config::Overrides;
use checkrail_findings::Result;
use checkrail_train::TrainerConfig;

use crate::audio::AudioReader;
use crate::data::Utterance;
use crate::models::ModelConfig;
use crate::settings::Settings;

const MIN_SAMPLE_RATE: usize = 8000;
/// Higher rates add computation and little speech content.
const MAX_SAMPLE_RATE: usize = 22_050;
/// About this many files are opened to find the median sample rate.
const PROBED_FILE_COUNT: usize = 50;
const DEFAULT_BATCH_SIZE: usize = 16;
const VALIDATION_INTERVAL_STEPS: u64 = 500;

struct Recipe {
    /// The peak learning rate at the default batch size, for networks of up to 128 channels.
    learning_rate: f64,
    warmup_steps: u64,
    epoch_count: usize,
    /// The bounds on the number of samples in the whole run, which take precedence over `epoch_count`.
    min_sample_count: usize,
    max_sample_count: usize,
}

const DCTTS_FROM_SCRATCH: Recipe = Recipe {
    learning_rate: 2e-3,
    warmup_steps: 200,
    epoch_count: 250,
    min_sample_count: 60_000,
    max_sample_count: 2_000_000,
};
const DCTTS_FINE_TUNING: Recipe = Recipe {
    learning_rate: 1e-3,
    warmup_steps: 30,
    epoch_count: 100,
    min_sample_count: 5000,
    max_sample_count: 500_000,
};

const PARAMETRIC_FROM_SCRATCH: Recipe = Recipe {
    learning_rate: 4e-3,
    warmup_steps: 100,
    epoch_count: 60,
    min_sample_count: 10_000,
    max_sample_count: 1_000_000,
};
const PARAMETRIC_FINE_TUNING: Recipe = Recipe {
    learning_rate: 2e-3,
    warmup_steps: 30,
    epoch_count: 50,
    min_sample_count: 3000,
    max_sample_count: 500_000,
};

pub fn find_median_sample_rate(utterances: &[Utterance]) -> usize {
    let probed = utterances.iter().step_by(utterances.len() / PROBED_FILE_COUNT + 1);
    let readers = probed.filter_map(|utterance| AudioReader::open(&utterance.audio_path, None).ok());
    let mut sample_rates: Vec<usize> = readers.map(|reader| reader.sample_rate).filter(|&rate| rate > 0).collect();
    sample_rates.sort_unstable();
    sample_rates
        .get(sample_rates.len() / 2)
        .map_or(MAX_SAMPLE_RATE, |&rate| rate.clamp(MIN_SAMPLE_RATE, MAX_SAMPLE_RATE))
}

/// Chooses the size of the parametric model for `speech_seconds` of training data.
pub fn choose_parametric_config(speech_seconds: f32) -> ModelConfig {
    let channels = if speech_seconds < 3.0 * 3600.0 { 192 } else { 256 };
    ModelConfig { channels, dropout: 0.15, ..ModelConfig::default() }
}

/// Chooses DC-TTS's channel counts for `speech_seconds` of training data. A wider network needs more data and more
/// training time before it outperforms a narrower one.
pub fn choose_dctts_config(speech_seconds: f32) -> ModelConfig {
    let channels = match speech_seconds / 3600.0 {
        ..0.1 => 64,
        ..3.0 => 128,
        ..8.0 => 192,
        _ => 256,
    };
    ModelConfig {
        embedding_dim: channels,
        channels,
        ssrn_channels: channels,
        ssrn_hidden_channels: Some(2 * channels),
        output_norm: false,
        // Dropout also applies to the highway connections, and in a narrow network it then erases the text encoding.
        dropout: if channels <= 128 { 0.02 } else { 0.05 },
    }
}

/// `clip_count` is the number of training clips.
pub fn resolve_trainer_config(
    overrides: &Overrides,
    settings: &Settings,
    clip_count: usize,
    is_fine_tuning: bool,
) -> Result<TrainerConfig> {
    let recipe = match (settings.is_parametric(), is_fine_tuning) {
        (true, true) => PARAMETRIC_FINE_TUNING,
        (true, false) => PARAMETRIC_FROM_SCRATCH,
        (false, true) => DCTTS_FINE_TUNING,
        (false, false) => DCTTS_FROM_SCRATCH,
    };
    let mut config = overrides.resolve(TrainerConfig {
        batch: clip_count.clamp(1, DEFAULT_BATCH_SIZE),
        warmup_steps: recipe.warmup_steps,
        beta2: Some(0.98),
        clip_norm: Some(1.0),
        ema_window_fraction: 0.05,
        ..TrainerConfig::default()
    })?;
    let batch_factor = (config.batch as f64 / DEFAULT_BATCH_SIZE as f64).sqrt();
    config.lr = recipe.learning_rate * batch_factor * (128.0 / settings.architecture.channels as f64).min(1.0);
    let steps_per_epoch = config.steps_per_epoch(clip_count);
    if !overrides.has_run_length() {
        let sample_count = (recipe.epoch_count * clip_count).clamp(recipe.min_sample_count, recipe.max_sample_count);
        config.epochs = Some((sample_count as u64).div_ceil(steps_per_epoch * config.batch as u64));
    }
    config.validate_every =
        if overrides.contains_key("patience") { 1 } else { VALIDATION_INTERVAL_STEPS.div_ceil(steps_per_epoch) };
    overrides.resolve(config)
}
