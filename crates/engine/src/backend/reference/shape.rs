//! Strided copies.

use super::values::{list_indices, to_f64, to_tensor, zeros};
use crate::{DType, Result, Shape, StridedCopy, Tensor};

pub fn copy_strided(shape: Shape, dtype: DType, copies: &[StridedCopy]) -> Result<Tensor> {
    let mut output = zeros(shape);
    for copy in copies {
        copy.check_bounds(shape)?;
        let source = to_f64(copy.source)?;
        for index in list_indices(copy.shape) {
            output[copy.target_view.flat_index(index)] = source[copy.source_view.flat_index(index)];
        }
    }
    to_tensor(shape, dtype, &output)
}
