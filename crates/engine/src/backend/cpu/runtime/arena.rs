//! The allocator for host tensors. Every step requests the same sizes, so freed pages stay mapped and never fault
//! twice.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use memmap2::MmapMut;
use range_alloc::RangeAllocator;

use super::prefetch::CACHE_LINE_BYTES;
use crate::{Error, Result};

const CHUNK_BYTES: usize = 512 << 20;

struct Chunk {
    /// Owns the pages that `start` points into.
    _map: MmapMut,
    start: usize,
    is_temporary: bool,
    allocator: RangeAllocator<usize>,
}

static CHUNKS: Mutex<Vec<Chunk>> = Mutex::new(Vec::new());

fn lock_chunks() -> MutexGuard<'static, Vec<Chunk>> {
    CHUNKS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Bytes aligned to a cache line. They initially hold zeros or the contents of an earlier allocation.
pub struct Allocation {
    chunk_start: usize,
    range: Range<usize>,
    length: usize,
}

impl Allocation {
    pub fn new(bytes: usize) -> Result<Self> {
        Self::allocate(bytes, false)
    }

    /// Allocates a buffer that usually lives for one operation. Temporaries have their own chunks, so each reuses the
    /// addresses of the previous one, which are still in cache.
    pub fn new_temporary(bytes: usize) -> Result<Self> {
        Self::allocate(bytes, true)
    }

    fn allocate(bytes: usize, is_temporary: bool) -> Result<Self> {
        let reserved_bytes =
            bytes.max(1).checked_next_multiple_of(CACHE_LINE_BYTES).ok_or(Error::OutOfMemory { bytes })?;
        let try_allocate = |chunk: &mut Chunk| {
            Some(Self {
                chunk_start: chunk.start,
                range: chunk.allocator.allocate_range(reserved_bytes).ok()?,
                length: bytes,
            })
        };
        let mut chunks = lock_chunks();
        if let Some(allocation) =
            chunks.iter_mut().filter(|chunk| chunk.is_temporary == is_temporary).find_map(try_allocate)
        {
            return Ok(allocation);
        }
        // Any unused chunk is too small for this request, so unmap it before mapping a larger one.
        chunks.retain(|chunk| !chunk.allocator.is_empty() || chunk.is_temporary != is_temporary);
        let mut map = MmapMut::map_anon(reserved_bytes.max(CHUNK_BYTES)).map_err(|_| Error::OutOfMemory { bytes })?;
        // Huge pages reduce TLB misses. The call is only advisory, so its failure is ignored.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        let start = map.as_mut_ptr().expose_provenance();
        chunks.push(Chunk { start, is_temporary, allocator: RangeAllocator::new(0..map.len()), _map: map });
        chunks.last_mut().and_then(try_allocate).ok_or(Error::OutOfMemory { bytes })
    }

    fn as_raw_slice(&self) -> *mut [u8] {
        let start = std::ptr::with_exposed_provenance_mut(self.chunk_start + self.range.start);
        std::ptr::slice_from_raw_parts_mut(start, self.length)
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: this allocation owns the range, mapped pages are initialized, and a chunk in use is never unmapped.
        unsafe { &*self.as_raw_slice() }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and `&mut self` excludes every other borrow.
        unsafe { &mut *self.as_raw_slice() }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Some(chunk) = lock_chunks().iter_mut().find(|chunk| chunk.start == self.chunk_start) {
            chunk.allocator.free_range(self.range.clone());
        }
    }
}
