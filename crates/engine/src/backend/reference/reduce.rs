//! Reductions.

use super::values::{list_indices, to_f64, to_tensor};
use crate::error::check_shape;
use crate::ops::reduce::reduced_shape;
use crate::{DType, ReduceOp, Result, StridedView, Tensor};

pub fn reduce(op: ReduceOp, input: &Tensor, axes: &[usize]) -> Result<Tensor> {
    let shape = reduced_shape(input.shape(), axes)?;
    let view = StridedView::broadcast(shape);
    let mut results = vec![f64::from(op.identity()); shape.iter().product()];
    for (index, value) in list_indices(input.shape()).zip(to_f64(input)?) {
        let result = &mut results[view.flat_index(index)];
        match op {
            ReduceOp::Sum => *result += value,
            ReduceOp::Max if value > *result || value.is_nan() => *result = value,
            ReduceOp::Min if value < *result || value.is_nan() => *result = value,
            ReduceOp::Max | ReduceOp::Min => {}
        }
    }
    to_tensor(shape, DType::F32, &results)
}

pub fn channel_sums(lhs: &Tensor, rhs: &Tensor) -> Result<[Vec<f64>; 2]> {
    check_shape("channel sums", lhs.shape(), rhs.shape())?;
    let mut sums = vec![0.0; lhs.channels()];
    let mut product_sums = sums.clone();
    for ((lhs, rhs), channel) in to_f64(lhs)?.into_iter().zip(to_f64(rhs)?).zip((0..sums.len()).cycle()) {
        sums[channel] += lhs;
        product_sums[channel] += lhs * rhs;
    }
    Ok([sums, product_sums])
}

pub fn squared_norm(tensor: &Tensor) -> Result<f64> {
    Ok(to_f64(tensor)?.iter().map(|value| value * value).sum())
}
