//! Linear interpolation between FFT bins and frequencies that are evenly spaced in mels.

use crate::audio::{hz_to_mel, mel_to_hz};

/// The point between the elements `index` and `index + 1` of a sequence.
#[derive(Clone, Copy)]
struct Position {
    index: usize,
    fraction: f32,
}

impl Position {
    /// `position` is in `0..=length - 1`, and `length` is at least 2.
    fn new(position: f64, length: usize) -> Self {
        let index = (position as usize).min(length - 2);
        Self { index, fraction: (position - index as f64) as f32 }
    }

    fn interpolate(self, values: &[f32]) -> f32 {
        values[self.index] + self.fraction * (values[self.index + 1] - values[self.index])
    }
}

/// Its first point is at 0 Hz, and its last at the Nyquist frequency.
pub struct MelGrid {
    pub point_count: usize,
    /// The position of each point among the bins.
    point_positions: Vec<Position>,
    /// The position of each bin among the points.
    bin_positions: Vec<Position>,
}

impl MelGrid {
    pub fn new(point_count: usize, bin_count: usize, sample_rate: usize) -> Self {
        let nyquist_hz = sample_rate as f64 / 2.0;
        let hz_per_bin = nyquist_hz / (bin_count - 1) as f64;
        let mels_per_point = hz_to_mel(nyquist_hz) / (point_count - 1) as f64;
        let locate_point = |point| Position::new(mel_to_hz(point as f64 * mels_per_point) / hz_per_bin, bin_count);
        let locate_bin = |bin| Position::new(hz_to_mel(bin as f64 * hz_per_bin) / mels_per_point, point_count);
        let point_positions = (0..point_count).map(locate_point).collect();
        Self { point_count, point_positions, bin_positions: (0..bin_count).map(locate_bin).collect() }
    }

    pub fn sample_at_points(&self, bin_values: &[f32]) -> impl Iterator<Item = f32> {
        self.point_positions.iter().map(|position| position.interpolate(bin_values))
    }

    pub fn interpolate_at_bins(&self, point_values: &[f32]) -> impl Iterator<Item = f32> {
        self.bin_positions.iter().map(|position| position.interpolate(point_values))
    }

    /// Returns the sum of `bin_values` under the triangular window around each point.
    pub fn sum_into_bands(&self, bin_values: impl Iterator<Item = f32>) -> Vec<f32> {
        let mut sums = vec![0.0; self.point_count];
        for (value, &Position { index, fraction }) in bin_values.zip(&self.bin_positions) {
            sums[index] += (1.0 - fraction) * value;
            sums[index + 1] += fraction * value;
        }
        sums
    }
}
