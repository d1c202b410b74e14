//! The one geometric transform, which maps an image and its labels alike.

use checkrail_engine::{Orientation, Rect, ResizeCrop, RgbImage, Size};
use checkrail_findings::Result;

use crate::structures::{InstanceMask, Mask, PixelRun, Segmentation, rasterize_polygons};

/// Returns the transposition and flips that display an image whose EXIF orientation is `tag` (1 to 8).
pub fn get_exif_orientation(tag: u8) -> Orientation {
    Orientation {
        transpose: matches!(tag, 5..=8),
        flip_horizontal: matches!(tag, 2 | 3 | 6 | 7),
        flip_vertical: matches!(tag, 3 | 4 | 7 | 8),
    }
}

/// Maps a source image to an output image in three stages: resize, crop, and orient (transpose, then flip).
///
/// Coordinates are continuous pixels, with the origin at the top left corner of the top left pixel.
#[derive(Clone, Copy, Debug)]
pub struct GeometricTransform {
    pub source_size: Size,
    pub resized_size: Size,
    /// The crop's top left corner `[x, y]` in the resized image. The crop may extend beyond that image.
    pub crop_origin: [isize; 2],
    pub crop_size: Size,
    pub orientation: Orientation,
}

impl GeometricTransform {
    pub fn identity(source_size: Size) -> Self {
        Self::resize(source_size, source_size)
    }

    pub fn resize(source_size: Size, resized_size: Size) -> Self {
        Self {
            source_size,
            resized_size,
            crop_origin: [0, 0],
            crop_size: resized_size,
            orientation: Orientation::default(),
        }
    }

    /// Returns the transform from the stored pixels of an image with the EXIF orientation `tag` to the displayed ones.
    pub fn from_exif(stored_size: Size, tag: u8) -> Self {
        Self::identity(stored_size).with_orientation(get_exif_orientation(tag))
    }

    pub fn with_crop(self, crop_origin: [isize; 2], crop_size: Size) -> Self {
        Self { crop_origin, crop_size, ..self }
    }

    pub fn with_orientation(self, orientation: Orientation) -> Self {
        Self { orientation, ..self }
    }

    pub fn get_output_size(&self) -> Size {
        if self.orientation.transpose { self.crop_size.transpose() } else { self.crop_size }
    }

    /// Returns the resize factors `[x, y]`.
    pub fn get_scale(&self) -> [f32; 2] {
        self.resized_size.zip_with(self.source_size, |resized, source| resized as f32 / source as f32).into()
    }

    /// Returns the crop in the coordinates of the resized image.
    pub fn get_crop_rect(&self) -> Rect {
        let Size { width, height } = self.crop_size.to_f32();
        Rect::new(0.0, 0.0, width, height).translate(self.crop_origin.map(|coordinate| coordinate as f32))
    }

    /// Maps a point `[x, y]` of the source to the output. The result is not clipped.
    pub fn apply_to_point(&self, point: [f32; 2]) -> [f32; 2] {
        let scale = self.get_scale();
        let [x, y] = [0, 1].map(|axis| point[axis] * scale[axis] - self.crop_origin[axis] as f32);
        let [x, y] = if self.orientation.transpose { [y, x] } else { [x, y] };
        self.flip_point([x, y])
    }

    /// Maps a box of the source to the output. The result is not clipped.
    pub fn apply_to_box(&self, rect: Rect) -> Rect {
        let corners = [[rect.x1, rect.y1], [rect.x2, rect.y2]].map(|corner| self.apply_to_point(corner));
        let [[x1, y1], [x2, y2]] = corners;
        self.swap_flipped_edges(Rect::new(x1, y1, x2, y2))
    }

