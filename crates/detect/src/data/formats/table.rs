//! Tables with a header and a row for each box, among them Open Images' and VIA's.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;

use checkrail_engine::Size;
use checkrail_findings::{Code, Finding};

use super::csv_rows::{CLASS_COLUMN_NAMES, Row, list_sniffed_rows, normalize_column_name, split_rows};
use super::via::{ViaColumns, read_via_rows};
use super::{Format, LabelFile, ReadOptions};
use crate::data::geometry::{BoxEncoding, Geometry, ParsedGeometry};
use crate::data::record::{ImageRecord, Location, Role, clean_class_name, is_true, parse_number};
use crate::data::{BoxFormat, BoxUnits, Splits, is_image};

// The accepted names of each column, in order of priority and as `normalize_column_name` returns them.
const IMAGE_COLUMN_NAMES: &str = "filename filepath imagepath imgpath imagename imagenames imagefile imgname path file image img imageid fname frame";
const CORNER_COLUMN_NAMES: [&str; 4] =
    ["xmin x1 left xtl minx", "ymin y1 top ytl miny", "xmax x2 right xbr maxx", "ymax y2 bottom ybr maxy"];
const ORIGIN_COLUMN_NAMES: [&str; 2] = ["x xmin x1 left bboxx boxx", "y ymin y1 top bboxy boxy"];
const CENTER_COLUMN_NAMES: [&str; 2] =
    ["xcenter xcentre centerx centrex cx xc", "ycenter ycentre centery centrey cy yc"];
const BOX_SIZE_COLUMN_NAMES: Size<&str> =
    Size::new("w bboxwidth boxwidth bboxw boxw width", "h bboxheight boxheight bboxh boxh height");
const IMAGE_SIZE_COLUMN_NAMES: Size<&str> = Size::new("imagewidth imgwidth width", "imageheight imgheight height");

/// The column indices of a table.
struct Columns {
    format: Format,
    /// The number of cells in the header.
    field_count: usize,
    image: usize,
    class: Option<usize>,
    /// The same column four times, where one cell holds the whole box.
    coordinates: [usize; 4],
    encoding: BoxEncoding,
    /// The columns of the image's width and height.
    image_size: Option<Size>,
    ignored: Option<usize>,
    split: Option<usize>,
    score: Option<usize>,
    /// Columns of a rotation, or of a polygon's further corners.
    unsupported_geometry: Option<usize>,
}

enum Header {
    Boxes(Columns),
    Via(ViaColumns),
}

fn parse_header(row: &Row, class_field: Option<&str>) -> Option<Header> {
    let column_names: Vec<String> = row.cells.iter().map(|column_name| normalize_column_name(column_name)).collect();
    let find =
        |names: &str| names.split(' ').find_map(|name| column_names.iter().position(|column_name| column_name == name));
    let image = find(IMAGE_COLUMN_NAMES).or(find("name"))?;
    if let Some((shape, attributes)) = find("regionshapeattributes").zip(find("regionattributes")) {
        return Some(Header::Via(ViaColumns { image, shape, attributes }));
    }
    let find_all =
        |[first, second, third, fourth]: [&str; 4]| Some([find(first)?, find(second)?, find(third)?, find(fourth)?]);
    let find_with_size =
        |[x, y]: [&str; 2]| find_all([x, y, BOX_SIZE_COLUMN_NAMES.width, BOX_SIZE_COLUMN_NAMES.height]);
    let xyxy_columns = find_all(CORNER_COLUMN_NAMES);
    let cxcywh_columns = find_with_size(CENTER_COLUMN_NAMES);
    let xywh_columns = find_with_size(ORIGIN_COLUMN_NAMES).or(find_all(["bbox"; 4]));
    let coordinates = xyxy_columns.or(cxcywh_columns).or(xywh_columns)?;
    let box_format = match (xyxy_columns, cxcywh_columns) {
        (Some(_), _) => BoxFormat::Xyxy,
        (None, Some(_)) => BoxFormat::Cxcywh,
        (None, None) => BoxFormat::Xywh,
    };
    let is_open_images = find_all(["imageid", "labelname", "xmin", "source isgroupof"]).is_some();
    let image_size = find(IMAGE_SIZE_COLUMN_NAMES.width).zip(find(IMAGE_SIZE_COLUMN_NAMES.height));
    Some(Header::Boxes(Columns {
        format: if is_open_images { Format::OpenImages } else { Format::Table },
        field_count: row.field_count,
        image,
        class: find(&class_field.map_or(CLASS_COLUMN_NAMES.into(), normalize_column_name))
            .filter(|&class| class != image),
        coordinates,
        encoding: BoxEncoding {
            format: box_format,
            units: if is_open_images { BoxUnits::Normalized } else { BoxUnits::Pixels },
        },
        image_size: image_size
            .filter(|(width, _)| !coordinates.contains(width))
            .map(|(width, height)| Size::new(width, height)),
        ignored: find("difficult iscrowd isgroupof ignore"),
        split: find("split subset set"),
        score: find("confidence score conf probability").filter(|_| !is_open_images),
        unsupported_geometry: find("angle rotation theta x3"),
    }))
}

