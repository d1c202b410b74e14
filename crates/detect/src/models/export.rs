//! The box operations that the families share, as ONNX operators. The layers themselves come from a trace of the model.
//!
//! Feature maps are `[1, C, H, W]`, boxes are `[count, 4]`, and sizes are `[width, height]`.

use checkrail_engine::{Params, Reference, Result, Size, Tape, TraceExporter, Var, get_export_backend};
use checkrail_onnx::Attribute::Text;
use checkrail_onnx::{ElementType, Operand, Value};

use super::box_coder::{BBOX_XFORM_CLIP, BoxCoder};
use super::box_config::MIN_DETECTION_SIDE;
use super::box_voting::export_box_voting;
use super::{BoxConfig, DetectionLimit};

/// The input size at which a fully convolutional model is traced. The trace does not depend on it.
pub(super) const CONV_TRACE_SIZE: Size = Size { width: 32, height: 32 };
/// The axes of `W` and `H` in a feature map.
pub const SIZE_AXES: [i64; 2] = [3, 2];

/// The state and the inputs of an export.
pub struct ExportContext<'a> {
    /// An inference tape, on which the model runs its layers to trace them.
    pub(super) tape: Tape<'a>,
    pub(super) exporter: TraceExporter<'a>,
    /// The normalized, padded input `[1, 3, height, width]`.
    images: Value<'a>,
    /// The size before padding, in f32.
    pub(super) image_size: Value<'a>,
    /// The size after padding, in i64.
    pub(super) input_size: Value<'a>,
    /// The size before padding, if it is the same for every image.
    pub(crate) fixed_image_size: Option<Size>,
    /// The size after padding, in a static export.
    pub(crate) static_input_size: Option<Size>,
    pub(super) score_threshold: f32,
    pub(super) max_detections: usize,
}

impl<'a> ExportContext<'a> {
    pub fn new(
        params: &'a Params,
        images: Value<'a>,
        image_size: Value<'a>,
        score_threshold: f32,
        max_detections: usize,
    ) -> Self {
        Self {
            tape: Tape::inference(&Reference, params),
            exporter: TraceExporter::new(images.graph, params),
            images,
            image_size,
            input_size: images.dims(SIZE_AXES),
            fixed_image_size: None,
            static_input_size: None,
            score_threshold,
            max_detections,
        }
    }

    /// Returns the context of a static export. `images` are padded from `image_size` to `input_size`.
    pub fn new_static(
        params: &'a Params,
        images: Value<'a>,
        [image_size, input_size]: [Size; 2],
        max_detections: usize,
    ) -> Self {
        let sides = images.graph.constant(ElementType::F32, &[2], &<[f32; 2]>::from(image_size.to_f32()));
        let mut context = Self::new(params, images, sides, 0.0, max_detections);
        context.fixed_image_size = Some(image_size);
        context.static_input_size = Some(input_size);
        context.exporter.is_static = true;
        context
    }

    /// Returns an empty batch of `trace_size` that represents the graph's input in the trace.
    pub(super) fn create_input_placeholder(&mut self, trace_size: Size) -> Result<Var> {
        self.exporter.create_placeholder(self.images, [0, trace_size.height, trace_size.width, 3])
    }

    /// Returns one image of `size` that represents the graph's input in the trace, for a model whose operations store
    /// shapes. The layers then compute on real tensors, so the tape moves to the CPU back end. A static export replaces
    /// `size` with its own.
    pub fn trace_image(&mut self, size: Size) -> Result<Var> {
        let size = self.static_input_size.unwrap_or(size);
        self.tape.backend = get_export_backend();
        self.exporter.create_placeholder(self.images, [1, size.height, size.width, 3])
    }
}

/// `boxes` is `[count, 4]`, and the others are `[count]`.
pub struct OnnxDetections<'a> {
    pub boxes: Value<'a>,
    pub scores: Value<'a>,
    pub classes: Value<'a>,
}

impl OnnxDetections<'_> {
    pub fn select_rows(&self, indices: impl Operand + Copy) -> Self {
        let [boxes, scores, classes] = [self.boxes, self.scores, self.classes].map(|values| values.gather(0, indices));
        Self { boxes, scores, classes }
    }
}

/// The ONNX form of each detection's [`MaskLogits`](crate::structures::MaskLogits).
pub struct OnnxMaskLogits<'a> {
    /// `[count, 4]`, or `[1, 4]` if all are equal.
    pub rects: Value<'a>,
    /// `[count, rows, columns]`
    pub values: Value<'a>,
}

#[derive(Default)]
pub struct OnnxOutputs<'a> {
    /// In descending order of score; `None` for a model that only segments.
    pub detections: Option<OnnxDetections<'a>>,
    /// `[1, K, H, W]`
    pub segmentation_logits: Option<Value<'a>>,
    pub mask_logits: Option<OnnxMaskLogits<'a>>,
}

