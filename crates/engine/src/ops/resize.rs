//! Resizing a feature map to the size of another, so that an ONNX graph accepts any input size.

use checkrail_onnx::Attribute::Text;
use checkrail_onnx::{Operand, Value};

use crate::{Rect, Result, Roi, RoiBatch, RoiMethod, Size, Tape, TracedValue, Var};

fn export_static_nearest(source: Value, input_size: Size, output_size: Size) -> Value {
    if output_size == input_size.map(|side| 2 * side) {
        let attributes = vec![
            ("mode", Text("nearest")),
            ("coordinate_transformation_mode", Text("asymmetric")),
            ("nearest_mode", Text("floor")),
        ];
        return source.apply_with_attributes("Resize", &[&(), &[1.0_f32, 1.0, 2.0, 2.0]], attributes);
    }
    let indices = input_size.zip_with(output_size, |input_side, side| {
        Vec::from_iter((0..side).map(|index| (index * input_side / side) as i64))
    });
    source.gather(3, indices.width).gather(2, indices.height)
}

impl Tape<'_> {
    /// Nearest-neighbor resizing of `input` to the height and width of `like`.
    pub fn resize_nearest(&mut self, input: &Var, like: &Var) -> Result<Var> {
        let input = self.cast_to_activation_dtype(input)?;
        let edge = input.grad_edge();
        let output = self.backend.resize_nearest(input.tensor(), like.tensor().spatial_size())?;
        let output = self.record(&[&input, &like.detach()], output, move |context, grad| {
            let backend = context.backend;
            context
                .accumulate_grad_fused(&edge, |epilogue| backend.resize_nearest_backward(&grad, edge.shape, epilogue))
        });
        let [input_size, output_size] = [&input, like].map(|map| map.tensor().spatial_size());
        Ok(output.with_onnx(move |exporter, inputs| {
            let source = inputs[0].to_nchw();
            if exporter.is_static {
                return Ok(TracedValue::nchw(export_static_nearest(source, input_size, output_size)));
            }
            let like = inputs[1].to_nchw();
            // The indices are computed in integers, since ONNX's Resize rounds some of them the other way.
            Ok(TracedValue::nchw([3_i64, 2].into_iter().fold(source, |map, axis| {
                let length = like.dims(axis);
                map.gather(axis, length.range() * source.dims(axis) / length)
            })))
        }))
    }

    /// TensorFlow 1's bilinear resizing (no half-pixel offset) of `input` to the height and width of `like`.
    pub fn resize_bilinear(&mut self, input: &Var, like: &Var) -> Result<Var> {
        let size = input.tensor().spatial_size().to_f32();
        let rect = Rect::new(0.0, 0.0, size.width, size.height);
        let batch = RoiBatch {
            rois: (0..input.shape()[0]).map(|image| Roi { level: 0, image, rect }).collect(),
            output_size: like.tensor().spatial_size(),
            method: RoiMethod::ResizeBilinearLegacy,
        };
        let output = self.roi_extract(std::slice::from_ref(input), batch)?;
        let scales = like.tensor().spatial_size().zip_with(size, |side, input_side| side as f32 / input_side);
        Ok(output.with_trace_inputs(&[input, like]).with_onnx(move |exporter, inputs| {
            let source = inputs[0].to_nchw();
            let sizes = exporter.graph.concat([source.dims([0_i64, 1]), inputs[1].to_nchw().dims([2_i64, 3])], 0);
            let attributes = vec![("mode", Text("linear")), ("coordinate_transformation_mode", Text("asymmetric"))];
            // The output's size is rounded down, so a scale must not be below its exact value.
            let scales = [1.0, 1.0, scales.height.next_up(), scales.width.next_up()];
            let operands: &[&dyn Operand] = if exporter.is_static { &[&(), &scales] } else { &[&(), &(), &sizes] };
            Ok(TracedValue::nchw(source.apply_with_attributes("Resize", operands, attributes)))
        }))
    }
}
