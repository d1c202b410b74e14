//! DINOv2's vision transformer (Oquab et al. 2023), optionally with attention inside windows.
//!
//! Shapes: `N` images, `H x W` patches, `C` channels, `M` windows per image, `T` patches per window. Each window has
//! its own copy of the class token, so the tokens are `[N * M, 1, 1 + T, C]`.
//!
//! For the setting `frozen_stages`, the embeddings are stage 1, and the quarters of the blocks are stages 2 to 5.

use checkrail_engine::{
    AttentionInputs, Conv2d, ConvGeometry, Error, Init, LayerNorm, Mlp, ParamGroup, ParamId, ParamKind, Params, Result,
    Size, Tape, UnaryOp, Var, WeightLayout,
};

use super::{BACKBONE_PREFIX, BackboneSpec, LayerSignature, RGB_CHANNEL_COUNT};

#[derive(Clone, Copy)]
pub struct VitSpec {
    /// `C`
    pub width: usize,
    /// The number of blocks.
    pub depth: usize,
    pub head_count: usize,
}

pub const DINOV2_SMALL: BackboneSpec = BackboneSpec {
    name: "dinov2-small",
    pretrained: Some("facebook/dinov2-small"),
    // RF-DETR's base model does not use the last block.
    signature: LayerSignature { present_layer: "blocks.10.norm1", absent_layer: "blocks.12.norm1" },
    vit: Some(VitSpec { width: 384, depth: 12, head_count: 6 }),
    ..VIT_MINI
};

/// One block per stage, with a twelfth of DINOv2-small's width.
pub const VIT_MINI: BackboneSpec = BackboneSpec {
    name: "vit-mini",
    pretrained: None,
    normalization: None,
    stage_count: 5,
    relative_flop_time: 1.0,
    stem: "patch_embed.proj",
    signature: LayerSignature { present_layer: "blocks.3.norm1", absent_layer: "blocks.4.norm1" },
    has_fc_head: false,
    resnet: None,
    vit: Some(VitSpec { width: 32, depth: 4, head_count: 2 }),
    build_stage: |builder, stage, _, _| {
        Err(Error::Argument(format!("the backbone {} has no convolutional stage {stage}", builder.config.spec.name)))
    },
};

/// The side of DINOv2's grid of learned positions.
pub const DINOV2_POSITION_GRID_SIDE: usize = 37;
const LAYER_NORM_EPSILON: f32 = 1e-6;
const MLP_RATIO: usize = 4;
const WEIGHT_INIT: Init = Init::Normal { std: 0.02 };

/// What a detector chooses about its ViT.
#[derive(Clone)]
pub(in crate::models) struct VitOptions {
    pub patch_size: usize,
    /// The side of the grid of learned positions, which is resized to `H x W`.
    pub position_grid_side: usize,
    /// It must divide `H` and `W`. With 1, every block's attention is global, and an ONNX graph accepts any size.
    pub windows_per_side: usize,
    /// The indices, from 0, of the blocks that attend across windows.
    pub global_blocks: Vec<usize>,
    /// For each output, in ascending order, the number of blocks that precede it. Later blocks are not registered.
    pub tapped_blocks: Vec<usize>,
}

/// The part of a ViT that a parameter belongs to.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::models) enum VitLayer {
    Embeddings,
    Block(usize),
    FinalNorm,
}

impl VitLayer {
    /// Returns `None` for a parameter outside the backbone, which must be a ViT.
    pub fn from_param_name(name: &str) -> Option<Self> {
        let mut components = name.strip_prefix(BACKBONE_PREFIX)?.split('.');
        match components.next()? {
            "blocks" => components.next()?.parse().ok().map(Self::Block),
            "norm" => Some(Self::FinalNorm),
            _ => Some(Self::Embeddings),
        }
    }

    fn compute_stage(self, depth: usize) -> usize {
        match self {
            Self::Embeddings => 1,
            Self::Block(index) => 2 + 4 * index / depth,
            Self::FinalNorm => 5,
        }
    }
}

/// Returns the number of ViT blocks in `params`, which is 0 for another backbone.
pub(in crate::models) fn count_blocks(params: &Params) -> usize {
    params.iter().filter(|param| param.name.starts_with(BACKBONE_PREFIX) && param.name.ends_with(".ls1.gamma")).count()
}

