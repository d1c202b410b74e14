//! Small networks of the fused layers, whose gradients pass through each other's epilogues.

use checkrail_engine::*;

use crate::backends::BACKENDS;

struct ImageNetwork {
    stem: Conv2d,
    strided: Conv2d,
    depthwise: Conv2d,
    shortcut: Conv2d,
    lateral: Conv2d,
    hidden: Conv2d,
    head: Conv2d,
}

impl ImageNetwork {
    fn new(train_batch_norm: bool) -> Result<(Self, Params)> {
        let mut params = Params::default();
        let mut conv_bn = |name: &str, channels: [usize; 2], geometry: ConvGeometry| {
            let norm = BatchNorm2d::new(&mut params, &format!("{name}.norm"), channels[1], train_batch_norm)?;
            Conv2d::with_batch_norm(&mut params, name, channels, geometry, norm)
        };
        let network = Self {
            stem: conv_bn("stem", [3, 4], ConvGeometry::square(3, 1))?.with_relu(),
            strided: conv_bn("inner", [4, 5], ConvGeometry::square(3, 2))?.with_relu(),
            depthwise: conv_bn("spatial", [1, 4], ConvGeometry::square(3, 2))?
                .depthwise()
                .with_same_padding(true)
                .with_relu6(),
            shortcut: conv_bn("shortcut", [4, 5], ConvGeometry::square(1, 2))?,
            lateral: Conv2d::with_bias(
                &mut params,
                "lateral",
                [12, 5],
                ConvGeometry::square(1, 1),
                Init::Normal { std: 0.5 },
            )?,
            hidden: Conv2d::linear(&mut params, "hidden", [5, 6], 2)?.with_relu(),
            head: Conv2d::linear(&mut params, "head", [6, 5], 1)?.output_f32(),
        };
        params.initialize(3)?;
        Ok((network, params))
    }

    fn forward_stem(&self, tape: &mut Tape) -> Result<Var> {
        let images = [3, 7].map(|seed: usize| {
            RgbImage { width: 9, height: 7, rgb: (0..189).map(|index| (index * index * seed % 251) as u8).collect() }
                .into()
        });
        let pixels =
            tape.preprocess_images(&images, Size::new(9, 7), &Normalization { mean: [0.5; 3], deviation: [0.3; 3] })?;
        tape.conv(&self.stem, &pixels)
    }

    fn compute_gradients(&self, backend: &dyn Backend, params: &Params, roi_count: usize) -> Result<Gradients> {
        let mut tape = Tape::training(backend, params);
        let stem = self.forward_stem(&mut tape)?;
        let fine = tape.max_pool(&stem, ConvGeometry::square(3, 2))?;
        let shortcut = tape.conv(&self.shortcut, &fine)?;
        let coarse = tape.conv_with_residual(&self.strided, &fine, Some(&shortcut))?;
        let upsampled = tape.resize_nearest(&coarse, &fine)?;
        let depthwise = tape.conv(&self.depthwise, &stem)?;
        let mean = tape.global_avg_pool(&stem)?;
        let parts = [
            tape.dropout(depthwise, 0.3, &mut [(usize::from(u8::MAX), derive_rng(0, "test", []))])?,
            fine.clone(),
            tape.resize_nearest(&mean, &fine)?,
        ];
        let concatenated = tape.cat(&parts, 3)?;
        let merged = tape.conv_with_residual(&self.lateral, &concatenated, Some(&upsampled))?;
        let rois = (0..roi_count).map(|row| Roi {
            level: row % 2,
            image: row / 2 % 2,
            rect: Rect::new(0.3, 0.1 * row as f32, 2.9, 2.2),
        });
        let batch = RoiBatch { rois: rois.collect(), output_size: Size::square(2), method: RoiMethod::RoiAlign };
        let roi_features = tape.roi_extract(&[merged, coarse], batch)?;
        let hidden = tape.conv(&self.hidden, &roi_features)?;
        // The head runs twice, so that the gradients of a shared weight must be summed.
        let logits = tape.conv(&self.head, &hidden)?;
        let deltas = tape.conv(&self.head, &hidden)?;
        let reduction = |name| LossReduction { name, weight: 1.5, normalizer: roi_count };
        let focal = ClassificationLoss::Focal { alpha: 0.75, gamma: 2.0 };
        for kind in [ClassificationLoss::Softmax, ClassificationLoss::Sigmoid, focal] {
            let targets = (0..roi_count).map(|row| SparseTarget { row, column: row % 2, target: row % 4 }).collect();
            tape.add_loss(reduction("class"), &logits, &Loss::CrossEntropy { targets, class_count: 4, kind })?;
        }
        let targets =
            (0..roi_count).map(|row| SparseTarget { row, column: 1, target: [0.1, -2.0, 0.3, 2.0] }).collect();
        tape.add_loss(reduction("box"), &deltas, &Loss::SmoothL1 { targets, beta: 1.0 })?;
        tape.backward()
    }
}

