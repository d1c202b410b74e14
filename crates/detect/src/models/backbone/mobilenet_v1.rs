//! MobileNet v1 (Howard et al. 2017). Each block is a depthwise 3x3 convolution and a pointwise convolution.

use checkrail_engine::{Conv2d, ConvGeometry, Normalization, Result};

use super::{BACKBONE_PREFIX, BackboneSpec, ConvBnConfig, Layer, LayerBuilder, LayerSignature, Stage, StridePlacement};

pub const MOBILENET_V1: BackboneSpec = BackboneSpec {
    name: "mobilenet-v1",
    pretrained: Some("timm/mobilenetv1_100.ra4_e3600_r224_in1k"),
    normalization: Some(Normalization { mean: [0.5; 3], deviation: [0.5; 3] }),
    stage_count: 5,
    relative_flop_time: 2.0,
    stem: "conv_stem",
    signature: LayerSignature { present_layer: "blocks.4.1.conv_dw", absent_layer: "blocks.4.2.conv_dw" },
    has_fc_head: false,
    resnet: None,
    vit: None,
    build_stage,
};

const BLOCKS_PER_STAGE: [usize; 5] = [1, 2, 2, 6, 2];

/// Builds a convolution, batch norm and ReLU6.
pub(in crate::models) fn build_conv_bn_relu6(builder: &mut LayerBuilder, layer: &ConvBnConfig) -> Result<Conv2d> {
    let conv = builder.build_conv_bn_fan_in(layer, 1.0)?;
    Ok(conv.with_relu6().with_same_padding(builder.config.conventions.has_same_padding()))
}

fn build_stage(
    builder: &mut LayerBuilder,
    stage: usize,
    mut channels: usize,
    stride_placement: StridePlacement,
) -> Result<Stage> {
    let mut layers = Vec::new();
    if stage == 1 {
        let stem = ConvBnConfig::for_mobilenet_stem(channels, builder.config.apply_width_multiplier(32));
        layers.push(Layer::Conv(build_conv_bn_relu6(builder, &stem)?));
        channels = stem.out_channels;
    }
    for block_index in 0..BLOCKS_PER_STAGE[stage - 1] {
        let prefix = format!("{BACKBONE_PREFIX}blocks.{}.{block_index}", stage - 1);
        let is_strided = stride_placement.in_first_block && stage > 1 && block_index == 0;
        let depthwise = ConvBnConfig {
            conv_name: format!("{prefix}.conv_dw"),
            norm_name: format!("{prefix}.bn1"),
            in_channels: 1,
            out_channels: channels,
            geometry: ConvGeometry::square(3, 1 + usize::from(is_strided)),
        };
        let pointwise = ConvBnConfig {
            conv_name: format!("{prefix}.conv_pw"),
            norm_name: format!("{prefix}.bn2"),
            in_channels: channels,
            out_channels: builder.config.apply_width_multiplier(32 << stage),
            geometry: ConvGeometry::square(1, 1),
        };
        layers.push(Layer::Conv(build_conv_bn_relu6(builder, &depthwise)?.depthwise()));
        layers.push(Layer::Conv(build_conv_bn_relu6(builder, &pointwise)?));
        channels = pointwise.out_channels;
    }
    Ok(Stage { layers, out_channels: channels })
}
