//! Detection as set prediction (Carion et al. 2020): each query gives one box, and training matches queries to objects
//! one to one. DETR and RF-DETR share everything here, and each supplies a [`QueryNetwork`].
//!
//! Shapes: `N` images, `H x W` locations of the feature map, `C` channels, `G` groups of `Q` queries, `K` class outputs.

mod assignment;
mod class_logits;
mod config;
mod criterion;
mod frozen_outputs;
mod mask_branch;
mod network;
mod point_losses;
mod postprocess;
mod query_masks;
mod roi_masks;
mod staging;

use checkrail_engine::{Conv2d, Init, Params, Result, Size, Tape, Var};
pub use class_logits::ClassLogits;
pub use config::TransformerConfig;
pub use criterion::ClassCriterion;
pub use frozen_outputs::{CacheCapacity, FrozenLayers, FrozenOutputCache};
pub use mask_branch::MaskBranch;
use mask_branch::MaskInputs;
pub use network::{DecodeOptions, DecoderOutputs, FeatureMap, QueryFeatures, QueryNetwork, QueryPredictions};
use point_losses::PointSampler;
pub use query_masks::{QUERY_PROJECTION_LAYER, QueryMaskHead};
pub use roi_masks::RoiMaskBranch;
pub use staging::{StagingConfig, TrainedLayers};

use super::export::{ExportContext, OnnxOutputs};
use super::interface::predict_each_image;
use super::static_export::StaticOutputs;
use super::{Batch, DetectionModel, ForwardCost, PredictOptions, RawPrediction, SampledTargets, is_placeholder_label};

/// The name of the class layer.
pub const CLASS_LAYER_NAME: &str = "class_embed";
/// The initial probability of each class under a sigmoid, so that the negatives do not dominate the first steps.
const PRIOR_PROBABILITY: f32 = 0.01;

#[derive(Clone, Copy)]
pub struct SetPredictorConfig {
    pub class_criterion: ClassCriterion,
    /// The weight of the class cost in the assignment.
    pub class_cost: f32,
    /// `C` of the queries.
    pub hidden_dim: usize,
    /// `G` in training. Inference uses the first group.
    pub group_count: usize,
}

/// A [`QueryNetwork`] and its class layer.
pub struct SetPredictor {
    network: Box<dyn QueryNetwork>,
    class_layer: Conv2d,
    /// The number of classes that are reported. The outputs after them only take part in the softmax.
    class_count: usize,
    config: SetPredictorConfig,
    mask_branch: Option<MaskBranch>,
}

/// Registers a linear layer from the queries' features to `output_labels`.
pub fn build_class_layer(
    params: &mut Params,
    name: &str,
    config: SetPredictorConfig,
    output_labels: &[String],
) -> Result<Conv2d> {
    let layer = Conv2d::linear(params, name, [config.hidden_dim, output_labels.len()], 1)?;
    let layer = layer.with_output_labels(params, output_labels, 1).output_f32();
    let prior_logit = (PRIOR_PROBABILITY / (1.0 - PRIOR_PROBABILITY)).ln();
    Ok(match config.class_criterion {
        ClassCriterion::Softmax => layer,
        ClassCriterion::IouAware => layer.with_bias_init(params, Init::Constant(prior_logit)),
    })
}

impl SetPredictor {
    pub fn new(
        params: &mut Params,
        network: impl QueryNetwork + 'static,
        config: SetPredictorConfig,
        output_labels: &[String],
    ) -> Result<Self> {
        let class_layer = build_class_layer(params, CLASS_LAYER_NAME, config, output_labels)?;
        let class_labels = output_labels.iter().skip(config.class_criterion.get_first_label());
        let class_count = class_labels.take_while(|label| !is_placeholder_label(label)).count();
        Ok(Self { network: Box::new(network), class_layer, class_count, config, mask_branch: None })
    }

    pub fn with_mask_branch(self, mask_branch: Option<MaskBranch>) -> Self {
        Self { mask_branch, ..self }
    }

