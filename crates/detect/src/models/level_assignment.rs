//! The level of a feature pyramid that each RoI is extracted from (Lin et al. 2017, equation 1).

use checkrail_engine::Rect;
use checkrail_onnx::Attribute::{Int, Text};
use checkrail_onnx::{ElementType, Value};

use super::export::split_column_pairs;

#[derive(Clone, Copy)]
pub struct LevelAssignment {
    /// RoIs from this size to twice this size are extracted from level 4.
    pub canonical_box_size: f32,
    pub min_level: usize,
    /// At least 1.
    pub level_count: usize,
}

impl LevelAssignment {
    /// Returns the index of the feature map for `rect`, counted from `min_level`.
    pub fn select_index(self, rect: &Rect) -> usize {
        let level = (4.0 + (rect.area().sqrt() / self.canonical_box_size).log2() + 1e-6) as usize;
        level.saturating_sub(self.min_level).min(self.level_count - 1)
    }

    /// Returns the area from which an RoI is extracted from the feature map `index`, or from a later one.
    pub fn compute_min_area(self, index: usize) -> f32 {
        (self.canonical_box_size * ((self.min_level + index) as f32 - 4.0 - 1e-6).exp2()).powi(2)
    }

    /// The ONNX form of [`select_index`](Self::select_index). Returns the rows of `boxes` `[R, 4]` for each feature map.
    pub fn export_row_groups<'a>(self, boxes: Value<'a>) -> Vec<Value<'a>> {
        let [top_left, bottom_right] = split_column_pairs(boxes);
        let areas =
            (bottom_right - top_left).apply_with_attributes("ReduceProd", &[&[1_i64]], vec![("keepdims", Int(0))]);
        let relative_sizes = areas.apply("Sqrt", &[]) / self.canonical_box_size;
        let levels = relative_sizes.apply("Log", &[]) / std::f32::consts::LN_2 + 4.0_f32 + 1e-6_f32;
        let indices =
            (levels.cast(ElementType::I64) - self.min_level as i64).max(0_i64).min(self.level_count as i64 - 1);
        let select_rows = |index: i64| {
            let [rows] = indices.apply("Equal", &[&index]).non_zero();
            rows
        };
        (0..self.level_count as i64).map(select_rows).collect()
    }
}

/// Returns the features `[R, C, side, side]` of `rois` `[R, 4]`, which are in locations of `feature_map`.
pub fn export_roi_align<'a>(feature_map: Value<'a>, rois: Value<'a>, side: usize) -> Value<'a> {
    let attributes = vec![
        ("output_height", Int(side as i64)),
        ("output_width", Int(side as i64)),
        ("sampling_ratio", Int(2)),
        ("coordinate_transformation_mode", Text("output_half_pixel")),
    ];
    let batch_indices = rois.graph.constant(ElementType::I64, &[], &[0_i64]).apply("Expand", &[&rois.dims([0_i64])]);
    feature_map.apply_with_attributes("RoiAlign", &[&rois, &batch_indices], attributes)
}
