//! Validating and repairing boxes, and detecting a dataset whose boxes have another encoding than assumed.

use checkrail_engine::{Rect, Size};
use checkrail_findings::{Code, Finding};

use super::geometry::{BoxEncoding, Geometry};
use super::label_frame::{LabelCoordinateFrame, is_within_image};
use super::record::{ImageRecord, RawAnnotation};
use super::segmentations::check_segmentation;
use super::{BoxFormat, BoxUnits, DatasetOptions};
use crate::structures::{RectIndex, Segmentation};

const BOX_ENCODINGS: [BoxEncoding; 6] = [
    BoxEncoding::in_pixels(BoxFormat::Xyxy),
    BoxEncoding::in_pixels(BoxFormat::Xywh),
    BoxEncoding::in_pixels(BoxFormat::Cxcywh),
    BoxEncoding::normalized(BoxFormat::Xyxy),
    BoxEncoding::normalized(BoxFormat::Xywh),
    BoxEncoding::normalized(BoxFormat::Cxcywh),
];
/// Two boxes with a higher IoU probably label one object.
const REPEATED_BOX_IOU: f32 = 0.9;
/// It bounds the time for an image in which thousands of boxes share a corner.
const MAX_COMPARED_BOX_COUNT: usize = 64;
/// The minimum number of boxes from which a systematic error is inferred.
pub const MIN_PATTERN_BOX_COUNT: usize = 5;

/// The number of boxes that are plausible as they are read, and under each of [`BOX_ENCODINGS`].
#[derive(Clone, Copy, Default)]
pub struct BoxStatistics {
    box_count: usize,
    usable_count: usize,
    plausible_count: usize,
    plausible_counts: [usize; BOX_ENCODINGS.len()],
    /// Boxes that cross an edge of the image by more than rounding does: as they are read, and with the top left corner
    /// and the center exchanged.
    crossing_count: usize,
    shifted_crossing_count: usize,
    encoding: Option<BoxEncoding>,
}

fn is_plausible(rect: &Rect, size: Size<f32>) -> bool {
    rect.width() >= 0.99 && rect.height() >= 0.99 && is_within_image(rect, size)
}

fn crosses_edge(rect: &Rect, Size { width, height }: Size<f32>) -> bool {
    let [margin_x, margin_y] = [rect.width(), rect.height()].map(|side| (0.05 * side).max(1.01));
    rect.x1 < -margin_x || rect.y1 < -margin_y || rect.x2 > width + margin_x || rect.y2 > height + margin_y
}

/// Returns `encoding` with the top left corner and the center exchanged.
fn shift_origin(encoding: BoxEncoding) -> BoxEncoding {
    let format = match encoding.format {
        BoxFormat::Xywh => BoxFormat::Cxcywh,
        BoxFormat::Cxcywh => BoxFormat::Xywh,
        BoxFormat::Xyxy => BoxFormat::Xyxy,
    };
    BoxEncoding { format, ..encoding }
}

impl BoxStatistics {
    fn from_box(geometry: &Geometry, raw_rect: &Rect, size: Size<f32>, is_usable: bool) -> Self {
        let to_rect = |encoding: BoxEncoding| encoding.to_rect(geometry.coordinates, size);
        Self {
            box_count: 1,
            usable_count: is_usable.into(),
            plausible_count: is_plausible(raw_rect, size).into(),
            plausible_counts: BOX_ENCODINGS.map(|encoding| is_plausible(&to_rect(encoding), size).into()),
            crossing_count: crosses_edge(raw_rect, size).into(),
            shifted_crossing_count: crosses_edge(&to_rect(shift_origin(geometry.encoding)), size).into(),
            encoding: Some(geometry.encoding),
        }
    }

    pub fn merge(self, other: Self) -> Self {
        Self {
            box_count: self.box_count + other.box_count,
            usable_count: self.usable_count + other.usable_count,
            plausible_count: self.plausible_count + other.plausible_count,
            plausible_counts: std::array::from_fn(|index| self.plausible_counts[index] + other.plausible_counts[index]),
            crossing_count: self.crossing_count + other.crossing_count,
            shifted_crossing_count: self.shifted_crossing_count + other.shifted_crossing_count,
            encoding: self.encoding.or(other.encoding),
        }
    }

