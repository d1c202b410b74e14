//! Layer norm fused with a highway gate, dropout and a sequence mask. Each row is converted to f32 once, and processed
//! in L1.

use super::layer_norm::{standardize_row, standardize_row_backward};
use crate::backend::cpu::fusion::run_with_epilogue;
use crate::backend::cpu::isa::{Isa, for_each_vector_group};
use crate::backend::cpu::runtime::{DisjointSlice, Partition, parallel_map};
use crate::error::check_shape;
use crate::math::sigmoid;
use crate::tensor::Element;
use crate::{Epilogue, GatedLayerNormArgs, GatedLayerNormGrads, Result, Tensor};

/// The rows in a job. It is fixed, because the gradients of gamma and beta are summed job by job.
const JOB_ROWS: usize = 64;

struct LayerNormKernel<'a, I: Isa> {
    isa: I,
    args: GatedLayerNormArgs<'a>,
    input: &'a [I::Elem],
    carry: Option<&'a [I::Elem]>,
    /// The parameters of all normalized parts, concatenated.
    gamma: Vec<f32>,
    beta: Vec<f32>,
    sequence_length: usize,
    channels: usize,
}

/// The intermediate values of one row's forward pass.
struct RowState {
    /// The input with mean 0 and variance 1 in each part.
    normalized: Vec<f32>,
    inverse_stds: [f32; 2],
    /// The values after gamma and beta, and after the sigmoid for a highway's gate.
    affine_output: Vec<f32>,
    carry: Vec<f32>,
}

#[inline(always)]
fn load_row_f32<I: Isa>(isa: I, source: &[I::Elem], row: usize, destination: &mut [f32]) {
    let source = &source[row * destination.len()..][..destination.len()];
    for_each_vector_group!(I, destination.len(), |offset, width, N| {
        isa.store_group_f32(&mut destination[offset..][..width], isa.load_group::<N>(&source[offset..], width));
    });
}

#[inline(always)]
fn store_row<I: Isa>(isa: I, source: &[f32], destination: &mut [I::Elem]) {
    for_each_vector_group!(I, source.len(), |offset, width, N| {
        isa.store_group(&mut destination[offset..][..width], isa.load_group_f32::<N>(&source[offset..], width));
    });
}

impl<'a, I: Isa> LayerNormKernel<'a, I> {
    fn new(isa: I, input: &'a Tensor, args: GatedLayerNormArgs<'a>) -> Result<Self> {
        let [_, _, sequence_length, channels] = args.output_shape(input.shape())?;
        let collect_params =
            |kind: usize| args.affine_params.iter().map(|part| part[kind].as_f32_slice()).collect::<Result<Vec<_>>>();
        let [gamma, beta] = [collect_params(0)?.concat(), collect_params(1)?.concat()];
        let input = input.as_slice()?;
        let carry = args.carry.map(Tensor::as_slice).transpose()?;
        Ok(Self { isa, args, input, carry, gamma, beta, sequence_length, channels })
    }

    fn create_row_state(&self) -> RowState {
        let zeros = vec![0.0; self.gamma.len()];
        RowState {
            normalized: zeros.clone(),
            inverse_stds: [0.0; 2],
            affine_output: zeros,
            carry: vec![0.0; self.channels],
        }
    }

    #[inline(always)]
    fn is_padding(&self, row: usize) -> bool {
        row % self.sequence_length >= self.args.sequences[row / self.sequence_length].length
    }

    #[inline(always)]
    fn normalize_row(&self, row: usize, state: &mut RowState) {
        load_row_f32(self.isa, self.input, row, &mut state.normalized);
        for (part, inverse_std) in state.normalized.chunks_exact_mut(self.channels).zip(&mut state.inverse_stds) {
            *inverse_std = standardize_row(part, self.args.epsilon);
        }
        for ((scaled, value), (gamma, beta)) in
            state.affine_output.iter_mut().zip(&state.normalized).zip(self.gamma.iter().zip(&self.beta))
        {
            *scaled = value * gamma + beta;
        }
        if let Some(carry) = self.carry {
            load_row_f32(self.isa, carry, row, &mut state.carry);
            for gate in &mut state.affine_output[..self.channels] {
                *gate = sigmoid(*gate);
            }
        }
    }

    #[inline(always)]
    fn apply_dropout(&self, row: usize, values: &mut [f32]) {
        let seed = self.args.sequences[row / self.sequence_length].dropout_seed;
        let first = (row % self.sequence_length * self.channels) as u32;
        let dropout = self.args.dropout;
        if dropout > 0.0 {
            for (channel, value) in values.iter_mut().enumerate() {
                *value *= GatedLayerNormArgs::dropout_scale(dropout, seed, first.wrapping_add(channel as u32));
            }
        }
    }

    /// Converts the output gradient, in the first part of `grads`, into the gradient of `state.affine_output` before
    /// the sigmoid. For a highway, `state.carry` is replaced by its gradient.
    #[inline(always)]
    fn activation_backward(&self, state: &mut RowState, grads: &mut [f32]) {
        let (grads, candidate_grads) = grads.split_at_mut(self.channels);
        let (first, candidates) = state.affine_output.split_at(self.channels);
        if self.carry.is_some() {
            let inputs = first.iter().zip(candidates).zip(&mut state.carry);
            for ((grad, candidate_grad), ((gate, candidate), carry)) in
                grads.iter_mut().zip(candidate_grads).zip(inputs)
            {
                let transform_grad = *grad * gate;
                let carry_grad = *grad * (1.0 - gate);
                *candidate_grad = transform_grad;
                *grad = carry_grad * gate * (candidate - *carry);
                *carry = carry_grad;
            }
        } else if self.args.relu {
            for (grad, &value) in grads.iter_mut().zip(first) {
                *grad = if value <= 0.0 { 0.0 } else { *grad };
            }
        }
    }

