//! The vector exponential of softmax and attention.

use pulp::Simd;

use super::vector::{Isa, Vector};

/// Results up to `e^-30` become zero: a masked logit then has no weight, and no later product is subnormal, which is
/// slow.
const MIN_EXPONENT: f32 = -30.0 * std::f32::consts::LOG2_E;
/// Adding this to an f32 leaves the nearest integer, plus f32's exponent bias, in the low mantissa bits.
const ROUNDING_BIAS: f32 = ((3 << 22) + 127) as f32;
/// The minimax polynomial of `2^x` on `[-0.5, 0.5]`, from the highest degree down.
#[allow(clippy::approx_constant, reason = "the fitted linear coefficient is close to ln 2")]
const COEFFICIENTS: [f32; 6] = [1.326_472_7e-3, 9.671_513e-3, 5.550_733_6e-2, 0.240_222_42, 0.693_147, 1.0];

/// Returns `2^exponents` with a relative error below 3e-7, for exponents from `MIN_EXPONENT` to 127. A NaN propagates.
#[inline(always)]
pub fn exp2_or_zero<I: Isa>(isa: I, exponents: Vector<I>) -> Vector<I> {
    let simd = isa.simd();
    let rounded = isa.add(exponents, isa.splat(ROUNDING_BIAS));
    let fraction = isa.sub(exponents, isa.sub(rounded, isa.splat(ROUNDING_BIAS)));
    let mut polynomial = isa.splat(COEFFICIENTS[0]);
    for coefficient in &COEFFICIENTS[1..] {
        polynomial = isa.mul_add(polynomial, fraction, isa.splat(*coefficient));
    }
    let power = simd.wrapping_dyn_shl_u32s(simd.transmute_u32s_f32s(rounded), simd.splat_u32s(23));
    let underflows = simd.less_than_or_equal_f32s(exponents, isa.splat(MIN_EXPONENT));
    simd.select_f32s(underflows, isa.splat(0.0), isa.mul(polynomial, simd.transmute_f32s_u32s(power)))
}
