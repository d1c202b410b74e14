//! Rotation of a training input about its center, by any angle. The input keeps its size.

use checkrail_engine::{Rect, RgbImage, Size};

use super::GeometricTransform;
use super::crop::crop_targets;
use super::mix::RenderedSample;
use crate::structures::polygon::compute_vertex_bounds;
use crate::structures::{Annotation, ImageLabels, InstanceMask, Mask, Targets};

#[derive(Clone, Copy)]
struct Rotation {
    center: [f32; 2],
    sine: f32,
    cosine: f32,
}

impl Rotation {
    fn invert(self) -> Self {
        Self { sine: -self.sine, ..self }
    }

    fn apply_to_point(self, point: [f32; 2]) -> [f32; 2] {
        let [x, y] = [0, 1].map(|axis| point[axis] - self.center[axis]);
        [self.center[0] + self.cosine * x - self.sine * y, self.center[1] + self.sine * x + self.cosine * y]
    }

    /// Returns the bounds of the ellipse inscribed in `rect`. Those of its corners would be too large for all but
    /// rectangular objects, by up to twice the area (Kalra et al. 2021).
    fn apply_to_box(self, rect: Rect) -> Rect {
        Rect::from_rotated_ellipse(self.apply_to_point(rect.center()), rect.size(), self.sine, self.cosine)
    }

    /// Returns the part of the rotated `mask` that is inside an image of `size`.
    fn apply_to_mask(self, mask: &InstanceMask, size: Size) -> InstanceMask {
        let Rect { x1, y1, x2, y2 } = mask.compute_bounds().unwrap_or_default();
        let corners = [[x1, y1], [x2, y1], [x2, y2], [x1, y2]].map(|corner| self.apply_to_point(corner));
        let bounds = compute_vertex_bounds(&corners).unwrap_or_default().clip_to_image(size.to_f32());
        InstanceMask::from_predicate(bounds, |point| mask.contains_point(self.invert().apply_to_point(point)))
    }

    /// Lists the source point of each output pixel's center, in row-major order.
    fn list_source_points(self, Size { width, height }: Size) -> impl Iterator<Item = [f32; 2]> {
        let inverse = self.invert();
        (0..height).flat_map(move |y| (0..width).map(move |x| inverse.apply_to_point([x as f32 + 0.5, y as f32 + 0.5])))
    }
}

/// Returns the index of the pixel that contains `[x, y]`, if it is inside an image of `size`.
fn find_pixel([x, y]: [f32; 2], size: Size) -> Option<usize> {
    let is_inside = x >= 0.0 && y >= 0.0 && (x as usize) < size.width && (y as usize) < size.height;
    is_inside.then(|| y as usize * size.width + x as usize)
}

fn sample_bilinear(image: &RgbImage, point: [f32; 2], fill_color: [u8; 3]) -> [u8; 3] {
    let pixels = image.rgb.as_chunks::<3>().0;
    let [left, top] = point.map(|coordinate| (coordinate - 0.5).floor());
    let [right_weight, bottom_weight] = [point[0] - 0.5 - left, point[1] - 0.5 - top];
    let mut sums = [0.5_f32; 3];
    for (y, y_weight) in [(top, 1.0 - bottom_weight), (top + 1.0, bottom_weight)] {
        for (x, x_weight) in [(left, 1.0 - right_weight), (left + 1.0, right_weight)] {
            let pixel = find_pixel([x, y], image.size()).map_or(fill_color, |index| pixels[index]);
            sums.iter_mut().zip(pixel).for_each(|(sum, value)| *sum += x_weight * y_weight * f32::from(value));
        }
    }
    sums.map(|sum| sum as u8)
}

