//! Color jitter as one affine map of RGB values.

use std::f32::consts::TAU;

use checkrail_engine::{ColorTransform, RgbImage};

/// The weights of red, green and blue in the gray that desaturation blends in.
const GRAY_WEIGHTS: [f32; 3] = [0.25, 0.5, 0.25];
/// The value of 1 in the fixed-point coefficients of a [`ColorTransform`].
const FIXED_POINT_ONE: i32 = 1024;

pub struct ColorJitter {
    /// Like `contrast` and `saturation`, a factor for which 1 changes nothing.
    pub brightness: f32,
    pub contrast: f32,
    pub saturation: f32,
    /// A rotation, as a fraction of the color wheel.
    pub hue: f32,
}

impl ColorJitter {
    /// Returns the transform for `image`, about whose mean value the contrast is scaled.
    pub fn to_transform(&self, image: &RgbImage) -> ColorTransform {
        let Self { brightness, contrast, saturation, hue } = *self;
        // The stride takes about a thousand values, and cycles through the channels.
        let values = image.rgb.iter().step_by(image.rgb.len() / 3000 * 3 + 1);
        let mean = values.clone().map(|&value| f32::from(value)).sum::<f32>() / values.len() as f32;
        // A rotation about the gray axis is a circulant matrix, and this is its first row.
        let rotation = [0.0, 1.0, 2.0].map(|column| (1.0 + 2.0 * (TAU * (hue + column / 3.0)).cos()) / 3.0);
        let to_fixed_point = |factor: f32| (FIXED_POINT_ONE as f32 * brightness * factor).round() as i32;
        let compute_weight = |row: usize, column: usize| {
            saturation * rotation[(3 + column - row) % 3] + (1.0 - saturation) * GRAY_WEIGHTS[column]
        };
        ColorTransform {
            color_matrix: [0, 1, 2]
                .map(|row| [0, 1, 2].map(|column| to_fixed_point(contrast * compute_weight(row, column)))),
            offset: to_fixed_point((1.0 - contrast) * mean) + FIXED_POINT_ONE / 2,
        }
    }
}
