//! Reductions over any set of axes.

use super::array::{Array, compute_array};
use super::shape::cast;
use crate::backend::cuda::launch::{Cuda, Grid, words};
use crate::ops::reduce::reduced_shape;
use crate::{DType, ReduceOp, Result, Tensor};

/// A longer reduction is split into parts, which a further pass reduces.
const MAX_ELEMENTS_PER_THREAD: usize = 64;

pub fn reduce(cuda: &Cuda, op: ReduceOp, input: &Tensor, axes: &[usize]) -> Result<Tensor> {
    let input_shape = input.shape();
    let output_shape = reduced_shape(input_shape, axes)?;
    let mut output = input.clone();
    // Each run of adjacent axes of length 1 in the output is reduced as one axis, from the outermost run inwards.
    for run in [0, 1, 2, 3].chunk_by(|&axis, &next| (output_shape[axis] == 1) == (output_shape[next] == 1)) {
        let length: usize = run.iter().map(|&axis| input_shape[axis]).product();
        if output_shape[run[0]] == 1 && length != 1 {
            let outer_size = output_shape[..run[0]].iter().product();
            let inner_size = input_shape[run[0] + run.len()..].iter().product();
            output = reduce_axis_2(cuda, op, &output.reshape([1, outer_size, length, inner_size])?)?;
        }
    }
    cast(cuda, &output, DType::F32)?.reshape(output_shape)
}

/// Reduces `[1, outer_size, length, inner_size]` to f32 `[1, outer_size, 1, inner_size]`.
fn reduce_axis_2(cuda: &Cuda, op: ReduceOp, input: &Tensor) -> Result<Tensor> {
    let [_, outer_size, length, inner_size] = input.shape();
    // Adjacent threads read adjacent elements: along the reduced axis if it is the innermost, or else across outputs.
    let group_size = if inner_size == 1 && length > 8 { 32 } else { 1 };
    let part_length = group_size * MAX_ELEMENTS_PER_THREAD;
    let part_count = length.div_ceil(part_length).max(1);
    let output_count = outer_size * part_count * inner_size;
    let partials = compute_array(cuda, [1, outer_size, part_count, inner_size], DType::F32, |output| {
        let sizes = [length, inner_size, part_length, part_count, group_size, output_count];
        let arguments = words![op as usize, op.identity(), Array::new(cuda, input)?, sizes, output.address];
        cuda.launch(c"reduce", 1, Grid::with_threads(group_size * output_count), arguments)
    })?;
    if part_count == 1 { Ok(partials) } else { reduce_axis_2(cuda, op, &partials) }
}
