//! Softmax over the last axis, and its gradient.

use std::f32::consts::LOG2_E;

use pulp::Simd;

use crate::backend::cpu::fusion::{InputValues, OutputValues};
use crate::backend::cpu::isa::{Isa, exp2_or_zero, for_each_vector_group};
use crate::backend::cpu::runtime::{partition_rows, with_scratch};
use crate::error::check_shape;
use crate::math::sum_pairs;
use crate::{Result, Tensor};

/// `isa` must have f32 activations; `input` may have either dtype.
pub fn forward<I: Isa<Elem = f32>>(isa: I, input: &Tensor) -> Result<Tensor> {
    let channels = input.channels();
    let mut output = Tensor::empty(input.shape(), input.dtype())?;
    let input_values = InputValues::new(input)?;
    let output_values = OutputValues::new(&mut output)?;
    partition_rows(input.row_count(), channels).for_each_parallel(|rows| {
        with_scratch([channels.next_multiple_of(I::LANES); 2], |logits, weights| {
            logits.fill(f32::NEG_INFINITY);
            isa.vectorize(
                #[inline(always)]
                || {
                    for row in rows {
                        input_values.gather(row * channels, 1, &mut logits[..channels]);
                        let scale = store_exponentials(isa, logits, find_max(isa, logits), 1.0, weights).recip();
                        for weight in weights.iter_mut() {
                            *weight *= scale;
                        }
                        // SAFETY: each job writes distinct rows.
                        unsafe { output_values.scatter(row * channels, 1, &weights[..channels]) };
                    }
                },
            );
        });
    });
    Ok(output)
}

/// Returns `output * (grad - sum(grad * output))`, in the dtype of `output`.
pub fn backward<I: Isa>(isa: I, grad: &Tensor, output: &Tensor) -> Result<Tensor> {
    check_shape("softmax_backward", output.shape(), grad.shape())?;
    let channels = output.channels();
    let mut input_grad = Tensor::empty(output.shape(), output.dtype())?;
    let grad_values = InputValues::new(grad)?;
    let output_values = InputValues::new(output)?;
    let input_grad_values = OutputValues::new(&mut input_grad)?;
    partition_rows(output.row_count(), channels).for_each_parallel(|rows| {
        with_scratch([channels; 2], |grads, buffer| {
            isa.vectorize(
                #[inline(always)]
                || {
                    for row in rows {
                        let weights = output_values.read(row * channels..(row + 1) * channels, buffer);
                        grad_values.gather(row * channels, 1, grads);
                        let dot = sum_pairs(grads, weights, |grad, weight| grad * weight);
                        for (grad, weight) in grads.iter_mut().zip(weights) {
                            *grad = weight * (*grad - dot);
                        }
                        // SAFETY: each job writes distinct rows.
                        unsafe { input_grad_values.scatter(row * channels, 1, grads) };
                    }
                },
            );
        });
    });
    Ok(input_grad)
}

/// Returns the maximum of `scores`, which must fill whole vectors.
#[inline(always)]
pub fn find_max<I: Isa>(isa: I, scores: &[f32]) -> f32 {
    let simd = isa.simd();
    let mut maxima = [isa.splat(f32::NEG_INFINITY); 4];
    for_each_vector_group!(I, scores.len(), |offset, width, N| {
        for (max, values) in maxima.iter_mut().zip(isa.load_group_f32::<N>(&scores[offset..], width)) {
            *max = simd.max_f32s(*max, values);
        }
    });
    simd.reduce_max_f32s(simd.max_f32s(simd.max_f32s(maxima[0], maxima[1]), simd.max_f32s(maxima[2], maxima[3])))
}

/// Stores `exp(scale * (score - max))` for each of `scores`, which must fill whole vectors, and returns their sum.
#[inline(always)]
pub fn store_exponentials<I: Isa>(isa: I, scores: &[f32], max: f32, scale: f32, weights: &mut [I::Elem]) -> f32 {
    let mut sum = isa.splat(0.0);
    for_each_vector_group!(I, scores.len(), |offset, width, N| {
        let mut group = isa.load_group_f32::<N>(&scores[offset..], width);
        for values in &mut group {
            *values = exp2_or_zero(isa, isa.mul(isa.sub(*values, isa.splat(max)), isa.splat(scale * LOG2_E)));
            sum = isa.add(sum, *values);
        }
        isa.store_group(&mut weights[offset..][..width], group);
    });
    isa.simd().reduce_sum_f32s(sum)
}
