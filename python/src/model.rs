//! A loaded detector or voice. Methods return their findings as a JSON list, next to their result.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, PoisonError};

use checkrail::{
    Detector, Device, Evaluation, ExportOptions, Finding, FrameResult, OutputWriter, Prediction, PredictionOptions,
    Speech, Summary, evaluate_with_report, find_run_data,
};
use pyo3::prelude::*;
use serde_json::json;

use crate::convert::{parse_overrides, to_python_error, to_report_target};
use crate::interrupt::{OnSignal, run_interruptible};
use crate::predictions::{NativePrediction, Pixels, PredictionStream, Tracker};

/// A dictionary with these keys.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct StreamOptions {
    track: bool,
    draw: Option<PathBuf>,
    /// The directory and the format.
    labels: Option<(PathBuf, String)>,
    overwrite: bool,
    keeps_frames: bool,
}

#[derive(IntoPyObject)]
struct NativeSpeech {
    /// In hertz.
    sample_rate: usize,
    /// f32 values in native byte order.
    samples: Vec<u8>,
}

#[pyclass(frozen)]
pub struct Model {
    model: Arc<checkrail::Model>,
    /// Absolute, since the working directory may change after the model is loaded.
    checkpoint_path: PathBuf,
    device: Device,
}

impl Model {
    /// Returns a writer that protects the checkpoint.
    fn create_writer(&self, overwrite: bool) -> OutputWriter {
        let mut writer = OutputWriter::new(overwrite);
        writer.add_input(&self.checkpoint_path);
        writer
    }

    /// Returns the detector with the prediction `settings`.
    fn configure_detector(&self, python: Python<'_>, settings: &str) -> PyResult<Detector> {
        let overrides = parse_overrides(settings)?;
        self.model
            .detector()
            .and_then(|detector| detector.with_overrides(&overrides))
            .map_err(|finding| to_python_error(python, &finding))
    }

    /// Returns `data_path`, or else the run's data for `split`.
    fn resolve_data_path(
        &self,
        python: Python<'_>,
        data_path: Option<PathBuf>,
        split: Option<&str>,
    ) -> PyResult<PathBuf> {
        data_path
            .map_or_else(|| find_run_data(&self.checkpoint_path, split), Ok)
            .map_err(|finding| to_python_error(python, &finding))
    }

    /// Calls `operation` in the device's thread pool, with the model and the interrupt flag. Returns its result, and its
    /// findings as JSON.
    fn run_operation<T: Send + 'static>(
        &self,
        python: Python<'_>,
        operation: impl FnOnce(&checkrail::Model, &AtomicBool) -> checkrail::Result<(T, Vec<Finding>)> + Send + 'static,
    ) -> PyResult<(T, String)> {
        let model = self.model.clone();
        let device = self.device.clone();
        let (result, findings) = run_interruptible(python, OnSignal::Detach, move |interrupt| {
            device.run_in_thread_pool(|| operation(&model, interrupt))
        })?;
        Ok((result, json!(findings).to_string()))
    }
}

#[pymethods]
impl Model {
    #[new]
    fn new(python: Python<'_>, path: PathBuf, settings: &str) -> PyResult<Self> {
        let overrides = parse_overrides(settings)?;
        run_interruptible(python, OnSignal::Detach, move |_| {
            let device = overrides.resolve(Device::default())?;
            let source = checkrail::ModelSource::open(&path)?;
            let path = source.file.path.clone();
            let model = device.run_in_thread_pool(|| checkrail::Model::from_source(source, &device))?.into();
            Ok(Self { model, checkpoint_path: std::path::absolute(&path).unwrap_or(path), device })
        })
    }

    /// Empty for a voice.
    #[getter]
    fn classes(&self) -> Vec<String> {
        self.model.detector().map_or(Vec::new(), |detector| detector.classes.clone())
    }

    /// `None` for a voice.
    #[getter]
    fn conf(&self) -> Option<f64> {
        self.model.detector().ok()?.score_threshold.to_string().parse().ok()
    }

    fn predict_pixels(
        &self,
        python: Python<'_>,
        images: Vec<Pixels>,
        settings: &str,
        tracker: Option<&Tracker>,
    ) -> PyResult<(Vec<NativePrediction>, String)> {
        let mut detector = self.configure_detector(python, settings)?;
        let tracker = tracker.map(|tracker| tracker.0.clone());
        self.run_operation(python, move |_, interrupt| {
            let mut guard = tracker.as_ref().map(|tracker| tracker.lock().unwrap_or_else(PoisonError::into_inner));
            let mut tracker = guard
                .as_mut()
                .map(|tracker| tracker.get_or_insert_with(|| checkrail::Tracker::new(detector.score_threshold)));
            detector.score_threshold =
                tracker.as_ref().map_or(detector.score_threshold, |tracker| tracker.get_min_score());
            let detector = Arc::new(detector);
            let mut predictions = Vec::new();
            let mut findings = Vec::new();
            for chunk in images.chunks(detector.get_chunk_size()).take_while(|_| !interrupt.load(Ordering::Relaxed)) {
                for predicted in detector.predict_many(chunk.iter().collect(), |pixels| Ok((pixels.to_image(), ()))) {
                    let (image, (), mut prediction): (_, _, Prediction) = predicted?;
                    findings.extend(prediction.limit_finding.take());
                    let result = FrameResult::new(Path::new(""), None, image, prediction, tracker.as_deref_mut());
                    predictions.push(NativePrediction::new(result, &detector, false));
                }
            }
            Ok((predictions, findings))
        })
    }

