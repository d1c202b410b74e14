//! The training loop, generic over a [`Task`]: settings, learning-rate schedule, rollback after divergence, checkpoints
//! and the run directory.

mod checkpoint;
mod curves;
mod device;
mod finding_log;
mod fine_tuning;
mod load_failures;
mod memory;
pub mod planner;
mod progress;
mod report;
mod run_directory;
mod sampler;
mod schedule;
mod settings;
mod step_runner;
mod task;
mod tensorboard;
mod thread_communicator;
mod trainer;
mod worker;

pub use checkpoint::{TrainState, is_resume_tensor};
pub use device::{Device, Precision};
pub use finding_log::FindingLog;
pub use memory::{MemoryBudget, read_available_memory};
pub use progress::{format_cost, format_duration};
pub use report::LazySections;
pub use run_directory::{RunDirectory, resolve_model_path};
pub use sampler::SampleRef;
pub use settings::{LrSchedule, OptimizerType, Seconds, TrainerConfig};
pub use task::{Task, Validation, partition_load_results};
pub use thread_communicator::create_thread_communicators;
pub use trainer::{Outcome, ProgressCallback, Trainer};
pub use worker::{broadcast_run_path, open_shared_checkpoint, run_worker};
