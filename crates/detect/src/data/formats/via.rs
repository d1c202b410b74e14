//! The VGG Image Annotator, versions 1 and 2: its projects, and its JSON and CSV exports.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;

use checkrail_findings::{Code, Finding};
use serde_json::Value;

use super::csv_rows::{CLASS_COLUMN_NAMES, Row, normalize_column_name};
use super::json_values::{to_number, to_numbers, to_text};
use super::{DeclaredClass, Format, LabelFile, ReadOptions};
use crate::data::BoxFormat;
use crate::data::geometry::{BoxEncoding, Geometry, ParsedGeometry};
use crate::data::record::{ImageRecord, Location, Role, clean_class_name};

struct Region {
    record_index: usize,
    location: Location,
    shape: Value,
    attributes: Value,
}

fn parse_geometry(shape: &Value) -> ParsedGeometry {
    let parse = |key: &str| to_number(&shape[key]);
    match shape["name"].as_str().unwrap_or_default() {
        "rect" => Geometry::from_coordinates(
            ["x", "y", "width", "height"].map(parse),
            BoxEncoding::in_pixels(BoxFormat::Xywh),
        ),
        "circle" => Ok(Geometry::from_ellipse([parse("cx")?, parse("cy")?], [parse("r")?; 2], 0.0)),
        "ellipse" => {
            let degrees = parse("theta").unwrap_or(0.0).to_degrees();
            Ok(Geometry::from_ellipse([parse("cx")?, parse("cy")?], [parse("rx")?, parse("ry")?], degrees))
        }
        "polygon" | "polyline" => {
            let [xs, ys] = [to_numbers(&shape["all_points_x"])?, to_numbers(&shape["all_points_y"])?];
            if xs.len() != ys.len() {
                return Err("its lists of x and y differ in length".into());
            }
            Geometry::from_polygon(&Vec::from_iter(xs.into_iter().zip(ys).flat_map(<[f32; 2]>::from)))
        }
        "point" => Err("a point encloses no area".into()),
        _ => Err("it has no known shape".into()),
    }
}

/// Returns the region attribute that holds the class, or `None` if regions have no attributes.
fn choose_class_attribute(regions: &[Region], requested: Option<&str>) -> Result<Option<String>, Finding> {
    let keys: BTreeSet<&String> =
        regions.iter().filter_map(|region| region.attributes.as_object()).flat_map(|map| map.keys()).collect();
    let is_class_name =
        |key: &&&String| CLASS_COLUMN_NAMES.split(' ').any(|column_name| column_name == normalize_column_name(key));
    let candidates: Vec<&&String> = match requested {
        Some(requested) => {
            keys.iter().filter(|key| normalize_column_name(key) == normalize_column_name(requested)).collect()
        }
        None if keys.len() > 1 => keys.iter().filter(is_class_name).collect(),
        None => return Ok(keys.first().map(|key| key.to_string())),
    };
    if let [key] = candidates[..] {
        return Ok(Some(key.to_string()));
    }
    let names: Vec<String> = keys.iter().take(20).map(|key| format!("`{key}`")).collect();
    let message = format!("cannot tell which region attribute holds the class: {}", names.join(", "));
    Err(Finding::error(Code::BadLabelFile, message).hint("name it with --set class_field=NAME"))
}

/// A checkbox attribute is an object with `true` for each checked option.
fn get_class_name(value: &Value) -> Result<String, String> {
    let Some(options) = value.as_object() else { return Ok(to_text(value)) };
    match Vec::from_iter(options.iter().filter(|(_, is_checked)| **is_checked == true))[..] {
        [(name, _)] => Ok(name.clone()),
        ref checked => Err(format!("it has {} classes checked", checked.len())),
    }
}

/// `definitions` are a project's region attributes, whose options give the order of the classes.
fn add_regions(mut file: LabelFile, regions: Vec<Region>, definitions: &Value, options: ReadOptions) -> LabelFile {
    let attribute = match choose_class_attribute(&regions, options.class_field) {
        Ok(attribute) => attribute,
        Err(finding) => return LabelFile::from_error(&file.path, Format::Via, finding),
    };
    match &attribute {
        Some(key) => {
            let names = definitions[key]["options"].as_object().into_iter().flat_map(|options| options.keys());
            file.classes =
                (0..).zip(names).map(|(id, name)| DeclaredClass { id, name: clean_class_name(name) }).collect();
            file.classes.retain(|class| !class.name.is_empty());
        }
        None => file.add_note(Code::UnknownClass, "no region attribute names a class, so every box is an `object`", ""),
    }
    for Region { record_index, location, shape, attributes } in regions {
        let record = &mut file.records[record_index];
        match attribute.as_ref().map_or(Ok("object".into()), |key| get_class_name(&attributes[key])) {
            Ok(class) => record.add_annotation(location, &*class, parse_geometry(&shape), Role::Object),
            Err(cause) => record.add_unreadable_object(location, cause),
        }
    }
    file
}

pub fn read_via_json(path: &Arc<Path>, document: &Value, options: ReadOptions) -> Option<LabelFile> {
    let entries = document.get("_via_img_metadata").unwrap_or(document).as_object()?;
    let mut file = LabelFile::new(path, Format::Via, Vec::new());
    let mut regions = Vec::new();
    for ((key, entry), entry_number) in entries.iter().zip(1..) {
        // Version 1 keeps the regions in an object, by their number.
        let items = (entry["regions"].as_array().map(Vec::from_iter))
            .or_else(|| entry["regions"].as_object().map(|items| items.values().collect()));
        let Some((name, items)) = entry["filename"].as_str().zip(items) else {
            let finding =
                Finding::skipped(Code::BadLabelFile, format!("the entry `{key}` lacks `filename` or `regions`"));
            file.skipped_entries.push((1, finding.file(path).hint("correct or remove it")));
            continue;
        };
        regions.extend(items.into_iter().zip(1..).map(|(region, number)| Region {
            record_index: file.records.len(),
            location: Location::Record(entry_number, number),
            shape: region["shape_attributes"].clone(),
            attributes: region["region_attributes"].clone(),
        }));
        file.records.push(ImageRecord::new(path, Format::Via, name));
    }
    (!regions.is_empty()).then(|| add_regions(file, regions, &document["_via_attributes"]["region"], options))
}

/// The columns of a CSV export.
pub struct ViaColumns {
    pub image: usize,
    pub shape: usize,
    pub attributes: usize,
}

pub fn read_via_rows(path: &Arc<Path>, rows: &[Row], columns: ViaColumns, options: ReadOptions) -> LabelFile {
    let mut file = LabelFile::new(path, Format::Via, Vec::new());
    let mut record_indices = HashMap::new();
    let mut regions = Vec::new();
    for row in rows {
        let name = row.get_cell(columns.image);
        let record_index = *record_indices.entry(name).or_insert_with(|| {
            file.records.push(ImageRecord::new(path, Format::Via, name));
            file.records.len() - 1
        });
        let location = Location::Line(row.line);
        match [columns.shape, columns.attributes].map(|column| serde_json::from_str::<Value>(row.get_cell(column))) {
            [Ok(Value::Object(shape)), _] if shape.is_empty() => {}
            [Ok(shape), Ok(attributes)] => regions.push(Region { record_index, location, shape, attributes }),
            [Err(cause), _] | [_, Err(cause)] => file.records[record_index].add_unreadable_object(location, cause),
        }
    }
    add_regions(file, regions, &Value::Null, options)
}
