//! The duration and the peak memory of a run, from its workload and the constants of its device.

use std::time::Duration;

use checkrail_engine::{Param, ParamKind, Params};
use checkrail_findings::Result;

use super::Target;
use super::phases::{PHASE_COUNT, Phase, StepDurations};
use crate::memory::MemoryBudget;
use crate::settings::TrainerConfig;

struct DeviceConstants {
    /// The FLOP/s of a step, with convolutions counted by the direct method, as a fraction of the device's peak.
    efficiency: f64,
    /// The bytes per second that the optimizer's passes over the parameters reach.
    memory_bandwidth: f64,
    /// The fixed cost of a step or of an inference pass.
    latency_seconds: f64,
    /// The memory that is not in tensors.
    overhead_bytes: f64,
}

/// The savings of Winograd convolutions offset the operations that are not GEMMs. The overhead is the program, the data
/// set's labels, the loader and each thread's scratch buffers.
const CPU: DeviceConstants =
    DeviceConstants { efficiency: 0.95, memory_bandwidth: 2.5e10, latency_seconds: 0.0, overhead_bytes: 9e7 };
/// The overhead is the libraries' kernels and workspaces, and the fragmentation of the memory pool.
const GPU: DeviceConstants =
    DeviceConstants { efficiency: 0.5, memory_bandwidth: 1e12, latency_seconds: 2e-3, overhead_bytes: 5e8 };

/// Other load on the machine can only lower a measurement of its speed, so the fastest of several counts.
const BENCHMARK_COUNT: usize = 5;
const BENCHMARK_DURATION: Duration = Duration::from_millis(8);
/// The peak FLOP/s of a back end that cannot measure its own.
const FALLBACK_PEAK_FLOPS: f64 = 1e9;
/// The memory of the parameters and of the packed copy that validation makes, as a multiple of the former.
const PARAM_MEMORY_FACTOR: f64 = 1.7;

/// What a task computes and stores, apart from its parameters and their optimizer state.
#[derive(Clone, Copy, Debug, Default)]
pub struct Workload {
    pub epoch_sample_count: usize,
    /// The FLOPs of the forward and backward pass of a mean training sample.
    pub sample_flops: f64,
    /// The peak activation memory of the largest training sample.
    pub sample_activation_bytes: f64,
    /// The FLOPs of one whole validation.
    pub validation_flops: f64,
    /// The number of inference passes in one validation, each of which costs the device's latency.
    pub validation_pass_count: usize,
    /// The FLOPs of inference on a mean sample.
    pub prediction_flops: f64,
    /// The peak activation memory of a validation.
    pub validation_activation_bytes: f64,
    /// The host memory for caches, decoding and predictions, which a GPU's budget excludes.
    pub host_bytes: usize,
    /// The first steps, if they cost less than the FLOPs above.
    pub phases: [Phase; PHASE_COUNT],
}

/// The speed of one rank's device.
#[derive(Clone, Copy)]
pub struct DeviceSpeed {
    pub flops_per_second: f64,
    memory_budget: MemoryBudget,
}

impl DeviceSpeed {
    pub fn measure(Target { backend, memory_budget }: Target) -> Result<Self> {
        let mut peak_flops = 0.0_f64;
        for _ in 0..BENCHMARK_COUNT {
            peak_flops = peak_flops.max(backend.measure_peak_flops(BENCHMARK_DURATION)?.unwrap_or(FALLBACK_PEAK_FLOPS));
        }
        Ok(Self { flops_per_second: get_constants(memory_budget).efficiency * peak_flops, memory_budget })
    }

    /// Estimates a step whose samples cost `sample_flops` each, and that updates parameters of `trained_bytes`.
    pub fn estimate_step_seconds(&self, config: &TrainerConfig, sample_flops: f64, trained_bytes: f64) -> f64 {
        let device = get_constants(self.memory_budget);
        let batch_size = self.memory_budget.get_per_rank_batch_size(config.batch) as f64;
        // A step reads and writes each state tensor, and makes about six more passes over each trained parameter.
        let pass_count = 2.0 * config.state_tensors_per_param() as f64 + 6.0;
        batch_size * sample_flops / self.flops_per_second
            + pass_count * trained_bytes / device.memory_bandwidth
            + device.latency_seconds
    }
}

