//! Polygons: their rasterization, and their defects. A polygon is a list of vertices `[x, y]` in continuous pixels.

use checkrail_engine::{Rect, Size};

use super::InstanceMask;

pub type Polygon = Vec<[f32; 2]>;

/// pycocotools rounds vertices to a grid that is this much finer than the pixels, and draws the edges on it.
const SUPERSAMPLING: i64 = 5;
/// The crossing test is quadratic at worst, so a polygon with more vertices is not tested.
const MAX_TESTED_VERTEX_COUNT: usize = 10_000;

fn list_edges<T: Copy>(vertices: &[T]) -> impl Iterator<Item = [T; 2]> {
    vertices.iter().zip(vertices.iter().cycle().skip(1)).map(|(&start, &end)| [start, end])
}

/// Returns `None` without vertices.
pub(crate) fn compute_vertex_bounds<'a>(vertices: impl IntoIterator<Item = &'a [f32; 2]>) -> Option<Rect> {
    vertices.into_iter().map(|&[x, y]| Rect::new(x, y, x, y)).reduce(|bounds, rect| bounds.enclosing_rect(&rect))
}

/// Appends the points at which the edge between two grid points crosses the center of a column of an image of `size`.
fn add_column_crossings([mut start, mut end]: [[i64; 2]; 2], size: Size<i64>, crossings: &mut Vec<[u32; 2]>) {
    let major_axis = usize::from((end[0] - start[0]).abs() < (end[1] - start[1]).abs());
    if start[major_axis] > end[major_axis] {
        (start, end) = (end, start);
    }
    let step_count = end[major_axis] - start[major_axis];
    let slope = (end[1 - major_axis] - start[1 - major_axis]) as f64 / step_count as f64;
    let get_point = |step: i64| {
        let minor = (start[1 - major_axis] as f64 + slope * step as f64 + 0.5) as i64;
        if major_axis == 0 { [start[0] + step, minor] } else { [minor, start[1] + step] }
    };
    let mut previous = get_point(0);
    for point in (1..=step_count).map(get_point) {
        let [left, top] = [0, 1].map(|axis| point[axis].min(previous[axis]) - SUPERSAMPLING / 2);
        if point[0] != previous[0] && left % SUPERSAMPLING == 0 && (0..size.width).contains(&(left / SUPERSAMPLING)) {
            let row = (top.max(0) + SUPERSAMPLING - 1) / SUPERSAMPLING;
            crossings.push([left / SUPERSAMPLING, row.min(size.height)].map(|coordinate| coordinate as u32));
        }
        previous = point;
    }
}

/// Fills `vertices` by the even-odd rule, with pycocotools' rounding, inside an image of `size`. The time is
/// proportional to the perimeter.
pub(crate) fn rasterize_polygon(vertices: impl Iterator<Item = [f32; 2]>, size: Size) -> InstanceMask {
    // A decimal such as 10.7 is a tie, which must round up although its nearest f32 is below it.
    let scale = SUPERSAMPLING as f64 * (1.0 + f64::from(f32::EPSILON) / 2.0);
    let grid_points =
        Vec::from_iter(vertices.map(|vertex| vertex.map(|value| (scale * f64::from(value) + 0.5) as i64)));
    let mut crossings = Vec::new();
    list_edges(&grid_points).for_each(|edge| add_column_crossings(edge, size.map(|side| side as i64), &mut crossings));
    InstanceMask::from_transitions(crossings)
}

/// Returns twice the signed area of the triangle of `start`, `end` and `point`.
pub(super) fn compute_cross_product([start, end]: [[f32; 2]; 2], point: [f32; 2]) -> f64 {
    let subtract_start = |vertex: [f32; 2]| [0, 1].map(|axis| f64::from(vertex[axis]) - f64::from(start[axis]));
    let [[edge_x, edge_y], [point_x, point_y]] = [end, point].map(subtract_start);
    edge_x * point_y - edge_y * point_x
}

/// Whether `vertices` enclose no area, because they are fewer than three or are on one line.
pub(crate) fn is_degenerate(vertices: &[[f32; 2]]) -> bool {
    list_edges(vertices).map(|edge| compute_cross_product(edge, vertices[0]).abs()).sum::<f64>() < 0.02
}

/// Whether two edges of the polygon cross. Edges that only touch or coincide do not.
pub(crate) fn is_self_crossing(vertices: &[[f32; 2]]) -> bool {
    if vertices.len() > MAX_TESTED_VERTEX_COUNT {
        return false;
    }
    let mut edges = Vec::from_iter(
        list_edges(vertices).map(|[start, end]| if start[0] <= end[0] { [start, end] } else { [end, start] }),
    );
    edges.sort_unstable_by(|first, second| first[0][0].total_cmp(&second[0][0]));
    let separates =
        |edge, [start, end]: [[f32; 2]; 2]| compute_cross_product(edge, start) * compute_cross_product(edge, end) < 0.0;
    edges.iter().enumerate().any(|(index, &edge)| {
        let mut neighbors = edges[index + 1..].iter().take_while(|other| other[0][0] <= edge[1][0]);
        neighbors.any(|&other| separates(edge, other) && separates(other, edge))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defects_are_distinguished() {
        let square = [[1.0, 1.0], [5.0, 1.0], [5.0, 5.0], [1.0, 5.0], [1.0, 1.0]];
        let bow_tie = [[1.0, 1.0], [5.0, 5.0], [5.0, 1.0], [1.0, 5.0]];
        let line = [[1.0, 1.0], [3.0, 2.0], [5.0, 3.0]];
        let polygons = [&square[..], &bow_tie, &line, &[]];
        assert_eq!(polygons.map(is_degenerate), [false, false, true, true]);
        assert_eq!(polygons.map(is_self_crossing), [false, true, false, false]);
    }

    #[test]
    fn a_polygon_is_clipped_to_the_image() {
        let vertices = [[-20.0, -3.0], [4.0, -3.0], [4.0, 50.0], [-20.0, 50.0]];
        let expected = InstanceMask::from_rect(Rect::new(0.0, 0.0, 4.0, 6.0));
        assert_eq!(rasterize_polygon(vertices.into_iter(), Size::new(8, 6)), expected);
    }
}
