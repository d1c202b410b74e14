//! Nearest-neighbor resizing and its gradient.

use std::ffi::CStr;

use crate::backend::cuda::launch::{Cuda, Matrix, vector_width, words};
use crate::error::check_shape;
use crate::{Epilogue, Result, Shape, Size, Tensor};

pub fn resize_nearest(cuda: &Cuda, input: &Tensor, size: Size) -> Result<Tensor> {
    let output_shape = [input.shape()[0], size.height, size.width, input.channels()];
    launch_resize(cuda, c"resize_nearest", input, output_shape, Epilogue::default())
}

pub fn resize_nearest_backward(cuda: &Cuda, grad: &Tensor, input_shape: Shape, epilogue: Epilogue) -> Result<Tensor> {
    launch_resize(cuda, c"resize_nearest_backward", grad, input_shape, epilogue)
}

fn launch_resize(
    cuda: &Cuda,
    kernel: &'static CStr,
    source: &Tensor,
    target_shape: Shape,
    epilogue: Epilogue,
) -> Result<Tensor> {
    let [batch_size, height, width, channels] = source.shape();
    check_shape("resize_nearest", [batch_size, target_shape[1], target_shape[2], channels], target_shape)?;
    cuda.compute_output(target_shape, epilogue, |writer| {
        let matrix = if height * width == 0 { Matrix::ZEROS } else { cuda.matrix_view(source)? };
        cuda.launch_elementwise(kernel, vector_width(&[channels]), words![matrix, source.shape()], writer)
    })
}
