//! Errors about a setting's value.

use std::fmt::Display;

use checkrail_findings::{Code, Finding, Result};

/// Returns the error that setting `key` is invalid. `problem` continues the key, as in `must be even, got 3`.
pub fn bad_setting(key: &str, problem: impl Display) -> Finding {
    Finding::error(Code::BadSetting, problem).place(format!("setting `{key}`"))
}

/// Fails with [`bad_setting`] unless `condition` is true. It is for rules that a declared range cannot express.
pub fn ensure_setting(condition: bool, key: &str, problem: impl Display) -> Result<()> {
    if condition { Ok(()) } else { Err(bad_setting(key, problem)) }
}
