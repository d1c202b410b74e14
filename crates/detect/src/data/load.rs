//! Loading a dataset: indexing it, validating every image, and applying the limits on skipped data.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use checkrail_findings::{Code, Counts, Finding, FindingPreview, Level, Result, format_count};
use rayon::prelude::*;

use super::boxes::{BoxStatistics, MIN_PATTERN_BOX_COUNT};
use super::classes::Classes;
use super::formats::Format;
use super::image_io::{ImageInfo, fit_pixel_range, probe_image};
use super::index::DatasetIndex;
use super::label_frame::FrameEvidence;
use super::record::{IndexEntry, Role};
use super::validate::ValidatedImage;
use super::{DatasetOptions, Sample, Splits, Summary};
use crate::structures::PixelRange;

const MAX_PREVIEWS_PER_CODE: usize = 3;

pub struct Dataset {
    /// By class index.
    pub classes: Vec<String>,
    /// Whether the data declares the order of `classes`, which are otherwise sorted.
    pub has_declared_order: bool,
    pub samples: Vec<Sample>,
    /// The range of its 16-bit and floating-point images.
    pub pixel_range: PixelRange,
    /// The label map, if the data was given as a `pipeline.config` that names one.
    pub label_map_path: Option<PathBuf>,
}

impl Dataset {
    /// Reads and validates everything under `path`. The counts and findings are added to `summary`, also on failure.
    pub fn load(path: &Path, options: &DatasetOptions, summary: &mut Summary) -> Result<Self> {
        let data = Self::load_ignoring_errors(path, options, summary)?;
        summary.ensure_no_errors().map(|()| data)
    }

    /// Like [`load`](Self::load), but findings at the error level do not fail it.
    pub(super) fn load_ignoring_errors(path: &Path, options: &DatasetOptions, summary: &mut Summary) -> Result<Self> {
        Ok(DatasetIndex::new(path, options, &mut summary.findings)?.validate(path, None, options, summary))
    }

    /// Like [`load`](Self::load), but the val split need not be readable: the run has other validation data, or none.
    pub(super) fn load_without_validation(
        path: &Path,
        options: &DatasetOptions,
        summary: &mut Summary,
    ) -> Result<Self> {
        let index = DatasetIndex::new(path, options, &mut summary.findings)?;
        let needed = index.get_splits().intersects(Splits::TRAIN).then_some(Splits::TRAIN | Splits::TEST);
        let data = index.validate(path, needed, options, summary);
        summary.ensure_no_errors().map(|()| data)
    }

    /// Loads the splits that `choose` selects among the declared ones, or every image if it returns `None`.
    pub(super) fn load_splits(
        path: &Path,
        options: &DatasetOptions,
        summary: &mut Summary,
        choose: impl FnOnce(Splits) -> Result<Option<Splits>>,
    ) -> Result<(Self, Option<Splits>)> {
        let mut index = DatasetIndex::new(path, options, &mut summary.findings)?;
        index.check_named_splits();
        let declared = index.get_splits() | index.inventory.get_splits_with_errors();
        // An empty index has errors of its own, which are more informative than a missing split.
        let chosen =
            if index.entries.is_empty() { None } else { choose(declared).map_err(|finding| finding.file(path))? };
        for entry in index.entries.extract_if(.., |entry| chosen.is_some_and(|chosen| !entry.splits.intersects(chosen)))
        {
            entry.list_files().for_each(|file| index.inventory.exclude_without_finding(file, "in another split"));
        }
        let data = index.validate(path, chosen, options, summary);
        summary.ensure_no_errors().map(|()| (data, chosen))
    }
}

fn probe_images(entries: &[IndexEntry]) -> Vec<Result<ImageInfo>> {
    let bar = indicatif::ProgressBar::new(entries.len() as u64);
    let probe_entry = |IndexEntry { source, records, .. }: &IndexEntry| {
        bar.inc(1);
        if let Some(error) = records.iter().find_map(|record| record.error.as_deref()) {
            return Err(error.clone());
        }
        probe_image(&source.read_image_bytes()?).map_err(|finding| source.attach_location(finding))
    };
    let infos = entries.par_iter().map(probe_entry).collect();
    bar.finish_and_clear();
    infos
}

impl DatasetIndex {
    fn check_named_splits(&mut self) {
        if std::mem::take(&mut self.has_named_splits) {
            self.entries.iter().for_each(|entry| self.inventory.claim_file(&entry.source.path));
            self.inventory.check_named_splits(self.get_splits());
        }
    }

