//! Non-maximum suppression (NMS) of proposals and detections.

use checkrail_engine::{Backend, Rect, Result, retain_top_k};
use rayon::prelude::*;

use super::limits::DetectionLimit;
use crate::structures::{Instances, RectIndex};

/// A back end compares each box with every box kept so far. That is fastest up to about this many kept boxes.
const MAX_DENSE_COUNT: usize = 4096;

fn apply_indexed_nms(rects: &[Rect], iou_threshold: f32, max_count: usize) -> Vec<usize> {
    let rect_index = RectIndex::new(rects.iter().copied());
    let mut is_suppressed = vec![false; rects.len()];
    let mut keep_indices = Vec::new();
    for (index, rect) in rects.iter().enumerate() {
        if keep_indices.len() < max_count && !is_suppressed[index] {
            keep_indices.push(index);
            for other_index in rect_index.find_intersecting(rect) {
                is_suppressed[other_index] |= rect.iou(&rects[other_index]) > iou_threshold;
            }
        }
    }
    keep_indices
}

/// Returns the indices of up to `max_count` kept boxes for each of `box_lists`, which are in descending order of score.
/// The result equals that of [`Backend::batched_nms`], but the time is not quadratic in the length of a list.
pub fn apply_batched_nms(
    backend: &dyn Backend,
    box_lists: &[Vec<Rect>],
    iou_threshold: f32,
    max_count: usize,
) -> Result<Vec<Vec<usize>>> {
    let max_length = box_lists.iter().map(Vec::len).max().unwrap_or(0);
    let max_count = max_count.min(max_length.max(1));
    if max_count <= MAX_DENSE_COUNT {
        return backend.batched_nms(box_lists, iou_threshold, max_count);
    }
    Ok(box_lists.par_iter().map(|rects| apply_indexed_nms(rects, iou_threshold, max_count)).collect())
}

/// The detections that remain after NMS and a [`DetectionLimit`].
pub struct SelectedDetections {
    /// In descending order of score.
    pub detections: Instances,
    /// The index of each detection among the candidates.
    pub candidate_indices: Vec<usize>,
    /// The highest score among the detections that NMS kept but that exceeded the limit.
    pub max_dropped_score: Option<f32>,
}

/// Applies NMS within each class if there is an `nms_threshold`, and keeps the highest scores within `limit`.
pub fn select_detections(
    backend: &dyn Backend,
    candidates: Instances,
    nms_threshold: Option<f32>,
    limit: DetectionLimit,
) -> Result<SelectedDetections> {
    let compare_scores = |&first: &usize, &second: &usize| candidates[second].score.total_cmp(&candidates[first].score);
    let mut scored_groups = vec![Vec::new(); candidates.iter().map(|candidate| candidate.class + 1).max().unwrap_or(0)];
    for (index, candidate) in candidates.iter().enumerate() {
        scored_groups[candidate.class].push((candidate.score, index));
    }
    scored_groups.retain(|group| !group.is_empty());
    let sort_group = |mut group: Vec<(f32, usize)>| {
        retain_top_k(&mut group, usize::MAX);
        Vec::from_iter(group.into_iter().map(|(_, index)| index))
    };
    let class_groups: Vec<_> = scored_groups.into_par_iter().map(sort_group).collect();
    // One more than the limit shows whether the limit drops anything.
    let max_count = limit.per_class.saturating_add(1);
    let keep_indices = match nms_threshold {
        Some(iou_threshold) => {
            let box_lists: Vec<Vec<Rect>> =
                class_groups.iter().map(|group| group.iter().map(|&index| candidates[index].rect).collect()).collect();
            apply_batched_nms(backend, &box_lists, iou_threshold, max_count)?
        }
        None => class_groups.iter().map(|group| (0..group.len().min(max_count)).collect()).collect(),
    };
    let mut candidate_indices = Vec::new();
    let mut dropped_indices = Vec::new();
    for (group, indices) in class_groups.iter().zip(keep_indices) {
        candidate_indices.extend(indices.iter().take(limit.per_class).map(|&index| group[index]));
        dropped_indices.extend(indices.get(limit.per_class).map(|&index| group[index]));
    }
    candidate_indices.sort_by(compare_scores);
    dropped_indices.extend(candidate_indices.get(limit.total));
    candidate_indices.truncate(limit.total);
    Ok(SelectedDetections {
        detections: candidate_indices.iter().map(|&index| candidates[index].clone()).collect(),
        candidate_indices,
        max_dropped_score: dropped_indices.into_iter().map(|index| candidates[index].score).reduce(f32::max),
    })
}

#[cfg(test)]
mod tests {
    use checkrail_engine::{Reference, derive_rng};
    use rand::RngExt;

    use super::*;
    use crate::structures::Instance;

    #[test]
    fn indexed_nms_equals_the_reference() {
        let mut rng = derive_rng(0, "test", []);
        let mut sample_pair = |max: f32| [(); 2].map(|()| rng.random_range(1.0..max));
        let rects: Vec<Rect> =
            (0..1500).map(|_| Rect::from_center_size(sample_pair(300.0), sample_pair(60.0).into())).collect();
        for (iou_threshold, max_count) in [(0.1, 1500), (0.5, 1500), (0.7, 40)] {
            let expected =
                Reference.batched_nms(std::slice::from_ref(&rects), iou_threshold, max_count).unwrap().concat();
            assert!(expected.len() < rects.len());
            assert_eq!(apply_indexed_nms(&rects, iou_threshold, max_count), expected);
        }
    }

    #[test]
    fn selection_without_nms_keeps_duplicates_within_the_limit() {
        let candidates = [0.6, 0.9, 0.7].map(|score| Instance::new(Rect::new(0.0, 0.0, 9.0, 9.0), 0, score));
        let limit = DetectionLimit { total: 2, per_class: 2 };
        let selected = select_detections(&Reference, candidates.into_iter().collect(), None, limit).unwrap();
        assert_eq!(Vec::from_iter(selected.detections.iter().map(|detection| detection.score)), [0.9, 0.7]);
        assert_eq!(selected.max_dropped_score, Some(0.6));
    }
}
