//! Splitting delimited text into rows, and matching column names.

use checkrail_findings::{Code, Finding};

pub const DELIMITERS: [u8; 5] = *b",;\t| ";
/// The header, or the first box, must be within this many rows of the start.
pub const SNIFF_ROW_COUNT: usize = 30;

pub struct Row {
    /// The line number, counted from 1.
    pub line: usize,
    /// Trimmed, and without the empty ones at the end.
    pub cells: Vec<String>,
    /// The number of cells, including the trailing empty ones.
    pub field_count: usize,
}

impl Row {
    /// Returns an empty string past the end.
    pub fn get_cell(&self, column: usize) -> &str {
        self.cells.get(column).map_or("", String::as_str)
    }

    /// Returns an error if a cell holds what looks like further rows, as it does after an unclosed quote.
    pub fn check_quotes(&self, delimiter: u8, min_cell_count: usize) -> Result<(), Finding> {
        let looks_like_row = |line: &str| line.split(char::from(delimiter)).count() >= min_cell_count;
        let Some(cell) = self.cells.iter().find(|cell| cell.lines().skip(1).any(looks_like_row)) else { return Ok(()) };
        let message = format!("a quote is not closed here, so one cell spans {} more lines", cell.lines().count() - 1);
        Err(Finding::error(Code::BadLabelFile, message)
            .place(format!("line {}", self.line))
            .hint("close or remove the quote"))
    }
}

/// Returns the rows of `text` that are not blank.
pub fn split_rows(text: &str, delimiter: u8) -> impl Iterator<Item = Row> {
    let reader =
        csv::ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(text.as_bytes());
    // The reader's own line numbers leave out blank lines.
    let mut offset = 0;
    let mut line = 1;
    let rows = reader.into_records().flatten().map(move |record| {
        let start = record.position().map_or(0, |position| position.byte() as usize);
        let start = start + text.as_bytes().iter().skip(start).take_while(|&&byte| byte == b'\n').count();
        line += text.get(offset..start).unwrap_or_default().matches('\n').count();
        offset = start;
        let cells = record.iter().filter(|cell| delimiter != b' ' || !cell.is_empty());
        let mut cells: Vec<String> = cells.map(|cell| cell.trim().trim_matches('"').into()).collect();
        let field_count = cells.len();
        while cells.pop_if(|cell| cell.is_empty()).is_some() {}
        Row { line, cells, field_count }
    });
    rows.filter(|row| !row.cells.is_empty())
}

/// Returns the first rows of `text` under each delimiter in turn.
pub fn list_sniffed_rows(text: &str) -> impl Iterator<Item = (u8, Row)> {
    let text = &text[..text.floor_char_boundary(1 << 18)];
    DELIMITERS
        .into_iter()
        .flat_map(move |delimiter| split_rows(text, delimiter).take(SNIFF_ROW_COUNT).map(move |row| (delimiter, row)))
}

/// The accepted names of a class column or attribute, in order of priority.
pub const CLASS_COLUMN_NAMES: &str = "class classname label labelname category categoryname celltype name type object classes labels classid categoryid cls";

/// Returns `column_name` in lower case and without punctuation.
pub fn normalize_column_name(column_name: &str) -> String {
    column_name.to_lowercase().chars().filter(|character| character.is_alphanumeric()).collect()
}
