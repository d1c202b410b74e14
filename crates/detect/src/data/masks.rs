//! Attaching segmentation masks to samples, and inferring the class of each pixel value from the boxes.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use checkrail_engine::Size;
use checkrail_findings::{
    Code, DirectoryScan, FileReport, Finding, Level, Result, Summary, UNREAD_MASK_REASON, format_count,
};
use rayon::prelude::*;

use super::mask_file::{MaskFile, RGB_FLAG, VOID_VALUES, decode_pixel_values, report_unusable_mask};
use super::mask_search::{MaskSearch, find_masks};
use super::{ImageSource, Sample};
use crate::structures::Mask;

/// A file with more distinct values is a photo or an interpolated mask.
const MAX_DISTINCT_VALUES: usize = 256;
/// The number of grid points along a mask's longer side at which it is compared with the boxes.
const SAMPLE_GRID_SIZE: usize = 160;

/// The grid points that have one pixel value.
#[derive(Default)]
struct PointCounts {
    total: usize,
    /// By class index, the points that are inside a box of that class.
    inside_boxes: BTreeMap<usize, usize>,
}

/// By pixel value.
type ValueHistogram = BTreeMap<u32, PointCounts>;

/// Returns the histogram of one mask and the hash of its file, or `None` for a TFRecord example without a mask.
fn compute_value_histogram(sample: &Sample, source: &ImageSource) -> Result<Option<(ValueHistogram, u64)>> {
    let bytes = source.read_mask_bytes().map_err(|finding| finding.with_level(Level::Skipped))?;
    if bytes.is_empty() && source.record.is_some() {
        return Ok(None);
    }
    let (_, values) =
        decode_pixel_values(&bytes, Some(sample.size)).map_err(|cause| report_unusable_mask(source, cause))?;
    let mut histogram = ValueHistogram::new();
    for run in values.chunk_by(|first, second| first == second) {
        if histogram.insert(run[0], PointCounts::default()).is_none() && histogram.len() > MAX_DISTINCT_VALUES {
            return Err(report_unusable_mask(
                source,
                format!("it has more than {MAX_DISTINCT_VALUES} distinct values"),
            ));
        }
    }
    let Size { width, height } = sample.size;
    let stride = sample.size.longer_side().div_ceil(SAMPLE_GRID_SIZE);
    let list_grid_points = |[x1, y1, x2, y2]: [usize; 4]| {
        let list_range = move |start: usize, end: usize| (start.next_multiple_of(stride)..end).step_by(stride);
        list_range(y1, y2.min(height)).flat_map(move |y| list_range(x1, x2.min(width)).map(move |x| y * width + x))
    };
    list_grid_points([0, 0, width, height]).for_each(|point| histogram.entry(values[point]).or_default().total += 1);
    let points_in_boxes = sample.objects.iter().flat_map(|object| {
        list_grid_points(<[f32; 4]>::from(object.rect).map(|edge| edge as usize)).map(|point| (object.class, point))
    });
    for (class, point) in points_in_boxes.collect::<BTreeSet<_>>() {
        *histogram.entry(values[point]).or_default().inside_boxes.entry(class).or_default() += 1;
    }
    Ok(Some((histogram, xxhash_rust::xxh3::xxh3_64(&bytes))))
}

/// Maps each pixel value to the class whose boxes contain most of its points. Of several such classes, the one with the
/// smallest total box area is chosen.
fn infer_value_labels(histogram: &ValueHistogram, classes: &[String], findings: &mut Vec<Finding>) -> HashMap<u32, u8> {
    let count_box_points =
        |class: &usize| histogram.values().filter_map(|counts| counts.inside_boxes.get(class)).sum::<usize>();
    let mut labels = HashMap::from([(0, 0)]);
    let mut assignments = Vec::new();
    let mut unassigned = Vec::new();
    // In a binary mask, 255 is the foreground.
    let has_void = histogram.keys().any(|value| *value != 0 && !VOID_VALUES.contains(value));
    for (&value, PointCounts { total, inside_boxes }) in
        histogram.iter().filter(|(value, _)| **value != 0 && !(has_void && VOID_VALUES.contains(value)))
    {
        let max_count = inside_boxes.values().copied().max().unwrap_or(0);
        let candidates = inside_boxes.iter().filter(|&(_, &count)| 2 * count > *total && 10 * count >= 9 * max_count);
        let name = if value < RGB_FLAG { value.to_string() } else { format!("#{:06x}", value - RGB_FLAG) };
        match candidates.map(|(class, _)| *class).min_by_key(count_box_points) {
            Some(class) => {
                labels.insert(value, 1 + class as u8);
                assignments.push(format!("{name} is {}", classes[class]));
            }
            None => unassigned.push(name),
        }
    }
    findings.extend((!assignments.is_empty()).then(|| {
        Finding::note(Code::Masks, format!("mask values inferred from the boxes: {}", assignments.join(", ")))
    }));
    findings.extend((!unassigned.is_empty()).then(|| {
        let message = format!(
            "the masks' values {} are mostly outside the boxes of any one class, and count as void",
            unassigned.join(", ")
        );
        Finding::skipped(Code::Masks, message).hint("give those objects boxes, or set their pixels to 0 for background")
    }));
    labels
}

