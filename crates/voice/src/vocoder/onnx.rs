//! [`Vocoder::synthesize`] as ONNX nodes. Each Fourier transform is a product with a basis that the graph computes.
//!
//! Shapes: `T` frames, `M` points of an envelope, `F` frequency bins.

use std::f32::consts::{LN_10, PI, TAU};

use checkrail_onnx::{Attribute, ElementType, Graph, Value};

use super::synthesis::NOISE;
use super::{ENVELOPE_OFFSET, MAX_PITCH_HZ, MIN_PITCH_HZ, PERIODICITY_BAND_COUNT, REFERENCE_PITCH_HZ, Vocoder};

fn add_vector<'a>(graph: &'a Graph, values: &[f32]) -> Value<'a> {
    graph.constant(ElementType::F32, &[values.len()], values)
}

/// Applies the linear `function` to each row of `input`, which has `width` values.
fn apply_linear<'a>(input: Value<'a>, width: usize, function: impl Fn(&[f32]) -> Vec<f32>) -> Value<'a> {
    let create_unit_vector = |row: usize| Vec::from_iter((0..width).map(|column| f32::from(row == column)));
    let matrix = Vec::from_iter((0..width).flat_map(|row| function(&create_unit_vector(row))));
    input.apply("MatMul", &[&input.graph.constant(ElementType::F32, &[width, matrix.len() / width], &matrix)])
}

