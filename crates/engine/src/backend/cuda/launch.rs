//! Kernel launches, and the encoding of their arguments. ops/common.cu has the matching C++ types.

use std::collections::HashMap;
use std::ffi::{CStr, c_void};
use std::sync::{Arc, Mutex};

use cudarc::driver::{result as driver, sys};

use super::compatibility::GpuSystem;
use super::device::{Buffer, CudaDevice};
use super::ffi::{ErrorContext, Handle, lock_mutex, to_pointer};
use super::queue::{Command, Stream};
use crate::{ConvGeometry, DType, Epilogue, Error, Result, Shape, Tensor};

pub const BLOCK_SIZE: usize = 256;
/// For kernels in which one block processes a whole list.
pub const LARGE_BLOCK_SIZE: usize = 1024;

/// A kernel argument, encoded as 8-byte words.
pub trait Argument {
    fn append_to(&self, words: &mut Vec<u64>);
}

/// Encodes a list of [`Argument`]s.
macro_rules! words {
    ($($argument:expr),* $(,)?) => {{
        let mut words = Vec::with_capacity(40);
        $($crate::backend::cuda::launch::Argument::append_to(&$argument, &mut words);)*
        words
    }};
}
pub(super) use words;

macro_rules! impl_arguments {
    ($($kind:ty: |$value:ident| [$($word:expr),*];)*) => {$(
        impl Argument for $kind {
            fn append_to(&self, words: &mut Vec<u64>) {
                let $value = self;
                $($word.append_to(words);)*
            }
        }
    )*};
}

impl Argument for u64 {
    fn append_to(&self, words: &mut Vec<u64>) {
        words.push(*self);
    }
}

impl<T: Argument, const N: usize> Argument for [T; N] {
    fn append_to(&self, words: &mut Vec<u64>) {
        self.iter().for_each(|element| element.append_to(words));
    }
}

impl Argument for Vec<u64> {
    fn append_to(&self, words: &mut Vec<u64>) {
        words.extend(self);
    }
}

impl_arguments! {
    usize: |count| [*count as u64];
    isize: |number| [*number as u64];
    i32: |number| [*number as u64];
    bool: |flag| [u64::from(*flag)];
    f32: |number| [u64::from(number.to_bits())];
    Buffer: |buffer| [buffer.address()];
    ConvGeometry: |geometry| [geometry.kernel, geometry.stride, geometry.dilation, geometry.pad_before];
    Matrix: |matrix| [matrix.address, matrix.pitch, matrix.dtype == DType::F32];
    EpilogueWriter: |writer| [
        writer.shape, writer.output, writer.bias, writer.residual, writer.relu_mask, writer.relu,
        writer.relu_max.unwrap_or(f32::INFINITY)
    ];
}

/// A row-major matrix on the device, whose rows are `pitch` elements apart. With the address 0, it reads as zeros.
#[derive(Clone, Copy)]
pub struct Matrix {
    pub address: u64,
    pub pitch: usize,
    pub dtype: DType,
}

impl Matrix {
    pub const ZEROS: Self = Self { address: 0, pitch: 0, dtype: DType::F32 };

    pub fn offset_columns(self, column: usize) -> Self {
        Self { address: self.address + self.dtype.size_in_bytes([1, 1, 1, column]) as u64, ..self }
    }
}

/// An output, and the device addresses of its [`Epilogue`]. An absent operand has the address 0.
#[derive(Clone, Copy)]
pub struct EpilogueWriter {
    pub shape: Shape,
    pub output: Matrix,
    pub bias: u64,
    pub residual: u64,
    pub relu_mask: u64,
    pub relu: bool,
    pub relu_max: Option<f32>,
}

impl EpilogueWriter {
    pub fn new(shape: Shape, output: Matrix) -> Self {
        Self { shape, output, bias: 0, residual: 0, relu_mask: 0, relu: false, relu_max: None }
    }
}

/// The channels per thread: 8 if all `lengths` (of rows, or their offsets) are multiples of 8, or else 1.
pub fn vector_width(lengths: &[usize]) -> usize {
    if lengths.iter().all(|length| length.is_multiple_of(8)) { 8 } else { 1 }
}

