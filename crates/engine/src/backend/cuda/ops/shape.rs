//! Strided copies: permutations, slices, expansions, concatenations and casts.

use super::array::{Array, compute_array, strided_vector_width};
use crate::backend::cuda::launch::{Cuda, Grid, vector_width, words};
use crate::{DType, Result, Shape, StridedCopy, Tensor};

pub fn copy_strided(cuda: &Cuda, shape: Shape, dtype: DType, copies: &[StridedCopy]) -> Result<Tensor> {
    copies.iter().try_for_each(|copy| copy.check_bounds(shape))?;
    compute_array(cuda, shape, dtype, |output| {
        let element_count: usize = shape.iter().product();
        // The targets do not overlap, so equal counts mean that they cover the output.
        if copies.iter().map(StridedCopy::element_count).sum::<usize>() != element_count {
            let width = vector_width(&[element_count]);
            cuda.launch(
                c"fill_zeros",
                width,
                Grid::with_threads(element_count / width),
                words![output, element_count],
            )?;
        }
        copies.iter().filter(|copy| copy.element_count() > 0).try_for_each(|copy| {
            let StridedCopy { source, shape, source_view, target_view } = *copy;
            let width = strided_vector_width(shape, &[source_view, target_view]);
            let arguments = words![Array::new(cuda, source)?, source_view, output, target_view, shape];
            cuda.launch(c"copy_strided", width, Grid::with_threads(copy.element_count() / width), arguments)
        })
    })
}

/// Returns `input` itself if it already has `dtype`.
pub fn cast(cuda: &Cuda, input: &Tensor, dtype: DType) -> Result<Tensor> {
    expand_and_cast(cuda, input, input.shape(), dtype)
}

/// Broadcasts `input` to `shape`, in `dtype`. Returns `input` itself if it already has both.
pub fn expand_and_cast(cuda: &Cuda, input: &Tensor, shape: Shape, dtype: DType) -> Result<Tensor> {
    if input.shape() == shape && input.dtype() == dtype {
        return Ok(input.clone());
    }
    copy_strided(cuda, shape, dtype, &[StridedCopy::expand(input, shape)?])
}
