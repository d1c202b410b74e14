//! Test inputs, and the comparison with the reference.

use checkrail_engine::*;
use rand::RngExt;

use crate::backends::BACKENDS;

pub const SHAPES: [Shape; 6] =
    [[0, 3, 3, 4], [1, 1, 1, 1], [2, 7, 5, 3], [3, 13, 11, 37], [1, 2, 31, 64], [2, 41, 43, 16]];

/// For kernels that reduce each row: rows that are shorter and longer than a warp covers, with and without vectors.
pub const ROW_SHAPES: [Shape; 7] =
    [[0, 1, 3, 4], [2, 1, 3, 0], [1, 1, 1, 1], [3, 5, 7, 37], [2, 1, 41, 384], [1, 1, 5, 1031], [1, 3, 347, 16]];

pub const DTYPES: [DType; 2] = [DType::F32, DType::Bf16];

/// Values in -1..=1 that bf16 represents exactly, so that every back end starts from the same numbers.
pub fn random_tensor(shape: Shape, seed: u64) -> Tensor {
    let mut rng = derive_rng(seed, "test", shape.map(|axis| axis as u64));
    let values: Vec<f32> = (0..shape.iter().product()).map(|_| rng.random_range(-64..=64) as f32 / 64.0).collect();
    Tensor::new(shape, &values).unwrap()
}

pub fn random_vector(length: usize, seed: u64) -> Tensor {
    random_tensor([1, 1, 1, length], seed)
}

pub fn to_dtype(tensor: &Tensor, dtype: DType) -> Tensor {
    Reference.cast(tensor, dtype).unwrap()
}

/// Cycles through the dtypes of `[lhs, rhs, output]`.
pub fn cycle_dtype_combinations() -> impl Iterator<Item = [DType; 3]> {
    (0..8).cycle().map(|bits: usize| [1, 2, 4].map(|bit| DTYPES[usize::from(bits & bit > 0)]))
}

pub fn random_rects(count: usize, extent: f32) -> Vec<Rect> {
    let mut rng = derive_rng(0, "rects", [count as u64]);
    let mut sample_pair = |min: f32| [(); 2].map(|()| rng.random_range(min..extent));
    (0..count).map(|_| Rect::from_center_size(sample_pair(-2.0), sample_pair(0.0).into())).collect()
}

pub fn to_f32_tensor(values: &[f64]) -> Result<Tensor> {
    Tensor::from_slice(&values.iter().map(|&value| value as f32).collect::<Vec<_>>())
}

/// The result of an operation: one tensor or several.
pub trait Outputs {
    fn into_vec(self) -> Vec<Tensor>;
}

impl Outputs for Tensor {
    fn into_vec(self) -> Vec<Tensor> {
        vec![self]
    }
}

impl<const N: usize> Outputs for [Tensor; N] {
    fn into_vec(self) -> Vec<Tensor> {
        self.into()
    }
}

impl Outputs for Vec<Tensor> {
    fn into_vec(self) -> Vec<Tensor> {
        self
    }
}

/// Casts a tensor to the activation dtype of the back end under test.
pub type Cast<'a> = &'a dyn Fn(&Tensor) -> Tensor;

/// Runs `operation` on the reference and on each back end, and compares each output, relative to its largest magnitude.
#[track_caller]
pub fn assert_matches_reference<T: Outputs>(case: &str, operation: impl Fn(&dyn Backend, Cast) -> Result<T>) {
    assert_matches_reference_with_tolerance(0.0, case, operation);
}

