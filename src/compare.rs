//! Setting runs side by side, from the metadata of their checkpoints.

use std::collections::BTreeMap;
use std::path::Path;

use checkrail_detect::ModelSource;
use checkrail_findings::{Code, Finding, Result};
use checkrail_train::RunDirectory;
use checkrail_weights::{Metadata, TaskMetadata, WeightFile};
use serde::Serialize;
use serde_json::Value;

#[derive(Clone, Debug, Serialize)]
pub struct ComparedRun {
    pub run: String,
    /// The step of its best model.
    pub step: u64,
    /// The wall time of the run. `None` for a checkpoint outside a run directory.
    pub seconds: Option<f64>,
    /// Empty for a voice.
    pub classes: Vec<String>,
    /// The validation scores of its best model, as `eval --json` prints them.
    pub scores: Option<Value>,
}

/// As JSON, it is what `checkrail compare --json` prints.
#[derive(Clone, Debug, Serialize)]
pub struct Comparison {
    pub runs: Vec<ComparedRun>,
    /// The settings that differ, with a value for each run. It is null for a run that lacks the setting.
    pub settings: BTreeMap<String, Vec<Value>>,
    /// Whether all runs were validated on the same samples, so that their scores are comparable.
    pub same_validation: bool,
}

fn read_run(path: &Path) -> Result<(ComparedRun, Metadata)> {
    let metadata = ModelSource::open(path)?.file.metadata.ok_or_else(|| {
        Finding::error(Code::BadWeights, "checkrail did not train this model, so it stores no scores")
            .file(path)
            .hint("score it with `checkrail eval MODEL DATA`")
    })?;
    let read_seconds =
        || Some(WeightFile::open(&RunDirectory::last_checkpoint_path(path)).ok()?.metadata?.resume?.seconds);
    let classes = match &metadata.task {
        TaskMetadata::Detect { classes } => classes.clone(),
        TaskMetadata::Voice { .. } => Vec::new(),
    };
    let run = ComparedRun {
        run: path.display().to_string(),
        step: metadata.step,
        seconds: read_seconds(),
        classes,
        scores: metadata.val.clone(),
    };
    Ok((run, metadata))
}

/// Compares the run directories or checkpoints at `paths`. A note in `findings` says if their scores are not comparable.
pub fn compare(paths: &[impl AsRef<Path>], findings: &mut Vec<Finding>) -> Result<Comparison> {
    let (runs, metadata): (Vec<_>, Vec<_>) = paths.iter().map(|path| read_run(path.as_ref())).collect::<Result<_>>()?;
    let list_values =
        |key: &String| Vec::from_iter(metadata.iter().map(|run| run.settings.get(key).cloned().unwrap_or_default()));
    let settings = metadata.iter().flat_map(|run| run.settings.keys()).map(|key| (key.clone(), list_values(key)));
    let settings = settings.filter(|(_, values)| values.iter().any(|value| *value != values[0])).collect();
    let validation_sets =
        Vec::from_iter(metadata.iter().map(|run| run.split.as_ref().map(|split| split.validated.to_content_set())));
    let same_validation = (metadata.iter().zip(&validation_sets)).all(|(run, samples)| {
        run.fingerprint == metadata[0].fingerprint || (samples.is_some() && *samples == validation_sets[0])
    });
    findings.extend((!same_validation).then(|| {
        Finding::note(
            Code::Splits,
            "these runs were not validated on the same samples, so their scores are not comparable",
        )
        .hint("score each on the same data with `checkrail eval RUN DATA`")
    }));
    Ok(Comparison { runs, settings, same_validation })
}
