//! The settings that a user can change at prediction time.

use std::collections::BTreeSet;

use checkrail_config::{Overrides, SettingGroup, bad_setting, ensure_setting, settings};
use checkrail_engine::Size;
use checkrail_findings::{ClassIndex, Code, Finding, Result, closest_match};
use serde::{Deserialize, Serialize};

use super::Detector;
use crate::models::{DetectionFilter, MAX_CONCURRENT_IMAGES};
use crate::transforms::preprocess::Resize;

/// The limit on the sides of an input without tiles, in pixels.
pub(super) const MAX_UNTILED_SIDE: usize = 8192;

settings! {
    #[derive(Clone, Debug, Serialize, Deserialize)]
    pub struct PredictionSettings {
        /// A detection must score above this.
        #[setting(range = 0.0..=1.0)]
        pub conf: f32,
        /// The IoU above which NMS suppresses a detection.
        #[setting(range = 0.0..=1.0, nullable)]
        pub iou: Option<f32>,
        /// The maximum number of detections in an image.
        #[setting(range = 1.., nullable)]
        pub max_det: Option<usize>,
        /// The names or indices of the classes to detect; empty for all.
        pub classes: Vec<String>,
        /// The size to which each image is resized.
        pub imgsz: Resize,
        /// A resized image larger than this is split into tiles of this size.
        #[setting(nullable)]
        pub tile: Option<Size>,
        /// The minimum overlap of adjacent tiles, in pixels.
        pub tile_overlap: usize,
        /// The number of images or tiles of one size that the network takes at once.
        #[setting(range = 1..=MAX_CONCURRENT_IMAGES)]
        pub batch: usize,
    }
}

/// A name has priority over an index.
fn find_class_indices(requested: &[String], classes: &[String]) -> Result<BTreeSet<usize>> {
    let class_index = ClassIndex::new(classes);
    let find_index = |name: &String| {
        let parse_index = || name.trim().parse().ok().filter(|&index| index < classes.len());
        class_index.find(name.trim()).or_else(parse_index).ok_or_else(|| {
            let closest = closest_match(name, classes.iter().map(String::as_str)).unwrap_or_default();
            Finding::error(Code::UnknownClass, format!("the model has no class `{name}`"))
                .hint(format!("the nearest name is `{closest}`; `checkrail inspect MODEL` lists all"))
        })
    };
    requested.iter().map(find_index).collect()
}

impl Detector {
    /// Returns this detector with `overrides` of its [`PredictionSettings`]. The weights are shared, not copied.
    ///
    /// If the model stretches every image to one size, a single number as `imgsz` means a square. Tiles that are given
    /// to a model without them are cut from the unresized image, unless `imgsz` is given too.
    pub fn with_overrides(&self, overrides: &Overrides) -> Result<Self> {
        overrides.check_declared(&PredictionSettings::declarations())?;
        let input = &self.settings.input;
        let mut settings = overrides.resolve(PredictionSettings {
            conf: self.score_threshold,
            iou: self.filter.iou_threshold,
            max_det: self.max_detections,
            classes: Vec::new(),
            imgsz: input.imgsz,
            tile: input.tile,
            tile_overlap: input.tile_overlap,
            batch: self.batch_size,
        })?;
        settings.check_ranges()?;
        if let (Resize::Exact(_), Resize::Longest(side)) = (input.imgsz, settings.imgsz) {
            settings.imgsz = Resize::Exact(Size::square(side));
        }
        if let Some(tile) = settings.tile.filter(|_| overrides.contains_key("tile")) {
            if input.tile.is_none() && !overrides.contains_key("imgsz") {
                settings.imgsz = Resize::Percent(100);
            }
            if !overrides.contains_key("tile_overlap") {
                settings.tile_overlap = settings.tile_overlap.clamp(tile.shorter_side() / 5, tile.shorter_side() / 2);
            }
        }
        if overrides.contains_key("imgsz")
            && settings.tile.is_none()
            && settings.imgsz.apply(Size::square(1)).longer_side() > MAX_UNTILED_SIDE
        {
            let message = format!("must be at most {MAX_UNTILED_SIDE} without tiles, got {}", settings.imgsz);
            return Err(bad_setting("imgsz", message).hint("lower it, or add --tile 1024"));
        }
        let mut detector = self.clone();
        detector.score_threshold = settings.conf;
        detector.max_detections = settings.max_det;
        detector.batch_size = settings.batch;
        let classes = (!settings.classes.is_empty()).then(|| find_class_indices(&settings.classes, &self.classes));
        detector.filter =
            DetectionFilter { iou_threshold: settings.iou, classes: classes.transpose()?.or(detector.filter.classes) };
        let input = &mut detector.settings.input;
        input.imgsz = settings.imgsz;
        input.tile = settings.tile;
        input.tile_overlap = settings.tile_overlap;
        input.check()?;
        let is_tiling_supported = input.tile.is_none() || !self.settings.architecture.predicts_masks();
        ensure_setting(is_tiling_supported, "tile", "must be `none` for a model that predicts semantic masks")?;
        Ok(detector)
    }
}
