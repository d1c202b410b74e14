//! The files that `predict` writes for each image and video.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use alphanumeric_sort::compare_path;
use checkrail_findings::{Code, Finding, OutputWriter, Result, lowercase_extension, parent_directory};

use super::PredictionOptions;
use super::sources::{Input, Media, list_inputs};
use crate::video::VideoSource;

const CLASS_LIST_STEM: &str = "classes";

/// An input, and the names of its outputs.
pub struct PlannedInput {
    pub input: Input,
    pub drawing_path: Option<PathBuf>,
    /// The stem of its mask and of its YOLO labels.
    pub stem: OsString,
}

impl PlannedInput {
    /// Returns the stem of the outputs for frame `index` of this video.
    pub fn format_frame_stem(&self, index: u64) -> OsString {
        OsString::from_iter([&*self.stem, format!("_{index:06}").as_ref()])
    }
}

fn build_path(directory: Option<&Path>, stem: &OsStr, extension: &str) -> Option<PathBuf> {
    directory.map(|directory| directory.join(stem).with_added_extension(extension))
}

impl PredictionOptions {
    pub(super) fn get_mask_path(&self, stem: &OsStr) -> Option<PathBuf> {
        build_path(self.masks.as_deref(), stem, "png")
    }

    pub(super) fn get_yolo_path(&self, stem: &OsStr) -> Option<PathBuf> {
        build_path(self.yolo.as_deref(), stem, "txt")
    }

    pub(super) fn get_class_list_path(&self) -> Option<PathBuf> {
        self.get_yolo_path(CLASS_LIST_STEM.as_ref())
    }

    /// Creates the output directories, and returns the canonical paths of those that receive images.
    fn create_directories(&self, writer: &OutputWriter) -> Result<Vec<PathBuf>> {
        let image_directories =
            [self.draw.as_deref(), self.masks.as_deref(), self.labels.as_ref().map(|(directory, _)| &**directory)];
        let other_directories = [self.yolo.as_deref(), self.coco.as_deref().map(parent_directory)];
        image_directories
            .into_iter()
            .chain(other_directories)
            .flatten()
            .try_for_each(|directory| writer.create_directory(directory))?;
        let mut canonical_paths = Vec::new();
        for directory in image_directories.into_iter().flatten() {
            let path = directory.canonicalize().map_err(|cause| Finding::cannot_write(directory, cause))?;
            if canonical_paths.contains(&path) {
                return Err(report_output_conflict(directory, "two kinds of output would share this directory"));
            }
            canonical_paths.push(path);
        }
        Ok(canonical_paths)
    }
}

fn report_output_conflict(path: &Path, message: &str) -> Finding {
    Finding::error(Code::CannotWrite, message).file(path).hint("give --draw, --masks or --labels another directory")
}

/// Fails if one of the `inputs` of `source` is in the canonical `output_directories`, since a later command would read
/// outputs as inputs. `root` is the directory that was searched for them.
fn check_separation(
    source: &Path,
    root: Option<&Path>,
    inputs: &[Input],
    output_directories: &[PathBuf],
) -> Result<()> {
    let resolve = |directory: &Path| Path::new(".").join(directory).canonicalize().unwrap_or_default();
    let files = inputs.iter().filter_map(Input::get_file).filter(|_| !output_directories.is_empty());
    let link_target = source.canonicalize().ok().filter(|_| root.is_none());
    let directories: HashSet<&Path> = files.chain(link_target.as_deref()).map(parent_directory).collect();
    let root = root.map(resolve);
    for directory in directories.into_iter().map(resolve).chain(root.clone().filter(|_| source.is_dir())) {
        for output_directory in output_directories {
            let is_searched =
                root.as_ref().is_some_and(|root| output_directory.starts_with(root) && output_directory != root);
            if is_searched && directory.starts_with(output_directory) {
                return Err(report_output_conflict(
                    source,
                    "the output directory is inside this one, and holds images",
                ));
            } else if directory == *output_directory {
                return Err(report_output_conflict(source, "the results would replace the images themselves"));
            }
        }
    }
    Ok(())
}

/// The names that are assigned already, in lower case.
#[derive(Default)]
struct UsedNames(HashSet<OsString>);

impl UsedNames {
    /// Returns `name`, with a numeric suffix if it is taken.
    fn claim_name(&mut self, name: &OsStr) -> OsString {
        let mut unique_name = name.to_os_string();
        let mut suffix = self.0.len();
        while !self.0.insert(
            unique_name.to_str().map_or_else(|| unique_name.to_ascii_lowercase(), |text| text.to_lowercase().into()),
        ) {
            suffix += 1;
            unique_name = OsString::from_iter([name, format!("-{suffix}").as_ref()]);
        }
        unique_name
    }
}

