//! Max pooling and its gradient.

use crate::backend::cuda::launch::{Cuda, vector_width, words};
use crate::error::check_shape;
use crate::{ConvGeometry, Epilogue, Result, Tensor};

pub fn max_pool(cuda: &Cuda, input: &Tensor, geometry: ConvGeometry) -> Result<Tensor> {
    let output_shape = geometry.output_shape(input.shape(), input.channels());
    cuda.compute_output(output_shape, Epilogue::default(), |writer| {
        let arguments = words![cuda.matrix_view(input)?, input.shape(), geometry];
        cuda.launch_elementwise(c"max_pool", vector_width(&[input.channels()]), arguments, writer)
    })
}

pub fn max_pool_backward(
    cuda: &Cuda,
    grad: &Tensor,
    geometry: ConvGeometry,
    input: &Tensor,
    output: &Tensor,
) -> Result<Tensor> {
    let output_shape = geometry.output_shape(input.shape(), input.channels());
    [grad, output].iter().try_for_each(|tensor| check_shape("max_pool_backward", output_shape, tensor.shape()))?;
    cuda.compute_output(input.shape(), Epilogue::default(), |writer| {
        let arguments = words![
            cuda.matrix_view(grad)?,
            cuda.matrix_view(output)?,
            output_shape,
            cuda.matrix_view(input)?,
            geometry
        ];
        cuda.launch_elementwise(c"max_pool_backward", vector_width(&[input.channels()]), arguments, writer)
    })
}
