//! Descriptions of the operations that cuBLASLt and cuDNN run.

use crate::{ConvGeometry, DType, Shape};

/// The part of an epilogue that a library fuses. The residual and the bias have the output's dtype.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct LibraryEpilogue {
    pub residual: bool,
    pub bias: bool,
    pub relu: bool,
}

/// `alpha` times `[m, k]` times `[k, n]`, for each of a contiguous batch. An operand is stored row-major,
/// or column-major if it is transposed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GemmShape {
    pub m: usize,
    pub k: usize,
    pub n: usize,
    pub transpose_lhs: bool,
    pub transpose_rhs: bool,
    /// The bits of the f32 `alpha`, which can be hashed.
    pub alpha_bits: u32,
    pub batch_size: usize,
    /// A broadcast operand is one matrix for the whole batch.
    pub broadcast_lhs: bool,
    pub broadcast_rhs: bool,
}

impl GemmShape {
    pub fn new(m: usize, k: usize, n: usize) -> Self {
        Self {
            m,
            k,
            n,
            transpose_lhs: false,
            transpose_rhs: false,
            alpha_bits: 1_f32.to_bits(),
            batch_size: 1,
            broadcast_lhs: false,
            broadcast_rhs: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ConvPass {
    /// `lhs` is the input, and `rhs` is the filter.
    Forward,
    /// `lhs` is the output gradient, and `rhs` is the filter.
    BackwardData,
    /// `lhs` is the output gradient, and `rhs` is the input.
    BackwardWeight,
}

/// The filter's layout is OHWI: `[output channels, kernel height, kernel width, input channels]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConvProblem {
    pub pass: ConvPass,
    pub input: Shape,
    pub output_channels: usize,
    pub geometry: ConvGeometry,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LibraryOp {
    Gemm(GemmShape),
    Convolution(ConvProblem),
}

/// Everything that a library's plan depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LibraryOpKey {
    pub op: LibraryOp,
    pub input_dtype: DType,
    pub output_dtype: DType,
    pub epilogue: LibraryEpilogue,
}

/// Device addresses. A plan's command arguments are these, in this order, and then its workspace.
#[derive(Clone, Copy)]
pub struct LibraryOperands {
    pub lhs: u64,
    pub rhs: u64,
    pub residual: u64,
    pub bias: u64,
    pub output: u64,
}
