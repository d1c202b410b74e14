//! Greedy non-maximum suppression.

use crate::Rect;

/// The indices of up to `max_count` of `boxes` whose IoU with each earlier kept box is at most `iou_threshold`.
pub fn nms(boxes: &[Rect], iou_threshold: f32, max_count: usize) -> Vec<usize> {
    let mut keep_indices: Vec<usize> = Vec::new();
    for (index, rect) in boxes.iter().enumerate() {
        if keep_indices.len() < max_count && keep_indices.iter().all(|&kept| boxes[kept].iou(rect) <= iou_threshold) {
            keep_indices.push(index);
        }
    }
    keep_indices
}
