//! Planning a detector's run: the data is loaded and every setting is resolved before any training.

mod auto;
mod candidate;
mod cpu_fit;
mod estimate;
mod image_cache;
mod instance_masks;
mod lint;
mod masks;
mod queries;
mod resolve;
mod run_data;
mod self_test;
mod stage_costs;
mod stages;
mod teacher;

use std::cell::Cell;
use std::fmt;
use std::path::PathBuf;

pub(crate) use auto::list_resized_instances;
use checkrail_config::{Overrides, SettingGroup, ensure_setting, to_json_map};
use checkrail_dataset::{Partition, SplitRecord};
use checkrail_engine::{ParamKind, Params, Size, Tape};
use checkrail_findings::{Code, Finding, Result, Summary, escape_control_chars, format_count};
use checkrail_train::planner::{DeviceSpeed, ParamSpecs, PlannedRun, Target, TaskPlanner, Workload, build_plan};
use checkrail_train::{Device, TrainerConfig, format_cost, read_available_memory};
use checkrail_weights::{Metadata, TaskMetadata, WeightFile};
pub use estimate::Estimate;
use estimate::ModelProfile;
use image_cache::ImageCachePolicy;
pub(crate) use image_cache::{compute_working_size, count_epoch_samples};
pub(crate) use lint::{format_resolution_hint, get_small_object_side};
use run_data::{RunData, load_run_data};
use stage_costs::StageCosts;

use crate::data::{Sample, compute_fingerprint};
use crate::import::{ClassContext, WeightInit};
use crate::models::set_prediction::{CacheCapacity, StagingConfig, TrainedLayers};
use crate::models::{Model, registry};
use crate::settings::{RunSources, Settings};
use crate::transforms::preprocess::Resize;

/// If input sizes vary, a GPU pads them to multiples of this.
const GPU_SIZE_DIVISIBILITY: usize = 64;
/// Mosaic and mixup apply for this fraction of a run, so that its last steps see images like those of inference.
const MIXING_FRACTION: f64 = 0.8;

#[derive(Clone, Copy)]
pub enum PlanPurpose {
    /// The plan is only shown, so `auto` neither downloads nor runs a model to choose one, and no teacher is run.
    Check,
    Train,
}

pub struct Plan {
    pub settings: Settings,
    pub classes: Vec<String>,
    pub train: Vec<Sample>,
    pub val: Vec<Sample>,
    pub estimate: Estimate,
    pub(crate) model: Model,
    /// The bytes that each image of `train` occupies in the cache of decoded images, or 0 if it is not cached.
    pub(crate) image_cache_bytes: Vec<usize>,
    /// See [`Batch::size_divisibility`](crate::models::Batch::size_divisibility).
    pub(crate) size_divisibility: Option<usize>,
    pub(crate) cache_capacity: CacheCapacity,
    param_specs: ParamSpecs,
    weight_init: WeightInit,
    label_map_path: Option<PathBuf>,
    split_record: SplitRecord,
    /// It covers a teacher's weights and not its detections, which depend on the device.
    fingerprint: String,
}

struct DetectionPlanner {
    /// The overrides over the static defaults, with the data's pixel range.
    initial_settings: Settings,
    data: RunData,
    weight_init: WeightInit,
    /// The host memory that is available once the data is loaded.
    available_host_bytes: u64,
    /// Whether neither the user nor a resumed run gives `close_mosaic_step`.
    fits_close_mosaic_step: bool,
    /// For the settings that were profiled last.
    cache_capacity: Cell<CacheCapacity>,
}

impl DetectionPlanner {
    fn resolve_defaults(&self, overrides: &Overrides, findings: &mut Vec<Finding>) -> Result<Settings> {
        resolve::resolve_settings(self.initial_settings.clone(), overrides, &self.weight_init, &self.data, findings)
    }
}

impl TaskPlanner for DetectionPlanner {
    type Settings = Settings;
    type Model = Model;
    type Plan = Plan;
    const MEMORY_HINT: &'static str =
        "lower --batch or --imgsz, or split the images into tiles with --set tile=[640,640]";

    fn get_trainer_config(settings: &Settings) -> &TrainerConfig {
        &settings.training
    }

    fn get_device_mut(settings: &mut Settings) -> &mut Device {
        &mut settings.device
    }

    fn resolve_settings(&mut self, overrides: &Overrides, summary: &mut Summary) -> Result<Settings> {
        let mut settings = self.resolve_defaults(overrides, &mut summary.findings)?;
        if settings.architecture.predicts_masks() {
            masks::load_masks(&mut settings, overrides, &mut self.data, summary)?;
        } else if !matches!(self.weight_init, WeightInit::Resume) {
            masks::reject_masks_setting(&settings)?;
        }
        Ok(settings)
    }

