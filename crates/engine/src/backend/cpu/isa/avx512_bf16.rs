//! AVX-512 with bf16 dot products: the only instruction set whose activations are not f32.

use std::arch::x86_64::{
    __m256bh, __m256i, __m512bh, __m512i, _mm256_mask_storeu_epi16, _mm256_maskz_loadu_epi16, _mm512_cvtepu16_epi32,
    _mm512_cvtneps_pbh, _mm512_dpbf16_ps, _mm512_or_si512, _mm512_slli_epi32,
};
use std::mem::transmute;

use bytemuck::cast;
use half::bf16;
use pulp::f32x16;
use pulp::x86::V4;

use super::vector::Isa;

/// A value of this type proves that the CPU supports AVX-512 and its bf16 extension.
#[derive(Clone, Copy)]
pub struct Avx512Bf16(V4);

impl Avx512Bf16 {
    pub fn detect() -> Option<Self> {
        V4::try_new().filter(|_| is_x86_feature_detected!("avx512bf16")).map(Self)
    }

    /// Loads up to sixteen values, each into the low half of a word.
    #[inline(always)]
    fn load_zero_extended(self, source: &[bf16]) -> __m512i {
        // SAFETY: `self` proves the instructions exist, and the mask covers only elements of `from`.
        unsafe {
            _mm512_cvtepu16_epi32(match source.len() >= 16 {
                true => bytemuck::pod_read_unaligned(bytemuck::cast_slice(&source[..16])),
                false => _mm256_maskz_loadu_epi16((1 << source.len()) - 1, source.as_ptr().cast()),
            })
        }
    }
}

#[target_feature(enable = "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,avx512bf16,avx2,fma,bmi1,bmi2,lzcnt,popcnt")]
fn call_with_target_features<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

impl Isa for Avx512Bf16 {
    type Simd = V4;
    type Elem = bf16;

    #[inline(always)]
    fn simd(self) -> V4 {
        self.0
    }

    #[inline(always)]
    fn vectorize<R>(self, kernel: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves the instructions exist.
        unsafe { call_with_target_features(kernel) }
    }

    #[inline(always)]
    fn dot_accumulate(self, accumulators: f32x16, lhs: f32x16, rhs: f32x16) -> f32x16 {
        // SAFETY: `self` proves the instruction exists, and any bits are a valid vector.
        cast(unsafe {
            _mm512_dpbf16_ps(cast(accumulators), transmute::<f32x16, __m512bh>(lhs), transmute::<f32x16, __m512bh>(rhs))
        })
    }

    #[inline(always)]
    fn load(self, source: &[bf16]) -> f32x16 {
        // SAFETY: `self` proves the instruction exists.
        cast(unsafe { _mm512_slli_epi32::<16>(self.load_zero_extended(source)) })
    }

    #[inline(always)]
    fn store(self, destination: &mut [bf16], values: f32x16) {
        // SAFETY: `self` proves the instructions exist, any bits are a valid vector, and the mask covers only `to`.
        unsafe {
            let converted = transmute::<__m256bh, __m256i>(_mm512_cvtneps_pbh(cast(values)));
            match destination.len() >= 16 {
                true => destination[..16].copy_from_slice(bytemuck::cast_slice(&[converted])),
                false => {
                    _mm256_mask_storeu_epi16(destination.as_mut_ptr().cast(), (1 << destination.len()) - 1, converted)
                }
            }
        }
    }

    #[inline(always)]
    fn load_interleaved(self, first: &[bf16], second: &[bf16]) -> f32x16 {
        // SAFETY: `self` proves the instruction exists.
        cast(unsafe { _mm512_or_si512(self.load_zero_extended(first), cast(self.load(second))) })
    }
}
