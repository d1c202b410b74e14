//! What a device is, apart from its arithmetic: its name, its number types, its memory and its queue.

use crate::{DType, DeviceCommunicator, HostCommunicator, ImageInput, Result};

/// The number type in which a device multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum ComputeType {
    F32,
    Bf16,
    /// Tensors are f32, and large matrix products quantize their operands.
    Int16,
}

impl From<DType> for ComputeType {
    fn from(dtype: DType) -> Self {
        if dtype == DType::Bf16 { Self::Bf16 } else { Self::F32 }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct DeviceMemoryInfo {
    /// What this process has reserved for tensors.
    pub reserved_bytes: u64,
    /// What no process has reserved.
    pub free_bytes: u64,
}

pub trait Device: Send + Sync {
    fn name(&self) -> String;

    /// The activation dtype.
    fn dtype(&self) -> DType;

    fn compute_type(&self) -> ComputeType {
        self.dtype().into()
    }

    /// The GEMM's peak floating-point operations per second, measured for `duration`.
    fn measure_peak_flops(&self, _duration: std::time::Duration) -> Result<Option<f64>> {
        Ok(None)
    }

    /// Returns `None` if the device uses the host's memory.
    fn get_memory_info(&self) -> Result<Option<DeviceMemoryInfo>> {
        Ok(None)
    }

    /// Returns `None` if `host` should all-reduce the gradients.
    fn create_communicator(&self, _host: &dyn HostCommunicator) -> Result<Option<Box<dyn DeviceCommunicator + '_>>> {
        Ok(None)
    }

    /// Starts all queued kernels, without waiting for them.
    fn flush_queue(&self) -> Result<()> {
        Ok(())
    }

    /// Uploads `image` ahead of its step. Data loaders call this concurrently with the previous step.
    fn prefetch_image(&self, _image: &ImageInput) -> Result<()> {
        Ok(())
    }
}