    /// Returns an error if boxes cross the edges on two sides only, as they do when all are off by half their size.
    fn check_origin(&self, encoding: BoxEncoding) -> Option<Finding> {
        let Self { box_count, crossing_count, shifted_crossing_count, .. } = *self;
        let is_pattern = crossing_count >= MIN_PATTERN_BOX_COUNT
            && 100 * crossing_count >= box_count
            && 20 * shifted_crossing_count < crossing_count;
        let (edges, origin) = match encoding.format {
            BoxFormat::Cxcywh => ("left or top", "top left corner"),
            _ => ("right or bottom", "center"),
        };
        let [format, other] = [encoding.format, shift_origin(encoding).format];
        let message = format!(
            "read as {format}, {crossing_count} of the {box_count} boxes cross the {edges} edge of their images, and as {other} they fit: x and y seem to be each box's {origin}"
        );
        let hint = format!(
            "add --set box_format={other}, and look with `checkrail check DATA --draw DIR`; --set box_format={format} accepts them as they are"
        );
        is_pattern.then(|| Finding::error(Code::BoxConvention, message).hint(hint))
    }

    /// Returns an error if the boxes are systematically misread. An explicit `box_format` is trusted. Without
    /// `has_plausible_classes`, the columns are misread too, and no other encoding is suggested.
    pub fn check_encoding(&self, options: &DatasetOptions, has_plausible_classes: bool) -> Option<Finding> {
        let encoding @ BoxEncoding { format, units } = self.encoding?;
        let implausible_count = self.box_count - self.plausible_count;
        // Ties go to the encoding that is closest to the current one.
        let fitting = BOX_ENCODINGS
            .into_iter()
            .zip(self.plausible_counts)
            .filter(|&(_, count)| 20 * count >= 19 * self.box_count);
        let best_fit = fitting.max_by_key(|&(other, count)| (count, other.format == format, other.units == units));
        let has_pattern = self.box_count >= MIN_PATTERN_BOX_COUNT;
        let is_checked = (has_pattern && options.box_format.is_none()) || self.usable_count == 0;
        let hint = match best_fit {
            _ if !has_plausible_classes && 2 * implausible_count > self.box_count && is_checked => {
                "the first number of a row does not look like a class index; convert the labels to a format of docs/data.md".into()
            }
            Some((BoxEncoding { format, units }, _)) if 5 * implausible_count > self.box_count && is_checked => format!(
                "they fit as {format} in {units}: add --set box_format={format} --set box_units={units}, and look with `checkrail check DATA --draw DIR`"
            ),
            None if 2 * implausible_count > self.box_count && is_checked && has_pattern => format!(
                "check the order of the numbers, and that the labels belong to these images; --set box_format={format} accepts them as they are"
            ),
            _ => return self.check_origin(encoding).filter(|_| options.box_format.is_none()),
        };
        let message = format!(
            "read as {format} in {units}, {implausible_count} of the {} boxes have a negative size, are under a pixel wide, or are far outside their images",
            self.box_count
        );
        Some(Finding::error(Code::BoxConvention, message).hint(hint))
    }
}

/// An annotation, with its box and its outline in pixels of the EXIF-oriented image.
pub struct ValidObject<'a> {
    pub annotation: &'a RawAnnotation,
    pub rect: Rect,
    pub segmentation: Option<Segmentation>,
}

pub struct CheckedBoxes<'a> {
    pub valid_boxes: Vec<ValidObject<'a>>,
    /// Pairs of an index into the findings and the box that this finding describes.
    pub finding_boxes: Vec<(usize, Rect)>,
    pub statistics: BoxStatistics,
    /// Whether a box was dropped although its object is probably in the image.
    pub has_dropped_objects: bool,
}

/// Makes the box of `annotation` the subject of `finding`.
fn describe_box(annotation: &RawAnnotation, finding: Finding) -> Finding {
    let message =
        format!("the `{}` box {:?} {}", annotation.class.name, annotation.geometry.coordinates, finding.message);
    Finding { message, ..finding }.place(annotation.location)
}

/// Returns a note for each of `objects` whose box nearly equals an earlier one.
fn find_repeated_boxes<'a, 'b>(objects: &'b [ValidObject<'a>]) -> impl Iterator<Item = (&'b ValidObject<'a>, Finding)> {
    // Such boxes have close top left corners, whereas nested boxes only share their centers.
    let to_corner =
        |rect: Rect, fraction: f32| Rect::from_center_size([rect.x1, rect.y1], rect.size().map(|side| fraction * side));
    let corner_index = RectIndex::new(objects.iter().map(|object| to_corner(object.rect, 0.0)));
    objects.iter().enumerate().filter_map(move |(index, object)| {
        let neighbors = corner_index.find_intersecting(&to_corner(object.rect, 0.25)).take(MAX_COMPARED_BOX_COUNT);
        let is_repeat = |&other: &usize| {
            other < index
                && objects[other].annotation.role == object.annotation.role
                && objects[other].rect.iou(&object.rect) > REPEATED_BOX_IOU
        };
        let ValidObject { annotation: earlier, rect, .. } = objects[neighbors.filter(is_repeat).min()?];
        let finding = if earlier.class != object.annotation.class {
            Finding::note(
                Code::ConflictingClasses,
                format!("is also labeled `{}` at {}; both are used", earlier.class.name, earlier.location),
            )
            .hint("remove one, unless the object has both classes")
        } else {
            let relation = if rect == object.rect {
                "occurs twice".into()
            } else {
                format!("nearly equals the one at {}", earlier.location)
            };
            Finding::note(Code::DuplicateBox, format!("{relation}; both are used"))
                .hint("remove one, unless there are two objects")
        };
        Some((object, finding))
    })
}

