//! Compiles the kernels with NVRTC for the device's compute capability, and caches the result on disk.

use std::io::Write;
use std::path::Path;
use std::sync::LazyLock;

use xxhash_rust::xxh3::xxh3_128;

use super::nvrtc::Nvrtc;
use crate::{BinaryOp, DType, Result, UnaryOp};

macro_rules! include_kernels {
    ($($name:literal),*) => {
        concat!($("#line 1 \"", $name, ".cu\"\n", include_str!(concat!("ops/", $name, ".cu"))),*)
    };
}

/// A file may use the definitions of those before it.
const KERNEL_SOURCE: &str = include_kernels!(
    "common",
    "axpby",
    "pool",
    "resize",
    "channel_sums",
    "batch_norm",
    "conv",
    "roi",
    "top_k",
    "nms",
    "optimizer",
    "loss",
    "gated_layer_norm",
    "preprocess",
    "array",
    "elementwise",
    "shape",
    "reduce",
    "index",
    "softmax",
    "layer_norm",
    "tensor_core",
    "attention",
    "deformable_attention"
);

/// The kernels, after the tables of elementwise functions as the X macros `UNARY_OPS` and `BINARY_OPS`.
static SOURCE: LazyLock<String> = LazyLock::new(|| {
    let unary_rows = UnaryOp::ALL.iter().map(|&op| {
        let [function, derivative] = op.cuda_expressions();
        format!(" ROW({}, ({function}), ({derivative}))", op as usize)
    });
    let binary_rows = BinaryOp::ALL.iter().map(|&op| format!(" ROW({}, ({}))", op as usize, op.cuda_expression()));
    let unary_rows = String::from_iter(unary_rows);
    let binary_rows = String::from_iter(binary_rows);
    format!("#define UNARY_OPS(ROW){unary_rows}\n#define BINARY_OPS(ROW){binary_rows}\n{KERNEL_SOURCE}")
});

/// The compile-time parameters of the kernels.
#[derive(Clone, Copy, Debug)]
pub struct KernelBuild {
    /// 90 for compute capability 9.0.
    pub compute_capability: u32,
    /// The activation dtype.
    pub dtype: DType,
    /// The channels per thread: 1 or 8.
    pub vector_width: usize,
}

impl KernelBuild {
    fn nvrtc_options(self) -> [String; 4] {
        [
            format!("-DBF16={}", u8::from(self.dtype == DType::Bf16)),
            format!("-DVECTOR_WIDTH={}", self.vector_width),
            "-default-device".into(),
            "-std=c++17".into(),
        ]
    }

    /// Returns a cubin, or PTX if the GPU is newer than `nvrtc`.
    pub(super) fn compile(self, nvrtc: Nvrtc) -> Result<Vec<u8>> {
        nvrtc.compile(&SOURCE, nvrtc.select_target(self.compute_capability)?, &self.nvrtc_options())
    }

    /// A cache file is the code followed by its hash, so that a corrupt file never reaches the driver.
    pub(super) fn load_or_compile(self, nvrtc: Nvrtc, cache_directory: &Path) -> Result<Vec<u8>> {
        let key =
            format!("{:?} {} {:?} {}", nvrtc.query_version()?, self.compute_capability, self.nvrtc_options(), *SOURCE);
        let path = cache_directory.join(format!("{:032x}", xxh3_128(key.as_bytes())));
        let cached = std::fs::read(&path).unwrap_or_default();
        if let Some((code, _)) = cached.split_last_chunk().filter(|(code, hash)| xxh3_128(code).to_le_bytes() == **hash)
        {
            return Ok(code.into());
        }
        let code = self.compile(nvrtc)?;
        // A failure to write the cache only makes the next start slower.
        let _ = std::fs::create_dir_all(cache_directory).and_then(|()| {
            let mut file = tempfile::NamedTempFile::new_in(cache_directory)?;
            file.write_all(&[&code[..], &xxh3_128(&code).to_le_bytes()].concat())?;
            Ok(file.persist(&path)?)
        });
        Ok(code)
    }
}
