use checkrail_engine::{
    BinaryOp, Conv2d, ConvGeometry, ConvWeights, DType, Epilogue, Init, Kernels, LossReduction, MatmulArgs, ReduceOp,
    Reference, Shape, StridedCopy, Tensor, UnaryOp, Var, derive_rng,
};
use rand::RngExt;

use super::*;

const GIB: u64 = 1 << 30;
const CHANNELS: usize = 8;

struct TestSettings {
    training: TrainerConfig,
    device: Device,
}

/// Plans two convolutions, with a default batch size of 8 and 1 GiB of activations for each sample.
struct TestPlanner;

fn sample_input(purpose: &str) -> Result<Tensor> {
    let mut rng = derive_rng(0, purpose, []);
    let mut tensor = Tensor::full([2, 6, 6, CHANNELS], 0.0)?;
    tensor.as_f32_slice_mut()?.fill_with(|| rng.random_range(-1.0..1.0));
    Ok(tensor)
}

impl TaskPlanner for TestPlanner {
    type Settings = TestSettings;
    type Model = [Conv2d; 2];
    type Plan = PlannedRun<Self>;
    const MEMORY_HINT: &'static str = "lower --batch";

    fn get_trainer_config(settings: &TestSettings) -> &TrainerConfig {
        &settings.training
    }

    fn get_device_mut(settings: &mut TestSettings) -> &mut Device {
        &mut settings.device
    }

    fn resolve_settings(&mut self, overrides: &Overrides, _summary: &mut Summary) -> Result<TestSettings> {
        let training = overrides.resolve(TrainerConfig { batch: 8, steps: Some(10), ..TrainerConfig::default() })?;
        Ok(TestSettings { training, device: overrides.resolve(Device::default())? })
    }

    fn resolve_batch_settings(
        &self,
        settings: TestSettings,
        overrides: &Overrides,
        _findings: &mut Vec<Finding>,
    ) -> Result<TestSettings> {
        Ok(TestSettings { training: overrides.resolve(settings.training)?, ..settings })
    }

    fn build_model(&self, _settings: &TestSettings) -> Result<(Self::Model, Params)> {
        let mut params = Params::default();
        let mut create_layer = |name| {
            Conv2d::with_bias(&mut params, name, [CHANNELS; 2], ConvGeometry::square(3, 1), Init::Normal { std: 0.2 })
        };
        Ok(([create_layer("first")?.with_relu(), create_layer("second")?.output_f32()], params))
    }

    fn profile_workload(&self, _: &TestSettings, _: &Self::Model, _: &Params, _: Target) -> Result<Workload> {
        Ok(Workload {
            epoch_sample_count: 100,
            sample_flops: 1e6,
            sample_activation_bytes: GIB as f64,
            ..Workload::default()
        })
    }

    fn add_self_test_losses(&self, _settings: &TestSettings, layers: &Self::Model, tape: &mut Tape) -> Result<()> {
        let input = tape.constant(&sample_input("input")?)?;
        let output = layers.iter().try_fold(input, |features, layer| tape.conv(layer, &features))?;
        let reduction = LossReduction { name: "test", weight: 1.0, normalizer: 1 };
        let weighted = tape.mul(&output, &Var::constant(sample_input("loss weights")?))?;
        Ok(tape.add_scalar_loss(reduction, &weighted)?)
    }

    fn create_plan(self, run: PlannedRun<Self>, _findings: &mut Vec<Finding>) -> Self::Plan {
        run
    }
}

/// Plans for `backend` as if it were a GPU with `budget_bytes`. Returns the result and the codes of the findings.
fn plan_for_gpu(
    backend: &dyn Backend,
    budget_bytes: u64,
    overrides: &Overrides,
) -> (Result<PlannedRun<TestPlanner>>, Vec<Code>) {
    let memory_budget = MemoryBudget { bytes: budget_bytes, is_gpu: true, world_size: 1, local_world_size: 1 };
    let mut summary = Summary::default();
    let plan = build_plan(TestPlanner, overrides, Target { backend, memory_budget }, &mut summary);
    (plan, summary.findings.iter().map(|finding| finding.code).collect())
}

#[test]
fn default_batch_size_is_halved_only_until_the_run_fits() {
    for (budget_bytes, expected_size, expected_codes) in [(9 * GIB, 8, vec![]), (3 * GIB, 2, vec![Code::SmallBatch])] {
        let (plan, codes) = plan_for_gpu(&Reference, budget_bytes, &Overrides::default());
        let plan = plan.unwrap();
        assert_eq!((plan.settings.training.batch, codes), (expected_size, expected_codes));
        assert_eq!(plan.estimate.memory / GIB, expected_size as u64);
    }
}

#[test]
fn run_that_cannot_fit_is_an_error() {
    assert_eq!(plan_for_gpu(&Reference, 1, &Overrides::default()).1, [Code::OutOfMemory]);
    let (plan, codes) = plan_for_gpu(&Reference, 3 * GIB, Overrides::default().set("batch", 8));
    assert!(plan.is_err());
    assert_eq!(codes, [Code::OutOfMemory]);
}

