//! Trains object detectors and voices on your own data, and says what is wrong with it before step 1.
//!
//! [`check`] plans a run, [`Run`] trains it, and [`Model`] uses the result. Settings have the names that
//! `docs/settings.md` lists. Every error is a [`Finding`], which names the file, the location in it and the fix.
//!
//! ```
//! use std::sync::atomic::AtomicBool;
//!
//! use checkrail::{Device, Model, Overrides, Run, Shapes, Summary, read_picture};
//!
//! let directory = tempfile::tempdir()?;
//! let data_path = directory.path().join("data");
//! let run_path = directory.path().join("run");
//! Shapes { size: [64, 64], sides: 16..=30, objects: 1..=3, seed: 0 }.write(&data_path, "train", 8)?;
//!
//! let mut settings = Overrides::default();
//! settings.set("data", data_path.to_string_lossy()).set("backbone", "mini").set("weights", "none");
//! settings.set("imgsz", 64).set("steps", 2);
//! let outcome = Run::prepare(&settings, Some(&run_path), &mut Summary::default())?.train(&AtomicBool::new(false))?;
//!
//! let model = Model::load(&outcome.run, &Device::default())?;
//! let detector = model.detector()?;
//! let (image, _finding) = read_picture(&data_path.join("train/0000.png"), detector.settings.input.white_level)?;
//! for detection in detector.predict(&image, 0.25)?.detections {
//!     println!("{} {:?}", detector.classes[detection.class], detection.rect);
//! }
//! model.export(&run_path.join("model.onnx"), 0.25)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod audit;
pub mod cli;
mod coco_ids;
mod compare;
mod config;
mod convert;
mod distributed;
mod evaluation;
mod evidence;
mod inspect;
mod launcher;
mod model;
mod plan;
mod prediction;
mod report;
mod results_file;
mod resume;
mod run;
mod settings;
mod video;
mod writers;

pub use audit::{Audit, audit};
pub use checkrail_config::{Overrides, Setting};
pub use checkrail_detect::data::read_picture;
pub use checkrail_detect::structures::{CocoRle, Instance, InstanceMask, Instances, Mask, PixelRun};
pub use checkrail_detect::{
    Detector, IssueKind, LabelIssue, ModelSource, Prediction, PredictionSettings, Scores, Shapes, StaticExportOptions,
    ThresholdScores, Tracker, draw_detections, encode_image, par_map_bounded,
};
pub use checkrail_engine::{Rect, RgbImage, Size};
pub use checkrail_explain::{Cause, Explanation, Frame, explain};
pub use checkrail_findings::{Code, Counts, Finding, Level, OutputWriter, Result, Summary, group_findings};
pub use checkrail_train::{Device, Precision, resolve_model_path};
pub use checkrail_voice::{Scores as VoiceScores, Speech, SpeechStream, Voice};
pub use compare::{ComparedRun, Comparison, compare};
pub use config::merge_config_files;
pub use convert::convert;
pub use evaluation::{ReportTarget, evaluate, evaluate_with_report, find_run_data};
pub use evidence::{DataEvidence, Verdict, examine_data};
pub use inspect::{TensorInfo, WeightDifference, WeightFileInfo, inspect};
pub use model::{Evaluation, ExportOptions, Model};
pub use plan::{Plan, check, check_result_to_json};
pub use prediction::{FrameResult, PredictionOptions, predict_sources};
pub use report::{create_report_writer, write_report, write_report_with};
pub use results_file::evaluate_results_file;
pub use run::{Outcome, Run, RunLocation};
pub use settings::list_settings;
pub use writers::{CocoResults, LabelFormat, format_yolo_class_list, format_yolo_labels};
