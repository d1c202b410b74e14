//! The backward pass of one head, in tiles of queries by keys as in FlashAttention-2 (Dao 2023).
//!
//! For the weights `P` and the output gradient `dO`: `dV = Pᵀ dO`, `dS = P * (dO Vᵀ - rowsum(dO * O))`,
//! `dK = scale * dSᵀ Q` and `dQ = scale * dS K`. A job owns a block of keys, and so its rows of `dK` and `dV`. The
//! jobs' contributions to `dQ` are summed in key order.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::head::{Head, HeadOutput, RowStats};
use crate::Result;
use crate::backend::cpu::gemm::{MatrixView, accumulator_length, accumulator_stride, dot, gemm_view, pack_view};
use crate::backend::cpu::isa::{Isa, exp2_or_zero, for_each_vector_group};
use crate::backend::cpu::operands::{Panels, QUANT_GROUP};
use crate::backend::cpu::runtime::{Allocation, Partition, parallel_map, with_scratch};

/// The maximum size of a tile. Its scores and weights fit in L2, and each side is the K of a GEMM, which should be
/// long.
const TILE_QUERIES: usize = 216;
const TILE_KEYS: usize = 224;
/// A multiple of the rows of every GEMM register tile, so that a block's padding rows never reach the next block.
const QUERY_GRANULARITY: usize = 24;
const KEY_GRANULARITY: usize = 32;

/// What the forward pass computed, and its gradient. `output` and `output_grad` are `[T, D]`.
pub struct HeadGradInputs<'a, T> {
    pub output: MatrixView<'a, T>,
    pub output_grad: MatrixView<'a, T>,
    pub row_stats: &'a [RowStats],
}

pub struct HeadGrads<'a, T> {
    pub query: HeadOutput<'a, T>,
    pub key: HeadOutput<'a, T>,
    pub value: HeadOutput<'a, T>,
}

/// What all jobs need of one block of queries.
struct QueryBlock<'a, T> {
    queries: Range<usize>,
    output_grad: MatrixView<'a, T>,
    row_stats: &'a [RowStats],
    packed_queries: Panels,
    packed_output_grad: Panels,
    /// `rowsum(dO * O)`
    output_dots: Vec<f32>,
}

/// # Safety
/// No other job may write this head's part of `grads`.
pub unsafe fn backward_head<I: Isa>(
    head: Head<I>,
    inputs: HeadGradInputs<I::Elem>,
    grads: HeadGrads<I::Elem>,
) -> Result<()> {
    let query_parts = Partition::near_equal(head.query.rows, TILE_QUERIES, QUERY_GRANULARITY);
    let key_parts = Partition::near_equal(head.key.rows, TILE_KEYS, KEY_GRANULARITY);
    let blocks = query_parts.iter().map(|queries| prepare_block(head, &inputs, queries)).collect::<Result<Vec<_>>>()?;
    // SAFETY: each job has distinct keys, and the caller owns the head.
    let job = |index| unsafe { backward_keys(head, &blocks, key_parts.get(index), &grads) };
    let mut query_grads = parallel_map(key_parts.count(), job).into_iter().collect::<Result<Vec<_>>>()?;
    if let [first, others @ ..] = &mut query_grads[..] {
        let totals: &mut [f32] = cast_slice_mut(first.bytes_mut());
        for other in others {
            totals.iter_mut().zip(cast_slice::<_, f32>(other.bytes())).for_each(|(total, part)| *total += part);
        }
        // SAFETY: the caller owns the head.
        unsafe { grads.query.write_rows(head.isa, 0..head.query.rows, totals, &|_| head.scale) };
    }
    Ok(())
}

fn prepare_block<'a, I: Isa>(
    head: Head<I>,
    inputs: &HeadGradInputs<'a, I::Elem>,
    queries: Range<usize>,
) -> Result<QueryBlock<'a, I::Elem>> {
    let isa = head.isa;
    let mut output_dots = vec![0.0; queries.len()];
    isa.vectorize(
        #[inline(always)]
        || {
            for (query, output_dot) in queries.clone().zip(&mut output_dots) {
                *output_dot = dot(isa, inputs.output.row(query), inputs.output_grad.row(query));
            }
        },
    );
    let output_grad = inputs.output_grad.slice_rows(queries.clone());
    Ok(QueryBlock {
        output_grad,
        row_stats: &inputs.row_stats[queries.clone()],
        packed_queries: pack_view(isa, head.query.slice_rows(queries.clone()))?,
        packed_output_grad: pack_view(isa, output_grad)?,
        output_dots,
        queries,
    })
}

