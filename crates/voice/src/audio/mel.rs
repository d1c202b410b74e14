//! The Slaney mel filterbank, which is librosa's default: triangular filters of equal area, with centers spaced
//! linearly below 1 kHz and logarithmically above.

use super::config::AudioConfig;

/// 1 kHz in mels.
const MIN_LOG_MEL: f64 = 15.0;

pub fn hz_to_mel(hz: f64) -> f64 {
    if hz < 1000.0 { MIN_LOG_MEL * hz / 1000.0 } else { MIN_LOG_MEL + 27.0 * (hz / 1000.0).log(6.4) }
}

pub fn mel_to_hz(mel: f64) -> f64 {
    if mel < MIN_LOG_MEL { 1000.0 * mel / MIN_LOG_MEL } else { 1000.0 * 6.4_f64.powf((mel - MIN_LOG_MEL) / 27.0) }
}

/// The nonzero part of one row of the filterbank matrix.
pub struct MelFilter {
    first_bin: usize,
    weights: Vec<f32>,
}

impl MelFilter {
    /// `magnitudes` has one linear magnitude for each frequency bin.
    pub fn apply(&self, magnitudes: &[f32]) -> f32 {
        self.weights.iter().zip(&magnitudes[self.first_bin..]).map(|(weight, magnitude)| weight * magnitude).sum()
    }
}

/// Returns the center frequency in Hz of the filter with `index`, from 1. Its neighbors' centers are its edges.
pub fn get_center_frequency(config: &AudioConfig, index: usize) -> f64 {
    let nyquist_mel = hz_to_mel(config.sample_rate as f64 / 2.0);
    mel_to_hz(nyquist_mel * index as f64 / (config.n_mels + 1) as f64)
}

/// Returns filters that cover 0 Hz to the Nyquist frequency.
pub fn build_mel_filterbank(config: &AudioConfig) -> Vec<MelFilter> {
    let hz_per_bin = config.sample_rate as f64 / config.fft_size as f64;
    let build_filter = |index: usize| {
        let [low, center, high] = [0, 1, 2].map(|offset| get_center_frequency(config, index + offset));
        let bins = (low / hz_per_bin).ceil() as usize..config.get_bin_count().min((high / hz_per_bin) as usize + 1);
        let evaluate_triangle = |hz: f64| ((hz - low) / (center - low)).min((high - hz) / (high - center)).max(0.0);
        let weights = bins.clone().map(|bin| (2.0 / (high - low) * evaluate_triangle(bin as f64 * hz_per_bin)) as f32);
        MelFilter { first_bin: bins.start, weights: weights.collect() }
    };
    (0..config.n_mels).map(build_filter).collect()
}
