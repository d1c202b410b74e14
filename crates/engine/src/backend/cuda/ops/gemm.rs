//! Library operations with an epilogue: cuBLASLt's GEMM, and cuDNN's convolutions.

use super::axpby::{copy, write_scaled};
use crate::backend::cuda::launch::{Cuda, EpilogueWriter, Matrix};
use crate::backend::cuda::library_op::{
    ConvPass, GemmShape, LibraryEpilogue, LibraryOp, LibraryOpKey, LibraryOperands,
};
use crate::{DType, Epilogue, Error, Result, Tensor};

/// Runs `op` on `[lhs, rhs]` into the output of `writer`, whose bias tensor is `bias`. The library fuses as much of the
/// epilogue as it can, and a kernel applies the rest. Returns `false` if the library does not support `op`.
pub fn try_library_op(
    cuda: &Cuda,
    op: LibraryOp,
    [lhs, rhs]: [&Tensor; 2],
    writer: EpilogueWriter,
    bias: Option<&Tensor>,
) -> Result<bool> {
    let input_dtype = cuda.dtype;
    let output_dtype = writer.output.dtype;
    let bf16_bias = (bias.filter(|_| output_dtype == DType::Bf16))
        .map(|bias| bias.get_or_compute_cached("bf16 bias", &[], || copy(cuda, bias, Epilogue::default())))
        .transpose()?;
    let operands = LibraryOperands {
        bias: bf16_bias.as_deref().map_or(Ok(writer.bias), |bias| cuda.activation_ptr(bias))?,
        lhs: cuda.device_ptr(lhs, input_dtype)?,
        rhs: cuda.device_ptr(rhs, input_dtype)?,
        residual: writer.residual,
        output: writer.output.address,
    };
    let fused = LibraryEpilogue {
        residual: operands.residual != 0,
        bias: operands.bias != 0,
        relu: writer.relu && writer.relu_max.is_none(),
    };
    let can_fuse = match op {
        LibraryOp::Gemm(_) => !fused.residual || output_dtype == cuda.dtype,
        LibraryOp::Convolution(problem) => problem.pass == ConvPass::Forward,
    };
    for epilogue in can_fuse.then_some(fused).into_iter().chain([LibraryEpilogue::default()]) {
        let key = LibraryOpKey { op, input_dtype, output_dtype, epilogue };
        // SAFETY: callers derive `op` from the shapes of these tensors.
        if unsafe { cuda.device.enqueue_library_op(key, operands)? } {
            let unfused = EpilogueWriter {
                bias: if epilogue.bias { 0 } else { writer.bias },
                residual: if epilogue.residual { 0 } else { writer.residual },
                relu: writer.relu && !epilogue.relu,
                ..writer
            };
            if unfused.relu || [unfused.bias, unfused.residual, unfused.relu_mask] != [0; 3] {
                write_scaled(cuda, writer.output, 0, unfused)?;
            }
            return Ok(true);
        }
    }
    Ok(false)
}

/// Multiplies `[lhs, rhs]` into the output of `writer`, which has `shape.m * shape.n` elements and the bias tensor
/// `bias`.
pub fn gemm_into(
    cuda: &Cuda,
    shape: GemmShape,
    operands: [&Tensor; 2],
    writer: EpilogueWriter,
    bias: Option<&Tensor>,
) -> Result<()> {
    if shape.k == 0 {
        return write_scaled(cuda, Matrix::ZEROS, 0, writer);
    }
    let is_supported = try_library_op(cuda, LibraryOp::Gemm(shape), operands, writer, bias)?;
    if is_supported { Ok(()) } else { Err(Error::Gpu(format!("cuBLASLt has no kernel for {shape:?}"))) }
}

/// Returns the product `[shape.m, 1, 1, shape.n]`, in f32 if `output_f32`, or else in the activation dtype.
pub fn gemm(cuda: &Cuda, shape: GemmShape, lhs: &Tensor, rhs: &Tensor, output_f32: bool) -> Result<Tensor> {
    cuda.compute_output([shape.m, 1, 1, shape.n], Epilogue { output_f32, ..Epilogue::default() }, |writer| {
        gemm_into(cuda, shape, [lhs, rhs], writer, None)
    })
}
