//! Transposed convolution: the forward pass is a convolution's input gradient, and the reverse.

use checkrail_onnx::{Attribute, ElementType};

use super::conv::{export_geometry, export_relu, to_onnx_weight};
use crate::{ConvTranspose2d, ConvWeights, Epilogue, Result, Shape, Tape, TracedValue, Var};

impl ConvTranspose2d {
    /// An empty spatial axis stays empty.
    fn output_shape(&self, input: Shape, out_channels: usize) -> Shape {
        let geometry = self.geometry;
        let [height, width] = [0, 1].map(|axis| {
            let Some(last) = input[1 + axis].checked_sub(1) else { return 0 };
            let length =
                last * geometry.stride[axis] + geometry.effective_kernel_size(axis) + self.output_padding[axis];
            length.saturating_sub(geometry.pad_before[axis] + geometry.pad_after[axis])
        });
        [input[0], height, width, out_channels]
    }
}

impl Tape<'_> {
    /// Applies `layer` to `input` of `[N, H, W, in_channels]`, with the output size of PyTorch's `ConvTranspose2d`.
    pub fn conv_transpose(&mut self, layer: &ConvTranspose2d, input: &Var) -> Result<Var> {
        let layer = *layer;
        let input = self.cast_to_activation_dtype(input)?;
        let weights = ConvWeights::new(&self.params[layer.weight].value, layer.geometry);
        let shape = layer.output_shape(input.shape(), weights.weight.shape()[2]);
        let epilogue = Epilogue { bias: Some(&self.params[layer.bias].value), ..Epilogue::from_relu(layer.relu) };
        let output = self.backend.conv_backward_data(input.tensor(), weights, shape, epilogue)?;
        let trains_weight = self.requires_grad(layer.weight);
        let multiply_count = input.tensor().row_count() * weights.weight.element_count();
        self.count_flops(multiply_count, [trains_weight, input.requires_grad()]);

        let saved_input = input.clone();
        let trains_params = trains_weight || self.requires_grad(layer.bias);
        let output = self.record_fused(&[&input], trains_params, output, layer.relu, move |context, grad| {
            let backend = context.backend;
            let weights = ConvWeights::new(&context.params[layer.weight].value, layer.geometry);
            context
                .accumulate_grad_fused(&saved_input.grad_edge(), |epilogue| backend.conv(&grad, weights, epilogue))?;
            context.accumulate_param_grad(layer.weight, || {
                backend.conv_backward_weight(saved_input.tensor(), weights, &grad)
            })?;
            context.accumulate_param_grad(layer.bias, || backend.bias_backward(&grad))
        });
        Ok(output.with_onnx(move |exporter, inputs| {
            let weight = to_onnx_weight(&exporter.params[layer.weight].value)?;
            let weight = exporter.graph.constant(ElementType::F32, &weight.shape(), weight.as_f32_slice()?);
            let bias = exporter.params[layer.bias].value.as_f32_slice()?;
            let bias = exporter.graph.constant(ElementType::F32, &[bias.len()], bias);
            let mut attributes = export_geometry(layer.geometry, false);
            attributes.push(("output_padding", Attribute::Ints(layer.output_padding.map(|pad| pad as i64).into())));
            let input = inputs[0].to_nchw();
            let output = input.apply_with_attributes("ConvTranspose", &[&weight, &bias], attributes);
            Ok(TracedValue::nchw(export_relu(output, layer.relu)))
        }))
    }
}
