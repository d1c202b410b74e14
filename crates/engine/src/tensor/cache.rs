//! Values that are computed from a tensor and cached on its storage until it changes: packed weights, folded batch
//! norms and channel sums.

use std::any::Any;
use std::sync::{Arc, MutexGuard, PoisonError};

use super::Tensor;
use crate::Result;

pub(super) struct CacheEntry {
    key: &'static str,
    /// The tensor's last axis. A reshaped tensor shares the storage, but not the per-channel results.
    channels: usize,
    /// The versions of the other tensors that `value` was computed from.
    versions: Vec<u64>,
    value: Arc<dyn Any + Send + Sync>,
}

impl Tensor {
    /// Returns the value cached under `key`, unless this tensor or one of `dependencies` has changed since. Otherwise
    /// calls `compute`, and caches its result.
    pub(crate) fn get_or_compute_cached<T: Any + Send + Sync>(
        &self,
        key: &'static str,
        dependencies: &[&Tensor],
        compute: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        // No lock is held here: `compute` runs on the thread pool, whose other jobs may read this tensor's cache.
        self.get_cached(key, dependencies).map_or_else(|| Ok(self.insert_cached(key, dependencies, compute()?)), Ok)
    }

    pub(crate) fn get_cached<T: Any + Send + Sync>(
        &self,
        key: &'static str,
        dependencies: &[&Tensor],
    ) -> Option<Arc<T>> {
        let versions = collect_versions(dependencies);
        (self.lock_cache().iter())
            .filter(|entry| entry.key == key && entry.channels == self.channels() && entry.versions == versions)
            .find_map(|entry| entry.value.clone().downcast().ok())
    }

    pub(crate) fn insert_cached<T: Any + Send + Sync>(
        &self,
        key: &'static str,
        dependencies: &[&Tensor],
        value: T,
    ) -> Arc<T> {
        let value = Arc::new(value);
        let versions = collect_versions(dependencies);
        let mut entries = self.lock_cache();
        entries.retain(|entry| entry.key != key);
        entries.push(CacheEntry { key, channels: self.channels(), versions, value: value.clone() });
        value
    }

    fn lock_cache(&self) -> MutexGuard<'_, Vec<CacheEntry>> {
        self.storage.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn collect_versions(tensors: &[&Tensor]) -> Vec<u64> {
    tensors.iter().map(|tensor| tensor.storage.version).collect()
}
