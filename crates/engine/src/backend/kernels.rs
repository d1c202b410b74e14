//! The general kernels: all the arithmetic that a new back end must implement.

use crate::{
    BinaryOp, ConvWeights, DType, Device, Epilogue, MatmulArgs, ReduceOp, Result, Shape, StridedCopy, Tensor, UnaryOp,
};

/// The convolutions take the activation dtype. All other kernels take either dtype, on every device.
pub trait Kernels: Device {
    /// Applies `op` to each element. The result has the dtype of `input`.
    fn unary(&self, op: UnaryOp, input: &Tensor) -> Result<Tensor>;

    /// `grad * op'(input)`. `grad`, `input` and the result have one shape and one dtype.
    fn unary_backward(&self, op: UnaryOp, grad: &Tensor, input: &Tensor) -> Result<Tensor>;

    /// Applies `op` to each pair of elements, with broadcasting. `lhs` and `rhs` may differ in dtype.
    fn binary(&self, op: BinaryOp, lhs: &Tensor, rhs: &Tensor, output_dtype: DType) -> Result<Tensor>;

    /// Reduces `input` over `axes`, which keep length 1. The result is f32.
    fn reduce(&self, op: ReduceOp, input: &Tensor, axes: &[usize]) -> Result<Tensor>;

    /// Returns a tensor of `shape` and `dtype` that `copies` fill. Their targets must not overlap, and all other
    /// elements are zero. Their sources may differ in dtype.
    fn copy_strided(&self, shape: Shape, dtype: DType, copies: &[StridedCopy]) -> Result<Tensor>;

    /// The positions `indices` of `input` along `axis`, in the dtype of `input`.
    fn index_select(&self, input: &Tensor, axis: usize, indices: &[usize]) -> Result<Tensor>;

    /// The gradient of `index_select`: zeros of `shape`, to whose position `indices[i]` along `axis` is added position
    /// `i` of `source`, in the order of `i`. The result has the dtype of `source`.
    fn index_add(&self, source: &Tensor, axis: usize, indices: &[usize], shape: Shape) -> Result<Tensor>;

    /// A batched matrix product, in the device's compute type or a more exact one. It is zero if `K` is 0.
    fn matmul(&self, args: MatmulArgs) -> Result<Tensor>;

    /// Convolves `input` of `[N, H, W, in_channels]` in the activation dtype.
    fn conv(&self, input: &Tensor, weights: ConvWeights, epilogue: Epilogue) -> Result<Tensor>;

    /// The gradient of a convolution's input, of shape `input`, from the gradient `grad` of its output.
    fn conv_backward_data(
        &self,
        grad: &Tensor,
        weights: ConvWeights,
        input: Shape,
        epilogue: Epilogue,
    ) -> Result<Tensor>;

    /// The f32 gradient of `weights.weight`. It includes the factor `weights.scale`.
    fn conv_backward_weight(&self, grad: &Tensor, weights: ConvWeights, input: &Tensor) -> Result<Tensor>;
}
