//! `checkrail convert`

use std::path::PathBuf;

use checkrail_findings::{MAX_PRINTED_PER_CODE, OutputWriter, Result, Summary};

use super::flags::{DatasetFlags, OverwriteFlag};
use super::output::write_stdout;
use crate::convert::convert;
use crate::writers::LabelFormat;

#[derive(clap::Args)]
pub struct Arguments {
    /// A directory, a label file or a pipeline.config
    data: PathBuf,
    /// The format to write
    #[arg(long, ignore_case = true)]
    format: LabelFormat,
    /// The directory for the images and their labels
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    #[command(flatten)]
    output: OverwriteFlag,
    #[command(flatten)]
    dataset: DatasetFlags,
}

pub fn run(Arguments { data, format, out, output, dataset }: Arguments) -> Result<()> {
    let mut summary = Summary::default();
    let result =
        convert(&data, format, &out, &dataset.to_overrides()?, OutputWriter::new(output.overwrite), &mut summary);
    summary.print_findings_except(result.as_ref().err(), MAX_PRINTED_PER_CODE);
    result?;
    write_stdout(format_args!("{}\nwrote {} as {format}", summary.counts, out.display())).map(drop)
}
