//! A one-stage detector that predicts one box, and one score for each class, at each location of an FPN. A score
//! estimates the IoU of its box.
//!
//! A box is coded relative to the location's *reference box*, a square that depends on the stride alone.
//!
//! Shapes: `N` images, `H x W` locations of a level, `K` classes.

mod assignment;
mod config;
mod losses;
pub(super) mod presets;

use checkrail_engine::{Conv2d, ConvGeometry, Init, Params, Result, Size, Tape, Var};
use checkrail_onnx::ElementType;
pub use config::AnchorFreeConfig;

use super::backbone::{Backbone, Layer, Stage, create_kaiming_fan_in_init};
use super::export::{
    CONV_TRACE_SIZE, ExportContext, HeadOutputs, OnnxOutputs, create_anchor_sizes, flatten_by_anchor, generate_anchors,
    postprocess_detections,
};
use super::fpn::Fpn;
use super::interface::{get_spatial_size, predict_each_image};
use super::mask_head::{MaskHead, Pyramid};
use super::predictor::{BoxPredictor, PredictorOutput, decode_dense_detections};
use super::static_export::{StaticOutputs, export_dense_candidates};
use super::{
    Anchors, Architecture, Batch, BoxConfig, DetectionModel, ForwardCost, PredictOptions, RawPrediction, SampledTargets,
};

const CLASS_LAYER_NAME: &str = "head.cls_logits";
const BOX_LAYER_NAME: &str = "head.bbox_pred";
/// The side of a reference box, in strides.
const REFERENCE_SIDE: f32 = 4.0;
/// The logit of a probability of 0.01, at which the many negatives do not dominate the first steps.
const INITIAL_CLASS_BIAS: f32 = -4.6;

struct AnchorFree {
    config: AnchorFreeConfig,
    box_config: BoxConfig,
    backbone: Backbone,
    fpn: Fpn,
    /// The hidden layers of the head.
    tower: Stage,
    predictor: BoxPredictor,
    mask_head: Option<MaskHead>,
}

fn list_strides([min_level, max_level]: [usize; 2]) -> impl Iterator<Item = usize> {
    (min_level..=max_level).map(|level| 1 << level)
}

/// Returns the reference boxes of a padded input of `input_size`.
fn generate_locations(fpn_levels: [usize; 2], input_size: Size) -> Anchors {
    let mut locations = Anchors::default();
    for stride in list_strides(fpn_levels) {
        let level_size = input_size.map(|side| side / stride);
        let stride = stride as f32;
        locations.add_level(level_size, [stride; 2], [stride / 2.0; 2], &[Size::square(REFERENCE_SIDE * stride)]);
    }
    locations
}

impl AnchorFree {
    fn new(
        params: &mut Params,
        config: &AnchorFreeConfig,
        architecture: &Architecture,
        output_labels: &[String],
    ) -> Result<Self> {
        let channels = config.fpn_channels;
        let backbone = Backbone::new(params, &architecture.backbone_config, config.fpn_levels[0])?;
        let fpn = Fpn::new(params, config.fpn_levels, &backbone.list_out_channels(), channels)?;
        let layers = (0..config.head_conv_count).map(|index| {
            let geometry = ConvGeometry::square(3, 1);
            let init = create_kaiming_fan_in_init(geometry, channels);
            let conv = Conv2d::with_bias(params, &format!("head.conv.{index}"), [channels; 2], geometry, init)?;
            Ok(Layer::Conv(conv.with_relu()))
        });
        let tower = Stage { layers: layers.collect::<Result<_>>()?, out_channels: channels };
        let mut build_output = |name: &str, out_channels: usize| {
            let init = Init::Normal { std: 0.001 };
            Conv2d::with_bias(params, name, [channels, out_channels], ConvGeometry::square(1, 1), init)
        };
        let logits = build_output(CLASS_LAYER_NAME, output_labels.len())?.output_f32();
        let deltas = build_output(BOX_LAYER_NAME, 4)?.output_f32();
        let logits = logits.with_bias_init(params, Init::Constant(INITIAL_CLASS_BIAS));
        let predictor = BoxPredictor { logits: logits.with_output_labels(params, output_labels, 1), deltas };
        Ok(Self {
            config: config.clone(),
            box_config: architecture.box_config.clone(),
            backbone,
            fpn,
            tower,
            predictor,
            mask_head: MaskHead::new(params, architecture, channels, output_labels)?,
        })
    }

    /// Returns logits `[N, H, W, K]` and deltas `[N, H, W, 4]` for each level, finest first, and the mask head's input.
    fn forward(&self, tape: &mut Tape, images: Var) -> Result<(Vec<PredictorOutput>, [Pyramid; 1])> {
        let levels = self.extract_levels(tape, images)?;
        self.forward_head(tape, levels)
    }

