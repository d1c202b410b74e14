//! The results of a detector: their values, their drawings, and a stream of them.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::sync::{Arc, Mutex, PoisonError};

use checkrail::{
    Code, Detector, Device, Finding, FrameResult, Instances, Level, Mask, PredictionOptions, RgbImage, Size,
    draw_detections, encode_image, predict_sources, read_picture,
};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use serde_json::json;

use crate::convert::to_python_error;
use crate::interrupt::SIGNAL_POLL_INTERVAL;

/// Any object with these attributes. `rgb` has the shape `[height, width, 3]`.
#[derive(FromPyObject)]
pub struct Pixels {
    height: usize,
    width: usize,
    rgb: PyBackedBytes,
}

impl Pixels {
    pub fn to_image(&self) -> RgbImage {
        RgbImage { width: self.width, height: self.height, rgb: self.rgb.to_vec() }
    }
}

#[derive(FromPyObject)]
enum ImageSource {
    Pixels(Pixels),
    File(PathBuf),
}

/// The lists have one element for each detection.
#[derive(IntoPyObject)]
pub struct NativePrediction {
    /// `None` for pixels that the caller gave.
    source: Option<String>,
    frame: Option<u64>,
    /// `[height, width]`
    shape: [usize; 2],
    /// The pixels of a video's frame, if they were requested.
    rgb: Option<Vec<u8>>,
    /// `[x1, y1, x2, y2]`, in pixels of the image.
    boxes: Vec<[f32; 4]>,
    scores: Vec<f32>,
    class_indices: Vec<usize>,
    track_ids: Vec<u64>,
    /// One byte for each pixel, in row-major order.
    mask: Option<Vec<u8>>,
    drawing: Drawing,
}

impl NativePrediction {
    pub fn new(result: FrameResult, detector: &Arc<Detector>, keeps_frames: bool) -> Self {
        let FrameResult { source, frame, image, detections, track_ids, mask } = result;
        Self {
            source: (!source.as_os_str().is_empty()).then(|| source.display().to_string()),
            frame,
            shape: [image.height, image.width],
            boxes: detections.iter().map(|detection| detection.rect.into()).collect(),
            scores: detections.iter().map(|detection| detection.score).collect(),
            class_indices: detections.iter().map(|detection| detection.class).collect(),
            track_ids: track_ids.clone(),
            mask: mask.as_ref().map(|mask| mask.labels.clone()),
            drawing: Drawing { detector: detector.clone(), size: image.size(), detections, track_ids, mask },
            rgb: (keeps_frames && frame.is_some()).then_some(image.rgb),
        }
    }
}

/// What is needed to draw one image's results, and to expand its instance masks.
#[pyclass(frozen)]
pub struct Drawing {
    detector: Arc<Detector>,
    size: Size,
    detections: Instances,
    track_ids: Vec<u64>,
    mask: Option<Mask>,
}

#[pymethods]
impl Drawing {
    /// Returns the drawn image as RGB bytes, or as a file in the format of `file_name`.
    fn draw(&self, python: Python<'_>, source: ImageSource, file_name: Option<PathBuf>) -> PyResult<Vec<u8>> {
        let result = python.detach(|| {
            let mut image = match &source {
                ImageSource::Pixels(pixels) => pixels.to_image(),
                ImageSource::File(path) => read_picture(path, self.detector.settings.input.white_level)?.0,
            };
            if image.size() != self.size || image.rgb.len() != 3 * self.size.area() {
                return Ok(None);
            }
            draw_detections(&mut image, &self.detections, &self.track_ids, self.mask.as_ref(), &self.detector.classes);
            file_name.map_or_else(|| Ok(image.rgb.clone()), |name| encode_image(&image, &name)).map(Some)
        });
        let bytes = result.map_err(|finding| to_python_error(python, &finding))?;
        bytes.ok_or_else(|| PyValueError::new_err(format!("the image must have the predicted size, {}", self.size)))
    }

