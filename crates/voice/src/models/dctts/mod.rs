//! DC-TTS (Tachibana et al. 2018): Text2Mel predicts a coarse mel spectrogram from text, and SSRN upsamples it to the
//! full magnitude spectrogram.

mod attention;
mod batch;
mod conv_stack;
mod generation;
mod losses;
mod network;

pub use batch::{SsrnSample, Text2MelSample};
pub use generation::Text2MelOutput;
pub use losses::compute_diagonal_distance;
pub use network::{DcTts, EMBEDDING_WEIGHT_NAME, TeacherForcedOutput};
