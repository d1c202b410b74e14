//! Learning from a teacher model: its detections label the unlabeled images (Lee 2013), and keep the objects that the
//! labels of the others probably miss from being trained as background.

use std::path::Path;

use checkrail_dataset::{Partition, SplitRecord};
use checkrail_engine::Rect;
use checkrail_findings::{Code, Finding, Result, format_count};
use indicatif::ProgressIterator;

use crate::data::{Sample, load_unlabeled_images};
use crate::evaluation::matching::{MatchOutcome, compute_object_areas, match_detections};
use crate::import::report_unknown_history;
use crate::inference::{DEFAULT_SCORE_THRESHOLD, Detector, par_map_bounded};
use crate::settings::Settings;
use crate::structures::{Annotation, Instance, RectIndex};

/// Detections that score lower are discarded.
const MIN_SCORE: f32 = 0.05;
/// A detection with this IoU with an object belongs to that object.
const SAME_OBJECT_IOU: f32 = 0.3;
/// On an unlabeled image, a detection that scores between this fraction of the threshold and the threshold is ignored.
const UNCERTAIN_SCORE_FRACTION: f32 = 0.5;

pub struct Teacher {
    detector: Detector,
    /// For each of the teacher's classes, its index in the data's.
    class_indices: Vec<Option<usize>>,
    /// The number of samples at the end of the training split that have no labels.
    unlabeled_count: usize,
}

/// Returns the score threshold at which `detections`, one list for each of `samples`, have their highest F1 at an IoU
/// of 0.5, and that F1. Returns `None` if no detection is correct.
fn fit_threshold(samples: &[Sample], detections: &[Vec<Instance>]) -> Option<(f32, f32)> {
    let matches = samples.iter().zip(detections).flat_map(|(sample, detections)| {
        match_detections(sample, &compute_object_areas(sample), detections, usize::MAX)
    });
    let mut outcomes = Vec::from_iter(matches.map(|matched| (matched.score, matched.coco_outcomes[0][0])));
    outcomes.retain(|&(_, outcome)| outcome != MatchOutcome::Ignored);
    outcomes.sort_by(|first, second| second.0.total_cmp(&first.0));
    let object_count = samples.iter().flat_map(|sample| &sample.objects).filter(|object| !object.is_ignored).count();
    let correct_outcomes = (1..).zip(outcomes).filter(|(_, (_, outcome))| *outcome == MatchOutcome::TruePositive);
    let f1_scores = correct_outcomes.zip(1..).map(|((detection_count, (score, _)), correct_count): (_, usize)| {
        (score, 2.0 * correct_count as f32 / (detection_count + object_count) as f32)
    });
    f1_scores.max_by(|first, second| first.1.total_cmp(&second.1))
}

/// Adds those of `detections` that score at least `min_score` and overlap no object to the ignored regions of `sample`.
/// Returns their number.
fn ignore_detections(sample: &mut Sample, detections: &[Instance], min_score: f32) -> usize {
    let objects = &sample.objects;
    let object_index = RectIndex::new(objects.iter().map(|object| object.rect));
    let is_new =
        |rect: &Rect| object_index.find_intersecting(rect).all(|index| objects[index].rect.iou(rect) < SAME_OBJECT_IOU);
    let confident_detections = detections.iter().filter(|detection| detection.score >= min_score);
    let regions = Vec::from_iter(confident_detections.map(|detection| detection.rect).filter(is_new));
    sample.ignored_regions.extend(&regions);
    regions.len()
}

fn label_sample(sample: &mut Sample, detections: &[Instance], threshold: f32) {
    let confident_detections = detections.iter().filter(|detection| detection.score >= threshold);
    sample.objects = confident_detections.map(Annotation::from).collect();
    ignore_detections(sample, detections, UNCERTAIN_SCORE_FRACTION * threshold);
}

impl Teacher {
    /// Loads the teacher of `settings`, if there is one. `classes` are the data's.
    pub fn load(settings: &Settings, classes: &[String], findings: &mut Vec<Finding>) -> Result<Option<Self>> {
        let Some(name) = &settings.sources.teacher else { return Ok(None) };
        let mut detector = Detector::load(Path::new(name), &settings.device)?;
        let (class_indices, note) = detector.match_classes(classes);
        findings.extend(detector.notes.drain(..).chain(note));
        Ok(Some(Self { detector, class_indices, unlabeled_count: 0 }))
    }

    /// Returns the images that the teacher was trained and validated on, if it records them.
    pub fn find_split_record(&self, data_path: &Path, findings: &mut Vec<Finding>) -> Option<SplitRecord> {
        let record = self.detector.find_split_record(data_path);
        findings.extend(
            (record.is_none() && !self.detector.is_imported())
                .then(|| report_unknown_history().file(&self.detector.path)),
        );
        record
    }

    pub fn compute_weight_hash(&self) -> Result<u64> {
        self.detector.compute_weight_hash()
    }

    /// Appends the images of the setting `unlabeled` to the training split, as yet without objects.
    pub fn add_unlabeled_images(
        &mut self,
        settings: &Settings,
        classes: &[String],
        partition: &mut Partition<Sample>,
        findings: &mut Vec<Finding>,
    ) -> Result<()> {
        let Some(directory) = settings.sources.unlabeled.as_deref().map(Path::new) else { return Ok(()) };
        let mut is_known = vec![false; classes.len()];
        self.class_indices.iter().flatten().for_each(|&class| is_known[class] = true);
        if let Some(object) =
            partition.train.iter().flat_map(|sample| &sample.objects).find(|object| !is_known[object.class])
        {
            let class = &classes[object.class];
            let message = format!("the teacher has no class `{class}`, so it would label those objects as background");
            let hint = "train the teacher on this data first, or omit --unlabeled";
            return Err(Finding::error(Code::Teacher, message).file(&self.detector.path).hint(hint));
        }
        let samples = load_unlabeled_images(directory, findings)?;
        let image_count = samples.len();
        self.unlabeled_count = partition.add_training_samples(samples);
        let excluded_count = image_count - self.unlabeled_count;
        findings.extend((excluded_count > 0).then(|| {
            let count = format_count(excluded_count, "unlabeled image");
            let message =
                format!("left out as copies of labeled images, or as near-duplicates of held-out ones: {count}");
            Finding::note(Code::Teacher, message).file(directory)
        }));
        Ok(())
    }

