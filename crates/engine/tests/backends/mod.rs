//! The back ends under test: the CPU's variants or, with `CHECKRAIL_TEST_DEVICE=cuda`, the GPU in both dtypes.

use std::sync::{Arc, LazyLock};

use checkrail_engine::{Backend, DType, cpu, cuda};

pub static BACKENDS: LazyLock<Vec<Arc<dyn Backend>>> = LazyLock::new(|| {
    if !std::env::var("CHECKRAIL_TEST_DEVICE").is_ok_and(|device| device == "cuda") {
        return cpu::variants().into_iter().map(|variant| variant.backend).collect();
    }
    let cache_directory =
        std::env::var_os("CHECKRAIL_CACHE").map_or_else(std::env::temp_dir, Into::into).join("kernels");
    [None, Some(DType::F32)].map(|dtype| Arc::new(cuda::open(0, dtype, &cache_directory).unwrap()) as _).into()
});
