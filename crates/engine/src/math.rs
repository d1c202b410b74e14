//! Elementary functions without branches or calls, so that loops over them are vectorized. The test below has the
//! error bound of each.

use std::f32::consts::{FRAC_1_PI, FRAC_1_SQRT_2, LN_2, LOG2_E};

/// Adding this to a small number rounds it to an integer, and leaves that integer in the low bits.
const ROUNDING_OFFSET: f32 = (3 << 22) as f32;

/// The argument is clamped to ±87.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    let x = x.clamp(-87.0, 87.0);
    let rounded = x * LOG2_E + ROUNDING_OFFSET;
    // ln 2 is split into two terms, the first of which multiplies exactly.
    let r = x - (rounded - ROUNDING_OFFSET) * (355.0 / 512.0) + (rounded - ROUNDING_OFFSET) * 2.121_944_4e-4;
    let tail = 1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0)));
    (1.0 + r * (1.0 + r * (0.5 + r * tail))) * f32::from_bits(rounded.to_bits().wrapping_add(127) << 23)
}

/// Evaluates the polynomial with `coefficients`, highest degree first, in fused multiply-adds where the CPU has them.
#[inline(always)]
fn evaluate_polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[0];
    for coefficient in &coefficients[1..] {
        sum = sum.algebraic_mul(x).algebraic_add(*coefficient);
    }
    sum
}

#[inline(always)]
pub fn ln(x: f32) -> f32 {
    let is_subnormal = x < f32::MIN_POSITIVE;
    let normal = if is_subnormal { x * (1 << 23) as f32 } else { x };
    // x = mantissa * 2^exponent, with the mantissa in sqrt(1/2)..sqrt(2).
    let bits = normal.to_bits().wrapping_sub(FRAC_1_SQRT_2.to_bits());
    let exponent = (bits as i32 >> 23) as f32 - if is_subnormal { 23.0 } else { 0.0 };
    let mantissa = f32::from_bits((bits & 0x7F_FFFF) + FRAC_1_SQRT_2.to_bits());
    let z = (mantissa - 1.0) / (mantissa + 1.0);
    let result = exponent * LN_2 + 2.0 * z * evaluate_polynomial(z * z, [1.0 / 9.0, 1.0 / 7.0, 0.2, 1.0 / 3.0, 1.0]);
    let special = if x == 0.0 {
        f32::NEG_INFINITY
    } else if x > 0.0 {
        x
    } else {
        f32::NAN
    };
    if x > 0.0 && x < f32::INFINITY { result } else { special }
}

#[inline(always)]
pub fn sigmoid(logit: f32) -> f32 {
    1.0 / (1.0 + exp(-logit))
}

#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    let series = x * evaluate_polynomial(x * x, [62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0]);
    if x.abs() < 0.3 { series } else { (1.0 - 2.0 / (exp(2.0 * x.abs()) + 1.0)).copysign(x) }
}

/// `ln(1 + exp(x))`, by the series of the inverse hyperbolic tangent.
#[inline(always)]
pub fn softplus(x: f32) -> f32 {
    let small = exp(-x.abs());
    let z = small / (2.0 + small);
    let square = z.powi(2);
    let tail = 1.0 / 7.0 + square * (1.0 / 9.0 + square * (1.0 / 11.0 + square * (1.0 / 13.0)));
    x.max(0.0) + 2.0 * z * (1.0 + square * (1.0 / 3.0 + square * (0.2 + square * tail)))
}

/// The standard normal density. It is constant beyond ±8, which keeps products with it clear of slow subnormal numbers.
#[inline(always)]
pub fn normal_pdf(x: f32) -> f32 {
    0.398_942_3 * exp((-0.5 * x * x).clamp(-32.0, 0.0))
}

