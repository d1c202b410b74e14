//! Faster R-CNN's proposal generation and RoI extraction as ONNX operators.
//!
//! Shapes: `H x W` locations of a level, `C` channels, `R` RoIs, `S x S` bins of an RoI.

use checkrail_engine::{Result, RoiMethod};
use checkrail_onnx::{ElementType, Value};

use super::proposals::MIN_PROPOSAL_SIDE;
use super::roi_heads::MIN_REFINED_PROBABILITY;
use super::rpn::RpnOutput;
use super::{FasterRcnn, Features, RcnnVariant};
use crate::models::box_config::MIN_DETECTION_SIDE;
use crate::models::export::{
    CONV_TRACE_SIZE, DecodedBoxes, ExportContext, HeadOutputs, OnnxOutputs, SIZE_AXES, SamplingPoints, apply_nms,
    clip_boxes, create_anchor_sizes, decode_boxes, flatten_by_anchor, generate_anchors, postprocess_detections,
    repeat_xy, sample_bilinear,
};
use crate::models::level_assignment::export_roi_align;

impl FasterRcnn {
    pub(super) fn export_outputs<'a>(&self, context: &mut ExportContext<'a>) -> Result<OnnxOutputs<'a>> {
        let images = match self.backbone_config.spec.vit {
            // The graph stores the number of class tokens, so a ViT cannot be traced on an empty batch.
            Some(_) => context.trace_image(CONV_TRACE_SIZE)?,
            None => context.create_input_placeholder(CONV_TRACE_SIZE)?,
        };
        let features = self.extract_features(&mut context.tape, images)?;
        let rpn_output = self.rpn.forward_dense(&mut context.tape, &features)?;
        let proposals = self.export_proposals(context, &rpn_output)?;
        let (mut outputs, _) = self.export_box_head(context, &features, proposals)?;
        if self.config.refine_proposals {
            outputs = self.export_refinement(context, &features, outputs)?;
        }
        let detections = postprocess_detections(outputs, &self.box_config, context);
        let mask_logits = self
            .mask_head
            .as_ref()
            .map(|head| head.export(context, &[self.get_mask_pyramid(&features)], &detections))
            .transpose()?;
        Ok(OnnxOutputs { detections: Some(detections), mask_logits, segmentation_logits: None })
    }

    /// The equivalent of `RoiHeads::refine_predictions`.
    fn export_refinement<'a>(
        &self,
        context: &mut ExportContext<'a>,
        features: &Features,
        first_pass: HeadOutputs<'a>,
    ) -> Result<HeadOutputs<'a>> {
        let drop_background = |rows: Value<'a>| rows.apply("Slice", &[&[1_i64], &[i64::MAX], &[1_i64]]);
        let probabilities =
            drop_background(first_pass.logits.apply(if self.box_config.sigmoid { "Sigmoid" } else { "Softmax" }, &[]));
        let probability_sums = probabilities.apply("ReduceSum", &[&[1_i64]]);
        let [rows, _] = probability_sums.apply("Greater", &[&MIN_REFINED_PROBABILITY]).non_zero();
        let graph = first_pass.logits.graph;
        let class_deltas = first_pass.deltas.reshape(
            graph.concat([first_pass.logits.dims([0_i64, 1]), graph.constant(ElementType::I64, &[1], &[4_i64])], 0),
        );
        let weights = (probabilities / probability_sums).unsqueeze([1]);
        let deltas = weights.apply("MatMul", &[&drop_background(class_deltas)]).gather(1, 0_i64);
        let [reference_boxes, deltas, logits] =
            [first_pass.reference_boxes, deltas, first_pass.logits].map(|values| values.gather(0, rows));
        let DecodedBoxes { boxes, keep_indices } = decode_boxes(
            self.box_config.get_box_coder(),
            reference_boxes,
            deltas,
            context.image_size,
            MIN_DETECTION_SIDE,
        );
        let (second_pass, order) = self.export_box_head(context, features, boxes)?;
        Ok(HeadOutputs {
            logits: (second_pass.logits + logits.gather(0, keep_indices.gather(0, order))) * 0.5_f32,
            ..second_pass
        })
    }

    /// Runs the box head on `proposals` `[R, 4]`. Its rows are grouped by level, so this also returns the index `[R]` of
    /// each row's proposal.
    fn export_box_head<'a>(
        &self,
        context: &mut ExportContext<'a>,
        features: &Features,
        proposals: Value<'a>,
    ) -> Result<(HeadOutputs<'a>, Value<'a>)> {
        let config = &self.config;
        let graph = proposals.graph;
        let level_indices = self.roi_heads.get_level_assignment().export_row_groups(proposals);
        let mut roi_features = Vec::new();
        for ((&indices, feature_map), &stride) in
            level_indices.iter().zip(&features.levels).zip(&self.roi_heads.strides)
        {
            let feature_map = context.exporter.export(feature_map)?;
            let level_rois = proposals.gather(0, indices);
            let scaled_rois = if config.variant == RcnnVariant::OdApi {
                let extent = (feature_map.dims(SIZE_AXES) - 1_i64).cast(ElementType::F32);
                level_rois * repeat_xy(extent / context.input_size.cast(ElementType::F32))
            } else {
                level_rois * (stride as f32).recip()
            };
            roi_features.push(self.export_roi_extract(feature_map, scaled_rois));
        }
        let roi_shape = [0, config.roi_output_size, config.roi_output_size, features.levels[0].tensor().channels()];
        let roi_features = context.exporter.create_placeholder(graph.concat(roi_features, 0), roi_shape)?;
        let output = self.roi_heads.predict_from_rois(&mut context.tape, roi_features, &mut [])?;
        let size_offset = config.variant.get_constants().roi_size_offset;
        let order = graph.concat(level_indices, 0);
        let head_outputs = HeadOutputs {
            reference_boxes: proposals.gather(0, order) + [0.0, 0.0, size_offset, size_offset],
            logits: context.exporter.export(&output.logits)?.apply("Flatten", &[]),
            deltas: context.exporter.export(&output.deltas)?,
            has_background_class: true,
            has_class_specific_deltas: true,
        };
        Ok((head_outputs, order))
    }

    /// Returns the proposals `[R, 4]` in descending order of objectness.
    fn export_proposals<'a>(&self, context: &mut ExportContext<'a>, rpn_output: &RpnOutput) -> Result<Value<'a>> {
        let config = &self.config;
        let constants = config.variant.get_constants();
        let image_size = context.image_size;
        let graph = image_size.graph;
        let create_xy = |coordinate: f32| graph.constant(ElementType::F32, &[2], &[coordinate; 2]);
        let mut level_boxes = Vec::new();
        let mut level_logits = Vec::new();
        let strides = config.list_strides(&self.backbone_config);
        for ((output, scales), stride) in rpn_output.levels.iter().zip(&config.anchor_sizes).zip(strides) {
            let logit_map = context.exporter.export(&output.logits)?;
            let delta_map = context.exporter.export(&output.deltas)?;
            let stride = match config.has_fpn() {
                true => (context.input_size / logit_map.dims(SIZE_AXES)).cast(ElementType::F32),
                false => create_xy(stride as f32),
            };
            let anchor_sizes = config.variant.compute_anchor_sizes(scales, &config.anchor_ratios);
            let anchor_sizes = create_anchor_sizes(logit_map, &anchor_sizes);
            let anchors = generate_anchors(logit_map, stride, create_xy(config.anchor_offset), anchor_sizes);
            let logits = flatten_by_anchor(logit_map, 1).reshape([-1_i64]);
            let top_indices = logits.top_k_indices(config.get_pre_nms_top_n_test());
            let [logits, anchors, deltas] =
                [logits, anchors, flatten_by_anchor(delta_map, 4)].map(|rows| rows.gather(0, top_indices));
            let reference_boxes = if constants.clips_anchors { clip_boxes(anchors, image_size) } else { anchors };
            let DecodedBoxes { boxes, keep_indices } =
                decode_boxes(constants.rpn_box_coder, reference_boxes, deltas, image_size, MIN_PROPOSAL_SIDE);
            let logits = logits.gather(0, keep_indices);
            let nms_indices = apply_nms(
                boxes,
                logits.unsqueeze([0]),
                &[config.rpn_nms_threshold],
                config.rpn_post_nms_top_n_test,
                &(),
            );
            level_boxes.push(boxes.gather(0, nms_indices));
            level_logits.push(logits.gather(0, nms_indices));
        }
        let top_indices = graph.concat(level_logits, 0).top_k_indices(config.rpn_post_nms_top_n_test);
        Ok(graph.concat(level_boxes, 0).gather(0, top_indices))
    }

    /// Returns the RoI features `[R, C, S, S]` for `rois` `[R, 4]`, which are in locations of `feature_map`.
    fn export_roi_extract<'a>(&self, feature_map: Value<'a>, rois: Value<'a>) -> Value<'a> {
        let graph = feature_map.graph;
        let side = self.config.roi_output_size as i64;
        let method = self.config.variant.get_constants().roi_method;
        if method == RoiMethod::RoiAlign {
            return export_roi_align(feature_map, rois, self.config.roi_output_size);
        }
        let aligns_corners = method == RoiMethod::CropAndResize;
        let get_bin_fraction = |bin: i64| match aligns_corners {
            true if side == 1 => 0.5,
            true => bin as f32 / (side - 1) as f32,
            false => bin as f32 / side as f32,
        };
        let bin_fractions: Vec<f32> = (0..side).map(get_bin_fraction).collect();
        let bin_fractions = graph.constant(ElementType::F32, &[side as usize], &bin_fractions);
        // For each axis, the coordinates `[R, S]`, and a mask that is 1 where they are inside the feature map.
        let [[x, x_mask], [y, y_mask]] = [0_i64, 1].map(|axis| {
            let start = rois.gather(1, [axis]);
            let end = rois.gather(1, [axis + 2]);
            let coordinates = start + (end - start) * bin_fractions;
            let max_coordinate = feature_map.dims(3 - axis).cast(ElementType::F32) - 1.0_f32;
            let mask = coordinates.apply("LessOrEqual", &[&(max_coordinate + 1e-4_f32)]).cast(ElementType::F32);
            [if aligns_corners { coordinates } else { coordinates.min(end - 1.0_f32).max(start) }, mask]
        });
        let x = x.apply("Tile", &[&[1, side]]).reshape([-1, side]);
        let samples = sample_bilinear(feature_map, SamplingPoints { x, y: y.reshape([-1_i64, 1]) });
        let roi_dims = graph.constant(ElementType::I64, &[3], &[-1, side, side]);
        let shape = graph.concat([feature_map.dims([1_i64]), roi_dims], 0);
        let roi_features = samples.reshape(shape).transpose([1, 0, 2, 3]);
        if aligns_corners { roi_features * (x_mask.unsqueeze([1, 2]) * y_mask.unsqueeze([1, 3])) } else { roi_features }
    }
}
