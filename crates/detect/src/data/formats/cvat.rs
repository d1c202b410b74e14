//! CVAT's XML, for images and for video.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;

use checkrail_engine::Size;
use checkrail_findings::Code;
use roxmltree::Node;

use super::xml_nodes::{find_child, get_child_text, is_named};
use super::{DeclaredClass, Format, LabelFile};
use crate::data::Splits;
use crate::data::geometry::{BoxEncoding, Geometry, ParsedGeometry, RawSegmentation};
use crate::data::record::{ImageRecord, Location, Role, VideoFrame, clean_class_name, is_true, parse_number};
use crate::structures::InstanceMask;

fn get_attribute<'a>(node: Node<'a, '_>, name: &str) -> &'a str {
    node.attribute(name).unwrap_or_default()
}

/// `rle` has lengths along the rows of the mask's box.
fn parse_mask(rle: &str, [x, y, width, height]: [f32; 4]) -> Result<InstanceMask, String> {
    let lengths: Result<Vec<u64>, _> = rle.split(',').map(|length| length.trim().parse()).collect();
    let lengths = lengths.map_err(|_| "its `rle` is not a list of run lengths")?;
    InstanceMask::from_row_lengths(&lengths, Size::new(width as usize, height as usize))?.move_to([x, y])
}

/// Returns `None` for a shape that encloses no area.
fn parse_geometry(shape: Node) -> Option<ParsedGeometry> {
    let parse = |names: [&str; 4]| {
        Geometry::from_coordinates(names.map(|name| parse_number(get_attribute(shape, name))), BoxEncoding::XYXY_PIXELS)
    };
    let degrees = parse_number(get_attribute(shape, "rotation")).unwrap_or(0.0);
    Some(match shape.tag_name().name() {
        "box" => parse(["xtl", "ytl", "xbr", "ybr"]).map(|geometry| geometry.rotate(degrees)),
        "ellipse" => {
            parse(["cx", "cy", "rx", "ry"]).map(|Geometry { coordinates: [x, y, radius_x, radius_y], .. }| {
                Geometry::from_ellipse([x, y], [radius_x, radius_y], degrees)
            })
        }
        "mask" => parse(["left", "top", "width", "height"]).map(|geometry| {
            let [x, y, width, height] = geometry.coordinates;
            let mask = parse_mask(get_attribute(shape, "rle"), geometry.coordinates);
            let geometry = Geometry { coordinates: [x, y, x + width, y + height], ..geometry };
            geometry.with_segmentation(RawSegmentation::from_decoded_mask(mask, None))
        }),
        "polygon" => {
            let coordinates = get_attribute(shape, "points").split([',', ';']).map(parse_number);
            coordinates.collect::<Result<Vec<f32>, _>>().and_then(|coordinates| Geometry::from_polygon(&coordinates))
        }
        _ => return None,
    })
}

struct ShapeReader<'a> {
    text: &'a str,
    /// Shapes come in the order of the text, so each line is counted once.
    offset: usize,
    line: usize,
    /// By tag name.
    zero_area_counts: BTreeMap<String, usize>,
}

impl ShapeReader<'_> {
    fn add_shape(&mut self, record: &mut ImageRecord, shape: Node, class: &str) {
        self.line += self.text.get(self.offset..shape.range().start).unwrap_or_default().matches('\n').count();
        self.offset = shape.range().start;
        let is_ignored = shape.children().any(|attribute| {
            matches!(get_attribute(attribute, "name"), "difficult" | "is_crowd" | "iscrowd")
                && is_true(attribute.text().unwrap_or_default())
        });
        match parse_geometry(shape) {
            Some(geometry) => {
                record.add_annotation(Location::Line(self.line), class, geometry, Role::ignored_if(is_ignored))
            }
            None => *self.zero_area_counts.entry(shape.tag_name().name().into()).or_default() += 1,
        }
    }

    fn read_image(&mut self, path: &Arc<Path>, image: Node) -> ImageRecord {
        let mut record = ImageRecord::new(path, Format::Cvat, get_attribute(image, "name"));
        record
            .set_declared_size(Size::new("width", "height").map(|side| parse_number(get_attribute(image, side)).ok()));
        record.splits = Splits::from_name(get_attribute(image, "subset"));
        let mut group_ids = Vec::new();
        for shape in image.children().filter(Node::is_element) {
            self.add_shape(&mut record, shape, get_attribute(shape, "label"));
            // Grouped polygons and masks are the parts of one object. Grouped boxes are separate objects.
            let is_part = matches!(shape.tag_name().name(), "polygon" | "mask");
            let group_id = shape.attribute("group_id").filter(|&id| is_part && id != "0");
            group_ids.resize(record.annotations.len(), group_id.map(String::from));
        }
        record.merge_groups(group_ids);
        record
    }
}

