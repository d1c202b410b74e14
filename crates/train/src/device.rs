//! Selecting the device, the precision and the thread pool.

use std::sync::{Arc, Mutex, PoisonError};

use checkrail_config::{SettingGroup, bad_setting, ensure_setting, settings};
use checkrail_engine::Device as _;
use checkrail_engine::{Backend, ComputeType, DType, cpu, cuda};
use checkrail_findings::{Code, Finding, Result, get_cache_directory};
use rayon::{ThreadPool, ThreadPoolBuilder};
use serde::{Deserialize, Serialize};

const MAX_DEVICE_COUNT: usize = 64;
const THREAD_STACK_BYTES: usize = 16 << 20;

/// The number format of matrix multiplications. Weights are always f32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// The fastest that the device supports.
    #[default]
    Auto,
    F32,
    Bf16,
    Int16,
}

settings! {
    /// The settings that select a back end.
    #[derive(Clone, Debug, Serialize, Deserialize)]
    pub struct Device {
        /// `auto`, `cpu`, `cuda`, `cuda:N`, or a list such as `cuda:0,1`.
        #[setting(mutable_on_resume)]
        pub device: String = "auto".into(),
        /// The number format of matrix multiplications.
        #[setting(mutable_on_resume)]
        pub precision: Precision = Precision::Auto,
        /// Restricts the CPU to one instruction set: `avx512`, `avx2`, `neon` or `scalar`.
        #[setting(mutable_on_resume)]
        #[serde(rename = "instructions")]
        pub instruction_set: Option<String> = None,
        /// The number of CPU threads; by default one for each core.
        #[setting(range = 1..=1024, mutable_on_resume)]
        pub threads: Option<usize> = None,
    }
}

impl Precision {
    fn allows(self, compute_type: ComputeType) -> bool {
        matches!(
            (self, compute_type),
            (Self::Auto, _)
                | (Self::F32, ComputeType::F32)
                | (Self::Bf16, ComputeType::Bf16)
                | (Self::Int16, ComputeType::Int16)
        )
    }

    /// Returns the activation dtype to request from a GPU, or `None` for its fastest.
    fn to_gpu_dtype(self) -> Result<Option<DType>> {
        match self {
            Self::Auto => Ok(None),
            Self::F32 => Ok(Some(DType::F32)),
            Self::Bf16 => Ok(Some(DType::Bf16)),
            Self::Int16 => Err(self.unsupported_error()),
        }
    }

    fn unsupported_error(self) -> Finding {
        let message = match self {
            Self::Int16 => "int16 needs a CPU with AVX-512 VNNI, or with AVX2 from Zen 3 or Alder Lake on",
            _ => "bf16 needs a GPU, or a CPU with AVX-512 BF16",
        };
        Finding::error(Code::NoDevice, message).hint("omit --precision")
    }
}

struct GpuCacheEntry {
    ordinal: usize,
    precision: Precision,
    result: Result<Arc<dyn Backend>>,
}

/// Opens GPU number `ordinal`, and verifies its results against the CPU's. The result is cached for the process.
fn open_gpu(ordinal: usize, precision: Precision) -> Result<Arc<dyn Backend>> {
    static CACHE: Mutex<Vec<GpuCacheEntry>> = Mutex::new(Vec::new());
    let mut cache = CACHE.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(entry) = cache.iter().find(|entry| entry.ordinal == ordinal && entry.precision == precision) {
        return entry.result.clone();
    }
    let kernel_directory = get_cache_directory().join("kernels");
    let result = cuda::open(ordinal, precision.to_gpu_dtype()?, &kernel_directory).and_then(|gpu| {
        if gpu.matches_reference(&*Device { precision: Precision::F32, ..Device::default() }.open_cpu()?)? {
            return Ok(Arc::new(gpu) as Arc<dyn Backend>);
        }
        let finding =
            Finding::error(Code::NoDevice, format!("{} computes results that differ from the CPU's", gpu.name()));
        Err(finding.hint("update the NVIDIA driver, cuDNN and cuBLAS, or give --device cpu"))
    });
    cache.push(GpuCacheEntry { ordinal, precision, result: result.clone() });
    result
}

struct BackendSelection {
    backend: Arc<dyn Backend>,
    /// Why this back end was selected, for the user.
    reason: String,
}

struct IdlePool {
    /// A pool's threads do not survive a fork, so only the process that created it may reuse it.
    process_id: u32,
    /// 0 for one thread on each core.
    thread_count: usize,
    pool: ThreadPool,
}

