//! Exports a detector with its pre- and post-processing as an ONNX graph, from RGB bytes to boxes in the image's
//! pixels.
//!
//! Sizes are tensors `[width, height]`.

use checkrail_engine::Params;
use checkrail_findings::{Code, Finding, Result};
use checkrail_onnx::Attribute::Int;
use checkrail_onnx::ElementType::{F32, F64, I32, I64, U8};
use checkrail_onnx::{Graph, Value};

use super::tile_export::{compute_tile_rects, detect_in_tiles};
use crate::models::export::{
    ExportContext, OnnxDetections, OnnxMaskLogits, OnnxOutputs, SIZE_AXES, SamplingPoints, clip_boxes, repeat_xy,
    sample_bilinear,
};
use crate::models::{InputPadding, Model};
use crate::transforms::preprocess::{MAX_RESIZED_SIDE, NormalizationConfig, PreprocessConfig, Resize, SizeRounding};

/// The ONNX form of [`PreprocessConfig::compute_resized_size`].
fn compute_resized_size<'a>(input: &PreprocessConfig, image_size: Value<'a>) -> Value<'a> {
    let graph = image_size.graph;
    let create_scalar = |value: usize| graph.constant(F64, &[], &[value as f64]);
    let sides = image_size.cast(F64);
    let shorter_side = sides.apply("ReduceMin", &[]);
    let longer_side = sides.apply("ReduceMax", &[]);
    let scale = match input.imgsz {
        Resize::Exact(size) => return graph.constant(I64, &[2], &[size.width as i64, size.height as i64]),
        Resize::Longest(side) => create_scalar(side) / longer_side,
        Resize::Between(min_size, max_size) if input.imgsz_floor == SizeRounding::FloorLongerSide => {
            let exact_shorter_side =
                (create_scalar(max_size) * shorter_side / longer_side).min(create_scalar(min_size));
            let resized_shorter_side = exact_shorter_side.apply("Round", &[]);
            let resized_longer_side = exact_shorter_side * longer_side / shorter_side;
            // Of two equal sides, the width counts as the longer.
            let is_longer = (sides + [0.5_f64, 0.0]).apply("Greater", &[&sides.gather(0, [1_i64, 0])]);
            let resized_sides = is_longer.apply("Where", &[&resized_longer_side, &resized_shorter_side]);
            let is_unchanged = resized_shorter_side.apply("Equal", &[&shorter_side]);
            return is_unchanged.apply("Where", &[&sides, &resized_sides]).cast(I64).max(1_i64);
        }
        Resize::Between(min_size, max_size) => {
            (create_scalar(min_size) / shorter_side).min(create_scalar(max_size) / longer_side)
        }
        Resize::Percent(percent) => {
            (create_scalar(percent) / 100.0_f64).min(create_scalar(MAX_RESIZED_SIDE) / longer_side)
        }
    };
    let rounds_down = matches!((input.imgsz, input.imgsz_floor), (Resize::Between(..), SizeRounding::Floor));
    (sides * scale + if rounds_down { 0.0_f64 } else { 0.5 }).cast(I64).max(1_i64)
}

