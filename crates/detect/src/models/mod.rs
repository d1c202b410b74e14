//! The detection models, and the parts that they share: backbones, anchors, matching, box coding and NMS.
//!
//! A family of models is a directory with a [`ModelConfig`], which holds its settings, and a [`DetectionModel`], which
//! holds its layers. [`registry`] lists the families and the named models.
//!
//! Shapes: `N` images, `H x W` locations of a feature map, `C` channels, `A` anchors per location, `R` RoIs, `K` class
//! outputs, of which the first is the background if the family has one. Boxes are in pixels of the network's input.

pub mod anchor_free;
mod anchors;
mod architecture;
pub mod backbone;
mod box_coder;
mod box_config;
mod box_voting;
pub mod detr;
pub(crate) mod export;
pub mod faster_rcnn;
mod fpn;
mod interface;
mod jitter;
mod level_assignment;
mod limits;
pub(crate) mod mask_head;
mod matcher;
mod model;
mod nms;
mod predictor;
mod preset;
pub mod registry;
pub mod rf_detr;
pub mod set_prediction;
pub mod ssd;
pub(crate) mod static_export;
mod transformer;

pub use anchor_free::AnchorFreeConfig;
pub use anchors::Anchors;
pub use architecture::Architecture;
pub use backbone::{BACKBONE_PREFIX, BackboneConfig, BackboneSpec, Conventions, PaddingConvention, StrideConvention};
pub use box_config::BoxConfig;
pub use detr::DetrConfig;
pub(crate) use faster_rcnn::MAX_ROI_CHUNK_ELEMENTS;
pub use faster_rcnn::{FasterRcnnConfig, RcnnVariant};
pub use interface::{
    Batch, DetectionFilter, DetectionModel, ForwardCost, InputPadding, ModelConfig, PredictOptions, RawPrediction,
    RoiCounts, SampledRoi, SampledTargets, WeightKeys,
};
pub use limits::{DetectionLimit, Limits};
pub(crate) use limits::{MAX_CONCURRENT_IMAGES, compute_scoring_limit, count_required_detections};
pub use mask_head::MaskConfig;
pub use matcher::SampledMatch;
pub use model::{Model, format_placeholder_label, is_placeholder_label, prepend_background_class};
pub use nms::{SelectedDetections, select_detections};
pub use preset::{Preset, Recipe};
pub use registry::FamilyConfig;
pub use rf_detr::RfDetrConfig;
pub use ssd::SsdConfig;
