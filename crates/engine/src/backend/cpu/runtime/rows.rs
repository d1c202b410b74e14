//! Parallel and blocked loops over the `N * H * W` rows of a tensor.

use std::ops::Range;

use super::parallel::{Partition, parallel_chunks_mut};
use crate::tensor::Element;
use crate::{Result, Shape, Tensor};

/// Divides `pixels` rows of `channels` values into jobs. The division depends only on the shape.
pub fn partition_rows(pixels: usize, channels: usize) -> Partition {
    Partition::new(pixels, (1 << 15) / channels.max(1))
}

/// Creates a tensor of `shape`, calling `write(rows, values)` in parallel for ranges of its `N * H * W` rows.
pub fn build_by_rows<T: Element>(shape: Shape, write: impl Fn(Range<usize>, &mut [T]) + Sync) -> Result<Tensor> {
    let mut tensor = Tensor::empty(shape, T::DTYPE)?;
    let parts = partition_rows(tensor.row_count(), shape[3]);
    let chunk_length = parts.get(0).len() * shape[3];
    parallel_chunks_mut(tensor.as_slice_mut()?, chunk_length, 1, |part, destination| {
        write(parts.get(part), destination)
    });
    Ok(tensor)
}

/// Divides `0..pixels` into blocks small enough that memory is read almost sequentially while per-channel values stay
/// in registers.
#[inline(always)]
pub fn row_blocks(pixels: usize, channels: usize) -> impl Iterator<Item = Range<usize>> {
    Partition::new(pixels, (2048 / channels.max(1)).max(8)).iter()
}
