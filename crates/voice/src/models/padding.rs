//! The collation of sequences into padded batches.

use checkrail_engine::{Result, Tensor};

/// Stacks `sequences` of `[length, channel_count]` into `[N, 1, max_length, channel_count]`, padded with zeros. Each is
/// shifted right by `shift` time steps, and keeps its length.
pub fn pad_sequences<'a>(
    sequences: impl Iterator<Item = &'a [f32]> + Clone,
    channel_count: usize,
    shift: usize,
) -> Result<Tensor> {
    let max_value_count = sequences.clone().map(<[f32]>::len).max().unwrap_or(0);
    let mut batch = Tensor::full([sequences.clone().count(), 1, max_value_count / channel_count, channel_count], 0.0)?;
    for (padded, sequence) in batch.as_f32_slice_mut()?.chunks_mut(max_value_count.max(1)).zip(sequences) {
        let offset = (shift * channel_count).min(sequence.len());
        padded[offset..sequence.len()].copy_from_slice(&sequence[..sequence.len() - offset]);
    }
    Ok(batch)
}
