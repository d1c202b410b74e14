//! `AᵀB` over a long reduction axis: the GEMM of every weight gradient.

use std::ops::Range;

use super::driver::{accumulator_length, accumulator_stride, gemm};
use crate::Result;
use crate::backend::cpu::isa::{Isa, for_each_vector_group};
use crate::backend::cpu::operands::{KC, Lhs, MatrixShape, Panels, Rhs, STRIP_ROWS};
use crate::backend::cpu::runtime::{DisjointSlice, Partition, parallel_for, prefetch_range, with_scratch};

/// The operands are packed about this many bytes at a time, so that they are still in cache when they are multiplied.
const PACKED_BYTES: usize = 6 << 20;
const JOB_COLUMNS: usize = 256;
/// The prefetch distance in the destination, which is seldom in cache.
const PREFETCH_ROWS: usize = 3;

/// Computes `destination[b, m, n] = scale[n] * sum over k of lhs[b, k, m] * rhs[b, k, n]`.
///
/// `pack(k_range)` returns those rows of `[lhs, rhs]`, with `lhs` in panels of width `STRIP_ROWS`.
pub fn gemm_tn<I: Isa>(
    isa: I,
    k: usize,
    MatrixShape { batch_count, rows, columns }: MatrixShape,
    pack: impl Fn(Range<usize>) -> Result<[Panels; 2]>,
    scale: Option<&[f32]>,
    destination: &mut [f32],
) -> Result<()> {
    if k == 0 || destination.is_empty() {
        destination.fill(0.0);
        return Ok(());
    }
    // Every pass reads and writes the whole destination, so a large destination gets long passes.
    let bytes_per_k = batch_count * (rows + columns) * size_of::<I::Elem>();
    let pass_count = k.div_ceil((PACKED_BYTES.max(size_of_val(destination)) / bytes_per_k).max(256));
    for k_range in Partition::new(k, k.div_ceil(pass_count).next_multiple_of(2)).iter() {
        let accumulate = k_range.start > 0;
        let [strips, panels] = pack(k_range)?;
        multiply_strips(isa, &strips, &panels, scale, destination, accumulate);
    }
    Ok(())
}

/// One pass of [`gemm_tn`], on operands that are packed. With `accumulate`, it adds the product to `destination`.
pub fn multiply_strips<I: Isa>(
    isa: I,
    strips: &Panels,
    panels: &Panels,
    scale: Option<&[f32]>,
    destination: &mut [f32],
    accumulate: bool,
) {
    let rows = strips.column_count;
    let columns = panels.column_count;
    let column_parts = Partition::new(columns, JOB_COLUMNS);
    let row_parts = Partition::balanced(rows, 6 * STRIP_ROWS, STRIP_ROWS, panels.batch_count * column_parts.count());
    let destination = DisjointSlice::new(destination);
    parallel_for(panels.batch_count * row_parts.count() * column_parts.count(), |job| {
        let row_job = job / column_parts.count();
        let job_columns = column_parts.get(job % column_parts.count());
        let batch_index = row_job / row_parts.count();
        let job_rows = row_parts.get(row_job % row_parts.count());
        with_scratch([accumulator_length::<I>(job_rows.len(), job_columns.len()), 0], |accumulators, _| {
            for words in Partition::new(panels.k, isa.quantized_gemm().map_or(KC / 2, |_| KC)).iter() {
                let lhs = Lhs::from_transposed_strips(strips, batch_index, job_rows.clone(), words.start);
                gemm(isa, lhs, Rhs { panels, batch_index, k_range: words, columns: job_columns.clone() }, accumulators);
            }
            isa.vectorize(
                #[inline(always)]
                move || {
                    let scale = scale.map(|scale| &scale[job_columns.clone()]);
                    for (row, accumulators) in
                        job_rows.zip(accumulators.chunks_exact(accumulator_stride::<I>(job_columns.len())))
                    {
                        let start = (batch_index * rows + row) * columns + job_columns.start;
                        prefetch_range(destination.get_pointer(start + PREFETCH_ROWS * columns), job_columns.len());
                        // SAFETY: each job writes a distinct block of one matrix.
                        let destination = unsafe { destination.slice_mut(start, job_columns.len()) };
                        for_each_vector_group!(I, destination.len(), |offset, width, N| {
                            let destination = &mut destination[offset..][..width];
                            let products = isa.load_group_f32::<N>(&accumulators[offset..], width);
                            let mut sums = isa.apply_scale_group(products, scale, offset, width);
                            if accumulate {
                                sums = isa.add_group(sums, isa.load_group_f32(destination, width));
                            }
                            isa.store_group_f32(destination, sums);
                        });
                    }
                },
            );
        });
    });
}
