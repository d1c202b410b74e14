//! Validating an object's polygons or mask against its box and its image.

use checkrail_engine::{Rect, Size};
use checkrail_findings::{Code, Finding};

use super::BoxUnits;
use super::geometry::{Geometry, RawSegmentation};
use super::label_frame::LabelCoordinateFrame;
use crate::structures::polygon::{is_degenerate, is_self_crossing};
use crate::structures::{Polygon, Segmentation};

/// A mask whose bounds have a lower IoU with its box belongs to another object or coordinate frame.
pub const MIN_BOX_IOU: f32 = 0.5;
/// Vertices are clamped to this many image sides beyond the image, which bounds the time of rasterization.
const MAX_OVERSHOOT: f32 = 1.0;
const BOX_ONLY_HINT: &str = "correct or remove it; until then the object trains only its box";

/// Returns the IoU of a mask's `bounds` and a box, with a tolerance of one pixel on each edge.
pub fn compute_bounds_iou(bounds: Rect, rect: Rect) -> f32 {
    let expand = |rect: Rect| Rect::from_center_size(rect.center(), rect.size().map(|side| side + 2.0));
    expand(bounds).iou(&expand(rect))
}

/// Returns those of `polygons` that enclose an area, in pixels of the EXIF-oriented image.
fn check_polygons(
    polygons: &[Polygon],
    units: BoxUnits,
    frame: &LabelCoordinateFrame,
    report: &mut impl FnMut(Finding),
) -> Option<Segmentation> {
    let scale = if units == BoxUnits::Normalized { frame.label_size } else { Size::square(1.0) };
    let [scales, sides] = [scale, frame.label_size].map(<[f32; 2]>::from);
    let map_vertex = |vertex: &[f32; 2]| {
        let clamp = |axis: usize| {
            (vertex[axis] * scales[axis]).max(-MAX_OVERSHOOT * sides[axis]).min((1.0 + MAX_OVERSHOOT) * sides[axis])
        };
        frame.map_point([0, 1].map(clamp))
    };
    let mut valid: Vec<Polygon> = polygons.iter().map(|polygon| polygon.iter().map(map_vertex).collect()).collect();
    valid.retain(|polygon| !is_degenerate(polygon));
    if valid.len() < polygons.len() {
        let hint = if valid.is_empty() { BOX_ONLY_HINT } else { "remove it; the object's other polygons are used" };
        report(Finding::skipped(Code::DegeneratePolygon, "has a polygon that encloses no area").hint(hint));
    }
    if valid.iter().any(|polygon| is_self_crossing(polygon)) {
        let finding = Finding::note(Code::SelfCrossingPolygon, "has a polygon whose edges cross");
        report(finding.hint(
            "as in COCO, a region that it encloses twice is outside the mask; reorder the vertices if that is wrong",
        ));
    }
    (!valid.is_empty()).then(|| Segmentation::Polygons(valid.into()))
}

/// Returns the segmentation of `geometry` in pixels of the EXIF-oriented image, in which its box is `rect`. The message
/// of each finding passed to `report` continues a sentence about the box.
pub fn check_segmentation(
    geometry: &Geometry,
    rect: Rect,
    frame: &LabelCoordinateFrame,
    mut report: impl FnMut(Finding),
) -> Option<Segmentation> {
    let segmentation = match geometry.segmentation.as_ref()? {
        RawSegmentation::Polygons(polygons) => check_polygons(polygons, geometry.encoding.units, frame, &mut report)?,
        RawSegmentation::Mask { mask, image_size } => Segmentation::Mask(frame.map_mask(mask, *image_size)),
        RawSegmentation::Unreadable(cause) => {
            report(
                Finding::skipped(Code::BadMask, format!("has a mask that cannot be read: {cause}")).hint(BOX_ONLY_HINT),
            );
            return None;
        }
    };
    let finding =
        match segmentation.compute_bounds().map(|bounds| bounds.clip_to_image(frame.get_oriented_size().to_f32())) {
            Some(bounds) if compute_bounds_iou(bounds, rect) >= MIN_BOX_IOU => return Some(segmentation),
            Some(bounds) => {
                let message =
                    format!("disagrees with its mask, which spans {:.0?} of the image", <[f32; 4]>::from(bounds));
                Finding::skipped(Code::MaskMismatch, message)
            }
            None => Finding::skipped(Code::BadMask, "has a mask without a pixel in the image"),
        };
    report(finding.hint(BOX_ONLY_HINT));
    None
}
