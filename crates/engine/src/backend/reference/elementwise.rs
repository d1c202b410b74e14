//! Unary and binary functions, and the scaled sum of two tensors.

use super::values::{apply_epilogue, list_indices, optional_to_f64, to_f64, to_tensor, zeros};
use crate::error::check_shape;
use crate::ops::binary::{BinaryVisitor, broadcast_shape};
use crate::ops::unary::UnaryVisitor;
use crate::{BinaryOp, DType, Epilogue, Result, ScaledOperand, StridedView, Tensor, UnaryOp};

/// Evaluates `[function, derivative]` at one point.
struct EvaluateUnary(f32);

impl UnaryVisitor for EvaluateUnary {
    type Output = [f64; 2];

    fn visit(self, function: impl Fn(f32) -> f32, derivative: impl Fn(f32) -> f32) -> [f64; 2] {
        [function(self.0).into(), derivative(self.0).into()]
    }
}

struct EvaluateBinary {
    lhs: f32,
    rhs: f32,
}

impl BinaryVisitor for EvaluateBinary {
    type Output = f64;

    fn visit(self, function: impl Fn(f32, f32) -> f32) -> f64 {
        function(self.lhs, self.rhs).into()
    }
}

pub fn unary(op: UnaryOp, input: &Tensor) -> Result<Tensor> {
    let values: Vec<f64> = input.to_vec()?.into_iter().map(|value| op.dispatch(EvaluateUnary(value))[0]).collect();
    to_tensor(input.shape(), input.dtype(), &values)
}

pub fn unary_backward(op: UnaryOp, grad: &Tensor, input: &Tensor) -> Result<Tensor> {
    check_shape("unary gradient", input.shape(), grad.shape())?;
    grad.check_dtype(input.dtype())?;
    let pairs = to_f64(grad)?.into_iter().zip(input.to_vec()?);
    let values: Vec<f64> = pairs.map(|(grad, value)| grad * op.dispatch(EvaluateUnary(value))[1]).collect();
    to_tensor(input.shape(), input.dtype(), &values)
}

pub fn binary(op: BinaryOp, lhs: &Tensor, rhs: &Tensor, output_dtype: DType) -> Result<Tensor> {
    let shape = broadcast_shape(lhs.shape(), rhs.shape())?;
    let lhs_view = StridedView::broadcast(lhs.shape());
    let rhs_view = StridedView::broadcast(rhs.shape());
    let lhs = lhs.to_vec()?;
    let rhs = rhs.to_vec()?;
    let values = list_indices(shape).map(|index| {
        op.dispatch(EvaluateBinary { lhs: lhs[lhs_view.flat_index(index)], rhs: rhs[rhs_view.flat_index(index)] })
    });
    to_tensor(shape, output_dtype, &values.collect::<Vec<_>>())
}

pub fn axpby(x: ScaledOperand, y: Option<ScaledOperand>, epilogue: Epilogue) -> Result<Tensor> {
    let shape = x.tensor.shape();
    let mut sums = zeros(shape);
    for ScaledOperand { tensor, scale } in [x].into_iter().chain(y) {
        check_shape("axpby", shape, tensor.shape())?;
        let scale = optional_to_f64(scale)?;
        for (index, value) in to_f64(tensor)?.into_iter().enumerate() {
            sums[index] += value * scale.as_ref().map_or(1.0, |scale| scale[index % shape[3]]);
        }
    }
    apply_epilogue(shape, sums, epilogue)
}
