//! The settings of Faster R-CNN. The defaults are torchvision's.

use checkrail_config::{ensure_setting, settings};
use checkrail_engine::{ConvGeometry, ParamGroup, Params, Size};
use checkrail_findings::Result;
use serde::{Deserialize, Serialize};

use super::{FasterRcnn, RcnnVariant, simple_pyramid};
use crate::models::{
    Anchors, Architecture, BackboneConfig, BackboneSpec, DetectionModel, InputPadding, ModelConfig, RoiCounts,
    WeightKeys,
};

pub(super) static WEIGHT_KEYS: WeightKeys = WeightKeys {
    key_map: include_str!("key_map.txt"),
    selection_layers: &["rpn.head.cls_logits", "rpn.head.bbox_pred"],
    count_classes: |get_out_channels| get_out_channels("roi_heads.box_predictor.cls_score")?.checked_sub(1),
};

settings! {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    pub struct FasterRcnnConfig {
        /// The implementation of Faster R-CNN that the model reproduces.
        #[serde(rename = "like")]
        pub variant: RcnnVariant = RcnnVariant::Torchvision,
        /// `[min_level, max_level]`. Levels above the backbone's last stage are used by the RPN only.
        #[setting(range = 2..=7)]
        #[serde(rename = "levels")]
        pub fpn_levels: [usize; 2] = [2, 6],
        /// The channels of each FPN level.
        #[setting(range = 1..=2048)]
        #[serde(rename = "pyramid_width")]
        pub fpn_channels: usize = 256,
        /// The RPN's hidden channels; by default those of the FPN.
        #[setting(range = 1..=4096, nullable)]
        #[serde(rename = "rpn_width")]
        pub rpn_channels: Option<usize> = None,
        /// The kernel size of the RPN's hidden convolution.
        #[setting(one_of = [1, 3, 5, 7])]
        pub rpn_kernel: usize = 3,
        /// The dilation of the RPN's hidden convolution.
        #[setting(range = 1..=8)]
        pub rpn_dilation: usize = 1,
        /// The weights of the RPN's losses, as `[objectness, box regression]`.
        #[setting(range = 0.0..=1000.0)]
        #[serde(rename = "rpn_weights")]
        pub rpn_loss_weights: [f32; 2] = [1.0; 2],
        /// For each level, the square roots of its anchors' areas.
        #[setting(range = 1.0..=1e5)]
        pub anchor_sizes: Vec<Vec<f32>> = [32.0, 64.0, 128.0, 256.0, 512.0].map(|size| vec![size]).into(),
        /// The aspect ratios of the anchors, as height over width.
        #[setting(range = 1e-3..=1e3)]
        pub anchor_ratios: Vec<f32> = vec![0.5, 1.0, 2.0],
        /// The x and y coordinate of the center of the anchors at location (0, 0).
        #[setting(range = -64.0..=64.0)]
        pub anchor_offset: f32 = 0.0,
        /// The maximum number of anchors sampled from an image.
        #[setting(range = 1..=100_000)]
        #[serde(rename = "anchor_samples")]
        pub rpn_batch_size_per_image: usize = 256,
        /// The maximum fraction of the sampled anchors that is positive.
        #[setting(range = 0.001..=1.0)]
        #[serde(rename = "anchor_share")]
        pub rpn_positive_fraction: f32 = 0.5,
        /// An anchor is negative below the first IoU, and positive from the second on.
        #[setting(range = 0.001..=1.0)]
        #[serde(rename = "anchor_ious")]
        pub anchor_iou_thresholds: [f32; 2] = [0.3, 0.7],
        /// Each target is also matched to up to this many of its best anchors, however low their IoU.
        #[setting(range = 0..=100)]
        #[serde(rename = "anchors_per_object")]
        pub anchor_top_k: usize = 0,
        /// The fraction of the negative anchors that is sampled from those with the highest objectness.
        #[setting(range = 0.0..=1.0)]
        #[serde(rename = "hard_share")]
        pub rpn_hard_negative_fraction: f32 = 0.0,
        /// The maximum number of proposals per image in training.
        #[setting(range = 1..=100_000)]
        #[serde(rename = "train_proposals")]
        pub rpn_post_nms_top_n_train: usize = 2000,
        /// The maximum number of proposals per image in inference.
        #[setting(range = 1..=100_000)]
        #[serde(rename = "proposals")]
        pub rpn_post_nms_top_n_test: usize = 1000,
        /// The IoU above which NMS suppresses a proposal.
        #[setting(range = 0.001..=1.0)]
        #[serde(rename = "proposal_nms")]
        pub rpn_nms_threshold: f32 = 0.7,
        /// Each ground-truth box is appended to the proposals with this many jittered copies.
        #[setting(range = 0..=100)]
        #[serde(rename = "shaken_boxes")]
        pub gt_jitter_count: usize = 0,
        /// The maximum number of RoIs sampled from an image.
        #[setting(range = 1..=100_000)]
        #[serde(rename = "regions")]
        pub box_batch_size_per_image: usize = 512,
        /// The maximum fraction of the sampled RoIs that is positive.
        #[setting(range = 0.001..=1.0)]
        #[serde(rename = "object_share")]
        pub box_positive_fraction: f32 = 0.25,
        /// An RoI is positive from this IoU on, and negative at any lower IoU, including 0.
        #[setting(range = 0.001..=1.0)]
        #[serde(rename = "region_iou")]
        pub box_fg_iou_threshold: f32 = 0.5,
        /// RoIs from this size to twice this size are extracted from level 4.
        #[setting(range = 1.0..=1e5)]
        #[serde(rename = "level4_size")]
        pub canonical_box_size: f32 = 224.0,
        /// The side of the features that are extracted for each RoI.
        #[setting(range = 1..=28)]
        #[serde(rename = "crop_size")]
        pub roi_output_size: usize = 7,
        /// `[kernel, stride]` of a max pool over the RoI features.
        #[setting(range = 1..=28)]
        #[serde(rename = "crop_pool")]
        pub roi_max_pool: [usize; 2] = [1, 1],
        /// The width of the box head's fully connected layers.
        #[setting(range = 1..=8192)]
        #[serde(rename = "head_width")]
        pub box_head_dim: usize = 1024,
        /// In inference the box head first moves each proposal, and then runs again on the result.
        pub refine_proposals: bool = false,
    }
}

