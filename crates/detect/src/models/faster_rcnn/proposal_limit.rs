//! Infers whether the limit on proposals dropped objects, from the *marginal* proposals: those that rank in the last
//! tenth that the limit keeps.

use crate::structures::{Instances, RectIndex};

/// A detection with a higher score is evidence of an object.
const CONFIDENT_SCORE: f32 = 0.5;
/// A detection is of a new object if no detection from a higher-ranked proposal has a higher IoU with it.
const MAX_NEW_OBJECT_IOU: f32 = 0.2;
/// A single confident detection among the marginal proposals may be noise.
const MIN_MARGINAL_COUNT: usize = 2;
/// Each object takes several proposals, so with fewer than this many per object, the low-scoring objects get none.
const MIN_PROPOSALS_PER_OBJECT: usize = 4;

pub fn is_marginal_rank(rank: usize, limit: usize) -> bool {
    rank >= limit - limit / 10
}

#[derive(Clone, Copy, Default)]
pub struct MarginalProposals {
    /// The limit on proposals, if marginal proposals gave confident detections.
    saturated_limit: Option<usize>,
    /// Whether they detected objects that no other proposal did.
    has_new_objects: bool,
}

impl MarginalProposals {
    /// `detections` are before NMS, and `marginal_flags` marks those that come from marginal proposals.
    pub fn new(detections: &Instances, marginal_flags: &[bool], proposal_limit: usize) -> Self {
        let is_confident_marginal = |&index: &usize| marginal_flags[index] && detections[index].score > CONFIDENT_SCORE;
        let marginal_indices: Vec<usize> = (0..detections.len()).filter(is_confident_marginal).collect();
        if marginal_indices.len() < MIN_MARGINAL_COUNT {
            return Self::default();
        }
        let rect_index = RectIndex::new(detections.rects());
        let is_new_object = |&index: &usize| {
            let rect = &detections[index].rect;
            let mut other_indices = rect_index.find_intersecting(rect).filter(|&other| !marginal_flags[other]);
            other_indices.all(|other| detections[other].rect.iou(rect) <= MAX_NEW_OBJECT_IOU)
        };
        let has_new_objects = marginal_indices.into_iter().filter(is_new_object).count() >= MIN_MARGINAL_COUNT;
        Self { saturated_limit: Some(proposal_limit), has_new_objects }
    }

    /// Returns whether more proposals would probably have found more objects than `detections`, which are after NMS.
    pub fn indicates_missed_objects(self, detections: &Instances) -> bool {
        let object_count = detections.iter().filter(|detection| detection.score > CONFIDENT_SCORE).count();
        self.has_new_objects
            || self.saturated_limit.is_some_and(|limit| MIN_PROPOSALS_PER_OBJECT * object_count > limit)
    }
}
