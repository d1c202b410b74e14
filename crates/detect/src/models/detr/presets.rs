//! The published settings of DETR.

use checkrail_config::Overrides;
use checkrail_findings::Result;

use super::DetrConfig;
use super::config::WEIGHT_KEYS;
use crate::models::backbone::resnet::RESNET50;
use crate::models::registry::ModelSpec;
use crate::models::{Architecture, BackboneConfig, BoxConfig, FamilyConfig, MaskConfig, Preset, Recipe};
use crate::transforms::AugmentConfig;
use crate::transforms::preprocess::{PreprocessConfig, SizeRounding};

pub const DETR_R50: ModelSpec = ModelSpec {
    name: "detr-r50",
    backbone: RESNET50,
    build_preset,
    recipe: Recipe {
        batch_size: 4,
        warmup_steps: 50,
        max_grad_norm: Some(0.1),
        ema_window_fraction: 0.1,
        adamw_learning_rate: 7e-5,
        adamw_weight_decay: 1e-4,
        backbone_lr_multiplier: 0.1,
        default_epochs: 30,
        min_sample_count: 3000,
        min_epochs: 12,
    },
    weight_keys: &WEIGHT_KEYS,
    pretrained: Some("facebook/detr-resnet-50"),
    signature_layer: None,
    is_refittable: false,
};

fn build_preset(backbone_config: BackboneConfig, _: &Overrides) -> Result<Preset> {
    let box_config = BoxConfig { score_threshold: 0.0, ..BoxConfig::default() };
    Ok(Preset {
        input: PreprocessConfig { imgsz_floor: SizeRounding::FloorLongerSide, ..PreprocessConfig::default() },
        architecture: Architecture {
            backbone_config,
            box_config,
            mask_config: MaskConfig::LIGHT,
            family: FamilyConfig::Detr(DetrConfig::default()),
        },
        augment: AugmentConfig { scale_jitter: 1.25, color_jitter: 0.2, ..AugmentConfig::default() },
    })
}
