//! Faster R-CNN (Ren et al. 2015), on an FPN or on the single feature map C4, with torchvision's parameter names.
//!
//! Shapes: `N` images, `H x W` locations of a feature map, `C` channels, `A` anchors per location, `R` RoIs, `S x S`
//! bins of an RoI, `K` classes including the background at index 0. Level `l` has stride `2^l`.

mod config;
mod export;
mod feature_extractor;
pub(super) mod presets;
mod proposal_limit;
mod proposals;
mod roi_heads;
mod rpn;
mod sampling;
mod simple_pyramid;
mod static_export;
mod variant;

use checkrail_engine::{Params, Rect, Result, Size, Tape, Var, derive_rng};
pub use config::FasterRcnnConfig;
use feature_extractor::FeatureExtractor;
use proposal_limit::MarginalProposals;
use proposals::ProposalGenerator;
use rayon::prelude::*;
pub use roi_heads::MAX_ROI_CHUNK_ELEMENTS;
use roi_heads::{ImageBox, RoiHeads};
use rpn::Rpn;
pub use variant::RcnnVariant;

use super::export::{ExportContext, OnnxOutputs};
use super::interface::{get_spatial_size, predict_each_image};
use super::mask_head::{MaskHead, Pyramid};
use super::static_export::StaticOutputs;
use super::{
    Anchors, Architecture, BackboneConfig, Batch, BoxConfig, DetectionModel, ForwardCost, PredictOptions,
    RawPrediction, SampledTargets,
};

struct FasterRcnn {
    config: FasterRcnnConfig,
    backbone_config: BackboneConfig,
    box_config: BoxConfig,
    feature_extractor: FeatureExtractor,
    rpn: Rpn,
    roi_heads: RoiHeads,
    mask_head: Option<MaskHead>,
}

/// The output of the backbone and the FPN for a batch.
struct Features {
    /// One feature map `[N, H, W, C]` for each level, finest first.
    levels: Vec<Var>,
    anchors: Anchors,
    /// The size of the padded input.
    input_size: Size,
}

impl FasterRcnn {
    fn new(
        params: &mut Params,
        config: &FasterRcnnConfig,
        architecture: &Architecture,
        output_labels: &[String],
    ) -> Result<Self> {
        let feature_extractor = FeatureExtractor::new(params, config, &architecture.backbone_config)?;
        let channels = feature_extractor.out_channels;
        let rpn = Rpn::new(params, config, channels)?;
        let roi_heads = RoiHeads::new(params, config, architecture, channels, output_labels)?;
        Ok(Self {
            config: config.clone(),
            backbone_config: architecture.backbone_config.clone(),
            box_config: architecture.box_config.clone(),
            feature_extractor,
            rpn,
            roi_heads,
            mask_head: MaskHead::new(params, architecture, channels, output_labels)?,
        })
    }

    fn get_mask_pyramid(&self, features: &Features) -> Pyramid {
        Pyramid {
            levels: features.levels.iter().take(self.roi_heads.strides.len()).cloned().collect(),
            min_level: self.config.get_min_level(),
        }
    }

    fn extract_features(&self, tape: &mut Tape, images: Var) -> Result<Features> {
        let input_size = get_spatial_size(images.shape());
        let levels = self.feature_extractor.forward(tape, images)?;
        let level_sizes = levels.iter().map(|level| get_spatial_size(level.shape()));
        let anchors = self.config.generate_level_anchors(&self.backbone_config, input_size, level_sizes);
        Ok(Features { levels, anchors, input_size })
    }

