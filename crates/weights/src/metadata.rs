//! The metadata in a checkpoint's header, which describes its model and its run.

use checkrail_dataset::SplitRecord;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The version of the checkpoints that this program writes, and the newest that it reads.
pub const FORMAT: u64 = 5;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "task", rename_all = "lowercase")]
pub enum TaskMetadata {
    Detect {
        /// The class names, ordered by class index.
        classes: Vec<String>,
    },
    Voice {
        /// The vocabulary, ordered by token id.
        symbols: Vec<String>,
        /// The networks that have been trained.
        #[serde(rename = "learned")]
        trained_stage: Stage,
        /// The token ids whose embedding rows are frozen.
        #[serde(rename = "held_rows")]
        frozen_rows: Vec<usize>,
    },
}

/// One network of a voice, or both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    Text2Mel,
    Ssrn,
    Both,
}

impl Stage {
    pub fn has_text2mel(self) -> bool {
        self != Self::Ssrn
    }

    pub fn has_ssrn(self) -> bool {
        self != Self::Text2Mel
    }

    /// Returns the stage that has the networks of `self` and those of `other`.
    pub fn union(self, other: Option<Self>) -> Self {
        if other.is_none_or(|other| other == self) { self } else { Self::Both }
    }
}

/// The state of a run, apart from its tensors.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ResumeState {
    pub step: u64,
    /// The elapsed time, summed over every command that worked on the run.
    pub seconds: f64,
    /// The length of the metrics log in bytes.
    #[serde(rename = "logged")]
    pub metrics_length: u64,
    /// The step of the last validation.
    #[serde(rename = "validated")]
    pub last_validation_step: Option<u64>,
    /// The best validation score, and the step that first reached it.
    pub best: Option<(f64, u64)>,
    pub first_loss: Option<f64>,
    /// The number of rollbacks after divergence.
    #[serde(rename = "setbacks")]
    pub rollback_count: i32,
}

/// The serialized field names are the file format. A change to them, or to the keys of `settings`, needs a new [`FORMAT`] and a
/// step in `migration.rs`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Metadata {
    #[serde(flatten)]
    pub task: TaskMetadata,
    pub settings: Map<String, Value>,
    /// The format that the file was written in. The other fields are migrated to [`FORMAT`] when it is read.
    pub fingerprint: String,
    /// The format that the file was written in. The other fields have been migrated to the current one.
    pub format: u64,
    pub step: u64,
    /// Absent in format 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub split: Option<SplitRecord>,
    /// The validation score of a run's best model, and its details in the form of `eval --json`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub score: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub val: Option<Value>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resume: Option<ResumeState>,
}

impl Metadata {
    /// Returns the metadata of a run at step 0.
    pub fn new(task: TaskMetadata, settings: Map<String, Value>, fingerprint: String, split: SplitRecord) -> Self {
        Self {
            task,
            settings,
            fingerprint,
            format: FORMAT,
            step: 0,
            split: Some(split),
            score: None,
            val: None,
            resume: None,
        }
    }
}
