//! `checkrail demo`

use std::path::PathBuf;

use checkrail_config::Overrides;
use checkrail_detect::data::{is_image, list_media_files};
use checkrail_detect::{Detector, Shapes};
use checkrail_findings::{OutputWriter, Result, Summary, write_stderr};
use checkrail_train::RunDirectory;

use super::flags::{DeviceFlags, OverwriteFlag};
use super::output::{format_score_table, write_stdout};
use super::signals::INTERRUPT;
use super::train::train_until_interrupted;
use crate::evaluation::evaluate;
use crate::prediction::{PredictionOptions, predict_sources};
use crate::run::RunLocation;

/// The name and the number of images of each split.
const SPLITS: [(&str, usize); 3] = [("train", 800), ("val", 40), ("test", 100)];
/// The number of test images that are saved with their predictions drawn.
const DRAWN_IMAGE_COUNT: usize = 12;

#[derive(clap::Args)]
pub struct Arguments {
    /// The run directory [default: runs/demo, runs/demo2, ...]
    #[arg(long, value_name = "RUN")]
    out: Option<PathBuf>,
    #[command(flatten)]
    output: OverwriteFlag,
    #[command(flatten)]
    device: DeviceFlags,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let device = arguments.device.resolve()?;
    // An unusable device fails before the directory is created.
    device.open_backend()?;
    let run_path = RunDirectory::create_unique(arguments.out.as_deref(), "demo")?;
    let data_path = run_path.join("data");
    write_stderr(format_args!("drawing discs, squares and triangles into {}", data_path.display()));
    let shapes = Shapes { size: [160, 128], sides: 20..=56, objects: 1..=5, seed: 0 };
    let writer = OutputWriter::new(arguments.output.overwrite);
    device.run_in_thread_pool(|| {
        SPLITS
            .into_iter()
            .try_for_each(|(split, image_count)| shapes.write_with(&writer, &data_path, split, image_count))
    })?;

    let mut overrides = arguments.device.to_overrides();
    overrides
        .set("data", data_path.to_string_lossy())
        .set("backbone", "mini")
        .set("weights", "none")
        .set("imgsz", 160)
        .set("epochs", 5);
    train_until_interrupted(&overrides, RunLocation::Precreated(&run_path), None)?;

    device.run_in_thread_pool(|| {
        let detector = Detector::load(&run_path, &device)?;
        let mut summary = Summary::default();
        let scores = evaluate(&detector, &data_path, Some("test"), &Overrides::default(), &mut summary)?;
        let drawing_directory = run_path.join("predictions");
        let options = PredictionOptions {
            draw: Some(drawing_directory.clone()),
            overwrite: arguments.output.overwrite,
            ..PredictionOptions::default()
        };
        let mut images = list_media_files(&data_path.join("test"), is_image, &mut summary.findings)?;
        images.truncate(DRAWN_IMAGE_COUNT);
        predict_sources(&detector, &images, &options, &INTERRUPT, &mut summary.findings, |result| result.map(drop))?;
        let table = format_score_table(&scores);
        write_stdout(format_args!(
            "on {} held-out test images:\n{table}\nthe drawn predictions are in {}",
            scores.images,
            drawing_directory.display()
        ))
        .map(drop)
    })
}
