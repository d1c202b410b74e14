//! The published settings of the single-shot models.

use checkrail_config::Overrides;
use checkrail_engine::Size;
use checkrail_findings::Result;

use super::config::WEIGHT_KEYS;
use super::{MiningScope, NeckKind, SsdConfig};
use crate::models::backbone::mobilenet_v1::MOBILENET_V1;
use crate::models::backbone::resnet::RESNET50;
use crate::models::registry::ModelSpec;
use crate::models::{Architecture, BackboneConfig, BoxConfig, FamilyConfig, Preset, Recipe};
use crate::transforms::AugmentConfig;
use crate::transforms::preprocess::{PreprocessConfig, Resize};

pub const SSD_MOBILENET_V1: ModelSpec = ModelSpec {
    name: "ssd-mobilenet-v1",
    backbone: MOBILENET_V1,
    build_preset: build_ssd_preset,
    recipe: Recipe {
        batch_size: 8,
        warmup_steps: 50,
        max_grad_norm: Some(10.0),
        ema_window_fraction: 0.0,
        adamw_learning_rate: 5e-4,
        backbone_lr_multiplier: 0.3,
        adamw_weight_decay: 0.05,
        default_epochs: 100,
        min_sample_count: 20_000,
        min_epochs: 60,
    },
    weight_keys: &WEIGHT_KEYS,
    pretrained: None,
    signature_layer: Some("neck.extra.0.conv1"),
    is_refittable: false,
};

pub const BLITZNET300: ModelSpec = ModelSpec {
    name: "blitznet300",
    backbone: RESNET50,
    build_preset: |backbone_config, overrides| build_blitznet_preset(backbone_config, overrides, 300),
    recipe: Recipe {
        adamw_learning_rate: 4e-4,
        backbone_lr_multiplier: 0.1,
        default_epochs: 60,
        min_sample_count: 6000,
        ..SSD_MOBILENET_V1.recipe
    },
    signature_layer: Some("neck.up.6.conv1"),
    ..SSD_MOBILENET_V1
};

pub const BLITZNET512: ModelSpec = ModelSpec {
    name: "blitznet512",
    build_preset: |backbone_config, overrides| build_blitznet_preset(backbone_config, overrides, 512),
    signature_layer: Some("neck.up.7.conv1"),
    ..BLITZNET300
};

fn create_square_input(side: usize) -> PreprocessConfig {
    PreprocessConfig { imgsz: Resize::Exact(Size::square(side)), ..PreprocessConfig::default() }
}

fn build_ssd_preset(backbone_config: BackboneConfig, _: &Overrides) -> Result<Preset> {
    let box_config = BoxConfig {
        smooth_l1_beta: 1.0,
        sigmoid: true,
        box_nms_threshold: 0.6,
        score_threshold: 1e-8,
        ..BoxConfig::default()
    };
    let family = FamilyConfig::Ssd(SsdConfig::default());
    Ok(Preset {
        input: create_square_input(300),
        augment: AugmentConfig { crop_probability: 0.85, ..AugmentConfig::default() },
        architecture: Architecture {
            backbone_config: backbone_config.into_unfrozen(),
            box_config,
            family,
            ..Architecture::default()
        },
    })
}

fn build_blitznet_preset(backbone_config: BackboneConfig, overrides: &Overrides, input_side: usize) -> Result<Preset> {
    let stride4 = overrides.resolve(SsdConfig::default())?.stride4;
    let mut config = SsdConfig {
        neck: NeckKind::Blitznet,
        extra_stages: if input_side == 300 { 3 } else { 4 },
        stride4,
        segment: true,
        reduce_boxes_in_lowest_layer: false,
        predictor_kernel: 3,
        mining: MiningScope::Batch,
        max_hard_examples: None,
        ..SsdConfig::default()
    };
    // From level 1 on, the scales grow linearly and reach 0.95 at the last level. A finer level 0 starts with
    // smaller anchors.
    let [first_scale, second_scale] =
        [[0.1, 0.2], [0.04, 0.1], [0.02, 0.08]][usize::from(input_side > 300) + usize::from(stride4)];
    let level_count = config.count_levels();
    let scales =
        (0..level_count).map(|index| second_scale + index as f32 * (0.95 - second_scale) / (level_count - 2) as f32);
    config.anchor_scales = [first_scale].into_iter().chain(scales).collect();
    let box_config = BoxConfig {
        smooth_l1_beta: 1.0,
        max_detections: 200,
        max_detections_per_class: Some(50),
        box_nms_threshold: 0.45,
        score_threshold: 0.01,
        ..BoxConfig::default()
    };
    let augment = AugmentConfig {
        color_jitter: 0.3,
        hue: 0.07,
        zoom_out_probability: 0.5,
        crop_probability: 1.0,
        crop_area: [0.3, 1.0],
        crop_min_object_covered: vec![0.0, 0.1, 0.3, 0.5, 0.7, 0.9],
        ..AugmentConfig::default()
    };
    let family = FamilyConfig::Ssd(config);
    Ok(Preset {
        input: create_square_input(input_side),
        augment,
        architecture: Architecture {
            backbone_config: backbone_config.into_unfrozen(),
            box_config,
            family,
            ..Architecture::default()
        },
    })
}
