//! `checkrail export`

use std::path::PathBuf;

use checkrail_findings::{OutputWriter, Result, write_stderr};
use checkrail_train::Device;

use super::flags::{InputFlags, OverwriteFlag, parse_fraction, require_extension};
use super::output::print_standalone_findings;
use crate::model::{ExportOptions, Model};

#[derive(clap::Args)]
pub struct Arguments {
    /// A run directory, a .safetensors file, or a DETR or RF-DETR: a hub name, a directory or a .pth file
    model: PathBuf,
    /// The ONNX file to write
    #[arg(long, value_name = "FILE.onnx", value_parser = require_extension("onnx"))]
    out: PathBuf,
    /// The minimum score of a detection, from 0 to 1 [default: the one with the model's best validation F1, or 0.25]
    #[arg(long, value_parser = parse_fraction)]
    conf: Option<f32>,
    /// Write a plain graph for TensorRT, OpenVINO or OpenCV: a batch of one size in, and boxes and scores before NMS out
    #[arg(long = "static")]
    is_static: bool,
    /// Store and compute the layers in f16
    #[arg(long, requires = "is_static")]
    half: bool,
    #[command(flatten)]
    input: InputFlags,
    #[command(flatten)]
    output: OverwriteFlag,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let model = Model::load(&arguments.model, &Device { device: "cpu".into(), ..Device::default() })?;
    let mut overrides = arguments.input.to_overrides();
    if let Some(conf) = arguments.conf {
        overrides.set("conf", conf);
    }
    let options = ExportOptions { overrides, is_static: arguments.is_static, is_half: arguments.half };
    print_standalone_findings(model.export_with_options(
        OutputWriter::new(arguments.output.overwrite),
        &arguments.out,
        &options,
    )?);
    write_stderr(format_args!("wrote {}", arguments.out.display()));
    Ok(())
}
