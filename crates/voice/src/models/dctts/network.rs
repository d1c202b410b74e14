//! The layers and the forward passes of Text2Mel and SSRN.
//!
//! Shapes: `N` clips, `S` tokens, `T` time steps, `D` Text2Mel channels, `M` mel bands, `F` frequency bins. A batch of
//! sequences is `[N, 1, length, channels]`, padded with zeros. Both networks output logits, whose sigmoid is a
//! spectrogram in normalized decibels.

use std::ops::Range;

use checkrail_engine::{Embedding, Init, Params, Result, SequenceInfo, Tape, Tensor, Var, sigmoid};

use super::attention::{AttentionOutput, KeysValues};
use super::batch::{SsrnSample, Text2MelSample};
use super::conv_stack::{ConvStack, LayerSpec, StackConfig};
use crate::audio::AudioConfig;
use crate::models::ModelConfig;
use crate::models::padding::pad_sequences;

pub const EMBEDDING_WEIGHT_NAME: &str = "Text2Mel/TextEnc/embed_1.weight";

pub struct DcTts {
    pub mel_count: usize,
    pub bin_count: usize,
    embedding: Embedding,
    text_encoder: ConvStack,
    pub(super) audio_encoder: ConvStack,
    pub(super) audio_decoder: ConvStack,
    ssrn: ConvStack,
}

pub struct TeacherForcedOutput {
    /// `[N, 1, T, M]`
    pub logits: Var,
    /// `[N, 1, T, S]`, in f32.
    pub attention: Var,
}

/// Copies `logits` to the host, and returns their sigmoid.
pub(super) fn read_sigmoid(logits: &Var) -> Result<Vec<f32>> {
    Ok(logits.tensor().to_vec()?.into_iter().map(sigmoid).collect())
}

impl DcTts {
    /// Returns the model and its parameters, which are not initialized.
    pub fn new(config: &ModelConfig, audio: &AudioConfig, vocabulary_size: usize) -> Result<(Self, Params)> {
        use LayerSpec::{Highway, Linear, LinearRelu, Output, Upsample};

        let &ModelConfig { embedding_dim, channels, ssrn_channels, ssrn_hidden_channels, output_norm, dropout } =
            config;
        let mel_count = audio.n_mels;
        let bin_count = audio.get_bin_count();
        let ssrn_hidden_channels = ssrn_hidden_channels.unwrap_or(bin_count);
        let create_highway = |dilation| Highway { kernel_size: 3, dilation };
        let dilated_highways = [1, 3, 9, 27].map(create_highway);
        let undilated_highways = [1, 1].map(create_highway);
        let ssrn_highways = [1, 3].map(create_highway);
        let text_encoder_layers: &[&[LayerSpec]] = &[
            &[LinearRelu(2 * channels), Linear(2 * channels)],
            &dilated_highways,
            &dilated_highways,
            &undilated_highways,
            &[Highway { kernel_size: 1, dilation: 1 }; 2],
        ];
        let audio_encoder_layers: &[&[LayerSpec]] = &[
            &[LinearRelu(channels), LinearRelu(channels), Linear(channels)],
            &dilated_highways,
            &dilated_highways,
            &[3, 3].map(create_highway),
        ];
        let audio_decoder_layers: &[&[LayerSpec]] = &[
            &[Linear(channels)],
            &dilated_highways,
            &undilated_highways,
            &[LinearRelu(channels); 3],
            &[Output { channel_count: mel_count, has_norm: output_norm }],
        ];
        let ssrn_layers: &[&[LayerSpec]] = &[
            &[Linear(ssrn_channels)],
            &ssrn_highways,
            &[Upsample],
            &ssrn_highways,
            &[Upsample],
            &ssrn_highways,
            &[Linear(2 * ssrn_channels)],
            &undilated_highways,
            &[Linear(ssrn_hidden_channels), LinearRelu(ssrn_hidden_channels), LinearRelu(ssrn_hidden_channels)],
            &[Output { channel_count: bin_count, has_norm: output_norm }],
        ];

        let mut params = Params::default();
        let embedding_name = EMBEDDING_WEIGHT_NAME.trim_end_matches(".weight");
        let embedding =
            Embedding::new(&mut params, embedding_name, vocabulary_size, embedding_dim, Init::Normal { std: 0.3 })?;
        let mut build_stack = |config, layers: &[&[LayerSpec]]| ConvStack::new(&mut params, config, &layers.concat());
        let configure = |scope, input_channels| StackConfig {
            scope,
            first_layer_number: 1,
            input_channels,
            is_causal: false,
            dropout,
        };
        let configure_causal =
            |scope, input_channels| StackConfig { is_causal: true, ..configure(scope, input_channels) };
        // The embedding is layer 1 of the text encoder.
        let text_encoder_config = StackConfig { first_layer_number: 2, ..configure("Text2Mel/TextEnc", embedding_dim) };
        let model = Self {
            mel_count,
            bin_count,
            embedding,
            text_encoder: build_stack(text_encoder_config, text_encoder_layers)?,
            audio_encoder: build_stack(configure_causal("Text2Mel/AudioEnc", mel_count), audio_encoder_layers)?,
            audio_decoder: build_stack(configure_causal("Text2Mel/AudioDec", 2 * channels), audio_decoder_layers)?,
            ssrn: build_stack(configure("SSRN", mel_count), ssrn_layers)?,
        };
        Ok((model, params))
    }

