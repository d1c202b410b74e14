//! Text-to-speech: speech datasets and their validation, a parametric model and DC-TTS, and synthesis.
//!
//! A *frame* is one column of a spectrogram. Text2Mel predicts every fourth frame, and each of those is a *time step*.

pub mod audio;
mod checkpoint;
pub mod data;
mod evaluation;
mod history;
mod math;
mod metrics;
pub mod models;
mod plan;
pub mod report;
mod settings;
mod speech;
mod stream;
mod synthesis;
mod task;
pub mod text;
pub mod vocoder;
mod voice;

pub use metrics::Scores;
pub use plan::Plan;
pub use settings::{Settings, Stage};
pub use speech::Speech;
pub use stream::SpeechStream;
pub use task::VoiceTask;
pub use text::Vocabulary;
pub use voice::{MAX_TEXT_LENGTH, Voice, report_long_text};
