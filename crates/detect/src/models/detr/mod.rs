//! DETR (Carion et al. 2020): a convolutional backbone, a transformer encoder over its last feature map, and a decoder
//! of learned queries. The parameters have the names of transformers' `DetrModel`.
//!
//! Shapes: `N` images, `H x W` locations of the feature map, `T = H * W` tokens, `Q` queries, `C` channels.

mod config;
mod positions;
pub(super) mod presets;

use checkrail_engine::{Conv2d, ConvGeometry, Embedding, Init, LayerNorm, Params, Result, Size, Tape, Tensor, Var};
pub use config::DetrConfig;
use positions::TokenPositions;

use super::backbone::Backbone;
use super::export::ExportContext;
use super::set_prediction::{DecodeOptions, DecoderOutputs, FeatureMap, QueryFeatures, QueryNetwork};
use super::transformer::{AttentionBlock, FeedForwardBlock, LAYER_NORM_EPSILON, Memory, Mlp};
use super::{BACKBONE_PREFIX, BackboneConfig};

const INPUT_PROJECTION: &str = "input_projection";
const ENCODER_PREFIX: &str = "encoder.";
const QUERY_EMBEDDING: &str = "query_position_embeddings";
/// The input size at which the model is traced. The ONNX graph takes any size.
const TRACE_SIZE: Size = Size::new(96, 64);

struct EncoderLayer {
    self_attention: AttentionBlock,
    feed_forward: FeedForwardBlock,
}

impl EncoderLayer {
    fn new(params: &mut Params, name: &str, config: &DetrConfig) -> Result<Self> {
        Ok(Self {
            self_attention: config.build_attention(params, &format!("{name}.self_attn"))?,
            feed_forward: FeedForwardBlock::new(
                params,
                name,
                config.transformer.hidden_dim,
                config.transformer.ffn_dim,
            )?,
        })
    }
}

struct DecoderLayer {
    self_attention: AttentionBlock,
    cross_attention: AttentionBlock,
    feed_forward: FeedForwardBlock,
}

impl DecoderLayer {
    fn new(params: &mut Params, name: &str, config: &DetrConfig) -> Result<Self> {
        Ok(Self {
            self_attention: config.build_attention(params, &format!("{name}.self_attn"))?,
            cross_attention: config.build_attention(params, &format!("{name}.encoder_attn"))?,
            feed_forward: FeedForwardBlock::new(
                params,
                name,
                config.transformer.hidden_dim,
                config.transformer.ffn_dim,
            )?,
        })
    }
}

struct Detr {
    backbone: Backbone,
    input_projection: Conv2d,
    encoder_layers: Vec<EncoderLayer>,
    query_positions: Embedding,
    decoder_layers: Vec<DecoderLayer>,
    decoder_norm: LayerNorm,
    box_head: Mlp,
    hidden_dim: usize,
}

impl Detr {
    fn new(params: &mut Params, config: &DetrConfig, backbone_config: &BackboneConfig) -> Result<Self> {
        let hidden_dim = config.transformer.hidden_dim;
        let backbone = Backbone::new(params, backbone_config, backbone_config.last_stage)?;
        let in_channels = backbone.list_out_channels()[0];
        let projection_init = Init::Uniform { bound: (in_channels as f32).sqrt().recip() };
        let geometry = ConvGeometry::square(1, 1);
        let query_init = Init::Normal { std: 1.0 };
        Ok(Self {
            backbone,
            input_projection: Conv2d::with_bias(
                params,
                INPUT_PROJECTION,
                [in_channels, hidden_dim],
                geometry,
                projection_init,
            )?,
            encoder_layers: (0..config.encoder_layer_count)
                .map(|index| EncoderLayer::new(params, &format!("{ENCODER_PREFIX}layers.{index}"), config))
                .collect::<Result<_>>()?,
            query_positions: Embedding::new(
                params,
                QUERY_EMBEDDING,
                config.transformer.query_count,
                hidden_dim,
                query_init,
            )?,
            decoder_layers: (0..config.transformer.decoder_layer_count)
                .map(|index| DecoderLayer::new(params, &format!("decoder.layers.{index}"), config))
                .collect::<Result<_>>()?,
            decoder_norm: LayerNorm::new(params, "decoder.layernorm", hidden_dim, LAYER_NORM_EPSILON)?,
            box_head: Mlp::new_box_head(params, "bbox_embed", hidden_dim)?,
            hidden_dim,
        })
    }

    /// Maps `images` `[N, height, width, 3]` to `[N, H, W, C]`.
    fn extract_features(&self, tape: &mut Tape, images: Var) -> Result<Var> {
        let stage_outputs = self.backbone.forward(tape, images)?;
        tape.conv(&self.input_projection, &stage_outputs[0])
    }

