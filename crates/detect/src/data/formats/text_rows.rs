//! A text file for each image, with a row for each object:
//!
//! | Format | Row |
//! |---|---|
//! | YOLO | `class cx cy w h`, normalized, and then a score, a track id or keypoints; or `class x y x y ...` |
//! | DOTA | `x y x y x y x y name difficult` |
//! | KITTI | `name truncated occluded alpha x1 y1 x2 y2`, seven numbers of a 3D box, and perhaps a score |
//! | VisDrone | `x,y,w,h,is_scored,category,truncation,occlusion` |

use std::path::Path;
use std::sync::Arc;

use super::{DeclaredClass, Format, LabelFile, ReadOptions};
use crate::data::geometry::{BoxEncoding, Geometry, ParsedGeometry, Shape};
use crate::data::record::{ImageRecord, Location, Role, is_true, parse_number};
use crate::data::{BoxFormat, BoxUnits};

/// Categories 1 to 10. Category 0 is an ignored region, and 11 is any other object, which the benchmark ignores too.
const VISDRONE_CLASSES: [&str; 10] =
    ["pedestrian", "people", "bicycle", "car", "van", "truck", "tricycle", "awning-tricycle", "bus", "motor"];
/// Of a file that is probably not labels, only this many errors are kept.
const MAX_TENTATIVE_ERROR_COUNT: usize = 10;

fn split_fields(line: &str) -> Vec<&str> {
    let split = |separators: &'static [char]| {
        let fields = line.split(move |character: char| character.is_whitespace() || separators.contains(&character));
        fields.map(|field| field.trim_matches([',', '"'])).filter(|field| !field.is_empty()).collect::<Vec<_>>()
    };
    // Between spaces, a comma is a decimal one.
    Some(split(&[';'])).filter(|fields| fields.len() >= 5).unwrap_or_else(|| split(&[';', ',']))
}

/// These files have no thousands separators, so a comma is always a decimal one.
fn parse_fields(fields: &[&str]) -> Result<Vec<f32>, String> {
    let parse =
        |field: &&str| if field.contains(',') { parse_number(&field.replace(',', ".")) } else { parse_number(field) };
    fields.iter().map(parse).collect()
}

/// Returns whether `extra` is `x y visibility` for each keypoint of the box `[cx, cy, w, h]`.
fn has_visibility_flags(box_numbers: &[f32], extra: &[f32]) -> bool {
    let (keypoints, remainder) = extra.as_chunks::<3>();
    let &[center_x, center_y, width, height] = box_numbers else { return false };
    let is_inside = |value: f32, center: f32, side: f32| (value - center).abs() <= 0.5 * side + 0.01;
    let is_plausible = |&[x, y, flag]: &[f32; 3]| {
        [x, y, flag] == [0.0; 3] || (is_inside(x, center_x, width) && is_inside(y, center_y, height))
    };
    let fits_image = is_inside(center_x, 0.5, 1.0 - width) && is_inside(center_y, 0.5, 1.0 - height);
    // A polygon that touches the image's edges has zeros and ones too.
    let may_be_polygon = extra.len().is_multiple_of(2) && keypoints.iter().all(|[.., flag]| *flag != 2.0);
    remainder.is_empty()
        && keypoints.iter().all(|[.., flag]| [0.0, 1.0, 2.0].contains(flag))
        && (!may_be_polygon || (fits_image && keypoints.iter().all(is_plausible)))
}

fn parse_yolo_geometry(numbers: &[f32], keypoint_value_count: Option<usize>) -> ParsedGeometry {
    let (box_numbers, extra) =
        numbers.split_at_checked(4).ok_or("a row is a class index, then center x, center y, width and height")?;
    let geometry = Geometry::from_slice(box_numbers, BoxEncoding::normalized(BoxFormat::Cxcywh))?;
    let is_normalized = box_numbers.iter().all(|number| number.abs() <= 2.0);
    match (extra.len(), keypoint_value_count) {
        (0, _) => Ok(geometry),
        (count, Some(expected)) if count == expected || count == expected + 1 => {
            Ok(geometry.with_shape(Shape::Keypoints))
        }
        (count, Some(expected)) => {
            Err(format!("it has {count} numbers after its box, and `kpt_shape` gives {expected}"))
        }
        (1, None) if is_normalized || (0.0..=1.0).contains(&extra[0]) => Ok(geometry),
        _ if !is_normalized && (extra.len() % 2 == 1 || extra.len() < 4) => {
            Err(format!("a row of {} numbers in pixels is in no known format", numbers.len() + 1))
        }
        _ if has_visibility_flags(box_numbers, extra) => Ok(geometry.with_shape(Shape::Keypoints)),
        (count, None) if count % 2 == 0 => Ok(Geometry::from_polygon(numbers)?.with_units(BoxUnits::Normalized)),
        (count, None) => Err(format!("the {count} numbers after its box are neither a polygon nor keypoints")),
    }
}

