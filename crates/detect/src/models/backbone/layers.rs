//! The layers that backbones and necks are built from.

use checkrail_engine::{BatchNorm2d, Conv2d, ConvGeometry, Init, LayerNorm, Params, Result, Tape, Var};

use super::mobilenet_v3::{InvertedResidual, SqueezeExcitation};
use super::resnet::ResidualBlock;
use super::{BACKBONE_PREFIX, BackboneConfig};

pub enum Layer {
    Conv(Conv2d),
    MaxPool { geometry: ConvGeometry, same_padding: bool },
    Hardswish,
    Residual(ResidualBlock),
    InvertedResidual(InvertedResidual),
    SqueezeExcitation(SqueezeExcitation),
}

/// A sequence of layers.
pub struct Stage {
    pub layers: Vec<Layer>,
    pub out_channels: usize,
}

/// Which blocks of a stage downsample by 2.
#[derive(Clone, Copy)]
pub struct StridePlacement {
    pub in_first_block: bool,
    pub in_last_block: bool,
}

impl Stage {
    /// Registers the parameters of the backbone's stage number `stage`, which starts at 1.
    pub fn from_backbone(
        params: &mut Params,
        config: &BackboneConfig,
        stage: usize,
        in_channels: usize,
        stride_placement: StridePlacement,
    ) -> Result<Self> {
        let mut builder = LayerBuilder { params, config, is_frozen: stage <= config.frozen_stages };
        (config.spec.build_stage)(&mut builder, stage, in_channels, stride_placement)
    }

    pub fn forward(&self, tape: &mut Tape, input: Var) -> Result<Var> {
        self.layers.iter().try_fold(input, |features, layer| match layer {
            Layer::Conv(conv) => tape.conv(conv, &features),
            Layer::MaxPool { geometry, same_padding } => tape.max_pool_padded(&features, *geometry, *same_padding),
            Layer::Hardswish => tape.hardswish(&features),
            Layer::Residual(block) => block.forward(tape, features),
            Layer::InvertedResidual(block) => block.forward(tape, features),
            Layer::SqueezeExcitation(block) => block.forward(tape, &features),
        })
    }
}

/// A convolution followed by a batch norm.
pub struct ConvBnConfig {
    pub conv_name: String,
    pub norm_name: String,
    /// For a depthwise convolution, 1.
    pub in_channels: usize,
    pub out_channels: usize,
    pub geometry: ConvGeometry,
}

impl ConvBnConfig {
    /// The first layer of a MobileNet, with timm's names.
    pub fn for_mobilenet_stem(in_channels: usize, out_channels: usize) -> Self {
        Self {
            conv_name: format!("{BACKBONE_PREFIX}conv_stem"),
            norm_name: format!("{BACKBONE_PREFIX}bn1"),
            in_channels,
            out_channels,
            geometry: ConvGeometry::square(3, 2),
        }
    }
}

/// Registers layers with the batch norm settings of `config`.
pub struct LayerBuilder<'a> {
    pub params: &'a mut Params,
    pub config: &'a BackboneConfig,
    pub is_frozen: bool,
}

impl LayerBuilder<'_> {
    /// `initial_gamma` is the initial weight of the batch norm.
    pub fn build_conv_bn(&mut self, layer: &ConvBnConfig, initial_gamma: f32) -> Result<Conv2d> {
        let is_norm_trainable = self.config.train_batch_norm && !self.is_frozen;
        let norm = BatchNorm2d::new(self.params, &layer.norm_name, layer.out_channels, is_norm_trainable)?;
        self.params[norm.gamma].init = Init::Constant(initial_gamma);
        let norm = BatchNorm2d { epsilon: self.config.conventions.norm_epsilon, ..norm };
        let channels = [layer.in_channels, layer.out_channels];
        let conv = Conv2d::with_batch_norm(self.params, &layer.conv_name, channels, layer.geometry, norm)?;
        Ok(conv.with_frozen_params(self.params, self.is_frozen))
    }

    /// [`build_conv_bn`](Self::build_conv_bn) for a layer that is often not pretrained. Fan-in initialization preserves
    /// the variance of the input, which a frozen batch norm would not restore.
    pub fn build_conv_bn_fan_in(&mut self, layer: &ConvBnConfig, initial_gamma: f32) -> Result<Conv2d> {
        let conv = self.build_conv_bn(layer, initial_gamma)?;
        self.params[conv.weight].init = create_kaiming_fan_in_init(layer.geometry, layer.in_channels);
        Ok(conv)
    }
}

/// PyTorch's `kaiming_normal_` with `mode="fan_in"` (He et al. 2015).
pub fn create_kaiming_fan_in_init(geometry: ConvGeometry, in_channels: usize) -> Init {
    let fan_in = geometry.kernel[0] * geometry.kernel[1] * in_channels;
    Init::Normal { std: (2.0 / fan_in as f32).sqrt() }
}

/// PyTorch's default initialization of a convolution whose outputs each read `fan_in` inputs.
pub fn create_default_conv_init(fan_in: usize) -> Init {
    Init::Uniform { bound: (fan_in as f32).sqrt().recip() }
}

/// The epsilon of a layer norm over the channels of a feature map.
pub const CHANNEL_NORM_EPSILON: f32 = 1e-6;

/// A convolution without a bias, followed by a layer norm over the channels.
pub struct ConvLayerNorm {
    conv: Conv2d,
    norm: LayerNorm,
}

impl ConvLayerNorm {
    /// Registers `{name}.conv` and `{name}.norm`. `channels` is `[in_channels, out_channels]`.
    pub fn new(params: &mut Params, name: &str, channels: [usize; 2], kernel: usize) -> Result<Self> {
        let init = create_default_conv_init(kernel * kernel * channels[0]);
        let geometry = ConvGeometry::square(kernel, 1);
        Ok(Self {
            conv: Conv2d::without_bias(params, &format!("{name}.conv"), channels, geometry, init)?,
            norm: LayerNorm::new(params, &format!("{name}.norm"), channels[1], CHANNEL_NORM_EPSILON)?,
        })
    }

    pub fn forward(&self, tape: &mut Tape, input: &Var) -> Result<Var> {
        let output = tape.conv(&self.conv, input)?;
        tape.layer_norm(&self.norm, &output)
    }
}
