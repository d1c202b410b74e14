//! COCO, as its own files have it and as CVAT, Label Studio and Roboflow export it.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use checkrail_engine::Size;
use checkrail_findings::{Code, Finding};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::json_values::{Scalar, list_items, to_number, to_numbers, to_text};
use super::{DeclaredClass, Format, LabelFile};
use crate::data::geometry::{BoxEncoding, Geometry, ParsedGeometry, RawSegmentation, Shape};
use crate::data::record::{ImageRecord, Location, Role, clean_class_name, is_true, parse_number};
use crate::data::{BoxFormat, LabelFrame};
use crate::structures::rle::decompress_lengths;
use crate::structures::{InstanceMask, rasterize_polygons};

/// `None` for an empty list.
#[derive(Default, Deserialize)]
#[serde(from = "Value")]
struct BoundingBox(Option<ParsedGeometry>);

impl From<Value> for BoundingBox {
    fn from(value: Value) -> Self {
        let is_absent = value.is_null() || value.as_array().is_some_and(Vec::is_empty);
        let parse = |numbers: Vec<f32>| Geometry::from_slice(&numbers, BoxEncoding::in_pixels(BoxFormat::Xywh));
        Self((!is_absent).then(|| to_numbers(&value).and_then(parse)))
    }
}

/// It is converted during deserialization, since polygons are most of a COCO file.
#[derive(Default, Deserialize)]
#[serde(from = "Value")]
struct Segmentation(Option<RawSegmentation>);

fn parse_rle(rle: &Value) -> Result<RawSegmentation, String> {
    let [height, width] = to_numbers(&rle["size"])?[..] else { return Err("its `size` is not [height, width]".into()) };
    let size = Size::new(width as usize, height as usize);
    let lengths = match &rle["counts"] {
        Value::String(text) => decompress_lengths(text),
        counts => counts.as_array().and_then(|lengths| lengths.iter().map(Value::as_u64).collect()),
    };
    let mask = InstanceMask::from_column_lengths(&lengths.ok_or("its `counts` are not run lengths")?, size)?;
    Ok(RawSegmentation::Mask { mask, image_size: Some(size) })
}

/// Some tools write one polygon without the list around it, or as a list of points.
fn parse_polygons(value: &Value) -> Result<RawSegmentation, String> {
    let parts = list_items(value);
    let is_one_polygon = parts.iter().all(|part| list_items(part).len() <= 2);
    let parse_polygon = |part: &Value| match to_numbers(part)?.as_chunks() {
        (vertices, []) => Ok(vertices.to_vec()),
        _ => Err("a polygon has an odd number of coordinates".to_string()),
    };
    let parts = if is_one_polygon { std::slice::from_ref(value) } else { parts };
    parts.iter().map(parse_polygon).collect::<Result<_, _>>().map(RawSegmentation::Polygons)
}

impl From<Value> for Segmentation {
    fn from(value: Value) -> Self {
        let is_empty = |value: &Value| value.as_array().is_some_and(Vec::is_empty);
        let parsed = match &value {
            Value::Object(fields) if !fields.is_empty() => Some(parse_rle(&value)),
            Value::Array(parts) if !parts.iter().all(is_empty) => Some(parse_polygons(&value)),
            _ => None,
        };
        Self(parsed.map(|result| result.unwrap_or_else(RawSegmentation::Unreadable)))
    }
}

/// Returns the mask of the `segmentation` of a COCO result, in an image of `image_size`. `None` if it is empty.
pub fn parse_coco_segmentation(segmentation: Value, image_size: Size) -> Result<Option<InstanceMask>, String> {
    let to_mask = |segmentation| match segmentation {
        RawSegmentation::Polygons(polygons) => Ok(rasterize_polygons(&polygons, image_size, |vertex| vertex)),
        RawSegmentation::Mask { mask, image_size: size } if size == Some(image_size) => Ok(mask),
        RawSegmentation::Mask { .. } => Err(format!("its mask does not have the size of its image, {image_size}")),
        RawSegmentation::Unreadable(cause) => Err(cause),
    };
    Segmentation::from(segmentation).0.map(to_mask).transpose()
}

