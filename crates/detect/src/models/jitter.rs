//! Random perturbation of a ground-truth box, which imitates a detector's errors.

use std::ops::Range;

use checkrail_engine::{Rect, Rng};
use rand::RngExt;

/// Moves each edge of `gt_box` by up to a fraction of its size. That fraction is drawn from `amplitudes`.
pub fn jitter_box(gt_box: &Rect, amplitudes: Range<f32>, rng: &mut Rng) -> Rect {
    let sides = [gt_box.width(), gt_box.height()];
    let amplitude = rng.random_range(amplitudes);
    let edges = <[f32; 4]>::from(*gt_box);
    std::array::from_fn(|edge| edges[edge] + sides[edge % 2] * amplitude * rng.random_range(-1.0..1.0)).into()
}
