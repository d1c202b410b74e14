//! `checkrail eval`

use std::path::PathBuf;

use checkrail_config::ensure_setting;
use checkrail_findings::{Code, Finding, Result, Summary, lowercase_extension};

use super::flags::{DatasetFlags, DeviceFlags, PredictionFlags, ReportFlags};
use super::output::{format_score_table, print_standalone_findings, to_json_string, write_stdout};
use crate::evaluation::{evaluate_with_report, find_run_data};
use crate::model::{Evaluation, Model};
use crate::results_file::evaluate_results_file;

#[derive(clap::Args)]
pub struct Arguments {
    /// A run directory, a .safetensors file, a DETR or RF-DETR (a hub name, a directory or a .pth file), or COCO results (.json)
    model: PathBuf,
    /// A directory, a label file or a pipeline.config [default: the run's]
    data: Option<PathBuf>,
    /// train, val, test or all [default: val, else test, else all]
    #[arg(long, value_name = "NAME")]
    split: Option<String>,
    /// Print the scores as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    report: ReportFlags,
    /// The COCO label file whose ids the results have [default: DATA's; or else the image's stem, and classes from 1]
    #[arg(long, value_name = "LABELS")]
    ids: Option<String>,
    #[command(flatten)]
    dataset: DatasetFlags,
    #[command(flatten)]
    prediction: PredictionFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

fn evaluate_results(arguments: &Arguments, summary: &mut Summary) -> Result<Evaluation> {
    let data_path = arguments.data.as_deref().ok_or_else(|| {
        Finding::error(Code::NoLabels, "results are scored against labels")
            .file(&arguments.model)
            .hint("give DATA after the results")
    })?;
    let mut result_overrides = arguments.prediction.to_overrides();
    if let Some(ids) = &arguments.ids {
        result_overrides.set("ids", &**ids);
    }
    let overrides = [&arguments.dataset.to_overrides()?, &result_overrides];
    arguments.device.resolve()?.run_in_thread_pool(|| {
        evaluate_results_file(
            [&arguments.model, data_path],
            arguments.split.as_deref(),
            overrides,
            arguments.report.to_target(),
            summary,
        )
        .map(Evaluation::Detector)
    })
}

fn evaluate_model(arguments: &Arguments, summary: &mut Summary) -> Result<Evaluation> {
    ensure_setting(arguments.ids.is_none(), "ids", "applies only to a .json file of COCO results")?;
    let device = arguments.device.resolve_and_print()?;
    let overrides = arguments.dataset.to_overrides()?;
    let prediction_overrides = arguments.prediction.to_overrides();
    let split = arguments.split.as_deref();
    let report = arguments.report.to_target();
    let data_path = arguments.data.clone().map_or_else(|| find_run_data(&arguments.model, split), Ok)?;
    device.run_in_thread_pool(|| match Model::load(&arguments.model, &device)? {
        voice @ Model::Voice(_) if report.is_none() && prediction_overrides.keys().next().is_none() => {
            voice.evaluate(&data_path, split, &overrides, summary)
        }
        model => {
            let detector = model.detector()?.with_overrides(&prediction_overrides)?;
            evaluate_with_report(&detector, &data_path, split, &overrides, report, summary).map(Evaluation::Detector)
        }
    })
}

pub fn run(arguments: Arguments) -> Result<()> {
    let mut summary = Summary::default();
    let evaluate = if lowercase_extension(&arguments.model) == "json" { evaluate_results } else { evaluate_model };
    let result = evaluate(&arguments, &mut summary);
    print_standalone_findings(summary.list_findings_except(result.as_ref().err()));
    let text = match result? {
        evaluation if arguments.json => to_json_string(&evaluation),
        Evaluation::Detector(scores) => format_score_table(&scores),
        Evaluation::Voice(scores) => scores.to_string(),
    };
    write_stdout(text).map(drop)
}
