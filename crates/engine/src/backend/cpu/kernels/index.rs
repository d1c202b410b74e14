//! Selection of positions along one axis, and its gradient.

use half::bf16;

use super::strided::{AxisSplit, JOB_ELEMENTS, for_each_chunk};
use crate::backend::cpu::fusion::{InputValues, OutputValues};
use crate::backend::cpu::runtime::parallel_chunks_mut;
use crate::error::check_shape;
use crate::ops::index::index_select_shape;
use crate::tensor::Element;
use crate::{DType, Result, Shape, Tensor};

pub fn index_select(input: &Tensor, axis: usize, indices: &[usize]) -> Result<Tensor> {
    let shape = index_select_shape(input.shape(), axis, indices)?;
    let mut output = Tensor::empty(shape, input.dtype())?;
    let split = AxisSplit::new(input.shape(), axis..axis + 1);
    match input.dtype() {
        DType::F32 => copy_selected::<f32>(input.as_slice()?, split, indices, output.as_slice_mut()?),
        DType::Bf16 => copy_selected::<bf16>(input.as_slice()?, split, indices, output.as_slice_mut()?),
    }
    Ok(output)
}

fn copy_selected<T: Element>(input: &[T], split: AxisSplit, indices: &[usize], output: &mut [T]) {
    let AxisSplit { length, inner, .. } = split;
    let job_rows = JOB_ELEMENTS.div_ceil(inner.max(1));
    parallel_chunks_mut(output, job_rows * inner, 1, |job, output| {
        for (row, destination) in (job * job_rows..).zip(output.chunks_exact_mut(inner)) {
            let start = (row / indices.len() * length + indices[row % indices.len()]) * inner;
            match destination {
                [element] => *element = input[start],
                _ => destination.copy_from_slice(&input[start..][..inner]),
            }
        }
    });
}

/// Returns a tensor of `shape` and the dtype of `source`, in which position `indices[i]` along `axis` is the sum of the
/// positions `i` of `source`. Each output element gathers its terms in order, so the sums are deterministic.
pub fn index_add(source: &Tensor, axis: usize, indices: &[usize], shape: Shape) -> Result<Tensor> {
    check_shape("index_add", index_select_shape(shape, axis, indices)?, source.shape())?;
    let AxisSplit { length, inner, .. } = AxisSplit::new(shape, axis..axis + 1);
    // The source positions of output position `p` are `positions[starts[p]..starts[p + 1]]`.
    let mut positions = Vec::from_iter(0..indices.len());
    positions.sort_by_key(|&position| indices[position]);
    let mut starts = vec![0; length + 1];
    indices.iter().for_each(|&index| starts[index + 1] += 1);
    (0..length).for_each(|index| starts[index + 1] += starts[index]);

    let mut output = Tensor::empty(shape, source.dtype())?;
    let source_values = InputValues::new(source)?;
    let output_values = OutputValues::new(&mut output)?;
    for_each_chunk(shape.iter().product(), &|range, [source_buffer, output_buffer, _]| {
        let mut sum_terms = |sums: &mut [f32]| {
            sums.fill(0.0);
            for row in range.start / inner..range.end.div_ceil(inner) {
                let elements = range.start.max(row * inner)..range.end.min((row + 1) * inner);
                let sums = &mut sums[elements.start - range.start..][..elements.len()];
                for position in &positions[starts[row % length]..starts[row % length + 1]] {
                    let start = (row / length * indices.len() + position) * inner + elements.start - row * inner;
                    let terms = source_values.read(start..start + sums.len(), source_buffer);
                    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
                }
            }
        };
        // SAFETY: chunks do not overlap.
        unsafe { output_values.write(range.clone(), output_buffer, &mut sum_terms) };
    });
    Ok(output)
}