    /// Returns the smallest stage in which the parameter `name` is trained.
    pub fn find_first_stage(&self, name: &str) -> TrainedLayers {
        if name.starts_with(CLASS_LAYER_NAME) {
            TrainedLayers::ClassLayer
        } else if self.network.is_encoder_param(name) {
            TrainedLayers::All
        } else {
            TrainedLayers::Decoder
        }
    }

    fn classify(&self, tape: &mut Tape, QueryFeatures { features, boxes }: QueryFeatures) -> Result<QueryPredictions> {
        Ok(QueryPredictions { logits: tape.conv(&self.class_layer, &features)?, features, boxes })
    }

    /// Returns the predictions of every decoder layer and the proposals, for all groups, and the decoder's memory.
    fn decode_for_training(&self, tape: &mut Tape, feature_map: &FeatureMap) -> Result<(Vec<QueryPredictions>, Var)> {
        let options = DecodeOptions { group_count: self.config.group_count, returns_auxiliary: true };
        let DecoderOutputs { last_layer, auxiliary_layers, proposals, memory } =
            self.network.decode(tape, feature_map, options)?;
        let layers = auxiliary_layers.into_iter().chain([last_layer]).map(|layer| self.classify(tape, layer));
        Ok((layers.chain(proposals.map(Ok)).collect::<Result<_>>()?, memory))
    }

    fn decode_for_inference(&self, tape: &mut Tape, feature_map: &FeatureMap) -> Result<QueryFeatures> {
        Ok(self.network.decode(tape, feature_map, DecodeOptions::INFERENCE)?.last_layer)
    }

    fn compute_box_frame(&self, image_size: Size, feature_map: &FeatureMap) -> Size<f32> {
        self.network.compute_box_frame(image_size, feature_map.features.tensor().spatial_size()).to_f32()
    }

    /// Runs the decoder on `feature_map`, the encoding of `batch`, and adds each loss to `tape`. `get_images` returns
    /// the network's input, which only a mask branch needs.
    fn add_decoder_losses(
        &self,
        tape: &mut Tape,
        feature_map: &FeatureMap,
        batch: &Batch,
        get_images: impl FnOnce(&Tape) -> Result<Var>,
    ) -> Result<SampledTargets> {
        let (predictions, memory) = self.decode_for_training(tape, feature_map)?;
        let box_frames =
            Vec::from_iter(batch.images.iter().map(|image| self.compute_box_frame(image.size(), feature_map)));
        let mut point_sampler = None;
        match &self.mask_branch {
            Some(MaskBranch::Roi(branch)) => {
                let pyramids = branch.compute_pyramids(tape, &get_images(tape)?, &memory)?;
                branch.head.add_loss(tape, &pyramids, batch, &[])?;
            }
            Some(MaskBranch::Query(head)) => {
                let input_size = get_images(tape)?.tensor().spatial_size();
                point_sampler = Some(PointSampler::new(tape, head, &memory, input_size, batch)?);
            }
            None => {}
        }
        criterion::add_losses(tape, &predictions, batch, &box_frames, self.config, point_sampler.as_ref())?;
        Ok(SampledTargets {
            mask_points: point_sampler.map_or(Vec::new(), |sampler| sampler.points),
            ..SampledTargets::default()
        })
    }

    /// Returns the detections of the one image that `feature_map` encodes. `get_images` is as in
    /// [`add_decoder_losses`](Self::add_decoder_losses).
    fn predict_from_feature_map(
        &self,
        tape: &mut Tape,
        feature_map: &FeatureMap,
        options: &PredictOptions,
        get_images: impl FnOnce(&Tape) -> Result<Var>,
    ) -> Result<RawPrediction> {
        let DecoderOutputs { last_layer, memory, .. } =
            self.network.decode(tape, feature_map, DecodeOptions::INFERENCE)?;
        let predictions = self.classify(tape, last_layer)?;
        let box_frame = self.compute_box_frame(options.image_size.map(|side| side as usize), feature_map);
        let (selected, query_indices) = self.select_queries(tape.backend, &predictions, box_frame, options)?;
        let Some(branch) = &self.mask_branch else { return Ok(selected.into()) };
        let inputs = MaskInputs { images: get_images(tape)?, memory, queries: predictions.features };
        let mask_logits = branch.predict(tape, &inputs, &selected.detections, &query_indices)?;
        Ok(RawPrediction { mask_logits, ..selected.into() })
    }
}

