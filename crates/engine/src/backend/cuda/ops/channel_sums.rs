//! Per-channel sums over all pixels.

use std::ffi::CStr;
use std::ops::Range;

use crate::backend::cuda::device::Buffer;
use crate::backend::cuda::launch::{Argument, BLOCK_SIZE, Cuda, Grid, vector_width, words};
use crate::error::check_shape;
use crate::{DType, Result, Shape, Tensor};

/// Enough blocks to occupy a large GPU.
const MAX_BLOCK_COUNT: usize = 512;
const MIN_PIXELS_PER_THREAD: usize = 8;

/// `[part_count, column_count]` in f32. The sums of its columns are the result.
pub struct PartialSums {
    buffer: Buffer,
    part_count: usize,
    column_count: usize,
}

impl Argument for PartialSums {
    fn append_to(&self, words: &mut Vec<u64>) {
        words.extend(words![self.buffer, self.part_count, self.column_count]);
    }
}

/// Launches a `kernel` that calls `sum_over_pixels` on a tensor of `shape`. The grid is `grid_depth` blocks deep, and
/// each block computes `sums_per_block` sums for each of its channels.
pub fn sum_over_pixels(
    cuda: &Cuda,
    kernel: &'static CStr,
    shape: Shape,
    grid_depth: usize,
    sums_per_block: usize,
    arguments: Vec<u64>,
) -> Result<PartialSums> {
    let channels = shape[3];
    let pixel_count: usize = shape[..3].iter().product();
    let vector_width = vector_width(&[channels]);
    let block_width = (channels / vector_width).next_power_of_two().min(32);
    let grid_width = (channels / vector_width).div_ceil(block_width);
    let min_pixels_per_block = BLOCK_SIZE / block_width * MIN_PIXELS_PER_THREAD;
    let part_count = (pixel_count / min_pixels_per_block).min(MAX_BLOCK_COUNT / grid_width.max(1)).max(1);
    let column_count = grid_depth * sums_per_block * channels;
    let buffer = cuda.device.allocate(size_of::<f32>() * part_count * column_count)?;
    let grid = Grid::new([grid_width, part_count, grid_depth]);
    cuda.launch(kernel, vector_width, grid, words![shape, block_width, buffer, arguments])?;
    Ok(PartialSums { buffer, part_count, column_count })
}

/// Columns `0..C` sum to the channel sums of `x`, and columns `C..2C` to those of `x * y`.
pub fn compute_partial_sums(cuda: &Cuda, x: &Tensor, y: &Tensor) -> Result<PartialSums> {
    check_shape("channel_sums", x.shape(), y.shape())?;
    sum_over_pixels(cuda, c"channel_sums", x.shape(), 1, 2, words![cuda.activation_ptr(x)?, cuda.activation_ptr(y)?])
}

/// Returns the sums of `columns` as an f32 vector, multiplied by `scale`, which repeats along it.
pub fn reduce_partials(
    cuda: &Cuda,
    partials: &PartialSums,
    columns: Range<usize>,
    scale: Option<&Tensor>,
) -> Result<Tensor> {
    let sums = cuda.allocate_tensor([1, 1, 1, columns.len()], DType::F32)?;
    let scale_length = scale.map_or(1, Tensor::channels);
    let arguments =
        words![*partials, columns.start, columns.len(), cuda.f32_ptr(scale)?, scale_length, cuda.f32_ptr(&sums)?];
    cuda.launch(c"reduce_partials", 1, Grid::with_warps(columns.len()), arguments).map(|()| sums)
}

pub fn channel_sums(cuda: &Cuda, x: &Tensor, y: &Tensor) -> Result<[Vec<f64>; 2]> {
    let sums = reduce_partials(cuda, &compute_partial_sums(cuda, x, y)?, 0..2 * x.channels(), None)?;
    let halves = <[_; 2]>::from(sums.as_f32_slice()?.split_at(x.channels()));
    Ok(halves.map(|half| half.iter().copied().map(f64::from).collect()))
}

pub fn bias_backward(cuda: &Cuda, grad: &Tensor) -> Result<Tensor> {
    reduce_partials(cuda, &compute_partial_sums(cuda, grad, grad)?, 0..grad.channels(), None)
}
