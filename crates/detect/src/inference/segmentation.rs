//! Converts semantic segmentation logits to masks, and masks to PNG files.

use checkrail_engine::{Size, Tensor};
use checkrail_findings::{Code, Finding, Result};
use rayon::prelude::*;

use crate::structures::Mask;

/// The two locations of the logit map that a pixel is interpolated from along one axis.
struct LinearTaps {
    low: usize,
    high: usize,
    high_weight: f32,
}

impl LinearTaps {
    /// Returns the taps of `pixel` in `0..image_side`. The image covers `valid_fraction` of the `location_count`
    /// locations. As in training, a location is aligned with the top left pixel that it covers.
    fn new(pixel: usize, image_side: usize, location_count: usize, valid_fraction: f32) -> Self {
        let last_location = location_count - 1;
        let position =
            (pixel as f32 * valid_fraction * location_count as f32 / image_side as f32).min(last_location as f32);
        let low = position as usize;
        Self { low, high: (low + 1).min(last_location), high_weight: position.fract() }
    }

    /// Interpolates `values[location * stride + offset]`.
    fn interpolate(&self, values: &[f32], stride: usize, offset: usize) -> f32 {
        let low_value = values[self.low * stride + offset];
        low_value + self.high_weight * (values[self.high * stride + offset] - low_value)
    }
}

/// Upsamples `logits` `[1, H, W, K]` bilinearly to `image_size`, and returns the argmax of each pixel. The image covers
/// `valid_fraction` of the logits along each axis, and the rest is padding.
pub fn upsample_argmax(logits: &Tensor, valid_fraction: Size<f32>, image_size: Size) -> Result<Mask> {
    let [_, height, width, class_count] = logits.shape();
    let values = logits.as_f32_slice()?;
    let row_length = width * class_count;
    let mut labels = vec![0; image_size.area()];
    labels.par_chunks_mut(image_size.width).enumerate().for_each(|(y, row_labels)| {
        let y_taps = LinearTaps::new(y, image_size.height, height, valid_fraction.height);
        let row: Vec<f32> = (0..row_length).map(|offset| y_taps.interpolate(values, row_length, offset)).collect();
        for (x, label) in row_labels.iter_mut().enumerate() {
            let x_taps = LinearTaps::new(x, image_size.width, width, valid_fraction.width);
            let scores = (0..class_count).map(|class| (x_taps.interpolate(&row, class_count, class), class));
            *label = scores.max_by(|first, second| first.0.total_cmp(&second.0)).map_or(0, |(_, class)| class as u8);
        }
    });
    Ok(Mask { width: image_size.width, labels })
}

/// Returns Pascal VOC's palette color for `label`: bit `3 * i + channel` of `label` is bit `7 - i` of `channel`.
fn compute_voc_color(label: usize) -> [u8; 3] {
    [0, 1, 2].map(|channel| (0..3).map(|bit| ((label >> (3 * bit + channel) & 1) << (7 - bit)) as u8).sum())
}

/// Returns the content of a PNG file whose palette indices are the labels of `mask`.
pub fn encode_mask(mask: &Mask) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let height = mask.labels.len() / mask.width.max(1);
    let mut encoder = png::Encoder::new(&mut bytes, mask.width as u32, height as u32);
    encoder.set_color(png::ColorType::Indexed);
    encoder.set_palette((0..256).flat_map(compute_voc_color).collect::<Vec<u8>>());
    let result = encoder.write_header().and_then(|mut writer| {
        writer.write_image_data(&mask.labels)?;
        writer.finish()
    });
    result.map_err(|cause| Finding::error(Code::Internal, format!("cannot encode the mask: {cause}")))?;
    Ok(bytes)
}