    /// Sets the stages of a set-prediction model that `overrides` do not. A GPU trains every layer from the start, as
    /// does a run that has no pretrained encoder or that chooses the frozen ones itself.
    fn fit_to_device(
        &self,
        settings: &mut Settings,
        overrides: &Overrides,
        target: Target,
        findings: &mut Vec<Finding>,
    ) -> Result<()> {
        if settings.architecture.family.get_staging().is_none() || matches!(self.weight_init, WeightInit::Resume) {
            return Ok(());
        }
        let apply_staging = |settings: &mut Settings, staging: StagingConfig| {
            let staging = Overrides::from(to_json_map(&overrides.resolve(staging)?));
            staging.resolve(settings.architecture.clone()).map(|architecture| settings.architecture = architecture)
        };
        let has_detector_weights = self.weight_init.has_detector_weights(settings);
        // RF-DETR's encoder is its ViT, and DETR's has layers beyond its backbone.
        let has_pretrained_encoder = has_detector_weights
            || (settings.architecture.backbone_config.spec.vit.is_some() && !settings.is_from_scratch());
        let given_unfreeze_step =
            overrides.resolve(StagingConfig { unfreeze_step: None, ..StagingConfig::default() })?.unfreeze_step;
        let trains_all_layers = target.memory_budget.is_gpu
            || !has_pretrained_encoder
            || settings.is_conversion()
            || given_unfreeze_step == Some(0)
            || ["frozen_stages", "freeze"].iter().any(|key| overrides.contains_key(key));
        if trains_all_layers {
            return apply_staging(settings, StagingConfig::default());
        }
        let Partition { train, val, .. } = &self.data.partition;
        let published_settings = settings.clone();
        cpu_fit::fit_decoder(settings, overrides, train.iter().chain(val), has_detector_weights)?;
        cpu_fit::fit_learning_rate(settings, overrides);
        let (model, params) = Model::build(&settings.architecture, settings.input.normalization, &self.data.classes)?;
        let profile = ModelProfile::measure(&model, &params, target.backend)?;
        let compute_costs = |settings: &Settings| StageCosts::new(settings, &model, &params, &profile, &self.data);
        let speed = DeviceSpeed::measure(target)?;
        if !overrides.contains_key("imgsz") && settings.input.tile.is_none() {
            let costs = compute_costs(settings);
            settings.input.imgsz = cpu_fit::fit_resize(settings, train, &costs, &speed, has_detector_weights);
        }
        let max_cache_bytes = ImageCachePolicy::new(self.available_host_bytes, target.memory_budget).capacity_bytes;
        findings.extend(cpu_fit::describe_changes(&published_settings, settings));
        let mut staging =
            stages::plan_stages(settings, &compute_costs(settings), &speed, max_cache_bytes, has_detector_weights);
        staging.class_layer_steps = staging.class_layer_steps.min(given_unfreeze_step.unwrap_or(u64::MAX));
        apply_staging(settings, staging)
    }

    fn resolve_batch_settings(
        &self,
        mut settings: Settings,
        overrides: &Overrides,
        findings: &mut Vec<Finding>,
    ) -> Result<Settings> {
        let resolved = self.resolve_defaults(overrides, findings)?;
        // These do not depend on the batch size, and were reported when the settings were first resolved.
        findings.retain(|finding| !matches!(finding.code, Code::Crowded | Code::RoundedSize | Code::InstanceMasks));
        settings.training = resolved.training;
        if settings.architecture.get_staging().unfreeze_step != Some(0) {
            cpu_fit::fit_learning_rate(&mut settings, overrides);
        }
        settings.architecture.backbone_config = resolved.architecture.backbone_config;
        Ok(settings)
    }

    fn build_model(&self, settings: &Settings) -> Result<(Model, Params)> {
        let Settings { architecture, input, training, .. } = settings;
        let (model, mut params) = Model::build(architecture, input.normalization, &self.data.classes)?;
        training
            .apply_freeze_patterns(&mut params, "the names of the backbone's parameters start with backbone.body")?;
        if architecture.get_staging().unfreeze_step.is_none() {
            let encoder_params =
                params.iter_mut().filter(|param| model.find_first_stage(&param.name) == TrainedLayers::All);
            encoder_params.for_each(|param| param.kind = ParamKind::Frozen);
        }
        Ok((model, params))
    }

