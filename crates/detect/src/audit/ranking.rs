//! Turns the evidence about each label into a score that is comparable across kinds, classes and models.
//!
//! A disagreement means much from a model that is usually right about such objects, and little otherwise. So errors are
//! simulated in copies of the labels, and a classifier for each kind learns how this model reacts to them on this data.

use checkrail_engine::derive_rng;
use rayon::prelude::*;

use super::evidence::{ClassStatistics, DETECTION_FEATURE_COUNT, ImageBoxes, LABEL_FEATURE_COUNT, Matching};
use super::logistic::{Classifier, Example};
use super::simulation::{CorruptedLabels, corrupt_labels};
use super::{IssueKind, LabelIssue};
use crate::data::Sample;
use crate::structures::Instance;

/// About this many labels are simulated, by repeating or by skipping images.
const SIMULATED_LABEL_COUNT: usize = 40_000;
const MIN_REPORTED_SCORE: f64 = 0.1;
const LABEL_KINDS: [IssueKind; 3] = [IssueKind::WrongClass, IssueKind::BadBox, IssueKind::SpuriousLabel];

pub(super) struct AuditedImage<'a> {
    pub sample_index: usize,
    pub sample: &'a Sample,
    /// Without the ignored objects, and those of classes that the model lacks.
    pub labels: Vec<Instance>,
    /// In descending order of score.
    pub detections: Vec<Instance>,
}

impl AuditedImage<'_> {
    fn get_boxes(&self) -> ImageBoxes<'_> {
        ImageBoxes { labels: &self.labels, detections: &self.detections }
    }
}

struct Classifiers {
    /// For each of [`LABEL_KINDS`].
    labels: [Option<Classifier>; 3],
    missing: Option<Classifier>,
}

impl Classifiers {
    fn fit(images: &[AuditedImage], statistics: &[ClassStatistics], known_classes: &[usize]) -> Self {
        let label_count: usize = images.iter().map(|image| image.labels.len()).sum();
        let round_count =
            (SIMULATED_LABEL_COUNT * images.len()).div_ceil(label_count.max(1)).min(SIMULATED_LABEL_COUNT);
        let simulate_image = |round: usize| {
            let image = &images[round * images.len() / round_count];
            let rng = &mut derive_rng(0, "audit", [round as u64]);
            let CorruptedLabels { labels, errors, removed_rects } =
                corrupt_labels(&image.labels, image.sample.size.to_f32(), known_classes, rng);
            let matching = Matching::new(ImageBoxes { labels: &labels, detections: &image.detections });
            let label_examples = errors
                .into_iter()
                .enumerate()
                .map(|(index, error)| (matching.describe_label(index, statistics).features, error));
            let is_removed =
                |index: usize| removed_rects.iter().any(|rect| rect.iou(&image.detections[index].rect) > 0.5);
            let detection_examples =
                matching.describe_unmatched(statistics).map(|(index, features)| (features, is_removed(index)));
            (Vec::from_iter(label_examples), Vec::from_iter(detection_examples))
        };
        let (label_examples, detection_examples): (Vec<_>, Vec<Vec<Example<DETECTION_FEATURE_COUNT>>>) =
            (0..round_count).into_par_iter().map(simulate_image).unzip();
        let fit_kind = |kind: IssueKind| {
            let examples = label_examples.iter().flatten().filter(|(_, error)| error.is_none_or(|error| error == kind));
            let examples: Vec<Example<LABEL_FEATURE_COUNT>> =
                examples.map(|&(features, error)| (features, error.is_some())).collect();
            Classifier::fit_with_noisy_negatives(&examples)
        };
        Self {
            labels: LABEL_KINDS.map(fit_kind),
            missing: Classifier::fit_with_noisy_negatives(&detection_examples.concat()),
        }
    }

    fn list_issues(&self, image: &AuditedImage, statistics: &[ClassStatistics], classes: &[String]) -> Vec<LabelIssue> {
        let matching = Matching::new(image.get_boxes());
        let compute_odds = |classifier: &Option<Classifier>, features: &[f32]| {
            classifier.as_ref().map_or(0.0, |classifier| classifier.compute_odds(features))
        };
        let create_issue = |kind, odds: f64, label: Option<&Instance>, detection_index: Option<usize>| {
            let score = Some(odds / (1.0 + odds)).filter(|&score| score >= MIN_REPORTED_SCORE)?;
            let detection = detection_index.map(|index| &image.detections[index]);
            Some(LabelIssue {
                file: image.sample.source.to_string(),
                kind,
                rect: label.or(detection)?.rect,
                score,
                label: label.map(|label| classes[label.class].clone()),
                predicted_label: detection.map(|detection| classes[detection.class].clone()),
                predicted_box: detection.map(|detection| detection.rect),
                sample_index: image.sample_index,
            })
        };
        let label_issues = image.labels.iter().enumerate().filter_map(|(index, label)| {
            let evidence = matching.describe_label(index, statistics);
            let odds = self.labels.each_ref().map(|classifier| compute_odds(classifier, &evidence.features));
            // A wrong class or a bad box needs a detection that shows it.
            let detections = [evidence.other_class_detection, evidence.same_class_detection, None];
            let kinds = (0..LABEL_KINDS.len())
                .filter(|&kind| detections[kind].is_some() || LABEL_KINDS[kind] == IssueKind::SpuriousLabel);
            let kind = kinds.max_by(|&first, &second| odds[first].total_cmp(&odds[second]))?;
            create_issue(LABEL_KINDS[kind], odds.iter().sum(), Some(label), detections[kind])
        });
        let missing_issues = matching.describe_unmatched(statistics).filter_map(|(index, features)| {
            create_issue(IssueKind::MissingLabel, compute_odds(&self.missing, &features), None, Some(index))
        });
        label_issues.chain(missing_issues).collect()
    }
}

/// Returns the issues of `images`, most certain first. `known_classes` are the indices of those of `classes` that the model has.
pub(super) fn rank_issues(images: &[AuditedImage], classes: &[String], known_classes: &[usize]) -> Vec<LabelIssue> {
    let statistics = ClassStatistics::collect(images.iter().map(AuditedImage::get_boxes), classes.len());
    let classifiers = Classifiers::fit(images, &statistics, known_classes);
    let mut issues: Vec<LabelIssue> =
        images.par_iter().flat_map_iter(|image| classifiers.list_issues(image, &statistics, classes)).collect();
    issues.sort_by(|first, second| second.score.total_cmp(&first.score));
    issues
}
