//! Helpers for calling NVIDIA's C libraries.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::{Error, Result};

/// A pointer to an object that one of NVIDIA's libraries owns.
pub struct Handle<T>(pub *mut T);

// SAFETY: no handle is tied to a thread. Those that are not thread-safe are behind the mutex of a `StreamState`.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Copy for Handle<T> {}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

/// Converts a device address to a C pointer, which the host must not dereference.
pub fn to_pointer(address: u64) -> *mut std::ffi::c_void {
    std::ptr::without_provenance_mut(address as usize)
}

pub trait ErrorContext<T> {
    /// Converts a library's error to an [`Error::Gpu`] that ends with "while `action`".
    fn context(self, action: &str) -> Result<T>;
}

impl<T, E: std::fmt::Debug> ErrorContext<T> for std::result::Result<T, E> {
    fn context(self, action: &str) -> Result<T> {
        self.map_err(|cause| Error::Gpu(format!("{cause:?} while {action}")))
    }
}

/// Locks `mutex`, even if it is poisoned.
pub fn lock_mutex<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