/// `step` must be large enough for the f32 loss to resolve, and small enough to flip few ReLUs.
#[track_caller]
fn assert_finite_differences(
    step: f32,
    params: &Params,
    compute_gradients: impl Fn(&dyn Backend, &Params) -> Result<Gradients>,
) {
    let gradients = compute_gradients(&Reference, params).unwrap();
    for (index, (param, grad)) in params.iter().zip(gradients.tensors()).enumerate() {
        assert_eq!(grad.is_some(), param.kind == ParamKind::Trainable, "{}", param.name);
        let Some(grad) = grad else { continue };
        let compute_loss = |element: usize, step: f32| {
            let mut params = params.clone();
            params.iter_mut().nth(index).unwrap().value.as_f32_slice_mut().unwrap()[element] += step;
            compute_gradients(&Reference, &params).unwrap().loss()
        };
        let mut squared_error = 0.0;
        let mut squared_norm = 0.0;
        for (element, &actual) in grad.as_f32_slice().unwrap().iter().enumerate().step_by(3) {
            let expected = (compute_loss(element, step) - compute_loss(element, -step)) / f64::from(2.0 * step);
            squared_error += (expected - f64::from(actual)).powi(2);
            squared_norm += expected * expected;
        }
        let relative_error = (squared_error / squared_norm).sqrt();
        assert!(relative_error < 0.02, "{}: the relative error is {relative_error}", param.name);
    }
}

#[track_caller]
fn assert_back_ends_agree(params: &Params, compute_gradients: impl Fn(&dyn Backend, &Params) -> Result<Gradients>) {
    let flatten = |backend: &dyn Backend| -> Vec<f32> {
        compute_gradients(backend, params)
            .unwrap()
            .tensors()
            .iter()
            .flatten()
            .flat_map(|grad| grad.to_vec().unwrap())
            .collect()
    };
    let expected = flatten(&Reference);
    for backend in BACKENDS.iter() {
        let squared_error: f32 =
            flatten(&**backend).iter().zip(&expected).map(|(actual, expected)| (actual - expected).powi(2)).sum();
        let relative_error = (squared_error / expected.iter().map(|value| value * value).sum::<f32>()).sqrt();
        let tolerance = if backend.compute_type() == ComputeType::F32 { 1e-4 } else { 0.15 };
        assert!(relative_error < tolerance, "{}: {relative_error}", backend.name());
    }
}

#[test]
fn image_network_gradients_are_correct() -> Result<()> {
    for train_batch_norm in [false, true] {
        let (network, params) = ImageNetwork::new(train_batch_norm)?;
        assert_finite_differences(5e-4, &params, |backend, params| network.compute_gradients(backend, params, 6));
        assert_back_ends_agree(&params, |backend, params| network.compute_gradients(backend, params, 6));
    }
    Ok(())
}

#[test]
fn a_batch_norm_in_evaluation_mode_has_the_folded_output_and_all_gradients() -> Result<()> {
    let (network, mut params) = ImageNetwork::new(true)?;
    params
        .iter_mut()
        .filter(|param| param.kind == ParamKind::Buffer)
        .for_each(|param| param.init = Init::Constant(0.5));
    params.initialize(3)?;
    let compute_gradients = |backend: &dyn Backend, params: &Params, is_inference: bool| {
        let mut tape = Tape::training(backend, params);
        let forward = |tape: &mut Tape| {
            let stem = network.forward_stem(tape)?;
            tape.conv(&network.depthwise.output_f32(), &stem)
        };
        let output = if is_inference { tape.with_inference_mode(forward) } else { tape.with_eval_mode(forward) }?;
        tape.add_scalar_loss(LossReduction { name: "loss", weight: 1.0, normalizer: 100 }, &output)?;
        tape.backward()
    };
    let gradients = compute_gradients(&Reference, &params, false)?;
    assert!((gradients.loss() / compute_gradients(&Reference, &params, true)?.loss() - 1.0).abs() < 1e-5);
    // Two layers, each with a weight, a gamma and a beta.
    assert_eq!(gradients.tensors().iter().flatten().count(), 6);
    assert_back_ends_agree(&params, |backend, params| compute_gradients(backend, params, false));
    Ok(())
}

