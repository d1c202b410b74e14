//! `checkrail check`

use std::path::{Path, PathBuf};

use checkrail_config::Overrides;
use checkrail_detect::data::write_previews;
use checkrail_findings::{Result, Summary, format_count, lowercase_file_name, write_stderr};

use super::flags::{OverwriteFlag, TrainFlags, require_extension};
use super::output::{to_json_string, write_stdout};
use crate::config::merge_config_files;
use crate::plan::{check, check_result_to_json};
use crate::report::{create_check_writer, create_report_writer, write_report_with};

#[derive(clap::Args)]
pub struct Arguments {
    /// A directory, a label file or a pipeline.config
    #[arg(required_unless_present = "config")]
    data: Option<String>,
    /// Print the counts, the findings and the plan as JSON
    #[arg(long)]
    json: bool,
    /// Write an HTML report with the findings and previews of the data
    #[arg(long, value_name = "FILE.html", value_parser = require_extension("html"))]
    report: Option<PathBuf>,
    /// Save some images here with their parsed boxes drawn, starting with those that have findings
    #[arg(long, value_name = "DIR")]
    draw: Option<PathBuf>,
    #[command(flatten)]
    output: OverwriteFlag,
    #[command(flatten)]
    flags: TrainFlags,
}

fn draw_labels(overrides: &Overrides, output_directory: &Path, overwrite: bool) -> Result<()> {
    let merged = merge_config_files(overrides, &mut Summary::default())?;
    let settings = checkrail_detect::Plan::resolve_initial_settings(&merged)?;
    let mut writer = create_check_writer(overrides, overwrite, |file| lowercase_file_name(file).starts_with("labels-"));
    let data_path = Path::new(&settings.sources.data);
    let image_count = write_previews(data_path, &settings.dataset_options, output_directory, &mut writer)?;
    let images = format_count(image_count, "image");
    write_stderr(format_args!("drew the labels of {images} into {}", output_directory.display()));
    Ok(())
}

pub fn run(arguments: Arguments) -> Result<()> {
    let mut summary = Summary::default();
    let overrides = arguments.flags.to_overrides(arguments.data.as_deref());
    summary.findings.extend(overrides.clone().err());
    let overwrite = arguments.output.overwrite;
    let create_writer = |path: &Path| create_report_writer(path, &overrides.clone().unwrap_or_default(), overwrite);
    let report_writer = arguments.report.as_deref().map(create_writer).transpose()?;
    let result = overrides.clone().and_then(|overrides| check(&overrides, &mut summary));
    if arguments.json {
        write_stdout(to_json_string(&check_result_to_json(&result, &summary)))?;
    } else {
        summary.print_findings_except(result.as_ref().err(), usize::MAX);
        if let Ok(plan) = &result {
            write_stdout(format_args!("{}\n{plan}", summary.counts))?;
        }
    }
    let data_path = arguments.data.unwrap_or_default();
    let report_result = arguments
        .report
        .zip(report_writer)
        .map_or(Ok(()), |(path, writer)| write_report_with(&writer, &path, &data_path, &result, &summary));
    let draw_result = arguments.draw.map_or(Ok(()), |directory| draw_labels(&overrides?, &directory, overwrite));
    result.and(report_result).and(draw_result)
}