#[test]
fn param_specs_reproduce_the_params_of_the_model() {
    let plan = plan_for_gpu(&Reference, 9 * GIB, &Overrides::default()).0.unwrap();
    let list_shapes =
        |params: Params| Vec::from_iter(params.iter().map(|param| (param.name.clone(), param.value.shape())));
    assert_eq!(
        list_shapes(plan.param_specs.create_params().unwrap()),
        list_shapes(TestPlanner.build_model(&plan.settings).unwrap().1)
    );
}

#[test]
fn self_test_accepts_every_cpu_variant_against_the_reference() {
    let settings = TestPlanner.resolve_settings(&Overrides::default(), &mut Summary::default()).unwrap();
    let (model, mut params) = TestPlanner.build_model(&settings).unwrap();
    params.initialize(0).unwrap();
    for variant in checkrail_engine::cpu::variants() {
        let add_losses = |tape: &mut Tape| TestPlanner.add_self_test_losses(&settings, &model, tape);
        assert_eq!(self_test::compare_steps(&*variant.backend, &Reference, &params, add_losses).unwrap(), None);
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kernel {
    Forward,
    BackwardData,
    BackwardWeight,
}

/// The reference back end, with the output of one convolution kernel multiplied by `factor`.
struct FaultyBackend {
    kernel: Kernel,
    factor: f32,
}

impl FaultyBackend {
    fn corrupt_output(&self, kernel: Kernel, mut output: Tensor) -> checkrail_engine::Result<Tensor> {
        if kernel == self.kernel {
            output.as_f32_slice_mut()?.iter_mut().for_each(|value| *value *= self.factor);
        }
        Ok(output)
    }
}

impl Backend for FaultyBackend {}

impl checkrail_engine::Device for FaultyBackend {
    fn name(&self) -> String {
        "faulty".into()
    }

    fn dtype(&self) -> DType {
        DType::F32
    }
}

/// Implements each of these kernels by the reference's.
macro_rules! delegate_to_reference {
    ($($name:ident($($parameter:ident: $type:ty),*);)*) => {$(
        fn $name(&self, $($parameter: $type),*) -> checkrail_engine::Result<Tensor> {
            Reference.$name($($parameter),*)
        }
    )*};
}

impl Kernels for FaultyBackend {
    delegate_to_reference! {
        unary(op: UnaryOp, input: &Tensor);
        unary_backward(op: UnaryOp, grad: &Tensor, input: &Tensor);
        binary(op: BinaryOp, lhs: &Tensor, rhs: &Tensor, output_dtype: DType);
        reduce(op: ReduceOp, input: &Tensor, axes: &[usize]);
        copy_strided(shape: Shape, dtype: DType, copies: &[StridedCopy]);
        index_select(input: &Tensor, axis: usize, indices: &[usize]);
        index_add(source: &Tensor, axis: usize, indices: &[usize], shape: Shape);
        matmul(args: MatmulArgs);
    }

    fn conv(&self, input: &Tensor, weights: ConvWeights, epilogue: Epilogue) -> checkrail_engine::Result<Tensor> {
        self.corrupt_output(Kernel::Forward, Reference.conv(input, weights, epilogue)?)
    }

    fn conv_backward_data(
        &self,
        grad: &Tensor,
        weights: ConvWeights,
        input_shape: Shape,
        epilogue: Epilogue,
    ) -> checkrail_engine::Result<Tensor> {
        self.corrupt_output(Kernel::BackwardData, Reference.conv_backward_data(grad, weights, input_shape, epilogue)?)
    }

    fn conv_backward_weight(
        &self,
        grad: &Tensor,
        weights: ConvWeights,
        input: &Tensor,
    ) -> checkrail_engine::Result<Tensor> {
        self.corrupt_output(Kernel::BackwardWeight, Reference.conv_backward_weight(grad, weights, input)?)
    }
}

/// Returns the `device` setting of the plan for `backend`, and the codes of its findings.
fn select_device(backend: &FaultyBackend, device: &str) -> (String, Vec<Code>) {
    let (plan, codes) = plan_for_gpu(backend, 9 * GIB, Overrides::default().set("device", device).set("batch", 1));
    let plan = plan.unwrap();
    assert_eq!(plan.memory_budget.is_gpu, plan.settings.device.device != "cpu");
    (plan.settings.device.device, codes)
}

#[test]
fn auto_device_falls_back_to_the_cpu_if_a_kernel_is_wrong() {
    for kernel in [Kernel::Forward, Kernel::BackwardData, Kernel::BackwardWeight] {
        for factor in [0.0, 1.5, f32::NAN] {
            let selection = select_device(&FaultyBackend { kernel, factor }, "auto");
            assert_eq!(selection, ("cpu".into(), vec![Code::NoDevice]), "{kernel:?} times {factor}");
        }
    }
}

#[test]
fn auto_device_accepts_an_error_of_bf16_magnitude() {
    let backend = FaultyBackend { kernel: Kernel::Forward, factor: 1.0 + 1.0 / 256.0 };
    assert_eq!(select_device(&backend, "auto"), ("auto".into(), vec![]));
}

#[test]
fn explicit_device_is_not_tested() {
    let backend = FaultyBackend { kernel: Kernel::Forward, factor: 0.0 };
    assert_eq!(select_device(&backend, "cuda"), ("cuda".into(), vec![]));
}
