//! Evaluation of predictions against ground truth: COCO and Pascal VOC AP, and mask IoU.

mod evaluator;
mod mask_iou;
mod mask_matching;
pub mod matching;
pub mod metrics;
pub mod precision_recall;
mod thresholds;

pub use evaluator::{Evaluation, evaluate_detections};
pub use metrics::Scores;
pub use thresholds::ThresholdScores;
