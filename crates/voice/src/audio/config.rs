//! The settings of feature extraction and of the vocoder.

use checkrail_config::{SettingGroup, ensure_setting, settings};
use checkrail_findings::Result;
use serde::{Deserialize, Serialize};

/// The number of STFT frames in one time step of Text2Mel.
pub const REDUCTION_FACTOR: usize = 4;

settings! {
    /// A model needs the values that it was trained with. The default is DC-TTS's.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    pub struct AudioConfig {
        /// The sample rate in Hz that clips are resampled to.
        #[setting(range = 4000..=96_000)]
        pub sample_rate: usize,
        /// The FFT size in samples, a multiple of 4.
        #[setting(range = 64..=8192, term = "n_fft")]
        pub fft_size: usize,
        /// The length of the STFT window in samples, at most `fft_size`.
        #[setting(range = 32..=8192)]
        #[serde(rename = "window")]
        pub win_length: usize,
        /// The distance between STFT frames in samples, at most half of `window`.
        #[setting(range = 16..=4096)]
        #[serde(rename = "hop")]
        pub hop_length: usize,
        /// The number of mel bands.
        #[setting(range = 8..=512)]
        #[serde(rename = "mels")]
        pub n_mels: usize,
        /// The coefficient of the pre-emphasis filter.
        #[setting(range = 0..1)]
        pub preemphasis: f32,
        /// Leading and trailing frames this many decibels below the loudest frame are trimmed.
        #[setting(range = 10..=200)]
        pub trim_db: f32,
        /// The RMS level in dBFS that each clip is normalized to.
        #[setting(range = -60..=0, nullable)]
        #[serde(rename = "loudness")]
        pub target_rms_db: Option<f32>,
        /// The exponent of the predicted magnitudes, or of the envelope's detail, which compensates for oversmoothing.
        #[setting(range = 0.5..=3.0)]
        pub sharpening: f32,
    }
}

impl Default for AudioConfig {
    fn default() -> Self {
        Self { trim_db: 60.0, target_rms_db: None, sharpening: 1.5, ..Self::for_sample_rate(22_050) }
    }
}

impl AudioConfig {
    /// Returns the settings for a window of 50 ms and a hop of 12.5 ms.
    pub fn for_sample_rate(sample_rate: usize) -> Self {
        let win_length = sample_rate / 20;
        Self {
            sample_rate,
            fft_size: win_length.next_power_of_two(),
            win_length,
            hop_length: sample_rate / 80,
            n_mels: 80,
            preemphasis: 0.97,
            trim_db: 40.0,
            target_rms_db: Some(-26.0),
            sharpening: 1.3,
        }
    }

    /// Returns the settings of the parametric model, whose frames are 10 ms apart.
    pub fn for_vocoder(sample_rate: usize) -> Self {
        Self {
            hop_length: sample_rate / 100,
            target_rms_db: Some(-24.0),
            sharpening: 1.6,
            ..Self::for_sample_rate(sample_rate)
        }
    }

    pub fn get_bin_count(&self) -> usize {
        self.fft_size / 2 + 1
    }

    /// Returns the number of time steps that cover `sample_count` samples.
    pub fn count_time_steps(&self, sample_count: usize) -> usize {
        (1 + sample_count / self.hop_length).div_ceil(REDUCTION_FACTOR)
    }

    pub fn check(&self) -> Result<()> {
        self.check_ranges()?;
        let Self { fft_size, win_length, hop_length, .. } = *self;
        ensure_setting(fft_size.is_multiple_of(4), "fft_size", format!("must be a multiple of 4, got {fft_size}"))?;
        ensure_setting(
            win_length <= fft_size,
            "window",
            format!("must be at most fft_size={fft_size}, got {win_length}"),
        )?;
        ensure_setting(
            hop_length <= win_length / 2,
            "hop",
            format!("must be at most half of window={win_length}, got {hop_length}"),
        )
    }
}
