//! The synthesis of one sentence, with either model.

use checkrail_engine::{Backend, Params, Tape};
use checkrail_findings::Result;

use crate::audio::Stft;
use crate::models::VoiceModel;
use crate::models::dctts::{DcTts, Text2MelOutput};
use crate::models::parametric::{Prediction, STATE_COUNT};
use crate::report::{ValidationExample, render_heatmap};
use crate::speech::Speech;

/// The silence after a sentence, at a speed of 1.
const PAUSE_SECONDS: f32 = 0.25;
/// DC-TTS has no reliable level, so its speech is scaled to this peak.
const DCTTS_PEAK_AMPLITUDE: f32 = 0.9;

pub struct Synthesizer<'a> {
    pub backend: &'a dyn Backend,
    pub params: &'a Params,
    pub model: &'a VoiceModel,
    pub stft: &'a Stft,
}

pub fn count_pause_samples(sample_rate: usize, speed: f32) -> usize {
    (PAUSE_SECONDS * sample_rate as f32 / speed) as usize
}

pub fn normalize_peak(samples: &mut [f32]) {
    let peak = samples.iter().fold(1e-4, |peak: f32, sample| peak.max(sample.abs()));
    samples.iter_mut().for_each(|sample| *sample *= DCTTS_PEAK_AMPLITUDE / peak);
}

/// Returns `[frame_count, token_count]`, with 1 at the token of each frame.
fn build_alignment_matrix(durations: &[u32]) -> Vec<f32> {
    let token_count = durations.len() / STATE_COUNT;
    let frame_tokens = (durations.iter().enumerate())
        .flat_map(|(state, &duration)| std::iter::repeat_n(state / STATE_COUNT, duration as usize));
    frame_tokens.flat_map(|frame_token| (0..token_count).map(move |token| f32::from(token == frame_token))).collect()
}

impl Synthesizer<'_> {
    pub fn create_tape(&self) -> Tape<'_> {
        Tape::inference(self.backend, self.params)
    }

    /// Converts `mels` `[time_step_count, mel_count]` to a waveform, with SSRN and Griffin-Lim.
    fn vocode_mels(&self, model: &DcTts, mels: &[f32]) -> Result<Vec<f32>> {
        Ok(self.stft.griffin_lim(&model.predict_magnitudes(&mut self.create_tape(), mels)?))
    }

    /// Returns the waveform of `token_ids`. DC-TTS ignores `speed`.
    pub fn synthesize(&self, token_ids: &[usize], speed: f32) -> Result<Vec<f32>> {
        let tape = &mut self.create_tape();
        match self.model {
            VoiceModel::DcTts(model) => self.vocode_mels(model, &model.generate_mels(tape, token_ids)?.mels),
            VoiceModel::Parametric(model) => {
                Ok(model.vocoder.synthesize(&model.predict(tape, token_ids, speed)?.frames))
            }
        }
    }

    /// Returns the alignment, the spectrogram and, with `has_ssrn`, the speech of `token_ids`.
    pub fn synthesize_example(&self, token_ids: &[usize], has_ssrn: bool) -> Result<ValidationExample> {
        let tape = &mut self.create_tape();
        let (attention_png, mels, samples) = match self.model {
            VoiceModel::DcTts(model) => {
                let Text2MelOutput { mels, attention } = model.generate_mels(tape, token_ids)?;
                let mut samples = has_ssrn.then(|| self.vocode_mels(model, &mels)).transpose()?;
                samples.iter_mut().for_each(|samples| normalize_peak(samples));
                (render_heatmap(&attention, token_ids.len()), mels, samples)
            }
            VoiceModel::Parametric(model) => {
                let Prediction { frames, durations } = model.predict(tape, token_ids, 1.0)?;
                let samples = model.vocoder.synthesize(&frames);
                let png = render_heatmap(&build_alignment_matrix(&durations), durations.len() / STATE_COUNT);
                (png, self.stft.compute_mels(&samples), Some(samples))
            }
        };
        let speech = samples.map(|samples| Speech { sample_rate: self.stft.config.sample_rate, samples });
        Ok(ValidationExample { attention_png, mels, speech })
    }
}
