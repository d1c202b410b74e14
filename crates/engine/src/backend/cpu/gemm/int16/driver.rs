//! The outer loops of the int16 GEMM, over K blocks and column groups.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::kernel::Int16Kernel;
use super::layout::{MAX_GROUP_WORDS, ROW_STRIDE};
use super::macrokernel::{MAX_TILE_GROUPS, MacroKernel, QuantizedLhs};
use super::quantize::{quantize_group, quantize_row_group, quantize_transposed};
use crate::backend::cpu::operands::{
    Accumulator, KC, Lhs, QUANT_GROUP, QuantizedGemm, Rhs, STRIP_ROWS, quantized_group_words,
};
use crate::backend::cpu::runtime::{
    DisjointSlice, Partition, Prefetcher, is_local_queue_empty, run_with_stealable_job, with_scratch,
};

/// The multiplications, about 15 µs, from which another thread gains more than it costs to move the operands to it.
const MIN_STEALABLE_WORK: usize = 1 << 20;

/// Returns the entry points of kernel `K`, if the CPU supports it.
pub fn detect<K: Int16Kernel>() -> Option<QuantizedGemm> {
    // A function pointer captures nothing, so each repeats the detection, which only reads a flag.
    fn with_kernel<K: Int16Kernel>(body: impl FnOnce(K)) {
        K::detect().map(body).unwrap_or_default();
    }
    K::detect().map(|_| QuantizedGemm {
        gemm: |lhs, rhs, accumulators, stride| {
            let groups = if lhs.is_quantized { 0 } else { lhs.row_count.div_ceil(QUANT_GROUP) };
            with_scratch([groups * MAX_GROUP_WORDS, 0], |words, _| {
                with_kernel::<K>(|kernel| gemm_int16(kernel, lhs, rhs, accumulators, stride, cast_slice_mut(words)));
            });
        },
        quantize_group: |values, k, stride, destination| {
            with_kernel::<K>(|kernel| quantize_group(kernel, values, k, stride, cast_slice_mut(destination)))
        },
        quantize_transposed: |values, k, stride, destination| {
            with_kernel::<K>(|kernel| quantize_transposed(kernel, values, k, stride, cast_slice_mut(destination)))
        },
        quantize_rows: |lhs, k, destination| {
            with_kernel::<K>(|kernel| _ = quantize_lhs(kernel, lhs, 0..k, cast_slice_mut(destination)))
        },
        tile_rows: K::TILE_ROWS,
    })
}

/// Quantizes K block `block` of `lhs` into `scratch`, unless `lhs` is already quantized.
fn quantize_lhs<'a>(
    kernel: impl Int16Kernel,
    lhs: Lhs<'a>,
    block: Range<usize>,
    scratch: &'a mut [i32],
) -> QuantizedLhs<'a> {
    if lhs.is_quantized {
        let group_stride = if lhs.word_stride == 1 { MAX_GROUP_WORDS } else { quantized_group_words(block.len()) };
        return QuantizedLhs { words: cast_slice(lhs.words), strip_stride: lhs.strip_stride, group_stride };
    }
    let source = |row: usize| &lhs.words[lhs.row_offset(row) + block.start * lhs.word_stride..];
    for (destination, rows) in
        scratch.as_chunks_mut::<MAX_GROUP_WORDS>().0.iter_mut().zip(Partition::new(lhs.row_count, QUANT_GROUP).iter())
    {
        match lhs.word_stride {
            1 => quantize_row_group(
                kernel,
                rows.len(),
                |row_index| &source(rows.start + row_index)[..block.len()],
                destination,
            ),
            stride => quantize_group(kernel, source(rows.start), block.len(), stride, destination),
        }
    }
    QuantizedLhs {
        words: scratch,
        strip_stride: STRIP_ROWS / QUANT_GROUP * MAX_GROUP_WORDS,
        group_stride: MAX_GROUP_WORDS,
    }
}

fn gemm_int16<K: Int16Kernel>(
    kernel: K,
    lhs: Lhs,
    rhs: &Rhs,
    accumulators: Accumulator,
    stride: usize,
    lhs_scratch: &mut [i32],
) {
    let Accumulator { values, accumulate, prefetcher } = accumulators;
    let output = DisjointSlice::new(values);
    for block in Partition::new(rhs.k_range.len(), KC).iter() {
        let product = BlockProduct {
            kernel,
            lhs,
            quantized_lhs: quantize_lhs(kernel, lhs, block.clone(), lhs_scratch),
            rhs,
            k_range: rhs.k_range.start + block.start..rhs.k_range.start + block.end,
            output,
            output_stride: stride,
            accumulate: accumulate || block.start > 0,
        };
        product.multiply_columns(rhs.columns.clone(), prefetcher);
    }
}

