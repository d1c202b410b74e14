//! Strided copies, which implement casts, permutations, slices, broadcasts and concatenation.

use std::ops::Range;

use super::strided::{ChunkBuffers, StridedLayout, for_each_chunk, for_each_chunk_serial};
use crate::backend::cpu::fusion::{InputValues, OutputValues};
use crate::{DType, Result, Shape, StridedCopy, StridedView, Tensor};

/// Returns a tensor of `shape` and `dtype` that holds `copies`, and zeros elsewhere.
pub fn copy_strided(shape: Shape, dtype: DType, copies: &[StridedCopy]) -> Result<Tensor> {
    copies.iter().try_for_each(|copy| copy.check_bounds(shape))?;
    let mut output = Tensor::empty(shape, dtype)?;
    let element_count = output.element_count();
    let output_values = OutputValues::new(&mut output)?;
    if copies.iter().map(StridedCopy::element_count).sum::<usize>() != element_count {
        // SAFETY: chunks do not overlap.
        for_each_chunk(element_count, &|range, [buffer, ..]| unsafe {
            output_values.write(range, buffer, &mut |values| values.fill(0.0));
        });
    }
    for copy in copies.iter().filter(|copy| copy.element_count() > 0) {
        let source_values = InputValues::new(copy.source)?;
        let source = StridedLayout::new(copy.shape, copy.source_view);
        let destination = StridedLayout::new(copy.shape, copy.target_view);
        let copy_chunk = |range: Range<usize>, [buffer, ..]: &mut ChunkBuffers| {
            let values = source.read(source_values, range.clone(), buffer);
            // SAFETY: chunks run in parallel only if they address distinct elements.
            destination.for_each_run(range, |start, run| unsafe {
                output_values.scatter(start, destination.run_stride(), &values[run]);
            });
        };
        match destination.is_injective() {
            true => for_each_chunk(copy.element_count(), &copy_chunk),
            false => for_each_chunk_serial(0..copy.element_count(), &copy_chunk),
        }
    }
    Ok(output)
}

/// Returns `input` in `dtype`, without a copy if it already has that dtype.
pub fn cast_to(input: &Tensor, dtype: DType) -> Result<Tensor> {
    if input.dtype() == dtype {
        return Ok(input.clone());
    }
    copy_strided(input.shape(), dtype, &[StridedCopy::to_view(input, StridedView::contiguous(input.shape()))])
}