impl Columns {
    /// Returns `None` for a row without a box, which marks a background image.
    fn parse_geometry(&self, row: &Row) -> Option<ParsedGeometry> {
        let mut cells = self.coordinates.map(|column| row.get_cell(column)).to_vec();
        if self.coordinates[0] == self.coordinates[1] {
            cells = cells[0].split([',', ' ', '[', ']', '(', ')']).filter(|part| !part.is_empty()).collect();
        }
        let has_class = self.class.is_some_and(|class| !row.get_cell(class).is_empty());
        let is_truncated = row.field_count > 1 && self.coordinates.iter().any(|&column| column >= row.field_count);
        if row.cells.len() > self.field_count || is_truncated {
            return Some(Err(format!(
                "this row has {} cells, and the header has {}",
                row.field_count, self.field_count
            )));
        }
        let coordinates: Result<Vec<f32>, String> = cells.iter().map(|cell| parse_number(cell)).collect();
        let geometry = coordinates.and_then(|coordinates| Geometry::from_slice(&coordinates, self.encoding));
        (has_class || cells.iter().any(|cell| !cell.is_empty())).then_some(geometry)
    }
}

/// Reports the values of the split column that name no split. Beside values that do, they are an error.
fn check_split_values(file: &mut LabelFile, rows: &[Row], column: usize) {
    let is_unknown =
        |row: &&Row| !row.get_cell(column).is_empty() && Splits::from_name(row.get_cell(column)).is_empty();
    let Some(first) = rows.iter().find(is_unknown) else { return };
    let values: BTreeSet<&str> = rows.iter().filter(is_unknown).map(|row| row.get_cell(column)).collect();
    let message = format!(
        "the split column has values that name no split: {}",
        Vec::from_iter(values.into_iter().take(10)).join(", ")
    );
    let finding = Finding::error(Code::NoSuchSplit, message).file(&file.path).place(Location::Line(first.line));
    let finding = finding.hint("write train, val or test in that column, or remove those rows");
    if file.records.iter().any(|record| !record.splits.is_empty()) {
        file.error = Some(finding);
    } else {
        file.add_note(Code::Splits, format!("{}; the column is not used", finding.message), &finding.hint);
    }
}

