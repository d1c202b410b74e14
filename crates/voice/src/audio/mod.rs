//! Audio decoding, spectrograms, and their inversion to a waveform.

mod block;
mod config;
mod decode;
mod fft;
mod griffin_lim;
mod level;
mod mel;
mod opus;
mod riff;
mod stft;
mod stream;

pub use config::{AudioConfig, REDUCTION_FACTOR};
pub use decode::{AudioReader, Recording, Segment, decode_file, is_audio};
pub(crate) use fft::RealFft;
pub use level::{DYNAMIC_RANGE_DB, compute_rms};
pub use mel::{get_center_frequency, hz_to_mel, mel_to_hz};
pub use stft::Stft;
