//! The settings of instance segmentation. The defaults are those of torchvision's Mask R-CNN.

use checkrail_config::settings;
use serde::{Deserialize, Serialize};

settings! {
    #[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
    pub struct MaskConfig {
        /// Whether the model predicts a mask for each object; by default, if most objects have a polygon or a mask.
        pub instance_masks: bool = false,
        /// The channels of the mask head.
        #[setting(range = 1..=2048)]
        pub mask_channels: usize = 256,
        /// The number of 3x3 convolutions in the mask head.
        #[setting(range = 1..=16)]
        #[serde(rename = "mask_convs")]
        pub mask_conv_count: usize = 4,
        /// The side of the features that are extracted for each mask. The mask has twice this side.
        #[setting(range = 2..=56)]
        pub mask_roi_size: usize = 14,
        /// Masks from this size to twice this size are extracted from level 4.
        #[setting(range = 1.0..=1e5)]
        pub mask_level4_size: f32 = 224.0,
        /// The most jittered ground-truth boxes of an image that train the mask head, or `none` for the box head's
        /// positive RoIs.
        #[setting(range = 1..=10_000, nullable)]
        #[serde(rename = "mask_rois")]
        pub max_mask_roi_count: Option<usize> = None,
        /// Whether each class has its own mask output.
        pub mask_per_class: bool = true,
        /// Whether mask targets are sampled without torchvision's offset of half a pixel.
        pub mask_aligned: bool = false,
        /// The weight of the mask loss.
        #[setting(range = 0.0..=1000.0)]
        pub mask_loss_weight: f32 = 1.0,
    }
}

impl MaskConfig {
    /// A head that costs a fraction of a small detector's step.
    pub const LIGHT: Self = Self {
        instance_masks: false,
        mask_channels: 32,
        mask_conv_count: 4,
        mask_roi_size: 14,
        mask_level4_size: 224.0,
        max_mask_roi_count: Some(8),
        mask_per_class: false,
        mask_aligned: true,
        mask_loss_weight: 1.0,
    };
}
