//! The RoIs that train the mask head, and their targets.

use std::collections::HashMap;

use checkrail_engine::{Rect, Rng, Size};
use rand::RngExt;

use crate::models::SampledRoi;
use crate::models::jitter::jitter_box;
use crate::structures::{InstanceMask, Targets};

/// The range of the largest shift of a box's edge, as a fraction of its size. A trained detector's boxes are this close.
const JITTER_AMPLITUDES: std::ops::Range<f32> = 0.02..0.2;
/// Further copies of an object teach little.
pub const MAX_ROIS_PER_OBJECT: usize = 2;

/// Returns up to `max_count` jittered boxes of the objects that have a mask. Each class is equally likely to be chosen,
/// since mask AP is a mean over classes.
pub fn sample_jittered_rois(targets: &Targets, image_size: Size, max_count: usize, rng: &mut Rng) -> Vec<SampledRoi> {
    let objects = targets.instances.iter().enumerate().filter(|(_, instance)| instance.mask.is_some());
    let mut class_counts = HashMap::<usize, f32>::new();
    objects.clone().for_each(|(_, instance)| *class_counts.entry(instance.class).or_default() += 1.0);
    // Sorting by these keys samples without replacement (Efraimidis and Spirakis 2006).
    let mut keyed_indices = Vec::from_iter(
        objects.map(|(index, instance)| (-rng.random::<f32>().ln() * class_counts[&instance.class], index)),
    );
    keyed_indices.sort_by(|first, second| first.0.total_cmp(&second.0));
    let indices = keyed_indices.iter().cycle().take(max_count.min(MAX_ROIS_PER_OBJECT * keyed_indices.len()));
    let create_roi = |&(_, index): &(f32, usize)| SampledRoi {
        rect: jitter_box(&targets.instances[index].rect, JITTER_AMPLITUDES, rng).clip_to_image(image_size.to_f32()),
        target_index: Some(index),
    };
    indices.map(create_roi).collect()
}

/// The weight of one pixel in one bin, along one axis.
struct Tap {
    bin: usize,
    pixel: u32,
    weight: f32,
}

/// Lists the taps of RoIAlign with about one sample for each pixel, from `start` to `end` on an axis of `length` pixels.
fn list_taps(start: f32, end: f32, bin_count: usize, length: usize) -> Vec<Tap> {
    let bin_size = (end - start) / bin_count as f32;
    let sample_count = bin_size.ceil().max(1.0);
    let last_pixel = length.saturating_sub(1) as u32;
    let mut taps = Vec::new();
    for bin in 0..bin_count {
        let points = (0..sample_count as usize)
            .map(|sample| start + bin as f32 * bin_size + (sample as f32 + 0.5) * bin_size / sample_count);
        for point in points.filter(|point| (-1.0..=length as f32).contains(point)) {
            let point = point.clamp(0.0, last_pixel as f32);
            taps.push(Tap { bin, pixel: point as u32, weight: (1.0 - point.fract()) / sample_count });
            taps.push(Tap { bin, pixel: last_pixel.min(point as u32 + 1), weight: point.fract() / sample_count });
        }
    }
    taps
}

fn compute_pixel_range(taps: &[Tap]) -> std::ops::Range<u32> {
    let pixels = taps.iter().map(|tap| tap.pixel);
    pixels.clone().min().unwrap_or(0)..pixels.max().map_or(0, |pixel| pixel + 1)
}

/// Writes to `output` `[side, side]` what torchvision's `roi_align` gives for `rect` of `mask`. The time follows the
/// box's width and height, and not its area.
pub fn crop_mask(mask: &InstanceMask, rect: Rect, image_size: Size, is_aligned: bool, output: &mut [f32]) {
    let side = output.len().isqrt();
    let rect = match is_aligned {
        true => rect.translate([-0.5; 2]),
        false => Rect { x2: rect.x2.max(rect.x1 + 1.0), y2: rect.y2.max(rect.y1 + 1.0), ..rect },
    };
    let row_taps = list_taps(rect.y1, rect.y2, side, image_size.height);
    let column_taps = list_taps(rect.x1, rect.x2, side, image_size.width);
    let [rows, columns] = [&row_taps, &column_taps].map(|taps| compute_pixel_range(taps));

    // For each row boundary and each bin, the sum of the weights of the rows above it.
    let mut cumulative_weights = vec![0.0; (rows.len() + 1) * side];
    for tap in &row_taps {
        cumulative_weights[(tap.pixel - rows.start + 1) as usize * side + tap.bin] += tap.weight;
    }
    (side..cumulative_weights.len()).for_each(|index| cumulative_weights[index] += cumulative_weights[index - side]);

    let mut column_sums = vec![0.0; columns.len() * side];
    for run in mask.get_column_runs(columns.clone()) {
        let [top, bottom] = [run.y1, run.y2]
            .map(|y| &cumulative_weights[(y.clamp(rows.start, rows.end) - rows.start) as usize * side..][..side]);
        let sums = &mut column_sums[(run.x - columns.start) as usize * side..][..side];
        sums.iter_mut().zip(top.iter().zip(bottom)).for_each(|(sum, (top, bottom))| *sum += bottom - top);
    }
    output.fill(0.0);
    for tap in column_taps {
        let sums = &column_sums[(tap.pixel - columns.start) as usize * side..][..side];
        output[tap.bin..].iter_mut().step_by(side).zip(sums).for_each(|(value, sum)| *value += tap.weight * sum);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_aligned_target_is_the_covered_fraction_of_each_bin() {
        let mask = InstanceMask::from_rect(Rect::new(0.0, 0.0, 15.0, 30.0));
        let mut target = [0.0; 4];
        crop_mask(&mask, Rect::new(10.0, 10.0, 30.0, 50.0), Size::square(64), true, &mut target);
        for (actual, expected) in target.into_iter().zip([0.5, 0.0, 0.0, 0.0]) {
            assert!((actual - expected).abs() < 1e-5, "{target:?}");
        }
    }
}