/// What CVAT adds to an annotation.
#[derive(Default, Deserialize)]
#[serde(from = "Value")]
struct Attributes {
    is_from_cvat: bool,
    is_crowd: bool,
    /// In degrees, about the center of the box.
    rotation: f32,
}

impl From<Value> for Attributes {
    fn from(value: Value) -> Self {
        Self {
            is_from_cvat: value["occluded"].is_boolean(),
            is_crowd: ["is_crowd", "iscrowd"].iter().any(|key| is_true(&to_text(&value[key]))),
            rotation: to_number(&value["rotation"]).unwrap_or(0.0),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(from = "Value")]
struct HasItems(bool);

impl From<Value> for HasItems {
    fn from(value: Value) -> Self {
        Self(!list_items(&value).is_empty())
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Image {
    id: Scalar,
    #[serde(alias = "filename")]
    file_name: Scalar,
    coco_url: Scalar,
    width: Scalar,
    height: Scalar,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Annotation {
    id: Scalar,
    image_id: Scalar,
    category_id: Scalar,
    bbox: BoundingBox,
    segmentation: Segmentation,
    keypoints: HasItems,
    attributes: Attributes,
    iscrowd: Scalar,
    ignore: Scalar,
    score: Option<IgnoredAny>,
    /// A panoptic file has one annotation for an image, and the objects here.
    segments_info: Vec<Annotation>,
}

impl Annotation {
    /// Returns `None` if it has neither a box nor an outline.
    fn get_geometry(&self) -> Option<ParsedGeometry> {
        let shape = self.keypoints.0.then_some(Shape::Keypoints);
        let geometry = match (self.bbox.0.clone(), &self.segmentation.0) {
            (geometry, None) => {
                return Some(geometry?.map(|geometry| Geometry { shape, ..geometry }.rotate(self.attributes.rotation)));
            }
            (Some(geometry), _) => geometry,
            (None, Some(RawSegmentation::Polygons(polygons))) => {
                Geometry::from_points(polygons.concat().as_flattened())
            }
            (None, Some(RawSegmentation::Mask { mask, image_size })) => Geometry::from_mask(mask.clone(), *image_size),
            (None, Some(RawSegmentation::Unreadable(cause))) => Err(format!("it has no bbox, and {cause}")),
        };
        Some(geometry.map(|geometry| Geometry { shape, segmentation: self.segmentation.0.clone(), ..geometry }))
    }

    fn get_role(&self) -> Role {
        // CVAT sets `iscrowd` on every mask, because COCO stores only crowds as RLE.
        let is_cvat_mask = self.attributes.is_from_cvat
            && matches!(self.segmentation.0, Some(RawSegmentation::Mask { .. } | RawSegmentation::Unreadable(_)));
        Role::ignored_if(
            (is_true(&self.iscrowd.0) && !is_cvat_mask) || self.attributes.is_crowd || is_true(&self.ignore.0),
        )
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Category {
    id: Scalar,
    name: Scalar,
    supercategory: Scalar,
    isthing: Scalar,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Document {
    info: Value,
    images: Vec<Image>,
    annotations: Vec<Annotation>,
    categories: Vec<Category>,
}

/// Returns the index of each image's record by its id.
fn read_images<'a>(document: &'a Document, file: &mut LabelFile) -> Result<HashMap<&'a Scalar, usize>, Finding> {
    // Label Studio declares the stored size, although its boxes are drawn on the oriented image.
    let label_frame = (document.info["contributor"] == "Label Studio").then_some(LabelFrame::Oriented);
    let mut indices = HashMap::new();
    for image in &document.images {
        let name = if image.file_name.0.is_empty() { &image.coco_url.0 } else { &image.file_name.0 };
        let mut record = ImageRecord { label_frame, ..ImageRecord::new(&file.path, Format::Coco, name) };
        record.set_declared_size(Size::new(&image.width, &image.height).map(|side| parse_number(&side.0).ok()));
        if let Some(other) = indices.insert(&image.id, file.records.len())
            && file.records[other].names != record.names
        {
            let message = format!("two images have the id `{}`, so its boxes could belong to either", image.id.0);
            return Err(Finding::error(Code::BadLabelFile, message).hint("give each image an id of its own"));
        }
        file.records.push(record);
    }
    Ok(indices)
}

/// Returns each category's name by its id, or `None` for a panoptic "stuff" category, such as sky.
fn read_categories<'a>(
    document: &'a Document,
    file: &mut LabelFile,
) -> Result<HashMap<&'a Scalar, Option<&'a str>>, Finding> {
    let is_panoptic = document.annotations.iter().any(|annotation| !annotation.segments_info.is_empty())
        && document.categories.iter().any(|category| is_true(&category.isthing.0));
    let has_numeric_ids = document.categories.iter().all(|category| category.id.0.parse::<i64>().is_ok());
    let mut names = HashMap::new();
    for (index, Category { id, name, supercategory, isthing }) in (0..).zip(&document.categories) {
        let name = (!is_panoptic || is_true(&isthing.0)).then_some(&*name.0);
        if let Some((Some(other), Some(name))) = names.insert(id, name).zip(Some(name))
            && clean_class_name(other) != clean_class_name(name)
        {
            let message = format!("the category id `{}` has two names, `{other}` and `{name}`", id.0);
            return Err(Finding::error(Code::BadLabelFile, message).hint("give each category an id of its own"));
        }
        let id = id.0.parse().ok().filter(|_| has_numeric_ids).unwrap_or(index);
        let Some(mut name) = name.map(clean_class_name).filter(|name| !name.is_empty()) else { continue };
        // Roboflow's category 0 is the parent of the others, and may have the name of one of them.
        if index == 0
            && &*supercategory.0 == "none"
            && document.categories[1..].iter().any(|other| *other.name.0 == name)
        {
            name += &format!(" ({id})");
        }
        file.classes.push(DeclaredClass { id, name });
    }
    Ok(names)
}

fn read_annotations(document: &Document, file: &mut LabelFile) -> Result<(), Finding> {
    let image_indices = read_images(document, file)?;
    let names = read_categories(document, file)?;
    let has_boxes = document.annotations.iter().any(|annotation| annotation.bbox.0.is_some());
    for (parent, number) in document.annotations.iter().zip(1..) {
        let parts = if parent.segments_info.is_empty() { std::slice::from_ref(parent) } else { &parent.segments_info };
        for annotation in parts {
            let location = annotation.id.0.parse().map_or(Location::Object(number), Location::Annotation);
            // A caption or a tag is not an object.
            let Some(geometry) = annotation.get_geometry().or(has_boxes.then(|| Err("it has no bbox".into()))) else {
                continue;
            };
            let Some(record) = image_indices.get(&parent.image_id).map(|&index| &mut file.records[index]) else {
                let finding = Finding::skipped(Code::BadObject, format!("no image has the id `{}`", parent.image_id.0));
                let hint = "add the image to `images`, or remove the annotation";
                file.findings.push(finding.file(&file.path).place(location).hint(hint));
                continue;
            };
            let category_id = &*annotation.category_id.0;
            match names.get(&annotation.category_id) {
                Some(None) => {}
                Some(Some(name)) => record.add_annotation(location, *name, geometry, annotation.get_role()),
                None if names.is_empty() => {
                    record.add_annotation(location, category_id, geometry, annotation.get_role())
                }
                None => {
                    let finding =
                        Finding::skipped(Code::UnknownClass, format!("no category has the id `{category_id}`"));
                    record.add_object_error(location, finding.hint("add it to `categories`"));
                }
            }
        }
    }
    Ok(())
}

pub fn read_coco(path: &Arc<Path>, document: Document) -> Option<LabelFile> {
    if document.images.is_empty() && document.annotations.is_empty() {
        return None;
    }
    let mut file = LabelFile::new(path, Format::Coco, Vec::new());
    if let Err(finding) = read_annotations(&document, &mut file) {
        return Some(LabelFile::from_error(path, Format::Coco, finding));
    }
    file.has_scores = !document.annotations.is_empty() && document.annotations.iter().all(|item| item.score.is_some());
    // The images of such a file are unlabeled, which does not make them background.
    if file.records.iter().all(|record| record.annotations.is_empty() && record.object_errors.is_empty()) {
        file.records.clear();
        file.classes.clear();
        file.add_note(Code::NoBoxes, "this file holds no boxes, so its images are not used", "");
    }
    Some(file)
}
