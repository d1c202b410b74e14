//! Conversion between the engine's parameter layout and PyTorch's, which checkpoints use.
//!
//! The engine stores a weight as `[KH, KW, I, O]` (HWIO): kernel height, kernel width, input channels and output
//! channels. PyTorch stores it as `[O, I, KH, KW]` (OIHW).

use checkrail_engine::{Param, Result, Tensor, WeightLayout};
use rayon::prelude::*;

/// The output channels that one job transposes, so that each cache line of the source is fetched once.
const CHANNELS_PER_JOB: usize = 16;

/// Returns the shape that `param` has in a PyTorch state dict.
pub fn get_pytorch_shape(param: &Param) -> Vec<usize> {
    let [kernel_height, kernel_width, input_channels, output_channels] = param.value.shape();
    match param.layout {
        WeightLayout::Vector => vec![output_channels],
        WeightLayout::Conv => vec![output_channels, input_channels, kernel_height, kernel_width],
        WeightLayout::Linear => vec![output_channels, input_channels * kernel_height * kernel_width],
        WeightLayout::Embedding => vec![input_channels, output_channels],
    }
}

/// Returns the values of `param` in the row-major order of [`get_pytorch_shape`].
pub fn to_pytorch_layout(param: &Param) -> Result<Vec<f32>> {
    match param.layout {
        WeightLayout::Embedding => param.value.to_vec(),
        _ => transpose_to_oihw(&param.value),
    }
}

/// Replaces the value of `param` with `values`, which are in the row-major order of [`get_pytorch_shape`].
pub fn set_from_pytorch_layout(param: &mut Param, values: &[f32]) -> Result<()> {
    match param.layout {
        WeightLayout::Embedding => Tensor::new(param.value.shape(), values).map(|table| param.value = table),
        _ => copy_from_oihw(&mut param.value, values),
    }
}

/// Returns the values of the f32 `weight` `[KH, KW, I, O]` in the order `[O, I, KH, KW]`.
pub fn transpose_to_oihw(weight: &Tensor) -> Result<Vec<f32>> {
    let [kernel_height, kernel_width, input_channels, output_channels] = weight.shape();
    let values = weight.as_f32_slice()?;
    let tap_count = kernel_height * kernel_width;
    let fan_in = input_channels * tap_count;
    let mut transposed = vec![0.0; values.len()];
    transposed.par_chunks_mut((CHANNELS_PER_JOB * fan_in).max(1)).enumerate().for_each(|(job_index, targets)| {
        for offset in 0..fan_in {
            let source_row = offset % tap_count * input_channels + offset / tap_count;
            let sources = &values[source_row * output_channels + CHANNELS_PER_JOB * job_index..];
            targets[offset..].iter_mut().step_by(fan_in).zip(sources).for_each(|(target, source)| *target = *source);
        }
    });
    Ok(transposed)
}

/// Overwrites the f32 `weight` `[KH, KW, I, O]` with `values`, which are in the order `[O, I, KH, KW]`.
pub(crate) fn copy_from_oihw(weight: &mut Tensor, values: &[f32]) -> Result<()> {
    let [kernel_height, kernel_width, input_channels, output_channels] = weight.shape();
    let tap_count = kernel_height * kernel_width;
    let fan_in = input_channels * tap_count;
    if values.len() != fan_in * output_channels {
        // The constructor reports the mismatch.
        return Tensor::new(weight.shape(), values).map(drop);
    }
    weight.as_f32_slice_mut()?.par_chunks_mut(output_channels.max(1)).enumerate().for_each(|(row, targets)| {
        let sources = values[row % input_channels * tap_count + row / input_channels..].iter().step_by(fan_in);
        targets.iter_mut().zip(sources).for_each(|(target, source)| *target = *source);
    });
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn transposition_puts_output_channels_first_and_round_trips() {
        let shape = [1, 2, 3, 17];
        let values: Vec<f32> = (0..102_u8).map(f32::from).collect();
        let transposed = transpose_to_oihw(&Tensor::new(shape, &values).unwrap()).unwrap();
        assert_eq!(transposed[..7], [0.0, 51.0, 17.0, 68.0, 34.0, 85.0, 1.0]);
        let mut weight = Tensor::full(shape, 0.0).unwrap();
        copy_from_oihw(&mut weight, &transposed).unwrap();
        assert_eq!(weight.to_vec().unwrap(), values);
        assert!(copy_from_oihw(&mut weight, &transposed[1..]).is_err());
    }
}
