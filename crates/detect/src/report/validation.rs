//! The report's sections on a validation: scores, precision-recall curves, the confusion matrix and the worst images.

use std::cmp::Reverse;

use checkrail_findings::{Result, format_count};
use checkrail_report::{Axis, Chart, Figure, Section, Series, Stroke, Thumbnail};
use rayon::prelude::*;

use super::confusion::{ClassMatch, match_classes};
use super::thumbnail::{
    FALSE_COLOR_INDEX, MISSED_COLOR_INDEX, TRUE_COLOR_INDEX, create_ignored_region_overlays, create_overlay,
    create_thumbnail,
};
use crate::data::Sample;
use crate::evaluation::{Evaluation, Scores, ThresholdScores};
use crate::structures::{Instance, PixelRange};
use crate::visualize::{overlay_instance_mask, overlay_mask};

const CURVES_PER_CHART: usize = 7;
/// The number of most frequent classes that have their own curve and their own row in the confusion matrix.
const MAX_SHOWN_CLASSES: usize = 28;
const WORST_IMAGE_COUNT: usize = 8;

fn build_headline_section(scores: &Scores, predicts_boxes: bool) -> Section {
    let at_conf = scores.at_conf.unwrap_or_default();
    let box_scores = [
        ("AP", Some(scores.ap)),
        ("AP50", Some(scores.ap50)),
        ("AP75", scores.ap75),
        ("precision", Some(at_conf.precision)),
        ("recall", Some(at_conf.recall)),
        ("F1", Some(at_conf.f1)),
        ("AP small", scores.ap_small),
        ("AP medium", scores.ap_medium),
        ("AP large", scores.ap_large),
    ];
    let mask_scores = [("mask AP", scores.masks.map(|masks| masks.mask_ap)), ("mIoU", scores.miou)];
    let named_scores = box_scores.into_iter().filter(|_| predicts_boxes).chain(mask_scores);
    let mut note = format!("On {}", format_count(scores.images, "image"));
    if let Some(conf) = scores.conf.filter(|_| predicts_boxes) {
        note += &format!(
            " with {}. Precision, recall and F1 are at a confidence of {conf}",
            format_count(at_conf.instances, "object")
        );
    }
    Section::headline(
        "Scores",
        &(note + "."),
        &Vec::from_iter(named_scores.filter_map(|(name, score)| Some((name, score?)))),
    )
}

fn build_class_section(scores: &Scores) -> Section {
    let rows = scores.per_class.iter().map(|(name, class)| {
        let ThresholdScores { precision, recall, f1, instances } = class.at_conf.unwrap_or_default();
        let mask_scores = class.masks.into_iter().flat_map(|masks| [masks.mask_ap, masks.mask_ap50]);
        let box_scores = [class.ap, class.ap50, precision, recall, f1, instances as f64];
        (name.as_str(), box_scores.into_iter().chain(mask_scores).chain(class.iou).collect())
    });
    let box_columns = ["class", "AP", "AP50", "precision", "recall", "F1", "objects"];
    let mask_columns = scores.masks.into_iter().flat_map(|_| ["mask AP", "mask AP50"]);
    let column_names =
        Vec::from_iter(box_columns.into_iter().chain(mask_columns).chain(scores.miou.map(|_| "mask IoU")));
    Section::table("Scores of each class", "", &column_names, &rows.collect::<Vec<_>>())
}

fn build_threshold_section(scores: &Scores) -> Section {
    let create_series = |name: &str, get_score: fn(&ThresholdScores) -> f64| {
        let points = scores.threshold_curve.iter().filter(|(_, scores)| scores.recall > 0.0);
        Series::line(name, points.map(|(threshold, scores)| (f64::from(*threshold), get_score(scores))).collect())
    };
    let series = vec![
        create_series("F1", |scores| scores.f1),
        create_series("precision", |scores| scores.precision),
        create_series("recall", |scores| scores.recall),
    ];
    let best_point = scores.best_conf.zip(scores.best_f1);
    let note = best_point
        .map_or("No detection is correct.".into(), |(conf, f1)| format!("The best F1 is {f1:.3}, with --conf {conf}."));
    Section::charts(
        "F1 against confidence",
        &note,
        &[Chart::with_axes(Axis::unit_interval("confidence"), Axis::unit_interval("score"), series)],
    )
}

