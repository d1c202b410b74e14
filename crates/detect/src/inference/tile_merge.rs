//! Merges the detections of overlapping tiles. Boxes are in pixels of the resized image, and masks in those of the
//! source image.
//!
//! An *inner edge* is an edge of a tile that is not on the border of the image.

use checkrail_engine::Rect;

use crate::structures::{Instance, Instances, RectIndex};
use crate::transforms::GeometricTransform;

/// A box that ends within this many pixels of an inner edge may be truncated by it.
pub(super) const EDGE_MARGIN: f32 = 3.0;
/// Fragments of one object have scores whose ratio is above this.
pub(super) const MIN_SCORE_RATIO: f32 = 0.3;
/// Fragments of one object have an IoU above this within the overlap of their tiles.
pub(super) const MIN_OVERLAP_IOU: f32 = 0.5;

pub struct TileDetections {
    pub tile: GeometricTransform,
    pub detections: Instances,
}

/// Returns the region in which `tile` cannot have truncated a box. It is unbounded at the borders of the image.
fn compute_interior(tile: &GeometricTransform) -> Rect {
    let Rect { x1, y1, x2, y2 } = tile.get_crop_rect();
    let resized_size = tile.resized_size.to_f32();
    let inset_start = |start: f32| if start == 0.0 { f32::MIN } else { start + EDGE_MARGIN };
    let inset_end = |end: f32, image_side: f32| if end == image_side { f32::MAX } else { end - EDGE_MARGIN };
    Rect::new(inset_start(x1), inset_start(y1), inset_end(x2, resized_size.width), inset_end(y2, resized_size.height))
}

fn contains_box(outer: &Rect, inner: &Rect) -> bool {
    outer.intersect(inner) == *inner
}

/// A detection that inner edges have truncated.
struct BoxFragment {
    detection: Instance,
    /// The tiles that detected it.
    tile_indices: Vec<usize>,
    /// The box that encloses those tiles.
    visible_region: Rect,
}

impl BoxFragment {
    fn is_same_object(&self, other: &Self) -> bool {
        let first = &self.detection;
        let second = &other.detection;
        let overlap = self.visible_region.intersect(&other.visible_region);
        first.class == second.class
            && first.score.min(second.score) > MIN_SCORE_RATIO * first.score.max(second.score)
            && first.rect.intersect(&overlap).iou(&second.rect.intersect(&overlap)) > MIN_OVERLAP_IOU
            && self.tile_indices.iter().all(|index| !other.tile_indices.contains(index))
    }

    fn merge(&mut self, other: Self) {
        self.detection.rect = self.detection.rect.enclosing_rect(&other.detection.rect);
        self.detection.mask =
            self.detection.mask.take().zip(other.detection.mask).map(|(first, second)| first.union(&second));
        self.detection.score = self.detection.score.max(other.detection.score);
        self.visible_region = self.visible_region.enclosing_rect(&other.visible_region);
        self.tile_indices.extend(other.tile_indices);
    }
}

/// Drops each truncated box that is in the interior of another tile, and merges the fragments of objects that no tile
/// contains. An object in the interior of two tiles remains twice, for NMS to remove.
pub fn merge_tile_detections(tile_detections: Vec<TileDetections>) -> Instances {
    let tiles: Vec<GeometricTransform> = tile_detections.iter().map(|entry| entry.tile).collect();
    let rect_index = RectIndex::new(tiles.iter().map(GeometricTransform::get_crop_rect));
    let mut merged = Instances::default();
    let mut fragments = Vec::new();
    for (tile_index, TileDetections { tile, detections }) in tile_detections.into_iter().enumerate() {
        let tile_rect = tile.get_crop_rect();
        let interior = compute_interior(&tile);
        let neighbor_interiors: Vec<Rect> = (rect_index.find_intersecting(&tile_rect))
            .filter(|&index| index != tile_index && tiles[index].get_crop_rect().intersection_area(&tile_rect) > 0.0)
            .map(|index| compute_interior(&tiles[index]))
            .collect();
        for detection in detections {
            if contains_box(&interior, &detection.rect) {
                merged.push(detection);
            } else if !neighbor_interiors.iter().any(|neighbor| contains_box(neighbor, &detection.rect)) {
                fragments.push(BoxFragment { detection, tile_indices: vec![tile_index], visible_region: tile_rect });
            }
        }
    }
    merged.extend(merge_fragments(fragments));
    merged
}

/// Merges greedily, in descending order of score.
fn merge_fragments(mut fragments: Vec<BoxFragment>) -> impl Iterator<Item = Instance> {
    fragments.sort_by(|first, second| second.detection.score.total_cmp(&first.detection.score));
    // An entry becomes `None` when it is merged into a later fragment.
    let mut objects: Vec<Option<BoxFragment>> = Vec::new();
    let mut rect_index = RectIndex::default();
    for mut fragment in fragments {
        while let Some(index) = (rect_index.find_intersecting(&fragment.detection.rect))
            .filter(|&index| objects[index].as_ref().is_some_and(|object| fragment.is_same_object(object)))
            .min()
            && let Some(object) = objects[index].take()
        {
            rect_index.remove(&object.detection.rect, index);
            fragment.merge(object);
        }
        rect_index.insert(&fragment.detection.rect, objects.len());
        objects.push(Some(fragment));
    }
    objects.into_iter().flatten().map(|object| object.detection)
}

#[cfg(test)]
mod tests {
    use checkrail_engine::Size;

    use super::*;
    use crate::structures::InstanceMask;
    use crate::transforms::preprocess::{PreprocessConfig, Resize};

    /// Merges the outputs of a perfect detector, which reports the part of `gt_box` in each tile.
    fn merge_perfect_detections(image_size: Size, gt_box: Rect) -> Instances {
        let input = PreprocessConfig {
            imgsz: Resize::Percent(100),
            tile: Some(Size::square(200)),
            tile_overlap: 40,
            ..PreprocessConfig::default()
        };
        let tile_detections = input.compute_tiles(image_size).into_iter().map(|tile| {
            let tile_rect = tile.get_crop_rect();
            let rect = gt_box.intersect(&tile_rect);
            let detection = Instance { mask: Some(InstanceMask::from_rect(rect)), ..Instance::new(rect, 0, 0.9) };
            let is_visible = gt_box.intersection_area(&tile_rect) > 0.0;
            TileDetections { tile, detections: is_visible.then_some(detection).into_iter().collect() }
        });
        merge_tile_detections(tile_detections.collect())
    }

    #[test]
    fn the_full_box_and_mask_are_recovered_at_every_position() {
        for (image_size, box_size) in [
            (Size::new(1000, 150), Size::new(20.0, 20.0)),
            (Size::new(1000, 150), Size::new(450.0, 90.0)),
            (Size::new(700, 700), Size::new(25.0, 25.0)),
            (Size::new(700, 700), Size::new(130.0, 170.0)),
        ] {
            for percent in 0..=100 {
                let origin = image_size.zip_with(box_size, |side, box_side: f32| {
                    ((side as f32 - box_side) * percent as f32 / 100.0).floor()
                });
                let gt_box = Rect::new(0.0, 0.0, box_size.width, box_size.height).translate(origin.into());
                let is_whole = |detection: &Instance| {
                    detection.rect.iou(&gt_box) > 0.9
                        && detection.mask.as_ref().unwrap().count_pixels() as f32 > 0.9 * gt_box.area()
                };
                let actual = merge_perfect_detections(image_size, gt_box);
                assert!(!actual.is_empty() && actual.iter().all(is_whole), "{gt_box:?}: {actual:?}");
            }
        }
    }
}