/// Writes the gradients of `keys` and of their values. Returns their unscaled contribution to the query gradient, as a
/// GEMM accumulator `[T, D]`.
///
/// # Safety
/// No other job may write the same keys of this head.
unsafe fn backward_keys<I: Isa>(
    head: Head<I>,
    blocks: &[QueryBlock<I::Elem>],
    keys: Range<usize>,
    grads: &HeadGrads<I::Elem>,
) -> Result<Allocation> {
    let isa = head.isa;
    let channels = 0..head.key.columns;
    let key = head.key.slice_rows(keys.clone());
    let packed_keys = pack_view(isa, key)?;
    let transposed_keys = pack_view(isa, key.transpose())?;
    let transposed_values = pack_view(isa, head.value.slice_rows(keys.clone()).transpose())?;
    let mut query_grad = Allocation::new_temporary(4 * accumulator_length::<I>(head.query.rows, channels.len()))?;
    let stride = accumulator_stride::<I>(keys.len());
    let tile_length = accumulator_length::<I>(blocks[0].queries.len(), keys.len());
    with_scratch([accumulator_length::<I>(keys.len(), channels.len()); 2], |key_grad, value_grad| {
        // The padding lets the int16 GEMM read the transposed weights in place.
        with_scratch([tile_length, tile_length + QUANT_GROUP], |scores, weights| {
            let weights: &mut [I::Elem] = cast_slice_mut(weights);
            for (index, block) in blocks.iter().enumerate() {
                let rows = block.queries.len();
                head.compute_scores(block.queries.clone(), keys.clone(), &transposed_keys, scores);
                recompute_weights(head, scores, block.row_stats, weights, stride);
                let tile = MatrixView::row_major(weights, rows, keys.len(), stride);
                gemm_view(isa, tile.transpose(), &block.packed_output_grad, channels.clone(), value_grad, index > 0);

                gemm_view(isa, block.output_grad, &transposed_values, 0..keys.len(), scores, false);
                softmax_backward_in_place(isa, scores, &block.output_dots, weights, stride);
                let tile = MatrixView::row_major(weights, rows, keys.len(), stride);
                gemm_view(isa, tile.transpose(), &block.packed_queries, channels.clone(), key_grad, index > 0);
                let offset = block.queries.start * accumulator_stride::<I>(channels.len());
                let query_grad: &mut [f32] = cast_slice_mut(query_grad.bytes_mut());
                gemm_view(isa, tile, &packed_keys, channels.clone(), &mut query_grad[offset..], false);
            }
        });
        // SAFETY: the caller owns these keys.
        unsafe {
            grads.key.write_rows(isa, keys.clone(), key_grad, &|_| head.scale);
            grads.value.write_rows(isa, keys.clone(), value_grad, &|_| 1.0);
        }
    });
    Ok(query_grad)
}

/// Stores the softmax of `scores` in `weights`, for one row of `stride` values for each of `row_stats`.
fn recompute_weights<I: Isa>(
    head: Head<I>,
    scores: &[f32],
    row_stats: &[RowStats],
    weights: &mut [I::Elem],
    stride: usize,
) {
    let isa = head.isa;
    isa.vectorize(
        #[inline(always)]
        || {
            let score_scale = isa.splat(head.score_scale());
            let rows = scores.chunks_exact(stride).zip(weights.chunks_exact_mut(stride));
            for ((scores, weights), stats) in rows.zip(row_stats) {
                for_each_vector_group!(I, stride, |offset, width, N| {
                    let mut group = isa.load_group_f32::<N>(&scores[offset..], width);
                    for values in &mut group {
                        let log_weight =
                            isa.mul_add(isa.sub(*values, isa.splat(stats.max)), score_scale, isa.splat(-stats.log_sum));
                        *values = exp2_or_zero(isa, isa.mul(log_weight, isa.splat(LOG2_E)));
                    }
                    isa.store_group(&mut weights[offset..][..width], group);
                });
            }
        },
    );
}

/// Multiplies `weights` by `weight_grads - output_dot`, for one row of `stride` values for each of `output_dots`.
fn softmax_backward_in_place<I: Isa>(
    isa: I,
    weight_grads: &[f32],
    output_dots: &[f32],
    weights: &mut [I::Elem],
    stride: usize,
) {
    isa.vectorize(
        #[inline(always)]
        || {
            let rows = weight_grads.chunks_exact(stride).zip(weights.chunks_exact_mut(stride));
            for ((grads, weights), &output_dot) in rows.zip(output_dots) {
                for (grads, weights) in grads.chunks_exact(I::LANES).zip(weights.chunks_exact_mut(I::LANES)) {
                    isa.store(weights, isa.mul(isa.load(weights), isa.sub(isa.load_f32(grads), isa.splat(output_dot))));
                }
            }
        },
    );
}
