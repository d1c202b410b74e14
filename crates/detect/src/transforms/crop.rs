//! Random resizing and cropping, and the targets that a crop contains.

use checkrail_engine::{Rect, Rng, Size};
use rand::RngExt;
use rand::seq::IndexedRandom;

use super::geometry::GeometricTransform;
use super::preprocess::PreprocessConfig;
use crate::structures::{ImageLabels, Instance, InstanceMask, Targets};

/// The probability that a tile or a window is positioned on an object. The others are uniform, and so supply background.
const OBJECT_TILE_PROBABILITY: f64 = 0.75;
/// An object is ignored in a crop that contains a smaller fraction of its area.
const MIN_VISIBLE_FRACTION: f32 = 0.25;
const MAX_CROP_ATTEMPTS: usize = 50;

/// SSD's zoom-out and crop (Liu et al. 2016, sections 2.2 and 3.6).
pub struct SsdCrop<'a> {
    pub zoom_out_probability: f64,
    pub crop_probability: f64,
    /// `[min, max]` of the crop's fraction of the canvas area.
    pub area_range: [f32; 2],
    /// `[min, max]` of the crop's width over its height.
    pub aspect_ratio_range: [f32; 2],
    /// The choices for the fraction of some object that the crop must cover.
    pub min_object_covered: &'a [f32],
}

/// Returns a box of `size` at a uniform position at which it is inside `bounds`, or contains them if it is larger.
fn sample_position(bounds: Rect, size: Size<f32>, rng: &mut Rng) -> Rect {
    let x = bounds.x1 + rng.random::<f32>() * (bounds.width() - size.width);
    let y = bounds.y1 + rng.random::<f32>() * (bounds.height() - size.height);
    Rect::new(0.0, 0.0, size.width, size.height).translate([x, y])
}

impl SsdCrop<'_> {
    /// Returns a region in the pixels of the source image. It may extend beyond the image.
    pub fn sample_region(&self, labels: ImageLabels, rng: &mut Rng) -> Rect {
        let image_size = labels.image_size.to_f32();
        let image_rect = Rect::new(0.0, 0.0, image_size.width, image_size.height);
        let zoom_out = if rng.random_bool(self.zoom_out_probability) { rng.random_range(1.05..4.0) } else { 1.0 };
        let canvas = sample_position(image_rect, image_size.map(|side| side * zoom_out), rng);
        let min_covered = self.min_object_covered.choose(rng).copied().unwrap_or(0.0);
        let attempt_count = if rng.random_bool(self.crop_probability) { MAX_CROP_ATTEMPTS } else { 0 };
        for _ in 0..attempt_count {
            let [area_fraction, aspect_ratio] =
                [self.area_range, self.aspect_ratio_range].map(|[min, max]| rng.random_range(min..=max));
            let size = Size::new(aspect_ratio, aspect_ratio.recip())
                .map(|ratio| (area_fraction * canvas.area() * ratio).sqrt());
            let region = sample_position(canvas, size, rng);
            let is_covered = |rect: Rect| region.intersection_area(&rect) >= 0.999 * min_covered * rect.area();
            let covers_object =
                labels.objects.is_empty() || labels.objects.iter().any(|object| is_covered(object.rect));
            if size.width <= canvas.width() && size.height <= canvas.height() && covers_object {
                return region;
            }
        }
        canvas
    }
}

fn round_side(side: f32) -> usize {
    (side.round() as usize).max(1)
}

/// Returns the transform that resizes `region` of an image of `image_size` like a whole image, and then magnifies it
/// about its center by `zoom`.
pub fn fit_region_to_input(
    region: Rect,
    image_size: Size,
    zoom: f32,
    preprocess: &PreprocessConfig,
) -> GeometricTransform {
    let region_size = region.size().map(|side| side.max(1.0));
    let crop_size = preprocess.compute_resized_size(region_size.map(round_side));
    let scale = crop_size.zip_with(region_size, |crop_side, region_side| zoom * crop_side as f32 / region_side);
    let resized_size = image_size.zip_with(scale, |side, factor| round_side(side as f32 * factor));
    let crop = Rect::from_center_size(region.scale(scale.into()).center(), crop_size.to_f32());
    let crop_origin = [crop.x1, crop.y1].map(|coordinate| coordinate.round() as isize);
    GeometricTransform::resize(image_size, resized_size).with_crop(crop_origin, crop_size)
}

