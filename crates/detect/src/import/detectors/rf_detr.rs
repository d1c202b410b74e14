//! The settings of an RF-DETR that the rfdetr package or the transformers library saved.

use checkrail_config::Overrides;
use checkrail_engine::Size;
use checkrail_findings::Result;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::config_file::ConfigFile;
use super::{DetectorFamily, ImportedDetector, describe_unsupported_model};
use crate::import::class_names::index_by_coco_id;
use crate::import::pretrained::PretrainedWeights;
use crate::import::resampling::{PATCH_KERNEL, POSITION_EMBEDDING};
use crate::models::backbone::vit::{DINOV2_POSITION_GRID_SIDE, VitSpec};
use crate::transforms::preprocess::Resize;

pub const RF_DETR: DetectorFamily = DetectorFamily {
    model_prefix: "rf-detr-",
    model_type: "rf_detr",
    signature_keys: &["refpoint_embed.weight", "model.refpoint_embed.weight", "model.reference_point_embed.weight"],
    class_layer_key: "class_embed.weight",
    unsupported_parts: &[
        (
            "*segmentation_bias",
            "a segmentation head with the tensor names of a transformers module, and not of its `save_pretrained`",
        ),
        ("*keypoint*", "a keypoint head"),
        ("*.lora_*", "LoRA adapters that are not merged"),
        ("*register_tokens", "register tokens"),
        ("*projector.stages_sampling.*", "a projector with several scales"),
    ],
    has_checkpoint_settings: true,
    describe: describe_rf_detr,
};

/// The patch size of `rf-detr-base`, which keeps DINOv2's position grid although its input has more patches.
const DINOV2_PATCH_SIZE: usize = 14;
const PUBLISHED_CROSS_ATTENTION_HEADS: usize = 16;

/// The settings that no shape determines. Each row has checkrail's key, the package's, and that of transformers.
const DECLARED_COUNTS: [[&str; 3]; 3] = [
    ["attention_heads", "sa_nheads", "decoder_self_attention_heads"],
    ["cross_attention_heads", "ca_nheads", "decoder_cross_attention_heads"],
    ["windows", "num_windows", "backbone_config.num_windows"],
];

/// A size in the package's settings.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a side, or a height and a width")]
enum PackageSize {
    Square(usize),
    HeightAndWidth([usize; 2]),
}

fn read_package_size(package: &ConfigFile, key: &str) -> Result<Option<Size>> {
    Ok(package.get(key)?.map(|size| match size {
        PackageSize::Square(side) => Size::new(side, side),
        PackageSize::HeightAndWidth([height, width]) => Size::new(width, height),
    }))
}

/// Returns the settings in a checkpoint of the package, which are empty for any other file.
///
/// Before the package saved `model_config`, the model's settings were among the training arguments. Those count only if
/// they have class names, as after its `train`: it ignores the arguments in the published checkpoints.
fn read_package_config(weights: &PretrainedWeights) -> ConfigFile {
    let get_fields = |key: &str| weights.file.hyperparameters.get(key).and_then(Value::as_object);
    let arguments = get_fields("args").or(get_fields("hyper_parameters"));
    let arguments = arguments.filter(|fields| fields.get("class_names").is_some_and(|names| !names.is_null()));
    let fields: Map<_, _> = arguments.into_iter().chain(get_fields("model_config")).flat_map(Map::clone).collect();
    ConfigFile { path: weights.file.path.clone(), values: fields.into() }
}

/// Returns the names of the class outputs. Those of a COCO model are indexed by category id. In any other model, the
/// classes are followed by a spare output.
fn read_package_class_names(package: &ConfigFile, output_count: usize) -> Result<Vec<Option<String>>> {
    let names: Vec<String> = match package.get::<String>("class_names") {
        Ok(name) => name.into_iter().collect(),
        Err(_) => package.get("class_names")?.unwrap_or_default(),
    };
    if names.len() > output_count {
        let problem = format!("the class layer has {output_count} outputs, got {} names", names.len());
        return Err(package.describe_invalid_value("class_names", problem));
    }
    let create_names = || names.iter().map(|name| (!name.is_empty()).then(|| name.clone())).collect();
    Ok(index_by_coco_id(&names, output_count).unwrap_or_else(create_names))
}

fn check_supported_settings(config: &ConfigFile, package: &ConfigFile, vit: VitSpec) -> Result<()> {
    package.check_supported(&json!({
        "two_stage": true,
        "bbox_reparam": true,
        "lite_refpoint_refine": true,
        "layer_norm": true,
        "projector_scale": ["P4"],
        "num_decoder_registers": 0,
        "mask_downsample_ratio": 4,
    }))?;
    config.check_supported(&json!({
        "activation_function": "silu",
        "decoder_activation_function": "relu",
        "num_feature_levels": 1,
        "mask_downsample_ratio": 4,
        "segmentation_head_activation_function": "gelu",
        "backbone_config.hidden_act": "gelu",
        "backbone_config.apply_layernorm": true,
        "backbone_config.num_attention_heads": vit.head_count,
    }))
}