impl Device {
    /// Returns one `Device` for each entry of a list such as `cuda:0,1`. By default the cores are divided among them.
    pub fn split_device_list(&self) -> Result<Vec<Self>> {
        let (prefix, list) = self.device.strip_prefix("cuda:").map_or(("", &*self.device), |list| ("cuda:", list));
        let names: Vec<String> =
            list.split(',').map(|entry| format!("{prefix}{}", entry.trim().trim_start_matches(prefix))).collect();
        let is_valid_entry =
            |(index, name): (usize, &String)| name == "cpu" || (!prefix.is_empty() && !names[..index].contains(name));
        ensure_setting(
            names.len() == 1 || (names.len() <= MAX_DEVICE_COUNT && names.iter().enumerate().all(is_valid_entry)),
            "device",
            format!("must list distinct GPUs, as in cuda:0,1, got `{}`", self.device),
        )?;
        let core_count = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = self.threads.or((names.len() > 1).then(|| core_count.div_ceil(names.len())));
        Ok(names.into_iter().map(|device| Self { device, threads, ..self.clone() }).collect())
    }

    /// Assigns the machine's GPUs round-robin by `local_rank`, unless `device` is the CPU or names a GPU.
    pub fn for_local_rank(self, local_rank: usize) -> Self {
        let assigned = Self { device: format!("cuda:{}", local_rank % cuda::device_count().max(1)), ..self.clone() };
        if self.device == "cuda" || (self.may_select_gpu() && assigned.open_backend().is_ok()) {
            assigned
        } else {
            self
        }
    }

    pub(crate) fn may_select_gpu(&self) -> bool {
        self.device == "auto" && self.instruction_set.is_none() && self.precision != Precision::Int16
    }

    /// Opens the back end. For a list of devices, it opens all of them and returns the first.
    pub fn open_backend(&self) -> Result<Arc<dyn Backend>> {
        self.select_backend().map(|selection| selection.backend)
    }

    /// Returns the line of a plan that names the back end and the reason for selecting it.
    pub fn describe(&self) -> Result<String> {
        self.select_backend()
            .map(|BackendSelection { backend, reason }| format!("device  {}: {reason}", backend.name()))
    }

    fn select_backend(&self) -> Result<BackendSelection> {
        if let [first, others @ ..] = &self.split_device_list()?[..]
            && !others.is_empty()
        {
            others.iter().try_for_each(|other| other.open_backend().map(drop))?;
            let reason = format!("the first of {}", 1 + others.len());
            return Ok(BackendSelection { backend: first.open_backend()?, reason });
        }
        let as_requested = |backend| BackendSelection { backend, reason: "as requested".into() };
        match (&*self.device, self.device.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok())) {
            (_, Some(ordinal)) => open_gpu(ordinal, self.precision).map(as_requested),
            ("cuda", _) => open_gpu(0, self.precision).map(as_requested),
            _ if self.may_select_gpu() => self.select_gpu_or_cpu(),
            ("auto" | "cpu", _) => self.open_cpu().map(as_requested),
            _ => Err(bad_setting(
                "device",
                format!("must be auto, cpu, cuda, or cuda:N for GPU number N, got `{}`", self.device),
            )),
        }
    }

    fn select_gpu_or_cpu(&self) -> Result<BackendSelection> {
        let reason = match open_gpu(0, self.precision) {
            Ok(backend) => return Ok(BackendSelection { backend, reason: "its results agree with the CPU's".into() }),
            Err(cause) if cuda::device_count() > 0 => format!("the GPU is not used: {}; {}", cause.message, cause.hint),
            Err(cause) => cause.message,
        };
        Ok(BackendSelection { backend: self.open_cpu()?, reason })
    }

    fn open_cpu(&self) -> Result<Arc<dyn Backend>> {
        let mut variants = cpu::variants();
        if let Some(requested) = &self.instruction_set {
            let mut available: Vec<_> = variants.iter().map(|variant| variant.instructions).collect();
            available.dedup();
            variants.retain(|variant| variant.instructions == requested);
            ensure_setting(
                !variants.is_empty(),
                "instructions",
                format!("must be one of this CPU's instruction sets ({}), got `{requested}`", available.join(", ")),
            )?;
        }
        variants
            .into_iter()
            .map(|variant| variant.backend)
            .find(|backend| self.precision.allows(backend.compute_type()))
            .ok_or_else(|| self.precision.unsupported_error())
    }

    /// Calls `operation` in a pool of `threads` threads, which all parallel work inside it uses.
    pub fn run_in_thread_pool<T: Send>(&self, operation: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        // Starting threads costs as much as a small prediction, so idle pools are reused.
        static IDLE_POOLS: Mutex<Vec<IdlePool>> = Mutex::new(Vec::new());
        let lock_idle_pools = || IDLE_POOLS.lock().unwrap_or_else(PoisonError::into_inner);
        self.check_ranges()?;
        let process_id = std::process::id();
        let thread_count = self.threads.unwrap_or(0);
        let is_reusable = |idle: &mut IdlePool| idle.process_id == process_id && idle.thread_count == thread_count;
        let reused = lock_idle_pools().extract_if(.., is_reusable).next();
        let pool = match reused {
            Some(idle) => idle.pool,
            None => ThreadPoolBuilder::new()
                .num_threads(thread_count)
                .stack_size(THREAD_STACK_BYTES)
                .build()
                .map_err(|cause| bad_setting("threads", cause))?,
        };
        let result = pool.install(operation);
        lock_idle_pools().push(IdlePool { process_id, thread_count, pool });
        result
    }
}
