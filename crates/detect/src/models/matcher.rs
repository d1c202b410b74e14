//! Matches anchors to ground-truth boxes by IoU, without storing an IoU matrix.

use checkrail_engine::Rect;

use super::anchors::{Anchors, compute_centered_iou};
use crate::structures::Targets;

/// A box overlaps an ignored region if more than this fraction of its area is inside the region.
const IGNORED_AREA_FRACTION: f32 = 0.5;
/// It also does if their IoU is above this.
const IGNORED_IOU: f32 = 0.3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Match {
    /// Holds an index into the image's ground-truth instances.
    Foreground(u32),
    Background,
    Ignored,
}

impl Match {
    pub fn get_target_index(self) -> Option<usize> {
        if let Self::Foreground(target_index) = self { Some(target_index as usize) } else { None }
    }
}

/// Which of the anchors that tie for a target's highest IoU become foreground, however low that IoU is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LowQualityMatchPolicy {
    AllTies,
    FirstTie,
}

/// An anchor or proposal that contributes to a loss.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct SampledMatch {
    pub index: usize,
    /// An index into the image's ground-truth instances; `None` for background.
    pub target_index: Option<usize>,
}

/// The target with which an anchor has its highest IoU.
#[derive(Clone, Copy, Default)]
struct BestTarget {
    iou: f32,
    target_index: u32,
}

/// Returns whether `rect` overlaps `ignored_region` too much to be a negative sample.
pub fn overlaps_ignored_region(rect: &Rect, ignored_region: &Rect) -> bool {
    rect.intersection_area(ignored_region) > IGNORED_AREA_FRACTION * rect.area()
        || rect.iou(ignored_region) > IGNORED_IOU
}

/// Returns one match for each anchor. An anchor is background if its highest IoU is below `low_threshold`. It is
/// foreground if that IoU is at least `high_threshold`, or if it is the best anchor of a target.
pub fn match_anchors(
    anchors: &Anchors,
    targets: &Targets,
    [low_threshold, high_threshold]: [f32; 2],
    policy: LowQualityMatchPolicy,
) -> Vec<Match> {
    let mut best_targets = vec![BestTarget::default(); anchors.count];
    let mut best_anchors_per_target: Vec<Vec<usize>> = Vec::new();
    for (target_index, gt_box) in (0..).zip(targets.instances.rects()) {
        // A cell anchor that is below this IoU even when centered on the target cannot affect the result.
        let min_relevant_iou = 0.99 * low_threshold.min(anchors.compute_best_iou_lower_bound(&gt_box));
        let is_relevant = |cell_anchor: &Rect| compute_centered_iou(cell_anchor, &gt_box) >= min_relevant_iou;
        let mut best_iou = 0.0;
        let mut best_anchors = Vec::new();
        anchors.visit_overlapping(&gt_box, is_relevant, |index, anchor| {
            let iou = anchor.iou(&gt_box);
            if iou > best_targets[index].iou {
                best_targets[index] = BestTarget { iou, target_index };
            }
            if iou > best_iou {
                best_iou = iou;
                best_anchors.clear();
            }
            if iou == best_iou && iou > 0.0 {
                best_anchors.push(index);
            }
        });
        best_anchors_per_target.push(best_anchors);
    }
    let apply_thresholds = |best: &BestTarget| match best.iou {
        iou if iou >= high_threshold => Match::Foreground(best.target_index),
        iou if iou >= low_threshold => Match::Ignored,
        _ => Match::Background,
    };
    let mut matches: Vec<Match> = best_targets.iter().map(apply_thresholds).collect();
    mark_ignored_anchors(&mut matches, anchors, &targets.ignored_regions);
    let max_tie_count = if policy == LowQualityMatchPolicy::AllTies { usize::MAX } else { 1 };
    for &index in best_anchors_per_target.iter().flat_map(|best_anchors| best_anchors.iter().take(max_tie_count)) {
        matches[index] = Match::Foreground(best_targets[index].target_index);
    }
    assign_unmatched_targets(&mut matches, &best_anchors_per_target);
    matches
}

fn mark_ignored_anchors(matches: &mut [Match], anchors: &Anchors, ignored_regions: &[Rect]) {
    for region in ignored_regions {
        let can_overlap_enough = |cell_anchor: &Rect| IGNORED_IOU * cell_anchor.area() < region.area();
        anchors.visit_overlapping(region, can_overlap_enough, |index, anchor| {
            if matches[index] == Match::Background && overlaps_ignored_region(&anchor, region) {
                matches[index] = Match::Ignored;
            }
        });
    }
}

