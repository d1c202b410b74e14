//! Ranks likely label errors by a model's disagreement with the labels.

mod evidence;
mod logistic;
mod ranking;
mod simulation;

use std::collections::BTreeSet;
use std::fmt;

use checkrail_engine::Rect;
use checkrail_findings::{Code, Finding, Level, Result, escape_control_chars};
use indicatif::ProgressIterator;
use ranking::{AuditedImage, rank_issues};
use serde::Serialize;

use crate::data::Sample;
use crate::inference::{Detector, par_map_bounded};
use crate::structures::{Instance, RectIndex};

/// Weaker detections are no evidence for or against a label.
const MIN_SCORE: f32 = 0.01;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum IssueKind {
    /// The model finds an object that has no label.
    MissingLabel,
    /// It finds the labeled object, as another class.
    WrongClass,
    /// It finds the labeled object, with another box.
    BadBox,
    /// It finds nothing where a label is.
    SpuriousLabel,
}

impl IssueKind {
    pub const ALL: [Self; 4] = [Self::MissingLabel, Self::WrongClass, Self::BadBox, Self::SpuriousLabel];
}

/// As JSON, it is an element of `issues` in `checkrail audit --json`.
#[derive(Clone, Debug, Serialize)]
pub struct LabelIssue {
    /// The image.
    pub file: String,
    pub kind: IssueKind,
    /// The label's box, or the model's for a missing label.
    #[serde(rename = "box")]
    pub rect: Rect,
    /// The estimated probability of an error, if 5% of the labels had each kind.
    pub score: f64,
    /// The label's class.
    pub label: Option<String>,
    pub predicted_label: Option<String>,
    pub predicted_box: Option<Rect>,
    #[serde(skip)]
    pub(crate) sample_index: usize,
}

impl fmt::Display for LabelIssue {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [label, predicted_label] =
            [&self.label, &self.predicted_label].map(|name| escape_control_chars(name.as_deref().unwrap_or_default()));
        let [rect, predicted_box] = [self.rect, self.predicted_box.unwrap_or_default()].map(<[f32; 4]>::from);
        write!(formatter, "{:.2} {} {}: ", self.score, self.kind, escape_control_chars(&self.file))?;
        match self.kind {
            IssueKind::MissingLabel => write!(formatter, "{predicted_label} {rect:.0?} has no label"),
            IssueKind::WrongClass => write!(formatter, "{label} {rect:.0?} looks like {predicted_label}"),
            IssueKind::BadBox => write!(formatter, "{label} {rect:.0?} is found at {predicted_box:.0?}"),
            IssueKind::SpuriousLabel => write!(formatter, "{label} {rect:.0?} is not found"),
        }
    }
}

impl Detector {
    /// Returns the likely errors in the labels of `samples`, most certain first. The model's classes are matched to
    /// `classes` by name.
    pub fn audit<'a>(
        &self,
        samples: &'a [Sample],
        classes: &[String],
        findings: &mut Vec<Finding>,
    ) -> Result<Vec<LabelIssue>> {
        if !self.settings.architecture.predicts_boxes() {
            return Err(
                Finding::error(Code::WeightsMismatch, "an audit needs a model that predicts boxes").file(&self.path)
            );
        }
        let mapping = self.map_classes(samples, classes, "the labels of those classes are not audited")?;
        findings.extend(mapping.findings.iter().cloned());
        let predictor = self.as_predictor();
        let known_classes = BTreeSet::from_iter(mapping.data_classes.iter().flatten().copied());
        let inspect_image = |&(sample_index, sample): &(usize, &'a Sample)| -> Result<AuditedImage<'a>> {
            let image = sample.decode(self.settings.input.white_level)?;
            let prediction = predictor.predict(&image, MIN_SCORE, predictor.compute_limits(sample.size), 1.0)?;
            let (audited, others): (Vec<_>, Vec<_>) =
                sample.objects.iter().partition(|object| !object.is_ignored && known_classes.contains(&object.class));
            let other_rects =
                Vec::from_iter(others.iter().map(|object| object.rect).chain(sample.ignored_regions.iter().copied()));
            let labels =
                Vec::from_iter(audited.iter().map(|object| Instance::from_ground_truth(object.rect, object.class)));
            let label_index = RectIndex::new(labels.iter().map(|label| label.rect));
            // What is found in a box that is not audited is no missing label.
            let is_evidence = |rect: &Rect| {
                other_rects.iter().all(|other| 2.0 * other.intersection_area(rect) < rect.area())
                    || label_index.find_half_covering(rect).iter().any(|&index| labels[index].rect.iou(rect) > 0.5)
            };
            let detections = prediction.detections.into_iter().filter(|detection| is_evidence(&detection.rect));
            let detections = detections.filter_map(|Instance { rect, class, score, .. }| {
                Some(Instance::new(rect, mapping.data_classes[class]?, score))
            });
            Ok(AuditedImage { sample_index, sample, detections: detections.collect(), labels })
        };
        let mut images = Vec::new();
        for result in par_map_bounded(&Vec::from_iter(samples.iter().enumerate()), inspect_image)
            .progress_count(samples.len() as u64)
        {
            match result {
                Ok(image) => images.push(image),
                Err(finding) if matches!(finding.code, Code::OutOfMemory | Code::Internal) => return Err(finding),
                Err(finding) => findings.push(finding.with_level(Level::Skipped)),
            }
        }
        Ok(rank_issues(&images, classes, &Vec::from_iter(known_classes)))
    }
}
