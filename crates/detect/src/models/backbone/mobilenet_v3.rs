//! MobileNetV3-Large (Howard et al. 2019), without the 1x1 convolution that widens its output for the classifier.
//!
//! Shapes: `N` images, `H x W` locations, `C` channels.

use checkrail_engine::{Conv2d, ConvGeometry, Params, Result, Tape, Var};

use super::{
    BACKBONE_PREFIX, BackboneSpec, ConvBnConfig, Layer, LayerBuilder, LayerSignature, Stage, StridePlacement,
    create_kaiming_fan_in_init,
};

pub const MOBILENET_V3: BackboneSpec = BackboneSpec {
    name: "mobilenet-v3",
    pretrained: Some("timm/mobilenetv3_large_100.ra_in1k"),
    normalization: None,
    stage_count: 5,
    relative_flop_time: 1.7,
    stem: "conv_stem",
    // EfficientNet and MobileNetV3-Small have a squeeze-and-excitation in their first block too.
    signature: LayerSignature { present_layer: "blocks.2.0.se.conv_reduce", absent_layer: "blocks.0.0.se.conv_reduce" },
    has_fc_head: false,
    resnet: None,
    vit: None,
    build_stage,
};

const STEM_CHANNELS: usize = 16;
const FIRST_HARDSWISH_STAGE: usize = 4;

/// The blocks that timm names `blocks.{index}`.
struct BlockGroup {
    stage: usize,
    kernel: usize,
    /// One for each block.
    hidden_channels: &'static [usize],
    out_channels: usize,
    has_squeeze_excitation: bool,
}

const fn create_group(
    stage: usize,
    kernel: usize,
    hidden_channels: &'static [usize],
    out_channels: usize,
    has_squeeze_excitation: bool,
) -> BlockGroup {
    BlockGroup { stage, kernel, hidden_channels, out_channels, has_squeeze_excitation }
}

/// Table 1 of the paper.
const BLOCK_GROUPS: [BlockGroup; 6] = [
    create_group(1, 3, &[16], 16, false),
    create_group(2, 3, &[64, 72], 24, false),
    create_group(3, 5, &[72, 120, 120], 40, true),
    create_group(4, 3, &[240, 200, 184, 184], 80, false),
    create_group(4, 3, &[480, 672], 112, true),
    create_group(5, 5, &[672, 960, 960], 160, true),
];

/// Multiplies each channel by a gate that depends on the mean of all channels (Hu et al. 2018).
pub struct SqueezeExcitation {
    reduce: Conv2d,
    expand: Conv2d,
}

impl SqueezeExcitation {
    fn new(params: &mut Params, name: &str, channels: usize, is_frozen: bool) -> Result<Self> {
        let hidden_channels = (channels / 4).next_multiple_of(8);
        let mut build_conv = |layer: &str, channels: [usize; 2]| -> Result<Conv2d> {
            let geometry = ConvGeometry::square(1, 1);
            let init = create_kaiming_fan_in_init(geometry, channels[0]);
            let conv = Conv2d::with_bias(params, &format!("{name}.{layer}"), channels, geometry, init)?;
            Ok(conv.with_frozen_params(params, is_frozen))
        };
        Ok(Self {
            reduce: build_conv("conv_reduce", [channels, hidden_channels])?.with_relu(),
            expand: build_conv("conv_expand", [hidden_channels, channels])?,
        })
    }

    /// `input` and the result are `[N, H, W, C]`.
    pub(super) fn forward(&self, tape: &mut Tape, input: &Var) -> Result<Var> {
        let mean = tape.mean(input, &[1, 2])?;
        let hidden = tape.conv(&self.reduce, &mean)?;
        let logits = tape.conv(&self.expand, &hidden)?;
        let gate = tape.hardsigmoid(&logits)?;
        tape.mul(input, &gate)
    }
}

/// An expansion to more channels, a depthwise convolution and a linear projection (Sandler et al. 2018).
pub struct InvertedResidual {
    hidden: Stage,
    projection: Conv2d,
    has_shortcut: bool,
}

