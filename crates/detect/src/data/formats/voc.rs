//! Pascal VOC, with the rotated boxes of CVAT and roLabelImg.

use std::path::Path;
use std::sync::Arc;

use checkrail_engine::Size;
use roxmltree::Node;

use super::xml_nodes::{find_child, get_child_text, is_named};
use super::{Format, LabelFile};
use crate::data::BoxFormat;
use crate::data::geometry::{BoxEncoding, Geometry, ParsedGeometry};
use crate::data::record::{ImageRecord, Location, Role, is_true, parse_number};

fn parse_geometry(object: Node) -> ParsedGeometry {
    let parse_children = |node: Node, names: [&str; 4]| names.map(|name| parse_number(get_child_text(node, name)));
    if let Some(node) = find_child(object, "bndbox") {
        return Geometry::from_coordinates(
            parse_children(node, ["xmin", "ymin", "xmax", "ymax"]),
            BoxEncoding::XYXY_PIXELS,
        )
        .map(|geometry| geometry.rotate(find_cvat_rotation(object)));
    }
    let node = find_child(object, "robndbox").ok_or("it has no <bndbox>")?;
    let numbers = parse_children(node, ["cx", "cy", "w", "h"]);
    let radians = parse_number(get_child_text(node, "angle"))?;
    Ok(Geometry::from_coordinates(numbers, BoxEncoding::in_pixels(BoxFormat::Cxcywh))?.rotate(radians.to_degrees()))
}

/// CVAT exports a rotated box unrotated, with the angle in degrees as an attribute.
fn find_cvat_rotation(object: Node) -> f32 {
    let mut attributes = find_child(object, "attributes").into_iter().flat_map(|node| node.children());
    let rotation = attributes.find(|&attribute| get_child_text(attribute, "name") == "rotation");
    rotation.and_then(|attribute| parse_number(get_child_text(attribute, "value")).ok()).unwrap_or(0.0)
}

pub fn read_voc(path: &Arc<Path>, root: Node) -> LabelFile {
    let mut record = ImageRecord::for_sidecar_file(path, Format::Voc, get_child_text(root, "filename"));
    record.set_declared_size(
        Size::new("width", "height").map(|side| parse_number(get_child_text(find_child(root, "size")?, side)).ok()),
    );
    // An object's parts, such as a person's head, have boxes too, but are not objects.
    for (object, number) in root.descendants().filter(|node| is_named(node, "object")).zip(1..) {
        let role = Role::ignored_if(is_true(get_child_text(object, "difficult")));
        record.add_annotation(Location::Object(number), get_child_text(object, "name"), parse_geometry(object), role);
    }
    LabelFile::from_record(record)
}
