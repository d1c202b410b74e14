//! Label Studio's JSON and JSON-MIN exports. Coordinates are percentages of the image as a browser shows it.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use checkrail_engine::Size;
use checkrail_findings::{Code, Finding};
use serde_json::Value;

use super::brush_rle::decode_brush_mask;
use super::json_values::{list_items, to_number, to_numbers};
use super::{Format, LabelFile};
use crate::data::geometry::{BoxEncoding, Geometry, ParsedGeometry, Shape};
use crate::data::record::{ImageRecord, Location, Role};
use crate::data::{BoxFormat, BoxUnits, LabelFrame, is_image};

const LABEL_KEYS: [&str; 5] = ["rectanglelabels", "polygonlabels", "ellipselabels", "brushlabels", "labels"];
const ANNOTATION_KEYS: &[&str] = &["annotations", "completions"];
const PREDICTION_KEYS: &[&str] = &["predictions"];
const GEOMETRY_KEYS: [&str; 9] = ["x", "y", "width", "height", "rotation", "radiusX", "radiusY", "points", "rle"];

/// Returns the fields of a region: under `value` in the full export, and inline in JSON-MIN.
fn get_fields(region: &Value) -> &Value {
    region.get("value").unwrap_or(region)
}

fn has_area(region: &Value) -> bool {
    ["height", "points", "radiusX", "rle"].iter().any(|key| get_fields(region).get(key).is_some())
}

/// Returns the distinct labels among the `results` of one region. A choice is an attribute, unless there is no label.
fn list_classes<'a>(results: &[&'a Value]) -> Vec<&'a str> {
    let list_values = |key: &'static str| {
        results.iter().flat_map(move |result| list_items(&get_fields(result)[key])).filter_map(Value::as_str)
    };
    let mut seen = HashSet::new();
    let labels: Vec<&str> = LABEL_KEYS.into_iter().flat_map(list_values).filter(|label| seen.insert(*label)).collect();
    if labels.is_empty() { vec![list_values("choices").next().unwrap_or_default()] } else { labels }
}

fn parse_geometry(region: &Value) -> ParsedGeometry {
    let fields = get_fields(region);
    let parse_fraction = |key: &str| to_number(&fields[key]).map(|percent| percent / 100.0);
    let degrees = to_number(&fields["rotation"]).unwrap_or(0.0);
    let parse_size = || {
        Result::<_, String>::Ok(Size::new(
            to_number(&region["original_width"])?,
            to_number(&region["original_height"])?,
        ))
    };
    if let Some(rle) = fields.get("rle") {
        let size = parse_size()?.map(|side| side as usize);
        let bytes = Vec::from_iter(to_numbers(rle)?.into_iter().map(|byte| byte as u8));
        let geometry = Geometry::from_mask(decode_brush_mask(&bytes, size)?, Some(size))?;
        return Ok(geometry.scale(size.to_f32().map(f32::recip).into()).with_units(BoxUnits::Normalized));
    } else if let Some(points) = fields.get("points") {
        let fractions: Vec<f32> = to_numbers(points)?.iter().map(|percent| percent / 100.0).collect();
        return Ok(Geometry::from_polygon(&fractions)?.with_units(BoxUnits::Normalized));
    } else if degrees == 0.0 && fields.get("radiusX").is_none() {
        let numbers = ["x", "y", "width", "height"].map(parse_fraction);
        return Geometry::from_coordinates(numbers, BoxEncoding::normalized(BoxFormat::Xywh));
    }
    // The rotation is in pixel space, so x is scaled by the aspect ratio to the same unit as y.
    let aspect_ratio = parse_size().map(|size| size.width / size.height)?;
    let x = parse_fraction("x")? * aspect_ratio;
    let y = parse_fraction("y")?;
    let geometry = if fields.get("radiusX").is_some() {
        Geometry::from_ellipse([x, y], [parse_fraction("radiusX")? * aspect_ratio, parse_fraction("radiusY")?], degrees)
    } else {
        // A rectangle is rotated clockwise about its top left corner.
        let width = parse_fraction("width")? * aspect_ratio;
        let height = parse_fraction("height")?;
        let (sine, cosine) = degrees.to_radians().sin_cos();
        let corners = [[0.0, 0.0], [width, 0.0], [width, height], [0.0, height]]
            .map(|[right, down]| [x + right * cosine - down * sine, y + right * sine + down * cosine]);
        Geometry::from_points(corners.as_flattened())?.with_shape(Shape::Rotated)
    };
    Ok(geometry.scale([aspect_ratio.recip(), 1.0]).with_units(BoxUnits::Normalized))
}

fn find_image_name(task: &Value) -> Option<&str> {
    let data = task.get("data").unwrap_or(task);
    let names_image =
        |text: &&str| is_image(Path::new(text)) || text.split('?').next().is_some_and(|path| is_image(Path::new(path)));
    let mut texts = data.as_object()?.values().filter_map(Value::as_str);
    let name = texts.find(names_image).or(data["image"].as_str())?;
    // An upload's directory is the server's, and says nothing about the user's files.
    if name.starts_with("/data/upload/") { name.rsplit('/').next() } else { Some(name) }
}

