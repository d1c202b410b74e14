//! Matching one image's detections to its ground truth, by the rules of COCO and of Pascal VOC. No IoU matrix is
//! stored.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use checkrail_engine::Rect;

use crate::data::Sample;
use crate::structures::{Annotation, Instance, RectIndex};

/// COCO's IoU thresholds are 0.5, 0.55, ..., 0.95.
pub const IOU_THRESHOLD_COUNT: usize = 10;
/// COCO's ranges of areas in square pixels: all, small, medium and large.
pub const AREA_RANGES: [RangeInclusive<f64>; 4] =
    [0.0..=f64::INFINITY, 0.0..=1024.0, 1024.0..=9216.0, 9216.0..=f64::INFINITY];
const VOC_IOU_THRESHOLD: f32 = 0.5;
/// The fraction of a detection that an ignored region must cover, for metrics with a single IoU threshold.
const MIN_COVERAGE: f64 = 0.5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MatchOutcome {
    TruePositive,
    FalsePositive,
    Ignored,
}

/// One outcome for each IoU threshold.
pub type CocoOutcomes = [MatchOutcome; IOU_THRESHOLD_COUNT];

#[derive(Clone, Copy, Debug)]
pub struct MatchedDetection {
    pub class: usize,
    pub score: f32,
    /// For each of [`AREA_RANGES`].
    pub coco_outcomes: [CocoOutcomes; AREA_RANGES.len()],
    pub voc_outcome: MatchOutcome,
}

/// A box in COCO's `xywh` format. Computing in this format gives IoUs that are bit-identical to pycocotools'.
struct CocoBox {
    x: f64,
    y: f64,
    width: f64,
    height: f64,
}

impl CocoBox {
    fn new(rect: &Rect) -> Self {
        Self { x: rect.x1.into(), y: rect.y1.into(), width: rect.width().into(), height: rect.height().into() }
    }

    /// Against a crowd, the intersection is divided by this box's area instead of by the union.
    fn compute_iou(&self, other: &Self, is_crowd: bool) -> f64 {
        let width = (self.x + self.width).min(other.x + other.width) - self.x.max(other.x);
        let height = (self.y + self.height).min(other.y + other.height) - self.y.max(other.y);
        if width <= 0.0 || height <= 0.0 {
            return 0.0;
        }
        let intersection = width * height;
        let area = self.width * self.height;
        intersection / if is_crowd { area } else { area + other.width * other.height - intersection }
    }
}

/// Returns the value that NumPy's `linspace(0.5, 0.95, 10)` has at `index`.
fn get_iou_threshold(index: usize) -> f64 {
    index as f64 * ((0.95 - 0.5) / (IOU_THRESHOLD_COUNT - 1) as f64) + 0.5
}

/// An image's objects and ignored regions, each with a spatial index.
pub struct GroundTruth<'a> {
    sample: &'a Sample,
    pub objects: RectIndex,
    ignored_regions: RectIndex,
}

impl<'a> GroundTruth<'a> {
    pub fn new(sample: &'a Sample) -> Self {
        let objects = RectIndex::new(sample.objects.iter().map(|object| object.rect));
        Self { sample, objects, ignored_regions: RectIndex::new(sample.ignored_regions.iter().copied()) }
    }

    /// Returns the largest fraction of `rect` that one ignored region covers. Below 0.5 it is only a lower bound.
    fn compute_region_coverage(&self, rect: &Rect) -> f64 {
        let regions = self.ignored_regions.find_half_covering(rect).into_iter();
        let regions = regions.map(|index| CocoBox::new(&self.sample.ignored_regions[index]));
        regions.map(|region| CocoBox::new(rect).compute_iou(&region, true)).fold(0.0, f64::max)
    }

    pub fn is_in_ignored_region(&self, rect: &Rect) -> bool {
        self.compute_region_coverage(rect) >= MIN_COVERAGE
    }
}

/// An object that a detection may match.
#[derive(Clone, Copy)]
pub struct Overlap {
    pub index: usize,
    pub iou: f64,
    /// A crowd can match many detections.
    pub is_crowd: bool,
    /// A crowd, or an object outside the scored range of areas.
    pub is_ignored: bool,
}

/// COCO's greedy matching. It must receive an image's detections in descending order of score.
pub struct CocoMatcher {
    /// For each object and IoU threshold.
    is_matched: Vec<[bool; IOU_THRESHOLD_COUNT]>,
}

impl CocoMatcher {
    pub fn new(object_count: usize) -> Self {
        Self { is_matched: vec![[false; IOU_THRESHOLD_COUNT]; object_count] }
    }

    /// Matches a detection to the unmatched object with the highest IoU, preferring those that are not ignored. The
    /// detection is ignored if its match is, or if `region_coverage` reaches the threshold. Without either, it has the
    /// outcome `unmatched`. `overlaps` are in ascending order of index.
    pub fn match_overlaps(
        &mut self,
        overlaps: &[Overlap],
        region_coverage: f64,
        unmatched: MatchOutcome,
    ) -> CocoOutcomes {
        std::array::from_fn(|threshold_index| {
            let threshold = get_iou_threshold(threshold_index);
            let eligible = overlaps.iter().filter(|overlap| {
                overlap.iou >= threshold && (overlap.is_crowd || !self.is_matched[overlap.index][threshold_index])
            });
            // As in pycocotools, a tie goes to the last object.
            match eligible.max_by_key(|overlap| (!overlap.is_ignored, overlap.iou.to_bits())) {
                Some(overlap) => {
                    self.is_matched[overlap.index][threshold_index] = true;
                    if overlap.is_ignored { MatchOutcome::Ignored } else { MatchOutcome::TruePositive }
                }
                None if region_coverage >= threshold => MatchOutcome::Ignored,
                None => unmatched,
            }
        })
    }
}

