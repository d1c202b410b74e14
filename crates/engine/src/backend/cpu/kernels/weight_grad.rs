//! The reduction of weight gradients that jobs accumulate separately.

use crate::backend::cpu::runtime::parallel_chunks_mut;

/// Sums `job_grads`, whose row stride is `stride`, into `destination`, which has rows of `width`, in job order. Each
/// column is then multiplied by its `scale`.
pub fn reduce_weight_grads(
    job_grads: &[Vec<f32>],
    stride: usize,
    scale: Option<&[f32]>,
    destination: &mut [f32],
    width: usize,
) {
    parallel_chunks_mut(destination, width, 16, |row, totals| {
        totals.fill(0.0);
        for job_grad in job_grads {
            totals.iter_mut().zip(&job_grad[row * stride..]).for_each(|(total, part)| *total += part);
        }
        totals.iter_mut().zip(scale.unwrap_or_default()).for_each(|(total, scale)| *total *= scale);
    });
}
