//! Validating one image's labels against the image.

use std::collections::{HashMap, HashSet};

use checkrail_engine::Rect;
use checkrail_findings::{Code, Finding, Level, Result};

use super::boxes::{BoxStatistics, ValidObject, check_boxes};
use super::classes::Classes;
use super::format::Format;
use super::image_io::ImageInfo;
use super::label_frame::{FrameEvidence, LabelCoordinateFrame};
use super::record::{ImageRecord, IndexEntry, Role};
use super::{BoxUnits, DatasetOptions, Sample};
use crate::structures::Annotation;
use crate::transforms::GeometricTransform;

/// The result of validating one image.
pub struct ValidatedImage<'a> {
    /// The sample without its objects, or the finding for which the image is skipped.
    pub sample: Result<Sample>,
    pub objects: Vec<ValidObject<'a>>,
    pub findings: Vec<Finding>,
    /// Pairs of an index into `findings` and the box that this finding describes.
    pub finding_boxes: Vec<(usize, Rect)>,
    pub statistics: BoxStatistics,
    pub is_size_inferred: bool,
}

fn round_to_pixels(rect: Rect) -> [i64; 4] {
    <[f32; 4]>::from(rect).map(|edge| edge.round() as i64)
}

/// Returns the rounded boxes of each class.
fn index_by_class<'a>(objects: &[ValidObject<'a>]) -> HashMap<&'a str, HashSet<[i64; 4]>> {
    let mut boxes: HashMap<&str, HashSet<[i64; 4]>> = HashMap::new();
    for &ValidObject { annotation, rect, .. } in objects {
        boxes.entry(&annotation.class.name).or_default().insert(round_to_pixels(rect));
    }
    boxes
}

impl<'a> ValidatedImage<'a> {
    pub fn new(
        entry: &'a IndexEntry,
        info: &Result<ImageInfo>,
        options: &DatasetOptions,
        evidence: FrameEvidence,
    ) -> Self {
        let mut image = Self {
            sample: Ok(Sample::default()),
            objects: Vec::new(),
            findings: Vec::new(),
            finding_boxes: Vec::new(),
            statistics: BoxStatistics::default(),
            is_size_inferred: false,
        };
        let sample =
            info.as_ref().map_err(Finding::clone).and_then(|info| image.validate(entry, info, options, evidence));
        if sample.is_err() {
            image.objects.clear();
        }
        Self { sample: sample.map_err(|finding| finding.with_level(Level::Skipped)), ..image }
    }

    fn validate(
        &mut self,
        entry: &'a IndexEntry,
        info: &ImageInfo,
        options: &DatasetOptions,
        evidence: FrameEvidence,
    ) -> Result<Sample> {
        let mut sample = Sample {
            source: entry.source.clone(),
            size: info.get_oriented_size(),
            splits: entry.splits,
            id: info.id,
            coco_file: entry
                .records
                .iter()
                .find(|record| record.format == Format::Coco)
                .map(|record| record.file.clone()),
            ..Sample::default()
        };
        self.findings.extend(info.truncation_finding.clone().map(|finding| entry.source.attach_location(finding)));
        let mut has_dropped_objects = false;
        let mut is_frame_ambiguous = false;
        for record in &entry.records {
            // A finding about a whole image names the label file, or the image where the file labels many.
            let locate = |finding: Finding| match finding.place.is_empty() && !record.format.has_file_per_image() {
                true => entry.source.attach_location(finding),
                false => finding.file(&record.file),
            };
            let mut findings = Vec::new();
            let frame = LabelCoordinateFrame::infer(record, info, options, evidence, &mut findings)
                .inspect_err(|_| self.is_size_inferred = true)
                .map_err(locate)?;
            let checked = check_boxes(record, &frame, options, &mut findings);
            self.finding_boxes
                .extend(checked.finding_boxes.iter().map(|&(index, rect)| (self.findings.len() + index, rect)));
            self.findings.extend(findings.into_iter().map(locate).chain(record.object_errors.iter().cloned()));
            self.statistics = self.statistics.merge(checked.statistics);
            self.is_size_inferred |= frame.is_size_inferred;
            has_dropped_objects |= checked.has_dropped_objects;
            is_frame_ambiguous |= frame.is_ambiguous;
            let hard_negatives = record.hard_negative_boxes.iter().map(|&rect| frame.to_oriented_image_unclipped(rect));
            sample.hard_negative_boxes.extend(hard_negatives);
            self.add_objects(checked.valid_boxes, record, entry)?;
        }
        if has_dropped_objects && self.objects.is_empty() {
            let finding = Finding::skipped(
                Code::BadObject,
                "none of this image's objects could be read, and it would be trained on as background",
            );
            return Err(entry.source.attach_location(finding.hint("correct its labels")));
        }
        let oriented_to_stored = GeometricTransform::resize(sample.size, info.stored_size);
        let reinterpret_as_stored = |&ValidObject { annotation, rect, .. }: &ValidObject| {
            let is_normalized = annotation.geometry.encoding.units == BoxUnits::Normalized;
            let stored_rect = if is_normalized { oriented_to_stored.apply_to_box(rect) } else { rect };
            info.get_exif_transform().apply_to_box(stored_rect)
        };
        let objects = self.objects.iter().filter(|object| object.annotation.role != Role::IgnoredRegion);
        sample.alternate_exif_boxes = is_frame_ambiguous.then(|| objects.map(reinterpret_as_stored).collect());
        Ok(sample)
    }

    /// Adds the boxes of `record`. Several files may repeat an image's boxes, or label different classes in it, but
    /// different boxes of one class are a conflict.
    fn add_objects(
        &mut self,
        mut objects: Vec<ValidObject<'a>>,
        record: &ImageRecord,
        entry: &IndexEntry,
    ) -> Result<()> {
        if !self.objects.is_empty() {
            let known = index_by_class(&self.objects);
            let is_conflict =
                |(class, boxes): &(&str, HashSet<[i64; 4]>)| known.get(class).is_some_and(|known| known != boxes);
            let is_continuation =
                entry.records.iter().all(|other| other.file == record.file && other.names == record.names);
            if !is_continuation && index_by_class(&objects).into_iter().any(|class| is_conflict(&class)) {
                let message = format!(
                    "{} and {} give this image different boxes of one class",
                    entry.records[0].file.display(),
                    record.file.display()
                );
                let hint =
                    "remove the labels that are out of date, or give the file or directory of the current ones as DATA";
                return Err(entry.source.attach_location(Finding::skipped(Code::DuplicateImage, message).hint(hint)));
            }
            objects.retain(|&ValidObject { annotation, rect, .. }| {
                known.get(&*annotation.class.name).is_none_or(|boxes| !boxes.contains(&round_to_pixels(rect)))
            });
        }
        self.objects.extend(objects);
        Ok(())
    }

    pub fn into_sample(self, classes: &Classes) -> Option<Sample> {
        let mut sample = self.sample.ok()?;
        for ValidObject { annotation, rect, segmentation } in self.objects {
            match annotation.role {
                Role::IgnoredRegion => sample.ignored_regions.push(rect),
                role => sample.objects.push(Annotation {
                    rect,
                    class: classes.indices[&annotation.class.name],
                    is_ignored: role == Role::Ignored,
                    segmentation,
                }),
            }
        }
        Some(sample)
    }
}
