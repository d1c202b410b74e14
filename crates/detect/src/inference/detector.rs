//! A detection model loaded from a checkpoint, or from the files of another trainer.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use checkrail_dataset::SplitRecord;
use checkrail_engine::{Backend, Params, RgbImage};
use checkrail_findings::{Code, Finding, Result, format_class_match, format_count, match_class_names};
use checkrail_train::Device;
use checkrail_weights::{Metadata, WeightFile, load_strict};
use rayon::prelude::*;

use super::export::export_onnx;
use super::predictor::count_concurrent_batches;
use super::{DEFAULT_SCORE_THRESHOLD, Prediction, Predictor};
use crate::checkpoint::{ModelDescription, read_model_description};
use crate::import::{LoadedModel, ModelSource, PretrainedWeights, find_split_record};
use crate::models::registry::AUTO_MODEL_NAME;
use crate::models::{DetectionFilter, Model};
use crate::settings::Settings;

/// A CPU is busy with one image for each thread, and gains nothing from batches.
const GPU_BATCH_SIZE: usize = 4;

/// A trained detection model. A clone shares the parameters.
#[derive(Clone)]
pub struct Detector {
    pub classes: Vec<String>,
    /// The settings of the run that trained it, or those that the files of another trainer imply.
    pub settings: Settings,
    /// The weight file that it was read from.
    pub path: PathBuf,
    /// What was assumed about the files of another trainer.
    pub notes: Vec<Finding>,
    /// The maximum number of detections in an image, which replaces the limits in `settings`. A higher number than
    /// theirs also raises the number of proposals.
    pub max_detections: Option<usize>,
    /// The default minimum score of a detection: the one with the best validation F1, or else 0.25.
    pub score_threshold: f32,
    pub(super) filter: DetectionFilter,
    /// The number of images or tiles that the network takes at once.
    pub(super) batch_size: usize,
    /// `None` for a model from another trainer.
    metadata: Option<Arc<Metadata>>,
    pub(super) model: Arc<Model>,
    pub(super) params: Params,
    backend: Arc<dyn Backend>,
}

fn check_pixels(image: &RgbImage) -> Result<()> {
    let expected_length = image.width.checked_mul(3).and_then(|row_length| row_length.checked_mul(image.height));
    if image.rgb.is_empty() || Some(image.rgb.len()) != expected_length {
        let message = format!(
            "expected a non-empty image with 3 bytes per pixel, got {} with {} bytes",
            image.size(),
            image.rgb.len()
        );
        return Err(Finding::error(Code::UnreadableImage, message));
    }
    Ok(())
}

impl Detector {
    /// Loads the checkpoint at `path`, or the best checkpoint if `path` is a run directory. `path` can also be a DETR or
    /// an RF-DETR from another trainer: a weight file, its directory, or its name on the hub.
    pub fn load(path: &Path, device: &Device) -> Result<Self> {
        Self::from_source(ModelSource::open(path)?, device)
    }

    /// Does the same as [`load`](Self::load), for an open `source`.
    pub fn from_source(source: ModelSource, device: &Device) -> Result<Self> {
        if !source.holds_imported_detector() {
            return Self::read(&source.file, device);
        }
        let weights = PretrainedWeights::open(source, AUTO_MODEL_NAME)?;
        match weights.load_detector()? {
            Some(loaded) => Self::new(loaded, &weights.file, device),
            None => Self::read(&weights.file, device),
        }
    }

    /// Builds the model that the metadata of `file` describes, and loads its parameters.
    pub fn read(file: &WeightFile, device: &Device) -> Result<Self> {
        let description = read_model_description(file)?;
        let ModelDescription { settings, classes } = &description;
        let (model, mut params) = Model::build(&settings.architecture, settings.input.normalization, classes)?;
        load_strict(&mut params, file)?;
        Self::new(LoadedModel { description, model, params, notes: Vec::new() }, file, device)
    }

    fn new(loaded: LoadedModel, file: &WeightFile, device: &Device) -> Result<Self> {
        let LoadedModel { description: ModelDescription { settings, classes }, model, params, notes } = loaded;
        let backend = device.open_backend()?;
        let stored_threshold = file.metadata.as_ref().and_then(|metadata| metadata.val.as_ref()?["conf"].as_f64());
        let stored_threshold = stored_threshold.filter(|threshold| (0.0..=1.0).contains(threshold));
        Ok(Self {
            score_threshold: stored_threshold.map_or(DEFAULT_SCORE_THRESHOLD, |threshold| threshold as f32),
            filter: DetectionFilter::default(),
            batch_size: if backend.get_memory_info()?.is_some() { GPU_BATCH_SIZE } else { 1 },
            classes,
            settings,
            path: file.path.clone(),
            notes,
            max_detections: None,
            metadata: file.metadata.clone().map(Arc::new),
            model: model.into(),
            params,
            backend,
        })
    }