/// A launch configuration.
#[derive(Clone, Copy)]
pub struct Grid {
    /// Along x, y and z.
    pub block_counts: [usize; 3],
    pub block_size: usize,
}

impl Grid {
    pub fn new(block_counts: [usize; 3]) -> Self {
        Self { block_counts, block_size: BLOCK_SIZE }
    }

    pub fn with_blocks(count: usize) -> Self {
        Self::new([count, 1, 1])
    }

    pub fn with_large_blocks(count: usize) -> Self {
        Self { block_counts: [count, 1, 1], block_size: LARGE_BLOCK_SIZE }
    }

    pub fn with_threads(count: usize) -> Self {
        Self::with_blocks(count.div_ceil(BLOCK_SIZE))
    }

    pub fn with_warps(count: usize) -> Self {
        Self::with_threads(32 * count)
    }
}

/// Its command arguments are a [`Grid`], followed by the kernel's arguments.
struct Kernel(Handle<sys::CUfunc_st>);

impl Command for Kernel {
    unsafe fn issue(&self, words: &[u64], stream: Stream) -> Result<()> {
        let [x, y, z, threads] = std::array::from_fn(|index| words[index] as u32);
        let arguments = &words[4..];
        let mut bytes = size_of_val(arguments);
        // CU_LAUNCH_PARAM_BUFFER_POINTER, CU_LAUNCH_PARAM_BUFFER_SIZE and CU_LAUNCH_PARAM_END.
        let mut extra: [*mut c_void; 5] = [
            to_pointer(1),
            arguments.as_ptr().cast_mut().cast(),
            to_pointer(2),
            (&raw mut bytes).cast(),
            to_pointer(0),
        ];
        // SAFETY: the driver copies the arguments during the call, and the caller guarantees that they are valid.
        unsafe {
            sys::cuLaunchKernel(self.0.0, x, y, z, threads, 1, 1, 0, stream.0, std::ptr::null_mut(), extra.as_mut_ptr())
        }
        .result()
        .context("launching a kernel")
    }
}

/// One build of the kernels, loaded on a device. It is never unloaded.
pub struct Module {
    handle: Handle<sys::CUmod_st>,
    kernels: Mutex<HashMap<&'static CStr, Arc<dyn Command>>>,
}

impl Module {
    pub fn load(code: &[u8]) -> Result<Self> {
        // SAFETY: `code` is complete output of NVRTC.
        let handle = unsafe { driver::module::load_data(code.as_ptr().cast()) }.context("loading the kernels")?;
        Ok(Self { handle: Handle(handle), kernels: Mutex::default() })
    }

    fn get_kernel(&self, name: &'static CStr) -> Result<Arc<dyn Command>> {
        let mut kernels = lock_mutex(&self.kernels);
        if let Some(kernel) = kernels.get(name) {
            return Ok(kernel.clone());
        }
        // SAFETY: the module is never unloaded.
        let function = unsafe { driver::module::get_function(self.handle.0, name.into()) };
        let function = function.map_err(|cause| (name, cause)).context("looking up a kernel")?;
        Ok(kernels.entry(name).or_insert_with(|| Arc::new(Kernel(Handle(function)))).clone())
    }
}

/// The back end for one GPU and one activation dtype.
pub struct Cuda {
    pub(super) system: GpuSystem,
    pub(super) device: &'static CudaDevice,
    pub(super) dtype: DType,
    /// The kernels with a vector width of 1.
    pub(super) scalar_module: Module,
    /// The kernels with a vector width of 8.
    pub(super) vector_module: Module,
    pub(super) name: String,
}

impl Cuda {
    /// Enqueues the kernel `name`. `arguments` must match its parameters, and their buffers must outlive this call.
    pub(super) fn launch(
        &self,
        name: &'static CStr,
        vector_width: usize,
        grid: Grid,
        arguments: Vec<u64>,
    ) -> Result<()> {
        if grid.block_counts.contains(&0) {
            return Ok(());
        }
        let mut state = self.device.stream_state()?;
        let kernel = if vector_width > 1 { &self.vector_module } else { &self.scalar_module }.get_kernel(name)?;
        // SAFETY: callers check every shape that a kernel indexes by, and pass only this device's memory.
        unsafe { state.queue.push(kernel, &words![grid.block_counts, grid.block_size, arguments]) }
    }