impl Vocoder {
    fn add_postfilter<'a>(&self, envelopes: Value<'a>) -> Value<'a> {
        let graph = envelopes.graph;
        let compute_level = |envelopes: Value<'a>| {
            let powers = (envelopes * (2.0 * LN_10)).apply("Exp", &[]) * add_vector(graph, &self.postfilter.bandwidths);
            powers.apply("ReduceSum", &[&[1_i64]]).apply("Log", &[]) * (0.5 / LN_10)
        };
        let matrix = graph.constant(ElementType::F32, &[self.get_mel_count(); 2], &self.postfilter.matrix);
        let filtered = envelopes.apply("MatMul", &[&matrix]);
        filtered + (compute_level(envelopes) - compute_level(filtered))
    }

    /// Returns the pulse train `[T * hop_length]` for `pitches` `[T, 1]`.
    fn add_pulses<'a>(&self, pitches: Value<'a>) -> Value<'a> {
        let frame_count = pitches.dims(0_i64);
        let next_pitches = pitches.gather(0, (frame_count.range() + 1_i64).min(frame_count - 1_i64));
        let fractions = Vec::from_iter((0..self.hop_length).map(|offset| offset as f32 / self.hop_length as f32));
        let octaves = (pitches + (next_pitches - pitches) * add_vector(pitches.graph, &fractions)).reshape([-1_i64]);
        let hz = ((octaves * 2_f32.ln()).apply("Exp", &[]) * REFERENCE_PITCH_HZ).max(MIN_PITCH_HZ).min(MAX_PITCH_HZ);
        let cycles_per_sample = hz / self.sample_rate as f32;
        let cycle_counts = cycles_per_sample.cast(ElementType::F64).apply("CumSum", &[&0_i64]);
        let nearest_pulses = (cycle_counts + 0.5_f64).cast(ElementType::I64).cast(ElementType::F64);
        let phases = ((cycle_counts - nearest_pulses).cast(ElementType::F32) * PI).apply("Abs", &[]).max(1e-9_f32);
        let sinc_arguments = phases / cycles_per_sample;
        let cosines = phases.apply("Cos", &[]);
        let pulses = sinc_arguments.apply("Sin", &[]) / sinc_arguments * cosines * cosines;
        (pulses - cycles_per_sample) / cycles_per_sample.apply("Sqrt", &[])
    }

    /// Returns the real and imaginary parts `[sample_indices.len(), F]` of the DFT's basis.
    fn add_fourier_basis<'a>(&self, graph: &'a Graph, sample_indices: std::ops::Range<usize>) -> [Value<'a>; 2] {
        let [samples, bins] = [sample_indices, 0..self.fft.get_bin_count()].map(|range| {
            graph.constant(ElementType::I64, &[range.len()], &Vec::from_iter(range.map(|index| index as i64)))
        });
        let steps = (samples.unsqueeze([1]) * bins).apply("Mod", &[&(self.fft.size as i64)]);
        let angles = steps.cast(ElementType::F32) * (-TAU / self.fft.size as f32);
        ["Cos", "Sin"].map(|operator| angles.apply(operator, &[]))
    }

    /// Returns the waveform `[T * hop_length]` of the vocoder `frames`, which has a row for each.
    pub fn add_synthesis_nodes<'a>(&self, frames: Value<'a>) -> Value<'a> {
        let graph = frames.graph;
        let mel_count = self.get_mel_count();
        let pitch_channel = mel_count + PERIODICITY_BAND_COUNT;
        let hop_length = self.hop_length as i64;
        let lead_length = self.get_lead_length();
        let frame_count = frames.dims(0_i64);

        let offsets = Vec::from_iter(0..2 * hop_length);
        let sample_indices = (frame_count.range() * hop_length).unsqueeze([1]) + offsets;
        let pulses =
            self.add_pulses(frames.slice(1, pitch_channel..pitch_channel + 1)).apply("Pad", &[&[hop_length, 0]]);
        let noise_indices = sample_indices.apply("Mod", &[&(NOISE.len() as i64)]);
        let window = add_vector(graph, &self.create_synthesis_window());
        let [pulses, noise] = [pulses.gather(0, sample_indices), add_vector(graph, &NOISE).gather(0, noise_indices)]
            .map(|excitation| excitation * window);

        let periodicities = apply_linear(frames.slice(1, mel_count..pitch_channel), PERIODICITY_BAND_COUNT, |values| {
            self.periodicity_grid.interpolate_at_bins(values).collect()
        });
        let subtract_from_one = |value: Value<'a>| value * -1.0_f32 + 1.0_f32;
        let noise_gains = subtract_from_one(periodicities).max(0.0_f32).min(1.0_f32);
        let pulse_gains = subtract_from_one(noise_gains * noise_gains).apply("Sqrt", &[]);
        let [real, imaginary] =
            self.add_fourier_basis(graph, lead_length..lead_length + 2 * self.hop_length).map(|basis| {
                pulses.apply("MatMul", &[&basis]) * pulse_gains + noise.apply("MatMul", &[&basis]) * noise_gains
            });

        let envelopes = self.add_postfilter(frames.slice(1, 0..mel_count)) - ENVELOPE_OFFSET;
        let compute_part = |get_part: fn(&realfft::num_complex::Complex32) -> f32| {
            apply_linear(envelopes, mel_count, |envelope| {
                self.compute_log_response(envelope).iter().map(get_part).collect()
            })
        };
        // The inverse transform counts each bin twice, except those at 0 Hz and at the Nyquist frequency.
        let last_bin = self.fft.get_bin_count() - 1;
        let bin_weights = (0..=last_bin).map(|bin| if bin % last_bin == 0 { 1.0 } else { 2.0 } / self.fft.size as f32);
        let amplitudes =
            compute_part(|value| value.re).apply("Exp", &[]) * add_vector(graph, &Vec::from_iter(bin_weights));
        let phases = compute_part(|value| value.im) + add_vector(graph, &self.create_dispersion_phases());
        let [cosines, sines] = ["Cos", "Sin"].map(|operator| phases.apply(operator, &[]) * amplitudes);
        let spectra = graph.concat([real * cosines - imaginary * sines, real * sines + imaginary * cosines], 1);

        // A transposed convolution is the inverse transform and the overlap-add.
        let inverse_basis =
            graph.concat(self.add_fourier_basis(graph, 0..self.fft.size), 1).transpose([1, 0]).unsqueeze([1]);
        let waveform = spectra.transpose([1, 0]).unsqueeze([0]).apply_with_attributes(
            "ConvTranspose",
            &[&inverse_basis],
            vec![("strides", Attribute::Ints(vec![hop_length]))],
        );
        let start = hop_length + lead_length as i64;
        let end = (frame_count * hop_length + start).unsqueeze([0]);
        waveform.reshape([-1_i64]).apply("Slice", &[&[start], &end]).max(-1.0_f32).min(1.0_f32)
    }
}
