//! The HTML report of a check.

use std::path::Path;

use checkrail_config::Overrides;
use checkrail_detect::report::build_preview_section;
use checkrail_findings::{DirectoryScan, OutputWriter, Result, Summary, lowercase_extension};
use checkrail_report::{Section, render_page};

use crate::config::merge_config_files;
use crate::plan::Plan;
use crate::settings::select_keys;

/// Returns a writer that protects the files that `overrides` name, and the files under the directories that they name.
/// Of the latter it exempts those that satisfy `is_output`, since a user may keep outputs among the data.
pub(crate) fn create_check_writer(
    overrides: &Overrides,
    overwrite: bool,
    is_output: fn(&Path) -> bool,
) -> OutputWriter {
    let mut writer = OutputWriter::new(overwrite);
    let merged = merge_config_files(overrides, &mut Summary::default()).unwrap_or_else(|_| overrides.clone());
    let setting_paths = select_keys(|setting| setting.is_path).into_iter().filter_map(|key| merged.get_str(key));
    for path in setting_paths.chain(overrides.get_str("config")).map(Path::new) {
        if path.is_dir() {
            writer.add_inputs(DirectoryScan::recursive(path).files.iter().filter(|file| !is_output(file)));
        } else {
            writer.add_input(path);
        }
    }
    writer
}

/// Returns a writer for the report of a check with `overrides`, or fails if it would refuse `output_path`.
pub fn create_report_writer(output_path: &Path, overrides: &Overrides, overwrite: bool) -> Result<OutputWriter> {
    // A file that does not exist cannot be an input, so the data need not be scanned.
    let writer = if output_path.exists() {
        create_check_writer(overrides, overwrite, |file| lowercase_extension(file) == "html")
    } else {
        OutputWriter::new(overwrite)
    };
    writer.check_target(output_path).map(|()| writer)
}

/// Writes the report for the `result` and `summary` of [`check`](crate::check) on `data_path`, also if `result` is an
/// error. An existing file at `output_path` is replaced only if checkrail wrote it.
pub fn write_report(output_path: &Path, data_path: &str, result: &Result<Plan>, summary: &Summary) -> Result<()> {
    let writer = create_report_writer(output_path, Overrides::default().set("data", data_path), false)?;
    write_report_with(&writer, output_path, data_path, result, summary)
}

/// Does the same as [`write_report`], through `writer`.
pub fn write_report_with(
    writer: &OutputWriter,
    output_path: &Path,
    data_path: &str,
    result: &Result<Plan>,
    summary: &Summary,
) -> Result<()> {
    let status = match result {
        Ok(_) => "Ready to train".into(),
        Err(finding) => format!("Cannot train: {}", finding.format_with_location()),
    };
    let sections = match result {
        Ok(plan) => plan.device().run_in_thread_pool(|| Ok(plan.report_sections(summary)))?,
        Err(_) => Vec::from_iter(build_preview_section(&summary.previews)),
    };
    let html = render_page(data_path, &status, [&Section::findings(&summary.findings)].into_iter().chain(&sections));
    writer.write_file(output_path, html.as_bytes())
}