/// Resizes axis 0 of the 3-D u8 tensor `image` to `output_length` with an antialiased bilinear filter.
///
/// It has the fixed-point weights and the rounding of
/// [`RgbImage::resize_and_crop`](checkrail_engine::RgbImage::resize_and_crop). With ONNX's `Resize`, some pixels would
/// differ by 1, and NMS would then keep other boxes.
fn resize_first_axis<'a>(image: Value<'a>, output_length: Value<'a>) -> Value<'a> {
    let graph = image.graph;
    let input_length = image.dims(0_i64);
    let scale = input_length.cast(F64) / output_length.cast(F64);
    let radius = scale.max(1.0_f64);
    let centers = (output_length.range().cast(F64).unsqueeze([1]) + 0.5_f64) * scale;
    let taps = (centers - radius).apply("Floor", &[]).cast(I64) + ((radius * 2.0_f64).cast(I64) + 2_i64).range();
    let clamped_taps = taps.max(0_i64).min(input_length - 1_i64);
    let distances = (taps.cast(F64) - (centers - 0.5_f64)).apply("Abs", &[]);
    let weights = (radius - distances).max(0.0_f64) * clamped_taps.apply("Equal", &[&taps]).cast(F64);
    let weights = weights / weights.apply("ReduceSum", &[&[1_i64]]);
    // The fixed-point scale is the largest power of 2 with which every weight fits in 15 bits.
    let powers = graph.constant(F64, &[22], &Vec::from_iter((0..22).map(|exponent| 2_f64.powi(exponent))));
    let fit_mask = (powers * weights.apply("ReduceMax", &[])).apply("Less", &[&32_767.5_f64]).cast(F64);
    let fixed_scale = (powers * fit_mask).apply("ReduceMax", &[]);
    let weights = (weights * fixed_scale + 0.5_f64).cast(I32);
    let fixed_scale = fixed_scale.cast(I32);
    let tap_rows = image.apply("Flatten", &[]).gather(0, clamped_taps);
    // `MatMulInteger` takes 8-bit operands, so each weight is split into two bytes.
    let [high_sums, low_sums] = [weights / 256_i32, weights.apply("Mod", &[&256_i32])]
        .map(|weight_bytes| weight_bytes.cast(U8).unsqueeze([1]).apply("MatMulInteger", &[&tap_rows]));
    let shape = graph.concat([output_length.unsqueeze([0]), image.dims([1_i64, 2])], 0);
    ((high_sums * 256_i32 + low_sums + fixed_scale / 2_i32) / fixed_scale).min(255_i32).cast(U8).reshape(shape)
}

/// Maps `image` `[height, width, 3]` to f32 `[1, 3, resized height, resized width]`. The axes are resized in the
/// order of [`PreprocessConfig::render_tile`].
fn resize_and_normalize<'a>(image: Value<'a>, resized_size: Value<'a>, input: &PreprocessConfig) -> Value<'a> {
    let [width, height] = [0_i64, 1].map(|axis| resized_size.gather(0, axis));
    let channels_first = if input.resizes_width_first() {
        let rows = resize_first_axis(image.transpose([1, 0, 2]), width).transpose([1, 0, 2]);
        resize_first_axis(rows, height).transpose([2, 0, 1])
    } else {
        let columns = resize_first_axis(image, height).transpose([1, 2, 0]);
        resize_first_axis(columns, width).transpose([1, 2, 0])
    };
    let NormalizationConfig { mean, std } = input.normalization;
    let [mean, std] = [mean, std].map(|values| image.graph.constant(F32, &[3, 1, 1], &values));
    (channels_first.unsqueeze([0]).cast(F32) / 255.0_f32 - mean) / std
}

/// The ONNX form of [`upsample_argmax`](super::segmentation::upsample_argmax). It maps `logits` `[1, K, H, W]` to u8
/// labels `[height, width]`.
fn upsample_argmax<'a>(logits: Value<'a>, valid_fraction: Value<'a>, image_size: Value<'a>) -> Value<'a> {
    let steps = valid_fraction * logits.dims(SIZE_AXES).cast(F32) / image_size.cast(F32);
    let [x, y] = [0_i64, 1].map(|axis| image_size.gather(0, axis).range().cast(F32) * steps.gather(0, axis));
    let upsampled = sample_bilinear(logits, SamplingPoints { x: x.unsqueeze([0]), y: y.unsqueeze([1]) });
    upsampled.gather(0, 0_i64).apply_with_attributes("ArgMax", &[], vec![("keepdims", Int(0))]).cast(U8)
}

/// The ONNX form of [`MaskLogits::to_mask`](crate::structures::MaskLogits::to_mask). Returns u8 `[count, height, width]`.
fn paste_masks<'a>(OnnxMaskLogits { rects, values }: OnnxMaskLogits<'a>, image_size: Value<'a>) -> Value<'a> {
    // For each axis, `[count, pixels, cells]`. The weights of a pixel outside the rectangle are zero.
    let [column_weights, row_weights] = [0_i64, 1].map(|axis| {
        let [start, end] = [axis, axis + 2].map(|edge| rects.gather(1, [edge]));
        let cell_count = values.dims(2 - axis);
        let centers = image_size.gather(0, axis).range().cast(F32) + 0.5_f32;
        let is_inside = centers.apply("GreaterOrEqual", &[&start]).apply("And", &[&centers.apply("Less", &[&end])]);
        let positions = (centers - start) / ((end - start) / cell_count.cast(F32)) - 0.5_f32;
        let positions = positions.max(0.0_f32).min((cell_count - 1_i64).cast(F32)).unsqueeze([2]);
        let distances = (positions - cell_count.range().cast(F32)).apply("Abs", &[]);
        (distances * -1.0_f32 + 1.0_f32).max(0.0_f32) * is_inside.cast(F32).unsqueeze([2])
    });
    let logits = row_weights.apply("MatMul", &[&values]).apply("MatMul", &[&column_weights.transpose([0, 2, 1])]);
    logits.apply("Greater", &[&0.0_f32]).cast(U8)
}

