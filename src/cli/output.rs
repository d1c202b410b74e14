//! Results go to standard output, and findings to standard error.

use std::fmt::{Display, Write as _};
use std::io::{self, Write};
use std::path::Path;

use checkrail_detect::{MaskScores, Scores, ThresholdScores};
use checkrail_findings::{
    Code, Finding, MAX_PRINTED_PER_CODE, Result, escape_control_chars, group_findings, print_findings, write_stderr,
};

/// The exit status that a shell reports for a program that SIGINT ended.
pub const EXIT_INTERRUPTED: u8 = 130;
/// The limit on detections in an image with which COCO's AP is defined.
const COCO_MAX_DETECTIONS: usize = 100;

/// Prints the `error` that a command failed with, and returns the exit status for it.
pub fn report_error(error: &Finding) -> u8 {
    write_stderr(error);
    if error.code == Code::Interrupted { EXIT_INTERRUPTED } else { 1 }
}

/// Returns false if standard output is a closed pipe, which is not an error.
fn check_stdout_result(result: io::Result<()>) -> Result<bool> {
    match result {
        Ok(()) => Ok(true),
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        Err(cause) => Err(Finding::cannot_write(Path::new("standard output"), cause)),
    }
}

/// Writes `text` and a line break. Returns whether standard output still has a reader.
pub fn write_stdout(text: impl Display) -> Result<bool> {
    check_stdout_result(writeln!(io::stdout(), "{text}"))
}

pub fn to_json_string(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).unwrap_or_default()
}

/// Prints findings that `checkrail check` cannot list again. A grouped finding gives its count and its first few files.
pub fn print_standalone_findings(findings: Vec<Finding>) {
    let mut grouped = group_findings(findings);
    for finding in grouped.iter_mut().filter(|finding| !finding.occurrences.is_empty()) {
        let occurrences = std::mem::take(&mut finding.occurrences);
        let examples: Vec<&str> =
            occurrences.iter().take(MAX_PRINTED_PER_CODE).map(|occurrence| &*occurrence.file).collect();
        finding.message += &format!("; and {} more like it, such as {}", occurrences.len(), examples.join(", "));
    }
    print_findings(&grouped, usize::MAX);
}

/// Returns `rows` with their cells aligned at the left. The last cell of a row does not widen its column.
pub fn format_table(rows: &[Vec<String>]) -> String {
    let rows = Vec::from_iter(rows.iter().map(|row| Vec::from_iter(row.iter().map(|cell| escape_control_chars(cell)))));
    let compute_width = |column: usize| {
        rows.iter().filter(|row| column + 1 < row.len()).map(|row| row[column].chars().count()).max().unwrap_or(0)
    };
    let widths = Vec::from_iter((0..rows.iter().map(Vec::len).max().unwrap_or(0)).map(compute_width));
    let format_row = |row: &Vec<String>| {
        Vec::from_iter(row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}")))
            .join("  ")
            .trim_end()
            .to_string()
    };
    Vec::from_iter(rows.iter().map(format_row)).join("\n")
}

/// Returns a table with a row for each class and one for all, and the scores that have no column.
pub fn format_score_table(scores: &Scores) -> String {
    let format_score = |score: Option<f64>| score.map_or("-".into(), |score| format!("{score:.3}"));
    let create_row = |name: &str,
                      aps: [f64; 3],
                      at_conf: Option<ThresholdScores>,
                      masks: Option<MaskScores>,
                      mask_iou: Option<f64>| {
        let mut row = Vec::from_iter([name.to_string()].into_iter().chain(aps.map(Some).map(format_score)));
        if let Some(ThresholdScores { precision, recall, f1, instances }) = at_conf {
            row.extend([precision, recall, f1].map(Some).map(format_score).into_iter().chain([instances.to_string()]));
        }
        let mask_scores = [masks.map(|masks| masks.mask_ap), masks.map(|masks| masks.mask_ap50)];
        row.extend(
            mask_scores
                .into_iter()
                .filter(|_| scores.masks.is_some())
                .chain(scores.miou.map(|_| mask_iou))
                .map(format_score),
        );
        row
    };
    let threshold_columns = scores.at_conf.into_iter().flat_map(|_| ["precision", "recall", "F1", "objects"]);
    let mask_columns =
        scores.masks.into_iter().flat_map(|_| ["mask AP", "mask AP50"]).chain(scores.miou.map(|_| "mask IoU"));
    let mut rows = vec![
        ["class", "AP", "AP50", "VOC AP"]
            .into_iter()
            .chain(threshold_columns)
            .chain(mask_columns)
            .map(String::from)
            .collect(),
    ];
    rows.extend(scores.per_class.iter().map(|(name, class)| {
        create_row(name, [class.ap, class.ap50, class.voc_ap], class.at_conf, class.masks, class.iou)
    }));
    rows.push(create_row("all", [scores.ap, scores.ap50, scores.voc_ap], scores.at_conf, scores.masks, scores.miou));
    let mut table = format_table(&rows);
    if let Some(conf) = scores.conf {
        let [ap75, small, medium, large] =
            [scores.ap75, scores.ap_small, scores.ap_medium, scores.ap_large].map(format_score);
        let _ = write!(table, "\nAP75 {ap75}; AP of small objects {small}, medium {medium}, large {large}");
        let _ = write!(table, "\nprecision, recall and F1 are at --conf {conf}");
        if let Some((best_conf, best_f1)) =
            scores.best_conf.zip(scores.best_f1).filter(|&(best_conf, _)| best_conf != conf)
        {
            let _ = write!(table, "; on these images the best F1 is {best_f1:.3}, at --conf {best_conf}");
        }
    }
    if scores.max_detections != COCO_MAX_DETECTIONS {
        let limit = scores.max_detections;
        let _ = write!(table, "\nwith up to {limit} detections an image, not COCO's {COCO_MAX_DETECTIONS}");
    }
    table
}
