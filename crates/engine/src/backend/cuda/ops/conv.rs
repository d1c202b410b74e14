//! Convolutions. cuDNN runs the large ones with a kernel height over 1. All others are im2col and a GEMM; for 1x1 and
//! linear layers, im2col is a reshape. GEMM operands are padded to multiples of 8 columns, which tensor cores require.

use std::ffi::CStr;
use std::sync::Arc;

use super::axpby::write_scaled;
use super::channel_sums::{reduce_partials, sum_over_pixels};
use super::gemm::{gemm, gemm_into, try_library_op};
use crate::backend::cuda::launch::{Cuda, EpilogueWriter, Grid, vector_width, words};
use crate::backend::cuda::library_op::{ConvPass, ConvProblem, GemmShape, LibraryOp};
use crate::error::check_shape;
use crate::{ConvGeometry, ConvWeights, DType, Epilogue, Result, Shape, Tensor};

/// With fewer im2col elements than this, writing them costs less than creating a cuDNN plan.
const MIN_CUDNN_PATCH_ELEMENTS: usize = 1 << 20;

/// The weights per output channel: kernel height * kernel width * input channels.
fn patch_length(weights: ConvWeights) -> usize {
    weights.weight.row_count()
}

/// Whether im2col would only reshape an input of `input_shape`.
fn is_im2col_identity(input_shape: Shape, geometry: ConvGeometry) -> bool {
    let [_, height, width, channels] = input_shape;
    let is_pointwise = geometry.kernel == [1, 1] && geometry.stride == [1, 1];
    let is_linear = geometry.kernel == [height, width] && geometry.dilation == [1, 1];
    (is_pointwise || is_linear)
        && geometry == geometry.without_padding()
        && (geometry.kernel[0] * geometry.kernel[1] * channels).is_multiple_of(8)
}

/// The cuDNN operation for `pass`, or `None` if im2col should be used.
fn select_cudnn_op(pass: ConvPass, input_shape: Shape, weights: ConvWeights) -> Option<LibraryOp> {
    let geometry = ConvGeometry { pad_after: weights.geometry.pad_before, ..weights.geometry };
    let output_channels = weights.weight.channels();
    let output_shape @ [batch_size, height, width, _] = geometry.output_shape(input_shape, output_channels);
    // 1-D convolutions are excluded: their sequence length changes with every batch, and each length needs a new plan.
    let is_suitable = geometry.kernel[0] > 1
        && vector_width(&[input_shape[3], output_channels]) == 8
        && output_shape == weights.geometry.output_shape(input_shape, output_channels)
        && !is_im2col_identity(input_shape, weights.geometry)
        && batch_size * height * width * patch_length(weights) >= MIN_CUDNN_PATCH_ELEMENTS;
    is_suitable.then_some(LibraryOp::Convolution(ConvProblem { pass, input: input_shape, output_channels, geometry }))
}

/// The scaled weights as `[patch length, 1, 1, output channels]`, with both axes padded. Cached until they change.
fn pack_weights(cuda: &Cuda, weights: ConvWeights) -> Result<Arc<Tensor>> {
    let cache_key = if cuda.dtype == DType::F32 { "f32 matrix" } else { "bf16 matrix" };
    weights.weight.get_or_compute_cached(cache_key, weights.scale.as_slice(), || {
        let output_channels = weights.weight.channels();
        let shape = [patch_length(weights).next_multiple_of(8), 1, 1, output_channels.next_multiple_of(8)];
        cuda.compute_output(shape, Epilogue::default(), |writer| {
            let arguments =
                words![cuda.matrix_view(weights.weight)?, patch_length(weights), cuda.f32_ptr(weights.scale)?];
            cuda.launch_elementwise(c"pack_weights", vector_width(&[output_channels]), arguments, writer)
        })
    })
}

