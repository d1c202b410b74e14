//! One table with a row for each box, and one for each image without boxes.

use super::dataset::{LabelFiles, Subsets, create_class_file};

const HEADER: [&str; 10] =
    ["filename", "width", "height", "split", "class", "xmin", "ymin", "xmax", "ymax", "difficult"];

/// An apostrophe keeps a spreadsheet from reading `text` as a formula.
fn escape_formula(text: &str) -> String {
    if text.starts_with(['=', '+', '-', '@']) { format!("'{text}") } else { text.into() }
}

fn write_rows(table: &mut csv::Writer<Vec<u8>>, subsets: &Subsets, classes: &[String]) -> csv::Result<()> {
    table.write_record(HEADER)?;
    for image in subsets.values().flatten() {
        let image_cells = (image.get_relative_path(), image.size.width, image.size.height, image.split);
        for object in &image.objects {
            table.serialize((
                &image_cells,
                escape_formula(&classes[object.class]),
                object.rect,
                u8::from(object.is_ignored),
            ))?;
        }
        if image.objects.is_empty() {
            table.serialize((&image_cells, [""; 6]))?;
        }
    }
    Ok(())
}

pub(super) fn format_dataset(subsets: &Subsets, classes: &[String]) -> LabelFiles {
    let mut table = csv::WriterBuilder::new().has_headers(false).from_writer(Vec::new());
    // Writing rows of one length to memory does not fail.
    let _ = write_rows(&mut table, subsets, classes);
    let content = String::from_utf8_lossy(&table.into_inner().unwrap_or_default()).into_owned();
    vec![create_class_file(classes), ("annotations.csv".into(), content)]
}
