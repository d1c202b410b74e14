//! What `--model auto` starts from on a CPU: a detector pretrained on COCO if its class-agnostic recall on the data is
//! high, else a Faster R-CNN on MobileNetV3, else one on the default backbone. With a low recall the pretrained detector
//! is less accurate, since a CPU trains it at a low resolution and with a frozen backbone.

use checkrail_config::{Overrides, SettingGroup};
use checkrail_findings::{Code, Finding, Result};
use checkrail_train::Device;

use super::PlanPurpose;
use super::auto::{compute_quantile, list_resized_instances};
use super::run_data::RunData;
use crate::data::{Sample, select_evenly_with_objects};
use crate::import::{LoadedModel, download_backbone_weights, load_default_detector};
use crate::inference::{Predictor, par_map_bounded};
use crate::models::Architecture;
use crate::models::backbone::mobilenet_v3::MOBILENET_V3;
use crate::models::registry::{AUTO_MODEL_NAME, PRETRAINED_CANDIDATE};
use crate::settings::Settings;
use crate::structures::Instance;
use crate::transforms::preprocess::{PreprocessConfig, Resize};

/// Like the settings of the architecture and the input, these have values that suit only one model.
const OTHER_MODEL_KEYS: [&str; 3] = ["load_predictors", "lr", "masks"];
/// These choose a backbone, or have values that may suit only the default one.
const DEFAULT_BACKBONE_KEYS: [&str; 4] = ["backbone", "freeze", "optimiser", "strides"];
const PROBE_IMAGE_COUNT: usize = 12;
/// The smallest size that the pretrained detector is trained at.
const PROBE_RESIZE: Resize = Resize::Between(320, 533);
/// An object counts as found if one of the best detections has this IoU with it.
const MIN_IOU: f32 = 0.5;
/// The detector also outlines drawn shapes, but with low scores, and then its frozen features cannot classify them.
const MIN_SCORE: f32 = 0.5;
/// The number of an image's best detections that are considered, for each of its objects.
const DETECTIONS_PER_OBJECT: usize = 2;
const MIN_RECALL: f32 = 0.6;
/// At [`PROBE_RESIZE`], smaller objects span less than one location of the detector's feature map.
const MIN_MEDIAN_OBJECT_SIZE: f32 = 32.0;
/// Frozen features separate a few classes well, and the convolutional model learns many fine classes sooner.
const MAX_CLASS_COUNT: usize = 10;
/// In a run below any of these limits, the download and the measurement would take longer than the training.
const MIN_SECONDS: f64 = 30.0;
const MIN_STEP_COUNT: u64 = 100;
const MIN_EPOCH_COUNT: u64 = 3;

/// Whether no override shapes the model or its input, and the run and its data suit the pretrained detector.
fn is_detector_eligible(settings: &Settings, overrides: &Overrides, data: &RunData) -> bool {
    let train = &data.partition.train;
    let declarations = [Architecture::declarations(), PreprocessConfig::declarations()].concat();
    let mut model_keys =
        declarations.iter().map(|setting| setting.key).filter(|&key| key != "instance_masks").chain(OTHER_MODEL_KEYS);
    let training = &settings.training;
    let object_sizes = list_resized_instances(PROBE_RESIZE, train).map(|object| object.rect.area().sqrt());
    !model_keys.any(|key| overrides.contains_key(key))
        && training.time.is_none_or(|time| time.0 >= MIN_SECONDS)
        && training.steps.is_none_or(|count| count >= MIN_STEP_COUNT)
        && training.epochs.is_none_or(|count| count >= MIN_EPOCH_COUNT)
        && data.classes.len() <= MAX_CLASS_COUNT
        && compute_quantile(object_sizes, 0.5) >= MIN_MEDIAN_OBJECT_SIZE
}

/// Returns the fraction of the objects of `sample` that the best of `detections` find, regardless of class.
fn compute_recall(sample: &Sample, detections: &[Instance]) -> f32 {
    let objects = Vec::from_iter(sample.objects.iter().filter(|object| !object.is_ignored));
    let best_detections = &detections[..detections.len().min(DETECTIONS_PER_OBJECT * objects.len())];
    let found =
        objects.iter().filter(|object| best_detections.iter().any(|best| best.rect.iou(&object.rect) >= MIN_IOU));
    found.count() as f32 / objects.len().max(1) as f32
}

