//! Autoregressive inference for Text2Mel, with cached convolution inputs and forced monotonic attention.
//!
//! Shapes: `S` tokens, `T` time steps, `M` mel bands.

use std::ops::Range;

use checkrail_engine::{Result, Tape, Tensor};

use super::attention::AttentionOutput;
use super::conv_stack::CausalConvCache;
use super::network::{DcTts, read_sigmoid};

/// The attention window extends this many tokens before and after its position.
const WINDOW_LOOKBACK: usize = 1;
const WINDOW_LOOKAHEAD: usize = 3;
/// After this many time steps on one token, the window is forced forward. This guarantees termination.
const MAX_STEPS_PER_TOKEN: usize = 12;
/// A mel frame is silent if all of its normalized decibel values are below this.
const SILENCE_THRESHOLD: f32 = 0.15;

#[derive(Default)]
pub struct Text2MelOutput {
    /// `[T, M]`, in normalized decibels.
    pub mels: Vec<f32>,
    /// `[T, S]`
    pub attention: Vec<f32>,
}

/// The range of tokens that may receive attention. It only moves forward.
#[derive(Default)]
struct AttentionWindow {
    start: usize,
    /// The highest token index that attention has peaked at, or has been forced to.
    position: usize,
    /// The time steps since `position` changed.
    stalled_step_count: usize,
}

impl AttentionWindow {
    fn get_range(&self) -> Range<usize> {
        self.start..self.position + 1 + WINDOW_LOOKAHEAD
    }

    /// Moves the window after a time step with the attention `weights` `[S]`.
    fn update(&mut self, weights: &[f32]) {
        let argmax =
            (0..weights.len()).max_by(|&first, &second| weights[first].total_cmp(&weights[second])).unwrap_or(0);
        self.stalled_step_count += 1;
        if argmax > self.position {
            let start = self.start.max(argmax.saturating_sub(WINDOW_LOOKBACK));
            *self = Self { start, position: argmax, stalled_step_count: 0 };
        } else if self.stalled_step_count >= MAX_STEPS_PER_TOKEN {
            *self = Self { start: self.position + 1, position: self.position + 1, stalled_step_count: 0 };
        }
    }
}

impl DcTts {
    /// Generates time steps until attention passes the last of `token_ids`, or until silence follows speech near it.
    pub fn generate_mels(&self, tape: &mut Tape, token_ids: &[usize]) -> Result<Text2MelOutput> {
        let keys_values = self.encode_text(tape, &[token_ids], [0])?;
        let mut output = Text2MelOutput::default();
        let mut frame = vec![0.0; self.mel_count];
        let mut encoder_cache = CausalConvCache::default();
        let mut decoder_cache = CausalConvCache::default();
        let mut window = AttentionWindow::default();
        let mut has_speech_started = false;
        while window.position < token_ids.len() {
            let previous_frame = tape.constant(&Tensor::from_slice(&frame)?)?;
            let query = self.audio_encoder.forward_step(tape, previous_frame, &mut encoder_cache)?;
            let AttentionOutput { decoder_input, weights } = keys_values.attend(tape, query, &[window.get_range()])?;
            frame = read_sigmoid(&self.audio_decoder.forward_step(tape, decoder_input, &mut decoder_cache)?)?;
            let weights = weights.tensor().as_f32_slice()?;
            output.mels.extend(&frame);
            output.attention.extend(weights);
            window.update(weights);

            let is_silent = frame.iter().all(|&value| value < SILENCE_THRESHOLD);
            if is_silent && has_speech_started && window.get_range().end >= token_ids.len() {
                break;
            }
            has_speech_started |= !is_silent;
        }
        Ok(output)
    }
}

#[cfg(test)]
mod tests {
    use checkrail_engine::{Params, cpu};

    use super::*;
    use crate::audio::AudioConfig;
    use crate::models::ModelConfig;
    use crate::models::dctts::Text2MelSample;

    fn create_small_model() -> (DcTts, Params) {
        let config = ModelConfig {
            embedding_dim: 8,
            channels: 16,
            ssrn_channels: 8,
            ssrn_hidden_channels: Some(8),
            ..ModelConfig::default()
        };
        let (model, mut params) = DcTts::new(&config, &AudioConfig::for_sample_rate(4000), 6).unwrap();
        params.initialize(0).unwrap();
        (model, params)
    }

    fn assert_close_to_prefix(actual: &[f32], expected: &[f32]) {
        assert!(actual.len() <= expected.len());
        assert!(actual.iter().zip(expected).all(|(actual, expected)| (actual - expected).abs() < 1e-4));
    }

    #[test]
    fn incremental_decoding_matches_teacher_forcing() -> Result<()> {
        let (model, params) = create_small_model();
        let backend = cpu::variants().pop().unwrap().backend;
        let tape = &mut Tape::inference(&*backend, &params);
        // With a single token, the attention window has no effect.
        let Text2MelOutput { mels, .. } = model.generate_mels(tape, &[1])?;
        assert_eq!(mels.len(), MAX_STEPS_PER_TOKEN * model.mel_count);
        let output = model.forward_teacher_forced(tape, &[Text2MelSample::new(vec![1], mels.clone())])?;
        assert_close_to_prefix(&mels, &read_sigmoid(&output.logits)?);
        Ok(())
    }

    #[test]
    fn padding_does_not_change_the_logits() -> Result<()> {
        let (model, params) = create_small_model();
        let backend = cpu::variants().pop().unwrap().backend;
        let tape = &mut Tape::inference(&*backend, &params);
        let create_sample = |token_count: usize, time_step_count: usize| {
            let mels = (0..time_step_count * model.mel_count).map(|index| (index * index % 11) as f32 / 11.0);
            Text2MelSample::new((0..token_count).map(|index| 1 + index % 5).collect(), mels.collect())
        };
        let unpadded = model.forward_teacher_forced(tape, &[create_sample(4, 7)])?;
        let padded = model.forward_teacher_forced(tape, &[create_sample(4, 7), create_sample(40, 60)])?;
        assert_close_to_prefix(&read_sigmoid(&unpadded.logits)?, &read_sigmoid(&padded.logits)?);
        Ok(())
    }
}
