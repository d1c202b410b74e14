//! The loop of every rank but rank 0. Rank 0 owns the run directory and the clock, validates, and broadcasts a
//! [`StepCommand`] after each backward pass.

use std::path::{Path, PathBuf};

use checkrail_engine::{Backend, HostCommunicator, ProcessGroup};
use checkrail_findings::{Code, Finding, Result};
use checkrail_weights::WeightFile;

use crate::checkpoint::{TrainState, UpdateFactors};
use crate::progress::FindingPrinter;
use crate::run_directory::RunDirectory;
use crate::settings::TrainerConfig;
use crate::step_runner::StepRunner;
use crate::task::Task;

/// What every rank does with a step's gradients.
#[derive(Clone, Copy)]
pub(crate) enum StepCommand {
    Update(UpdateFactors),
    /// Discard them and restore the last checkpoint, which was saved at `step`.
    Rollback {
        step: u64,
    },
    Stop,
}

impl StepCommand {
    /// Returns rank 0's command on every rank. The other ranks' `self` is ignored.
    pub fn broadcast(self, communicator: &dyn HostCommunicator) -> Result<Self> {
        let encoded = match self {
            Self::Update(UpdateFactors { learning_rate, gradient_scale }) => [0.0, learning_rate, gradient_scale],
            Self::Rollback { step } => [1.0, step as f64, 0.0],
            Self::Stop => [2.0, 0.0, 0.0],
        };
        Ok(match communicator.all_gather(&encoded)?[..] {
            [0.0, learning_rate, gradient_scale, ..] => Self::Update(UpdateFactors { learning_rate, gradient_scale }),
            [1.0, step, ..] => Self::Rollback { step: step as u64 },
            _ => Self::Stop,
        })
    }

    fn receive(communicator: &dyn HostCommunicator) -> Result<Self> {
        Self::Stop.broadcast(communicator)
    }
}

/// Returns rank 0's `run_path` on every rank, as an absolute path. Rank 0 calls it once its first checkpoint is saved,
/// with `None` if the run has no step to take. The other ranks' `run_path` is ignored.
pub fn broadcast_run_path(communicator: &dyn HostCommunicator, run_path: Option<&Path>) -> Result<Option<PathBuf>> {
    let make_absolute = |path| std::path::absolute(path).map_err(|cause| Finding::cannot_read(path, cause));
    let absolute_path = run_path.map(make_absolute).transpose()?.unwrap_or_default();
    let bytes = communicator.broadcast(absolute_path.to_string_lossy().as_bytes())?;
    Ok((!bytes.is_empty()).then(|| String::from_utf8_lossy(&bytes).as_ref().into()))
}

/// Opens the last checkpoint that rank 0 saved in `run_path`.
pub fn open_shared_checkpoint(run_path: &Path) -> Result<WeightFile> {
    WeightFile::open(&RunDirectory::last_checkpoint_path(run_path))
        .map_err(|finding| finding.hint("put --out where every rank can read it"))
}

/// Takes steps until rank 0 stops. `state` must have been restored from the last checkpoint in `run_path`.
pub fn run_worker(
    task: &impl Task,
    config: &TrainerConfig,
    backend: &dyn Backend,
    communicator: &dyn HostCommunicator,
    state: TrainState,
    run_path: &Path,
) -> Result<()> {
    let mut state = state.with_param_groups(task);
    let process_group = ProcessGroup::new(communicator, backend)?;
    let mut step_runner = StepRunner::new(task, config, backend, Some(&process_group));
    let mut printer = FindingPrinter::default();
    loop {
        let result = step_runner.compute_gradients(state.params(), state.step(), false);
        step_runner.findings.drain(..).for_each(|finding| printer.print_finding(&finding));
        let output = match result {
            // Failing here could end the job before rank 0 has saved the run. Rank 0 reports the error.
            Err(finding) if finding.code == Code::DataLost => return StepCommand::receive(communicator).map(drop),
            result => result?,
        };
        match StepCommand::receive(communicator)? {
            StepCommand::Update(factors) => state.apply_gradients(backend, output.gradients, factors)?,
            StepCommand::Rollback { step } => {
                state.restore(&open_shared_checkpoint(run_path)?)?;
                if state.step() != step {
                    let finding = Finding::error(
                        Code::Ranks,
                        format!("this rank read the checkpoint of step {}, but rank 0 saved step {step}", state.step()),
                    );
                    return Err(finding.file(run_path).hint("continue with --resume"));
                }
            }
            StepCommand::Stop => return Ok(()),
        }
    }
}