/// Returns the groups of layer-wise learning-rate decay (Clark et al. 2020). The final norm has a multiplier of 1,
/// block `i` has `decay^(depth - i)`, and the embeddings have `decay^(depth + 1)`.
pub(in crate::models) fn list_layer_decay_groups(params: &Params, depth: usize, decay: f32) -> Vec<ParamGroup> {
    let layers = (0..depth).rev().map(VitLayer::Block).chain([VitLayer::Embeddings]);
    (layers.zip(1..))
        .map(|(layer, exponent)| ParamGroup {
            lr_multiplier: decay.powi(exponent),
            ..ParamGroup::new(params.select_ids(|param| VitLayer::from_param_name(&param.name) == Some(layer)))
        })
        .collect()
}

/// A pre-norm block with layer scale (Touvron et al. 2021).
struct VitBlock {
    attention_norm: LayerNorm,
    qkv_projection: Conv2d,
    output_projection: Conv2d,
    attention_scale: ParamId,
    mlp: Mlp,
    head_count: usize,
    /// The number of consecutive windows that attend to each other: 1 or `M`.
    merged_window_count: usize,
}

impl VitBlock {
    fn new(params: &mut Params, name: &str, spec: VitSpec, merged_window_count: usize) -> Result<Self> {
        let width = spec.width;
        let build_norm = |params: &mut Params, part: &str| {
            LayerNorm::new(params, &format!("{name}.{part}"), width, LAYER_NORM_EPSILON)
        };
        let build_linear = |params: &mut Params, part: &str, channels: [usize; 2]| -> Result<Conv2d> {
            let linear = Conv2d::linear(params, &format!("{name}.{part}"), channels, 1)?;
            params[linear.weight].init = WEIGHT_INIT;
            Ok(linear.with_bias_init(params, Init::Constant(0.0)))
        };
        let build_scale = |params: &mut Params, part: &str| {
            params.register_vector(format!("{name}.{part}.gamma"), width, Init::Constant(1.0))
        };
        Ok(Self {
            attention_norm: build_norm(params, "norm1")?,
            qkv_projection: build_linear(params, "attn.qkv", [width, 3 * width])?,
            output_projection: build_linear(params, "attn.proj", [width, width])?,
            attention_scale: build_scale(params, "ls1")?,
            mlp: Mlp {
                norm: Some(build_norm(params, "norm2")?),
                fc1: build_linear(params, "mlp.fc1", [width, MLP_RATIO * width])?,
                activation: UnaryOp::Gelu,
                fc2: build_linear(params, "mlp.fc2", [MLP_RATIO * width, width])?,
                layer_scale: Some(build_scale(params, "ls2")?),
            },
            head_count: spec.head_count,
            merged_window_count,
        })
    }

    fn forward(&self, tape: &mut Tape, tokens: Var) -> Result<Var> {
        let count = self.merged_window_count;
        if count == 1 {
            return self.forward_sequences(tape, tokens);
        }
        let shape @ [window_count, _, token_count, channels] = tokens.shape();
        let merged = tape.reshape(&tokens, [window_count / count, 1, count * token_count, channels])?;
        drop(tokens);
        let output = self.forward_sequences(tape, merged)?;
        tape.reshape(&output, shape)
    }

    fn forward_sequences(&self, tape: &mut Tape, mut tokens: Var) -> Result<Var> {
        let mut hidden = tape.layer_norm(&self.attention_norm, &tokens)?;
        hidden = tape.conv(&self.qkv_projection, &hidden)?;
        hidden = tape.scaled_dot_product_attention(AttentionInputs::Packed(&hidden), self.head_count, None)?;
        tokens = tape.scaled_linear_with_residual(&self.output_projection, self.attention_scale, &hidden, &tokens)?;
        drop(hidden);
        tape.residual_mlp(&self.mlp, &tokens)
    }
}

pub(in crate::models) struct Vit {
    options: VitOptions,
    patch_projection: Conv2d,
    class_token: ParamId,
    /// The class token's position, and then the grid's in row-major order.
    position_embedding: ParamId,
    blocks: Vec<VitBlock>,
    final_norm: LayerNorm,
}