fn get_constants(memory_budget: MemoryBudget) -> DeviceConstants {
    if memory_budget.is_gpu { GPU } else { CPU }
}

#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct CostEstimate {
    /// The duration of the run.
    pub seconds: f64,
    /// The peak memory in bytes, with the largest batch.
    pub memory: u64,
    /// The number of values in the parameters.
    pub weights: usize,
    /// The number of training samples at the start of the run that cost as much as the first validation.
    #[serde(skip)]
    pub validation_cost_in_samples: f64,
    /// The duration of inference on a mean sample.
    #[serde(skip)]
    pub prediction_seconds: f64,
    #[serde(skip)]
    pub step_durations: StepDurations,
}

impl CostEstimate {
    pub(super) fn compute(
        workload: &Workload,
        params: &Params,
        config: &TrainerConfig,
        target: Target,
    ) -> Result<Self> {
        let is_gpu = target.memory_budget.is_gpu;
        let device = get_constants(target.memory_budget);
        let batch_size = target.memory_budget.get_per_rank_batch_size(config.batch) as f64;
        let get_bytes = |param: &Param| param.value.size_in_bytes() as f64;
        let param_bytes: f64 = params.iter().map(get_bytes).sum();
        let trainable_bytes: f64 =
            params.iter().filter(|param| param.kind == ParamKind::Trainable).map(get_bytes).sum();
        let state_tensor_count = config.state_tensors_per_param() as f64;

        let speed = DeviceSpeed::measure(target)?;
        let validation_interval = config.steps_per_epoch(workload.epoch_sample_count) * config.validate_every;
        let estimate_validation = |flops: f64| {
            flops / speed.flops_per_second + workload.validation_pass_count as f64 * device.latency_seconds
        };
        let estimate_step = |phase: Phase| {
            speed.estimate_step_seconds(config, phase.sample_flops, phase.trained_bytes)
                + estimate_validation(phase.validation_flops) / validation_interval as f64
        };
        let Workload { sample_flops, validation_flops, phases, .. } = *workload;
        let full_phase = Phase { end_step: u64::MAX, sample_flops, validation_flops, trained_bytes: trainable_bytes };
        let step_durations = StepDurations {
            phase_end_steps: phases.map(|phase| phase.end_step),
            phase_seconds: phases.map(estimate_step),
            full_seconds: estimate_step(full_phase),
        };
        let seconds = config.estimate_seconds(workload.epoch_sample_count, |step_count| {
            // The last step is validated even if its interval is not complete.
            let missing_steps = step_count.next_multiple_of(validation_interval) - step_count;
            step_durations.sum_seconds(0..step_count)
                + estimate_validation(validation_flops) * missing_steps as f64 / validation_interval as f64
        });
        let first_phase = phases.into_iter().find(|phase| phase.end_step > 0).unwrap_or(full_phase);

        let state_bytes = PARAM_MEMORY_FACTOR * param_bytes + state_tensor_count * trainable_bytes;
        let activation_bytes =
            (batch_size * workload.sample_activation_bytes).max(workload.validation_activation_bytes);
        let host_bytes = if is_gpu { 0.0 } else { workload.host_bytes as f64 };
        Ok(Self {
            seconds,
            memory: (device.overhead_bytes + state_bytes + activation_bytes + host_bytes) as u64,
            weights: param_bytes as usize / size_of::<f32>(),
            validation_cost_in_samples: validation_flops / first_phase.sample_flops,
            prediction_seconds: workload.prediction_flops / speed.flops_per_second + device.latency_seconds,
            step_durations,
        })
    }
}