/// Fails if the results for an image would have the name of those for a frame of a video.
fn check_frame_stems(planned: &[PlannedInput]) -> Result<()> {
    let (videos, images): (Vec<_>, Vec<_>) =
        planned.iter().partition(|entry| matches!(entry.input.media, Media::Video(_)));
    let videos: HashMap<&OsStr, &PlannedInput> = videos.into_iter().map(|video| (&*video.stem, video)).collect();
    let is_frame_stem = |stem: &OsStr| {
        let (video_stem, index) = stem.to_str()?.rsplit_once('_')?;
        Some(videos.get(OsStr::new(video_stem))?.format_frame_stem(index.parse().ok()?) == stem)
    };
    let Some(image) = images.into_iter().find(|image| is_frame_stem(&image.stem) == Some(true)) else { return Ok(()) };
    let finding = Finding::error(Code::CannotWrite, "this image's results would have the name of a video frame's");
    Err(finding.file(&image.input.relative_path).hint("predict on the images and on the video in separate commands"))
}

/// Fails if an earlier command wrote results for a stream here. Unlike a file's, they cannot be computed again.
fn check_stream_targets(stream: &PlannedInput, options: &PredictionOptions) -> Result<()> {
    let stem = stream.format_frame_stem(0);
    let paths =
        [stream.drawing_path.clone(), options.get_mask_path(&stem), options.get_yolo_path(&stem), options.coco.clone()];
    let Some(path) = paths.into_iter().flatten().find(|path| path.is_file() && !options.overwrite) else {
        return Ok(());
    };
    let finding =
        Finding::error(Code::CannotWrite, "this file exists, and the results of a stream cannot be recomputed");
    Err(finding.file(&path).hint("give another output path, or --overwrite"))
}

/// Lists the inputs of `sources`, registers them with `writer`, and checks every file that would be written for them.
pub fn plan_outputs(
    sources: &[PathBuf],
    options: &PredictionOptions,
    writer: &mut OutputWriter,
    findings: &mut Vec<Finding>,
) -> Result<Vec<PlannedInput>> {
    let image_directories = options.create_directories(writer)?;
    let mut drawing_names = UsedNames::default();
    let mut stems = UsedNames(HashSet::from_iter(options.yolo.as_ref().map(|_| CLASS_LIST_STEM.into())));
    let mut planned = Vec::new();
    for source in sources {
        let (mut inputs, root) = list_inputs(source, findings)?;
        if options.track {
            inputs.sort_by(|first, second| compare_path(&first.relative_path, &second.relative_path));
        }
        check_separation(source, root.as_deref(), &inputs, &image_directories)?;
        for input in inputs {
            writer.add_inputs(input.get_file());
            let input_stem = input.relative_path.file_stem().unwrap_or_default();
            let stem = stems.claim_name(input_stem);
            if let Some(path) = input.get_file().filter(|_| stem != input_stem && options.yolo.is_some()) {
                let finding =
                    Finding::error(Code::CannotWrite, "another file would have the name of this image's labels");
                return Err(finding
                    .file(path)
                    .hint("predict images with the same stem into different directories, or use --labels"));
            }
            let extension = match &input.media {
                Media::Video(_) => "mp4",
                Media::Image(path) if lowercase_extension(path) == "png" => "png",
                Media::Image(_) => "jpg",
            };
            let drawing_name = drawing_names.claim_name(input.relative_path.with_extension("").as_os_str());
            planned.push(PlannedInput {
                drawing_path: build_path(options.draw.as_deref(), &drawing_name, extension),
                stem,
                input,
            });
        }
    }
    if options.masks.is_some() || options.yolo.is_some() || options.coco.is_some() {
        check_frame_stems(&planned)?;
    }
    for entry @ PlannedInput { input, drawing_path, stem } in &planned {
        if matches!(input.media, Media::Video(VideoSource::Stream(_))) {
            check_stream_targets(entry, options)?;
        }
        let label_paths = [options.get_mask_path(stem), options.get_yolo_path(stem)]
            .into_iter()
            .filter(|_| matches!(input.media, Media::Image(_)));
        // A drawing's subdirectory is created when the drawing is written.
        let drawing_path = drawing_path.clone().filter(|path| parent_directory(path).exists());
        label_paths.chain([drawing_path]).flatten().try_for_each(|path| writer.check_target(&path))?;
    }
    options.get_class_list_path().iter().chain(&options.coco).try_for_each(|path| writer.check_target(path))?;
    Ok(planned)
}