    /// Maps a box of the output back to the resized image, which all tiles of one source share.
    pub fn invert_crop(&self, rect: Rect) -> Rect {
        let [[x1, y1], [x2, y2]] = [[rect.x1, rect.y1], [rect.x2, rect.y2]].map(|corner| self.flip_point(corner));
        let Rect { x1, y1, x2, y2 } = self.swap_flipped_edges(Rect::new(x1, y1, x2, y2));
        let cropped = if self.orientation.transpose { Rect::new(y1, x1, y2, x2) } else { Rect::new(x1, y1, x2, y2) };
        cropped.translate(self.crop_origin.map(|coordinate| coordinate as f32))
    }

    /// Maps a box of the resized image back to the source, and clips it to the source.
    pub fn invert_resize(&self, rect: Rect) -> Rect {
        rect.scale(self.get_scale().map(f32::recip)).clip_to_image(self.source_size.to_f32())
    }

    /// Maps a `mask` of the source's size by nearest-neighbor sampling. Pixels beyond the source are background.
    pub fn apply_to_mask(&self, mask: &Mask) -> Mask {
        let [x, y] = self.crop_origin;
        let columns = list_nearest_indices(self.source_size.width, self.resized_size.width, x, self.crop_size.width);
        let rows = list_nearest_indices(self.source_size.height, self.resized_size.height, y, self.crop_size.height);
        let get_label = |x: Option<usize>, y: Option<usize>| x.zip(y).map_or(0, |(x, y)| mask.get_label(x, y));
        let mut labels: Vec<u8> = rows.iter().flat_map(|&y| columns.iter().map(move |&x| get_label(x, y))).collect();
        self.orientation.apply(&mut labels, self.crop_size);
        Mask { width: self.get_output_size().width, labels }
    }

    /// Maps `mask` by nearest-neighbor sampling, as [`apply_to_mask`](Self::apply_to_mask) does, and clips it to the
    /// output.
    pub fn apply_to_instance_mask(&self, mask: &InstanceMask) -> InstanceMask {
        let [source_sides, resized_sides, crop_sides] =
            [self.source_size, self.resized_size, self.crop_size].map(<[usize; 2]>::from);
        // Returns the first output pixel whose center is at or beyond the source coordinate `edge`.
        let map_edge = |axis: usize, edge: u32| {
            let source_side = source_sides[axis];
            let resized_edge =
                (2 * resized_sides[axis] * source_side.min(edge as usize) + source_side - 1) / (2 * source_side);
            resized_edge.saturating_add_signed(-self.crop_origin[axis]).min(crop_sides[axis]) as u32
        };
        let map_run = |run: &PixelRun| {
            let [y1, y2] = [run.y1, run.y2].map(|edge| map_edge(1, edge));
            (map_edge(0, run.x)..map_edge(0, run.x + 1)).map(move |x| PixelRun { x, y1, y2 })
        };
        InstanceMask::from_iter(mask.get_runs().iter().flat_map(map_run)).orient(self.orientation, self.crop_size)
    }

    /// Returns the pixels of the output that `segmentation` covers. Polygons are rasterized after the mapping, so they
    /// lose no precision to it.
    pub fn apply_to_segmentation(&self, segmentation: &Segmentation) -> InstanceMask {
        match segmentation {
            Segmentation::Polygons(polygons) => {
                rasterize_polygons(polygons, self.get_output_size(), |vertex| self.apply_to_point(vertex))
            }
            Segmentation::Mask(mask) => self.apply_to_instance_mask(mask),
        }
    }

    /// Maps `image`, which shows the whole source at any resolution, by bilinear sampling. The crop must be inside the
    /// resized image; a padded crop is rendered by an `ImageInput`, from [`to_resize_crop`](Self::to_resize_crop).
    pub fn apply_to_image(&self, image: &RgbImage) -> Result<RgbImage> {
        let origin = self.crop_origin.map(|coordinate| coordinate.max(0).cast_unsigned());
        let mut output = image.resize_and_crop(self.resized_size, origin, self.crop_size)?;
        self.orientation.apply(output.rgb.as_chunks_mut::<3>().0, self.crop_size);
        let Size { width, height } = self.get_output_size();
        Ok(RgbImage { width, height, ..output })
    }

