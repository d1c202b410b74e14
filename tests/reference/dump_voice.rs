//! Runs one forward and backward pass on all clips of a dataset, and saves the batch, the outputs, the losses and the
//! gradients for the tests and the benchmark against PyTorch.
//!
//! `dump-voice OUT [SETTING=VALUE]...`

use std::path::Path;

use checkrail::{Overrides, Plan, Summary};
use checkrail_engine::{Param, Tape, Tensor};
use checkrail_train::{SampleRef, Task};
use checkrail_voice::VoiceTask;
use checkrail_voice::models::VoiceModel;
use checkrail_weights::{CheckpointTensor, save_checkpoint};
use serde_json::json;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, output_path, assignments @ ..] = &arguments[..] else {
        return Err("usage: dump-voice OUT [SETTING=VALUE]...".into());
    };
    let mut overrides = Overrides::default();
    assignments.iter().try_for_each(|assignment| overrides.parse_assignment(assignment))?;
    let Plan::Voice(plan) = checkrail::check(overrides.set("val", "none"), &mut Summary::default())? else {
        return Err("`data` must be a speech dataset".into());
    };
    let backend = plan.settings.device.open_backend()?;
    let mut params = plan.create_params()?;
    plan.initialize_params(&mut params)?;
    let sample_refs: Vec<SampleRef> =
        (0..plan.train.len()).map(|index| SampleRef { sample_index: index, global_index: index as u64 }).collect();
    let (batch, _) = VoiceTask::new(&plan).load_batch(&*backend, &sample_refs)?;

    let mut tape = Tape::training(&*backend, &params);
    let mut named_tensors: Vec<(String, Tensor)> = Vec::new();
    let mut token_ids = Vec::new();
    match &plan.model {
        VoiceModel::DcTts(model) => {
            let mel_logits =
                model.add_text2mel_losses(&mut tape, &batch.text2mel_samples, plan.settings.guided_attention_weight)?;
            named_tensors.push(("logits.mel".into(), mel_logits.tensor().clone()));
            let magnitude_logits = model.add_ssrn_loss(&mut tape, &batch.ssrn_samples)?;
            named_tensors.push(("logits.magnitude".into(), magnitude_logits.tensor().clone()));
            for (index, (text2mel, ssrn)) in batch.text2mel_samples.iter().zip(&batch.ssrn_samples).enumerate() {
                for (name, values) in
                    [("mels", &text2mel.mels), ("excerpt", &ssrn.mels), ("magnitudes", &ssrn.magnitudes)]
                {
                    named_tensors.push((format!("{name}.{index}"), Tensor::from_slice(values)?));
                }
                token_ids.push(&text2mel.token_ids);
            }
        }
        VoiceModel::Parametric(model) => {
            let output = model.add_losses(&mut tape, &batch.parametric_samples)?;
            for (name, value) in
                [("frames", output.frames), ("log_durations", output.log_durations), ("pitches", output.pitches)]
            {
                named_tensors.push((format!("output.{name}"), value.tensor().clone()));
            }
            for (index, sample) in batch.parametric_samples.iter().enumerate() {
                let durations = Vec::from_iter(sample.durations.iter().map(|&duration| duration as f32));
                for (name, values) in [("frames", &sample.frames), ("durations", &durations)] {
                    named_tensors.push((format!("{name}.{index}"), Tensor::from_slice(values)?));
                }
                token_ids.push(&sample.token_ids);
            }
        }
    }
    let gradients = tape.backward()?;
    let losses: serde_json::Map<_, _> =
        gradients.losses.iter().map(|term| (term.name.into(), term.mean().into())).collect();
    // Saved as parameters, the gradients are converted to PyTorch's layout.
    let param_grads: Vec<Param> = (params.iter().zip(gradients.tensors()))
        .filter_map(|(param, gradient)| Some(Param { value: gradient.clone()?, ..param.clone() }))
        .collect();
    let states = named_tensors.iter().map(|(name, tensor)| CheckpointTensor::State(name.clone(), tensor));
    let tensors: Vec<_> = param_grads.iter().map(CheckpointTensor::Weight).chain(states).collect();
    Ok(save_checkpoint(Path::new(output_path), &json!({"losses": losses, "ids": token_ids}), &tensors)?)
}
