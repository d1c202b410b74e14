//! Matching one image's predicted masks to its ground truth, by COCO's rules.

use checkrail_engine::Rect;

use super::matching::{CocoMatcher, CocoOutcomes, MatchOutcome, Overlap, rank_detections};
use crate::data::Sample;
use crate::structures::{Instance, InstanceMask, RectIndex};

#[derive(Clone, Copy, Debug)]
pub struct MatchedMask {
    pub class: usize,
    pub score: f32,
    pub outcomes: CocoOutcomes,
}

struct TargetMask {
    mask: InstanceMask,
    pixel_count: u64,
    /// `None` for a region that applies to every class.
    class: Option<usize>,
    is_crowd: bool,
}

impl TargetMask {
    fn new(mask: InstanceMask, class: Option<usize>, is_crowd: bool) -> Self {
        Self { pixel_count: mask.count_pixels(), mask, class, is_crowd }
    }
}

/// Returns the outcomes of the masks of `detections`, of which `max_detections` count for each class. An object without
/// a mask is a crowd that fills its box, so finding it is neither right nor wrong.
pub fn match_masks(sample: &Sample, detections: &[Instance], max_detections: usize) -> Vec<MatchedMask> {
    let objects = sample.objects.iter().map(|object| match &object.segmentation {
        Some(segmentation) => TargetMask::new(segmentation.to_mask(sample.size), Some(object.class), object.is_ignored),
        None => TargetMask::new(InstanceMask::from_rect(object.rect), Some(object.class), true),
    });
    let fill_region = |rect: &Rect| InstanceMask::from_rect(rect.clip_to_image(sample.size.to_f32()));
    let regions = sample.ignored_regions.iter().map(|rect| TargetMask::new(fill_region(rect), None, true));
    let targets = Vec::from_iter(objects.chain(regions));
    let target_index = RectIndex::new(targets.iter().map(|target| target.mask.compute_bounds().unwrap_or_default()));
    let mut matcher = CocoMatcher::new(targets.len());
    let match_mask = |Instance { class, score, mask, .. }: &Instance| {
        let mask = mask.as_ref()?;
        let pixel_count = mask.count_pixels();
        let mut candidates =
            Vec::from_iter(mask.compute_bounds().iter().flat_map(|bounds| target_index.find_intersecting(bounds)));
        candidates.retain(|&index| targets[index].class.is_none_or(|target_class| target_class == *class));
        candidates.sort_unstable();
        let overlaps = candidates.into_iter().map(|index| {
            let target = &targets[index];
            let intersection = mask.count_common_pixels(&target.mask);
            let divisor = if target.is_crowd { pixel_count } else { pixel_count + target.pixel_count - intersection };
            Overlap {
                index,
                iou: intersection as f64 / divisor as f64,
                is_crowd: target.is_crowd,
                is_ignored: target.is_crowd,
            }
        });
        Some(MatchedMask {
            class: *class,
            score: *score,
            outcomes: matcher.match_overlaps(&Vec::from_iter(overlaps), 0.0, MatchOutcome::FalsePositive),
        })
    };
    let counted =
        rank_detections(detections).filter(|&(_, rank)| rank < max_detections).map(|(detection, _)| detection);
    counted.filter_map(match_mask).collect()
}