    /// Launches one thread per `vector_width` elements of `writer`, which is appended to `arguments`.
    pub(super) fn launch_elementwise(
        &self,
        name: &'static CStr,
        vector_width: usize,
        arguments: Vec<u64>,
        writer: EpilogueWriter,
    ) -> Result<()> {
        let grid = Grid::with_threads(writer.shape.iter().product::<usize>() / vector_width);
        self.launch(name, vector_width, grid, words![arguments, writer])
    }

    /// Allocates an uninitialized tensor on the device.
    pub(super) fn allocate_tensor(&self, shape: Shape, dtype: DType) -> Result<Tensor> {
        let bytes = dtype.size_in_bytes(shape);
        // Kernels index pixels and threads with 32-bit integers.
        if DType::Bf16.size_in_bytes(shape) / 2 > i32::MAX as usize * vector_width(&shape[3..]) - BLOCK_SIZE * 8 {
            return Err(Error::OutOfMemory { bytes });
        }
        Ok(Tensor::from_device_buffer(shape, dtype, self.device.allocate(bytes)?))
    }

    /// Checks that `tensor` has `dtype`, uploads it if it is not on the device, and returns its address.
    pub(super) fn device_ptr(&self, tensor: &Tensor, dtype: DType) -> Result<u64> {
        tensor.check_dtype(dtype)?;
        let buffer = tensor.get_or_upload_buffer(|bytes| self.device.upload(bytes))?;
        if std::ptr::eq(buffer.device, self.device) {
            Ok(buffer.address())
        } else {
            Err(Error::Gpu(format!("{} was given a tensor that is on another GPU", self.name)))
        }
    }

    /// The address of a tensor in the activation dtype, or 0 for `None`.
    pub(super) fn activation_ptr<'a>(&self, tensor: impl Into<Option<&'a Tensor>>) -> Result<u64> {
        tensor.into().map_or(Ok(0), |tensor| self.device_ptr(tensor, self.dtype))
    }

    /// The address of an f32 tensor, or 0 for `None`.
    pub(super) fn f32_ptr<'a>(&self, tensor: impl Into<Option<&'a Tensor>>) -> Result<u64> {
        tensor.into().map_or(Ok(0), |tensor| self.device_ptr(tensor, DType::F32))
    }

    /// Views a tensor in f32 or in the activation dtype as `[N * H * W, C]`. `None` reads as zeros.
    pub(super) fn matrix_view<'a>(&self, tensor: impl Into<Option<&'a Tensor>>) -> Result<Matrix> {
        let Some(tensor) = tensor.into() else { return Ok(Matrix::ZEROS) };
        let dtype = if tensor.dtype() == DType::F32 { DType::F32 } else { self.dtype };
        Ok(Matrix { address: self.device_ptr(tensor, dtype)?, pitch: tensor.channels(), dtype })
    }

    /// Allocates a tensor of `shape`, which `compute` must write completely. `compute` is not called for an empty
    /// shape.
    pub(super) fn compute_output(
        &self,
        shape: Shape,
        epilogue: Epilogue,
        compute: impl FnOnce(EpilogueWriter) -> Result<()>,
    ) -> Result<Tensor> {
        epilogue.check_shapes(shape)?;
        let output = self.allocate_tensor(shape, if epilogue.output_f32 { DType::F32 } else { self.dtype })?;
        if !shape.contains(&0) {
            compute(EpilogueWriter {
                shape,
                residual: self.activation_ptr(epilogue.residual)?,
                relu_mask: self.activation_ptr(epilogue.relu_mask)?,
                bias: self.f32_ptr(epilogue.bias)?,
                output: self.matrix_view(&output)?,
                relu: epilogue.relu,
                relu_max: epilogue.relu_max,
            })?;
        }
        Ok(output)
    }
}
