//! Batch norm, and convolutions between two batch norms, which a back end may fuse with their affine maps and sums.

use checkrail_engine::*;

use crate::backends::BACKENDS;
use crate::support::*;

#[test]
fn channel_sums_and_batch_norm_terms() {
    for shape in SHAPES {
        let [gamma, beta] = &[3, 5].map(|seed| random_vector(shape[3], seed));
        let params = BatchNormParams { gamma, beta, epsilon: 1e-3 };
        assert_matches_reference(&format!("channel_sums {shape:?}"), |backend, cast| {
            let [x, y] = [1, 2].map(|seed| cast(&random_tensor(shape, seed)));
            Ok([to_f32_tensor(&backend.channel_sums(&x, &y)?.concat())?, backend.bias_backward(&x)?])
        });
        assert_matches_reference(&format!("batch norm {shape:?}"), |backend, cast| {
            let [input, grad] = [1, 2].map(|seed| cast(&random_tensor(shape, seed)));
            let stats = backend.batch_norm_stats(&input, params)?;
            let BatchNormGradCoefficients { grad_scale, input_scale, offset, gamma_grad, beta_grad } =
                backend.batch_norm_backward_coefficients(&grad, &input, params, &stats)?;
            let BatchStats { mean, variance, unbiased_variance, affine: [scale, bias] } = stats;
            Ok([mean, variance, unbiased_variance, scale, bias, grad_scale, input_scale, offset, gamma_grad, beta_grad])
        });
    }
}

#[derive(Clone, Copy, Debug)]
struct Layer {
    input_shape: Shape,
    /// `None` for a depthwise convolution.
    output_channels: Option<usize>,
    geometry: ConvGeometry,
}

fn list_layers() -> impl Iterator<Item = Layer> {
    let square = ConvGeometry::square;
    let layers = [
        ([0, 5, 5, 8], Some(8), square(1, 1)),
        ([0, 5, 5, 8], None, square(3, 1)),
        ([1, 1, 1, 8], Some(6), square(1, 1)),
        ([3, 23, 19, 37], Some(70), square(1, 1)),
        ([1, 9, 11, 5], Some(3), square(1, 1)),
        ([2, 13, 11, 301], Some(260), square(1, 1)),
        ([2, 13, 11, 40], Some(48), square(1, 2)),
        ([2, 41, 37, 3], Some(32), square(3, 2)),
        ([2, 13, 11, 32], Some(48), square(3, 1)),
        ([70, 2, 2, 8], Some(6), square(2, 1).without_padding()),
        ([2, 19, 47, 83], None, square(3, 1)),
        ([2, 9, 86, 272], None, ConvGeometry { pad_before: [0, 0], ..square(3, 2) }),
        ([1, 17, 65, 9], None, square(5, 3).with_dilation(2)),
        ([2, 10, 85, 75], None, square(3, 2)),
        ([1, 9, 43, 40], None, square(5, 1)),
        ([1, 8, 7, 48], None, square(5, 1)),
        ([2, 9, 11, 40], Some(5), square(3, 1)),
        ([2, 12, 11, 33], Some(40), square(1, 2)),
        ([2, 23, 19, 48], Some(32), square(3, 1)),
    ];
    layers.into_iter().map(|(input_shape, output_channels, geometry)| Layer { input_shape, output_channels, geometry })
}

#[derive(Clone, Copy, Debug, Default)]
struct Fusions {
    /// The input gradient is added to an earlier one.
    accumulates_grad: bool,
    /// The batch norm before the layer adds a residual.
    has_residual: bool,
}

