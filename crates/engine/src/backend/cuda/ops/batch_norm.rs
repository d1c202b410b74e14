//! The per-channel terms of batch norm.

use std::ffi::CStr;

use super::channel_sums::compute_partial_sums;
use crate::backend::cuda::launch::{Cuda, Grid, words};
use crate::error::check_shape;
use crate::{BatchNormGradCoefficients, BatchNormParams, BatchStats, DType, Result, Tensor};

/// Returns the five `[1, 1, 1, C]` vectors that `kernel` computes from the channel sums of `x` and of `x * y`, and from
/// the vectors `inputs`.
fn launch_per_channel(
    cuda: &Cuda,
    kernel: &'static CStr,
    [x, y]: [&Tensor; 2],
    inputs: &[&Tensor],
    epsilon: f32,
) -> Result<[Tensor; 5]> {
    let vector_shape = [1, 1, 1, x.channels()];
    inputs.iter().try_for_each(|input| check_shape("batch_norm", vector_shape, input.shape()))?;
    let allocate = || cuda.allocate_tensor(vector_shape, DType::F32);
    let outputs = [allocate()?, allocate()?, allocate()?, allocate()?, allocate()?];
    let partials = compute_partial_sums(cuda, x, y)?;
    let to_pointers =
        |vectors: &[&Tensor]| vectors.iter().map(|&vector| cuda.f32_ptr(vector)).collect::<Result<Vec<_>>>();
    let arguments = words![partials, x.row_count(), to_pointers(inputs)?, epsilon, to_pointers(&outputs.each_ref())?];
    cuda.launch(kernel, 1, Grid::with_warps(x.channels()), arguments).map(|()| outputs)
}

pub fn batch_norm_stats(cuda: &Cuda, input: &Tensor, params: BatchNormParams) -> Result<BatchStats> {
    let [mean, variance, unbiased_variance, scale, bias] =
        launch_per_channel(cuda, c"batch_norm_stats", [input, input], &[params.gamma, params.beta], params.epsilon)?;
    Ok(BatchStats { mean, variance, unbiased_variance, affine: [scale, bias] })
}

pub fn batch_norm_backward_coefficients(
    cuda: &Cuda,
    grad: &Tensor,
    input: &Tensor,
    params: BatchNormParams,
    stats: &BatchStats,
) -> Result<BatchNormGradCoefficients> {
    let inputs = [params.gamma, &stats.mean, &stats.variance];
    let [grad_scale, input_scale, offset, gamma_grad, beta_grad] =
        launch_per_channel(cuda, c"batch_norm_backward_coefficients", [grad, input], &inputs, params.epsilon)?;
    Ok(BatchNormGradCoefficients { grad_scale, input_scale, offset, gamma_grad, beta_grad })
}
