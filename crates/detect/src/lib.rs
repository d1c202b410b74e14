//! Object detection: label formats and their checks, the models, inference and evaluation.
//!
//! Data flows one way: files, a checked [`data::Dataset`], a [`Plan`], batches, steps, a run directory, a [`Detector`].
//!
//! The modules form layers, and each imports only from those before it: `linear_solver`, `structures`, `visualize`, `shapes`,
//! `transforms`, `tf_od_config`, `data`, `models`, `settings`, `checkpoint`, `import`, `inference`, `evaluation`,
//! `audit`, `tracking`, `plan`, `loader`, `report`, `task`.

mod audit;
mod checkpoint;
pub mod data;
mod evaluation;
mod import;
mod inference;
mod linear_solver;
mod loader;
pub mod models;
mod plan;
pub mod report;
mod settings;
mod shapes;
pub mod structures;
mod task;
pub mod tf_od_config;
mod tracking;
mod transforms;
mod visualize;

pub use audit::{IssueKind, LabelIssue};
pub use checkpoint::{ModelDescription, read_model_description};
pub use evaluation::metrics::{ClassScores, MaskScores, Scores};
pub use evaluation::{Evaluation, ThresholdScores, evaluate_detections};
pub use import::{ModelSource, report_unknown_history};
pub use inference::{
    DEFAULT_SCORE_THRESHOLD, Detector, Prediction, PredictionSettings, StaticExportOptions, encode_mask,
    par_map_bounded,
};
pub use plan::{Estimate, Plan, PlanPurpose};
pub use settings::Settings;
pub use shapes::Shapes;
pub use structures::{Instance, Instances};
pub use task::DetectionTask;
pub use tracking::Tracker;
pub use transforms::preprocess::{PreprocessConfig, Resize};
pub use visualize::{draw_detections, encode_image};