/// Returns the content of the ONNX file.
pub fn export_onnx(
    model: &Model,
    params: &Params,
    input: &PreprocessConfig,
    classes: &[String],
    score_threshold: f32,
) -> Result<Vec<u8>> {
    if input.tile.is_some() && model.architecture.predicts_instance_masks() {
        let message = "this model splits an image into tiles, and merging masks across tiles cannot be exported";
        let hint = "add --tile none to run it on whole images, or --static for its boxes alone";
        return Err(Finding::error(Code::CannotExport, message).hint(hint));
    }
    let exact_size = if let Resize::Exact(size) = input.imgsz { Some(size) } else { None };
    let fixed_image_size = exact_size.map(|size| input.compute_input_size(size));
    if fixed_image_size.is_none() && model.architecture.family.requires_fixed_export_size() {
        let message =
            format!("this model can be exported only with an exact input size, and has `imgsz`={}", input.imgsz);
        let hint = "give a width and a height, such as --imgsz 512x384, or add --static";
        return Err(Finding::error(Code::CannotExport, message).hint(hint));
    }
    let graph = &Graph::default();
    let image = graph.input("image", U8, &["height", "width", "3"]);
    let image_size = image.dims([1_i64, 0]);
    let resized_size = compute_resized_size(input, image_size);
    let tile_size = input.tile.map_or(resized_size, |size| resized_size.min([size.width as i64, size.height as i64]));
    let InputPadding { size_divisibility, min_side } = model.architecture.get_input_padding();
    let divisor = size_divisibility as i64;
    let padded_size = ((tile_size + (divisor - 1)) / divisor * divisor).max(min_side as i64);
    // With Pad's input `axes`, ONNX Runtime fails on a graph that it has quantized.
    let pads =
        graph.concat([graph.constant(I64, &[6], &[0_i64; 6]), (padded_size - tile_size).gather(0, [1_i64, 0])], 0);
    let box_config = &model.architecture.box_config;
    let export_tile = |tile| {
        let images = Value::apply(tile, "Pad", &[&pads]);
        let mut context =
            ExportContext::new(params, images, tile_size.cast(F32), score_threshold, box_config.max_detections);
        context.fixed_image_size = fixed_image_size;
        model.export(&mut context)
    };
    let images = resize_and_normalize(image, resized_size, input);
    let outputs = if input.tile.is_some() {
        let tile_rects = compute_tile_rects(resized_size, tile_size, input.tile_overlap);
        let detect =
            |tile| export_tile(tile)?.detections.ok_or_else(|| Finding::internal("a tiled model returned no boxes"));
        OnnxOutputs {
            detections: Some(detect_in_tiles(images, tile_rects, box_config, detect)?),
            ..OnnxOutputs::default()
        }
    } else {
        export_tile(images)?
    };
    let resized_size = resized_size.cast(F32);
    if let Some(OnnxDetections { boxes, scores, classes }) = outputs.detections {
        let image_size = image_size.cast(F32);
        let boxes = clip_boxes(boxes * repeat_xy(image_size / resized_size), image_size);
        graph.output("boxes", F32, &["count", "4"], boxes);
        graph.output("scores", F32, &["count"], scores);
        graph.output("labels", I64, &["count"], classes);
    }
    if let Some(logits) = outputs.mask_logits {
        let rects = logits.rects * repeat_xy(image_size.cast(F32) / resized_size);
        graph.output(
            "masks",
            U8,
            &["count", "height", "width"],
            paste_masks(OnnxMaskLogits { rects, ..logits }, image_size),
        );
    }
    if let Some(logits) = outputs.segmentation_logits {
        let mask = upsample_argmax(logits, resized_size / padded_size.cast(F32), image_size);
        graph.output("mask", U8, &["height", "width"], mask);
    }
    Ok(graph.encode(&[("names", serde_json::json!(classes).to_string())]))
}
