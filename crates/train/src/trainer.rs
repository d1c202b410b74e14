//! The training loop of rank 0.
//!
//! Weights are validated and saved only after the next batch has given a finite, bounded loss with them. So a diverged
//! run can roll back to any checkpoint.

mod rollback;
mod validation;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use checkrail_engine::{Backend, Gradients, HostCommunicator, ProcessGroup};
use checkrail_findings::{Code, Finding, Level, Result, format_count, group_findings};
use checkrail_report::Section;
use checkrail_weights::Metadata;
use serde_json::{Map, Value, json};
use validation::BestModel;

use crate::checkpoint::{TrainState, UpdateFactors};
use crate::progress::{Progress, format_duration};
use crate::report::ReportWriter;
use crate::run_directory::RunDirectory;
use crate::schedule::Schedule;
use crate::settings::TrainerConfig;
use crate::step_runner::{StepOutput, StepRunner};
use crate::task::Task;
use crate::worker::{StepCommand, broadcast_run_path};

/// An optional checkpoint or validation is postponed until it costs at most this fraction of the time since the last.
const MAX_OVERHEAD_FRACTION: f64 = 0.05;

/// The inputs of a run, apart from its [`Task`].
pub struct Trainer<'a> {
    pub config: &'a TrainerConfig,
    pub backend: &'a dyn Backend,
    pub run_directory: RunDirectory,
    pub state: TrainState,
    /// The header of every checkpoint, apart from the step and the scores.
    pub metadata: Metadata,
    /// The report's sections on the plan and the data.
    pub plan_sections: Vec<Section>,
    /// Whether to validate at step 0, so that a pretrained model can remain the best checkpoint.
    pub validates_initial_weights: bool,
    /// When the command began. The setting `time` counts from here.
    pub start_time: Instant,
    /// Setting this flag makes the run save a checkpoint and stop.
    pub interrupt: &'a AtomicBool,
    pub progress_callback: Option<ProgressCallback>,
}

/// Receives each record of the metrics log as it is written, with the `epoch` and the completed fraction `progress`.
pub type ProgressCallback = Box<dyn FnMut(&Value) + Send + Sync>;

/// The result of a finished run.
#[derive(Clone, Debug)]
pub struct Outcome<Scores = Value> {
    /// The run directory.
    pub run: PathBuf,
    pub steps: u64,
    /// The validation scores of the best checkpoint.
    pub best: Option<Scores>,
    /// The floating-point operations of the training steps, with convolutions counted as direct ones.
    pub flop_count: u64,
    /// The peak bytes of GPU memory that were reserved for tensors.
    pub gpu_memory: Option<u64>,
}

impl Outcome {
    /// Converts the scores from the JSON form that checkpoints store.
    pub fn parse_scores<Scores>(self, parse: impl FnOnce(Value) -> Option<Scores>) -> Outcome<Scores> {
        let Self { run, steps, best, flop_count, gpu_memory } = self;
        Outcome { run, steps, best: best.and_then(parse), flop_count, gpu_memory }
    }
}

struct TrainingLoop<'a, T: Task> {
    task: &'a T,
    trainer: Trainer<'a>,
    schedule: Schedule,
    progress_bar: Progress,
    report_writer: ReportWriter<'a>,
    best_model: Option<BestModel>,
    last_save_time: Instant,
    last_validation_time: Instant,
    smoothed_loss: Option<f64>,
    flop_count: u64,
}

fn report_no_improvement() -> Finding {
    Finding::note(
        Code::LearnedLittle,
        "no validation scored higher than the initial weights, so best.safetensors holds those",
    )
    .hint("train longer or with a lower --lr; last.safetensors holds the final weights")
}

/// Returns whether optional work of `cost_seconds`, last done at `last_time`, stays within [`MAX_OVERHEAD_FRACTION`].
fn is_within_overhead(cost_seconds: f64, last_time: Instant) -> bool {
    cost_seconds <= MAX_OVERHEAD_FRACTION * last_time.elapsed().as_secs_f64()
}

impl Trainer<'_> {
    /// Trains `task` to the end, in a single process or as rank 0 of `communicator`.
    pub fn run(mut self, task: &impl Task, communicator: Option<&dyn HostCommunicator>) -> Result<Outcome> {
        self.state = self.state.with_param_groups(task);
        self.run_directory.truncate_metrics(self.state.step(), self.state.progress.metrics_length)?;
        let best_model = BestModel::read(&self.run_directory.path);
        let schedule = Schedule::new(
            self.config,
            task.bucketing_keys().len(),
            task.validation_cost(),
            self.start_time,
            self.state.progress.seconds,
        )
        .with_step_durations(task.get_step_durations());
        let now = Instant::now();
        TrainingLoop {
            task,
            report_writer: ReportWriter::new(std::mem::take(&mut self.plan_sections)),
            trainer: self,
            schedule,
            progress_bar: Progress::new(),
            best_model,
            last_save_time: now,
            last_validation_time: now,
            smoothed_loss: None,
            flop_count: 0,
        }
        .run(communicator)
    }
}

