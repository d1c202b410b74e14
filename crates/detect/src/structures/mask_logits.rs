//! A model's prediction of one object's mask, on a coarse grid.

use checkrail_engine::{Rect, Size};

use super::InstanceMask;
use super::instance_mask::list_covered_pixels;

pub struct MaskLogits {
    /// The region that the cells of the grid divide evenly.
    pub rect: Rect,
    /// The number of cells, at least 1x1.
    pub size: Size,
    /// Row-major.
    pub values: Vec<f32>,
}

impl MaskLogits {
    /// Returns the pixels inside `self.rect` and `region` at whose centers the bilinearly interpolated logit is
    /// positive. Along a column the logit is piecewise linear, so only its zeros are computed, and the time does not
    /// depend on the height.
    pub fn to_mask(&self, region: Rect) -> InstanceMask {
        let Self { rect, size, ref values } = *self;
        let cell_size = rect.size().zip_with(size, |side, cell_count| side / cell_count as f32);
        let rows = list_covered_pixels(rect.y1.max(region.y1), rect.y2.min(region.y2));
        let mut transitions = Vec::new();
        for x in list_covered_pixels(rect.x1.max(region.x1), rect.x2.min(region.x2)).filter(|_| !rows.is_empty()) {
            let position = ((x as f32 + 0.5 - rect.x1) / cell_size.width - 0.5).max(0.0).min((size.width - 1) as f32);
            let left = position as usize;
            let right = (left + 1).min(size.width - 1);
            let mut previous_logit = 0.0;
            for (row, logits) in values.chunks(size.width).enumerate() {
                let logit = logits[left] + position.fract() * (logits[right] - logits[left]);
                if (logit > 0.0) != (previous_logit > 0.0) {
                    let zero =
                        rect.y1 + cell_size.height * (row as f32 - 0.5 + previous_logit / (previous_logit - logit));
                    let y =
                        if row == 0 { rows.start } else { ((zero - 0.5).ceil() as u32).clamp(rows.start, rows.end) };
                    transitions.push([x, y]);
                }
                previous_logit = logit;
            }
            transitions.extend((previous_logit > 0.0).then_some([x, rows.end]));
        }
        InstanceMask::from_transitions(transitions)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plane_of_logits_gives_its_half_plane_inside_the_region() {
        let compute_logit = |[x, y]: [f32; 2]| 1.7 * x - y - 20.13;
        let cell_centers = (0..20).map(|index| [15.0 + 10.0 * (index % 5) as f32, 12.5 + 15.0 * (index / 5) as f32]);
        let values = cell_centers.map(compute_logit).collect();
        let logits = MaskLogits { rect: Rect::new(10.0, 5.0, 60.0, 65.0), size: Size::new(5, 4), values };
        let region = Rect::new(15.0, 13.0, 55.0, 57.0);
        let expected = InstanceMask::from_predicate(region, |point| compute_logit(point) > 0.0);
        assert!(!expected.is_empty());
        assert_eq!(logits.to_mask(region), expected);

        let saturated = MaskLogits { values: vec![1.0; 20], ..logits };
        assert_eq!(saturated.to_mask(Rect::new(0.0, 0.0, 99.0, 99.0)), InstanceMask::from_rect(saturated.rect));
    }
}
