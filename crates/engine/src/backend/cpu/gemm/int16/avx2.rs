//! The int16 microkernel for AVX2.
//!
//! Two words of each operand need only one multiplication, by Winograd's inner-product identity (1968):
//! `a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1`. The last two terms with their signs, the *correction terms*, each depend on one
//! operand only, and are computed during quantization.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::{cast, cast_slice_mut};
use pulp::x86::V3;

use super::kernel::Int16Kernel;
use super::layout::{QuantParams, ROW_STRIDE};
use super::macrokernel::{MacroKernel, RhsStep};
use super::quantize::{ROUNDING_BIAS, compute_scales, reduce_lanes};
use crate::backend::cpu::operands::{KC, QUANT_GROUP};

#[derive(Clone, Copy)]
pub struct Avx2(());

impl Int16Kernel for Avx2 {
    const TILE_ROWS: usize = 4;
    const TILE_GROUPS: usize = 2;

    /// VAES identifies Zen 3, Alder Lake and later. Some earlier CPUs multiply integers at half the throughput.
    fn detect() -> Option<Self> {
        V3::try_new().filter(|_| is_x86_feature_detected!("vaes")).map(|_| Self(()))
    }

    fn quantize_rows(self, rows: [&[f32]; 8], destination: &mut [i32]) -> QuantParams {
        // SAFETY: `self` proves that the instructions exist.
        unsafe { quantize_rows(rows, destination) }
    }

    fn quantize_columns(self, values: &[f32], k: usize, stride: usize, destination: &mut [i32]) -> [QuantParams; 2] {
        // SAFETY: as above.
        unsafe { quantize_columns(values, k, stride, destination) }
    }

    fn run_macrokernel<const ROW: usize, const WORD: usize>(self, macrokernel: MacroKernel) {
        // SAFETY: as above.
        unsafe {
            match (macrokernel.group_count(), macrokernel.accumulate) {
                (2, false) => run_tiles::<ROW, WORD, 2, 2, false>(macrokernel),
                (2, true) => run_tiles::<ROW, WORD, 2, 2, true>(macrokernel),
                (_, false) => run_tiles::<ROW, WORD, 4, 1, false>(macrokernel),
                (_, true) => run_tiles::<ROW, WORD, 4, 1, true>(macrokernel),
            }
        }
    }
}

/// The instruction count limits throughput, so a tile has few branches: `ACCUMULATE` is `macrokernel.accumulate`.
#[inline(never)]
#[allow(clippy::needless_range_loop)]
#[target_feature(enable = "avx2,fma")]
fn run_tiles<const ROW: usize, const WORD: usize, const ROWS: usize, const GROUPS: usize, const ACCUMULATE: bool>(
    macrokernel: MacroKernel,
) {
    let stride = macrokernel.output_stride;
    let has_last_vector = macrokernel.column_count > 8 * (2 * GROUPS - 1);
    macrokernel.for_each_tile::<ROW, ROWS, GROUPS>(8, |tile| {
        let first_param = tile.first_row % 8 / ROWS * ROWS;
        let mut accumulators = [[[_mm256_setzero_si256(); 2]; ROWS]; GROUPS];
        for row in 0..ROWS {
            let row_correction = _mm256_set1_epi32(tile.row_params.correction_terms[first_param + row]);
            for vector in 0..2 * GROUPS {
                let column_correction = cast(tile.column_params[vector / 2][vector % 2].correction_terms);
                accumulators[vector / 2][row][vector % 2] = _mm256_add_epi32(row_correction, column_correction);
            }
        }
        // SAFETY: `for_each_step` passes pointers that are valid for one step.
        tile.for_each_step::<WORD, ROWS>(
            #[inline(always)]
            |lhs, rhs| unsafe {
                accumulate_word_pair::<0, ROW, WORD, ROWS, GROUPS>(&mut accumulators, lhs, rhs);
                accumulate_word_pair::<1, ROW, WORD, ROWS, GROUPS>(&mut accumulators, lhs, rhs);
            },
        );
        for row in 0..ROWS {
            if row > 0 && row == tile.remaining_rows {
                break;
            }
            let row_scale = _mm256_set1_ps(tile.row_params.scales[first_param + row]);
            for vector in 0..2 * GROUPS {
                if vector + 1 == 2 * GROUPS && !has_last_vector {
                    break;
                }
                let product = _mm256_mul_ps(_mm256_cvtepi32_ps(accumulators[vector / 2][row][vector % 2]), row_scale);
                let column_scales = cast(tile.column_params[vector / 2][vector % 2].scales);
                // SAFETY: this vector starts within the tile's rows and the macrokernel's columns.
                unsafe {
                    let sum = tile.output.add(row * stride + 8 * vector);
                    let previous = if ACCUMULATE { _mm256_loadu_ps(sum) } else { _mm256_setzero_ps() };
                    _mm256_storeu_ps(sum, _mm256_fmadd_ps(product, column_scales, previous));
                }
            }
        }
    });
}

