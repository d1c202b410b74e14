//! RF-DETR-Seg's head, with the parameter names of the `rfdetr` package. A query's mask is the product of its embedding
//! and an embedding of each pixel. Each decoder layer has a block that refines the pixels' features.
//!
//! Shapes: `N` images, `H x W` pixels at a quarter of the input's resolution, `C` channels, `Q` queries.

use checkrail_engine::{
    Conv2d, ConvGeometry, DType, Init, LayerNorm, MatmulOptions, Mlp, ParamId, Params, Result, Size, Tape, Tensor,
    UnaryOp, Var,
};

use crate::models::backbone::{CHANNEL_NORM_EPSILON, create_default_conv_init};
use crate::models::transformer::LAYER_NORM_EPSILON;

pub const QUERY_PROJECTION_LAYER: &str = "segmentation_head.query_features_proj";
const PREFIX: &str = "segmentation_head.";
const DOWNSAMPLE_RATIO: usize = 4;
const MLP_RATIO: usize = 4;

/// `input + gelu(linear(layer_norm(depthwise_conv(input))))`
struct PixelBlock {
    depthwise_conv: Conv2d,
    norm: LayerNorm,
    linear: Conv2d,
}

pub struct QueryMaskHead {
    blocks: Vec<PixelBlock>,
    pixel_projection: Conv2d,
    query_mlp: Mlp,
    query_projection: Conv2d,
    bias: ParamId,
}

/// Returns the two positions that bilinear interpolation reads at `fraction` of an axis of `length`, with their weights.
/// Positions are at the centers of their cells, and the border is repeated.
pub(super) fn compute_linear_taps(fraction: f32, length: usize) -> [(usize, f32); 2] {
    let position = (fraction * length as f32 - 0.5).max(0.0).min((length - 1) as f32);
    [(position as usize, 1.0 - position.fract()), ((position as usize + 1).min(length - 1), position.fract())]
}

/// Returns the matrix `[1, 1, output_length, input_length]` that resizes one axis.
fn create_resize_matrix(tape: &Tape, input_length: usize, output_length: usize) -> Result<Var> {
    let mut weights = vec![0.0; output_length * input_length];
    for (index, row) in weights.chunks_mut(input_length).enumerate() {
        let taps = compute_linear_taps((index as f32 + 0.5) / output_length as f32, input_length);
        taps.into_iter().for_each(|(position, weight)| row[position] += weight);
    }
    tape.constant(&Tensor::new([1, 1, output_length, input_length], &weights)?)
}

impl QueryMaskHead {
    pub fn new(params: &mut Params, channels: usize, block_count: usize) -> Result<Self> {
        let build_block = |index: usize| {
            let name = format!("{PREFIX}blocks.{index}");
            let geometry = ConvGeometry::square(3, 1);
            Ok(PixelBlock {
                depthwise_conv: Conv2d::with_bias(
                    params,
                    &format!("{name}.dwconv"),
                    [1, channels],
                    geometry,
                    create_default_conv_init(9),
                )?
                .depthwise(),
                norm: LayerNorm::new(params, &format!("{name}.norm"), channels, CHANNEL_NORM_EPSILON)?,
                linear: Conv2d::linear(params, &format!("{name}.pwconv1"), [channels; 2], 1)?,
            })
        };
        let mlp_name = format!("{PREFIX}query_features_block");
        Ok(Self {
            blocks: (0..block_count).map(build_block).collect::<Result<_>>()?,
            pixel_projection: Conv2d::with_bias(
                params,
                &format!("{PREFIX}spatial_features_proj"),
                [channels; 2],
                ConvGeometry::square(1, 1),
                create_default_conv_init(channels),
            )?,
            query_mlp: Mlp {
                norm: Some(LayerNorm::new(params, &format!("{mlp_name}.norm_in"), channels, LAYER_NORM_EPSILON)?),
                fc1: Conv2d::linear(params, &format!("{mlp_name}.layers.0"), [channels, MLP_RATIO * channels], 1)?,
                activation: UnaryOp::Gelu,
                fc2: Conv2d::linear(params, &format!("{mlp_name}.layers.2"), [MLP_RATIO * channels, channels], 1)?,
                layer_scale: None,
            },
            query_projection: Conv2d::linear(params, QUERY_PROJECTION_LAYER, [channels; 2], 1)?,
            bias: params.register_vector(format!("{PREFIX}bias"), 1, Init::Constant(0.0))?,
        })
    }

    /// Returns the pixels' features `[N, H, W, C]` before the first block and after each one. `memory` encodes a padded
    /// input of `input_size`.
    pub fn compute_pixel_features(&self, tape: &mut Tape, memory: &Var, input_size: Size) -> Result<Vec<Var>> {
        let [batch_size, memory_height, memory_width, channels] = memory.shape();
        let Size { width, height } = input_size.map(|side| (side / DOWNSAMPLE_RATIO).max(1));
        let mut features = tape.matmul(&create_resize_matrix(tape, memory_width, width)?, memory)?;
        features = tape.reshape(&features, [batch_size, 1, memory_height, width * channels])?;
        features = tape.matmul(&create_resize_matrix(tape, memory_height, height)?, &features)?;
        features = tape.reshape(&features, [batch_size, height, width, channels])?;
        let mut outputs = vec![features.clone()];
        for block in &self.blocks {
            let mut hidden = tape.conv(&block.depthwise_conv, &features)?;
            hidden = tape.layer_norm(&block.norm, &hidden)?;
            hidden = tape.conv(&block.linear, &hidden)?;
            hidden = tape.gelu(&hidden)?;
            features = tape.add(&features, &hidden)?;
            outputs.push(features.clone());
        }
        Ok(outputs)
    }

    /// Maps the features of `P` pixels or points, `[N, 1, P, C]`, to their embeddings.
    pub fn embed_pixels(&self, tape: &mut Tape, features: &Var) -> Result<Var> {
        tape.conv(&self.pixel_projection, features)
    }

    /// Returns the f32 logits `[N, 1, Q, P]` of `queries` `[N, 1, Q, C]` at `pixel_embeddings` `[N, 1, P, C]`.
    pub fn compute_logits(&self, tape: &mut Tape, queries: &Var, pixel_embeddings: &Var) -> Result<Var> {
        let hidden = tape.residual_mlp(&self.query_mlp, queries)?;
        let query_embeddings = tape.conv(&self.query_projection, &hidden)?;
        let options = MatmulOptions { transpose_rhs: true, output_dtype: Some(DType::F32), ..MatmulOptions::default() };
        let products = tape.matmul_with(&query_embeddings, pixel_embeddings, options)?;
        let bias = tape.param(self.bias);
        tape.add(&products, &bias)
    }

    /// Returns the logits `[N, 1, Q, H * W]` of the last decoder layer's `queries`, and `W x H`.
    pub fn predict(&self, tape: &mut Tape, queries: &Var, memory: &Var, input_size: Size) -> Result<(Var, Size)> {
        let features = self.compute_pixel_features(tape, memory, input_size)?.swap_remove(self.blocks.len());
        let tokens = tape.flatten_tokens(&features)?;
        let embeddings = self.embed_pixels(tape, &tokens)?;
        Ok((self.compute_logits(tape, queries, &embeddings)?, features.tensor().spatial_size()))
    }
}