/// Returns the mean recall of `detector` on `samples`. An unreadable image has none.
fn measure_recall(detector: &LoadedModel, settings: &Settings, samples: &[&Sample]) -> Result<f32> {
    let LoadedModel { description, model, params, .. } = detector;
    let backend = &*Device { device: "cpu".into(), ..Device::default() }.open_backend()?;
    let input = &PreprocessConfig { imgsz: PROBE_RESIZE, ..description.settings.input.clone() };
    let predictor = Predictor::new(backend, params, model, input);
    let measure_sample = |sample: &&Sample| -> Result<f32> {
        let Ok(image) = sample.decode(settings.input.white_level) else { return Ok(0.0) };
        let prediction = predictor.predict(&image, MIN_SCORE, predictor.compute_limits(sample.size), 1.0)?;
        Ok(compute_recall(sample, &prediction.detections))
    };
    Ok(par_map_bounded(samples, measure_sample).sum::<Result<f32>>()? / samples.len().max(1) as f32)
}

/// Returns the note of a plan that is made without the measurement.
fn describe_pending_choice() -> Finding {
    let name = PRETRAINED_CANDIDATE.name;
    let message = format!(
        "this is the plan of auto's convolutional model; `train` uses {name} instead if that finds these objects"
    );
    Finding::note(Code::ModelChoice, message)
        .hint(format!("--model {name} or --backbone mobilenet-v3 makes the choice"))
}

/// Returns the note on a candidate `name` if `error` is a failed download, and otherwise `error`.
fn report_unavailable(name: &str, error: Finding) -> Result<Finding> {
    if error.code != Code::Download {
        return Err(error);
    }
    let message = format!("auto uses its next choice, since {name} is unavailable: {}", error.message);
    Ok(Finding::note(Code::ModelChoice, message).hint(error.hint))
}

/// Returns the name of the model to train, and a note with the reason.
fn select_model(settings: &Settings, train: &[Sample]) -> Result<(&'static str, Finding)> {
    let name = PRETRAINED_CANDIDATE.name;
    let detector = match load_default_detector(&PRETRAINED_CANDIDATE, settings) {
        Ok(detector) => detector,
        Err(error) => return Ok((AUTO_MODEL_NAME, report_unavailable(name, error)?)),
    };
    let samples = select_evenly_with_objects(train, PROBE_IMAGE_COUNT);
    let recall = measure_recall(&detector, settings, &samples)?;
    let (model, choice, hint) = match recall >= MIN_RECALL {
        true => (name, name, "--backbone mobilenet-v3 trains the convolutional model, which predicts faster".into()),
        false => (AUTO_MODEL_NAME, "its convolutional model", format!("--model {name} trains that one regardless")),
    };
    let message = format!(
        "auto uses {choice}: without training, {name} finds {:.0}% of the objects in {} of these images, and {:.0}% is \
         needed",
        100.0 * recall,
        samples.len(),
        100.0 * MIN_RECALL
    );
    Ok((model, Finding::note(Code::ModelChoice, message).hint(hint)))
}

/// Sets the model or the backbone of `settings`, if they are those of `auto`. The run has default weights and a CPU.
pub fn select_candidate(
    settings: &mut Settings,
    overrides: &Overrides,
    data: &RunData,
    purpose: PlanPurpose,
    findings: &mut Vec<Finding>,
) -> Result<()> {
    if settings.sources.model != AUTO_MODEL_NAME || DEFAULT_BACKBONE_KEYS.iter().any(|key| overrides.contains_key(key))
    {
        return Ok(());
    }
    if is_detector_eligible(settings, overrides, data) {
        let (model, note) = match purpose {
            PlanPurpose::Check => (AUTO_MODEL_NAME, describe_pending_choice()),
            PlanPurpose::Train => select_model(settings, &data.partition.train)?,
        };
        settings.sources.model = model.into();
        findings.push(note);
        if model != AUTO_MODEL_NAME {
            return Ok(());
        }
    }
    if let PlanPurpose::Train = purpose
        && let Err(error) = download_backbone_weights(MOBILENET_V3, settings)
    {
        findings.push(report_unavailable(MOBILENET_V3.name, error)?);
    } else {
        settings.architecture.backbone_config.spec = MOBILENET_V3;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use checkrail_engine::Rect;

    use super::*;
    use crate::structures::Annotation;

    #[test]
    fn recall_counts_only_the_best_detections_and_ignores_their_classes() {
        let create_rect = |index: usize| Rect::new(0.0, 0.0, 9.0, 9.0).translate([10.0 * index as f32, 0.0]);
        let create_object =
            |index| Annotation { rect: create_rect(index), class: 0, is_ignored: index == 2, segmentation: None };
        let sample = Sample { objects: (0..3).map(create_object).collect(), ..Sample::default() };
        let detections = [7, 2, 1, 8, 0].map(|index| Instance::new(create_rect(index), 5, 0.5));
        assert_eq!(compute_recall(&sample, &detections), 0.5);
        assert_eq!(compute_recall(&sample, &detections[1..]), 1.0);
        assert_eq!(compute_recall(&sample, &[]), 0.0);
    }
}
