//! The settings that all families share for their class and box outputs: losses, box coding and post-processing.

use checkrail_config::{ensure_setting, settings};
use checkrail_engine::{Backend, ClassificationLoss};
use checkrail_findings::Result;
use serde::{Deserialize, Serialize};

use super::box_coder::BoxCoder;
use super::box_voting::{MIN_SCORE_FRACTION, apply_box_voting};
use super::{DetectionLimit, PredictOptions, SelectedDetections, select_detections};
use crate::structures::Instances;

/// Detections with a shorter side, in pixels, are dropped.
pub const MIN_DETECTION_SIDE: f32 = 1e-2;

settings! {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    pub struct BoxConfig {
        /// The weights of the box deltas, as `[center, size]`.
        #[setting(range = 0.01..=1000.0)]
        #[serde(rename = "box_factors")]
        pub bbox_reg_weights: [f32; 2] = [10.0, 5.0],
        /// The error at which the box loss changes from quadratic to linear.
        #[setting(range = 0.001..=100.0)]
        #[serde(rename = "box_beta")]
        pub smooth_l1_beta: f32 = 1.0 / 9.0,
        /// The weights of the losses, as `[classification, box regression]`.
        #[setting(range = 0.0..=1000.0)]
        pub loss_weights: [f32; 2] = [1.0; 2],
        /// Uses an independent sigmoid for each class instead of a softmax.
        pub sigmoid: bool = false,
        /// `[alpha, gamma]` of a sigmoid focal loss.
        pub focal: Option<[f32; 2]> = None,
        /// The dropout probability before the predictors.
        #[setting(range = 0.0..=0.99)]
        pub dropout: f32 = 0.0,
        /// The maximum number of detections per image or tile.
        #[setting(range = 1..=1_000_000)]
        #[serde(rename = "detections")]
        pub max_detections: usize = 100,
        /// The maximum number of detections of each class per image or tile.
        #[setting(range = 1..=1_000_000, nullable)]
        #[serde(rename = "class_detections")]
        pub max_detections_per_class: Option<usize> = None,
        /// The IoU above which NMS suppresses a detection.
        #[setting(range = 0.001..=1.0)]
        #[serde(rename = "detection_nms")]
        pub box_nms_threshold: f32 = 0.5,
        /// After NMS, a box becomes a weighted mean of its class's candidates whose IoU with it is above this.
        #[setting(range = 0.1..=0.99, nullable)]
        #[serde(rename = "box_voting")]
        pub voting_iou_threshold: Option<f32> = None,
        /// Evaluation counts the detections that score above this.
        #[setting(range = 0.0..=1.0)]
        pub score_threshold: f32 = 0.05,
    }
}

impl BoxConfig {
    pub(super) fn get_box_coder(&self) -> BoxCoder {
        let [xy_weight, wh_weight] = self.bbox_reg_weights;
        BoxCoder { xy_weight, wh_weight }
    }

    pub(super) fn get_detection_limit(&self) -> DetectionLimit {
        let per_class = self.max_detections_per_class.unwrap_or(usize::MAX).min(self.max_detections);
        DetectionLimit { total: self.max_detections, per_class }
    }

    pub(super) fn get_classification_loss(&self) -> ClassificationLoss {
        match (self.sigmoid, self.focal) {
            (false, _) => ClassificationLoss::Softmax,
            (true, None) => ClassificationLoss::Sigmoid,
            (true, Some([alpha, gamma])) => ClassificationLoss::Focal { alpha, gamma },
        }
    }

    /// Returns the score that a candidate must exceed to affect the detections above `score_threshold`.
    pub(super) fn compute_candidate_threshold(&self, score_threshold: f32) -> f32 {
        self.voting_iou_threshold.map_or(score_threshold, |_| MIN_SCORE_FRACTION * score_threshold)
    }

    /// Applies the score threshold, NMS, the limits and box voting to the `candidates` of one tile.
    pub(super) fn postprocess_candidates(
        &self,
        backend: &dyn Backend,
        mut candidates: Instances,
        options: &PredictOptions,
    ) -> checkrail_engine::Result<SelectedDetections> {
        candidates.retain(|candidate| options.filter.accepts_class(candidate.class));
        let nms_threshold = options.filter.iou_threshold.unwrap_or(self.box_nms_threshold);
        let select = |candidates| select_detections(backend, candidates, Some(nms_threshold), options.limits.tile);
        let Some(min_iou) = self.voting_iou_threshold else { return select(candidates) };
        let mut selected =
            select(candidates.iter().filter(|candidate| candidate.score > options.score_threshold).cloned().collect())?;
        apply_box_voting(&mut selected.detections, &candidates, min_iou);
        Ok(selected)
    }

    /// Checks the rules between settings.
    pub(super) fn check(&self) -> Result<()> {
        let Some([alpha, gamma]) = self.focal else { return Ok(()) };
        ensure_setting(self.sigmoid, "focal", "requires `sigmoid`=true")?;
        ensure_setting(
            (0.0..=1.0).contains(&alpha) && (0.0..=10.0).contains(&gamma),
            "focal",
            format!("must be [alpha, gamma] with alpha in 0..=1 and gamma in 0..=10, got [{alpha}, {gamma}]"),
        )
    }
}
