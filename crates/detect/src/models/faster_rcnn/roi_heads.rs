//! The second stage of Faster R-CNN, which classifies each RoI and refines its box.
//!
//! Shapes: `R` RoIs, `S x S` bins of an RoI, `C` channels, `K` classes including the background at index 0.

use checkrail_engine::{
    Conv2d, Init, Loss, LossReduction, Params, Rect, Result, Rng, Roi, RoiBatch, Size, SparseTarget, Tape, Tensor, Var,
};

use super::proposals::Proposal;
use super::{FasterRcnnConfig, Features, RcnnVariant};
use crate::models::backbone::{Stage, StridePlacement};
use crate::models::box_config::MIN_DETECTION_SIDE;
use crate::models::interface::get_spatial_size;
use crate::models::level_assignment::LevelAssignment;
use crate::models::predictor::{BoxPredictor, PredictorOutput};
use crate::models::{Architecture, Batch, BoxConfig, PredictOptions, SampledRoi};
use crate::structures::{Instance, Instances};

/// Inference processes the proposals in chunks whose RoI features have about this many elements, to bound the memory.
pub const MAX_ROI_CHUNK_ELEMENTS: usize = 13 << 20;
/// With `refine_proposals`, a proposal is dropped unless its foreground probabilities sum to more than this.
pub(super) const MIN_REFINED_PROBABILITY: f32 = 0.01;

enum BoxHead {
    FullyConnected(Vec<Conv2d>),
    /// The backbone's stage 5, followed by global average pooling.
    BackboneStage(Stage),
}

pub struct RoiHeads {
    config: FasterRcnnConfig,
    box_config: BoxConfig,
    box_head: BoxHead,
    predictor: BoxPredictor,
    /// The stride of each level that RoIs are extracted from.
    pub(super) strides: Vec<usize>,
}

/// A box in one image of the batch.
pub struct ImageBox {
    pub image_index: usize,
    pub rect: Rect,
}

/// The box head's outputs for one proposal, with one entry for each of the `K` classes.
struct ProposalPrediction {
    proposal: Proposal,
    logits: Vec<f32>,
    class_deltas: Vec<[f32; 4]>,
}

/// The detections of one image before NMS.
#[derive(Default)]
pub struct Candidates {
    pub detections: Instances,
    /// For each detection, its proposal's [`is_marginal`](Proposal::is_marginal).
    pub marginal_flags: Vec<bool>,
}

impl BoxHead {
    fn new(
        params: &mut Params,
        config: &FasterRcnnConfig,
        architecture: &Architecture,
        in_channels: usize,
    ) -> Result<Self> {
        let backbone_config = &architecture.backbone_config;
        if !config.has_fpn() && !backbone_config.spec.has_fc_head {
            let in_first_block = config.variant.get_constants().has_stride_in_roi_head;
            let stride_placement = StridePlacement { in_first_block, in_last_block: false };
            return Stage::from_backbone(params, backbone_config, 5, in_channels, stride_placement)
                .map(Self::BackboneStage);
        }
        let roi_shape = [1, config.roi_output_size, config.roi_output_size, 1];
        let pooled_side = get_spatial_size(config.get_roi_pool_geometry().output_shape(roi_shape, 1)).height;
        let hidden_dim = config.box_head_dim;
        Ok(Self::FullyConnected(vec![
            Conv2d::linear(params, "roi_heads.box_head.fc6", [in_channels, hidden_dim], pooled_side)?.with_relu(),
            Conv2d::linear(params, "roi_heads.box_head.fc7", [hidden_dim, hidden_dim], 1)?.with_relu(),
        ]))
    }
}

impl RoiHeads {
    pub fn new(
        params: &mut Params,
        config: &FasterRcnnConfig,
        architecture: &Architecture,
        in_channels: usize,
        output_labels: &[String],
    ) -> Result<Self> {
        let box_head = BoxHead::new(params, config, architecture, in_channels)?;
        let hidden_dim = match &box_head {
            BoxHead::FullyConnected(_) => config.box_head_dim,
            BoxHead::BackboneStage(stage) => stage.out_channels,
        };
        let mut build_linear = |name: &str, channels_per_class: usize, c4_std: f32| {
            let channels = [hidden_dim, channels_per_class * output_labels.len()];
            let layer = Conv2d::linear(params, &format!("roi_heads.box_predictor.{name}"), channels, 1)?;
            // Pretrained features have a far larger magnitude than those of a randomly initialized FPN.
            if !config.has_fpn() {
                params[layer.weight].init = Init::Normal { std: c4_std };
            }
            Ok(layer.output_f32().with_output_labels(params, output_labels, channels_per_class))
        };
        let predictor =
            BoxPredictor { logits: build_linear("cls_score", 1, 0.01)?, deltas: build_linear("bbox_pred", 4, 0.001)? };
        let backbone_config = &architecture.backbone_config;
        let roi_level_count = backbone_config.last_stage + 1 - config.get_min_level();
        let strides = config.list_strides(backbone_config).take(roi_level_count).collect();
        Ok(Self { config: config.clone(), box_config: architecture.box_config.clone(), box_head, predictor, strides })
    }