impl Vit {
    /// Registers the parameters. Those of the stages `1..=frozen_stages` are frozen.
    pub fn new(params: &mut Params, spec: VitSpec, frozen_stages: usize, options: VitOptions) -> Result<Self> {
        let VitOptions { patch_size, position_grid_side, windows_per_side, .. } = options;
        let width = spec.width;
        let format_name = |name: &str| format!("{BACKBONE_PREFIX}{name}");
        let geometry = ConvGeometry::square(patch_size, patch_size).without_padding();
        let channels = [RGB_CHANNEL_COUNT, width];
        let patch_projection =
            Conv2d::with_bias(params, &format_name("patch_embed.proj"), channels, geometry, WEIGHT_INIT)?;
        let class_token = params.register_vector(format_name("cls_token"), width, WEIGHT_INIT)?;
        let table_shape = [1, 1, 1 + position_grid_side.pow(2), width];
        let position_embedding =
            params.register_param(format_name("pos_embed"), table_shape, WeightLayout::Embedding, WEIGHT_INIT)?;
        let blocks = (0..options.tapped_blocks.last().copied().unwrap_or(0)).map(|index| {
            let merged_window_count = if options.global_blocks.contains(&index) { windows_per_side.pow(2) } else { 1 };
            VitBlock::new(params, &format_name(&format!("blocks.{index}")), spec, merged_window_count)
        });
        let blocks = blocks.collect::<Result<_>>()?;
        let final_norm = LayerNorm::new(params, &format_name("norm"), width, LAYER_NORM_EPSILON)?;
        let is_frozen = |layer: VitLayer| layer.compute_stage(spec.depth) <= frozen_stages;
        for param in params.iter_mut().filter(|param| VitLayer::from_param_name(&param.name).is_some_and(is_frozen)) {
            param.kind = ParamKind::Frozen;
        }
        Ok(Self { options, patch_projection, class_token, position_embedding, blocks, final_norm })
    }

    /// Maps `images` `[N, height, width, 3]` to one normalized feature map `[N, H, W, C]` for each tapped block.
    pub fn forward(&self, tape: &mut Tape, images: Var) -> Result<Vec<Var>> {
        let patches = tape.conv(&self.patch_projection, &images)?;
        drop(images);
        let mut tokens = self.embed_patches(tape, &patches)?;
        let mut outputs = Vec::new();
        for (block_count, block) in (1..).zip(&self.blocks) {
            tokens = block.forward(tape, tokens)?;
            if self.options.tapped_blocks.contains(&block_count) {
                let feature_map = self.merge_windows(tape, &tokens, &patches)?;
                outputs.push(tape.layer_norm(&self.final_norm, &feature_map)?);
            }
        }
        Ok(outputs)
    }

    /// Adds the positions to `patches` `[N, H, W, C]`, and returns the tokens.
    fn embed_patches(&self, tape: &mut Tape, patches: &Var) -> Result<Var> {
        let VitOptions { position_grid_side, windows_per_side, .. } = self.options;
        let [batch_size, height, width, channels] = patches.shape();
        // Windows fix the size of an ONNX graph's input. The positions are then a constant, which is not traced.
        let like = if windows_per_side == 1 { patches.clone() } else { Var::constant(patches.tensor().clone()) };
        let positions = tape.resize_position_embedding(self.position_embedding, position_grid_side, &like)?;
        let grid = tape.add(patches, &positions)?;
        let window_count = batch_size * windows_per_side.pow(2);
        let windows = if windows_per_side == 1 {
            tape.flatten_tokens(&grid)?
        } else {
            let window = Size::new(width, height).map(|side| side / windows_per_side);
            let shape = [batch_size * windows_per_side, window.height, windows_per_side, window.width * channels];
            let window_rows = tape.reshape(&grid, shape)?;
            let windows = tape.permute(&window_rows, [0, 2, 1, 3])?;
            tape.reshape(&windows, [window_count, 1, window.area(), channels])?
        };
        let table = tape.param(self.position_embedding);
        let class_position = tape.slice(&table, 2, 0..1)?;
        let class_token = tape.param(self.class_token);
        let class_token = tape.add(&class_token, &class_position)?;
        let class_tokens = tape.expand_batch(&class_token, &windows)?;
        let class_tokens = tape.cast(&class_tokens, windows.dtype())?;
        tape.cat(&[class_tokens, windows], 2)
    }

    /// Returns `tokens` without the class tokens, in the shape `[N, H, W, C]` of `patches`.
    fn merge_windows(&self, tape: &mut Tape, tokens: &Var, patches: &Var) -> Result<Var> {
        let windows_per_side = self.options.windows_per_side;
        if windows_per_side == 1 {
            return tape.unflatten_tokens(tokens, patches);
        }
        let [batch_size, height, width, channels] = patches.shape();
        let window = Size::new(width, height).map(|side| side / windows_per_side);
        let tokens_per_window = 1 + window.area();
        let get_token_index = |y: usize, x: usize| {
            let window_index = y / window.height * windows_per_side + x / window.width;
            window_index * tokens_per_window + 1 + y % window.height * window.width + x % window.width
        };
        let indices: Vec<usize> =
            (0..height * width).map(|index| get_token_index(index / width, index % width)).collect();
        let image_tokens =
            tape.reshape(tokens, [batch_size, 1, windows_per_side.pow(2) * tokens_per_window, channels])?;
        let patch_tokens = tape.index_select(&image_tokens, 2, &indices)?;
        tape.reshape(&patch_tokens, patches.shape())
    }
}