/// `absolute_tolerance` is added to the tolerance for rounding.
#[track_caller]
pub fn assert_matches_reference_with_tolerance<T: Outputs>(
    absolute_tolerance: f32,
    case: &str,
    operation: impl Fn(&dyn Backend, Cast) -> Result<T>,
) {
    compare_outputs(case, operation, |backend, actual, expected| {
        // An output that is bf16 even on the reference is no more exact than that.
        let compute_type = if expected.dtype() == DType::Bf16 { ComputeType::Bf16 } else { backend.compute_type() };
        let relative_tolerance = match compute_type {
            ComputeType::F32 => 1e-5,
            ComputeType::Int16 => 4e-3,
            ComputeType::Bf16 => 1.5e-2,
        };
        check_close(actual, expected, relative_tolerance, absolute_tolerance)
    });
}

/// For a general kernel, whose outputs have the same dtypes on every back end, and are exact up to those dtypes.
#[track_caller]
pub fn assert_matches_reference_in_dtype<T: Outputs>(case: &str, operation: impl Fn(&dyn Backend) -> Result<T>) {
    compare_outputs(
        case,
        |backend, _| operation(backend),
        |_, actual, expected| {
            if actual.dtype() != expected.dtype() {
                return Err(format!("expected {}, got {}", expected.dtype(), actual.dtype()));
            }
            // The last bit of a bf16 is at most 2^-7 of its value.
            check_close(actual, expected, if expected.dtype() == DType::Bf16 { 1.0 / 128.0 } else { 1e-5 }, 0.0)
        },
    );
}

/// An error describes a mismatch.
type Comparison = std::result::Result<(), String>;

/// Calls `compare(backend, actual, expected)` for each output of `operation` on each back end.
#[track_caller]
fn compare_outputs<T: Outputs>(
    case: &str,
    operation: impl Fn(&dyn Backend, Cast) -> Result<T>,
    compare: impl Fn(&dyn Backend, &Tensor, &Tensor) -> Comparison,
) {
    let run = |backend: &dyn Backend| {
        let outputs = operation(backend, &|tensor| backend.cast_to_activation_dtype(tensor).unwrap());
        outputs.unwrap_or_else(|cause| panic!("{case} on {}: {cause}", backend.name())).into_vec()
    };
    let expected_outputs = run(&Reference);
    for backend in BACKENDS.iter().map(|backend| &**backend) {
        poison_free_memory(backend);
        let outputs = run(backend);
        assert_eq!(outputs.len(), expected_outputs.len(), "{case} on {}", backend.name());
        for (index, (actual, expected)) in outputs.iter().zip(&expected_outputs).enumerate() {
            if let Err(mismatch) = compare(backend, actual, expected) {
                panic!("{case}, output {index}, on {}: {mismatch}", backend.name());
            }
        }
    }
}

/// A pool reuses freed memory, so this leaves a NaN in any element that the next kernel fails to write.
fn poison_free_memory(backend: &dyn Backend) {
    if std::env::var_os("CHECKRAIL_CUDA_UNPOOLED").is_none() {
        drop(backend.cast_to_activation_dtype(&Tensor::full([1, 1, 1, 1 << 20], f32::NAN).unwrap()));
    }
}

/// `relative_tolerance` is a fraction of the largest finite magnitude in `expected`.
fn check_close(actual: &Tensor, expected: &Tensor, relative_tolerance: f32, absolute_tolerance: f32) -> Comparison {
    if actual.shape() != expected.shape() {
        return Err(format!("expected shape {:?}, got {:?}", expected.shape(), actual.shape()));
    }
    let actual = actual.to_vec().map_err(|cause| cause.to_string())?;
    let expected = expected.to_vec().map_err(|cause| cause.to_string())?;
    let finite_magnitudes = expected.iter().filter(|value| value.is_finite()).map(|value| value.abs());
    let tolerance = absolute_tolerance + relative_tolerance * finite_magnitudes.fold(0.0, f32::max);
    for (index, (actual, expected)) in actual.into_iter().zip(expected).enumerate() {
        let is_close = actual == expected || (actual - expected).abs() <= tolerance;
        if !(is_close || actual.is_nan() && expected.is_nan()) {
            return Err(format!("expected {expected} at index {index}, got {actual}"));
        }
    }
    Ok(())
}
