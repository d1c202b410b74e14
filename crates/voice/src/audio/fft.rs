//! The FFT of real signals of one size.

use std::sync::Arc;

use realfft::num_complex::Complex32;
use realfft::{ComplexToReal, RealFftPlanner, RealToComplex};

pub struct RealFft {
    pub size: usize,
    forward: Arc<dyn RealToComplex<f32>>,
    inverse: Arc<dyn ComplexToReal<f32>>,
}

impl RealFft {
    pub fn new(size: usize) -> Self {
        let mut planner = RealFftPlanner::new();
        Self { size, forward: planner.plan_fft_forward(size), inverse: planner.plan_fft_inverse(size) }
    }

    pub fn get_bin_count(&self) -> usize {
        self.size / 2 + 1
    }

    /// Returns the working memory of [`transform_into`](Self::transform_into) and [`invert_into`](Self::invert_into).
    pub fn create_scratch(&self) -> Vec<Complex32> {
        vec![Complex32::ZERO; self.forward.get_scratch_len().max(self.inverse.get_scratch_len())]
    }

    /// Writes the FFT of `samples` to `spectrum`, and overwrites `samples`.
    pub fn transform_into(&self, samples: &mut [f32], spectrum: &mut [Complex32], scratch: &mut [Complex32]) {
        // This fails only for buffers of the wrong length.
        let _ = self.forward.process_with_scratch(samples, spectrum, scratch);
    }

    /// Writes the inverse FFT of `spectrum` to `samples`. It is unnormalized, so `size` times too large.
    pub fn invert_into(&self, spectrum: &mut [Complex32], samples: &mut [f32], scratch: &mut [Complex32]) {
        // This returns an error for an imaginary part in the DC or Nyquist bin, but still computes the result.
        let _ = self.inverse.process_with_scratch(spectrum, samples, scratch);
    }

    /// `samples` are truncated or zero-padded to `size`.
    pub fn transform(&self, mut samples: Vec<f32>) -> Vec<Complex32> {
        samples.resize(self.size, 0.0);
        let mut spectrum = vec![Complex32::ZERO; self.get_bin_count()];
        self.transform_into(&mut samples, &mut spectrum, &mut self.create_scratch());
        spectrum
    }

    /// The inverse of [`transform`](Self::transform).
    pub fn invert(&self, mut spectrum: Vec<Complex32>) -> Vec<f32> {
        let mut samples = vec![0.0; self.size];
        self.invert_into(&mut spectrum, &mut samples, &mut self.create_scratch());
        let scale = (self.size as f32).recip();
        samples.iter_mut().for_each(|sample| *sample *= scale);
        samples
    }
}
