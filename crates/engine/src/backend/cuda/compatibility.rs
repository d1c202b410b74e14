//! Which versions of NVIDIA's libraries work with a driver and a GPU.

use checkrail_findings::{Code, Finding, Result};

/// The oldest and the latest major version of CUDA that this back end supports.
pub const MIN_CUDA_MAJOR: u32 = 12;
pub const MAX_CUDA_MAJOR: u32 = 13;
/// The first compute capability that CUDA 13 and cuDNN 9.11 support.
const TURING: u32 = 75;
const FIRST_CUDNN_FOR_TURING_ONLY: [u32; 2] = [9, 11];

#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
pub enum Library {
    #[strum(to_string = "NVRTC")]
    Nvrtc,
    #[strum(to_string = "cuBLASLt")]
    CublasLt,
    #[strum(to_string = "cuDNN")]
    Cudnn,
    #[strum(to_string = "NCCL")]
    Nccl,
}

/// What a loaded library reports about itself.
#[derive(Clone, Copy, Debug)]
pub struct LibraryVersion {
    pub library: Library,
    /// The major and the minor version.
    pub version: [u32; 2],
    /// The major version of CUDA that it was built for.
    pub cuda_major: u32,
}

/// The driver and the GPU that the libraries must support.
#[derive(Clone, Copy, Debug)]
pub struct GpuSystem {
    /// The latest major version of CUDA that the driver supports: 12 from driver 525, and 13 from driver 580.
    pub driver_cuda_major: u32,
    /// 90 for compute capability 9.0.
    pub compute_capability: u32,
}

impl GpuSystem {
    pub fn get_max_cuda_major(self) -> u32 {
        self.driver_cuda_major.min(if self.compute_capability < TURING { 12 } else { MAX_CUDA_MAJOR })
    }

    /// Returns the command that installs versions of `libraries` for this system. Its quotes work in every shell.
    pub fn format_install_command(self, libraries: &[Library]) -> String {
        let cuda_major = self.get_max_cuda_major();
        let requirements = libraries.iter().map(|library| match (library, cuda_major) {
            (Library::Nvrtc, 12) => "nvidia-cuda-nvrtc-cu12".into(),
            (Library::Nvrtc, _) => format!("\"nvidia-cuda-nvrtc=={cuda_major}.*\""),
            (Library::CublasLt, 12) => "nvidia-cublas-cu12".into(),
            (Library::CublasLt, _) => format!("\"nvidia-cublas=={cuda_major}.*\""),
            (Library::Cudnn, _) if self.compute_capability < TURING => "\"nvidia-cudnn-cu12>=9,<9.11\"".into(),
            (Library::Cudnn, _) => format!("\"nvidia-cudnn-cu{cuda_major}==9.*\""),
            (Library::Nccl, _) => format!("nvidia-nccl-cu{cuda_major}"),
        });
        format!("{PYTHON_COMMAND} -m pip install {}", requirements.collect::<Vec<_>>().join(" "))
    }

    /// Returns why `loaded` cannot be used on this system, or `None` if it can.
    fn find_conflict(self, loaded: LibraryVersion) -> Option<String> {
        let LibraryVersion { library, version, cuda_major } = loaded;
        let is_cudnn = library == Library::Cudnn;
        let is_too_new = cuda_major > 12 || (is_cudnn && version >= FIRST_CUDNN_FOR_TURING_ONLY);
        let reason = if !(MIN_CUDA_MAJOR..=MAX_CUDA_MAJOR).contains(&cuda_major) {
            format!("is for CUDA {cuda_major}, not {MIN_CUDA_MAJOR} or {MAX_CUDA_MAJOR}")
        } else if is_cudnn && version[0] != 9 {
            "is not version 9".into()
        } else if self.compute_capability < TURING && is_too_new {
            let capability = self.compute_capability;
            format!("does not support compute capability {}.{}", capability / 10, capability % 10)
        } else if cuda_major > self.driver_cuda_major {
            format!("is for CUDA {cuda_major}, which needs driver 580 or later")
        } else {
            return None;
        };
        Some(format!("{library} {}.{} {reason}", version[0], version[1]))
    }

