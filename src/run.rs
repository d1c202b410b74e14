//! Preparing, resuming and training a run.

use std::path::{self, Path};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use checkrail_config::Overrides;
use checkrail_detect::PlanPurpose;
use checkrail_engine::Backend;
use checkrail_findings::{Code, Finding, MAX_PRINTED_PER_CODE, Result, Summary, write_stderr};
use checkrail_report::Section;
use checkrail_train::{Device, ProgressCallback, RunDirectory, TrainState, Trainer};
use checkrail_weights::{Metadata, get_download_duration};
use serde_json::{Map, Value};

use crate::config::merge_config_files;
use crate::distributed::run_main_rank;
use crate::launcher::MpiContext;
use crate::model::Evaluation;
use crate::plan::Plan;
use crate::resume::{StartingPoint, check_fingerprint, check_run_length};
use crate::settings::select_keys;

/// The result of [`Run::train`].
pub type Outcome = checkrail_train::Outcome<Evaluation>;

/// The directory of a run.
#[derive(Clone, Copy)]
pub enum RunLocation<'a> {
    /// A directory that must be absent or empty. The default is the first unused one of `runs/train`, `runs/train2`, ...
    New(Option<&'a Path>),
    /// A directory that the caller has created for the run, and may have put files in.
    Precreated(&'a Path),
    /// An existing run directory or its last checkpoint. Any other checkpoint is resumed in a new directory.
    Resumed(&'a Path),
}

/// A run that has passed its checks, and has its directory and initial weights.
pub struct Run {
    pub plan: Plan,
    metadata: Metadata,
    plan_sections: Vec<Section>,
    state: TrainState,
    validates_initial_weights: bool,
    run_directory: RunDirectory,
    backend: Arc<dyn Backend>,
    /// When the command began, moved later by the duration of its downloads.
    start_time: Instant,
    progress_callback: Option<ProgressCallback>,
}

impl Run {
    /// Prepares a new run in `output_directory`, or else in the first unused one of `runs/train`, `runs/train2`, ...
    pub fn prepare(overrides: &Overrides, output_directory: Option<&Path>, summary: &mut Summary) -> Result<Self> {
        Self::open(overrides, RunLocation::New(output_directory), None, &AtomicBool::new(false), summary)
    }

    /// Resumes from the last checkpoint in `run_path`. A `time` in `changes` is added to the time spent so far.
    pub fn resume(run_path: &Path, changes: &Overrides, summary: &mut Summary) -> Result<Self> {
        Self::open(changes, RunLocation::Resumed(run_path), None, &AtomicBool::new(false), summary)
    }

    /// Prepares or resumes the run at `location`, and prints its findings and its plan to standard error. If `interrupt`
    /// is set before a new run's directory is created, it fails with [`Code::Interrupted`].
    pub fn open_and_print(overrides: &Overrides, location: RunLocation, interrupt: &AtomicBool) -> Result<Self> {
        Self::open_and_print_with_mpi(overrides, location, None, interrupt)
    }

    pub(crate) fn open_and_print_with_mpi(
        overrides: &Overrides,
        location: RunLocation,
        mpi: Option<&MpiContext>,
        interrupt: &AtomicBool,
    ) -> Result<Self> {
        let mut summary = Summary::default();
        let result = Self::open(overrides, location, mpi, interrupt, &mut summary);
        summary.print_findings_except(result.as_ref().err(), MAX_PRINTED_PER_CODE);
        let run = result?;
        write_stderr(format_args!("{}\n{}", summary.counts, run.plan));
        write_stderr(format_args!("run     {}, from step {}", run.path().display(), run.step()));
        Ok(run)
    }

    /// A new run's directory is created last, after every check has passed.
    fn open(
        overrides: &Overrides,
        location: RunLocation,
        mpi: Option<&MpiContext>,
        interrupt: &AtomicBool,
        summary: &mut Summary,
    ) -> Result<Self> {
        let start_time = Instant::now();
        let earlier_download_duration = get_download_duration();
        let output_directory = if let RunLocation::New(path) = location { path } else { None };
        output_directory.map_or(Ok(()), RunDirectory::check_available)?;
        let StartingPoint { overrides: settings, checkpoint, run_path } = match location {
            RunLocation::Resumed(path) => StartingPoint::load_resumed(path, overrides)?,
            RunLocation::Precreated(path) => {
                StartingPoint::at_step_zero(merge_config_files(overrides, summary)?, Some(path))
            }
            RunLocation::New(_) => StartingPoint::at_step_zero(merge_config_files(overrides, summary)?, None),
        };
        let open_run_directory = || match &run_path {
            Some(path) => RunDirectory::open(path),
            None if interrupt.load(Ordering::Relaxed) => {
                Err(Finding::error(Code::Interrupted, "stopped before the first step"))
            }
            None => RunDirectory::open(&RunDirectory::create_unique(output_directory, "train")?),
        };
        let device = settings.resolve(Device::default())?;
        let result = device.run_in_thread_pool(|| {
            let plan = Plan::build(&settings, checkpoint.as_ref(), &device, mpi, PlanPurpose::Train, summary)?;
            // The plan selects the CPU if the GPU fails its self-test on the model.
            let backend = plan.device().open_backend()?;
            if overrides.contains_key("patience") {
                plan.check_patience()?;
            }
            let mut metadata = plan.build_metadata();
            make_paths_absolute(&mut metadata.settings);
            let mut state = TrainState::new(plan.initialize_params(summary)?, plan.trainer_config())?;
            if let Some(checkpoint) = &checkpoint {
                check_fingerprint(&metadata, checkpoint)?;
                state.restore(checkpoint)?;
                check_run_length(&plan, state.step(), checkpoint)?;
            }
            let has_weights = settings.get_str("weights").is_some_and(|weights| weights != "none");
            let validates_initial_weights =
                has_weights && state.is_pretrained_at_step_zero(plan.trainer_config().seed)?;
            let plan_sections = plan.report_sections(summary);
            let mut run_directory = open_run_directory()?;
            write_initial_files(&mut run_directory, &metadata, summary)?;
            let start_time = start_time + (get_download_duration() - earlier_download_duration);
            Ok(Self {
                plan,
                metadata,
                plan_sections,
                state,
                validates_initial_weights,
                run_directory,
                backend,
                start_time,
                progress_callback: None,
            })
        });
        summary.group_findings();
        result
    }

    /// The run directory.
    pub fn path(&self) -> &Path {
        &self.run_directory.path
    }

    /// The number of completed steps.
    pub fn step(&self) -> u64 {
        self.state.step()
    }

    /// Makes training call `callback` after each step and each validation, with that line of `metrics.jsonl` and the
    /// keys `epoch` and `progress`, the completed fraction of the run.
    pub fn with_progress_callback(self, callback: impl FnMut(&Value) + Send + Sync + 'static) -> Self {
        Self { progress_callback: Some(Box::new(callback)), ..self }
    }

    /// Trains to the end. Setting `interrupt` makes the run save a checkpoint and fail with [`Code::Interrupted`].
    pub fn train(self, interrupt: &AtomicBool) -> Result<Outcome> {
        self.train_with_mpi(interrupt, None)
    }

    pub(crate) fn train_with_mpi(self, interrupt: &AtomicBool, mpi: Option<&MpiContext>) -> Result<Outcome> {
        let trainer = Trainer {
            config: self.plan.trainer_config(),
            backend: &*self.backend,
            run_directory: self.run_directory,
            state: self.state,
            metadata: self.metadata,
            plan_sections: self.plan_sections,
            validates_initial_weights: self.validates_initial_weights,
            start_time: self.start_time,
            interrupt,
            progress_callback: self.progress_callback,
        };
        Ok(run_main_rank(&self.plan, trainer, mpi)?.parse_scores(|scores| self.plan.parse_scores(scores)))
    }
}

/// Writes `config.toml`, `splits.json` and `findings.json`. If the last exists but is unreadable, `summary` reports it.
fn write_initial_files(run_directory: &mut RunDirectory, metadata: &Metadata, summary: &mut Summary) -> Result<()> {
    run_directory.write_config(&metadata.settings, &select_keys(|setting| setting.is_nullable))?;
    run_directory.write_splits(summary)?;
    summary.findings.extend(run_directory.findings.load_saved());
    run_directory.findings.add(summary.findings.iter().cloned());
    run_directory.findings.save()
}

/// Makes the paths in `settings` absolute, so that the run resumes from any working directory.
fn make_paths_absolute(settings: &mut Map<String, Value>) {
    for key in select_keys(|setting| setting.is_path) {
        let path = settings.get(key).and_then(Value::as_str).filter(|&text| text != "none" && Path::new(text).exists());
        if let Some(absolute_path) = path.and_then(|path| path::absolute(path).ok()) {
            settings[key] = absolute_path.to_string_lossy().into();
        }
    }
}
