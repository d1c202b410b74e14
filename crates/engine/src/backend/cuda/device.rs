//! One GPU: its memory, its command queue, and copies to and from it. A device stays open until the process ends.

use std::any::Any;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use cudarc::driver::{result as driver, sys};

use super::ffi::{ErrorContext, Handle, lock_mutex};
use super::library_op::{LibraryOp, LibraryOpKey, LibraryOperands};
use super::memory_pool::MemoryPool;
use super::queue::{Command, Queue, Stream, create_stream, synchronize_stream};
use super::{cublas, cudnn};
use crate::tensor::DeviceBuffer;
use crate::{DeviceMemoryInfo, Error, Result};

const STAGING_BYTES: usize = 16 << 20;
const LOADER_STAGING_BYTES: usize = 4 << 20;
/// The plan cache is cleared when it reaches this size.
const MAX_CACHED_PLANS: usize = 16_384;

/// Page-locked host memory, which the GPU can copy to and from asynchronously. It is never freed.
struct PinnedBuffer(&'static mut [u8]);

impl PinnedBuffer {
    fn new(bytes: usize) -> Result<Self> {
        // SAFETY: the driver returns `bytes` of memory that nothing else refers to, and it is zeroed before any read.
        unsafe {
            let start = driver::malloc_host(bytes, 0).context("allocating pinned memory")?.cast::<u8>();
            start.write_bytes(0, bytes);
            Ok(Self(std::slice::from_raw_parts_mut(start, bytes)))
        }
    }

    fn address(&mut self, offset: usize) -> u64 {
        self.0[offset..].as_mut_ptr().expose_provenance() as u64
    }
}

/// Its arguments are `[target, source, bytes]`. Pinned memory and device memory share one address space.
struct MemcpyCommand;

impl Command for MemcpyCommand {
    unsafe fn issue(&self, words: &[u64], stream: Stream) -> Result<()> {
        // SAFETY: the caller guarantees that both ranges are valid.
        unsafe { sys::cuMemcpyAsync(words[0], words[1], words[2] as usize, stream.0) }
            .result()
            .context("copying memory")
    }
}

/// The state of the compute stream, which only one thread may use at a time.
pub struct StreamState {
    pub queue: Queue,
    cublas: cublas::Planner,
    cudnn: cudnn::Planner,
    /// `None` records that the library does not support an operation.
    plans: HashMap<LibraryOpKey, Option<Arc<dyn Command>>>,
    staging: PinnedBuffer,
    /// The first `staging_used_bytes` of `staging` belong to copies that may not have run yet.
    staging_used_bytes: usize,
    /// Buffers of the loader pool that queued commands read. They are dropped at the next synchronization.
    pub retained_buffers: Vec<Arc<dyn Any + Send + Sync>>,
}

pub struct CudaDevice {
    context: Handle<sys::CUctx_st>,
    stream_state: Mutex<StreamState>,
    memcpy: Arc<dyn Command>,
    pool: Mutex<MemoryPool>,
    is_pooled: bool,
    /// Data loaders have their own pool and stream, so they neither wait for the queue nor change its addresses.
    loader_pool: Mutex<MemoryPool>,
    loader_stream: Stream,
    loader_staging: Mutex<Vec<PinnedBuffer>>,
}

/// Device memory. It can be reused as soon as it is dropped, because the queue runs commands in order.
pub struct Buffer {
    pub(super) device: &'static CudaDevice,
    pool: &'static Mutex<MemoryPool>,
    range: Range<u64>,
}

impl Drop for Buffer {
    fn drop(&mut self) {
        lock_mutex(self.pool).free(self.range.clone());
    }
}

impl Buffer {
    pub(super) fn address(&self) -> u64 {
        self.range.start
    }
}

impl DeviceBuffer for Buffer {
    /// Synchronizes once for each run of buffers that are on one device.
    fn download_batch(&self, transfers: Vec<(&dyn DeviceBuffer, &mut [u8])>) -> Result<()> {
        let transfers = transfers.into_iter().map(|(buffer, bytes)| Ok((buffer.downcast::<Self>()?, bytes)));
        let mut transfers = transfers.collect::<Result<Vec<_>>>()?;
        let mut by_device = transfers.chunk_by_mut(|first, second| std::ptr::eq(first.0.device, second.0.device));
        by_device.try_for_each(|transfers| transfers[0].0.device.download(transfers))
    }
}

impl CudaDevice {
    /// Unless `is_pooled`, every buffer is a separate allocation, whose bounds a memory checker can see.
    pub fn open(device: sys::CUdevice, is_pooled: bool) -> Result<Self> {
        // SAFETY: the driver returned `device`, and its context is never released.
        let context = unsafe {
            let context = driver::primary_ctx::retain(device).context("retaining the primary context")?;
            driver::ctx::set_current(context).context("binding the context").map(|()| Handle(context))?
        };
        let queue = Queue::new()?;
        let stream_state = StreamState {
            staging: PinnedBuffer::new(STAGING_BYTES)?,
            staging_used_bytes: 0,
            cublas: cublas::Planner::new()?,
            cudnn: cudnn::Planner::new(queue.stream)?,
            queue,
            plans: HashMap::new(),
            retained_buffers: Vec::new(),
        };
        let create_pool = |chunk_bytes: u64| Mutex::new(MemoryPool::new(is_pooled.then_some(chunk_bytes)));
        Ok(Self {
            context,
            stream_state: stream_state.into(),
            memcpy: Arc::new(MemcpyCommand),
            pool: create_pool(128 << 20),
            is_pooled,
            loader_pool: create_pool(16 << 20),
            loader_stream: create_stream()?,
            loader_staging: Mutex::default(),
        })
    }

    /// Makes this device's context current on the calling thread.
    pub fn bind_context(&self) -> Result<()> {
        // SAFETY: the context is never released.
        unsafe { driver::ctx::set_current(self.context.0) }.context("binding the context")
    }

    pub fn stream_state(&self) -> Result<MutexGuard<'_, StreamState>> {
        self.bind_context().map(|()| lock_mutex(&self.stream_state))
    }

    pub fn get_memory_info(&self) -> Result<DeviceMemoryInfo> {
        let (free_bytes, _) =
            self.bind_context().and_then(|()| driver::mem_get_info().context("querying free memory"))?;
        Ok(DeviceMemoryInfo {
            reserved_bytes: lock_mutex(&self.pool).reserved_bytes() + lock_mutex(&self.loader_pool).reserved_bytes(),
            free_bytes: free_bytes as u64,
        })
    }

    /// Flushes the queue, and waits until every command has completed.
    pub fn synchronize(&self, state: &mut StreamState) -> Result<()> {
        state.queue.flush().and_then(|()| synchronize_stream(state.queue.stream))?;
        state.staging_used_bytes = 0;
        state.retained_buffers.clear();
        if self.is_pooled { Ok(()) } else { self.trim_pools(state) }
    }

    fn trim_pools(&self, state: &mut StreamState) -> Result<()> {
        state.queue.clear_graph_cache();
        [&self.pool, &self.loader_pool].into_iter().try_for_each(|pool| lock_mutex(pool).trim())
    }

    /// Returns the pools' unused chunks to the driver.
    pub fn release_unused(&self) -> Result<()> {
        let state = &mut *self.stream_state()?;
        self.synchronize(state).and_then(|()| self.trim_pools(state))
    }

    fn allocate_from(&'static self, pool: &'static Mutex<MemoryPool>, bytes: usize) -> Result<Buffer> {
        let attempt = || lock_mutex(pool).allocate(bytes, || self.bind_context());
        let range = match attempt()? {
            Some(range) => range,
            None => self.release_unused().and_then(|()| attempt())?.ok_or(Error::OutOfMemory { bytes })?,
        };
        Ok(Buffer { device: self, pool, range })
    }

    pub fn allocate(&'static self, bytes: usize) -> Result<Buffer> {
        self.allocate_from(&self.pool, bytes)
    }

    pub fn upload<T: bytemuck::NoUninit>(&'static self, values: &[T]) -> Result<Buffer> {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        let buffer = self.allocate(bytes.len())?;
        let mut state = self.stream_state()?;
        for (chunk, target) in bytes.chunks(STAGING_BYTES).zip((buffer.address()..).step_by(STAGING_BYTES)) {
            if state.staging_used_bytes + chunk.len() > STAGING_BYTES {
                self.synchronize(&mut state)?;
            }
            let offset = state.reserve_staging(chunk.len());
            state.staging.0[offset..][..chunk.len()].copy_from_slice(chunk);
            let words = [target, state.staging.address(offset), chunk.len() as u64];
            // SAFETY: both ranges have this length, and the staging range is not reused before the next
            // synchronization.
            unsafe { state.queue.push(self.memcpy.clone(), &words)? };
        }
        Ok(buffer)
    }

    fn download(&self, transfers: &mut [(&Buffer, &mut [u8])]) -> Result<()> {
        let mut state = self.stream_state()?;
        let mut pending = Vec::new();
        let drain_staging = |state: &mut StreamState, pending: &mut Vec<(usize, &mut [u8])>| {
            self.synchronize(state)?;
            pending
                .drain(..)
                .for_each(|(offset, chunk)| chunk.copy_from_slice(&state.staging.0[offset..][..chunk.len()]));
            Ok::<_, Error>(())
        };
        for (buffer, bytes) in transfers {
            for (chunk, source) in bytes.chunks_mut(STAGING_BYTES).zip((buffer.address()..).step_by(STAGING_BYTES)) {
                if state.staging_used_bytes + chunk.len() > STAGING_BYTES {
                    drain_staging(&mut state, &mut pending)?;
                }
                let offset = state.reserve_staging(chunk.len());
                let words = [state.staging.address(offset), source, chunk.len() as u64];
                // SAFETY: the staging range has this length, and is read only after the synchronization.
                unsafe { state.queue.push(self.memcpy.clone(), &words)? };
                pending.push((offset, chunk));
            }
        }
        drain_staging(&mut state, &mut pending)
    }

    /// Downloads the first `count` values of `buffer`.
    pub fn download_vec<T: bytemuck::Pod>(&self, buffer: &Buffer, count: usize) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); count];
        self.download(&mut [(buffer, bytemuck::cast_slice_mut(&mut values))]).map(|()| values)
    }

    /// Uploads the concatenation of `rows`, concurrently with the queue. A caller that enqueues a read of the result
    /// must add it to [`StreamState::retained_buffers`].
    pub fn upload_on_loader_stream(&'static self, rows: &[&[u8]]) -> Result<Buffer> {
        let buffer = self.allocate_from(&self.loader_pool, rows.iter().map(|row| row.len()).sum())?;
        self.bind_context()?;
        let idle_staging = lock_mutex(&self.loader_staging).pop();
        let mut staging = idle_staging.map_or_else(|| PinnedBuffer::new(LOADER_STAGING_BYTES), Ok)?;
        let mut target = buffer.address();
        let mut chunks = rows.iter().flat_map(|row| row.chunks(LOADER_STAGING_BYTES)).peekable();
        while chunks.peek().is_some() {
            let mut staged_bytes = 0;
            while let Some(chunk) = chunks.next_if(|chunk| staged_bytes + chunk.len() <= LOADER_STAGING_BYTES) {
                staging.0[staged_bytes..][..chunk.len()].copy_from_slice(chunk);
                staged_bytes += chunk.len();
            }
            // SAFETY: both ranges have this length, and the copy completes before `staging` is written again.
            unsafe { MemcpyCommand.issue(&[target, staging.address(0), staged_bytes as u64], self.loader_stream)? };
            synchronize_stream(self.loader_stream)?;
            target += staged_bytes as u64;
        }
        lock_mutex(&self.loader_staging).push(staging);
        Ok(buffer)
    }

    /// Enqueues a cuBLASLt or cuDNN operation. Returns `false` if the library does not support it.
    ///
    /// # Safety
    /// `operands` must point to tensors of the shapes and dtypes that `key` describes.
    pub unsafe fn enqueue_library_op(&'static self, key: LibraryOpKey, operands: LibraryOperands) -> Result<bool> {
        let mut state = self.stream_state()?;
        let plan = match state.plans.get(&key) {
            Some(plan) => plan.clone(),
            None => {
                if state.plans.len() >= MAX_CACHED_PLANS {
                    // A running operation may still need its plan.
                    self.synchronize(&mut state).map(|()| state.plans.clear())?;
                }
                let plan = match key.op {
                    LibraryOp::Gemm(shape) => state.cublas.create_plan(shape, key)?,
                    LibraryOp::Convolution(problem) => state.cudnn.create_plan(problem, key)?,
                };
                state.plans.entry(key).or_insert(plan).clone()
            }
        };
        drop(state);
        let Some(plan) = plan else { return Ok(false) };
        let workspace = self.allocate(plan.workspace_bytes())?;
        let LibraryOperands { lhs, rhs, residual, bias, output } = operands;
        let words = [lhs, rhs, residual, bias, output, workspace.address()];
        // SAFETY: the caller guarantees the operands, and the workspace has the size that the plan requires.
        unsafe { self.stream_state()?.queue.push(plan, &words).map(|()| true) }
    }
}

impl StreamState {
    /// Reserves `bytes` of `staging` and returns their offset. The caller has checked that they fit.
    fn reserve_staging(&mut self, bytes: usize) -> usize {
        let offset = self.staging_used_bytes;
        self.staging_used_bytes += bytes.next_multiple_of(4096);
        offset
    }
}
