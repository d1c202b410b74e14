//! Convolution, fused with its bias or frozen batch norm, its residual and its ReLU. Linear layers run here too.

use checkrail_onnx::Attribute::{Int, Ints, Text};
use checkrail_onnx::{Attribute, ElementType, Value};

use crate::autograd::trace::TracedLayout;
use crate::error::check_shape;
use crate::{
    BinaryOp, Conv2d, ConvGeometry, DType, Epilogue, ParamKind, Relu, Result, Shape, StridedCopy, Tape, Tensor,
    TraceExporter, TracedValue, Var, WeightLayout, get_export_backend,
};

/// The weights of a convolution, as its kernels take them.
#[derive(Clone, Copy)]
pub struct ConvWeights<'a> {
    /// f32 `[kernel_height, kernel_width, in_channels, out_channels]`.
    pub weight: &'a Tensor,
    /// Each output channel reads only the input channel of the same index, and `in_channels` is 1.
    pub depthwise: bool,
    /// f32 `[1, 1, 1, out_channels]` that multiplies the weights: a folded frozen batch norm.
    pub scale: Option<&'a Tensor>,
    pub geometry: ConvGeometry,
    /// The weights will be used again unchanged, so a packed copy is worth its memory.
    pub cache_packed_weights: bool,
    /// Allows algorithms that lose a few bits of f32, such as Winograd F(4x4, 3x3). In training that would flip the
    /// sign of some pre-activations, and so change the gradients.
    pub allow_reduced_precision: bool,
}

impl<'a> ConvWeights<'a> {
    pub fn new(weight: &'a Tensor, geometry: ConvGeometry) -> Self {
        Self {
            weight,
            depthwise: false,
            scale: None,
            geometry,
            cache_packed_weights: false,
            allow_reduced_precision: false,
        }
    }

    /// Checks the weights against an input of shape `input`, and returns the shape of the output.
    pub(crate) fn output_shape(&self, input: Shape) -> Result<Shape> {
        let [height, width] = self.geometry.kernel;
        let out_channels = self.weight.channels();
        let expected =
            if self.depthwise { [height, width, 1, input[3]] } else { [height, width, input[3], out_channels] };
        check_shape("convolution", expected, self.weight.shape())?;
        if let Some(scale) = self.scale {
            check_shape("convolution scale", [1, 1, 1, out_channels], scale.shape())?;
        }
        Ok(self.geometry.output_shape(input, out_channels))
    }
}

