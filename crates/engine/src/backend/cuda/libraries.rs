//! Finds and loads NVIDIA's libraries. cudarc opens each by file name alone and panics if it is missing, so each is
//! loaded here first.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use checkrail_findings::{Code, Finding, Result};
use cudarc::{cublaslt, cudnn};

use super::compatibility::{GpuSystem, Library, LibraryVersion, MIN_CUDA_MAJOR, PYTHON_COMMAND};

pub const DRIVER_FILE_NAME: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
/// The directories with shared libraries, under the root of a toolkit or of a wheel's package.
const LIBRARY_SUBDIRECTORIES: &[&str] =
    if cfg!(windows) { &["bin", r"bin\x86_64", r"bin\x64", r"Library\bin"] } else { &["lib64", "lib"] };

/// `sys.path` of the active Python environment.
static PYTHON_PATHS: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    let python = std::env::var_os("CHECKRAIL_PYTHON").unwrap_or(PYTHON_COMMAND.into());
    let mut command = Command::new(python);
    let output = command.args(["-X", "utf8", "-c", "import sys; print(*sys.path, sep='\\n')"]).output();
    let stdout = output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default();
    // `sys.path` includes the working directory, which holds a user's data, from which no code may be loaded.
    stdout.lines().map(PathBuf::from).filter(|path| path.is_absolute()).collect()
});

/// A shared library that stays loaded for the rest of the process.
pub type LoadedLibrary = &'static libloading::Library;

#[cfg(not(windows))]
fn open_library(path: &Path) -> Option<libloading::Library> {
    // SAFETY: loading runs the library's initializers. It is one of NVIDIA's, from one of the user's install
    // directories.
    unsafe { libloading::Library::new(path) }.ok()
}

#[cfg(windows)]
fn open_library(path: &Path) -> Option<libloading::Library> {
    use libloading::os::windows::{LOAD_WITH_ALTERED_SEARCH_PATH, Library};

    #[link(name = "kernel32")]
    unsafe extern "system" {
        fn SetDllDirectoryW(path: *const u16) -> i32;
    }
    // The flag finds a library's dependencies in its own directory, and is valid only with an absolute path.
    let flags = if path.is_absolute() { LOAD_WITH_ALTERED_SEARCH_PATH } else { 0 };
    // SAFETY: the argument is an empty C string, which removes the working directory, and so a user's data, from the
    // search path. Loading runs the library's initializers. It is one of NVIDIA's, from one of the user's install
    // directories.
    unsafe {
        SetDllDirectoryW([0].as_ptr());
        Library::load_with_flags(path, flags).ok().map(Into::into)
    }
}

fn try_load(path: &Path) -> Option<LoadedLibrary> {
    Some(Box::leak(Box::new(open_library(path)?)))
}

pub fn has_driver() -> bool {
    try_load(Path::new(DRIVER_FILE_NAME)).is_some()
}

impl Library {
    fn get_file_name(self, cuda_major: u32) -> String {
        match (self, cfg!(windows)) {
            (Self::Nvrtc, false) => format!("libnvrtc.so.{cuda_major}"),
            (Self::Nvrtc, true) => format!("nvrtc64_{cuda_major}0_0.dll"),
            (Self::CublasLt, false) => format!("libcublasLt.so.{cuda_major}"),
            (Self::CublasLt, true) => format!("cublasLt64_{cuda_major}.dll"),
            (Self::Cudnn, false) => "libcudnn.so.9".into(),
            (Self::Cudnn, true) => "cudnn64_9.dll".into(),
            (Self::Nccl, _) => "libnccl.so.2".into(),
        }
    }

