//! The training samples of the two networks.
//!
//! Shapes: `T` time steps, `M` mel bands, `F` frequency bins. Spectrograms are in normalized decibels, from 0 to 1.

#[derive(Clone, Default)]
pub struct Text2MelSample {
    /// Ends with the end-of-sequence token.
    pub token_ids: Vec<usize>,
    /// `[T, M]`: the target.
    pub mels: Vec<f32>,
    /// `[T, M]`: the input for teacher forcing, before it is shifted by one time step. Training adds noise to it.
    pub decoder_input: Vec<f32>,
    pub dropout_seed: u32,
}

impl Text2MelSample {
    /// Returns a sample whose decoder input equals `mels`.
    pub fn new(token_ids: Vec<usize>, mels: Vec<f32>) -> Self {
        Self { token_ids, decoder_input: mels.clone(), mels, dropout_seed: 0 }
    }
}

#[derive(Clone, Default)]
pub struct SsrnSample {
    /// `[T, M]`: the input.
    pub mels: Vec<f32>,
    /// `[4T, F]`: the target.
    pub magnitudes: Vec<f32>,
    pub dropout_seed: u32,
}