    pub(super) fn get_level_assignment(&self) -> LevelAssignment {
        LevelAssignment {
            canonical_box_size: self.config.canonical_box_size,
            min_level: self.config.get_min_level(),
            level_count: self.strides.len(),
        }
    }

    /// Selects the level for a box, and scales the box to that feature map.
    fn assign_to_level(&self, features: &Features, ImageBox { image_index, rect }: ImageBox) -> Roi {
        let level = self.get_level_assignment().select_index(&rect);
        let scale = if self.config.variant == RcnnVariant::OdApi {
            // The borders of the input map to the first and the last location, as with `align_corners`.
            let extent = get_spatial_size(features.levels[level].shape()).map(|side| side - 1).to_f32();
            let input_size = features.input_size.to_f32();
            [extent.width / input_size.width, extent.height / input_size.height]
        } else {
            [(self.strides[level] as f32).recip(); 2]
        };
        Roi { level, image: image_index, rect: rect.scale(scale) }
    }

    /// Returns logits `[R, 1, 1, K]` and deltas `[R, 1, 1, 4K]` for `boxes`. `dropout_rngs` has the RoI count and the
    /// generator of each image, and is empty in inference.
    pub(super) fn forward(
        &self,
        tape: &mut Tape,
        features: &Features,
        boxes: impl Iterator<Item = ImageBox>,
        dropout_rngs: &mut [(usize, Rng)],
    ) -> Result<PredictorOutput> {
        let roi_batch = RoiBatch {
            rois: boxes.map(|image_box| self.assign_to_level(features, image_box)).collect(),
            output_size: Size::square(self.config.roi_output_size),
            method: self.config.variant.get_constants().roi_method,
        };
        let roi_features = tape.roi_extract(&features.levels[..self.strides.len()], roi_batch)?;
        self.predict_from_rois(tape, roi_features, dropout_rngs)
    }

    /// Returns logits `[R, 1, 1, K]` and deltas `[R, 1, 1, 4K]` for `roi_features` `[R, S, S, C]`.
    pub(super) fn predict_from_rois(
        &self,
        tape: &mut Tape,
        mut roi_features: Var,
        dropout_rngs: &mut [(usize, Rng)],
    ) -> Result<PredictorOutput> {
        if self.config.roi_max_pool != [1, 1] {
            roi_features = tape.max_pool(&roi_features, self.config.get_roi_pool_geometry())?;
        }
        let dropout = self.box_config.dropout;
        let hidden = match &self.box_head {
            BoxHead::FullyConnected(layers) => layers.iter().try_fold(roi_features, |input, layer| {
                let output = tape.conv(layer, &input)?;
                tape.dropout(output, dropout, dropout_rngs)
            })?,
            BoxHead::BackboneStage(stage) => {
                let pooled = stage.forward(tape, roi_features).and_then(|output| tape.global_avg_pool(&output))?;
                tape.dropout(pooled, dropout, dropout_rngs)?
            }
        };
        self.predictor.forward(tape, &hidden)
    }

    /// Adds the classification loss and the box loss of `sampled_rois`, which has one list per image, to `tape`.
    pub(super) fn compute_losses(
        &self,
        tape: &mut Tape,
        features: &Features,
        sampled_rois: &[Vec<SampledRoi>],
        batch: &Batch,
    ) -> Result<()> {
        let constants = self.config.variant.get_constants();
        let coder = self.box_config.get_box_coder();
        let mut boxes = Vec::new();
        let mut class_targets = Vec::new();
        let mut box_targets = Vec::new();
        for (image_index, (rois, targets)) in sampled_rois.iter().zip(&batch.targets).enumerate() {
            for &SampledRoi { rect, target_index } in rois {
                let row = boxes.len();
                boxes.push(ImageBox { image_index, rect });
                let gt_instance = target_index.map(|index| &targets.instances[index]);
                let class = gt_instance.map_or(0, |instance| 1 + instance.class);
                class_targets.push(SparseTarget { row, column: 0, target: class });
                if let Some(instance) = gt_instance {
                    let deltas = coder.encode(&constants.get_roi_reference_box(rect), &instance.rect);
                    box_targets.push(SparseTarget { row, column: 4 * class, target: deltas });
                }
            }
        }
        let mut dropout_rngs = batch.derive_dropout_rngs(sampled_rois.iter().map(Vec::len));
        let output = self.forward(tape, features, boxes.into_iter(), &mut dropout_rngs)?;

        let [class_weight, box_weight] = self.box_config.loss_weights;
        let sample_count = class_targets.len();
        let class_count = output.logits.tensor().channels();
        let kind = self.box_config.get_classification_loss();
        tape.add_loss(
            LossReduction { name: "class", weight: class_weight, normalizer: sample_count },
            &output.logits,
            &Loss::CrossEntropy { targets: class_targets, class_count, kind },
        )?;
        let normalizer = constants.get_box_loss_normalizer(sample_count, box_targets.len());
        tape.add_loss(
            LossReduction { name: "box", weight: box_weight, normalizer },
            &output.deltas,
            &Loss::SmoothL1 { targets: box_targets, beta: self.box_config.smooth_l1_beta },
        )
    }