fn count_f32_bytes(value: &Var) -> f64 {
    (size_of::<f32>() * value.tensor().element_count()) as f64
}

impl DetectionModel for SetPredictor {
    fn compute_losses(&self, tape: &mut Tape, images: Var, batch: &Batch) -> Result<SampledTargets> {
        tape.enable_compact_activations();
        let image_sizes = Vec::from_iter(batch.images.iter().map(|image| image.size()));
        let feature_map = self.network.encode(tape, images.clone(), &image_sizes)?;
        self.add_decoder_losses(tape, &feature_map, batch, |_| Ok(images))
    }

    fn predict(&self, tape: &mut Tape, images: Var, options: &PredictOptions) -> Result<Vec<RawPrediction>> {
        let image_sizes = vec![options.image_size.map(|side| side as usize); images.shape()[0]];
        let FeatureMap { features, valid_sizes } = self.network.encode(tape, images.clone(), &image_sizes)?;
        predict_each_image(tape, vec![features, images], |tape, maps| {
            let feature_map = FeatureMap { features: maps[0].clone(), valid_sizes: valid_sizes[..1].into() };
            self.predict_from_feature_map(tape, &feature_map, options, |_| Ok(maps[1].clone()))
        })
    }

    fn export_static<'a>(&self, context: &mut ExportContext<'a>) -> Result<StaticOutputs<'a>> {
        let (_, DecoderOutputs { last_layer, .. }) = self.network.trace(context)?;
        let predictions = self.classify(&mut context.tape, last_layer)?;
        self.export_static_queries(context, &predictions)
    }

    fn export<'a>(&self, context: &mut ExportContext<'a>) -> Result<OnnxOutputs<'a>> {
        let (images, DecoderOutputs { last_layer, memory, .. }) = self.network.trace(context)?;
        let predictions = self.classify(&mut context.tape, last_layer)?;
        let (detections, query_indices) = self.export_selection(context, &predictions)?;
        let inputs = MaskInputs { images, memory, queries: predictions.features };
        let mask_logits =
            self.mask_branch.as_ref().map(|branch| branch.export(context, &inputs, &detections, query_indices));
        Ok(OnnxOutputs {
            mask_logits: mask_logits.transpose()?,
            detections: Some(detections),
            segmentation_logits: None,
        })
    }

    fn profile_forward(&self, tape: &mut Tape, images: Var) -> Result<ForwardCost> {
        tape.enable_compact_activations();
        let image_size = images.tensor().spatial_size();
        let feature_map = self.network.encode(tape, images.clone(), &[image_size])?;
        let per_image = tape.take_cost_stats();
        let mut cost =
            ForwardCost { per_image, encoding_bytes: count_f32_bytes(&feature_map.features), ..ForwardCost::default() };
        let (queries, memory) = if tape.is_training() {
            let (mut predictions, memory) = self.decode_for_training(tape, &feature_map)?;
            (predictions.swap_remove(0).features, memory)
        } else {
            let DecoderOutputs { last_layer, memory, .. } =
                self.network.decode(tape, &feature_map, DecodeOptions::INFERENCE)?;
            cost.query_bytes = count_f32_bytes(&last_layer.features) + count_f32_bytes(&last_layer.boxes);
            (last_layer.features, memory)
        };
        cost.decoder = tape.take_cost_stats();
        if let Some(branch) = &self.mask_branch {
            branch.profile(tape, &MaskInputs { images, memory, queries }, &mut cost)?;
        }
        Ok(cost)
    }

    fn as_set_predictor(&self) -> Option<&SetPredictor> {
        Some(self)
    }
}