impl Tape<'_> {
    /// Applies `layer` to `input` of `[N, H, W, in_channels]`, which is first cast to the activation dtype.
    pub fn conv(&mut self, layer: &Conv2d, input: &Var) -> Result<Var> {
        self.conv_with_residual(layer, input, None)
    }

    /// [`conv`](Self::conv), with `residual` added before the ReLU.
    pub fn conv_with_residual(&mut self, layer: &Conv2d, input: &Var, residual: Option<&Var>) -> Result<Var> {
        // The backward kernels read a ReLU's output and a batch norm's input in the activation dtype.
        if layer.output_f32 && (layer.relu.is_some() || layer.norm.is_some()) {
            let output = self.conv_with_residual(&Conv2d { output_f32: false, ..*layer }, input, residual)?;
            return self.cast(&output, DType::F32);
        }
        let input = self.cast_to_activation_dtype(input)?;
        let residual = residual.map(|residual| self.cast_to_activation_dtype(residual)).transpose()?;
        match layer.norm {
            Some(norm) if self.is_training() && self.params[norm.running_mean].kind == ParamKind::Buffer => {
                let output = self.conv_fused(Conv2d { norm: None, relu: None, ..*layer }, &input, None, true)?;
                self.batch_norm(norm, &output, residual.as_ref(), layer.relu)
            }
            Some(norm) if self.requires_grad(norm.gamma) || self.requires_grad(norm.beta) => {
                let output = self.conv_fused(Conv2d { norm: None, relu: None, ..*layer }, &input, None, false)?;
                self.batch_norm_with_running_stats(norm, &output, residual.as_ref(), layer.relu)
            }
            _ => self.conv_fused(*layer, &input, residual.as_ref(), false),
        }
    }

    /// Folds the layer's batch norm, by its running statistics, into the weights and the bias.
    fn conv_fused(
        &mut self,
        layer: Conv2d,
        input: &Var,
        residual: Option<&Var>,
        collect_batch_stats: bool,
    ) -> Result<Var> {
        let params = self.params;
        let folded_norm = layer.norm.map(|norm| norm.fold_running_stats(params)).transpose()?;
        let (scale, bias) = match folded_norm.as_deref() {
            Some([scale, bias]) => (Some(scale), Some(bias)),
            None => (None, layer.bias.map(|bias| &params[bias].value)),
        };
        let trains_weight = self.requires_grad(layer.weight);
        let geometry =
            if layer.same_padding { layer.geometry.with_same_padding(input.shape()) } else { layer.geometry };
        let weights = ConvWeights {
            weight: &params[layer.weight].value,
            depthwise: layer.depthwise,
            scale,
            geometry,
            cache_packed_weights: !trains_weight,
            allow_reduced_precision: self.is_inference(),
        };
        let epilogue = Epilogue {
            bias,
            residual: residual.map(Var::tensor),
            output_f32: layer.output_f32,
            collect_batch_stats,
            ..Epilogue::from_relu(layer.relu)
        };
        let output = self.backend.conv(input.tensor(), weights, epilogue)?;
        self.count_flops(output.row_count() * weights.weight.element_count(), [trains_weight, input.requires_grad()]);

        let inputs: Vec<&Var> = [input].into_iter().chain(residual).collect();
        let trains_params = trains_weight || layer.bias.is_some_and(|bias| self.requires_grad(bias));
        let residual_edge = residual.map(Var::grad_edge);
        let saved_input = self.save_activation(input)?;
        if layer.relu.is_some() && (trains_params || input.requires_grad()) {
            self.save_tensor(&output)?;
        }
        let scale = scale.cloned();
        let output = self.record_fused(&inputs, trains_params, output, layer.relu, move |context, grad| {
            let backend = context.backend;
            let input = saved_input.tensor();
            let weights = ConvWeights {
                depthwise: layer.depthwise,
                scale: scale.as_ref(),
                ..ConvWeights::new(&context.params[layer.weight].value, geometry)
            };
            if let Some(edge) = &residual_edge {
                context.accumulate_grad(edge, grad.clone())?;
            }
            let mut weight_grad = None;
            context.accumulate_grad_fused(&saved_input.grad_edge(), |epilogue| {
                if !trains_weight {
                    return backend.conv_backward_data(&grad, weights, input.shape(), epilogue);
                }
                let [input_grad, fused_weight_grad] = backend.conv_backward(&grad, weights, input, epilogue)?;
                weight_grad = Some(fused_weight_grad);
                Ok(input_grad)
            })?;
            context.accumulate_param_grad(layer.weight, || {
                weight_grad.map_or_else(|| backend.conv_backward_weight(&grad, weights, input), Ok)
            })?;
            layer.bias.map_or(Ok(()), |bias| context.accumulate_param_grad(bias, || backend.bias_backward(&grad)))
        });
        let covers_input = input.shape()[1..3] == geometry.kernel;
        Ok(output.with_onnx(move |exporter, inputs| export_conv(exporter, &layer, covers_input, inputs)))
    }
}

/// The attributes that ONNX's Conv, ConvTranspose and MaxPool have in common.
pub(super) fn export_geometry(mut geometry: ConvGeometry, same_padding: bool) -> Vec<(&'static str, Attribute)> {
    let to_ints = |values: &[usize]| Ints(values.iter().map(|&value| value as i64).collect());
    // SAME padding depends on the input only with a stride, and ONNX Runtime has no `auto_pad` for a dilated kernel.
    let padding = if same_padding && geometry.stride != [1, 1] {
        ("auto_pad", Text("SAME_UPPER"))
    } else {
        geometry = if same_padding { geometry.with_same_padding([1; 4]) } else { geometry };
        ("pads", to_ints([geometry.pad_before, geometry.pad_after].as_flattened()))
    };
    let pairs = [("kernel_shape", geometry.kernel), ("strides", geometry.stride), ("dilations", geometry.dilation)];
    pairs.into_iter().map(|(name, pair)| (name, to_ints(&pair))).chain([padding]).collect()
}

