//! Detecting divergence, and rolling back to the last checkpoint with a lower learning rate.

use checkrail_findings::{Code, Finding, Level, Result};
use checkrail_weights::WeightFile;

use super::{Trainer, TrainingLoop};
use crate::run_directory::RunDirectory;
use crate::sampler::SampleRef;
use crate::task::Task;

const MAX_ROLLBACKS: i32 = 5;
/// Each rollback multiplies the learning rate by this factor.
const ROLLBACK_LR_FACTOR: f64 = 0.2;
/// A finite loss counts as diverged above this multiple of the first loss.
const DIVERGENCE_LOSS_RATIO: f64 = 200.0;
/// The number of a diverged batch's samples that its finding names.
const MAX_LISTED_SAMPLES: usize = 8;

impl<T: Task> TrainingLoop<'_, T> {
    /// Returns the peak learning rate after `rollback_count` rollbacks.
    pub(super) fn compute_peak_lr(&self, rollback_count: i32) -> f64 {
        self.trainer.config.lr * ROLLBACK_LR_FACTOR.powi(rollback_count)
    }

    /// Returns whether a step with `loss` and `gradient_norm` has diverged. It records the first `loss` of a run.
    pub(super) fn detect_divergence(&mut self, loss: f64, gradient_norm: f64) -> bool {
        self.trainer.state.progress.first_loss.get_or_insert(loss);
        // The norm is also not finite if the loss is not.
        !gradient_norm.is_finite() || loss > self.compute_loss_limit()
    }

    fn compute_loss_limit(&self) -> f64 {
        DIVERGENCE_LOSS_RATIO * self.trainer.state.progress.first_loss.unwrap_or(0.0).max(1.0)
    }

    fn describe_divergence(&self, loss: f64, samples: &[SampleRef]) -> String {
        let listed_samples = samples.iter().take(MAX_LISTED_SAMPLES);
        let mut files: Vec<String> =
            listed_samples.map(|sample| self.task.describe_sample(sample.sample_index)).collect();
        files.dedup();
        let symptom = if loss.is_finite() && loss <= self.compute_loss_limit() {
            "the gradient was not finite".into()
        } else {
            format!("the loss was {loss:.3e}")
        };
        format!("{symptom} on {}", files.join(", "))
    }

    /// Restores the last checkpoint after `samples` gave the diverged `loss`, and lowers the learning rate. Fails at
    /// step 0, and after [`MAX_ROLLBACKS`] rollbacks.
    pub(super) fn roll_back(&mut self, loss: f64, samples: &[SampleRef]) -> Result<()> {
        let step = self.step();
        let rollback_count = self.trainer.state.progress.rollback_count + 1;
        let peak_lr = self.compute_peak_lr(rollback_count);
        let cause = self.describe_divergence(loss, samples);
        let create_finding =
            |level, message: String| Finding::new(level, Code::Diverged, message).place(format!("step {}", step + 1));
        let Trainer { state, run_directory, .. } = &mut self.trainer;
        if step == 0 || rollback_count > MAX_ROLLBACKS {
            let error = if step == 0 {
                create_finding(Level::Error, format!("{cause}, before any update"))
                    .hint("the initial weights are invalid; give other --weights")
            } else {
                let message = format!("{cause}, even after lowering the learning rate {MAX_ROLLBACKS} times");
                create_finding(Level::Error, message).hint(format!(
                    "the checkpoints are valid; restart with --lr {peak_lr:.0e} or less, and inspect these files"
                ))
            };
            run_directory.findings.add([error.clone()]);
            return Err(error);
        }
        state.restore(&WeightFile::open(&RunDirectory::last_checkpoint_path(&run_directory.path))?)?;
        state.progress.rollback_count = rollback_count;
        run_directory.truncate_metrics(state.step(), state.progress.metrics_length)?;
        let message =
            format!("{cause}; rolled back to step {} with a peak learning rate of {peak_lr:.1e}", state.step());
        self.smoothed_loss = None;
        self.record_findings([
            create_finding(Level::Repaired, message).hint("a lower --lr would avoid repeating these steps")
        ]);
        self.save_last_checkpoint()
    }
}