/// Classes of `class_names` without scores are omitted.
fn build_precision_recall_section<'a>(scores: &Scores, class_names: impl Iterator<Item = &'a str>) -> Section {
    let create_curve = |name: &str| {
        let precisions = &scores.per_class.get(name)?.precisions;
        let get_recall = |index: usize| index as f64 / (precisions.len() - 1) as f64;
        Some(Series::line(
            name,
            precisions.iter().enumerate().map(|(index, &precision)| (get_recall(index), precision)).collect(),
        ))
    };
    let mut curves = class_names.filter_map(create_curve).peekable();
    let mut charts = Vec::new();
    while curves.peek().is_some() {
        let series = curves.by_ref().take(CURVES_PER_CHART).collect();
        charts.push(Chart::with_axes(Axis::unit_interval("recall"), Axis::unit_interval("precision"), series));
    }
    Section::charts("Precision and recall", "At an IoU of 0.5.", &charts)
}

/// `matches` has a list for each image. The classes that are not in `shown_classes` share one row and one column.
fn build_confusion_section(
    matches: &[Vec<ClassMatch>],
    shown_classes: &[usize],
    classes: &[String],
    score_threshold: f32,
) -> Section {
    let mut labels: Vec<&str> = shown_classes.iter().map(|&class| classes[class].as_str()).collect();
    labels.extend((shown_classes.len() < classes.len()).then_some("(other classes)"));
    labels.push("(background)");
    let get_index = |class: Option<usize>| match class {
        Some(class) => shown_classes.iter().position(|&shown| shown == class).unwrap_or(shown_classes.len()),
        None => labels.len() - 1,
    };
    let mut counts = vec![vec![0; labels.len()]; labels.len()];
    for entry in matches.iter().flatten() {
        counts[get_index(entry.true_class)][get_index(entry.predicted_class)] += 1;
    }
    let note = format!("Rows are labels, and columns are predictions that score above {score_threshold}.");
    Section::matrix("Confusion", &note, &labels, &counts)
}

/// Returns the indices of the classes with the most objects in `matches`, in ascending order.
fn select_shown_classes(matches: &[Vec<ClassMatch>], class_count: usize) -> Vec<usize> {
    let mut object_counts = vec![0_usize; class_count];
    matches.iter().flatten().filter_map(|entry| entry.true_class).for_each(|class| object_counts[class] += 1);
    let mut classes: Vec<usize> = (0..class_count).collect();
    classes.sort_by_key(|&class| Reverse(object_counts[class]));
    classes.truncate(MAX_SHOWN_CLASSES);
    classes.sort_unstable();
    classes
}

/// Labeled images, and a model's results on them.
#[derive(Clone, Copy)]
pub struct ScoredImages<'a> {
    pub samples: &'a [Sample],
    pub classes: &'a [String],
    pub pixel_range: PixelRange,
    pub predicts_boxes: bool,
    pub evaluation: &'a Evaluation,
}

