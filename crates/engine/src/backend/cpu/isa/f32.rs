//! The instruction sets whose activations are f32: AVX-512, AVX2, NEON and scalar.

use pulp::Simd;

use super::vector::Isa;
use crate::backend::cpu::operands::QuantizedGemm;

/// Any instruction set with f32 activations, and optionally an int16 GEMM.
#[derive(Clone, Copy)]
pub struct F32Isa<S> {
    pub simd: S,
    pub quantizer: Option<QuantizedGemm>,
}

impl<S> F32Isa<S> {
    /// The variant without an int16 GEMM.
    pub fn new(simd: S) -> Self {
        Self { simd, quantizer: None }
    }
}

impl<S: Simd> Isa for F32Isa<S> {
    type Simd = S;
    type Elem = f32;

    #[inline(always)]
    fn simd(self) -> S {
        self.simd
    }

    #[inline(always)]
    fn vectorize<R>(self, kernel: impl FnOnce() -> R) -> R {
        self.simd.vectorize(kernel)
    }

    #[inline(always)]
    fn dot_accumulate(self, accumulators: S::f32s, lhs: S::f32s, rhs: S::f32s) -> S::f32s {
        self.mul_add(lhs, rhs, accumulators)
    }

    fn quantized_gemm(self) -> Option<QuantizedGemm> {
        self.quantizer
    }

    #[inline(always)]
    fn load(self, source: &[f32]) -> S::f32s {
        self.load_f32(source)
    }

    #[inline(always)]
    fn store(self, destination: &mut [f32], values: S::f32s) {
        self.store_f32(destination, values);
    }

    #[inline(always)]
    fn load_interleaved(self, first: &[f32], _: &[f32]) -> S::f32s {
        self.load_f32(first)
    }
}
