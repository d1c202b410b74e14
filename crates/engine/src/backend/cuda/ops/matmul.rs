//! Batched matrix multiplication through cuBLASLt.

use super::shape::{cast, copy_strided, expand_and_cast};
use crate::backend::cuda::launch::Cuda;
use crate::backend::cuda::library_op::{GemmShape, LibraryEpilogue, LibraryOp, LibraryOpKey, LibraryOperands};
use crate::{DType, Error, MatmulArgs, Result, Shape, Tensor};

pub fn matmul(cuda: &Cuda, args: MatmulArgs) -> Result<Tensor> {
    let output_shape = args.output_shape()?;
    if output_shape.contains(&0) || args.lhs.shape()[3] == 0 {
        return copy_strided(cuda, output_shape, args.output_dtype, &[]);
    }
    // cuBLASLt needs both operands in one dtype. Two f32 operands keep their precision.
    let has_bf16_operand = [args.lhs, args.rhs].iter().any(|operand| operand.tensor.dtype() == DType::Bf16);
    // Its bf16 kernels may not cover every alignment, so f32 is the fallback.
    let bf16 = (has_bf16_operand && cuda.dtype == DType::Bf16).then_some(DType::Bf16);
    for input_dtype in bf16.into_iter().chain([DType::F32]) {
        if let Some(output) = try_matmul(cuda, args, output_shape, input_dtype)? {
            return cast(cuda, &output, args.output_dtype);
        }
    }
    Err(Error::Gpu(format!("cuBLASLt has no kernel for {args:?}")))
}

/// Multiplies in `input_dtype`. Returns `None` if cuBLASLt has no kernel for that.
fn try_matmul(cuda: &Cuda, args: MatmulArgs, output_shape: Shape, input_dtype: DType) -> Result<Option<Tensor>> {
    let [outer, inner, m, n] = output_shape;
    // A batch has one stride, so an operand that broadcasts along only one of the batch axes is expanded.
    let is_single_matrix = |tensor: &Tensor| tensor.shape()[..2] == [1, 1];
    let prepare = |tensor: &Tensor| {
        let [_, _, rows, columns] = tensor.shape();
        let shape = if is_single_matrix(tensor) { tensor.shape() } else { [outer, inner, rows, columns] };
        expand_and_cast(cuda, tensor, shape, input_dtype)
    };
    let lhs = prepare(args.lhs.tensor)?;
    let rhs = prepare(args.rhs.tensor)?;
    let mut shape = GemmShape {
        transpose_lhs: args.lhs.transpose,
        transpose_rhs: args.rhs.transpose,
        alpha_bits: args.alpha.to_bits(),
        ..GemmShape::new(m, args.lhs.shape()[3], n)
    };
    if is_single_matrix(&rhs) && !args.lhs.transpose {
        // The batch is one tall matrix.
        shape.m *= outer * inner;
    } else {
        shape.batch_size = outer * inner;
        shape.broadcast_lhs = is_single_matrix(&lhs);
        shape.broadcast_rhs = is_single_matrix(&rhs);
    }
    // cuBLASLt cannot produce bf16 from f32.
    let output_dtype = if input_dtype == DType::F32 { DType::F32 } else { args.output_dtype };
    let output = cuda.allocate_tensor(output_shape, output_dtype)?;
    let key =
        LibraryOpKey { op: LibraryOp::Gemm(shape), input_dtype, output_dtype, epilogue: LibraryEpilogue::default() };
    let operands = LibraryOperands {
        lhs: cuda.device_ptr(&lhs, input_dtype)?,
        rhs: cuda.device_ptr(&rhs, input_dtype)?,
        residual: 0,
        bias: 0,
        output: cuda.device_ptr(&output, output_dtype)?,
    };
    // SAFETY: `shape` was derived from these tensors, whose sizes `MatmulArgs::output_shape` has checked.
    Ok(unsafe { cuda.device.enqueue_library_op(key, operands)? }.then_some(output))
}
