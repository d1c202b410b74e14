//! Convolution, linear and transposed convolution layers. Each registers `{name}.weight`, and perhaps `{name}.bias`.

use crate::{BatchNorm2d, ConvGeometry, Init, OutputLabels, ParamId, ParamKind, Params, Result, WeightLayout};

/// A ReLU that is fused into the preceding operation. `max` is 6 for ReLU6.
#[derive(Clone, Copy, Debug)]
pub struct Relu {
    pub max: Option<f32>,
}

/// A convolution with either a bias or a batch norm, and optionally a ReLU. Its constructors take `channels` as
/// `[in_channels, out_channels]`.
#[derive(Clone, Copy, Debug)]
pub struct Conv2d {
    /// `[kernel_height, kernel_width, in_channels, out_channels]`
    pub weight: ParamId,
    pub geometry: ConvGeometry,
    pub(crate) bias: Option<ParamId>,
    pub(crate) norm: Option<BatchNorm2d>,
    pub relu: Option<Relu>,
    pub depthwise: bool,
    /// For each input, [`ConvGeometry::with_same_padding`] replaces the padding of `geometry`.
    pub same_padding: bool,
    pub(crate) output_f32: bool,
}

impl Conv2d {
    /// `init` is for the weight. The bias is initially zero.
    pub fn with_bias(
        params: &mut Params,
        name: &str,
        channels: [usize; 2],
        geometry: ConvGeometry,
        init: Init,
    ) -> Result<Self> {
        let conv = Self::without_bias(params, name, channels, geometry, init)?;
        let bias = params.register_vector(format!("{name}.bias"), channels[1], Init::Constant(0.0))?;
        Ok(Self { bias: Some(bias), ..conv })
    }

    /// The weight has Kaiming normal initialization by its fan-out (He et al. 2015).
    pub fn with_batch_norm(
        params: &mut Params,
        name: &str,
        channels: [usize; 2],
        geometry: ConvGeometry,
        norm: BatchNorm2d,
    ) -> Result<Self> {
        let std = (2.0 / (geometry.kernel[0] * geometry.kernel[1] * channels[1]) as f32).sqrt();
        Ok(Self { norm: Some(norm), ..Self::without_bias(params, name, channels, geometry, Init::Normal { std })? })
    }

    /// A linear layer with PyTorch's default initialization. With `input_side` 1 it applies to the last axis of any
    /// input. Otherwise it flattens an input of `[N, input_side, input_side, in_channels]`.
    pub fn linear(params: &mut Params, name: &str, channels: [usize; 2], input_side: usize) -> Result<Self> {
        let init = Init::Uniform { bound: ((input_side * input_side * channels[0]) as f32).sqrt().recip() };
        let conv =
            Self::with_bias(params, name, channels, ConvGeometry::square(input_side, 1).without_padding(), init)?;
        params[conv.weight].layout = WeightLayout::Linear;
        Ok(conv.with_bias_init(params, init))
    }

    pub fn without_bias(
        params: &mut Params,
        name: &str,
        channels: [usize; 2],
        geometry: ConvGeometry,
        init: Init,
    ) -> Result<Self> {
        let shape = [geometry.kernel[0], geometry.kernel[1], channels[0], channels[1]];
        Ok(Self {
            weight: params.register_param(format!("{name}.weight"), shape, WeightLayout::Conv, init)?,
            geometry,
            bias: None,
            norm: None,
            relu: None,
            depthwise: false,
            same_padding: false,
            output_f32: false,
        })
    }

    pub fn with_relu(self) -> Self {
        Self { relu: Some(Relu { max: None }), ..self }
    }

    pub fn with_relu6(self) -> Self {
        Self { relu: Some(Relu { max: Some(6.0) }), ..self }
    }

    /// For a layer with `in_channels` 1: each output channel reads the input channel of the same index.
    pub fn depthwise(self) -> Self {
        Self { depthwise: true, ..self }
    }

    /// With `same_padding`, pads as TensorFlow's `SAME` does.
    pub fn with_same_padding(self, same_padding: bool) -> Self {
        Self { same_padding, ..self }
    }

    pub fn with_bias_init(self, params: &mut Params, init: Init) -> Self {
        self.bias.into_iter().for_each(|bias| params[bias].init = init);
        self
    }

    /// With `frozen`, the weight and the bias are not trained.
    pub fn with_frozen_params(self, params: &mut Params, frozen: bool) -> Self {
        self.param_ids().filter(|_| frozen).for_each(|id| params[id].kind = ParamKind::Frozen);
        self
    }

    /// Stores the output in f32, as logits and box deltas need.
    pub fn output_f32(self) -> Self {
        Self { output_f32: true, ..self }
    }

    /// The same parameters, for input patches that already include their border.
    pub fn without_padding(self) -> Self {
        Self { geometry: self.geometry.without_padding(), ..self }
    }

    /// Labels the output channels, so that they can be transferred between models by name.
    pub fn with_output_labels(self, params: &mut Params, names: &[String], channels_per_label: usize) -> Self {
        for id in self.param_ids() {
            params[id].output_labels = Some(OutputLabels { names: names.to_vec(), channels_per_label });
        }
        self
    }

    fn param_ids(&self) -> impl Iterator<Item = ParamId> {
        [self.weight].into_iter().chain(self.bias)
    }
}

/// PyTorch's `ConvTranspose2d`, with a bias.
#[derive(Clone, Copy, Debug)]
pub struct ConvTranspose2d {
    /// `[kernel_height, kernel_width, out_channels, in_channels]`
    pub weight: ParamId,
    pub bias: ParamId,
    /// That of the convolution from the output to the input. Its padding is cropped from the output.
    pub geometry: ConvGeometry,
    /// Extra `[rows, columns]` at the end of the output. Each must be below the stride.
    pub output_padding: [usize; 2],
    pub relu: Option<Relu>,
}

impl ConvTranspose2d {
    /// `init` is for the weight. The bias is initially zero.
    pub fn new(
        params: &mut Params,
        name: &str,
        in_channels: usize,
        out_channels: usize,
        geometry: ConvGeometry,
        init: Init,
    ) -> Result<Self> {
        let shape = [geometry.kernel[0], geometry.kernel[1], out_channels, in_channels];
        Ok(Self {
            weight: params.register_param(format!("{name}.weight"), shape, WeightLayout::Conv, init)?,
            bias: params.register_vector(format!("{name}.bias"), out_channels, Init::Constant(0.0))?,
            geometry,
            output_padding: [0; 2],
            relu: None,
        })
    }

    pub fn with_relu(self) -> Self {
        Self { relu: Some(Relu { max: None }), ..self }
    }

    pub fn with_bias_init(self, params: &mut Params, init: Init) -> Self {
        params[self.bias].init = init;
        self
    }
}