/// Adds a YOLO or DOTA row, and returns whether it has a confidence score.
fn add_yolo_row(record: &mut ImageRecord, location: Location, fields: &[&str], options: ReadOptions) -> bool {
    if let Some((corners, [name @ .., difficult])) = fields.split_at_checked(8)
        && (1..=4).contains(&name.len())
        && name.first().is_some_and(|word| parse_number(word).is_err())
        && parse_number(difficult).is_ok()
        && let Ok(corners) = parse_fields(corners)
    {
        let geometry = Geometry::from_points(&corners).map(|geometry| geometry.with_shape(Shape::Rotated));
        record.add_annotation(
            location,
            &*name.join(" "),
            geometry,
            Role::ignored_if(is_true(difficult) || *difficult == "2"),
        );
        return false;
    }
    match parse_fields(fields).as_deref() {
        Ok([class, numbers @ ..]) if class.fract() == 0.0 => {
            let geometry = parse_yolo_geometry(numbers, options.keypoint_value_count);
            record.add_annotation(location, *class as i64, geometry, Role::Object);
            return numbers.len() == 5 && numbers[4].fract() != 0.0;
        }
        Ok(_) => {
            record.add_unreadable_object(location, "a row is a class index, then center x, center y, width and height")
        }
        Err(cause) => record.add_unreadable_object(location, cause),
    }
    false
}

fn parse_kitti_row(fields: &[&str]) -> ParsedGeometry {
    if !(15..=16).contains(&fields.len()) || parse_number(fields[0]).is_ok() {
        return Err("a KITTI row is a class name and 14 numbers".into());
    }
    Geometry::from_slice(&parse_fields(&fields[1..])?[3..7], BoxEncoding::XYXY_PIXELS)
}

fn parse_visdrone_row(fields: &[&str]) -> Result<(Geometry, &'static str, Role), String> {
    let invalid =
        || "a VisDrone row is 8 integers: x, y, width, height, 0 or 1, a category up to 11, and two flags".to_string();
    let numbers = parse_fields(fields).ok().filter(|numbers| numbers.iter().all(|number| number.fract() == 0.0));
    let integers: Vec<i32> = numbers.ok_or_else(invalid)?.into_iter().map(|number| number as i32).collect();
    let [x, y, width, height, is_scored @ 0..=1, category @ 0..=11, 0..=2, 0..=2] = integers[..] else {
        return Err(invalid());
    };
    let geometry = Geometry::from_slice(
        &[x, y, width, height].map(|number| number as f32),
        BoxEncoding::in_pixels(BoxFormat::Xywh),
    )?;
    Ok(match category {
        0 | 11 => (geometry, "ignored region", Role::IgnoredRegion),
        _ => (geometry, VISDRONE_CLASSES[category as usize - 1], Role::ignored_if(is_scored == 0)),
    })
}

pub fn read_text_rows(path: &Arc<Path>, text: &str, options: ReadOptions) -> LabelFile {
    let is_comment =
        |line: &str| ["#", "imagesource:", "gsd:"].iter().any(|prefix| line.trim_start().starts_with(prefix));
    let rows =
        text.lines().zip(1..).filter(|(line, _)| !is_comment(line)).map(|(line, number)| (split_fields(line), number));
    let rows: Vec<(Vec<&str>, usize)> = rows.filter(|(fields, _)| !fields.is_empty()).collect();
    let detect_format = |(fields, _): &(Vec<&str>, usize)| match fields.len() {
        // A normalized YOLO row can consist of zeros and ones too.
        8 if parse_visdrone_row(fields)
            .is_ok_and(|(geometry, ..)| geometry.coordinates.iter().any(|&number| number > 2.0)) =>
        {
            Some(Format::VisDrone)
        }
        15 | 16 if parse_kitti_row(fields).is_ok() => Some(Format::Kitti),
        _ => None,
    };
    let format = rows.iter().find_map(detect_format).unwrap_or(Format::Yolo);
    let mut record = ImageRecord::for_sidecar_file(path, format, "");
    let mut has_scores = false;
    for (fields, number) in &rows {
        let location = Location::Line(*number);
        match format {
            Format::Kitti => {
                let role = if fields[0].eq_ignore_ascii_case("DontCare") { Role::IgnoredRegion } else { Role::Object };
                record.add_annotation(location, fields[0], parse_kitti_row(fields), role);
                has_scores |=
                    fields.get(15).is_some_and(|score| parse_number(score).is_ok_and(|score| score.fract() != 0.0));
            }
            Format::VisDrone => match parse_visdrone_row(fields) {
                Ok((geometry, class, role)) => record.add_annotation(location, class, Ok(geometry), role),
                Err(cause) => record.add_unreadable_object(location, cause),
            },
            _ => has_scores |= add_yolo_row(&mut record, location, fields, options),
        }
    }
    // Any text file could be empty, or hold other text.
    record.is_tentative = record.annotations.is_empty();
    if record.is_tentative {
        record.object_errors.truncate(MAX_TENTATIVE_ERROR_COUNT);
    }
    let classes = (0..).zip(VISDRONE_CLASSES).filter(|_| format == Format::VisDrone);
    let classes = classes.map(|(id, name)| DeclaredClass { id, name: name.into() }).collect();
    LabelFile { has_scores, classes, ..LabelFile::from_record(record) }
}
