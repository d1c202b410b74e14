//! The detection metrics: COCO and Pascal VOC average precision (AP), and the IoU of semantic masks.

use std::collections::BTreeMap;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::data::Sample;
use crate::evaluation::mask_iou::IouAccumulator;
use crate::evaluation::mask_matching::MatchedMask;
use crate::evaluation::matching::{
    AREA_RANGES, CocoOutcomes, IOU_THRESHOLD_COUNT, MatchedDetection, compute_object_areas, match_detections,
};
use crate::evaluation::precision_recall::PrecisionCurve;
use crate::evaluation::thresholds::{ScoreDistribution, ThresholdScores, find_best_threshold, widen_threshold};
use crate::inference::DEFAULT_SCORE_THRESHOLD;
use crate::structures::Instances;

/// The index of the IoU threshold 0.75.
const AP75_INDEX: usize = 5;

/// COCO's AP, by the IoU of instance masks.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct MaskScores {
    pub mask_ap: f64,
    pub mask_ap50: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClassScores {
    pub ap: f64,
    pub ap50: f64,
    pub ap75: Option<f64>,
    pub voc_ap: f64,
    pub voc07_ap: f64,
    /// At the threshold [`Scores::conf`].
    #[serde(flatten)]
    pub at_conf: Option<ThresholdScores>,
    /// The AP of small, medium and large objects, where the class has any.
    #[serde(skip)]
    size_aps: [Option<f64>; 3],
    /// `None` unless the model and the class's objects have instance masks.
    #[serde(flatten)]
    pub masks: Option<MaskScores>,
    /// The IoU of the class's pixels in the semantic masks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub iou: Option<f64>,
    /// The precision at IoU 0.5, for each of the 101 recall thresholds from 0 to 1.
    #[serde(skip)]
    pub precisions: Vec<f64>,
}

/// `ap75`, `at_conf` and `conf` are `None` only in the stored scores of a checkpoint that predates them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scores {
    /// COCO AP: the mean over classes, and over the IoU thresholds from 0.5 to 0.95.
    pub ap: f64,
    pub ap50: f64,
    pub ap75: Option<f64>,
    /// The AP of the objects under 32x32 pixels, if there are any.
    pub ap_small: Option<f64>,
    pub ap_medium: Option<f64>,
    /// The AP of the objects over 96x96 pixels, if there are any.
    pub ap_large: Option<f64>,
    /// Of all classes together, at the threshold `conf`.
    #[serde(flatten)]
    pub at_conf: Option<ThresholdScores>,
    pub conf: Option<f64>,
    /// The threshold with the highest F1 on these images, unless no detection is correct.
    pub best_conf: Option<f64>,
    pub best_f1: Option<f64>,
    /// The scores at each threshold.
    #[serde(skip)]
    pub threshold_curve: Vec<(f32, ThresholdScores)>,
    /// Pascal VOC AP as the area under the precision-recall curve.
    pub voc_ap: f64,
    /// Pascal VOC 2007 AP, with 11-point interpolation.
    pub voc07_ap: f64,
    /// `None` unless the model and the data have instance masks.
    #[serde(flatten)]
    pub masks: Option<MaskScores>,
    /// The mean IoU over the classes and the background. `None` without semantic masks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub miou: Option<f64>,
    /// The classes that have objects in the scored images.
    pub per_class: BTreeMap<String, ClassScores>,
    /// The number of scored images.
    pub images: usize,
    /// The limit on scored detections for each image and class: pycocotools' `maxDets`, whose default is 100.
    pub max_detections: usize,
}

fn compute_mean(values: impl Iterator<Item = f64>) -> f64 {
    let (sum, count) = values.fold((0.0, 0_u32), |(sum, count), value| (sum + value, count + 1));
    sum / f64::from(count.max(1))
}

/// Returns the interpolated precisions at each IoU threshold. `outcomes` are in descending order of score.
fn sample_coco_curves<'a>(
    outcomes: impl Iterator<Item = &'a CocoOutcomes> + Clone,
    object_count: usize,
) -> [Vec<f64>; IOU_THRESHOLD_COUNT] {
    std::array::from_fn(|index| {
        PrecisionCurve::new(outcomes.clone().map(|outcomes| outcomes[index]), object_count).sample_coco_points()
    })
}

