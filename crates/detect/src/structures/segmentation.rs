//! The shape of a labeled object, in the form that its label has.

use std::sync::Arc;

use checkrail_engine::{Rect, Size};

use super::polygon::{compute_vertex_bounds, rasterize_polygon};
use super::{InstanceMask, Polygon, join_contours};

/// A clone shares the data.
#[derive(Clone, Debug, PartialEq)]
pub enum Segmentation {
    /// The object is their union.
    Polygons(Arc<[Polygon]>),
    Mask(InstanceMask),
}

/// Returns the union of `polygons` in an image of `size`, after `map_vertex`.
pub(crate) fn rasterize_polygons(
    polygons: &[Polygon],
    size: Size,
    map_vertex: impl Fn([f32; 2]) -> [f32; 2],
) -> InstanceMask {
    let masks = Vec::from_iter(
        polygons.iter().map(|polygon| rasterize_polygon(polygon.iter().copied().map(&map_vertex), size)),
    );
    masks.iter().flat_map(InstanceMask::get_runs).copied().collect()
}

impl Segmentation {
    /// `image_size` is that of the object's image.
    pub fn to_mask(&self, image_size: Size) -> InstanceMask {
        match self {
            Self::Polygons(polygons) => rasterize_polygons(polygons, image_size, |vertex| vertex),
            Self::Mask(mask) => mask.clone(),
        }
    }

    /// Returns one polygon. See [`InstanceMask::to_polygon`]. `image_size` is that of the object's image.
    pub fn to_polygon(&self, image_size: Size) -> Polygon {
        let count_pixels = |polygons| rasterize_polygons(polygons, image_size, |vertex| vertex).count_pixels();
        match self {
            // Joined contours are filled by the even-odd rule, which would leave a hole where two parts overlap.
            Self::Polygons(polygons)
                if polygons.len() > 1 && count_pixels(polygons) < polygons.chunks(1).map(count_pixels).sum() =>
            {
                self.to_mask(image_size).to_polygon()
            }
            Self::Polygons(polygons) => join_contours(polygons.to_vec()),
            Self::Mask(mask) => mask.to_polygon(),
        }
    }

    /// Returns `None` if it is empty.
    pub fn compute_bounds(&self) -> Option<Rect> {
        match self {
            Self::Polygons(polygons) => compute_vertex_bounds(polygons.iter().flatten()),
            Self::Mask(mask) => mask.compute_bounds(),
        }
    }

    /// Whether it only repeats the corners of its box, as converters write where a data set has no outlines.
    pub(crate) fn is_box(&self) -> bool {
        let (Self::Polygons(polygons), Some(bounds)) = (self, self.compute_bounds()) else { return false };
        let is_corner = |&[x, y]: &[f32; 2]| [bounds.x1, bounds.x2].contains(&x) && [bounds.y1, bounds.y2].contains(&y);
        matches!(&polygons[..], [polygon] if polygon.len() >= 4 && polygon.iter().all(is_corner))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_parts_give_a_polygon_without_a_hole() {
        let create_square =
            |start: f32| [[0.0, 0.0], [20.0, 0.0], [20.0, 20.0], [0.0, 20.0]].map(|[x, y]| [x + start, y]).to_vec();
        let size = Size::square(40);
        let polygon = Segmentation::Polygons(vec![create_square(0.0), create_square(10.0)].into()).to_polygon(size);
        assert_eq!(rasterize_polygon(polygon.into_iter(), size).count_pixels(), 30 * 20);
    }
}
