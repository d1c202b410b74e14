//! The analysis of a waveform into vocoder frames. The envelope follows CheapTrick (Morise 2015).

use std::f32::consts::{LOG10_E, PI, TAU};

use realfft::num_complex::Complex32;

use super::pitch::track_pitch;
use super::{ENVELOPE_OFFSET, PERIODICITY_BAND_COUNT, REFERENCE_PITCH_HZ, Vocoder, WINDOW_PERIOD_COUNT};
use crate::math::compute_dot_product;

/// Unvoiced frames are analyzed as if they had this pitch.
const UNVOICED_PITCH_HZ: f32 = 250.0;
/// The floor of the power spectral density, which is about that of 16-bit quantization noise.
const MIN_POWER: f64 = 1e-10;
/// CheapTrick's `q1`, which restores the formant peaks that smoothing lowers.
const RECOVERY_COEFFICIENT: f32 = -0.15;

/// Returns `exp(i * n * angle)` for each `n` from 0.
fn generate_phasors(angle: f32) -> impl Iterator<Item = Complex32> {
    let step = Complex32::cis(angle);
    std::iter::successors(Some(Complex32::ONE), move |phasor| Some(phasor * step))
}

/// Returns a Hann window of unit energy.
fn create_window(length: usize) -> Vec<f32> {
    let scale = (8.0 / (3.0 * length as f32)).sqrt();
    generate_phasors(TAU / length as f32).take(length).map(|phasor| scale * (0.5 - 0.5 * phasor.re)).collect()
}

/// Returns `pitches` in octaves above [`REFERENCE_PITCH_HZ`], linearly interpolated where they are `None`.
fn interpolate_pitches(pitches: &[Option<f32>]) -> Vec<f32> {
    let voiced: Vec<(usize, f32)> = (pitches.iter().enumerate())
        .filter_map(|(index, pitch)| pitch.map(|pitch| (index, (pitch / REFERENCE_PITCH_HZ).log2())))
        .collect();
    let interpolate = |index: usize| {
        let (earlier, later) = voiced.split_at(voiced.partition_point(|&(voiced_index, _)| voiced_index < index));
        match (earlier.last(), later.first()) {
            (Some(&(start, from)), Some(&(end, to))) => {
                from + (to - from) * (index - start) as f32 / (end - start) as f32
            }
            (previous, next) => previous.or(next).map_or(0.0, |&(_, pitch)| pitch),
        }
    };
    (0..pitches.len()).map(interpolate).collect()
}

/// Returns the mean of `powers` over `width` bins around each bin. The spectrum is mirrored at both ends.
fn smooth_powers(powers: &[f32], width: f32) -> impl Iterator<Item = f64> {
    let margin = (width as usize + 2).min(powers.len() - 1);
    let mirrored = powers[1..=margin].iter().rev().chain(powers).chain(powers.iter().rev().skip(1).take(margin));
    let accumulate = |sum: &mut f64, &power: &f32| Some(std::mem::replace(sum, *sum + f64::from(power)));
    let sums: Vec<f64> = mirrored.scan(0.0, accumulate).collect();
    let width = f64::from(width);
    (margin..margin + powers.len()).map(move |bin| {
        let integrate_to = |end: f64| {
            let index = (end as usize).min(sums.len() - 2);
            sums[index] + (end - index as f64) * (sums[index + 1] - sums[index])
        };
        let center = bin as f64 + 0.5;
        (integrate_to(center + width / 2.0) - integrate_to(center - width / 2.0)) / width
    })
}

impl Vocoder {
    /// Returns the spectrum of `waveform` under `window` around the sample `center`, without DC.
    fn compute_spectrum(&self, waveform: &[f32], center: usize, window: &[f32]) -> Vec<Complex32> {
        let get_sample = |offset: usize| waveform.get((center + offset).checked_sub(window.len() / 2)?).copied();
        let mut samples = Vec::with_capacity(self.fft.size);
        samples.extend((0..window.len()).map(|offset| get_sample(offset).unwrap_or(0.0)));
        let mean = compute_dot_product(&samples, window) / window.iter().sum::<f32>();
        samples.iter_mut().zip(window).for_each(|(sample, weight)| *sample = (*sample - mean) * weight);
        self.fft.transform(samples)
    }

