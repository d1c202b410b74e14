//! The sections that list findings, tables of numbers and confusion matrices.

use std::cmp::Reverse;

use checkrail_findings::{Finding, Level};
use maud::html;

use crate::page::Section;
use crate::text::{format_number, truncate_text};

const MAX_FINDINGS_PER_CODE: usize = 20;
const MAX_ROW_COUNT: usize = 200;
/// In pixels.
const MAX_BAR_WIDTH: f64 = 300.0;

fn count_occurrences(findings: &[&Finding]) -> usize {
    findings.iter().map(|finding| 1 + finding.occurrences.len()).sum()
}

impl Section {
    /// Groups `findings` by level and code, in descending order of severity.
    pub fn findings(findings: &[Finding]) -> Self {
        let mut sorted: Vec<&Finding> = findings.iter().collect();
        sorted.sort_by_key(|finding| (Reverse(finding.level), finding.code));
        let body = html! {
            @for group in sorted.chunk_by(|first, second| (first.level, first.code) == (second.level, second.code)) {
                @let Finding { level, code, .. } = group[0];
                details open[group.len() <= 3 || *level == Level::Error] {
                    summary { span class={ "level " (level) } { (level) } " " (code) ": " (count_occurrences(group)) }
                    ul {
                        @for finding in group.iter().take(MAX_FINDINGS_PER_CODE) {
                            li {
                                (truncate_text(&finding.format_with_location())) " "
                                @if !finding.occurrences.is_empty() { "(and " (finding.occurrences.len()) " more like it) " }
                                span.hint { (truncate_text(&finding.hint)) }
                            }
                        }
                        @if group.len() > MAX_FINDINGS_PER_CODE {
                            li { "and " (count_occurrences(&group[MAX_FINDINGS_PER_CODE..])) " more; `checkrail check` lists them all" }
                        }
                    }
                }
            }
        };
        Self::new("Findings", if findings.is_empty() { "There are none." } else { "" }, body)
    }

    /// Each of `rows` is a name and its values. The first value is also drawn as a bar.
    pub fn table(title: &str, note: &str, column_names: &[&str], rows: &[(&str, Vec<f64>)]) -> Self {
        let get_bar_value = |values: &[f64]| values.first().copied().unwrap_or(0.0);
        let max_bar_value = rows.iter().map(|(_, values)| get_bar_value(values)).fold(1.0, f64::max);
        let body = html! {
            table {
                tr { @for column_name in column_names { th { (column_name) } } }
                @for (name, values) in rows.iter().take(MAX_ROW_COUNT) {
                    @let bar_width = (MAX_BAR_WIDTH * get_bar_value(values) / max_bar_value).ceil();
                    tr {
                        td { (truncate_text(name)) }
                        @for value in values { td { (format_number(*value)) } }
                        td { div.bar style={ "width:" (bar_width) "px" } {} }
                    }
                }
            }
            @if rows.len() > MAX_ROW_COUNT { p.note { "and " (rows.len() - MAX_ROW_COUNT) " more" } }
        };
        Self::new(title, note, body)
    }

    /// `counts` is square, and `labels` name its rows and its columns. A cell's opacity is its fraction of the row's
    /// sum.
    pub fn matrix(title: &str, note: &str, labels: &[&str], counts: &[Vec<usize>]) -> Self {
        let body = html! {
            table {
                tr { th {} @for label in labels { th { (truncate_text(label)) } } }
                @for (label, row) in labels.iter().zip(counts) {
                    @let row_sum = row.iter().sum::<usize>().max(1);
                    tr {
                        th { (truncate_text(label)) }
                        @for count in row { td style={ "background:rgb(86 180 233/" (100 * count / row_sum) "%)" } { (count) } }
                    }
                }
            }
        };
        Self::new(title, note, body)
    }
}
