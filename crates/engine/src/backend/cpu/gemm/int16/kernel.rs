//! The interface that each instruction set implements for the int16 GEMM.

use super::layout::QuantParams;
use super::macrokernel::MacroKernel;

/// The int16 loops of one instruction set. A value proves that the CPU supports them, and AVX2.
pub trait Int16Kernel: Copy + Sync {
    /// The rows of the register tile. A job with a multiple of it computes no padding rows.
    const TILE_ROWS: usize;
    /// The column groups of the widest register tile.
    const TILE_GROUPS: usize;

    /// Returns the kernel only on CPUs where it is faster than f32.
    fn detect() -> Option<Self>;

    /// Quantizes `rows`, which have equal lengths, into `destination` with row stride `ROW_STRIDE`.
    fn quantize_rows(self, rows: [&[f32]; 8], destination: &mut [i32]) -> QuantParams;

    /// Quantizes `QUANT_GROUP` columns of the `k` rows of `values`, with row stride `stride`, into
    /// `[words, QUANT_GROUP]`.
    fn quantize_columns(self, values: &[f32], k: usize, stride: usize, destination: &mut [i32]) -> [QuantParams; 2];

    /// Runs `macrokernel`. Within a group of the left operand, word `k` of row `r` is at `r * ROW + k * WORD`.
    fn run_macrokernel<const ROW: usize, const WORD: usize>(self, macrokernel: MacroKernel);
}
