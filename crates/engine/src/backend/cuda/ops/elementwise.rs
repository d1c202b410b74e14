//! Elementwise functions of one or two tensors.

use super::array::{Array, compute_array, strided_vector_width};
use crate::backend::cuda::launch::{Cuda, Grid, vector_width, words};
use crate::error::check_shape;
use crate::ops::binary::broadcast_shape;
use crate::{BinaryOp, DType, Result, StridedView, Tensor, UnaryOp};

pub fn unary(cuda: &Cuda, op: UnaryOp, input: &Tensor) -> Result<Tensor> {
    let count = input.element_count();
    let width = vector_width(&[count]);
    compute_array(cuda, input.shape(), input.dtype(), |output| {
        let arguments = words![op as usize, Array::new(cuda, input)?, count, output];
        cuda.launch(c"unary", width, Grid::with_threads(count / width), arguments)
    })
}

pub fn unary_backward(cuda: &Cuda, op: UnaryOp, grad: &Tensor, input: &Tensor) -> Result<Tensor> {
    check_shape("unary_backward", input.shape(), grad.shape())?;
    let count = input.element_count();
    let width = vector_width(&[count]);
    compute_array(cuda, input.shape(), input.dtype(), |output| {
        let arguments = words![op as usize, Array::new(cuda, grad)?, Array::new(cuda, input)?, count, output];
        cuda.launch(c"unary_backward", width, Grid::with_threads(count / width), arguments)
    })
}

pub fn binary(cuda: &Cuda, op: BinaryOp, lhs: &Tensor, rhs: &Tensor, output_dtype: DType) -> Result<Tensor> {
    let shape = broadcast_shape(lhs.shape(), rhs.shape())?;
    compute_array(cuda, shape, output_dtype, |output| {
        let views @ [lhs_view, rhs_view] = [lhs, rhs].map(|operand| StridedView::broadcast(operand.shape()));
        let width = strided_vector_width(shape, &views);
        let arguments =
            words![op as usize, Array::new(cuda, lhs)?, lhs_view, Array::new(cuda, rhs)?, rhs_view, shape, output];
        cuda.launch(c"binary", width, Grid::with_threads(shape.iter().product::<usize>() / width), arguments)
    })
}