/// Returns the regions of each submitted annotation, with the one to use last. `keys` name their lists.
fn list_annotations<'a>(task: &'a Value, keys: &[&str]) -> Vec<Vec<&'a Value>> {
    if task.get("data").is_none() {
        let fields = task.as_object().into_iter().flat_map(|fields| fields.values());
        let regions: Vec<&Value> = fields.flat_map(list_items).filter(|region| region.is_object()).collect();
        return Vec::from_iter((!regions.is_empty() || task.get("annotation_id").is_some()).then_some(regions));
    }
    let annotations = keys.iter().flat_map(|key| list_items(&task[key]));
    let mut annotations: Vec<&Value> = annotations.filter(|annotation| annotation["was_cancelled"] != true).collect();
    annotations.sort_by_key(|annotation| (annotation["ground_truth"] == true, annotation["updated_at"].as_str()));
    annotations.iter().map(|annotation| list_items(&annotation["result"]).iter().collect()).collect()
}

/// A region has a result for each control. They share an id, or in JSON-MIN only their geometry.
fn get_region_key(result: &Value) -> String {
    let join_geometry = || GEOMETRY_KEYS.map(|key| get_fields(result)[key].to_string()).join(",");
    result["id"].as_str().map_or_else(join_geometry, String::from)
}

fn add_regions(record: &mut ImageRecord, results: &[&Value], task_number: usize) {
    let mut regions: HashMap<String, Vec<&Value>> = HashMap::new();
    results.iter().for_each(|result| regions.entry(get_region_key(result)).or_default().push(result));
    for (result, number) in results.iter().zip(1..).filter(|(result, _)| has_area(result)) {
        for class in regions.remove(&get_region_key(result)).iter().flat_map(|region| list_classes(region)) {
            record.add_annotation(Location::Record(task_number, number), class, parse_geometry(result), Role::Object);
        }
    }
}

/// Returns the entries of each task with their record numbers, the latest last. JSON-MIN has one for each annotation.
fn group_entries(entries: &[Value]) -> Vec<Vec<(&Value, usize)>> {
    let mut tasks: Vec<Vec<(&Value, usize)>> = Vec::new();
    let mut indices = HashMap::new();
    for (entry, number) in entries.iter().zip(1..) {
        let key = entry.get("annotation_id").map(|_| (entry["id"].to_string(), find_image_name(entry)));
        let index = key.map_or(tasks.len(), |key| *indices.entry(key).or_insert(tasks.len()));
        tasks.resize_with(tasks.len().max(index + 1), Vec::new);
        tasks[index].push((entry, number));
    }
    tasks.iter_mut().for_each(|task| task.sort_by_key(|(entry, _)| entry["updated_at"].as_str()));
    tasks
}

pub fn read_tasks(path: &Arc<Path>, document: &Value) -> Option<LabelFile> {
    let entries = document.as_array().map_or(std::slice::from_ref(document), Vec::as_slice);
    let mut file = LabelFile::new(path, Format::LabelStudio, Vec::new());
    let has_any = |keys: &[&str]| {
        entries.iter().flat_map(|entry| list_annotations(entry, keys)).any(|regions| !regions.is_empty())
    };
    file.has_scores = !has_any(ANNOTATION_KEYS) && has_any(PREDICTION_KEYS);
    let keys = if file.has_scores { PREDICTION_KEYS } else { ANNOTATION_KEYS };
    if file.has_scores {
        file.add_note(
            Code::Format,
            "no task has a submitted annotation, so the predictions are read as labels",
            "review and submit them in Label Studio first",
        );
    }
    let mut unannotated_count = 0;
    let mut multiply_annotated_count = 0;
    let mut keypoint_count = 0;
    for task_entries in group_entries(entries) {
        let Some(&(task, number)) = task_entries.last() else { continue };
        let annotations: Vec<_> = task_entries.iter().flat_map(|(entry, _)| list_annotations(entry, keys)).collect();
        match (find_image_name(task), annotations.last()) {
            (_, None) => unannotated_count += 1,
            (None, _) => {
                let finding = Finding::skipped(Code::BadLabelFile, "this task names no image").file(path);
                file.skipped_entries.push((1, finding.place(format!("record {number}")).hint("correct or remove it")));
            }
            (Some(name), Some(regions)) => {
                let mut record = ImageRecord::new(path, Format::LabelStudio, name);
                record.label_frame = Some(LabelFrame::Oriented);
                add_regions(&mut record, regions, number);
                file.records.push(record);
                multiply_annotated_count += usize::from(annotations.len() > 1);
                keypoint_count +=
                    regions.iter().filter(|region| get_fields(region).get("keypointlabels").is_some()).count();
            }
        }
    }
    if unannotated_count > 0 {
        let message = format!("tasks without a submitted annotation, whose images are not used: {unannotated_count}");
        file.add_note(Code::UnlabelledImage, message, "to train on one as background, submit it without regions");
    }
    if multiply_annotated_count > 0 {
        let message = format!(
            "tasks with several annotations: {multiply_annotated_count}; the ground truth is used, or else the latest"
        );
        file.add_note(Code::Format, message, "mark the right annotation as ground truth");
    }
    if keypoint_count > 0 {
        file.add_note(Code::ReducedShapes, format!("{keypoint_count} keypoints enclose no area, and are not used"), "");
    }
    (!file.records.is_empty()).then_some(file)
}
