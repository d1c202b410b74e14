//! Convolution weights as a matrix.

use std::ops::Range;

use crate::backend::cpu::isa::{Isa, for_each_vector_group};
use crate::backend::cpu::runtime::prefetch_later_row;
use crate::{ConvWeights, Result, Tensor};

/// Convolution weights as the matrix `[tap_count * input_channels, output_channels]`.
pub struct WeightMatrix<'a> {
    pub values: &'a [f32],
    pub scale: Option<&'a [f32]>,
    pub tap_count: usize,
    pub input_channels: usize,
    pub output_channels: usize,
}

impl<'a> WeightMatrix<'a> {
    pub fn new(weights: ConvWeights<'a>, tap_count: usize, input_channels: usize) -> Result<Self> {
        Ok(Self {
            values: weights.weight.as_f32_slice()?,
            scale: weights.scale.map(Tensor::as_f32_slice).transpose()?,
            tap_count,
            input_channels,
            output_channels: weights.weight.channels(),
        })
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.output_channels..][..self.output_channels]
    }
}

/// Writes `columns` of row `row` of `weights`, times their scale, to `destination` in the activation dtype.
pub fn write_scaled_row<I: Isa>(
    isa: I,
    weights: &WeightMatrix,
    row: usize,
    columns: Range<usize>,
    destination: &mut [I::Elem],
) {
    let row = &weights.row(row)[columns.clone()];
    // Whole rows are contiguous, which the hardware prefetcher follows.
    if row.len() < weights.output_channels {
        prefetch_later_row(row, weights.output_channels);
    }
    let destination = &mut destination[..columns.len()];
    let scale = weights.scale.map(|scale| &scale[columns]);
    isa.vectorize(
        #[inline(always)]
        move || {
            for_each_vector_group!(I, row.len(), |offset, width, N| {
                let group = isa.apply_scale_group::<N>(isa.load_group_f32(&row[offset..], width), scale, offset, width);
                isa.store_group(&mut destination[offset..][..width], group);
            });
        },
    );
}
