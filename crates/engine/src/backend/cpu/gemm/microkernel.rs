//! The f32 and bf16 microkernel: one register tile of the GEMM.

use crate::backend::cpu::isa::{Isa, Vector};
use crate::backend::cpu::operands::MR;
use crate::backend::cpu::runtime::prefetch;

/// The width of a packed panel of the right operand: NR in BLIS's terms.
pub const fn panel_width<I: Isa>() -> usize {
    I::TILE_VECTORS * I::LANES
}

/// The operands of one register tile: `MR` rows by up to `TILE_VECTORS` vectors.
pub struct MicroKernel {
    pub lhs_rows: [*const f32; MR],
    pub word_stride: usize,
    pub panel: *const f32,
    pub k: usize,
    pub output: *mut f32,
    pub output_stride: usize,
    pub accumulate: bool,
    pub prefetch_start: *const u8,
    pub prefetch_step: usize,
}

impl MicroKernel {
    /// # Safety
    /// Each row and the panel must hold `k` words, and `output` must hold `MR` rows of `VECTORS` vectors.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    pub unsafe fn run<I: Isa, const VECTORS: usize>(self, isa: I) {
        // SAFETY: the caller bounds every pointer.
        unsafe {
            let output_pointer =
                |row: usize, vector: usize| self.output.add(row * self.output_stride).cast::<Vector<I>>().add(vector);
            let mut accumulators = [[isa.splat(0.0); VECTORS]; MR];
            if self.accumulate {
                for row in 0..MR {
                    for vector in 0..VECTORS {
                        accumulators[row][vector] = output_pointer(row, vector).read_unaligned();
                    }
                }
            }
            for word in 0..self.k {
                prefetch(self.prefetch_start.wrapping_add(word * self.prefetch_step));
                let rhs = self.panel.add(word * panel_width::<I>()).cast::<[Vector<I>; VECTORS]>().read_unaligned();
                for row in 0..MR {
                    let lhs = isa.splat(self.lhs_rows[row].add(word * self.word_stride).read());
                    for vector in 0..VECTORS {
                        accumulators[row][vector] = isa.dot_accumulate(accumulators[row][vector], lhs, rhs[vector]);
                    }
                }
            }
            for row in 0..MR {
                for vector in 0..VECTORS {
                    output_pointer(row, vector).write_unaligned(accumulators[row][vector]);
                }
            }
        }
    }
}
