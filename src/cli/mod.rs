//! The command line, with one module for each command.

mod audit;
mod check;
mod compare;
mod convert;
mod demo;
mod eval;
mod explain;
mod export;
mod flags;
mod inspect;
mod output;
mod predict;
mod signals;
mod speak;
mod train;

use std::ffi::OsString;

use checkrail_findings::Result;
use clap::{CommandFactory, Parser};

/// Trains object detectors and voices on your own data, and says what is wrong with it before step 1
#[derive(Parser)]
#[command(name = "checkrail", version)]
enum Command {
    /// Generate a small data set, train on it, score the model and draw its predictions; needs no download
    #[command(after_help = "Example:\n  checkrail demo --out runs/demo")]
    Demo(demo::Arguments),
    /// List every problem in the data and print the plan, without training
    #[command(after_help = "Example:\n  checkrail check my-data --report data.html")]
    Check(check::Arguments),
    /// Check the data, then train a model on it
    #[command(
        after_help = "Example:\n  checkrail train my-data --time 10m\n  checkrail train --resume runs/train --epochs 50"
    )]
    Train(train::Arguments),
    /// Score a model, or another tool's COCO results, on labelled data
    #[command(after_help = "Example:\n  checkrail eval runs/train --split test --report test.html")]
    Eval(eval::Arguments),
    /// Set runs side by side: their scores, their classes and the settings that differ
    #[command(after_help = "Example:\n  checkrail compare runs/train runs/train2")]
    Compare(compare::Arguments),
    /// Rank likely label errors by a model's disagreement with the labels
    #[command(after_help = "Example:\n  checkrail audit runs/train my-data --report audit.html")]
    Audit(audit::Arguments),
    /// Write a data set in another format, repaired and with its splits and class order
    #[command(after_help = "Example:\n  checkrail convert my-data --format yolo --out my-data-yolo")]
    Convert(convert::Arguments),
    /// Detect objects in images, videos and streams
    #[command(
        after_help = "Example:\n  checkrail predict runs/train photos/ --draw out/\n  checkrail predict runs/train clip.mp4 --track --json"
    )]
    Predict(predict::Arguments),
    /// Synthesize speech from a text with a trained voice
    #[command(after_help = speak::EXAMPLE, after_long_help = speak::format_long_help())]
    Speak(speak::Arguments),
    /// Write a model as an ONNX file: a detector with its preprocessing and NMS or as a plain graph, or a voice
    #[command(after_help = "Example:\n  checkrail export runs/train --out model.onnx")]
    Export(export::Arguments),
    /// List a weight file, or compare two
    #[command(after_help = "Example:\n  checkrail inspect runs/train --against runs/train2")]
    Inspect(inspect::Arguments),
    /// Explain why another trainer crashed, from its log
    #[command(after_help = "Example:\n  checkrail explain crash.log --data my-data")]
    Explain(explain::Arguments),
    /// Print a shell's completions for this command
    #[command(after_help = "Example:\n  source <(checkrail completions bash)")]
    Completions { shell: clap_complete::Shell },
}

fn print_completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "checkrail", &mut script);
    output::write_stdout(String::from_utf8_lossy(&script)).map(drop)
}

/// Runs the command in `arguments`, of which the first is the program's name. Returns the exit status.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let result = match Command::parse_from(arguments) {
        Command::Export(arguments) => export::run(arguments),
        Command::Completions { shell } => print_completions(shell),
        Command::Demo(arguments) => demo::run(arguments),
        Command::Check(arguments) => check::run(arguments),
        Command::Train(arguments) => train::run(arguments),
        Command::Eval(arguments) => eval::run(arguments),
        Command::Compare(arguments) => compare::run(arguments),
        Command::Audit(arguments) => audit::run(arguments),
        Command::Convert(arguments) => convert::run(arguments),
        Command::Predict(arguments) => predict::run(arguments),
        Command::Speak(arguments) => speak::run(arguments),
        Command::Inspect(arguments) => inspect::run(arguments),
        Command::Explain(arguments) => explain::run(arguments),
    };
    result.map_or_else(|error| output::report_error(&error), |()| 0)
}
