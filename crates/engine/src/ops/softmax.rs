//! Softmax over the last axis.

use crate::{Backend, BinaryOp, DType, ReduceOp, Result, Tape, Tensor, TracedValue, UnaryOp, Var};

/// [`Backend::softmax`] from the general kernels.
pub(crate) fn compose_forward(backend: &(impl Backend + ?Sized), input: &Tensor) -> Result<Tensor> {
    let max = backend.reduce(ReduceOp::Max, input, &[3])?;
    let exponentials = backend.unary(UnaryOp::Exp, &backend.binary(BinaryOp::Sub, input, &max, DType::F32)?)?;
    let sum = backend.reduce(ReduceOp::Sum, &exponentials, &[3])?;
    backend.binary(BinaryOp::Div, &exponentials, &sum, input.dtype())
}

/// [`Backend::softmax_backward`] from the general kernels.
pub(crate) fn compose_backward(backend: &(impl Backend + ?Sized), grad: &Tensor, output: &Tensor) -> Result<Tensor> {
    let dot = backend.reduce(ReduceOp::Sum, &backend.binary(BinaryOp::Mul, grad, output, DType::F32)?, &[3])?;
    backend.binary(BinaryOp::Mul, &backend.binary(BinaryOp::Sub, grad, &dot, DType::F32)?, output, output.dtype())
}

impl Tape<'_> {
    /// Softmax over the last axis. To mask a position, add a large finite negative number to it first.
    pub fn softmax(&mut self, input: &Var) -> Result<Var> {
        let edge = input.grad_edge();
        let probabilities = self.backend.softmax(input.tensor())?;
        let output = self.record(&[input], probabilities.clone(), move |context, grad| {
            context.accumulate_grad(&edge, context.backend.softmax_backward(&grad, &probabilities)?)
        });
        Ok(output.with_onnx(|_, inputs| Ok(TracedValue::nhwc(inputs[0].to_nhwc().apply("Softmax", &[])))))
    }

    /// The logarithm of the softmax over the last axis, in f32.
    pub fn log_softmax(&mut self, input: &Var) -> Result<Var> {
        let input = self.cast(input, DType::F32)?;
        let max = self.amax(&input.detach(), &[3])?;
        let shifted = self.sub(&input, &max)?;
        let exponentials = self.exp(&shifted)?;
        let sum = self.sum(&exponentials, &[3])?;
        let log_sum = self.log(&sum)?;
        self.sub(&shifted, &log_sum)
    }
}