/// Accumulates the products of word pair `PAIR`. The sums may wrap; the correction terms restore them.
///
/// # Safety
/// `lhs` must hold those words of each row, and `rhs` one step of each group.
#[inline]
#[target_feature(enable = "avx2,fma")]
unsafe fn accumulate_word_pair<
    const PAIR: usize,
    const ROW: usize,
    const WORD: usize,
    const ROWS: usize,
    const GROUPS: usize,
>(
    accumulators: &mut [[[__m256i; 2]; ROWS]; GROUPS],
    lhs: *const i32,
    rhs: [*const RhsStep; GROUPS],
) {
    for row in (0..ROWS / 2).map(|pair| 2 * pair) {
        // SAFETY: the caller bounds `lhs`.
        let word = |row: usize, k: usize| _mm256_set1_epi32(unsafe { *lhs.add(row * ROW + (2 * PAIR + k) * WORD) });
        let a0 = word(row, 0);
        let a1 = word(row, 1);
        let c0 = word(row + 1, 0);
        let c1 = word(row + 1, 1);
        for (accumulators, group) in accumulators.iter_mut().zip(rhs) {
            // Rows `a` and `c` times a vector of columns. The instruction count limits throughput, so the columns'
            // second word is a memory operand of each addition. The compiler would load it separately, or spill
            // registers.
            macro_rules! half {
                ($half:literal) => {
                    asm!(
                        "vmovdqa {b0}, [{group} + {offset}]",
                        "vpaddw {even}, {a0}, [{group} + {offset} + 64]",
                        "vpaddw {odd}, {a1}, {b0}",
                        "vpmaddwd {even}, {even}, {odd}",
                        "vpaddd {sum_a}, {sum_a}, {even}",
                        "vpaddw {even}, {c0}, [{group} + {offset} + 64]",
                        "vpaddw {odd}, {c1}, {b0}",
                        "vpmaddwd {even}, {even}, {odd}",
                        "vpaddd {sum_c}, {sum_c}, {even}",
                        group = in(reg) group,
                        offset = const 128 * PAIR + 32 * $half,
                        a0 = in(ymm_reg) a0,
                        a1 = in(ymm_reg) a1,
                        c0 = in(ymm_reg) c0,
                        c1 = in(ymm_reg) c1,
                        sum_a = inout(ymm_reg) accumulators[row][$half],
                        sum_c = inout(ymm_reg) accumulators[row + 1][$half],
                        b0 = out(ymm_reg) _,
                        even = out(ymm_reg) _,
                        odd = out(ymm_reg) _,
                        options(readonly, nostack, preserves_flags),
                    )
                };
            }
            // SAFETY: the caller bounds the group, whose type aligns it.
            unsafe {
                half!(0);
                half!(1);
            }
        }
    }
}

