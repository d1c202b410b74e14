//! Matrix multiplication through cuBLASLt. Its matrices are column-major, so it computes `outputᵀ = rhsᵀ lhsᵀ`.

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatrixLayoutAttribute_t::*;
use cudarc::cublaslt::sys::{cublasLtEpilogue_t, cudaDataType_t};
use cudarc::cublaslt::{result as lt, sys};

use super::ffi::{ErrorContext, Handle, to_pointer};
use super::library_op::{GemmShape, LibraryEpilogue, LibraryOpKey};
use super::queue::{Command, Stream};
use crate::{DType, Result};

/// NVIDIA's recommendation for Hopper.
const MAX_WORKSPACE_BYTES: u64 = 32 << 20;

struct OwnedDescriptor<T> {
    handle: Handle<T>,
    destroy: unsafe fn(*mut T) -> sys::cublasStatus_t,
}

impl<T> OwnedDescriptor<T> {
    fn new(raw: *mut T, destroy: unsafe fn(*mut T) -> sys::cublasStatus_t) -> Self {
        Self { handle: Handle(raw), destroy }
    }

    fn raw(&self) -> *mut T {
        self.handle.0
    }
}

impl<T> Drop for OwnedDescriptor<T> {
    fn drop(&mut self) {
        // SAFETY: this value owns the descriptor, and cuBLASLt reads a descriptor only during a call.
        unsafe { (self.destroy)(self.raw()) };
    }
}

type Layout = OwnedDescriptor<sys::cublasLtMatrixLayoutOpaque_t>;

/// The layout of `batch_size` matrices `[rows, columns]` that are stored row-major, or column-major if `is_transposed`.
/// If `is_broadcast`, they are all the same matrix.
fn create_layout(
    dtype: DType,
    [batch_size, rows, columns]: [usize; 3],
    is_transposed: bool,
    is_broadcast: bool,
) -> Result<Layout> {
    let [inner_size, outer_size] = if is_transposed { [rows, columns] } else { [columns, rows] };
    let data_type = if dtype == DType::F32 { cudaDataType_t::CUDA_R_32F } else { cudaDataType_t::CUDA_R_16BF };
    let layout = lt::create_matrix_layout(data_type, inner_size as u64, outer_size as u64, inner_size as i64);
    let layout = OwnedDescriptor::new(layout.context("creating a matrix layout")?, sys::cublasLtMatrixLayoutDestroy);
    if batch_size > 1 {
        let batch_size = i32::try_from(batch_size).context("converting a matmul's batch size")?;
        let batch_stride = if is_broadcast { 0 } else { (rows * columns) as i64 };
        for (attribute, value) in [
            (CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batch_size.to_ne_bytes()[..]),
            (CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &batch_stride.to_ne_bytes()),
        ] {
            // SAFETY: each attribute gets the type that cublasLt.h declares.
            unsafe { lt::set_matrix_layout_attribute(layout.raw(), attribute, value.as_ptr().cast(), value.len()) }
                .context("setting a matrix layout attribute")?;
        }
    }
    Ok(layout)
}

struct Plan {
    handle: Handle<sys::cublasLtContext>,
    matmul: OwnedDescriptor<sys::cublasLtMatmulDescOpaque_t>,
    lhs_layout: Layout,
    rhs_layout: Layout,
    output_layout: Layout,
    alpha: f32,
    epilogue: LibraryEpilogue,
    heuristic: sys::cublasLtMatmulHeuristicResult_t,
}

impl Plan {
    /// # Safety
    /// `value` must have the attribute's type.
    unsafe fn set_attribute<T>(&self, attribute: sys::cublasLtMatmulDescAttributes_t, value: T) -> Result<()> {
        // SAFETY: the value is copied during the call, and has the size that is passed.
        unsafe {
            lt::set_matmul_desc_attribute(self.matmul.raw(), attribute, (&raw const value).cast(), size_of::<T>())
        }
        .context("setting a matmul attribute")
    }
}

