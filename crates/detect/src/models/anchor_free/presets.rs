//! The settings of `lite`. The plan fits its input size and its levels to the data.

use checkrail_config::Overrides;
use checkrail_findings::Result;

use super::AnchorFreeConfig;
use super::config::WEIGHT_KEYS;
use crate::models::backbone::mobilenet_v3::MOBILENET_V3;
use crate::models::registry::ModelSpec;
use crate::models::{Architecture, BackboneConfig, BoxConfig, FamilyConfig, MaskConfig, Preset, Recipe};
use crate::transforms::AugmentConfig;

pub const LITE: ModelSpec = ModelSpec {
    name: "lite",
    backbone: MOBILENET_V3,
    build_preset,
    recipe: Recipe {
        batch_size: 2,
        warmup_steps: 50,
        max_grad_norm: Some(10.0),
        ema_window_fraction: 0.1,
        adamw_learning_rate: 5e-4,
        backbone_lr_multiplier: 1.0,
        adamw_weight_decay: 0.05,
        default_epochs: 100,
        min_sample_count: 15_000,
        min_epochs: 30,
    },
    weight_keys: &WEIGHT_KEYS,
    pretrained: None,
    signature_layer: None,
    is_refittable: false,
};

fn build_preset(backbone_config: BackboneConfig, _: &Overrides) -> Result<Preset> {
    let box_config = BoxConfig {
        bbox_reg_weights: [4.0, 1.0],
        loss_weights: [1.0, 2.0],
        sigmoid: true,
        voting_iou_threshold: Some(0.5),
        score_threshold: 0.01,
        ..BoxConfig::default()
    };
    let family = FamilyConfig::AnchorFree(AnchorFreeConfig::default());
    Ok(Preset {
        augment: AugmentConfig { scale_jitter: 1.3, color_jitter: 0.2, ..AugmentConfig::default() },
        architecture: Architecture { backbone_config, box_config, mask_config: MaskConfig::LIGHT, family },
        ..Preset::default()
    })
}
