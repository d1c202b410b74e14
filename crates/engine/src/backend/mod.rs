//! The interface of a back end and its implementations. A back end implements [`Device`](crate::Device) and
//! [`Kernels`](crate::Kernels), and overrides as much of [`Backend`](crate::Backend) as it needs for speed.
//!
//! Activations and their gradients have the device's [`dtype`](crate::Device::dtype), unless a model casts them. Parameters,
//! their gradients and all accumulators are f32. No result depends on the number of threads. A device may queue its
//! kernels; the host waits when it reads a tensor.

#[allow(unsafe_code)]
pub mod cpu;
#[allow(unsafe_code)]
pub mod cuda;
pub mod device;
pub mod epilogue;
pub mod fused;
pub mod kernels;
pub mod reference;