    fn predict_sources(
        &self,
        python: Python<'_>,
        sources: Vec<PathBuf>,
        settings: &str,
        options: StreamOptions,
    ) -> PyResult<PredictionStream> {
        let StreamOptions { track, draw, labels, overwrite, keeps_frames } = options;
        let labels = labels.map(|(directory, format)| format.parse().map(|format| (directory, format))).transpose();
        let labels = labels.map_err(|finding| to_python_error(python, &finding))?;
        let options = PredictionOptions { track, draw, labels, overwrite, ..PredictionOptions::default() };
        PredictionStream::start(
            self.configure_detector(python, settings)?.into(),
            self.device.clone(),
            sources,
            options,
            keeps_frames,
        )
    }

    /// Returns the scores as JSON. `settings` are those for reading labels, and those for prediction.
    fn eval(
        &self,
        python: Python<'_>,
        data_path: Option<PathBuf>,
        split: Option<String>,
        settings: [String; 2],
        report: Option<(PathBuf, bool)>,
    ) -> PyResult<(String, String)> {
        let overrides = parse_overrides(&settings[0])?;
        let data_path = self.resolve_data_path(python, data_path, split.as_deref())?;
        let detector = (report.is_some() || settings[1] != "{}")
            .then(|| self.configure_detector(python, &settings[1]))
            .transpose()?;
        self.run_operation(python, move |model, _| {
            let summary = &mut Summary::default();
            let scores = match &detector {
                Some(detector) => Evaluation::Detector(evaluate_with_report(
                    detector,
                    &data_path,
                    split.as_deref(),
                    &overrides,
                    to_report_target(report.as_ref()),
                    summary,
                )?),
                None => model.evaluate(&data_path, split.as_deref(), &overrides, summary)?,
            };
            Ok((json!(scores).to_string(), std::mem::take(&mut summary.findings)))
        })
    }

    /// Returns the same JSON as `checkrail audit --json`. `settings` are as in `eval`.
    fn audit(
        &self,
        python: Python<'_>,
        data_path: Option<PathBuf>,
        split: Option<String>,
        settings: [String; 2],
        report: Option<(PathBuf, bool)>,
    ) -> PyResult<(String, String)> {
        let overrides = parse_overrides(&settings[0])?;
        let data_path = self.resolve_data_path(python, data_path, split.as_deref().or(Some("all")))?;
        let detector = self.configure_detector(python, &settings[1])?;
        self.run_operation(python, move |_, _| {
            let mut summary = Summary::default();
            let audit = checkrail::audit(
                &detector,
                &data_path,
                split.as_deref(),
                &overrides,
                to_report_target(report.as_ref()),
                &mut summary,
            )?;
            Ok((json!(audit).to_string(), summary.findings))
        })
    }

    fn speak(
        &self,
        python: Python<'_>,
        text: String,
        speed: f32,
        output_path: Option<PathBuf>,
        overwrite: bool,
    ) -> PyResult<(NativeSpeech, String)> {
        let writer = self.create_writer(overwrite);
        self.run_operation(python, move |model, _| {
            output_path.iter().try_for_each(|path| Speech::check_target(&writer, path))?;
            let (stream, findings) = model.voice()?.stream(&text, speed)?;
            let speech = stream.into_speech()?;
            output_path.iter().try_for_each(|path| speech.save_with(&writer, path))?;
            let samples = bytemuck::cast_slice(&speech.samples).into();
            Ok((NativeSpeech { sample_rate: speech.sample_rate, samples }, findings))
        })
    }

    fn tokenize(&self, python: Python<'_>, text: String) -> PyResult<(Vec<Vec<usize>>, String)> {
        self.run_operation(python, move |model, _| model.voice()?.tokenize(&text))
    }

    /// Returns the findings.
    fn export(
        &self,
        python: Python<'_>,
        output_path: PathBuf,
        settings: &str,
        is_static: bool,
        is_half: bool,
        overwrite: bool,
    ) -> PyResult<String> {
        let writer = self.create_writer(overwrite);
        let options = ExportOptions { overrides: parse_overrides(settings)?, is_static, is_half };
        let ((), findings) = self.run_operation(python, move |model, _| {
            Ok(((), model.export_with_options(writer, &output_path, &options)?))
        })?;
        Ok(findings)
    }
}
