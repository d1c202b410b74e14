//! The one-to-one assignment of queries to objects with the lowest total cost.

use checkrail_engine::{Error, Rect, Result};

/// The weights of the box terms, in the assignment's cost and in the loss.
pub const L1_WEIGHT: f32 = 5.0;
pub const GIOU_WEIGHT: f32 = 2.0;
/// Replaces a cost that is not finite. The loss is then not finite either, and the trainer rolls back.
const MAX_COST: f32 = 1e9;

/// An object, with its box as fractions of the box frame.
pub struct QueryTarget {
    pub rect: Rect,
    /// The center and the size of `rect`.
    pub cxcywh: [f32; 4],
    /// The index of its class output.
    pub label: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QueryMatch {
    pub query_index: usize,
    pub target_index: usize,
}

/// Matches as many pairs of `query_boxes` and `targets` as the shorter has entries. `compute_class_costs` returns each
/// query's cost for a label. `mask_costs` is `[targets, queries]`, or empty.
pub fn assign_queries(
    query_boxes: &[[f32; 4]],
    targets: &[QueryTarget],
    compute_class_costs: impl Fn(usize) -> Vec<f32>,
    mask_costs: &[f32],
) -> Result<Vec<QueryMatch>> {
    let query_rects: Vec<Rect> = query_boxes.iter().map(|&cxcywh| Rect::from_cxcywh(cxcywh)).collect();
    let mut class_costs = std::collections::HashMap::new();
    let mut costs = Vec::with_capacity(targets.len() * query_boxes.len());
    let mut mask_costs = mask_costs.iter();
    for target in targets {
        let class_costs = class_costs.entry(target.label).or_insert_with(|| compute_class_costs(target.label));
        let queries = query_boxes.iter().zip(&query_rects).zip(&*class_costs);
        costs.extend(queries.map(|((cxcywh, rect), class_cost)| {
            let distance: f32 = cxcywh.iter().zip(target.cxcywh).map(|(value, target)| (value - target).abs()).sum();
            let cost = L1_WEIGHT * distance + class_cost - GIOU_WEIGHT * rect.generalized_iou(&target.rect)
                + mask_costs.next().unwrap_or(&0.0);
            f64::from(if cost.is_finite() { cost } else { MAX_COST })
        }));
    }
    let (target_indices, query_indices) = lsap::solve(targets.len(), query_boxes.len(), &costs, false)
        .map_err(|cause| Error::Argument(format!("cannot assign queries to objects: {cause}")))?;
    let pairs = query_indices.into_iter().zip(target_indices);
    Ok(pairs.map(|(query_index, target_index)| QueryMatch { query_index, target_index }).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns `(query_index, target_index)` pairs for boxes of one size with the given horizontal centers.
    fn assign_by_center(query_centers: &[f32], target_centers: &[f32]) -> Vec<(usize, usize)> {
        let to_box = |&center: &f32| [center, 0.5, 0.1, 0.1];
        let to_target = |cxcywh| QueryTarget { rect: Rect::from_cxcywh(cxcywh), cxcywh, label: 0 };
        let query_boxes = Vec::from_iter(query_centers.iter().map(to_box));
        let targets = Vec::from_iter(target_centers.iter().map(to_box).map(to_target));
        let matches = assign_queries(&query_boxes, &targets, |_| vec![0.0; query_boxes.len()], &[]).unwrap();
        matches.iter().map(|pair| (pair.query_index, pair.target_index)).collect()
    }

    #[test]
    fn the_assignment_is_optimal_for_any_counts() {
        // A greedy assignment would give query 1 to object 0, and leave the distant query 0 for object 1.
        assert_eq!(assign_by_center(&[0.2, 0.5], &[0.4, 0.62]), [(0, 0), (1, 1)]);
        assert_eq!(assign_by_center(&[0.9, 0.2], &[0.2, 0.5, 0.9]), [(1, 0), (0, 2)]);
        assert_eq!(assign_by_center(&[f32::NAN, 0.9, 0.3], &[0.2]), [(2, 0)]);
        assert_eq!(assign_by_center(&[0.2], &[]), []);
    }
}
