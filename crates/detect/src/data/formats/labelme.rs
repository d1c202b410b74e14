//! LabelMe: a JSON file for each image.

use std::path::Path;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use checkrail_engine::Size;
use checkrail_findings::Code;
use serde_json::Value;

use super::json_values::{to_number, to_numbers, to_text};
use super::{Format, LabelFile};
use crate::data::geometry::{Geometry, ParsedGeometry, RawSegmentation, Shape};
use crate::data::mask_file::decode_binary_mask;
use crate::data::record::{ImageRecord, Location, Role};
use crate::structures::InstanceMask;

fn encloses_area(shape: &Value) -> bool {
    !matches!(shape["shape_type"].as_str(), Some("point" | "points" | "line" | "linestrip"))
}

/// `encoded` is a PNG file of the mask's box, in Base64.
fn parse_mask(encoded: &Value) -> Result<InstanceMask, String> {
    let bytes = BASE64_STANDARD.decode(encoded.as_str().unwrap_or_default()).map_err(|cause| cause.to_string())?;
    decode_binary_mask(&bytes).map(|(_, mask)| mask)
}

fn parse_geometry(shape: &Value) -> ParsedGeometry {
    let points = to_numbers(&shape["points"])?;
    match (shape["shape_type"].as_str().unwrap_or("polygon"), &points[..]) {
        (kind, _) if !encloses_area(shape) => Err(format!("a {kind} encloses no area")),
        ("circle", &[x, y, rim_x, rim_y]) => Ok(Geometry::from_ellipse([x, y], [(rim_x - x).hypot(rim_y - y); 2], 0.0)),
        ("rectangle", _) => Geometry::from_points(&points),
        ("mask", _) => {
            let geometry @ Geometry { coordinates: [x, y, ..], .. } = Geometry::from_points(&points)?;
            let mask = parse_mask(&shape["mask"]).and_then(|mask| mask.move_to([x, y]));
            Ok(geometry.with_segmentation(RawSegmentation::from_decoded_mask(mask, None)))
        }
        ("rotation" | "oriented_rectangle", _) => Ok(Geometry::from_points(&points)?.with_shape(Shape::Rotated)),
        _ => Geometry::from_polygon(&points),
    }
}

pub fn read_labelme(path: &Arc<Path>, document: &Value) -> Option<LabelFile> {
    let shapes = document["shapes"].as_array()?;
    let mut record = ImageRecord::for_sidecar_file(path, Format::LabelMe, &to_text(&document["imagePath"]));
    record.set_declared_size(Size::new("imageWidth", "imageHeight").map(|key| to_number(&document[key]).ok()));
    // Beside shapes with an area, points and lines are those shapes' keypoints.
    let has_areas = shapes.iter().any(encloses_area);
    let mut group_ids = Vec::new();
    for (shape, number) in shapes.iter().zip(1..).filter(|(shape, _)| encloses_area(shape) || !has_areas) {
        let class = to_text(&shape["label"]);
        let role = match class.trim() {
            "_background_" => continue,
            "__ignore__" => Role::IgnoredRegion,
            _ => Role::ignored_if(shape["difficult"] == true),
        };
        record.add_annotation(Location::Object(number), &*class, parse_geometry(shape), role);
        let group_id = Some(to_text(&shape["group_id"])).filter(|id| !id.is_empty() && role != Role::IgnoredRegion);
        group_ids.resize(record.annotations.len(), group_id);
    }
    record.merge_groups(group_ids);
    let mut file = LabelFile::from_record(record);
    if has_areas && !shapes.iter().all(encloses_area) {
        file.add_note(Code::ReducedShapes, "points and lines enclose no area, and are not used", "");
    }
    Some(file)
}
