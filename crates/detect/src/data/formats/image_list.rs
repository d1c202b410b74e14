//! Lists without a header, whose rows begin with an image:
//!
//! | Format | Row |
//! |---|---|
//! | keras-frcnn | `path,x1,y1,x2,y2,class` |
//! | SKU-110K | `path,x1,y1,x2,y2,class,image_width,image_height` |
//! | keras-yolo3 | `path x1,y1,x2,y2,class_index x1,y1,x2,y2,class_index ...` |

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use checkrail_engine::Size;
use checkrail_findings::{Code, Finding, format_count};

use super::csv_rows::{Row, SNIFF_ROW_COUNT, list_sniffed_rows, split_rows};
use super::{Format, LabelFile};
use crate::data::geometry::{BoxEncoding, Geometry, ParsedGeometry};
use crate::data::is_image;
use crate::data::record::{ImageRecord, Location, Role, parse_number};

/// Returns the path at the start of `cells`, and the rest. A path may hold the delimiter, so it ends at an extension.
fn split_path<Cell: AsRef<str>>(cells: &[Cell], delimiter: char) -> Option<(String, &[Cell])> {
    let (path, rest) = cells.split_at(1 + cells.iter().position(|cell| is_image(Path::new(cell.as_ref())))?);
    let path = Vec::from_iter(path.iter().map(AsRef::as_ref)).join(&delimiter.to_string());
    Some((path.trim_start_matches(delimiter).into(), rest))
}

fn parse_corners<Cell: AsRef<str>>(cells: &[Cell]) -> ParsedGeometry {
    let numbers = [0, 1, 2, 3].map(|index| parse_number(cells.get(index).map_or("", AsRef::as_ref)));
    Geometry::from_coordinates(numbers, BoxEncoding::XYXY_PIXELS)
}

fn report_row_without_image(file: &mut LabelFile, line: usize) {
    let finding = Finding::skipped(Code::BadObject, "this row names no image").hint("correct or remove it");
    file.findings.push(finding.file(&file.path).place(Location::Line(line)));
}

fn parse_keras_yolo_box(token: &str) -> Result<(Geometry, i64), String> {
    let cells: Vec<&str> = token.trim_end_matches(',').split(',').collect();
    let class = cells.get(4).filter(|_| cells.len() == 5).and_then(|class| parse_number(class).ok());
    let class = class.filter(|class| class.fract() == 0.0).map(|class| class as i64);
    Ok((parse_corners(&cells)?, class.ok_or_else(|| format!("`{token}` is not x1,y1,x2,y2,class_index"))?))
}

fn read_keras_yolo(path: &Arc<Path>, text: &str) -> Option<LabelFile> {
    let split_tokens = |line| Vec::from_iter(str::split_whitespace(line));
    let has_box = |line| {
        split_path(&split_tokens(line), ' ')
            .is_some_and(|(_, rest)| rest.iter().any(|token| parse_keras_yolo_box(token).is_ok()))
    };
    // Any number of background images may come first.
    if !text.lines().filter(|line| line.contains(',')).take(SNIFF_ROW_COUNT).any(has_box) {
        return None;
    }
    let mut file = LabelFile::new(path, Format::KerasYolo, Vec::new());
    for (line, line_number) in text.lines().zip(1..) {
        let tokens = split_tokens(line);
        let Some((name, boxes)) = split_path(&tokens, ' ') else {
            if !tokens.is_empty() && !line.starts_with('#') && (!file.records.is_empty() || line.contains(',')) {
                report_row_without_image(&mut file, line_number);
            }
            continue;
        };
        let mut record = ImageRecord::new(path, Format::KerasYolo, &name);
        for token in boxes {
            match parse_keras_yolo_box(token) {
                Ok((geometry, class)) => {
                    record.add_annotation(Location::Line(line_number), class, Ok(geometry), Role::Object)
                }
                Err(cause) => record.add_unreadable_object(Location::Line(line_number), cause),
            }
        }
        file.records.push(record);
    }
    Some(file)
}

fn parse_image_size(cells: &[String]) -> Option<Size<f32>> {
    let [_, _, _, _, _, width, height] = cells else { return None };
    Some(Size::new(parse_number(width).ok()?, parse_number(height).ok()?))
}

fn report_missing_header() -> Finding {
    let hint = "add a first row that names them in their order, such as filename,class,xmin,ymin,xmax,ymax; \
                docs/data.md lists the column names";
    Finding::error(Code::BadLabelFile, "its rows seem to hold an image and a box, but no header names the columns")
        .hint(hint)
}

