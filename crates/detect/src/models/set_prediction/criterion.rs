//! The losses of set prediction. Each decoder layer and each group of queries is matched to the objects separately.

use checkrail_engine::{
    ClassificationLoss, Loss, LossReduction, Rect, Result, Size, SparseTarget, Tape, Tensor, Var, sigmoid,
};
use rayon::prelude::*;

use super::assignment::{GIOU_WEIGHT, L1_WEIGHT, QueryTarget, assign_queries};
use super::point_losses::{MaskMatch, PointSampler};
use super::{QueryPredictions, SetPredictorConfig};
use crate::models::Batch;
use crate::models::matcher::overlaps_ignored_region;
use crate::structures::{Instance, Targets};

/// Under a softmax, a matched query's loss has this many times the weight of a background query's.
const FOREGROUND_WEIGHT: usize = 10;
const FOCAL_ALPHA: f32 = 0.25;
const FOCAL_GAMMA: f32 = 2.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClassCriterion {
    /// DETR's cross-entropy. Class output 0 is the background.
    Softmax,
    /// A sigmoid for each class, whose target grows with the IoU of the query's box (Cai et al. 2023).
    IouAware,
}

impl ClassCriterion {
    /// Returns the index of the first class output that is not the background.
    pub(super) fn get_first_label(self) -> usize {
        usize::from(self == Self::Softmax)
    }

    /// Returns the cost of assigning an object of `label` to a query with `logits`.
    fn compute_cost(self, logits: &[f32], label: usize) -> f32 {
        if self == Self::Softmax {
            return -ClassificationLoss::Softmax.probabilities(logits).nth(label).unwrap_or(0.0);
        }
        let compute_focal_loss = |logit: f32| {
            let log_likelihood = logit.min(0.0) - (-logit.abs()).exp().ln_1p();
            -sigmoid(-logit).powf(FOCAL_GAMMA) * log_likelihood
        };
        let logit = logits[label];
        FOCAL_ALPHA * compute_focal_loss(logit) - (1.0 - FOCAL_ALPHA) * compute_focal_loss(-logit)
    }
}

/// One image's [`Targets`], as fractions of its box frame.
struct ImageTargets {
    objects: Vec<QueryTarget>,
    ignored_regions: Vec<Rect>,
}

impl ImageTargets {
    fn new(targets: &Targets, box_frame: Size<f32>, criterion: ClassCriterion) -> Self {
        let normalize = |rect: &Rect| rect.scale([box_frame.width.recip(), box_frame.height.recip()]);
        let to_object = |instance: &Instance| {
            let rect = normalize(&instance.rect);
            let [x, y] = rect.center();
            let label = criterion.get_first_label() + instance.class;
            QueryTarget { rect, cxcywh: [x, y, rect.width(), rect.height()], label }
        };
        Self {
            objects: targets.instances.iter().map(to_object).collect(),
            ignored_regions: targets.ignored_regions.iter().map(normalize).collect(),
        }
    }
}

/// What a query is trained toward.
#[derive(Clone, Copy)]
enum QueryLabel<'a> {
    /// An object, and its index in its image.
    Object(&'a QueryTarget, usize),
    Background,
    Ignored,
}

/// Returns the label of each query of `predictions`, by image and then by group. `mask_logits` are its result of
/// [`PointSampler::compute_cost_logits`].
fn label_queries<'a>(
    predictions: &QueryPredictions,
    targets: &'a [ImageTargets],
    config: SetPredictorConfig,
    has_fixed_matching: bool,
    mask_logits: Option<(&PointSampler, &Var)>,
) -> Result<Vec<QueryLabel<'a>>> {
    let [_, _, query_count, label_count] = predictions.logits.shape();
    let group_size = (query_count / config.group_count).max(1);
    let group_logits = predictions.logits.tensor().as_f32_slice()?.par_chunks((group_size * label_count).max(1));
    let group_boxes = predictions.boxes.tensor().as_f32_slice()?.as_chunks::<4>().0.par_chunks(group_size);
    let groups = group_logits.zip(group_boxes).enumerate().map(|(group_index, (logits, boxes))| {
        let ImageTargets { objects, ignored_regions } = &targets[group_index / config.group_count];
        let label_unmatched = |&cxcywh: &[f32; 4]| {
            let is_ignored =
                ignored_regions.iter().any(|region| overlaps_ignored_region(&Rect::from_cxcywh(cxcywh), region));
            if is_ignored { QueryLabel::Ignored } else { QueryLabel::Background }
        };
        let mut labels: Vec<QueryLabel> = boxes.iter().map(label_unmatched).collect();
        if has_fixed_matching {
            labels
                .iter_mut()
                .zip(objects)
                .enumerate()
                .for_each(|(index, (label, object))| *label = QueryLabel::Object(object, index));
            return Ok(labels);
        }
        let compute_class_costs = |label| {
            logits
                .chunks(label_count)
                .map(|row| config.class_cost * config.class_criterion.compute_cost(row, label))
                .collect()
        };
        let mut mask_costs = Vec::new();
        if let Some((sampler, logits)) = mask_logits {
            let length = group_size * logits.tensor().channels();
            mask_costs = sampler.compute_costs(
                group_index / config.group_count,
                &logits.tensor().as_f32_slice()?[group_index * length..][..length],
            );
        }
        for pair in assign_queries(boxes, objects, compute_class_costs, &mask_costs)? {
            labels[pair.query_index] = QueryLabel::Object(&objects[pair.target_index], pair.target_index);
        }
        Ok(labels)
    });
    Ok(groups.collect::<Result<Vec<_>>>()?.concat())
}

