//! The parametric model, which predicts [vocoder frames](crate::vocoder) from tokens without autoregression.
//!
//! As in FastPitch (Łańcucki 2021), an encoder feeds a duration predictor and a pitch predictor, and a decoder reads its
//! output repeated for each frame. As in HMM synthesis, a token has [`STATE_COUNT`] *states*, each with its own duration.
//!
//! Shapes: `N` clips, `S` tokens with the start token, `T` frames, `C` channels, `W` values in a vocoder frame.

mod aligner;
mod alignment_search;
mod durations;
mod losses;
mod network;
mod onnx;
mod residual_stack;

pub use aligner::{ALIGNER_WEIGHT_NAME, Aligner, Alignment};
pub use losses::{ParametricOutput, ParametricSample};
pub use network::{EMBEDDING_WEIGHT_NAME, ParametricModel, Prediction};

pub const STATE_COUNT: usize = 3;
/// The only state of a pause, and the one that a spoken token cannot skip.
const CENTER_STATE: usize = 1;
/// Precedes every text, and holds its leading silence. It is DC-TTS's padding token.
pub const START_TOKEN_ID: usize = 0;

fn prepend_start_token(token_ids: &[usize]) -> Vec<usize> {
    [&[START_TOKEN_ID], token_ids].concat()
}
