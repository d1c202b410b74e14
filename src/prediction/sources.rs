//! From the SOURCE arguments of `predict` to images and videos.

use std::path::{Path, PathBuf};

use checkrail_detect::data::{is_image, list_media_files};
use checkrail_findings::{Code, Finding, Result, format_count, parent_directory};

use crate::video::{VideoSource, is_video};

const WILDCARDS: [char; 3] = ['*', '?', '['];

pub enum Media {
    Image(PathBuf),
    Video(VideoSource),
}

pub struct Input {
    pub media: Media,
    /// Its path below the directory, or below the fixed part of the glob, that names it.
    pub relative_path: PathBuf,
}

impl Input {
    fn from_file(path: PathBuf, root: &Path) -> Self {
        let relative_path = path.strip_prefix(root).ok().filter(|rest| rest.iter().all(|name| name != ".."));
        Self {
            relative_path: relative_path.unwrap_or(path.file_name().unwrap_or_default().as_ref()).into(),
            media: if is_video(&path) { Media::Video(VideoSource::File(path)) } else { Media::Image(path) },
        }
    }

    /// Returns `None` for a stream.
    pub fn get_file(&self) -> Option<&Path> {
        match &self.media {
            Media::Image(path) | Media::Video(VideoSource::File(path)) => Some(path),
            Media::Video(VideoSource::Stream(_)) => None,
        }
    }
}

fn is_media(path: &Path) -> bool {
    is_image(path) || is_video(path)
}

/// Returns the images and videos that `pattern` matches. As in a shell, a wildcard does not match a leading dot.
fn expand_glob(pattern: &str, findings: &mut Vec<Finding>) -> Result<Vec<PathBuf>> {
    let create_error = |message: String| Finding::error(Code::MissingImage, message).file(pattern.as_ref());
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let matches = glob::glob_with(pattern, options).map_err(|cause| {
        create_error(format!("this is neither a file nor a valid glob: {}", cause.msg)).hint("check the path")
    })?;
    let paths = matches.map(|entry| entry.map_err(|cause| Finding::cannot_read(cause.path(), cause.error())));
    let (files, others): (Vec<_>, Vec<_>) =
        paths.collect::<Result<Vec<_>>>()?.into_iter().partition(|path| is_media(path) && !path.is_dir());
    if files.is_empty() {
        return Err(create_error("this glob matches no image or video".into())
            .hint("check it; `photos/**/*.jpg` includes subdirectories"));
    }
    findings.extend(others.first().map(|example| {
        let message = format!(
            "not predicted on: {} of this glob, such as {}",
            format_count(others.len(), "other result"),
            example.display()
        );
        Finding::note(Code::UnusedFile, message).file(pattern.as_ref())
    }));
    Ok(files)
}

/// Returns the inputs of `source`, and the directory that was searched for them, if any.
pub fn list_inputs(source: &Path, findings: &mut Vec<Finding>) -> Result<(Vec<Input>, Option<PathBuf>)> {
    if let Some(stream) = VideoSource::parse_stream(source) {
        return Ok((vec![Input { media: Media::Video(stream), relative_path: "stream.mp4".into() }], None));
    }
    let (files, root) = match source.to_str().filter(|text| text.contains(WILDCARDS) && !source.exists()) {
        Some(pattern) => {
            let fixed_part =
                source.components().take_while(|part| !part.as_os_str().to_string_lossy().contains(WILDCARDS));
            (expand_glob(pattern, findings)?, fixed_part.filter(|part| part.as_os_str() != ".").collect())
        }
        None if source.is_dir() => (list_media_files(source, is_media, findings)?, source.to_path_buf()),
        None => return Ok((vec![Input::from_file(source.into(), parent_directory(source))], None)),
    };
    Ok((files.into_iter().map(|path| Input::from_file(path, &root)).collect(), Some(root)))
}
