//! A single-shot detector's anchors and outputs as ONNX operators.

use checkrail_engine::{Result, Var};
use checkrail_onnx::ElementType;

use super::Ssd;
use crate::models::export::{
    CONV_TRACE_SIZE, ExportContext, HeadOutputs, OnnxDetections, OnnxOutputs, SIZE_AXES, create_anchor_sizes,
    flatten_by_anchor, generate_anchors, postprocess_detections,
};

impl Ssd {
    pub(super) fn export_outputs<'a>(&self, context: &mut ExportContext<'a>) -> Result<OnnxOutputs<'a>> {
        let images = context.create_input_placeholder(CONV_TRACE_SIZE)?;
        let levels = self.extract_features(&mut context.tape, images)?.levels;
        let detections = self.config.detect.then(|| self.export_detections(context, &levels)).transpose()?;
        let segmentation_logits = self.forward_semantic_head(&mut context.tape, &levels)?;
        let segmentation_logits = segmentation_logits.map(|logits| context.exporter.export(&logits)).transpose()?;
        Ok(OnnxOutputs { detections, segmentation_logits, mask_logits: None })
    }

    fn export_detections<'a>(&self, context: &mut ExportContext<'a>, levels: &[Var]) -> Result<OnnxDetections<'a>> {
        let input_size = context.input_size.cast(ElementType::F32);
        let shorter_side = input_size.apply("ReduceMin", &[]);
        let mut anchors = Vec::new();
        let mut logits = Vec::new();
        let mut deltas = Vec::new();
        for (level, output) in self.forward_predictors(&mut context.tape, levels, &mut [])?.iter().enumerate() {
            let logit_map = context.exporter.export(&output.logits)?;
            let delta_map = context.exporter.export(&output.deltas)?;
            let anchor_sizes =
                create_anchor_sizes(logit_map, &self.config.compute_anchor_sizes(level, 1.0)) * shorter_side;
            let stride = input_size / logit_map.dims(SIZE_AXES).cast(ElementType::F32);
            anchors.push(generate_anchors(logit_map, stride, stride * 0.5_f32, anchor_sizes));
            logits.push(flatten_by_anchor(logit_map, self.class_count));
            deltas.push(flatten_by_anchor(delta_map, 4));
        }
        let graph = input_size.graph;
        let head_outputs = HeadOutputs {
            reference_boxes: graph.concat(anchors, 0),
            logits: graph.concat(logits, 0),
            deltas: graph.concat(deltas, 0),
            has_background_class: true,
            has_class_specific_deltas: false,
        };
        Ok(postprocess_detections(head_outputs, &self.box_config, context))
    }
}
