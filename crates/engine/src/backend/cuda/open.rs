//! Opens a GPU, or reports why it cannot be opened.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Mutex;

use checkrail_findings::{Code, Finding, Result};
use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::{result as driver, sys};

use super::compatibility::{GpuSystem, Library, LibraryVersion, MAX_CUDA_MAJOR, MIN_CUDA_MAJOR};
use super::compile::KernelBuild;
use super::device::CudaDevice;
use super::ffi::{ErrorContext, lock_mutex};
use super::launch::{Cuda, Module};
use super::libraries::{self, DRIVER_FILE_NAME};
use super::nvrtc::Nvrtc;
use crate::DType;

/// The first compute capability with bf16 arithmetic.
const AMPERE: u32 = 80;

fn no_device_error(message: impl ToString, hint: &str) -> Finding {
    Finding::error(Code::NoDevice, message.to_string()).hint(hint)
}

struct DriverInfo {
    device_count: usize,
    /// The latest major version of CUDA that the driver supports.
    cuda_major: u32,
}

fn query_driver() -> Result<DriverInfo> {
    if !libraries::has_driver() {
        let hint = "install the driver, so that `nvidia-smi` lists the GPU; a container needs `--gpus all`";
        return Err(no_device_error(format!("there is no NVIDIA driver ({DRIVER_FILE_NAME})"), hint));
    }
    let mut version = 0;
    // SAFETY: the call only writes `version`.
    unsafe { sys::cuDriverGetVersion(&mut version) };
    let cuda_major = version as u32 / 1000;
    if cuda_major < MIN_CUDA_MAJOR {
        let message = format!("the NVIDIA driver is older than CUDA 12: it supports CUDA {cuda_major}");
        return Err(no_device_error(message, "install driver 525 or later"));
    }
    let device_count = driver::init().and_then(|()| driver::device::get_count()).map_err(|cause| {
        no_device_error(
            format!("the NVIDIA driver finds no GPU: {:?}", cause.0),
            "check the output of `nvidia-smi`, and CUDA_VISIBLE_DEVICES",
        )
    })?;
    Ok(DriverInfo { device_count: device_count as usize, cuda_major })
}

/// The number of visible GPUs, or 0 if there is no usable driver.
pub fn device_count() -> usize {
    query_driver().map_or(0, |driver| driver.device_count)
}

/// Compiles the kernels to a cubin, or to PTX for a GPU that is newer than NVRTC. This needs NVRTC, but no GPU.
pub fn compile_kernels(build: KernelBuild) -> Result<Vec<u8>> {
    let system = GpuSystem { driver_cuda_major: MAX_CUDA_MAJOR, compute_capability: build.compute_capability };
    let [nvrtc] = libraries::load_all([Library::Nvrtc], system)?;
    Ok(build.compile(Nvrtc(nvrtc))?)
}

/// Loads the libraries that every run on a GPU needs, and checks their versions.
fn load_libraries(system: GpuSystem) -> Result<Nvrtc> {
    let [nvrtc, _, _] = libraries::load_all([Library::Nvrtc, Library::CublasLt, Library::Cudnn], system)?;
    let nvrtc = Nvrtc(nvrtc);
    let version = nvrtc.query_version()?;
    let [cublas, cudnn] = libraries::query_math_library_versions();
    system.check_versions(&[
        LibraryVersion { library: Library::Nvrtc, version, cuda_major: version[0] },
        cublas,
        cudnn,
    ])?;
    Ok(nvrtc)
}

/// Returns the process's one [`CudaDevice`] for `ordinal`.
fn get_or_open_device(ordinal: usize, handle: sys::CUdevice) -> crate::Result<&'static CudaDevice> {
    static DEVICES: Mutex<BTreeMap<usize, &'static CudaDevice>> = Mutex::new(BTreeMap::new());
    let mut devices = lock_mutex(&DEVICES);
    if let Some(&device) = devices.get(&ordinal) {
        return Ok(device);
    }
    let device = CudaDevice::open(handle, std::env::var_os("CHECKRAIL_CUDA_UNPOOLED").is_none())?;
    Ok(devices.entry(ordinal).or_insert(Box::leak(Box::new(device))))
}

/// Opens GPU `ordinal` with the activation dtype `dtype`, or else with the fastest that it supports. Compiled kernels
/// are cached in `cache_directory`.
pub fn open(ordinal: usize, dtype: Option<DType>, cache_directory: &Path) -> Result<Cuda> {
    let DriverInfo { device_count, cuda_major } = query_driver()?;
    if ordinal >= device_count {
        let message = format!("there is no GPU number {ordinal}: the driver finds {device_count}");
        return Err(no_device_error(message, "GPUs are numbered from 0"));
    }
    let handle = driver::device::get(ordinal as i32).context("getting the device")?;
    // SAFETY: the driver returned `handle`.
    let get_attribute = |name| unsafe { driver::device::get_attribute(handle, name) }.context("querying the device");
    let major = get_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = get_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    let compute_capability = (10 * major + minor) as u32;
    let device_name = driver::device::get_name(handle).context("querying the device")?;
    let dtype = dtype.unwrap_or(if compute_capability >= AMPERE { DType::Bf16 } else { DType::F32 });
    if dtype == DType::Bf16 && compute_capability < AMPERE {
        let message = format!("bf16 needs compute capability 8.0, and the {device_name} has {major}.{minor}");
        return Err(no_device_error(message, "omit --precision to use f32"));
    }
    let system = GpuSystem { driver_cuda_major: cuda_major, compute_capability };
    let nvrtc = load_libraries(system)?;
    let get_code = |vector_width: usize| {
        KernelBuild { compute_capability, dtype, vector_width }.load_or_compile(nvrtc, cache_directory)
    };
    let (device, (scalar_code, vector_code)) =
        rayon::join(|| get_or_open_device(ordinal, handle), || rayon::join(|| get_code(1), || get_code(8)));
    let device = device?;
    device.bind_context()?;
    Ok(Cuda {
        device,
        system,
        dtype,
        scalar_module: Module::load(&scalar_code?)?,
        vector_module: Module::load(&vector_code?)?,
        name: format!("cuda:{ordinal} ({device_name}, {dtype})"),
    })
}
