//! Fixed-size features of regions of interest (RoIs), from one or more feature maps.

use crate::error::{check_index, check_shape};
use crate::{Rect, Result, Shape, Size, Tape, Var};

#[derive(Clone, Copy, Debug)]
pub struct Roi {
    /// The index of the feature map.
    pub level: usize,
    /// The index in the batch.
    pub image: usize,
    /// In the coordinates of that feature map.
    pub rect: Rect,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RoiMethod {
    /// RoIAlign (He et al. 2017), as torchvision's with `sampling_ratio=2` and `aligned=False`.
    RoiAlign,
    /// The locations from the rectangle's top left corner on, without interpolation. Those outside the map are zero.
    IntegerPatch,
    /// TensorFlow's `crop_and_resize`: bilinear, with the first and last bin on the rectangle's corners. Points outside
    /// the map are zero.
    CropAndResize,
    /// TensorFlow 1's bilinear resizing of the locations inside the rectangle, which has no half-pixel offset.
    ResizeBilinearLegacy,
}

#[derive(Clone, Debug)]
pub struct RoiBatch {
    pub rois: Vec<Roi>,
    /// The number of bins along each axis.
    pub output_size: Size,
    pub method: RoiMethod,
}

/// The positions that one bin reads along one axis, with their interpolation weights.
#[derive(Clone, Copy, Default)]
pub(crate) struct Taps {
    entries: [(usize, f32); 4],
    count: usize,
}

impl Taps {
    fn add(&mut self, position: usize, weight: f32) {
        if let Some(entry) = self.entries[..self.count].iter_mut().find(|entry| entry.0 == position) {
            entry.1 += weight;
        } else if weight != 0.0 {
            self.entries[self.count] = (position, weight);
            self.count += 1;
        }
    }

    /// Returns `(position, weight)` pairs.
    #[inline(always)]
    pub fn entries(&self) -> &[(usize, f32)] {
        &self.entries[..self.count]
    }
}

impl RoiBatch {
    /// Checks the RoIs against feature maps of `map_shapes`, and returns `[roi_count, height, width, C]`.
    pub(crate) fn output_shape(&self, map_shapes: &[Shape]) -> Result<Shape> {
        check_index("RoI feature map", 0, map_shapes.len())?;
        let channels = map_shapes[0][3];
        for &shape @ [batch_size, height, width, _] in map_shapes {
            check_shape("RoI feature map", [batch_size, height, width, channels], shape)?;
        }
        for roi in &self.rois {
            check_index("RoI level", roi.level, map_shapes.len())?;
            check_index("RoI image", roi.image, map_shapes[roi.level][0])?;
        }
        Ok([self.rois.len(), self.output_size.height, self.output_size.width, channels])
    }

    /// Returns `[y_taps, x_taps]`. Every method is separable: bin `(y, x)` uses the product of `y_taps[y]` and `x_taps[x]`.
    pub(crate) fn compute_taps(&self, roi: &Roi, [_, height, width, _]: Shape) -> [Vec<Taps>; 2] {
        let Rect { x1, y1, x2, y2 } = roi.rect;
        let compute_axis = |bin_count: usize, start: f32, end: f32, length: usize| {
            (0..bin_count).map(|bin| self.compute_bin_taps(bin as f32, bin_count as f32, start, end, length)).collect()
        };
        [compute_axis(self.output_size.height, y1, y2, height), compute_axis(self.output_size.width, x1, x2, width)]
    }

    /// The taps of bin `bin` of an RoI from `start` to `end`, on an axis of `length` positions.
    fn compute_bin_taps(&self, bin: f32, bin_count: f32, start: f32, end: f32, length: usize) -> Taps {
        let last = length as f32 - 1.0;
        let mut taps = Taps::default();
        let mut add_sample = |point: f32, weight: f32| {
            if length > 0 {
                let point = point.max(0.0).min(last);
                taps.add(point as usize, weight * (1.0 - point.fract()));
                taps.add(point as usize + 1, weight * point.fract());
            }
        };
        match self.method {
            RoiMethod::IntegerPatch if (0.0..=last).contains(&(start + bin)) => add_sample((start + bin).floor(), 1.0),
            RoiMethod::IntegerPatch => {}
            RoiMethod::RoiAlign => {
                let bin_size = (end - start).max(1.0) / bin_count;
                for point in [0.25, 0.75].map(|fraction| start + bin * bin_size + fraction * bin_size) {
                    if (-1.0..=length as f32).contains(&point) {
                        add_sample(point, 0.5);
                    }
                }
            }
            RoiMethod::CropAndResize => {
                let point = start + (end - start) * if bin_count > 1.0 { bin / (bin_count - 1.0) } else { 0.5 };
                // A box that was clipped to the image must not lose its last bin to rounding.
                if (-1e-4..=last + 1e-4).contains(&point) {
                    add_sample(point, 1.0);
                }
            }
            RoiMethod::ResizeBilinearLegacy => {
                add_sample((start + bin * (end - start) / bin_count).min(end - 1.0).max(start), 1.0);
            }
        }
        taps
    }
}

impl Tape<'_> {
    /// Extracts `[roi_count, height, width, C]` from `feature_maps`, each `[N, H, W, C]`. The rectangles get no
    /// gradient. They are host values, so this has no ONNX node.
    pub fn roi_extract(&mut self, feature_maps: &[Var], batch: RoiBatch) -> Result<Var> {
        let feature_maps =
            feature_maps.iter().map(|map| self.cast_to_activation_dtype(map)).collect::<Result<Vec<_>>>()?;
        let output = self.backend.roi_extract(&feature_maps.iter().map(Var::tensor).collect::<Vec<_>>(), &batch)?;
        let edges: Vec<_> = feature_maps.iter().map(Var::grad_edge).collect();
        Ok(self.record(&Vec::from_iter(&feature_maps), output, move |context, grad| {
            let backend = context.backend;
            let shapes: Vec<Shape> = edges.iter().map(|edge| edge.shape).collect();
            edges.iter().enumerate().try_for_each(|(level, edge)| {
                context.accumulate_grad_fused(edge, |epilogue| {
                    backend.roi_extract_backward(&grad, &batch, &shapes, level, epilogue)
                })
            })
        }))
    }
}
