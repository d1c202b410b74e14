//! Class-agnostic matching of detections to ground truth, for the confusion matrix.

use crate::data::Sample;
use crate::evaluation::matching::GroundTruth;
use crate::structures::Instance;

const MATCHING_IOU: f32 = 0.5;

/// One entry of the confusion matrix. `None` is the background.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ClassMatch {
    pub true_class: Option<usize>,
    pub predicted_class: Option<usize>,
    /// The index of the object in its sample.
    pub object_index: Option<usize>,
    pub detection_index: Option<usize>,
}

impl ClassMatch {
    pub fn is_error(self) -> bool {
        self.true_class != self.predicted_class
    }
}

/// Matches each detection above `score_threshold` to the unmatched object with the highest IoU, preferring objects of its own class.
/// An unmatched detection in an ignored region is not counted.
pub fn match_classes(sample: &Sample, detections: &[Instance], score_threshold: f32) -> Vec<ClassMatch> {
    let ground_truth = GroundTruth::new(sample);
    let objects = &sample.objects;
    let mut is_matched = vec![false; objects.len()];
    let mut matches = Vec::new();
    let create_match = |object_index: Option<usize>, detection_index: Option<usize>| ClassMatch {
        true_class: object_index.map(|index| objects[index].class),
        predicted_class: detection_index.map(|index| detections[index].class),
        object_index,
        detection_index,
    };
    let confident = detections.iter().enumerate().filter(|(_, detection)| detection.score > score_threshold);
    for (detection_index, Instance { rect, class, .. }) in confident {
        let best_index = (ground_truth.objects.find_half_covering(rect).into_iter())
            .filter(|&index| !is_matched[index] && objects[index].rect.iou(rect) >= MATCHING_IOU)
            .max_by_key(|&index| (objects[index].class == *class, objects[index].rect.iou(rect).to_bits()));
        match best_index {
            Some(index) if objects[index].is_ignored => {}
            Some(index) => {
                is_matched[index] = true;
                matches.push(create_match(Some(index), Some(detection_index)));
            }
            None if ground_truth.is_in_ignored_region(rect) => {}
            None => matches.push(create_match(None, Some(detection_index))),
        }
    }
    let missed = (0..objects.len()).filter(|&index| !is_matched[index] && !objects[index].is_ignored);
    matches.extend(missed.map(|index| create_match(Some(index), None)));
    matches
}

#[cfg(test)]
mod tests {
    use checkrail_engine::Rect;

    use super::*;
    use crate::structures::Annotation;

    #[test]
    fn each_object_and_each_detection_is_counted_once() {
        let create_rect = |x: f32| Rect::new(x, 0.0, x + 10.0, 10.0);
        let objects = [(0.0, 0, false), (20.0, 1, false), (40.0, 0, false), (60.0, 0, true)];
        let objects = objects
            .map(|(x, class, is_ignored)| Annotation { rect: create_rect(x), class, is_ignored, segmentation: None })
            .into();
        let sample = Sample { objects, ignored_regions: vec![Rect::new(80.0, 0.0, 200.0, 50.0)], ..Sample::default() };
        let detections = [(0.0, 0.9), (1.0, 0.8), (20.0, 0.7), (60.0, 0.6), (85.0, 0.5), (40.0, 0.1)];
        let detections = detections.map(|(x, score)| Instance::new(create_rect(x), 0, score));
        let expected = [(Some(0), Some(0)), (None, Some(0)), (Some(1), Some(0)), (Some(0), None)];
        let matches = match_classes(&sample, &detections, 0.25);
        assert_eq!(Vec::from_iter(matches.iter().map(|entry| (entry.true_class, entry.predicted_class))), expected);
    }
}
