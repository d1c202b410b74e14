//! Concatenation along the channel axis.

use crate::backend::cpu::runtime::parallel_chunks_mut;
use crate::ops::concat::concat_shape;
use crate::tensor::Element;
use crate::{Result, Tensor};

pub fn concat_channels<T: Element>(parts: &[&Tensor]) -> Result<Tensor> {
    let mut output = Tensor::empty(concat_shape(parts, 3)?, T::DTYPE)?;
    let parts = parts.iter().map(|part| Ok((part.as_slice::<T>()?, part.channels()))).collect::<Result<Vec<_>>>()?;
    let total_channels = output.channels().max(1);
    parallel_chunks_mut(output.as_slice_mut::<T>()?, total_channels, 64, |pixel, destination| {
        parts.iter().fold(0, |start, &(values, channels)| {
            destination[start..][..channels].copy_from_slice(&values[pixel * channels..][..channels]);
            start + channels
        });
    });
    Ok(output)
}
