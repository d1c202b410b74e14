//! A source-filter vocoder, which has no trained parameters.
//!
//! A waveform is analyzed into *vocoder frames*. Each has, in this order:
//! - the spectral envelope at mel-spaced frequencies, as `log10(amplitude) + ENVELOPE_OFFSET`;
//! - the periodic fraction of the power at [`PERIODICITY_BAND_COUNT`] mel-spaced frequencies, 0 where it is unvoiced;
//! - the pitch in octaves above [`REFERENCE_PITCH_HZ`], interpolated where it is unvoiced.

mod analysis;
mod mel_grid;
mod onnx;
mod pitch;
mod postfilter;
mod synthesis;

use mel_grid::MelGrid;
use postfilter::Postfilter;

use crate::audio::{AudioConfig, RealFft};

pub const PERIODICITY_BAND_COUNT: usize = 5;
/// The decibels in one unit of the envelope.
pub const ENVELOPE_UNIT_DB: f64 = 20.0;
/// Centers the envelope of speech at about 0.
const ENVELOPE_OFFSET: f32 = 2.0;
const REFERENCE_PITCH_HZ: f32 = 160.0;
const MIN_PITCH_HZ: f32 = 50.0;
const MAX_PITCH_HZ: f32 = 600.0;
/// The length of an analysis window, in pitch periods.
const WINDOW_PERIOD_COUNT: f32 = 3.0;

pub struct Vocoder {
    sample_rate: usize,
    hop_length: usize,
    envelope_grid: MelGrid,
    periodicity_grid: MelGrid,
    postfilter: Postfilter,
    fft: RealFft,
}

/// The parts of one vocoder frame.
pub struct Frame<'a> {
    pub envelope: &'a [f32],
    pub periodicity: &'a [f32],
    pub pitch: f32,
}

/// Returns the number of values in a vocoder frame whose envelope has `mel_count`.
pub fn get_frame_width(mel_count: usize) -> usize {
    mel_count + PERIODICITY_BAND_COUNT + 1
}

/// Splits `values` `[frame_count, get_frame_width(mel_count)]` into frames.
pub fn split_frames(values: &[f32], mel_count: usize) -> impl ExactSizeIterator<Item = Frame<'_>> + Clone {
    values.chunks_exact(get_frame_width(mel_count)).map(move |frame| {
        let (envelope, source) = frame.split_at(mel_count);
        Frame { envelope, periodicity: &source[..PERIODICITY_BAND_COUNT], pitch: source[PERIODICITY_BAND_COUNT] }
    })
}

impl Vocoder {
    pub fn new(config: &AudioConfig) -> Self {
        let &AudioConfig { sample_rate, hop_length, n_mels, .. } = config;
        let max_window_length = (WINDOW_PERIOD_COUNT * sample_rate as f32 / MIN_PITCH_HZ) as usize + 2;
        // Synthesis filters two hops at a time, and the filter's response needs as much room again.
        let fft = RealFft::new(max_window_length.max(4 * hop_length).next_power_of_two());
        let create_grid = |point_count| MelGrid::new(point_count, fft.get_bin_count(), sample_rate);
        let [envelope_grid, periodicity_grid] = [n_mels, PERIODICITY_BAND_COUNT].map(create_grid);
        let postfilter = Postfilter::new(&envelope_grid, config.sharpening);
        Self { sample_rate, hop_length, envelope_grid, periodicity_grid, postfilter, fft }
    }

    pub fn get_mel_count(&self) -> usize {
        self.envelope_grid.point_count
    }

    /// Frame `i` is centered on sample `i * hop_length`.
    pub fn count_frames(&self, sample_count: usize) -> usize {
        1 + sample_count / self.hop_length
    }
}

#[cfg(test)]
mod tests;
