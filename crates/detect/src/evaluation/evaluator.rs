//! Runs a model on labeled samples and scores its predictions.

use std::collections::{BTreeSet, HashSet};

use checkrail_findings::{Code, Finding, Level, Result};
use rayon::prelude::*;

use super::mask_iou::IouAccumulator;
use super::mask_matching::{MatchedMask, match_masks};
use super::metrics::{Scores, ScoringOptions, compute_scores};
use crate::data::Sample;
use crate::inference::{DEFAULT_SCORE_THRESHOLD, Detector, Prediction, Predictor, par_map_bounded};
use crate::models::{compute_scoring_limit, count_required_detections};
use crate::structures::{Instances, Mask};

/// The maximum side, in pixels, of the masks that are kept for the report.
const MAX_REPORT_MASK_SIDE: usize = 96;
/// COCO's limit on detections, which applies to each class of an image.
const COCO_MAX_DETECTIONS: usize = 100;

/// The scores, and the predictions behind them. The last three lists have one entry per sample.
pub struct Evaluation {
    pub scores: Scores,
    pub findings: Vec<Finding>,
    /// In pixels of the image. Their classes are indices into the data set's classes. Only the confident ones keep their
    /// masks.
    pub detections: Vec<Instances>,
    /// Subsampled for the report.
    pub masks: Vec<Option<Mask>>,
    /// The fraction of the pixels that is misclassified, or 0 for a sample without a mask.
    pub pixel_error_rates: Vec<f32>,
}

/// One sample's part of an [`Evaluation`].
#[derive(Default)]
struct SampleResult {
    detections: Instances,
    mask_matches: Vec<MatchedMask>,
    mask_iou: Option<IouAccumulator>,
    mask: Option<Mask>,
    finding: Option<Finding>,
}

impl Predictor<'_> {
    fn evaluate_sample(
        &self,
        sample: &Sample,
        image_limit: usize,
        to_data_class: impl Fn(usize) -> Option<usize>,
        [min_score, confident_score]: [f32; 2],
    ) -> Result<SampleResult> {
        let Prediction { mut detections, mask, limit_finding } = self.predict(
            &sample.decode(self.input.white_level)?,
            min_score,
            self.compute_limits(sample.size).clamp_image_limit(image_limit),
            confident_score,
        )?;
        detections
            .retain_mut(|detection| to_data_class(detection.class).map(|class| detection.class = class).is_some());
        // A class that the data set lacks becomes background, which is label 0.
        let to_gt_label =
            |label: u8| usize::from(label).checked_sub(1).and_then(&to_data_class).map_or(0, |class| 1 + class as u8);
        let gt_mask = sample.mask.as_ref().map(|mask_file| mask_file.decode(sample.size)).transpose()?;
        let mask_iou =
            gt_mask.zip(mask.as_ref()).map(|(gt_mask, mask)| IouAccumulator::from_masks(&gt_mask, mask, to_gt_label));
        let has_masks = self.model.architecture.predicts_instance_masks();
        let mask_matches = if has_masks { match_masks(sample, &detections, image_limit) } else { Vec::new() };
        detections
            .iter_mut()
            .filter(|detection| detection.score <= confident_score)
            .for_each(|detection| detection.mask = None);
        Ok(SampleResult {
            detections,
            mask_matches,
            mask_iou,
            mask: mask.map(|mask| mask.subsample(MAX_REPORT_MASK_SIDE)),
            finding: limit_finding.map(|finding| sample.source.attach_location(finding)),
        })
    }

    /// Scores the model on `samples`. `to_data_class` maps a class of the model to its index in `data_classes`, and
    /// `on_progress` receives the number of samples finished since its last call. Precision, recall and F1 are at
    /// `score_threshold`, or else at the threshold with the best F1.
    ///
    /// An image that cannot be read causes a finding, and its objects count as false negatives.
    pub fn evaluate(
        &self,
        samples: &[Sample],
        data_classes: &[String],
        to_data_class: impl Fn(usize) -> Option<usize> + Sync,
        score_threshold: Option<f32>,
        on_progress: impl Fn(u64),
    ) -> Result<Evaluation> {
        let config = &self.model.architecture.box_config;
        let image_limit = self.max_detections.unwrap_or_else(|| compute_scoring_limit(config, self.input, samples));
        let confident_score = score_threshold.unwrap_or(DEFAULT_SCORE_THRESHOLD);
        let min_score = config.score_threshold.min(confident_score);
        let mut detections = Vec::new();
        let mut mask_iou = IouAccumulator::default();
        let mut findings = Vec::new();
        let mut masks = Vec::new();
        let mut mask_matches = Vec::new();
        let mut pixel_error_rates = Vec::new();
        for result in par_map_bounded(samples, |sample| {
            self.evaluate_sample(sample, image_limit, &to_data_class, [min_score, confident_score])
        }) {
            let result = match result {
                Ok(result) => result,
                Err(finding) if matches!(finding.code, Code::OutOfMemory | Code::Internal) => return Err(finding),
                Err(finding) => {
                    let finding = finding.with_level(Level::Skipped).hint("its objects count as false negatives");
                    SampleResult { finding: Some(finding), ..SampleResult::default() }
                }
            };
            detections.push(result.detections);
            masks.push(result.mask);
            mask_matches.extend(result.mask_matches);
            findings.extend(result.finding);
            pixel_error_rates.push(result.mask_iou.as_ref().map_or(0.0, IouAccumulator::compute_error_rate));
            if let Some(sample_iou) = &result.mask_iou {
                mask_iou.add(sample_iou);
            }
            on_progress(1);
        }
        let uses_model_limits = self.max_detections.is_none() && image_limit == config.max_detections;
        let is_within_coco_limit =
            uses_model_limits && config.max_detections_per_class.is_some_and(|count| count <= COCO_MAX_DETECTIONS);
        let max_detections = if is_within_coco_limit { COCO_MAX_DETECTIONS } else { image_limit };
        let mut scores = compute_scores(
            samples,
            &detections,
            &mask_iou,
            data_classes,
            ScoringOptions { max_detections, score_threshold, min_score },
        );
        if self.model.architecture.predicts_instance_masks() {
            scores.add_mask_scores(samples, mask_matches, data_classes);
        }
        Ok(Evaluation { scores, findings, detections, masks, pixel_error_rates })
    }
}