#[test]
fn a_shared_batch_norm_updates_its_running_statistics_for_each_use() -> Result<()> {
    let mut params = Params::default();
    let norm = BatchNorm2d::new(&mut params, "norm", 1, true)?;
    let layer = Conv2d::with_batch_norm(&mut params, "conv", [1, 1], ConvGeometry::square(1, 1), norm)?;
    params[layer.weight].init = Init::Constant(1.0);
    params.initialize(0)?;
    let mut tape = Tape::training(&Reference, &params);
    for value in [4.0, 8.0] {
        tape.conv(&layer, &Var::constant(Tensor::full([2, 1, 1, 1], value)?))?;
    }
    let gradients = tape.backward()?;
    let mut optimizer = Optimizer::new(&params, OptimizerKind::Sgd { momentum: 0.0 }, 0.0, 0.5)?;
    optimizer.step_count = 10;
    optimizer.step(&Reference, &mut params, gradients, 0.0, 1.0)?;
    assert_eq!(params[norm.running_mean].value.to_vec()?, [0.5 * (0.5 * 4.0) + 0.5 * 8.0]);
    Ok(())
}

#[test]
fn zero_rois_give_zero_loss_and_zero_gradients() -> Result<()> {
    let (network, params) = ImageNetwork::new(true)?;
    for backend in BACKENDS.iter() {
        let gradients = network.compute_gradients(&**backend, &params, 0)?;
        assert_eq!((gradients.loss(), gradients.norm(&**backend)?), (0.0, 0.0));
    }
    Ok(())
}

/// On the CPU, a batch norm's output and gradient are lazy, with per-channel factors and cached channel sums.
#[test]
fn general_operations_accept_the_output_of_a_fused_batch_norm() -> Result<()> {
    let (network, params) = ImageNetwork::new(true)?;
    assert_back_ends_agree(&params, |backend, params| {
        let mut tape = Tape::training(backend, params);
        let stem = network.forward_stem(&mut tape)?;
        let reshaped = tape.reshape(&stem, [2, 7, 3, 12])?;
        let lateral = tape.conv(&network.lateral, &reshaped)?;
        let shortcut = tape.conv(&network.shortcut, &stem)?;
        let shortcut = tape.reshape(&shortcut, [1, 1, 2, 100])?;
        for branch in [stem, lateral, shortcut] {
            let loss = tape.softplus(&branch)?;
            tape.add_scalar_loss(LossReduction { name: "loss", weight: 1.0, normalizer: 1 }, &loss)?;
        }
        tape.backward()
    });
    Ok(())
}

#[test]
fn sequence_network_gradients_are_correct() -> Result<()> {
    let mut params = Params::default();
    let init = Init::Normal { std: 0.7 };
    let table = Embedding::new(&mut params, "table", 4, 4, init)?;
    let projection = Conv2d::with_bias(&mut params, "wider", [4, 8], ConvGeometry::square(1, 1), init)?;
    let highway = GatedLayerNorm::new(&mut params, &["gate".into(), "candidate".into()], 4, 1e-12)?;
    let geometry = ConvGeometry { kernel: [1, 3], stride: [1, 2], pad_after: [0, 1], ..ConvGeometry::square(1, 1) };
    let upsampler =
        ConvTranspose2d::new(&mut params, "upsampler", 4, 4, geometry, init)?.with_bias_init(&mut params, init);
    let mut output_norm = GatedLayerNorm::new(&mut params, &["norm".into()], 4, 1e-12)?;
    output_norm.relu = true;
    output_norm.dropout = 0.2;
    output_norm.output_f32 = true;
    params.initialize(1)?;
    let compute_gradients = |backend: &dyn Backend, params: &Params| {
        let mut tape = Tape::training(backend, params);
        let to_sequences = |lengths: [usize; 2]| lengths.map(|length| SequenceInfo { length, dropout_seed: 9 });
        let embedded = tape.embedding(&table, &[0, 1, 2, 3, 1, 0])?;
        let embedded = tape.reshape(&embedded, [2, 1, 3, 4])?;
        let projected = tape.conv(&projection, &embedded)?;
        let gated = tape.gated_layer_norm(&highway, projected, Some(&embedded), &to_sequences([3, 2]))?;
        let upsampled = tape.conv_transpose(&upsampler, &gated)?;
        let logits = tape.gated_layer_norm(&output_norm, upsampled, None, &to_sequences([6, 4]))?;
        let targets: Vec<f32> = (0..48).map(|index| (index * index % 7) as f32 / 7.0).collect();
        let loss = Loss::BinaryCrossEntropy {
            targets: Tensor::new(logits.shape(), &targets)?,
            lengths: vec![6, 4],
            l1_weight: 0.6,
        };
        tape.add_loss(LossReduction { name: "loss", weight: 1.5, normalizer: 3 }, &logits, &loss)?;
        tape.backward()
    };
    assert_finite_differences(3e-3, &params, compute_gradients);
    let expected = compute_gradients(&Reference, &params)?.norm(&Reference)?;
    for backend in BACKENDS.iter() {
        let tolerance = if backend.dtype() == DType::F32 { 1e-5 } else { 0.1 };
        assert!((compute_gradients(&**backend, &params)?.norm(&Reference)? / expected - 1.0).abs() < tolerance);
    }
    Ok(())
}
