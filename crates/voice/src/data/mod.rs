//! Loading and validating a speech dataset.
//!
//! The parsers in `formats` turn transcripts into entries. A [`DatasetIndex`] resolves the clip and the split of each
//! entry, a [`ClipValidator`] decodes and checks the clips, and `partition` assigns them to training and validation.
//! The index's inventory records whether each file is used, skipped or excluded.

mod cache;
mod clip;
mod clip_lookup;
mod discovery;
pub(crate) mod format_1;
mod formats;
mod index;
mod media;
mod modality;
pub(crate) mod partition;
mod rules;
mod speakers;
mod utterance;
mod validate;

pub use cache::FeatureCache;
pub use clip::{Clip, ClipAudio};
pub use formats::Location;
pub use index::DatasetIndex;
pub use modality::is_speech;
pub use rules::Rules;
pub use utterance::Utterance;
pub use validate::ClipValidator;

pub use crate::settings::ReadOptions;
