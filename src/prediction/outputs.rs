//! Writing the results of `predict`: drawings, masks and labels.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use checkrail_detect::data::{ImageSource, encode_upright};
use checkrail_detect::structures::Annotation;
use checkrail_detect::{Detector, encode_image, encode_mask};
use checkrail_findings::{Code, Finding, OutputWriter, Result, lowercase_file_name, parent_directory};
use serde_json::Value;

use super::paths::PlannedInput;
use super::sources::Media;
use super::{FrameResult, PredictionOptions};
use crate::writers::{
    CocoResults, DatasetWriter, LabeledImage, check_yolo_class_list, format_yolo_class_list, format_yolo_labels,
};

/// Where the results for one image or frame go.
#[derive(Default)]
pub struct FrameTargets {
    /// Of its mask and of its YOLO labels.
    stem: OsString,
    /// `None` for a frame of a video.
    drawing_path: Option<PathBuf>,
    coco_id: Option<Value>,
    labeled_image: Option<LabeledImage>,
}

pub struct Outputs<'a> {
    pub options: &'a PredictionOptions,
    pub writer: OutputWriter,
    classes: &'a [String],
    coco_results: CocoResults,
    dataset_writer: Option<DatasetWriter<'a>>,
    labeled_images: Vec<LabeledImage>,
}

/// Fails if masks cannot or must not be written to `directory`.
pub fn check_mask_directory(directory: &Path, detector: &Detector, overwrite: bool) -> Result<()> {
    if !detector.settings.architecture.predicts_masks() {
        let finding = Finding::error(Code::Masks, "this model does not predict masks").file(&detector.path);
        return Err(finding.hint("train blitznet300 or blitznet512 on data that has masks"));
    }
    // Any new file in a data set's mask directory would be read as a label.
    let contains_labels =
        directory.canonicalize().is_ok_and(|path| lowercase_file_name(&path).starts_with("segmentationclass"))
            && directory.read_dir().is_ok_and(|mut entries| entries.next().is_some());
    if contains_labels && !overwrite {
        let finding = Finding::error(Code::CannotWrite, "the results would mix with the data's own masks");
        return Err(finding.file(directory).hint("give --masks another directory, or --overwrite"));
    }
    Ok(())
}

impl<'a> Outputs<'a> {
    pub fn new(classes: &'a [String], options: &'a PredictionOptions, writer: OutputWriter) -> Result<Self> {
        let coco_results = CocoResults::new(classes, options.ids.as_deref())?;
        let dataset_writer =
            options.labels.as_ref().map(|(directory, format)| DatasetWriter::new(directory, *format, classes));
        Ok(Self { options, writer, classes, coco_results, dataset_writer, labeled_images: Vec::new() })
    }

    /// Returns the targets of each image among `inputs`, after checking them.
    pub fn plan_images(&mut self, inputs: &[PlannedInput]) -> Result<Vec<FrameTargets>> {
        let images = inputs.iter().filter_map(|planned| match &planned.input.media {
            Media::Image(path) => Some((&**path, planned)),
            Media::Video(_) => None,
        });
        let id_paths = images.clone().map(|(path, _)| path).filter(|_| self.options.coco.is_some());
        let mut coco_ids = self.coco_results.resolve_image_ids(id_paths)?.into_iter();
        let targets = Vec::from_iter(images.map(|(path, planned)| {
            FrameTargets {
                stem: planned.stem.clone(),
                drawing_path: planned.drawing_path.clone(),
                coco_id: coco_ids.next(),
                labeled_image: self
                    .dataset_writer
                    .as_mut()
                    .map(|writer| writer.name_image(path.file_name().unwrap_or_default().as_ref(), None)),
            }
        }));
        if let Some(dataset_writer) = &self.dataset_writer {
            dataset_writer.check_directory(
                &Vec::from_iter(targets.iter().filter_map(|targets| targets.labeled_image.clone())),
                &self.writer,
            )?;
        }
        if let Some(path) = self.options.get_class_list_path() {
            let content = format_yolo_class_list(self.classes);
            if !self.options.overwrite {
                let label_paths =
                    Vec::from_iter(targets.iter().filter_map(|targets| self.options.get_yolo_path(&targets.stem)));
                check_yolo_class_list(&path, &content, &HashSet::from_iter(&label_paths))?;
            }
            self.writer.write_file(&path, content.as_bytes())?;
        }
        Ok(targets)
    }

    /// Returns the targets of frame `index` of `video`, which are named as if it were the image `STEM_000123.jpg`.
    pub fn plan_frame(&mut self, video: &PlannedInput, index: u64) -> Result<FrameTargets> {
        let stem = video.format_frame_stem(index);
        let file_name = Path::new(&stem).with_added_extension("jpg");
        let id_paths = self.options.coco.iter().map(|_| &*file_name);
        let coco_id = self.coco_results.resolve_image_ids(id_paths)?.pop();
        let labeled_image = self.dataset_writer.as_mut().map(|writer| writer.name_image(&file_name, None));
        Ok(FrameTargets { stem, drawing_path: None, coco_id, labeled_image })
    }

    /// Writes the files that hold only `result`. Threads may call it concurrently.
    pub fn write_frame(&self, result: &FrameResult, targets: &mut FrameTargets) -> Result<()> {
        let FrameResult { image, detections, mask, .. } = result;
        if let Some((mask, path)) = mask.as_ref().zip(self.options.get_mask_path(&targets.stem)) {
            self.writer.write_file(&path, &encode_mask(mask)?)?;
        }
        if let Some(path) = self.options.get_yolo_path(&targets.stem) {
            self.writer.write_file(&path, format_yolo_labels(detections, image.size()).as_bytes())?;
        }
        if let Some(path) = &targets.drawing_path {
            self.writer.create_directory(parent_directory(path))?;
            self.writer.write_file(path, &encode_image(&result.draw_image(self.classes), path)?)?;
        }
        let Some((dataset_writer, labeled_image)) = self.dataset_writer.as_ref().zip(targets.labeled_image.as_mut())
        else {
            return Ok(());
        };
        labeled_image.size = image.size();
        labeled_image.objects = detections.iter().map(Annotation::from).collect();
        labeled_image.scores = Some(detections.iter().map(|detection| detection.score).collect());
        let encoded = match result.frame {
            Some(_) => (encode_image(image, "frame.jpg".as_ref())?, "jpg"),
            None => encode_upright(ImageSource::from(result.source.clone()).read_image_bytes()?)?,
        };
        dataset_writer.write_image(labeled_image, encoded, &self.writer)
    }

    /// Keeps `result` for the files that hold all results.
    pub fn collect_frame(&mut self, result: &FrameResult, targets: FrameTargets) {
        if let Some(id) = &targets.coco_id {
            self.coco_results.add_detections(id, &result.detections, result.image.size());
        }
        self.labeled_images.extend(targets.labeled_image);
    }

    /// Writes the files that hold all results.
    pub fn finish(self, findings: &mut Vec<Finding>) -> Result<()> {
        if let Some(path) = &self.options.coco {
            self.writer.write_file(path, self.coco_results.into_json().as_bytes())?;
        }
        self.dataset_writer.map_or(Ok(()), |writer| writer.write_labels(&self.labeled_images, &self.writer, findings))
    }
}