impl Scores {
    /// Sets the mask AP from the `matches` in all `samples`. It covers the classes that have objects with masks.
    pub(super) fn add_mask_scores(&mut self, samples: &[Sample], mut matches: Vec<MatchedMask>, classes: &[String]) {
        let mut object_counts = vec![0; classes.len()];
        for object in samples.iter().flat_map(|sample| &sample.objects) {
            object_counts[object.class] += usize::from(!object.is_ignored && object.segmentation.is_some());
        }
        matches.sort_by(|first, second| first.class.cmp(&second.class).then(second.score.total_cmp(&first.score)));
        for (class, name) in classes.iter().enumerate().filter(|&(class, _)| object_counts[class] > 0) {
            let later_matches = &matches[matches.partition_point(|matched| matched.class < class)..];
            let outcomes =
                later_matches.iter().take_while(|matched| matched.class == class).map(|matched| &matched.outcomes);
            let aps = sample_coco_curves(outcomes, object_counts[class]).map(|points| compute_mean(points.into_iter()));
            if let Some(scores) = self.per_class.get_mut(name) {
                scores.masks = Some(MaskScores { mask_ap: compute_mean(aps.into_iter()), mask_ap50: aps[0] });
            }
        }
        let class_scores = Vec::from_iter(self.per_class.values().filter_map(|scores| scores.masks));
        self.masks = (!class_scores.is_empty()).then(|| MaskScores {
            mask_ap: compute_mean(class_scores.iter().map(|scores| scores.mask_ap)),
            mask_ap50: compute_mean(class_scores.iter().map(|scores| scores.mask_ap50)),
        });
    }
}

/// The number of objects in each of [`AREA_RANGES`].
type ObjectCounts = [usize; AREA_RANGES.len()];

/// `matches` are the class's detections in all images, and it has objects.
fn score_class(
    mut matches: Vec<MatchedDetection>,
    object_counts: ObjectCounts,
    score_threshold: f32,
    iou: Option<f64>,
) -> ClassScores {
    matches.sort_by(|first, second| second.score.total_cmp(&first.score));
    let sample_curves = |range: usize| {
        sample_coco_curves(matches.iter().map(move |matched| &matched.coco_outcomes[range]), object_counts[range])
    };
    let coco_points = sample_curves(0);
    let aps = coco_points.each_ref().map(|points| compute_mean(points.iter().copied()));
    let voc_curve = PrecisionCurve::new(matches.iter().map(|matched| matched.voc_outcome), object_counts[0]);
    let [precisions, ..] = coco_points;
    ClassScores {
        ap: compute_mean(aps.into_iter()),
        ap50: aps[0],
        ap75: Some(aps[AP75_INDEX]),
        voc_ap: voc_curve.compute_area(),
        voc07_ap: voc_curve.compute_eleven_point_mean(),
        at_conf: Some(ScoreDistribution::new(matches.iter(), object_counts[0]).compute_scores(score_threshold)),
        size_aps: [1, 2, 3]
            .map(|range| (object_counts[range] > 0).then(|| compute_mean(sample_curves(range).into_iter().flatten()))),
        masks: None,
        iou,
        precisions,
    }
}

#[derive(Clone, Copy)]
pub struct ScoringOptions {
    /// For each image and class.
    pub max_detections: usize,
    /// The threshold for precision, recall and F1, or `None` for the one with the best F1.
    pub score_threshold: Option<f32>,
    /// The detections are complete above this score.
    pub min_score: f32,
}

