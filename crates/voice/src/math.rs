//! Vector arithmetic on the host.

use std::f32::consts::PI;

use checkrail_engine::sum_pairs;

/// `first` and `second` have the same length.
pub fn compute_dot_product(first: &[f32], second: &[f32]) -> f32 {
    sum_pairs(first, second, |first, second| first * second)
}

/// Returns the first `order_count` vectors of the orthonormal DCT-II of `length` values.
pub fn create_cosine_basis(order_count: usize, length: usize) -> Vec<Vec<f32>> {
    let create_vector = |order: usize| {
        let norm = (if order == 0 { 1.0 } else { 2.0 } / length as f32).sqrt();
        (0..length).map(|index| norm * (PI * order as f32 * (index as f32 + 0.5) / length as f32).cos()).collect()
    };
    (0..order_count).map(create_vector).collect()
}
