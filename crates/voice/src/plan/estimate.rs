//! The workload of a voice's run, from a profiling pass on one clip of the mean length.

use checkrail_engine::{Backend, Params, Tape};
use checkrail_findings::Result;
use checkrail_train::planner::Workload;

use crate::audio::REDUCTION_FACTOR;
use crate::data::Clip;
use crate::models::VoiceModel;
use crate::models::dctts::{SsrnSample, Text2MelSample};
use crate::models::parametric::{ParametricSample, STATE_COUNT};
use crate::settings::Settings;
use crate::vocoder::get_frame_width;

/// Validation uses the first clips up to this count, and `eval` uses all.
pub const MAX_VALIDATION_CLIP_COUNT: usize = 100;
/// Validation costs about as much as this many training samples for each clip.
const VALIDATION_COST_PER_CLIP: f64 = 6.0;
/// A step costs this multiple of the counted FLOPs, because of padding and layer norms, and because 1-D convolutions do
/// not use Winograd's algorithm.
const FLOP_OVERHEAD_FACTOR: f64 = 1.6;
/// The number of tensors of the largest size that the backward pass holds beside the saved activations.
const TEMPORARY_TENSOR_COUNT: f64 = 4.0;

pub fn profile_workload(
    settings: &Settings,
    model: &VoiceModel,
    params: &Params,
    backend: &dyn Backend,
    train: &[Clip],
    val: &[Clip],
) -> Result<Workload> {
    let compute_mean =
        |get_length: fn(&Clip) -> usize| train.iter().map(get_length).sum::<usize>().div_ceil(train.len().max(1));
    let token_count = compute_mean(|clip| clip.token_ids.len());
    let time_step_count = compute_mean(|clip| clip.time_step_count);
    let mut tape = Tape::training(backend, params);
    match model {
        VoiceModel::DcTts(model) if settings.stage.has_text2mel() => {
            let mels = vec![0.0; time_step_count * model.mel_count];
            model.forward_teacher_forced(&mut tape, &[Text2MelSample::new(vec![1; token_count], mels)])?;
        }
        VoiceModel::DcTts(_) => {}
        VoiceModel::Parametric(model) => {
            let frame_count = REDUCTION_FACTOR * time_step_count;
            let mut durations = vec![0; STATE_COUNT * (token_count + 1)];
            durations[0] = frame_count as u32;
            let frames = vec![0.0; frame_count * get_frame_width(settings.audio.n_mels)];
            model.add_losses(
                &mut tape,
                &[ParametricSample { token_ids: vec![1; token_count], durations, frames, dropout_seed: 0 }],
            )?;
        }
    }
    // SSRN's activations do not grow with the clip, since it trains on segments.
    let length_ratios = train.iter().map(|clip| {
        (clip.token_ids.len() as f64 / token_count as f64).max(clip.time_step_count as f64 / time_step_count as f64)
    });
    let longest_clip_extra_bytes = (length_ratios.fold(1.0, f64::max) - 1.0) * tape.cost_stats().saved_activation_bytes;
    if let VoiceModel::DcTts(model) = model
        && settings.stage.has_ssrn()
    {
        let segment_length = time_step_count.min(settings.ssrn_segment_steps);
        let mels = vec![0.0; segment_length * model.mel_count];
        let magnitudes = vec![0.0; REDUCTION_FACTOR * segment_length * model.bin_count];
        model.add_ssrn_loss(&mut tape, &[SsrnSample { mels, magnitudes, dropout_seed: 0 }])?;
    }
    let cost = tape.cost_stats();
    let sample_flops = FLOP_OVERHEAD_FACTOR * cost.flop_count;
    let validated = &val[..val.len().min(MAX_VALIDATION_CLIP_COUNT)];
    let is_autoregressive = settings.stage.has_text2mel() && !settings.is_parametric();
    let count_passes = |clip: &Clip| if is_autoregressive { clip.time_step_count } else { 1 };
    Ok(Workload {
        epoch_sample_count: train.len(),
        sample_flops,
        sample_activation_bytes: cost.saved_activation_bytes
            + longest_clip_extra_bytes
            + TEMPORARY_TENSOR_COUNT * cost.max_tensor_bytes,
        validation_flops: VALIDATION_COST_PER_CLIP * validated.len() as f64 * sample_flops,
        validation_pass_count: validated.iter().map(count_passes).sum(),
        ..Workload::default()
    })
}