    /// Returns `[count, height, width]` with 1 inside each detection, or `None` for a model without instance masks.
    fn expand_masks(&self) -> Option<Vec<u8>> {
        self.detector.settings.architecture.predicts_instance_masks().then(|| {
            let mut bytes = vec![0; self.detections.len() * self.size.area()];
            for (pixels, detection) in bytes.chunks_mut(self.size.area()).zip(&self.detections) {
                for run in detection.mask.iter().flat_map(|mask| mask.get_runs()) {
                    let column = pixels.iter_mut().skip(run.x as usize).step_by(self.size.width);
                    column.take(run.y2 as usize).skip(run.y1 as usize).for_each(|pixel| *pixel = 1);
                }
            }
            bytes
        })
    }

    /// Returns the outline of each detection, or `None` for a model without instance masks.
    fn list_polygons(&self) -> Option<Vec<Vec<[f32; 2]>>> {
        let polygons = self.detections.iter().filter_map(|detection| Some(detection.mask.as_ref()?.to_polygon()));
        self.detector.settings.architecture.predicts_instance_masks().then(|| polygons.collect())
    }
}

/// The tracks of a sequence of frames that the caller supplies. It is created at the first frame.
#[pyclass(frozen)]
#[derive(Default)]
pub struct Tracker(pub Arc<Mutex<Option<checkrail::Tracker>>>);

#[pymethods]
impl Tracker {
    #[new]
    fn new() -> Self {
        Self::default()
    }
}

enum Message {
    Prediction(Box<NativePrediction>),
    End(checkrail::Result<Vec<Finding>>),
}

/// The results of [`predict_sources`], which runs on its own thread, one result ahead. Dropping it stops that thread.
#[pyclass(frozen)]
pub struct PredictionStream {
    messages: Mutex<Receiver<Message>>,
    interrupt: Arc<AtomicBool>,
}

impl PredictionStream {
    /// An input that cannot be read ends the stream with its error. A damaged video gives a finding after its frames.
    pub fn start(
        detector: Arc<Detector>,
        device: Device,
        sources: Vec<PathBuf>,
        options: PredictionOptions,
        keeps_frames: bool,
    ) -> PyResult<Self> {
        let (sender, messages) = sync_channel(1);
        let interrupt = Arc::new(AtomicBool::new(false));
        let stream = Self { messages: messages.into(), interrupt: interrupt.clone() };
        std::thread::Builder::new().spawn(move || {
            let result =
                device.run_in_thread_pool(|| {
                    let mut findings = Vec::new();
                    let mut damage_findings = Vec::new();
                    predict_sources(&detector, &sources, &options, &interrupt, &mut findings, |result| {
                        match result {
                            Ok(result) => drop(sender.send(Message::Prediction(
                                NativePrediction::new(result, &detector, keeps_frames).into(),
                            ))),
                            Err(finding) if finding.code == Code::DamagedVideo => {
                                damage_findings.push(finding.with_level(Level::Skipped))
                            }
                            Err(finding) => return Err(finding),
                        }
                        Ok(())
                    })?;
                    Ok([findings, damage_findings].concat())
                });
            let _ = sender.send(Message::End(result));
        })?;
        Ok(stream)
    }
}

#[pymethods]
impl PredictionStream {
    /// Returns the next prediction, or at the end `None` and the findings.
    fn receive(&self, python: Python<'_>) -> PyResult<(Option<NativePrediction>, String)> {
        loop {
            match python.detach(|| {
                self.messages.lock().unwrap_or_else(PoisonError::into_inner).recv_timeout(SIGNAL_POLL_INTERVAL)
            }) {
                Ok(Message::Prediction(prediction)) => return Ok((Some(*prediction), "[]".into())),
                Ok(Message::End(Ok(findings))) => return Ok((None, json!(findings).to_string())),
                Ok(Message::End(Err(finding))) => return Err(to_python_error(python, &finding)),
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(to_python_error(python, &Finding::internal("prediction has ended")));
                }
                Err(RecvTimeoutError::Timeout) => python.check_signals()?,
            }
        }
    }

    /// Makes the stream end after the frames in progress, with its output files completed.
    fn stop(&self) {
        self.interrupt.store(true, Ordering::Relaxed);
    }
}

impl Drop for PredictionStream {
    fn drop(&mut self) {
        self.stop();
    }
}
