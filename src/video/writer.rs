//! Encodes an MP4 file on other threads, a bounded number of frames behind its producer.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::{self, JoinHandle};

use checkrail_engine::{RgbImage, Size};
use checkrail_findings::{Finding, OutputWriter, PendingFile, Result};

use super::{Process, to_file_url};

const MAX_LOG_BYTES: u64 = 4096;
/// Players need 4:2:0 chroma, and that needs even sides.
const FILTERS: &str = "pad=ceil(iw/2)*2:ceil(ih/2)*2,format=yuv420p";

pub struct VideoWriter {
    path: PathBuf,
    process: Process,
    file: PendingFile,
    frames: SyncSender<RgbImage>,
    /// It returns the start of ffmpeg's log.
    log_thread: JoinHandle<Vec<u8>>,
}

impl VideoWriter {
    /// Starts the video `path`, whose frames have `size`. Up to `buffered_count` frames wait for the encoder.
    pub fn create(
        path: &Path,
        size: Size,
        frame_rate: f64,
        buffered_count: usize,
        writer: &OutputWriter,
    ) -> Result<Self> {
        let file = writer.begin_file(path)?;
        let mut process = Process::spawn(path, |command| {
            command.args(["-loglevel", "error", "-f", "rawvideo", "-pixel_format", "rgb24"]);
            command.args(["-video_size", &size.to_string(), "-framerate", &frame_rate.to_string(), "-i", "-"]);
            command.args(["-vf", FILTERS, "-preset", "superfast", "-q:v", "3", "-f", "mp4", "-y"]);
            command.arg(to_file_url(file.get_temporary_path())).stdin(Stdio::piped())
        })?;
        let (mut input, mut log) = process
            .0
            .stdin
            .take()
            .zip(process.0.stderr.take())
            .ok_or_else(|| Finding::internal("ffmpeg has no pipes"))?;
        let (frames, receiver) = sync_channel::<RgbImage>(buffered_count);
        thread::Builder::new()
            .spawn(move || receiver.iter().try_for_each(|frame| input.write_all(&frame.rgb)))
            .map_err(Finding::internal)?;
        let read_log = move || {
            let mut bytes = Vec::new();
            let _ = log
                .by_ref()
                .take(MAX_LOG_BYTES)
                .read_to_end(&mut bytes)
                .and_then(|_| io::copy(&mut log, &mut io::sink()));
            bytes
        };
        let log_thread = thread::Builder::new().spawn(read_log).map_err(Finding::internal)?;
        Ok(Self { path: path.into(), process, file, frames, log_thread })
    }

    /// Returns false if the encoder has failed. [`finish`](Self::finish) then gives the cause.
    pub fn send_frame(&self, frame: RgbImage) -> bool {
        self.frames.send(frame).is_ok()
    }

    /// Waits for the encoder, and moves the file to its path.
    pub fn finish(self, writer: &OutputWriter) -> Result<()> {
        let Self { path, mut process, file, frames, log_thread } = self;
        drop(frames);
        let is_success = process.0.wait().is_ok_and(|status| status.success());
        let log = log_thread.join().unwrap_or_default();
        if !is_success || !log.is_empty() {
            let log = String::from_utf8_lossy(&log);
            return Err(Finding::cannot_write(
                &path,
                format_args!("ffmpeg reports `{}`", log.lines().next().unwrap_or_default()),
            ));
        }
        writer.commit_file(file)
    }
}