/// Whether rows of five numbers are `class,x1,y1,x2,y2`: a class column has far fewer distinct values than a
/// coordinate.
fn has_class_column_first(file: &LabelFile) -> bool {
    let list_annotations = || file.records.iter().flat_map(|record| &record.annotations);
    let first_values: HashSet<u32> =
        list_annotations().map(|annotation| annotation.geometry.coordinates[0].to_bits()).collect();
    let last_values: HashSet<&str> = list_annotations().map(|annotation| &*annotation.class.name).collect();
    last_values.iter().all(|value| parse_number(value).is_ok()) && last_values.len() > 2 * first_values.len() + 1
}

fn read_box_rows(path: &Arc<Path>, text: &str, delimiter: u8, format: Format) -> Result<LabelFile, Finding> {
    let mut file = LabelFile::new(path, format, Vec::new());
    let mut record_indices = HashMap::new();
    for row in split_rows(text, delimiter) {
        row.check_quotes(delimiter, 6)?;
        let location = Location::Line(row.line);
        let Some((name, cells)) = split_path(&row.cells, delimiter.into()) else {
            let is_title =
                file.records.is_empty() && !row.cells.get(1..).is_some_and(|cells| parse_corners(cells).is_ok());
            if !is_title && !row.get_cell(0).starts_with('#') {
                report_row_without_image(&mut file, row.line);
            }
            continue;
        };
        let index = *record_indices.entry(name).or_insert_with_key(|name| {
            file.records.push(ImageRecord::new(path, format, name));
            file.records.len() - 1
        });
        let record = &mut file.records[index];
        // Only under a space delimiter is a class name with the delimiter in it likelier than a malformed row.
        let class = match (format, parse_image_size(cells)) {
            _ if cells.is_empty() => continue,
            (Format::Sku110k, Some(size)) => {
                record.declared_size = Some(size);
                cells[4].clone()
            }
            (Format::Table, _) if cells.iter().skip(5).all(|cell| delimiter == b' ' || parse_number(cell).is_err()) => {
                cells.get(4..).unwrap_or_default().join(&char::from(delimiter).to_string())
            }
            _ => {
                record.add_unreadable_object(
                    location,
                    format!("this row has {} cells, unlike the others", row.cells.len()),
                );
                continue;
            }
        };
        match parse_corners(cells) {
            Ok(geometry) if class == "bg" => record.hard_negative_boxes.push(geometry.coordinates.into()),
            geometry => record.add_annotation(location, &*class, geometry, Role::Object),
        }
    }
    if has_class_column_first(&file) {
        return Err(report_missing_header());
    }
    let hard_negative_count: usize = file.records.iter().map(|record| record.hard_negative_boxes.len()).sum();
    if hard_negative_count > 0 {
        let message = format!(
            "{} of the class `bg` mark background, as in keras-frcnn",
            format_count(hard_negative_count, "row")
        );
        file.add_note(Code::Format, message, "");
    }
    Ok(file)
}

/// Returns the format of a row that begins with an image and a box.
fn detect_format(row: &Row, delimiter: u8) -> Option<Format> {
    let (_, cells) = split_path(&row.cells, delimiter.into())?;
    parse_corners(cells).ok()?;
    let has_only_class = cells.len() > 4 && (cells.len() == 5 || parse_number(&cells[4]).is_err());
    match parse_image_size(cells) {
        Some(_) if has_only_class => Some(Format::Sku110k),
        _ if has_only_class && (delimiter == b' ' || cells[5..].iter().all(|cell| parse_number(cell).is_err())) => {
            Some(Format::Table)
        }
        _ => None,
    }
}

pub fn read_image_list(path: &Arc<Path>, text: &str) -> Option<LabelFile> {
    if let Some(file) = read_keras_yolo(path, text) {
        return Some(file);
    }
    // Any number of background images may come first.
    let box_lines =
        text.lines().filter(|line| !is_image(Path::new(line.trim_end_matches([',', ';', '\t', '|', ' ', '"']))));
    let first_lines = Vec::from_iter(box_lines.take(2 * SNIFF_ROW_COUNT)).join("\n");
    if let Some((delimiter, format)) =
        list_sniffed_rows(&first_lines).find_map(|(delimiter, row)| Some((delimiter, detect_format(&row, delimiter)?)))
    {
        return Some(
            read_box_rows(path, text, delimiter, format)
                .unwrap_or_else(|finding| LabelFile::from_error(path, format, finding)),
        );
    }
    let looks_like_box = |row: &Row| {
        row.cells.iter().any(|cell| is_image(Path::new(cell)))
            && row.cells.iter().filter(|cell| parse_number(cell).is_ok()).count() >= 4
    };
    list_sniffed_rows(&first_lines).find(|(_, row)| looks_like_box(row))?;
    Some(LabelFile::from_error(path, Format::Table, report_missing_header()))
}
