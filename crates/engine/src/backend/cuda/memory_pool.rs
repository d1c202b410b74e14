//! A caching allocator for device memory. The same sequence of requests gets the same addresses, which graph replay
//! needs.

use std::ops::Range;

use cudarc::driver::result as driver;
use range_alloc::RangeAllocator;

use super::ffi::ErrorContext;
use crate::Result;

/// The alignment that cuBLASLt assumes.
const ALIGNMENT: u64 = 256;

pub struct MemoryPool {
    chunks: Vec<RangeAllocator<u64>>,
    /// The minimum size of a driver allocation. With `None`, every buffer is a separate allocation.
    chunk_bytes: Option<u64>,
}

impl MemoryPool {
    pub fn new(chunk_bytes: Option<u64>) -> Self {
        Self { chunks: Vec::new(), chunk_bytes }
    }

    pub fn reserved_bytes(&self) -> u64 {
        self.chunks.iter().map(|chunk| chunk.initial_range().end - chunk.initial_range().start).sum()
    }

    /// Returns `None` if the device is out of memory. `bind_context` is called before any driver call.
    pub fn allocate(&mut self, bytes: usize, bind_context: impl FnOnce() -> Result<()>) -> Result<Option<Range<u64>>> {
        let alignment = self.chunk_bytes.map_or(1, |_| ALIGNMENT);
        let Some(bytes) = (bytes.max(1) as u64).checked_next_multiple_of(alignment) else { return Ok(None) };
        let mut reusable_chunks = self.chunks.iter_mut().filter(|_| self.chunk_bytes.is_some());
        if let Some(range) = reusable_chunks.find_map(|chunk| chunk.allocate_range(bytes).ok()) {
            return Ok(Some(range));
        }
        bind_context()?;
        let chunk_size = bytes.max(self.chunk_bytes.unwrap_or(0));
        // SAFETY: the memory is uninitialized, and the host never reads it directly.
        let start = match unsafe { driver::malloc_sync(chunk_size as usize) } {
            Err(driver::DriverError(cudarc::driver::sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => return Ok(None),
            start => start.context("allocating memory")?,
        };
        self.chunks.push(RangeAllocator::new(start..start + chunk_size));
        Ok(self.chunks.last_mut().and_then(|chunk| chunk.allocate_range(bytes).ok()))
    }

    pub fn free(&mut self, range: Range<u64>) {
        if let Some(chunk) = self.chunks.iter_mut().find(|chunk| chunk.initial_range().contains(&range.start)) {
            chunk.free_range(range);
        }
    }

    /// Returns unused chunks to the driver. The device must be idle, with an empty queue.
    pub fn trim(&mut self) -> Result<()> {
        let mut unused = self.chunks.extract_if(.., |chunk| chunk.is_empty());
        // SAFETY: the chunk contains no buffer, and no queued command can access it.
        unused.try_for_each(|chunk| unsafe { driver::free_sync(chunk.initial_range().start) }.context("freeing memory"))
    }
}
