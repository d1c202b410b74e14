//! Convolutions and their gradients.

use checkrail_engine::*;

use crate::backends::BACKENDS;
use crate::support::*;

/// A gradient like that of a detection loss: zero on most pixels.
fn random_sparse_tensor(shape: Shape, seed: u64) -> Tensor {
    let mut tensor = random_tensor(shape, seed);
    for (pixel, values) in tensor.as_f32_slice_mut().unwrap().chunks_mut(shape[3].max(1)).enumerate() {
        if pixel % 37 > 2 {
            values.fill(0.0);
        }
    }
    tensor
}

/// Each case is an input shape, the number of output channels, and a geometry.
fn list_cases() -> Vec<(Shape, usize, ConvGeometry)> {
    let square = ConvGeometry::square;
    let causal =
        ConvGeometry { kernel: [1, 3], stride: [1, 1], dilation: [1, 9], pad_before: [0, 18], pad_after: [0, 0] };
    vec![
        ([0, 5, 5, 8], 8, square(3, 1)),
        ([0, 7, 7, 16], 5, square(7, 1).without_padding()),
        ([2, 0, 5, 8], 8, square(3, 2)),
        ([1, 2, 2, 3], 4, square(3, 1).without_padding()),
        ([1, 1, 1, 1], 1, square(1, 1)),
        ([1, 1, 1, 3], 64, square(7, 2)),
        ([2, 23, 19, 3], 64, square(7, 2)),
        ([3, 7, 5, 13], 17, square(3, 1)),
        ([2, 11, 13, 31], 67, square(3, 2)),
        ([2, 8, 6, 64], 48, square(1, 2)),
        ([1, 29, 17, 7], 3, square(1, 1)),
        ([1, 5, 7, 600], 301, square(1, 1)),
        ([1, 3, 3, 257], 40, square(1, 1)),
        ([11, 7, 7, 24], 37, square(7, 1).without_padding()),
        ([2, 1, 41, 10], 20, causal),
        ([1, 9, 9, 5], 7, ConvGeometry { pad_before: [0, 0], ..square(3, 2) }),
        ([1, 12, 11, 6], 9, ConvGeometry { dilation: [2, 3], ..square(3, 3) }),
        // Few output channels: kn2row.
        ([2, 13, 11, 97], 12, square(3, 1)),
        ([0, 4, 5, 32], 2, square(3, 1)),
        ([1, 2, 9, 32], 3, square(3, 1).without_padding()),
        ([3, 6, 23, 24], 1, ConvGeometry { kernel: [2, 3], dilation: [1, 4], pad_before: [1, 8], ..square(1, 1) }),
        // Winograd F(2x2, 3x3).
        ([2, 13, 11, 32], 80, square(3, 1)),
        ([1, 1, 197, 48], 32, square(3, 1)),
        ([1, 16, 14, 272], 32, square(3, 1)),
        // Winograd F(4x4, 3x3), in f32.
        ([2, 23, 19, 48], 80, square(3, 1)),
        ([13, 7, 7, 32], 32, square(3, 1)),
        // cuDNN, on a GPU.
        ([2, 61, 67, 16], 8, square(3, 1)),
        ([3, 89, 83, 24], 8, square(3, 2)),
        ([1, 71, 73, 24], 16, square(3, 1).with_dilation(2)),
    ]
}

#[test]
fn conv_and_its_gradients() {
    list_cases()
        .into_iter()
        .for_each(|(shape, output_channels, geometry)| check_conv(shape, output_channels, geometry, false));
}

#[test]
fn depthwise_conv_and_its_gradients() {
    list_cases().into_iter().for_each(|(shape, _, geometry)| check_conv(shape, shape[3], geometry, true));
}

