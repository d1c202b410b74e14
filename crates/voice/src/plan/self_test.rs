//! The synthetic batch of the device self-test.

use checkrail_engine::{Tape, derive_rng};
use checkrail_findings::Result;
use rand::RngExt;

use crate::audio::REDUCTION_FACTOR;
use crate::models::VoiceModel;
use crate::models::dctts::{DcTts, SsrnSample, Text2MelSample};
use crate::models::parametric::{ParametricModel, ParametricSample, STATE_COUNT};
use crate::settings::Settings;
use crate::vocoder::get_frame_width;

/// The lengths differ, so that the step exercises padding and masking.
const TIME_STEP_COUNTS: [usize; 2] = [32, 21];

/// `vocabulary_size` is the number of rows in the embedding of `model`.
pub fn add_losses(settings: &Settings, model: &VoiceModel, vocabulary_size: usize, tape: &mut Tape) -> Result<()> {
    match model {
        VoiceModel::DcTts(model) => add_dctts_losses(settings, model, vocabulary_size, tape),
        VoiceModel::Parametric(model) => add_parametric_losses(model, vocabulary_size, tape),
    }
}

fn add_parametric_losses(model: &ParametricModel, vocabulary_size: usize, tape: &mut Tape) -> Result<()> {
    let mut rng = derive_rng(0, "self-test", []);
    let samples = TIME_STEP_COUNTS.map(|token_count| {
        let token_ids = (0..token_count).map(|_| rng.random_range(0..vocabulary_size)).collect();
        let durations: Vec<u32> = (0..STATE_COUNT * (token_count + 1)).map(|_| rng.random_range(0..3)).collect();
        let value_count = durations.iter().sum::<u32>() as usize * get_frame_width(model.vocoder.get_mel_count());
        // Targets far from the predictions keep rounding errors from changing the sign of an L1 gradient.
        let frames = (0..value_count).map(|_| 2.0 + rng.random::<f32>()).collect();
        ParametricSample { token_ids, durations, frames, dropout_seed: rng.random() }
    });
    model.add_losses(tape, &samples)?;
    Ok(())
}

fn add_dctts_losses(settings: &Settings, model: &DcTts, vocabulary_size: usize, tape: &mut Tape) -> Result<()> {
    let mut rng = derive_rng(0, "self-test", []);
    let mut text2mel_samples = Vec::new();
    let mut ssrn_samples = Vec::new();
    for time_step_count in TIME_STEP_COUNTS {
        let dropout_seed = rng.random();
        let token_ids = (0..time_step_count / 2).map(|_| rng.random_range(0..vocabulary_size)).collect();
        let mut sample_features = |count: usize| -> Vec<f32> { (0..count).map(|_| rng.random()).collect() };
        let mels = sample_features(time_step_count * model.mel_count);
        let magnitudes = sample_features(REDUCTION_FACTOR * time_step_count * model.bin_count);
        text2mel_samples.push(Text2MelSample { dropout_seed, ..Text2MelSample::new(token_ids, mels.clone()) });
        ssrn_samples.push(SsrnSample { mels, magnitudes, dropout_seed });
    }
    if settings.stage.has_text2mel() {
        model.add_text2mel_losses(tape, &text2mel_samples, settings.guided_attention_weight)?;
    }
    if settings.stage.has_ssrn() {
        model.add_ssrn_loss(tape, &ssrn_samples)?;
    }
    Ok(())
}
