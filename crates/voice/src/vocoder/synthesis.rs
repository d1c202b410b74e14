//! Synthesis from vocoder frames: a pulse train and noise pass through the minimum-phase filter of each frame.

use std::f32::consts::{LN_10, PI};
use std::sync::LazyLock;

use checkrail_engine::derive_rng;
use rand::RngExt;
use realfft::num_complex::Complex32;

use super::{ENVELOPE_OFFSET, Frame, MAX_PITCH_HZ, MIN_PITCH_HZ, REFERENCE_PITCH_HZ, Vocoder, split_frames};

/// The noise repeats after this many samples, a prime.
const NOISE_LENGTH: usize = 32_749;
/// Group delay rises by this much for each Hz. It spreads each pulse over time, as in MELP, so the speech buzzes less.
const DISPERSION_SECONDS_PER_HZ: f32 = 0.005 / 8000.0;

/// White noise of unit variance. It is fixed, so that synthesis is deterministic.
pub(super) static NOISE: LazyLock<Vec<f32>> = LazyLock::new(|| {
    let mut rng = derive_rng(0, "noise", []);
    (0..NOISE_LENGTH).map(|_| 12_f32.sqrt() * (rng.random::<f32>() - 0.5)).collect()
});

impl Vocoder {
    /// Returns a pulse train of unit power without DC. It has `hop_length` samples after each of `pitches`.
    fn generate_pulses(&self, pitches: &[f32]) -> Vec<f32> {
        let next_pitches = pitches.iter().skip(1).chain(pitches.last());
        let sample_pitches = pitches.iter().zip(next_pitches).flat_map(|(pitch, next)| {
            (0..self.hop_length).map(move |offset| pitch + (next - pitch) * offset as f32 / self.hop_length as f32)
        });
        let generate_sample = |cycle_count: &mut f64, pitch: f32| {
            let hz = (REFERENCE_PITCH_HZ * pitch.exp2()).clamp(MIN_PITCH_HZ, MAX_PITCH_HZ);
            let cycles_per_sample = hz / self.sample_rate as f32;
            *cycle_count += f64::from(cycles_per_sample);
            // The nearest pulse is a sinc under a Hann window of one period, so it is band-limited.
            let phase = (PI * (*cycle_count - cycle_count.round()) as f32).abs().max(1e-9);
            let sinc_argument = phase / cycles_per_sample;
            let pulse = sinc_argument.sin() / sinc_argument * phase.cos().powi(2);
            Some((pulse - cycles_per_sample) / cycles_per_sample.sqrt())
        };
        sample_pitches.scan(0.0, generate_sample).collect()
    }

    /// Returns the logarithm of the minimum-phase frequency response whose `log10` amplitudes are `envelope`. It is a
    /// linear function.
    pub(super) fn compute_log_response(&self, envelope: &[f32]) -> Vec<Complex32> {
        let log_amplitudes = self.envelope_grid.interpolate_at_bins(envelope).map(|value| (LN_10 * value).into());
        let mut cepstrum = self.fft.invert(log_amplitudes.collect());
        cepstrum.truncate(self.fft.get_bin_count());
        cepstrum[1..self.fft.size / 2].iter_mut().for_each(|coefficient| *coefficient *= 2.0);
        self.fft.transform(cepstrum)
    }

    /// Returns the phase of the all-pass dispersion filter at each bin.
    pub(super) fn create_dispersion_phases(&self) -> Vec<f32> {
        let hz_per_bin = self.sample_rate as f32 / self.fft.size as f32;
        (0..self.fft.get_bin_count())
            .map(|bin| -PI * DISPERSION_SECONDS_PER_HZ * (bin as f32 * hz_per_bin).powi(2))
            .collect()
    }

    /// Returns the Hann window of two hops that selects the excitation of a frame.
    pub(super) fn create_synthesis_window(&self) -> Vec<f32> {
        (0..2 * self.hop_length).map(|index| (0.5 * PI * index as f32 / self.hop_length as f32).sin().powi(2)).collect()
    }

    /// Returns the zeros before the excitation in a frame's FFT. They hold the acausal part of the mixing filters.
    pub(super) fn get_lead_length(&self) -> usize {
        self.fft.size / 16
    }

    /// Returns the waveform of the concatenated vocoder frames `values`, with `hop_length` samples for each frame.
    pub fn synthesize(&self, values: &[f32]) -> Vec<f32> {
        let frames = split_frames(values, self.get_mel_count());
        let sample_count = frames.len() * self.hop_length;
        // The excitations are delayed by one hop, so that frame `i` covers the hops `i` and `i + 1`.
        let mut pulses = vec![0.0; self.hop_length];
        pulses.extend(self.generate_pulses(&Vec::from_iter(frames.clone().map(|frame| frame.pitch))));
        let noise: Vec<f32> = NOISE.iter().copied().cycle().take(pulses.len()).collect();
        let window = self.create_synthesis_window();
        let lead_length = self.get_lead_length();
        let dispersion_phases = self.create_dispersion_phases();
        let mut waveform = vec![0.0; sample_count + self.fft.size];
        for (Frame { envelope, periodicity, .. }, start) in frames.zip((0..).step_by(self.hop_length)) {
            let [mut spectrum, noise_spectrum] = [&pulses, &noise].map(|excitation| {
                let windowed = excitation[start..].iter().zip(&window).map(|(sample, weight)| sample * weight);
                self.fft.transform(std::iter::repeat_n(0.0, lead_length).chain(windowed).collect())
            });
            let envelope = Vec::from_iter(self.postfilter.apply(envelope).iter().map(|value| value - ENVELOPE_OFFSET));
            let log_responses = (self.compute_log_response(&envelope).into_iter().zip(&dispersion_phases))
                .map(|(value, &phase)| value + Complex32::new(0.0, phase));
            let filters = log_responses.zip(self.periodicity_grid.interpolate_at_bins(periodicity));
            for ((value, noise), (log_response, periodicity)) in spectrum.iter_mut().zip(noise_spectrum).zip(filters) {
                // Not its square root, since changes of pitch and level also lower the measured periodicity.
                let noise_gain = (1.0 - periodicity).clamp(0.0, 1.0);
                let pulse_gain = (1.0 - noise_gain * noise_gain).sqrt();
                *value = log_response.exp() * (pulse_gain * *value + noise_gain * noise);
            }
            waveform[start..].iter_mut().zip(self.fft.invert(spectrum)).for_each(|(sum, sample)| *sum += sample);
        }
        waveform
            .iter()
            .skip(self.hop_length + lead_length)
            .take(sample_count)
            .map(|sample| sample.clamp(-1.0, 1.0))
            .collect()
    }
}
