//! Stacks of pre-activation residual blocks over sequences `[N, 1, length, C]`.

use checkrail_engine::{Conv2d, ConvGeometry, GatedLayerNorm, Init, Params, Result, SequenceInfo, Tape, Var};

pub const LAYER_NORM_EPSILON: f32 = 1e-5;
/// Scales the initial weights, so that each block starts close to the identity.
const INIT_GAIN: f32 = 0.5;

/// A layer norm, a ReLU, dropout and a 1-D convolution. The convolution reads zeros beyond the end of a sequence.
pub struct Layer {
    /// The prefix of the parameter names.
    pub name: String,
    norm: GatedLayerNorm,
    pub conv: Conv2d,
}

#[derive(Clone, Copy)]
pub struct StackConfig<'a> {
    pub name: &'a str,
    pub channels: usize,
    pub kernel_size: usize,
    /// One for each block.
    pub dilations: &'a [usize],
    pub dropout: f32,
}

impl Layer {
    fn new(
        params: &mut Params,
        name: String,
        config: StackConfig,
        dilation: usize,
        output_channels: usize,
    ) -> Result<Self> {
        let StackConfig { channels, kernel_size, dropout, .. } = config;
        let mut norm = GatedLayerNorm::new(params, &[format!("{name}.norm")], channels, LAYER_NORM_EPSILON)?;
        norm.relu = true;
        norm.dropout = dropout;
        let padding = [0, kernel_size / 2 * dilation];
        let geometry = ConvGeometry {
            kernel: [1, kernel_size],
            stride: [1, 1],
            dilation: [1, dilation],
            pad_before: padding,
            pad_after: padding,
        };
        let init = Init::Normal { std: INIT_GAIN / ((kernel_size * channels) as f32).sqrt() };
        let conv = Conv2d::with_bias(params, &format!("{name}.conv"), [channels, output_channels], geometry, init)?;
        Ok(Self { name, norm, conv })
    }

    /// Returns a layer of kernel size 1 without dropout.
    pub fn create_projection(params: &mut Params, name: &str, [channels, output_channels]: [usize; 2]) -> Result<Self> {
        let config = StackConfig { name, channels, kernel_size: 1, dilations: &[], dropout: 0.0 };
        Self::new(params, name.into(), config, 1, output_channels)
    }

    pub fn output_f32(self) -> Self {
        Self { conv: self.conv.output_f32(), ..self }
    }

    pub fn forward(
        &self,
        tape: &mut Tape,
        input: &Var,
        residual: Option<&Var>,
        sequences: &[SequenceInfo],
    ) -> Result<Var> {
        let activations = tape.gated_layer_norm(&self.norm, input.clone(), None, sequences)?;
        tape.conv_with_residual(&self.conv, &activations, residual)
    }
}

/// Each block adds a [`Layer`] of its input to that input.
pub struct ResidualStack {
    pub blocks: Vec<Layer>,
}

impl ResidualStack {
    pub fn new(params: &mut Params, config: StackConfig) -> Result<Self> {
        let blocks = (config.dilations.iter().enumerate()).map(|(index, &dilation)| {
            Layer::new(params, format!("{}.{index}", config.name), config, dilation, config.channels)
        });
        Ok(Self { blocks: blocks.collect::<Result<_>>()? })
    }

    /// The values of `input` beyond the length of each of `sequences` affect no value within it.
    pub fn forward(&self, tape: &mut Tape, input: &Var, sequences: &[SequenceInfo]) -> Result<Var> {
        self.blocks.iter().try_fold(input.clone(), |input, block| block.forward(tape, &input, Some(&input), sequences))
    }
}

/// A stack and a projection to f32 outputs.
pub struct Predictor {
    pub stack: ResidualStack,
    pub output: Layer,
}

impl Predictor {
    pub fn new(params: &mut Params, config: StackConfig, output_channels: usize) -> Result<Self> {
        let stack = ResidualStack::new(params, config)?;
        let output =
            Layer::create_projection(params, &format!("{}.output", config.name), [config.channels, output_channels])?;
        Ok(Self { stack, output: output.output_f32() })
    }

    pub fn forward(&self, tape: &mut Tape, input: &Var, sequences: &[SequenceInfo]) -> Result<Var> {
        let hidden = self.stack.forward(tape, input, sequences)?;
        self.output.forward(tape, &hidden, None, sequences)
    }
}