#[target_feature(enable = "avx2,fma")]
fn quantize_rows(rows: [&[f32]; 8], destination: &mut [i32]) -> QuantParams {
    let k = rows[0].len();
    assert!(rows.iter().all(|row| row.len() == k) && k <= KC && 8 * ROW_STRIDE <= destination.len());
    let bounds_mask =
        |offset: usize| _mm256_cmpgt_epi32(_mm256_set1_epi32(k as i32 - offset as i32), cast([0, 1, 2, 3, 4, 5, 6, 7]));
    let whole_length = k - k % 16;
    // Loads sixteen values of `row` from `offset`.
    // SAFETY: every caller passes an `offset` below `whole_length`.
    let load = |row: &[f32], offset: usize| unsafe { row.as_ptr().add(offset).cast::<[__m256; 2]>().read_unaligned() };
    let tail_masks = [bounds_mask(whole_length), bounds_mask(whole_length + 8)];
    // Loads the values of `row` from `whole_length` on, padded with zeros.
    // SAFETY: the masks keep the loads within the row.
    let load_tail = |row: &[f32]| unsafe {
        let start = row.as_ptr().add(whole_length);
        [_mm256_maskload_ps(start, tail_masks[0]), _mm256_maskload_ps(start.wrapping_add(8), tail_masks[1])]
    };
    let add_squares = |sum, [low, high]: [__m256; 2]| _mm256_fmadd_ps(high, high, _mm256_fmadd_ps(low, low, sum));
    let mut squares = [_mm256_setzero_ps(); 8];
    for offset in (0..k / 16).map(|index| 16 * index) {
        for row in 0..8 {
            squares[row] = add_squares(squares[row], load(rows[row], offset));
        }
    }
    if whole_length < k {
        for row in 0..8 {
            squares[row] = add_squares(squares[row], load_tail(rows[row]));
        }
    }
    let [inverse_scales, scales] =
        compute_scales(reduce_lanes(squares, |a, b| _mm256_hadd_ps(a, b), |a, b| _mm256_add_ps(a, b)));
    let inverse_scales: [f32; 8] = cast(inverse_scales);
    let destination = cast_slice_mut::<_, [__m256i; ROW_STRIDE / 8]>(&mut destination[..8 * ROW_STRIDE]);
    // The first pass waits for memory, so the second prefetches the eight rows that usually follow.
    let prefetch_distance = rows[1].as_ptr().addr().wrapping_sub(rows[0].as_ptr().addr()).wrapping_mul(8);
    let mut correction = [_mm256_setzero_si256(); 8];
    for (index, (row, destination)) in rows.into_iter().zip(destination).enumerate() {
        let inverse_scale = _mm256_set1_ps(inverse_scales[index]);
        let mut row_correction = _mm256_setzero_si256();
        let mut quantize = |values: [__m256; 2]| {
            let round = |half: usize| _mm256_cvtps_epi32(_mm256_mul_ps(values[half], inverse_scale));
            let words = _mm256_permute4x64_epi64::<0b1101_1000>(_mm256_packs_epi32(round(0), round(1)));
            row_correction = _mm256_sub_epi32(row_correction, _mm256_madd_epi16(words, _mm256_srli_epi64::<32>(words)));
            words
        };
        for (chunk, words) in destination[..k / 16].iter_mut().enumerate() {
            _mm_prefetch::<_MM_HINT_T0>(
                row.as_ptr().wrapping_add(16 * chunk).wrapping_byte_add(prefetch_distance).cast(),
            );
            *words = quantize(load(row, 16 * chunk));
        }
        if whole_length < k {
            destination[k / 16] = quantize(load_tail(row));
        }
        correction[index] = row_correction;
    }
    let correction = reduce_lanes(correction, |a, b| _mm256_hadd_epi32(a, b), |a, b| _mm256_add_epi32(a, b));
    QuantParams { scales: cast(scales), correction_terms: cast(correction) }
}

#[target_feature(enable = "avx2,fma")]
fn quantize_columns(values: &[f32], k: usize, stride: usize, destination: &mut [i32]) -> [QuantParams; 2] {
    assert!((k - 1) * stride + QUANT_GROUP <= values.len());
    let zero = _mm256_setzero_ps();
    // Loads four rows from `first`, zero-padded past the end.
    let rows = |first: usize| -> [[__m256; 2]; 4] {
        // SAFETY: the assertion covers the rows below `k`.
        let row = |row: usize| unsafe { values.as_ptr().add(row * stride).cast::<[__m256; 2]>().read_unaligned() };
        let padded = |offset: usize| if offset < k { row(offset) } else { [zero; 2] };
        match first + 4 <= k {
            true => [row(first), row(first + 1), row(first + 2), row(first + 3)],
            false => [padded(first), padded(first + 1), padded(first + 2), [zero; 2]],
        }
    };
    let mut squares = [[zero; 2]; 4];
    for first in (0..k).step_by(4) {
        for (squares, [low, high]) in squares.iter_mut().zip(rows(first)) {
            *squares = [_mm256_fmadd_ps(low, low, squares[0]), _mm256_fmadd_ps(high, high, squares[1])];
        }
    }
    let total = |half: usize| squares.iter().fold(zero, |total, part| _mm256_add_ps(total, part[half]));
    let scales = [compute_scales(total(0)), compute_scales(total(1))];
    let mut correction = [_mm256_setzero_si256(); 2];
    let steps = cast_slice_mut::<_, [[__m256i; 2]; 2]>(&mut destination[..QUANT_GROUP * k.next_multiple_of(8) / 2]);
    for (step, destination) in steps.iter_mut().enumerate() {
        let rows = rows(4 * step);
        for half in 0..2 {
            let quantize = |row_in_tile: usize| {
                cast(_mm256_fmadd_ps(rows[row_in_tile][half], scales[half][0], _mm256_set1_ps(ROUNDING_BIAS)))
            };
            let word = |row_in_tile| {
                _mm256_blend_epi16::<0xAA>(quantize(row_in_tile), _mm256_slli_epi32::<16>(quantize(row_in_tile + 1)))
            };
            (destination[0][half], destination[1][half]) = (word(0), word(2));
            correction[half] =
                _mm256_sub_epi32(correction[half], _mm256_madd_epi16(destination[0][half], destination[1][half]));
        }
    }
    [0, 1].map(|half| QuantParams { scales: cast(scales[half][1]), correction_terms: cast(correction[half]) })
}
