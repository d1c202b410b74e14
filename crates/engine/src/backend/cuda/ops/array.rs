//! Operands of the general kernels, which accept either dtype whatever the activation dtype is.

use crate::backend::cuda::launch::{Argument, BLOCK_SIZE, Cuda, vector_width, words};
use crate::error::check_index;
use crate::{DType, Result, Shape, StridedView, Tensor};

/// Offsets are 32-bit, and so are the ids of the threads that round a launch up to whole blocks.
const MAX_ELEMENT_COUNT: usize = i32::MAX as usize - 8 * BLOCK_SIZE;

/// `Array` in array.cu.
#[derive(Clone, Copy)]
pub struct Array {
    pub address: u64,
    dtype: DType,
}

impl Array {
    pub const NULL: Self = Self { address: 0, dtype: DType::F32 };

    /// Uploads `tensor` if it is not on the device.
    pub fn new(cuda: &Cuda, tensor: &Tensor) -> Result<Self> {
        check_index("GPU tensor size", tensor.element_count(), MAX_ELEMENT_COUNT)?;
        Ok(Self { address: cuda.device_ptr(tensor, tensor.dtype())?, dtype: tensor.dtype() })
    }
}

impl Argument for Array {
    fn append_to(&self, words: &mut Vec<u64>) {
        words.extend([self.address, u64::from(self.dtype == DType::F32)]);
    }
}

/// After an [`Array`], this completes a `StridedArray` in array.cu.
impl Argument for StridedView {
    fn append_to(&self, words: &mut Vec<u64>) {
        words.extend(words![self.offset, self.strides]);
    }
}

/// The vector width for a kernel that accesses the elements of `shape` through each of `views`.
pub fn strided_vector_width(shape: Shape, views: &[StridedView]) -> usize {
    let contiguous_views = views.iter().filter(|view| view.strides[3] == 1);
    let widths = contiguous_views.map(|view| vector_width(&view.strides[..3]).min(vector_width(&[view.offset])));
    widths.fold(vector_width(&shape[3..]), usize::min)
}

/// Allocates a tensor, which `compute` must write completely. `compute` is not called for an empty `shape`.
pub fn compute_array(
    cuda: &Cuda,
    shape: Shape,
    dtype: DType,
    compute: impl FnOnce(Array) -> Result<()>,
) -> Result<Tensor> {
    let output = cuda.allocate_tensor(shape, dtype)?;
    if !shape.contains(&0) {
        compute(Array::new(cuda, &output)?)?;
    }
    Ok(output)
}
