//! The settings of DETR. The defaults are those of the paper.

use checkrail_config::{ensure_setting, settings};
use checkrail_engine::Params;
use checkrail_findings::Result;
use serde::{Deserialize, Serialize};

use super::{Detr, QUERY_EMBEDDING};
use crate::models::interface::OutChannelsFn;
use crate::models::set_prediction::{
    ClassCriterion, MaskBranch, RoiMaskBranch, SetPredictor, SetPredictorConfig, StagingConfig, TransformerConfig,
};
use crate::models::transformer::AttentionBlock;
use crate::models::{Architecture, BackboneConfig, DetectionModel, ModelConfig, WeightKeys};

pub(super) static WEIGHT_KEYS: WeightKeys =
    WeightKeys { key_map: include_str!("key_map.txt"), selection_layers: &[], count_classes: count_file_classes };

fn count_file_classes(get_out_channels: &OutChannelsFn) -> Option<usize> {
    get_out_channels(QUERY_EMBEDDING)?;
    get_out_channels("class_embed")?.checked_sub(1)
}

settings! {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    pub struct DetrConfig {
        /// The number of encoder layers.
        #[setting(range = 0..=24)]
        #[serde(rename = "encoder_layers")]
        pub encoder_layer_count: usize = 6,
        #[serde(flatten)]
        pub transformer: TransformerConfig = TransformerConfig::default(),
        #[serde(flatten)]
        pub staging: StagingConfig = StagingConfig::default(),
    }
}

impl DetrConfig {
    pub(super) fn build_attention(&self, params: &mut Params, name: &str) -> checkrail_engine::Result<AttentionBlock> {
        AttentionBlock::new(params, name, self.transformer.hidden_dim, self.transformer.head_count)
    }
}

impl ModelConfig for DetrConfig {
    fn check(&self, backbone_config: &BackboneConfig) -> Result<()> {
        let BackboneConfig { spec, last_stage, dilate_stage4, .. } = *backbone_config;
        let TransformerConfig { hidden_dim, head_count, .. } = self.transformer;
        ensure_setting(
            spec.resnet.is_some(),
            "backbone",
            format!("must be a ResNet or mini for DETR, got {}", spec.name),
        )?;
        ensure_setting(last_stage == 5, "deepest_stage", format!("must be 5 for DETR, got {last_stage}"))?;
        ensure_setting(!dilate_stage4, "dilate", "must be false for DETR")?;
        // A position embedding has a sine and a cosine for each frequency of the row and of the column.
        ensure_setting(
            hidden_dim.is_multiple_of(4) && hidden_dim.is_multiple_of(head_count),
            "hidden_dim",
            format!("must be a multiple of 4 and of `attention_heads`={head_count}, got {hidden_dim}"),
        )
    }

    fn build_model(
        &self,
        params: &mut Params,
        architecture: &Architecture,
        output_labels: &[String],
    ) -> checkrail_engine::Result<Box<dyn DetectionModel>> {
        let network = Detr::new(params, self, &architecture.backbone_config)?;
        let config = SetPredictorConfig {
            class_criterion: ClassCriterion::Softmax,
            class_cost: 1.0,
            hidden_dim: self.transformer.hidden_dim,
            group_count: 1,
        };
        let model = SetPredictor::new(params, network, config, output_labels)?;
        let branch = RoiMaskBranch::new(params, architecture, config.hidden_dim, output_labels)?;
        Ok(Box::new(model.with_mask_branch(branch.map(MaskBranch::Roi))))
    }

    fn get_weight_keys(&self) -> &'static WeightKeys {
        &WEIGHT_KEYS
    }

    fn format_summary(&self) -> String {
        format!(
            "{}+{} transformer layers, {} queries",
            self.encoder_layer_count, self.transformer.decoder_layer_count, self.transformer.query_count
        )
    }

    fn get_profile_side(&self) -> usize {
        256
    }

    fn has_background_class(&self) -> bool {
        true
    }

    fn count_queries(&self) -> Option<usize> {
        Some(self.transformer.query_count)
    }

    fn get_staging(&self) -> Option<&StagingConfig> {
        Some(&self.staging)
    }

    fn supports_instance_masks(&self) -> bool {
        true
    }

    fn list_fixed_keys(&self) -> &'static [&'static str] {
        &[
            "box_factors",
            "box_beta",
            "loss_weights",
            "sigmoid",
            "focal",
            "dropout",
            "box_voting",
            "width_factor",
            "least_width",
        ]
    }
}
