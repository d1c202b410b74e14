//! Batch norm in training mode (Ioffe and Szegedy 2015). With frozen statistics it is folded into its convolution.
//!
//! Every tensor in the structs below is f32 `[1, 1, 1, C]`.

use crate::{BatchNorm2d, Epilogue, Relu, Result, ScaledOperand, Tape, Tensor, Var};

#[derive(Clone, Copy)]
pub struct BatchNormParams<'a> {
    pub gamma: &'a Tensor,
    pub beta: &'a Tensor,
    /// Added to the variance.
    pub epsilon: f32,
}

pub struct BatchStats {
    pub mean: Tensor,
    pub variance: Tensor,
    /// With Bessel's correction, for the running statistics.
    pub unbiased_variance: Tensor,
    /// `[scale, bias]` such that `scale * input + bias` is the layer's output.
    pub affine: [Tensor; 2],
}

/// The input's gradient is `grad_scale * grad + input_scale * input + offset`.
pub struct BatchNormGradCoefficients {
    pub grad_scale: Tensor,
    pub input_scale: Tensor,
    pub offset: Tensor,
    pub gamma_grad: Tensor,
    pub beta_grad: Tensor,
}

/// Rounds `values` to an f32 `[1, 1, 1, C]`.
pub(crate) fn collect_f32_vector(values: impl IntoIterator<Item = f64>) -> Result<Tensor> {
    Tensor::from_slice(&values.into_iter().map(|value| value as f32).collect::<Vec<_>>())
}

impl BatchNormParams<'_> {
    /// Returns `[scale, bias]` such that `scale * input + bias` is the layer's output for `mean` and `variance`.
    pub(crate) fn compute_affine(&self, mean: &Tensor, variance: &Tensor) -> Result<[Tensor; 2]> {
        let beta = self.beta.as_f32_slice()?;
        let mean = mean.as_f32_slice()?;
        let scale: Vec<f32> = (self.gamma.as_f32_slice()?.iter().zip(variance.as_f32_slice()?))
            .map(|(gamma, variance)| gamma / (variance + self.epsilon).sqrt())
            .collect();
        let bias: Vec<f32> = (0..scale.len()).map(|channel| beta[channel] - mean[channel] * scale[channel]).collect();
        Ok([Tensor::from_slice(&scale)?, Tensor::from_slice(&bias)?])
    }

    /// `sums` and `square_sums` are each channel's, over `row_count` rows of the input.
    pub(crate) fn compute_stats(&self, [sums, square_sums]: [Vec<f64>; 2], row_count: usize) -> Result<BatchStats> {
        let count = row_count.max(1) as f64;
        let variances =
            || sums.iter().zip(&square_sums).map(|(sum, square)| (square / count - (sum / count).powi(2)).max(0.0));
        let mean = collect_f32_vector(sums.iter().map(|sum| sum / count))?;
        let variance = collect_f32_vector(variances())?;
        let unbiased_variance =
            collect_f32_vector(variances().map(|variance| variance * count / (count - 1.0).max(1.0)))?;
        Ok(BatchStats { affine: self.compute_affine(&mean, &variance)?, mean, variance, unbiased_variance })
    }

    /// Section 3 of the paper. `sums` has each channel's sums of `grad` and of `grad * input`, over `row_count` rows.
    pub(crate) fn compute_grad_coefficients(
        &self,
        sums: [Vec<f64>; 2],
        row_count: usize,
        stats: &BatchStats,
    ) -> Result<BatchNormGradCoefficients> {
        let [beta_grads, mut gamma_grads] = sums;
        let count = row_count.max(1) as f64;
        let means = stats.mean.as_f32_slice()?;
        let variances = stats.variance.as_f32_slice()?;
        let mut grad_scales = Vec::new();
        let mut input_scales = Vec::new();
        let mut offsets = Vec::new();
        for (channel, &gamma) in self.gamma.as_f32_slice()?.iter().enumerate() {
            let mean = f64::from(means[channel]);
            let inverse_std = f64::from(variances[channel] + self.epsilon).powf(-0.5);
            gamma_grads[channel] = (gamma_grads[channel] - mean * beta_grads[channel]) * inverse_std;
            let grad_scale = f64::from(gamma) * inverse_std;
            let input_scale = -grad_scale * inverse_std * gamma_grads[channel] / count;
            grad_scales.push(grad_scale);
            input_scales.push(input_scale);
            offsets.push(-grad_scale * beta_grads[channel] / count - input_scale * mean);
        }
        Ok(BatchNormGradCoefficients {
            grad_scale: collect_f32_vector(grad_scales)?,
            input_scale: collect_f32_vector(input_scales)?,
            offset: collect_f32_vector(offsets)?,
            gamma_grad: collect_f32_vector(gamma_grads)?,
            beta_grad: collect_f32_vector(beta_grads)?,
        })
    }
}

