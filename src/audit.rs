//! Auditing the labels of a data set with a model.

use std::path::Path;

use checkrail_config::Overrides;
use checkrail_detect::data::Dataset;
use checkrail_detect::report::build_audit_sections;
use checkrail_detect::{Detector, LabelIssue};
use checkrail_findings::{Result, Summary};

use crate::evaluation::{ReportTarget, resolve_dataset_options, resolve_split};

/// As JSON, it is what `checkrail audit --json` prints.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Audit {
    /// Most certain first.
    pub issues: Vec<LabelIssue>,
    /// The number of audited images.
    pub images: usize,
}

/// Ranks the likely label errors in `split` of the data at `data_path`, by default in all of it, and writes the page
/// `report`. `overrides` holds settings for reading labels.
pub fn audit(
    detector: &Detector,
    data_path: &Path,
    split: Option<&str>,
    overrides: &Overrides,
    report: Option<ReportTarget>,
    summary: &mut Summary,
) -> Result<Audit> {
    let options = resolve_dataset_options(Some(detector), data_path, overrides)?;
    summary.findings.extend(detector.notes.iter().cloned());
    let Dataset { classes, mut samples, .. } = match split {
        Some(_) => Dataset::load_for_scoring(
            data_path,
            resolve_split(detector, data_path, split),
            detector.find_split_record(data_path).as_ref(),
            &options,
            summary,
        )?,
        None => Dataset::load(data_path, &options, summary)?,
    };
    detector.retain_selected_objects(&mut samples, &classes);
    let writer = report.map(|report| report.create_writer(&detector.path, &samples)).transpose()?;
    let issues = detector.audit(&samples, &classes, &mut summary.findings)?;
    if let Some((report, writer)) = report.zip(writer) {
        let sections = build_audit_sections(&issues, &samples, &classes, detector.settings.input.white_level);
        report.write_page(&writer, [&detector.path, data_path], &sections, summary)?;
    }
    Ok(Audit { issues, images: samples.len() })
}
