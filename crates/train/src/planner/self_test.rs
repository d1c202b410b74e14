//! The self-test before `--device auto` trains on a GPU: one step of the run's model must match the CPU's.
//!
//! How far rounding moves a gradient depends on the model, since depth, batch norms and ReLU sign flips amplify it. The
//! tolerance is therefore measured. The reference back end runs a second step with its parameters rounded to bf16, and
//! the tested back end may differ by a multiple of the change that this causes.

use checkrail_engine::{Backend, Gradients, Init, ParamKind, Params, Tape};
use checkrail_findings::{Code, Finding, Result};
use half::bf16;

use super::TaskPlanner;
use crate::device::{Device, Precision};

const SEED: u64 = 0;
/// Replaces the biases that start at zero, so that biases are tested, and fewer ReLUs change sign through rounding.
const BIAS_VALUE: f32 = 0.5;
/// The error that is always accepted, relative to a loss or to the L2 norm of a gradient.
const RELATIVE_TOLERANCE: f64 = 0.05;
/// The error that is always accepted, relative to the total loss or to the norm of the whole gradient. It covers values
/// that are zero apart from rounding.
const TOTAL_TOLERANCE: f64 = 1e-3;
/// Multiplies the change that rounded parameters cause. A bf16 device also rounds each activation and its gradient.
const ROUNDING_FACTOR: f64 = 5.0;
/// A value that rounded parameters change by more than this fraction is ill-conditioned, and only has to be finite.
/// That applies to most gradients below a deep stack of batch norms in training mode.
const MAX_ROUNDING_SENSITIVITY: f64 = 0.15;

/// A loss term or the gradient of a parameter, on the host.
struct StepOutput {
    description: String,
    values: Vec<f32>,
}

struct StepOutputs {
    losses: Vec<StepOutput>,
    gradients: Vec<StepOutput>,
}

fn compute_norm(values: impl Iterator<Item = f32>) -> f64 {
    values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}

impl StepOutput {
    /// Returns the L2 distance to `other`, which is infinite if the lengths differ.
    fn compute_distance(&self, other: Option<&Self>) -> f64 {
        match other.filter(|other| other.values.len() == self.values.len()) {
            Some(other) => compute_norm(self.values.iter().zip(&other.values).map(|(left, right)| left - right)),
            None => f64::INFINITY,
        }
    }
}

fn copy_outputs(gradients: &Gradients, params: &Params) -> Result<StepOutputs> {
    let losses = gradients
        .losses
        .iter()
        .map(|term| StepOutput { description: format!("the `{}` loss", term.name), values: vec![term.mean() as f32] });
    let mut outputs = StepOutputs { losses: losses.collect(), gradients: Vec::new() };
    for (param, gradient) in params.iter().zip(gradients.tensors()) {
        let values = gradient.as_ref().map(|gradient| gradient.to_vec()).transpose()?.unwrap_or_default();
        outputs.gradients.push(StepOutput { description: format!("the gradient of {}", param.name), values });
    }
    Ok(outputs)
}

fn run_step(
    backend: &dyn Backend,
    params: &Params,
    add_losses: impl Fn(&mut Tape) -> Result<()>,
) -> Result<StepOutputs> {
    let mut tape = Tape::training(backend, params);
    add_losses(&mut tape)?;
    copy_outputs(&tape.backward()?, params)
}

fn round_to_bf16(params: &Params) -> Result<Params> {
    let mut rounded = params.clone();
    for param in rounded.iter_mut() {
        param.value.as_f32_slice_mut()?.iter_mut().for_each(|value| *value = bf16::from_f32(*value).to_f32());
    }
    Ok(rounded)
}

/// Returns the largest distance from each of `expected` that passes. `rounded` are the outputs with bf16 parameters.
fn compute_tolerances(expected: &[StepOutput], rounded: &[StepOutput]) -> Vec<f64> {
    let total_norm = compute_norm(expected.iter().flat_map(|output| output.values.iter().copied()));
    let tolerances = expected.iter().enumerate().map(|(index, output)| {
        let norm = compute_norm(output.values.iter().copied());
        let rounding_error = output.compute_distance(rounded.get(index));
        if rounding_error > MAX_ROUNDING_SENSITIVITY * norm {
            return f64::MAX;
        }
        RELATIVE_TOLERANCE * norm + TOTAL_TOLERANCE * total_norm + ROUNDING_FACTOR * rounding_error
    });
    tolerances.collect()
}

/// Describes the first of `actual` that is too far from its counterpart in `expected`, or is not finite.
fn find_mismatch(actual: &[StepOutput], expected: &[StepOutput], tolerances: &[f64]) -> Option<String> {
    expected.iter().zip(tolerances).enumerate().find_map(|(index, (output, &tolerance))| {
        let distance = output.compute_distance(actual.get(index));
        // A reference that has overflowed says nothing about the tested back end.
        let is_mismatch = tolerance.is_finite() && (distance.is_nan() || distance > tolerance);
        is_mismatch
            .then(|| format!("{} differs by {distance:.2e}, and the tolerance is {tolerance:.2e}", output.description))
    })
}

/// Runs the step that `add_losses` defines on both back ends. Returns why `tested` fails, or `None` if it passes.
pub(super) fn compare_steps(
    tested: &dyn Backend,
    reference: &dyn Backend,
    params: &Params,
    add_losses: impl Fn(&mut Tape) -> Result<()>,
) -> Result<Option<String>> {
    let expected = run_step(reference, params, &add_losses)?;
    let rounded = run_step(reference, &round_to_bf16(params)?, &add_losses)?;
    let loss_tolerances = compute_tolerances(&expected.losses, &rounded.losses);
    let gradient_tolerances = compute_tolerances(&expected.gradients, &rounded.gradients);
    drop(rounded);
    Ok(match run_step(tested, params, &add_losses) {
        Ok(actual) => find_mismatch(&actual.losses, &expected.losses, &loss_tolerances)
            .or_else(|| find_mismatch(&actual.gradients, &expected.gradients, &gradient_tolerances)),
        // The memory estimate reports this, with the sizes and a remedy.
        Err(error) if error.code == Code::OutOfMemory => None,
        Err(error) => Some(error.message),
    })
}

/// Returns a note if a training step of `model` on `gpu` does not match the CPU's.
pub(super) fn test_gpu<P: TaskPlanner>(
    planner: &P,
    settings: &P::Settings,
    model: &P::Model,
    params: &Params,
    gpu: &dyn Backend,
) -> Result<Option<Finding>> {
    let mut params = params.clone();
    for param in params.iter_mut() {
        if param.name.ends_with(".bias") && param.kind != ParamKind::Buffer && matches!(param.init, Init::Constant(0.0))
        {
            param.init = Init::Constant(BIAS_VALUE);
        }
    }
    params.initialize(SEED)?;
    planner.prepare_self_test_params(settings, &mut params)?;
    let cpu = Device { device: "cpu".into(), precision: Precision::F32, ..Device::default() }.open_backend()?;
    let mismatch = compare_steps(gpu, &*cpu, &params, |tape| planner.add_self_test_losses(settings, model, tape))?;
    Ok(mismatch.map(|mismatch| {
        let message = format!(
            "this run uses the CPU, because a test step on {} does not match the CPU's: {mismatch}",
            gpu.name()
        );
        Finding::note(Code::NoDevice, message)
            .hint("update the NVIDIA driver, cuDNN and cuBLAS; --device cuda uses the GPU without this test")
    }))
}
