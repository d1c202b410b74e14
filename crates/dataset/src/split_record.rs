//! The training and validation samples that a checkpoint records.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use crate::SampleId;

/// At 32 bytes each, this many ids fit the 100 MB that safetensors allows a header.
const MAX_ID_COUNT: usize = 2_000_000;

/// The algorithm that splits a run's data, which a resumed run must use again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SplitRule {
    /// A seeded shuffle, in runs that began in checkpoint format 1.
    Shuffle,
    /// See [`partition_samples`](crate::partition_samples).
    #[default]
    Hash,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SplitRecord {
    pub rule: SplitRule,
    /// Whether checkrail chose the validation samples, as opposed to the user.
    pub is_held_out: bool,
    /// The training samples of this run, and of the runs that its initial weights came from.
    pub trained: SampleIds,
    /// The validation samples of this run.
    pub validated: SampleIds,
}

/// Serialized as one string, with 32 hexadecimal digits for each id.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct SampleIds(Vec<SampleId>);

impl SampleIds {
    pub fn as_slice(&self) -> &[SampleId] {
        &self.0
    }

    pub fn to_content_set(&self) -> HashSet<u64> {
        self.0.iter().map(|id| id.content).collect()
    }
}

impl FromIterator<SampleId> for SampleIds {
    fn from_iter<I: IntoIterator<Item = SampleId>>(ids: I) -> Self {
        let mut ids = Vec::from_iter(ids);
        ids.sort_unstable();
        ids.dedup();
        ids.truncate(MAX_ID_COUNT);
        Self(ids)
    }
}

impl From<SampleIds> for String {
    fn from(SampleIds(ids): SampleIds) -> Self {
        ids.iter().map(|id| format!("{:016x}{:016x}", id.content, id.perceptual)).collect()
    }
}

impl TryFrom<String> for SampleIds {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let parse_id = |offset: usize| {
            let value = u128::from_str_radix(text.get(offset..offset + 32)?, 16).ok()?;
            Some(SampleId { content: (value >> 64) as u64, perceptual: value as u64 })
        };
        let ids: Option<Self> = (0..text.len()).step_by(32).map(parse_id).collect();
        ids.ok_or("expected 32 hexadecimal digits for each sample")
    }
}