/// Gives each target without a match one of its best anchors, unless that would leave another target without any.
fn assign_unmatched_targets(matches: &mut [Match], best_anchors_per_target: &[Vec<usize>]) {
    let mut match_counts = vec![0_usize; best_anchors_per_target.len()];
    for target_index in matches.iter().copied().filter_map(Match::get_target_index) {
        match_counts[target_index] += 1;
    }
    for (target_index, best_anchors) in best_anchors_per_target.iter().enumerate() {
        let is_available =
            |&&index: &&usize| matches[index].get_target_index().is_none_or(|owner| match_counts[owner] > 1);
        if match_counts[target_index] == 0
            && let Some(&index) = best_anchors.iter().find(is_available)
        {
            if let Some(owner) = matches[index].get_target_index() {
                match_counts[owner] -= 1;
            }
            matches[index] = Match::Foreground(target_index as u32);
        }
    }
}

#[cfg(test)]
mod tests {
    use checkrail_engine::{Size, derive_rng};
    use rand::RngExt;

    use super::*;
    use crate::models::{Architecture, FamilyConfig, SsdConfig};

    fn generate_fpn_anchors(width: usize, height: usize) -> Anchors {
        Architecture::default().generate_anchors(Size::new(width, height)).unwrap()
    }

    fn match_boxes(anchors: &Anchors, gt_boxes: &[Rect], ignored_regions: &[Rect]) -> Vec<Match> {
        let targets = Targets { ignored_regions: ignored_regions.into(), ..Targets::from_rects(gt_boxes) };
        match_anchors(anchors, &targets, [0.3, 0.7], LowQualityMatchPolicy::AllTies)
    }

    #[test]
    fn matching_equals_brute_force() {
        let ssd = Architecture { family: FamilyConfig::Ssd(SsdConfig::default()), ..Architecture::default() };
        let anchor_sets = [generate_fpn_anchors(160, 96), ssd.generate_anchors(Size::new(160, 96)).unwrap()];
        let mut rng = derive_rng(0, "test", []);
        let mut sample_pair = |max: f32| [(); 2].map(|()| rng.random_range(1.0..max));
        for gt_count in [0, 1, 1, 1, 7] {
            for anchors in &anchor_sets {
                let gt_boxes: Vec<Rect> = (0..gt_count)
                    .map(|_| Rect::from_center_size(sample_pair(96.0), sample_pair(90.0).into()))
                    .collect();
                let rects: Vec<Rect> = (0..anchors.count).map(|index| anchors.locate_anchor(index).rect).collect();
                let get_best_iou = |gt_box: &Rect| rects.iter().map(|anchor| anchor.iou(gt_box)).fold(0.0, f32::max);
                let best_ious: Vec<f32> = gt_boxes.iter().map(get_best_iou).collect();
                for (anchor, actual) in rects.iter().zip(match_boxes(anchors, &gt_boxes, &[])) {
                    let iou = gt_boxes.iter().map(|gt_box| anchor.iou(gt_box)).fold(0.0, f32::max);
                    let is_best = gt_boxes.iter().zip(&best_ious).any(|(gt_box, &best)| anchor.iou(gt_box) == best);
                    assert_eq!(matches!(actual, Match::Foreground(_)), is_best || iou >= 0.7);
                    assert_eq!(actual == Match::Background, !is_best && iou < 0.3);
                }
            }
        }
    }

    #[test]
    fn every_target_in_a_thin_image_has_an_anchor() {
        let gt_boxes =
            [Rect::new(100.0, 0.0, 130.0, 2.0), Rect::new(101.0, 0.0, 129.0, 1.0), Rect::new(700.0, 0.0, 701.0, 1.0)];
        let matches = match_boxes(&generate_fpn_anchors(1024, 32), &gt_boxes, &[]);
        assert!((0..3).all(|target_index| matches.contains(&Match::Foreground(target_index))));
    }

    #[test]
    fn anchors_in_an_ignored_region_are_not_background() {
        let anchors = generate_fpn_anchors(256, 256);
        let crowd = Rect::new(0.0, 0.0, 128.0, 256.0);
        let matches = match_boxes(&anchors, &[], &[crowd]);
        for (index, actual) in matches.iter().enumerate() {
            assert_eq!(*actual == Match::Ignored, overlaps_ignored_region(&anchors.locate_anchor(index).rect, &crowd));
        }
        assert!(matches.contains(&Match::Ignored) && matches.contains(&Match::Background));
    }
}
