//! Batched matrix multiplication.

use checkrail_engine::*;

use crate::support::*;

#[test]
fn matmul_with_transposes_and_broadcasting() {
    // The batch axes of `lhs` and of `rhs`, and `[m, k, n]`.
    let cases = [
        ([0, 2], [1, 2], [3, 4, 5]),
        ([1, 2], [1, 2], [0, 4, 5]),
        ([1, 2], [1, 2], [3, 0, 5]),
        ([1, 2], [1, 2], [3, 4, 0]),
        ([1, 1], [1, 1], [1, 1, 1]),
        ([1, 1], [1, 1], [1, 263, 67]),
        ([2, 3], [2, 3], [13, 37, 19]),
        ([2, 3], [1, 1], [7, 16, 24]),
        ([1, 1], [3, 2], [8, 11, 1]),
        ([2, 1], [1, 3], [5, 9, 17]),
        ([1, 2], [1, 2], [71, 272, 83]),
    ];
    let mut combinations = cycle_dtype_combinations();
    for [transpose_lhs, transpose_rhs] in [[false, false], [false, true], [true, false], [true, true]] {
        for (case, dtypes) in cases.into_iter().zip(&mut combinations) {
            let (lhs_batch, rhs_batch, [m, k, n]) = case;
            let [lhs_dtype, rhs_dtype, output_dtype] = dtypes;
            let create_operand = |[outer, inner]: [usize; 2], [rows, columns]: [usize; 2], transpose: bool, seed| {
                let shape = if transpose { [outer, inner, columns, rows] } else { [outer, inner, rows, columns] };
                random_tensor(shape, seed)
            };
            let lhs = to_dtype(&create_operand(lhs_batch, [m, k], transpose_lhs, 1), lhs_dtype);
            let rhs = to_dtype(&create_operand(rhs_batch, [k, n], transpose_rhs, 2), rhs_dtype);
            let args = MatmulArgs {
                lhs: MatmulOperand { tensor: &lhs, transpose: transpose_lhs },
                rhs: MatmulOperand { tensor: &rhs, transpose: transpose_rhs },
                alpha: if transpose_rhs { 0.3 } else { 1.0 },
                output_dtype,
            };
            assert_matches_reference(&format!("{args:?}"), |backend, _| {
                backend.matmul(args).inspect(|output| assert_eq!(output.dtype(), output_dtype))
            });
        }
    }
}
