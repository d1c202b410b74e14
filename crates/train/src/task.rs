//! The interface between the training loop and a model with its data.

use checkrail_engine::{Backend, ParamGroup, Params, Tape};
use checkrail_findings::{Code, Finding, Level, Result};
use serde_json::Value;

use crate::planner::StepDurations;
use crate::report::LazySections;
use crate::sampler::SampleRef;

/// A model with its training and validation data.
pub trait Task: Sync {
    type Batch: Send + Sync;
    /// A later model replaces the best checkpoint unless its score is below the maximum so far by more than this fraction.
    const BEST_SCORE_TOLERANCE: f64 = 0.0;

    /// Returns one key for each sample of an epoch, such as its aspect ratio or length. Samples with close keys are
    /// batched together, to reduce padding.
    fn bucketing_keys(&self) -> &[f32];

    /// Loads `samples` on the thread pool, concurrently with the previous step. A sample that fails to load is omitted
    /// from the batch, and has a finding.
    fn load_batch(&self, backend: &dyn Backend, samples: &[SampleRef]) -> Result<(Self::Batch, Vec<Finding>)>;

    /// Returns the file names of the sample at `sample_index`, for messages.
    fn describe_sample(&self, sample_index: usize) -> String;

    /// Returns the groups of `params` that have their own learning-rate multiplier, weight decay or first step.
    fn param_groups(&self, _params: &Params) -> Vec<ParamGroup> {
        Vec::new()
    }

    /// Runs the forward pass on `batch` after `step` completed steps, and adds its losses to `tape`.
    fn forward(&self, tape: &mut Tape, batch: &Self::Batch, step: u64) -> Result<()>;

    /// Returns the cost of one validation in units of training samples, or 0 without validation data.
    fn validation_cost(&self) -> f64;

    /// Returns the plan's estimate of each step, if the first steps cost less than the others.
    fn get_step_durations(&self) -> StepDurations {
        StepDurations::default()
    }

    /// Returns the step from which the trained layers no longer change. Early stopping counts from there.
    fn get_last_stage_start(&self) -> u64 {
        0
    }

    /// Returns the number of validation samples. [`Self::validate`] reports each unreadable one as a skipped finding.
    fn get_validation_sample_count(&self) -> usize;

    /// Scores the model with the weights `params` of `step`. Returns `None` without validation data.
    fn validate(&self, backend: &dyn Backend, params: &Params, step: u64) -> Result<Option<Validation<'_>>>;

    /// Returns the likely cause if a finished run scores poorly. `best_details` are the [`Validation::details`] of its
    /// best checkpoint.
    fn diagnose(
        &self,
        _backend: &dyn Backend,
        _params: &Params,
        _step_count: u64,
        _best_details: &Value,
    ) -> Result<Option<Finding>> {
        Ok(None)
    }
}

/// The result of [`Task::validate`].
pub struct Validation<'a> {
    /// The metric that selects the best checkpoint. Higher is better.
    pub score: f64,
    /// The main metrics, formatted for the progress line.
    pub summary: String,
    /// All metrics, as `eval --json` prints them. The metrics log and the best checkpoint store them.
    pub details: Value,
    /// One for each sample that could not be scored.
    pub findings: Vec<Finding>,
    /// The name and content of each image or audio file to save in the run directory.
    pub artifacts: Vec<(&'static str, Vec<u8>)>,
    /// The first one leads the report.
    pub report_sections: LazySections<'a>,
}

/// Splits `results` into the loaded samples and a skipped finding for each of the others. Running out of memory and an
/// internal error are not a sample's fault, so they fail the call.
pub fn partition_load_results<T>(results: Vec<Result<T>>) -> Result<(Vec<T>, Vec<Finding>)> {
    let mut samples = Vec::new();
    let mut findings = Vec::new();
    for result in results {
        match result {
            Ok(sample) => samples.push(sample),
            Err(finding) if matches!(finding.code, Code::OutOfMemory | Code::Internal) => return Err(finding),
            Err(finding) => {
                findings.push(finding.with_level(Level::Skipped).hint("it was readable when it was checked"))
            }
        }
    }
    Ok((samples, findings))
}