/// Runs `layer` between two batch norms, and checks the channel sums that they need. Returns the output, the input
/// gradient, the fused and the separate weight gradient, the input and the output gradient.
fn run_layer(backend: &dyn Backend, layer: Layer, fusions: Fusions) -> Result<[Tensor; 6]> {
    let Layer { input_shape, geometry, .. } = layer;
    let depthwise = layer.output_channels.is_none();
    let output_channels = layer.output_channels.unwrap_or(input_shape[3]);
    let weight_inputs = if depthwise { 1 } else { input_shape[3] };
    let weight = random_tensor([geometry.kernel[0], geometry.kernel[1], weight_inputs, output_channels], 1);
    let weights = ConvWeights { depthwise, ..ConvWeights::new(&weight, geometry) };
    let output_shape = geometry.output_shape(input_shape, output_channels);
    let [norm_input, earlier_grad, next_norm_grad, next_norm_input] =
        [(input_shape, 2), (input_shape, 3), (output_shape, 4), (output_shape, 5)]
            .map(|(shape, seed)| backend.cast_to_activation_dtype(&random_tensor(shape, seed)).unwrap());

    // bf16 represents these activations exactly, so rounding cannot change the ReLU mask.
    let scale = Tensor::full([1, 1, 1, input_shape[3]], -2.0 - f32::from(fusions.has_residual))?;
    let bias = random_vector(input_shape[3], 6);
    let relu_max = Some(1.5);
    let residual = fusions.has_residual.then_some(&norm_input);
    let epilogue = Epilogue { bias: Some(&bias), residual, relu: true, relu_max, ..Epilogue::default() };
    let input = backend.axpby(ScaledOperand::with_scale(&norm_input, &scale), None, epilogue)?;
    let [grad_scale, input_scale, offset] = [7, 8, 9].map(|seed| random_vector(output_channels, seed));
    let grad = backend.axpby(
        ScaledOperand::with_scale(&next_norm_grad, &grad_scale),
        Some(ScaledOperand::with_scale(&next_norm_input, &input_scale)),
        Epilogue { bias: Some(&offset), ..Epilogue::default() },
    )?;

    let output = backend.conv(&input, weights, Epilogue { collect_batch_stats: true, ..Epilogue::default() })?;
    let residual = fusions.accumulates_grad.then_some(&earlier_grad);
    let epilogue = Epilogue { residual, relu_mask: Some(&input), relu_max, ..Epilogue::default() };
    let [input_grad, fused_weight_grad] = backend.conv_backward(&grad, weights, &input, epilogue)?;
    assert_channel_sums(backend, &output, &output)?;
    assert_channel_sums(backend, &input_grad, &norm_input)?;
    let weight_grad = backend.conv_backward_weight(&grad, weights, &input)?;
    Ok([output, input_grad, fused_weight_grad, weight_grad, input, grad])
}

/// The expected sums are those of the stored values, so the tolerance need not cover the rounding of `x` and `y`.
fn assert_channel_sums(backend: &dyn Backend, x: &Tensor, y: &Tensor) -> Result<()> {
    let [stored_x, stored_y] = [x, y].map(|tensor| Tensor::new(tensor.shape(), &tensor.to_vec().unwrap()).unwrap());
    let [_, square_sums] = Reference.channel_sums(&stored_x, &stored_x)?;
    for (actual, expected) in backend.channel_sums(x, y)?.iter().zip(Reference.channel_sums(&stored_x, &stored_y)?) {
        assert_eq!(actual.len(), expected.len());
        for ((actual, expected), square_sum) in actual.iter().zip(expected).zip(&square_sums) {
            let is_close = (actual - expected).abs() <= 1e-5 * (1.0 + square_sum);
            assert!(is_close, "expected {expected}, got {actual} on {}", backend.name());
        }
    }
    Ok(())
}

#[test]
fn conv_between_batch_norms() {
    for (layer, accumulates_grad) in list_layers().zip([false, false, true].into_iter().cycle()) {
        for has_residual in [false, true] {
            let fusions = Fusions { accumulates_grad, has_residual };
            assert_matches_reference(&format!("{layer:?}, {fusions:?}"), |backend, _| {
                // With a residual, only the input gradient takes another code path.
                Ok(run_layer(backend, layer, fusions)?[if has_residual { 1..2 } else { 0..6 }].to_vec())
            });
        }
    }
}

#[test]
fn results_do_not_depend_on_the_thread_count() {
    for layer in list_layers() {
        let run = |thread_count: usize| {
            rayon::ThreadPoolBuilder::new().num_threads(thread_count).build().unwrap().install(|| {
                let outputs = run_layer(&*BACKENDS[0], layer, Fusions::default()).unwrap();
                let sums = BACKENDS[0].channel_sums(&outputs[0], &outputs[0]).unwrap();
                (sums, outputs.map(|tensor| tensor.to_vec().unwrap()))
            })
        };
        assert!(run(1) == run(7), "{layer:?}");
    }
}

#[test]
fn a_write_invalidates_cached_sums_and_lazy_values() -> Result<()> {
    for backend in BACKENDS.iter().filter(|backend| backend.dtype() == DType::F32) {
        let ones = Tensor::full([1, 10, 10, 1], 1.0)?;
        let one = Tensor::from_slice(&[1.0])?;
        let epilogue = Epilogue { bias: Some(&one), ..Epilogue::default() };
        let mut twos = backend.axpby(ScaledOperand::with_scale(&ones, &one), None, epilogue)?;
        twos.as_f32_slice_mut()?[0] = 12.0;
        let epilogue = Epilogue { collect_batch_stats: true, ..Epilogue::default() };
        let mut output = backend.conv(&twos, ConvWeights::new(&one, ConvGeometry::square(1, 1)), epilogue)?;
        assert_eq!(backend.channel_sums(&output, &output)?[0], [210.0]);
        assert_eq!(backend.channel_sums(&output, &ones)?[1], [210.0]);
        output.as_f32_slice_mut()?[0] = 2.0;
        assert_eq!(backend.channel_sums(&output, &output)?[0], [200.0]);
    }
    Ok(())
}
