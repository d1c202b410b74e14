//! Winograd's transforms for 3 x 3 filters (Lavin and Gray 2016), along one axis.
//!
//! In that paper's terms a tile of outputs is `A' [(G g G') * (B' d B)] A`, for the filter `g` and the inputs `d`.

use crate::backend::cpu::isa::{Isa, Vector};

/// The 1-D transforms that compute `TILE` outputs from `PATCH` inputs with `PATCH` multiplications.
pub trait WinogradTransform<const TILE: usize, const PATCH: usize> {
    /// `B'`
    fn transform_input<I: Isa>(isa: I, values: [Vector<I>; PATCH]) -> [Vector<I>; PATCH];
    /// `G`
    fn transform_filter<I: Isa>(isa: I, values: [Vector<I>; 3]) -> [Vector<I>; PATCH];
    /// `A'`
    fn transform_output<I: Isa>(isa: I, values: [Vector<I>; PATCH]) -> [Vector<I>; TILE];
    /// `A`, the adjoint of `transform_output`.
    fn transform_output_grad<I: Isa>(isa: I, values: [Vector<I>; TILE]) -> [Vector<I>; PATCH];
    /// `G'`, the adjoint of `transform_filter`.
    fn transform_filter_grad<I: Isa>(isa: I, values: [Vector<I>; PATCH]) -> [Vector<I>; 3];
}

/// Applies `transform_1d`, an `#[inline(always)]` closure, along both axes of `values`.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
pub fn transform_2d<I: Isa, const INPUT_SIZE: usize, const OUTPUT_SIZE: usize>(
    isa: I,
    values: [[Vector<I>; INPUT_SIZE]; INPUT_SIZE],
    transform_1d: impl Fn([Vector<I>; INPUT_SIZE]) -> [Vector<I>; OUTPUT_SIZE],
) -> [[Vector<I>; OUTPUT_SIZE]; OUTPUT_SIZE] {
    let zero = isa.splat(0.0);
    let mut columns = [[zero; INPUT_SIZE]; OUTPUT_SIZE];
    let mut result = [[zero; OUTPUT_SIZE]; OUTPUT_SIZE];
    for row in 0..INPUT_SIZE {
        let transform_1d = transform_1d(values[row]);
        for column in 0..OUTPUT_SIZE {
            columns[column][row] = transform_1d[column];
        }
    }
    for column in 0..OUTPUT_SIZE {
        let transform_1d = transform_1d(columns[column]);
        for row in 0..OUTPUT_SIZE {
            result[row][column] = transform_1d[row];
        }
    }
    result
}

/// F(2x2, 3x3): 4 multiplications for each pixel instead of 9, with the accuracy of direct convolution.
pub struct F2x3;

impl WinogradTransform<2, 4> for F2x3 {
    #[inline(always)]
    fn transform_input<I: Isa>(isa: I, [a, b, c, d]: [Vector<I>; 4]) -> [Vector<I>; 4] {
        [isa.sub(a, c), isa.add(b, c), isa.sub(c, b), isa.sub(b, d)]
    }

    #[inline(always)]
    fn transform_filter<I: Isa>(isa: I, [a, b, c]: [Vector<I>; 3]) -> [Vector<I>; 4] {
        let ends = isa.add(a, c);
        let half = isa.splat(0.5);
        [a, isa.mul(half, isa.add(ends, b)), isa.mul(half, isa.sub(ends, b)), c]
    }

    #[inline(always)]
    fn transform_output<I: Isa>(isa: I, [a, b, c, d]: [Vector<I>; 4]) -> [Vector<I>; 2] {
        [isa.add(a, isa.add(b, c)), isa.sub(isa.sub(b, c), d)]
    }

    #[inline(always)]
    fn transform_output_grad<I: Isa>(isa: I, [a, b]: [Vector<I>; 2]) -> [Vector<I>; 4] {
        [a, isa.add(a, b), isa.sub(a, b), isa.sub(isa.splat(0.0), b)]
    }

    #[inline(always)]
    fn transform_filter_grad<I: Isa>(isa: I, [a, b, c, d]: [Vector<I>; 4]) -> [Vector<I>; 3] {
        let half = isa.splat(0.5);
        let middle = isa.mul(half, isa.add(b, c));
        [isa.add(a, middle), isa.mul(half, isa.sub(b, c)), isa.add(middle, d)]
    }
}

/// F(4x4, 3x3): 2.25 multiplications for each pixel, at the cost of about two bits. It interpolates at 0,
/// `±INNER_POINT`, `±OUTER_POINT` and infinity, which are more accurate than the paper's integers.
pub struct F4x3;

