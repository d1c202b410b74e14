//! The settings of RF-DETR. The defaults are those of its nano size.

use checkrail_config::{bad_setting, ensure_setting, settings};
use checkrail_engine::{ParamGroup, Params};
use checkrail_findings::Result;
use serde::{Deserialize, Serialize};

use super::query_selection::SCORER_PREFIX;
use super::{RfDetr, param_groups};
use crate::models::backbone::vit::VitOptions;
use crate::models::set_prediction::{
    ClassCriterion, MaskBranch, QueryMaskHead, SetPredictor, SetPredictorConfig, StagingConfig, TransformerConfig,
};
use crate::models::{Architecture, BackboneConfig, DetectionModel, InputPadding, ModelConfig, WeightKeys};

pub(super) static WEIGHT_KEYS: WeightKeys = WeightKeys {
    key_map: include_str!("key_map.txt"),
    selection_layers: &[SCORER_PREFIX],
    count_classes: |get_out_channels| get_out_channels(&format!("{SCORER_PREFIX}0")),
};

/// Bounds the work of the planner's profiling pass. The published models have 3,900.
const MAX_TRAINING_QUERY_COUNT: usize = 40_000;

settings! {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    pub struct RfDetrConfig {
        /// The side of the ViT's patches, in pixels.
        #[setting(range = 2..=64)]
        pub patch_size: usize = 16,
        /// The number of attention windows along each side of the image.
        #[setting(range = 1..=16)]
        #[serde(rename = "windows")]
        pub windows_per_side: usize = 2,
        /// The side of the ViT's grid of learned positions, which is resized to the grid of patches.
        #[setting(range = 1..=256)]
        #[serde(rename = "position_grid")]
        pub position_grid_side: usize = 24,
        /// The ViT's blocks, counted from 1, whose outputs the projector reads. The block after each attends globally.
        #[setting(range = 1..=64)]
        pub tapped_blocks: Vec<usize> = vec![3, 6, 9, 12],
        /// The number of independently matched groups of queries in training. Inference uses the first.
        #[setting(range = 1..=64)]
        #[serde(rename = "query_groups")]
        pub group_count: usize = 13,
        /// The weight of the class cost in matching. The weights of the L1 and the GIoU cost are 5 and 2.
        #[setting(range = 0.0..=1000.0)]
        pub class_cost: f32 = 2.0,
        /// The number of heads of each deformable attention layer.
        #[setting(range = 1..=64)]
        #[serde(rename = "cross_attention_heads")]
        pub cross_attention_head_count: usize = 16,
        /// The number of points that each head of deformable attention samples.
        #[setting(range = 1..=16)]
        #[serde(rename = "sampling_points")]
        pub sampling_point_count: usize = 2,
        #[serde(flatten)]
        pub transformer: TransformerConfig = TransformerConfig {
            query_count: 300,
            decoder_layer_count: 2,
            ..TransformerConfig::default()
        },
        #[serde(flatten)]
        pub staging: StagingConfig = StagingConfig::default(),
    }
}

impl RfDetrConfig {
    pub(super) fn to_vit_options(&self) -> VitOptions {
        VitOptions {
            patch_size: self.patch_size,
            position_grid_side: self.position_grid_side,
            windows_per_side: self.windows_per_side,
            // The published models read one list as block numbers from 1 for the outputs, and as indices from 0 here.
            global_blocks: self.tapped_blocks.clone(),
            tapped_blocks: self.tapped_blocks.clone(),
        }
    }

    pub(super) fn to_predictor_config(&self) -> SetPredictorConfig {
        let Self { transformer: TransformerConfig { hidden_dim, .. }, group_count, class_cost, .. } = *self;
        SetPredictorConfig { class_criterion: ClassCriterion::IouAware, class_cost, hidden_dim, group_count }
    }

    /// Every window has a whole number of patches.
    pub(super) fn compute_size_divisibility(&self) -> usize {
        self.patch_size * self.windows_per_side
    }
}

