//! A 64-bit hash that changes little when an image or a spectrogram is re-encoded, resized or slightly changed.

use std::f32::consts::PI;

/// The number of DCT frequencies along each axis.
const FREQUENCY_COUNT: usize = 8;
/// A coefficient below this fraction of the DC term, or of the largest other coefficient, is rounding noise.
const MIN_CONTRAST: f32 = 1e-3;

/// Returns, for each of `ceil(extent)` cells, the integral of each DCT basis function over that cell.
fn integrate_basis(extent: f32) -> Vec<[f32; FREQUENCY_COUNT]> {
    let antiderivative = |edge: usize| {
        let position = (edge as f32 / extent).min(1.0);
        let radians = PI * position;
        let (sine, cosine) = radians.sin_cos();
        // sin((k + 1) x) = 2 cos(x) sin(k x) - sin((k - 1) x)
        let mut sines = [0.0; FREQUENCY_COUNT];
        sines[1] = sine;
        (2..FREQUENCY_COUNT)
            .for_each(|frequency| sines[frequency] = 2.0 * cosine * sines[frequency - 1] - sines[frequency - 2]);
        std::array::from_fn::<f32, FREQUENCY_COUNT, _>(|frequency| {
            if frequency == 0 { position } else { sines[frequency] / (PI * frequency as f32) }
        })
    };
    let edges: Vec<_> = (0..=extent.ceil() as usize).map(antiderivative).collect();
    edges
        .array_windows()
        .map(|[start, end]| std::array::from_fn(|frequency| end[frequency] - start[frequency]))
        .collect()
}

/// Returns the signs of the 8x8 lowest DCT coefficients of `values`, relative to their median, or 0 for a flat input.
///
/// `values` is row-major with `ceil(width)` columns. A fractional `width` or `height` means that the last column or row
/// covers only part of a cell, as in a JPEG decoded at one value for each block.
pub fn compute_perceptual_hash(values: &[f32], width: f32, height: f32) -> u64 {
    let column_weights = integrate_basis(width);
    let mut coefficients = [[0.0_f32; FREQUENCY_COUNT]; FREQUENCY_COUNT];
    for (row, row_weights) in values.chunks_exact(column_weights.len().max(1)).zip(integrate_basis(height)) {
        let mut row_sums = [0.0; FREQUENCY_COUNT];
        for (value, weights) in row.iter().zip(&column_weights) {
            row_sums.iter_mut().zip(weights).for_each(|(sum, weight)| *sum += value * weight);
        }
        for (coefficient_row, weight) in coefficients.iter_mut().zip(row_weights) {
            coefficient_row.iter_mut().zip(row_sums).for_each(|(coefficient, sum)| *coefficient += weight * sum);
        }
    }
    let Some((mean, coefficients)) = coefficients.as_flattened().split_first() else { return 0 };
    let peak = coefficients.iter().fold(0.0, |peak: f32, coefficient| peak.max(coefficient.abs()));
    if peak <= MIN_CONTRAST * mean.abs() {
        return 0;
    }
    let median = *coefficients.to_vec().select_nth_unstable_by(coefficients.len() / 2, f32::total_cmp).1;
    // The margin keeps coefficients that are zero by symmetry from following the rounding noise.
    let threshold = median + MIN_CONTRAST * peak;
    coefficients.iter().fold(1, |hash, &coefficient| hash << 1 | u64::from(coefficient > threshold))
}
