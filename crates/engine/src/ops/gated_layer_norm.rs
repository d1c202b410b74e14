//! A layer norm over sequences, fused with a ReLU or a highway gate, with dropout and with the padding mask.
//!
//! Tensors are `[N, 1, T, C]`: `N` sequences, padded to `T` time steps of `C` channels.

use crate::error::check_shape;
use crate::{GatedLayerNorm, Params, Result, Shape, Tape, Tensor, Var};

/// One sequence of a batch.
#[derive(Clone, Copy, Debug)]
pub struct SequenceInfo {
    /// The number of time steps before the padding.
    pub length: usize,
    pub dropout_seed: u32,
}

#[derive(Clone, Copy)]
pub struct GatedLayerNormArgs<'a> {
    /// One `[gamma, beta]` pair. With a `carry` there are two: for the first half of the input's channels, the gate,
    /// and for the second, the candidate.
    pub affine_params: &'a [[&'a Tensor; 2]],
    /// The highway's input (Srivastava et al. 2015). The output is `g * candidate + (1 - g) * carry`, where
    /// `g = sigmoid(gate)`.
    pub carry: Option<&'a Tensor>,
    /// Added to the variance.
    pub epsilon: f32,
    pub relu: bool,
    /// The probability of zeroing an output.
    pub dropout: f32,
    /// The output is zero on their padding.
    pub sequences: &'a [SequenceInfo],
    pub output_f32: bool,
}

impl GatedLayerNormArgs<'_> {
    /// Checks the arguments against an input of shape `input`, and returns the shape of the output.
    pub(crate) fn output_shape(&self, input: Shape) -> Result<Shape> {
        let norm_count = 1 + usize::from(self.carry.is_some());
        let channels = input[3] / self.affine_params.len().max(1);
        check_shape("gated layer norm", [self.sequences.len(), 1, input[2], norm_count * channels], input)?;
        check_shape("gated layer norm pairs", [1, 1, 1, norm_count], [1, 1, 1, self.affine_params.len()])?;
        for param in self.affine_params.as_flattened() {
            check_shape("gated layer norm gamma or beta", [1, 1, 1, channels], param.shape())?;
        }
        let output = [input[0], 1, input[2], channels];
        self.carry.map_or(Ok(()), |carry| check_shape("gated layer norm carry", output, carry.shape()))?;
        Ok(output)
    }

    /// 0 with `probability`, else `1 / (1 - probability)`, by a hash of `seed` and the element's `index` in its sequence.
    #[inline(always)]
    pub(crate) fn dropout_scale(probability: f32, seed: u32, index: u32) -> f32 {
        let hash = (seed ^ index).wrapping_mul(0x9E37_79B1);
        let hash = (hash ^ (hash >> 15)).wrapping_add(seed).wrapping_mul(0x85EB_CA6B);
        let hash = (hash ^ (hash >> 13)).wrapping_mul(0xC2B2_AE35);
        if ((hash >> 8) as i32 as f32) < probability * (1 << 24) as f32 { 0.0 } else { 1.0 / (1.0 - probability) }
    }
}

pub struct GatedLayerNormGrads {
    pub input: Tensor,
    pub carry: Option<Tensor>,
    /// `[1, 1, 1, C]` for each gamma and beta, in their order.
    pub affine_params: Vec<Tensor>,
}

impl GatedLayerNorm {
    fn with_args<T>(
        &self,
        params: &Params,
        carry: Option<&Var>,
        sequences: &[SequenceInfo],
        apply: impl FnOnce(GatedLayerNormArgs) -> T,
    ) -> T {
        let affine_params: Vec<_> = self.affine_params.iter().map(|pair| pair.map(|id| &params[id].value)).collect();
        let Self { epsilon, relu, dropout, output_f32, .. } = *self;
        let carry = carry.map(Var::tensor);
        apply(GatedLayerNormArgs {
            affine_params: &affine_params,
            carry,
            epsilon,
            relu,
            dropout,
            sequences,
            output_f32,
        })
    }
}

impl Tape<'_> {
    /// Applies `layer` to `input` in the activation dtype. A gated layer needs `carry`. It has no ONNX node.
    pub fn gated_layer_norm(
        &mut self,
        layer: &GatedLayerNorm,
        input: Var,
        carry: Option<&Var>,
        sequences: &[SequenceInfo],
    ) -> Result<Var> {
        let layer = GatedLayerNorm { dropout: if self.is_training() { layer.dropout } else { 0.0 }, ..layer.clone() };
        // Each layer gets its own dropout mask.
        let salt = layer.affine_params.first().map_or(0, |[gamma, _]| (gamma.0 as u32).wrapping_mul(0x632B_E5AB));
        let sequences: Vec<_> = (sequences.iter())
            .map(|sequence| SequenceInfo { dropout_seed: sequence.dropout_seed ^ salt, ..*sequence })
            .collect();
        let output = layer
            .with_args(self.params, carry, &sequences, |args| self.backend.gated_layer_norm(input.tensor(), args))?;

        let inputs: Vec<&Var> = [&input].into_iter().chain(carry).collect();
        let trains_params = layer.affine_params.as_flattened().iter().any(|&id| self.requires_grad(id));
        let saved_input = input.clone();
        let saved_carry = carry.cloned();
        Ok(self.record_fused(&inputs, trains_params, output, None, move |context, grad| {
            let grads = layer.with_args(context.params, saved_carry.as_ref(), &sequences, |args| {
                context.backend.gated_layer_norm_backward(&grad, saved_input.tensor(), args)
            })?;
            for (&id, grad) in layer.affine_params.as_flattened().iter().zip(grads.affine_params) {
                context.accumulate_param_grad(id, || Ok(grad))?;
            }
            if let Some((carry, grad)) = saved_carry.zip(grads.carry) {
                context.accumulate_grad(&carry.grad_edge(), grad)?;
            }
            context.accumulate_grad(&saved_input.grad_edge(), grads.input)
        }))
    }
}
