//! Single-shot detectors: SSD (Liu et al. 2016), and BlitzNet (Dvornik et al. 2017), which also segments.
//!
//! Shapes: `N` images, `H x W` locations of a level, `C` channels, `A` anchors per location, `K` classes including the
//! background at index 0.

mod config;
mod export;
mod mining;
mod neck;
pub(super) mod presets;
mod semantic_head;

use checkrail_engine::{
    Conv2d, ConvGeometry, Init, Loss, LossReduction, Params, Result, Rng, SparseTarget, Tape, Tensor, Var, derive_rng,
};
pub use config::{MiningScope, NeckKind, SsdConfig};
use neck::SsdNeck;
use rayon::prelude::*;
use semantic_head::SemanticSegHead;

use super::backbone::Backbone;
use super::export::{CONV_TRACE_SIZE, ExportContext, OnnxOutputs};
use super::interface::get_spatial_size;
use super::interface::predict_each_image;
use super::matcher::{LowQualityMatchPolicy, match_anchors};
use super::predictor::{BoxPredictor, PredictorOutput, decode_dense_detections};
use super::static_export::{StaticOutputs, export_dense_candidates};
use super::{
    Anchors, Architecture, Batch, BoxConfig, DetectionModel, ForwardCost, PredictOptions, RawPrediction, SampledMatch,
    SampledTargets,
};

struct Ssd {
    config: SsdConfig,
    box_config: BoxConfig,
    backbone: Backbone,
    neck: SsdNeck,
    /// One for each level. It is empty if the model only segments.
    predictors: Vec<BoxPredictor>,
    semantic_head: Option<SemanticSegHead>,
    /// `K`, which includes the background.
    class_count: usize,
}

/// The output of the neck for a batch.
struct Features {
    /// One feature map `[N, H, W, C]` for each level, finest first.
    levels: Vec<Var>,
    anchors: Anchors,
}

fn build_predictor(
    params: &mut Params,
    config: &SsdConfig,
    level: usize,
    in_channels: usize,
    output_labels: &[String],
) -> Result<BoxPredictor> {
    let geometry = ConvGeometry::square(config.predictor_kernel, 1);
    let init = Init::Normal { std: (0.1 / (config.predictor_kernel.pow(2) * in_channels) as f32).sqrt() };
    let anchor_count = config.compute_anchor_sizes(level, 1.0).len();
    let mut build_conv = |module: &str, channels_per_anchor: usize| {
        let name = format!("head.{module}.{}", config.get_level_name(level));
        Conv2d::with_bias(params, &name, [in_channels, anchor_count * channels_per_anchor], geometry, init)
    };
    let logits = build_conv("logits", output_labels.len())?;
    let deltas = build_conv("offsets", 4)?;
    let logits = logits.with_bias_init(params, Init::Constant(config.class_bias));
    Ok(BoxPredictor {
        logits: logits.with_output_labels(params, output_labels, 1).output_f32(),
        deltas: deltas.output_f32(),
    })
}

impl Ssd {
    fn new(
        params: &mut Params,
        config: &SsdConfig,
        architecture: &Architecture,
        output_labels: &[String],
    ) -> Result<Self> {
        let backbone = Backbone::new(params, &architecture.backbone_config, config.get_first_stage())?;
        let neck = SsdNeck::new(params, config, &architecture.backbone_config, backbone.list_out_channels())?;
        let predictors = (neck.out_channels.iter().enumerate().filter(|_| config.detect))
            .map(|(level, &channels)| build_predictor(params, config, level, channels, output_labels))
            .collect::<Result<_>>()?;
        let semantic_head =
            config.segment.then(|| SemanticSegHead::new(params, &neck.out_channels, output_labels)).transpose()?;
        Ok(Self {
            config: config.clone(),
            box_config: architecture.box_config.clone(),
            backbone,
            neck,
            predictors,
            semantic_head,
            class_count: output_labels.len(),
        })
    }

    fn extract_features(&self, tape: &mut Tape, images: Var) -> Result<Features> {
        let input_size = get_spatial_size(images.shape());
        let backbone_outputs = self.backbone.forward(tape, images)?;
        let levels = self.neck.forward(tape, backbone_outputs)?;
        let level_sizes = levels.iter().map(|level| get_spatial_size(level.shape()));
        Ok(Features { anchors: self.config.generate_level_anchors(input_size, level_sizes), levels })
    }

