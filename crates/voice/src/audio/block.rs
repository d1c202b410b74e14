//! What the packet decoders return: a block of samples, or an error.

use std::fmt::Display;

use checkrail_findings::{Code, Finding};

/// The samples of one packet.
#[derive(Default)]
pub struct SampleBlock {
    /// Interleaved.
    pub samples: Vec<f32>,
    pub channel_count: usize,
    pub sample_rate: usize,
}

pub fn report_unreadable(cause: impl Display) -> Finding {
    Finding::error(Code::UnreadableClip, format!("cannot read this clip: {cause}"))
        .hint("replace or convert it; WAV, RF64, AIFF, FLAC, MP3, M4A, Ogg Vorbis and Ogg Opus are read")
}
