//! Sequential stacks of DC-TTS's 1-D convolution layers. Parameters have the names of the TensorFlow implementation.
//!
//! Shapes: `N` sequences, `T` time steps, `C` channels. A batch is `[N, 1, T, C]`.

use std::collections::VecDeque;

use checkrail_engine::{
    Conv2d, ConvGeometry, ConvTranspose2d, GatedLayerNorm, Init, Params, Result, SequenceInfo, Tape, Tensor, Var,
};

/// The value in TensorFlow 1's `contrib.layers.layer_norm`, which DC-TTS uses.
const LAYER_NORM_EPSILON: f32 = 1e-12;

/// Every clip starts with an all-zero input frame. With zero biases, layer norm would have no finite gradient there.
const BIAS_INIT: Init = Init::Uniform { bound: 0.1 };
/// Highway gates start almost closed (Srivastava et al. 2015). At 0.5, twelve layers would attenuate their input to
/// nothing.
const GATE_BIAS_INIT: Init = Init::Constant(-3.0);

/// Every layer ends with a layer norm and dropout, unless noted.
#[derive(Clone, Copy)]
pub enum LayerSpec {
    /// A convolution of kernel size 1, with this many output channels.
    Linear(usize),
    /// As `Linear`, with a ReLU after the layer norm.
    LinearRelu(usize),
    /// A highway convolution, which preserves the channel count.
    Highway { kernel_size: usize, dilation: usize },
    /// A transposed convolution of kernel size 3 and stride 2, which doubles `T`.
    Upsample,
    /// A convolution of kernel size 1 that outputs f32 logits. Without the norm it has no dropout either.
    Output { channel_count: usize, has_norm: bool },
}

pub struct StackConfig<'a> {
    /// The prefix of the parameter names.
    pub scope: &'a str,
    /// The number in the name of the first layer.
    pub first_layer_number: usize,
    pub input_channels: usize,
    /// Whether padding is on the left only, so that no output depends on a later time step.
    pub is_causal: bool,
    pub dropout: f32,
}

#[derive(Clone, Copy)]
enum Convolution {
    Regular(Conv2d),
    Transposed(ConvTranspose2d),
}

struct Layer {
    convolution: Convolution,
    norm: Option<GatedLayerNorm>,
}

pub struct ConvStack {
    layers: Vec<Layer>,
}

/// For each layer of a causal stack, the past input frames within its receptive field, the most recent first.
#[derive(Default)]
pub struct CausalConvCache(Vec<VecDeque<Vec<f32>>>);

impl LayerSpec {
    fn get_output_channels(self, input_channels: usize) -> usize {
        match self {
            Self::Linear(channel_count) | Self::LinearRelu(channel_count) | Self::Output { channel_count, .. } => {
                channel_count
            }
            Self::Highway { .. } | Self::Upsample => input_channels,
        }
    }
}

impl Layer {
    /// Registers the parameters of layer `number` of the stack that `config` describes.
    fn new(
        params: &mut Params,
        config: &StackConfig,
        number: usize,
        spec: LayerSpec,
        input_channels: usize,
    ) -> Result<Self> {
        let output_channels = spec.get_output_channels(input_channels);
        // A highway layer has one norm for its gate and one for its candidate.
        let (name_prefix, norm_names): (_, &[&str]) = match spec {
            LayerSpec::Highway { .. } => ("HC", &["H1", "H2"]),
            LayerSpec::Upsample => ("D", &["normalize"]),
            LayerSpec::Output { has_norm: false, .. } => ("C", &[]),
            _ => ("C", &["normalize"]),
        };
        let (kernel_size, dilation) = match spec {
            LayerSpec::Highway { kernel_size, dilation } => (kernel_size, dilation),
            LayerSpec::Upsample => (3, 1),
            _ => (1, 1),
        };
        let format_name = |suffix: &str| format!("{}/{name_prefix}_{number}/{suffix}", config.scope);
        let has_norm = !norm_names.is_empty();
        let init_gain = if has_norm { 1.0 } else { 0.1 };
        let weight_init = Init::Normal { std: init_gain / ((kernel_size * input_channels) as f32).sqrt() };
        let convolution = if let LayerSpec::Upsample = spec {
            let name = format_name("conv2d_transpose");
            // Without the last of its `2T + 1` outputs, as with TensorFlow's `SAME` padding.
            let geometry = ConvGeometry {
                kernel: [1, kernel_size],
                stride: [1, 2],
                pad_after: [0, 1],
                ..ConvGeometry::square(1, 1)
            };
            let conv = ConvTranspose2d::new(params, &name, input_channels, output_channels, geometry, weight_init)?;
            Convolution::Transposed(conv.with_bias_init(params, BIAS_INIT))
        } else {
            let total_padding = (kernel_size - 1) * dilation;
            let left_padding = if config.is_causal { total_padding } else { total_padding / 2 };
            let geometry = ConvGeometry {
                kernel: [1, kernel_size],
                stride: [1, 1],
                dilation: [1, dilation],
                pad_before: [0, left_padding],
                pad_after: [0, total_padding - left_padding],
            };
            let channels = [input_channels, output_channels * norm_names.len().max(1)];
            let conv = Conv2d::with_bias(params, &format_name("conv1d"), channels, geometry, weight_init)?;
            Convolution::Regular(if has_norm { conv.with_bias_init(params, BIAS_INIT) } else { conv.output_f32() })
        };
        if !has_norm {
            return Ok(Self { convolution, norm: None });
        }
        let norm_names: Vec<String> = norm_names.iter().map(|name| format_name(name)).collect();
        let mut norm = GatedLayerNorm::new(params, &norm_names, output_channels, LAYER_NORM_EPSILON)?;
        norm.relu = matches!(spec, LayerSpec::LinearRelu(_));
        norm.output_f32 = matches!(spec, LayerSpec::Output { .. });
        norm.dropout = config.dropout;
        if let Some(gate_bias) = norm.gate_bias() {
            params[gate_bias].init = GATE_BIAS_INIT;
        }
        Ok(Self { convolution, norm: Some(norm) })
    }

