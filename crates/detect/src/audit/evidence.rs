//! What one image's detections say about each of its labels, and about the objects that have none.

use std::collections::HashMap;

use checkrail_engine::Rect;

use crate::structures::{Instance, RectIndex};

/// A detection explains a label of its class with at least this IoU, and is then no evidence about other labels.
const MATCH_IOU: f32 = 0.6;
/// Weaker detections are not candidates for a missing label.
const MIN_MISSING_SCORE: f32 = 0.1;

pub(super) const LABEL_FEATURE_COUNT: usize = 15;
pub(super) const DETECTION_FEATURE_COUNT: usize = 8;

/// An image's labels, and its detections in descending order of score.
#[derive(Clone, Copy)]
pub(super) struct ImageBoxes<'a> {
    pub labels: &'a [Instance],
    pub detections: &'a [Instance],
}

/// Returns the logarithms of the side of a square with the area of `rect`, and of its aspect ratio.
fn measure_shape(rect: Rect) -> [f32; 2] {
    let [width, height] = [rect.width(), rect.height()].map(|side| side.max(1.0).ln());
    [width.midpoint(height), width - height]
}

/// The labels of one class in the whole data set, and how well the model agrees with them.
#[derive(Clone, Default)]
pub(super) struct ClassStatistics {
    label_count: f32,
    /// For each value of [`measure_shape`]: the sum, and the sum of squares.
    shape_sums: [[f32; 2]; 2],
    /// Of the scores of the detections that explain its labels.
    matched_score_sum: f32,
    detected_score_sum: f32,
}

impl ClassStatistics {
    pub fn collect<'a>(images: impl Iterator<Item = ImageBoxes<'a>>, class_count: usize) -> Vec<Self> {
        let mut statistics = vec![Self::default(); class_count];
        for image in images {
            for label in image.labels {
                let class = &mut statistics[label.class];
                class.label_count += 1.0;
                for ([sum, square_sum], value) in class.shape_sums.iter_mut().zip(measure_shape(label.rect)) {
                    *sum += value;
                    *square_sum += value * value;
                }
            }
            for (detection, owner) in image.detections.iter().zip(Matching::new(image).owners) {
                statistics[detection.class].detected_score_sum += detection.score;
                statistics[detection.class].matched_score_sum += owner.map_or(0.0, |_| detection.score);
            }
        }
        statistics
    }

    /// Returns how many standard deviations, up to 5, the size and the aspect ratio of `rect` are from the class's.
    fn compute_shape_deviations(&self, rect: Rect) -> [f32; 2] {
        std::array::from_fn(|index| {
            let [mean, mean_square] = self.shape_sums[index].map(|sum| sum / self.label_count.max(1.0));
            ((measure_shape(rect)[index] - mean).abs() / (mean_square - mean * mean).max(0.01).sqrt()).min(5.0)
        })
    }
}

pub(super) struct LabelEvidence {
    pub features: [f32; LABEL_FEATURE_COUNT],
    /// The index of the best overlapping detection of the label's class, unless another label owns it.
    pub same_class_detection: Option<usize>,
    /// The same for the other classes.
    pub other_class_detection: Option<usize>,
}

/// The greedy matching of an image's detections to its labels.
pub(super) struct Matching<'a> {
    image: ImageBoxes<'a>,
    label_index: RectIndex,
    detection_index: RectIndex,
    /// The label of each detection.
    owners: Vec<Option<usize>>,
    is_matched: Vec<bool>,
    matched_count: usize,
    /// By class: the number of labels, and the sum of the detections' scores.
    class_totals: HashMap<usize, [f32; 2]>,
    score_sum: f32,
}

impl<'a> Matching<'a> {
    pub fn new(image @ ImageBoxes { labels, detections }: ImageBoxes<'a>) -> Self {
        let [label_index, detection_index] =
            [labels, detections].map(|boxes| RectIndex::new(boxes.iter().map(|entry| entry.rect)));
        let mut is_matched = vec![false; labels.len()];
        let owners = Vec::from_iter(detections.iter().map(|Instance { rect, class, .. }| {
            let candidates = label_index.find_half_covering(rect).into_iter();
            let candidates = candidates.filter(|&index| {
                !is_matched[index] && labels[index].class == *class && labels[index].rect.iou(rect) >= MATCH_IOU
            });
            candidates
                .max_by_key(|&index| labels[index].rect.iou(rect).to_bits())
                .inspect(|&index| is_matched[index] = true)
        }));
        let mut class_totals = HashMap::<usize, [f32; 2]>::new();
        labels.iter().for_each(|label| class_totals.entry(label.class).or_default()[0] += 1.0);
        detections.iter().for_each(|detection| class_totals.entry(detection.class).or_default()[1] += detection.score);
        let matched_count = owners.iter().flatten().count();
        let score_sum = detections.iter().map(|detection| detection.score).sum();
        Self { image, label_index, detection_index, owners, is_matched, matched_count, class_totals, score_sum }
    }

