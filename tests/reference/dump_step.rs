//! Runs one training step on all images of a data set at their original size. Saves its gradients, losses, ReLU outputs
//! and sampled anchors and RoIs, for the tests against PyTorch.
//!
//! `dump-step MODEL DATA OUT [SETTING=VALUE]...`

use std::path::Path;

use checkrail::{Device, Overrides, Summary};
use checkrail_detect::data::{Dataset, DatasetOptions, attach_masks};
use checkrail_detect::models::{Batch, Model};
use checkrail_detect::structures::Targets;
use checkrail_detect::{Instance, ModelDescription, read_model_description};
use checkrail_engine::{DType, ImageInput, Param, Tape, derive_rng};
use checkrail_train::resolve_model_path;
use checkrail_weights::{CheckpointTensor, WeightFile, load_strict, save_checkpoint};
use serde_json::{Map, Value, json};

fn load_batch(data_path: &Path) -> checkrail::Result<Batch> {
    let mut dataset = Dataset::load(data_path, &DatasetOptions::default(), &mut Summary::default())?;
    attach_masks(&mut dataset.samples.iter_mut().collect::<Vec<_>>(), &dataset.classes, None, &mut Summary::default())?;
    let mut batch = Batch::default();
    for (sample, index) in dataset.samples.iter().zip(0..) {
        let instances = sample.objects.iter().map(|object| Instance {
            mask: object.segmentation.as_ref().map(|segmentation| segmentation.to_mask(sample.size)),
            ..Instance::from_ground_truth(object.rect, object.class)
        });
        let semantic_mask = sample.mask.as_ref().map(|mask_file| mask_file.decode(sample.size)).transpose()?;
        batch.images.push(sample.decode(dataset.pixel_range)?.into());
        batch.targets.push(Targets { instances: instances.collect(), semantic_mask, ..Targets::default() });
        batch.rngs.push(derive_rng(0, "reference", [index]));
    }
    Ok(batch)
}

fn serialize_targets((Targets { instances, .. }, image): (&Targets, &ImageInput)) -> Value {
    let classes: Vec<usize> = instances.iter().map(|instance| instance.class).collect();
    let masks = instances.iter().filter_map(|instance| Some(instance.mask.as_ref()?.to_coco_rle(image.size())));
    json!({"boxes": Vec::from_iter(instances.rects()), "classes": classes, "masks": Vec::from_iter(masks)})
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, model_path, data_path, output_path, assignments @ ..] = &arguments[..] else {
        return Err("usage: dump-step MODEL DATA OUT [SETTING=VALUE]...".into());
    };
    let mut overrides = Overrides::default();
    assignments.iter().try_for_each(|assignment| overrides.parse_assignment(assignment))?;
    let backend = overrides.resolve(Device::default())?.open_backend()?;

    let file = WeightFile::open(&resolve_model_path(Path::new(model_path))?)?;
    let ModelDescription { settings, classes } = read_model_description(&file)?;
    let (model, mut params) = Model::build(&settings.architecture, settings.input.normalization, &classes)?;
    load_strict(&mut params, &file)?;

    let batch = load_batch(Path::new(data_path))?;
    let mut tape = Tape::training(&*backend, &params);
    let sampled_targets = model.compute_losses(&mut tape, &batch)?;
    let relu_outputs: Vec<_> = tape.relu_outputs().filter(|output| output.dtype() == DType::F32).cloned().collect();
    let gradients = tape.backward()?;

    let losses: Map<_, _> = gradients.losses.iter().map(|term| (term.name.into(), term.mean().into())).collect();
    let targets: Vec<Value> = batch.targets.iter().zip(&batch.images).map(serialize_targets).collect();
    let metadata = json!({"losses": losses, "sampled_targets": sampled_targets, "targets": targets});
    // Each gradient is saved as its parameter would be, under the same name and in PyTorch's layout.
    let param_grads: Vec<Param> = (params.iter().zip(gradients.tensors()))
        .filter_map(|(param, gradient)| Some(Param { value: gradient.clone()?, ..param.clone() }))
        .collect();
    let relu_tensors =
        relu_outputs.iter().enumerate().map(|(index, output)| CheckpointTensor::State(format!("relu.{index}"), output));
    let tensors: Vec<_> = param_grads.iter().map(CheckpointTensor::Weight).chain(relu_tensors).collect();
    Ok(save_checkpoint(Path::new(output_path), &metadata, &tensors)?)
}