/// `weight` with its axes in ONNX's order: the last, the third, and then the kernel's.
pub(super) fn to_onnx_weight(weight: &Tensor) -> Result<Tensor> {
    get_export_backend().copy(StridedCopy::permute(weight, [3, 2, 0, 1])?)
}

/// The operator that a layer exports as.
#[derive(Clone, Copy, Debug)]
enum OnnxOperator {
    /// A 1x1 kernel on an NHWC value, such as tokens.
    MatMul,
    /// A linear layer that flattens its input.
    Gemm,
    Conv,
}

/// Returns the constants `[weight, bias]`, with the layer's batch norm folded into both.
fn export_params<'a>(exporter: &TraceExporter<'a>, layer: &Conv2d, operator: OnnxOperator) -> Result<Vec<Value<'a>>> {
    let params = exporter.params;
    let mut weight = params[layer.weight].value.clone();
    let [height, width, in_channels, out_channels] = weight.shape();
    let bias = match (layer.norm, layer.bias) {
        (Some(norm), _) => {
            let [scale, bias] = &*norm.fold_running_stats(params)?;
            weight = get_export_backend().binary(BinaryOp::Mul, &weight, scale, DType::F32)?;
            bias.to_vec()?
        }
        (None, Some(bias)) => params[bias].value.to_vec()?,
        (None, None) => vec![0.0; out_channels],
    };
    let (weight, shape) = match operator {
        OnnxOperator::MatMul => (weight, vec![in_channels, out_channels]),
        OnnxOperator::Gemm => (to_onnx_weight(&weight)?, vec![out_channels, in_channels * height * width]),
        OnnxOperator::Conv => (to_onnx_weight(&weight)?, vec![out_channels, in_channels, height, width]),
    };
    let weight = exporter.graph.constant(ElementType::F32, &shape, weight.as_f32_slice()?);
    Ok(vec![weight, exporter.graph.constant(ElementType::F32, &[out_channels], &bias)])
}

fn export_conv<'a>(
    exporter: &mut TraceExporter<'a>,
    layer: &Conv2d,
    covers_input: bool,
    inputs: &[TracedValue<'a>],
) -> Result<TracedValue<'a>> {
    let param = &exporter.params[layer.weight];
    let is_linear = param.layout == WeightLayout::Linear;
    let is_pointwise = layer.geometry == ConvGeometry::square(1, 1) && !layer.depthwise;
    let operator = if is_pointwise && (is_linear || inputs[0].layout == TracedLayout::Nhwc) {
        OnnxOperator::MatMul
    } else if is_linear && covers_input {
        OnnxOperator::Gemm
    } else {
        OnnxOperator::Conv
    };
    let key = format!("{} {operator:?}", param.name);
    let constants = exporter.get_or_export_constants(key, |exporter| export_params(exporter, layer, operator))?;
    let [weight, bias] = [constants[0], constants[1]];
    let TracedValue { value, layout } = match operator {
        OnnxOperator::MatMul => TracedValue::nhwc(inputs[0].to_nhwc().apply("MatMul", &[&weight]) + bias),
        OnnxOperator::Gemm => {
            let rows = inputs[0].to_nchw().apply("Flatten", &[]);
            let output = rows.apply_with_attributes("Gemm", &[&weight, &bias], vec![("transB", Int(1))]);
            TracedValue::nchw(output.unsqueeze([2, 3]))
        }
        OnnxOperator::Conv => {
            let mut attributes = export_geometry(layer.geometry, layer.same_padding);
            attributes.push(("group", Int(if layer.depthwise { param.value.channels() as i64 } else { 1 })));
            TracedValue::nchw(inputs[0].to_nchw().apply_with_attributes("Conv", &[&weight, &bias], attributes))
        }
    };
    let value = inputs.get(1).map_or(value, |residual| value + residual.to_layout(layout));
    Ok(TracedValue { value: export_relu(value, layer.relu), layout })
}

pub(super) fn export_relu(value: Value, relu: Option<Relu>) -> Value {
    match relu.map(|relu| relu.max) {
        None => value,
        Some(None) => value.apply("Relu", &[]),
        Some(Some(max)) => value.apply("Clip", &[&0.0_f32, &max]),
    }
}
