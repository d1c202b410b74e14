//! The settings of the anchor-free detector.

use checkrail_config::{ensure_setting, settings};
use checkrail_engine::Params;
use checkrail_findings::Result;
use serde::{Deserialize, Serialize};

use super::{AnchorFree, BOX_LAYER_NAME, CLASS_LAYER_NAME};
use crate::models::{Architecture, BackboneConfig, DetectionModel, InputPadding, ModelConfig, WeightKeys};

pub(super) static WEIGHT_KEYS: WeightKeys = WeightKeys {
    key_map: "",
    selection_layers: &[CLASS_LAYER_NAME],
    count_classes: |get_out_channels| get_out_channels(BOX_LAYER_NAME).and(get_out_channels(CLASS_LAYER_NAME)),
};

settings! {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    pub struct AnchorFreeConfig {
        /// `[min_level, max_level]`, both at or below the backbone's last stage.
        #[setting(range = 2..=7)]
        #[serde(rename = "levels")]
        pub fpn_levels: [usize; 2] = [3, 5],
        /// The channels of each FPN level and of the head.
        #[setting(range = 1..=2048)]
        #[serde(rename = "pyramid_width")]
        pub fpn_channels: usize = 64,
        /// The number of 3x3 convolutions in the head, which all levels share.
        #[setting(range = 0..=8)]
        #[serde(rename = "head_convs")]
        pub head_conv_count: usize = 2,
        /// The maximum number of locations that are assigned to an object.
        #[setting(range = 1..=100)]
        #[serde(rename = "locations_per_object")]
        pub location_top_k: usize = 10,
    }
}

impl ModelConfig for AnchorFreeConfig {
    fn check(&self, backbone_config: &BackboneConfig) -> Result<()> {
        let BackboneConfig { spec, last_stage, dilate_stage4, .. } = *backbone_config;
        let name = spec.name;
        ensure_setting(spec.vit.is_none(), "backbone", format!("must be convolutional for this model, got {name}"))?;
        ensure_setting(!dilate_stage4, "dilate", "must be false for a model with an FPN")?;
        let levels @ [min_level, max_level] = self.fpn_levels;
        ensure_setting(
            min_level <= max_level && max_level <= last_stage,
            "levels",
            format!("must be ascending and end at or below `deepest_stage`={last_stage}, got {levels:?}"),
        )
    }

    fn build_model(
        &self,
        params: &mut Params,
        architecture: &Architecture,
        output_labels: &[String],
    ) -> checkrail_engine::Result<Box<dyn DetectionModel>> {
        Ok(Box::new(AnchorFree::new(params, self, architecture, output_labels)?))
    }

    fn get_weight_keys(&self) -> &'static WeightKeys {
        &WEIGHT_KEYS
    }

    fn format_summary(&self) -> String {
        let [min_level, max_level] = self.fpn_levels;
        format!("levels {min_level} to {max_level}")
    }

    /// On a smaller image, the layers whose cost does not scale with the area would dominate.
    fn get_profile_side(&self) -> usize {
        128
    }

    fn get_input_padding(&self, backbone_config: &BackboneConfig) -> InputPadding {
        InputPadding { size_divisibility: 1 << backbone_config.last_stage, min_side: 1 }
    }

    fn supports_instance_masks(&self) -> bool {
        true
    }

    fn list_fixed_keys(&self) -> &'static [&'static str] {
        &["box_beta", "sigmoid", "focal", "dropout", "width_factor", "least_width"]
    }
}
