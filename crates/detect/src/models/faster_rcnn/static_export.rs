//! Faster R-CNN with a fixed number of proposals, in operators whose shapes do not depend on the data.
//!
//! Shapes: `N` images, `R` proposals, `C` channels, `S x S` bins of an RoI, `K` classes without the background.

use checkrail_engine::{Result, RoiMethod, Size};
use checkrail_onnx::Attribute::{Int, Ints, Text};
use checkrail_onnx::{ElementType, Value};

use super::proposals::MIN_PROPOSAL_SIDE;
use super::roi_heads::MIN_REFINED_PROBABILITY;
use super::{FasterRcnn, Features, RcnnVariant};
use crate::models::box_config::MIN_DETECTION_SIDE;
use crate::models::export::{CONV_TRACE_SIZE, ExportContext};
use crate::models::static_export::{
    MAX_TOP_K, StaticOutputs, TopRows, compute_class_scores, compute_pairwise_iou, compute_sides, create_box_constant,
    select_class_candidates, transpose_rows,
};

/// NMS is iterated to a fixed point. It is exact unless a longer chain of boxes suppress each other in turn.
const NMS_ITERATION_COUNT: usize = 24;
/// It ranks a suppressed proposal below every other.
const SUPPRESSED_LOGIT: f32 = -1e4;

struct Proposals<'a> {
    /// `[N, R, 4]`
    boxes: Value<'a>,
    /// `[N, R, 1]`: 0 for the rows that only fill the fixed size, and otherwise 1.
    validity: Value<'a>,
    /// `R`
    count: usize,
}

/// The feature maps that RoIs are extracted from, stacked along the height.
struct Atlas<'a> {
    /// `[N, C, height, width]`
    map: Value<'a>,
    size: Size,
    level_sizes: Vec<Size>,
}

/// Returns a column that is 1 for the `count` `boxes` that NMS keeps. They are in descending order of score.
fn apply_matrix_nms<'a>(boxes: Value<'a>, validity: Value<'a>, count: usize, iou_threshold: f32) -> Value<'a> {
    let ranks =
        boxes.graph.constant(ElementType::F32, &[1, count, 1], &Vec::from_iter((0..count).map(|rank| rank as f32)));
    let is_suppressed_by =
        compute_pairwise_iou(boxes).indicate_greater(iou_threshold) * ranks.indicate_greater(transpose_rows(ranks));
    (0..NMS_ITERATION_COUNT)
        .fold(validity, |kept, _| (validity - is_suppressed_by.apply("MatMul", &[&kept])).apply("Relu", &[]))
}