impl FasterRcnnConfig {
    pub fn has_fpn(&self) -> bool {
        self.variant == RcnnVariant::Torchvision
    }

    /// Returns the variant, unless the model has an FPN.
    pub fn get_c4_variant(&self) -> Option<RcnnVariant> {
        (!self.has_fpn()).then_some(self.variant)
    }

    /// Returns the finest level, which is also the first backbone stage whose output is used.
    pub(super) fn get_min_level(&self) -> usize {
        self.fpn_levels[0]
    }

    pub(super) fn count_anchors_per_location(&self) -> usize {
        self.anchor_sizes.first().map_or(0, Vec::len) * self.anchor_ratios.len()
    }

    /// Returns the number of anchors per level that enter NMS in inference.
    pub(super) fn get_pre_nms_top_n_test(&self) -> usize {
        self.variant.get_constants().pre_nms_top_n_test.max(self.rpn_post_nms_top_n_test)
    }

    pub(super) fn get_roi_pool_geometry(&self) -> ConvGeometry {
        let [kernel, stride] = self.roi_max_pool;
        ConvGeometry::square(kernel, stride).without_padding()
    }

    /// Lists the stride of each level, finest first.
    pub(super) fn list_strides(&self, backbone_config: &BackboneConfig) -> impl Iterator<Item = usize> {
        let [min_level, max_level] = self.fpn_levels;
        let removed_stride_count = usize::from(backbone_config.dilate_stage4);
        (min_level..=max_level).map(move |level| 1 << (level - removed_stride_count))
    }

    /// Returns the anchors for feature maps of `level_sizes`, on a padded input of `input_size`.
    pub(super) fn generate_level_anchors(
        &self,
        backbone_config: &BackboneConfig,
        input_size: Size,
        level_sizes: impl Iterator<Item = Size>,
    ) -> Anchors {
        let mut anchors = Anchors::default();
        for ((size, scales), stride) in level_sizes.zip(&self.anchor_sizes).zip(self.list_strides(backbone_config)) {
            // torchvision derives the stride from the sizes, which differs from 2^level on a subsampled level.
            let stride = if self.has_fpn() {
                [input_size.width / size.width, input_size.height / size.height]
            } else {
                [stride; 2]
            };
            let anchor_sizes = self.variant.compute_anchor_sizes(scales, &self.anchor_ratios);
            anchors.add_level(size, stride.map(|stride| stride as f32), [self.anchor_offset; 2], &anchor_sizes);
        }
        anchors
    }
}

