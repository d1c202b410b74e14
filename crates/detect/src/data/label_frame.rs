//! The coordinate frame of an image's boxes: the image size that they refer to, and whether they were drawn before or
//! after the EXIF orientation was applied.

use checkrail_engine::{Rect, Size};
use checkrail_findings::{Code, Finding, Level};

use super::image_io::ImageInfo;
use super::record::ImageRecord;
use super::{BoxUnits, DatasetOptions, LabelFrame, SizeMismatch};
use crate::structures::InstanceMask;
use crate::structures::rle::MAX_MASK_SIDE;
use crate::transforms::GeometricTransform;

/// A box may exceed an edge by this fraction of the image's side, plus two pixels, and still count as inside it.
const EDGE_TOLERANCE: f32 = 0.05;

/// Returns whether `rect`, whose corners may be in any order, is inside an image of `size`, within the tolerance.
pub fn is_within_image(rect: &Rect, size: Size<f32>) -> bool {
    let margin = size.map(|side| EDGE_TOLERANCE * side + 2.0);
    rect.x1.min(rect.x2) >= -margin.width
        && rect.y1.min(rect.y2) >= -margin.height
        && rect.x1.max(rect.x2) <= size.width + margin.width
        && rect.y1.max(rect.y2) <= size.height + margin.height
}

fn has_pixel_boxes(record: &ImageRecord) -> bool {
    record.annotations.iter().any(|annotation| annotation.geometry.encoding.units == BoxUnits::Pixels)
}

fn are_boxes_within(record: &ImageRecord, size: Size<f32>) -> bool {
    record.annotations.iter().all(|annotation| {
        is_within_image(&annotation.geometry.encoding.to_rect(annotation.geometry.coordinates, size), size)
    })
}

fn choose_frame(fits_oriented: bool, fits_stored: bool) -> Option<LabelFrame> {
    (fits_oriented != fits_stored).then_some(if fits_oriented { LabelFrame::Oriented } else { LabelFrame::Stored })
}

fn get_non_square_declared_size(record: &ImageRecord) -> Option<Size<f32>> {
    record.declared_size.filter(|size| size.width != size.height && size.width.min(size.height) > 0.0)
}

fn infer_from_boxes(record: &ImageRecord, info: &ImageInfo) -> Option<LabelFrame> {
    let oriented = info.get_oriented_size().to_f32();
    let stored = info.stored_size.to_f32();
    let is_same_scale = get_non_square_declared_size(record).is_none_or(|size| size == oriented || size == stored);
    (oriented != stored && is_same_scale)
        .then(|| choose_frame(are_boxes_within(record, oriented), are_boxes_within(record, stored)))?
}

fn infer_from_size(record: &ImageRecord, info: &ImageInfo) -> Option<LabelFrame> {
    let is_landscape = |size: Size<f32>| size.width > size.height;
    let is_declared_landscape = is_landscape(get_non_square_declared_size(record)?);
    let matches_declared = |size: Size| is_landscape(size.to_f32()) == is_declared_landscape;
    choose_frame(matches_declared(info.get_oriented_size()), matches_declared(info.stored_size))
}

/// The evidence from all images of a dataset that have an EXIF orientation. One tool labeled them, so the frame of the
/// unambiguous images is assumed for the others.
#[derive(Clone, Copy)]
pub struct FrameEvidence {
    /// The frame of the unambiguous images, if they agree.
    common_frame: Option<LabelFrame>,
    /// The tool declares the stored size although it draws on the oriented image, so declared sizes are no evidence.
    is_size_misleading: bool,
}

impl FrameEvidence {
    pub fn collect<'a>(records: impl Iterator<Item = (&'a ImageRecord, &'a ImageInfo)>) -> Self {
        let frames: Vec<_> =
            records.map(|(record, info)| [infer_from_boxes(record, info), infer_from_size(record, info)]).collect();
        let is_size_misleading = frames.contains(&[Some(LabelFrame::Oriented), Some(LabelFrame::Stored)])
            && frames.iter().all(|[by_boxes, _]| *by_boxes != Some(LabelFrame::Stored));
        let mut inferred =
            frames.iter().filter_map(|[by_boxes, by_size]| by_boxes.or(by_size.filter(|_| !is_size_misleading)));
        let common_frame = inferred.next().filter(|&first| inferred.all(|frame| frame == first));
        Self { common_frame, is_size_misleading }
    }

    fn infer_frame(self, record: &ImageRecord, info: &ImageInfo) -> Option<LabelFrame> {
        let by_size = || infer_from_size(record, info).filter(|_| !self.is_size_misleading);
        infer_from_boxes(record, info).or_else(by_size).or(self.common_frame)
    }
}

pub struct LabelCoordinateFrame {
    /// The image size that the coordinates refer to. A label file may declare a fractional one.
    pub label_size: Size<f32>,
    /// From the image as the labeling tool displayed it to the EXIF-oriented image.
    transform: GeometricTransform,
    /// Whether the image has an EXIF orientation, and it is unknown whether the labeling tool applied it.
    pub is_ambiguous: bool,
    /// Whether a size mismatch was resolved from the boxes, without the setting `size_mismatch`.
    pub is_size_inferred: bool,
}