impl RenderedSample {
    /// Rotates clockwise by `degrees`. The corners that become empty get `fill_color`, and are background in the mask.
    pub fn rotate(self, degrees: f32, fill_color: [u8; 3]) -> Self {
        let Self { image, mut targets } = self;
        let size = image.size();
        let (sine, cosine) = degrees.to_radians().sin_cos();
        let rotation = Rotation { center: size.map(|side| 0.5 * side as f32).into(), sine, cosine };
        let rgb = rotation.list_source_points(size).flat_map(|point| sample_bilinear(&image, point, fill_color));
        let rotate_mask = |mask: Mask| {
            let get_label = |point| find_pixel(point, size).map_or(0, |index| mask.labels[index]);
            Mask { width: size.width, labels: rotation.list_source_points(size).map(get_label).collect() }
        };
        targets.rects_mut().for_each(|rect| *rect = rotation.apply_to_box(*rect));
        targets.instances.map_masks(|mask| rotation.apply_to_mask(mask, size));
        // `crop_targets` tightens the box of an object that leaves the image, once it has judged its visibility.
        for instance in
            targets.instances.iter_mut().filter(|instance| instance.rect == instance.rect.clip_to_image(size.to_f32()))
        {
            instance.rect = instance.mask.as_ref().and_then(InstanceMask::compute_bounds).unwrap_or(instance.rect);
        }
        let labels = ImageLabels {
            image_size: size,
            objects: &Vec::from_iter(targets.instances.iter().map(Annotation::from)),
            ignored_regions: &targets.ignored_regions,
            hard_negative_boxes: &targets.hard_negative_boxes,
            semantic_mask: None,
        };
        let visible_targets = crop_targets(labels, &GeometricTransform::identity(size));
        Self {
            image: RgbImage { width: size.width, height: size.height, rgb: rgb.collect() },
            targets: Targets { semantic_mask: targets.semantic_mask.map(rotate_mask), ..visible_targets },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_box_of_a_rotated_ellipse_bounds_its_pixels_and_its_mask() {
        let size = Size::new(120, 100);
        let rect = Rect::new(55.0, 30.0, 95.0, 46.0);
        let is_inside = |index: usize| {
            let [x, y] = [index % size.width, index / size.width].map(|coordinate| coordinate as f32 + 0.5);
            ((x - 75.0) / 20.0).hypot((y - 38.0) / 8.0) < 1.0
        };
        let labels: Vec<u8> = (0..size.area()).map(|index| u8::from(is_inside(index))).collect();
        let rgb: Vec<u8> = labels.iter().flat_map(|label| [255 * label; 3]).collect();
        for degrees in [-170.0, -45.0, 0.0, 20.0, 90.0] {
            let mask = Mask { width: size.width, labels: labels.clone() };
            let mut sample = RenderedSample {
                image: RgbImage { width: size.width, height: size.height, rgb: rgb.clone() },
                targets: Targets { semantic_mask: Some(mask), ..Targets::from_rects(&[rect; 2]) },
            };
            sample.targets.instances[1].mask =
                Some(InstanceMask::from_predicate(rect, |[x, y]| is_inside(y as usize * 120 + x as usize)));
            let RenderedSample { image, targets } = sample.rotate(degrees, [0; 3]);
            let image_flags = Vec::from_iter(image.rgb.chunks(3).map(|pixel| pixel[0] > 127));
            let mask_flags = Vec::from_iter(targets.semantic_mask.unwrap().labels.iter().map(|&label| label == 1));
            for flags in [image_flags, mask_flags] {
                let corners = (0..size.area()).filter(|&index| flags[index]).map(|index| [index % 120, index / 120]);
                let pixels = corners.map(|corner| Rect::new(0.0, 0.0, 1.0, 1.0).translate(corner.map(|x| x as f32)));
                let bounds = pixels.reduce(|bounds, pixel| bounds.enclosing_rect(&pixel)).unwrap();
                assert!(bounds.iou(&targets.instances[0].rect) > 0.88, "{degrees}: {bounds:?}");
                let mask = targets.instances[1].mask.as_ref().unwrap();
                let is_different =
                    |&index: &usize| flags[index] != mask.contains_point([index % 120, index / 120].map(|x| x as f32));
                assert!((0..size.area()).filter(is_different).count() < 25, "{degrees}");
            }
        }
    }
}
