//! Detecting a job that `mpirun` or `srun` started, and its collective operations.

use checkrail_engine::HostCommunicator;
use checkrail_findings::{Code, Finding, Result};

/// This process's part in an MPI job.
pub struct MpiContext<'a> {
    pub communicator: &'a dyn HostCommunicator,
    /// The rank among the processes on this machine.
    pub local_rank: usize,
    /// The number of processes on this machine.
    pub local_world_size: usize,
}

/// The environment variables with the world size: Open MPI's, and that of MPICH or Slurm's PMI.
const WORLD_SIZE_VARIABLES: [&str; 2] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"];

const SLURM_TASK_COUNT_VARIABLE: &str = "SLURM_STEP_NUM_TASKS";

/// Fails if `srun` started several tasks that MPI cannot connect. Each would train alone, in the same run directory.
fn has_multiple_ranks() -> Result<bool> {
    let is_multiple = |name: &str| std::env::var(name).ok().map(|count| count != "1");
    if let Some(result) = WORLD_SIZE_VARIABLES.into_iter().filter_map(is_multiple).max() {
        return Ok(result);
    }
    let has_multiple_tasks = is_multiple(SLURM_TASK_COUNT_VARIABLE) == Some(true);
    if has_multiple_tasks && std::env::var_os("PMIX_RANK").is_none() {
        let hint = format!(
            "use `srun --mpi=pmix` or `--mpi=pmi2`; for an independent run in each task, unset {SLURM_TASK_COUNT_VARIABLE}"
        );
        return Err(Finding::error(Code::Ranks, "srun started several tasks without PMI, so they cannot communicate")
            .hint(hint));
    }
    Ok(has_multiple_tasks)
}

/// Calls `operation` with the MPI context, or with `None` unless a launcher started several ranks.
///
/// If `operation` fails in an MPI job, other ranks may be waiting for this one. So the job is aborted, with the exit
/// status that `report_error` returns after it has printed the error.
pub fn run_with_mpi(
    operation: impl FnOnce(Option<&MpiContext>) -> Result<()>,
    report_error: fn(&Finding) -> u8,
) -> Result<()> {
    if has_multiple_ranks()? { run_mpi_rank(operation, report_error) } else { operation(None) }
}

#[cfg(not(feature = "mpi"))]
fn run_mpi_rank(_: impl FnOnce(Option<&MpiContext>) -> Result<()>, _: fn(&Finding) -> u8) -> Result<()> {
    let finding = Finding::error(Code::Ranks, "MPI started several ranks, and this checkrail was built without it");
    Err(finding.hint("install it with `cargo install --locked --features mpi --path .`"))
}

#[cfg(feature = "mpi")]
use with_mpi::run_mpi_rank;

#[cfg(feature = "mpi")]
mod with_mpi {
    use mpi::Threading;
    use mpi::collective::SystemOperation;
    use mpi::topology::SimpleCommunicator;
    use mpi::traits::{Communicator, CommunicatorCollectives};

    use super::{Code, Finding, HostCommunicator, MpiContext, Result};

    /// The elements of one all-reduce call. A chunk stays in the cache between its copy and its reduction.
    const CHUNK_LENGTH: usize = 1 << 18;

    /// `MPI_COMM_WORLD`.
    struct WorldCommunicator;

    impl HostCommunicator for WorldCommunicator {
        fn rank(&self) -> usize {
            SimpleCommunicator::world().rank() as usize
        }

        fn world_size(&self) -> usize {
            SimpleCommunicator::world().size() as usize
        }

        fn all_gather(&self, values: &[f64]) -> checkrail_engine::Result<Vec<f64>> {
            let mut gathered = vec![0.0; values.len() * self.world_size()];
            if !values.is_empty() {
                SimpleCommunicator::world().all_gather_into(values, &mut gathered[..]);
            }
            Ok(gathered)
        }

        fn all_reduce_sum(&self, values: &mut [f32]) -> checkrail_engine::Result<()> {
            for chunk in values.chunks_mut(CHUNK_LENGTH) {
                let send_buffer = chunk.to_vec();
                SimpleCommunicator::world().all_reduce_into(&send_buffer[..], chunk, SystemOperation::sum());
            }
            Ok(())
        }
    }

    pub fn run_mpi_rank(
        operation: impl FnOnce(Option<&MpiContext>) -> Result<()>,
        report_error: fn(&Finding) -> u8,
    ) -> Result<()> {
        let Some((universe, Threading::Serialized | Threading::Multiple)) =
            mpi::initialize_with_threading(Threading::Serialized)
        else {
            let finding =
                Finding::error(Code::Ranks, "this MPI does not support serialized calls from several threads");
            return Err(finding.hint("use one that has MPI_THREAD_SERIALIZED"));
        };
        let report_panic = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            report_panic(panic);
            SimpleCommunicator::world().abort(1)
        }));
        let local_communicator = universe.world().split_shared(0);
        let context = MpiContext {
            communicator: &WorldCommunicator,
            local_rank: local_communicator.rank() as usize,
            local_world_size: local_communicator.size() as usize,
        };
        operation(Some(&context)).inspect_err(|finding| universe.world().abort(report_error(finding).into()))
    }
}
