//! Reductions over any set of axes. A reduced axis stays with length 1 (PyTorch's `keepdim=True`), and results are f32.

use checkrail_onnx::Attribute;

use crate::error::check_index;
use crate::{BinaryOp, DType, Result, Shape, StridedCopy, Tape, TracedValue, Var};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ReduceOp {
    Sum,
    /// NaN propagates.
    Max,
    /// NaN propagates.
    Min,
}

impl ReduceOp {
    /// The result over zero elements.
    pub fn identity(self) -> f32 {
        match self {
            Self::Sum => 0.0,
            Self::Max => f32::NEG_INFINITY,
            Self::Min => f32::INFINITY,
        }
    }
}

/// `shape` with length 1 on each of `axes`.
pub(crate) fn reduced_shape(mut shape: Shape, axes: &[usize]) -> Result<Shape> {
    for &axis in axes {
        check_index("reduction axis", axis, 4)?;
        shape[axis] = 1;
    }
    Ok(shape)
}

impl Tape<'_> {
    pub fn sum(&mut self, input: &Var, axes: &[usize]) -> Result<Var> {
        let edge = input.grad_edge();
        let dtype = input.dtype();
        let output = self.backend.reduce(ReduceOp::Sum, input.tensor(), axes)?;
        let output = self.record(&[input], output, move |context, grad| {
            let input_grad =
                context.backend.copy_strided(edge.shape, dtype, &[StridedCopy::expand(&grad, edge.shape)?])?;
            context.accumulate_grad(&edge, input_grad)
        });
        Ok(with_reduce_node(output, "ReduceSum", axes))
    }

    /// The mean of zero elements is zero.
    pub fn mean(&mut self, input: &Var, axes: &[usize]) -> Result<Var> {
        let sum = self.sum(input, axes)?;
        let count: usize = (0..4).filter(|axis| axes.contains(axis)).map(|axis| input.shape()[axis]).product();
        let mean = self.mul_scalar(&sum, (count.max(1) as f32).recip())?;
        // ReduceMean divides by the count at run time, which may differ from the traced one.
        Ok(with_reduce_node(mean.with_trace_inputs(&[input]), "ReduceMean", axes))
    }

    /// The largest element. Ties split the gradient evenly.
    pub fn amax(&mut self, input: &Var, axes: &[usize]) -> Result<Var> {
        Ok(with_reduce_node(self.reduce_extremum(ReduceOp::Max, input, axes)?, "ReduceMax", axes))
    }

    /// The smallest element. Ties split the gradient evenly.
    pub fn amin(&mut self, input: &Var, axes: &[usize]) -> Result<Var> {
        Ok(with_reduce_node(self.reduce_extremum(ReduceOp::Min, input, axes)?, "ReduceMin", axes))
    }

    fn reduce_extremum(&mut self, op: ReduceOp, input: &Var, axes: &[usize]) -> Result<Var> {
        let extremum = self.backend.reduce(op, input.tensor(), axes)?;
        let saved_input = input.clone();
        let axes = axes.to_vec();
        Ok(self.record(&[input], extremum.clone(), move |context, grad| {
            let backend = context.backend;
            let mask = backend.binary(BinaryOp::Equal, saved_input.tensor(), &extremum, DType::F32)?;
            let tie_count = backend.reduce(ReduceOp::Sum, &mask, &axes)?;
            let grad = backend.binary(BinaryOp::Div, &grad, &tie_count, DType::F32)?;
            let input_grad = backend.binary(BinaryOp::Mul, &mask, &grad, saved_input.dtype())?;
            context.accumulate_grad(&saved_input.grad_edge(), input_grad)
        }))
    }
}

fn with_reduce_node(output: Var, operator: &'static str, axes: &[usize]) -> Var {
    let axes = axes.to_vec();
    output.with_onnx(move |_, inputs| {
        let axes: Vec<i64> = axes.iter().map(|&axis| inputs[0].layout.onnx_axis(axis)).collect();
        let attributes = vec![("noop_with_empty_axes", Attribute::Int(1))];
        Ok(TracedValue { value: inputs[0].value.apply_with_attributes(operator, &[&axes], attributes), ..inputs[0] })
    })
}
