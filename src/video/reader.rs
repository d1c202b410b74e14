//! Decodes a video on other threads, a bounded number of frames ahead of its consumer.

use std::io::{self, BufRead, BufReader, Read};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, SyncSender, channel, sync_channel};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use checkrail_engine::RgbImage;
use checkrail_findings::{Code, Finding, Result, format_count};

use super::{Process, VideoSource, to_file_url};

const INTERRUPT_POLL_INTERVAL: Duration = Duration::from_millis(100);
const STREAM_TIMEOUT: Duration = Duration::from_secs(30);
/// In frames per second, for a video that declares no rate.
const DEFAULT_FRAME_RATE: f64 = 25.0;
const MAX_FRAME_PIXELS: usize = 1 << 28;
/// A playlist that a stream refers to cannot open local files.
const STREAM_PROTOCOLS: &str = "rtsp,rtsps,rtmp,rtmps,rtp,srtp,http,https,httpproxy,srt,udp,tcp,tls,crypto";

pub struct VideoReader {
    source: VideoSource,
    process: Process,
    frames: Receiver<RgbImage>,
    frame_rates: Receiver<f64>,
    /// It returns the first error in ffmpeg's log.
    log_thread: JoinHandle<Option<String>>,
    frame_count: u64,
    has_timed_out: bool,
}

/// Reads one binary PPM image, whose header has three lines.
fn read_frame(reader: &mut impl BufRead) -> Option<RgbImage> {
    let mut header = String::new();
    (0..3).try_for_each(|_| reader.by_ref().take(64).read_line(&mut header).ok().map(drop))?;
    let ["P6", width, height, "255"] = Vec::from_iter(header.split_whitespace())[..] else { return None };
    let (width, height): (usize, usize) = width.parse().ok().zip(height.parse().ok())?;
    let mut rgb = vec![0; 3 * width.checked_mul(height).filter(|&pixel_count| pixel_count <= MAX_FRAME_PIXELS)?];
    reader.read_exact(&mut rgb).ok().map(|()| RgbImage { width, height, rgb })
}

fn send_frames(output: impl Read, sender: SyncSender<RgbImage>) {
    let mut reader = BufReader::new(output);
    while read_frame(&mut reader).is_some_and(|frame| sender.send(frame).is_ok()) {}
}

/// Sends the frame rate of the first video stream in ffmpeg's `log`, and returns the first error.
fn scan_log(log: impl Read, sender: Sender<f64>) -> Option<String> {
    let mut sender = Some(sender);
    let mut first_error = None;
    for line in BufReader::new(log).split(b'\n').map_while(io::Result::ok) {
        let line = String::from_utf8_lossy(&line);
        if let Some(sender) = sender.take_if(|_| line.contains("Stream #") && line.contains(": Video: ")) {
            let parse_rate = |field: &str| field.strip_suffix(" fps").or(field.strip_suffix(" tbr"))?.parse().ok();
            let frame_rate = line.trim_end().split(", ").filter_map(parse_rate).find(|&rate: &f64| rate > 0.0);
            let _ = sender.send(frame_rate.unwrap_or(DEFAULT_FRAME_RATE));
        }
        let corruption = line.split_once("[warning] ").filter(|(_, message)| message.contains("corrupt"));
        let error = line.split_once("[error] ").or(line.split_once("[fatal] ")).or(corruption);
        first_error = first_error.or_else(|| Some(error?.1.trim().to_string()));
    }
    first_error
}

