//! The aligner: one diagonal Gaussian over cepstra for each state of each symbol. It is fitted to the clips by Viterbi
//! training, which alternates between monotonic alignment search and re-estimation.

use checkrail_engine::{Init, ParamKind, Params, Result, WeightLayout};
use rayon::prelude::*;

use super::alignment_search::{Node, SILENCE_DISTRIBUTION, build_nodes, search_alignment};
use super::{STATE_COUNT, prepend_start_token};
use crate::math::{compute_dot_product, create_cosine_basis};
use crate::text::TokenKind;
use crate::vocoder::split_frames;

pub const ALIGNER_WEIGHT_NAME: &str = "aligner.weight";
const CEPSTRUM_LENGTH: usize = 13;
/// The cepstrum with its first and second differences, and the periodicity of the lowest band.
const FEATURE_COUNT: usize = 3 * CEPSTRUM_LENGTH + 1;
const ITERATION_COUNT: usize = 24;
/// Each Gaussian is estimated as if it also had this many frames of the distribution of all frames.
const PRIOR_FRAME_COUNT: f64 = 5.0;
/// As a fraction of the variance of all frames.
const MIN_RELATIVE_VARIANCE: f64 = 0.1;
const MIN_VARIANCE: f32 = 1e-6;
/// The first alignment takes this many frames at each end of a clip as silence.
const INITIAL_SILENCE_FRAME_COUNT: usize = 2;
/// The mismatch of a clip is measured on its worst span of this many frames.
const MISMATCH_FRAME_COUNT: usize = 60;

/// The features of a frame and their squares, or the means of those.
type Moments = [[f32; FEATURE_COUNT]; 2];

/// The log-likelihood of a Gaussian, as an affine function of a frame's moments.
struct Scorer {
    weights: Moments,
    bias: f32,
}

pub struct Aligner<'a> {
    token_kinds: &'a [TokenKind],
    /// `[vocabulary_size, STATE_COUNT]`. A state that has never been fitted has zeros.
    moments: Vec<Moments>,
    scorers: Vec<Scorer>,
}

pub struct Alignment {
    /// `[S, STATE_COUNT]`, in frames.
    pub durations: Vec<u32>,
    /// How much better other symbols fit the audio than those of the text, in nats for each frame.
    pub mismatch: f32,
}

struct Observation {
    nodes: Vec<Node>,
    frames: Vec<Moments>,
}

impl Scorer {
    fn new([means, mean_squares]: &Moments) -> Self {
        let mut scorer = Self { weights: [[0.0; FEATURE_COUNT]; 2], bias: 0.0 };
        for (index, (mean, mean_square)) in means.iter().zip(mean_squares).enumerate() {
            let variance = (mean_square - mean * mean).max(MIN_VARIANCE);
            scorer.weights[0][index] = mean / variance;
            scorer.weights[1][index] = -0.5 / variance;
            scorer.bias -= 0.5 * (mean * mean / variance + variance.ln());
        }
        scorer
    }

    fn score(&self, frame: &Moments) -> f32 {
        compute_dot_product(self.weights.as_flattened(), frame.as_flattened()) + self.bias
    }
}

/// Returns the moments of each of the vocoder frames `values`.
fn compute_moments(values: &[f32], mel_count: usize) -> Vec<Moments> {
    let basis = create_cosine_basis(CEPSTRUM_LENGTH, mel_count);
    let frames = split_frames(values, mel_count);
    let cepstra: Vec<[f32; CEPSTRUM_LENGTH]> = frames
        .clone()
        .map(|frame| std::array::from_fn(|order| compute_dot_product(&basis[order], frame.envelope)))
        .collect();
    let moments = frames.enumerate().map(|(index, frame)| {
        let mut features = [frame.periodicity[0]; FEATURE_COUNT];
        for (order, features) in features.as_chunks_mut().0.iter_mut().enumerate() {
            let [before_previous, previous, current, next, after_next] = [-2, -1, 0, 1, 2]
                .map(|offset| cepstra[index.saturating_add_signed(offset).min(cepstra.len() - 1)][order]);
            *features = [current, next - previous, after_next + before_previous - 2.0 * current];
        }
        [features, features.map(|feature| feature * feature)]
    });
    moments.collect()
}

impl Observation {
    /// Returns the node of each frame, with the spoken nodes spread evenly between short silences.
    fn align_uniformly(&self) -> Vec<usize> {
        let is_silence = |&index: &usize| self.nodes[index].distribution == SILENCE_DISTRIBUTION;
        let spoken = Vec::from_iter((0..self.nodes.len()).filter(|index| !is_silence(index)));
        let spoken_frame_count = self.frames.len().saturating_sub(2 * INITIAL_SILENCE_FRAME_COUNT).max(1);
        let find_node = |frame_index: usize| match frame_index.checked_sub(INITIAL_SILENCE_FRAME_COUNT) {
            Some(offset) => {
                spoken.get(offset * spoken.len() / spoken_frame_count).copied().unwrap_or(self.nodes.len() - 1)
            }
            None => 0,
        };
        (0..self.frames.len()).map(find_node).collect()
    }
}

/// The sums of the moments of some frames.
#[derive(Clone)]
struct Accumulator {
    frame_count: f64,
    sums: [[f64; FEATURE_COUNT]; 2],
}

impl Accumulator {
    const EMPTY: Self = Self { frame_count: 0.0, sums: [[0.0; FEATURE_COUNT]; 2] };

    fn add_frame(&mut self, frame: &Moments) {
        self.frame_count += 1.0;
        self.sums
            .as_flattened_mut()
            .iter_mut()
            .zip(frame.as_flattened())
            .for_each(|(sum, &value)| *sum += f64::from(value));
    }

