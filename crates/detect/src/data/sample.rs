//! An image with its validated labels.

use std::path::Path;
use std::sync::Arc;

use checkrail_dataset::{Media, SampleId, SplitSample};
use checkrail_engine::{Rect, RgbImage, Size};
use checkrail_findings::{Finding, Result};

use super::image_files::IMAGES;
use super::image_io::report_unreadable_image;
use super::{ImageSource, MaskFile, Splits};
use crate::structures::{Annotation, ImageLabels, Mask, PixelRange};
use crate::visualize::overlay_instance_mask;

#[derive(Clone, Debug, Default)]
pub struct Sample {
    pub source: ImageSource,
    /// In pixels, after the EXIF orientation is applied. All boxes are in these pixels.
    pub size: Size,
    pub objects: Vec<Annotation>,
    /// Regions that are neither foreground nor background, for every class.
    pub ignored_regions: Vec<Rect>,
    /// Regions that are labeled as background because they resemble objects.
    pub hard_negative_boxes: Vec<Rect>,
    /// Set only if the model has a segmentation head.
    pub mask: Option<MaskFile>,
    pub splits: Splits,
    pub id: SampleId,
    /// The COCO file that labels it, whose ids the results of other tools refer to.
    pub coco_file: Option<Arc<Path>>,
    /// If the labels' coordinate frame is ambiguous: the boxes of `objects`, had they been drawn on the stored pixels.
    pub alternate_exif_boxes: Option<Vec<Rect>>,
}

impl Sample {
    pub fn decode(&self, range: PixelRange) -> Result<RgbImage> {
        let image = self.source.decode(range)?;
        if image.size() != self.size {
            let cause = format!("its size has changed from {} to {}", self.size, image.size());
            return Err(self.source.attach_location(report_unreadable_image(cause)));
        }
        Ok(image)
    }

    /// `semantic_mask` is the decoded `self.mask`.
    pub fn get_labels<'a>(&'a self, semantic_mask: Option<&'a Mask>) -> ImageLabels<'a> {
        ImageLabels {
            image_size: self.size,
            objects: &self.objects,
            ignored_regions: &self.ignored_regions,
            hard_negative_boxes: &self.hard_negative_boxes,
            semantic_mask,
        }
    }

    /// Draws the masks of the objects on `image`, which is this sample's.
    pub(crate) fn overlay_instance_masks(&self, image: &mut RgbImage) {
        for Annotation { class, segmentation, .. } in &self.objects {
            segmentation
                .iter()
                .for_each(|segmentation| overlay_instance_mask(image, &segmentation.to_mask(self.size), *class));
        }
    }

    pub fn has_objects(&self) -> bool {
        self.objects.iter().any(|object| !object.is_ignored)
    }
}

/// Returns up to `max_count` of the `samples` that have objects, evenly spaced.
pub fn select_evenly_with_objects(samples: &[Sample], max_count: usize) -> Vec<&Sample> {
    let samples: Vec<&Sample> = samples.iter().filter(|sample| sample.has_objects()).collect();
    let count = samples.len().min(max_count);
    (0..count).map(|index| samples[index * samples.len() / count]).collect()
}

impl SplitSample for Sample {
    const MEDIA: Media = IMAGES;

    fn get_id(&self) -> SampleId {
        self.id
    }

    fn get_splits(&self) -> Splits {
        self.splits
    }

    fn get_file(&self) -> Option<&Path> {
        self.source.record.is_none().then_some(&self.source.path)
    }

    fn get_name(&self) -> String {
        self.source.to_string()
    }

    fn locate_finding(&self, finding: Finding) -> Finding {
        self.source.attach_location(finding)
    }

    fn list_classes(&self) -> Option<Vec<usize>> {
        Some(self.objects.iter().filter(|object| !object.is_ignored).map(|object| object.class).collect())
    }

    /// Roboflow names the augmented copies of `a.jpg` `a_jpg.rf.HASH.jpg`.
    fn get_group_key(&self) -> Option<String> {
        Some(self.source.path.file_name()?.to_str()?.split_once(".rf.")?.0.into())
    }
}
