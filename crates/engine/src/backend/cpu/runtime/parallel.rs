//! Parallel loops, their partitioning, per-thread scratch memory, and output slices that several jobs write.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::Range;

use rayon::prelude::*;

/// Runs `job(0..count)` on the thread pool, in tasks of `min_length` to `max_length` indices. Every parallel loop goes
/// through this function: rayon's iterators would be compiled again for each closure and instruction set.
fn run_on_pool(count: usize, min_length: usize, max_length: usize, job: &(dyn Fn(usize) + Sync)) {
    (0..count).into_par_iter().with_min_len(min_length).with_max_len(max_length).for_each(job);
}

/// Runs `job(index)` for each index in `0..count` on the thread pool. Jobs are stolen singly, since their costs differ.
pub fn parallel_for(count: usize, job: impl Fn(usize) + Sync) {
    run_on_pool(count, 1, 1, &job);
}

/// Like [`parallel_for`], and returns the jobs' results in index order.
pub fn parallel_map<T: Send>(count: usize, job: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let mut results = Vec::from_iter((0..count).map(|_| None));
    let slots = DisjointSlice::new(&mut results);
    // SAFETY: each job has a distinct index.
    parallel_for(count, |index| unsafe { slots.slice_mut(index, 1) }[0] = Some(job(index)));
    results.into_iter().flatten().collect()
}

/// Calls `body(index, chunk)` in parallel for each chunk of `chunk_length` values. A thread takes at least `min_chunks`
/// at a time, and more while no other is idle.
pub fn parallel_chunks_mut<T: Send>(
    values: &mut [T],
    chunk_length: usize,
    min_chunks: usize,
    body: impl Fn(usize, &mut [T]) + Sync,
) {
    let chunks = Partition::new(values.len(), chunk_length);
    let values = DisjointSlice::new(values);
    run_on_pool(chunks.count(), min_chunks, usize::MAX, &|index| {
        let range = chunks.get(index);
        // SAFETY: chunks do not overlap.
        body(index, unsafe { values.slice_mut(range.start, range.len()) });
    });
}

/// Calls `body(range, chunks)` in parallel for ranges of `chunk_length` in `slices`, which must have equal lengths.
pub fn parallel_zip_mut<T: Send, const N: usize>(
    slices: [&mut [T]; N],
    chunk_length: usize,
    body: impl Fn(Range<usize>, [&mut [T]; N]) + Sync,
) {
    let chunks = Partition::new(slices[0].len(), chunk_length);
    let slices = slices.map(DisjointSlice::new);
    run_on_pool(chunks.count(), 1, usize::MAX, &|index| {
        let range = chunks.get(index);
        // SAFETY: chunks do not overlap.
        body(range.clone(), slices.each_ref().map(|slice| unsafe { slice.slice_mut(range.start, range.len()) }));
    });
}

/// Runs `first` and `second`, possibly in parallel.
pub fn parallel_join<T: Send>(first: &(dyn Fn() -> T + Sync), second: &(dyn Fn() -> T + Sync)) -> (T, T) {
    rayon::join(first, second)
}

/// Returns whether the calling thread is one of several in a pool, and has no queued job that the others could steal.
pub fn is_local_queue_empty() -> bool {
    rayon_core::current_thread_has_pending_tasks() == Some(false) && rayon::current_num_threads() > 1
}

/// Runs `local_job` on the calling thread, and `stealable_job` after it unless an idle thread steals that.
pub fn run_with_stealable_job(local_job: &mut dyn FnMut(), stealable_job: &(dyn Fn() + Sync)) {
    rayon::in_place_scope(|scope| {
        scope.spawn(|_| stealable_job());
        local_job();
    });
}

/// `0..length` divided into consecutive parts of `part_size`. The last part may be shorter.
#[derive(Clone, Copy)]
pub struct Partition {
    length: usize,
    part_size: usize,
}

impl Partition {
    pub fn new(length: usize, part_size: usize) -> Self {
        Self { length, part_size: part_size.max(1) }
    }

