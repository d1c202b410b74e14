//! `checkrail train`

use std::path::PathBuf;

use checkrail_config::Overrides;
use checkrail_findings::{Result, format_count};
use checkrail_train::RunDirectory;

use super::flags::TrainFlags;
use super::output::{format_score_table, report_error, write_stdout};
use super::signals::{INTERRUPT, register_interrupt_handlers, register_worker_handlers};
use crate::distributed::run_mpi_worker;
use crate::launcher::{MpiContext, run_with_mpi};
use crate::model::Evaluation;
use crate::run::{Outcome, Run, RunLocation};

#[derive(clap::Args)]
pub struct Arguments {
    /// A directory, a label file or a pipeline.config
    #[arg(required_unless_present_any = ["resume", "config"])]
    data: Option<String>,
    /// Resume this run, or a copy of its last checkpoint in a new run directory; --epochs, --steps or --time extends it
    #[arg(long, value_name = "RUN", conflicts_with = "out")]
    resume: Option<PathBuf>,
    #[command(flatten)]
    flags: TrainFlags,
}

/// Opens the run at `location`, prints its plan, and trains until the end or until a signal arrives.
pub fn train_until_interrupted(
    overrides: &Overrides,
    location: RunLocation,
    mpi: Option<&MpiContext>,
) -> Result<Outcome> {
    let run = Run::open_and_print_with_mpi(overrides, location, mpi, &INTERRUPT)?;
    register_interrupt_handlers("saving the run");
    run.train_with_mpi(&INTERRUPT, mpi)
}

fn print_outcome(outcome: &Outcome) -> Result<()> {
    if let Some(bytes) = outcome.gpu_memory {
        write_stdout(format_args!("peak GPU memory for tensors: {} MiB", bytes >> 20))?;
    }
    if let Some(best) = &outcome.best {
        write_stdout(match best {
            Evaluation::Voice(scores) => {
                format!("the best model, on {}: {scores}", format_count(scores.clips, "validation clip"))
            }
            Evaluation::Detector(scores) => {
                let images = format_count(scores.images, "validation image");
                format!("the best model, on {images}:\n{}", format_score_table(scores))
            }
        })?;
    }
    let steps = format_count(outcome.steps as usize, "step");
    let report_path = RunDirectory::report_path(&outcome.run);
    write_stdout(format_args!("saved {} after {steps}; see {}", outcome.run.display(), report_path.display())).map(drop)
}

pub fn run(arguments: Arguments) -> Result<()> {
    let run_rank = |mpi: Option<&MpiContext>| {
        if let Some(mpi) = mpi.filter(|mpi| mpi.communicator.rank() > 0) {
            register_worker_handlers();
            return run_mpi_worker(mpi);
        }
        let overrides = arguments.flags.to_overrides(arguments.data.as_deref())?;
        let location =
            arguments.resume.as_deref().map_or(RunLocation::New(arguments.flags.out.as_deref()), RunLocation::Resumed);
        print_outcome(&train_until_interrupted(&overrides, location, mpi)?)
    };
    run_with_mpi(run_rank, report_error)
}