    /// Returns the resize and crop stages in the form that a back end renders.
    pub fn to_resize_crop(self) -> ResizeCrop {
        ResizeCrop { resized: self.resized_size, origin: self.crop_origin, size: self.crop_size }
    }

    fn flip_point(&self, [x, y]: [f32; 2]) -> [f32; 2] {
        let Size { width, height } = self.get_output_size().to_f32();
        [
            if self.orientation.flip_horizontal { width - x } else { x },
            if self.orientation.flip_vertical { height - y } else { y },
        ]
    }

    /// Restores the order of the edges of a box whose corners were flipped.
    fn swap_flipped_edges(&self, Rect { x1, y1, x2, y2 }: Rect) -> Rect {
        let [x1, x2] = if self.orientation.flip_horizontal { [x2, x1] } else { [x1, x2] };
        let [y1, y2] = if self.orientation.flip_vertical { [y2, y1] } else { [y1, y2] };
        Rect::new(x1, y1, x2, y2)
    }
}

/// Returns the source index under the center of each pixel of a crop along one axis, or `None` beyond the source.
fn list_nearest_indices(
    source_length: usize,
    resized_length: usize,
    crop_start: isize,
    crop_length: usize,
) -> Vec<Option<usize>> {
    let find_source_index = |index: usize| {
        let resized_index = index.checked_add_signed(crop_start).filter(|&index| index < resized_length)?;
        Some((2 * resized_index + 1) * source_length / (2 * resized_length))
    };
    (0..crop_length).map(find_source_index).collect()
}

#[cfg(test)]
mod tests {
    use image::metadata::Orientation as ExifOrientation;

    use super::*;

    #[test]
    fn exif_orientations_map_points_masks_and_images_as_the_decoder_does() {
        let size = Size::new(3, 2);
        let stored = image::RgbImage::from_fn(3, 2, |x, y| image::Rgb([(3 * y + x) as u8; 3]));
        let source = RgbImage { width: 3, height: 2, rgb: stored.to_vec() };
        for tag in 1..=8 {
            let mut expected = image::DynamicImage::from(stored.clone());
            expected.apply_orientation(ExifOrientation::from_exif(tag).unwrap());
            let transform = GeometricTransform::from_exif(size, tag);
            assert_eq!(transform.apply_to_image(&source).unwrap().rgb, expected.as_bytes(), "tag {tag}");
            let mask = transform.apply_to_mask(&Mask { width: 3, labels: (0..6).collect() });
            assert_eq!(mask.width, expected.width() as usize, "tag {tag}");
            assert_eq!(mask.labels, expected.to_luma8().to_vec(), "tag {tag}");
            for (x, y, pixel) in stored.enumerate_pixels() {
                let [x, y] = transform.apply_to_point([x as f32 + 0.5, y as f32 + 0.5]);
                assert_eq!(mask.get_label(x as usize, y as usize), pixel[0], "tag {tag}");
            }
        }
    }

    #[test]
    fn the_inverse_stages_restore_a_box() {
        let rect = Rect::new(10.0, 20.0, 50.0, 60.0);
        let crop = GeometricTransform::resize(Size::new(100, 80), Size::new(200, 40));
        let crop = crop.with_crop([-8, 4], Size::new(120, 30));
        assert_eq!(crop.apply_to_box(rect), Rect::new(28.0, 6.0, 108.0, 26.0));
        for tag in 1..=8 {
            let transform = crop.with_orientation(get_exif_orientation(tag));
            let output = transform.apply_to_box(rect);
            assert!(output.width() > 0.0 && output.height() > 0.0, "tag {tag}");
            assert_eq!(transform.invert_resize(transform.invert_crop(output)), rect, "tag {tag}");
        }
    }
}
