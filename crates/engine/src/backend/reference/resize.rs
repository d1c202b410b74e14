//! Nearest-neighbor resizing.

use super::values::{apply_epilogue, list_indices, to_f64, to_tensor, zeros};
use crate::{DType, Epilogue, Result, Shape, Size, StridedView, Tensor};

/// For each element of a tensor of shape `output`, the flat index of its source in one of shape `input`.
fn list_source_indices(input: Shape, output: Shape) -> impl Iterator<Item = usize> {
    list_indices(output).map(move |[image, y, x, channel]| {
        StridedView::contiguous(input).flat_index([image, y * input[1] / output[1], x * input[2] / output[2], channel])
    })
}

pub fn resize_nearest(input: &Tensor, size: Size) -> Result<Tensor> {
    let values = to_f64(input)?;
    let shape = [input.shape()[0], size.height, size.width, input.channels()];
    to_tensor(
        shape,
        DType::F32,
        &list_source_indices(input.shape(), shape).map(|index| values[index]).collect::<Vec<_>>(),
    )
}

pub fn resize_nearest_backward(grad: &Tensor, input: Shape, epilogue: Epilogue) -> Result<Tensor> {
    let mut sums = zeros(input);
    list_source_indices(input, grad.shape()).zip(to_f64(grad)?).for_each(|(index, grad)| sums[index] += grad);
    apply_epilogue(input, sums, epilogue)
}
