//! Max pooling.

use super::conv::visit_taps;
use super::values::{to_f64, to_tensor, zeros};
use crate::{ConvGeometry, DType, Result, Tensor};

/// For each output element, the flat index of its window's first maximum. It is `None` for a window of only padding.
fn find_argmax(input: &Tensor, geometry: ConvGeometry) -> Result<Vec<Option<usize>>> {
    let values = input.to_vec()?;
    let channels = input.channels();
    let mut argmax = vec![None; geometry.output_shape(input.shape(), channels).iter().product()];
    visit_taps(input.shape(), geometry, |output_pixel, _, input_pixel| {
        for channel in 0..channels {
            let best = &mut argmax[output_pixel * channels + channel];
            let index = input_pixel * channels + channel;
            if best.is_none_or(|best: usize| values[index] > values[best]) {
                *best = Some(index);
            }
        }
    });
    Ok(argmax)
}

pub fn max_pool(input: &Tensor, geometry: ConvGeometry) -> Result<Tensor> {
    let values = to_f64(input)?;
    let maxima =
        find_argmax(input, geometry)?.into_iter().map(|best| best.map_or(f64::NEG_INFINITY, |index| values[index]));
    to_tensor(geometry.output_shape(input.shape(), input.channels()), DType::F32, &maxima.collect::<Vec<_>>())
}

pub fn max_pool_backward(grad: &Tensor, geometry: ConvGeometry, input: &Tensor) -> Result<Tensor> {
    let mut sums = zeros(input.shape());
    for (best, grad) in find_argmax(input, geometry)?.into_iter().zip(to_f64(grad)?) {
        if let Some(index) = best {
            sums[index] += grad;
        }
    }
    to_tensor(input.shape(), DType::F32, &sums)
}
