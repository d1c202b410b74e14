//! The [`Task`] that trains a voice. A step of DC-TTS updates both networks from the same clips.

use checkrail_dataset::SplitSample;
use checkrail_engine::{Backend, Params, Tape, derive_rng};
use checkrail_findings::{Finding, Result};
use checkrail_train::{SampleRef, Task, Validation, partition_load_results};
use rand::RngExt;
use rayon::prelude::*;

use crate::data::{Clip, ClipAudio};
use crate::metrics::score_clips;
use crate::models::VoiceModel;
use crate::models::dctts::{SsrnSample, Text2MelSample};
use crate::models::parametric::{ParametricModel, ParametricSample};
use crate::plan::{MAX_VALIDATION_CLIP_COUNT, Plan};
use crate::report::{ValidationExample, build_validation_section};
use crate::settings::Settings;
use crate::synthesis::Synthesizer;

/// The samples at one index are from the same clip. The lists of the other model are empty.
#[derive(Default)]
pub struct VoiceBatch {
    pub parametric_samples: Vec<ParametricSample>,
    pub text2mel_samples: Vec<Text2MelSample>,
    pub ssrn_samples: Vec<SsrnSample>,
}

pub struct VoiceTask<'a> {
    plan: &'a Plan,
    /// For each training clip, a weighted sum of its audio and text lengths. Batching by it reduces padding.
    sequence_lengths: Vec<f32>,
}

impl<'a> VoiceTask<'a> {
    pub fn new(plan: &'a Plan) -> Self {
        let token_weight = if plan.settings.is_parametric() { 0 } else { 2 };
        let sequence_lengths =
            plan.train.iter().map(|clip| (clip.time_step_count + token_weight * clip.token_ids.len()) as f32);
        Self { plan, sequence_lengths: sequence_lengths.collect() }
    }

    fn load_parametric_sample(&self, model: &ParametricModel, sample_ref: &SampleRef) -> Result<ParametricSample> {
        let clip = &self.plan.train[sample_ref.sample_index];
        Ok(ParametricSample {
            token_ids: clip.token_ids.clone(),
            durations: self.plan.alignments[sample_ref.sample_index]
                .as_ref()
                .map_err(Finding::clone)?
                .durations
                .clone(),
            frames: clip.load_vocoder_frames(&self.plan.cache, &model.vocoder)?,
            dropout_seed: derive_rng(self.plan.settings.training.seed, "sample", [sample_ref.global_index]).random(),
        })
    }

    /// Returns a whole clip with input noise for Text2Mel, and a random segment of it for SSRN.
    fn load_dctts_sample(&self, sample_ref: &SampleRef) -> Result<(Text2MelSample, SsrnSample)> {
        let Settings { training, stage, ssrn_segment_steps, input_noise, audio, .. } = &self.plan.settings;
        let clip = &self.plan.train[sample_ref.sample_index];
        let ClipAudio { mels, waveform } = clip.load_audio(&self.plan.cache)?;
        let mut rng = derive_rng(training.seed, "sample", [sample_ref.global_index]);
        let start = rng.random_range(0..=clip.time_step_count.saturating_sub(*ssrn_segment_steps));
        let end = if stage.has_ssrn() { clip.time_step_count.min(start + ssrn_segment_steps) } else { start };
        let dropout_seed = rng.random();
        let ssrn_sample = SsrnSample {
            mels: mels[start * audio.n_mels..end * audio.n_mels].into(),
            magnitudes: self.plan.cache.stft.compute_magnitudes(&waveform, start..end),
            dropout_seed,
        };
        // Uniform noise with the standard deviation `input_noise`.
        let decoder_input =
            mels.iter().map(|value| value + input_noise * 12_f32.sqrt() * (rng.random::<f32>() - 0.5)).collect();
        Ok((Text2MelSample { token_ids: clip.token_ids.clone(), mels, decoder_input, dropout_seed }, ssrn_sample))
    }

    fn get_validation_clips(&self) -> &'a [Clip] {
        &self.plan.val[..self.plan.val.len().min(MAX_VALIDATION_CLIP_COUNT)]
    }
}