impl ScoredImages<'_> {
    /// Returns image `image_index` with its ground truth, and with the outcomes of its `matches`.
    fn create_comparison(&self, image_index: usize, matches: &[ClassMatch]) -> Result<Vec<Thumbnail>> {
        let sample = &self.samples[image_index];
        let detections = &self.evaluation.detections[image_index];
        let mut labeled_image = sample.decode(self.pixel_range)?;
        let mut predicted_image = labeled_image.clone();
        if let Some(mask_file) = &sample.mask {
            overlay_mask(&mut labeled_image, &mask_file.decode(sample.size)?);
        }
        if let Some(mask) = &self.evaluation.masks[image_index] {
            overlay_mask(&mut predicted_image, mask);
        }
        sample.overlay_instance_masks(&mut labeled_image);
        for Instance { class, mask, .. } in matches.iter().filter_map(|entry| Some(&detections[entry.detection_index?]))
        {
            mask.iter().for_each(|mask| overlay_instance_mask(&mut predicted_image, mask, *class));
        }
        let objects = sample.objects.iter().map(|object| {
            let stroke = if object.is_ignored { Stroke::Dashed } else { Stroke::Solid };
            create_overlay(object.rect, sample.size, object.class, stroke, self.classes[object.class].clone())
        });
        let labels = objects.chain(create_ignored_region_overlays(&sample.ignored_regions, sample.size));
        let mut outcomes = Vec::new();
        for entry in matches.iter().filter(|_| self.predicts_boxes) {
            if let Some(object) = entry.object_index.filter(|_| entry.is_error()).map(|index| &sample.objects[index]) {
                outcomes.push(create_overlay(
                    object.rect,
                    sample.size,
                    MISSED_COLOR_INDEX,
                    Stroke::Dashed,
                    format!("missed {}", self.classes[object.class]),
                ));
            }
            if let Some(&Instance { rect, class, score, .. }) = entry.detection_index.map(|index| &detections[index]) {
                let color_index = if entry.is_error() { FALSE_COLOR_INDEX } else { TRUE_COLOR_INDEX };
                outcomes.push(create_overlay(
                    rect,
                    sample.size,
                    color_index,
                    Stroke::Solid,
                    format!("{} {score:.2}", self.classes[class]),
                ));
            }
        }
        Ok(vec![create_thumbnail(&labeled_image, labels)?, create_thumbnail(&predicted_image, outcomes)?])
    }

    /// Ranks the images by their number of wrong boxes, and then by their fraction of wrong pixels.
    fn build_worst_image_section(&self, matches: &[Vec<ClassMatch>]) -> Section {
        let count_errors = |image_index: usize| {
            let errors = matches[image_index].iter().filter(|entry| entry.is_error());
            self.predicts_boxes.then(|| errors.count())
        };
        let mut image_indices: Vec<usize> = (0..self.samples.len()).collect();
        image_indices.sort_by_cached_key(|&index| {
            Reverse((count_errors(index), self.evaluation.pixel_error_rates[index].to_bits()))
        });
        let create_figure = |&image_index: &usize| {
            let thumbnails = self.create_comparison(image_index, &matches[image_index]).ok()?;
            let source = &self.samples[image_index].source;
            let caption = match count_errors(image_index) {
                Some(error_count) => format!("{source}: {}", format_count(error_count, "error")),
                None => source.to_string(),
            };
            Some(Figure { thumbnails, caption, ..Figure::default() })
        };
        let figures: Vec<_> = image_indices.par_iter().take(WORST_IMAGE_COUNT).filter_map(create_figure).collect();
        let legend = [("true", TRUE_COLOR_INDEX), ("false", FALSE_COLOR_INDEX), ("missed", MISSED_COLOR_INDEX)];
        let legend = if self.predicts_boxes { &legend[..] } else { &[] };
        Section::figures_with_legend(
            "The worst images",
            "Labels on the left, and predictions on the right. Click to enlarge.",
            legend,
            &figures,
        )
    }

    /// The first section has the main scores.
    pub fn build_sections(&self) -> Vec<Section> {
        let Evaluation { scores, detections, .. } = self.evaluation;
        let score_threshold = scores.conf.unwrap_or_default() as f32;
        let images = self.samples.par_iter().zip(detections);
        let matches: Vec<_> =
            images.map(|(sample, detections)| match_classes(sample, detections, score_threshold)).collect();
        let mut sections = vec![build_headline_section(scores, self.predicts_boxes), build_class_section(scores)];
        if self.predicts_boxes {
            let shown_classes = select_shown_classes(&matches, self.classes.len());
            let class_names = shown_classes.iter().map(|&class| self.classes[class].as_str());
            sections.push(build_threshold_section(scores));
            sections.push(build_precision_recall_section(scores, class_names));
            sections.push(build_confusion_section(&matches, &shown_classes, self.classes, score_threshold));
        }
        sections.push(self.build_worst_image_section(&matches));
        sections
    }
}
