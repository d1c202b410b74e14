//! From the queries' outputs to detections, without NMS. Under a softmax a query reports its best class, and under a
//! sigmoid each of its classes.

use checkrail_engine::{Backend, ClassificationLoss, Rect, Result, Size};
use checkrail_onnx::Attribute::Int;
use checkrail_onnx::Value;

use super::{ClassCriterion, QueryPredictions, SetPredictor};
use crate::models::box_config::MIN_DETECTION_SIDE;
use crate::models::export::{
    ExportContext, OnnxDetections, clip_boxes, convert_cxcywh_to_xyxy, repeat_xy, split_column_pairs,
};
use crate::models::static_export::{StaticOutputs, join_center_and_size, split_corners};
use crate::models::{PredictOptions, SelectedDetections, select_detections};
use crate::structures::{Instance, Instances};

impl SetPredictor {
    /// Returns the detections of one image, whose boxes are fractions of `box_frame`, and the query of each.
    pub(super) fn select_queries(
        &self,
        backend: &dyn Backend,
        predictions: &QueryPredictions,
        box_frame: Size<f32>,
        options: &PredictOptions,
    ) -> Result<(SelectedDetections, Vec<usize>)> {
        let criterion = self.config.class_criterion;
        let logits = predictions.logits.tensor();
        let boxes = predictions.boxes.tensor().as_f32_slice()?.as_chunks::<4>().0;
        let mut candidates = Instances::default();
        let mut query_indices = Vec::new();
        for (query_index, (logits, &cxcywh)) in
            logits.as_f32_slice()?.chunks(logits.channels().max(1)).zip(boxes).enumerate()
        {
            let rect = Rect::from_cxcywh(cxcywh).scale(box_frame.into()).clip_to_image(options.image_size);
            if rect.width().min(rect.height()) < MIN_DETECTION_SIDE || !cxcywh.iter().all(|value| value.is_finite()) {
                continue;
            }
            let is_softmax = criterion == ClassCriterion::Softmax;
            let loss = if is_softmax { ClassificationLoss::Softmax } else { ClassificationLoss::Sigmoid };
            let scores =
                loss.probabilities(logits).skip(criterion.get_first_label()).take(self.class_count).enumerate();
            let detections = (scores.filter(|&(_, score)| score > options.score_threshold))
                .map(|(class, score)| Instance::new(rect, class, score));
            let is_accepted = |detection: &Instance| options.filter.accepts_class(detection.class);
            if is_softmax {
                candidates.extend(
                    detections
                        .reduce(|best, other| if other.score > best.score { other } else { best })
                        .filter(is_accepted),
                );
            } else {
                candidates.extend(detections.filter(is_accepted));
            }
            query_indices.resize(candidates.len(), query_index);
        }
        let selected = select_detections(backend, candidates, options.filter.iou_threshold, options.limits.tile)?;
        let selected_queries = selected.candidate_indices.iter().map(|&index| query_indices[index]).collect();
        Ok((selected, selected_queries))
    }

    /// Returns the box and the scores of every query.
    pub(super) fn export_static_queries<'a>(
        &self,
        context: &mut ExportContext<'a>,
        predictions: &QueryPredictions,
    ) -> Result<StaticOutputs<'a>> {
        let [_, _, row_count, output_count] = predictions.logits.shape();
        let [width, height] = context.fixed_image_size.unwrap_or_default().to_f32().into();
        let [centers, sizes] = split_corners(context.export_rows(&predictions.boxes, row_count, 4)?);
        let boxes = context.clip_static_boxes(join_center_and_size(centers, sizes) * [width, height, width, height]);
        let criterion = self.config.class_criterion;
        let is_softmax = criterion == ClassCriterion::Softmax;
        let first_label = criterion.get_first_label();
        let logits = context.export_rows(&predictions.logits, row_count, output_count)?;
        let mut scores = logits
            .apply(if is_softmax { "Softmax" } else { "Sigmoid" }, &[])
            .slice(2, first_label..first_label + self.class_count);
        if is_softmax {
            scores = scores - scores * scores.apply("ReduceMax", &[&[2_i64]]).indicate_greater(scores);
        }
        Ok(StaticOutputs { boxes, scores, row_count })
    }

    /// The ONNX form of [`select_queries`](Self::select_queries).
    pub(super) fn export_selection<'a>(
        &self,
        context: &mut ExportContext<'a>,
        predictions: &QueryPredictions,
    ) -> Result<(OnnxDetections<'a>, Value<'a>)> {
        let logits = context.exporter.export_nhwc(&predictions.logits)?;
        let logits = logits.reshape([-1, predictions.logits.tensor().channels() as i64]);
        let [centers, sizes] =
            split_column_pairs(context.exporter.export_nhwc(&predictions.boxes)?.reshape([-1_i64, 4]));
        let fractions = convert_cxcywh_to_xyxy(centers, sizes);
        let boxes = clip_boxes(fractions * repeat_xy(context.image_size), context.image_size);
        let [top_left, bottom_right] = split_column_pairs(boxes);
        let shorter_sides = (bottom_right - top_left).apply("ReduceMin", &[&[1_i64]]);
        let mut is_candidate = shorter_sides.apply("GreaterOrEqual", &[&MIN_DETECTION_SIDE]);
        let criterion = self.config.class_criterion;
        let first_label = criterion.get_first_label() as i64;
        let scores = logits.apply(if criterion == ClassCriterion::Softmax { "Softmax" } else { "Sigmoid" }, &[]);
        let scores = scores.apply("Slice", &[&[first_label], &[first_label + self.class_count as i64], &[1_i64]]);
        if criterion == ClassCriterion::Softmax {
            let best_classes = scores.apply_with_attributes("ArgMax", &[], vec![("axis", Int(1))]);
            is_candidate = is_candidate.apply("And", &[&scores.dims(1_i64).range().apply("Equal", &[&best_classes])]);
        }
        let [rows, classes] =
            scores.apply("Greater", &[&context.score_threshold]).apply("And", &[&is_candidate]).non_zero();
        let scores = scores.reshape([-1_i64]).gather(0, rows * scores.dims(1_i64) + classes);
        let top_indices = scores.top_k_indices(context.max_detections);
        let query_indices = rows.gather(0, top_indices);
        let [scores, classes] = [scores, classes].map(|values| values.gather(0, top_indices));
        Ok((OnnxDetections { boxes: boxes.gather(0, query_indices), scores, classes }, query_indices))
    }
}