    /// Returns logits `[N, H, W, A * K]` and deltas `[N, H, W, A * 4]` for each of `levels`. `dropout_rngs` is as in
    /// [`Tape::dropout`], and is empty in inference.
    fn forward_predictors(
        &self,
        tape: &mut Tape,
        levels: &[Var],
        dropout_rngs: &mut [(usize, Rng)],
    ) -> Result<Vec<PredictorOutput>> {
        let outputs = self.predictors.iter().zip(levels).map(|(predictor, features)| {
            let after_dropout = tape.dropout(features.clone(), self.box_config.dropout, dropout_rngs)?;
            let logits = tape.conv(&predictor.logits, &after_dropout)?;
            Ok(PredictorOutput { logits, deltas: tape.conv(&predictor.deltas, features)? })
        });
        outputs.collect()
    }

    /// Returns the logits `[N, H, W, K]` of the semantic segmentation head, if there is one.
    fn forward_semantic_head(&self, tape: &mut Tape, levels: &[Var]) -> Result<Option<Var>> {
        self.semantic_head.as_ref().map(|head| head.forward(tape, levels)).transpose()
    }

    /// Returns the target class of background anchors. `K` is out of range, which makes every sigmoid's target 0.
    fn get_background_target(&self) -> usize {
        if self.config.encode_background_as_zeros && self.box_config.sigmoid { self.class_count } else { 0 }
    }

    /// Returns each image's positive anchors, followed by its hard negatives.
    fn assign_targets(
        &self,
        outputs: &[PredictorOutput],
        anchors: &Anchors,
        batch: &Batch,
    ) -> Result<Vec<Vec<SampledMatch>>> {
        let thresholds = self.config.anchor_iou_thresholds;
        let match_image = |targets| match_anchors(anchors, targets, thresholds, LowQualityMatchPolicy::FirstTie);
        let matches: Vec<_> = batch.targets.par_iter().map(match_image).collect();
        let mined_outputs = if self.config.mining == MiningScope::Off { &[] } else { outputs };
        let level_logits: Vec<&Tensor> = mined_outputs.iter().map(|output| output.logits.tensor()).collect();
        Tensor::copy_to_host(&level_logits)?;
        let classification_loss = self.box_config.get_classification_loss();
        let background_target = self.get_background_target();
        let compute_background_losses = |image_index: usize| {
            let mut losses = Vec::new();
            for (logits, grid) in level_logits.iter().zip(anchors.grids()) {
                let anchor_count = grid.count_anchors();
                let rows = logits.as_f32_slice()?.par_chunks_exact(self.class_count);
                let image_rows = rows.skip(image_index * anchor_count).take(anchor_count).with_min_len(256);
                losses.par_extend(image_rows.map(|row| classification_loss.loss(row, background_target, |_, _| {})));
            }
            Ok(losses)
        };
        let background_losses =
            (0..batch.targets.len()).into_par_iter().map(compute_background_losses).collect::<Result<Vec<_>>>()?;
        Ok(mining::mine_hard_negatives(&matches, &background_losses, &self.config))
    }

