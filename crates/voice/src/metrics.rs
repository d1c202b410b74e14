//! The metrics that compare a voice's output with reference recordings.

use std::fmt;

use checkrail_findings::{Finding, Result};
use checkrail_train::partition_load_results;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::audio::DYNAMIC_RANGE_DB;
use crate::data::{Clip, ClipAudio, FeatureCache};
use crate::models::VoiceModel;
use crate::models::dctts::{Text2MelSample, compute_diagonal_distance};
use crate::settings::Stage;
use crate::synthesis::Synthesizer;
use crate::vocoder::{ENVELOPE_UNIT_DB, split_frames};

/// Attention within this fraction of the text length from the diagonal counts as diagonal.
const MAX_DIAGONAL_DISTANCE: f32 = 0.15;

/// Means over clips. The metrics of a network that is not evaluated are `None`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Scores {
    /// The number of clips that were scored.
    pub clips: usize,
    /// The mean absolute error in dB between generated and reference mels or envelopes, after dynamic time warping.
    pub distortion: Option<f64>,
    /// The fraction of attention weight near the diagonal, with teacher forcing.
    pub diagonal: Option<f64>,
    /// The mean absolute error in dB of the magnitudes that SSRN predicts from the reference mels.
    pub magnitude_error: Option<f64>,
}

impl fmt::Display for Scores {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [
            self.distortion.map(|error| format!("distortion {error:.2} dB")),
            self.diagonal.map(|fraction| format!("diagonal attention {:.0}%", 100.0 * fraction)),
            self.magnitude_error.map(|error| format!("magnitude error {error:.2} dB")),
        ];
        formatter.write_str(&parts.into_iter().flatten().collect::<Vec<_>>().join("  "))
    }
}

fn compute_mean_absolute_error(predicted: &[f32], reference: &[f32]) -> f64 {
    let errors = predicted.iter().zip(reference).map(|(predicted, reference)| f64::from((predicted - reference).abs()));
    errors.sum::<f64>() / predicted.len().max(1) as f64
}

/// Returns the mean absolute error between two `[length, channel_count]` sequences after dynamic time warping. The step
/// pattern is symmetric: each frame of either sequence has weight 1.
fn compute_dtw_distance(predicted: &[f32], reference: &[f32], channel_count: usize) -> f64 {
    let reference_length = reference.len() / channel_count;
    // One row of the cumulative cost matrix, updated in place.
    let mut costs = vec![f64::INFINITY; reference_length + 1];
    costs[0] = 0.0;
    for predicted_frame in predicted.chunks_exact(channel_count) {
        let mut diagonal_cost = std::mem::replace(&mut costs[0], f64::INFINITY);
        for (index, reference_frame) in reference.chunks_exact(channel_count).enumerate() {
            let distance = compute_mean_absolute_error(predicted_frame, reference_frame);
            let cost = (diagonal_cost + distance).min(costs[index]).min(costs[index + 1]) + distance;
            diagonal_cost = std::mem::replace(&mut costs[index + 1], cost);
        }
    }
    costs[reference_length] * channel_count as f64 / (predicted.len() + reference.len()) as f64
}

/// Returns the fraction of `attention` `[time_step_count, token_count]` that is near the diagonal.
fn compute_diagonal_fraction(attention: &[f32], time_step_count: usize, token_count: usize) -> f64 {
    let is_diagonal = |index: usize| {
        compute_diagonal_distance(index % token_count, token_count, index / token_count, time_step_count)
            <= MAX_DIAGONAL_DISTANCE
    };
    let diagonal_weights = attention.iter().enumerate().filter(|&(index, _)| is_diagonal(index));
    diagonal_weights.map(|(_, &weight)| f64::from(weight)).sum::<f64>() / time_step_count as f64
}