impl Command for Plan {
    unsafe fn issue(&self, words: &[u64], stream: Stream) -> Result<()> {
        let [lhs, rhs, residual, bias, output, workspace] = std::array::from_fn(|index| to_pointer(words[index]));
        let scalars = [self.alpha, f32::from(self.epilogue.residual)];
        let [alpha, beta] = scalars.each_ref().map(|scalar| std::ptr::from_ref(scalar).cast::<c_void>());
        let residual = if self.epilogue.residual { residual } else { output };
        // SAFETY: the caller guarantees the addresses. Only the thread that holds the queue modifies a descriptor.
        unsafe {
            if self.epilogue.bias {
                self.set_attribute(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias)?;
            }
            #[rustfmt::skip]
            let status = sys::cublasLtMatmul(
                self.handle.0, self.matmul.raw(),
                alpha, rhs, self.rhs_layout.raw(), lhs, self.lhs_layout.raw(),
                beta, residual, self.output_layout.raw(), output, self.output_layout.raw(),
                &self.heuristic.algo, workspace, self.workspace_bytes(), stream.0.cast(),
            );
            status.result().context("running a cuBLASLt matmul")
        }
    }

    fn workspace_bytes(&self) -> usize {
        self.heuristic.workspaceSize
    }
}

pub struct Planner(Handle<sys::cublasLtContext>);

impl Planner {
    pub fn new() -> Result<Self> {
        lt::create_handle().context("initializing cuBLASLt").map(Handle).map(Self)
    }

    /// Returns the plan that cuBLASLt's heuristics rank first for `shape`, or `None` if it has none.
    pub fn create_plan(&self, shape: GemmShape, key: LibraryOpKey) -> Result<Option<Arc<dyn Command>>> {
        let GemmShape { m, k, n, transpose_lhs, transpose_rhs, batch_size, .. } = shape;
        let matmul = lt::create_matmul_desc(sys::cublasComputeType_t::CUBLAS_COMPUTE_32F, cudaDataType_t::CUDA_R_32F);
        let mut plan = Plan {
            handle: self.0,
            matmul: OwnedDescriptor::new(
                matmul.context("creating a matmul descriptor")?,
                sys::cublasLtMatmulDescDestroy,
            ),
            lhs_layout: create_layout(key.input_dtype, [batch_size, m, k], transpose_lhs, shape.broadcast_lhs)?,
            rhs_layout: create_layout(key.input_dtype, [batch_size, k, n], transpose_rhs, shape.broadcast_rhs)?,
            output_layout: create_layout(key.output_dtype, [batch_size, m, n], false, false)?,
            alpha: f32::from_bits(shape.alpha_bits),
            epilogue: key.epilogue,
            // SAFETY: the struct holds only numbers and a status enum, for which zero means success.
            heuristic: unsafe { std::mem::zeroed() },
        };
        let preference = lt::create_matmul_pref().context("creating a matmul preference")?;
        let preference = OwnedDescriptor::new(preference, sys::cublasLtMatmulPreferenceDestroy);
        let epilogue = match (key.epilogue.bias, key.epilogue.relu) {
            (false, false) => cublasLtEpilogue_t::CUBLASLT_EPILOGUE_DEFAULT,
            (false, true) => cublasLtEpilogue_t::CUBLASLT_EPILOGUE_RELU,
            (true, false) => cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS,
            (true, true) => cublasLtEpilogue_t::CUBLASLT_EPILOGUE_RELU_BIAS,
        };
        // A split-K reduction must be in f32 and in a fixed order.
        let reduction_scheme = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        let mut result_count = 0;
        // SAFETY: each attribute gets the type that cublasLt.h declares, and one heuristic result is requested.
        unsafe {
            plan.set_attribute(CUBLASLT_MATMUL_DESC_TRANSA, i32::from(transpose_rhs))?;
            plan.set_attribute(CUBLASLT_MATMUL_DESC_TRANSB, i32::from(transpose_lhs))?;
            plan.set_attribute(CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue)?;
            let set_preference = |attribute, value: &[u8]| {
                lt::set_matmul_pref_attribute(preference.raw(), attribute, value.as_ptr().cast(), value.len())
                    .context("setting a matmul preference")
            };
            set_preference(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &MAX_WORKSPACE_BYTES.to_ne_bytes())?;
            set_preference(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &reduction_scheme.to_ne_bytes())?;
            #[rustfmt::skip]
            let status = sys::cublasLtMatmulAlgoGetHeuristic(
                self.0.0, plan.matmul.raw(),
                plan.rhs_layout.raw(), plan.lhs_layout.raw(), plan.output_layout.raw(), plan.output_layout.raw(),
                preference.raw(), 1, &mut plan.heuristic, &mut result_count,
            );
            if status != sys::cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED {
                status.result().context("selecting a matmul algorithm")?;
            }
        }
        Ok((result_count > 0).then(|| Arc::new(plan) as _))
    }
}
