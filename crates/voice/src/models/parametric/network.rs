//! The layers of the parametric model, and its forward passes.

use checkrail_engine::{Conv2d, Embedding, Init, Params, Result, SequenceInfo, Tape, Tensor, Var};

use super::durations::{DurationLimits, round_durations};
use super::residual_stack::{Layer, Predictor, ResidualStack, StackConfig};
use super::{Aligner, STATE_COUNT, prepend_start_token};
use crate::audio::AudioConfig;
use crate::models::ModelConfig;
use crate::models::padding::pad_sequences;
use crate::text::TokenKind;
use crate::vocoder::{Vocoder, get_frame_width};

pub const EMBEDDING_WEIGHT_NAME: &str = "encoder.embedding.weight";
pub(super) const FRAME_INPUT_NAME: &str = "decoder.input";
/// A frame's position in its state from -1 to 1, and the log duration and the pitch of that state.
const FRAME_INPUT_COUNT: usize = 3;
/// Multiplies the pitch in octaves, so that it varies about as much as the decoder's other inputs.
pub(super) const PITCH_INPUT_SCALE: f32 = 3.0;

pub struct ParametricModel {
    pub vocoder: Vocoder,
    /// The kind of each token id.
    pub token_kinds: Vec<TokenKind>,
    embedding: Embedding,
    pub(super) encoder: ResidualStack,
    pub(super) state_projection: Layer,
    pub(super) duration_predictor: Predictor,
    pub(super) pitch_predictor: Predictor,
    frame_input: Conv2d,
    pub(super) decoder: Predictor,
}

pub(super) struct EncoderOutput {
    /// `[N, 1, S, STATE_COUNT * C]`
    pub states: Var,
    /// `[N, 1, S, STATE_COUNT]`, in f32.
    pub log_durations: Var,
    /// `[N, 1, S, STATE_COUNT]`, in octaves and in f32.
    pub pitches: Var,
}

/// The frame count and the pitch of each state of one clip.
pub(super) struct Prosody<'a> {
    pub durations: &'a [u32],
    pub pitches: &'a [f32],
    pub dropout_seed: u32,
}

pub struct Prediction {
    /// `[T, W]`
    pub frames: Vec<f32>,
    /// `[S, STATE_COUNT]`, in frames.
    pub durations: Vec<u32>,
}

impl Prosody<'_> {
    /// Returns the index of each frame's state, and each frame's inputs.
    fn expand_to_frames(&self) -> (Vec<usize>, Vec<[f32; FRAME_INPUT_COUNT]>) {
        let frames = self.durations.iter().zip(self.pitches).enumerate().flat_map(|(state, (&duration, pitch))| {
            (0..duration).map(move |offset| {
                let position = (2 * offset + 1) as f32 / duration as f32 - 1.0;
                (state, [position, (duration as f32).ln(), PITCH_INPUT_SCALE * pitch])
            })
        });
        frames.unzip()
    }
}

impl ParametricModel {
    /// Returns the model and its parameters, which are not initialized.
    pub fn new(config: &ModelConfig, audio: &AudioConfig, token_kinds: Vec<TokenKind>) -> Result<(Self, Params)> {
        let &ModelConfig { channels, dropout, .. } = config;
        let configure = |name, kernel_size, dilations| StackConfig { name, channels, kernel_size, dilations, dropout };
        // There are six times as many frames as tokens, so the decoder overfits less.
        let decoder_config = StackConfig { dropout: dropout / 2.0, ..configure("decoder", 3, &[1, 2, 4, 1, 2, 1]) };
        let mut all_params = Params::default();
        let params = &mut all_params;
        Aligner::register_param(params, token_kinds.len())?;
        let embedding_name = EMBEDDING_WEIGHT_NAME.trim_end_matches(".weight");
        let model = Self {
            vocoder: Vocoder::new(audio),
            embedding: Embedding::new(params, embedding_name, token_kinds.len(), channels, Init::Normal { std: 0.5 })?,
            token_kinds,
            encoder: ResidualStack::new(params, configure("encoder", 3, &[1, 1, 2, 1]))?,
            state_projection: Layer::create_projection(params, "encoder.output", [channels, STATE_COUNT * channels])?,
            duration_predictor: Predictor::new(params, configure("duration", 3, &[2]), STATE_COUNT)?,
            pitch_predictor: Predictor::new(params, configure("pitch", 3, &[4, 12]), STATE_COUNT)?,
            frame_input: Conv2d::linear(params, FRAME_INPUT_NAME, [FRAME_INPUT_COUNT, channels], 1)?,
            decoder: Predictor::new(params, decoder_config, get_frame_width(audio.n_mels))?,
        };
        Ok((model, all_params))
    }

