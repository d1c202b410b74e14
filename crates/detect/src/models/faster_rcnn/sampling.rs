//! Samples the anchors and RoIs that contribute to the losses. Every count is an upper bound, so a short or empty pool
//! gives a short or empty sample.

use checkrail_engine::{Rect, Result, Rng, retain_top_k};
use rand::seq::index;

use super::FasterRcnnConfig;
use crate::models::anchors::compute_centered_iou;
use crate::models::jitter::jitter_box;
use crate::models::matcher::{LowQualityMatchPolicy, Match, match_anchors, overlaps_ignored_region};
use crate::models::{Anchors, SampledMatch, SampledRoi};
use crate::structures::{RectIndex, Targets};

/// The maximum number of ground-truth boxes appended to the proposals. A crowded image appends a random subset.
const MAX_APPENDED_GT_BOXES: usize = 2000;
/// These imitate the proposals of a trained RPN.
const JITTER_AMPLITUDES: std::ops::Range<f32> = 0.1..0.3;

/// Samples up to `max_count` elements of `pool` without replacement.
fn sample_up_to<T: Copy>(pool: &[T], max_count: usize, rng: &mut Rng) -> Vec<T> {
    index::sample(rng, pool.len(), max_count.min(pool.len())).into_iter().map(|index| pool[index]).collect()
}

/// Samples up to `sample_count` of `matches`: up to `max_positive_count` foreground, and background for the rest.
fn subsample_matches(
    matches: &[Match],
    sample_count: usize,
    max_positive_count: usize,
    rng: &mut Rng,
) -> Vec<SampledMatch> {
    let mut positive_indices = Vec::new();
    let mut negative_indices = Vec::new();
    for (index, state) in matches.iter().enumerate() {
        match state {
            Match::Foreground(_) => positive_indices.push(index),
            Match::Background => negative_indices.push(index),
            Match::Ignored => {}
        }
    }
    let mut indices = sample_up_to(&positive_indices, max_positive_count.max(1).min(sample_count), rng);
    indices.extend(sample_up_to(&negative_indices, sample_count - indices.len(), rng));
    indices.sort_unstable();
    indices.into_iter().map(|index| SampledMatch { index, target_index: matches[index].get_target_index() }).collect()
}

/// Samples the anchors of one image. `get_logits` returns the objectness logits of each level. It may block on the
/// device, so it is called only for hard negative sampling.
pub fn sample_anchors<'a>(
    anchors: &Anchors,
    targets: &Targets,
    get_logits: impl FnOnce() -> Result<Vec<&'a [f32]>>,
    config: &FasterRcnnConfig,
    rng: &mut Rng,
) -> Result<Vec<SampledMatch>> {
    let mut matches = match_anchors(anchors, targets, config.anchor_iou_thresholds, LowQualityMatchPolicy::AllTies);
    if config.anchor_top_k > 0 {
        match_top_k_anchors(&mut matches, anchors, targets, config.anchor_top_k);
    }
    let sample_count = config.rpn_batch_size_per_image;
    let hard_negatives = match (config.rpn_hard_negative_fraction * sample_count as f32 / 2.0) as usize {
        0 => Vec::new(),
        count => sample_hard_negatives(&matches, &get_logits()?, count, rng),
    };
    for &index in &hard_negatives {
        matches[index] = Match::Ignored;
    }
    let max_positive_count = (sample_count as f32 * config.rpn_positive_fraction) as usize;
    let mut samples = subsample_matches(&matches, sample_count - hard_negatives.len(), max_positive_count, rng);
    samples.extend(hard_negatives.into_iter().map(|index| SampledMatch { index, target_index: None }));
    Ok(samples)
}

/// Samples up to `count` background anchors with high objectness. Most other negatives have a negligible gradient.
fn sample_hard_negatives(matches: &[Match], level_logits: &[&[f32]], count: usize, rng: &mut Rng) -> Vec<usize> {
    let scored_anchors = level_logits.iter().copied().flatten().copied().zip(0..);
    let mut pool: Vec<(f32, usize)> =
        scored_anchors.filter(|&(_, index)| matches[index] == Match::Background).collect();
    // A larger pool prevents one unlabeled object from filling the sample.
    retain_top_k(&mut pool, 4 * count);
    let mut pool_indices: Vec<usize> = pool.into_iter().map(|(_, index)| index).collect();
    // In order of score, a rounding error that swaps two anchors would change the sample.
    pool_indices.sort_unstable();
    sample_up_to(&pool_indices, count, rng)
}

/// Also matches each target to its `top_k` best anchors. With IoU thresholds alone, a small object has one positive
/// anchor where a large one has dozens, and the RPN's recall on small objects is low.
fn match_top_k_anchors(matches: &mut [Match], anchors: &Anchors, targets: &Targets, top_k: usize) {
    for (target_index, gt_box) in (0..).zip(targets.instances.rects()) {
        let [gt_x, gt_y] = gt_box.center();
        let gt_diagonal = gt_box.width().hypot(gt_box.height());
        let compute_shape_iou = |cell_anchor: &Rect| compute_centered_iou(cell_anchor, &gt_box);
        let best_shape_iou = anchors.list_cell_anchors().map(compute_shape_iou).fold(0.0, f32::max);
        let has_similar_shape = |cell_anchor: &Rect| compute_shape_iou(cell_anchor) >= 0.6 * best_shape_iou;
        let mut scored_anchors = Vec::new();
        anchors.visit_overlapping(&gt_box, has_similar_shape, |index, anchor| {
            // Anchors that contain the target or are inside it tie in IoU, so the center distance breaks the tie.
            let [x, y] = anchor.center();
            let score = anchor.iou(&gt_box) * (1.0 - 0.2 * (x - gt_x).hypot(y - gt_y) / gt_diagonal);
            scored_anchors.push((score, index));
        });
        retain_top_k(&mut scored_anchors, top_k);
        for &(_, index) in scored_anchors.iter().filter(|(score, _)| *score >= 0.5 * scored_anchors[0].0) {
            if !matches!(matches[index], Match::Foreground(_)) {
                matches[index] = Match::Foreground(target_index);
            }
        }
    }
}