impl ModelConfig for RfDetrConfig {
    fn check(&self, backbone_config: &BackboneConfig) -> Result<()> {
        let BackboneConfig { spec, last_stage, .. } = *backbone_config;
        let TransformerConfig { hidden_dim, head_count, .. } = self.transformer;
        let Self { cross_attention_head_count, ref tapped_blocks, .. } = *self;
        let Some(vit) = spec.vit else {
            return Err(bad_setting(
                "backbone",
                format!("must be dinov2-small or vit-mini for RF-DETR, got {}", spec.name),
            ));
        };
        ensure_setting(last_stage == 5, "deepest_stage", format!("must be 5 for RF-DETR, got {last_stage}"))?;
        ensure_setting(
            tapped_blocks.is_sorted_by(|earlier, later| earlier < later)
                && tapped_blocks.last().is_some_and(|&block| block <= vit.depth),
            "tapped_blocks",
            format!("must be ascending block numbers in 1..={} for {}, got {tapped_blocks:?}", vit.depth, spec.name),
        )?;
        let training_query_count = self.group_count * self.transformer.query_count;
        ensure_setting(
            training_query_count <= MAX_TRAINING_QUERY_COUNT,
            "query_groups",
            format!("times `queries` must be at most {MAX_TRAINING_QUERY_COUNT}, got {training_query_count}"),
        )?;
        // The sine embedding of each box coordinate has `hidden_dim / 2` channels, in pairs of a sine and a cosine.
        ensure_setting(
            [4, head_count, cross_attention_head_count].into_iter().all(|divisor| hidden_dim.is_multiple_of(divisor)),
            "hidden_dim",
            format!(
                "must be a multiple of 4, of `attention_heads`={head_count} and of \
                 `cross_attention_heads`={cross_attention_head_count}, got {hidden_dim}"
            ),
        )
    }

    fn build_model(
        &self,
        params: &mut Params,
        architecture: &Architecture,
        output_labels: &[String],
    ) -> checkrail_engine::Result<Box<dyn DetectionModel>> {
        let network = RfDetr::new(params, self, &architecture.backbone_config, output_labels)?;
        let model = SetPredictor::new(params, network, self.to_predictor_config(), output_labels)?;
        let TransformerConfig { hidden_dim, decoder_layer_count, .. } = self.transformer;
        let head =
            architecture.predicts_instance_masks().then(|| QueryMaskHead::new(params, hidden_dim, decoder_layer_count));
        Ok(Box::new(model.with_mask_branch(head.transpose()?.map(MaskBranch::Query))))
    }

    fn get_weight_keys(&self) -> &'static WeightKeys {
        &WEIGHT_KEYS
    }

    fn format_summary(&self) -> String {
        let Self { patch_size, transformer: TransformerConfig { decoder_layer_count, query_count, .. }, .. } = self;
        format!("{patch_size}-pixel patches, {decoder_layer_count} decoder layers, {query_count} queries")
    }

    fn get_profile_side(&self) -> usize {
        (16 * self.patch_size).next_multiple_of(self.compute_size_divisibility())
    }

    fn get_input_padding(&self, _: &BackboneConfig) -> InputPadding {
        InputPadding { size_divisibility: self.compute_size_divisibility(), min_side: 1 }
    }

    fn requires_fixed_export_size(&self) -> bool {
        true
    }

    fn count_queries(&self) -> Option<usize> {
        Some(self.transformer.query_count)
    }

    fn get_staging(&self) -> Option<&StagingConfig> {
        Some(&self.staging)
    }

    fn list_param_groups(&self, params: &Params, weight_decay: f32) -> Vec<ParamGroup> {
        param_groups::list_param_groups(self, params, weight_decay)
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
            "train_norms",
            "width_factor",
            "least_width",
            "strides",
            "padding",
            "norm_epsilon",
            "mask_channels",
            "mask_convs",
            "mask_roi_size",
            "mask_level4_size",
            "mask_rois",
            "mask_per_class",
            "mask_aligned",
            "mask_loss_weight",
        ]
    }
}
