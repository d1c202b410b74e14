//! Pitch tracking: the peaks of the normalized cross-correlation are the candidates (Talkin 1995), and a Viterbi search
//! chooses among them (Boersma 1993).

use std::f32::consts::{PI, TAU};

use super::{MAX_PITCH_HZ, MIN_PITCH_HZ};
use crate::math::compute_dot_product;

/// The waveform is decimated to at least this rate, and low-pass filtered at a quarter of it.
const ANALYSIS_RATE_HZ: usize = 4000;
const CORRELATION_SECONDS: f32 = 0.02;
const MAX_CANDIDATE_COUNT: usize = 5;
/// The correlation at which a frame is as likely to be unvoiced as voiced.
const VOICING_THRESHOLD: f32 = 0.55;
/// Frames whose amplitude is below this fraction of the clip's maximum tend to be unvoiced.
const SILENCE_THRESHOLD: f32 = 0.02;
/// For each octave below [`MAX_PITCH_HZ`], since every multiple of the period correlates as well as the period.
const OCTAVE_COST: f32 = 0.03;
/// For each octave between consecutive frames.
const JUMP_COST: f32 = 0.8;
const VOICING_CHANGE_COST: f32 = 0.25;

#[derive(Clone, Copy)]
struct Candidate {
    /// `log2` of the pitch in Hz, or `None` for the unvoiced candidate.
    log_pitch: Option<f32>,
    strength: f32,
}

/// Returns every `factor`th sample of `waveform`, low-pass filtered and without DC.
fn decimate(waveform: &[f32], factor: usize, sample_rate: usize) -> Vec<f32> {
    let half_length = 6 * factor;
    let cutoff = 0.25 * ANALYSIS_RATE_HZ as f32 / sample_rate as f32;
    let compute_tap = |index: usize| {
        let offset = index as f32 - half_length as f32;
        let sinc = if index == half_length { 2.0 * cutoff } else { (TAU * cutoff * offset).sin() / (PI * offset) };
        sinc * (0.5 + 0.5 * (PI * offset / half_length as f32).cos())
    };
    let taps: Vec<f32> = (0..=2 * half_length).map(compute_tap).collect();
    let padding = vec![0.0; half_length];
    let padded = [&padding, waveform, &padding].concat();
    let mean_update_rate = TAU * MIN_PITCH_HZ * factor as f32 / sample_rate as f32;
    let filtered = padded.windows(taps.len()).step_by(factor).map(|window| compute_dot_product(window, &taps));
    let subtract_mean = |mean: &mut f32, sample: f32| {
        *mean += mean_update_rate * (sample - *mean);
        Some(sample - *mean)
    };
    filtered.scan(0.0, subtract_mean).collect()
}

/// Returns the strongest peaks of `correlations`, whose index is the lag in samples at `sample_rate`.
fn find_candidates(correlations: &[f32], sample_rate: f32) -> Vec<Candidate> {
    let fit_peak = |(&[previous, peak, next], lag): (&[f32; 3], usize)| {
        (peak > previous && peak >= next && peak > 0.5 * VOICING_THRESHOLD).then_some(())?;
        // The maximum of the sinusoid through the three values. A parabola would underestimate a narrow peak.
        let frequency = (0.5 * (previous + next) / peak).clamp(-0.999, 0.999_999).acos();
        let phase = (0.5 * (next - previous) / (peak * frequency.sin())).atan();
        let pitch = sample_rate / (lag as f32 + (phase / frequency).clamp(-0.5, 0.5));
        let correlation = (peak / phase.cos()).min(1.0);
        let strength = correlation - OCTAVE_COST * (MAX_PITCH_HZ / pitch).log2();
        (MIN_PITCH_HZ..=MAX_PITCH_HZ).contains(&pitch).then(|| Candidate { log_pitch: Some(pitch.log2()), strength })
    };
    let mut candidates: Vec<Candidate> = correlations.array_windows().zip(1..).filter_map(fit_peak).collect();
    candidates.sort_by(|first, second| second.strength.total_cmp(&first.strength));
    candidates.truncate(MAX_CANDIDATE_COUNT);
    candidates
}

/// Returns the pitch in Hz along the strongest path through `frames`, each of which has at least one candidate.
fn find_best_path(frames: &[Vec<Candidate>]) -> Vec<Option<f32>> {
    let get_transition_cost = |from: &Candidate, to: &Candidate| match (from.log_pitch, to.log_pitch) {
        (Some(from), Some(to)) => JUMP_COST * (from - to).abs(),
        (None, None) => 0.0,
        _ => VOICING_CHANGE_COST,
    };
    let find_maximum = |scores: &mut dyn Iterator<Item = f32>| {
        scores.enumerate().max_by(|(_, first), (_, second)| first.total_cmp(second)).unwrap_or_default()
    };
    let mut scores: Vec<f32> = Vec::new();
    let mut previous_frame: &[Candidate] = &[];
    let mut predecessors: Vec<Vec<usize>> = Vec::new();
    for frame in frames {
        let extend_best_path = |to: &Candidate| {
            let paths = scores.iter().zip(previous_frame);
            let (index, score) = find_maximum(&mut paths.map(|(score, from)| score - get_transition_cost(from, to)));
            (index, score + to.strength)
        };
        let indices;
        (indices, scores) = frame.iter().map(extend_best_path).unzip();
        predecessors.push(indices);
        previous_frame = frame;
    }
    let (mut index, _) = find_maximum(&mut scores.into_iter());
    let mut pitches = vec![None; frames.len()];
    for (frame_index, frame) in frames.iter().enumerate().rev() {
        pitches[frame_index] = frame[index].log_pitch.map(f32::exp2);
        index = predecessors[frame_index][index];
    }
    pitches
}

/// Returns the pitch in Hz around each of the sample indices `centers`, or `None` where `waveform` is unvoiced.
pub fn track_pitch(waveform: &[f32], sample_rate: usize, centers: impl Iterator<Item = usize>) -> Vec<Option<f32>> {
    let factor = (sample_rate / ANALYSIS_RATE_HZ).max(1);
    let decimated_rate = sample_rate as f32 / factor as f32;
    let window_length = (CORRELATION_SECONDS * decimated_rate) as usize;
    let lag_count = (decimated_rate / MIN_PITCH_HZ) as usize + 2;
    let padding = vec![0.0; window_length + lag_count];
    let samples = [&padding[..], &decimate(waveform, factor, sample_rate), &padding].concat();
    let get_window = |start: usize| &samples[start..start + window_length];
    let amplitudes: Vec<f32> =
        samples.windows(window_length).map(|window| compute_dot_product(window, window).sqrt()).collect();
    let silence_amplitude = SILENCE_THRESHOLD * amplitudes.iter().copied().fold(1e-6, f32::max);
    let list_candidates = |center: usize| {
        let start = padding.len() + center / factor - window_length / 2;
        let correlate = |lag: usize| {
            let [early, late] = [start - lag / 2, start - lag / 2 + lag];
            compute_dot_product(get_window(early), get_window(late)) / (amplitudes[early] * amplitudes[late] + 1e-12)
        };
        let mut candidates = find_candidates(&Vec::from_iter((0..lag_count).map(correlate)), decimated_rate);
        let strength = VOICING_THRESHOLD + (1.0 - amplitudes[start] / silence_amplitude).max(0.0);
        candidates.push(Candidate { log_pitch: None, strength });
        candidates
    };
    find_best_path(&Vec::from_iter(centers.map(list_candidates)))
}
