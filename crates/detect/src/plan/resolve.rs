//! Resolves every setting. The user's overrides take precedence over what the initial weights imply, and that over the
//! model's preset.

use checkrail_config::{Overrides, bad_setting, to_json_map};
use checkrail_findings::{Code, Finding, Result};
use checkrail_train::{OptimizerType, TrainerConfig};

use super::instance_masks::select_instance_masks;
use super::run_data::RunData;
use super::{auto, count_epoch_samples, queries};
use crate::data::Sample;
use crate::import::{PretrainedWeights, WeightInit};
use crate::models::backbone::mobilenet_v3::MOBILENET_V3;
use crate::models::registry::{AUTO_MODEL_NAME, ModelSpec, find_model};
use crate::models::{Architecture, BackboneConfig, Conventions, FamilyConfig, MaskConfig, Preset, Recipe};
use crate::settings::Settings;
use crate::transforms::preprocess::PreprocessConfig;

/// In a smaller batch, the batch norm statistics differ too much from the running statistics that inference uses.
const MIN_BATCH_NORM_BATCH_SIZE: usize = 4;
/// The batch size that the learning rates below and in each [`Recipe`] are tuned for.
const BASE_BATCH_SIZE: f64 = 2.0;
const FROM_SCRATCH_ADAMW_LEARNING_RATE: f64 = 6e-4;
/// A recipe's default epochs are reduced toward its minimum if they would exceed this many samples.
const MAX_DEFAULT_SAMPLE_COUNT: usize = 30_000;

/// Returns the default architecture of the family that `overrides` name, or of the default family.
pub fn select_family(overrides: &Overrides) -> Architecture {
    let is_requested = |family: &FamilyConfig| to_json_map(family)["family"].as_str() == overrides.get_str("family");
    let family = FamilyConfig::list_defaults().into_iter().find(is_requested).unwrap_or_default();
    Architecture { family, ..Architecture::default() }
}

/// Returns the named model that `auto` becomes with `weights`, so that all of a complete detector's layers are loaded.
fn infer_model_from_weights(weights: &PretrainedWeights) -> Option<&'static str> {
    let Some(stored_settings) = weights.get_settings() else { return weights.infer_model_name() };
    let model = find_model(&stored_settings.sources.model).ok()??;
    (!model.is_refittable).then_some(model.name)
}

fn fit_input(settings: &Settings, overrides: &Overrides, train_samples: &[Sample]) -> Result<PreprocessConfig> {
    let fitted_input = auto::fit_preprocessing(overrides.resolve(settings.input.clone())?, overrides, train_samples);
    let input = overrides.resolve(fitted_input)?;
    input.check().map(|()| input)
}

/// Fits the preset of `lite` to the data, as that of `auto` is. One from a checkpoint keeps its input size and its levels.
fn fit_lite_preset(
    preset: &mut Preset,
    settings: &Settings,
    overrides: &Overrides,
    weights: Option<&PretrainedWeights>,
    data: &RunData,
) -> Result<()> {
    let train_samples = &data.partition.train;
    if weights
        .and_then(PretrainedWeights::get_settings)
        .is_none_or(|stored| stored.sources.model != settings.sources.model)
    {
        preset.input = fit_input(settings, overrides, train_samples)?;
        auto::fit_anchor_free_levels(&mut preset.architecture, &preset.input, overrides, train_samples)?;
    } else if settings.is_conversion() {
        return Ok(());
    }
    preset.augment.flip = auto::fit_augmentation(&data.classes).flip;
    auto::fit_sample_counts(&mut preset.architecture, &preset.input, train_samples);
    Ok(())
}

