//! The cepstral postfilter (Yoshimura et al. 2005), which deepens the formants of an oversmoothed envelope.

use std::f32::consts::LN_10;

use super::mel_grid::MelGrid;
use crate::math::{compute_dot_product, create_cosine_basis};

/// The gain rises from 1 at order 0 to its full value at this order, as the variance that a model loses does.
const FULL_GAIN_ORDER: usize = 12;

pub struct Postfilter {
    /// `[mel_count, mel_count]`, symmetric.
    pub matrix: Vec<f32>,
    /// The bandwidth of each point of an envelope, in bins.
    pub bandwidths: Vec<f32>,
}

impl Postfilter {
    /// `gain` multiplies the cepstrum from [`FULL_GAIN_ORDER`] on.
    pub fn new(grid: &MelGrid, gain: f32) -> Self {
        let size = grid.point_count;
        let basis = create_cosine_basis(FULL_GAIN_ORDER.min(size), size);
        let compute_element = |row: usize, column: usize| {
            let shortfalls = basis
                .iter()
                .enumerate()
                .map(|(order, vector)| (1.0 - order as f32 / FULL_GAIN_ORDER as f32) * vector[row] * vector[column]);
            gain * f32::from(row == column) - (gain - 1.0) * shortfalls.sum::<f32>()
        };
        let matrix = (0..size * size).map(|index| compute_element(index / size, index % size)).collect();
        Self { matrix, bandwidths: grid.sum_into_bands(std::iter::repeat(1.0)) }
    }

    /// Returns the `log10` of the RMS amplitude of `envelope`, up to a constant.
    fn compute_level(&self, envelope: &[f32]) -> f32 {
        let powers =
            envelope.iter().zip(&self.bandwidths).map(|(value, bandwidth)| bandwidth * (2.0 * LN_10 * value).exp());
        0.5 * powers.sum::<f32>().log10()
    }

    /// Returns the filtered `envelope`, with the same power.
    pub fn apply(&self, envelope: &[f32]) -> Vec<f32> {
        let mut filtered =
            Vec::from_iter(self.matrix.chunks_exact(envelope.len()).map(|row| compute_dot_product(row, envelope)));
        let correction = self.compute_level(envelope) - self.compute_level(&filtered);
        filtered.iter_mut().for_each(|value| *value += correction);
        filtered
    }
}