impl ModelConfig for FasterRcnnConfig {
    fn check(&self, backbone_config: &BackboneConfig) -> Result<()> {
        let levels @ [min_level, max_level] = self.fpn_levels;
        let last_stage = backbone_config.last_stage;
        ensure_setting(
            min_level <= last_stage.min(max_level),
            "levels",
            format!("must be ascending and start at or below `deepest_stage`={last_stage}, got {levels:?}"),
        )?;
        if self.has_fpn() {
            ensure_setting(!backbone_config.dilate_stage4, "dilate", "must be false for a model with an FPN")?;
        } else {
            let BackboneSpec { name, vit, .. } = backbone_config.spec;
            ensure_setting(vit.is_none(), "backbone", format!("must be convolutional for a C4 model, got {name}"))?;
            ensure_setting(levels == [4, 4], "levels", format!("must be [4, 4] for a C4 model, got {levels:?}"))?;
            ensure_setting(last_stage == 4, "deepest_stage", format!("must be 4 for a C4 model, got {last_stage}"))?;
        }
        let level_count = max_level - min_level + 1;
        let lengths: Vec<usize> = self.anchor_sizes.iter().map(Vec::len).collect();
        ensure_setting(
            lengths.len() == level_count && lengths.iter().all(|&length| length == lengths[0]),
            "anchor_sizes",
            format!("must be {level_count} lists of equal length, one per level, got lists of lengths {lengths:?}"),
        )?;
        let anchor_count = self.count_anchors_per_location();
        ensure_setting(
            (1..=100).contains(&anchor_count),
            "anchor_ratios",
            format!("must give 1..=100 anchors per location with `anchor_sizes`, got {anchor_count}"),
        )?;
        ensure_setting(
            self.roi_max_pool.iter().all(|&value| value <= self.roi_output_size),
            "crop_pool",
            format!("must not exceed `crop_size`={}, got {:?}", self.roi_output_size, self.roi_max_pool),
        )
    }

    fn build_model(
        &self,
        params: &mut Params,
        architecture: &Architecture,
        output_labels: &[String],
    ) -> checkrail_engine::Result<Box<dyn DetectionModel>> {
        Ok(Box::new(FasterRcnn::new(params, self, architecture, output_labels)?))
    }

    fn get_weight_keys(&self) -> &'static WeightKeys {
        &WEIGHT_KEYS
    }

    fn format_summary(&self) -> String {
        let [min_level, max_level] = self.fpn_levels;
        if self.has_fpn() { format!("levels {min_level} to {max_level}") } else { format!("like {}", self.variant) }
    }

    fn get_profile_side(&self) -> usize {
        64
    }

    fn get_input_padding(&self, backbone_config: &BackboneConfig) -> InputPadding {
        let patch_level = backbone_config.spec.vit.map_or(0, |_| simple_pyramid::PATCH_LEVEL);
        let size_divisibility = 1 << backbone_config.last_stage.max(patch_level);
        let fpn_padding = InputPadding { size_divisibility, min_side: 1 };
        if self.has_fpn() { fpn_padding } else { InputPadding::DEFAULT }
    }

    fn has_background_class(&self) -> bool {
        true
    }

    fn supports_instance_masks(&self) -> bool {
        self.has_fpn()
    }

    fn generate_anchors(&self, backbone_config: &BackboneConfig, input_size: Size) -> Option<Anchors> {
        let level_sizes = self.list_strides(backbone_config).map(|stride| input_size.map(|side| side.div_ceil(stride)));
        Some(self.generate_level_anchors(backbone_config, input_size, level_sizes))
    }

    fn get_roi_counts(&self) -> Option<RoiCounts> {
        Some(RoiCounts { train: self.box_batch_size_per_image, inference: self.rpn_post_nms_top_n_test })
    }

    fn list_param_groups(&self, params: &Params, _weight_decay: f32) -> Vec<ParamGroup> {
        simple_pyramid::list_param_groups(params)
    }

    fn list_fixed_keys(&self) -> &'static [&'static str] {
        if self.has_fpn() { &["like"] } else { &[] }
    }
}
