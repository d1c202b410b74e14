//! Direct convolution.

use super::values::{apply_epilogue, optional_to_f64, to_f64, to_tensor, zeros};
use crate::error::check_shape;
use crate::geometry::conv::unravel_index;
use crate::{ConvGeometry, ConvWeights, DType, Epilogue, Result, Shape, Tensor};

/// Calls `visit(output_pixel, tap, input_pixel)` for each kernel tap that falls inside an input of shape `input`.
pub fn visit_taps(input: Shape, geometry: ConvGeometry, mut visit: impl FnMut(usize, usize, usize)) {
    let output = geometry.output_shape(input, 1);
    for output_pixel in 0..output.iter().product() {
        let [image, y, x] = unravel_index(output_pixel, output);
        for (tap_y, input_y) in geometry.valid_taps(0, y, input[1]) {
            for (tap_x, input_x) in geometry.valid_taps(1, x, input[2]) {
                visit(
                    output_pixel,
                    tap_y * geometry.kernel[1] + tap_x,
                    (image * input[1] + input_y) * input[2] + input_x,
                );
            }
        }
    }
}

/// One multiplication of a convolution: three flat indices, and the output channel's scale.
struct Product {
    output: usize,
    weight: usize,
    input: usize,
    scale: f64,
}

fn visit_products(input: Shape, weights: ConvWeights, mut visit: impl FnMut(Product)) -> Result<()> {
    let [_, _, in_channels, out_channels] = weights.weight.shape();
    let scales = optional_to_f64(weights.scale)?.unwrap_or(vec![1.0; out_channels]);
    visit_taps(input, weights.geometry, |output_pixel, tap, input_pixel| {
        for in_channel in 0..in_channels {
            for (out_channel, &scale) in scales.iter().enumerate() {
                visit(Product {
                    output: output_pixel * out_channels + out_channel,
                    weight: (tap * in_channels + in_channel) * out_channels + out_channel,
                    input: input_pixel * input[3] + if weights.depthwise { out_channel } else { in_channel },
                    scale,
                });
            }
        }
    });
    Ok(())
}

pub fn forward(input: &Tensor, weights: ConvWeights, epilogue: Epilogue) -> Result<Tensor> {
    let shape = weights.output_shape(input.shape())?;
    let values = to_f64(input)?;
    let weight_values = to_f64(weights.weight)?;
    let mut sums = zeros(shape);
    visit_products(input.shape(), weights, |product| {
        sums[product.output] += values[product.input] * weight_values[product.weight] * product.scale;
    })?;
    apply_epilogue(shape, sums, epilogue)
}

pub fn backward_data(grad: &Tensor, weights: ConvWeights, input: Shape, epilogue: Epilogue) -> Result<Tensor> {
    check_shape("convolution gradient", weights.output_shape(input)?, grad.shape())?;
    let grads = to_f64(grad)?;
    let weight_values = to_f64(weights.weight)?;
    let mut sums = zeros(input);
    visit_products(input, weights, |product| {
        sums[product.input] += grads[product.output] * weight_values[product.weight] * product.scale;
    })?;
    apply_epilogue(input, sums, epilogue)
}

pub fn backward_weight(grad: &Tensor, weights: ConvWeights, input: &Tensor) -> Result<Tensor> {
    check_shape("convolution gradient", weights.output_shape(input.shape())?, grad.shape())?;
    let grads = to_f64(grad)?;
    let values = to_f64(input)?;
    let mut sums = zeros(weights.weight.shape());
    visit_products(input.shape(), weights, |product| {
        sums[product.weight] += grads[product.output] * values[product.input] * product.scale;
    })?;
    to_tensor(weights.weight.shape(), DType::F32, &sums)
}
