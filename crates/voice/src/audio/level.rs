//! Signal levels: the decibel scale of the spectrograms, silence trimming and loudness normalization.

use super::config::AudioConfig;

/// The decibels between the normalized values 0 and 1.
pub const DYNAMIC_RANGE_DB: f64 = 100.0;

/// Converts a linear `magnitude` to normalized decibels, where 0 is -80 dB and 1 is 20 dB.
pub fn to_normalized_db(magnitude: f32) -> f32 {
    (0.2 * magnitude.max(1e-5).log10() + 0.8).clamp(1e-8, 1.0)
}

/// Converts `normalized_db` to a linear magnitude, raised to `power`.
pub fn from_normalized_db(normalized_db: f32, power: f32) -> f32 {
    10_f32.powf(power * (5.0 * normalized_db - 4.0))
}

fn compute_energy(waveform: &[f32]) -> f32 {
    waveform.iter().map(|sample| sample * sample).sum()
}

pub fn compute_rms(waveform: &[f32]) -> f32 {
    (compute_energy(waveform) / waveform.len().max(1) as f32).sqrt()
}

impl AudioConfig {
    /// Removes leading and trailing silence, as `librosa.effects.trim` does with frames of `fft_size` samples.
    pub fn trim_silence<'a>(&self, waveform: &'a [f32]) -> &'a [f32] {
        let hop_length = self.fft_size / 4;
        let half_frame = self.fft_size / 2;
        let get_frame =
            |center: usize| &waveform[center.saturating_sub(half_frame)..waveform.len().min(center + half_frame)];
        let energies: Vec<f32> =
            (0..=waveform.len() / hop_length).map(|index| compute_energy(get_frame(index * hop_length))).collect();
        let threshold = energies.iter().copied().fold(0.0, f32::max) * 10_f32.powf(-self.trim_db / 10.0);
        let is_nonsilent = |&energy: &f32| energy > threshold;
        let bounds = energies.iter().position(is_nonsilent).zip(energies.iter().rposition(is_nonsilent));
        bounds.map_or(&[], |(first, last)| &waveform[first * hop_length..waveform.len().min((last + 1) * hop_length)])
    }

    /// Scales `waveform` to the RMS level `target_rms_db`, if that is set.
    pub fn normalize_loudness(&self, waveform: &[f32]) -> Vec<f32> {
        let gain =
            self.target_rms_db.map_or(1.0, |rms_db| 10_f32.powf(rms_db / 20.0) / compute_rms(waveform).max(1e-6));
        waveform.iter().map(|sample| gain * sample).collect()
    }
}