/// Transposes `hwio` into `ohwi` if `to_ohwi`, or else the reverse, and applies `weights.scale`.
fn transpose_filter(cuda: &Cuda, weights: ConvWeights, hwio: &Tensor, ohwi: &Tensor, to_ohwi: bool) -> Result<()> {
    let sizes = [patch_length(weights), weights.weight.channels()];
    let arguments =
        words![cuda.f32_ptr(hwio)?, cuda.activation_ptr(ohwi)?, sizes, cuda.f32_ptr(weights.scale)?, to_ohwi];
    cuda.launch(c"transpose_filter", 1, Grid::new([sizes[0].div_ceil(32), sizes[1].div_ceil(32), 1]), arguments)
}

/// The scaled weights in cuDNN's OHWI layout. Cached until they change.
fn pack_cudnn_filter(cuda: &Cuda, weights: ConvWeights) -> Result<Arc<Tensor>> {
    let cache_key = if cuda.dtype == DType::F32 { "f32 filter" } else { "bf16 filter" };
    weights.weight.get_or_compute_cached(cache_key, weights.scale.as_slice(), || {
        let ohwi = cuda.allocate_tensor(weights.weight.shape(), cuda.dtype)?;
        transpose_filter(cuda, weights, weights.weight, &ohwi, true).map(|()| ohwi)
    })
}

/// Returns `[N, output height, output width, padded patch length]`.
fn im2col(cuda: &Cuda, input: &Tensor, geometry: ConvGeometry) -> Result<Tensor> {
    let patch_length = geometry.kernel[0] * geometry.kernel[1] * input.channels();
    let shape = geometry.output_shape(input.shape(), patch_length.next_multiple_of(8));
    if is_im2col_identity(input.shape(), geometry) {
        return input.reshape(shape);
    }
    cuda.compute_output(shape, Epilogue::default(), |writer| {
        let arguments = words![cuda.activation_ptr(input)?, input.shape(), geometry, shape, writer.output.address];
        let grid = Grid::with_threads(shape.iter().product::<usize>() / 8);
        cuda.launch(c"im2col", vector_width(&[input.channels()]), grid, arguments)
    })
}

/// Pads the channels of `tensor` with zeros to a multiple of 8.
fn pad_channels(cuda: &Cuda, tensor: &Tensor) -> Result<Tensor> {
    im2col(cuda, tensor, ConvGeometry::square(1, 1))
}

/// Runs a forward or backward-data `op` on `lhs`. Returns `false` if there is no `op`, or cuDNN does not support it.
fn try_cudnn(
    cuda: &Cuda,
    op: Option<LibraryOp>,
    lhs: &Tensor,
    weights: ConvWeights,
    writer: EpilogueWriter,
    bias: Option<&Tensor>,
) -> Result<bool> {
    let Some(op) = op.filter(|_| writer.output.dtype == cuda.dtype) else { return Ok(false) };
    try_library_op(cuda, op, [lhs, &*pack_cudnn_filter(cuda, weights)?], writer, bias)
}

/// `kernel` is the forward pass, with the input as `source`, or the backward-data pass, with the output gradient.
fn launch_depthwise(
    cuda: &Cuda,
    kernel: &'static CStr,
    source: &Tensor,
    weights: ConvWeights,
    writer: EpilogueWriter,
) -> Result<()> {
    let weight_arguments = words![cuda.matrix_view(weights.weight)?, cuda.f32_ptr(weights.scale)?];
    let arguments = words![cuda.matrix_view(source)?, source.shape(), weights.geometry, weight_arguments];
    cuda.launch_elementwise(kernel, vector_width(&[source.channels()]), arguments, writer)
}

pub fn conv(cuda: &Cuda, input: &Tensor, weights: ConvWeights, epilogue: Epilogue) -> Result<Tensor> {
    cuda.compute_output(weights.output_shape(input.shape())?, epilogue, |writer| {
        if weights.depthwise {
            return launch_depthwise(cuda, c"depthwise_conv", input, weights, writer);
        }
        let cudnn_op = select_cudnn_op(ConvPass::Forward, input.shape(), weights);
        if try_cudnn(cuda, cudnn_op, input, weights, writer, epilogue.bias)? {
            return Ok(());
        }
        let packed_weights = pack_weights(cuda, weights)?;
        let patches = im2col(cuda, input, weights.geometry)?;
        let shape = GemmShape::new(patches.row_count(), patches.channels(), packed_weights.channels());
        if shape.n == writer.shape[3] {
            return gemm_into(cuda, shape, [&patches, &packed_weights], writer, epilogue.bias);
        }
        let padded_output = gemm(cuda, shape, &patches, &packed_weights, true)?;
        write_scaled(cuda, cuda.matrix_view(&padded_output)?, 0, writer)
    })
}