fn check_has_objects(samples: &[Sample]) -> Result<()> {
    let finding = Finding::error(Code::NoBoxes, "the images to evaluate contain no objects, so AP is undefined");
    if samples.iter().any(Sample::has_objects) {
        Ok(())
    } else {
        Err(finding.hint("choose another --split, or add their labels"))
    }
}

/// Scores the `detections` of another tool, one list for each of `samples`, with COCO's limit unless `max_detections`
/// is given or an image has more objects than that. Precision, recall and F1 are at `score_threshold`.
pub fn evaluate_detections(
    samples: &[Sample],
    mut detections: Vec<Instances>,
    classes: &[String],
    score_threshold: f32,
    max_detections: Option<usize>,
) -> Result<Evaluation> {
    check_has_objects(samples)?;
    detections.iter_mut().for_each(Instances::sort_by_descending_score);
    let crowded_samples = samples.iter().filter(|sample| sample.objects.len() > COCO_MAX_DETECTIONS);
    let max_detections =
        max_detections.or(crowded_samples.map(count_required_detections).max()).unwrap_or(COCO_MAX_DETECTIONS);
    let options = ScoringOptions { max_detections, score_threshold: Some(score_threshold), min_score: 0.0 };
    let mut scores = compute_scores(samples, &detections, &IouAccumulator::default(), classes, options);
    if detections.iter().flatten().any(|detection| detection.mask.is_some()) {
        let matches = samples
            .par_iter()
            .zip(&detections)
            .flat_map_iter(|(sample, detections)| match_masks(sample, detections, max_detections));
        scores.add_mask_scores(samples, matches.collect(), classes);
    }
    Ok(Evaluation {
        scores,
        findings: Vec::new(),
        detections,
        masks: vec![None; samples.len()],
        pixel_error_rates: vec![0.0; samples.len()],
    })
}

/// The index in the data's classes of each of a model's classes, and the notes on that mapping.
pub(crate) struct ClassMapping {
    pub data_classes: Vec<Option<usize>>,
    pub findings: Vec<Finding>,
}

impl Detector {
    /// Matches the model's classes to `data_classes` by name. Fails if it has none of those in `samples`.
    /// `consequence` is the hint for the classes that it lacks.
    pub(crate) fn map_classes(
        &self,
        samples: &[Sample],
        data_classes: &[String],
        consequence: &str,
    ) -> Result<ClassMapping> {
        let (class_mapping, match_note) = self.match_classes(data_classes);
        let mapped_classes: HashSet<usize> = class_mapping.iter().flatten().copied().collect();
        let labeled_classes: BTreeSet<usize> =
            samples.iter().flat_map(|sample| &sample.objects).map(|object| object.class).collect();
        let unknown_names: Vec<&str> = (labeled_classes.iter().filter(|class| !mapped_classes.contains(class)))
            .map(|&class| &*data_classes[class])
            .collect();
        let message =
            format!("the model has the classes {}, but not {}", self.classes.join(", "), unknown_names.join(", "));
        if unknown_names.len() == labeled_classes.len() {
            return Err(
                Finding::error(Code::UnknownClass, message).hint("evaluate it on data that has the model's classes")
            );
        }
        let unknown_note =
            (!unknown_names.is_empty()).then(|| Finding::note(Code::UnknownClass, message).hint(consequence));
        Ok(ClassMapping { data_classes: class_mapping, findings: match_note.into_iter().chain(unknown_note).collect() })
    }

    /// Removes the objects whose classes the setting `classes` excludes, so that they do not count as missed.
    pub fn retain_selected_objects(&self, samples: &mut [Sample], data_classes: &[String]) {
        let mapping = self.match_classes(data_classes).0;
        if (0..mapping.len()).any(|class| !self.detects_class(class)) {
            let selected = (0..mapping.len()).filter(|&class| self.detects_class(class));
            let selected: HashSet<usize> = selected.filter_map(|class| mapping[class]).collect();
            samples.iter_mut().for_each(|sample| sample.objects.retain(|object| selected.contains(&object.class)));
        }
    }

    /// Scores the model on `samples`. Its classes are matched to `data_classes` by name.
    pub fn evaluate(&self, samples: &[Sample], data_classes: &[String]) -> Result<Evaluation> {
        check_has_objects(samples)?;
        let mapping = self.map_classes(samples, data_classes, "those classes have an AP of 0")?;
        let progress_bar = indicatif::ProgressBar::new(samples.len() as u64);
        let on_progress = |sample_count| progress_bar.inc(sample_count);
        let to_data_class = |class: usize| mapping.data_classes[class];
        let mut evaluation = self.as_predictor().evaluate(
            samples,
            data_classes,
            to_data_class,
            Some(self.score_threshold),
            on_progress,
        )?;
        progress_bar.finish_and_clear();
        evaluation.findings.extend(mapping.findings);
        Ok(evaluation)
    }
}