impl LabelCoordinateFrame {
    /// Returns the frame of `record`, or an error if a size mismatch cannot be resolved.
    pub fn infer(
        record: &ImageRecord,
        info: &ImageInfo,
        options: &DatasetOptions,
        evidence: FrameEvidence,
        findings: &mut Vec<Finding>,
    ) -> Result<Self, Finding> {
        let tag = info.orientation.to_exif();
        let known_frame = options.label_frame.or(record.label_frame).or_else(|| evidence.infer_frame(record, info));
        let is_stored_frame = tag != 1 && known_frame == Some(LabelFrame::Stored);
        let is_ambiguous = tag != 1 && known_frame.is_none() && !record.annotations.is_empty();
        let transform = match is_stored_frame {
            true => info.get_exif_transform(),
            false => GeometricTransform::identity(info.get_oriented_size()),
        };
        let image_size = transform.source_size.to_f32();
        let mut frame = Self { label_size: image_size, transform, is_ambiguous, is_size_inferred: false };
        if is_ambiguous {
            let message = format!(
                "this image has the EXIF orientation {tag}, and it is ambiguous whether its boxes were drawn before or after applying it; after is assumed"
            );
            let hint = "`checkrail check DATA --draw DIR` draws both alternatives; choose with --set label_frame=upright or stored";
            findings.push(Finding::note(Code::Orientation, message).hint(hint));
        } else if is_stored_frame && options.label_frame.is_none() {
            let message =
                format!("the boxes were drawn on the stored pixels, so the EXIF orientation {tag} is applied to them");
            findings.push(Finding::repaired(Code::Orientation, message));
        }
        match record.declared_size {
            Some(declared_size) if declared_size.width <= 0.0 || declared_size.height <= 0.0 => {
                let message = format!("the labels declare no size; the image's size, {image_size}, is used");
                findings.push(Finding::repaired(Code::MissingSize, message));
            }
            Some(declared_size) if record.label_frame.is_some() && declared_size == info.stored_size.to_f32() => {}
            Some(declared_size) if declared_size != image_size => {
                findings.push(frame.resolve_size_mismatch(record, declared_size, options.size_mismatch)?);
            }
            _ => {}
        }
        Ok(frame)
    }

    /// Maps `rect` from this frame to pixels of the EXIF-oriented image, and clips it to the image.
    pub fn to_oriented_image(&self, rect: Rect) -> Rect {
        self.transform.apply_to_box(self.scale_to_image(rect).clip_to_image(self.transform.source_size.to_f32()))
    }

    /// [`to_oriented_image`](Self::to_oriented_image) without the clipping.
    pub fn to_oriented_image_unclipped(&self, rect: Rect) -> Rect {
        self.transform.apply_to_box(self.scale_to_image(rect))
    }

    /// Maps a point `[x, y]` from this frame to pixels of the EXIF-oriented image.
    pub fn map_point(&self, [x, y]: [f32; 2]) -> [f32; 2] {
        let Rect { x1, y1, .. } = self.scale_to_image(Rect::new(x, y, x, y));
        self.transform.apply_to_point([x1, y1])
    }

    /// Maps `mask` to the EXIF-oriented image, and clips it. It refers to an image of `image_size`, or else of this
    /// frame's size.
    pub fn map_mask(&self, mask: &InstanceMask, image_size: Option<Size>) -> InstanceMask {
        let label_size = self.label_size.map(|side| (side.round() as usize).min(MAX_MASK_SIDE));
        let source_size = image_size.unwrap_or(label_size).map(|side| side.max(1));
        GeometricTransform { source_size, ..self.transform }.apply_to_instance_mask(mask)
    }

    pub fn get_oriented_size(&self) -> Size {
        self.transform.get_output_size()
    }

    fn scale_to_image(&self, rect: Rect) -> Rect {
        let image_size = self.transform.source_size.to_f32();
        rect.scale(image_size.zip_with(self.label_size, |image_side, label_side| image_side / label_side).into())
    }

    /// Applies the `configured` action, or else the one that the boxes support, and returns the finding that reports it.
    fn resolve_size_mismatch(
        &mut self,
        record: &ImageRecord,
        declared_size: Size<f32>,
        configured: Option<SizeMismatch>,
    ) -> Result<Finding, Finding> {
        let image_size = self.transform.source_size.to_f32();
        let sizes = format!("the labels declare {declared_size}, and the image is {image_size}");
        let is_close = |first: f32, second: f32| (first / second - 1.0).abs() < 0.02;
        let is_negligible = !has_pixel_boxes(record)
            || (is_close(declared_size.width, image_size.width) && is_close(declared_size.height, image_size.height));
        let is_transposed = declared_size == image_size.transpose();
        let has_same_aspect_ratio =
            is_close(declared_size.width / declared_size.height, image_size.width / image_size.height);
        let inferred = match (are_boxes_within(record, declared_size), are_boxes_within(record, image_size)) {
            _ if is_negligible => Some(SizeMismatch::Ignore),
            (_, true) if is_transposed => Some(SizeMismatch::Ignore),
            (false, true) => Some(SizeMismatch::Ignore),
            (true, fits_image) if !is_transposed && (!fits_image || has_same_aspect_ratio) => {
                Some(SizeMismatch::Rescale)
            }
            _ => None,
        };
        let hint = "look with `checkrail check DATA --draw DIR`; --set size_mismatch=rescale scales such boxes to the image, and =ignore takes them as written";
        let action = match configured.or(inferred) {
            Some(SizeMismatch::Rescale) => {
                self.label_size = declared_size;
                "the boxes are scaled to the image"
            }
            Some(SizeMismatch::Ignore) => "the boxes are taken as written",
            None => {
                let message = format!("{sizes}; the boxes do not determine which size they refer to");
                return Err(Finding::skipped(Code::SizeMismatch, message).hint(hint));
            }
        };
        self.is_size_inferred = configured.is_none() && !is_negligible && !is_transposed;
        Ok(Finding::new(Level::Repaired, Code::SizeMismatch, format!("{sizes}; {action}"))
            .hint(if self.is_size_inferred { hint } else { "" }))
    }
}