/// `detections` has a list for each sample. A class without objects has no score, and is left out of the means.
pub fn compute_scores(
    samples: &[Sample],
    detections: &[Instances],
    mask_ious: &IouAccumulator,
    classes: &[String],
    ScoringOptions { max_detections, score_threshold, min_score }: ScoringOptions,
) -> Scores {
    let areas: Vec<Vec<f64>> = samples.par_iter().map(compute_object_areas).collect();
    let mut object_counts = vec![ObjectCounts::default(); classes.len()];
    for (object, area) in samples.iter().flat_map(|sample| &sample.objects).zip(areas.iter().flatten()) {
        for (count, range) in object_counts[object.class].iter_mut().zip(&AREA_RANGES) {
            *count += usize::from(!object.is_ignored && range.contains(area));
        }
    }
    let image_matches: Vec<Vec<MatchedDetection>> = ((samples, &areas, detections).into_par_iter())
        .map(|(sample, areas, detections)| match_detections(sample, areas, detections, max_detections))
        .collect();
    let distribution =
        ScoreDistribution::new(image_matches.iter().flatten(), object_counts.iter().map(|counts| counts[0]).sum());
    let threshold_curve = distribution.compute_curve(min_score);
    let best_point = find_best_threshold(&threshold_curve);
    let score_threshold =
        score_threshold.or(best_point.map(|(threshold, _)| threshold)).unwrap_or(DEFAULT_SCORE_THRESHOLD);
    let mut class_matches = vec![Vec::new(); classes.len()];
    image_matches.into_iter().flatten().for_each(|matched| class_matches[matched.class].push(matched));
    let ious: BTreeMap<usize, f64> = mask_ious.compute_ious().collect();
    let per_class: BTreeMap<String, ClassScores> = (class_matches.into_par_iter().enumerate())
        .filter(|&(class, _)| object_counts[class][0] > 0)
        .map(|(class, matches)| {
            (
                classes[class].clone(),
                score_class(matches, object_counts[class], score_threshold, ious.get(&(1 + class)).copied()),
            )
        })
        .collect();
    let average_over_classes = |get_score: fn(&ClassScores) -> f64| compute_mean(per_class.values().map(get_score));
    let [ap_small, ap_medium, ap_large] = [0, 1, 2].map(|index| {
        let mut aps = per_class.values().filter_map(|class| class.size_aps[index]).peekable();
        aps.peek().is_some().then(|| compute_mean(aps))
    });
    Scores {
        ap: average_over_classes(|class| class.ap),
        ap50: average_over_classes(|class| class.ap50),
        ap75: Some(average_over_classes(|class| class.ap75.unwrap_or(0.0))),
        ap_small,
        ap_medium,
        ap_large,
        at_conf: Some(distribution.compute_scores(score_threshold)),
        conf: Some(widen_threshold(score_threshold)),
        best_conf: best_point.map(|(threshold, _)| widen_threshold(threshold)),
        best_f1: best_point.map(|(_, scores)| scores.f1),
        threshold_curve,
        voc_ap: average_over_classes(|class| class.voc_ap),
        voc07_ap: average_over_classes(|class| class.voc07_ap),
        masks: None,
        miou: (!ious.is_empty()).then(|| compute_mean(ious.into_values())),
        per_class,
        images: samples.len(),
        max_detections,
    }
}

#[cfg(test)]
mod tests {
    use checkrail_engine::Rect;

    use super::*;
    use crate::structures::{Annotation, Instance};

    fn create_square(index: usize) -> Rect {
        Rect::new(0.0, 0.0, 12.0, 12.0).translate([index % 400, index / 400].map(|cell| 16.0 * cell as f32))
    }

    fn score_image(sample: Sample, detections: Vec<Instance>) -> Scores {
        let classes = ["cat", "empty", "dog"].map(String::from);
        compute_scores(
            &[sample],
            &[detections.into()],
            &IouAccumulator::default(),
            &classes,
            ScoringOptions { max_detections: usize::MAX, score_threshold: None, min_score: 0.0 },
        )
    }

    #[test]
    fn an_ignored_region_applies_to_every_class_and_an_empty_class_has_no_score() {
        let objects = [0, 2].map(|class| Annotation::new(create_square(class), class));
        let mut detections =
            objects.clone().map(|Annotation { rect, class, .. }| Instance::new(rect, class, 0.5)).to_vec();
        detections.extend((0..3).map(|class| Instance::new(create_square(10), class, 0.9)));
        let sample = Sample { objects: objects.into(), ..Sample::default() };
        let scores = score_image(sample.clone(), detections.clone());
        assert_eq!([scores.ap, scores.voc_ap], [0.5; 2]);
        let ignored_regions = vec![Rect::new(100.0, 0.0, 300.0, 100.0)];
        let scores = score_image(Sample { ignored_regions, ..sample }, detections);
        assert_eq!([scores.ap, scores.voc_ap], [1.0; 2]);
        assert_eq!(Vec::from_iter(scores.per_class.keys()), ["cat", "dog"]);
    }

    /// The IoU matrix of this image would take 90 GB.
    #[test]
    fn an_image_with_150_000_objects_is_scored() {
        let objects: Vec<Annotation> = (0..150_000).map(|index| Annotation::new(create_square(index), 0)).collect();
        let detections = objects.iter().step_by(2).map(|object| Instance::new(object.rect, 0, 0.9));
        let detections = detections.collect();
        let scores = score_image(Sample { objects, ..Sample::default() }, detections);
        assert_eq!([scores.ap50, scores.voc_ap], [51.0 / 101.0, 0.5]);
    }
}