/// Returns the file's ViT, and its patch size.
fn identify_vit(weights: &PretrainedWeights) -> Result<(VitSpec, usize)> {
    let vit = weights.infer_backbone().and_then(|backbone| backbone.vit);
    match (vit, weights.find_tensor(PATCH_KERNEL).map(|kernel| kernel.shape)) {
        (Some(vit), Some(&[width, _, patch_size, _])) if width == vit.width => Ok((vit, patch_size)),
        (_, shape) => {
            let actual = shape.map_or(String::new(), |shape| format!(", got a patch kernel of shape {shape:?}"));
            let message = format!("checkrail has RF-DETR only with a DINOv2-small backbone for RGB images{actual}");
            Err(describe_unsupported_model(&weights.file.path, message))
        }
    }
}

fn describe_rf_detr(weights: &PretrainedWeights, config: &ConfigFile) -> Result<ImportedDetector> {
    let package = read_package_config(weights);
    let (vit, patch_size) = identify_vit(weights)?;
    check_supported_settings(config, &package, vit)?;

    let mut declared = Map::new();
    for [key, package_key, transformers_key] in DECLARED_COUNTS {
        let count: Option<usize> = package.get(package_key)?.or(config.get(transformers_key)?);
        declared.extend(count.map(|count| (key.into(), count.into())));
    }
    let head_count = declared.get("cross_attention_heads").and_then(Value::as_u64).map(|count| count as usize);
    let mut settings = Overrides::from(declared);
    let taps = package.get::<Vec<usize>>("out_feature_indexes")?.or(config.get("backbone_config.out_indices")?);
    if let Some(tapped_blocks) = taps {
        settings.set("tapped_blocks", tapped_blocks);
    }

    let group_count = weights.count_layers(|group| format!("enc_output.{group}")).max(1);
    let query_count = weights.require_output_channels("query_feat")? / group_count;
    let decoder_layer_count = weights.count_layers(|index| format!("decoder.layers.{index}.mlp.fc1"));
    let point_count = weights.require_output_channels("decoder.layers.0.cross_attn.attention_weights")?
        / head_count.unwrap_or(PUBLISHED_CROSS_ATTENTION_HEADS).max(1);
    let position_count = weights.find_tensor(POSITION_EMBEDDING).and_then(|table| table.shape.iter().nth_back(1));
    let position_count = position_count.map_or(0, |row_count| row_count.saturating_sub(1));
    let position_grid = read_package_size(&package, "positional_encoding_size")?
        .filter(|grid| grid.width.checked_mul(grid.height) == Some(position_count))
        .unwrap_or(Size::new(position_count.isqrt(), position_count.isqrt()));
    settings
        .set("queries", query_count)
        .set("query_groups", group_count)
        .set("hidden_dim", weights.require_output_channels("enc_output.0")?)
        .set("ffn_dim", weights.require_output_channels("decoder.layers.0.mlp.fc1")?)
        .set("decoder_layers", decoder_layer_count)
        .set("sampling_points", point_count)
        .set("patch_size", patch_size)
        .set("position_grid", position_grid.longer_side());

    let has_dinov2_grid = patch_size == DINOV2_PATCH_SIZE && position_count == DINOV2_POSITION_GRID_SIDE.pow(2);
    let grid_input_size = (!has_dinov2_grid).then(|| position_grid.map(|side| side.saturating_mul(patch_size)));
    let has_mask_head = weights.has_mask_head();
    let output_count = weights.require_output_channels("class_embed")?;
    Ok(ImportedDetector {
        model_name: match decoder_layer_count {
            ..=4 if has_mask_head && position_grid.longer_side() < 32 => "rf-detr-seg-nano",
            ..=4 if has_mask_head => "rf-detr-seg-small",
            _ if has_mask_head && position_grid.longer_side() < 42 => "rf-detr-seg-medium",
            _ if has_mask_head => "rf-detr-seg-large",
            _ if patch_size == DINOV2_PATCH_SIZE => "rf-detr-base",
            ..=2 => "rf-detr-nano",
            3 => "rf-detr-small",
            _ => "rf-detr-medium",
        },
        settings,
        query_count,
        output_count,
        has_spare_output: config.values.is_null(),
        class_names: read_package_class_names(&package, output_count)?,
        position_grid: Some(position_grid),
        input_size: read_package_size(&package, "resolution")?.or(grid_input_size).map(Resize::Exact),
        normalization: Overrides::default(),
    })
}
