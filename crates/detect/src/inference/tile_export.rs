//! Tiling, and the merging of the tiles' detections, as ONNX operators.
//!
//! Sizes and points are `[x, y]` in pixels of the resized image. Shapes: `T` tiles, `D` detections, `F` fragments.

use checkrail_findings::Result;
use checkrail_onnx::ElementType::{F32, I64};
use checkrail_onnx::Value;

use super::tile_merge::{EDGE_MARGIN, MIN_OVERLAP_IOU, MIN_SCORE_RATIO};
use crate::models::export::{OnnxDetections, SIZE_AXES, apply_class_nms, repeat_xy};
use crate::models::{BoxConfig, DetectionLimit};

/// Each squaring of the matrix of links doubles the number of tiles that an object may span.
const CLOSURE_SQUARING_COUNT: usize = 5;
/// It is beyond every coordinate.
const UNBOUNDED: f32 = 1e9;

/// The ONNX form of [`PreprocessConfig::compute_tiles`](crate::PreprocessConfig::compute_tiles). Returns i64 `[T, 4]`.
pub(super) fn compute_tile_rects<'a>(resized_size: Value<'a>, tile_size: Value<'a>, overlap: usize) -> Value<'a> {
    let last_origins = resized_size - tile_size;
    let strides = (tile_size - overlap as i64).max(1_i64);
    let step_counts = (last_origins + strides - 1_i64) / strides;
    let [column_count, row_count] = [0_i64, 1].map(|axis| step_counts.gather(0, axis) + 1_i64);
    let indices = (column_count * row_count).range().unsqueeze([1]);
    let steps = resized_size.graph.concat([indices.apply("Mod", &[&column_count]), indices / column_count], 1);
    let origins = steps * last_origins / step_counts.max(1_i64);
    resized_size.graph.concat([origins, origins + tile_size], 1)
}

/// Returns the edges of `boxes` `[count, 4]`, each `[count, 1]`.
fn split_edges(boxes: Value) -> [Value; 4] {
    [0, 1, 2, 3].map(|edge| boxes.slice(1, edge..edge + 1))
}

fn transpose(matrix: Value) -> Value {
    matrix.transpose([1, 0])
}

fn invert_flags(flags: Value) -> Value {
    flags * -1.0_f32 + 1.0_f32
}

fn indicate_equal(values: Value) -> Value {
    values.unsqueeze([1]).apply("Equal", &[&values]).cast(F32)
}

/// Returns the indices at which `flags` `[count, 1]` is not 0.
fn find_set_rows(flags: Value) -> Value {
    let [rows, _] = flags.non_zero();
    rows
}

/// Returns `[F, F]`, which is 1 for the fragments of one object in neighboring tiles. `tile_rects` is `[F, 4]`.
fn link_fragments<'a>(fragments: &OnnxDetections<'a>, tile_indices: Value<'a>, tile_rects: Value<'a>) -> Value<'a> {
    let [edges, tile_edges] = [fragments.boxes, tile_rects].map(split_edges);
    // Each box is clipped to the overlap of its tile with the other box's.
    let [[width, overlap_width], [height, overlap_height]] = [0, 1].map(|axis| {
        let start = edges[axis].max(transpose(tile_edges[axis]));
        let end = edges[axis + 2].min(transpose(tile_edges[axis + 2]));
        [end - start, end.min(transpose(end)) - start.max(transpose(start))].map(|side| side.max(0.0_f32))
    });
    let areas = width * height;
    let overlaps = overlap_width * overlap_height;
    let scores = fragments.scores.unsqueeze([1]);
    let has_same_tile = indicate_equal(tile_indices);
    let links = overlaps.indicate_greater((areas + transpose(areas) - overlaps) * MIN_OVERLAP_IOU)
        * scores.min(transpose(scores)).indicate_greater(scores.max(transpose(scores)) * MIN_SCORE_RATIO)
        * indicate_equal(fragments.classes)
        * invert_flags(has_same_tile);
    // Among the fragments of one tile, only the one with the highest score is linked.
    let outranks = has_same_tile * scores.indicate_greater(transpose(scores));
    let is_best = invert_flags(links.apply("MatMul", &[&outranks]).min(1.0_f32));
    links * is_best * transpose(is_best)
}

