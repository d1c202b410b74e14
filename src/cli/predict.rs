//! `checkrail predict`

use std::fmt::{self, Display};
use std::path::PathBuf;
use std::sync::atomic::Ordering;

use checkrail_detect::structures::{CocoRle, InstanceMask, Polygon};
use checkrail_detect::{Detector, Instance};
use checkrail_engine::Rect;
use checkrail_findings::{Code, Finding, Level, Result, escape_control_chars, format_count};
use serde::Serialize;

use super::flags::{DeviceFlags, OverwriteFlag, PredictionFlags, require_extension};
use super::output::{print_standalone_findings, to_json_string, write_stdout};
use super::signals::{INTERRUPT, register_interrupt_handlers};
use crate::prediction::{FrameResult, PredictionOptions, predict_sources};
use crate::writers::LabelFormat;

#[derive(clap::Args)]
pub struct Arguments {
    /// A run directory, a .safetensors file, or a DETR or RF-DETR: a hub name, a directory or a .pth file
    model: PathBuf,
    /// Images, videos, directories, globs such as 'photos/**/*.jpg', or the URLs of streams
    #[arg(required = true, value_name = "SOURCE")]
    sources: Vec<PathBuf>,
    /// Print a line of JSON for each image or frame
    #[arg(long)]
    json: bool,
    /// Give each object an id that lasts from frame to frame
    #[arg(long)]
    track: bool,
    /// Save each image and video here with its results drawn
    #[arg(long, value_name = "DIR")]
    draw: Option<PathBuf>,
    /// Save the images and their detections here, as a data set for a labelling tool
    #[arg(long, value_name = "DIR", requires = "format")]
    labels: Option<PathBuf>,
    /// The format of --labels
    #[arg(long, ignore_case = true, requires = "labels")]
    format: Option<LabelFormat>,
    /// Save each image's mask here, as a PNG whose palette index is 0 for background and 1 for the first class
    #[arg(long, value_name = "DIR")]
    masks: Option<PathBuf>,
    /// Save a YOLO label file for each image into this directory, with classes.txt
    #[arg(long, value_name = "DIR")]
    yolo: Option<PathBuf>,
    /// Save all boxes as COCO results
    #[arg(long, value_name = "FILE.json", value_parser = require_extension("json"))]
    coco: Option<PathBuf>,
    /// A COCO label file that gives those results their image and category ids [default: the image's stem, and classes from 1]
    #[arg(long, value_name = "LABELS", requires = "coco")]
    ids: Option<PathBuf>,
    #[command(flatten)]
    output: OverwriteFlag,
    #[command(flatten)]
    prediction: PredictionFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

#[derive(Serialize)]
struct BoxRecord<'a> {
    #[serde(rename = "box")]
    rect: Rect,
    label: &'a str,
    class: usize,
    score: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    track_id: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    segmentation: Option<CocoRle>,
    #[serde(skip_serializing_if = "Option::is_none")]
    polygon: Option<Polygon>,
}

/// As JSON, it is a line of `predict --json`.
#[derive(Serialize)]
struct FrameRecord<'a> {
    image: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    frame: Option<u64>,
    boxes: Vec<BoxRecord<'a>>,
}

impl<'a> FrameRecord<'a> {
    fn new(result: &FrameResult, classes: &'a [String], includes_masks: bool) -> Self {
        let boxes = result.detections.iter().enumerate().map(|(index, &Instance { rect, class, score, ref mask })| {
            let mask = mask.as_ref().filter(|_| includes_masks);
            BoxRecord {
                rect,
                label: &classes[class],
                class,
                score,
                track_id: result.track_ids.get(index).copied(),
                segmentation: mask.map(|mask| mask.to_coco_rle(result.image.size())),
                polygon: mask.map(InstanceMask::to_polygon),
            }
        });
        Self { image: result.source.display().to_string(), frame: result.frame, boxes: boxes.collect() }
    }
}

impl Display for FrameRecord<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let frame = self.frame.map_or(String::new(), |index| format!(", frame {index}"));
        write!(
            formatter,
            "{}{frame}: {}",
            escape_control_chars(&self.image),
            format_count(self.boxes.len(), "object")
        )?;
        self.boxes.iter().try_for_each(|BoxRecord { rect, label, score, track_id, .. }| {
            let id = track_id.map_or(String::new(), |id| format!("  #{id}"));
            write!(formatter, "\n  {score:.2}  {}  {:.0?}{id}", escape_control_chars(label), <[f32; 4]>::from(*rect))
        })
    }
}

fn print_predictions(detector: &Detector, arguments: Arguments, findings: &mut Vec<Finding>) -> Result<()> {
    let Arguments { sources, json, track, draw, labels, format, masks, yolo, coco, ids, output, .. } = arguments;
    let options = PredictionOptions {
        track,
        draw,
        masks,
        yolo,
        coco,
        ids,
        labels: labels.zip(format),
        overwrite: output.overwrite,
    };
    let writes_files =
        options != PredictionOptions { track, overwrite: options.overwrite, ..PredictionOptions::default() };
    if writes_files {
        register_interrupt_handlers("completing the output files");
    }
    let mut errors = Vec::new();
    let mut image_count = 0;
    let mut is_output_closed = false;
    predict_sources(detector, &sources, &options, &INTERRUPT, findings, |result| {
        match result {
            Ok(result) => {
                image_count += usize::from(result.frame.is_none());
                let record = FrameRecord::new(&result, &detector.classes, json);
                // Output files are still written after standard output has been closed.
                if !write_stdout(if json { to_json_string(&record) } else { record.to_string() })? && !writes_files {
                    is_output_closed = true;
                    INTERRUPT.store(true, Ordering::Relaxed);
                }
            }
            Err(finding) => errors.push(finding),
        }
        Ok(())
    })?;
    let error = match &errors[..] {
        _ if INTERRUPT.load(Ordering::Relaxed) && !is_output_closed => {
            Finding::error(Code::Interrupted, "stopped; the output files hold the results so far")
        }
        [] => return Ok(()),
        [error] if image_count == 0 => return Err(error.clone()),
        [first, ..] if errors.iter().any(|error| error.code != Code::UnreadableImage) => {
            Finding::error(first.code, format!("{} could not be read in full", format_count(errors.len(), "input")))
        }
        _ => Finding::error(
            Code::UnreadableImage,
            format!("{} of the {} images were skipped", errors.len(), image_count + errors.len()),
        ),
    };
    findings.extend(errors.into_iter().map(|finding| finding.with_level(Level::Skipped)));
    Err(error)
}

pub fn run(arguments: Arguments) -> Result<()> {
    let device = arguments.device.resolve_and_print()?;
    let mut findings = Vec::new();
    let result = device.run_in_thread_pool(|| {
        let detector =
            Detector::load(&arguments.model, &device)?.with_overrides(&arguments.prediction.to_overrides())?;
        findings.extend(detector.notes.iter().cloned());
        print_predictions(&detector, arguments, &mut findings)
    });
    print_standalone_findings(findings);
    result
}
