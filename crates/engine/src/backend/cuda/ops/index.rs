//! Selection along one axis, and its gradient.

use std::ffi::CStr;

use super::array::{Array, compute_array};
use crate::backend::cuda::launch::{Cuda, Grid, vector_width, words};
use crate::error::check_shape;
use crate::ops::index::index_select_shape;
use crate::{Result, Shape, Tensor};

/// Launches `kernel` with `arguments`, then `shape` with the axes before and after `axis` merged, and then `output`.
fn launch_along_axis(
    cuda: &Cuda,
    kernel: &'static CStr,
    arguments: Vec<u64>,
    shape: Shape,
    axis: usize,
    output: Array,
) -> Result<()> {
    let merged_shape: Shape = [1, shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product()];
    let width = vector_width(&merged_shape[3..]);
    let grid = Grid::with_threads(shape.iter().product::<usize>() / width);
    cuda.launch(kernel, width, grid, words![arguments, merged_shape, output])
}

pub fn index_select(cuda: &Cuda, input: &Tensor, axis: usize, indices: &[usize]) -> Result<Tensor> {
    let shape = index_select_shape(input.shape(), axis, indices)?;
    compute_array(cuda, shape, input.dtype(), |output| {
        let indices = cuda.device.upload(&indices.iter().map(|&index| index as u32).collect::<Vec<_>>())?;
        let arguments = words![Array::new(cuda, input)?, input.shape()[axis], indices];
        launch_along_axis(cuda, c"index_select", arguments, shape, axis, output)
    })
}

pub fn index_add(cuda: &Cuda, source: &Tensor, axis: usize, indices: &[usize], shape: Shape) -> Result<Tensor> {
    check_shape("index_add", index_select_shape(shape, axis, indices)?, source.shape())?;
    compute_array(cuda, shape, source.dtype(), |output| {
        // A stable counting sort of the source positions by their index.
        let mut starts = vec![0_u32; shape[axis] + 1];
        indices.iter().for_each(|&index| starts[index] += 1);
        (1..starts.len()).for_each(|index| starts[index] += starts[index - 1]);
        let mut positions = vec![0_u32; indices.len()];
        for (position, &index) in indices.iter().enumerate().rev() {
            starts[index] -= 1;
            positions[starts[index] as usize] = position as u32;
        }
        let starts = cuda.device.upload(&starts)?;
        let positions = cuda.device.upload(&positions)?;
        let arguments = words![Array::new(cuda, source)?, indices.len(), starts, positions];
        launch_along_axis(cuda, c"index_add", arguments, shape, axis, output)
    })
}
