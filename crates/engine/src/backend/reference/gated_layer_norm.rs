//! The gated layer norm. Its backward pass applies the norm's full Jacobian.

use super::values::{optional_to_f64, to_f64, to_tensor, zeros};
use crate::error::check_shape;
use crate::{DType, GatedLayerNormArgs, GatedLayerNormGrads, Result, Tensor};

/// One element of a normalized row.
#[derive(Clone, Copy)]
struct NormalizedValue {
    /// `(input - mean) * inverse_std`
    standardized: f64,
    inverse_std: f64,
    gamma: f64,
    /// `standardized * gamma + beta`
    output: f64,
}

fn sigmoid(logit: f64) -> f64 {
    1.0 / (1.0 + (-logit).exp())
}

/// Calls `visit(row, normalized, dropout_scales)` for each row that is not padding. `normalized` has a value for each
/// input channel, and `dropout_scales` one for each output channel.
fn visit_rows(
    input: &Tensor,
    args: GatedLayerNormArgs,
    mut visit: impl FnMut(usize, &[NormalizedValue], &[f64]),
) -> Result<()> {
    let [_, _, padded_length, channels] = args.output_shape(input.shape())?;
    let values = to_f64(input)?;
    for row in 0..input.row_count() {
        let sequence = args.sequences[row / padded_length];
        let time_step = row % padded_length;
        if time_step >= sequence.length {
            continue;
        }
        let mut normalized = Vec::new();
        for (half, [gammas, betas]) in args.affine_params.iter().enumerate() {
            let values = &values[row * input.channels() + half * channels..][..channels];
            let mean = values.iter().sum::<f64>() / channels as f64;
            let variance = values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / channels as f64;
            let inverse_std = (variance + f64::from(args.epsilon)).powf(-0.5);
            for ((value, gamma), beta) in values.iter().zip(to_f64(gammas)?).zip(to_f64(betas)?) {
                let standardized = (value - mean) * inverse_std;
                normalized.push(NormalizedValue {
                    standardized,
                    inverse_std,
                    gamma,
                    output: standardized * gamma + beta,
                });
            }
        }
        let dropout_scales = (time_step * channels..(time_step + 1) * channels)
            .map(|index| GatedLayerNormArgs::dropout_scale(args.dropout, sequence.dropout_seed, index as u32).into());
        visit(row, &normalized, &dropout_scales.collect::<Vec<_>>());
    }
    Ok(())
}

pub fn forward(input: &Tensor, args: GatedLayerNormArgs) -> Result<Tensor> {
    let shape = args.output_shape(input.shape())?;
    let channels = shape[3];
    let carry = optional_to_f64(args.carry)?;
    let mut outputs = zeros(shape);
    visit_rows(input, args, |row, normalized, dropout_scales| {
        for (channel, index) in (row * channels..(row + 1) * channels).enumerate() {
            let value = normalized[channel].output;
            let gate = sigmoid(value);
            let output = match &carry {
                Some(carry) => gate * normalized[channels + channel].output + (1.0 - gate) * carry[index],
                None if args.relu => value.max(0.0),
                None => value,
            };
            outputs[index] = dropout_scales[channel] * output;
        }
    })?;
    to_tensor(shape, DType::F32, &outputs)
}

pub fn backward(grad: &Tensor, input: &Tensor, args: GatedLayerNormArgs) -> Result<GatedLayerNormGrads> {
    check_shape("gated layer norm gradient", args.output_shape(input.shape())?, grad.shape())?;
    let channels = grad.channels();
    let grads = to_f64(grad)?;
    let carry = optional_to_f64(args.carry)?;
    let mut input_grads = zeros(input.shape());
    let mut carry_grads = zeros(grad.shape());
    let mut param_grads = vec![vec![0.0; channels]; 2 * args.affine_params.len()];
    visit_rows(input, args, |row, normalized, dropout_scales| {
        let mut norm_grads = vec![0.0; normalized.len()];
        for (channel, index) in (row * channels..(row + 1) * channels).enumerate() {
            let grad = dropout_scales[channel] * grads[index];
            let gate = sigmoid(normalized[channel].output);
            if let Some(carry) = &carry {
                norm_grads[channel] =
                    grad * gate * (1.0 - gate) * (normalized[channels + channel].output - carry[index]);
                norm_grads[channels + channel] = grad * gate;
                carry_grads[index] = grad * (1.0 - gate);
            } else if !args.relu || normalized[channel].output > 0.0 {
                norm_grads[channel] = grad;
            }
        }
        for (output, (grad, value)) in norm_grads.iter().zip(normalized).enumerate() {
            let half = output / channels;
            param_grads[2 * half][output % channels] += grad * value.standardized;
            param_grads[2 * half + 1][output % channels] += grad;
            for source in half * channels..(half + 1) * channels {
                let coupling = (1.0 + value.standardized * normalized[source].standardized) / channels as f64;
                let jacobian = value.gamma * value.inverse_std * (f64::from(source == output) - coupling);
                input_grads[row * normalized.len() + source] += grad * jacobian;
            }
        }
    })?;
    Ok(GatedLayerNormGrads {
        input: to_tensor(input.shape(), DType::F32, &input_grads)?,
        carry: args.carry.map(|_| to_tensor(grad.shape(), DType::F32, &carry_grads)).transpose()?,
        affine_params: param_grads
            .iter()
            .map(|sums| to_tensor([1, 1, 1, channels], DType::F32, sums))
            .collect::<Result<_>>()?,
    })
}