    /// Returns `T` for `mels` of shape `[T, M]`.
    pub(super) fn count_time_steps(&self, mels: &[f32]) -> usize {
        mels.len() / self.mel_count
    }

    /// Returns the embeddings `[N, 1, S, embedding_dim]` of the token ids in `texts`, padded with zeros.
    fn embed_tokens(&self, tape: &mut Tape, texts: &[&[usize]]) -> Result<Var> {
        let max_token_count = texts.iter().map(|token_ids| token_ids.len()).max().unwrap_or(0);
        let padded_ids = texts.iter().flat_map(|token_ids| (0..max_token_count).map(|index| token_ids.get(index)));
        let (token_ids, mask): (Vec<usize>, Vec<f32>) =
            padded_ids.map(|id| id.map_or((0, 0.0), |&id| (id, 1.0))).unzip();
        let embeddings = tape.embedding(&self.embedding, &token_ids)?;
        let [.., embedding_dim] = embeddings.shape();
        let embeddings = tape.reshape(&embeddings, [texts.len(), 1, max_token_count, embedding_dim])?;
        tape.mul(&embeddings, &Var::constant(Tensor::new([texts.len(), 1, max_token_count, 1], &mask)?))
    }

    /// `texts` has the token ids of each clip.
    pub(super) fn encode_text(
        &self,
        tape: &mut Tape,
        texts: &[&[usize]],
        dropout_seeds: impl IntoIterator<Item = u32>,
    ) -> Result<KeysValues> {
        let sequences: Vec<SequenceInfo> = (texts.iter().zip(dropout_seeds))
            .map(|(token_ids, dropout_seed)| SequenceInfo { length: token_ids.len(), dropout_seed })
            .collect();
        let embeddings = self.embed_tokens(tape, texts)?;
        let keys_values = self.text_encoder.forward(tape, embeddings, &sequences)?;
        KeysValues::new(tape, &keys_values)
    }

    /// Runs Text2Mel with teacher forcing: each time step is predicted from the earlier ones of `decoder_input`.
    pub fn forward_teacher_forced(&self, tape: &mut Tape, samples: &[Text2MelSample]) -> Result<TeacherForcedOutput> {
        let texts: Vec<&[usize]> = samples.iter().map(|sample| &sample.token_ids[..]).collect();
        let keys_values = self.encode_text(tape, &texts, samples.iter().map(|sample| sample.dropout_seed))?;
        let sequences: Vec<SequenceInfo> = (samples.iter())
            .map(|sample| SequenceInfo {
                length: self.count_time_steps(&sample.mels),
                dropout_seed: sample.dropout_seed,
            })
            .collect();
        let shifted_mels = pad_sequences(samples.iter().map(|sample| &sample.decoder_input[..]), self.mel_count, 1)?;
        let shifted_mels = tape.constant(&shifted_mels)?;
        let queries = self.audio_encoder.forward(tape, shifted_mels, &sequences)?;
        let key_ranges: Vec<Range<usize>> = texts.iter().map(|token_ids| 0..token_ids.len()).collect();
        let AttentionOutput { decoder_input, weights } = keys_values.attend(tape, queries, &key_ranges)?;
        let logits = self.audio_decoder.forward(tape, decoder_input, &sequences)?;
        Ok(TeacherForcedOutput { logits, attention: weights })
    }

    /// Returns the logits `[N, 1, 4T, F]`.
    pub(super) fn forward_ssrn(&self, tape: &mut Tape, samples: &[SsrnSample]) -> Result<Var> {
        let sequences: Vec<SequenceInfo> = (samples.iter())
            .map(|sample| SequenceInfo {
                length: self.count_time_steps(&sample.mels),
                dropout_seed: sample.dropout_seed,
            })
            .collect();
        let mels = tape.constant(&pad_sequences(samples.iter().map(|sample| &sample.mels[..]), self.mel_count, 0)?)?;
        self.ssrn.forward(tape, mels, &sequences)
    }

    /// Returns SSRN's magnitude spectrogram `[4T, F]` for `mels` `[T, M]`.
    pub fn predict_magnitudes(&self, tape: &mut Tape, mels: &[f32]) -> Result<Vec<f32>> {
        read_sigmoid(&self.forward_ssrn(tape, &[SsrnSample { mels: mels.into(), ..SsrnSample::default() }])?)
    }
}