    fn profile_workload(
        &self,
        settings: &Settings,
        model: &Model,
        params: &Params,
        target: Target,
    ) -> Result<Workload> {
        let cache_policy = ImageCachePolicy::new(self.available_host_bytes, target.memory_budget);
        let batch_size = target.memory_budget.get_per_rank_batch_size(settings.training.batch);
        let profile = ModelProfile::measure(model, params, target.backend)?;
        let mut workload = estimate::compute_workload(settings, &profile, &self.data);
        workload.host_bytes = estimate::estimate_host_bytes(settings, &self.data, cache_policy, batch_size);
        if let Some(staging) = settings.architecture.family.get_staging() {
            let costs = StageCosts::new(settings, model, params, &profile, &self.data);
            self.cache_capacity.set(costs.compute_cache_capacity(staging, cache_policy.capacity_bytes));
            workload.host_bytes += self.cache_capacity.get().get_total_bytes();
            workload.phases = costs.list_phases(staging, cache_policy.capacity_bytes);
        }
        Ok(workload)
    }

    fn prepare_self_test_params(&self, settings: &Settings, params: &mut Params) -> Result<()> {
        self_test::zero_selection_weights(&settings.architecture, params)
    }

    fn add_self_test_losses(&self, settings: &Settings, model: &Model, tape: &mut Tape) -> Result<()> {
        model.compute_losses(tape, &self_test::create_batch(&settings.architecture, self.data.classes.len()))?;
        Ok(())
    }

    fn create_plan(self, run: PlannedRun<Self>, findings: &mut Vec<Finding>) -> Plan {
        let PlannedRun { mut settings, model, param_specs, estimate, memory_budget } = run;
        let RunData { classes, label_map_path, mut partition } = self.data;
        if !settings.architecture.predicts_instance_masks() {
            let objects = partition.train.iter_mut().chain(&mut partition.val).flat_map(|sample| &mut sample.objects);
            objects.for_each(|object| object.segmentation = None);
        }
        if settings.augment.mixes_images() && self.fits_close_mosaic_step {
            let epoch_sample_count = partition.train.iter().map(|sample| count_epoch_samples(&settings, sample)).sum();
            let step_count = estimate.step_durations.estimate_step_count(&settings.training, epoch_sample_count);
            settings.augment.close_mosaic_step = Some((MIXING_FRACTION * step_count as f64) as u64);
        }
        findings.extend(lint::lint_settings(&settings, &partition.train, &partition.val));
        let cache_capacity = self.cache_capacity.get();
        findings
            .extend(stages::describe_stages(&settings.architecture.get_staging(), cache_capacity.get_total_bytes()));
        let cache_policy = ImageCachePolicy::new(self.available_host_bytes, memory_budget);
        let needs_uniform_sizes = memory_budget.is_gpu && has_variable_input_size(&settings, &partition.train);
        Plan {
            fingerprint: compute_fingerprint(&partition.train, &partition.val, partition.record.rule),
            estimate: Estimate::new(estimate, &settings, &partition.train),
            image_cache_bytes: cache_policy.compute_cached_bytes(&settings, &partition.train),
            size_divisibility: needs_uniform_sizes.then_some(GPU_SIZE_DIVISIBILITY),
            settings,
            classes,
            train: partition.train,
            val: partition.val,
            model,
            cache_capacity,
            param_specs,
            weight_init: self.weight_init,
            label_map_path,
            split_record: partition.record,
        }
    }
}

fn has_variable_input_size(Settings { input, augment, .. }: &Settings, samples: &[Sample]) -> bool {
    let has_random_crops = augment.scale_jitter > 1.0 || augment.crop_probability + augment.zoom_out_probability > 0.0;
    let has_distinct_sizes =
        samples.windows(2).any(|pair| input.compute_input_size(pair[0].size) != input.compute_input_size(pair[1].size));
    has_distinct_sizes || (has_random_crops && !matches!(input.imgsz, Resize::Exact(_)))
}

impl Plan {
    /// Applies `overrides` to the static defaults, and makes the checks that need no data.
    pub fn resolve_initial_settings(overrides: &Overrides) -> Result<Settings> {
        overrides.check_declared(&Settings::declarations())?;
        let architecture = resolve::select_family(overrides);
        let settings = overrides.resolve(Settings { architecture, ..Settings::default() })?;
        registry::find_model(&settings.sources.model)?;
        settings.training.check()?;
        settings.augment.check()?;
        let RunSources { teacher, unlabeled, .. } = &settings.sources;
        ensure_setting(
            unlabeled.is_none() || teacher.is_some(),
            "unlabeled",
            "requires --teacher, which labels its images",
        )?;
        Ok(settings)
    }