    fn predict_image(&self, tape: &mut Tape, features: Features, options: &PredictOptions) -> Result<RawPrediction> {
        let proposal_multiplier = options.limits.proposal_multiplier;
        let rpn_output = self.rpn.forward_dense(tape, &features)?;
        let proposals = ProposalGenerator::for_inference(&self.config, &rpn_output, proposal_multiplier)
            .generate(tape.backend, &[options.image_size])?
            .concat();
        drop(rpn_output);
        let candidates = self.roi_heads.decode_detections(tape, &features, &proposals, options)?;

        let proposal_limit = self.config.rpn_post_nms_top_n_test.saturating_mul(proposal_multiplier);
        let marginal = MarginalProposals::new(&candidates.detections, &candidates.marginal_flags, proposal_limit);
        let selected = self.box_config.postprocess_candidates(tape.backend, candidates.detections, options)?;
        let is_proposal_limited = marginal.indicates_missed_objects(&selected.detections);
        let mask_logits = self
            .mask_head
            .as_ref()
            .map(|head| head.predict(tape, &[self.get_mask_pyramid(&features)], &selected.detections));
        Ok(RawPrediction {
            is_proposal_limited,
            mask_logits: mask_logits.transpose()?.unwrap_or_default(),
            ..selected.into()
        })
    }
}

impl DetectionModel for FasterRcnn {
    fn compute_losses(&self, tape: &mut Tape, images: Var, batch: &Batch) -> Result<SampledTargets> {
        let config = &self.config;
        let features = self.extract_features(tape, images)?;
        let rpn_output = self.rpn.forward_dense(tape, &features)?;
        // A GPU computes the dense pass while the host matches anchors.
        tape.backend.flush_queue()?;
        let mut rngs = batch.rngs.clone();
        let anchors = (&batch.targets, &mut rngs)
            .into_par_iter()
            .enumerate()
            .map(|(image_index, (targets, rng))| {
                let get_logits = || rpn_output.get_image_logits(image_index);
                sampling::sample_anchors(&features.anchors, targets, get_logits, config, rng)
            })
            .collect::<Result<Vec<_>>>()?;
        self.rpn.compute_losses(tape, &features, &anchors, batch)?;

        let image_sizes: Vec<Size<f32>> = batch.images.iter().map(|image| image.size().to_f32()).collect();
        let proposals = ProposalGenerator::for_training(config, &rpn_output).generate(tape.backend, &image_sizes)?;
        let rois: Vec<_> = (proposals, &batch.targets, &mut rngs)
            .into_par_iter()
            .map(|(proposals, targets, rng)| {
                sampling::sample_rois(proposals.iter().map(|proposal| proposal.rect).collect(), targets, config, rng)
            })
            .collect();
        self.roi_heads.compute_losses(tape, &features, &rois, batch)?;
        if let Some(head) = &self.mask_head {
            head.add_loss(tape, &[self.get_mask_pyramid(&features)], batch, &rois)?;
        }
        Ok(SampledTargets { anchors, rois, ..SampledTargets::default() })
    }

    fn predict(&self, tape: &mut Tape, images: Var, options: &PredictOptions) -> Result<Vec<RawPrediction>> {
        let Features { levels, anchors, input_size } = self.extract_features(tape, images)?;
        predict_each_image(tape, levels, |tape, levels| {
            self.predict_image(tape, Features { levels, anchors: anchors.clone(), input_size }, options)
        })
    }

    fn export_static<'a>(&self, context: &mut ExportContext<'a>) -> Result<StaticOutputs<'a>> {
        self.export_static_outputs(context)
    }

    fn export<'a>(&self, context: &mut ExportContext<'a>) -> Result<OnnxOutputs<'a>> {
        self.export_outputs(context)
    }

    fn profile_forward(&self, tape: &mut Tape, images: Var) -> Result<ForwardCost> {
        let features = self.extract_features(tape, images)?;
        self.rpn.forward_dense(tape, &features)?;
        let per_image = tape.take_cost_stats();
        let roi = ImageBox { image_index: 0, rect: Rect::new(0.0, 0.0, 8.0, 8.0) };
        self.roi_heads.forward(tape, &features, [roi].into_iter(), &mut [(1, derive_rng(0, "dropout", []))])?;
        let per_roi = tape.take_cost_stats();
        let per_mask = self.mask_head.as_ref().map(|head| head.profile_roi(tape, &[self.get_mask_pyramid(&features)]));
        Ok(ForwardCost {
            per_image,
            per_roi,
            per_mask: per_mask.transpose()?.unwrap_or_default(),
            ..ForwardCost::default()
        })
    }
}