    pub fn describe_label(&self, index: usize, statistics: &[ClassStatistics]) -> LabelEvidence {
        let ImageBoxes { labels, detections } = self.image;
        let Instance { rect, class, .. } = labels[index];
        let free = self
            .detection_index
            .find_intersecting(&rect)
            .filter(|&other| self.owners[other].is_none_or(|owner| owner == index));
        let free = Vec::from_iter(free.map(|other| (other, detections[other].rect.iou(&rect))));
        let list_free = |is_same_class: bool| {
            free.iter().filter(move |&&(other, _)| (detections[other].class == class) == is_same_class)
        };
        let compute_support = |is_same_class: bool, min_iou: f32| {
            let supporting = list_free(is_same_class).filter(|&&(_, iou)| iou > min_iou);
            supporting.map(|&(other, _)| detections[other].score.sqrt()).fold(0.0, f32::max)
        };
        let [best_same, best_other] = [true, false].map(|is_same_class| {
            list_free(is_same_class)
                .copied()
                .max_by_key(|&(other, iou)| ((detections[other].score * iou * iou).to_bits(), other))
        });
        let other_labels = self.label_index.find_intersecting(&rect).filter(|&other| other != index);
        let [class_label_count, class_score_sum] = self.class_totals[&class];
        let class_statistics = &statistics[class];
        let [size_deviation, aspect_deviation] = class_statistics.compute_shape_deviations(rect);
        let features = [
            compute_support(true, 0.75),
            compute_support(true, 0.6),
            compute_support(true, 0.45),
            compute_support(true, 0.25),
            compute_support(false, 0.6),
            compute_support(false, 0.35),
            best_same.map_or(0.0, |(_, iou)| iou),
            other_labels.map(|other| labels[other].rect.iou(&rect)).fold(0.0, f32::max),
            measure_shape(rect)[0],
            size_deviation,
            aspect_deviation,
            (class_label_count - 0.5) / labels.len() as f32,
            (class_score_sum / (self.score_sum + 0.1)).sqrt(),
            class_statistics.matched_score_sum / class_statistics.label_count.max(1.0),
            (self.matched_count as f32 - f32::from(self.is_matched[index]) + 0.5) / labels.len() as f32,
        ];
        let [same_class_detection, other_class_detection] =
            [best_same, best_other].map(|best| best.filter(|&(_, iou)| iou > 0.2).map(|(other, _)| other));
        LabelEvidence { features, same_class_detection, other_class_detection }
    }

    /// Lists the detections that may be objects without a label, by index and with their features.
    pub fn describe_unmatched(
        &self,
        statistics: &[ClassStatistics],
    ) -> impl Iterator<Item = (usize, [f32; DETECTION_FEATURE_COUNT])> {
        let ImageBoxes { labels, detections } = self.image;
        let is_candidate = move |&(index, Instance { rect, score, .. }): &(usize, &Instance)| {
            let is_repeat = |other: usize| other < index && detections[other].rect.iou(rect) > MATCH_IOU;
            *score >= MIN_MISSING_SCORE
                && self.owners[index].is_none()
                && !self.detection_index.find_intersecting(rect).any(is_repeat)
        };
        detections.iter().enumerate().filter(is_candidate).map(move |(index, &Instance { rect, class, score, .. })| {
            let find_max = |measure: &dyn Fn(usize, Rect) -> f32| {
                self.label_index
                    .find_intersecting(&rect)
                    .map(|other| measure(other, labels[other].rect))
                    .fold(0.0, f32::max)
            };
            let features = [
                (score / (1.001 - score)).ln(),
                find_max(&|_, label| label.iou(&rect)),
                find_max(&|other, label| if self.is_matched[other] { 0.0 } else { label.iou(&rect) }),
                find_max(&|_, label| label.intersection_area(&rect) / rect.area()),
                find_max(&|_, label| label.intersection_area(&rect) / label.area()),
                measure_shape(rect)[0],
                (self.class_totals[&class][0] + 0.5) / (labels.len() + 1) as f32,
                statistics[class].matched_score_sum / statistics[class].detected_score_sum.max(1e-3),
            ];
            (index, features)
        })
    }
}