    /// Returns the detections of the data's classes in `sample`, in descending order of score, and a finding if the
    /// teacher's limits dropped others.
    fn detect_objects(&self, settings: &Settings, sample: &Sample) -> Result<(Vec<Instance>, Option<Finding>)> {
        let image = sample.decode(settings.input.white_level)?;
        let predictor = self.detector.as_predictor();
        let prediction =
            predictor.predict(&image, MIN_SCORE, predictor.compute_limits(sample.size), DEFAULT_SCORE_THRESHOLD)?;
        let convert_class = |detection: Instance| {
            let mask = detection.mask.filter(|_| settings.architecture.predicts_instance_masks());
            Some(Instance { class: self.class_indices[detection.class]?, mask, ..detection })
        };
        let limit_finding = prediction.limit_finding.map(|_| {
            let message = "this image has more objects than the teacher's limits allow, so it labels only some";
            sample
                .source
                .attach_location(Finding::note(Code::Teacher, message).hint("train the teacher on images as crowded"))
        });
        Ok((prediction.detections.into_iter().filter_map(convert_class).collect(), limit_finding))
    }

    /// Applies the teacher's detections to `samples`, the training split.
    pub fn label_samples(
        &self,
        settings: &Settings,
        samples: &mut [Sample],
        findings: &mut Vec<Finding>,
    ) -> Result<()> {
        let labeled_count = samples.len() - self.unlabeled_count;
        let results = par_map_bounded(samples, |sample| self.detect_objects(settings, sample));
        let (detections, limit_findings): (Vec<_>, Vec<_>) =
            results.progress_count(samples.len() as u64).collect::<Result<_>>()?;
        findings.extend(limit_findings.into_iter().skip(labeled_count).flatten());
        let (labeled, unlabeled) = samples.split_at_mut(labeled_count);
        let Some((threshold, f1_score)) = fit_threshold(labeled, &detections) else {
            let finding = Finding::error(Code::Teacher, "the teacher finds none of the labeled training objects");
            return Err(finding.file(&self.detector.path).hint("give a model that was trained on these classes"));
        };
        let ignore_missed = |(sample, detections): (_, &Vec<_>)| ignore_detections(sample, detections, threshold);
        let ignored_count: usize = labeled.iter_mut().zip(&detections).map(ignore_missed).sum();
        for (sample, detections) in unlabeled.iter_mut().zip(&detections[labeled_count..]) {
            label_sample(sample, detections, threshold);
        }
        let mut message = format!(
            "at a score of {threshold:.2} the teacher has an F1 of {f1_score:.2} on the labeled training images"
        );
        if ignored_count > 0 {
            let count = format_count(ignored_count, "detection");
            message += &format!(", where {count} that the labels lack will not be trained as background");
        }
        let mut hint = "a teacher adds most with more images; give them as --unlabeled DIR";
        if !unlabeled.is_empty() {
            let objects = format_count(unlabeled.iter().map(|sample| sample.objects.len()).sum::<usize>(), "object");
            message += &format!("; it labels {objects} in {}", format_count(unlabeled.len(), "unlabeled image"));
            hint = "";
        }
        findings.push(Finding::note(Code::Teacher, message).hint(hint));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_rect(index: usize) -> Rect {
        Rect::new(0.0, 0.0, 9.0, 9.0).translate([10.0 * index as f32, 0.0])
    }

    fn create_sample(object_count: usize) -> Sample {
        let objects = (0..object_count).map(|index| Annotation::new(create_rect(index), 0));
        Sample { objects: objects.collect(), ..Sample::default() }
    }

    /// Each row is a box index, a class and a score.
    fn create_detections<const N: usize>(rows: [(usize, usize, f32); N]) -> Vec<Instance> {
        rows.map(|(index, class, score)| Instance::new(create_rect(index), class, score)).into()
    }

    #[test]
    fn the_threshold_has_the_best_f1_with_duplicates_and_wrong_classes_as_errors() {
        let detections =
            create_detections([(0, 0, 0.9), (1, 0, 0.8), (1, 0, 0.7), (2, 1, 0.6), (7, 0, 0.5), (2, 0, 0.4)]);
        assert_eq!(fit_threshold(&[create_sample(3)], &[detections]), Some((0.8, 0.8)));
        assert_eq!(fit_threshold(&[create_sample(3)], &[create_detections([(0, 1, 0.9)])]), None);
    }

    #[test]
    fn confident_detections_become_objects_and_uncertain_ones_are_ignored() {
        let mut sample = create_sample(0);
        label_sample(&mut sample, &create_detections([(0, 1, 0.8), (0, 0, 0.5), (1, 0, 0.5), (2, 0, 0.3)]), 0.8);
        assert_eq!(
            Vec::from_iter(sample.objects.iter().map(|object| (object.rect, object.class))),
            [(create_rect(0), 1)]
        );
        assert_eq!(sample.ignored_regions, [create_rect(1)]);
    }
}
