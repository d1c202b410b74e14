//! The most likely cause of a validation score near zero.

use std::collections::BTreeSet;

use checkrail_findings::{Code, Finding, Result, format_count};

use super::confusion::match_classes;
use crate::data::Sample;
use crate::inference::{DEFAULT_SCORE_THRESHOLD, Predictor};
use crate::plan::{Plan, format_resolution_hint, get_small_object_side, list_resized_instances};

/// A validation AP50 below this is diagnosed.
const LOW_AP50: f64 = 0.05;
/// A training AP50 of at least this shows that the model fits its training data.
const ADEQUATE_AP50: f64 = 0.3;
/// The number of images of each split that the diagnosis evaluates.
const SUBSET_SIZE: usize = 8;
const MIN_STEPS_FROM_PRETRAINED: u64 = 100;
const MIN_STEPS_FROM_SCRATCH: u64 = 500;

struct SubsetScores {
    ap50: f64,
    /// The fraction of the objects that are detected with a wrong class.
    misclassified_fraction: f64,
}

struct Cause {
    description: String,
    hint: String,
}

fn collect_classes(samples: &[Sample]) -> BTreeSet<usize> {
    let objects = samples.iter().flat_map(|sample| &sample.objects);
    objects.filter(|object| !object.is_ignored).map(|object| object.class).collect()
}

fn evaluate_subset(samples: &[Sample], classes: &[String], predictor: &Predictor) -> Result<SubsetScores> {
    let subset: Vec<Sample> = samples.iter().step_by(samples.len().div_ceil(SUBSET_SIZE).max(1)).cloned().collect();
    let evaluation = predictor.evaluate(&subset, classes, Some, None, |_| {})?;
    let matches = subset
        .iter()
        .zip(&evaluation.detections)
        .flat_map(|(sample, detections)| match_classes(sample, detections, DEFAULT_SCORE_THRESHOLD));
    let objects: Vec<_> = matches.filter(|entry| entry.true_class.is_some()).collect();
    let misclassified_count =
        objects.iter().filter(|entry| entry.predicted_class.is_some() && entry.is_error()).count();
    let misclassified_fraction = misclassified_count as f64 / objects.len().max(1) as f64;
    Ok(SubsetScores { ap50: evaluation.scores.ap50, misclassified_fraction })
}

/// Returns a cause that the labels alone show.
fn find_cause_in_labels(plan: &Plan) -> Option<Cause> {
    let val_classes = collect_classes(&plan.val);
    let sides = list_resized_instances(plan.settings.input.imgsz, &plan.train)
        .map(|object| object.rect.width().min(object.rect.height()));
    let small_side = get_small_object_side(&plan.settings);
    if val_classes.is_empty() {
        Some(Cause {
            description: "the validation images hold no objects".into(),
            hint: "give --val data that has objects".into(),
        })
    } else if collect_classes(&plan.train).is_disjoint(&val_classes) {
        let description = "no class of the validation images is in the training images".into();
        Some(Cause { description, hint: "use the same class names in both splits".into() })
    } else if 2 * sides.clone().filter(|&side| side < small_side).count() > sides.count() {
        let description = format!("most objects are under {small_side} px after resizing");
        Some(Cause { description, hint: format_resolution_hint(&plan.settings, &plan.train) })
    } else {
        None
    }
}

fn find_cause_in_predictions(plan: &Plan, predictor: &Predictor, step_count: u64) -> Result<Cause> {
    let train_ap50 = evaluate_subset(&plan.train, &plan.classes, predictor)?.ap50;
    let is_from_scratch = plan.settings.sources.weights.as_deref() == Some("none");
    let min_step_count = if is_from_scratch { MIN_STEPS_FROM_SCRATCH } else { MIN_STEPS_FROM_PRETRAINED };
    Ok(if train_ap50 >= ADEQUATE_AP50 {
        if evaluate_subset(&plan.val, &plan.classes, predictor)?.misclassified_fraction >= 0.5 {
            Cause {
                description: "the objects are found, but under other classes".into(),
                hint: "check that both splits have the same class names and indices".into(),
            }
        } else {
            Cause {
                description: format!(
                    "it scores {train_ap50:.2} on training images, so the validation images or their labels have a \
                     different distribution"
                ),
                hint: "look at the worst validation images in report.html, and train on images like them".into(),
            }
        }
    } else if is_from_scratch && plan.settings.architecture.family.count_queries().is_some() {
        Cause {
            description: format!(
                "it took {} from random weights, and a set-prediction model needs tens of thousands",
                format_count(step_count as usize, "step")
            ),
            hint: "start from pretrained weights, or use --model auto".into(),
        }
    } else if step_count < min_step_count {
        let initialization = if is_from_scratch { " from random weights" } else { "" };
        Cause {
            description: format!("it took only {}{initialization}", format_count(step_count as usize, "step")),
            hint: "train longer, with --resume and --epochs".into(),
        }
    } else {
        Cause {
            description: "its score on the training images is low too, so the boxes may not enclose the objects".into(),
            hint: "look at the augmented samples in report.html; if they are correct, lower --lr and raise --epochs"
                .into(),
        }
    })
}

/// Returns a note if `ap50`, the best validation AP50 of a run of `step_count` steps, is near zero.
pub fn diagnose_low_score(plan: &Plan, predictor: &Predictor, step_count: u64, ap50: f64) -> Result<Option<Finding>> {
    if ap50 >= LOW_AP50 || !plan.settings.architecture.predicts_boxes() {
        return Ok(None);
    }
    let Cause { description, hint } =
        find_cause_in_labels(plan).map_or_else(|| find_cause_in_predictions(plan, predictor, step_count), Ok)?;
    let message = format!("AP50 is {ap50:.3} after step {step_count}; the likely reason is that {description}");
    Ok(Some(Finding::note(Code::LearnedLittle, message).hint(hint)))
}
