//! The int16 macrokernel: all rows of a K block times a few column groups, one register tile at a time.

use std::arch::x86_64::__m256i;
use std::array::from_fn;

use bytemuck::{cast_slice, from_bytes};

use super::layout::{HEADER_WORDS, QuantParams};
use crate::backend::cpu::operands::{KC, QUANT_GROUP, STRIP_ROWS};
use crate::backend::cpu::runtime::{CACHE_LINE_BYTES, Prefetcher, prefetch_range};

/// Four words of a group's columns: `[word, half of the columns]`.
pub type RhsStep = [__m256i; 8];

pub const MAX_TILE_GROUPS: usize = 4;
/// The rows times groups from which a tile's steps are long enough to advance the prefetcher individually.
const LARGE_TILE_AREA: usize = 16;

/// The quantized groups of rows of one K block. Strides are in words.
#[derive(Clone, Copy)]
pub struct QuantizedLhs<'a> {
    pub words: &'a [i32],
    pub strip_stride: usize,
    pub group_stride: usize,
}

pub struct MacroKernel<'a> {
    pub row_count: usize,
    pub lhs: QuantizedLhs<'a>,
    /// The quantized groups that hold the `column_count` columns.
    pub rhs_groups: [&'a [i32]; MAX_TILE_GROUPS],
    pub column_count: usize,
    /// The groups of the next macrokernel, which this one prefetches.
    pub next_groups: [*const u8; MAX_TILE_GROUPS],
    /// The bytes to prefetch from each of `next_groups` for each step.
    pub next_bytes_per_step: usize,
    /// Starts at the first of the columns. No other thread may access those columns of its rows.
    pub output: *mut [f32],
    pub output_stride: usize,
    pub accumulate: bool,
    pub prefetcher: &'a mut Prefetcher,
}

pub struct Tile<'a, const GROUPS: usize> {
    /// The tile's first row within its group.
    pub first_row: usize,
    /// The number of rows from `first_row` to the end of the operand. It may exceed the tile's height.
    pub remaining_rows: usize,
    /// The parameters of the eight rows that include `first_row`.
    pub row_params: &'a QuantParams,
    pub column_params: [&'a [QuantParams; 2]; GROUPS],
    pub output: *mut f32,
    lhs: *const i32,
    rhs: [*const RhsStep; GROUPS],
    step_count: usize,
    prefetch_start: *const u8,
    prefetch_step: usize,
    prefetcher: &'a mut Prefetcher,
}

/// The bytes of the next group that each step prefetches, for a tile of `tile_area` rows times groups.
const fn prefetch_bytes_per_step(tile_area: usize) -> usize {
    if tile_area >= LARGE_TILE_AREA { 2 * CACHE_LINE_BYTES } else { CACHE_LINE_BYTES }
}

impl MacroKernel<'_> {
    pub fn group_count(&self) -> usize {
        self.column_count.div_ceil(QUANT_GROUP)
    }

    /// Calls `body` for each tile, after checking the bounds that it relies on. It writes vectors of `lanes` values.
    #[inline(always)]
    pub fn for_each_tile<const ROW: usize, const ROWS: usize, const GROUPS: usize>(
        self,
        lanes: usize,
        mut body: impl FnMut(&mut Tile<GROUPS>),
    ) {
        let Self {
            row_count: rows,
            lhs,
            rhs_groups: groups,
            column_count: width,
            next_groups: mut prefetch_pointers,
            output,
            output_stride: stride,
            prefetcher,
            ..
        } = self;
        let steps = groups[0].len() / (4 * QUANT_GROUP);
        let column_params = from_fn(|group_index| from_bytes(cast_slice(&groups[group_index][..HEADER_WORDS])));
        let rhs =
            from_fn(|group_index| cast_slice::<_, RhsStep>(&groups[group_index][HEADER_WORDS..])[..steps].as_ptr());
        assert!((1..=KC / 8).contains(&steps) && width.div_ceil(QUANT_GROUP) == GROUPS);
        assert!((rows - 1) * stride + width.next_multiple_of(lanes) <= output.len());
        let prefetch_step = (GROUPS * self.next_bytes_per_step)
            .div_ceil(rows.div_ceil(ROWS))
            .min(prefetch_bytes_per_step(ROWS * GROUPS));
        for group_start in (0..rows.div_ceil(QUANT_GROUP)).map(|group| group * QUANT_GROUP) {
            let offset =
                group_start / STRIP_ROWS * lhs.strip_stride + group_start % STRIP_ROWS / QUANT_GROUP * lhs.group_stride;
            let (row_params, words) = lhs.words[offset..].split_at(HEADER_WORDS);
            let row_params: &[QuantParams; 2] = from_bytes(cast_slice(row_params));
            assert!(QUANT_GROUP * if ROW == 1 { 4 * steps } else { ROW } <= words.len());
            for first in (0..(rows - group_start).min(QUANT_GROUP).div_ceil(ROWS)).map(|tile| tile * ROWS) {
                body(&mut Tile {
                    first_row: first,
                    remaining_rows: rows - group_start - first,
                    row_params: &row_params[first / 8 % 2],
                    column_params,
                    output: output.cast::<f32>().wrapping_add((group_start + first) * stride),
                    lhs: words.as_ptr().wrapping_add(first * ROW),
                    rhs,
                    step_count: steps,
                    prefetch_start: prefetch_pointers[0],
                    prefetch_step,
                    prefetcher,
                });
                // Successive tiles prefetch the next groups in rotation.
                let next = prefetch_pointers[0].wrapping_add(steps * prefetch_step);
                prefetch_pointers.copy_within(1..GROUPS, 0);
                prefetch_pointers[GROUPS - 1] = next;
            }
        }
    }
}

impl<const GROUPS: usize> Tile<'_, GROUPS> {
    /// Calls `body` for each step along K, with pointers to four words of the tile's rows and of each column group.
    #[inline(always)]
    pub fn for_each_step<const WORD: usize, const ROWS: usize>(
        &mut self,
        mut body: impl FnMut(*const i32, [*const RhsStep; GROUPS]),
    ) {
        let Self { mut lhs, mut rhs, prefetch_start: mut prefetch_pointer, .. } = *self;
        let step_work = ROWS * GROUPS * QUANT_GROUP * 8;
        let prefetch_step = self.prefetch_step;
        let mut run_step = std::convert::identity(
            #[inline(always)]
            || {
                prefetch_range(prefetch_pointer, prefetch_bytes_per_step(ROWS * GROUPS));
                body(lhs, rhs);
                lhs = lhs.wrapping_add(4 * WORD);
                prefetch_pointer = prefetch_pointer.wrapping_add(prefetch_step);
                rhs.iter_mut().for_each(|group| *group = group.wrapping_add(1));
            },
        );
        // A large tile would stall if it issued all its prefetches at once.
        if ROWS * GROUPS >= LARGE_TILE_AREA {
            for _ in 0..self.step_count {
                self.prefetcher.advance(step_work);
                run_step();
            }
            return;
        }
        // A small tile's steps are too short to issue any, and are unrolled.
        self.prefetcher.advance(self.step_count * step_work);
        for _ in 0..self.step_count / 2 {
            run_step();
            run_step();
        }
        if self.step_count % 2 == 1 {
            run_step();
        }
    }
}
