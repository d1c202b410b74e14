//! Scoring a detector on a data set.

use std::path::{Path, PathBuf};

use checkrail_config::{Overrides, SettingGroup, ensure_setting};
use checkrail_detect::data::{Dataset, DatasetOptions, Sample, attach_masks};
use checkrail_detect::report::ScoredImages;
use checkrail_detect::{Detector, ModelSource, Scores};
use checkrail_findings::{Code, Finding, OutputWriter, Result, Summary, group_findings};
use checkrail_report::{Section, render_page};

/// The HTML page that a command writes.
#[derive(Clone, Copy)]
pub struct ReportTarget<'a> {
    pub path: &'a Path,
    /// Whether it may replace a file that checkrail did not write.
    pub overwrite: bool,
}

impl ReportTarget<'_> {
    /// Returns a writer that protects `input_path` and the images of `samples`, or fails if it would refuse the page.
    pub(crate) fn create_writer(self, input_path: &Path, samples: &[Sample]) -> Result<OutputWriter> {
        let mut writer = OutputWriter::new(self.overwrite);
        writer.add_inputs(samples.iter().map(|sample| &*sample.source.path).chain([input_path]));
        writer.check_target(self.path).map(|()| writer)
    }

    /// Writes the page on the results of `input_path` for `data_path`: `sections`, and then the findings of `summary`.
    pub(crate) fn write_page(
        self,
        writer: &OutputWriter,
        [input_path, data_path]: [&Path; 2],
        sections: &[Section],
        summary: &Summary,
    ) -> Result<()> {
        let findings = Section::findings(&group_findings(summary.findings.clone()));
        let html = render_page(
            &data_path.to_string_lossy(),
            &format!("With {}", input_path.display()),
            sections.iter().chain([&findings]),
        );
        writer.write_file(self.path, html.as_bytes())
    }
}

/// Returns the data that the run of `model_path` has for `split`: that of its `--val` for the validation split, if it had
/// one, and otherwise its training data.
pub fn find_run_data(model_path: &Path, split: Option<&str>) -> Result<PathBuf> {
    let metadata = ModelSource::open(model_path)?.file.metadata;
    let get_path =
        |key: &str| metadata.as_ref()?.settings.get(key)?.as_str().filter(|&path| path != "none" && !path.is_empty());
    let val_path = get_path("val").filter(|_| split.is_none_or(|name| name.starts_with("val")));
    let message = match val_path.or(get_path("data")).map(Path::new) {
        Some(path) if path.exists() => return Ok(path.into()),
        Some(path) => format!("this model's data is no longer at {}", path.display()),
        None => "this model does not record its data".into(),
    };
    Err(Finding::error(Code::NoLabels, message).file(model_path).hint("give DATA after the model"))
}

/// Returns the split to load for `split`. In the data of `detector`'s `--val`, the default selection is the validation split,
/// whatever that data declares.
pub(crate) fn resolve_split<'a>(detector: &Detector, data_path: &Path, split: Option<&'a str>) -> Option<&'a str> {
    let is_val_data = detector.settings.sources.val.as_ref().is_some_and(|path| Path::new(path) == data_path);
    split.filter(|name| !(is_val_data && name.starts_with("val")))
}

/// Returns the settings for reading the labels at `data_path`. On the data of `detector`'s run, the defaults are that run's.
pub(crate) fn resolve_dataset_options(
    detector: Option<&Detector>,
    data_path: &Path,
    overrides: &Overrides,
) -> Result<DatasetOptions> {
    overrides.check_declared(&DatasetOptions::declarations())?;
    let is_run_data = |detector: &&Detector| {
        let sources = &detector.settings.sources;
        let mut paths =
            sources.val.iter().chain([&sources.data]).filter_map(|path| Path::new(path).canonicalize().ok());
        !detector.is_imported() && data_path.canonicalize().is_ok_and(|data_path| paths.any(|path| path == data_path))
    };
    let options = overrides.resolve(
        detector.filter(is_run_data).map(|detector| detector.settings.dataset_options.clone()).unwrap_or_default(),
    )?;
    options.check().map(|()| options)
}

/// Scores `detector` on `split` of the data at `data_path`. The default split is `val`, else `test`, else the images that
/// the model was not trained on.
///
/// `overrides` holds settings for reading labels. On the model's training data, their defaults are that run's values.
pub fn evaluate(
    detector: &Detector,
    data_path: &Path,
    split: Option<&str>,
    overrides: &Overrides,
    summary: &mut Summary,
) -> Result<Scores> {
    evaluate_with_report(detector, data_path, split, overrides, None, summary)
}

/// Does the same as [`evaluate`], and writes the page `report`.
pub fn evaluate_with_report(
    detector: &Detector,
    data_path: &Path,
    split: Option<&str>,
    overrides: &Overrides,
    report: Option<ReportTarget>,
    summary: &mut Summary,
) -> Result<Scores> {
    let options = resolve_dataset_options(Some(detector), data_path, overrides)?;
    let architecture = &detector.settings.architecture;
    ensure_setting(
        architecture.predicts_masks() || !overrides.contains_key("masks"),
        "masks",
        "does not apply, since this model does not segment",
    )?;
    let split_record = detector.find_split_record(data_path);
    let has_lost_history = split_record.is_none() && !detector.is_imported();
    summary.findings.extend(has_lost_history.then(checkrail_detect::report_unknown_history));
    summary.findings.extend(detector.notes.iter().cloned());
    let Dataset { classes, mut samples, .. } = Dataset::load_for_scoring(
        data_path,
        resolve_split(detector, data_path, split),
        split_record.as_ref(),
        &options,
        summary,
    )?;
    if architecture.predicts_masks() {
        attach_masks(&mut samples.iter_mut().collect::<Vec<_>>(), &classes, options.masks.as_deref(), summary)?;
    }
    detector.retain_selected_objects(&mut samples, &classes);
    let writer = report.map(|report| report.create_writer(&detector.path, &samples)).transpose()?;
    let mut evaluation = detector.evaluate(&samples, &classes)?;
    summary.findings.append(&mut evaluation.findings);
    if let Some((report, writer)) = report.zip(writer) {
        let pixel_range = detector.settings.input.white_level;
        let images = ScoredImages {
            samples: &samples,
            classes: &classes,
            pixel_range,
            predicts_boxes: architecture.predicts_boxes(),
            evaluation: &evaluation,
        };
        report.write_page(&writer, [&detector.path, data_path], &images.build_sections(), summary)?;
    }
    Ok(evaluation.scores)
}