/// Converts the annotations of `record` from `frame` to pixels, and appends a finding for each repaired or dropped box.
pub fn check_boxes<'a>(
    record: &'a ImageRecord,
    frame: &LabelCoordinateFrame,
    options: &DatasetOptions,
    findings: &mut Vec<Finding>,
) -> CheckedBoxes<'a> {
    let mut checked = CheckedBoxes {
        valid_boxes: Vec::new(),
        finding_boxes: Vec::new(),
        statistics: BoxStatistics::default(),
        has_dropped_objects: !record.object_errors.is_empty(),
    };
    let size @ Size { width, height } = frame.label_size;
    for annotation in &record.annotations {
        let Geometry { coordinates, encoding, .. } = annotation.geometry;
        let mut raw_rect = encoding.to_rect(coordinates, size);
        if options.one_based && encoding == BoxEncoding::XYXY_PIXELS {
            raw_rect.x1 -= 1.0;
            raw_rect.y1 -= 1.0;
        }
        let Rect { x1, y1, x2, y2 } = raw_rect;
        let ordered = Rect::new(x1.min(x2), y1.min(y2), x1.max(x2), y1.max(y2));
        let rect = ordered.clip_to_image(size);
        let oriented = frame.to_oriented_image(rect);
        let mut report = |finding: Finding| {
            checked.finding_boxes.push((findings.len(), oriented));
            findings.push(describe_box(annotation, finding));
        };
        let other_units = if encoding.units == BoxUnits::Pixels { BoxUnits::Normalized } else { BoxUnits::Pixels };
        let in_other_units = (rect.width().max(rect.height()) < 0.99
            || !is_within_image(&ordered, size.map(|side| 3.0 * side)))
            && is_plausible(&BoxEncoding { units: other_units, ..encoding }.to_rect(coordinates, size), size);
        let previous_count = checked.valid_boxes.len();
        if !raw_rect.is_finite() {
            report(Finding::skipped(Code::BadObject, "is not finite").hint("correct or remove it"));
            checked.has_dropped_objects = true;
        } else if in_other_units {
            let message = format!("seems to be in {}, and this format is read in {}", other_units, encoding.units);
            report(
                Finding::skipped(Code::BoxConvention, message)
                    .hint(format!("convert it; if this applies to every box, add --set box_units={other_units}")),
            );
            checked.has_dropped_objects = true;
        } else if ordered.width().min(ordered.height()) < 1e-2 {
            report(
                Finding::skipped(Code::EmptyBox, "has no area")
                    .hint("correct or remove it; the image's other boxes are used"),
            );
        } else if rect.width().min(rect.height()) < 1e-2 {
            report(
                Finding::skipped(Code::BoxOutside, format!("is outside the {width}x{height} image"))
                    .hint("correct or remove it"),
            );
        } else {
            if ordered != raw_rect {
                report(Finding::repaired(Code::SwappedCorners, "has its corners swapped, and they are reordered"));
            }
            let overshoot =
                [-ordered.x1, -ordered.y1, ordered.x2 - width, ordered.y2 - height].into_iter().fold(0.0, f32::max);
            // The tolerance allows for normalized coordinates that are rounded to a few digits.
            if overshoot > 1e-5 * width.max(height) {
                report(Finding::repaired(
                    Code::ClippedBox,
                    format!("crosses the edge of the {width}x{height} image by {overshoot:.2} px, and is clipped"),
                ));
            }
            let segmentation = check_segmentation(&annotation.geometry, oriented, frame, report);
            checked.valid_boxes.push(ValidObject { annotation, rect: oriented, segmentation });
        }
        // An accidental click gives a box without area under any encoding, so it is no evidence.
        if raw_rect.area() != 0.0 {
            let statistics = BoxStatistics::from_box(
                &annotation.geometry,
                &raw_rect,
                size,
                checked.valid_boxes.len() > previous_count,
            );
            checked.statistics = checked.statistics.merge(statistics);
        }
    }
    for (object, finding) in find_repeated_boxes(&checked.valid_boxes) {
        checked.finding_boxes.push((findings.len(), object.rect));
        findings.push(describe_box(object.annotation, finding));
    }
    checked
}