    fn predict_proposals(
        &self,
        tape: &mut Tape,
        features: &Features,
        proposals: Vec<Proposal>,
    ) -> Result<Vec<ProposalPrediction>> {
        let boxes = proposals.iter().map(|proposal| ImageBox { image_index: 0, rect: proposal.rect });
        let output = self.forward(tape, features, boxes, &mut [])?;
        Tensor::copy_to_host(&[output.logits.tensor(), output.deltas.tensor()])?;
        let class_count = output.logits.tensor().channels();
        let logit_rows = output.logits.tensor().as_f32_slice()?.chunks(class_count);
        let delta_rows = output.deltas.tensor().as_f32_slice()?.as_chunks().0.chunks(class_count);
        let rows = proposals.into_iter().zip(logit_rows.zip(delta_rows));
        Ok(rows
            .map(|(proposal, (logits, deltas))| ProposalPrediction {
                proposal,
                logits: logits.into(),
                class_deltas: deltas.into(),
            })
            .collect())
    }

    /// Moves each proposal that may be an object by its deltas, averaged over the foreground classes by their
    /// probabilities, and predicts again. The logits of the result are the mean of both passes.
    fn refine_predictions(
        &self,
        tape: &mut Tape,
        features: &Features,
        predictions: &[ProposalPrediction],
        image_size: Size<f32>,
    ) -> Result<Vec<ProposalPrediction>> {
        let move_proposal = |prediction: &ProposalPrediction| {
            let ProposalPrediction { logits, class_deltas, .. } = prediction;
            let mut proposal = prediction.proposal;
            let probabilities = self.box_config.get_classification_loss().probabilities(logits);
            let mut delta_sums = [0.0; 4];
            let mut foreground_probability = 0.0;
            for (probability, deltas) in probabilities.zip(class_deltas).skip(1) {
                foreground_probability += probability;
                delta_sums.iter_mut().zip(deltas).for_each(|(sum, delta)| *sum += probability * delta);
            }
            let deltas = delta_sums.map(|sum| sum / foreground_probability);
            let reference = self.config.variant.get_constants().get_roi_reference_box(proposal.rect);
            proposal.rect =
                self.box_config.get_box_coder().decode(&reference, deltas, image_size, MIN_DETECTION_SIDE)?;
            (foreground_probability > MIN_REFINED_PROBABILITY).then_some(proposal)
        };
        let (proposals, first_logits): (Vec<_>, Vec<_>) =
            predictions.iter().filter_map(|prediction| Some((move_proposal(prediction)?, &prediction.logits))).unzip();
        let mut refined = self.predict_proposals(tape, features, proposals)?;
        for (prediction, first_logits) in refined.iter_mut().zip(first_logits) {
            prediction.logits.iter_mut().zip(first_logits).for_each(|(logit, first)| *logit = 0.5 * (*logit + first));
        }
        Ok(refined)
    }

    /// Returns a candidate for each of one image's `proposals` and each class that scores high enough.
    pub(super) fn decode_detections(
        &self,
        tape: &mut Tape,
        features: &Features,
        proposals: &[Proposal],
        options: &PredictOptions,
    ) -> Result<Candidates> {
        let constants = self.config.variant.get_constants();
        let coder = self.box_config.get_box_coder();
        let classification_loss = self.box_config.get_classification_loss();
        let elements_per_roi = self.config.roi_output_size.pow(2) * features.levels[0].tensor().channels();
        let min_score = self.box_config.compute_candidate_threshold(options.score_threshold);
        let mut candidates = Candidates::default();
        for chunk in proposals.chunks(MAX_ROI_CHUNK_ELEMENTS.div_ceil(elements_per_roi)) {
            let mut predictions = self.predict_proposals(tape, features, chunk.into())?;
            if self.config.refine_proposals {
                predictions = self.refine_predictions(tape, features, &predictions, options.image_size)?;
            }
            for ProposalPrediction { proposal, logits, class_deltas } in predictions {
                let reference = constants.get_roi_reference_box(proposal.rect);
                let foreground = classification_loss.probabilities(&logits).zip(class_deltas).skip(1);
                for (class, (score, deltas)) in foreground.enumerate() {
                    if score > min_score
                        && let Some(rect) = coder.decode(&reference, deltas, options.image_size, MIN_DETECTION_SIDE)
                    {
                        candidates.detections.push(Instance::new(rect, class, score));
                        candidates.marginal_flags.push(proposal.is_marginal);
                    }
                }
            }
        }
        Ok(candidates)
    }
}
