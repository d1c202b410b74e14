//! Flags that several commands share. Each flag has the name of the setting that it overrides.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use checkrail_config::{Overrides, to_json_map};
use checkrail_detect::Resize;
use checkrail_detect::models::BackboneSpec;
use checkrail_detect::models::registry::list_model_names;
use checkrail_findings::{Result, lowercase_extension, write_stderr};
use checkrail_train::{Device, Seconds};
use clap::Args;
use clap::builder::{PathBufValueParser, TypedValueParser};
use serde::Serialize;

use crate::evaluation::ReportTarget;

/// Returns the settings of those `flags` that were given.
fn collect_overrides(flags: &impl Serialize) -> Overrides {
    let mut values = to_json_map(flags);
    values.retain(|_, value| !value.is_null() && value.as_array().is_none_or(|items| !items.is_empty()));
    values.into()
}

fn parse_setting<T: TryFrom<String, Error = &'static str>>(text: &str) -> std::result::Result<T, &'static str> {
    text.to_string().try_into()
}

fn parse_finite(text: &str) -> std::result::Result<f64, &'static str> {
    text.parse().ok().filter(|number: &f64| number.is_finite()).ok_or("give a number")
}

pub fn parse_fraction(text: &str) -> std::result::Result<f32, &'static str> {
    let fraction = parse_finite(text).ok().filter(|number| (0.0..=1.0).contains(number));
    fraction.map(|fraction| fraction as f32).ok_or("give a number from 0 to 1")
}

/// Returns a parser for an output path with `extension`, so that a mistyped command cannot replace a model or labels.
pub fn require_extension(extension: &'static str) -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(move |path: PathBuf| {
        (lowercase_extension(&path) == extension).then_some(path).ok_or(format!("it must end in .{extension}"))
    })
}

fn format_model_help() -> String {
    format!("{}, or parametric or dctts for a voice [default: auto]", Vec::from_iter(list_model_names()).join(", "))
}

fn format_backbone_help() -> String {
    let names: Vec<_> = BackboneSpec::list_all().map(|backbone| backbone.name).collect();
    format!("{} [default: the model's]", names.join(", "))
}

#[derive(Args, Serialize)]
#[command(next_help_heading = "Device")]
pub struct DeviceFlags {
    /// auto, cpu, cuda, cuda:N, or cuda:0,1 to train on several GPUs. auto selects a GPU if one works
    #[arg(long)]
    device: Option<String>,
    /// auto is the fastest that the device supports
    #[arg(long, value_parser = ["auto", "f32", "bf16", "int16"])]
    precision: Option<String>,
    /// [default: all cores]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
}

impl DeviceFlags {
    pub fn to_overrides(&self) -> Overrides {
        collect_overrides(self)
    }

    pub fn resolve(&self) -> Result<Device> {
        self.to_overrides().resolve(Device::default())
    }

    /// Resolves the device and prints its line, for a command that prints no plan.
    pub fn resolve_and_print(&self) -> Result<Device> {
        let device = self.resolve()?;
        device.describe().map(write_stderr).map(|()| device)
    }
}

#[derive(Args)]
pub struct OverwriteFlag {
    /// Replace output files that checkrail did not write, or that have changed since; inputs are never replaced
    #[arg(long)]
    pub overwrite: bool,
}

fn parse_tile(text: &str) -> std::result::Result<serde_json::Value, &'static str> {
    match parse_setting(text) {
        Ok(Resize::Longest(side)) => Ok([side, side].into()),
        Ok(Resize::Exact(size)) => Ok([size.width, size.height].into()),
        _ if text == "none" => Ok(text.into()),
        _ => Err("give a side (640), a width and height (640x480), or none"),
    }
}

/// How an image becomes the network's input.
#[derive(Args, Serialize)]
pub struct InputFlags {
    /// The longest side (640), width and height (640x480), or scale (50%) to resize to [default: the model's]
    #[arg(long, value_name = "SIZE", value_parser = parse_setting::<Resize>)]
    imgsz: Option<Resize>,
    /// Split each image into overlapping tiles of this side, or width and height; or none [default: the model's]
    #[arg(long, value_name = "SIZE", value_parser = parse_tile)]
    tile: Option<serde_json::Value>,
    /// The minimum overlap of adjacent tiles
    #[arg(long, value_name = "PIXELS")]
    tile_overlap: Option<usize>,
}

impl InputFlags {
    pub fn to_overrides(&self) -> Overrides {
        collect_overrides(self)
    }
}

#[derive(Args, Serialize)]
#[command(next_help_heading = "Prediction")]
pub struct PredictionFlags {
    /// The minimum score of a detection, from 0 to 1 [default: the one with the model's best validation F1, or 0.25]
    #[arg(long, value_parser = parse_fraction)]
    conf: Option<f32>,
    /// The IoU above which NMS suppresses a detection [default: the model's; DETR and RF-DETR have no NMS]
    #[arg(long, value_parser = parse_fraction)]
    iou: Option<f32>,
    /// The maximum number of detections in an image; raising it raises the limit on proposals too [default: the model's, for each tile]
    #[arg(long, value_name = "N")]
    max_det: Option<NonZeroUsize>,
    /// Detect only these classes, by name or index
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    classes: Vec<String>,
    #[command(flatten)]
    #[serde(flatten)]
    input: InputFlags,
    /// The number of images or tiles that the network takes at once [default: 4 on a GPU, and 1 on a CPU]
    #[arg(long, value_name = "N")]
    batch: Option<usize>,
}

