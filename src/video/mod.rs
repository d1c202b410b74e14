//! Reading and writing video through the user's ffmpeg, which runs as a child process.

mod reader;
mod writer;

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use checkrail_findings::{Code, Finding, Result, lowercase_extension};
pub use reader::VideoReader;
pub use writer::VideoWriter;

const VIDEO_EXTENSIONS: [&str; 17] = [
    "mp4", "m4v", "mov", "mkv", "webm", "avi", "mpg", "mpeg", "ts", "mts", "m2ts", "wmv", "flv", "ogv", "3gp", "y4m",
    "mjpeg",
];
const STREAM_SCHEMES: [&str; 9] = ["rtsp", "rtsps", "rtmp", "rtmps", "http", "https", "srt", "udp", "tcp"];

pub fn is_video(path: &Path) -> bool {
    VIDEO_EXTENSIONS.contains(&&*lowercase_extension(path))
}

#[derive(Clone)]
pub enum VideoSource {
    File(PathBuf),
    /// A URL, which may hold a password.
    Stream(String),
}

impl VideoSource {
    /// Returns `None` unless `source` is a URL with the scheme of a stream.
    pub fn parse_stream(source: &Path) -> Option<Self> {
        let url = source.to_str()?;
        STREAM_SCHEMES.contains(&&*url.split_once("://")?.0.to_lowercase()).then(|| Self::Stream(url.into()))
    }

    /// Returns `text` without the parts of the URL that can hold credentials: the user information and the query.
    fn redact_secrets(&self, text: &str) -> String {
        let Self::Stream(url) = self else { return text.into() };
        let (address, query) = url.split_at(url.find('?').unwrap_or(url.len()));
        let address = address.split_once("://").map_or(address, |(_, rest)| rest);
        let user_information = &address[..address.rfind('@').map_or(0, |index| index + 1)];
        text.replace(query, "").replace(user_information, "")
    }

    /// Returns the name for results and findings.
    pub fn get_name(&self) -> PathBuf {
        match self {
            Self::File(path) => path.clone(),
            Self::Stream(url) => self.redact_secrets(url).into(),
        }
    }
}

/// Without the protocol, ffmpeg would read a file name with a colon as a URL.
fn to_file_url(path: &Path) -> OsString {
    OsString::from_iter(["file:".as_ref(), path.as_os_str()])
}

/// An ffmpeg process, which is killed on drop.
struct Process(Child);

impl Process {
    /// Starts ffmpeg with what `configure` adds. Its log goes to a pipe. `path` is the video, for the error.
    fn spawn(path: &Path, configure: impl FnOnce(&mut Command) -> &mut Command) -> Result<Self> {
        let mut command = Command::new("ffmpeg");
        command.args(["-hide_banner", "-nostats", "-nostdin"]).env("AV_LOG_FORCE_NOCOLOR", "1");
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
        // Ctrl-C must reach only this process, which then completes the outputs.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        configure(&mut command).spawn().map(Self).map_err(|cause| {
            let reason = if cause.kind() == io::ErrorKind::NotFound { "it is not on the PATH".into() } else { cause.to_string() };
            Finding::error(Code::NoFfmpeg, format!("video needs the program ffmpeg, and {reason}"))
                .file(path)
                .hint("install ffmpeg 5.1 or later, for example with `apt install ffmpeg`, `brew install ffmpeg` or `winget install ffmpeg`")
        })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_name_of_a_stream_has_no_credentials() {
        let source = VideoSource::parse_stream("RTSP://admin:p@ss@camera.test:554/live?token=1".as_ref()).unwrap();
        assert_eq!(source.get_name().to_str(), Some("RTSP://camera.test:554/live"));
        assert!(VideoSource::parse_stream("concat://a.mp4".as_ref()).is_none());
    }
}
