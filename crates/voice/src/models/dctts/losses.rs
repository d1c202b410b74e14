//! The training losses of Text2Mel and SSRN.
//!
//! Shapes: `N` clips, `S` tokens, `T` time steps, `M` mel bands, `F` frequency bins. Padding contributes to no loss.

use checkrail_engine::{Loss, LossReduction, Result, Shape, Tape, Tensor, Var};

use super::batch::{SsrnSample, Text2MelSample};
use super::network::{DcTts, TeacherForcedOutput};
use crate::models::padding::pad_sequences;

/// The width of the guided attention loss's band around the diagonal, as a fraction of the text length.
const GUIDED_ATTENTION_SIGMA: f32 = 0.2;

/// Returns `|token_index / token_count - time_step / time_step_count|`.
pub fn compute_diagonal_distance(
    token_index: usize,
    token_count: usize,
    time_step: usize,
    time_step_count: usize,
) -> f32 {
    (token_index as f32 / token_count as f32 - time_step as f32 / time_step_count as f32).abs()
}

/// Adds the mean L1 error of the sigmoid of `logits` `[N, 1, length, C]` plus their mean binary cross-entropy, as the
/// loss term `name`. `targets` has a `[length, C]` spectrogram for each sequence.
fn add_spectrogram_loss(tape: &mut Tape, name: &'static str, logits: &Var, targets: &[&[f32]]) -> Result<()> {
    let [.., channel_count] = logits.shape();
    let lengths: Vec<usize> = targets.iter().map(|target| target.len() / channel_count).collect();
    let reduction = LossReduction { name, weight: 1.0, normalizer: lengths.iter().sum::<usize>() * channel_count };
    let targets = pad_sequences(targets.iter().copied(), channel_count, 0)?;
    tape.add_loss(reduction, logits, &Loss::BinaryCrossEntropy { targets, lengths, l1_weight: 1.0 })
}

impl DcTts {
    /// Returns the weights of the guided attention loss for attention of `shape` `[N, 1, T, S]`.
    fn build_attention_penalties(&self, samples: &[Text2MelSample], shape: Shape) -> Result<Tensor> {
        let [_, _, max_time_step_count, max_token_count] = shape;
        let mut penalties = Tensor::full(shape, 0.0)?;
        let matrices = penalties.as_f32_slice_mut()?.chunks_mut((max_time_step_count * max_token_count).max(1));
        for (sample, matrix) in samples.iter().zip(matrices) {
            let token_count = sample.token_ids.len();
            let time_step_count = self.count_time_steps(&sample.mels);
            for (time_step, row) in matrix.chunks_mut(max_token_count).take(time_step_count).enumerate() {
                for (token_index, penalty) in row[..token_count].iter_mut().enumerate() {
                    let distance = compute_diagonal_distance(token_index, token_count, time_step, time_step_count)
                        / GUIDED_ATTENTION_SIGMA;
                    *penalty = 1.0 - (-0.5 * distance * distance).exp();
                }
            }
        }
        Ok(penalties)
    }

    /// Adds the loss terms `mel` and `attention` to `tape`, and returns the logits `[N, 1, T, M]`.
    pub fn add_text2mel_losses(
        &self,
        tape: &mut Tape,
        samples: &[Text2MelSample],
        guided_attention_weight: f32,
    ) -> Result<Var> {
        let TeacherForcedOutput { logits, attention } = self.forward_teacher_forced(tape, samples)?;
        let targets: Vec<&[f32]> = samples.iter().map(|sample| &sample.mels[..]).collect();
        add_spectrogram_loss(tape, "mel", &logits, &targets)?;
        let penalties = Var::constant(self.build_attention_penalties(samples, attention.shape())?);
        let attention_loss = tape.mul(&attention, &penalties)?;
        let normalizer = targets.iter().map(|mels| self.count_time_steps(mels)).sum();
        let reduction = LossReduction { name: "attention", weight: guided_attention_weight, normalizer };
        tape.add_scalar_loss(reduction, &attention_loss)?;
        Ok(logits)
    }

    /// Adds the loss term `magnitude` to `tape`, and returns the logits `[N, 1, 4T, F]`.
    pub fn add_ssrn_loss(&self, tape: &mut Tape, samples: &[SsrnSample]) -> Result<Var> {
        let logits = self.forward_ssrn(tape, samples)?;
        let targets: Vec<&[f32]> = samples.iter().map(|sample| &sample.magnitudes[..]).collect();
        add_spectrogram_loss(tape, "magnitude", &logits, &targets)?;
        Ok(logits)
    }
}