    /// `needed` are the splits that must be usable, or `None` for all.
    fn validate(
        mut self,
        path: &Path,
        needed: Option<Splits>,
        options: &DatasetOptions,
        summary: &mut Summary,
    ) -> Dataset {
        self.check_named_splits();
        let Self { entries, declared_classes, declared_class_count, label_map_path, mut inventory, .. } = self;
        let infos = probe_images(&entries);
        let readable = || entries.iter().zip(&infos).filter_map(|(entry, info)| Some((entry, info.as_ref().ok()?)));
        let evidence = FrameEvidence::collect(
            readable().flat_map(|(entry, info)| entry.records.iter().map(move |record| (record, info))),
        );
        let validate_entry = |(entry, info)| ValidatedImage::new(entry, info, options, evidence);
        let validated: Vec<ValidatedImage> = entries.par_iter().zip(&infos).map(validate_entry).collect();
        let (pixel_range, range_findings) = fit_pixel_range(readable().map(|(_, info)| info));
        summary.previews.extend(collect_finding_previews(&entries, &validated, pixel_range));

        let mut object_counts = BTreeMap::new();
        for (entry, image) in entries.iter().zip(&validated) {
            image.findings.iter().for_each(|finding| inventory.add_finding(finding.clone()));
            match &image.sample {
                Ok(_) => inventory.use_sample(entry.splits, entry.list_files()),
                Err(finding) => inventory.skip_samples(1, entry.splits, entry.list_files(), finding.clone()),
            }
            let objects = image.objects.iter().filter(|object| object.annotation.role != Role::IgnoredRegion);
            objects.for_each(|object| *object_counts.entry(&*object.annotation.class.name).or_default() += 1);
        }
        let has_declared_order = !declared_classes.is_empty();
        let mut findings = range_findings;
        let classes = Classes::new(declared_classes, &object_counts, &mut findings);
        findings.extend(describe_labels(&entries, &validated, options).into_iter().map(|finding| finding.file(path)));
        if let Some(declared) = declared_class_count.filter(|&declared| declared != classes.names.len()) {
            let message = format!(
                "`num_classes` is {declared}, and these records have {}; the records take precedence",
                format_count(classes.names.len(), "class")
            );
            findings.push(Finding::note(Code::NotApplied, message).file(path));
        }
        // If the first column holds coordinates, the classes are many bare numbers, most of them without objects.
        let has_plausible_classes = classes.names.len() <= 30.max(2 * object_counts.len())
            || classes.names.iter().any(|name| name.parse::<u32>().is_err());
        let statistics = validated.iter().fold(BoxStatistics::default(), |total, image| total.merge(image.statistics));
        // A systematic error is reported first, because it causes the skipped samples.
        let systematic_error =
            statistics.check_encoding(options, has_plausible_classes).or_else(|| check_sizes(&validated));
        let first_new_finding = summary.findings.len();
        summary.findings.extend(systematic_error.map(|finding| finding.file(path)));
        inventory.close(needed, options.max_skipped, summary);
        summary.findings.append(&mut findings);
        let box_count = object_counts.values().sum();
        if summary.findings[first_new_finding..].iter().all(|finding| finding.level != Level::Error) {
            let error = check_box_limit(
                &entries,
                &validated,
                &summary.findings[first_new_finding..],
                box_count,
                options.max_skipped,
            );
            summary.findings.extend(error.map(|finding| finding.file(path)));
        }
        let samples: Vec<Sample> = validated.into_iter().filter_map(|image| image.into_sample(&classes)).collect();
        summary.counts = Counts::Images { images: samples.len(), boxes: box_count, classes: classes.names.clone() };
        Dataset { classes: classes.names, has_declared_order, samples, pixel_range, label_map_path }
    }
}

fn collect_finding_previews(
    entries: &[IndexEntry],
    validated: &[ValidatedImage],
    range: PixelRange,
) -> Vec<FindingPreview> {
    let mut by_code = BTreeMap::<Code, Vec<FindingPreview>>::new();
    for (IndexEntry { source, .. }, image) in entries.iter().zip(validated) {
        for (index, finding) in image.findings.iter().chain(image.sample.as_ref().err()).enumerate() {
            let previews = by_code.entry(finding.code).or_default();
            previews.extend((previews.len() < MAX_PREVIEWS_PER_CODE).then(|| {
                FindingPreview {
                    finding: finding.clone(),
                    image: source.path.clone(),
                    record: source.record.clone(),
                    white_level: range.white_level,
                    xyxy: image
                        .finding_boxes
                        .iter()
                        .find(|&&(finding_index, _)| finding_index == index)
                        .map(|&(_, rect)| rect.into()),
                }
            }));
        }
    }
    by_code.into_values().flatten().collect()
}

/// Returns an error if most images are not of the size that their labels declare.
fn check_sizes(validated: &[ValidatedImage]) -> Option<Finding> {
    let inferred = || validated.iter().filter(|image| image.is_size_inferred);
    let mut findings = inferred().flat_map(|image| image.findings.iter().chain(image.sample.as_ref().err()));
    let example = findings.find(|finding| finding.code == Code::SizeMismatch && !finding.hint.is_empty())?;
    let count = inferred().count();
    let message = format!(
        "{count} of the {} do not have the size that their labels declare, such as {}",
        format_count(validated.len(), "image"),
        example.format_with_location()
    );
    (2 * count > validated.len()).then(|| Finding::error(Code::SizeMismatch, message).hint(&example.hint))
}