    fn extract_levels(&self, tape: &mut Tape, images: Var) -> Result<Vec<Var>> {
        let backbone_outputs = self.backbone.forward(tape, images)?;
        self.fpn.forward(tape, backbone_outputs)
    }

    fn forward_head(&self, tape: &mut Tape, levels: Vec<Var>) -> Result<(Vec<PredictorOutput>, [Pyramid; 1])> {
        let outputs = levels.iter().map(|features| {
            let hidden = self.tower.forward(tape, features.clone())?;
            self.predictor.forward(tape, &hidden)
        });
        Ok((outputs.collect::<Result<_>>()?, [Pyramid { levels, min_level: self.config.fpn_levels[0] }]))
    }

    fn generate_locations(&self, images: &Var) -> Anchors {
        generate_locations(self.config.fpn_levels, get_spatial_size(images.shape()))
    }
}

impl DetectionModel for AnchorFree {
    fn compute_losses(&self, tape: &mut Tape, images: Var, batch: &Batch) -> Result<SampledTargets> {
        let locations = self.generate_locations(&images);
        let (outputs, pyramids) = self.forward(tape, images)?;
        let anchors = self.add_losses(tape, &outputs, &locations, batch)?;
        if let Some(head) = &self.mask_head {
            head.add_loss(tape, &pyramids, batch, &[])?;
        }
        Ok(SampledTargets { anchors, ..SampledTargets::default() })
    }

    fn predict(&self, tape: &mut Tape, images: Var, options: &PredictOptions) -> Result<Vec<RawPrediction>> {
        let locations = self.generate_locations(&images);
        let levels = self.extract_levels(tape, images)?;
        predict_each_image(tape, levels, |tape, levels| {
            let (outputs, pyramids) = self.forward_head(tape, levels)?;
            let candidates = decode_dense_detections(&outputs, &locations, &self.box_config, false, options)?;
            let selected = self.box_config.postprocess_candidates(tape.backend, candidates, options)?;
            let mask_logits = self.mask_head.as_ref().map(|head| head.predict(tape, &pyramids, &selected.detections));
            Ok(RawPrediction { mask_logits: mask_logits.transpose()?.unwrap_or_default(), ..selected.into() })
        })
    }

    fn export_static<'a>(&self, context: &mut ExportContext<'a>) -> Result<StaticOutputs<'a>> {
        let images = context.trace_image(CONV_TRACE_SIZE)?;
        let locations = self.generate_locations(&images);
        let (outputs, _) = self.forward(&mut context.tape, images)?;
        export_dense_candidates(context, &outputs, &locations, &self.box_config, false)
    }

    fn export<'a>(&self, context: &mut ExportContext<'a>) -> Result<OnnxOutputs<'a>> {
        let graph = context.image_size.graph;
        let images = context.create_input_placeholder(CONV_TRACE_SIZE)?;
        let mut reference_boxes = Vec::new();
        let mut logits = Vec::new();
        let mut deltas = Vec::new();
        let (outputs, pyramids) = self.forward(&mut context.tape, images)?;
        for (output, stride) in outputs.iter().zip(list_strides(self.config.fpn_levels)) {
            let logit_map = context.exporter.export(&output.logits)?;
            let sizes = create_anchor_sizes(logit_map, &[Size::square(REFERENCE_SIDE * stride as f32)]);
            let stride = graph.constant(ElementType::F32, &[2], &[stride as f32; 2]);
            reference_boxes.push(generate_anchors(logit_map, stride, stride * 0.5_f32, sizes));
            logits.push(flatten_by_anchor(logit_map, output.logits.tensor().channels()));
            deltas.push(flatten_by_anchor(context.exporter.export(&output.deltas)?, 4));
        }
        let head_outputs = HeadOutputs {
            reference_boxes: graph.concat(reference_boxes, 0),
            logits: graph.concat(logits, 0),
            deltas: graph.concat(deltas, 0),
            has_background_class: false,
            has_class_specific_deltas: false,
        };
        let detections = postprocess_detections(head_outputs, &self.box_config, context);
        let mask_logits =
            self.mask_head.as_ref().map(|head| head.export(context, &pyramids, &detections)).transpose()?;
        Ok(OnnxOutputs { detections: Some(detections), mask_logits, segmentation_logits: None })
    }

    fn profile_forward(&self, tape: &mut Tape, images: Var) -> Result<ForwardCost> {
        let (_, pyramids) = self.forward(tape, images)?;
        let per_image = tape.cost_stats();
        let per_mask = self.mask_head.as_ref().map(|head| head.profile_roi(tape, &pyramids));
        Ok(ForwardCost { per_image, per_mask: per_mask.transpose()?.unwrap_or_default(), ..ForwardCost::default() })
    }
}
