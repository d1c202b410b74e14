//! The rules that the datasets of detectors and of voices share.
//!
//! Readers report what they find. An [`Inventory`] records the status of every file and sample, a [`Locator`] finds
//! the image or clip that a label names, [`partition_samples`] makes the splits of a run, and [`select_scored_samples`]
//! picks those of `eval`.

mod evaluation;
mod file_index;
mod holdout;
mod inventory;
mod leakage;
mod locator;
mod partition;
mod paths;
mod perceptual_hash;
mod sample;
mod split_record;
mod split_tree;
mod splits;

pub use evaluation::{choose_scored_splits, select_scored_samples};
pub use file_index::{get_file_key, get_name_variants};
pub use inventory::{DEFAULT_MAX_SKIPPED, Inventory};
pub use locator::{Locator, Query, Resolution, list_parent_directories};
pub use partition::{Partition, ValidationSource, partition_samples};
pub use paths::PathNormalizer;
pub use perceptual_hash::compute_perceptual_hash;
pub use sample::{Media, SampleId, SplitSample};
pub use split_record::{SplitRecord, SplitRule};
pub use split_tree::SplitTree;
pub use splits::{Splits, split_words};
