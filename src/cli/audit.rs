//! `checkrail audit`

use std::path::PathBuf;

use checkrail_detect::Detector;
use checkrail_findings::{Result, Summary, format_count};

use super::flags::{DatasetFlags, DeviceFlags, InputFlags, ReportFlags};
use super::output::{print_standalone_findings, to_json_string, write_stdout};
use crate::audit::{Audit, audit};
use crate::evaluation::find_run_data;

const MAX_PRINTED_ISSUES: usize = 30;

#[derive(clap::Args)]
pub struct Arguments {
    /// A run directory, a .safetensors file, or a DETR or RF-DETR: a hub name, a directory or a .pth file
    model: PathBuf,
    /// A directory, a label file or a pipeline.config [default: the run's]
    data: Option<PathBuf>,
    /// train, val or test [default: every image]
    #[arg(long, value_name = "NAME")]
    split: Option<String>,
    /// Print every issue as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    report: ReportFlags,
    #[command(flatten)]
    dataset: DatasetFlags,
    #[command(flatten)]
    input: InputFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

fn format_audit(Audit { issues, images }: &Audit) -> String {
    let mut text = String::from_iter(issues.iter().take(MAX_PRINTED_ISSUES).map(|issue| format!("{issue}\n")));
    text += &format!("{} in {}", format_count(issues.len(), "possible label error"), format_count(*images, "image"));
    if issues.len() > MAX_PRINTED_ISSUES {
        text += "; --json lists all, and --report FILE.html shows them";
    }
    text
}

pub fn run(arguments: Arguments) -> Result<()> {
    let device = arguments.device.resolve_and_print()?;
    let overrides = arguments.dataset.to_overrides()?;
    let data_path = arguments
        .data
        .clone()
        .map_or_else(|| find_run_data(&arguments.model, arguments.split.as_deref().or(Some("all"))), Ok)?;
    let mut summary = Summary::default();
    let result = device.run_in_thread_pool(|| {
        let detector = Detector::load(&arguments.model, &device)?.with_overrides(&arguments.input.to_overrides())?;
        audit(&detector, &data_path, arguments.split.as_deref(), &overrides, arguments.report.to_target(), &mut summary)
    });
    print_standalone_findings(summary.list_findings_except(result.as_ref().err()));
    let audit = result?;
    write_stdout(if arguments.json { to_json_string(&audit) } else { format_audit(&audit) }).map(drop)
}
