//! Layer norm fused with a highway gate or a ReLU, dropout and a padding mask.

use super::channel_sums::{compute_partial_sums, reduce_partials};
use crate::backend::cuda::device::Buffer;
use crate::backend::cuda::launch::{Cuda, Grid, vector_width, words};
use crate::error::check_shape;
use crate::{Epilogue, GatedLayerNormArgs, GatedLayerNormGrads, Result, Tensor};

/// Returns the kernels' `args`, and the buffer of sequence descriptions that it points to.
fn encode_args(cuda: &Cuda, input: &Tensor, args: GatedLayerNormArgs) -> Result<(Vec<u64>, Buffer)> {
    let output_shape = args.output_shape(input.shape())?;
    let sequences = args.sequences.iter().map(|sequence| [sequence.length as u32, sequence.dropout_seed]);
    let sequences = cuda.device.upload(&sequences.collect::<Vec<_>>())?;
    let gamma = |group: usize| cuda.f32_ptr(args.affine_params.get(group).map(|[gamma, _]| *gamma));
    let beta = |group: usize| cuda.f32_ptr(args.affine_params.get(group).map(|[_, beta]| *beta));
    let affine_params = [gamma(0)?, gamma(1)?, beta(0)?, beta(1)?];
    let inputs = [cuda.matrix_view(input)?, cuda.matrix_view(args.carry)?];
    let encoded = words![output_shape, inputs, affine_params, sequences, args.relu, args.dropout, args.epsilon];
    Ok((encoded, sequences))
}

pub fn gated_layer_norm(cuda: &Cuda, input: &Tensor, args: GatedLayerNormArgs) -> Result<Tensor> {
    let epilogue = Epilogue { output_f32: args.output_f32, ..Epilogue::default() };
    cuda.compute_output(args.output_shape(input.shape())?, epilogue, |writer| {
        let (encoded_args, _sequences) = encode_args(cuda, input, args)?;
        let grid = Grid::with_warps(input.row_count());
        cuda.launch(c"gated_layer_norm", vector_width(&writer.shape[3..]), grid, words![encoded_args, writer.output])
    })
}

pub fn gated_layer_norm_backward(
    cuda: &Cuda,
    grad: &Tensor,
    input: &Tensor,
    args: GatedLayerNormArgs,
) -> Result<GatedLayerNormGrads> {
    check_shape("gated_layer_norm_backward", args.output_shape(input.shape())?, grad.shape())?;
    let channels = grad.channels();
    let allocate_like = |tensor: &Tensor| cuda.allocate_tensor(tensor.shape(), cuda.dtype);
    let input_grad = allocate_like(input)?;
    let carry_grad = args.carry.map(allocate_like).transpose()?;
    let affine_grad = allocate_like(input)?;
    let normalized = allocate_like(input)?;
    let (encoded_args, _sequences) = encode_args(cuda, input, args)?;
    let arguments = words![
        encoded_args,
        cuda.matrix_view(grad)?,
        cuda.matrix_view(&input_grad)?,
        cuda.matrix_view(carry_grad.as_ref())?,
        cuda.matrix_view(&affine_grad)?,
        cuda.matrix_view(&normalized)?
    ];
    let grid = Grid::with_warps(input.row_count());
    cuda.launch(c"gated_layer_norm_backward", vector_width(&[channels]), grid, arguments)?;
    // The columns hold the gradient of every group's beta, and then that of every group's gamma.
    let partials = compute_partial_sums(cuda, &affine_grad, &normalized)?;
    let affine_params = (0..args.affine_params.len())
        .flat_map(|group| [input.channels() + group * channels, group * channels])
        .map(|start| reduce_partials(cuda, &partials, start..start + channels, None))
        .collect::<Result<_>>()?;
    Ok(GatedLayerNormGrads { input: input_grad, carry: carry_grad, affine_params })
}