fn is_skipped_box(finding: &&Finding) -> bool {
    let is_box_code = matches!(
        finding.code,
        Code::BadObject | Code::UnknownClass | Code::EmptyBox | Code::BoxOutside | Code::BoxConvention
    );
    finding.drops_data() && is_box_code && !finding.place.is_empty()
}

/// Returns an error if over `max_skipped` of the boxes of a split or of all data are skipped, or if none is left.
fn check_box_limit(
    entries: &[IndexEntry],
    validated: &[ValidatedImage],
    findings: &[Finding],
    box_count: usize,
    max_skipped: f64,
) -> Option<Finding> {
    let check = |scope: String, skipped: Vec<&Finding>, valid_count: usize| {
        let total = skipped.len() + valid_count;
        let is_exceeded = skipped.len() >= MIN_PATTERN_BOX_COUNT && skipped.len() as f64 > max_skipped * total as f64;
        is_exceeded
            .then(|| Finding::too_much_skipped(&format!("{} of the {total} boxes{scope}", skipped.len()), skipped))
    };
    let check_split = |(split, name): (Splits, &str)| {
        let images = || {
            entries.iter().zip(validated).filter(|(entry, _)| entry.splits.intersects(split)).map(|(_, image)| image)
        };
        let skipped = images().flat_map(|image| &image.findings).filter(is_skipped_box).collect();
        check(format!(" of the {name} split"), skipped, images().map(|image| image.objects.len()).sum())
    };
    let no_boxes = Finding::error(Code::NoBoxes, "this data holds no usable box");
    check(String::new(), findings.iter().filter(is_skipped_box).collect(), box_count)
        .or_else(|| entries.iter().map(|entry| entry.splits).collect::<Splits>().iter().find_map(check_split))
        .or((box_count == 0).then(|| no_boxes.hint("a detector is trained on boxes; export the labels with them")))
}

/// Returns the note on the number of objects with an outline, if there are any. It locates the first without one.
fn describe_segmentations(entries: &[IndexEntry], validated: &[ValidatedImage]) -> Option<Finding> {
    let objects = entries
        .iter()
        .zip(validated)
        .flat_map(|(entry, image)| image.objects.iter().map(move |object| (entry, object)));
    let objects = objects.filter(|(_, object)| object.annotation.role == Role::Object);
    let mask_count = objects.clone().filter(|(_, object)| object.segmentation.is_some()).count();
    let mut message =
        format!("{mask_count} of the {} have a polygon or a mask", format_count(objects.clone().count(), "object"));
    if let Some((entry, object)) = objects.clone().find(|(_, object)| object.segmentation.is_none()) {
        message +=
            &format!("; the others train only their boxes, such as {} of {}", object.annotation.location, entry.source);
    }
    (mask_count > 0).then(|| Finding::note(Code::InstanceMasks, message))
}

/// Returns the notes on what was read.
fn describe_labels(entries: &[IndexEntry], validated: &[ValidatedImage], options: &DatasetOptions) -> Vec<Finding> {
    let formats: BTreeSet<Format> =
        entries.iter().flat_map(|entry| &entry.records).map(|record| record.format).collect();
    let describe_format = |format: Format| match format {
        Format::Voc if !options.one_based => {
            Finding::note(Code::Format, format!("read as {format}, with coordinates as written and counted from 0"))
                .hint("for the Pascal VOC challenge's count from 1, add --set one_based=true")
        }
        _ => Finding::note(Code::Format, format!("read as {format}")),
    };
    let mut findings: Vec<Finding> = formats.into_iter().map(describe_format).collect();
    let annotations = || validated.iter().flat_map(|image| &image.objects).map(|object| object.annotation);
    let mut shape_counts = BTreeMap::new();
    annotations()
        .filter_map(|annotation| annotation.geometry.shape)
        .for_each(|shape| *shape_counts.entry(shape).or_insert(0) += 1);
    findings.extend(shape_counts.into_iter().map(|(shape, count)| {
        Finding::note(Code::ReducedShapes, format!("objects with {shape} are reduced to axis-aligned boxes: {count}"))
    }));
    findings.extend(describe_segmentations(entries, validated));
    let is_background = |image: &&ValidatedImage| {
        image.sample.is_ok() && image.objects.iter().all(|object| object.annotation.role != Role::Object)
    };
    let background_count = validated.iter().filter(is_background).count();
    findings.extend((background_count > 0).then(|| {
        Finding::note(
            Code::NoObjects,
            format!("images without objects, which are trained on as background: {background_count}"),
        )
    }));
    let ignored_count = annotations().filter(|annotation| annotation.role != Role::Object).count();
    findings.extend((ignored_count > 0).then(|| {
        let message = format!("ignored regions and difficult or crowd boxes, which count as neither foreground nor background: {ignored_count}");
        Finding::note(Code::IgnoredRegions, message)
    }));
    findings
}
