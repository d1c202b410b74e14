//! The memory that is available to a run.

mod cgroup;

use std::path::Path;

use checkrail_engine::Backend;
use checkrail_findings::Result;

/// Returns the bytes of host memory that this process can still allocate, within the limits of its cgroups.
pub fn read_available_memory() -> u64 {
    // If the system reports nothing, no plan is refused.
    let system_bytes = sysinfo::System::new().map_or(u64::MAX, |mut system| {
        system.refresh_memory();
        system.available_memory()
    });
    cgroup::read_available_bytes(Path::new("/proc/self")).unwrap_or(u64::MAX).min(system_bytes)
}

pub(crate) fn to_gibibytes(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 30)
}

/// The device memory that one rank of a run may use.
#[derive(Clone, Copy)]
pub struct MemoryBudget {
    pub bytes: u64,
    pub is_gpu: bool,
    /// The number of ranks, among which each batch is divided.
    pub world_size: usize,
    /// The number of processes that share this machine's host memory.
    pub local_world_size: usize,
}

impl MemoryBudget {
    pub fn measure(backend: &dyn Backend, world_size: usize, local_world_size: usize) -> Result<Self> {
        let gpu_memory = backend.get_memory_info()?;
        let bytes = match gpu_memory {
            Some(memory) => memory.free_bytes + memory.reserved_bytes,
            None => read_available_memory() / local_world_size as u64,
        };
        Ok(Self { bytes, is_gpu: gpu_memory.is_some(), world_size, local_world_size })
    }

    /// Returns the size of the largest shard of a batch of `batch_size` samples.
    pub fn get_per_rank_batch_size(self, batch_size: usize) -> usize {
        batch_size.div_ceil(self.world_size)
    }

    /// Returns a predicate for a message, such as "needs about 8.0 GiB of ...", if `required_bytes` exceed the budget.
    pub(crate) fn describe_shortfall(self, required_bytes: u64) -> Option<String> {
        (required_bytes > self.bytes).then(|| {
            let memory_kind = if self.is_gpu { "GPU memory" } else { "memory" };
            let required = to_gibibytes(required_bytes);
            format!("needs about {required:.1} GiB of {memory_kind}, and {:.1} GiB are free", to_gibibytes(self.bytes))
        })
    }
}
