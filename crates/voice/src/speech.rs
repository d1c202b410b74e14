//! Synthesized speech, and its WAV file.

use std::io::Cursor;
use std::path::Path;

use checkrail_findings::{Code, Finding, OutputWriter, Result, lowercase_extension};

pub struct Speech {
    pub sample_rate: usize,
    /// Mono, from -1 to 1.
    pub samples: Vec<f32>,
}

pub(crate) fn create_wav_spec(sample_rate: usize) -> hound::WavSpec {
    hound::WavSpec {
        channels: 1,
        sample_rate: sample_rate as u32,
        bits_per_sample: 16,
        sample_format: hound::SampleFormat::Int,
    }
}

pub(crate) fn quantize_sample(sample: f32) -> i16 {
    (32_767.0 * sample).round() as i16
}

impl Speech {
    /// Fails if `path` has another extension than `.wav`, or if `writer` would refuse it.
    pub fn check_target(writer: &OutputWriter, path: &Path) -> Result<()> {
        match &*lowercase_extension(path) {
            "wav" | "" => writer.check_target(path),
            extension => {
                let finding =
                    Finding::error(Code::CannotWrite, format!("speech is written as WAV, and not as .{extension}"));
                Err(finding.file(path).hint("give a name that ends in .wav, and convert that file if need be"))
            }
        }
    }

    /// Writes a WAV file. An existing file is replaced only if checkrail wrote it.
    pub fn save(&self, path: &Path) -> Result<()> {
        self.save_with(&OutputWriter::new(false), path)
    }

    /// Writes a WAV file through `writer`.
    pub fn save_with(&self, writer: &OutputWriter, path: &Path) -> Result<()> {
        Self::check_target(writer, path)?;
        writer.write_file(path, &self.to_wav())
    }

    /// Encodes the samples as a WAV file with 16-bit PCM.
    pub fn to_wav(&self) -> Vec<u8> {
        let mut file = Cursor::new(Vec::new());
        let result = hound::WavWriter::new(&mut file, create_wav_spec(self.sample_rate)).and_then(|mut writer| {
            self.samples.iter().try_for_each(|&sample| writer.write_sample(quantize_sample(sample)))?;
            writer.finalize()
        });
        // Writing to memory does not fail.
        result.map_or(Vec::new(), |()| file.into_inner())
    }
}
