//! A trained detector or voice.

use std::num::NonZeroUsize;
use std::path::Path;

use checkrail_config::{Overrides, bad_setting, ensure_setting};
use checkrail_detect::{Detector, ModelSource, Scores, StaticExportOptions};
use checkrail_findings::{Code, Finding, OutputWriter, Result, Summary};
use checkrail_train::Device;
use checkrail_voice::Voice;
use checkrail_weights::TaskMetadata;

use crate::evaluation::evaluate;

/// A model's scores on a data set. As JSON, it is what `checkrail eval --json` prints.
#[derive(Clone, Debug, serde::Serialize)]
#[serde(untagged)]
#[expect(clippy::large_enum_variant, reason = "a command has one, and callers match on its variants")]
pub enum Evaluation {
    Detector(Scores),
    Voice(checkrail_voice::Scores),
}

/// The flags of `checkrail export`.
#[derive(Clone, Debug, Default)]
pub struct ExportOptions {
    /// Any of `conf`, `imgsz`, `tile` and `tile_overlap`.
    pub overrides: Overrides,
    /// Whether to write a plain graph with a batch axis, which returns the candidates before NMS.
    pub is_static: bool,
    /// Whether the layers of a static graph are in f16.
    pub is_half: bool,
}

pub enum Model {
    Detector(Box<Detector>),
    Voice(Box<Voice>),
}

impl Model {
    /// Loads the checkpoint at `path`, or the best checkpoint of the run directory `path`. `path` can also be a DETR or
    /// an RF-DETR from another trainer: a weight file, its directory, or a hub name such as `facebook/detr-resnet-50`.
    pub fn load(path: &Path, device: &Device) -> Result<Self> {
        Self::from_source(ModelSource::open(path)?, device)
    }

    /// Does the same as [`load`](Self::load), for an open `source`.
    pub fn from_source(source: ModelSource, device: &Device) -> Result<Self> {
        Ok(match source.file.metadata.as_ref().map(|metadata| &metadata.task) {
            Some(TaskMetadata::Voice { .. }) => Self::Voice(Voice::from_weight_file(&source.file, device)?.into()),
            _ => Self::Detector(Detector::from_source(source, device)?.into()),
        })
    }

    /// Fails if the model is a voice.
    pub fn detector(&self) -> Result<&Detector> {
        match self {
            Self::Detector(detector) => Ok(detector),
            Self::Voice(_) => {
                Err(Finding::error(Code::WeightsMismatch, "this is a voice, not a detector").hint("use speak"))
            }
        }
    }

    /// Fails if the model is a detector.
    pub fn voice(&self) -> Result<&Voice> {
        match self {
            Self::Voice(voice) => Ok(voice),
            Self::Detector(_) => {
                Err(Finding::error(Code::WeightsMismatch, "this is a detector, not a voice").hint("use predict"))
            }
        }
    }

    /// Returns this detector with a limit of `max_detections` for each image. The weights are shared, not copied.
    pub fn with_max_detections(&self, max_detections: NonZeroUsize) -> Result<Self> {
        let mut detector = self.detector()?.clone();
        detector.max_detections = Some(max_detections.get());
        Ok(Self::Detector(detector.into()))
    }

    /// Scores a detector or a voice. The parameters are those of [`evaluate`].
    pub fn evaluate(
        &self,
        data_path: &Path,
        split: Option<&str>,
        overrides: &Overrides,
        summary: &mut Summary,
    ) -> Result<Evaluation> {
        match self {
            Self::Detector(detector) => {
                evaluate(detector, data_path, split, overrides, summary).map(Evaluation::Detector)
            }
            Self::Voice(voice) => voice.evaluate_with(data_path, split, overrides, summary).map(Evaluation::Voice),
        }
    }

    /// Writes a detector to `output_path` as an ONNX graph that returns the detections above `score_threshold`. An
    /// existing file is replaced only if checkrail wrote it.
    pub fn export(&self, output_path: &Path, score_threshold: f32) -> Result<()> {
        self.export_with(OutputWriter::new(false), output_path, score_threshold)
    }

    /// Does the same as [`export`](Self::export), through `writer`.
    pub fn export_with(&self, writer: OutputWriter, output_path: &Path, score_threshold: f32) -> Result<()> {
        self.write_graph(writer, output_path, |detector| detector.to_onnx(score_threshold))
    }

    /// Writes the model to `output_path` as `checkrail export` does. Returns the notes on the model and on the graph.
    pub fn export_with_options(
        &self,
        writer: OutputWriter,
        output_path: &Path,
        options: &ExportOptions,
    ) -> Result<Vec<Finding>> {
        let ExportOptions { overrides, is_static, is_half } = options;
        if let Some(key) = overrides.keys().find(|key| !["conf", "imgsz", "tile", "tile_overlap"].contains(key)) {
            return Err(
                bad_setting(key, "does not apply to an export").hint("it takes conf, imgsz, tile and tile_overlap")
            );
        }
        if let (Self::Voice(_), Some(key)) = (self, overrides.keys().next().or(is_static.then_some("static"))) {
            return Err(bad_setting(key, "does not apply to a voice").hint("omit it"));
        }
        ensure_setting(*is_static || !is_half, "half", "requires a static export")?;
        self.write_graph(writer, output_path, |original| {
            let detector = original.with_overrides(overrides)?;
            if !is_static {
                return detector.to_onnx(detector.score_threshold);
            }
            // Without tiles, `imgsz` gives only the size of the input, and the model keeps its rule for resizing.
            let input = &detector.settings.input;
            let input_size = input.tile.is_none().then_some(input.imgsz);
            let detector =
                if input_size.is_some() { original.with_overrides(&overrides.without("imgsz"))? } else { detector };
            detector.to_static_onnx(StaticExportOptions { input_size, is_half: *is_half })
        })?;
        let Ok(Detector { settings, notes, .. }) = self.detector() else { return Ok(Vec::new()) };
        let drops_masks =
            *is_static && (settings.architecture.predicts_masks() || settings.architecture.predicts_instance_masks());
        let mask_note = Finding::note(Code::CannotExport, "a static graph returns the boxes, and no masks")
            .hint("the default export has masks");
        Ok(notes.iter().cloned().chain(drops_masks.then_some(mask_note)).collect())
    }

    /// `encode` is for a detector.
    fn write_graph(
        &self,
        mut writer: OutputWriter,
        output_path: &Path,
        encode: impl FnOnce(&Detector) -> Result<Vec<u8>>,
    ) -> Result<()> {
        writer.add_input(match self {
            Self::Detector(detector) => &detector.path,
            Self::Voice(voice) => &voice.path,
        });
        writer.check_target(output_path)?;
        let bytes = match self {
            Self::Detector(detector) => encode(detector)?,
            Self::Voice(voice) => voice.to_onnx()?,
        };
        writer.write_file(output_path, &bytes)
    }
}
