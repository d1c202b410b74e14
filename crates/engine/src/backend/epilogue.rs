//! The elementwise work that a kernel fuses into its output.

use crate::error::check_shape;
use crate::{Relu, Result, Shape, Tensor};

/// What a kernel applies to its f32 accumulators before it stores them, in the order of the fields.
#[derive(Clone, Copy, Default)]
pub struct Epilogue<'a> {
    /// f32 `[1, 1, 1, C]`, added to each row.
    pub bias: Option<&'a Tensor>,
    /// Added elementwise. It has the output's shape, in the activation dtype.
    pub residual: Option<&'a Tensor>,
    pub relu: bool,
    /// The output is zero wherever this is not positive: a ReLU's derivative, given that ReLU's output.
    pub relu_mask: Option<&'a Tensor>,
    /// The upper limit of `relu`, as in ReLU6. The output is also zero wherever `relu_mask` has reached it.
    pub relu_max: Option<f32>,
    /// Stores f32 in place of the activation dtype.
    pub output_f32: bool,
    /// A hint that a batch norm follows, so that the kernel may cache the output's channel sums.
    pub collect_batch_stats: bool,
}

impl Epilogue<'_> {
    pub const F32_OUTPUT: Self = Self {
        bias: None,
        residual: None,
        relu: false,
        relu_mask: None,
        relu_max: None,
        output_f32: true,
        collect_batch_stats: false,
    };

    pub(crate) fn from_relu(relu: Option<Relu>) -> Self {
        Self { relu: relu.is_some(), relu_max: relu.and_then(|relu| relu.max), ..Self::default() }
    }

    pub(crate) fn check_shapes(&self, output: Shape) -> Result<()> {
        self.bias.map_or(Ok(()), |bias| check_shape("bias", [1, 1, 1, output[3]], bias.shape()))?;
        self.residual
            .iter()
            .chain(&self.relu_mask)
            .try_for_each(|operand| check_shape("epilogue", output, operand.shape()))
    }
}

/// An operand of [`Backend::axpby`](crate::Backend::axpby): `tensor`, times an f32 `scale` of `[1, 1, 1, C]`.
#[derive(Clone, Copy)]
pub struct ScaledOperand<'a> {
    pub tensor: &'a Tensor,
    pub scale: Option<&'a Tensor>,
}

impl<'a> ScaledOperand<'a> {
    pub fn new(tensor: &'a Tensor) -> Self {
        Self { tensor, scale: None }
    }

    pub fn with_scale(tensor: &'a Tensor, scale: &'a Tensor) -> Self {
        Self { tensor, scale: Some(scale) }
    }
}