impl<T: Task> TrainingLoop<'_, T> {
    fn run(mut self, communicator: Option<&dyn HostCommunicator>) -> Result<Outcome> {
        let outcome = self.run_steps(communicator).and_then(|()| self.finalize());
        let status = match &outcome {
            Ok(_) => format!("Finished after {}", format_count(self.step() as usize, "step")),
            Err(finding) => format!("Stopped: {}", finding.message),
        };
        self.write_report(&status);
        let save_result = self.trainer.run_directory.findings.save();
        outcome.and_then(|outcome| save_result.map(|()| outcome))
    }

    fn run_steps(&mut self, communicator: Option<&dyn HostCommunicator>) -> Result<()> {
        let Self { task, trainer: Trainer { config, backend, .. }, .. } = *self;
        self.save_last_checkpoint()?;
        let has_steps = self.step() > 0 || self.schedule.compute_progress(0) < 1.0;
        if let Some(communicator) = communicator {
            broadcast_run_path(communicator, has_steps.then_some(&*self.trainer.run_directory.path))?;
        }
        if !has_steps {
            return Ok(());
        }
        let process_group = communicator.map(|communicator| ProcessGroup::new(communicator, backend)).transpose()?;
        let broadcast = |command: StepCommand| {
            communicator.map_or(Ok(()), |communicator| command.broadcast(communicator).map(drop))
        };
        let mut step_runner = StepRunner::new(task, config, backend, process_group.as_ref());
        loop {
            let step = self.step();
            let start_time = Instant::now();
            let is_finished = self.schedule.compute_progress(step) >= 1.0;
            let result = step_runner.compute_gradients(self.trainer.state.params(), step, is_finished);
            self.record_findings(step_runner.findings.drain(..));
            let StepOutput { gradients, gradient_norm, samples, flop_count } = match result {
                Err(finding) if finding.code == Code::DataLost => {
                    let error = self.stop_for_unreadable_data(finding)?;
                    return broadcast(StepCommand::Stop).and(Err(error));
                }
                result => result?,
            };
            if self.detect_divergence(gradients.loss(), gradient_norm) {
                self.roll_back(gradients.loss(), &samples)?;
                broadcast(StepCommand::Rollback { step: self.step() })?;
                continue;
            }
            let gradient_seconds = start_time.elapsed().as_secs_f64();
            if is_finished || !self.run_periodic_hooks()? {
                return broadcast(StepCommand::Stop);
            }
            let factors = UpdateFactors {
                learning_rate: self.compute_peak_lr(self.trainer.state.progress.rollback_count)
                    * self.schedule.lr_factor(step, config),
                gradient_scale: config.clip_norm.map_or(1.0, |max_norm| (max_norm / gradient_norm).min(1.0)),
            };
            broadcast(StepCommand::Update(factors))?;
            self.flop_count += flop_count;
            self.update_and_log(gradients, factors, gradient_seconds)?;
        }
    }

    fn step(&self) -> u64 {
        self.trainer.state.step()
    }

    fn epoch(&self) -> u64 {
        self.step().div_ceil(self.schedule.steps_per_epoch)
    }

    /// Applies `gradients`, which took `gradient_seconds` to compute, and logs the step.
    fn update_and_log(&mut self, gradients: Gradients, factors: UpdateFactors, gradient_seconds: f64) -> Result<()> {
        let Trainer { config, backend, state, run_directory, .. } = &mut self.trainer;
        let start_time = Instant::now();
        let loss = gradients.loss();
        let losses: Map<_, _> = gradients.losses.iter().map(|term| (term.name.into(), term.mean().into())).collect();
        state.apply_gradients(*backend, gradients, factors)?;
        let step = state.step();
        let seconds = gradient_seconds + start_time.elapsed().as_secs_f64();
        let lr = factors.learning_rate;
        let record = json!({"step": step, "loss": loss, "losses": losses, "lr": lr, "seconds": seconds});
        run_directory.log_metrics(&record)?;
        self.schedule.record_step_time(step - 1, seconds);
        let smoothed_loss = self.smoothed_loss.map_or(loss, |previous| 0.95 * previous + 0.05 * loss);
        self.smoothed_loss = Some(smoothed_loss);
        let total = self.schedule.total_steps.map_or(String::new(), |total| format!("/{total}"));
        let remaining = format_duration(self.schedule.estimate_remaining_seconds(step, config.validate_every));
        let line = format!(
            "epoch {}  step {step}{total}  loss {smoothed_loss:.3}  {:.0} ms/step  {remaining} left",
            self.epoch(),
            1e3 * self.schedule.step_seconds
        );
        self.progress_bar.update(self.schedule.compute_progress(step), line);
        self.notify_progress(record);
        Ok(())
    }

    fn notify_progress(&mut self, mut record: Value) {
        record["epoch"] = self.epoch().into();
        record["progress"] = self.schedule.compute_progress(self.step()).min(1.0).into();
        self.trainer.progress_callback.iter_mut().for_each(|callback| callback(&record));
    }

    /// Validates, saves a checkpoint and writes the report, each if it is due. Returns whether to continue training.
    fn run_periodic_hooks(&mut self) -> Result<bool> {
        let config = self.trainer.config;
        let step = self.step();
        let is_epoch_end = step > 0 && step.is_multiple_of(self.schedule.steps_per_epoch);
        let has_time_to_validate = !self.schedule.has_time_limit()
            || is_within_overhead(self.schedule.estimate_validation_seconds(), self.last_validation_time);
        if step == 0 && self.trainer.validates_initial_weights {
            self.validate()?;
        }
        if is_epoch_end && self.epoch().is_multiple_of(config.validate_every) && has_time_to_validate {
            self.validate()?;
            if let Some(finding) = self.check_early_stopping() {
                self.record_findings([finding]);
                return Ok(false);
            }
        }
        let is_interrupted = self.trainer.interrupt.load(Ordering::Relaxed);
        let is_save_due = self.last_save_time.elapsed().as_secs_f64() >= config.checkpoint_every.0
            || (is_epoch_end && is_within_overhead(self.schedule.save_seconds, self.last_save_time));
        if is_interrupted || is_save_due {
            self.save_last_checkpoint()?;
        }
        if self.report_writer.is_due() {
            let percentage = 100.0 * self.schedule.compute_progress(step);
            self.write_report(&format!("Training: step {step}, {percentage:.0}% done"));
            self.trainer.run_directory.findings.save()?;
        }
        if is_interrupted {
            let run_path = &self.trainer.run_directory.path;
            return Err(Finding::error(Code::Interrupted, format!("stopped at step {step}, and saved"))
                .file(run_path)
                .hint(format!("continue with `checkrail train --resume {}`", run_path.display())));
        }
        Ok(true)
    }

    fn save_last_checkpoint(&mut self) -> Result<()> {
        let start_time = Instant::now();
        let Trainer { state, run_directory, metadata, .. } = &mut self.trainer;
        state.progress.metrics_length = run_directory.sync_metrics()?;
        state.progress.seconds = self.schedule.elapsed_seconds();
        state.save_resumable(&RunDirectory::last_checkpoint_path(&run_directory.path), metadata.clone())?;
        run_directory.findings.save()?;
        self.schedule.save_seconds = start_time.elapsed().as_secs_f64();
        self.last_save_time = Instant::now();
        Ok(())
    }

    /// Writes `report.html`. A failure becomes a finding, and does not stop the run.
    fn write_report(&mut self, status: &str) {
        let Trainer { run_directory, state, .. } = &self.trainer;
        // A resumed run keeps the report of its last validation until it has validated again.
        let would_drop_validation =
            state.progress.last_validation_step.is_some() && !self.report_writer.has_validation();
        if would_drop_validation && RunDirectory::report_path(&run_directory.path).exists() {
            return;
        }
        if let Err(finding) = self.report_writer.write(run_directory, status) {
            self.record_findings([finding.with_level(Level::Skipped)]);
        }
    }

    /// Prints and records those of `findings` that are new. They are saved with the next report or checkpoint.
    fn record_findings(&mut self, findings: impl IntoIterator<Item = Finding>) {
        let new_findings = group_findings(self.trainer.run_directory.findings.add(findings).to_vec());
        new_findings.iter().for_each(|finding| self.progress_bar.print_finding(finding));
    }

    /// Saves a checkpoint, and returns the error that stops the run because of `cause`.
    fn stop_for_unreadable_data(&mut self, cause: Finding) -> Result<Finding> {
        self.save_last_checkpoint()?;
        let run_path = &self.trainer.run_directory.path;
        let message = format!("{}; stopped at step {}, and saved", cause.message, self.step());
        let hint = format!("restore the data, and continue with `checkrail train --resume {}`", run_path.display());
        let error = Finding::error(Code::DataLost, message).file(run_path).hint(hint);
        self.trainer.run_directory.findings.add([error.clone()]);
        Ok(error)
    }

    /// Validates and saves the final weights, and diagnoses a low score.
    fn finalize(&mut self) -> Result<Outcome> {
        if self.step() > 0 {
            self.validate()?;
            self.save_last_checkpoint()?;
        }
        let Trainer { state, run_directory, metadata, backend, .. } = &mut self.trainer;
        let best_model = self.best_model.take();
        run_directory.findings.remove_code(Code::LearnedLittle);
        match &best_model {
            None => state.save_model(&RunDirectory::best_checkpoint_path(&run_directory.path), metadata.clone())?,
            Some(best) => {
                let diagnosis = self.task.diagnose(*backend, state.inference_params(), state.step(), &best.details)?;
                let diagnosis = diagnosis.or_else(|| (best.step == 0 && state.step() > 0).then(report_no_improvement));
                diagnosis.iter().for_each(|finding| self.progress_bar.print_line(finding));
                run_directory.findings.add(diagnosis);
            }
        }
        Ok(Outcome {
            run: run_directory.path.clone(),
            steps: state.step(),
            best: best_model.map(|best| best.details),
            flop_count: self.flop_count,
            gpu_memory: backend.get_memory_info()?.map(|memory| memory.reserved_bytes),
        })
    }
}