impl Task for VoiceTask<'_> {
    type Batch = VoiceBatch;
    /// Audio quality keeps improving after the distortion has plateaued.
    const BEST_SCORE_TOLERANCE: f64 = 0.1;

    fn bucketing_keys(&self) -> &[f32] {
        &self.sequence_lengths
    }

    fn load_batch(&self, _: &dyn Backend, sample_refs: &[SampleRef]) -> Result<(Self::Batch, Vec<Finding>)> {
        if let VoiceModel::Parametric(model) = &self.plan.model {
            let results = sample_refs.par_iter().map(|sample_ref| self.load_parametric_sample(model, sample_ref));
            let (parametric_samples, findings) = partition_load_results(results.collect())?;
            return Ok((VoiceBatch { parametric_samples, ..VoiceBatch::default() }, findings));
        }
        let results = sample_refs.par_iter().map(|sample_ref| self.load_dctts_sample(sample_ref));
        let (samples, findings) = partition_load_results(results.collect())?;
        let (text2mel_samples, ssrn_samples) = samples.into_iter().unzip();
        Ok((VoiceBatch { text2mel_samples, ssrn_samples, ..VoiceBatch::default() }, findings))
    }

    fn describe_sample(&self, sample_index: usize) -> String {
        self.plan.train[sample_index].get_name()
    }

    fn forward(&self, tape: &mut Tape, batch: &Self::Batch, _step: u64) -> Result<()> {
        let Plan { settings, model, .. } = self.plan;
        let model = match model {
            VoiceModel::Parametric(model) => return Ok(model.add_losses(tape, &batch.parametric_samples).map(drop)?),
            VoiceModel::DcTts(model) => model,
        };
        if settings.stage.has_text2mel() {
            model.add_text2mel_losses(tape, &batch.text2mel_samples, settings.guided_attention_weight)?;
        }
        if settings.stage.has_ssrn() {
            model.add_ssrn_loss(tape, &batch.ssrn_samples)?;
        }
        Ok(())
    }

    fn validation_cost(&self) -> f64 {
        self.plan.estimate.validation_cost_in_samples
    }

    fn get_validation_sample_count(&self) -> usize {
        self.get_validation_clips().len()
    }

    /// The score is `100 / (1 + distortion + magnitude_error)`, with both errors in dB, so that higher is better.
    fn validate(&self, backend: &dyn Backend, params: &Params, _step: u64) -> Result<Option<Validation<'_>>> {
        let Plan { settings, model, cache, trained_stage, .. } = self.plan;
        let clips = self.get_validation_clips();
        let Some(example_clip) = clips.first() else { return Ok(None) };
        let synthesizer = Synthesizer { backend, params, model, stft: &cache.stft };
        let (scores, findings) = score_clips(&synthesizer, clips, cache, settings.stage)?;
        let Some(scores) = scores else {
            // The trainer stops if no validation sample can be loaded, and needs the findings to report the cause.
            return Ok(Some(Validation {
                score: f64::NEG_INFINITY,
                summary: "val  no clip can be read".into(),
                details: serde_json::Value::Null,
                findings,
                artifacts: Vec::new(),
                report_sections: Box::new(Vec::new),
            }));
        };
        let synthesize_example = || synthesizer.synthesize_example(&example_clip.token_ids, trained_stage.has_ssrn());
        let example = trained_stage.has_text2mel().then(synthesize_example).transpose()?;
        let mut artifacts = Vec::new();
        if let Some(ValidationExample { attention_png, speech, .. }) = &example {
            artifacts.push(("attention.png", attention_png.clone()));
            artifacts.extend(speech.as_ref().map(|speech| ("speech.wav", speech.to_wav())));
        }
        let sections = example.into_iter().map(|example| build_validation_section(self.plan, example_clip, example));
        Ok(Some(Validation {
            score: 100.0 / (1.0 + scores.distortion.unwrap_or(0.0) + scores.magnitude_error.unwrap_or(0.0)),
            summary: format!("val  {scores}"),
            details: serde_json::json!(scores),
            findings,
            artifacts,
            report_sections: Box::new(|| sections.collect()),
        }))
    }
}
