//! The outline of an [`InstanceMask`] as one polygon, for the formats that hold no masks.

use super::polygon::compute_cross_product;
use super::{InstanceMask, Polygon};

/// In pixels. It is just above the distance from a diagonal line to the corners of its pixels.
const SIMPLIFICATION_TOLERANCE: f64 = 0.75;
/// A contour with at most this many vertices is not simplified, since it might collapse.
const MAX_EXACT_VERTEX_COUNT: usize = 12;

fn compute_distance(first: [f32; 2], second: [f32; 2]) -> f32 {
    (first[0] - second[0]).hypot(first[1] - second[1])
}

/// Simplifies a closed contour by the method of Douglas and Peucker.
fn simplify_contour(vertices: Polygon) -> Polygon {
    if vertices.len() <= MAX_EXACT_VERTEX_COUNT {
        return vertices;
    }
    let mut kept_indices = vec![0];
    let mut stack = vec![(0, vertices.len())];
    while let Some((start, end)) = stack.pop() {
        let chord = [vertices[start], vertices[end % vertices.len()]];
        let chord_length = f64::from(compute_distance(chord[0], chord[1]));
        let compute_deviation = |index: usize| match chord_length > 0.0 {
            true => compute_cross_product(chord, vertices[index]).abs() / chord_length,
            false => compute_distance(chord[0], vertices[index]).into(),
        };
        let deviations = (start + 1..end).map(|index| (compute_deviation(index), index));
        if let Some((deviation, index)) = deviations.max_by(|first, second| first.0.total_cmp(&second.0))
            && deviation > SIMPLIFICATION_TOLERANCE
        {
            kept_indices.push(index);
            stack.extend([(start, index), (index, end)]);
        }
    }
    kept_indices.sort_unstable();
    if kept_indices.len() < 3 { vertices } else { kept_indices.into_iter().map(|index| vertices[index]).collect() }
}

/// Joins `contours` by pairs of coincident edges, which enclose no area.
pub fn join_contours(mut contours: Vec<Polygon>) -> Polygon {
    contours.sort_by_key(Vec::len);
    let Some(polygon) = contours.pop() else { return Polygon::new() };
    let mut insertions = vec![Polygon::new(); polygon.len()];
    for contour in contours {
        let Some(&first) = contour.first() else { continue };
        let distances = polygon.iter().map(|&vertex| compute_distance(vertex, first)).enumerate();
        if let Some((index, _)) = distances.min_by(|first, second| first.1.total_cmp(&second.1)) {
            insertions[index].extend(contour.into_iter().chain([first, polygon[index]]));
        }
    }
    polygon.into_iter().zip(insertions).flat_map(|(vertex, inserted)| [vertex].into_iter().chain(inserted)).collect()
}

impl InstanceMask {
    /// Returns the boundaries of the parts and of the holes, along the edges of the pixels.
    fn trace_contours(&self) -> Vec<Polygon> {
        let corners = self.list_corners();
        // As consecutive corners in column order are the vertical edges, those in row order are the horizontal ones.
        let mut row_order = Vec::from_iter(0..corners.len());
        row_order.sort_unstable_by_key(|&index| (corners[index][1], corners[index][0]));
        let mut horizontal_neighbors = vec![0; corners.len()];
        for &[left, right] in row_order.as_chunks().0 {
            horizontal_neighbors[left] = right;
            horizontal_neighbors[right] = left;
        }
        let mut is_edge_visited = vec![false; corners.len() / 2];
        let trace_contour = |mut index: usize| {
            let mut contour = Polygon::new();
            while !std::mem::replace(&mut is_edge_visited[index / 2], true) {
                contour.extend([index, index ^ 1].map(|index| corners[index].map(|coordinate| coordinate as f32)));
                index = horizontal_neighbors[index ^ 1];
            }
            (!contour.is_empty()).then_some(contour)
        };
        (0..corners.len()).filter_map(trace_contour).collect()
    }

    /// Returns one polygon whose even-odd fill is the mask, within a pixel. Separate parts and holes are joined by
    /// coincident edges. It has no vertices if the mask is empty.
    pub fn to_polygon(&self) -> Polygon {
        join_contours(self.trace_contours().into_iter().map(simplify_contour).collect())
    }
}

#[cfg(test)]
mod tests {
    use checkrail_engine::{Rect, Size};

    use super::*;
    use crate::structures::instance_mask::tests::{SIZE, generate_mask};
    use crate::structures::polygon::rasterize_polygon;

    #[test]
    fn joined_contours_fill_exactly_the_mask() {
        for mask in (0..200).map(generate_mask) {
            assert_eq!(rasterize_polygon(join_contours(mask.trace_contours()).into_iter(), SIZE), mask);
        }
    }

    #[test]
    fn a_ring_becomes_a_short_polygon_with_its_hole() {
        let is_in_ring = |[x, y]: [f32; 2]| (30.0..80.0).contains(&(x - 100.0).hypot(y - 90.0));
        let mask = InstanceMask::from_predicate(Rect::new(0.0, 0.0, 200.0, 200.0), is_in_ring);
        let polygon = mask.to_polygon();
        assert!(polygon.len() < mask.list_corners().len() / 2);
        let filled = rasterize_polygon(polygon.into_iter(), Size::square(200));
        assert!(100 * filled.count_common_pixels(&mask) > 98 * filled.union(&mask).count_pixels());
    }
}
