//! The differences between implementations of Faster R-CNN that their trained weights depend on.

use checkrail_engine::{Rect, RoiMethod, Size};
use serde::{Deserialize, Serialize};

use crate::models::anchors::compute_anchor_size;
use crate::models::box_coder::BoxCoder;

/// The implementation that a model reproduces. torchvision's has an FPN, and the others are C4 models.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum RcnnVariant {
    Torchvision,
    OdApi,
    TfFasterRcnn,
    KerasFrcnn,
}

/// The hyperparameters that an implementation hard-codes.
pub struct VariantConstants {
    pub rpn_box_coder: BoxCoder,
    pub rpn_smooth_l1_beta: f32,
    pub has_rpn_relu6: bool,
    /// Whether an anchor is clipped to the image before it is used as a reference box.
    pub clips_anchors: bool,
    /// The number of anchors per level that enter NMS, if that is more than the number of proposals.
    pub pre_nms_top_n_train: usize,
    pub pre_nms_top_n_test: usize,
    pub roi_method: RoiMethod,
    /// Whether the backbone's last stage keeps its stride when it runs on RoI features.
    pub has_stride_in_roi_head: bool,
    /// In pixels. It is added to the width and the height of an RoI to get its reference box.
    pub roi_size_offset: f32,
    /// Whether box losses are averaged over the coordinates of the positive samples, and not over all samples.
    pub normalizes_by_positive_coords: bool,
}

const TORCHVISION: VariantConstants = VariantConstants {
    rpn_box_coder: BoxCoder { xy_weight: 1.0, wh_weight: 1.0 },
    rpn_smooth_l1_beta: 1.0 / 9.0,
    has_rpn_relu6: false,
    clips_anchors: false,
    pre_nms_top_n_train: 0,
    pre_nms_top_n_test: 0,
    roi_method: RoiMethod::RoiAlign,
    has_stride_in_roi_head: false,
    roi_size_offset: 0.0,
    normalizes_by_positive_coords: false,
};
const OD_API: VariantConstants = VariantConstants {
    rpn_box_coder: BoxCoder { xy_weight: 10.0, wh_weight: 5.0 },
    rpn_smooth_l1_beta: 1.0,
    has_rpn_relu6: true,
    clips_anchors: true,
    pre_nms_top_n_train: usize::MAX,
    pre_nms_top_n_test: usize::MAX,
    roi_method: RoiMethod::CropAndResize,
    ..TORCHVISION
};
const TF_FASTER_RCNN: VariantConstants = VariantConstants {
    pre_nms_top_n_train: 12_000,
    pre_nms_top_n_test: 6000,
    roi_method: RoiMethod::CropAndResize,
    roi_size_offset: 1.0,
    ..TORCHVISION
};
const KERAS_FRCNN: VariantConstants = VariantConstants {
    rpn_box_coder: BoxCoder { xy_weight: 4.0, wh_weight: 4.0 },
    rpn_smooth_l1_beta: 1.0,
    pre_nms_top_n_train: usize::MAX,
    pre_nms_top_n_test: usize::MAX,
    roi_method: RoiMethod::ResizeBilinearLegacy,
    has_stride_in_roi_head: true,
    normalizes_by_positive_coords: true,
    ..TORCHVISION
};

impl VariantConstants {
    /// Returns the box that the RPN's deltas for `anchor` are relative to.
    pub fn get_anchor_reference_box(&self, anchor: Rect, image_size: Size<f32>) -> Rect {
        if self.clips_anchors { anchor.clip_to_image(image_size) } else { anchor }
    }

    /// Returns the box that the RoI head's deltas for `roi` are relative to.
    pub fn get_roi_reference_box(&self, roi: Rect) -> Rect {
        Rect { x2: roi.x2 + self.roi_size_offset, y2: roi.y2 + self.roi_size_offset, ..roi }
    }

    /// Returns the divisor of a box loss over `sample_count` samples, of which `positive_count` are foreground.
    pub fn get_box_loss_normalizer(&self, sample_count: usize, positive_count: usize) -> usize {
        if self.normalizes_by_positive_coords { 4 * positive_count } else { sample_count }
    }
}

impl RcnnVariant {
    pub(super) fn get_constants(self) -> &'static VariantConstants {
        match self {
            Self::Torchvision => &TORCHVISION,
            Self::OdApi => &OD_API,
            Self::TfFasterRcnn => &TF_FASTER_RCNN,
            Self::KerasFrcnn => &KERAS_FRCNN,
        }
    }

    /// Returns the sizes of the cell anchors, rounded and ordered as this implementation's weights expect.
    pub(super) fn compute_anchor_sizes(self, scales: &[f32], aspect_ratios: &[f32]) -> Vec<Size<f32>> {
        let compute_size = |scale: f32, ratio: f32| match self {
            Self::Torchvision => {
                compute_anchor_size(scale, ratio).map(|side| 2.0 * (side / 2.0).round_ties_even().max(1.0))
            }
            Self::TfFasterRcnn => {
                let base_width = compute_anchor_size(16.0, ratio).width.round_ties_even().max(1.0);
                let base_height = (base_width * ratio).round_ties_even().max(1.0);
                Size::new(base_width, base_height).map(|side| side * scale / 16.0)
            }
            Self::OdApi | Self::KerasFrcnn => compute_anchor_size(scale, ratio),
        };
        if self == Self::KerasFrcnn {
            scales
                .iter()
                .flat_map(|&scale| aspect_ratios.iter().map(move |&ratio| compute_size(scale, ratio)))
                .collect()
        } else {
            aspect_ratios
                .iter()
                .flat_map(|&ratio| scales.iter().map(move |&scale| compute_size(scale, ratio)))
                .collect()
        }
    }
}