/// Lists `detections` in descending order of score, each with its rank in its class, counted from 0.
pub fn rank_detections(detections: &[Instance]) -> impl Iterator<Item = (&Instance, usize)> {
    let mut sorted: Vec<&Instance> = detections.iter().collect();
    sorted.sort_by(|first, second| second.score.total_cmp(&first.score));
    let mut class_counts = HashMap::<usize, usize>::new();
    sorted.into_iter().map(move |detection| {
        (detection, *class_counts.entry(detection.class).and_modify(|rank| *rank += 1).or_default())
    })
}

/// It must receive an image's detections in descending order of score.
struct Matcher<'a> {
    ground_truth: GroundTruth<'a>,
    object_areas: &'a [f64],
    /// For each of [`AREA_RANGES`].
    coco_matchers: [CocoMatcher; AREA_RANGES.len()],
    is_voc_matched: Vec<bool>,
}

impl Matcher<'_> {
    fn match_coco(&mut self, rect: &Rect, candidates: &[usize]) -> [CocoOutcomes; AREA_RANGES.len()] {
        let detection_box = CocoBox::new(rect);
        let mut overlaps = Vec::from_iter(candidates.iter().map(|&index| {
            let Annotation { rect, is_ignored, .. } = self.ground_truth.sample.objects[index];
            Overlap {
                index,
                iou: detection_box.compute_iou(&CocoBox::new(&rect), is_ignored),
                is_crowd: is_ignored,
                is_ignored,
            }
        }));
        let region_coverage = self.ground_truth.compute_region_coverage(rect);
        std::array::from_fn(|range_index| {
            let range = &AREA_RANGES[range_index];
            for overlap in &mut overlaps {
                overlap.is_ignored = overlap.is_crowd || !range.contains(&self.object_areas[overlap.index]);
            }
            let is_in_range = range.contains(&(detection_box.width * detection_box.height));
            let unmatched = if is_in_range { MatchOutcome::FalsePositive } else { MatchOutcome::Ignored };
            self.coco_matchers[range_index].match_overlaps(&overlaps, region_coverage, unmatched)
        })
    }

    /// Compares `rect` only with the object among `candidates` with the highest IoU, even if that is already matched.
    fn match_voc(&mut self, rect: &Rect, candidates: &[usize]) -> MatchOutcome {
        let objects = &self.ground_truth.sample.objects;
        let ious = candidates.iter().rev().map(|&index| (index, objects[index].rect.iou(rect)));
        match ious.max_by(|first, second| first.1.total_cmp(&second.1)).filter(|&(_, iou)| iou > VOC_IOU_THRESHOLD) {
            Some((index, _)) if objects[index].is_ignored => MatchOutcome::Ignored,
            Some((index, _)) if !self.is_voc_matched[index] => {
                self.is_voc_matched[index] = true;
                MatchOutcome::TruePositive
            }
            _ if self.ground_truth.is_in_ignored_region(rect) => MatchOutcome::Ignored,
            _ => MatchOutcome::FalsePositive,
        }
    }
}

/// Returns the area of each object in `sample`. As in COCO, it is that of the mask if there is one.
pub fn compute_object_areas(sample: &Sample) -> Vec<f64> {
    let compute_area = |object: &Annotation| match &object.segmentation {
        Some(segmentation) => segmentation.to_mask(sample.size).count_pixels() as f64,
        None => f64::from(object.rect.width()) * f64::from(object.rect.height()),
    };
    sample.objects.iter().map(compute_area).collect()
}

/// Returns the outcomes of `detections` in descending order of score. An ignored object is a crowd for COCO and
/// difficult for VOC, and an ignored region is a crowd of every class. COCO counts `max_detections` of each class.
pub fn match_detections(
    sample: &Sample,
    object_areas: &[f64],
    detections: &[Instance],
    max_detections: usize,
) -> Vec<MatchedDetection> {
    let mut matcher = Matcher {
        ground_truth: GroundTruth::new(sample),
        object_areas,
        coco_matchers: AREA_RANGES.map(|_| CocoMatcher::new(sample.objects.len())),
        is_voc_matched: vec![false; sample.objects.len()],
    };
    let match_detection = |(&Instance { rect, class, score, .. }, rank): (&Instance, usize)| {
        let mut candidates = matcher.ground_truth.objects.find_half_covering(&rect);
        candidates.retain(|&index| sample.objects[index].class == class);
        let coco_outcomes = if rank < max_detections {
            matcher.match_coco(&rect, &candidates)
        } else {
            [[MatchOutcome::Ignored; IOU_THRESHOLD_COUNT]; AREA_RANGES.len()]
        };
        MatchedDetection { class, score, coco_outcomes, voc_outcome: matcher.match_voc(&rect, &candidates) }
    };
    rank_detections(detections).map(match_detection).collect()
}
