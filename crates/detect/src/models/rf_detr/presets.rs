//! The published sizes of RF-DETR, and the recipe of the `rfdetr` package.

use std::f64::consts::FRAC_1_SQRT_2;

use checkrail_engine::Size;

use super::RfDetrConfig;
use super::config::WEIGHT_KEYS;
use super::param_groups::COMPONENT_DECAY;
use crate::models::backbone::vit::{DINOV2_POSITION_GRID_SIDE, DINOV2_SMALL};
use crate::models::registry::ModelSpec;
use crate::models::set_prediction::TransformerConfig;
use crate::models::{Architecture, BackboneConfig, BoxConfig, FamilyConfig, MaskConfig, Preset, Recipe};
use crate::transforms::AugmentConfig;
use crate::transforms::preprocess::{PreprocessConfig, Resize};

/// The number of blocks of the ViT for which the published `tapped_blocks` are given.
const PUBLISHED_VIT_DEPTH: usize = 12;
/// The package trains at sizes of up to this many windows of patches above and below the input size.
const SCALE_JITTER_STEPS: usize = 5;
const SEGMENTATION_PATCH_SIZE: usize = 12;

pub const RF_DETR_NANO: ModelSpec = ModelSpec {
    name: "rf-detr-nano",
    backbone: DINOV2_SMALL,
    build_preset: |backbone_config, _| Ok(create_patch16_preset(backbone_config, 384, 2)),
    recipe: Recipe {
        batch_size: 4,
        warmup_steps: 0,
        max_grad_norm: Some(0.1),
        ema_window_fraction: 0.1,
        // 1e-4 at the batch size of 4.
        adamw_learning_rate: 1e-4 * FRAC_1_SQRT_2,
        adamw_weight_decay: 1e-4,
        // The package's `lr_encoder` is 1.5 times its `lr`.
        backbone_lr_multiplier: 1.5 * COMPONENT_DECAY * COMPONENT_DECAY,
        default_epochs: 100,
        min_sample_count: 3000,
        min_epochs: 12,
    },
    weight_keys: &WEIGHT_KEYS,
    pretrained: Some("Roboflow/rf-detr-nano"),
    signature_layer: None,
    is_refittable: false,
};

pub const RF_DETR_SMALL: ModelSpec = ModelSpec {
    name: "rf-detr-small",
    build_preset: |backbone_config, _| Ok(create_patch16_preset(backbone_config, 512, 3)),
    pretrained: Some("Roboflow/rf-detr-small"),
    ..RF_DETR_NANO
};

pub const RF_DETR_MEDIUM: ModelSpec = ModelSpec {
    name: "rf-detr-medium",
    build_preset: |backbone_config, _| Ok(create_patch16_preset(backbone_config, 576, 4)),
    pretrained: Some("Roboflow/rf-detr-medium"),
    ..RF_DETR_NANO
};

pub const RF_DETR_BASE: ModelSpec = ModelSpec {
    name: "rf-detr-base",
    build_preset: |backbone_config, _| Ok(create_base_preset(backbone_config)),
    pretrained: Some("Roboflow/rf-detr-base"),
    ..RF_DETR_NANO
};

pub const RF_DETR_SEG_NANO: ModelSpec = ModelSpec {
    name: "rf-detr-seg-nano",
    build_preset: |backbone_config, _| {
        Ok(SegmentationSize { input_side: 312, windows_per_side: 1, decoder_layer_count: 4, query_count: 100 }
            .create_preset(backbone_config))
    },
    pretrained: Some("Roboflow/rf-detr-seg-nano"),
    ..RF_DETR_NANO
};

pub const RF_DETR_SEG_SMALL: ModelSpec = ModelSpec {
    name: "rf-detr-seg-small",
    build_preset: |backbone_config, _| {
        Ok(SegmentationSize { input_side: 384, windows_per_side: 2, decoder_layer_count: 4, query_count: 100 }
            .create_preset(backbone_config))
    },
    pretrained: Some("Roboflow/rf-detr-seg-small"),
    ..RF_DETR_NANO
};