    /// Returns the limits of each state of `token_ids`.
    pub(super) fn list_duration_limits(&self, token_ids: &[usize]) -> impl Iterator<Item = DurationLimits> {
        token_ids.iter().flat_map(|&token_id| DurationLimits::for_token(self.token_kinds[token_id]))
    }

    /// `texts` has the token ids of each clip, with the start token, and its dropout seed.
    pub(super) fn encode(&self, tape: &mut Tape, texts: &[(Vec<usize>, u32)]) -> Result<EncoderOutput> {
        let sequences =
            Vec::from_iter(texts.iter().map(|(token_ids, dropout_seed)| SequenceInfo {
                length: token_ids.len(),
                dropout_seed: *dropout_seed,
            }));
        let token_count = sequences.iter().map(|sequence| sequence.length).max().unwrap_or(0);
        let padded_ids = texts.iter().flat_map(|(token_ids, _)| pad_indices(token_ids, token_count));
        let embeddings = tape.embedding(&self.embedding, &Vec::from_iter(padded_ids))?;
        let [.., channels] = embeddings.shape();
        let embeddings = tape.reshape(&embeddings, [texts.len(), 1, token_count, channels])?;
        let hidden = self.encoder.forward(tape, &embeddings, &sequences)?;
        Ok(EncoderOutput {
            states: self.state_projection.forward(tape, &hidden, None, &sequences)?,
            log_durations: self.duration_predictor.forward(tape, &hidden, &sequences)?,
            pitches: self.pitch_predictor.forward(tape, &hidden, &sequences)?,
        })
    }

    /// Returns the vocoder frames `[N, 1, T, W]`, in f32, for the encoder's `states`.
    pub(super) fn decode(&self, tape: &mut Tape, states: &Var, prosodies: &[Prosody]) -> Result<Var> {
        let [clip_count, _, token_count, token_channels] = states.shape();
        let channels = token_channels / STATE_COUNT;
        let state_count = STATE_COUNT * token_count;
        let (state_indices, frame_inputs): (Vec<_>, Vec<_>) = prosodies.iter().map(Prosody::expand_to_frames).unzip();
        let frame_count = state_indices.iter().map(Vec::len).max().unwrap_or(0);
        let rows = (state_indices.iter().enumerate())
            .flat_map(|(clip, indices)| pad_indices(indices, frame_count).map(move |index| clip * state_count + index));
        let states = tape.reshape(states, [1, 1, clip_count * state_count, channels])?;
        let repeated = tape.index_select(&states, 2, &Vec::from_iter(rows))?;
        let repeated = tape.reshape(&repeated, [clip_count, 1, frame_count, channels])?;
        let frame_inputs: Tensor =
            pad_sequences(frame_inputs.iter().map(|inputs| inputs.as_flattened()), FRAME_INPUT_COUNT, 0)?;
        let frame_inputs = tape.constant(&frame_inputs)?;
        let hidden = tape.conv_with_residual(&self.frame_input, &frame_inputs, Some(&repeated))?;
        let sequences = (state_indices.iter().zip(prosodies))
            .map(|(indices, prosody)| SequenceInfo { length: indices.len(), dropout_seed: prosody.dropout_seed });
        self.decoder.forward(tape, &hidden, &Vec::from_iter(sequences))
    }

    /// Predicts the vocoder frames of `token_ids`, with every duration divided by `speed`.
    pub fn predict(&self, tape: &mut Tape, token_ids: &[usize], speed: f32) -> Result<Prediction> {
        let texts = [(prepend_start_token(token_ids), 0)];
        let EncoderOutput { states, log_durations, pitches } = self.encode(tape, &texts)?;
        let durations =
            round_durations(&log_durations.tensor().to_vec()?, self.list_duration_limits(&texts[0].0), speed);
        let prosody = Prosody { durations: &durations, pitches: &pitches.tensor().to_vec()?, dropout_seed: 0 };
        let frames = self.decode(tape, &states, &[prosody])?.tensor().to_vec()?;
        Ok(Prediction { frames, durations })
    }
}

/// Returns `indices`, followed by zeros up to `length`.
fn pad_indices(indices: &[usize], length: usize) -> impl Iterator<Item = usize> {
    indices.iter().copied().chain(std::iter::repeat(0)).take(length)
}
