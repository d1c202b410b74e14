//! The native module behind python/checkrail. Settings and findings are passed as JSON, and pixels and audio samples as
//! bytes.

mod convert;
mod interrupt;
mod model;
mod predictions;

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::mpsc::channel;

use checkrail::{OutputWriter, Run, RunLocation, Summary};
use convert::{parse_overrides, to_report_target};
use interrupt::{OnSignal, run_interruptible, run_polling};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use serde_json::json;

/// Returns the same JSON as `checkrail check --json`.
#[pyfunction]
fn check(python: Python<'_>, settings: &str, report_path: Option<PathBuf>, overwrite: bool) -> PyResult<String> {
    let overrides = parse_overrides(settings)?;
    run_interruptible(python, OnSignal::Detach, move |_| {
        let mut summary = Summary::default();
        let data_path = overrides.get_str("data").unwrap_or_default();
        let create_writer = |path: &PathBuf| checkrail::create_report_writer(path, &overrides, overwrite);
        let writer = report_path.as_ref().map(create_writer).transpose()?;
        let result = checkrail::check(&overrides, &mut summary);
        if let Some((path, writer)) = report_path.zip(writer) {
            checkrail::write_report_with(&writer, &path, data_path, &result, &summary)?;
        }
        Ok(checkrail::check_result_to_json(&result, &summary).to_string())
    })
}

/// Returns the run directory. `on_progress` receives each record as JSON. If it raises, the run is saved and stops.
#[pyfunction]
fn train(
    python: Python<'_>,
    settings: &str,
    output_directory: Option<PathBuf>,
    resume_path: Option<PathBuf>,
    on_progress: Option<Py<PyAny>>,
) -> PyResult<PathBuf> {
    let overrides = parse_overrides(settings)?;
    let run = run_interruptible(python, OnSignal::Detach, move |interrupt| {
        let location =
            resume_path.as_deref().map_or(RunLocation::New(output_directory.as_deref()), RunLocation::Resumed);
        Run::open_and_print(&overrides, location, interrupt)
    })?;
    let (sender, records) = channel();
    let run = if on_progress.is_some() {
        run.with_progress_callback(move |record| drop(sender.send(record.to_string())))
    } else {
        run
    };
    let report_progress = move |python: Python<'_>| {
        on_progress.iter().try_for_each(|callback| {
            records.try_iter().try_for_each(|record| callback.call1(python, (record,)).map(drop))
        })
    };
    run_polling(python, OnSignal::Wait, report_progress, move |interrupt| {
        run.train(interrupt).map(|outcome| outcome.run)
    })
}

/// Returns the same JSON as `checkrail compare --json`, and the findings.
#[pyfunction]
fn compare(python: Python<'_>, paths: Vec<PathBuf>) -> PyResult<(String, String)> {
    run_interruptible(python, OnSignal::Detach, move |_| {
        let mut findings = Vec::new();
        let comparison = checkrail::compare(&paths, &mut findings)?;
        Ok((json!(comparison).to_string(), json!(findings).to_string()))
    })
}

/// Returns the findings.
#[pyfunction]
fn convert_dataset(
    python: Python<'_>,
    data_path: PathBuf,
    format: String,
    output_directory: PathBuf,
    settings: &str,
    overwrite: bool,
) -> PyResult<String> {
    let overrides = parse_overrides(settings)?;
    run_interruptible(python, OnSignal::Detach, move |_| {
        let mut summary = Summary::default();
        checkrail::convert(
            &data_path,
            format.parse()?,
            &output_directory,
            &overrides,
            OutputWriter::new(overwrite),
            &mut summary,
        )?;
        Ok(json!(summary.findings).to_string())
    })
}

/// Returns the scores and the findings. `paths` are the results and the data. `settings` are those for reading labels,
/// and those for the results.
#[pyfunction]
fn evaluate_results(
    python: Python<'_>,
    paths: [PathBuf; 2],
    split: Option<String>,
    settings: [String; 2],
    report: Option<(PathBuf, bool)>,
) -> PyResult<(String, String)> {
    let overrides = [parse_overrides(&settings[0])?, parse_overrides(&settings[1])?];
    run_interruptible(python, OnSignal::Detach, move |_| {
        let mut summary = Summary::default();
        let scores = checkrail::evaluate_results_file(
            [&paths[0], &paths[1]],
            split.as_deref(),
            overrides.each_ref(),
            to_report_target(report.as_ref()),
            &mut summary,
        )?;
        Ok((json!(scores).to_string(), json!(summary.findings).to_string()))
    })
}

/// Merges the findings of one cause. Both the argument and the result are JSON lists.
#[pyfunction]
fn group_findings(findings: &str) -> PyResult<String> {
    let findings = serde_json::from_str(findings).map_err(|cause| PyValueError::new_err(cause.to_string()))?;
    Ok(json!(checkrail::group_findings(findings)).to_string())
}

/// Runs the command line, and returns its exit status.
#[pyfunction]
fn main(python: Python<'_>, arguments: Vec<OsString>) -> u8 {
    python.detach(|| checkrail::cli::main(arguments))
}

#[pymodule(name = "_native")]
mod native {
    #[pymodule_export]
    use super::{
        check, compare, convert_dataset, evaluate_results, group_findings, main,
        model::Model,
        predictions::{Drawing, PredictionStream, Tracker},
        train,
    };
}
