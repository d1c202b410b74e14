//! Conversions between the library's types and the JSON that python/checkrail exchanges with this module.

use std::path::PathBuf;

use checkrail::{Finding, Overrides, ReportTarget};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use serde_json::{Map, Value, json};

/// Returns the `CheckrailError`, or its subclass, for `finding`.
pub fn to_python_error(python: Python<'_>, finding: &Finding) -> PyErr {
    let exception = python
        .import("checkrail._findings")
        .and_then(|module| module.call_method1("create_error", (json!(finding).to_string(),)));
    exception.map_or_else(|error| error, PyErr::from_value)
}

/// `settings` is a JSON object.
pub fn parse_overrides(settings: &str) -> PyResult<Overrides> {
    let values = serde_json::from_str::<Map<String, Value>>(settings);
    values.map(Overrides::from).map_err(|cause| PyValueError::new_err(format!("a setting is invalid: {cause}")))
}

/// `report` is the page's path, and whether it may replace a file that checkrail did not write.
pub fn to_report_target(report: Option<&(PathBuf, bool)>) -> Option<ReportTarget<'_>> {
    report.map(|(path, overwrite)| ReportTarget { path, overwrite: *overwrite })
}