    /// Adds the classification loss and the box loss of `sampled_anchors` to `tape`. Both are divided by the number of
    /// positive anchors.
    fn compute_detection_losses(
        &self,
        tape: &mut Tape,
        outputs: &[PredictorOutput],
        anchors: &Anchors,
        sampled_anchors: &[Vec<SampledMatch>],
        batch: &Batch,
    ) -> Result<()> {
        let class_count = self.class_count;
        let coder = self.box_config.get_box_coder();
        let mut level_class_targets = vec![Vec::new(); outputs.len()];
        let mut level_box_targets = vec![Vec::new(); outputs.len()];
        for (image_index, (samples, targets)) in sampled_anchors.iter().zip(&batch.targets).enumerate() {
            for &SampledMatch { index, target_index } in samples {
                let anchor = anchors.locate_anchor(index);
                let level_size = anchors.grids()[anchor.level].size;
                let row = (image_index * level_size.height + anchor.row) * level_size.width + anchor.column;
                let gt_instance = target_index.map(|index| &targets.instances[index]);
                let class = gt_instance.map_or(self.get_background_target(), |instance| 1 + instance.class);
                let column = class_count * anchor.cell_anchor_index;
                level_class_targets[anchor.level].push(SparseTarget { row, column, target: class });
                if let Some(instance) = gt_instance {
                    let target = coder.encode(&anchor.rect, &instance.rect);
                    let column = 4 * anchor.cell_anchor_index;
                    level_box_targets[anchor.level].push(SparseTarget { row, column, target });
                }
            }
        }
        let normalizer = level_box_targets.iter().map(Vec::len).sum();
        let [class_weight, box_weight] = self.box_config.loss_weights;
        let kind = self.box_config.get_classification_loss();
        for ((output, class_targets), box_targets) in outputs.iter().zip(level_class_targets).zip(level_box_targets) {
            tape.add_loss(
                LossReduction { name: "class", weight: class_weight, normalizer },
                &output.logits,
                &Loss::CrossEntropy { targets: class_targets, class_count, kind },
            )?;
            tape.add_loss(
                LossReduction { name: "box", weight: box_weight, normalizer },
                &output.deltas,
                &Loss::SmoothL1 { targets: box_targets, beta: self.box_config.smooth_l1_beta },
            )?;
        }
        Ok(())
    }
}

impl DetectionModel for Ssd {
    fn compute_losses(&self, tape: &mut Tape, images: Var, batch: &Batch) -> Result<SampledTargets> {
        let input_size = get_spatial_size(images.shape());
        let Features { levels, anchors } = self.extract_features(tape, images)?;
        let outputs = self.forward_predictors(tape, &levels, &mut batch.derive_dropout_rngs(std::iter::repeat(1)))?;
        // A GPU computes the forward pass while the host matches anchors.
        tape.backend.flush_queue()?;
        let mut sampled = SampledTargets::default();
        if self.config.detect {
            sampled.anchors = self.assign_targets(&outputs, &anchors, batch)?;
            self.compute_detection_losses(tape, &outputs, &anchors, &sampled.anchors, batch)?;
        }
        if let Some(head) = &self.semantic_head {
            head.compute_loss(tape, &levels, input_size, &batch.targets)?;
        }
        Ok(sampled)
    }

    fn predict(&self, tape: &mut Tape, images: Var, options: &PredictOptions) -> Result<Vec<RawPrediction>> {
        let Features { levels, anchors } = self.extract_features(tape, images)?;
        predict_each_image(tape, levels, |tape, levels| {
            let outputs = self.forward_predictors(tape, &levels, &mut [])?;
            let candidates = decode_dense_detections(&outputs, &anchors, &self.box_config, true, options)?;
            drop(outputs);
            let segmentation_logits = self.forward_semantic_head(tape, &levels)?.map(|logits| logits.tensor().clone());
            drop(levels);
            let selected = self.box_config.postprocess_candidates(tape.backend, candidates, options)?;
            Ok(RawPrediction { segmentation_logits, ..selected.into() })
        })
    }

    fn export_static<'a>(&self, context: &mut ExportContext<'a>) -> Result<StaticOutputs<'a>> {
        let images = context.trace_image(CONV_TRACE_SIZE)?;
        let Features { levels, anchors } = self.extract_features(&mut context.tape, images)?;
        let outputs = self.forward_predictors(&mut context.tape, &levels, &mut [])?;
        export_dense_candidates(context, &outputs, &anchors, &self.box_config, true)
    }

    fn export<'a>(&self, context: &mut ExportContext<'a>) -> Result<OnnxOutputs<'a>> {
        self.export_outputs(context)
    }

    fn profile_forward(&self, tape: &mut Tape, images: Var) -> Result<ForwardCost> {
        let levels = self.extract_features(tape, images)?.levels;
        self.forward_predictors(tape, &levels, &mut [(1, derive_rng(0, "dropout", []))])?;
        self.forward_semantic_head(tape, &levels)?;
        Ok(ForwardCost { per_image: tape.cost_stats(), ..ForwardCost::default() })
    }
}