/// Returns a transform that resizes the image with the extra factor `zoom`, and crops it to `max_size` at random.
/// With `prefers_objects`, most crops contain the center of an object.
pub fn sample_input_crop(
    labels: ImageLabels,
    zoom: f32,
    preprocess: &PreprocessConfig,
    max_size: Size,
    prefers_objects: bool,
    rng: &mut Rng,
) -> GeometricTransform {
    let resized_size = preprocess.compute_resized_size(labels.image_size).map(|side| round_side(side as f32 * zoom));
    let resize = GeometricTransform::resize(labels.image_size, resized_size);
    let crop_size = max_size.zip_with(resized_size, usize::min);
    let object = labels.objects.choose(rng).filter(|_| prefers_objects && rng.random_bool(OBJECT_TILE_PROBABILITY));
    let center = object.map(|object| resize.apply_to_box(object.rect).center());
    let mut sample_start = |center: Option<f32>, crop_side: usize, resized_side: usize| {
        let max_start = resized_side - crop_side;
        let start = match center {
            Some(center) => ((center - rng.random::<f32>() * crop_side as f32) as usize).min(max_start),
            None => rng.random_range(0..=max_start),
        };
        start as isize
    };
    let x = sample_start(center.map(|[x, _]| x), crop_size.width, resized_size.width);
    let y = sample_start(center.map(|[_, y]| y), crop_size.height, resized_size.height);
    resize.with_crop([x, y], crop_size)
}

/// Returns `transform` with a crop of `size`, at a random position inside its crop, or around it if `size` is larger.
pub fn sample_window(transform: GeometricTransform, size: Size, rng: &mut Rng) -> GeometricTransform {
    let window = sample_position(transform.get_crop_rect(), size.to_f32(), rng);
    transform.with_crop([window.x1, window.y1].map(|coordinate| coordinate.round() as isize), size)
}

/// Returns the objects of `labels` that are visible in the output of `transform`. Each box has a positive area.
pub fn crop_targets(labels: ImageLabels, transform: &GeometricTransform) -> Targets {
    let size = transform.get_output_size().to_f32();
    let crop_box = |&rect: &Rect| transform.apply_to_box(rect).clip_to_image(size);
    let mut targets = Targets {
        ignored_regions: labels.ignored_regions.iter().map(crop_box).filter(|rect| rect.area() > 0.0).collect(),
        hard_negative_boxes: labels
            .hard_negative_boxes
            .iter()
            .map(crop_box)
            .filter(|rect| rect.area() >= 1.0)
            .collect(),
        ..Targets::default()
    };
    for object in labels.objects {
        let mut rect = transform.apply_to_box(object.rect);
        if rect.width().min(rect.height()) < 1.0 {
            rect = Rect::from_center_size(rect.center(), rect.size().map(|side| side.max(1.0)));
        }
        let visible_rect = rect.clip_to_image(size);
        // The sides are capped, since a crop inside a long object shows a small fraction of it and nothing else.
        let min_area = MIN_VISIBLE_FRACTION * rect.width().min(size.width) * rect.height().min(size.height);
        if !object.is_ignored && visible_rect.area() >= min_area {
            let mask = object.segmentation.as_ref().map(|segmentation| transform.apply_to_segmentation(segmentation));
            let mask_bounds = mask
                .as_ref()
                .and_then(InstanceMask::compute_bounds)
                .filter(|bounds| bounds.intersection_area(&visible_rect) > 0.0);
            let instance = Instance::from_ground_truth(visible_rect, object.class);
            match mask_bounds {
                // The visible part of an object need not reach the edges of the visible part of its box.
                Some(bounds) if visible_rect != rect => {
                    targets.instances.push(Instance { rect: bounds.intersect(&visible_rect), mask, ..instance })
                }
                Some(_) => targets.instances.push(Instance { mask, ..instance }),
                None if mask.is_some() && visible_rect != rect => targets.ignored_regions.push(visible_rect),
                // An object that is too thin to cover the center of a pixel still trains its box.
                None => targets.instances.push(instance),
            }
        } else if visible_rect.area() > 0.0 {
            targets.ignored_regions.push(visible_rect);
        }
    }
    targets
}