    /// Maps `features` `[N, H, W, C]` to `[N, 1, T, C]`.
    fn run_encoder(&self, tape: &mut Tape, features: &Var, positions: &TokenPositions) -> Result<Var> {
        let TokenPositions { embeddings, mask } = positions;
        let tokens = tape.flatten_tokens(features)?;
        self.encoder_layers.iter().try_fold(tokens, |tokens, layer| {
            let attended = layer.self_attention.attend_to_self(tape, &tokens, embeddings, mask.as_ref())?;
            layer.feed_forward.forward(tape, &attended)
        })
    }

    /// `encoding` is the encoder's output, `[N, H, W, C]`.
    fn run_decoder(
        &self,
        tape: &mut Tape,
        encoding: Var,
        positions: TokenPositions,
        options: DecodeOptions,
    ) -> Result<DecoderOutputs> {
        let tokens = tape.flatten_tokens(&encoding)?;
        let image_count = tokens.shape()[0];
        let memory = Memory { keys: tape.add(&tokens, &positions.embeddings)?, values: tokens, mask: positions.mask };
        let query_positions = tape.param(self.query_positions.weight);
        let [_, _, query_count, channels] = query_positions.shape();
        // Every query starts as zeros, so one token stands for all of them until the first cross-attention.
        let mut queries = tape.constant(&Tensor::full([1, 1, 1, channels], 0.0)?)?;
        let query_positions = tape.cast(&query_positions, queries.dtype())?;
        let mut auxiliary_layers = Vec::new();
        for (index, layer) in self.decoder_layers.iter().enumerate() {
            if index == 0 {
                queries = layer.self_attention.attend_to_identical_tokens(tape, &queries)?;
                queries = tape.expand(&queries, [image_count, 1, query_count, channels])?;
            } else {
                if options.returns_auxiliary {
                    auxiliary_layers.push(self.predict_boxes(tape, &queries)?);
                }
                queries = layer.self_attention.attend_to_self(tape, &queries, &query_positions, None)?;
            }
            queries = layer.cross_attention.attend_to_memory(tape, &queries, &query_positions, &memory)?;
            queries = layer.feed_forward.forward(tape, &queries)?;
        }
        Ok(DecoderOutputs {
            last_layer: self.predict_boxes(tape, &queries)?,
            auxiliary_layers,
            proposals: None,
            memory: encoding,
        })
    }

    /// Applies the final norm and the box head to the output `[N, 1, Q, C]` of a decoder layer.
    fn predict_boxes(&self, tape: &mut Tape, queries: &Var) -> Result<QueryFeatures> {
        let features = tape.layer_norm(&self.decoder_norm, queries)?;
        let box_logits = self.box_head.forward(tape, &features)?;
        Ok(QueryFeatures { features, boxes: tape.sigmoid(&box_logits)? })
    }
}

impl QueryNetwork for Detr {
    fn encode(&self, tape: &mut Tape, images: Var, image_sizes: &[Size]) -> Result<FeatureMap> {
        let input_size = images.tensor().spatial_size();
        let features = self.extract_features(tape, images)?;
        let map_size = features.tensor().spatial_size();
        let valid_sizes: Vec<Size> =
            image_sizes.iter().map(|&size| positions::compute_valid_size(size, input_size, map_size)).collect();
        let positions = TokenPositions::new(tape, map_size, &valid_sizes, self.hidden_dim)?;
        let tokens = self.run_encoder(tape, &features, &positions)?;
        Ok(FeatureMap { features: tape.reshape(&tokens, features.shape())?, valid_sizes })
    }

    fn decode(&self, tape: &mut Tape, feature_map: &FeatureMap, options: DecodeOptions) -> Result<DecoderOutputs> {
        let FeatureMap { features, valid_sizes } = feature_map;
        let positions = TokenPositions::new(tape, features.tensor().spatial_size(), valid_sizes, self.hidden_dim)?;
        self.run_decoder(tape, features.clone(), positions, options)
    }

    fn is_encoder_param(&self, name: &str) -> bool {
        [BACKBONE_PREFIX, INPUT_PROJECTION, ENCODER_PREFIX].iter().any(|prefix| name.starts_with(prefix))
    }

    fn compute_box_frame(&self, image_size: Size, _map_size: Size) -> Size {
        image_size
    }

    fn trace(&self, context: &mut ExportContext) -> Result<(Var, DecoderOutputs)> {
        let images = context.trace_image(TRACE_SIZE)?;
        let features = self.extract_features(&mut context.tape, images.clone())?;
        let positions = TokenPositions::trace(context, &features)?;
        let tokens = self.run_encoder(&mut context.tape, &features, &positions)?;
        let encoding = context.tape.reshape_like(&tokens, &features)?;
        Ok((images, self.run_decoder(&mut context.tape, encoding, positions, DecodeOptions::INFERENCE)?))
    }
}
