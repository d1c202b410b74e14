//! Row-major traversal of strided views, for broadcasting and strided copies.

use std::ops::Range;

use crate::backend::cpu::fusion::{CHUNK_ELEMENTS, InputValues};
use crate::backend::cpu::runtime::{Partition, with_scratch};
use crate::{Shape, StridedView};

/// The elements in a job of a memory-bound kernel.
pub const JOB_ELEMENTS: usize = 16 * CHUNK_ELEMENTS;

/// Scratch for the operands and the result of one chunk.
pub type ChunkBuffers = [[f32; CHUNK_ELEMENTS]; 3];

/// Calls `body` in parallel for consecutive ranges of `0..length` with at most `CHUNK_ELEMENTS` elements.
pub fn for_each_chunk(length: usize, body: &(dyn Fn(Range<usize>, &mut ChunkBuffers) + Sync)) {
    Partition::new(length, JOB_ELEMENTS).for_each_parallel(|job| for_each_chunk_serial(job, body));
}

/// [`for_each_chunk`] over `range`, on the calling thread.
pub fn for_each_chunk_serial(range: Range<usize>, body: &dyn Fn(Range<usize>, &mut ChunkBuffers)) {
    with_scratch([3 * CHUNK_ELEMENTS, 0], |scratch, _| {
        let buffers = &mut scratch.as_chunks_mut().0.as_chunks_mut().0[0];
        for start in range.clone().step_by(CHUNK_ELEMENTS) {
            body(start..range.end.min(start + CHUNK_ELEMENTS), buffers);
        }
    });
}

/// A view and its shape, with adjacent axes merged where one stride steps through both.
#[derive(Clone, Copy)]
pub struct StridedLayout {
    shape: Shape,
    view: StridedView,
}

impl StridedLayout {
    pub fn new(shape: Shape, view: StridedView) -> Self {
        let mut merged = Self { shape: [1; 4], view: StridedView { offset: view.offset, strides: [0, 0, 0, 1] } };
        let mut current = 3;
        for axis in (0..4).rev().filter(|&axis| shape[axis] != 1) {
            if merged.shape[current] != 1 && view.strides[axis] != merged.shape[current] * merged.view.strides[current]
            {
                current -= 1;
            }
            if merged.shape[current] == 1 {
                merged.view.strides[current] = view.strides[axis];
            }
            merged.shape[current] *= shape[axis];
        }
        merged
    }

    /// The stride within a run.
    pub fn run_stride(&self) -> usize {
        self.view.strides[3]
    }

    /// Whether the strides guarantee that no two positions address the same element.
    pub fn is_injective(&self) -> bool {
        let mut axes = Vec::from_iter((0..4).filter(|&axis| self.shape[axis] > 1));
        axes.sort_by_key(|&axis| self.view.strides[axis]);
        let extend = |extent: usize, &axis: &usize| {
            let stride = self.view.strides[axis];
            (stride >= extent).then(|| extent + (self.shape[axis] - 1) * stride)
        };
        axes.iter().try_fold(1, extend).is_some()
    }

    /// Splits the row-major positions `range`, which must not be empty, into runs along the last axis. Calls
    /// `body(flat index of the run's first element, the run's range relative to range.start)`.
    #[inline(always)]
    pub fn for_each_run(&self, range: Range<usize>, mut body: impl FnMut(usize, Range<usize>)) {
        let mut index = [0; 4];
        let mut remainder = range.start;
        for axis in (0..4).rev() {
            index[axis] = remainder % self.shape[axis];
            remainder /= self.shape[axis];
        }
        let mut start = 0;
        while start < range.len() {
            let end = range.len().min(start + self.shape[3] - index[3]);
            body(self.view.flat_index(index), start..end);
            start = end;
            index[3] = 0;
            for axis in (0..3).rev() {
                index[axis] += 1;
                if index[axis] < self.shape[axis] {
                    break;
                }
                index[axis] = 0;
            }
        }
    }

    /// Returns the elements of `input` at the row-major positions `range`: borrowed, or copied into `buffer`.
    pub fn read<'a>(&self, input: InputValues<'a>, range: Range<usize>, buffer: &'a mut [f32]) -> &'a [f32] {
        if self.shape[..3] == [1; 3] && self.run_stride() == 1 {
            return input.read(self.view.offset + range.start..self.view.offset + range.end, buffer);
        }
        let buffer = &mut buffer[..range.len()];
        self.for_each_run(range, |start, run| input.gather(start, self.run_stride(), &mut buffer[run]));
        buffer
    }
}

/// A tensor as `[outer, length, inner]`, where `length` covers some adjacent axes.
#[derive(Clone, Copy)]
pub struct AxisSplit {
    pub outer: usize,
    pub length: usize,
    pub inner: usize,
}

impl AxisSplit {
    pub fn new(shape: Shape, axes: Range<usize>) -> Self {
        Self {
            outer: shape[..axes.start].iter().product(),
            inner: shape[axes.end..].iter().product(),
            length: shape[axes].iter().product(),
        }
    }
}
