//! Overrides that come from configuration files.

use std::path::Path;

use checkrail_config::Overrides;
use checkrail_detect::tf_od_config::PipelineConfig;
use checkrail_findings::{Result, Summary};

/// Returns the settings of the files that `overrides` name, with `overrides` merged on top. Those files are a TOML file
/// as `config`, and a `pipeline.config` as `config` or as `data`.
pub fn merge_config_files(overrides: &Overrides, summary: &mut Summary) -> Result<Overrides> {
    let mut merged = overrides.without("config");
    if let Some(path) = overrides.get_str("config").map(Path::new) {
        match PipelineConfig::open(path)? {
            Some(pipeline) => return pipeline.merge_overrides(&merged, &mut summary.findings),
            None => merged = Overrides::from_file(path)?.merge(merged),
        }
    }
    // The settings that a run saved include `family`, and already hold every value from its `pipeline.config`.
    let data_path = merged.get_str("data").filter(|_| !merged.contains_key("family")).map(Path::new);
    match data_path.map(PipelineConfig::open).transpose()?.flatten() {
        Some(pipeline) => pipeline.merge_overrides(&merged, &mut summary.findings),
        None => Ok(merged),
    }
}