    pub(crate) fn as_predictor(&self) -> Predictor<'_> {
        Predictor {
            max_detections: self.max_detections,
            filter: &self.filter,
            batch_size: self.batch_size,
            ..Predictor::new(&*self.backend, &self.params, &self.model, &self.settings.input)
        }
    }

    /// Returns the detections in `image` that score above `score_threshold`, and its mask if the model segments.
    pub fn predict(&self, image: &RgbImage, score_threshold: f32) -> Result<Prediction> {
        check_pixels(image)?;
        let predictor = self.as_predictor();
        predictor.predict(image, score_threshold, predictor.compute_limits(image.size()), score_threshold)
    }

    /// The number of images that [`predict_many`](Self::predict_many) needs to use the device fully. More only take
    /// more memory.
    pub fn get_chunk_size(&self) -> usize {
        count_concurrent_batches(self.batch_size) * self.batch_size
    }

    /// Loads each of `items` and predicts on it with `score_threshold`, in parallel. Consecutive images of one size form
    /// a batch. `load` returns the image and anything else that the caller needs.
    pub fn predict_many<T: Send, Extra: Send>(
        &self,
        items: Vec<T>,
        load: impl Fn(T) -> Result<(RgbImage, Extra)> + Sync,
    ) -> Vec<Result<(RgbImage, Extra, Prediction)>> {
        let predictor = self.as_predictor();
        let threshold = self.score_threshold;
        let predict_batch = |items: Vec<T>| {
            let loaded = items
                .into_par_iter()
                .map(|item| load(item).and_then(|loaded| check_pixels(&loaded.0).map(|()| loaded)));
            let loaded: Vec<_> = loaded.collect();
            let images = Vec::from_iter(loaded.iter().flatten().map(|(image, _)| image));
            let mut predictions = VecDeque::new();
            for batch in images.chunk_by(|first, second| first.size() == second.size()) {
                match predictor.predict_batch(batch, threshold, predictor.compute_limits(batch[0].size()), threshold) {
                    Ok(batch_predictions) => predictions.extend(batch_predictions.into_iter().map(Ok)),
                    Err(finding) => predictions.extend(batch.iter().map(|_| Err(finding.clone()))),
                }
            }
            let results = loaded.into_iter().filter_map(|loaded| match loaded {
                Ok((image, extra)) => Some(predictions.pop_front()?.map(|prediction| (image, extra, prediction))),
                Err(finding) => Some(Err(finding)),
            });
            Vec::from_iter(results)
        };
        items.into_par_iter().chunks(self.batch_size).with_max_len(1).flat_map_iter(predict_batch).collect()
    }

    /// Returns the content of an ONNX file that computes [`predict`](Self::predict) with `score_threshold`. The graph
    /// has the limits on detections in `settings`, and ignores `max_detections`.
    pub fn to_onnx(&self, score_threshold: f32) -> Result<Vec<u8>> {
        export_onnx(&self.model, &self.params, &self.settings.input, &self.classes, score_threshold)
    }

    /// Whether `class` is among those that the setting `classes` selects.
    pub(crate) fn detects_class(&self, class: usize) -> bool {
        self.filter.accepts_class(class)
    }

    pub(crate) fn compute_weight_hash(&self) -> Result<u64> {
        let mut hasher = xxhash_rust::xxh3::Xxh3::new();
        for param in self.params.iter() {
            param.value.to_vec()?.iter().for_each(|value| hasher.update(&value.to_le_bytes()));
        }
        Ok(hasher.digest())
    }

    /// Whether another trainer wrote the model, so that nothing records the images that it was trained on.
    pub fn is_imported(&self) -> bool {
        self.metadata.is_none()
    }

    /// Returns the index in `data_classes` of each of the model's classes. If the model is imported or a synonym
    /// matches, there is also a note that lists the matches.
    pub(crate) fn match_classes(&self, data_classes: &[String]) -> (Vec<Option<usize>>, Option<Finding>) {
        let indices = match_class_names(&self.classes, data_classes.iter().map(|name| Some(name.as_str())));
        let mut matches: Vec<(usize, &String)> =
            indices.iter().zip(&self.classes).filter_map(|(&index, name)| Some((index?, name))).collect();
        matches.sort();
        let labels =
            Vec::from_iter(matches.iter().map(|&(index, name)| format_class_match(&data_classes[index], name)));
        let has_synonym = labels.iter().zip(&matches).any(|(label, &(index, _))| *label != data_classes[index]);
        let note = (has_synonym || self.is_imported()).then(|| {
            let class_count = format_count(self.classes.len(), "class");
            let message =
                format!("{} of the model's {class_count} match the data's: {}", labels.len(), labels.join(", "));
            Finding::note(Code::Transfer, message)
        });
        (indices, note)
    }

    /// Returns the samples that the model was trained and validated on. A format 1 checkpoint needs its data for that,
    /// unchanged, at its original path or at `data_path`.
    pub fn find_split_record(&self, data_path: &Path) -> Option<SplitRecord> {
        find_split_record(self.metadata.as_ref()?, &self.settings, data_path)
    }
}