/// The product of one K block of both operands.
struct BlockProduct<'a, K> {
    kernel: K,
    lhs: Lhs<'a>,
    quantized_lhs: QuantizedLhs<'a>,
    rhs: &'a Rhs<'a>,
    /// The rows of the right operand's panels.
    k_range: Range<usize>,
    output: DisjointSlice<'a, f32>,
    output_stride: usize,
    accumulate: bool,
}

impl<K: Int16Kernel> BlockProduct<'_, K> {
    const TILE_COLUMNS: usize = K::TILE_GROUPS * QUANT_GROUP;

    /// Computes `columns` of the output. A thread that has no other job for idle threads to steal offers them half of
    /// the columns (lazy binary splitting), so that a slow core does not delay the end of a parallel loop.
    fn multiply_columns(&self, columns: Range<usize>, prefetcher: &mut Prefetcher) {
        let middle = columns.start + (columns.len() / 2).next_multiple_of(Self::TILE_COLUMNS);
        let stealable_work = columns.end.saturating_sub(middle) * self.lhs.row_count * self.k_range.len();
        if stealable_work >= MIN_STEALABLE_WORK && is_local_queue_empty() {
            return run_with_stealable_job(&mut || self.multiply_columns(columns.start..middle, prefetcher), &|| {
                self.multiply_columns(middle..columns.end, &mut Prefetcher::default())
            });
        }
        with_scratch([K::TILE_GROUPS * MAX_GROUP_WORDS, 0], |scratch, _| {
            for column in columns.clone().step_by(Self::TILE_COLUMNS) {
                let tile_columns = column..columns.end.min(column + Self::TILE_COLUMNS);
                self.run_macrokernel(tile_columns, cast_slice_mut(scratch), prefetcher);
            }
        });
    }

    /// Returns the offset of the group at `column` within its panel's K block. The last panel is followed by the first
    /// panel of the next K block.
    fn locate_group(&self, column: usize) -> usize {
        let Rhs { panels, batch_index, ref columns, .. } = *self.rhs;
        let (column, first_word) = match column.checked_sub(columns.end.next_multiple_of(panels.width)) {
            None => (column, self.k_range.start),
            Some(overflow) => (columns.start + overflow, self.k_range.end),
        };
        let k = self.k_range.len();
        let length = if panels.is_quantized { quantized_group_words(k) } else { QUANT_GROUP * k };
        panels.offset(column / panels.width, batch_index, first_word) + column % panels.width / QUANT_GROUP * length
    }

    /// Computes at most `TILE_COLUMNS` columns. `scratch` receives their groups if the panels are not quantized.
    fn run_macrokernel(&self, columns: Range<usize>, scratch: &mut [i32], prefetcher: &mut Prefetcher) {
        let Rhs { panels, batch_index, .. } = *self.rhs;
        let k = self.k_range.len();
        let mut groups = [&[][..]; MAX_TILE_GROUPS];
        let scratch_groups = scratch.as_chunks_mut::<MAX_GROUP_WORDS>().0.iter_mut();
        for ((group, scratch), column) in
            groups.iter_mut().zip(scratch_groups).zip(columns.clone().step_by(QUANT_GROUP))
        {
            let quantized = if panels.is_quantized {
                cast_slice(&panels.words()[self.locate_group(column)..])
            } else {
                let start =
                    panels.offset(column / panels.width, batch_index, self.k_range.start) + column % panels.width;
                quantize_group(self.kernel, &panels.words()[start..], k, panels.width, scratch);
                &*scratch
            };
            *group = &quantized[..quantized_group_words(k)];
        }
        let mut next_groups = [std::ptr::null(); MAX_TILE_GROUPS];
        for (group, start) in next_groups.iter_mut().enumerate().take(K::TILE_GROUPS) {
            let offset = self.locate_group(columns.start + Self::TILE_COLUMNS + group * QUANT_GROUP);
            *start = panels.words().as_ptr().wrapping_add(offset).cast();
        }
        let macrokernel = MacroKernel {
            row_count: self.lhs.row_count,
            lhs: self.quantized_lhs,
            rhs_groups: groups,
            column_count: columns.len(),
            next_groups,
            next_bytes_per_step: if panels.is_quantized { 4 } else { 8 } * QUANT_GROUP * size_of::<f32>(),
            output: self.output.get_tail(columns.start - self.rhs.columns.start),
            output_stride: self.output_stride,
            accumulate: self.accumulate,
            prefetcher,
        };
        if self.lhs.word_stride == 1 {
            self.kernel.run_macrokernel::<ROW_STRIDE, 1>(macrokernel)
        } else {
            self.kernel.run_macrokernel::<1, QUANT_GROUP>(macrokernel)
        }
    }
}
