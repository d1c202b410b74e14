//! A lookup table of vectors.

use crate::{Init, ParamId, Params, Result, WeightLayout};

#[derive(Clone, Copy, Debug)]
pub struct Embedding {
    /// `[1, 1, row_count, embedding_dim]`
    pub weight: ParamId,
}

impl Embedding {
    /// Registers `{name}.weight`.
    pub fn new(params: &mut Params, name: &str, row_count: usize, embedding_dim: usize, init: Init) -> Result<Self> {
        let shape = [1, 1, row_count, embedding_dim];
        Ok(Self { weight: params.register_param(format!("{name}.weight"), shape, WeightLayout::Embedding, init)? })
    }
}