fn create_auto_preset(
    settings: &Settings,
    overrides: &Overrides,
    weights: Option<&PretrainedWeights>,
    train_samples: &[Sample],
    classes: &[String],
) -> Result<Preset> {
    let inferred_backbone = weights.and_then(PretrainedWeights::infer_backbone);
    let default_backbone =
        BackboneConfig::from_spec(inferred_backbone.unwrap_or(settings.architecture.backbone_config.spec));
    let backbone_config = BackboneConfig::from_spec(overrides.resolve(default_backbone)?.spec);
    let augment = auto::fit_augmentation(classes);
    let pretrained_architecture = weights.and_then(|weights| weights.infer_architecture(&backbone_config));
    if settings.is_conversion()
        && let Some(architecture) = pretrained_architecture.clone()
        && let Some(input) = weights.and_then(PretrainedWeights::infer_input)
    {
        return Ok(Preset { input, augment, architecture });
    }
    let input = fit_input(settings, overrides, train_samples)?;
    let mut architecture = match pretrained_architecture {
        Some(architecture) => architecture,
        None => auto::fit_architecture(backbone_config, &input, overrides, train_samples)?,
    };
    auto::fit_sample_counts(&mut architecture, &input, train_samples);
    Ok(Preset { input, augment, architecture })
}

fn create_named_preset(
    model: &ModelSpec,
    overrides: &Overrides,
    weights: Option<&PretrainedWeights>,
) -> Result<Preset> {
    let Some(weights) = weights else { return model.create_preset(overrides) };
    // A checkpoint of the same model also provides its anchors and input size, which its weights were trained with.
    let selects_variant = overrides.contains_key("like") || overrides.contains_key("stride4");
    if let Some(stored_settings) = weights.get_settings()
        && stored_settings.sources.model == model.name
        && !model.is_refittable
        && !selects_variant
    {
        let Settings { input, augment, architecture, .. } = stored_settings.clone();
        return Ok(Preset { input, augment, architecture });
    }
    let mut implied_overrides = weights.infer_head_config();
    if let Some(variant) = weights.infer_variant() {
        implied_overrides.set("like", variant.to_string());
    }
    let mut preset = model.create_preset(&implied_overrides.clone().merge(overrides.clone()))?;
    if weights.infer_model_name() == Some(model.name) && !overrides.contains_key("like") {
        preset.input = implied_overrides.resolve(preset.input)?;
        preset.architecture = implied_overrides.resolve(preset.architecture)?;
    }
    Ok(preset)
}

/// Fails on an override of a setting that the model of `architecture` does not have, or whose value it fixes.
fn check_overrides_apply(settings: &Settings, architecture: &Architecture, overrides: &Overrides) -> Result<()> {
    let values = to_json_map(&Settings { architecture: architecture.clone(), ..settings.clone() });
    // The family is compared first, since the other overrides cannot be resolved into another family's settings.
    let mut changed_key = overrides.get_str("family").filter(|&family| values["family"] != family).map(|_| "family");
    if changed_key.is_none() {
        let overridden_values = to_json_map(&overrides.resolve(architecture.clone())?);
        let mut fixed_keys = architecture.family.list_fixed_keys().iter().copied();
        changed_key = fixed_keys.find(|&key| overridden_values.get(key) != values.get(key));
    }
    match changed_key.or_else(|| overrides.keys().find(|key| !values.contains_key(*key))) {
        Some(key) => Err(bad_setting(key, format!("does not apply to the model {}", settings.sources.model))
            .hint("docs/settings.md says which models have it")),
        None => Ok(()),
    }
}

/// Returns the values of the settings that `architecture` fixes. A run stores them unchanged, whatever its weights
/// imply, so that its settings are valid overrides for any other run of the model.
fn collect_fixed_values(architecture: &Architecture) -> Overrides {
    let mut values = to_json_map(architecture);
    values.retain(|key, _| architecture.family.list_fixed_keys().contains(&key.as_str()));
    values.into()
}

