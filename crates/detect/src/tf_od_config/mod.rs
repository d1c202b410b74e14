//! Importing the TensorFlow Object Detection API's `pipeline.config`: its model and schedule become settings, and its
//! input readers name the data. Every field is either applied or reported in a finding.

mod files;
mod models;
mod node;
pub mod prototext;
mod training;

use std::cell::RefCell;
use std::io::Read;
use std::path::Path;

use checkrail_config::Overrides;
use checkrail_findings::{Finding, Level, Result, open_text};
pub(crate) use files::InputFiles;
use node::{ConfigNode, ImportState};
use prototext::Field;

const MAX_BYTES: u64 = 1 << 20;
const SECTIONS: [&str; 6] =
    ["model", "train_config", "train_input_reader", "eval_config", "eval_input_reader", "graph_rewriter"];

pub struct PipelineConfig<'a> {
    path: &'a Path,
    root: Field,
}

impl<'a> PipelineConfig<'a> {
    /// Parses the file at `path`, or returns `None` if it has neither the content of a config nor the extension
    /// `config`.
    pub fn open(path: &'a Path) -> Result<Option<Self>> {
        let mut bytes = Vec::new();
        if !path.is_file() || open_text(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes).is_err() {
            return Ok(None);
        }
        let text = String::from_utf8_lossy(&bytes).replace("\r\n", "\n").replace('\r', "\n");
        if !prototext::starts_with_message(&text, &SECTIONS)
            && !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("config"))
        {
            return Ok(None);
        } else if bytes.len() as u64 > MAX_BYTES {
            return Err(Finding::cannot_read(path, "it exceeds the limit of 1 MiB for a config"));
        }
        Ok(Some(Self { path, root: Field { fields: prototext::parse(path, &text)?, ..Field::default() } }))
    }

    /// Calls `visit` on the root node, and returns its result with the settings that it set. Its findings are appended
    /// to `findings`, and the first error among them is also returned.
    fn visit_root<T>(
        &self,
        findings: &mut Vec<Finding>,
        visit: impl FnOnce(ConfigNode) -> T,
    ) -> Result<(T, Overrides)> {
        let state = RefCell::new(ImportState::default());
        let result = visit(ConfigNode { field: Some(&self.root), file: self.path, state: &state });
        let state = state.into_inner();
        findings.extend(state.findings.iter().cloned());
        state
            .findings
            .into_iter()
            .find(|finding| finding.level == Level::Error)
            .map_or(Ok((result, state.settings)), Err)
    }

    /// Returns the config's settings merged with `overrides`, which take precedence. `data` defaults to the config
    /// itself.
    pub fn merge_overrides(&self, overrides: &Overrides, findings: &mut Vec<Finding>) -> Result<Overrides> {
        let ((), mut settings) = self.visit_root(findings, |config| {
            if models::read_model(config, overrides) {
                training::read_training(config, overrides);
                files::read_fine_tune_checkpoint(config, overrides);
                files::read_input_options(
                    config,
                    overrides.get_str("data").is_none_or(|data| Path::new(data) == self.path),
                );
                config.report_unused_fields();
            }
        })?;
        settings.set("data", self.path.to_string_lossy());
        Ok(settings.merge(overrides.clone()))
    }

    pub(crate) fn resolve_input_files(&self, findings: &mut Vec<Finding>) -> Result<InputFiles> {
        self.visit_root(findings, files::resolve_input_files).map(|(inputs, _)| inputs)
    }
}
