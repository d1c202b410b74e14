//! The layers and losses of the region proposal network (RPN).
//!
//! The losses depend on a few hundred anchors among many thousands. So the dense pass, which gives the proposals, runs
//! without gradients, and the layers run again on the patches around the sampled anchors. The gradient is the same.
//!
//! Shapes: `N` images, `H x W` locations of a level, `A` anchors per location.

use checkrail_engine::{
    ClassificationLoss, Conv2d, ConvGeometry, Init, Loss, LossReduction, Params, Rect, Result, Roi, RoiBatch,
    RoiMethod, Size, SparseTarget, Tape, Var,
};

use super::{FasterRcnnConfig, Features};
use crate::models::predictor::{BoxPredictor, PredictorOutput};
use crate::models::{Anchors, Batch, SampledMatch};

pub struct Rpn {
    config: FasterRcnnConfig,
    hidden_conv: Conv2d,
    predictor: BoxPredictor,
}

/// The result of the dense pass.
pub struct RpnOutput<'a> {
    pub anchors: &'a Anchors,
    /// For each level, objectness logits `[N, H, W, A]` and deltas `[N, H, W, 4A]`.
    pub levels: Vec<PredictorOutput>,
}

impl RpnOutput<'_> {
    /// Returns the `H * W * A` objectness logits of one image for each level. On a GPU, this waits for the device.
    pub fn get_image_logits(&self, image_index: usize) -> Result<Vec<&[f32]>> {
        let logits = self.levels.iter().zip(self.anchors.grids()).map(|(level, grid)| {
            let anchor_count = grid.count_anchors();
            Ok(&level.logits.tensor().as_f32_slice()?[image_index * anchor_count..][..anchor_count])
        });
        logits.collect()
    }
}

impl Rpn {
    pub fn new(params: &mut Params, config: &FasterRcnnConfig, in_channels: usize) -> Result<Self> {
        let hidden_channels = config.rpn_channels.unwrap_or(config.fpn_channels);
        let anchor_count = config.count_anchors_per_location();
        let mut build_conv = |name: &str, channels: [usize; 2], geometry: ConvGeometry| {
            Conv2d::with_bias(params, &format!("rpn.head.{name}"), channels, geometry, Init::Normal { std: 0.01 })
        };
        let geometry = ConvGeometry::square(config.rpn_kernel, 1).with_dilation(config.rpn_dilation);
        let conv = build_conv("conv.0.0", [in_channels, hidden_channels], geometry)?;
        let hidden_conv =
            if config.variant.get_constants().has_rpn_relu6 { conv.with_relu6() } else { conv.with_relu() };
        let pointwise = ConvGeometry::square(1, 1);
        let predictor = BoxPredictor {
            logits: build_conv("cls_logits", [hidden_channels, anchor_count], pointwise)?.output_f32(),
            deltas: build_conv("bbox_pred", [hidden_channels, 4 * anchor_count], pointwise)?.output_f32(),
        };
        Ok(Self { config: config.clone(), hidden_conv, predictor })
    }

    /// Maps `features` `[N, H, W, C]` to logits and deltas. `hidden_conv` is `self.hidden_conv`, padded or not.
    fn forward(&self, tape: &mut Tape, hidden_conv: Conv2d, features: &Var) -> Result<PredictorOutput> {
        let hidden = tape.conv(&hidden_conv, features)?;
        self.predictor.forward(tape, &hidden)
    }

    /// Runs the layers on every location of every level, without gradients.
    pub(super) fn forward_dense<'a>(&self, tape: &mut Tape, features: &'a Features) -> Result<RpnOutput<'a>> {
        let levels = tape.with_inference_mode(|tape| {
            features.levels.iter().map(|level| self.forward(tape, self.hidden_conv, level)).collect::<Result<_>>()
        })?;
        Ok(RpnOutput { anchors: &features.anchors, levels })
    }

    /// Adds the objectness loss and the box loss of `sampled_anchors`, which has one list per image, to `tape`.
    pub(super) fn compute_losses(
        &self,
        tape: &mut Tape,
        features: &Features,
        sampled_anchors: &[Vec<SampledMatch>],
        batch: &Batch,
    ) -> Result<()> {
        let constants = self.config.variant.get_constants();
        let patch_size = Size::square(self.config.rpn_dilation * (self.config.rpn_kernel - 1) + 1);
        let mut patches = Vec::new();
        let mut class_targets = Vec::new();
        let mut box_targets = Vec::new();
        for (image_index, samples) in sampled_anchors.iter().enumerate() {
            let image_size = batch.images[image_index].size().to_f32();
            for &SampledMatch { index, target_index } in samples {
                let anchor = features.anchors.locate_anchor(index);
                let row = patches.len();
                let center = [anchor.column as f32 + 0.5, anchor.row as f32 + 0.5];
                let rect = Rect::from_center_size(center, patch_size.to_f32());
                patches.push(Roi { level: anchor.level, image: image_index, rect });
                // With one logit per anchor, class 0 is foreground, and class 1 is out of range, so its target is 0.
                let class = usize::from(target_index.is_none());
                class_targets.push(SparseTarget { row, column: anchor.cell_anchor_index, target: class });
                if let Some(target_index) = target_index {
                    let reference = constants.get_anchor_reference_box(anchor.rect, image_size);
                    let gt_box = &batch.targets[image_index].instances[target_index].rect;
                    let deltas = constants.rpn_box_coder.encode(&reference, gt_box);
                    box_targets.push(SparseTarget { row, column: 4 * anchor.cell_anchor_index, target: deltas });
                }
            }
        }
        let roi_batch = RoiBatch { rois: patches, output_size: patch_size, method: RoiMethod::IntegerPatch };
        let patch_features = tape.roi_extract(&features.levels, roi_batch)?;
        let output = self.forward(tape, self.hidden_conv.without_padding(), &patch_features)?;

        let [class_weight, box_weight] = self.config.rpn_loss_weights;
        let sample_count = class_targets.len();
        tape.add_loss(
            LossReduction { name: "rpn_class", weight: class_weight, normalizer: sample_count },
            &output.logits,
            &Loss::CrossEntropy { targets: class_targets, class_count: 1, kind: ClassificationLoss::Sigmoid },
        )?;
        let normalizer = constants.get_box_loss_normalizer(sample_count, box_targets.len());
        tape.add_loss(
            LossReduction { name: "rpn_box", weight: box_weight, normalizer },
            &output.deltas,
            &Loss::SmoothL1 { targets: box_targets, beta: constants.rpn_smooth_l1_beta },
        )
    }
}