/// Sets the preprocessing, the augmentation and the architecture of `settings` from `preset`.
fn apply_preset(
    settings: &mut Settings,
    preset: Preset,
    overrides: &Overrides,
    weight_init: &WeightInit,
) -> Result<()> {
    let Preset { mut input, augment, mut architecture } = preset;
    check_overrides_apply(settings, &architecture, overrides)?;
    let fixed_overrides = collect_fixed_values(&architecture);
    let backbone = architecture.backbone_config.spec;
    let lacks_default_weights = matches!(weight_init, WeightInit::Pretrained) && backbone.pretrained.is_none();
    if matches!(weight_init, WeightInit::Random) || lacks_default_weights {
        settings.sources.weights = Some("none".into());
        // Frozen batch norms without pretrained statistics let the activations diverge.
        architecture.backbone_config = architecture.backbone_config.into_unfrozen();
    }
    input.white_level = settings.input.white_level;
    input.normalization = backbone.normalization.map_or(input.normalization, Into::into);
    let implied_overrides = weight_init.get_pretrained_weights().map(PretrainedWeights::infer_backbone_config);
    let merged_overrides = implied_overrides.unwrap_or_default().merge(fixed_overrides).merge(overrides.clone());
    settings.input = merged_overrides.resolve(input)?;
    settings.augment = overrides.resolve(augment)?;
    settings.architecture = merged_overrides.resolve(architecture)?;
    if let Some(name) = weight_init.get_default_detector(settings) {
        settings.sources.weights = Some(name.into());
    }
    let BackboneConfig { train_batch_norm, conventions, .. } = &mut settings.architecture.backbone_config;
    // An epsilon of 0 from the weights is valid only with frozen statistics, since the variance of a batch can be 0.
    if *train_batch_norm && conventions.norm_epsilon == 0.0 && !overrides.contains_key("norm_epsilon") {
        conventions.norm_epsilon = Conventions::TORCH.norm_epsilon;
    }
    settings.check()
}

/// Sets the learning rate, the weight decay and the number of epochs, which depend on the optimizer and the batch size.
/// AdamW's learning rate scales with the square root of the batch size, and the others' linearly.
fn apply_recipe(
    training: &mut TrainerConfig,
    recipe: &Recipe,
    overrides: &Overrides,
    samples_per_epoch: usize,
    is_from_scratch: bool,
) {
    let batch_ratio = training.batch as f64 / BASE_BATCH_SIZE;
    (training.lr, training.weight_decay) = match training.optimizer {
        OptimizerType::AdamW => (recipe.adamw_learning_rate * batch_ratio.sqrt(), recipe.adamw_weight_decay),
        OptimizerType::Sgd => (0.0025 * batch_ratio, 1e-4),
        OptimizerType::RmsProp => (0.0004 * batch_ratio, 4e-5),
    };
    // An explicit `lr` applies to every layer.
    if training.optimizer == OptimizerType::AdamW && !is_from_scratch && !overrides.contains_key("lr") {
        training.backbone_lr_multiplier = recipe.backbone_lr_multiplier;
    }
    if !overrides.has_run_length() {
        let max_sample_count = (recipe.min_epochs * samples_per_epoch).max(MAX_DEFAULT_SAMPLE_COUNT);
        let sample_count = (recipe.default_epochs * samples_per_epoch).clamp(recipe.min_sample_count, max_sample_count);
        let sample_count = if is_from_scratch { 2 * sample_count } else { sample_count };
        training.epochs = Some(sample_count.div_ceil(samples_per_epoch.next_multiple_of(training.batch)) as u64);
    }
}

/// Returns the trainer's settings for `model`, which is `None` for `auto`.
fn resolve_training(
    settings: &Settings,
    model: Option<&ModelSpec>,
    overrides: &Overrides,
    train_samples: &[Sample],
    weight_init: &WeightInit,
) -> Result<TrainerConfig> {
    let is_from_scratch = settings.is_from_scratch();
    let samples_per_epoch = train_samples.iter().map(|sample| count_epoch_samples(settings, sample)).sum();
    let mut recipe = model.map_or_else(
        || auto::fit_recipe(settings.architecture.backbone_config.spec, &settings.input, train_samples),
        |model| model.recipe,
    );
    if settings.architecture.family.count_queries().is_some() {
        if !weight_init.has_detector_weights(settings) {
            recipe = recipe.adapt_to_random_head();
        }
    } else if is_from_scratch {
        recipe.adamw_learning_rate = FROM_SCRATCH_ADAMW_LEARNING_RATE;
    }
    let mut defaults = TrainerConfig {
        batch: recipe.batch_size,
        warmup_steps: recipe.warmup_steps,
        clip_norm: recipe.max_grad_norm,
        ema_window_fraction: recipe.ema_window_fraction,
        ..TrainerConfig::default()
    };
    if model.is_none() {
        defaults.validate_every = auto::fit_validation_interval(overrides, samples_per_epoch);
    }
    let mut training = overrides.resolve(defaults)?;
    apply_recipe(&mut training, &recipe, overrides, samples_per_epoch, is_from_scratch);
    overrides.resolve(training)
}

