//! Elementwise functions of one or two tensors.

use checkrail_engine::*;

use crate::support::*;

#[test]
fn unary_functions_and_their_gradients() {
    for &op in UnaryOp::ALL {
        for shape in [[0, 3, 3, 4], [1, 1, 1, 1], [3, 5, 7, 37], [2, 3, 13, 24]] {
            let mut input = random_tensor(shape, 1);
            let needs_positive_input = matches!(op, UnaryOp::Sqrt | UnaryOp::Rsqrt | UnaryOp::Log);
            for value in input.as_f32_slice_mut().unwrap() {
                *value = if needs_positive_input { 0.25 + value.abs() } else { 4.0 * *value };
            }
            for dtype in DTYPES {
                let [input, grad] = [&input, &random_tensor(shape, 2)].map(|tensor| to_dtype(tensor, dtype));
                assert_matches_reference_in_dtype(&format!("{op:?} {input:?}"), |backend| {
                    Ok([backend.unary(op, &input)?, backend.unary_backward(op, &grad, &input)?])
                });
            }
        }
    }
}

#[test]
fn binary_functions_broadcast() {
    let shapes = [
        [[0, 3, 3, 4], [1, 3, 1, 4]],
        [[2, 1, 1, 0], [1, 1, 3, 1]],
        [[1, 1, 1, 1], [1, 1, 1, 1]],
        [[3, 5, 7, 37], [3, 5, 7, 37]],
        [[3, 5, 7, 37], [1, 1, 1, 1]],
        [[2, 3, 13, 24], [1, 1, 1, 24]],
        [[2, 3, 13, 1], [2, 3, 13, 24]],
        [[2, 1, 5, 1], [1, 3, 1, 16]],
        [[1, 3, 1, 11], [2, 1, 5, 11]],
    ];
    // With nine shapes and eight combinations, each operation and each shape gets all of them.
    let mut combinations = cycle_dtype_combinations();
    for &op in BinaryOp::ALL {
        for ([lhs_shape, rhs_shape], [lhs_dtype, rhs_dtype, output_dtype]) in shapes.into_iter().zip(&mut combinations)
        {
            let mut rhs = random_tensor(rhs_shape, 2);
            if op == BinaryOp::Div {
                rhs.as_f32_slice_mut().unwrap().iter_mut().for_each(|value| *value += 0.5_f32.copysign(*value));
            }
            let lhs = to_dtype(&random_tensor(lhs_shape, 1), lhs_dtype);
            let rhs = to_dtype(&rhs, rhs_dtype);
            assert_matches_reference_in_dtype(&format!("{op:?} {lhs:?}, {rhs:?}"), |backend| {
                backend.binary(op, &lhs, &rhs, output_dtype)
            });
        }
    }
}

#[test]
fn maximum_and_minimum_propagate_nan() {
    let lhs = Tensor::from_slice(&[f32::NAN, 1.0, 2.0]).unwrap();
    let rhs = Tensor::from_slice(&[1.0, f32::NAN, 3.0]).unwrap();
    for op in [BinaryOp::Maximum, BinaryOp::Minimum] {
        assert_matches_reference_in_dtype(&format!("{op:?}"), |backend| backend.binary(op, &lhs, &rhs, DType::F32));
    }
}