impl Tape<'_> {
    /// The layer in evaluation mode, with gradients for its gamma and beta, which folding would not give.
    pub(super) fn batch_norm_with_running_stats(
        &mut self,
        layer: BatchNorm2d,
        input: &Var,
        residual: Option<&Var>,
        relu: Option<Relu>,
    ) -> Result<Var> {
        let [gamma, beta, mean, variance] =
            [layer.gamma, layer.beta, layer.running_mean, layer.running_var].map(|id| self.param(id));
        let variance = self.add_scalar(&variance, layer.epsilon)?;
        let inverse_std = self.rsqrt(&variance)?;
        let scale = self.mul(&gamma, &inverse_std)?;
        let centered = self.sub(input, &mean)?;
        let scaled = self.mul(&centered, &scale)?;
        let mut output = self.add(&scaled, &beta)?;
        if let Some(residual) = residual {
            output = self.add(&output, residual)?;
        }
        if let Some(relu) = relu {
            output = self.relu(&output)?;
            output = relu.max.map_or(Ok(output.clone()), |max| self.clamp(&output, 0.0, max))?;
        }
        Ok(output)
    }

    /// Normalizes `input` by the statistics of the batch on all ranks, then adds `residual` and applies `relu`.
    ///
    /// On the CPU this usually takes no pass over memory of its own. The convolution that wrote `input` has cached its
    /// channel sums, and each `axpby` below returns a lazy tensor that the next convolution evaluates as it reads.
    pub(super) fn batch_norm(
        &mut self,
        layer: BatchNorm2d,
        input: &Var,
        residual: Option<&Var>,
        relu: Option<Relu>,
    ) -> Result<Var> {
        let params = layer.affine_params(self.params);
        let (stats, row_count) = match self.process_group {
            None => (self.backend.batch_norm_stats(input.tensor(), params)?, input.tensor().row_count()),
            Some(group) => {
                let (sums, row_count) = group.channel_sums(self.backend, input.tensor(), input.tensor())?;
                (params.compute_stats(sums, row_count)?, row_count)
            }
        };
        // One value has no unbiased variance, so it does not update the running statistics.
        if row_count > 1 {
            self.batch_stats.push((layer.running_mean, stats.mean.clone()));
            self.batch_stats.push((layer.running_var, stats.unbiased_variance.clone()));
        }
        let [scale, bias] = &stats.affine;
        let epilogue = Epilogue { bias: Some(bias), residual: residual.map(Var::tensor), ..Epilogue::from_relu(relu) };
        let output = self.backend.axpby(ScaledOperand::with_scale(input.tensor(), scale), None, epilogue)?;

        let inputs: Vec<&Var> = [input].into_iter().chain(residual).collect();
        let residual_edge = residual.map(Var::grad_edge);
        let saved_input = input.clone();
        Ok(self.record_fused(&inputs, true, output, relu, move |context, grad| {
            let backend = context.backend;
            let input = saved_input.tensor();
            let params = layer.affine_params(context.params);
            if let Some(edge) = &residual_edge {
                context.accumulate_grad(edge, grad.clone())?;
            }
            let coefficients = match context.process_group {
                None => backend.batch_norm_backward_coefficients(&grad, input, params, &stats)?,
                Some(group) => {
                    let (sums, row_count) = group.channel_sums(backend, &grad, input)?;
                    let mut coefficients = params.compute_grad_coefficients(sums, row_count, &stats)?;
                    // These two already cover all ranks, and the gradient all-reduce will sum them again.
                    if group.host.rank() > 0 {
                        coefficients.gamma_grad.as_f32_slice_mut()?.fill(0.0);
                        coefficients.beta_grad.as_f32_slice_mut()?.fill(0.0);
                    }
                    coefficients
                }
            };
            context.accumulate_grad_fused(&saved_input.grad_edge(), |epilogue| {
                backend.axpby(
                    ScaledOperand::with_scale(&grad, &coefficients.grad_scale),
                    Some(ScaledOperand::with_scale(input, &coefficients.input_scale)),
                    Epilogue { bias: Some(&coefficients.offset), ..epilogue },
                )
            })?;
            context.accumulate_param_grad(layer.gamma, || Ok(coefficients.gamma_grad))?;
            context.accumulate_param_grad(layer.beta, || Ok(coefficients.beta_grad))
        }))
    }
}
