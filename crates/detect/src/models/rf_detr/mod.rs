//! RF-DETR (Robinson et al. 2025), with the layers of the `rfdetr` package: a windowed DINOv2, a projector, query
//! selection and a deformable decoder. Training uses several independent groups of queries (Chen et al. 2023).
//!
//! Shapes: `N` images, `H x W` patches, `C` channels after the projector, `G` groups of `Q` queries, `K` classes.
//! Boxes are fractions of the padded input, since no layer masks the padding.

mod box_head;
mod config;
mod decoder;
mod param_groups;
pub(super) mod presets;
mod projector;
mod query_selection;
#[cfg(test)]
mod tests;

use box_head::{apply_deltas, build_delta_head};
use checkrail_engine::{Embedding, Error, Init, Params, Result, Size, Tape, Tensor, Var};
pub use config::RfDetrConfig;
use decoder::{Decoder, DecoderInputs};
use projector::Projector;
use query_selection::QuerySelector;

use super::backbone::vit::Vit;
use super::export::ExportContext;
use super::interface::{CHANNEL_DIM, get_spatial_size};
use super::set_prediction::{DecodeOptions, DecoderOutputs, FeatureMap, QueryFeatures, QueryNetwork};
use super::transformer::Mlp;
use super::{BACKBONE_PREFIX, BackboneConfig};

struct RfDetr {
    config: RfDetrConfig,
    vit: Vit,
    projector: Projector,
    query_selector: QuerySelector,
    /// Each query's input to the decoder.
    query_features: Embedding,
    /// Each query's box deltas from its proposal to its reference box.
    query_deltas: Embedding,
    decoder: Decoder,
    box_head: Mlp,
}

impl RfDetr {
    fn new(
        params: &mut Params,
        config: &RfDetrConfig,
        backbone_config: &BackboneConfig,
        output_labels: &[String],
    ) -> Result<Self> {
        let BackboneConfig { spec, frozen_stages, .. } = *backbone_config;
        let vit_spec = spec.vit.ok_or_else(|| Error::Argument(format!("the backbone {} is not a ViT", spec.name)))?;
        let channels = config.transformer.hidden_dim;
        let row_count = config.group_count * config.transformer.query_count;
        Ok(Self {
            config: config.clone(),
            vit: Vit::new(params, vit_spec, frozen_stages, config.to_vit_options())?,
            projector: Projector::new(params, config.tapped_blocks.len() * vit_spec.width, channels)?,
            query_selector: QuerySelector::new(params, config, output_labels)?,
            query_features: Embedding::new(params, "query_feat", row_count, channels, Init::Normal { std: 1.0 })?,
            query_deltas: Embedding::new(params, "refpoint_embed", row_count, 4, Init::Constant(0.0))?,
            decoder: Decoder::new(params, config)?,
            box_head: build_delta_head(params, "bbox_embed", channels)?,
        })
    }
}

impl QueryNetwork for RfDetr {
    /// The features are those of the tapped blocks, concatenated along the channels.
    fn encode(&self, tape: &mut Tape, images: Var, _: &[Size]) -> Result<FeatureMap> {
        let tapped_maps = self.vit.forward(tape, images)?;
        let features = tape.cat(&tapped_maps, CHANNEL_DIM)?;
        Ok(FeatureMap { valid_sizes: vec![get_spatial_size(features.shape()); features.shape()[0]], features })
    }

    fn decode(&self, tape: &mut Tape, feature_map: &FeatureMap, options: DecodeOptions) -> Result<DecoderOutputs> {
        let memory = self.projector.forward(tape, &feature_map.features)?;
        let [batch_size, _, _, channels] = memory.shape();
        let proposals = self.query_selector.propose(tape, &memory, options.group_count)?;

        let query_count = options.group_count * self.config.transformer.query_count;
        let query_deltas = tape.param(self.query_deltas.weight);
        let query_deltas = tape.slice(&query_deltas, 2, 0..query_count)?;
        let reference_boxes = apply_deltas(tape, &proposals.boxes.detach(), &query_deltas)?;
        let queries = tape.embedding(&self.query_features, &Vec::from_iter(0..query_count))?;
        let queries = tape.expand(&queries, [batch_size, 1, query_count, channels])?;
        let inputs = DecoderInputs { queries, reference_boxes: &reference_boxes, memory: &memory };
        let (last_output, auxiliary_outputs) = self.decoder.forward(tape, inputs, options)?;

        let mut predict_boxes = |features: Var| {
            let deltas = self.box_head.forward(tape, &features)?;
            Ok(QueryFeatures { boxes: apply_deltas(tape, &reference_boxes, &deltas)?, features })
        };
        Ok(DecoderOutputs {
            last_layer: predict_boxes(last_output)?,
            auxiliary_layers: auxiliary_outputs.into_iter().map(predict_boxes).collect::<Result<_>>()?,
            proposals: options.returns_auxiliary.then_some(proposals),
            memory,
        })
    }

    fn is_encoder_param(&self, name: &str) -> bool {
        name.starts_with(BACKBONE_PREFIX)
    }

    fn compute_box_frame(&self, _: Size, map_size: Size) -> Size {
        map_size.map(|side| side * self.config.patch_size)
    }

    fn trace(&self, context: &mut ExportContext) -> Result<(Var, DecoderOutputs)> {
        let image_size = (context.fixed_image_size)
            .ok_or_else(|| Error::Argument("RF-DETR is traced at one size, but `imgsz` is not exact".into()))?;
        let input_size = image_size.map(|side| side.next_multiple_of(self.config.compute_size_divisibility()));
        let images = context.trace_image(input_size)?;
        let tape = &mut context.tape;
        let feature_map = self.encode(tape, images.clone(), &[image_size])?;
        let mut outputs = self.decode(tape, &feature_map, DecodeOptions::INFERENCE)?;
        let Size { width, height } = input_size.zip_with(image_size, |padded, side| padded as f32 / side as f32);
        let frame_scales = Var::constant(Tensor::from_slice(&[width, height, width, height])?);
        outputs.last_layer.boxes = tape.mul(&outputs.last_layer.boxes, &frame_scales)?;
        Ok((images, outputs))
    }
}
