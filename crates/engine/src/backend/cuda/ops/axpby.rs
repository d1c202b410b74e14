//! Scaled sums of tensors, and the copies that the same kernel performs.

use std::ops::Range;

use crate::backend::cuda::launch::{Cuda, EpilogueWriter, Matrix, vector_width, words};
use crate::error::{check_index, check_shape};
use crate::{Epilogue, Result, ScaledOperand, Shape, Tensor};

pub fn axpby(cuda: &Cuda, x: ScaledOperand, y: Option<ScaledOperand>, epilogue: Epilogue) -> Result<Tensor> {
    let shape = x.tensor.shape();
    let encode = |ScaledOperand { tensor, scale }| {
        check_shape("axpby", shape, tensor.shape())?;
        scale.map_or(Ok(()), |scale| check_shape("axpby", [1, 1, 1, shape[3]], scale.shape()))?;
        Ok(words![cuda.matrix_view(tensor)?, cuda.f32_ptr(scale)?])
    };
    let arguments = words![encode(x)?, y.map_or(Ok(words![Matrix::ZEROS, 0]), encode)?];
    cuda.compute_output(shape, epilogue, |writer| {
        cuda.launch_elementwise(c"axpby", vector_width(&shape[3..]), arguments, writer)
    })
}

/// Writes `source * scale` through `writer`, whose output may be `source` itself. `scale` is the address of one f32 per
/// channel, or 0.
pub fn write_scaled(cuda: &Cuda, source: Matrix, scale: u64, writer: EpilogueWriter) -> Result<()> {
    let [source_offset, output_offset] =
        [source, writer.output].map(|matrix| matrix.address as usize / matrix.dtype.size_in_bytes([1; 4]));
    let width = vector_width(&[writer.shape[3], source.pitch, writer.output.pitch, source_offset, output_offset]);
    cuda.launch_elementwise(c"axpby", width, words![source, scale, Matrix::ZEROS, 0], writer)
}

/// An f32 tensor of zeros on the device.
pub fn zeros(cuda: &Cuda, shape: Shape) -> Result<Tensor> {
    cuda.compute_output(shape, Epilogue::F32_OUTPUT, |writer| write_scaled(cuda, Matrix::ZEROS, 0, writer))
}

pub fn copy(cuda: &Cuda, input: &Tensor, epilogue: Epilogue) -> Result<Tensor> {
    slice_channels(cuda, input, 0..input.channels(), epilogue)
}

/// The address of an f32 tensor that a kernel will modify in place. A tensor with shared storage is copied first.
pub fn f32_ptr_mut(cuda: &Cuda, tensor: &mut Tensor) -> Result<u64> {
    cuda.f32_ptr(&*tensor)?;
    tensor.make_device_exclusive(|shared| copy(cuda, shared, Epilogue::F32_OUTPUT))?;
    cuda.f32_ptr(&*tensor)
}

pub fn slice_channels(cuda: &Cuda, input: &Tensor, channels: Range<usize>, epilogue: Epilogue) -> Result<Tensor> {
    let [batch_size, height, width, channel_count] = input.shape();
    check_index("slice_channels", channels.end, channel_count + 1)?;
    cuda.compute_output([batch_size, height, width, channels.len()], epilogue, |writer| {
        write_scaled(cuda, cuda.matrix_view(input)?.offset_columns(channels.start), 0, writer)
    })
}
