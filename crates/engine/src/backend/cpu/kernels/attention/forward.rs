//! The forward pass of one head. A job takes a block of queries against all keys, so softmax needs no rescaling.

use bytemuck::cast_slice_mut;

use super::head::{Head, HeadOutput, RowStats};
use crate::Result;
use crate::backend::cpu::gemm::{MatrixView, accumulator_length, accumulator_stride, gemm_view, pack_view};
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::kernels::softmax::{find_max, store_exponentials};
use crate::backend::cpu::runtime::{DisjointSlice, Partition, with_scratch};

/// The scores in a job. They and the weights fit in L2 beside the packed keys and values.
const JOB_SCORES: usize = 32 << 10;
/// A multiple of the rows of every GEMM register tile.
const QUERY_GRANULARITY: usize = 24;

/// Writes the head's `[T, D]` output, and each query's `row_stats`.
///
/// # Safety
/// No other job may write this head's part of `output`.
pub unsafe fn forward_head<I: Isa>(
    head: Head<I>,
    output: HeadOutput<I::Elem>,
    row_stats: &mut [RowStats],
) -> Result<()> {
    let isa = head.isa;
    let key_count = head.key.rows;
    let head_dim = head.key.columns;
    let packed_keys = pack_view(isa, head.key.transpose())?;
    let packed_values = pack_view(isa, head.value)?;
    let stride = accumulator_stride::<I>(key_count);
    let row_stats = DisjointSlice::new(row_stats);
    let job_queries = (JOB_SCORES / key_count).clamp(QUERY_GRANULARITY, 8 * QUERY_GRANULARITY);
    Partition::new(head.query.rows, job_queries - job_queries % QUERY_GRANULARITY).for_each_parallel(|queries| {
        let rows = queries.len();
        let lengths = [accumulator_length::<I>(rows, key_count.max(head_dim)), rows * stride];
        with_scratch(lengths, |accumulators, weights| {
            head.compute_scores(queries.clone(), 0..key_count, &packed_keys, accumulators);
            let weights: &mut [I::Elem] = cast_slice_mut(weights);
            // SAFETY: each job has distinct queries.
            let row_stats = unsafe { row_stats.slice_mut(queries.start, rows) };
            let mut sums = [0.0; 8 * QUERY_GRANULARITY];
            isa.vectorize(
                #[inline(always)]
                || {
                    let score_rows = accumulators.chunks_exact(stride).zip(weights.chunks_exact_mut(stride));
                    for ((scores, weights), (stats, sum)) in score_rows.zip(row_stats.iter_mut().zip(&mut sums)) {
                        let max = find_max(isa, scores);
                        *sum = store_exponentials(isa, scores, max, head.score_scale(), weights);
                        *stats = RowStats { max, log_sum: sum.ln() };
                    }
                },
            );
            let weights = MatrixView::row_major(weights, rows, key_count, stride);
            gemm_view(isa, weights, &packed_values, 0..head_dim, accumulators, false);
            // SAFETY: each job has distinct queries, and the caller owns the head.
            unsafe { output.write_rows(isa, queries, accumulators, &|row| sums[row].recip()) };
        });
    });
    Ok(())
}