    /// Layer norm's backward pass (Ba et al. 2016). Adds to `gamma_grads` and `beta_grads`, and converts `grads` into
    /// the input gradient.
    #[inline(always)]
    fn norm_backward(&self, state: &RowState, grads: &mut [f32], [gamma_grads, beta_grads]: &mut [Vec<f32>; 2]) {
        let normalized_and_gamma = state.normalized.iter().zip(&self.gamma);
        for ((grad, (value, gamma)), (gamma_grad, beta_grad)) in
            grads.iter_mut().zip(normalized_and_gamma).zip(gamma_grads.iter_mut().zip(beta_grads.iter_mut()))
        {
            *gamma_grad += *grad * value;
            *beta_grad += *grad;
            *grad *= gamma;
        }
        let parts = grads.chunks_exact_mut(self.channels).zip(state.normalized.chunks_exact(self.channels));
        for ((grads, values), inverse_std) in parts.zip(state.inverse_stds) {
            standardize_row_backward(grads, values, inverse_std);
        }
    }
}

pub fn forward<I: Isa>(isa: I, input: &Tensor, args: GatedLayerNormArgs) -> Result<Tensor> {
    let kernel = LayerNormKernel::new(isa, input, args)?;
    let epilogue = Epilogue { output_f32: args.output_f32, ..Epilogue::default() };
    let epilogue = Epilogue { relu: args.relu && args.carry.is_none(), ..epilogue };
    run_with_epilogue(isa, args.output_shape(input.shape())?, epilogue, |writer| {
        Partition::new(input.row_count(), JOB_ROWS).for_each_parallel(|part| {
            let mut state = kernel.create_row_state();
            isa.vectorize(
                #[inline(always)]
                || {
                    for row in part {
                        match kernel.is_padding(row) {
                            true => state.affine_output.fill(0.0),
                            false => kernel.normalize_row(row, &mut state),
                        }
                        let (outputs, candidates) = state.affine_output.split_at_mut(kernel.channels);
                        if !kernel.is_padding(row) {
                            for ((gate, candidate), carry) in outputs.iter_mut().zip(&*candidates).zip(&state.carry) {
                                *gate = carry + *gate * (candidate - carry);
                            }
                            kernel.apply_dropout(row, outputs);
                        }
                        // SAFETY: each job writes distinct rows.
                        unsafe { writer.write_row(row, 0, outputs) };
                    }
                },
            );
        });
        Ok(())
    })
}

pub fn backward<I: Isa>(
    isa: I,
    grad: &Tensor,
    input: &Tensor,
    args: GatedLayerNormArgs,
) -> Result<GatedLayerNormGrads> {
    check_shape("gated_layer_norm_backward", args.output_shape(input.shape())?, grad.shape())?;
    let kernel = LayerNormKernel::new(isa, input, args)?;
    let output_grads = grad.as_slice::<I::Elem>()?;
    let mut input_grad = Tensor::empty(input.shape(), I::Elem::DTYPE)?;
    let mut carry_grad = args.carry.map(|carry| Tensor::empty(carry.shape(), I::Elem::DTYPE)).transpose()?;
    let input_grad_slice = DisjointSlice::new(input_grad.as_slice_mut::<I::Elem>()?);
    let carry_grad_slice =
        carry_grad.as_mut().map(Tensor::as_slice_mut::<I::Elem>).transpose()?.map(DisjointSlice::new);
    let input_channels = kernel.gamma.len();
    let channels = kernel.channels;
    let parts = Partition::new(if channels == 0 { 0 } else { input.row_count() }, JOB_ROWS);
    let job = |part: usize| {
        let mut state = kernel.create_row_state();
        let mut row_grads = vec![0.0; input_channels];
        let mut param_grads = [vec![0.0; input_channels], vec![0.0; input_channels]];
        isa.vectorize(
            #[inline(always)]
            || {
                for row in parts.get(part) {
                    if kernel.is_padding(row) {
                        row_grads.fill(0.0);
                        state.carry.fill(0.0);
                    } else {
                        kernel.normalize_row(row, &mut state);
                        load_row_f32(isa, output_grads, row, &mut row_grads[..channels]);
                        kernel.apply_dropout(row, &mut row_grads[..channels]);
                        kernel.activation_backward(&mut state, &mut row_grads);
                        kernel.norm_backward(&state, &mut row_grads, &mut param_grads);
                    }
                    // SAFETY: each job writes distinct rows.
                    unsafe {
                        store_row(isa, &row_grads, input_grad_slice.slice_mut(row * input_channels, input_channels));
                        if let Some(carry_grad_slice) = &carry_grad_slice {
                            store_row(isa, &state.carry, carry_grad_slice.slice_mut(row * channels, channels));
                        }
                    }
                }
            },
        );
        param_grads
    };
    let mut totals = [vec![0.0; input_channels], vec![0.0; input_channels]];
    for param_grads in parallel_map(parts.count(), job) {
        for (totals, param_grads) in totals.iter_mut().zip(param_grads) {
            totals.iter_mut().zip(param_grads).for_each(|(total, sum)| *total += sum);
        }
    }
    let parts = (0..2 * args.affine_params.len())
        .map(|index| Tensor::from_slice(&totals[index % 2][index / 2 * channels..][..channels]));
    Ok(GatedLayerNormGrads { affine_params: parts.collect::<Result<_>>()?, input: input_grad, carry: carry_grad })
}