pub const RF_DETR_SEG_MEDIUM: ModelSpec = ModelSpec {
    name: "rf-detr-seg-medium",
    build_preset: |backbone_config, _| {
        Ok(SegmentationSize { input_side: 432, windows_per_side: 2, decoder_layer_count: 5, query_count: 200 }
            .create_preset(backbone_config))
    },
    pretrained: Some("Roboflow/rf-detr-seg-medium"),
    ..RF_DETR_NANO
};

pub const RF_DETR_SEG_LARGE: ModelSpec = ModelSpec {
    name: "rf-detr-seg-large",
    build_preset: |backbone_config, _| {
        Ok(SegmentationSize { input_side: 504, windows_per_side: 2, decoder_layer_count: 5, query_count: 200 }
            .create_preset(backbone_config))
    },
    pretrained: Some("Roboflow/rf-detr-seg-large"),
    ..RF_DETR_NANO
};

/// What the sizes of RF-DETR-Seg differ in.
struct SegmentationSize {
    input_side: usize,
    windows_per_side: usize,
    decoder_layer_count: usize,
    query_count: usize,
}

impl SegmentationSize {
    fn create_preset(self, backbone_config: BackboneConfig) -> Preset {
        let Self { input_side, windows_per_side, decoder_layer_count, query_count } = self;
        let config = RfDetrConfig {
            patch_size: SEGMENTATION_PATCH_SIZE,
            windows_per_side,
            position_grid_side: input_side / SEGMENTATION_PATCH_SIZE,
            transformer: TransformerConfig { decoder_layer_count, query_count, ..RfDetrConfig::default().transformer },
            ..RfDetrConfig::default()
        };
        let mut preset = create_preset(backbone_config, input_side, config);
        preset.architecture.mask_config.instance_masks = true;
        preset
    }
}

/// The sizes with 16-pixel patches learn one position for each patch of their input.
fn create_patch16_preset(backbone_config: BackboneConfig, input_side: usize, decoder_layer_count: usize) -> Preset {
    let defaults = RfDetrConfig::default();
    let transformer = TransformerConfig { decoder_layer_count, ..defaults.transformer };
    let config = RfDetrConfig { position_grid_side: input_side / defaults.patch_size, transformer, ..defaults };
    create_preset(backbone_config, input_side, config)
}

fn create_base_preset(backbone_config: BackboneConfig) -> Preset {
    let config = RfDetrConfig {
        patch_size: 14,
        windows_per_side: 4,
        position_grid_side: DINOV2_POSITION_GRID_SIDE,
        tapped_blocks: vec![2, 5, 8, 11],
        transformer: TransformerConfig { decoder_layer_count: 3, ..RfDetrConfig::default().transformer },
        ..RfDetrConfig::default()
    };
    create_preset(backbone_config, 560, config)
}

fn create_preset(backbone_config: BackboneConfig, input_side: usize, mut config: RfDetrConfig) -> Preset {
    let depth = backbone_config.spec.vit.map_or(PUBLISHED_VIT_DEPTH, |vit| vit.depth);
    config.tapped_blocks.iter_mut().for_each(|block| *block = (*block * depth).div_ceil(PUBLISHED_VIT_DEPTH));
    let max_train_side = input_side + SCALE_JITTER_STEPS * config.compute_size_divisibility();
    // Half of the package's samples are square crops, with at least 64% of the image's shorter side.
    let augment = AugmentConfig {
        scale_jitter: (100 * max_train_side / input_side) as f32 / 100.0,
        crop_probability: 0.5,
        crop_area: [0.3, 1.0],
        crop_aspect: [1.0, 1.0],
        crop_min_object_covered: vec![0.0],
        ..AugmentConfig::default()
    };
    let architecture = Architecture {
        backbone_config: BackboneConfig { frozen_stages: 0, ..backbone_config },
        box_config: BoxConfig {
            max_detections: config.transformer.query_count,
            score_threshold: 0.0,
            ..BoxConfig::default()
        },
        mask_config: MaskConfig::LIGHT,
        family: FamilyConfig::RfDetr(config),
    };
    let input = PreprocessConfig { imgsz: Resize::Exact(Size::square(input_side)), ..PreprocessConfig::default() };
    Preset { input, augment, architecture }
}