/// Completes `settings`, which holds the overrides over the generic defaults. Notes are appended to `findings`.
pub fn resolve_settings(
    mut settings: Settings,
    overrides: &Overrides,
    weight_init: &WeightInit,
    data: &RunData,
    findings: &mut Vec<Finding>,
) -> Result<Settings> {
    let train_samples = &data.partition.train;
    let classes = &data.classes;
    let weights = weight_init.get_pretrained_weights();
    if settings.sources.model == AUTO_MODEL_NAME
        && let Some(name) = weights.and_then(infer_model_from_weights)
    {
        settings.sources.model = name.into();
    }
    let model = find_model(&settings.sources.model)?;
    let mut preset = match model {
        Some(model) => create_named_preset(model, overrides, weights)?,
        None => create_auto_preset(&settings, overrides, weights, train_samples, classes)?,
    };
    let is_lite = matches!(preset.architecture.family, FamilyConfig::AnchorFree(_));
    if is_lite {
        fit_lite_preset(&mut preset, &settings, overrides, weights, data)?;
    }
    if (model.is_none() || is_lite) && preset.architecture.backbone_config.spec == MOBILENET_V3 {
        let uses_ssd_crop = overrides.contains_key("crop") || overrides.contains_key("expand");
        preset.augment.window_side = auto::fit_window_side(&preset.input, train_samples).filter(|_| !uses_ssd_crop);
        preset.augment.class_balance = if classes.len() > 1 { auto::CLASS_BALANCE } else { 0.0 };
    }
    let mask_config = &mut preset.architecture.mask_config;
    // torchvision's mask head would cost several times as much as these models.
    if !mask_config.instance_masks && (model.is_none() || preset.architecture.family.get_roi_counts().is_none()) {
        *mask_config = MaskConfig::LIGHT;
    }
    mask_config.instance_masks |=
        preset.architecture.family.supports_instance_masks() && weights.is_some_and(PretrainedWeights::has_mask_head);
    apply_preset(&mut settings, preset, overrides, weight_init)?;
    let is_conversion = settings.is_conversion();
    findings.extend(select_instance_masks(&mut settings.architecture, overrides, train_samples, is_conversion)?);
    queries::fit_queries(&mut settings, overrides, [train_samples, &data.partition.val], findings)?;
    let is_from_scratch = settings.is_from_scratch();
    settings.training = resolve_training(&settings, model, overrides, train_samples, weight_init)?;

    let has_batch_norms = !settings.architecture.family.list_fixed_keys().contains(&"train_norms");
    let train_batch_norm = &mut settings.architecture.backbone_config.train_batch_norm;
    if is_from_scratch && has_batch_norms && !*train_batch_norm {
        let problem = "cannot be false with --weights none, since there are no running statistics to freeze";
        return Err(bad_setting("train_norms", problem));
    }
    let batch_size = settings.training.batch;
    let can_freeze_norms = model.is_some() && !is_from_scratch && !overrides.contains_key("train_norms");
    if *train_batch_norm && can_freeze_norms && batch_size < MIN_BATCH_NORM_BATCH_SIZE {
        *train_batch_norm = false;
        let message = format!("`batch`={batch_size} is too small for batch statistics, so the batch norms are frozen");
        let hint =
            format!("they are trained with --batch {MIN_BATCH_NORM_BATCH_SIZE} or more, or --set train_norms=true");
        findings.push(Finding::note(Code::SmallBatch, message).hint(hint));
    }
    settings.check().map(|()| settings)
}