impl VideoReader {
    /// Starts to decode `source`, up to `buffered_count` frames ahead.
    pub fn open(source: &VideoSource, buffered_count: usize) -> Result<Self> {
        let name = source.get_name();
        let (protocols, url) = match source {
            VideoSource::File(path) => {
                path.metadata().map_err(|cause| Finding::cannot_read(path, cause))?;
                ("file", to_file_url(path))
            }
            VideoSource::Stream(url) => (STREAM_PROTOCOLS, url.into()),
        };
        let mut process = Process::spawn(&name, |command| {
            command.args(["-loglevel", "level+info", "-protocol_whitelist", protocols, "-i"]).arg(url);
            // Frames are renumbered, since the muxer reports an error for two that round to one timestamp.
            command.args(["-map", "0:V:0", "-fps_mode", "passthrough"]);
            command.args(["-vf", "settb=1/25,setpts=N", "-enc_time_base", "1/25"]);
            command.args(["-f", "image2pipe", "-c:v", "ppm", "-pix_fmt", "rgb24", "-"]).stdout(Stdio::piped())
        })?;
        let (output, log) = process
            .0
            .stdout
            .take()
            .zip(process.0.stderr.take())
            .ok_or_else(|| Finding::internal("ffmpeg has no pipes"))?;
        let (frame_sender, frames) = sync_channel(buffered_count);
        let (rate_sender, frame_rates) = channel();
        thread::Builder::new().spawn(|| send_frames(output, frame_sender)).map_err(Finding::internal)?;
        let log_thread = thread::Builder::new().spawn(|| scan_log(log, rate_sender)).map_err(Finding::internal)?;
        Ok(Self {
            source: source.clone(),
            process,
            frames,
            frame_rates,
            log_thread,
            frame_count: 0,
            has_timed_out: false,
        })
    }

    /// Returns the frames per second. It is called once, after the first frame.
    pub fn receive_frame_rate(&self) -> f64 {
        self.frame_rates.recv_timeout(Duration::from_secs(1)).unwrap_or(DEFAULT_FRAME_RATE)
    }

    /// Returns the next `max_count` frames, or for a stream those that have arrived. It is empty at the end, and once
    /// `interrupt` is set.
    pub fn receive_frames(&mut self, max_count: usize, interrupt: &AtomicBool) -> Vec<RgbImage> {
        let is_stream = matches!(self.source, VideoSource::Stream(_));
        let start_time = Instant::now();
        let mut frames = Vec::new();
        while frames.len() < max_count && !self.has_timed_out && !interrupt.load(Ordering::Relaxed) {
            let may_wait = frames.is_empty() || !is_stream;
            match self.frames.recv_timeout(if may_wait { INTERRUPT_POLL_INTERVAL } else { Duration::ZERO }) {
                Ok(frame) => frames.push(frame),
                Err(RecvTimeoutError::Timeout) if may_wait => {
                    self.has_timed_out = is_stream && start_time.elapsed() > STREAM_TIMEOUT
                }
                Err(_) => break,
            }
        }
        self.frame_count += frames.len() as u64;
        frames
    }

    /// Fails if the video was damaged or had no frame. It is called after the last frame.
    pub fn finish(mut self) -> Result<()> {
        if self.has_timed_out {
            let _ = self.process.0.kill();
        }
        let is_success = self.process.0.wait().is_ok_and(|status| status.success());
        let first_error = self.log_thread.join().ok().flatten();
        // A live stream is joined between key frames, which its decoder reports as errors.
        let is_intact = is_success && (first_error.is_none() || matches!(self.source, VideoSource::Stream(_)));
        if is_intact && self.frame_count > 0 {
            return Ok(());
        }
        let cause = match first_error {
            _ if self.has_timed_out => format!("no frame arrived for {} s", STREAM_TIMEOUT.as_secs()),
            Some(error) => format!("ffmpeg reports `{}`", self.source.redact_secrets(&error)),
            None => "ffmpeg gave no reason".into(),
        };
        let finding = match self.frame_count {
            0 => Finding::error(Code::UnreadableVideo, format!("no frame could be decoded: {cause}"))
                .hint("check that a video player can open it"),
            count => Finding::error(Code::DamagedVideo, format!("this video is damaged or incomplete: {cause}"))
                .hint(format!("the results cover the {} that could be decoded", format_count(count as usize, "frame"))),
        };
        Err(finding.file(&self.source.get_name()))
    }
}