fn check_conv(input_shape: Shape, output_channels: usize, geometry: ConvGeometry, depthwise: bool) {
    let relu_max = depthwise.then_some(0.5);
    let output_shape = geometry.output_shape(input_shape, output_channels);
    let weight_inputs = if depthwise { 1 } else { input_shape[3] };
    let weight = random_tensor([geometry.kernel[0], geometry.kernel[1], weight_inputs, output_channels], 1);
    let input = random_tensor(input_shape, 2);
    let [scale, bias] = [3, 4].map(|seed| random_vector(output_channels, seed));
    let unscaled = ConvWeights { depthwise, ..ConvWeights::new(&weight, geometry) };
    let scaled =
        ConvWeights { scale: Some(&scale), cache_packed_weights: true, allow_reduced_precision: true, ..unscaled };
    let case = format!("{input_shape:?} to {output_channels} channels by {geometry:?}, depthwise {depthwise}");
    assert_matches_reference(&format!("conv {case}"), |backend, cast| {
        let input = cast(&input);
        let residual = cast(&random_tensor(output_shape, 5));
        let bias_relu = Epilogue { bias: Some(&bias), relu: true, ..Epilogue::default() };
        Ok([
            backend.conv(&input, unscaled, Epilogue::F32_OUTPUT)?,
            backend.conv(&input, scaled, bias_relu)?,
            backend.conv(&input, scaled, Epilogue { residual: Some(&residual), relu_max, ..bias_relu })?,
        ])
    });
    for (grad, weights) in [(random_tensor(output_shape, 6), scaled), (random_sparse_tensor(output_shape, 7), unscaled)]
    {
        assert_matches_reference(&format!("conv_backward {case}"), |backend, cast| {
            let [grad, input, residual] = [&grad, &input, &random_tensor(input_shape, 8)].map(cast);
            let epilogue =
                Epilogue { residual: Some(&residual), relu_mask: Some(&input), relu_max, ..Epilogue::default() };
            Ok([
                backend.conv_backward_data(&grad, weights, input_shape, epilogue)?,
                backend.conv_backward_weight(&grad, weights, &input)?,
            ])
        });
    }
}

#[test]
fn weight_gradient_over_more_pixels_than_one_packed_panel() {
    let weight = random_tensor([1, 1, 37, 2], 1);
    let input = random_tensor([1, 331, 301, 37], 2);
    let grad = random_tensor([1, 331, 301, 2], 3);
    let weights = ConvWeights::new(&weight, ConvGeometry::square(1, 1));
    assert_matches_reference("99,631 pixels", |backend, cast| {
        backend.conv_backward_weight(&cast(&grad), weights, &cast(&input))
    });
}

#[test]
fn a_write_invalidates_packed_weights() -> Result<()> {
    let backend = &BACKENDS[0];
    let input = backend.cast_to_activation_dtype(&Tensor::full([1, 1, 1, 2], 1.0)?)?;
    let mut weight = Tensor::full([1, 1, 2, 1], 1.0)?;
    let mut scale = Tensor::from_slice(&[1.0])?;
    let run = |weight: &Tensor, scale: &Tensor| {
        let unscaled = ConvWeights::new(weight, ConvGeometry::square(1, 1));
        let weights = ConvWeights { scale: Some(scale), cache_packed_weights: true, ..unscaled };
        backend.conv(&input, weights, Epilogue::default())?.to_vec()
    };
    assert_eq!(run(&weight, &scale)?, [2.0]);
    weight.as_f32_slice_mut()?[0] = 2.0;
    assert_eq!(run(&weight, &scale)?, [3.0]);
    scale.as_f32_slice_mut()?[0] = 2.0;
    assert_eq!(run(&weight, &scale)?, [6.0]);
    Ok(())
}

#[test]
fn results_do_not_depend_on_the_thread_count() {
    let backend = &BACKENDS[0];
    // The last case has few jobs, whose columns idle threads steal.
    for (shape, output_channels, kernel, stride) in
        [([2, 37, 41, 64], 80, 3, 1), ([2, 37, 41, 64], 80, 3, 2), ([1, 9, 11, 300], 1001, 1, 1)]
    {
        let geometry = ConvGeometry::square(kernel, stride);
        let weight = random_tensor([kernel, kernel, shape[3], output_channels], 1);
        let weights = ConvWeights::new(&weight, geometry);
        let run = |thread_count: usize| {
            rayon::ThreadPoolBuilder::new().num_threads(thread_count).build().unwrap().install(|| {
                let input = backend.cast_to_activation_dtype(&random_tensor(shape, 2)).unwrap();
                let output = backend.conv(&input, weights, Epilogue::default()).unwrap();
                let input_grad = backend.conv_backward_data(&output, weights, shape, Epilogue::default()).unwrap();
                let weight_grad = backend.conv_backward_weight(&output, weights, &input_grad).unwrap();
                (weight_grad.to_vec().unwrap(), backend.channel_sums(&output, &output).unwrap())
            })
        };
        assert!(run(1) == run(7));
    }
}

