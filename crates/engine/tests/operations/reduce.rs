//! Reductions.

use checkrail_engine::*;

use crate::support::*;

const OPS: [ReduceOp; 3] = [ReduceOp::Sum, ReduceOp::Max, ReduceOp::Min];

fn check_reductions(input: &Tensor, axes: &[usize]) {
    assert_matches_reference_in_dtype(&format!("{OPS:?} of {input:?} over {axes:?}"), |backend| {
        OPS.iter().map(|&op| backend.reduce(op, input, axes)).collect::<Result<Vec<_>>>()
    });
}

#[test]
fn reductions_over_every_set_of_axes() {
    let shapes = [[0, 3, 2, 4], [2, 3, 0, 4], [2, 3, 2, 0], [1, 1, 1, 1], [3, 5, 7, 37], [2, 1, 67, 24]];
    for (shape, dtype) in shapes.into_iter().zip(DTYPES.into_iter().cycle()) {
        for axis_bits in 0..16 {
            let axes: Vec<usize> = (0..4).filter(|axis| axis_bits >> axis & 1 == 1).collect();
            check_reductions(&to_dtype(&random_tensor(shape, 1), dtype), &axes);
        }
    }
}

#[test]
fn long_reductions_and_nan() {
    for (shape, axis) in [([1, 1, 2, 140_009], 3), ([1, 2, 4999, 3], 2)] {
        let mut input = random_tensor(shape, 1);
        check_reductions(&input, &[axis]);
        input.as_f32_slice_mut().unwrap()[77] = f32::NAN;
        check_reductions(&input, &[axis]);
    }
}