/// A head's outputs for each anchor or RoI.
pub(super) struct HeadOutputs<'a> {
    pub reference_boxes: Value<'a>,
    /// `[count, K]`, with the background first if `has_background_class`.
    pub logits: Value<'a>,
    /// `[count, K, 4]` if `has_class_specific_deltas`, and otherwise `[count, 4]`.
    pub deltas: Value<'a>,
    pub has_background_class: bool,
    pub has_class_specific_deltas: bool,
}

/// Coordinates in locations of a feature map.
pub struct SamplingPoints<'a> {
    pub x: Value<'a>,
    pub y: Value<'a>,
}

pub(super) struct DecodedBoxes<'a> {
    pub boxes: Value<'a>,
    /// The row of the input that each box comes from.
    pub keep_indices: Value<'a>,
}

/// Samples `feature_map` bilinearly at `points`, which broadcast to `[rows, columns]`, and returns
/// `[1, C, rows, columns]`. Points outside the map are clamped to its border.
pub fn sample_bilinear<'a>(feature_map: Value<'a>, points: SamplingPoints<'a>) -> Value<'a> {
    let SamplingPoints { x, y } = points;
    let shape = (x + y).apply("Shape", &[]);
    let coordinates = [x, y].map(|coordinate| coordinate.apply("Expand", &[&shape]).unsqueeze([0, 3]));
    let coordinates = feature_map.graph.concat(coordinates, 3);
    let grid = (coordinates * 2.0_f32 + 1.0_f32) / feature_map.dims(SIZE_AXES).cast(ElementType::F32) - 1.0_f32;
    feature_map.apply_with_attributes("GridSample", &[&grid], vec![("padding_mode", Text("border"))])
}

/// Splits `[count, 4]` into columns 0 and 1, and columns 2 and 3.
pub(super) fn split_column_pairs(rows: Value) -> [Value; 2] {
    [[0_i64, 1], [2, 3]].map(|columns| rows.gather(1, columns))
}

/// Repeats `[x, y]` to `[x, y, x, y]`, which broadcasts over boxes.
pub fn repeat_xy(pair: Value) -> Value {
    pair.gather(0, [0_i64, 1, 0, 1])
}

pub(super) fn convert_cxcywh_to_xyxy<'a>(centers: Value<'a>, sizes: Value<'a>) -> Value<'a> {
    centers.graph.concat([centers - sizes * 0.5_f32, centers + sizes * 0.5_f32], 1)
}

pub fn clip_boxes<'a>(boxes: Value<'a>, image_size: Value<'a>) -> Value<'a> {
    boxes.max(0.0_f32).min(repeat_xy(image_size))
}

/// Reshapes `[1, A * channels_per_anchor, H, W]` to `[H * W * A, channels_per_anchor]`.
pub(super) fn flatten_by_anchor(feature_map: Value, channels_per_anchor: usize) -> Value {
    feature_map.transpose([0, 2, 3, 1]).reshape([-1, channels_per_anchor as i64])
}

/// Returns the constant `[A, 2]` for `anchor_sizes`, in the graph of `feature_map`.
pub(super) fn create_anchor_sizes<'a>(feature_map: Value<'a>, anchor_sizes: &[Size<f32>]) -> Value<'a> {
    let sides: Vec<f32> = anchor_sizes.iter().flat_map(|size| [size.width, size.height]).collect();
    feature_map.graph.constant(ElementType::F32, &[anchor_sizes.len(), 2], &sides)
}

/// Returns the anchors `[H * W * A, 4]` of `feature_map`. `stride` and `first_center` are `[x, y]`, and `anchor_sizes`
/// is `[A, 2]`.
pub(super) fn generate_anchors<'a>(
    feature_map: Value<'a>,
    stride: Value<'a>,
    first_center: Value<'a>,
    anchor_sizes: Value<'a>,
) -> Value<'a> {
    let stride = repeat_xy(stride);
    let compute_shifts = |axis: i64, coordinate_mask: [f32; 4]| {
        feature_map.dims(axis).range().cast(ElementType::F32).unsqueeze([1, 2]) * (stride * coordinate_mask)
    };
    let shifts = compute_shifts(3, [1.0, 0.0, 1.0, 0.0]) + compute_shifts(2, [0.0, 1.0, 0.0, 1.0]).unsqueeze([1]);
    (convert_cxcywh_to_xyxy(first_center, anchor_sizes) + shifts).reshape([-1_i64, 4])
}