fn list_declared_classes(meta: Node) -> Vec<DeclaredClass> {
    let labels = meta.descendants().find(|node| is_named(node, "labels")).into_iter().flat_map(|node| node.children());
    // A skeleton's points are listed as labels with a parent.
    let labels = labels.filter(|&label| is_named(&label, "label") && find_child(label, "parent").is_none());
    let names = labels.map(|label| clean_class_name(get_child_text(label, "name"))).filter(|name| !name.is_empty());
    (0..).zip(names).map(|(id, name)| DeclaredClass { id, name }).collect()
}

pub fn read_cvat(path: &Arc<Path>, root: Node) -> LabelFile {
    let mut file = LabelFile::new(path, Format::Cvat, Vec::new());
    let meta = find_child(root, "meta");
    file.classes = meta.map(list_declared_classes).unwrap_or_default();
    let task = meta.and_then(|meta| meta.children().find(|node| is_named(node, "task") || is_named(node, "job")));
    let frame_count = task.and_then(|task| get_child_text(task, "size").trim().parse().ok());
    let mut reader =
        ShapeReader { text: root.document().input_text(), offset: 0, line: 1, zero_area_counts: BTreeMap::new() };
    // A project numbers the frames of each subset from 0. A task's tracks declare no subset.
    let mut frames: BTreeMap<(&str, u64), ImageRecord> = BTreeMap::new();
    let mut image_indices: HashMap<(&str, u64), usize> = HashMap::new();
    for node in root.children() {
        let subset = get_attribute(node, "subset");
        if is_named(&node, "image") {
            if let Ok(id) = get_attribute(node, "id").parse() {
                image_indices.extend([subset, ""].map(|subset| ((subset, id), file.records.len())));
            }
            file.records.push(reader.read_image(path, node));
        } else if is_named(&node, "track") {
            for shape in
                node.children().filter(|shape| shape.is_element() && !is_true(get_attribute(*shape, "outside")))
            {
                let Ok(index) = get_attribute(shape, "frame").parse() else {
                    let message = format!("`{}` is not a frame number", get_attribute(shape, "frame"));
                    file.findings.push(checkrail_findings::Finding::skipped(Code::BadObject, message).file(path));
                    continue;
                };
                let record = frames.entry((subset, index)).or_insert_with(|| ImageRecord {
                    video_frame: Some(VideoFrame { index, frame_count }),
                    splits: Splits::from_name(subset),
                    ..ImageRecord::new(path, Format::Cvat, &format!("frame_{index:06}"))
                });
                reader.add_shape(record, shape, get_attribute(node, "label"));
            }
        }
    }
    for (key, mut frame) in frames {
        match image_indices.get(&key).map(|&image| &mut file.records[image]) {
            Some(image) => {
                image.annotations.append(&mut frame.annotations);
                image.object_errors.append(&mut frame.object_errors);
            }
            None => file.records.push(frame),
        }
    }
    for (tag, count) in reader.zero_area_counts {
        file.add_note(Code::ReducedShapes, format!("{count} <{tag}> shapes enclose no area, and are not used"), "");
    }
    file
}
