//! Memory and threads: what every kernel needs besides arithmetic.

mod arena;
mod parallel;
mod prefetch;
mod rows;

pub use arena::Allocation;
pub use parallel::{
    DisjointSlice, Partition, is_local_queue_empty, parallel_chunks_mut, parallel_for, parallel_join, parallel_map,
    parallel_zip_mut, run_with_stealable_job, with_scratch,
};
pub use prefetch::{CACHE_LINE_BYTES, PrefetchRegion, Prefetcher, prefetch, prefetch_later_row, prefetch_range};
pub use rows::{build_by_rows, partition_rows, row_blocks};
