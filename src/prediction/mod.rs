//! Prediction on images, directories, globs, videos and streams, with tracking and output files.

mod outputs;
mod paths;
mod sources;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use checkrail_detect::data::read_picture;
use checkrail_detect::structures::Mask;
use checkrail_detect::{Detector, Instances, Prediction, Tracker, draw_detections};
use checkrail_engine::RgbImage;
use checkrail_findings::{Code, Finding, OutputWriter, Result, parent_directory};
use outputs::{FrameTargets, Outputs, check_mask_directory};
use paths::{PlannedInput, plan_outputs};
use rayon::prelude::*;
use sources::Media;

use crate::video::{VideoReader, VideoSource, VideoWriter};
use crate::writers::LabelFormat;

/// Each field is the flag of `checkrail predict` with its name.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PredictionOptions {
    pub track: bool,
    pub draw: Option<PathBuf>,
    pub masks: Option<PathBuf>,
    pub yolo: Option<PathBuf>,
    pub coco: Option<PathBuf>,
    pub ids: Option<PathBuf>,
    pub labels: Option<(PathBuf, LabelFormat)>,
    pub overwrite: bool,
}

/// The result for an image, or for a frame of a video.
pub struct FrameResult {
    /// The file, or the URL without credentials.
    pub source: PathBuf,
    /// The index of the frame, counted from 0. `None` for an image.
    pub frame: Option<u64>,
    pub image: RgbImage,
    /// In descending order of score.
    pub detections: Instances,
    /// The id of each detection. It is empty without tracking.
    pub track_ids: Vec<u64>,
    /// The output of a model with a semantic segmentation head.
    pub mask: Option<Mask>,
}

impl FrameResult {
    /// With a `tracker`, the result is its next frame.
    pub fn new(
        source: &Path,
        frame: Option<u64>,
        image: RgbImage,
        prediction: Prediction,
        tracker: Option<&mut Tracker>,
    ) -> Self {
        let Prediction { mut detections, mask, .. } = prediction;
        let track_ids = tracker.map_or(Vec::new(), |tracker| tracker.assign_ids(&mut detections));
        Self { source: source.into(), frame, image, detections, track_ids, mask }
    }

    /// Returns the image with the results drawn. `classes` are the model's.
    pub fn draw_image(&self, classes: &[String]) -> RgbImage {
        let mut image = self.image.clone();
        draw_detections(&mut image, &self.detections, &self.track_ids, self.mask.as_ref(), classes);
        image
    }
}

struct Job<'a> {
    /// With tracking, its threshold is the tracker's minimum score.
    detector: Detector,
    score_threshold: f32,
    outputs: Outputs<'a>,
    interrupt: &'a AtomicBool,
    findings: &'a mut Vec<Finding>,
    on_result: &'a mut dyn FnMut(Result<FrameResult>) -> Result<()>,
}