    /// Returns the envelope of `spectrum` at each bin, without the harmonics of a `period` in samples.
    fn estimate_envelope(&self, spectrum: &[Complex32], period: f32) -> Vec<f32> {
        let pitch_in_bins = self.fft.size as f32 / period;
        let mut powers: Vec<f32> = spectrum.iter().map(Complex32::norm_sqr).collect();
        // There is no harmonic at 0 Hz, so the first one is mirrored there.
        let first_harmonic = pitch_in_bins.round() as usize;
        for bin in 0..first_harmonic {
            powers[bin] += spectrum[first_harmonic - bin].norm_sqr();
        }
        let smoothed = smooth_powers(&powers, 2.0 / 3.0 * pitch_in_bins);
        let mut cepstrum =
            self.fft.invert(smoothed.map(|power| ((power.max(0.0) + MIN_POWER) as f32).ln().into()).collect());
        for (quefrency, phasor) in generate_phasors(PI / period).enumerate().take(self.fft.get_bin_count()).skip(1) {
            let sinc = phasor.im * period / (PI * quefrency as f32);
            let recovery = 1.0 + 2.0 * RECOVERY_COEFFICIENT * ((phasor * phasor).re - 1.0);
            cepstrum[quefrency] *= sinc * recovery;
            cepstrum[self.fft.size - quefrency] = cepstrum[quefrency];
        }
        self.fft.transform(cepstrum).iter().map(|log_power| 0.5 * LOG10_E * log_power.re + ENVELOPE_OFFSET).collect()
    }

    /// Returns the coherence in each band between the spectra `early` and `late`, which are one period apart.
    fn estimate_periodicity(&self, early: &[Complex32], late: &[Complex32]) -> [f32; PERIODICITY_BAND_COUNT] {
        let sum_bands = |compute_term: fn(Complex32, Complex32) -> f32| {
            self.periodicity_grid
                .sum_into_bands(early.iter().zip(late).map(|(&early, &late)| compute_term(early, late)))
        };
        let real_parts = sum_bands(|early, late| (early * late.conj()).re);
        let imaginary_parts = sum_bands(|early, late| (early * late.conj()).im);
        let early_powers = sum_bands(|early, _| early.norm_sqr());
        let late_powers = sum_bands(|_, late| late.norm_sqr());
        std::array::from_fn(|band| {
            real_parts[band].hypot(imaginary_parts[band])
                / (early_powers[band].sqrt() * late_powers[band].sqrt() + 1e-12)
        })
    }

    /// Returns the vocoder frames of `waveform`, concatenated.
    pub fn analyze(&self, waveform: &[f32]) -> Vec<f32> {
        let centers = (0..self.count_frames(waveform.len())).map(|index| index * self.hop_length);
        let pitches = track_pitch(waveform, self.sample_rate, centers.clone());
        let mut frames = Vec::new();
        for ((center, pitch), interpolated_pitch) in centers.zip(&pitches).zip(interpolate_pitches(&pitches)) {
            let period = self.sample_rate as f32 / pitch.unwrap_or(UNVOICED_PITCH_HZ);
            let window = create_window((WINDOW_PERIOD_COUNT * period) as usize);
            let spectrum = self.compute_spectrum(waveform, center, &window);
            frames.extend(self.envelope_grid.sample_at_points(&self.estimate_envelope(&spectrum, period)));
            frames.extend(pitch.map_or([0.0; PERIODICITY_BAND_COUNT], |_| {
                let next_spectrum = self.compute_spectrum(waveform, center + period.round() as usize, &window);
                self.estimate_periodicity(&spectrum, &next_spectrum)
            }));
            frames.push(interpolated_pitch);
        }
        frames
    }
}
