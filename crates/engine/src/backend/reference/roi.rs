//! RoI features, as a weighted sum over every location of the feature map.

use super::values::{apply_epilogue, list_indices, to_f64, to_tensor, zeros};
use crate::error::check_shape;
use crate::{DType, Epilogue, Result, RoiBatch, RoiMethod, Shape, Tensor};

/// One axis of an RoI: its extent and its number of bins, on a feature map of `length` positions.
struct RoiAxis {
    start: f64,
    end: f64,
    bin_count: usize,
    length: usize,
}

impl RoiAxis {
    /// The weight of `position` in `bin`: a triangle kernel around each of the bin's sample points.
    fn compute_weight(&self, method: RoiMethod, bin: usize, position: usize) -> f64 {
        let Self { start, end, .. } = *self;
        let bin = bin as f64;
        let bin_count = self.bin_count as f64;
        let last = self.length as f64 - 1.0;
        let triangle = |point: f64| (1.0 - (point.min(last).max(0.0) - position as f64).abs()).max(0.0);
        match method {
            RoiMethod::IntegerPatch => f64::from(position as f64 == start + bin),
            RoiMethod::RoiAlign => [0.25, 0.75]
                .map(|fraction| start + (bin + fraction) * (end - start).max(1.0) / bin_count)
                .into_iter()
                .filter(|point| (-1.0..=self.length as f64).contains(point))
                .map(|point| triangle(point) / 2.0)
                .sum(),
            RoiMethod::CropAndResize => {
                let point = start + (end - start) * if bin_count > 1.0 { bin / (bin_count - 1.0) } else { 0.5 };
                if (-1e-4..=last + 1e-4).contains(&point) { triangle(point) } else { 0.0 }
            }
            RoiMethod::ResizeBilinearLegacy => {
                triangle((start + bin * (end - start) / bin_count).min(end - 1.0).max(start))
            }
        }
    }
}

/// Calls `visit(output_index, level, input_index, weight)` for each input element that `batch` reads.
fn visit_samples(batch: &RoiBatch, map_shapes: &[Shape], mut visit: impl FnMut(usize, usize, usize, f64)) {
    let bins = list_indices([batch.rois.len(), batch.output_size.height, batch.output_size.width, 1]);
    for (bin, [roi_index, bin_y, bin_x, _]) in bins.enumerate() {
        let roi = batch.rois[roi_index];
        let [_, height, width, channels] = map_shapes[roi.level];
        let [x1, y1, x2, y2] = <[f32; 4]>::from(roi.rect).map(f64::from);
        let y_axis = RoiAxis { start: y1, end: y2, bin_count: batch.output_size.height, length: height };
        let x_axis = RoiAxis { start: x1, end: x2, bin_count: batch.output_size.width, length: width };
        for location in 0..height * width {
            let weight = y_axis.compute_weight(batch.method, bin_y, location / width)
                * x_axis.compute_weight(batch.method, bin_x, location % width);
            for channel in (0..channels).filter(|_| weight != 0.0) {
                let input_index = (roi.image * height * width + location) * channels + channel;
                visit(bin * channels + channel, roi.level, input_index, weight);
            }
        }
    }
}

pub fn roi_extract(feature_maps: &[&Tensor], batch: &RoiBatch) -> Result<Tensor> {
    let map_shapes: Vec<Shape> = feature_maps.iter().map(|map| map.shape()).collect();
    let values = feature_maps.iter().map(|map| to_f64(map)).collect::<Result<Vec<_>>>()?;
    let shape = batch.output_shape(&map_shapes)?;
    let mut sums = zeros(shape);
    visit_samples(batch, &map_shapes, |output, level, input, weight| sums[output] += weight * values[level][input]);
    to_tensor(shape, DType::F32, &sums)
}

pub fn roi_extract_backward(
    grad: &Tensor,
    batch: &RoiBatch,
    map_shapes: &[Shape],
    level: usize,
    epilogue: Epilogue,
) -> Result<Tensor> {
    check_shape("RoI gradient", batch.output_shape(map_shapes)?, grad.shape())?;
    let grads = to_f64(grad)?;
    let mut sums = zeros(map_shapes[level]);
    visit_samples(batch, map_shapes, |output, sample_level, input, weight| {
        if sample_level == level {
            sums[input] += weight * grads[output];
        }
    });
    apply_epilogue(map_shapes[level], sums, epilogue)
}