/// Appends the ground-truth boxes and their jittered copies to `proposals`, so that every object has a positive RoI
/// from the first step on.
fn append_gt_boxes(proposals: &mut Vec<Rect>, gt_boxes: &[Rect], jitter_count: usize, rng: &mut Rng) {
    for (position, gt_box) in sample_up_to(gt_boxes, MAX_APPENDED_GT_BOXES, rng).into_iter().enumerate() {
        proposals.push(gt_box);
        if position * jitter_count < MAX_APPENDED_GT_BOXES {
            proposals.extend((0..jitter_count).map(|_| jitter_box(&gt_box, JITTER_AMPLITUDES, rng)));
        }
    }
}

/// Samples the RoIs of one image from its `proposals`, its ground-truth boxes and its annotated hard negatives.
pub fn sample_rois(
    mut proposals: Vec<Rect>,
    targets: &Targets,
    config: &FasterRcnnConfig,
    rng: &mut Rng,
) -> Vec<SampledRoi> {
    let gt_boxes: Vec<Rect> = targets.instances.rects().collect();
    append_gt_boxes(&mut proposals, &gt_boxes, config.gt_jitter_count, rng);
    let gt_index = RectIndex::new(gt_boxes.iter().copied());
    let ignored_index = RectIndex::new(targets.ignored_regions.iter().copied());
    let match_box = |rect: &Rect| {
        let ious = gt_index.find_intersecting(rect).map(|index| (rect.iou(&gt_boxes[index]), index));
        let mut ignored_regions = ignored_index.find_intersecting(rect).map(|index| &targets.ignored_regions[index]);
        // Ties go to the lowest target index.
        match ious.max_by(|first, second| first.0.total_cmp(&second.0).then(second.1.cmp(&first.1))) {
            Some((iou, index)) if iou >= config.box_fg_iou_threshold => Match::Foreground(index as u32),
            _ if ignored_regions.any(|region| overlaps_ignored_region(rect, region)) => Match::Ignored,
            _ => Match::Background,
        }
    };
    let matches: Vec<Match> = proposals.iter().map(match_box).collect();
    let sample_count = config.box_batch_size_per_image;
    let mut hard_negatives = sample_up_to(&targets.hard_negative_boxes, sample_count / 4, rng);
    hard_negatives.retain(|rect| match_box(rect) == Match::Background);
    let max_positive_count = (sample_count as f32 * config.box_positive_fraction) as usize;
    subsample_matches(&matches, sample_count - hard_negatives.len(), max_positive_count, rng)
        .into_iter()
        .map(|sample| SampledRoi { rect: proposals[sample.index], target_index: sample.target_index })
        .chain(hard_negatives.into_iter().map(|rect| SampledRoi { rect, target_index: None }))
        .collect()
}

#[cfg(test)]
mod tests {
    use checkrail_engine::{Size, derive_rng};

    use super::*;
    use crate::models::Architecture;

    fn create_rng() -> Rng {
        derive_rng(0, "test", [])
    }

    #[test]
    fn a_short_pool_gives_a_short_sample() {
        let rng = &mut create_rng();
        let positive = Match::Foreground(0);
        assert_eq!(subsample_matches(&[positive, positive, Match::Ignored], 32, 16, rng).len(), 2);
        assert_eq!(subsample_matches(&[], 32, 16, rng).len(), 0);
        let samples = subsample_matches(&[[positive; 500], [Match::Background; 500]].concat(), 256, 128, rng);
        assert_eq!(samples.len(), 256);
        assert_eq!(samples.iter().filter(|sample| sample.target_index.is_some()).count(), 128);
    }

    #[test]
    fn a_small_target_gets_top_k_anchors_and_hard_negatives_have_high_logits() {
        let anchors = Architecture::default().generate_anchors(Size::square(128)).unwrap();
        let gt_box = Rect::new(50.0, 50.0, 76.0, 74.0);
        let logits: Vec<f32> = (0..anchors.count).map(|index| -(index as f32)).collect();
        let config = FasterRcnnConfig { anchor_top_k: 12, rpn_hard_negative_fraction: 0.5, ..Default::default() };
        let targets = Targets::from_rects(&[gt_box]);
        let samples = sample_anchors(&anchors, &targets, || Ok(vec![&logits]), &config, &mut create_rng()).unwrap();
        let positives = samples.iter().filter(|sample| sample.target_index.is_some());
        let positive_anchors: Vec<Rect> = positives.map(|sample| anchors.locate_anchor(sample.index).rect).collect();
        assert!(positive_anchors.len() == 12 && positive_anchors.iter().all(|anchor| anchor.iou(&gt_box) > 0.4));
        assert!(samples.len() == 256 && samples.iter().filter(|sample| sample.index < 256).count() >= 64);
    }

    #[test]
    fn hard_negative_boxes_are_always_sampled_as_background() {
        let hard_negative = Rect::new(5.0, 5.0, 20.0, 20.0);
        let config = FasterRcnnConfig { box_batch_size_per_image: 8, ..Default::default() };
        let targets = Targets { hard_negative_boxes: vec![hard_negative], ..Targets::default() };
        let rois = sample_rois(vec![Rect::new(50.0, 50.0, 70.0, 70.0); 300], &targets, &config, &mut create_rng());
        assert!(rois.len() == 8 && rois.iter().any(|roi| roi.rect == hard_negative && roi.target_index.is_none()));
    }
}