impl FasterRcnn {
    pub(super) fn export_static_outputs<'a>(&self, context: &mut ExportContext<'a>) -> Result<StaticOutputs<'a>> {
        let images = context.trace_image(CONV_TRACE_SIZE)?;
        let features = self.extract_features(&mut context.tape, images)?;
        let Proposals { mut boxes, mut validity, count } = self.export_static_proposals(context, &features)?;
        let atlas = self.export_atlas(context, &features)?;
        let coder = self.box_config.get_box_coder();
        let offset = self.config.variant.get_constants().roi_size_offset;
        let to_reference_boxes = |boxes: Value<'a>| boxes + [0.0, 0.0, offset, offset];
        let (mut logits, mut deltas, class_count) =
            self.export_static_head(context, &features, &atlas, boxes, count)?;
        let compute_scores = |logits| compute_class_scores(logits, &self.box_config, 1..1 + class_count);
        if self.config.refine_proposals {
            let probabilities = compute_scores(logits);
            let probability_sums = probabilities.apply("ReduceSum", &[&[2_i64]]);
            let weights = (probabilities / probability_sums.max(MIN_REFINED_PROBABILITY)).unsqueeze([3]);
            let mean_deltas = (deltas.reshape([-1, count as i64, class_count as i64, 4]) * weights)
                .apply_with_attributes("ReduceSum", &[&[2_i64]], vec![("keepdims", Int(0))]);
            let [refined_boxes, box_validity] =
                context.decode_static_boxes(coder, to_reference_boxes(boxes), mean_deltas, MIN_DETECTION_SIDE);
            boxes = refined_boxes;
            validity = validity * box_validity * probability_sums.indicate_greater(MIN_REFINED_PROBABILITY);
            let (second_logits, second_deltas, _) =
                self.export_static_head(context, &features, &atlas, boxes, count)?;
            logits = (logits + second_logits) * 0.5_f32;
            deltas = second_deltas;
        }
        let to_pair_rows = |rows: Value<'a>| rows.reshape([-1, (count * class_count) as i64, 4]);
        let reference_boxes = to_pair_rows(boxes.graph.concat(vec![to_reference_boxes(boxes); class_count], 2));
        let [class_boxes, box_validity] =
            context.decode_static_boxes(coder, reference_boxes, to_pair_rows(deltas), MIN_DETECTION_SIDE);
        let scores = compute_scores(logits) * validity * box_validity.reshape([-1, count as i64, class_count as i64]);
        Ok(select_class_candidates(class_boxes, scores, [count, class_count], &self.box_config))
    }

    fn export_static_proposals<'a>(
        &self,
        context: &mut ExportContext<'a>,
        features: &Features,
    ) -> Result<Proposals<'a>> {
        let config = &self.config;
        let constants = config.variant.get_constants();
        let graph = context.image_size.graph;
        let image_size = context.fixed_image_size.unwrap_or_default().to_f32();
        let rpn_output = self.rpn.forward_dense(&mut context.tape, features)?;
        let mut level_boxes = Vec::new();
        let mut level_logits = Vec::new();
        let mut total_count = 0;
        for (output, grid) in rpn_output.levels.iter().zip(features.anchors.grids()) {
            let anchor_count = grid.count_anchors();
            let count = anchor_count.min(config.get_pre_nms_top_n_test()).min(MAX_TOP_K);
            let anchors =
                (0..anchor_count).map(|index| constants.get_anchor_reference_box(grid.get_anchor(index), image_size));
            let deltas = context.export_rows(&output.deltas, anchor_count, 4)?;
            let [boxes, validity] = context.decode_static_boxes(
                constants.rpn_box_coder,
                create_box_constant(graph, anchors),
                deltas,
                MIN_PROPOSAL_SIDE,
            );
            let top = TopRows::new(context.export_rows(&output.logits, anchor_count, 1)?, count);
            let boxes = top.gather(boxes, 4);
            let kept = apply_matrix_nms(boxes, top.gather(validity, 1), count, config.rpn_nms_threshold);
            level_boxes.push(boxes);
            level_logits.push(top.values + (kept - 1.0_f32) * -SUPPRESSED_LOGIT);
            total_count += count;
        }
        let count = total_count.min(config.rpn_post_nms_top_n_test).min(MAX_TOP_K);
        let top = TopRows::new(graph.concat(level_logits, 1), count);
        let validity = top.values.indicate_greater(0.5 * SUPPRESSED_LOGIT);
        Ok(Proposals { boxes: top.gather(graph.concat(level_boxes, 1), 4), validity, count })
    }

    fn export_atlas<'a>(&self, context: &mut ExportContext<'a>, features: &Features) -> Result<Atlas<'a>> {
        let levels = &features.levels[..self.roi_heads.strides.len()];
        let level_sizes = Vec::from_iter(levels.iter().map(|level| level.tensor().spatial_size()));
        let size = Size::new(level_sizes[0].width, level_sizes.iter().map(|size| size.height).sum());
        let mut maps = Vec::new();
        for (level, level_size) in levels.iter().zip(&level_sizes) {
            let padding = (size.width - level_size.width) as i64;
            maps.push(context.exporter.export(level)?.apply("Pad", &[&[0, 0, 0, 0, 0, 0, 0, padding]]));
        }
        Ok(Atlas { map: context.image_size.graph.concat(maps, 2), size, level_sizes })
    }

    /// Returns the logits `[N, R, 1 + K]` and the foreground deltas `[N, R, 4 * K]` of the `count` `boxes`, and `K`.
    fn export_static_head<'a>(
        &self,
        context: &mut ExportContext<'a>,
        features: &Features,
        atlas: &Atlas<'a>,
        boxes: Value<'a>,
        count: usize,
    ) -> Result<(Value<'a>, Value<'a>, usize)> {
        let side = self.config.roi_output_size;
        let channels = features.levels[0].tensor().channels();
        let samples = self.sample_atlas(atlas, boxes, count, features.input_size);
        let roi_features = (samples.reshape([-1, channels as i64, count as i64, (side * side) as i64]))
            .transpose([0, 2, 1, 3])
            .reshape([-1, channels as i64, side as i64, side as i64]);
        let roi_features = context.exporter.create_placeholder(roi_features, [1, side, side, channels])?;
        let output = self.roi_heads.predict_from_rois(&mut context.tape, roi_features, &mut [])?;
        let output_count = output.logits.tensor().channels();
        let deltas = context.export_rows(&output.deltas, count, 4 * output_count)?.slice(2, 4..4 * output_count);
        Ok((context.export_rows(&output.logits, count, output_count)?, deltas, output_count - 1))
    }

    /// Returns the RoI features of `boxes` as `[N, C, R * S, S]`.
    fn sample_atlas<'a>(&self, atlas: &Atlas<'a>, boxes: Value<'a>, count: usize, input_size: Size) -> Value<'a> {
        let graph = boxes.graph;
        let method = self.config.variant.get_constants().roi_method;
        let side = self.config.roi_output_size;
        let sample_count = if method == RoiMethod::RoiAlign { 2 * side } else { side };
        let get_fraction = |index: usize| match method {
            RoiMethod::RoiAlign => (index as f32 + 0.5) / sample_count as f32,
            RoiMethod::CropAndResize if side == 1 => 0.5,
            RoiMethod::CropAndResize => index as f32 / (side - 1) as f32,
            _ => index as f32 / side as f32,
        };
        let fractions = graph.constant(
            ElementType::F32,
            &[1, 1, sample_count],
            &Vec::from_iter((0..sample_count).map(get_fraction)),
        );
        let [width, height] = compute_sides(boxes);
        let assignment = self.roi_heads.get_level_assignment();
        let areas = width * height;
        let level_flags = Vec::from_iter(
            (1..assignment.level_count).map(|index| areas.indicate_greater(assignment.compute_min_area(index))),
        );
        // Returns each box's entry of a table with a value for each level.
        let select_by_level = |get_value: &dyn Fn(usize) -> f32| {
            let steps =
                level_flags.iter().zip(1..).map(|(&flags, level)| flags * (get_value(level) - get_value(level - 1)));
            steps.fold(areas * 0.0_f32 + get_value(0), |sum, step| sum + step)
        };
        let [[x, x_mask], [y, y_mask]] = [0, 1].map(|axis| {
            let get_side = |size: Size| <[f32; 2]>::from(size.to_f32())[axis];
            let get_extent = |level: usize| get_side(atlas.level_sizes[level]) - 1.0;
            let scale = select_by_level(&|level| match self.config.variant {
                RcnnVariant::OdApi => get_extent(level) / get_side(input_size),
                _ => (self.roi_heads.strides[level] as f32).recip(),
            });
            let [start, end] = [axis, axis + 2].map(|edge| boxes.slice(2, edge..edge + 1) * scale);
            let coordinates = match method {
                RoiMethod::RoiAlign => start + (end - start).max(1.0_f32) * fractions,
                RoiMethod::CropAndResize => start + (end - start) * fractions,
                _ => (start + (end - start) * fractions).min(end - 1.0_f32).max(start),
            };
            let extent = select_by_level(&get_extent);
            let margin = if method == RoiMethod::CropAndResize { 1e-4_f32 } else { 1.0 };
            let mask = (extent + margin).indicate_greater(coordinates);
            let origin = select_by_level(&|level| {
                (axis * atlas.level_sizes[..level].iter().map(|size| size.height).sum::<usize>()) as f32
            });
            let normalized = (coordinates.min(extent) + origin + 0.5_f32) * (2.0 / get_side(atlas.size)) - 1.0_f32;
            [normalized, mask].map(|values| values.unsqueeze([2 + axis as i64]))
        });
        let [row_count, column_count] = [count * sample_count, sample_count].map(|length| length as i64);
        let zeros = (x + y) * 0.0_f32;
        let grid = graph.concat([x, y].map(|values| (values + zeros).reshape([-1, row_count, column_count, 1])), 3);
        let mut samples =
            atlas.map.apply_with_attributes("GridSample", &[&grid], vec![("padding_mode", Text("border"))]);
        if method != RoiMethod::ResizeBilinearLegacy {
            samples = samples * (x_mask * y_mask).reshape([-1, 1, row_count, column_count]);
        }
        if method == RoiMethod::RoiAlign {
            samples = samples.apply_with_attributes(
                "AveragePool",
                &[],
                vec![("kernel_shape", Ints(vec![2, 2])), ("strides", Ints(vec![2, 2]))],
            );
        }
        samples
    }
}