/// Lists the row and the object of each matched query.
fn list_matches<'a>(labels: &[QueryLabel<'a>]) -> impl Iterator<Item = (usize, &'a QueryTarget)> {
    labels.iter().enumerate().filter_map(|(row, label)| match label {
        QueryLabel::Object(object, _) => Some((row, *object)),
        _ => None,
    })
}

/// Lists the matched queries whose objects have masks. Each image has `query_count` of `labels`.
fn list_mask_matches(labels: &[QueryLabel], query_count: usize, sampler: &PointSampler) -> Vec<MaskMatch> {
    let matches = labels.iter().enumerate().filter_map(|(row, label)| match *label {
        QueryLabel::Object(_, target_index) => {
            Some(MaskMatch { image_index: row / query_count, query_index: row % query_count, target_index })
        }
        _ => None,
    });
    matches.filter(|pair| sampler.has_mask(pair.image_index, pair.target_index)).collect()
}

/// Adds the weighted mean of the cross-entropy of all queries.
fn add_softmax_loss(tape: &mut Tape, predictions: &QueryPredictions, labels: &[QueryLabel]) -> Result<()> {
    let create_target = |row, target| SparseTarget { row, column: 0, target };
    let foreground = Vec::from_iter(list_matches(labels).map(|(row, object)| create_target(row, object.label)));
    let background_rows = (0..labels.len()).filter(|&row| matches!(labels[row], QueryLabel::Background));
    let background = Vec::from_iter(background_rows.map(|row| create_target(row, 0)));
    // Ignored queries count, so that every layer has the same normalizer.
    let normalizer = labels.len() + (FOREGROUND_WEIGHT - 1) * foreground.len();
    let class_count = predictions.logits.tensor().channels();
    for (targets, weight) in [(foreground, FOREGROUND_WEIGHT as f32), (background, 1.0)] {
        let loss = Loss::CrossEntropy { targets, class_count, kind: ClassificationLoss::Softmax };
        tape.add_loss(LossReduction { name: "class", weight, normalizer }, &predictions.logits, &loss)?;
    }
    Ok(())
}

fn create_iou_aware_loss(predictions: &QueryPredictions, labels: &[QueryLabel]) -> Result<Loss> {
    let boxes = predictions.boxes.tensor().as_f32_slice()?.as_chunks::<4>().0;
    let targets = list_matches(labels).map(|(row, object)| SparseTarget {
        row,
        column: object.label,
        target: Rect::from_cxcywh(boxes[row]).iou(&object.rect),
    });
    Ok(Loss::IouAwareBce {
        targets: targets.collect(),
        ignored_rows: (0..labels.len()).filter(|&row| matches!(labels[row], QueryLabel::Ignored)).collect(),
        alpha: FOCAL_ALPHA,
        gamma: FOCAL_GAMMA,
    })
}

/// Adds the class and box losses of each of `predictions` to `tape`, and with a `point_sampler` the mask losses.
/// `box_frames` has one entry for each image of `batch`.
pub(super) fn add_losses(
    tape: &mut Tape,
    predictions: &[QueryPredictions],
    batch: &Batch,
    box_frames: &[Size<f32>],
    config: SetPredictorConfig,
    point_sampler: Option<&PointSampler>,
) -> Result<()> {
    let mut mask_logits = Vec::new();
    for (layer_index, layer) in predictions.iter().enumerate() {
        mask_logits.extend(
            point_sampler.map(|sampler| sampler.compute_cost_logits(tape, layer_index, &layer.features)).transpose()?,
        );
    }
    let outputs = predictions.iter().flat_map(|layer| [&layer.logits, &layer.boxes]).chain(&mask_logits);
    Tensor::copy_to_host(&Vec::from_iter(outputs.map(Var::tensor)))?;
    let targets: Vec<ImageTargets> = (batch.targets.iter().zip(box_frames))
        .map(|(targets, &box_frame)| ImageTargets::new(targets, box_frame, config.class_criterion))
        .collect();
    let layer_labels: Vec<Vec<QueryLabel>> = predictions
        .par_iter()
        .enumerate()
        .map(|(index, layer)| {
            label_queries(layer, &targets, config, batch.has_fixed_matching, point_sampler.zip(mask_logits.get(index)))
        })
        .collect::<Result<_>>()?;
    let normalizer = config.group_count * targets.iter().map(|image| image.objects.len()).sum::<usize>();
    let reduce = |name, weight| LossReduction { name, weight, normalizer };
    for (layer_index, (layer, labels)) in predictions.iter().zip(&layer_labels).enumerate() {
        match config.class_criterion {
            ClassCriterion::Softmax => add_softmax_loss(tape, layer, labels)?,
            ClassCriterion::IouAware => {
                tape.add_loss(reduce("class", 1.0), &layer.logits, &create_iou_aware_loss(layer, labels)?)?;
            }
        }
        let box_targets =
            list_matches(labels).map(|(row, object)| SparseTarget { row, column: 0, target: object.cxcywh });
        let targets = Vec::from_iter(box_targets);
        tape.add_loss(reduce("box_l1", L1_WEIGHT), &layer.boxes, &Loss::L1 { targets: targets.clone() })?;
        tape.add_loss(reduce("box_giou", GIOU_WEIGHT), &layer.boxes, &Loss::GeneralizedIou { targets })?;
        if let Some(sampler) = point_sampler {
            let matches = list_mask_matches(labels, layer.logits.shape()[2], sampler);
            sampler.add_losses(tape, layer_index, &layer.features, &matches, batch, config.group_count)?;
        }
    }
    Ok(())
}