pub fn conv_backward_data(
    cuda: &Cuda,
    grad: &Tensor,
    weights: ConvWeights,
    input_shape: Shape,
    epilogue: Epilogue,
) -> Result<Tensor> {
    check_shape("conv_backward_data", weights.output_shape(input_shape)?, grad.shape())?;
    cuda.compute_output(input_shape, epilogue, |writer| {
        if weights.depthwise {
            return launch_depthwise(cuda, c"depthwise_conv_backward_data", grad, weights, writer);
        }
        let cudnn_op = select_cudnn_op(ConvPass::BackwardData, input_shape, weights);
        if try_cudnn(cuda, cudnn_op, grad, weights, writer, epilogue.bias)? {
            return Ok(());
        }
        let packed_weights = pack_weights(cuda, weights)?;
        let padded_grad = pad_channels(cuda, grad)?;
        let shape = GemmShape {
            transpose_rhs: true,
            ..GemmShape::new(padded_grad.row_count(), padded_grad.channels(), packed_weights.row_count())
        };
        if is_im2col_identity(input_shape, weights.geometry) && epilogue.bias.is_none() {
            return gemm_into(cuda, shape, [&padded_grad, &packed_weights], writer, None);
        }
        let patches_grad = gemm(cuda, shape, &padded_grad, &packed_weights, epilogue.output_f32)?;
        let arguments = words![cuda.matrix_view(&patches_grad)?, grad.shape(), weights.geometry];
        cuda.launch_elementwise(c"col2im", vector_width(&input_shape[3..]), arguments, writer)
    })
}

pub fn conv_backward_weight(cuda: &Cuda, grad: &Tensor, weights: ConvWeights, input: &Tensor) -> Result<Tensor> {
    check_shape("conv_backward_weight", weights.output_shape(input.shape())?, grad.shape())?;
    let weight_shape = weights.weight.shape();
    if weights.depthwise {
        let arguments = words![cuda.matrix_view(grad)?, cuda.matrix_view(input)?, input.shape(), weights.geometry];
        let tap_count = patch_length(weights);
        let partials = sum_over_pixels(cuda, c"depthwise_conv_backward_weight", grad.shape(), tap_count, 1, arguments)?;
        return reduce_partials(cuda, &partials, 0..weight_shape.iter().product(), weights.scale)?
            .reshape(weight_shape);
    }
    if let Some(op) = select_cudnn_op(ConvPass::BackwardWeight, input.shape(), weights) {
        let hwio = cuda.allocate_tensor(weight_shape, DType::F32)?;
        let ohwi = cuda.allocate_tensor(weight_shape, cuda.dtype)?;
        if try_library_op(cuda, op, [grad, input], EpilogueWriter::new(weight_shape, cuda.matrix_view(&ohwi)?), None)? {
            return transpose_filter(cuda, weights, &hwio, &ohwi, false).map(|()| hwio);
        }
    }
    cuda.compute_output(weight_shape, Epilogue::F32_OUTPUT, |writer| {
        let patches = im2col(cuda, input, weights.geometry)?;
        let padded_grad = pad_channels(cuda, grad)?;
        let scale = cuda.f32_ptr(weights.scale)?;
        let shape = GemmShape {
            transpose_lhs: true,
            ..GemmShape::new(patches.channels(), padded_grad.row_count(), padded_grad.channels())
        };
        if [shape.m, shape.n] != [patch_length(weights), weight_shape[3]] {
            let padded_output = gemm(cuda, shape, &patches, &padded_grad, true)?;
            return write_scaled(cuda, cuda.matrix_view(&padded_output)?, scale, writer);
        }
        gemm_into(cuda, shape, [&patches, &padded_grad], writer, None)?;
        weights.scale.map_or(Ok(()), |_| write_scaled(cuda, writer.output, scale, writer))
    })
}
