//! The pixels of one object, stored as runs, so that memory follows the object's outline and not the image's area.

use std::ops::Range;
use std::sync::Arc;

use checkrail_engine::{Orientation, Rect, Size};

/// The pixels `y1..y2` of column `x`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PixelRun {
    pub x: u32,
    pub y1: u32,
    pub y2: u32,
}

/// A binary mask. A clone shares the runs, which are sorted and neither overlap nor touch within a column.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct InstanceMask(Arc<[PixelRun]>);

/// Returns the pixels along one axis whose centers are in `start..end`.
pub(crate) fn list_covered_pixels(start: f32, end: f32) -> Range<u32> {
    (start - 0.5).ceil() as u32..(end - 0.5).ceil() as u32
}

/// Sorts `points`, and keeps one of those that occur an odd number of times.
fn retain_odd_points(mut points: Vec<[u32; 2]>) -> Vec<[u32; 2]> {
    points.sort_unstable();
    points.chunk_by(PartialEq::eq).filter(|copies| copies.len() % 2 == 1).map(|copies| copies[0]).collect()
}

impl FromIterator<PixelRun> for InstanceMask {
    /// Returns the union of `runs`, which may be in any order.
    fn from_iter<I: IntoIterator<Item = PixelRun>>(runs: I) -> Self {
        let mut runs = Vec::from_iter(runs.into_iter().filter(|run| run.y1 < run.y2));
        runs.sort();
        runs.dedup_by(|next, previous| {
            let is_connected = next.x == previous.x && next.y1 <= previous.y2;
            previous.y2 = if is_connected { previous.y2.max(next.y2) } else { previous.y2 };
            is_connected
        });
        Self(runs.into())
    }
}

impl InstanceMask {
    /// Returns the pixels whose centers are inside `rect`.
    pub fn from_rect(rect: Rect) -> Self {
        let rows = list_covered_pixels(rect.y1, rect.y2);
        list_covered_pixels(rect.x1, rect.x2).map(|x| PixelRun { x, y1: rows.start, y2: rows.end }).collect()
    }

    /// Returns the pixels of `bounds` whose centers `[x, y]` satisfy `is_inside`.
    pub(crate) fn from_predicate(bounds: Rect, is_inside: impl Fn([f32; 2]) -> bool) -> Self {
        let mut transitions = Vec::new();
        let rows = list_covered_pixels(bounds.y1, bounds.y2);
        for x in list_covered_pixels(bounds.x1, bounds.x2) {
            for y in rows.start..=rows.end {
                let is_set = y < rows.end && is_inside([x as f32 + 0.5, y as f32 + 0.5]);
                transitions.extend((is_set != (transitions.len() % 2 == 1)).then_some([x, y]));
            }
        }
        Self::from_transitions(transitions)
    }

    /// Each of `transitions` is an `[x, y]` at which column `x` changes between background and foreground.
    pub(crate) fn from_transitions(mut transitions: Vec<[u32; 2]>) -> Self {
        transitions.sort_unstable();
        transitions.as_chunks().0.iter().map(|&[[x, y1], [_, y2]]| PixelRun { x, y1, y2 }).collect()
    }

    pub fn get_runs(&self) -> &[PixelRun] {
        &self.0
    }

