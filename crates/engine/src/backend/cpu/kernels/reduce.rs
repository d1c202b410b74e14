//! Reductions. Each pass reduces blocks of a fixed length, so the order of operations depends only on the shape, and
//! the rounding error of a long sum grows logarithmically.

use super::copy::cast_to;
use super::strided::{AxisSplit, JOB_ELEMENTS};
use crate::backend::cpu::fusion::{CHUNK_ELEMENTS, InputValues};
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::runtime::{DisjointSlice, Partition};
use crate::ops::reduce::reduced_shape;
use crate::{DType, ReduceOp, Result, Tensor};

/// The rows that one pass reduces to one, where the reduced axes are not the last.
const BLOCK_ROWS: usize = 64;
/// The independent accumulators of a contiguous reduction: several vectors on every instruction set.
const ACCUMULATOR_COUNT: usize = 32;

/// Returns the f32 reduction of `input` over `axes`, each of which has length 1 in the result.
pub fn reduce<I: Isa>(isa: I, op: ReduceOp, input: &Tensor, axes: &[usize]) -> Result<Tensor> {
    let output_shape = reduced_shape(input.shape(), axes)?;
    if input.element_count() == 0 {
        return Tensor::full(output_shape, op.identity());
    }
    let mut partial = input.clone();
    while let Some(first) = (0..4).find(|&axis| partial.shape()[axis] != output_shape[axis]) {
        let mut shape = partial.shape();
        let end = (first..4).find(|&axis| output_shape[axis] != 1).unwrap_or(4);
        let split = AxisSplit::new(shape, first..end);
        let block_length = if split.inner == 1 { CHUNK_ELEMENTS } else { BLOCK_ROWS };
        let blocks = Partition::new(split.length, block_length);
        shape[first..end].fill(1);
        shape[first] = blocks.count();
        let mut output = Tensor::empty(shape, DType::F32)?;
        let pass = ReducePass { isa, input: InputValues::new(&partial)?, split, blocks, identity: op.identity() };
        match op {
            ReduceOp::Sum => pass.run(output.as_slice_mut()?, |x, y| x + y),
            ReduceOp::Max => pass.run(output.as_slice_mut()?, |x, y| if x > y || x.is_nan() { x } else { y }),
            ReduceOp::Min => pass.run(output.as_slice_mut()?, |x, y| if x < y || x.is_nan() { x } else { y }),
        }
        partial = output;
    }
    cast_to(&partial, DType::F32)
}

/// Reduces `input`, `[outer, length, inner]`, to `[outer, blocks, inner]`.
struct ReducePass<'a, I> {
    isa: I,
    input: InputValues<'a>,
    split: AxisSplit,
    blocks: Partition,
    identity: f32,
}

impl<I: Isa> ReducePass<'_, I> {
    fn run(&self, output: &mut [f32], combine: impl Fn(f32, f32) -> f32 + Copy + Sync) {
        let AxisSplit { outer, length, inner } = self.split;
        let output = DisjointSlice::new(output);
        let column_parts = Partition::new(inner, CHUNK_ELEMENTS);
        let task_elements = self.blocks.get(0).len() * column_parts.get(0).len();
        let tasks = Partition::new(outer * self.blocks.count() * column_parts.count(), JOB_ELEMENTS / task_elements);
        tasks.for_each_parallel(|tasks| {
            let buffer = &mut [0.0; CHUNK_ELEMENTS];
            self.isa.vectorize(
                #[inline(always)]
                || {
                    for task in tasks {
                        let output_row = task / column_parts.count();
                        let columns = column_parts.get(task % column_parts.count());
                        let block = self.blocks.get(output_row % self.blocks.count());
                        let start = (output_row / self.blocks.count() * length + block.start) * inner + columns.start;
                        // SAFETY: each task has a distinct row and range of columns.
                        let totals = unsafe { output.slice_mut(output_row * inner + columns.start, columns.len()) };
                        if inner == 1 {
                            let values = self.input.read(start..start + block.len(), buffer);
                            totals[0] = reduce_contiguous(values, self.identity, combine);
                            continue;
                        }
                        totals.fill(self.identity);
                        for start in (0..block.len()).map(|row| start + row * inner) {
                            combine_into(totals, self.input.read(start..start + columns.len(), buffer), combine);
                        }
                    }
                },
            );
        });
    }
}

#[inline(always)]
fn combine_into(totals: &mut [f32], values: &[f32], combine: impl Fn(f32, f32) -> f32) {
    for (total, &value) in totals.iter_mut().zip(values) {
        *total = combine(*total, value);
    }
}

#[inline(always)]
fn reduce_contiguous(values: &[f32], identity: f32, combine: impl Fn(f32, f32) -> f32 + Copy) -> f32 {
    let (groups, remainder) = values.as_chunks::<ACCUMULATOR_COUNT>();
    let mut total = identity;
    if !groups.is_empty() {
        let mut accumulators = [identity; ACCUMULATOR_COUNT];
        for group in groups {
            combine_into(&mut accumulators, group, combine);
        }
        let (low, high) = accumulators.split_at_mut(ACCUMULATOR_COUNT / 2);
        combine_into(low, high, combine);
        total = low.iter().copied().fold(total, combine);
    }
    remainder.iter().copied().fold(total, combine)
}