    /// Applies the layer norm, the highway gate and dropout to the `conv_output` for `input`, and zeroes the padding.
    fn apply_norm(&self, tape: &mut Tape, conv_output: Var, input: &Var, sequences: &[SequenceInfo]) -> Result<Var> {
        let Some(norm) = &self.norm else { return Ok(conv_output) };
        tape.gated_layer_norm(norm, conv_output, norm.is_gated().then_some(input), sequences)
    }
}

impl ConvStack {
    pub fn new(params: &mut Params, config: StackConfig, specs: &[LayerSpec]) -> Result<Self> {
        let mut layers = Vec::new();
        let mut channel_count = config.input_channels;
        for (&spec, number) in specs.iter().zip(config.first_layer_number..) {
            layers.push(Layer::new(params, &config, number, spec, channel_count)?);
            channel_count = spec.get_output_channels(channel_count);
        }
        Ok(Self { layers })
    }

    /// `input` is `[N, 1, T, C]` and zero beyond the length of each of `sequences`, so that no result depends on
    /// padding.
    pub fn forward(&self, tape: &mut Tape, input: Var, sequences: &[SequenceInfo]) -> Result<Var> {
        let mut sequences = sequences.to_vec();
        self.layers.iter().try_fold(input, |input, layer| {
            let conv_output = match layer.convolution {
                Convolution::Regular(conv) => tape.conv(&conv, &input)?,
                Convolution::Transposed(conv) => {
                    sequences.iter_mut().for_each(|sequence| sequence.length *= 2);
                    tape.conv_transpose(&conv, &input)?
                }
            };
            layer.apply_norm(tape, conv_output, &input, &sequences)
        })
    }

    /// Computes one time step `[1, 1, 1, C]` incrementally. The stack must be causal, and have no upsampling layer.
    pub fn forward_step(&self, tape: &mut Tape, input: Var, cache: &mut CausalConvCache) -> Result<Var> {
        cache.0.resize_with(self.layers.len(), VecDeque::new);
        self.layers.iter().zip(&mut cache.0).try_fold(input, |input, (layer, past_frames)| {
            let Convolution::Regular(mut conv) = layer.convolution else { return Ok(input) };
            let ConvGeometry { kernel: [_, kernel_size], dilation: [_, dilation], .. } = conv.geometry;
            let [.., channel_count] = input.shape();
            past_frames.push_front(input.tensor().to_vec()?);
            past_frames.resize((kernel_size - 1) * dilation + 1, vec![0.0; channel_count]);
            let taps: Vec<&[f32]> = past_frames.iter().step_by(dilation).rev().map(Vec::as_slice).collect();
            let taps = tape.constant(&Tensor::new([1, 1, kernel_size, channel_count], &taps.concat())?)?;
            conv.geometry = ConvGeometry { dilation: [1, 1], ..conv.geometry.without_padding() };
            let conv_output = tape.conv(&conv, &taps)?;
            layer.apply_norm(tape, conv_output, &input, &[SequenceInfo { length: 1, dropout_seed: 0 }])
        })
    }
}