    /// `all_frames` gives the prior and the floor of the variance.
    fn estimate_moments(&self, all_frames: &Self) -> Moments {
        let mut moments = [[0.0; FEATURE_COUNT]; 2];
        for index in 0..FEATURE_COUNT {
            let priors = all_frames.sums.each_ref().map(|sums| sums[index] / all_frames.frame_count.max(1.0));
            let [mean, mean_square] = [0, 1].map(|order| {
                (self.sums[order][index] + PRIOR_FRAME_COUNT * priors[order]) / (self.frame_count + PRIOR_FRAME_COUNT)
            });
            let min_variance = MIN_RELATIVE_VARIANCE * (priors[1] - priors[0] * priors[0]);
            moments[0][index] = mean as f32;
            moments[1][index] = mean_square.max(mean * mean + min_variance) as f32;
        }
        moments
    }
}

impl<'a> Aligner<'a> {
    /// The table has a row for each symbol, so that it is transferred by symbol like an embedding.
    pub(super) fn register_param(params: &mut Params, vocabulary_size: usize) -> Result<()> {
        let shape = [1, 1, vocabulary_size, STATE_COUNT * 2 * FEATURE_COUNT];
        let id =
            params.register_param(ALIGNER_WEIGHT_NAME.into(), shape, WeightLayout::Embedding, Init::Constant(0.0))?;
        params[id].kind = ParamKind::Frozen;
        Ok(())
    }

    /// `table` holds the values of the parameter [`ALIGNER_WEIGHT_NAME`].
    pub fn new(token_kinds: &'a [TokenKind], table: &[f32]) -> Self {
        let moments = table.as_chunks::<FEATURE_COUNT>().0.as_chunks::<2>().0.to_vec();
        Self { token_kinds, scorers: moments.iter().map(Scorer::new).collect(), moments }
    }

    /// The inverse of [`new`](Self::new).
    pub fn get_table(&self) -> &[f32] {
        self.moments.as_flattened().as_flattened()
    }

    fn observe(&self, token_ids: &[usize], frames: &[f32], mel_count: usize) -> Observation {
        let nodes = build_nodes(&prepend_start_token(token_ids), self.token_kinds);
        Observation { nodes, frames: compute_moments(frames, mel_count) }
    }

    fn search(&self, Observation { nodes, frames }: &Observation) -> Option<Vec<usize>> {
        search_alignment(nodes, frames.len(), |index, distribution| self.scorers[distribution].score(&frames[index]))
    }

    /// Fits the Gaussians to `clips`, each of which has token ids and vocoder frames. Those that were fitted earlier
    /// give the first alignment. A state that no clip has keeps its Gaussian.
    pub fn fit(&mut self, clips: &[(&[usize], Vec<f32>)], mel_count: usize) {
        let observations: Vec<Observation> =
            clips.par_iter().map(|(token_ids, frames)| self.observe(token_ids, frames, mel_count)).collect();
        let mut all_frames = Accumulator::EMPTY;
        observations.iter().flat_map(|observation| &observation.frames).for_each(|frame| all_frames.add_frame(frame));
        let is_unfitted = |moments: &Moments| moments.as_flattened().iter().all(|&value| value == 0.0);
        let is_flat_start = self.moments.iter().all(is_unfitted);
        for moments in self.moments.iter_mut().filter(|moments| is_unfitted(moments)) {
            *moments = Accumulator::EMPTY.estimate_moments(&all_frames);
        }
        self.scorers = self.moments.iter().map(Scorer::new).collect();
        for iteration in 0..ITERATION_COUNT {
            let align = |observation: &Observation| {
                if is_flat_start && iteration == 0 {
                    Some(observation.align_uniformly())
                } else {
                    self.search(observation)
                }
            };
            let paths: Vec<Option<Vec<usize>>> = observations.par_iter().map(align).collect();
            let mut accumulators = vec![Accumulator::EMPTY; self.moments.len()];
            for (Observation { nodes, frames }, path) in observations.iter().zip(paths) {
                for (frame, node_index) in frames.iter().zip(path.into_iter().flatten()) {
                    accumulators[nodes[node_index].distribution].add_frame(frame);
                }
            }
            for (index, accumulator) in
                accumulators.iter().enumerate().filter(|(_, accumulator)| accumulator.frame_count > 0.0)
            {
                self.moments[index] = accumulator.estimate_moments(&all_frames);
                self.scorers[index] = Scorer::new(&self.moments[index]);
            }
        }
    }

    /// Aligns `token_ids` to the vocoder `frames`. The mismatch compares the text with the symbols `rival_ids`.
    pub fn align(&self, token_ids: &[usize], frames: &[f32], mel_count: usize, rival_ids: &[usize]) -> Alignment {
        let observation = self.observe(token_ids, frames, mel_count);
        let path = self.search(&observation).unwrap_or_else(|| observation.align_uniformly());
        let rivals = Vec::from_iter(
            build_nodes(rival_ids, self.token_kinds).iter().map(|node| &self.scorers[node.distribution]),
        );
        let mut durations = vec![0; STATE_COUNT * (token_ids.len() + 1)];
        let mut deficits = Vec::new();
        for (frame, node_index) in observation.frames.iter().zip(path) {
            let node = observation.nodes[node_index];
            durations[node.state] += 1;
            let score = self.scorers[node.distribution].score(frame);
            deficits.push(rivals.iter().map(|rival| rival.score(frame)).fold(score, f32::max) - score);
        }
        let span_length = deficits.len().clamp(1, MISMATCH_FRAME_COUNT);
        let worst_sum = deficits.windows(span_length).map(|span| span.iter().sum()).fold(0.0, f32::max);
        Alignment { durations, mismatch: worst_sum / span_length as f32 }
    }
}
