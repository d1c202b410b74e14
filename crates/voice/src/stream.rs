//! The synthesis of a text in chunks, so that its first audio is ready early and memory does not grow with its length.

use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use checkrail_findings::{Code, Finding, OutputWriter, Result, is_stream};
use rayon::prelude::*;

use crate::models::VoiceModel;
use crate::speech::{Speech, create_wav_spec, quantize_sample};
use crate::synthesis::{Synthesizer, count_pause_samples, normalize_peak};

/// Each chunk after the first has this many sentences for each thread.
const SENTENCES_PER_THREAD: usize = 4;
const MAX_WAV_SAMPLE_COUNT: usize = (1 << 31) - 64;

/// An iterator over consecutive chunks of samples, which synthesizes each on demand. The first chunk of a parametric
/// voice is its first sentence. DC-TTS has one chunk, since its level depends on the whole text.
pub struct SpeechStream<'a> {
    pub(crate) synthesizer: Synthesizer<'a>,
    /// The token ids of each sentence.
    pub(crate) sentences: Vec<Vec<usize>>,
    pub(crate) next_sentence: usize,
    pub(crate) speed: f32,
}

impl Iterator for SpeechStream<'_> {
    type Item = Result<Vec<f32>>;

    fn next(&mut self) -> Option<Self::Item> {
        (!self.is_finished()).then(|| self.synthesize_chunk())
    }
}

impl SpeechStream<'_> {
    pub fn get_sample_rate(&self) -> usize {
        self.synthesizer.stft.config.sample_rate
    }

    fn is_finished(&self) -> bool {
        self.next_sentence == self.sentences.len()
    }

    fn synthesize_chunk(&mut self) -> Result<Vec<f32>> {
        let is_dctts = matches!(self.synthesizer.model, VoiceModel::DcTts(_));
        let start = self.next_sentence;
        let sentence_count = match start {
            _ if is_dctts => self.sentences.len(),
            0 => 1,
            _ => SENTENCES_PER_THREAD * rayon::current_num_threads(),
        };
        self.next_sentence = self.sentences.len().min(start + sentence_count);
        let sentences = self.sentences[start..self.next_sentence].par_iter();
        let mut waveforms = sentences
            .map(|token_ids| self.synthesizer.synthesize(token_ids, self.speed))
            .collect::<Result<Vec<_>>>()?;
        // The speech of a parametric voice also ends with a pause, so that chunks and files can be concatenated.
        if !is_dctts {
            waveforms.push(Vec::new());
        }
        let pause = vec![0.0; count_pause_samples(self.get_sample_rate(), self.speed)];
        let mut samples = waveforms.join(&pause[..]);
        if is_dctts {
            normalize_peak(&mut samples);
        }
        Ok(samples)
    }

    /// Synthesizes all remaining chunks.
    pub fn into_speech(self) -> Result<Speech> {
        let mut speech = Speech { sample_rate: self.get_sample_rate(), samples: Vec::new() };
        for chunk in self {
            speech.samples.extend(chunk?);
        }
        Ok(speech)
    }

    /// Writes a WAV file to `output` chunk by chunk, until its reader closes it, and returns the sample count. With
    /// several chunks the header states no length. `name` is for errors.
    pub fn write_to_pipe(mut self, mut output: impl Write, name: &Path) -> Result<usize> {
        let sample_rate = self.get_sample_rate();
        let mut header = Some(create_wav_spec(sample_rate).into_header_for_infinite_file());
        let mut sample_count = 0;
        while let Some(samples) = self.next().transpose()? {
            sample_count += samples.len();
            let bytes = match header.take() {
                Some(_) if self.is_finished() => Speech { sample_rate, samples }.to_wav(),
                header => header
                    .into_iter()
                    .flatten()
                    .chain(samples.into_iter().flat_map(|sample| quantize_sample(sample).to_le_bytes()))
                    .collect(),
            };
            match output.write_all(&bytes).and_then(|()| output.flush()) {
                Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => break,
                result => result.map_err(|cause| Finding::cannot_write(name, cause))?,
            }
        }
        Ok(sample_count)
    }

    /// Writes a WAV file through `writer`, and returns the sample count. Once `interrupt` is set, it fails and
    /// leaves no file.
    pub fn save_with(mut self, writer: &OutputWriter, path: &Path, interrupt: &AtomicBool) -> Result<usize> {
        Speech::check_target(writer, path)?;
        if is_stream(path) {
            let pipe = std::fs::File::create(path).map_err(|cause| Finding::cannot_write(path, cause))?;
            return self.write_to_pipe(pipe, path);
        }
        let report_error = |cause: hound::Error| Finding::cannot_write(path, io::Error::other(cause));
        let first_chunk = self.next();
        let pending_file = writer.begin_file(path)?;
        let spec = create_wav_spec(self.get_sample_rate());
        let mut wav_writer = hound::WavWriter::create(pending_file.get_temporary_path(), spec).map_err(report_error)?;
        let mut sample_count = 0;
        for chunk in first_chunk.into_iter().chain(self) {
            if interrupt.load(Ordering::Relaxed) {
                return Err(Finding::error(Code::Interrupted, "stopped; no file was written"));
            }
            let samples = chunk?;
            sample_count += samples.len();
            if sample_count > MAX_WAV_SAMPLE_COUNT {
                let finding = Finding::cannot_write(path, io::Error::other("a WAV file holds 4 GiB at most"));
                return Err(finding.hint("speak the text in parts"));
            }
            samples
                .into_iter()
                .try_for_each(|sample| wav_writer.write_sample(quantize_sample(sample)))
                .map_err(report_error)?;
        }
        wav_writer.finalize().map_err(report_error)?;
        writer.commit_file(pending_file).map(|()| sample_count)
    }
}
