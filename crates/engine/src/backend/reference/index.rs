//! Selection by index, and its gradient.

use super::values::{list_indices, to_f64, to_tensor, zeros};
use crate::error::check_shape;
use crate::ops::index::index_select_shape;
use crate::{Result, Shape, StridedView, Tensor};

/// For each element of the selection, of shape `selected`, its flat index in a tensor of shape `full`.
fn list_flat_indices(full: Shape, selected: Shape, axis: usize, indices: &[usize]) -> impl Iterator<Item = usize> {
    list_indices(selected).map(move |mut index| {
        index[axis] = indices[index[axis]];
        StridedView::contiguous(full).flat_index(index)
    })
}

pub fn index_select(input: &Tensor, axis: usize, indices: &[usize]) -> Result<Tensor> {
    let shape = index_select_shape(input.shape(), axis, indices)?;
    let values = to_f64(input)?;
    let selected: Vec<f64> =
        list_flat_indices(input.shape(), shape, axis, indices).map(|index| values[index]).collect();
    to_tensor(shape, input.dtype(), &selected)
}

pub fn index_add(source: &Tensor, axis: usize, indices: &[usize], shape: Shape) -> Result<Tensor> {
    check_shape("index_add", index_select_shape(shape, axis, indices)?, source.shape())?;
    let mut sums = zeros(shape);
    for (index, value) in list_flat_indices(shape, source.shape(), axis, indices).zip(to_f64(source)?) {
        sums[index] += value;
    }
    to_tensor(shape, source.dtype(), &sums)
}
