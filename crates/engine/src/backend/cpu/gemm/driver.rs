//! The GEMM of one job: loops over panels and register tiles, or delegates to the int16 GEMM.

use super::microkernel::{MicroKernel, panel_width};
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::operands::{Accumulator, Lhs, MR, Rhs, STRIP_ROWS};
use crate::backend::cpu::runtime::{Partition, Prefetcher};

/// The row count of the register tile in use. A job with a multiple of it computes no padding rows.
pub fn row_granularity<I: Isa>(isa: I) -> usize {
    isa.quantized_gemm().map_or(MR, |quantizer| quantizer.tile_rows)
}

/// The row stride of the accumulator of a GEMM with `columns` output columns.
pub const fn accumulator_stride<I: Isa>(columns: usize) -> usize {
    columns.next_multiple_of(I::LANES)
}

/// The length of the accumulator of a `rows` by `columns` GEMM. It is padded to whole tiles, so the microkernel has no
/// edge cases.
pub const fn accumulator_length<I: Isa>(rows: usize, columns: usize) -> usize {
    rows.next_multiple_of(MR) * accumulator_stride::<I>(columns)
}

/// Computes `accumulators = lhs * rhs` if `rhs.k_range` starts at 0, and `accumulators += lhs * rhs` otherwise.
pub fn gemm<I: Isa>(isa: I, lhs: Lhs, rhs: Rhs, accumulators: &mut [f32]) {
    let accumulate = rhs.k_range.start > 0;
    gemm_into(isa, lhs, rhs, Accumulator { values: accumulators, accumulate, prefetcher: &mut Prefetcher::default() });
}

/// Computes `lhs * rhs` into `accumulators`. The int16 GEMM may share its columns with idle threads.
#[inline(never)]
pub fn gemm_into<I: Isa>(isa: I, lhs: Lhs, rhs: Rhs, accumulators: Accumulator) {
    let Rhs { panels, batch_index, ref k_range, ref columns } = rhs;
    let k = k_range.len();
    let width = panel_width::<I>();
    let stride = accumulator_stride::<I>(columns.len());
    if lhs.row_count == 0 || k == 0 {
        return;
    }
    assert!(lhs.row_offset(lhs.row_count - 1) + (k - 1) * lhs.word_stride < lhs.words.len());
    assert!(lhs.strip_stride >= (STRIP_ROWS - 1) * lhs.row_stride);
    assert!(
        panels.width == width && accumulators.values.len() >= accumulator_length::<I>(lhs.row_count, columns.len())
    );
    if let Some(quantizer) = panels.quantized_gemm(isa) {
        return (quantizer.gemm)(lhs, &rhs, accumulators, stride);
    }
    assert!(!lhs.is_quantized && !panels.is_quantized);
    let Accumulator { values: accumulators, accumulate, prefetcher } = accumulators;
    let first_panel = columns.start / width;
    let tile_count = lhs.row_count.div_ceil(MR);
    isa.vectorize(
        #[inline(always)]
        || {
            for (index, panel_columns) in Partition::new(columns.len(), width).iter().enumerate() {
                let panel =
                    &panels.words()[panels.offset(first_panel + index, batch_index, k_range.start)..][..k * width];
                // The tiles of this panel divide among them the prefetching of the next panel.
                let next_panel = match panel_columns.end < columns.len() {
                    true => panels.offset(first_panel + index + 1, batch_index, k_range.start),
                    false => panels.offset(first_panel, batch_index, k_range.end),
                };
                let next_panel = panels.words().as_ptr().wrapping_add(next_panel).cast::<u8>();
                let prefetch_step = (4 * width).div_ceil(tile_count);
                for index in 0..tile_count {
                    prefetcher.advance(MR * panel_columns.len() * k * I::ELEMENTS_PER_WORD);
                    let mut rows = [lhs.words.as_ptr(); MR];
                    for (row, start) in rows.iter_mut().enumerate() {
                        // Rows past the end repeat the last row; their results are written to the padding.
                        *start = start.wrapping_add(lhs.row_offset((index * MR + row).min(lhs.row_count - 1)));
                    }
                    let tile = MicroKernel {
                        lhs_rows: rows,
                        word_stride: lhs.word_stride,
                        panel: panel.as_ptr(),
                        k,
                        output: accumulators.as_mut_ptr().wrapping_add(index * MR * stride + panel_columns.start),
                        output_stride: stride,
                        accumulate,
                        prefetch_start: next_panel.wrapping_add(index * k * prefetch_step),
                        prefetch_step,
                    };
                    // SAFETY: the assertions bound the rows and the accumulator, and slicing bounds the panel.
                    unsafe {
                        match panel_columns.len().div_ceil(I::LANES) {
                            1 => tile.run::<I, 1>(isa),
                            3 if I::TILE_VECTORS > 2 => tile.run::<I, 3>(isa),
                            4 if I::TILE_VECTORS > 2 => tile.run::<I, 4>(isa),
                            _ => tile.run::<I, 2>(isa),
                        }
                    }
                }
            }
        },
    );
}