    /// Returns the runs whose `x` is in `columns`.
    pub(crate) fn get_column_runs(&self, columns: Range<u32>) -> &[PixelRun] {
        let runs = &self.0[self.0.partition_point(|run| run.x < columns.start)..];
        &runs[..runs.partition_point(|run| run.x < columns.end)]
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn count_pixels(&self) -> u64 {
        self.0.iter().map(|run| u64::from(run.y2 - run.y1)).sum()
    }

    /// Returns `None` for an empty mask.
    pub fn compute_bounds(&self) -> Option<Rect> {
        let rects = self.0.iter().map(|run| Rect::from([run.x, run.y1, run.x + 1, run.y2].map(|edge| edge as f32)));
        rects.reduce(|bounds, rect| bounds.enclosing_rect(&rect))
    }

    /// Whether the pixel that contains the point `[x, y]` is set.
    pub fn contains_point(&self, [x, y]: [f32; 2]) -> bool {
        let index = self.0.partition_point(|run| (run.x, run.y2) <= (x as u32, y as u32));
        x >= 0.0 && y >= 0.0 && self.0.get(index).is_some_and(|run| run.x == x as u32 && run.y1 <= y as u32)
    }

    pub fn count_common_pixels(&self, other: &Self) -> u64 {
        let (mut first_runs, mut second_runs) = (self.get_runs(), other.get_runs());
        let mut pixel_count = 0;
        while let ([first, first_rest @ ..], [second, second_rest @ ..]) = (first_runs, second_runs) {
            if first.x == second.x {
                pixel_count += u64::from(first.y2.min(second.y2).saturating_sub(first.y1.max(second.y1)));
            }
            if (first.x, first.y2) <= (second.x, second.y2) {
                first_runs = first_rest;
            } else {
                second_runs = second_rest;
            }
        }
        pixel_count
    }

    pub fn union(&self, other: &Self) -> Self {
        self.0.iter().chain(other.get_runs()).copied().collect()
    }

    pub(crate) fn translate(&self, [x, y]: [u32; 2]) -> Self {
        self.0.iter().map(|run| PixelRun { x: run.x + x, y1: run.y1 + y, y2: run.y2 + y }).collect()
    }

    /// Returns the corners `[x, y]` of the outline in ascending order. Consecutive pairs are its vertical edges.
    pub(super) fn list_corners(&self) -> Vec<[u32; 2]> {
        let list_run_corners = |&PixelRun { x, y1, y2 }: &PixelRun| [[x, y1], [x, y2], [x + 1, y1], [x + 1, y2]];
        retain_odd_points(self.0.iter().flat_map(list_run_corners).collect())
    }

    /// Exchanges the axes, in a time that is proportional to the length of the outline.
    pub(crate) fn transpose(&self) -> Self {
        let corners = self.list_corners();
        let edges = corners.as_chunks().0.iter();
        Self::from_transitions(edges.flat_map(|&[[x, y1], [_, y2]]| (y1..y2).map(move |y| [y, x])).collect())
    }

    /// Applies `orientation` to a mask that is inside an image of `size`.
    pub(crate) fn orient(&self, orientation: Orientation, size: Size) -> Self {
        let (mask, size) =
            if orientation.transpose { (self.transpose(), size.transpose()) } else { (self.clone(), size) };
        let Size { width, height } = size.map(|side| side as u32);
        let flip_run = |&PixelRun { x, y1, y2 }: &PixelRun| {
            let (y1, y2) = if orientation.flip_vertical { (height - y2, height - y1) } else { (y1, y2) };
            PixelRun { x: if orientation.flip_horizontal { width - 1 - x } else { x }, y1, y2 }
        };
        mask.0.iter().map(flip_run).collect()
    }
}

#[cfg(test)]
pub(super) mod tests {
    use checkrail_engine::derive_rng;
    use rand::RngExt;

    use super::*;

    pub const SIZE: Size = Size::new(13, 9);

    /// Returns a random mask of [`SIZE`].
    pub fn generate_mask(seed: u64) -> InstanceMask {
        let mut rng = derive_rng(seed, "test", []);
        let density = rng.random::<f64>();
        let flags = Vec::from_iter((0..SIZE.area()).map(|_| rng.random_bool(density)));
        InstanceMask::from_predicate(Rect::new(0.0, 0.0, 13.0, 9.0), |[x, y]| flags[y as usize * 13 + x as usize])
    }

    fn to_flags(mask: &InstanceMask, size: Size) -> Vec<bool> {
        (0..size.area())
            .map(|index| mask.contains_point([index % size.width, index / size.width].map(|x| x as f32)))
            .collect()
    }

    #[test]
    fn set_operations_and_orientations_equal_those_of_dense_masks() {
        for seed in 0..200 {
            let [first, second] = [seed, seed + 1000].map(generate_mask);
            let pairs = Vec::from_iter(to_flags(&first, SIZE).into_iter().zip(to_flags(&second, SIZE)));
            assert_eq!(first.count_common_pixels(&second), pairs.iter().filter(|pair| pair.0 && pair.1).count() as u64);
            assert_eq!(
                first.union(&second).count_pixels(),
                pairs.iter().filter(|pair| pair.0 || pair.1).count() as u64
            );

            let [transpose, flip_horizontal, flip_vertical] = [1, 2, 4].map(|bit| seed & bit != 0);
            let orientation = Orientation { transpose, flip_horizontal, flip_vertical };
            let mut expected = to_flags(&first, SIZE);
            orientation.apply(&mut expected, SIZE);
            let output_size = if transpose { SIZE.transpose() } else { SIZE };
            assert_eq!(to_flags(&first.orient(orientation, SIZE), output_size), expected, "seed {seed}");
        }
    }
}
