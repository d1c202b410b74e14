//! Checks a GPU's results against another back end's, and measures its GEMM throughput.

use std::time::{Duration, Instant};

use rand::RngExt;

use super::launch::Cuda;
use super::library_op::GemmShape;
use super::ops::gemm::gemm;
use crate::{Backend, ConvGeometry, ConvWeights, DType, Epilogue, Result, Shape, Size, Tensor, derive_rng};

fn random_tensor(shape: Shape) -> Result<Tensor> {
    let mut tensor = Tensor::full(shape, 0.0)?;
    let mut rng = derive_rng(0, "trial", shape.map(|axis| axis as u64));
    tensor.as_f32_slice_mut()?.fill_with(|| rng.random_range(-1.0..1.0));
    Ok(tensor)
}

/// The output and both gradients of two convolutions. On a GPU, the first uses cuDNN and the second cuBLASLt.
fn run_test_layers(backend: &dyn Backend) -> Result<Vec<Vec<f32>>> {
    let shape = [2, 48, 48, 32];
    let mut results = Vec::new();
    let input = backend.cast_to_activation_dtype(&random_tensor(shape)?)?;
    let bias = random_tensor([1, 1, 1, 32])?;
    for kernel_size in [3, 1] {
        let weight = random_tensor([kernel_size, kernel_size, 32, 32])?;
        let weights = ConvWeights::new(&weight, ConvGeometry::square(kernel_size, 1));
        let output =
            backend.conv(&input, weights, Epilogue { bias: Some(&bias), relu: true, ..Epilogue::default() })?;
        let epilogue = Epilogue { relu_mask: Some(&input), ..Epilogue::default() };
        let input_grad = backend.conv_backward_data(&output, weights, shape, epilogue)?;
        let weight_grad = backend.conv_backward_weight(&output, weights, &input)?;
        results.extend([output.to_vec()?, input_grad.to_vec()?, weight_grad.to_vec()?]);
    }
    Ok(results)
}

impl Cuda {
    /// Whether this GPU's convolutions agree with those of `reference`, up to rounding.
    pub fn matches_reference(&self, reference: &dyn Backend) -> Result<bool> {
        let relative_tolerance = if [self.dtype, reference.dtype()].contains(&DType::Bf16) { 2e-2 } else { 1e-4 };
        let is_close = |(actual, expected): (Vec<f32>, Vec<f32>)| {
            let tolerance = relative_tolerance * expected.iter().fold(0.0, |max: f32, value| max.max(value.abs()));
            actual.iter().zip(&expected).all(|(actual, expected)| (actual - expected).abs() <= tolerance)
        };
        Ok(run_test_layers(self)?.into_iter().zip(run_test_layers(reference)?).all(is_close))
    }
}

/// Multiplies square matrices for about `duration`, and returns the floating-point operations per second.
pub fn measure_peak_flops(cuda: &Cuda, duration: Duration) -> Result<f64> {
    const MATRIX_SIZE: usize = 2048;
    let rows = cuda.cast_to_activation_dtype(&random_tensor([1, 1, 8, MATRIX_SIZE])?)?;
    let matrix = cuda.resize_nearest(&rows, Size::new(MATRIX_SIZE, 1))?;
    let shape = GemmShape::new(MATRIX_SIZE, MATRIX_SIZE, MATRIX_SIZE);
    let measure_seconds_per_gemm = |repeat_count: u32| -> Result<f64> {
        let start = Instant::now();
        (0..repeat_count).try_for_each(|_| gemm(cuda, shape, &matrix, &matrix, false).map(drop))?;
        cuda.device.synchronize(&mut *cuda.device.stream_state()?)?;
        Ok(start.elapsed().as_secs_f64() / f64::from(repeat_count))
    };
    // The first call also creates the plan.
    measure_seconds_per_gemm(1)?;
    let repeat_count = (duration.as_secs_f64() / measure_seconds_per_gemm(1)?).clamp(1.0, 200.0) as u32;
    Ok(2.0 * (MATRIX_SIZE as f64).powi(3) / measure_seconds_per_gemm(repeat_count)?)
}