/// On a GPU with a memory pool, the later iterations replay CUDA graphs.
#[test]
fn repeated_commands_read_their_current_inputs() {
    let shape = [2, 61, 67, 16];
    let weight = random_tensor([3, 3, 16, 16], 1);
    let scale = Tensor::full([1, 1, 1, 16], 0.125).unwrap();
    let weights = ConvWeights { scale: Some(&scale), ..ConvWeights::new(&weight, ConvGeometry::square(3, 1)) };
    for backend in BACKENDS.iter().take(2) {
        let run = |seed: u64| {
            let apply_layer = |input: Tensor, _| {
                backend.conv(&backend.max_pool(&input, ConvGeometry::square(1, 1))?, weights, Epilogue::default())
            };
            let input = backend.cast_to_activation_dtype(&random_tensor(shape, seed)).unwrap();
            (0..5).try_fold(input, apply_layer).unwrap().to_vec().unwrap()
        };
        let expected = [run(2), run(3)];
        assert!(expected[0] != expected[1]);
        for iteration in 0..12 {
            assert!(run(2 + iteration % 2) == expected[iteration as usize % 2], "{}", backend.name());
        }
    }
}

#[test]
fn a_shape_mismatch_or_an_impossible_size_is_an_error() {
    let backend = BACKENDS.last().unwrap();
    let weight = random_tensor([1, 1, 4, 4], 1);
    let weights = ConvWeights::new(&weight, ConvGeometry::square(1, 1));
    let input = random_tensor([1, 2, 2, 5], 2);
    assert!(matches!(backend.conv(&input, weights, Epilogue::default()), Err(Error::Shape { .. })));
    assert!(matches!(Tensor::full([1 << 40, 1 << 20, 1 << 20, 1], 0.0), Err(Error::OutOfMemory { .. })));
}

/// The f32 product `[40, depth]` by `[depth, 40]`, as a 1x1 convolution. Its operands are `lhs(row, k)` and
/// `rhs(column, k)`.
fn multiply(
    backend: &dyn Backend,
    depth: usize,
    lhs: impl Fn(usize, usize) -> f32,
    rhs: impl Fn(usize, usize) -> f32,
) -> Result<Tensor> {
    let input = Vec::from_iter((0..40 * depth).map(|index| lhs(index / depth, index % depth)));
    let input = backend.cast_to_activation_dtype(&Tensor::new([1, 1, 40, depth], &input)?)?;
    let weight = Vec::from_iter((0..40 * depth).map(|index| rhs(index % 40, index / 40)));
    let weight = Tensor::new([1, 1, depth, 40], &weight)?;
    backend.conv(&input, ConvWeights::new(&weight, ConvGeometry::square(1, 1)), Epilogue::F32_OUTPUT)
}

#[test]
fn int16_accumulators_do_not_overflow() {
    for depth in [32, 255, 256, 700] {
        let sign = |index: usize| if index.is_multiple_of(2) { 1.0 } else { -1.0 };
        let constant = |index: usize, _: usize| sign(index);
        assert_matches_reference("parallel vectors", |backend, _| multiply(backend, depth, constant, constant));
        let one_hot = |index: usize, k: usize| f32::from(k == index / 2 % 4) * sign(index);
        assert_matches_reference("one-hot vectors", |backend, _| multiply(backend, depth, one_hot, one_hot));
    }
}

#[test]
fn int16_quantization_scales_are_per_row_and_column() -> Result<()> {
    let scale = |index: usize| 2f32.powi(index as i32 - 25);
    let pattern = |k: usize| (k % 7 + 1) as f32;
    let unscaled_product: f32 = (0..100).map(|k| pattern(k) * pattern(k + 1)).sum();
    for backend in BACKENDS.iter() {
        let output =
            multiply(&**backend, 100, |row, k| scale(row) * pattern(k), |column, k| scale(column) * pattern(k + 1))?;
        for (index, actual) in output.to_vec()?.into_iter().enumerate() {
            let ratio = actual / (scale(index / 40) * scale(index % 40) * unscaled_product);
            assert!((ratio - 1.0).abs() < 1e-3, "{ratio} at {index} on {}", backend.name());
        }
    }
    Ok(())
}

#[test]
fn a_non_finite_value_affects_only_its_row_or_column() -> Result<()> {
    for (backend, non_finite) in BACKENDS.iter().flat_map(|backend| [(backend, f32::NAN), (backend, f32::INFINITY)]) {
        let non_finite_at =
            |target: usize| move |index: usize, k: usize| if (index, k) == (target, 9) { non_finite } else { 1.0 };
        let output = multiply(&**backend, 64, non_finite_at(3), non_finite_at(17))?;
        for (index, actual) in output.to_vec()?.into_iter().enumerate() {
            assert_eq!(
                actual.is_finite(),
                index / 40 != 3 && index % 40 != 17,
                "{actual} at {index} on {}",
                backend.name()
            );
        }
    }
    Ok(())
}