impl Job<'_> {
    fn create_tracker(&self) -> Option<Tracker> {
        self.outputs.options.track.then(|| Tracker::new(self.score_threshold))
    }

    /// Writes the files of `results` in parallel, and then passes each on in order.
    fn emit_results(&mut self, mut results: Vec<Result<(FrameResult, FrameTargets)>>) -> Result<()> {
        let outputs = &self.outputs;
        results.par_iter_mut().flatten().try_for_each(|(result, targets)| outputs.write_frame(result, targets))?;
        for result in results {
            let result = result.map(|(result, targets)| {
                self.outputs.collect_frame(&result, targets);
                result
            });
            (self.on_result)(result)?;
        }
        Ok(())
    }

    fn predict_images(&mut self, images: Vec<(&Path, FrameTargets)>, tracker: &mut Option<Tracker>) -> Result<()> {
        let pixel_range = self.detector.settings.input.white_level;
        let paths = Vec::from_iter(images.iter().map(|&(path, _)| path));
        let predictions = self.detector.predict_many(paths, |path| read_picture(path, pixel_range));
        let results = images.into_iter().zip(predictions).map(|((path, targets), predicted)| {
            let (image, decode_finding, mut prediction) = predicted.map_err(|finding| finding.file(path))?;
            self.findings.extend(
                decode_finding.into_iter().chain(prediction.limit_finding.take().map(|finding| finding.file(path))),
            );
            Ok((FrameResult::new(path, None, image, prediction, tracker.as_mut()), targets))
        });
        let results = results.collect();
        self.emit_results(results)
    }

    /// Predicts on the frames of `reader`, and sends their drawings to `encoder`, which it creates at the first frame.
    fn predict_frames(
        &mut self,
        name: &Path,
        video: &PlannedInput,
        reader: &mut VideoReader,
        encoder: &mut Option<VideoWriter>,
    ) -> Result<()> {
        let chunk_size = self.detector.get_chunk_size();
        let mut tracker = self.create_tracker();
        let mut frame_indices = 0..;
        let mut has_limit_finding = false;
        loop {
            let frames = reader.receive_frames(chunk_size, self.interrupt);
            let Some(size) = frames.first().map(RgbImage::size) else { return Ok(()) };
            if let (Some(path), None) = (&video.drawing_path, &encoder) {
                self.outputs.writer.create_directory(parent_directory(path))?;
                *encoder = Some(VideoWriter::create(
                    path,
                    size,
                    reader.receive_frame_rate(),
                    chunk_size,
                    &self.outputs.writer,
                )?);
            }
            let mut results = Vec::new();
            for (predicted, index) in
                self.detector.predict_many(frames, |frame| Ok((frame, ()))).into_iter().zip(&mut frame_indices)
            {
                let locate = |finding: Finding| finding.file(name).place(format!("frame {index}"));
                let (image, (), mut prediction) = predicted.map_err(locate)?;
                // One note for each video keeps the memory constant.
                let limit_finding =
                    prediction.limit_finding.take().filter(|_| !std::mem::replace(&mut has_limit_finding, true));
                self.findings.extend(limit_finding.map(locate));
                results.push((
                    FrameResult::new(name, Some(index), image, prediction, tracker.as_mut()),
                    self.outputs.plan_frame(video, index)?,
                ));
            }
            if let Some(active_encoder) = encoder {
                let drawings: Vec<_> =
                    results.par_iter().map(|(result, _)| result.draw_image(&self.detector.classes)).collect();
                if !drawings.into_iter().all(|drawing| active_encoder.send_frame(drawing)) {
                    encoder.take().map_or(Ok(()), |encoder| encoder.finish(&self.outputs.writer))?;
                    return Err(Finding::cannot_write(
                        video.drawing_path.as_deref().unwrap_or(name),
                        "ffmpeg stopped early",
                    ));
                }
            }
            self.emit_results(results.into_iter().map(Ok).collect())?;
        }
    }

    fn predict_video(&mut self, source: &VideoSource, video: &PlannedInput) -> Result<()> {
        let mut reader = match VideoReader::open(source, self.detector.get_chunk_size()) {
            Ok(reader) => reader,
            Err(finding) => return (self.on_result)(Err(finding)),
        };
        let mut encoder = None;
        self.predict_frames(&source.get_name(), video, &mut reader, &mut encoder)?;
        encoder.map_or(Ok(()), |encoder| encoder.finish(&self.outputs.writer))?;
        if self.interrupt.load(Ordering::Relaxed) {
            return Ok(());
        }
        reader.finish().or_else(|finding| (self.on_result)(Err(finding)))
    }

    fn predict_inputs(&mut self, inputs: &[PlannedInput]) -> Result<()> {
        let mut image_targets = self.outputs.plan_images(inputs)?.into_iter();
        let mut image_tracker = self.create_tracker();
        let is_image = |planned: &PlannedInput| matches!(planned.input.media, Media::Image(_));
        let chunk_size = self.detector.get_chunk_size();
        let interrupt = self.interrupt;
        let chunks = inputs
            .chunk_by(|first, second| is_image(first) && is_image(second))
            .flat_map(|group| group.chunks(chunk_size));
        for chunk in chunks.take_while(|_| !interrupt.load(Ordering::Relaxed)) {
            match &chunk[0].input.media {
                Media::Video(source) => self.predict_video(source, &chunk[0])?,
                Media::Image(_) => {
                    let images = chunk.iter().filter_map(|planned| planned.input.get_file()).zip(&mut image_targets);
                    self.predict_images(images.collect(), &mut image_tracker)?;
                }
            }
        }
        Ok(())
    }
}

/// Predicts on `sources`: images, directories, globs, video files and the URLs of streams. It writes the files that
/// `options` name, and calls `on_result` for each image and frame in order, and with the error of each input that is
/// unreadable or damaged. An error from `on_result` ends the call.
///
/// Setting `interrupt` ends it early, with the output files completed for the results so far. With tracking, each video
/// has its own ids, and all images together are the frames of one more.
pub fn predict_sources(
    detector: &Detector,
    sources: &[PathBuf],
    options: &PredictionOptions,
    interrupt: &AtomicBool,
    findings: &mut Vec<Finding>,
    mut on_result: impl FnMut(Result<FrameResult>) -> Result<()>,
) -> Result<()> {
    options.masks.iter().try_for_each(|directory| check_mask_directory(directory, detector, options.overwrite))?;
    if options.track && !detector.settings.architecture.predicts_boxes() {
        return Err(
            Finding::error(Code::WeightsMismatch, "tracking needs a model that predicts boxes").file(&detector.path)
        );
    }
    let mut outputs = Outputs::new(&detector.classes, options, OutputWriter::new(options.overwrite))?;
    outputs.writer.add_inputs(options.ids.iter().chain([&detector.path]));
    let inputs = plan_outputs(sources, options, &mut outputs.writer, findings)?;
    let score_threshold = detector.score_threshold;
    let mut job =
        Job { detector: detector.clone(), score_threshold, outputs, interrupt, findings, on_result: &mut on_result };
    job.detector.score_threshold = job.create_tracker().map_or(score_threshold, |tracker| tracker.get_min_score());
    job.predict_inputs(&inputs)?;
    job.outputs.finish(job.findings)
}