    /// Fails if any of `versions` cannot be used on this system.
    pub fn check_versions(self, versions: &[LibraryVersion]) -> Result<()> {
        let (libraries, conflicts): (Vec<_>, Vec<_>) =
            versions.iter().filter_map(|&loaded| Some((loaded.library, self.find_conflict(loaded)?))).unzip();
        if conflicts.is_empty() {
            return Ok(());
        }
        let hint = format!(
            "run `{}`; if that is installed, remove the other version from the system's library path",
            self.format_install_command(&libraries)
        );
        Err(Finding::error(Code::NoDevice, conflicts.join("; ")).hint(hint))
    }
}

/// Windows installers provide no `python3`.
pub const PYTHON_COMMAND: &str = if cfg!(windows) { "python" } else { "python3" };

#[cfg(test)]
mod tests {
    use super::Library::*;
    use super::*;

    const LIBRARIES: [Library; 3] = [Nvrtc, CublasLt, Cudnn];

    #[test]
    fn the_install_command_fits_the_driver_and_the_gpu() {
        let cuda_13 = r#""nvidia-cuda-nvrtc==13.*" "nvidia-cublas==13.*" "nvidia-cudnn-cu13==9.*""#;
        let cuda_12 = r#"nvidia-cuda-nvrtc-cu12 nvidia-cublas-cu12 "nvidia-cudnn-cu12==9.*""#;
        let before_turing = r#"nvidia-cuda-nvrtc-cu12 nvidia-cublas-cu12 "nvidia-cudnn-cu12>=9,<9.11""#;
        for (driver_cuda_major, compute_capability, expected) in [
            (13, 90, cuda_13),
            (13, 75, cuda_13),
            (14, 120, cuda_13),
            (12, 90, cuda_12),
            (12, 75, cuda_12),
            (13, 70, before_turing),
            (13, 61, before_turing),
            (12, 60, before_turing),
        ] {
            let system = GpuSystem { driver_cuda_major, compute_capability };
            let command = system.format_install_command(&LIBRARIES);
            assert_eq!(command, format!("{PYTHON_COMMAND} -m pip install {expected}"), "{system:?}");
        }
    }

    #[test]
    fn loaded_versions_are_checked_against_the_driver_and_the_gpu() {
        for (driver_cuda_major, compute_capability, library, version, cuda_major, expected) in [
            (13, 90, Nvrtc, [13, 0], 13, None),
            (13, 90, CublasLt, [12, 9], 12, None),
            (12, 75, Cudnn, [9, 30], 12, None),
            (13, 61, Cudnn, [9, 10], 12, None),
            (12, 60, Nvrtc, [12, 9], 12, None),
            (12, 90, CublasLt, [13, 1], 13, Some("cuBLASLt 13.1 is for CUDA 13, which needs driver 580 or later")),
            (12, 86, Cudnn, [9, 14], 13, Some("cuDNN 9.14 is for CUDA 13, which needs driver 580 or later")),
            (13, 86, CublasLt, [11, 7], 11, Some("cuBLASLt 11.7 is for CUDA 11, not 12 or 13")),
            (13, 86, Cudnn, [8, 9], 12, Some("cuDNN 8.9 is not version 9")),
            (13, 61, Cudnn, [9, 11], 12, Some("cuDNN 9.11 does not support compute capability 6.1")),
            (13, 70, CublasLt, [13, 0], 13, Some("cuBLASLt 13.0 does not support compute capability 7.0")),
        ] {
            let system = GpuSystem { driver_cuda_major, compute_capability };
            let error = system.check_versions(&[LibraryVersion { library, version, cuda_major }]).err();
            assert_eq!(error.as_ref().map(|error| error.message.as_str()), expected, "{system:?}");
            assert!(error.is_none_or(|error| error.hint.contains(&system.format_install_command(&[library]))));
        }
    }
}
