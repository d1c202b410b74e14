//! The vocoder: Griffin-Lim phase reconstruction with momentum (Perraudin et al. 2013).

use checkrail_engine::derive_rng;
use rand::RngExt;
use rayon::prelude::*;
use realfft::num_complex::Complex32;

use super::config::AudioConfig;
use super::level::from_normalized_db;
use super::stft::Stft;

const ITERATION_COUNT: usize = 32;
const MOMENTUM: f32 = 0.99;

impl Stft {
    /// Windows `frames` `[frame_count, fft_size]`, and sums them at intervals of `hop_length`.
    fn overlap_add(&self, frames: &[f32]) -> Vec<f32> {
        let AudioConfig { fft_size, hop_length, .. } = self.config;
        let mut waveform = vec![0.0; frames.len() / fft_size * hop_length + fft_size];
        for (frame_index, frame) in frames.chunks_exact(fft_size).enumerate() {
            for ((sum, sample), weight) in waveform[frame_index * hop_length..].iter_mut().zip(frame).zip(&self.window)
            {
                *sum += sample * weight;
            }
        }
        waveform
    }

    /// Returns a waveform whose magnitudes approximate `spectrogram` `[frame_count, bin_count]`, which is in normalized
    /// decibels. Pre-emphasis is inverted.
    pub fn griffin_lim(&self, spectrogram: &[f32]) -> Vec<f32> {
        let AudioConfig { fft_size, hop_length, preemphasis, sharpening, .. } = self.config;
        let bin_count = self.config.get_bin_count();
        let frame_count = spectrogram.len() / bin_count;
        let magnitudes: Vec<f32> = spectrogram.iter().map(|&value| from_normalized_db(value, sharpening)).collect();
        let mut frames = self.window.repeat(frame_count);
        let window_sum_square = self.overlap_add(&frames);
        // The initial phases are those of white noise. Identical phases in all frames would leave a tone at the frame
        // rate.
        let mut rng = derive_rng(0, "phases", []);
        let mut waveform: Vec<f32> = window_sum_square.iter().map(|_| 1e-6 * (rng.random::<f32>() - 0.5)).collect();
        let mut previous_spectra = vec![Complex32::ZERO; spectrogram.len()];
        for _ in 0..=ITERATION_COUNT {
            let frame_states = (frames.par_chunks_mut(fft_size).zip(previous_spectra.par_chunks_mut(bin_count)))
                .zip(magnitudes.par_chunks(bin_count));
            frame_states.enumerate().with_min_len(16).for_each_init(
                || self.create_buffers(),
                |buffers, (frame_index, ((frame, previous_spectrum), magnitudes))| {
                    self.rfft_frame(&waveform[frame_index * hop_length..], buffers);
                    for ((value, previous), magnitude) in
                        buffers.spectrum.iter_mut().zip(previous_spectrum).zip(magnitudes)
                    {
                        let extrapolated = *value - MOMENTUM / (1.0 + MOMENTUM) * *previous;
                        *previous = *value;
                        *value = extrapolated * (magnitude / extrapolated.norm_sqr().sqrt().max(1e-18));
                    }
                    self.irfft_frame(buffers, frame);
                },
            );
            waveform = self.overlap_add(&frames);
            for (sample, sum_square) in waveform.iter_mut().zip(&window_sum_square) {
                *sample /= fft_size as f32 * sum_square.max(0.1);
            }
        }
        let deemphasized = waveform[fft_size / 2..][..frame_count * hop_length].iter().scan(0.0, |previous, sample| {
            *previous = sample + preemphasis * *previous;
            Some(*previous)
        });
        deemphasized.collect()
    }
}
