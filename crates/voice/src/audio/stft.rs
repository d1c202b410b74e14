//! The short-time Fourier transform, and the mel and magnitude spectrograms.
//!
//! Shapes: `T` time steps, `M` mel bands, `F` frequency bins.

use std::f32::consts::PI;
use std::ops::Range;

use realfft::num_complex::Complex32;

use super::config::{AudioConfig, REDUCTION_FACTOR};
use super::fft::RealFft;
use super::level::to_normalized_db;
use super::mel::{MelFilter, build_mel_filterbank};

pub struct Stft {
    pub config: AudioConfig,
    /// A periodic Hann window, zero-padded on both sides to `fft_size`.
    pub(super) window: Vec<f32>,
    mel_filters: Vec<MelFilter>,
    fft: RealFft,
}

/// The working memory of one thread.
pub(super) struct FftBuffers {
    windowed_samples: Vec<f32>,
    pub spectrum: Vec<Complex32>,
    scratch: Vec<Complex32>,
}

impl Stft {
    pub fn new(config: &AudioConfig) -> Self {
        let mut window = vec![0.0; config.fft_size];
        for (weight, index) in window[(config.fft_size - config.win_length) / 2..].iter_mut().zip(0..config.win_length)
        {
            *weight = (PI * index as f32 / config.win_length as f32).sin().powi(2);
        }
        Self {
            config: config.clone(),
            window,
            mel_filters: build_mel_filterbank(config),
            fft: RealFft::new(config.fft_size),
        }
    }

    pub(super) fn create_buffers(&self) -> FftBuffers {
        FftBuffers {
            windowed_samples: vec![0.0; self.fft.size],
            spectrum: vec![Complex32::ZERO; self.fft.get_bin_count()],
            scratch: self.fft.create_scratch(),
        }
    }

    /// Windows the first `fft_size` of `samples`, and writes their FFT to `buffers.spectrum`.
    pub(super) fn rfft_frame(&self, samples: &[f32], buffers: &mut FftBuffers) {
        let FftBuffers { windowed_samples, spectrum, scratch } = buffers;
        for ((windowed, sample), weight) in windowed_samples.iter_mut().zip(samples).zip(&self.window) {
            *windowed = sample * weight;
        }
        self.fft.transform_into(windowed_samples, spectrum, scratch);
    }

    /// Writes the inverse FFT of `buffers.spectrum` to `samples`. It is unnormalized, so `fft_size` times too large.
    pub(super) fn irfft_frame(&self, buffers: &mut FftBuffers, samples: &mut [f32]) {
        self.fft.invert_into(&mut buffers.spectrum, samples, &mut buffers.scratch);
    }

    /// Calls `consume` with the linear magnitudes `[F]` of each frame in `frame_indices`, after pre-emphasis. Frames
    /// are centered, with reflection padding. A frame whose center is past the end of `waveform` is zero.
    fn for_each_magnitude_frame(
        &self,
        waveform: &[f32],
        frame_indices: impl Iterator<Item = usize>,
        mut consume: impl FnMut(&[f32]),
    ) {
        let AudioConfig { fft_size, hop_length, preemphasis, .. } = self.config;
        let mut buffers = self.create_buffers();
        let mut samples = vec![0.0; fft_size];
        let mut magnitudes = vec![0.0; self.config.get_bin_count()];
        let reflection_period = (2 * waveform.len()).saturating_sub(2).max(1) as isize;
        let get_sample = |index: isize| {
            let is_inside = (0..waveform.len() as isize).contains(&index);
            let index = if is_inside { index } else { index.rem_euclid(reflection_period) };
            let index = index.min(reflection_period - index) as usize;
            waveform[index] - preemphasis * index.checked_sub(1).map_or(0.0, |previous_index| waveform[previous_index])
        };
        for frame_index in frame_indices {
            magnitudes.fill(0.0);
            if frame_index * hop_length <= waveform.len() && !waveform.is_empty() {
                let start = (frame_index * hop_length) as isize - (fft_size / 2) as isize;
                samples.iter_mut().zip(start..).for_each(|(sample, index)| *sample = get_sample(index));
                self.rfft_frame(&samples, &mut buffers);
                for (magnitude, value) in magnitudes.iter_mut().zip(&buffers.spectrum) {
                    *magnitude = value.norm_sqr().sqrt();
                }
            }
            consume(&magnitudes);
        }
    }

    /// Returns the mel spectrogram `[T, M]` in normalized decibels. It has the first frame of each time step.
    pub fn compute_mels(&self, waveform: &[f32]) -> Vec<f32> {
        let frame_indices =
            (0..self.config.count_time_steps(waveform.len())).map(|time_step| REDUCTION_FACTOR * time_step);
        let mut mels = Vec::new();
        self.for_each_magnitude_frame(waveform, frame_indices, |frame| {
            mels.extend(self.mel_filters.iter().map(|filter| to_normalized_db(filter.apply(frame))))
        });
        mels
    }

    /// Returns the magnitude spectrogram `[4T, F]` of `time_steps`, in normalized decibels.
    pub fn compute_magnitudes(&self, waveform: &[f32], time_steps: Range<usize>) -> Vec<f32> {
        let frame_indices = REDUCTION_FACTOR * time_steps.start..REDUCTION_FACTOR * time_steps.end;
        let mut magnitudes = Vec::new();
        self.for_each_magnitude_frame(waveform, frame_indices, |frame| {
            magnitudes.extend(frame.iter().copied().map(to_normalized_db))
        });
        magnitudes
    }
}