impl PredictionFlags {
    pub fn to_overrides(&self) -> Overrides {
        collect_overrides(self)
    }
}

#[derive(Args)]
pub struct ReportFlags {
    /// Write the results as an HTML page
    #[arg(long, value_name = "FILE.html", value_parser = require_extension("html"))]
    report: Option<PathBuf>,
    #[command(flatten)]
    output: OverwriteFlag,
}

impl ReportFlags {
    pub fn to_target(&self) -> Option<ReportTarget<'_>> {
        self.report.as_deref().map(|path| ReportTarget { path, overwrite: self.output.overwrite })
    }
}

#[derive(Args, Serialize)]
pub struct DatasetFlags {
    /// The image directory, if the labels do not give it
    #[arg(long, value_name = "DIR")]
    images: Option<String>,
    /// Any setting of docs/settings.md; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    #[serde(skip)]
    set: Vec<String>,
}

impl DatasetFlags {
    pub fn to_overrides(&self) -> Result<Overrides> {
        let mut overrides = collect_overrides(self);
        self.set.iter().try_for_each(|assignment| overrides.parse_assignment(assignment))?;
        Ok(overrides)
    }
}

#[derive(Args, Serialize)]
pub struct TrainFlags {
    #[arg(long, value_name = "NAME", help = format_model_help())]
    model: Option<String>,
    /// The implementation whose anchors, RoI counts and pooling a C4 or VGG16 model uses [default: the weights', or od-api]
    #[arg(long, value_parser = ["keras-frcnn", "tf-faster-rcnn", "od-api"])]
    like: Option<String>,
    #[arg(long, value_name = "NAME", help = format_backbone_help())]
    backbone: Option<String>,
    /// A run, a safetensors, PyTorch, TensorFlow or Keras file, a hub name, or none [default: the COCO weights of DETR and RF-DETR, else the backbone's]
    #[arg(long, value_name = "SOURCE")]
    weights: Option<String>,
    /// Other validation data, or none
    #[arg(long, value_name = "DATA")]
    val: Option<String>,
    /// A model whose detections this one learns from: a run, a file or a hub name
    #[arg(long, value_name = "MODEL")]
    teacher: Option<String>,
    /// More training images, which the teacher labels
    #[arg(long, value_name = "DIR")]
    unlabeled: Option<String>,
    /// Passes over the training data
    #[arg(long, value_name = "N")]
    epochs: Option<u64>,
    /// Optimizer steps; 0 saves the initial model
    #[arg(long, value_name = "N")]
    steps: Option<u64>,
    /// Wall time for the whole command, excluding downloads, such as 90s or 2h
    #[arg(long, value_parser = parse_setting::<Seconds>)]
    time: Option<Seconds>,
    /// The longest side (640), or width and height (640x480)
    #[arg(long, value_name = "SIZE", value_parser = parse_setting::<Resize>)]
    imgsz: Option<Resize>,
    /// The batch size, in images or clips
    #[arg(long, value_name = "N")]
    batch: Option<usize>,
    /// The peak learning rate
    #[arg(long, value_name = "RATE", value_parser = parse_finite)]
    lr: Option<f64>,
    /// The random seed [default: 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Stop after this many epochs without a better validation score
    #[arg(long, value_name = "EPOCHS")]
    patience: Option<u64>,
    /// Freeze the parameters whose names contain this; may hold *, be repeated, and start with ! to unfreeze
    #[arg(long, value_name = "PATTERN")]
    freeze: Vec<String>,
    /// A voice's symbols [default: those of the weights and of the transcripts]
    #[arg(long, value_name = "SYMBOLS", allow_hyphen_values = true)]
    vocab: Option<String>,
    /// Which of a voice's networks to train [default: both]
    #[arg(long, value_parser = ["text2mel", "ssrn", "both"])]
    stage: Option<String>,
    /// Settings in TOML, such as a run's config.toml, or a pipeline.config; flags override it
    #[arg(long, value_name = "FILE")]
    config: Option<String>,
    /// The run directory [default: runs/train, runs/train2, ...]
    #[arg(long, value_name = "RUN")]
    #[serde(skip)]
    pub out: Option<PathBuf>,
    #[command(flatten)]
    #[serde(skip)]
    dataset: DatasetFlags,
    #[command(flatten)]
    #[serde(flatten)]
    device: DeviceFlags,
}

impl TrainFlags {
    /// `data_path` is the positional argument DATA.
    pub fn to_overrides(&self, data_path: Option<&str>) -> Result<Overrides> {
        let mut overrides = collect_overrides(self).merge(self.dataset.to_overrides()?);
        if let Some(data_path) = data_path {
            overrides.set("data", data_path);
        }
        Ok(overrides)
    }
}