/// Applies [`BoxCoder::decode`] to each row of `reference_boxes` and `deltas`, which are `[count, 4]`.
pub(super) fn decode_boxes<'a>(
    coder: BoxCoder,
    reference_boxes: Value<'a>,
    deltas: Value<'a>,
    image_size: Value<'a>,
    min_side: f32,
) -> DecodedBoxes<'a> {
    let [top_left, bottom_right] = split_column_pairs(reference_boxes);
    let [xy_deltas, wh_deltas] = split_column_pairs(deltas);
    let reference_sizes = bottom_right - top_left;
    let sizes = (wh_deltas / coder.wh_weight).min(BBOX_XFORM_CLIP).apply("Exp", &[]) * reference_sizes;
    let centers = top_left + reference_sizes * 0.5_f32 + xy_deltas / coder.xy_weight * reference_sizes;
    let boxes = clip_boxes(convert_cxcywh_to_xyxy(centers, sizes), image_size);
    let [widths, heights] = [0_i64, 1].map(|axis| boxes.gather(1, axis + 2) - boxes.gather(1, axis));
    let [keep_indices] = widths.min(heights).apply("GreaterOrEqual", &[&min_side]).non_zero();
    DecodedBoxes { boxes: boxes.gather(0, keep_indices), keep_indices }
}

/// Runs NMS for each row of `scores` `[groups, count]`, among the scores above `score_threshold`. Returns the indices
/// of up to `max_count` boxes per row.
pub(super) fn apply_nms<'a>(
    boxes: Value<'a>,
    scores: Value<'a>,
    iou_threshold: &dyn Operand,
    max_count: usize,
    score_threshold: &dyn Operand,
) -> Value<'a> {
    let inputs: [&dyn Operand; 4] = [&scores.unsqueeze([0]), &[max_count as i64], iou_threshold, score_threshold];
    boxes.unsqueeze([0]).apply("NonMaxSuppression", &inputs).gather(1, 2_i64)
}

/// Returns the `candidates` above `score_threshold` that NMS within each class keeps, in descending order of score.
pub fn apply_class_nms<'a>(
    candidates: &OnnxDetections<'a>,
    class_count: Value<'a>,
    iou_threshold: &dyn Operand,
    limit: DetectionLimit,
    score_threshold: f32,
) -> OnnxDetections<'a> {
    // Each class gets a row of scores, in which the other classes' boxes have -1.
    let class_mask = class_count.range().unsqueeze([1]).apply("Equal", &[&candidates.classes]);
    let scores_by_class = class_mask.apply("Where", &[&candidates.scores, &-1.0_f32]);
    let nms_indices = apply_nms(candidates.boxes, scores_by_class, iou_threshold, limit.per_class, &[score_threshold]);
    candidates.select_rows(nms_indices.gather(0, candidates.scores.gather(0, nms_indices).top_k_indices(limit.total)))
}

/// Applies the score threshold, box decoding, NMS within each class, and the limits and box voting of `config`.
pub(super) fn postprocess_detections<'a>(
    outputs: HeadOutputs<'a>,
    config: &BoxConfig,
    context: &ExportContext<'a>,
) -> OnnxDetections<'a> {
    let HeadOutputs { reference_boxes, logits, deltas, has_background_class, has_class_specific_deltas } = outputs;
    let first_class = i64::from(has_background_class);
    let probabilities = logits.apply(if config.sigmoid { "Sigmoid" } else { "Softmax" }, &[]);
    let foreground_probabilities = probabilities.apply("Slice", &[&[first_class], &[i64::MAX], &[1_i64]]);
    let min_score = config.compute_candidate_threshold(context.score_threshold);
    let [rows, classes] = foreground_probabilities.apply("Greater", &[&min_score]).non_zero();
    let flat_indices = rows * probabilities.dims(1_i64) + classes + first_class;
    let deltas = deltas.reshape([-1_i64, 4]).gather(0, if has_class_specific_deltas { flat_indices } else { rows });
    let reference_boxes = reference_boxes.gather(0, rows);
    let DecodedBoxes { boxes, keep_indices } =
        decode_boxes(config.get_box_coder(), reference_boxes, deltas, context.image_size, MIN_DETECTION_SIDE);
    let scores = probabilities.reshape([-1_i64]).gather(0, flat_indices).gather(0, keep_indices);
    let classes = classes.gather(0, keep_indices);
    let candidates = OnnxDetections { boxes, scores, classes };
    let class_count = foreground_probabilities.dims(1_i64);
    let mut detections = apply_class_nms(
        &candidates,
        class_count,
        &[config.box_nms_threshold],
        config.get_detection_limit(),
        context.score_threshold,
    );
    if let Some(min_iou) = config.voting_iou_threshold {
        detections.boxes = export_box_voting(&detections, &candidates, min_iou);
    }
    detections
}
