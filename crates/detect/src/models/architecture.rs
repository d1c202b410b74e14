//! All settings that define a detection model.

use checkrail_config::{SettingGroup, ensure_setting, settings};
use checkrail_engine::Size;
use checkrail_findings::Result;
use serde::{Deserialize, Serialize};

use super::set_prediction::StagingConfig;
use super::{Anchors, BACKBONE_PREFIX, BackboneConfig, BoxConfig, FamilyConfig, InputPadding, MaskConfig};

settings! {
    /// The defaults are those of torchvision's Faster R-CNN FPN.
    #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
    pub struct Architecture {
        #[serde(flatten)]
        pub backbone_config: BackboneConfig,
        #[serde(flatten)]
        pub box_config: BoxConfig,
        #[serde(flatten)]
        pub mask_config: MaskConfig,
        #[serde(flatten)]
        pub family: FamilyConfig,
    }
}

impl Architecture {
    /// Validates the settings. They come from users and checkpoints, so a model relies only on what is checked here.
    pub fn check(&self) -> Result<()> {
        self.check_ranges()?;
        self.backbone_config.check()?;
        self.box_config.check()?;
        let MaskConfig { instance_masks, max_mask_roi_count, .. } = self.mask_config;
        ensure_setting(
            !instance_masks || self.family.supports_instance_masks(),
            "instance_masks",
            "must be false for this model; auto, lite, DETR, RF-DETR and the FPN models have a mask head",
        )?;
        ensure_setting(
            !instance_masks || max_mask_roi_count.is_some() || self.family.get_roi_counts().is_some(),
            "mask_rois",
            "must be a number for a model without a box head",
        )?;
        self.family.check(&self.backbone_config)
    }

    pub fn predicts_boxes(&self) -> bool {
        self.family.predicts_boxes()
    }

    /// Whether the model has a semantic segmentation head.
    pub fn predicts_masks(&self) -> bool {
        self.family.predicts_masks()
    }

    pub fn predicts_instance_masks(&self) -> bool {
        self.mask_config.instance_masks
    }

    /// A model without stages trains every layer from the first step.
    pub(crate) fn get_staging(&self) -> StagingConfig {
        self.family.get_staging().copied().unwrap_or_default()
    }

    pub(crate) fn get_input_padding(&self) -> InputPadding {
        self.family.get_input_padding(&self.backbone_config)
    }

    /// Returns the size of the network's input for an image of `image_size`.
    pub fn pad_size(&self, image_size: Size) -> Size {
        let InputPadding { size_divisibility, min_side } = self.get_input_padding();
        image_size.map(|side| side.next_multiple_of(size_divisibility).max(min_side))
    }

    /// Returns the anchors for an image of `image_size` without running the network, or `None` for an anchor-free
    /// model. With max pools that have no padding, the network's feature maps may be one location smaller.
    pub fn generate_anchors(&self, image_size: Size) -> Option<Anchors> {
        self.family.generate_anchors(&self.backbone_config, self.pad_size(image_size))
    }

    /// Whether the backbone's pretrained weights include the parameter `name`. Those of VGG16 include the box head.
    pub fn is_backbone_param(&self, name: &str) -> bool {
        name.starts_with(BACKBONE_PREFIX) || (self.backbone_config.spec.has_fc_head && name.contains("box_head"))
    }
}
