//! The training losses of the parametric model. Padding contributes to none.

use checkrail_engine::{LossReduction, Result, Tape, Var};

use super::network::{EncoderOutput, ParametricModel, Prosody};
use super::{STATE_COUNT, prepend_start_token};
use crate::models::padding::pad_sequences;
use crate::vocoder::{PERIODICITY_BAND_COUNT, get_frame_width, split_frames};

const PERIODICITY_WEIGHT: f32 = 0.3;
const FRAME_PITCH_WEIGHT: f32 = 0.5;
const STATE_PITCH_WEIGHT: f32 = 0.2;
const DURATION_WEIGHT: f32 = 0.05;

#[derive(Clone)]
pub struct ParametricSample {
    /// Ends with the end-of-sequence token, and lacks the start token.
    pub token_ids: Vec<usize>,
    /// `[S, STATE_COUNT]`, in frames. The sum is `T`.
    pub durations: Vec<u32>,
    /// `[T, W]`: the target.
    pub frames: Vec<f32>,
    pub dropout_seed: u32,
}

/// The predictions of a training step, in f32.
pub struct ParametricOutput {
    /// `[N, 1, T, W]`
    pub frames: Var,
    /// `[N, 1, S, STATE_COUNT]`
    pub log_durations: Var,
    /// `[N, 1, S, STATE_COUNT]`
    pub pitches: Var,
}

/// Returns `sequences` of `[length, channel_count]` as a padded f32 batch.
fn create_batch(sequences: impl Iterator<Item = Vec<f32>>, channel_count: usize) -> Result<Var> {
    let sequences = Vec::from_iter(sequences);
    Ok(Var::constant(pad_sequences(sequences.iter().map(Vec::as_slice), channel_count, 0)?))
}

/// Adds the mean of `errors` `[N, 1, S, STATE_COUNT]` over the states that `masks` select.
fn add_state_loss(tape: &mut Tape, name: &'static str, weight: f32, errors: &Var, masks: &[Vec<bool>]) -> Result<()> {
    let mask = create_batch(masks.iter().map(|mask| mask.iter().copied().map(f32::from).collect()), STATE_COUNT)?;
    let masked_errors = tape.mul(errors, &mask)?;
    let normalizer = masks.iter().flatten().filter(|&&is_selected| is_selected).count();
    tape.add_scalar_loss(LossReduction { name, weight, normalizer }, &masked_errors)
}

impl ParametricModel {
    /// Returns the mean pitch of the frames of each state, or 0 for a state without frames.
    fn average_pitches(&self, sample: &ParametricSample) -> Vec<f32> {
        let mut pitches = split_frames(&sample.frames, self.vocoder.get_mel_count()).map(|frame| frame.pitch);
        let average = |&duration: &u32| pitches.by_ref().take(duration as usize).sum::<f32>() / duration.max(1) as f32;
        sample.durations.iter().map(average).collect()
    }

    /// Adds the mean absolute errors of the envelope, the periodicity and the pitch of `frames`.
    fn add_frame_losses(&self, tape: &mut Tape, frames: &Var, samples: &[ParametricSample]) -> Result<()> {
        let mel_count = self.vocoder.get_mel_count();
        let width = get_frame_width(mel_count);
        let frame_counts = samples.iter().map(|sample| sample.frames.len() / width);
        let targets = Var::constant(pad_sequences(samples.iter().map(|sample| &sample.frames[..]), width, 0)?);
        let mask = create_batch(frame_counts.clone().map(|frame_count| vec![1.0; frame_count]), 1)?;
        let errors = tape.sub(frames, &targets)?;
        let errors = tape.mul(&errors, &mask)?;
        let errors = tape.abs(&errors)?;
        let channel_sums = tape.sum(&errors, &[0, 1, 2])?;
        let total_frame_count: usize = frame_counts.sum();
        let pitch_channel = mel_count + PERIODICITY_BAND_COUNT;
        for (name, weight, channels) in [
            ("mel", 1.0, 0..mel_count),
            ("periodicity", PERIODICITY_WEIGHT, mel_count..pitch_channel),
            ("pitch", FRAME_PITCH_WEIGHT, pitch_channel..width),
        ] {
            let reduction = LossReduction { name, weight, normalizer: total_frame_count * channels.len() };
            let sums = tape.slice(&channel_sums, 3, channels)?;
            tape.add_scalar_loss(reduction, &sums)?;
        }
        Ok(())
    }

    /// Adds half the Poisson deviance. Unlike an error in log durations, it keeps the mean speaking rate.
    fn add_duration_loss(&self, tape: &mut Tape, log_durations: &Var, samples: &[ParametricSample]) -> Result<()> {
        let map_durations = |function: fn(f32) -> f32| {
            let map_sample =
                |sample: &ParametricSample| sample.durations.iter().map(|&count| function(count as f32)).collect();
            create_batch(samples.iter().map(map_sample), STATE_COUNT)
        };
        let predicted = tape.exp(log_durations)?;
        let cross_term = tape.mul(log_durations, &map_durations(|count| count)?)?;
        let errors = tape.sub(&predicted, &cross_term)?;
        let errors = tape.add(&errors, &map_durations(|count| count * (count.max(1.0).ln() - 1.0))?)?;
        let masks = samples.iter().map(|sample| {
            self.list_duration_limits(&prepend_start_token(&sample.token_ids)).map(|limits| limits.is_used()).collect()
        });
        add_state_loss(tape, "duration", DURATION_WEIGHT, &errors, &Vec::from_iter(masks))
    }

    /// Adds the losses of `samples` to `tape`. The decoder reads their true durations and pitches.
    pub fn add_losses(&self, tape: &mut Tape, samples: &[ParametricSample]) -> Result<ParametricOutput> {
        let texts = samples.iter().map(|sample| (prepend_start_token(&sample.token_ids), sample.dropout_seed));
        let EncoderOutput { states, log_durations, pitches } = self.encode(tape, &Vec::from_iter(texts))?;
        let true_pitches = Vec::from_iter(samples.iter().map(|sample| self.average_pitches(sample)));
        let prosodies = (samples.iter().zip(&true_pitches)).map(|(sample, pitches)| Prosody {
            durations: &sample.durations,
            pitches,
            dropout_seed: sample.dropout_seed,
        });
        let frames = self.decode(tape, &states, &Vec::from_iter(prosodies))?;
        self.add_frame_losses(tape, &frames, samples)?;
        self.add_duration_loss(tape, &log_durations, samples)?;
        let pitch_errors = tape.sub(&pitches, &create_batch(true_pitches.into_iter(), STATE_COUNT)?)?;
        let pitch_errors = tape.abs(&pitch_errors)?;
        let masks = samples.iter().map(|sample| sample.durations.iter().map(|&duration| duration > 0).collect());
        add_state_loss(tape, "state_pitch", STATE_PITCH_WEIGHT, &pitch_errors, &Vec::from_iter(masks))?;
        Ok(ParametricOutput { frames, log_durations, pitches })
    }
}
