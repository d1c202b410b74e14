//! Calls NVRTC. cudarc's bindings are not used, because they do not know the file name of CUDA 12's DLL.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;

use super::ffi::ErrorContext;
use super::libraries::LoadedLibrary;
use crate::{Error, Result};

type Program = *mut c_void;

/// The code that NVRTC generates, for a compute capability such as 90.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    Cubin(u32),
    /// The driver compiles this for any later GPU.
    Ptx(u32),
}

impl Target {
    /// `supported` are the compute capabilities that NVRTC knows.
    fn select(compute_capability: u32, supported: &[u32]) -> Option<Self> {
        let nearest = supported.iter().copied().filter(|&capability| capability <= compute_capability).max()?;
        Some(if nearest == compute_capability { Self::Cubin(nearest) } else { Self::Ptx(nearest) })
    }
}

fn check_status(status: c_int, action: &str) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(Error::Gpu(format!("NVRTC failed with status {status} while {action}"))) }
}

/// Calls the NVRTC function `name`, whose parameter types are given as nvrtc.h declares them.
macro_rules! call {
    ($nvrtc:expr, $name:expr, $($argument:expr => $kind:ty),*) => {
        ($nvrtc.0.get::<unsafe extern "C" fn($($kind),*) -> c_int>($name).context("loading NVRTC"))
            .and_then(|function| check_status(function($($argument),*), &format!("calling {}", $name)))
    };
}

#[derive(Clone, Copy)]
pub struct Nvrtc(pub LoadedLibrary);

impl Nvrtc {
    /// Returns the major and the minor version.
    pub fn query_version(self) -> Result<[u32; 2]> {
        let [mut major, mut minor] = [0, 0];
        // SAFETY: the call only writes its arguments.
        unsafe { call!(self, "nvrtcVersion", &mut major => *mut c_int, &mut minor => *mut c_int) }?;
        Ok([major as u32, minor as u32])
    }

    pub fn select_target(self, compute_capability: u32) -> Result<Target> {
        let mut count = 0;
        // SAFETY: the calls only write their arguments, and `supported` has the length that NVRTC reported.
        let supported = unsafe {
            call!(self, "nvrtcGetNumSupportedArchs", &mut count => *mut c_int)?;
            let mut supported = vec![0_u32; count as usize];
            call!(self, "nvrtcGetSupportedArchs", supported.as_mut_ptr().cast() => *mut c_int)?;
            supported
        };
        Target::select(compute_capability, &supported)
            .ok_or_else(|| Error::Gpu(format!("this NVRTC compiles for no GPU as old as sm_{compute_capability}")))
    }

    /// Returns the output of `program` that nvrtc.h calls `kind`. `program` must be live.
    unsafe fn read_output(self, program: Program, kind: &str) -> Result<Vec<u8>> {
        let [size_function, copy_function] = [format!("nvrtcGet{kind}Size"), format!("nvrtcGet{kind}")];
        let mut byte_count = 0;
        // SAFETY: `output` has the size that NVRTC reported.
        unsafe {
            call!(self, size_function.as_str(), program => Program, &mut byte_count => *mut usize)?;
            let mut output = vec![0_u8; byte_count];
            call!(self, copy_function.as_str(), program => Program, output.as_mut_ptr().cast() => *mut c_char)?;
            Ok(output)
        }
    }

    /// Returns a cubin, or PTX with a final NUL. The driver loads either.
    pub fn compile(self, source: &str, target: Target, options: &[String]) -> Result<Vec<u8>> {
        let (architecture, output_kind) = match target {
            Target::Cubin(capability) => (format!("-arch=sm_{capability}"), "CUBIN"),
            Target::Ptx(capability) => (format!("-arch=compute_{capability}"), "PTX"),
        };
        let source = CString::new(source).context("reading the kernels")?;
        let options = options.iter().chain([&architecture]).map(|option| CString::new(option.as_str()));
        let options: Vec<CString> =
            options.collect::<std::result::Result<_, _>>().context("reading the compiler's options")?;
        let option_pointers: Vec<*const c_char> = options.iter().map(|option| option.as_ptr()).collect();
        let mut program = ptr::null_mut();
        // SAFETY: the strings outlive the calls, there are no headers, and `program` is destroyed after its last use.
        unsafe {
            call!(
                self, "nvrtcCreateProgram", &mut program => *mut Program, source.as_ptr() => *const c_char,
                ptr::null() => *const c_char, 0 => c_int, ptr::null() => *const *const c_char,
                ptr::null() => *const *const c_char
            )?;
            let code = call!(
                self, "nvrtcCompileProgram", program => Program, option_pointers.len() as c_int => c_int,
                option_pointers.as_ptr() => *const *const c_char
            )
            .and_then(|()| self.read_output(program, output_kind));
            let log = self.read_output(program, "ProgramLog").unwrap_or_default();
            call!(self, "nvrtcDestroyProgram", &mut program => *mut Program)?;
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
            code.map_err(|cause| Error::Gpu(format!("cannot compile the kernels with {architecture}: {cause} {log}")))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Target;

    #[test]
    fn a_gpu_that_nvrtc_does_not_know_gets_the_nearest_older_ptx() {
        let targets = [61, 75, 87, 90, 120].map(|capability| Target::select(capability, &[75, 80, 86, 90]));
        let expected = [Target::Cubin(75), Target::Ptx(86), Target::Cubin(90), Target::Ptx(90)];
        assert_eq!(targets[0], None);
        assert_eq!(targets[1..], expected.map(Some));
    }
}