/// The standard normal distribution function (Abramowitz and Stegun, formula 26.2.17).
#[inline(always)]
pub fn normal_cdf(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.231_641_9 * x.abs());
    let tail =
        normal_pdf(x) * t * evaluate_polynomial(t, [1.330_274_5, -1.821_256, 1.781_477_9, -0.356_563_8, 0.319_381_53]);
    if x < 0.0 { tail } else { 1.0 - tail }
}

/// `sin(x + half_turns * pi)`, accurate for `x` within ±10,000.
#[inline(always)]
fn sin_shifted(x: f32, half_turns: f32) -> f32 {
    let rounded = (x * FRAC_1_PI + half_turns) + ROUNDING_OFFSET;
    let multiple = (rounded - ROUNDING_OFFSET) - half_turns;
    // pi is split into three terms, the first two of which multiply exactly.
    let r = x - multiple * (201.0 / 64.0) - multiple * (2029.0 / 2_097_152.0) - multiple * 1.509_958e-7;
    let taylor = [-1.0 / 39_916_800.0, 1.0 / 362_880.0, -1.0 / 5040.0, 1.0 / 120.0, -1.0 / 6.0, 1.0];
    f32::from_bits((r * evaluate_polynomial(r * r, taylor)).to_bits() ^ (rounded.to_bits() << 31))
}

#[inline(always)]
pub fn sin(x: f32) -> f32 {
    sin_shifted(x, 0.0)
}

#[inline(always)]
pub fn cos(x: f32) -> f32 {
    sin_shifted(x, 0.5)
}

/// The sum of `term` over the pairs of `lhs` and `rhs`. Its order depends only on the length and the instruction set.
#[inline(always)]
pub fn sum_pairs(lhs: &[f32], rhs: &[f32], term: impl Fn(f32, f32) -> f32) -> f32 {
    lhs.iter().zip(rhs).fold(0.0, |sum, (&lhs, &rhs)| sum.algebraic_add(term(lhs, rhs)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compute_relative_error(actual: f32, expected: f64) -> f64 {
        (f64::from(actual) - expected).abs() / expected.abs().max(f64::MIN_POSITIVE)
    }

    #[test]
    fn functions_match_the_standard_library() {
        for x in (-8000..8000).map(|index| index as f32 / 100.0) {
            let exact = f64::from(x);
            assert!(compute_relative_error(exp(x), exact.exp()) < 5e-7, "{x}");
            assert!(compute_relative_error(softplus(x), exact.exp().ln_1p()) < 1e-6, "{x}");
            assert!(compute_relative_error(tanh(x), exact.tanh()) < 1e-6, "{x}");
            for positive in [x.exp(), x.exp() * 1e-6] {
                assert!(compute_relative_error(ln(positive), f64::from(positive).ln()) < 5e-7, "{positive}");
            }
            for angle in [x, 123.0 * x] {
                assert!((f64::from(sin(angle)) - f64::from(angle).sin()).abs() < 3e-7, "{angle}");
                assert!((f64::from(cos(angle)) - f64::from(angle).cos()).abs() < 3e-7, "{angle}");
            }
        }
    }

    #[test]
    fn normal_cdf_matches_the_integral_of_the_density() {
        let density = |x: f64| (-0.5 * x * x).exp() / std::f64::consts::TAU.sqrt();
        let mut integral = 0.0;
        for index in -100_000..100_000 {
            integral += density((f64::from(index) + 0.5) * 1e-4) * 1e-4;
            let x = (index + 1) as f32 * 1e-4;
            assert!((f64::from(normal_cdf(x)) - integral).abs() < 4e-7, "{x}");
        }
    }

    #[test]
    fn special_values_propagate() {
        for function in [exp, ln, sigmoid, tanh, softplus, normal_cdf, sin, cos] {
            assert!(function(f32::NAN).is_nan());
        }
        assert_eq!([ln(0.0), ln(f32::INFINITY)], [f32::NEG_INFINITY, f32::INFINITY]);
        assert!(ln(-1.0).is_nan());
        assert!(softplus(f32::NEG_INFINITY) < 1e-30);
    }
}