impl InvertedResidual {
    fn new(
        builder: &mut LayerBuilder,
        name: &str,
        group: &BlockGroup,
        [in_channels, hidden_channels]: [usize; 2],
        stride: usize,
    ) -> Result<Self> {
        let mut norm_count = 0;
        let mut build_conv = |builder: &mut LayerBuilder, layer: &str, channels: [usize; 2], geometry| {
            norm_count += 1;
            let [in_channels, out_channels] = channels;
            let [conv_name, norm_name] = [format!("{name}.{layer}"), format!("{name}.bn{norm_count}")];
            build_conv_bn(builder, &ConvBnConfig { conv_name, norm_name, in_channels, out_channels, geometry })
        };
        let uses_hardswish = group.stage >= FIRST_HARDSWISH_STAGE;
        let pointwise = ConvGeometry::square(1, 1);
        let has_expansion = hidden_channels != in_channels;
        let mut layers = Vec::new();
        if has_expansion {
            let expansion = build_conv(builder, "conv_pw", [in_channels, hidden_channels], pointwise)?;
            layers.extend(append_activation(expansion, uses_hardswish));
        }
        let depthwise =
            build_conv(builder, "conv_dw", [1, hidden_channels], ConvGeometry::square(group.kernel, stride))?;
        layers.extend(append_activation(depthwise.depthwise(), uses_hardswish));
        if group.has_squeeze_excitation {
            let gate =
                SqueezeExcitation::new(builder.params, &format!("{name}.se"), hidden_channels, builder.is_frozen)?;
            layers.push(Layer::SqueezeExcitation(gate));
        }
        let projection_name = if has_expansion { "conv_pwl" } else { "conv_pw" };
        Ok(Self {
            hidden: Stage { layers, out_channels: hidden_channels },
            projection: build_conv(builder, projection_name, [hidden_channels, group.out_channels], pointwise)?,
            has_shortcut: stride == 1 && in_channels == group.out_channels,
        })
    }

    pub(super) fn forward(&self, tape: &mut Tape, input: Var) -> Result<Var> {
        let shortcut = self.has_shortcut.then(|| input.clone());
        let hidden = self.hidden.forward(tape, input)?;
        tape.conv_with_residual(&self.projection, &hidden, shortcut.as_ref())
    }
}

fn build_conv_bn(builder: &mut LayerBuilder, layer: &ConvBnConfig) -> Result<Conv2d> {
    Ok(builder.build_conv_bn_fan_in(layer, 1.0)?.with_same_padding(builder.config.conventions.has_same_padding()))
}

/// Returns `conv` followed by a hard swish or a ReLU.
fn append_activation(conv: Conv2d, uses_hardswish: bool) -> Vec<Layer> {
    if uses_hardswish { vec![Layer::Conv(conv), Layer::Hardswish] } else { vec![Layer::Conv(conv.with_relu())] }
}

fn build_stage(
    builder: &mut LayerBuilder,
    stage: usize,
    mut channels: usize,
    stride_placement: StridePlacement,
) -> Result<Stage> {
    let mut layers = Vec::new();
    if stage == 1 {
        let stem = ConvBnConfig::for_mobilenet_stem(channels, STEM_CHANNELS);
        layers = append_activation(build_conv_bn(builder, &stem)?, true);
        channels = STEM_CHANNELS;
    }
    for (group_index, group) in BLOCK_GROUPS.iter().enumerate().filter(|(_, group)| group.stage == stage) {
        for (block_index, &hidden_channels) in group.hidden_channels.iter().enumerate() {
            let name = format!("{BACKBONE_PREFIX}blocks.{group_index}.{block_index}");
            let stride = 1 + usize::from(stride_placement.in_first_block && layers.is_empty());
            let block = InvertedResidual::new(builder, &name, group, [channels, hidden_channels], stride)?;
            layers.push(Layer::InvertedResidual(block));
            channels = group.out_channels;
        }
    }
    Ok(Stage { layers, out_channels: channels })
}
