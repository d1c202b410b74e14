//! A small gray version of an image, from which its perceptual hash is computed.

use checkrail_dataset::compute_perceptual_hash;
use checkrail_engine::Size;
use image::metadata::Orientation;
use image::{DynamicImage, GenericImageView};

use crate::transforms::get_exif_orientation;

/// Pixels are sampled on a grid with at most this many points along a side.
const MAX_SIDE: u32 = 96;

pub struct Thumbnail {
    /// Row-major, with `ceil(size.width)` columns.
    values: Vec<f32>,
    /// It is fractional if the last column or row of `values` covers only part of a block of pixels.
    size: Size<f32>,
}

impl Thumbnail {
    /// `luma` is an image of `size` that was decoded at `1 / downscale_factor` of its width and height.
    pub fn from_scaled_luma(luma: &[u8], size: Size, downscale_factor: usize) -> Self {
        Self {
            values: luma.iter().copied().map(f32::from).collect(),
            size: size.map(|side| side as f32 / downscale_factor as f32),
        }
    }

    pub fn from_image(image: &DynamicImage) -> Self {
        let size @ Size { width, height } = Size::new(image.width(), image.height());
        let Size { width: columns, height: rows } = size.map(|side| side.min(MAX_SIDE));
        let to_pixel = |index: u32, count: u32, side: u32| {
            ((2 * u64::from(index) + 1) * u64::from(side) / (2 * u64::from(count))) as u32
        };
        let xs: Vec<u32> = (0..columns).map(|column| to_pixel(column, columns, width)).collect();
        let points = (0..rows).map(|row| to_pixel(row, rows, height)).flat_map(|y| xs.iter().map(move |&x| (x, y)));
        // JPEG's weights, so that a copy in another format has the same hash.
        let to_luma = |[red, green, blue]: [f32; 3]| 0.299 * red + 0.587 * green + 0.114 * blue;
        let values = if image.color().bytes_per_pixel() == image.color().channel_count() {
            points
                .map(|(x, y)| image.get_pixel(x, y).0)
                .map(|[red, green, blue, _]| to_luma([red, green, blue].map(f32::from)))
                .collect()
        } else {
            let float_image = image.to_rgb32f();
            points
                .map(|(x, y)| to_luma(float_image.get_pixel(x, y).0))
                .map(|luma| if luma.is_finite() { luma } else { 0.0 })
                .collect()
        };
        Self { values, size: Size::new(columns as f32, rows as f32) }
    }

    /// Returns the perceptual hash of the image once `orientation` is applied.
    pub fn compute_hash(&self, orientation: Orientation) -> u64 {
        let tag = orientation.to_exif();
        let grid_size = self.size.map(|side| side.ceil() as usize);
        if tag == 1 || self.values.len() != grid_size.area() {
            return compute_perceptual_hash(&self.values, self.size.width, self.size.height);
        }
        let orientation = get_exif_orientation(tag);
        let mut values = self.values.clone();
        orientation.apply(&mut values, grid_size);
        let Size { width, height } = if orientation.transpose { grid_size.transpose() } else { grid_size }.to_f32();
        compute_perceptual_hash(&values, width, height)
    }
}