    /// Divides `length` into near-equal parts of at most about `max_size`, each a multiple of `granularity`, with
    /// enough parts to occupy every thread when each yields `jobs_per_part` jobs. The division depends on the thread
    /// count, so it must not affect the result.
    pub fn balanced(length: usize, max_size: usize, granularity: usize, jobs_per_part: usize) -> Self {
        let count_multiple = rayon::current_num_threads().div_ceil(jobs_per_part.max(1));
        Self::with_count_multiple(length, max_size, granularity, count_multiple)
    }

    /// Like [`balanced`](Self::balanced), with an even part count that is independent of the thread count. Use it where
    /// the division sets the order of a reduction.
    pub fn deterministic(length: usize, max_size: usize, granularity: usize) -> Self {
        Self::with_count_multiple(length, max_size, granularity, 2)
    }

    /// Divides `length` into the fewest near-equal parts of at most about `max_size`, each a multiple of `granularity`.
    pub fn near_equal(length: usize, max_size: usize, granularity: usize) -> Self {
        Self::with_count_multiple(length, max_size, granularity, 1)
    }

    fn with_count_multiple(length: usize, max_size: usize, granularity: usize, count_multiple: usize) -> Self {
        let count = length.div_ceil(max_size.max(1)).max(1).next_multiple_of(count_multiple);
        Self::new(length, length.div_ceil(count).next_multiple_of(granularity))
    }

    pub fn count(&self) -> usize {
        self.length.div_ceil(self.part_size)
    }

    pub fn get(&self, index: usize) -> Range<usize> {
        index * self.part_size..self.length.min((index + 1) * self.part_size)
    }

    pub fn iter(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.count()).map(move |index| self.get(index))
    }

    pub fn for_each_parallel(self, job: impl Fn(Range<usize>) + Sync) {
        parallel_for(self.count(), |index| job(self.get(index)));
    }
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct CacheLine([f32; 16]);

/// Calls `body` with two cache-line-aligned buffers of `lengths` words, whose contents are unspecified. The buffers are
/// thread-local, and so stay in that thread's cache.
pub fn with_scratch<R>(lengths: [usize; 2], body: impl FnOnce(&mut [f32], &mut [f32]) -> R) -> R {
    // A stack, because calls may nest.
    thread_local!(static SCRATCH: RefCell<Vec<Vec<CacheLine>>> = const { RefCell::new(Vec::new()) });
    let mut lines = SCRATCH.with_borrow_mut(Vec::pop).unwrap_or_default();
    let [first_lines, second_lines] = lengths.map(|length| length.div_ceil(16));
    lines.resize(lines.len().max(first_lines + second_lines), CacheLine([0.0; 16]));
    let (first, second) = bytemuck::cast_slice_mut(&mut lines).split_at_mut(16 * first_lines);
    let result = body(&mut first[..lengths[0]], &mut second[..lengths[1]]);
    SCRATCH.with_borrow_mut(|stack| stack.push(lines));
    result
}

/// A mutable slice of which different jobs write disjoint, possibly interleaved, ranges.
#[derive(Clone, Copy)]
pub struct DisjointSlice<'a, T> {
    start: *mut T,
    length: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: threads access the values only through `slice_mut`, whose callers guarantee disjoint ranges.
unsafe impl<T: Send> Sync for DisjointSlice<'_, T> {}

impl<'a, T> DisjointSlice<'a, T> {
    pub fn new(values: &'a mut [T]) -> Self {
        Self { start: values.as_mut_ptr(), length: values.len(), borrow: PhantomData }
    }

    /// Returns the address of element `offset` for prefetching. It may be out of bounds.
    pub fn get_pointer(&self, offset: usize) -> *const T {
        self.start.wrapping_add(offset)
    }

    /// Returns the values from `start` on, for a kernel that writes interleaved ranges through a raw pointer.
    pub fn get_tail(&self, start: usize) -> *mut [T] {
        assert!(start <= self.length);
        std::ptr::slice_from_raw_parts_mut(self.start.wrapping_add(start), self.length - start)
    }

    /// # Safety
    /// No other range that is in use may overlap `start..start + length`.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn slice_mut(&self, start: usize, length: usize) -> &mut [T] {
        assert!(start + length <= self.length);
        // SAFETY: the range is in bounds, and the caller guarantees exclusive access.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), length) }
    }
}