fn score_clip(synthesizer: &Synthesizer, clip: &Clip, cache: &FeatureCache, stage: Stage) -> Result<Scores> {
    let tape = &mut synthesizer.create_tape();
    let mut scores = Scores { clips: 1, distortion: None, diagonal: None, magnitude_error: None };
    let model = match synthesizer.model {
        VoiceModel::DcTts(model) => model,
        VoiceModel::Parametric(model) => {
            let mel_count = model.vocoder.get_mel_count();
            let [predicted, reference] =
                [model.predict(tape, &clip.token_ids, 1.0)?.frames, clip.load_vocoder_frames(cache, &model.vocoder)?]
                    .map(|frames| {
                        Vec::from_iter(split_frames(&frames, mel_count).flat_map(|frame| frame.envelope).copied())
                    });
            // A text of punctuation alone can have no frames.
            let predicted = if predicted.is_empty() { vec![0.0; mel_count] } else { predicted };
            let distortion = ENVELOPE_UNIT_DB * compute_dtw_distance(&predicted, &reference, mel_count);
            return Ok(Scores { distortion: Some(distortion), ..scores });
        }
    };
    let ClipAudio { mels, waveform } = clip.load_audio(cache)?;
    if stage.has_ssrn() {
        let reference = synthesizer.stft.compute_magnitudes(&waveform, 0..clip.time_step_count);
        let predicted = model.predict_magnitudes(tape, &mels)?;
        scores.magnitude_error = Some(DYNAMIC_RANGE_DB * compute_mean_absolute_error(&predicted, &reference));
    }
    if stage.has_text2mel() {
        let predicted = model.generate_mels(tape, &clip.token_ids)?.mels;
        scores.distortion = Some(DYNAMIC_RANGE_DB * compute_dtw_distance(&predicted, &mels, model.mel_count));
        let output = model.forward_teacher_forced(tape, &[Text2MelSample::new(clip.token_ids.clone(), mels)])?;
        let attention = output.attention.tensor().as_f32_slice()?;
        scores.diagonal = Some(compute_diagonal_fraction(attention, clip.time_step_count, clip.token_ids.len()));
    }
    Ok(scores)
}

/// Scores the networks of `stage`. Returns a finding for each of `clips` that cannot be read, and no scores if none
/// can.
pub fn score_clips(
    synthesizer: &Synthesizer,
    clips: &[Clip],
    cache: &FeatureCache,
    stage: Stage,
) -> Result<(Option<Scores>, Vec<Finding>)> {
    let results = clips.par_iter().map(|clip| score_clip(synthesizer, clip, cache, stage));
    let (clip_scores, findings) = partition_load_results(results.collect())?;
    let compute_mean = |get_metric: fn(&Scores) -> Option<f64>| {
        Some(clip_scores.iter().map(get_metric).sum::<Option<f64>>()? / clip_scores.len() as f64)
    };
    let scores = (!clip_scores.is_empty()).then(|| Scores {
        clips: clip_scores.len(),
        distortion: compute_mean(|scores| scores.distortion),
        diagonal: compute_mean(|scores| scores.diagonal),
        magnitude_error: compute_mean(|scores| scores.magnitude_error),
    });
    Ok((scores, findings))
}

#[cfg(test)]
mod tests {
    use checkrail_train::Device;

    use super::*;
    use crate::audio::{AudioConfig, Stft};
    use crate::data::{Location, Utterance};
    use crate::models::ModelConfig;
    use crate::models::dctts::DcTts;

    #[test]
    fn clips_that_cannot_be_read_have_no_score() {
        let directory = tempfile::tempdir().unwrap();
        let audio = AudioConfig::for_sample_rate(8000);
        let cache = FeatureCache { stft: Stft::new(&audio), directory: directory.path().into() };
        let (model, params) = DcTts::new(&ModelConfig::default(), &audio, 3).unwrap();
        let model = VoiceModel::DcTts(model.into());
        let backend = Device { device: "cpu".into(), ..Device::default() }.open_backend().unwrap();
        let utterance = Utterance {
            audio_path: directory.path().join("missing.wav"),
            segment: Default::default(),
            text: "a".into(),
            location: Location::at_line(directory.path(), 1),
            splits: Default::default(),
        };
        let clip = Clip {
            utterance,
            token_ids: vec![2, 1],
            seconds: 1.0,
            time_step_count: 20,
            sample_id: Default::default(),
            file_hash: 0,
        };
        let synthesizer = Synthesizer { backend: &*backend, params: &params, model: &model, stft: &cache.stft };
        let (scores, findings) = score_clips(&synthesizer, &[clip], &cache, Stage::Both).unwrap();
        assert!(scores.is_none());
        assert!(matches!(&findings[..], [finding] if finding.file.ends_with("missing.wav")));
    }

    #[test]
    fn dtw_distance_ignores_timing_but_not_values() {
        assert_eq!(compute_dtw_distance(&[0.0, 0.5, 1.0], &[0.0, 0.0, 0.5, 1.0, 1.0], 1), 0.0);
        assert_eq!(compute_dtw_distance(&[0.0, 0.0], &[0.25, 0.25, 0.25], 1), 0.25);
    }
}