/// Replaces each connected group of `fragments` with its enclosing box and its highest score.
fn merge_fragments<'a>(fragments: OnnxDetections<'a>, links: Value<'a>) -> OnnxDetections<'a> {
    let indices = fragments.scores.dims(0_i64).range();
    let groups = (0..CLOSURE_SQUARING_COUNT)
        .fold(links + indicate_equal(indices), |groups, _| groups.apply("MatMul", &[&groups]).min(1.0_f32));
    let penalties = invert_flags(groups) * UNBOUNDED;
    let compute_max = |column: Value<'a>| (transpose(column) - penalties).apply("ReduceMax", &[&[1_i64]]);
    let compute_min = |column: Value<'a>| compute_max(column * -1.0_f32) * -1.0_f32;
    let [x1, y1, x2, y2] = split_edges(fragments.boxes);
    let boxes = links.graph.concat([compute_min(x1), compute_min(y1), compute_max(x2), compute_max(y2)], 1);
    let scores = compute_max(fragments.scores.unsqueeze([1])).gather(1, 0_i64);
    let positions = indices.cast(F32).unsqueeze([1]);
    let first_rows = find_set_rows(compute_min(positions).apply("Equal", &[&positions]));
    OnnxDetections { boxes, scores, classes: fragments.classes }.select_rows(first_rows)
}

/// Calls `detect` on each tile of `images` `[1, 3, height, width]`, and merges its detections as
/// [`merge_tile_detections`](super::tile_merge::merge_tile_detections) and NMS do. `tile_rects` is i64 `[T, 4]`.
pub(super) fn detect_in_tiles<'a>(
    images: Value<'a>,
    tile_rects: Value<'a>,
    config: &BoxConfig,
    detect: impl FnOnce(Value<'a>) -> Result<OnnxDetections<'a>>,
) -> Result<OnnxDetections<'a>> {
    let graph = images.graph;
    let tile_count = tile_rects.dims(0_i64);
    let initial_values = [(F32, &[0, 4][..]), (F32, &[0]), (I64, &[0]), (I64, &[0])]
        .map(|(element_type, shape)| (element_type, graph.constant::<u8>(element_type, shape, &[])));
    let outputs = graph.concat_in_loop(tile_count, &initial_values, |index| {
        let rect = tile_rects.gather(0, index);
        let origin = rect.slice(0, 0..2);
        let OnnxDetections { boxes, scores, classes } =
            detect(images.apply("Slice", &[&origin, &rect.slice(0, 2..4), &SIZE_AXES]))?;
        Result::Ok(vec![
            boxes + repeat_xy(origin).cast(F32),
            scores,
            classes,
            index.apply("Expand", &[&classes.dims([0_i64])]),
        ])
    })?;
    let detections = OnnxDetections { boxes: outputs[0], scores: outputs[1], classes: outputs[2] };
    let tile_indices = outputs[3];

    let image_rect = graph.concat([graph.constant(I64, &[2], &[0_i64; 2]), images.dims(SIZE_AXES)], 0);
    let insets = tile_rects.apply("Equal", &[&image_rect]).apply("Where", &[&-UNBOUNDED, &EDGE_MARGIN]);
    let signs = [1.0_f32, 1.0, -1.0, -1.0];
    let tile_rects = tile_rects.cast(F32);
    // `[D, T]`: whether the detection is in the tile's interior.
    let clearances = (detections.boxes * signs).unsqueeze([1]) - (tile_rects * signs + insets);
    let is_inside = invert_flags(
        (clearances * -1.0_f32).apply("ReduceMax", &[&[2_i64]]).gather(2, 0_i64).indicate_greater(0.0_f32),
    );
    let is_own_tile = tile_indices.unsqueeze([1]).apply("Equal", &[&tile_count.range()]).cast(F32);
    let whole = detections.select_rows(find_set_rows((is_inside * is_own_tile).apply("ReduceMax", &[&[1_i64]])));
    let fragment_rows = find_set_rows(invert_flags(is_inside.apply("ReduceMax", &[&[1_i64]])));
    let fragments = detections.select_rows(fragment_rows);
    let fragment_tiles = tile_indices.gather(0, fragment_rows);
    let links = link_fragments(&fragments, fragment_tiles, tile_rects.gather(0, fragment_tiles));
    let merged = merge_fragments(fragments, links);

    let candidates = OnnxDetections {
        boxes: graph.concat([whole.boxes, merged.boxes], 0),
        scores: graph.concat([whole.scores, merged.scores], 0),
        classes: graph.concat([whole.classes, merged.classes], 0),
    };
    // Within one tile, the model has removed its own duplicates.
    let iou_threshold =
        tile_count.apply("Greater", &[&1_i64]).apply("Where", &[&[config.box_nms_threshold], &[1.0_f32]]);
    let class_count = graph
        .concat([candidates.classes, graph.constant(I64, &[1], &[0_i64])], 0)
        .apply("ReduceMax", &[])
        .gather(0, 0_i64)
        + 1_i64;
    Ok(apply_class_nms(
        &candidates,
        class_count,
        &iou_threshold,
        DetectionLimit { total: usize::MAX, per_class: i32::MAX as usize },
        0.0,
    ))
}
