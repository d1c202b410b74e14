//! Softmax over the last axis, and its gradient.

use super::array::{Array, compute_array};
use crate::backend::cuda::launch::{Cuda, Grid, vector_width, words};
use crate::error::check_shape;
use crate::{Result, Tensor};

pub fn softmax(cuda: &Cuda, input: &Tensor) -> Result<Tensor> {
    compute_array(cuda, input.shape(), input.dtype(), |output| {
        let arguments = words![Array::new(cuda, input)?, input.row_count(), input.channels(), output];
        cuda.launch(c"softmax", vector_width(&[input.channels()]), Grid::with_warps(input.row_count()), arguments)
    })
}

pub fn softmax_backward(cuda: &Cuda, grad: &Tensor, output: &Tensor) -> Result<Tensor> {
    check_shape("softmax_backward", output.shape(), grad.shape())?;
    compute_array(cuda, output.shape(), output.dtype(), |input_grad| {
        let arguments =
            words![Array::new(cuda, grad)?, Array::new(cuda, output)?, grad.row_count(), grad.channels(), input_grad];
        let grid = Grid::with_warps(grad.row_count());
        cuda.launch(c"softmax_backward", vector_width(&[grad.channels()]), grid, arguments)
    })
}
