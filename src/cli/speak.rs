//! `checkrail speak`

use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};

use checkrail_findings::{
    Code, Finding, MAX_PRINTED_PER_CODE, OutputWriter, Result, print_findings, transcode_to_utf8, write_stderr,
};
use checkrail_voice::text::DICTIONARY_LICENSE;
use checkrail_voice::{MAX_TEXT_LENGTH, Speech, Voice, report_long_text};

use super::flags::{DeviceFlags, OverwriteFlag};
use super::signals::{INTERRUPT, register_interrupt_handlers};

pub const EXAMPLE: &str = "Example:\n  checkrail speak runs/train \"Hello, world!\" --out hello.wav";

pub fn format_long_help() -> String {
    format!("{EXAMPLE}\n\nEnglish pronunciations are from the CMU Pronouncing Dictionary:\n\n{DICTIONARY_LICENSE}")
}

#[derive(clap::Args)]
pub struct Arguments {
    /// A run directory or a .safetensors file
    model: PathBuf,
    /// The text to speak, or - for standard input
    text: String,
    /// The WAV file to write, or - to stream to standard output
    #[arg(long, value_name = "FILE.wav")]
    out: PathBuf,
    /// The speaking rate as a multiple of the speaker's, from 0.25 to 4
    #[arg(long, value_name = "X", default_value_t = 1.0)]
    speed: f32,
    #[command(flatten)]
    output: OverwriteFlag,
    #[command(flatten)]
    device: DeviceFlags,
}

/// Fails once the input has more bytes than [`MAX_TEXT_LENGTH`] characters can take.
fn read_standard_input() -> Result<String> {
    let max_byte_count = MAX_TEXT_LENGTH * char::MAX_LEN_UTF8;
    let name = Path::new("standard input");
    let mut bytes = Vec::new();
    let mut input = transcode_to_utf8(io::stdin()).take(max_byte_count as u64 + 1);
    input.read_to_end(&mut bytes).map_err(|cause| Finding::cannot_read(name, cause))?;
    if bytes.len() > max_byte_count {
        return Err(report_long_text());
    }
    String::from_utf8(bytes).map_err(|cause| Finding::cannot_read(name, cause).hint("give the text in UTF-8"))
}

pub fn run(Arguments { model, text, out, speed, output, device }: Arguments) -> Result<()> {
    let output_file = (out.as_os_str() != "-").then_some(&*out);
    if output_file.is_none() && io::stdout().is_terminal() {
        let finding = Finding::error(Code::CannotWrite, "a WAV file is not written to a terminal");
        return Err(finding.hint("redirect standard output, or give --out FILE.wav"));
    }
    let text = if text == "-" { read_standard_input()? } else { text };
    let device = device.resolve_and_print()?;
    let voice = device.run_in_thread_pool(|| Voice::load(&model, &device))?;
    let mut writer = OutputWriter::new(output.overwrite);
    writer.add_input(&voice.path);
    output_file.map_or(Ok(()), |path| Speech::check_target(&writer, path))?;
    // A parametric voice writes its file while it speaks, and an interrupt must remove that.
    if output_file.is_some() && voice.settings.is_parametric() {
        register_interrupt_handlers("stopping");
    }
    let sample_count = device.run_in_thread_pool(|| {
        let (stream, findings) = voice.stream(&text, speed)?;
        print_findings(&findings, MAX_PRINTED_PER_CODE);
        match output_file {
            Some(path) => stream.save_with(&writer, path, &INTERRUPT),
            None => stream.write_to_pipe(io::stdout(), Path::new("standard output")),
        }
    })?;
    let seconds = sample_count as f64 / voice.settings.audio.sample_rate as f64;
    write_stderr(format_args!(
        "wrote {seconds:.1} s to {}",
        output_file.unwrap_or(Path::new("standard output")).display()
    ));
    Ok(())
}
