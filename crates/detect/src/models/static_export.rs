//! The box operations of a static export. Every shape but the batch axis is a constant, and no shape depends on the data.
//!
//! Shapes: `N` images, `R` rows, each an anchor, an RoI or a candidate, and `K` classes. A *column* is `[N, R, 1]`.

use checkrail_engine::{Rect, Result, Var};
use checkrail_onnx::Attribute::Int;
use checkrail_onnx::{ElementType, Graph, Value};

use super::box_coder::{BBOX_XFORM_CLIP, BoxCoder};
use super::box_config::MIN_DETECTION_SIDE;
use super::box_voting::MIN_SCORE_FRACTION;
use super::export::ExportContext;
use super::predictor::PredictorOutput;
use super::{Anchors, BoxConfig};

/// TensorRT's limit on `k` of a TopK node.
pub(super) const MAX_TOP_K: usize = 3840;

/// Returns the number of candidates that are kept where the graph cannot return all.
fn count_candidates(config: &BoxConfig) -> usize {
    (10 * config.max_detections).clamp(1000, MAX_TOP_K)
}

/// The candidates before NMS.
pub struct StaticOutputs<'a> {
    /// `[N, R, 4]`
    pub boxes: Value<'a>,
    /// `[N, R, K]`
    pub scores: Value<'a>,
    /// `R`
    pub row_count: usize,
}

/// Returns the constant `[1, R, 4]`.
pub(super) fn create_box_constant(graph: &Graph, rects: impl Iterator<Item = Rect>) -> Value<'_> {
    let rects = Vec::from_iter(rects);
    graph.constant(ElementType::F32, &[1, rects.len(), 4], &rects)
}

impl<'a> ExportContext<'a> {
    /// Returns the head's output `map` as `[N, row_count, column_count]`. What follows stays in f32.
    pub(super) fn export_rows(&mut self, map: &Var, row_count: usize, column_count: usize) -> Result<Value<'a>> {
        Ok(self.exporter.export_nhwc(map)?.apply("Identity", &[]).reshape([-1, row_count as i64, column_count as i64]))
    }

    pub(super) fn clip_static_boxes(&self, boxes: Value<'a>) -> Value<'a> {
        let [width, height] = self.fixed_image_size.unwrap_or_default().to_f32().into();
        boxes.max(0.0_f32).min([width, height, width, height])
    }

    /// The static form of [`BoxCoder::decode`]. Also returns a column that is 1 for the boxes that it keeps.
    pub(super) fn decode_static_boxes(
        &self,
        coder: BoxCoder,
        reference_boxes: Value<'a>,
        deltas: Value<'a>,
        min_side: f32,
    ) -> [Value<'a>; 2] {
        let [top_left, bottom_right] = split_corners(reference_boxes);
        let [xy_deltas, wh_deltas] = split_corners(deltas);
        let reference_sizes = bottom_right - top_left;
        let sizes = (wh_deltas / coder.wh_weight).min(BBOX_XFORM_CLIP).apply("Exp", &[]) * reference_sizes;
        let centers = (xy_deltas / coder.xy_weight + 0.5_f32) * reference_sizes + top_left;
        let boxes = self.clip_static_boxes(join_center_and_size(centers, sizes));
        let [width, height] = compute_sides(boxes);
        [boxes, width.min(height).indicate_greater(min_side)]
    }
}

/// Splits `[N, R, 4]` into two `[N, R, 2]`.
pub(super) fn split_corners(boxes: Value) -> [Value; 2] {
    [boxes.slice(2, 0..2), boxes.slice(2, 2..4)]
}

pub(super) fn join_center_and_size<'a>(centers: Value<'a>, sizes: Value<'a>) -> Value<'a> {
    let half_sizes = sizes * 0.5_f32;
    centers.graph.concat([centers - half_sizes, centers + half_sizes], 2)
}

/// Returns the columns `[width, height]`.
pub(super) fn compute_sides(boxes: Value) -> [Value; 2] {
    [0, 1].map(|axis| boxes.slice(2, axis + 2..axis + 3) - boxes.slice(2, axis..axis + 1))
}

pub(super) fn transpose_rows(rows: Value) -> Value {
    rows.transpose([0, 2, 1])
}

/// Returns the IoU `[N, R, R]` of each pair of `boxes`.
pub(super) fn compute_pairwise_iou(boxes: Value) -> Value {
    let [overlap_width, overlap_height] = [0, 1].map(|axis| {
        let [start, end] = [axis, axis + 2].map(|edge| boxes.slice(2, edge..edge + 1));
        (end.min(transpose_rows(end)) - start.max(transpose_rows(start))).apply("Relu", &[])
    });
    let [width, height] = compute_sides(boxes);
    // The constant keeps the IoU of two empty boxes at 0.
    let areas = width * height + 1e-9_f32;
    let overlaps = overlap_width * overlap_height;
    overlaps / (areas + transpose_rows(areas) - overlaps)
}

