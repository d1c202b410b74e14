//! The detection [`Task`] of the training loop.

use checkrail_engine::{Backend, ParamGroup, Params, Tape};
use checkrail_findings::{Code, Finding, Result};
use checkrail_train::planner::StepDurations;
use checkrail_train::{SampleRef, Task, Validation};
use serde_json::Value;

use crate::evaluation::metrics::MaskScores;
use crate::inference::Predictor;
use crate::loader::BatchLoader;
use crate::models::Batch;
use crate::models::mask_head::MASK_HEAD_PREFIX;
use crate::models::set_prediction::{FrozenOutputCache, TrainedLayers};
use crate::plan::Plan;
use crate::report::{ScoredImages, diagnose_low_score};

/// For the whole run, if the class layer has a stage of its own: unlike the pretrained layers, it starts far from its
/// optimum.
const CLASS_LAYER_LR_MULTIPLIER: f32 = 30.0;
/// DETR's learning rate suits its pretrained layers, and its mask head starts from random weights.
const MASK_HEAD_LR_MULTIPLIER: f32 = 5.0;

pub struct DetectionTask<'a> {
    plan: &'a Plan,
    loader: BatchLoader<'a>,
    frozen_output_cache: FrozenOutputCache,
}

impl<'a> DetectionTask<'a> {
    pub fn new(plan: &'a Plan) -> Self {
        Self { plan, loader: BatchLoader::new(plan), frozen_output_cache: FrozenOutputCache::new(plan.cache_capacity) }
    }

    fn get_trained_layers(&self, step: u64) -> TrainedLayers {
        self.plan.settings.architecture.get_staging().get_trained_layers(step)
    }

    /// `params` are the weights after `step` steps.
    fn create_predictor<'b>(&'b self, backend: &'b dyn Backend, params: &'b Params, step: u64) -> Predictor<'b> {
        let is_encoder_frozen = self.get_trained_layers(step) < TrainedLayers::All;
        Predictor {
            frozen_output_cache: is_encoder_frozen.then_some(&self.frozen_output_cache),
            ..Predictor::new(backend, params, &self.plan.model, &self.plan.settings.input)
        }
    }
}

impl Task for DetectionTask<'_> {
    type Batch = Batch;

    fn bucketing_keys(&self) -> &[f32] {
        self.loader.get_aspect_ratios()
    }

    fn load_batch(&self, backend: &dyn Backend, sample_refs: &[SampleRef]) -> Result<(Batch, Vec<Finding>)> {
        self.loader.load_batch(backend, sample_refs)
    }

    fn describe_sample(&self, sample_index: usize) -> String {
        self.loader.describe_sample(sample_index)
    }

    fn param_groups(&self, params: &Params) -> Vec<ParamGroup> {
        let Plan { settings, model, .. } = self.plan;
        let architecture = &settings.architecture;
        let staging = architecture.get_staging();
        let mut groups = architecture.family.list_param_groups(params, settings.training.weight_decay);
        groups.push(ParamGroup {
            lr_multiplier: settings.training.backbone_lr_multiplier,
            ..ParamGroup::new(params.select_ids(|param| architecture.is_backbone_param(&param.name)))
        });
        if architecture.family.get_staging().is_some() {
            groups.push(ParamGroup {
                lr_multiplier: MASK_HEAD_LR_MULTIPLIER,
                ..ParamGroup::new(params.select_ids(|param| param.name.starts_with(MASK_HEAD_PREFIX)))
            });
        }
        for layers in [TrainedLayers::ClassLayer, TrainedLayers::Decoder, TrainedLayers::All] {
            let is_trained_alone = layers == TrainedLayers::ClassLayer && staging.class_layer_steps > 0;
            groups.push(ParamGroup {
                lr_multiplier: if is_trained_alone { CLASS_LAYER_LR_MULTIPLIER } else { 1.0 },
                first_step: staging.get_first_step(layers).unwrap_or(u64::MAX),
                ..ParamGroup::new(params.select_ids(|param| model.find_first_stage(&param.name) == layers))
            });
        }
        groups
    }

    fn forward(&self, tape: &mut Tape, batch: &Batch, step: u64) -> Result<()> {
        let trained_layers = self.get_trained_layers(step);
        Ok(self.plan.model.compute_stage_losses(tape, batch, trained_layers, &self.frozen_output_cache)?)
    }

    fn validation_cost(&self) -> f64 {
        self.plan.estimate.cost.validation_cost_in_samples
    }

    fn get_step_durations(&self) -> StepDurations {
        self.plan.estimate.cost.step_durations
    }

    fn get_last_stage_start(&self) -> u64 {
        let staging = self.plan.settings.architecture.get_staging();
        staging.get_first_step(TrainedLayers::All).unwrap_or(staging.class_layer_steps)
    }

    fn get_validation_sample_count(&self) -> usize {
        self.plan.val.len()
    }

    /// The score is the mean of the metrics that the model has, among AP, mask AP and mIoU.
    fn validate(&self, backend: &dyn Backend, params: &Params, step: u64) -> Result<Option<Validation<'_>>> {
        let Plan { settings, val, classes, .. } = self.plan;
        if val.is_empty() {
            return Ok(None);
        }
        let evaluation = self.create_predictor(backend, params, step).evaluate(val, classes, Some, None, |_| {})?;
        let scores = &evaluation.scores;
        let mut metrics = Vec::new();
        let mut summary = String::from("val");
        if settings.architecture.predicts_boxes() {
            metrics.push(scores.ap);
            summary += &format!("  AP {:.3}  AP50 {:.3}", scores.ap, scores.ap50);
        }
        if let Some(MaskScores { mask_ap, mask_ap50 }) = scores.masks {
            metrics.push(mask_ap);
            summary += &format!("  mask AP {mask_ap:.3}  AP50 {mask_ap50:.3}");
        }
        if let Some(miou) = scores.miou {
            metrics.push(miou);
            summary += &format!("  mIoU {miou:.3}");
        }
        let score = metrics.iter().sum::<f64>() / metrics.len().max(1) as f64;
        let details = serde_json::json!(scores);
        // An untrained model reaches any limit on detections. The plan compares the limits with the labels instead.
        let findings =
            evaluation.findings.iter().filter(|finding| finding.code != Code::DetectionLimit).cloned().collect();
        let report_sections = Box::new(move || {
            let predicts_boxes = settings.architecture.predicts_boxes();
            ScoredImages {
                samples: val,
                classes,
                pixel_range: settings.input.white_level,
                predicts_boxes,
                evaluation: &evaluation,
            }
            .build_sections()
        });
        Ok(Some(Validation { score, summary, details, findings, artifacts: Vec::new(), report_sections }))
    }

    fn diagnose(
        &self,
        backend: &dyn Backend,
        params: &Params,
        step_count: u64,
        best_scores: &Value,
    ) -> Result<Option<Finding>> {
        let Some(ap50) = best_scores["ap50"].as_f64() else { return Ok(None) };
        diagnose_low_score(self.plan, &self.create_predictor(backend, params, step_count), step_count, ap50)
    }
}
