//! Small dense linear systems.

/// Solves `matrix x = vector` by Cholesky decomposition. Only the lower triangle of the row-major `matrix` is read.
/// Returns `None` if it is not positive definite.
pub fn solve_positive_definite(mut matrix: Vec<f64>, mut vector: Vec<f64>) -> Option<Vec<f64>> {
    let size = vector.len();
    for row in 0..size {
        for column in 0..=row {
            let product = compute_dot_product(&matrix[row * size..][..column], &matrix[column * size..]);
            let remainder = matrix[row * size + column] - product;
            matrix[row * size + column] =
                if column == row { remainder.sqrt() } else { remainder / matrix[column * size + column] };
        }
        vector[row] =
            (vector[row] - compute_dot_product(&matrix[row * size..][..row], &vector)) / matrix[row * size + row];
    }
    for row in (0..size).rev() {
        let product: f64 = (row + 1..size).map(|later_row| matrix[later_row * size + row] * vector[later_row]).sum();
        vector[row] = (vector[row] - product) / matrix[row * size + row];
    }
    vector.iter().all(|value| value.is_finite()).then_some(vector)
}

fn compute_dot_product(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}
