//! The published settings of the Faster R-CNN models.

use checkrail_config::{Overrides, bad_setting};
use checkrail_findings::Result;

use super::config::WEIGHT_KEYS;
use super::{FasterRcnnConfig, RcnnVariant};
use crate::models::backbone::resnet::RESNET50;
use crate::models::registry::ModelSpec;
use crate::models::{Architecture, BackboneConfig, BoxConfig, FamilyConfig, Preset, Recipe};
use crate::transforms::preprocess::{PreprocessConfig, Resize};

/// The fields that the FPN models share.
pub const FPN: ModelSpec = ModelSpec {
    name: "frcnn-r50-fpn",
    backbone: RESNET50,
    build_preset: build_fpn_preset,
    recipe: Recipe {
        batch_size: 2,
        warmup_steps: 100,
        max_grad_norm: None,
        ema_window_fraction: 0.0,
        adamw_learning_rate: 1e-4,
        backbone_lr_multiplier: 1.0,
        adamw_weight_decay: 0.05,
        default_epochs: 12,
        min_sample_count: 1000,
        min_epochs: 12,
    },
    weight_keys: &WEIGHT_KEYS,
    pretrained: None,
    signature_layer: None,
    is_refittable: true,
};

/// The fields that the C4 models share.
pub const C4: ModelSpec = ModelSpec {
    name: "frcnn-r50-c4",
    build_preset: build_c4_preset,
    recipe: Recipe {
        batch_size: 1,
        warmup_steps: 50,
        max_grad_norm: Some(10.0),
        adamw_learning_rate: 5e-4,
        backbone_lr_multiplier: 0.1,
        ..FPN.recipe
    },
    is_refittable: false,
    ..FPN
};

fn build_fpn_preset(backbone_config: BackboneConfig, _: &Overrides) -> Result<Preset> {
    Ok(Preset { architecture: Architecture { backbone_config, ..Architecture::default() }, ..Preset::default() })
}

fn build_c4_preset(backbone_config: BackboneConfig, overrides: &Overrides) -> Result<Preset> {
    let default_variant = FasterRcnnConfig { variant: RcnnVariant::OdApi, ..FasterRcnnConfig::default() };
    let variant = overrides.resolve(default_variant)?.variant;
    let has_fc_head = backbone_config.spec.has_fc_head;
    let dropout = if has_fc_head { 0.5 } else { 0.0 };
    let mut backbone_config = BackboneConfig { last_stage: 4, frozen_stages: 0, ..backbone_config };
    let mut box_config = BoxConfig { smooth_l1_beta: 1.0, dropout, ..BoxConfig::default() };
    let mut config = FasterRcnnConfig {
        variant,
        fpn_levels: [4, 4],
        rpn_channels: Some(512),
        anchor_sizes: vec![vec![128.0, 256.0, 512.0]],
        anchor_offset: 8.0,
        rpn_post_nms_top_n_train: 300,
        rpn_post_nms_top_n_test: 300,
        roi_output_size: 14,
        roi_max_pool: [2, 2],
        box_head_dim: 4096,
        ..FasterRcnnConfig::default()
    };
    let max_long_side = match variant {
        RcnnVariant::Torchvision => {
            let problem = format!("must be keras-frcnn, tf-faster-rcnn or od-api for this model, got {variant}");
            return Err(bad_setting("like", problem));
        }
        RcnnVariant::OdApi => {
            box_config.loss_weights = [1.0, 2.0];
            box_config.box_nms_threshold = 0.6;
            box_config.max_detections = 300;
            box_config.max_detections_per_class = Some(100);
            box_config.score_threshold = 0.0;
            config.anchor_sizes = vec![vec![64.0, 128.0, 256.0, 512.0]];
            config.anchor_ratios = vec![2.0, 1.0, 0.5];
            config.anchor_offset = 0.0;
            config.rpn_loss_weights = [1.0, 2.0];
            config.box_batch_size_per_image = 64;
            1024
        }
        RcnnVariant::TfFasterRcnn => {
            backbone_config.frozen_stages = if has_fc_head { 1 } else { 2 };
            box_config.box_nms_threshold = 0.3;
            box_config.score_threshold = 0.0;
            config.rpn_post_nms_top_n_train = 2000;
            config.box_batch_size_per_image = 256;
            if !has_fc_head {
                config.roi_output_size = 7;
                config.roi_max_pool = [1, 1];
            }
            1000
        }
        RcnnVariant::KerasFrcnn => {
            box_config.bbox_reg_weights = [8.0, 4.0];
            box_config.max_detections = 300;
            config.anchor_ratios = vec![1.0, 2.0, 0.5];
            config.box_batch_size_per_image = 32;
            config.box_positive_fraction = 0.5;
            config.roi_output_size = if has_fc_head { 7 } else { 14 };
            config.roi_max_pool = [1, 1];
            // keras-frcnn has no limit on the longer side. This one only bounds the memory for a very thin image.
            6000
        }
    };
    Ok(Preset {
        input: PreprocessConfig { imgsz: Resize::Between(600, max_long_side), ..PreprocessConfig::default() },
        architecture: Architecture {
            backbone_config,
            box_config,
            family: FamilyConfig::FasterRcnn(config),
            ..Architecture::default()
        },
        ..Preset::default()
    })
}
