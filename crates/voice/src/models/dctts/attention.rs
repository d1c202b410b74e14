//! Single-head scaled dot-product attention from the audio encoder's queries to the encoded text.
//!
//! Shapes: `N` clips, `S` tokens, `T` time steps, `D` channels.

use std::ops::Range;

use checkrail_engine::{DType, MatmulOptions, Result, Tape, Tensor, Var};

/// Added to the score of a masked token. It is finite, so that softmax never computes infinity minus infinity.
const MASKED_SCORE: f32 = -1e9;

/// The keys and the values, each `[N, 1, S, D]`.
pub struct KeysValues {
    keys: Var,
    values: Var,
}

pub struct AttentionOutput {
    /// `[N, 1, T, 2D]`: the context vectors, concatenated with the queries.
    pub decoder_input: Var,
    /// `[N, 1, T, S]`, in f32.
    pub weights: Var,
}

/// Returns the additive mask `[N, 1, 1, S]` that is 0 inside each of `key_ranges`.
fn build_attention_mask(key_ranges: &[Range<usize>], token_count: usize) -> Result<Var> {
    let rows = key_ranges
        .iter()
        .flat_map(|range| (0..token_count).map(|index| if range.contains(&index) { 0.0 } else { MASKED_SCORE }));
    Tensor::new([key_ranges.len(), 1, 1, token_count], &Vec::from_iter(rows)).map(Var::constant)
}

impl KeysValues {
    /// Splits the text encoder's output `keys_values` `[N, 1, S, 2D]`.
    pub fn new(tape: &mut Tape, keys_values: &Var) -> Result<Self> {
        let channel_count = keys_values.shape()[3] / 2;
        let keys = tape.slice(keys_values, 3, 0..channel_count)?;
        let values = tape.slice(keys_values, 3, channel_count..2 * channel_count)?;
        Ok(Self { keys, values })
    }

    /// `queries` is `[N, 1, T, D]`. Each sequence attends only to the tokens in its entry of `key_ranges`.
    pub fn attend(&self, tape: &mut Tape, queries: Var, key_ranges: &[Range<usize>]) -> Result<AttentionOutput> {
        let [_, _, token_count, channel_count] = self.keys.shape();
        let score_options = MatmulOptions {
            transpose_rhs: true,
            alpha: (channel_count as f32).sqrt().recip(),
            output_dtype: Some(DType::F32),
            ..MatmulOptions::default()
        };
        let scores = tape.matmul_with(&queries, &self.keys, score_options)?;
        let masked_scores = tape.add(&scores, &build_attention_mask(key_ranges, token_count)?)?;
        let weights = tape.softmax(&masked_scores)?;
        let context_options = MatmulOptions { output_dtype: Some(queries.dtype()), ..MatmulOptions::default() };
        let context = tape.matmul_with(&weights, &self.values, context_options)?;
        Ok(AttentionOutput { decoder_input: tape.cat(&[context, queries], 3)?, weights })
    }
}