    /// Loads and validates the data, and resolves the settings. `resumed` is the checkpoint of a resumed run. `summary`
    /// receives the findings, also when they stop the plan.
    pub fn build(
        overrides: &Overrides,
        resumed: Option<&WeightFile>,
        target: Target,
        purpose: PlanPurpose,
        summary: &mut Summary,
    ) -> Result<Self> {
        let mut initial_settings = Self::resolve_initial_settings(overrides)?;
        let weight_init =
            if resumed.is_some() { WeightInit::Resume } else { WeightInit::from_settings(&initial_settings)? };
        let (data, teacher) = load_run_data(&mut initial_settings, &weight_init, resumed, summary)?;
        if matches!(weight_init, WeightInit::Pretrained) && !target.memory_budget.is_gpu {
            candidate::select_candidate(&mut initial_settings, overrides, &data, purpose, &mut summary.findings)?;
        }
        let planner = DetectionPlanner {
            initial_settings,
            data,
            weight_init,
            available_host_bytes: read_available_memory(),
            fits_close_mosaic_step: resumed.is_none() && !overrides.contains_key("close_mosaic_step"),
            cache_capacity: Cell::default(),
        };
        let mut plan = build_plan(planner, overrides, target, summary)?;
        if let (Some(teacher), PlanPurpose::Train) = (teacher, purpose) {
            plan.fingerprint += &format!("{:016x}", teacher.compute_weight_hash()?);
            teacher.label_samples(&plan.settings, &mut plan.train, &mut summary.findings)?;
        }
        Ok(plan)
    }

    pub fn count_epoch_samples(&self) -> usize {
        self.train.iter().map(|sample| count_epoch_samples(&self.settings, sample)).sum()
    }

    pub(crate) fn compute_median_input_size(&self) -> Size {
        lint::compute_median_input_size(&self.settings, &self.train)
    }

    /// Returns the model's parameters, filled with zeros. Those that this run does not train are frozen.
    pub fn create_params(&self) -> Result<Params> {
        self.param_specs.create_params()
    }

    /// Gives `params` their initial values, downloading them if necessary, and returns notes on the source of those.
    pub fn initialize_params(&self, params: &mut Params) -> Result<Vec<Finding>> {
        self.load_weights(params, &self.train)
    }

    /// Returns the findings of [`initialize_params`](Self::initialize_params), without running the model on any image.
    /// Default weights, which may need a download, are not checked.
    pub fn check_weights(&self) -> Result<Vec<Finding>> {
        match self.weight_init {
            WeightInit::Pretrained => Ok(Vec::new()),
            _ => self.load_weights(&mut self.create_params()?, &[]),
        }
    }

    fn load_weights(&self, params: &mut Params, samples: &[Sample]) -> Result<Vec<Finding>> {
        let context = ClassContext { classes: &self.classes, label_map_path: self.label_map_path.as_deref() };
        self.weight_init.initialize_params(params, &self.settings, context, samples)
    }

    /// Returns the metadata that the checkpoints of this run share.
    pub fn build_metadata(&self) -> Metadata {
        let task = TaskMetadata::Detect { classes: self.classes.clone() };
        Metadata::new(task, to_json_map(&self.settings), self.fingerprint.clone(), self.split_record.clone())
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Settings { sources, training, input, architecture, .. } = &self.settings;
        let Estimate { cost, largest_input } = self.estimate;
        let backbone = architecture.backbone_config.spec;
        writeln!(
            formatter,
            "model   {}: {}, {}, {:.1} M weights, starting weights {}",
            sources.model,
            backbone.name,
            architecture.family.format_summary()
                + if architecture.predicts_instance_masks() { ", mask head" } else { "" },
            cost.weights as f64 / 1e6,
            escape_control_chars(sources.weights.as_deref().or(backbone.pretrained).unwrap_or("none"))
        )?;
        writeln!(
            formatter,
            "input   {} to train, {} to validate; imgsz {}, {} {}",
            format_count(self.train.len(), "image"),
            self.val.len(),
            input.imgsz,
            if input.tile.is_some() { "in tiles of" } else { "at most" },
            Size::from(largest_input)
        )?;
        writeln!(formatter, "{}", training.format_run_length(self.count_epoch_samples()))?;
        let prediction_milliseconds = (1e3 * cost.prediction_seconds).ceil();
        let training_cost = format_cost(cost.seconds, cost.memory);
        write!(formatter, "{training_cost}; a prediction will take about {prediction_milliseconds} ms")
    }
}
