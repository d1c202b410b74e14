use std::f32::consts::TAU;

use super::*;
use crate::audio::compute_rms;

fn create_vocoder(sample_rate: usize) -> Vocoder {
    Vocoder::new(&AudioConfig { sharpening: 1.0, ..AudioConfig::for_vocoder(sample_rate) })
}

/// Returns half a second of harmonics of `pitch`, with a formant at 1 kHz.
fn synthesize_vowel(pitch: f32, sample_rate: usize) -> Vec<f32> {
    let frequencies = (1..).map(|harmonic| pitch * harmonic as f32).take_while(|&hz| hz < 0.45 * sample_rate as f32);
    let compute_sample = |index: usize| {
        let time = index as f32 / sample_rate as f32;
        frequencies
            .clone()
            .map(|hz| 0.02 * (TAU * (hz * time).fract()).cos() / (1.0 + ((hz - 1000.0) / 500.0).powi(2)))
            .sum()
    };
    (0..sample_rate / 2).map(compute_sample).collect()
}

#[test]
fn resynthesis_keeps_the_pitch_the_envelope_and_the_level() {
    for (sample_rate, pitch) in [(8000, 80.0), (16_000, 123.0), (22_050, 310.0)] {
        let vocoder = create_vocoder(sample_rate);
        let waveform = synthesize_vowel(pitch, sample_rate);
        let frames = vocoder.analyze(&waveform);
        let resynthesized = vocoder.synthesize(&frames);
        assert!((compute_rms(&resynthesized) / compute_rms(&waveform) - 1.0).abs() < 0.15, "{pitch} Hz");
        let reanalyzed = vocoder.analyze(&resynthesized);
        let [original, copy] = [&frames, &reanalyzed].map(|frames| split_frames(frames, 80).nth(25).unwrap());
        for frame in [&original, &copy] {
            assert!(
                (REFERENCE_PITCH_HZ * frame.pitch.exp2() / pitch - 1.0).abs() < 0.01,
                "{pitch} Hz: {}",
                frame.pitch
            );
            assert!(frame.periodicity[1] > 0.9, "{pitch} Hz: {:?}", frame.periodicity);
        }
        let errors = original.envelope.iter().zip(copy.envelope).map(|(original, copy)| (original - copy).abs());
        assert!(errors.skip(10).take(60).all(|error| error < 0.1), "{pitch} Hz");
    }
}

#[test]
fn noise_is_unvoiced_and_keeps_its_level() {
    let vocoder = create_vocoder(16_000);
    let noise = Vec::from_iter(synthesis::NOISE.iter().map(|sample| 0.1 * sample));
    let frames = vocoder.analyze(&noise);
    assert!(split_frames(&frames, 80).all(|frame| frame.periodicity == [0.0; PERIODICITY_BAND_COUNT]));
    assert!((compute_rms(&vocoder.synthesize(&frames)) / 0.1 - 1.0).abs() < 0.15);
}

#[test]
fn extreme_settings_and_lengths_give_finite_values() {
    for (sample_rate, hop_length, n_mels) in [(4000, 16, 8), (4000, 4096, 512), (96_000, 16, 8), (7999, 79, 80)] {
        let vocoder = Vocoder::new(&AudioConfig { hop_length, n_mels, ..AudioConfig::for_vocoder(sample_rate) });
        for waveform in [&[][..], &[0.0; 300], &synthesis::NOISE[..1], &synthesize_vowel(590.0, sample_rate)[..2000]] {
            let frames = vocoder.analyze(waveform);
            let resynthesized = vocoder.synthesize(&frames);
            assert_eq!(resynthesized.len(), hop_length * vocoder.count_frames(waveform.len()));
            assert!(frames.iter().chain(&resynthesized).all(|value| value.is_finite()));
        }
        assert!(vocoder.synthesize(&[]).is_empty());
    }
}
