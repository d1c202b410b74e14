//! The CUDA kernels compile. This needs NVRTC, which is on PyPI, but no GPU.

use checkrail_engine::DType;
use checkrail_engine::cuda::{KernelBuild, compile_kernels};
use rayon::prelude::*;

#[test]
#[ignore = "needs NVRTC"]
fn kernels_compile_for_the_oldest_and_newest_compute_capabilities() {
    let targets = [(60, DType::F32), (75, DType::F32), (80, DType::Bf16), (120, DType::Bf16)];
    (targets.par_iter())
        .flat_map_iter(|&(compute_capability, dtype)| {
            [1, 8].map(|vector_width| KernelBuild { compute_capability, dtype, vector_width })
        })
        .for_each(|build| assert!(compile_kernels(build).unwrap().starts_with(b"\x7fELF"), "{build:?}"));
}

#[test]
#[ignore = "needs NVRTC"]
fn kernels_compile_to_ptx_for_a_gpu_that_is_newer_than_nvrtc() {
    let code = compile_kernels(KernelBuild { compute_capability: 990, dtype: DType::Bf16, vector_width: 8 }).unwrap();
    assert!(std::ffi::CStr::from_bytes_with_nul(&code).unwrap().to_str().unwrap().contains(".entry"));
}