/// Moves the masks of `samples` in `directories` from the excluded files of `report` to the used ones.
fn record_mask_files(directories: &[PathBuf], samples: &[&mut Sample], report: &mut FileReport) {
    let masks = samples.iter().filter_map(|sample| sample.mask.as_ref()).filter(|mask| mask.source.record.is_none());
    let used: HashSet<&Path> = masks.map(|mask| &*mask.source.path).collect();
    let mut mask_report = FileReport { used: used.len(), ..FileReport::default() };
    let files = directories.iter().flat_map(|directory| DirectoryScan::recursive(directory).files);
    for file in files.filter(|file| !used.contains(&**file)) {
        mask_report.add_excluded(&file, "not a usable mask of a training or validation image");
    }
    report.excluded.retain(|note| note.reason != UNREAD_MASK_REASON);
    report.merge(mask_report);
}

/// Sets the mask of each of `samples`, and returns how many have one. `directory` overrides the default mask
/// directories.
pub fn attach_masks(
    samples: &mut [&mut Sample],
    classes: &[String],
    directory: Option<&str>,
    summary: &mut Summary,
) -> Result<usize> {
    if let Some(directory) = directory.map(Path::new) {
        directory.read_dir().map_err(|cause| Finding::cannot_read(directory, cause))?;
    }
    let findings = &mut summary.findings;
    let MaskSearch { paths, directories } = find_masks(samples, directory, findings);
    let get_source = |(sample, path): (&&mut Sample, Option<PathBuf>)| match sample.source.record {
        Some(_) => Some(sample.source.clone()),
        None => path.map(ImageSource::from),
    };
    let sources: Vec<Option<ImageSource>> = samples.iter().zip(paths).map(get_source).collect();
    let results = samples
        .par_iter()
        .zip(&sources)
        .map(|(sample, source)| source.as_ref().map_or(Ok(None), |source| compute_value_histogram(sample, source)));
    let mut total_histogram = ValueHistogram::new();
    let mut usable = Vec::new();
    for (index, result) in results.collect::<Vec<_>>().into_iter().enumerate() {
        let Some((histogram, content_hash)) = result.map_err(|finding| findings.push(finding)).unwrap_or(None) else {
            continue;
        };
        usable.push((index, content_hash));
        for (value, PointCounts { total, inside_boxes }) in histogram {
            let counts = total_histogram.entry(value).or_default();
            counts.total += total;
            inside_boxes.into_iter().for_each(|(class, count)| *counts.inside_boxes.entry(class).or_default() += count);
        }
    }
    if usable.is_empty() {
        return Ok(0);
    } else if classes.len() > Mask::MAX_CLASS_COUNT {
        let message = format!("masks support at most {} classes, got {}", Mask::MAX_CLASS_COUNT, classes.len());
        return Err(Finding::error(Code::Masks, message).hint("add --set segment=false"));
    }
    let labels = Arc::new(infer_value_labels(&total_histogram, classes, findings));
    for &(index, content_hash) in &usable {
        samples[index].mask =
            sources[index].clone().map(|source| MaskFile { source, label_by_value: labels.clone(), content_hash });
    }
    let missing_count = samples.len() - usable.len();
    findings.extend((missing_count > 0).then(|| {
        Finding::note(
            Code::Masks,
            format!("{} without a mask count as void, not as background", format_count(missing_count, "image")),
        )
    }));
    record_mask_files(&directories, samples, &mut summary.files);
    Ok(usable.len())
}