/// The rows with the highest values of a column, in descending order.
pub(super) struct TopRows<'a> {
    pub values: Value<'a>,
    indices: Value<'a>,
}

impl<'a> TopRows<'a> {
    pub fn new(column: Value<'a>, count: usize) -> Self {
        let [values, indices] = column.graph.add_node("TopK", &[&column, &[count as i64]], vec![("axis", Int(1))]);
        Self { values, indices }
    }

    /// Selects from `rows` `[N, R, column_count]`.
    pub fn gather(&self, rows: Value<'a>, column_count: usize) -> Value<'a> {
        let indices = rows.graph.concat(vec![self.indices; column_count], 2);
        rows.apply_with_attributes("GatherElements", &[&indices], vec![("axis", Int(1))])
    }
}

/// Returns the scores of the foreground classes for `logits` `[N, R, output_count]`.
pub(super) fn compute_class_scores<'a>(
    logits: Value<'a>,
    config: &BoxConfig,
    outputs: std::ops::Range<usize>,
) -> Value<'a> {
    logits.apply(if config.sigmoid { "Sigmoid" } else { "Softmax" }, &[]).slice(2, outputs)
}

/// Returns one candidate for each of the best pairs of a row and a class, with box voting applied if `config` has it.
/// `scores` is `[N, R, K]`, and `boxes` is `[N, R * K, 4]`.
pub(super) fn select_class_candidates<'a>(
    boxes: Value<'a>,
    scores: Value<'a>,
    [row_count, class_count]: [usize; 2],
    config: &BoxConfig,
) -> StaticOutputs<'a> {
    let graph = boxes.graph;
    let pair_count = row_count * class_count;
    let count = pair_count.min(count_candidates(config));
    let scores = scores.reshape([-1, pair_count as i64, 1]);
    let top = TopRows::new(scores, count);
    let mut boxes = top.gather(boxes, 4);
    let pair_classes = Vec::from_iter((0..pair_count).map(|index| (index % class_count) as f32));
    let classes =
        top.gather(scores * 0.0_f32 + graph.constant(ElementType::F32, &[1, pair_count, 1], &pair_classes), 1);
    let class_row = graph.constant(ElementType::F32, &[1, 1, class_count], &pair_classes[..class_count]);
    let one_hot = classes.apply("Equal", &[&class_row]).cast(ElementType::F32);
    if let Some(min_iou) = config.voting_iou_threshold {
        let score_margins = (transpose_rows(top.values) - top.values * MIN_SCORE_FRACTION).apply("Relu", &[]);
        let iou_margins = (compute_pairwise_iou(boxes) - min_iou).apply("Relu", &[]);
        let weights = one_hot.apply("MatMul", &[&transpose_rows(one_hot)]) * score_margins * iou_margins;
        boxes = weights.apply("MatMul", &[&boxes]) / (weights.apply("ReduceSum", &[&[2_i64]]) + 1e-30_f32);
    }
    StaticOutputs { boxes, scores: one_hot * top.values, row_count: count }
}

/// The static form of [`decode_dense_detections`](super::predictor::decode_dense_detections).
pub(super) fn export_dense_candidates<'a>(
    context: &mut ExportContext<'a>,
    outputs: &[PredictorOutput],
    anchors: &Anchors,
    config: &BoxConfig,
    has_background_class: bool,
) -> Result<StaticOutputs<'a>> {
    let graph = context.image_size.graph;
    let output_count =
        outputs.iter().map(|output| output.logits.tensor().element_count()).sum::<usize>() / anchors.count.max(1);
    let mut logits = Vec::new();
    let mut deltas = Vec::new();
    for (output, grid) in outputs.iter().zip(anchors.grids()) {
        logits.push(context.export_rows(&output.logits, grid.count_anchors(), output_count)?);
        deltas.push(context.export_rows(&output.deltas, grid.count_anchors(), 4)?);
    }
    let reference_boxes = create_box_constant(graph, anchors.list_anchors());
    let [boxes, validity] = context.decode_static_boxes(
        config.get_box_coder(),
        reference_boxes,
        graph.concat(deltas, 1),
        MIN_DETECTION_SIDE,
    );
    let class_outputs = usize::from(has_background_class)..output_count;
    let class_count = class_outputs.len();
    let scores = compute_class_scores(graph.concat(logits, 1), config, class_outputs) * validity;
    if config.voting_iou_threshold.is_none() {
        return Ok(StaticOutputs { boxes, scores, row_count: anchors.count });
    }
    let row_count = anchors.count.min(count_candidates(config));
    let top = TopRows::new(scores.apply("ReduceMax", &[&[2_i64]]), row_count);
    let class_boxes =
        graph.concat(vec![top.gather(boxes, 4); class_count], 2).reshape([-1, (row_count * class_count) as i64, 4]);
    Ok(select_class_candidates(class_boxes, top.gather(scores, class_count), [row_count, class_count], config))
}
