//! Validation during training, the best checkpoint, and early stopping.

use std::path::Path;
use std::time::Instant;

use checkrail_findings::{Code, Finding, Result};
use checkrail_weights::{Metadata, WeightFile};
use serde_json::{Value, json};

use super::{Trainer, TrainingLoop};
use crate::load_failures::{count_skipped_samples, exceeds_failure_limit};
use crate::run_directory::RunDirectory;
use crate::task::{Task, Validation};

/// The model in `best.safetensors`. Its step may be later than that of the last checkpoint.
pub(super) struct BestModel {
    pub step: u64,
    pub score: f64,
    pub details: Value,
}

impl BestModel {
    /// Returns `None` if the run in `run_path` has no readable best checkpoint with a score.
    pub fn read(run_path: &Path) -> Option<Self> {
        let metadata = WeightFile::open(&RunDirectory::best_checkpoint_path(run_path)).ok()?.metadata?;
        Some(Self { step: metadata.step, score: metadata.score?, details: metadata.val? })
    }
}

impl<T: Task> TrainingLoop<'_, T> {
    /// Scores the current weights, unless this step is validated already, and saves them if they are the best.
    pub(super) fn validate(&mut self) -> Result<()> {
        let start_time = Instant::now();
        let step = self.step();
        let epoch = self.epoch();
        let Trainer { backend, state, run_directory, metadata, .. } = &mut self.trainer;
        if state.progress.last_validation_step == Some(step) {
            return Ok(());
        }
        let Some(validation) = self.task.validate(*backend, state.inference_params(), step)? else { return Ok(()) };
        let Validation { score, summary, details, findings, artifacts, report_sections } = validation;
        self.schedule.record_validation_time(start_time.elapsed().as_secs_f64());
        let failed_count = count_skipped_samples(&findings);
        let sample_count = self.task.get_validation_sample_count();
        if exceeds_failure_limit(failed_count, sample_count) {
            self.record_findings(findings);
            return self.reject_validation(failed_count, sample_count);
        }
        let record = json!({"step": step, "val": details});
        run_directory.log_metrics(&record)?;
        state.progress.last_validation_step = Some(step);
        // Early stopping does not count the epochs before the score first exceeds 0.
        if state.progress.best.is_none_or(|(max_score, _)| score > max_score || max_score <= 0.0) {
            state.progress.best = Some((score, step));
        }
        let is_best = self.best_model.as_ref().is_none_or(|saved| {
            let max_score = state.progress.best.map_or(saved.score, |(max_score, _)| max_score.max(saved.score));
            score >= (1.0 - T::BEST_SCORE_TOLERANCE) * max_score
        });
        artifacts.iter().try_for_each(|(name, content)| run_directory.save_artifact(step, name, content))?;
        self.progress_bar.print_line(format_args!("epoch {epoch}  {summary}{}", if is_best { "  (best)" } else { "" }));
        if is_best || !self.report_writer.has_validation() {
            let subject = if is_best { "The best model" } else { "The model" };
            self.report_writer.set_validation(format!("{subject}, of step {step}: {summary}"), report_sections);
        }
        if is_best {
            let metadata = Metadata { score: Some(score), val: Some(details.clone()), ..metadata.clone() };
            state.save_model(&RunDirectory::best_checkpoint_path(&run_directory.path), metadata)?;
            self.best_model = Some(BestModel { step, score, details });
        }
        self.last_validation_time = Instant::now();
        self.record_findings(findings);
        self.notify_progress(record);
        Ok(())
    }

    /// Handles a validation in which too many samples were unreadable to give a score. It stops the run, unless that
    /// was a single sample.
    fn reject_validation(&mut self, failed_count: usize, sample_count: usize) -> Result<()> {
        let message = format!(
            "{failed_count} of the {sample_count} validation samples can no longer be read, so there is no score"
        );
        let finding = Finding::skipped(Code::DataLost, message);
        if failed_count > 1 {
            return Err(self.stop_for_unreadable_data(finding)?);
        }
        self.last_validation_time = Instant::now();
        let hint = "restore the validation data; until then, best.safetensors is not updated";
        self.record_findings([finding.hint(hint)]);
        Ok(())
    }

    /// Returns the note to stop with, if the score has not improved for `patience` epochs.
    pub(super) fn check_early_stopping(&self) -> Option<Finding> {
        let patience = self.trainer.config.patience?;
        let (_, best_step) = self.trainer.state.progress.best?;
        let stale_epochs =
            self.step().saturating_sub(best_step.max(self.task.get_last_stage_start())) / self.schedule.steps_per_epoch;
        let epoch = self.epoch();
        (stale_epochs >= patience).then(|| {
            let message =
                format!("stopped after epoch {epoch}: the validation score last improved {stale_epochs} epochs before");
            Finding::note(Code::StoppedEarly, message)
        })
    }
}
