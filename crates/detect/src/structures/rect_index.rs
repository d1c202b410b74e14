//! A spatial index, so that no step compares every box of an image with every other.

use checkrail_engine::Rect;
use rstar::primitives::{GeomWithData, Rectangle};
use rstar::{AABB, RTree};

/// An R-tree that maps each rectangle to an index that the caller chooses. A rectangle that is not finite intersects
/// nothing.
#[derive(Default)]
pub struct RectIndex(RTree<Entry>);

type Entry = GeomWithData<Rectangle<[f64; 2]>, usize>;

fn to_envelope(rect: &Rect) -> Option<AABB<[f64; 2]>> {
    rect.is_finite().then(|| AABB::from_corners([rect.x1.into(), rect.y1.into()], [rect.x2.into(), rect.y2.into()]))
}

fn to_entry(rect: &Rect, index: usize) -> Option<Entry> {
    Some(Entry::new(Rectangle::from_aabb(to_envelope(rect)?), index))
}

impl RectIndex {
    /// Each rectangle gets its position in `rects` as its index.
    pub fn new(rects: impl IntoIterator<Item = Rect>) -> Self {
        Self(RTree::bulk_load(
            rects.into_iter().enumerate().filter_map(|(index, rect)| to_entry(&rect, index)).collect(),
        ))
    }

    pub fn insert(&mut self, rect: &Rect, index: usize) {
        to_entry(rect, index).into_iter().for_each(|entry| self.0.insert(entry));
    }

    pub fn remove(&mut self, rect: &Rect, index: usize) {
        to_entry(rect, index).and_then(|entry| self.0.remove(&entry));
    }

    /// Returns the indices of the rectangles that overlap or touch `rect`, in no particular order.
    pub fn find_intersecting(&self, rect: &Rect) -> impl Iterator<Item = usize> + use<'_> {
        let entries =
            to_envelope(rect).into_iter().flat_map(|envelope| self.0.locate_in_envelope_intersecting(envelope));
        entries.map(|entry| entry.data)
    }

    /// Returns the indices of the rectangles that may cover half of `rect` or more, in ascending order. These include
    /// all with an IoU of 0.5 or more.
    pub fn find_half_covering(&self, rect: &Rect) -> Vec<usize> {
        // Such a rectangle contains the center of `rect`. The margin allows for rounding.
        let center = Rect::from_center_size(rect.center(), rect.size().map(|side| 0.02 * side));
        let mut indices: Vec<usize> = self.find_intersecting(&center).collect();
        indices.sort_unstable();
        indices
    }
}