const INNER_POINT: f32 = std::f32::consts::FRAC_1_SQRT_2;
const OUTER_POINT: f32 = std::f32::consts::SQRT_2;
/// For each of those two points, the reciprocal of the product of its differences from the other finite points.
const INNER_WEIGHT: f32 = -2.0 / 3.0;
const OUTER_WEIGHT: f32 = 1.0 / 6.0;

/// `sum + factor * value`
#[inline(always)]
fn add_scaled<I: Isa>(isa: I, sum: Vector<I>, factor: f32, value: Vector<I>) -> Vector<I> {
    isa.mul_add(isa.splat(factor), value, sum)
}

/// Evaluates a polynomial at `point` and `-point`, given `even`, the sum of its even terms, and `odd`, that of its odd
/// terms divided by `x`.
#[inline(always)]
fn evaluate_symmetric<I: Isa>(isa: I, even: Vector<I>, point: f32, odd: Vector<I>) -> [Vector<I>; 2] {
    [add_scaled(isa, even, point, odd), add_scaled(isa, even, -point, odd)]
}

#[inline(always)]
fn scale<I: Isa>(isa: I, factor: f32, value: Vector<I>) -> Vector<I> {
    isa.mul(isa.splat(factor), value)
}

impl WinogradTransform<4, 6> for F4x3 {
    #[inline(always)]
    fn transform_input<I: Isa>(isa: I, [a, b, c, d, e, f]: [Vector<I>; 6]) -> [Vector<I>; 6] {
        let inner = evaluate_symmetric(isa, add_scaled(isa, e, -2.0, c), INNER_POINT, add_scaled(isa, d, -2.0, b));
        let outer = evaluate_symmetric(isa, add_scaled(isa, e, -0.5, c), OUTER_POINT, add_scaled(isa, d, -0.5, b));
        let first = add_scaled(isa, isa.add(a, e), -2.5, c);
        let last = add_scaled(isa, isa.add(b, f), -2.5, d);
        [first, inner[0], inner[1], outer[0], outer[1], last]
    }

    #[inline(always)]
    fn transform_filter<I: Isa>(isa: I, [a, b, c]: [Vector<I>; 3]) -> [Vector<I>; 6] {
        let inner = evaluate_symmetric(
            isa,
            scale(isa, INNER_WEIGHT, add_scaled(isa, a, 0.5, c)),
            INNER_WEIGHT * INNER_POINT,
            b,
        );
        let outer = evaluate_symmetric(
            isa,
            scale(isa, OUTER_WEIGHT, add_scaled(isa, a, 2.0, c)),
            OUTER_WEIGHT * OUTER_POINT,
            b,
        );
        [a, inner[0], inner[1], outer[0], outer[1], c]
    }

    #[inline(always)]
    fn transform_output<I: Isa>(isa: I, [a, b, c, d, e, f]: [Vector<I>; 6]) -> [Vector<I>; 4] {
        let even = [isa.add(b, c), isa.add(d, e)];
        let odd = [isa.sub(b, c), isa.sub(d, e)];
        [
            isa.add(a, isa.add(even[0], even[1])),
            add_scaled(isa, scale(isa, INNER_POINT, odd[0]), OUTER_POINT, odd[1]),
            add_scaled(isa, scale(isa, 0.5, even[0]), 2.0, even[1]),
            add_scaled(isa, add_scaled(isa, f, 0.5 * INNER_POINT, odd[0]), 2.0 * OUTER_POINT, odd[1]),
        ]
    }

    #[inline(always)]
    fn transform_output_grad<I: Isa>(isa: I, [a, b, c, d]: [Vector<I>; 4]) -> [Vector<I>; 6] {
        let inner = evaluate_symmetric(isa, add_scaled(isa, a, 0.5, c), INNER_POINT, add_scaled(isa, b, 0.5, d));
        let outer = evaluate_symmetric(isa, add_scaled(isa, a, 2.0, c), OUTER_POINT, add_scaled(isa, b, 2.0, d));
        [a, inner[0], inner[1], outer[0], outer[1], d]
    }

    #[inline(always)]
    fn transform_filter_grad<I: Isa>(isa: I, [a, b, c, d, e, f]: [Vector<I>; 6]) -> [Vector<I>; 3] {
        let even = [scale(isa, INNER_WEIGHT, isa.add(b, c)), scale(isa, OUTER_WEIGHT, isa.add(d, e))];
        let inner_odd = scale(isa, INNER_WEIGHT * INNER_POINT, isa.sub(b, c));
        [
            isa.add(a, isa.add(even[0], even[1])),
            add_scaled(isa, inner_odd, OUTER_WEIGHT * OUTER_POINT, isa.sub(d, e)),
            add_scaled(isa, add_scaled(isa, f, 0.5, even[0]), 2.0, even[1]),
        ]
    }
}