    /// Returns its directory under `nvidia/` in a wheel. CUDA 13's own wheels share `cu13` instead.
    fn get_wheel_directory(self) -> &'static str {
        match self {
            Self::Nvrtc => "cuda_nvrtc",
            Self::CublasLt => "cublas",
            Self::Cudnn => "cudnn",
            Self::Nccl => "nccl",
        }
    }

    /// Loads the libraries in `directory` that this one opens by name, without searching its own directory.
    fn load_companions(self, directory: &Path) {
        let prefix = match (self, cfg!(windows)) {
            (Self::Nvrtc, false) => "libnvrtc-builtins.so",
            (Self::Nvrtc, true) => "nvrtc-builtins64_",
            (Self::Cudnn, true) => "cudnn_",
            _ => return,
        };
        for entry in directory.read_dir().into_iter().flatten().flatten() {
            if entry.file_name().to_string_lossy().starts_with(prefix) {
                try_load(&entry.path());
            }
        }
    }

    /// Searches Python's packages, the system's paths and then the CUDA toolkit's directories. The packages are first
    /// so that the install command in a hint takes effect.
    fn try_load_version(self, cuda_major: u32) -> Option<LoadedLibrary> {
        let file_name = self.get_file_name(cuda_major);
        let try_root = |root: PathBuf| {
            (LIBRARY_SUBDIRECTORIES.iter().map(|name| root.join(name)))
                .filter(|directory| directory.is_absolute() && directory.join(&file_name).exists())
                .find_map(|directory| {
                    self.load_companions(&directory);
                    try_load(&directory.join(&file_name))
                })
        };
        let mut wheel_roots = PYTHON_PATHS.iter().flat_map(|packages| {
            [&format!("cu{cuda_major}"), self.get_wheel_directory()].map(|name| packages.join("nvidia").join(name))
        });
        let mut toolkit_roots = (["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter())
            .filter_map(std::env::var_os)
            .map(PathBuf::from)
            .chain(["/usr/local/cuda".into()]);
        (wheel_roots.find_map(try_root))
            .or_else(|| try_load(Path::new(&file_name)))
            .or_else(|| toolkit_roots.find_map(try_root))
    }
}

/// Loads each of `libraries`, for the latest major version of CUDA that `system` supports and that is installed.
pub fn load_all<const N: usize>(libraries: [Library; N], system: GpuSystem) -> Result<[LoadedLibrary; N]> {
    let max_cuda_major = system.get_max_cuda_major();
    let results = libraries.map(|library| {
        (MIN_CUDA_MAJOR..=max_cuda_major)
            .rev()
            .find_map(|cuda_major| library.try_load_version(cuda_major))
            .ok_or(library)
    });
    results.iter().flatten().copied().collect::<Vec<_>>().try_into().map_err(|_| {
        let missing: Vec<Library> = results.iter().filter_map(|result| result.err()).collect();
        let names = missing.iter().map(|library| format!("{library} ({})", library.get_file_name(max_cuda_major)));
        let names = names.collect::<Vec<_>>().join(", ");
        let message = format!("cannot find {names} in Python's packages, on the system's paths or under CUDA_HOME");
        Finding::error(Code::NoDevice, message).hint(format!("run `{}`", system.format_install_command(&missing)))
    })
}

/// Returns the versions of cuBLASLt and cuDNN that cudarc calls, once [`load_all`] has loaded both. cudarc tries a file
/// name without a version first, so they can be other files than those.
pub fn query_math_library_versions() -> [LibraryVersion; 2] {
    // SAFETY: the functions have no arguments, and need no device.
    let [cublas, cudnn, cudnn_cuda] = unsafe {
        [cublaslt::sys::cublasLtGetVersion(), cudnn::sys::cudnnGetVersion(), cudnn::sys::cudnnGetCudartVersion()]
    }
    .map(|version| version as u32);
    // Before cuDNN 9, the major version counts thousands.
    let split = |version: u32| {
        let major_unit = if version < 10_000 { 1000 } else { 10_000 };
        [version / major_unit, version % major_unit / 100]
    };
    [
        LibraryVersion { library: Library::CublasLt, version: split(cublas), cuda_major: split(cublas)[0] },
        LibraryVersion { library: Library::Cudnn, version: split(cudnn), cuda_major: cudnn_cuda / 1000 },
    ]
}
