//! The product of a vector and a matrix. It reads each element of the matrix once, so packing would only add work.

use pulp::Simd;

use super::view::MatrixView;
use crate::backend::cpu::isa::{Isa, for_each_vector_group};

/// Writes `vector * matrix`, for `[K]` and `[K, N]`, to the front of `output`.
pub fn gemv<I: Isa>(isa: I, vector: &[I::Elem], matrix: MatrixView<I::Elem>, output: &mut [f32]) {
    let output = &mut output[..matrix.columns];
    isa.vectorize(
        #[inline(always)]
        || {
            if matrix.is_column_major {
                for (column, output) in output.iter_mut().enumerate() {
                    *output = dot(isa, vector, matrix.transpose().row(column));
                }
                return;
            }
            for_each_vector_group!(I, matrix.columns, |offset, width, N| {
                let mut accumulators = [isa.splat(0.0); N];
                for (row, value) in vector.iter().enumerate() {
                    let values = isa.load_group(&matrix.row(row)[offset..], width);
                    accumulators = isa.mul_add_group([isa.splat((*value).into()); N], values, accumulators);
                }
                isa.store_group_f32(&mut output[offset..][..width], accumulators);
            });
        },
    );
}

/// The dot product of two slices of one length.
#[inline(always)]
pub fn dot<I: Isa>(isa: I, lhs: &[I::Elem], rhs: &[I::Elem]) -> f32 {
    let mut sums = [isa.splat(0.0); 4];
    for_each_vector_group!(I, lhs.len(), |offset, width, N| {
        let lhs = isa.load_group::<N>(&lhs[offset..], width);
        let rhs = isa.load_group::<N>(&rhs[offset..], width);
        for index in 0..N {
            sums[index] = isa.mul_add(lhs[index], rhs[index], sums[index]);
        }
    });
    isa.simd().reduce_sum_f32s(isa.add(isa.add(sums[0], sums[1]), isa.add(sums[2], sums[3])))
}