fn read_box_rows(path: &Arc<Path>, rows: &[Row], columns: &Columns) -> LabelFile {
    let mut file = LabelFile::new(path, columns.format, Vec::new());
    let mut record_indices = HashMap::new();
    for row in rows {
        let get_optional_cell = |column: Option<usize>| column.map_or("", |column| row.get_cell(column));
        let location = Location::Line(row.line);
        let image = row.get_cell(columns.image);
        if row.get_cell(0).starts_with('#') && !is_image(Path::new(image)) {
            continue;
        } else if image.is_empty() {
            let finding = Finding::skipped(Code::BadObject, "this row names no image").hint("correct or remove it");
            file.findings.push(finding.file(path).place(location));
            continue;
        }
        let split = get_optional_cell(columns.split);
        let index = *record_indices.entry((image, split)).or_insert_with(|| {
            file.records.push(ImageRecord {
                splits: Splits::from_name(split),
                ..ImageRecord::new(path, columns.format, image)
            });
            file.records.len() - 1
        });
        let record = &mut file.records[index];
        if let Some(size) = columns.image_size.filter(|_| record.annotations.is_empty()) {
            record.set_declared_size(size.map(|column| parse_number(row.get_cell(column)).ok()));
        }
        if let Some(geometry) = columns.parse_geometry(row) {
            let class = columns.class.map_or("object", |column| row.get_cell(column));
            // An apostrophe keeps a spreadsheet from reading the text after it as a formula.
            let class = class.strip_prefix('\'').filter(|rest| rest.starts_with(['=', '+', '-', '@'])).unwrap_or(class);
            record.add_annotation(
                location,
                class,
                geometry,
                Role::ignored_if(is_true(get_optional_cell(columns.ignored))),
            );
        }
        file.has_scores |= parse_number(get_optional_cell(columns.score)).is_ok_and(|score| score != 1.0);
    }
    if columns.class.is_none() {
        let hint = "to distinguish classes, name their column `class`, or name it with --set class_field=NAME";
        file.add_note(Code::UnknownClass, "no column names a class, so every box is an `object`", hint);
    }
    columns.split.inspect(|&column| check_split_values(&mut file, rows, column));
    let has_value = |row: &&Row| {
        columns
            .unsupported_geometry
            .is_some_and(|column| parse_number(row.get_cell(column)).is_ok_and(|value| value != 0.0))
    };
    if let Some(row) = rows.iter().find(has_value) {
        let finding = Finding::error(
            Code::BadLabelFile,
            "this table has rotated boxes, and tables do not agree on their convention",
        );
        let hint = "write the axis-aligned box as xmin, ymin, xmax and ymax, and remove the other geometry columns";
        file.error = Some(finding.file(path).place(Location::Line(row.line)).hint(hint));
    }
    file
}

pub fn read_table(path: &Arc<Path>, text: &str, options: ReadOptions) -> Option<LabelFile> {
    let (delimiter, header_row, header) = list_sniffed_rows(text)
        .find_map(|(delimiter, row)| parse_header(&row, options.class_field).map(|header| (delimiter, row, header)))?;
    // Concatenated tables repeat their header.
    let is_data = |row: &Row| row.line > header_row.line && row.cells != header_row.cells;
    let rows: Vec<Row> = split_rows(text, delimiter).filter(is_data).collect();
    let mut file = match header {
        Header::Boxes(columns) => read_box_rows(path, &rows, &columns),
        Header::Via(columns) => read_via_rows(path, &rows, columns, options),
    };
    if let Err(finding) = rows.iter().try_for_each(|row| row.check_quotes(delimiter, header_row.cells.len())) {
        file.error = Some(finding.file(path));
    }
    Some(file)
}

/// Returns the display name of each label id, if `text` is one of Open Images' class description files.
pub fn read_open_images_names(text: &str) -> HashMap<String, String> {
    let is_description = |row: &Row| row.cells.len() == 2 && row.get_cell(0).starts_with('/');
    let delimiter = list_sniffed_rows(text).find(|(_, row)| is_description(row)).map(|(delimiter, _)| delimiter);
    let rows = delimiter.into_iter().flat_map(|delimiter| split_rows(text, delimiter)).filter(is_description);
    rows.map(|row| (row.get_cell(0).into(), clean_class_name(row.get_cell(1)))).collect()
}
