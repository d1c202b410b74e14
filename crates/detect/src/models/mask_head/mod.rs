//! Mask R-CNN's mask head (He et al. 2017), with torchvision's parameter names. It needs only boxes and feature maps, so
//! Faster R-CNN, the anchor-free model and DETR share it.
//!
//! Shapes: `R` RoIs, `S x S` bins of an RoI, `M = 2S` cells along a side of a mask, `C` channels, `K` mask outputs.

mod config;
mod targets;

use checkrail_engine::{
    Conv2d, ConvGeometry, ConvTranspose2d, CostStats, Init, Loss, LossReduction, Params, Rect, Result, Roi, RoiBatch,
    RoiMethod, Size, Tape, Tensor, Var,
};
use checkrail_onnx::Attribute::Int;
use checkrail_onnx::Value;
pub use config::MaskConfig;
use rayon::prelude::*;
pub use targets::MAX_ROIS_PER_OBJECT;
use targets::{crop_mask, sample_jittered_rois};

use super::export::{ExportContext, OnnxDetections, OnnxMaskLogits};
use super::interface::CHANNEL_DIM;
use super::level_assignment::{LevelAssignment, export_roi_align};
use super::{Architecture, Batch, SampledRoi};
use crate::structures::{Instance, MaskLogits};

/// The start of the names of the head's parameters.
pub const MASK_HEAD_PREFIX: &str = "roi_heads.mask_";
pub const MASK_LOGIT_LAYER: &str = "roi_heads.mask_predictor.mask_fcn_logits";
/// Inference runs the head on this many RoIs at a time, which bounds its memory.
pub const MASK_CHUNK_SIZE: usize = 32;

/// Feature maps `[N, H, W, C]` of consecutive levels, finest first. Level `l` has stride `2^l`.
#[derive(Clone)]
pub struct Pyramid {
    pub levels: Vec<Var>,
    pub min_level: usize,
}

#[derive(Clone, Copy)]
struct MaskRoi {
    image_index: usize,
    rect: Rect,
    class: usize,
}

/// Its methods take `pyramids`, whose RoI features are summed.
pub struct MaskHead {
    config: MaskConfig,
    convs: Vec<Conv2d>,
    upsampling: ConvTranspose2d,
    logit_layer: Conv2d,
    /// The output of class 0, if each class has one.
    first_class_output: Option<usize>,
}

impl MaskHead {
    /// Returns `None` for a model without instance masks.
    pub fn new(
        params: &mut Params,
        architecture: &Architecture,
        in_channels: usize,
        output_labels: &[String],
    ) -> Result<Option<Self>> {
        let config @ MaskConfig { mask_channels: channels, instance_masks: true, .. } = architecture.mask_config else {
            return Ok(None);
        };
        let create_init = |fan: usize| Init::Normal { std: (2.0 / fan as f32).sqrt() };
        let convs = (0..config.mask_conv_count).map(|index| {
            let in_channels = if index == 0 { in_channels } else { channels };
            let name = format!("{MASK_HEAD_PREFIX}head.{index}.0");
            Ok(Conv2d::with_bias(
                params,
                &name,
                [in_channels, channels],
                ConvGeometry::square(3, 1),
                create_init(9 * in_channels),
            )?
            .with_relu())
        });
        let convs = convs.collect::<Result<_>>()?;
        let name = format!("{MASK_HEAD_PREFIX}predictor.conv5_mask");
        let geometry = ConvGeometry::square(2, 2).without_padding();
        let upsampling =
            ConvTranspose2d::new(params, &name, channels, channels, geometry, create_init(channels))?.with_relu();
        let output_count = if config.mask_per_class { output_labels.len() } else { 1 };
        let init = Init::Normal { std: 0.01 };
        let mut logit_layer =
            Conv2d::with_bias(params, MASK_LOGIT_LAYER, [channels, output_count], ConvGeometry::square(1, 1), init)?
                .output_f32();
        if config.mask_per_class {
            logit_layer = logit_layer.with_output_labels(params, output_labels, 1);
        }
        let first_class_output = config.mask_per_class.then_some(architecture.family.has_background_class().into());
        Ok(Some(Self { config, convs, upsampling, logit_layer, first_class_output }))
    }

    fn get_mask_size(&self) -> Size {
        Size::square(2 * self.config.mask_roi_size)
    }

    fn get_level_assignment(&self, pyramid: &Pyramid) -> LevelAssignment {
        LevelAssignment {
            canonical_box_size: self.config.mask_level4_size,
            min_level: pyramid.min_level,
            level_count: pyramid.levels.len(),
        }
    }

    /// Maps `roi_features`, one `[R, S, S, C]` for each pyramid, to logits `[R, M, M, K]`.
    fn predict_from_rois(&self, tape: &mut Tape, roi_features: &[Var]) -> Result<Var> {
        let sum =
            roi_features[1..].iter().try_fold(roi_features[0].clone(), |sum, features| tape.add(&sum, features))?;
        let hidden = self.convs.iter().try_fold(sum, |input, conv| tape.conv(conv, &input))?;
        let upsampled = tape.conv_transpose(&self.upsampling, &hidden)?;
        tape.conv(&self.logit_layer, &upsampled)
    }

    /// Returns the f32 logits `[R, 1, 1, M * M]` of each RoI's class.
    fn forward(&self, tape: &mut Tape, pyramids: &[Pyramid], rois: &[MaskRoi]) -> Result<Var> {
        let extract_features = |pyramid: &Pyramid| {
            let to_roi = |&MaskRoi { image_index, rect, .. }: &MaskRoi| {
                let level = self.get_level_assignment(pyramid).select_index(&rect);
                Roi { level, image: image_index, rect: rect.scale([compute_level_scale(pyramid, level); 2]) }
            };
            let output_size = Size::square(self.config.mask_roi_size);
            tape.roi_extract(
                &pyramid.levels,
                RoiBatch { rois: rois.iter().map(to_roi).collect(), output_size, method: RoiMethod::RoiAlign },
            )
        };
        let roi_features = pyramids.iter().map(extract_features).collect::<Result<Vec<_>>>()?;
        let mut logits = self.predict_from_rois(tape, &roi_features)?;
        let cell_count = self.get_mask_size().area();
        if let Some(first_output) = self.first_class_output {
            let output_count = logits.tensor().channels();
            let indices = (0..rois.len() * cell_count)
                .map(|cell| cell * output_count + first_output + rois[cell / cell_count].class);
            logits = tape.reshape(&logits, [1, 1, 1, logits.tensor().element_count()])?;
            logits = tape.index_select(&logits, CHANNEL_DIM, &Vec::from_iter(indices))?;
        }
        tape.reshape(&logits, [rois.len(), 1, 1, cell_count])
    }

    /// Adds the mask loss to `tape`. `box_head_rois` has a list for each image, or none in a model without a box head.
    pub fn add_loss(
        &self,
        tape: &mut Tape,
        pyramids: &[Pyramid],
        batch: &Batch,
        box_head_rois: &[Vec<SampledRoi>],
    ) -> Result<()> {
        let mut rois = Vec::new();
        let mut masks = Vec::new();
        for (image_index, (targets, mut rng)) in batch.targets.iter().zip(batch.derive_rngs("mask rois")).enumerate() {
            let sampled_rois = match self.config.max_mask_roi_count {
                Some(max_count) => sample_jittered_rois(targets, batch.images[image_index].size(), max_count, &mut rng),
                None => box_head_rois.get(image_index).cloned().unwrap_or_default(),
            };
            for SampledRoi { rect, target_index } in sampled_rois {
                if let Some(Instance { class, mask: Some(mask), .. }) =
                    target_index.map(|index| &targets.instances[index])
                {
                    rois.push(MaskRoi { image_index, rect, class: *class });
                    masks.push(mask);
                }
            }
        }
        let logits = self.forward(tape, pyramids, &rois)?;
        let mut targets = Tensor::full(logits.shape(), 0.0)?;
        let target_rows = targets.as_f32_slice_mut()?.par_chunks_mut(self.get_mask_size().area());
        (target_rows, &rois, masks).into_par_iter().for_each(|(output, roi, mask)| {
            crop_mask(mask, roi.rect, batch.images[roi.image_index].size(), self.config.mask_aligned, output);
        });
        let reduction =
            LossReduction { name: "mask", weight: self.config.mask_loss_weight, normalizer: targets.element_count() };
        tape.add_loss(
            reduction,
            &logits,
            &Loss::BinaryCrossEntropy { targets, lengths: vec![1; rois.len()], l1_weight: 0.0 },
        )
    }

    /// Returns the logits of each of one image's `detections`, over its box.
    pub fn predict(&self, tape: &mut Tape, pyramids: &[Pyramid], detections: &[Instance]) -> Result<Vec<MaskLogits>> {
        let size = self.get_mask_size();
        let mut masks = Vec::new();
        for chunk in detections.chunks(MASK_CHUNK_SIZE) {
            let rois = Vec::from_iter(chunk.iter().map(|&Instance { rect, class, .. }| MaskRoi {
                image_index: 0,
                rect,
                class,
            }));
            let logits = self.forward(tape, pyramids, &rois)?;
            let rows = rois.iter().zip(logits.tensor().as_f32_slice()?.chunks(size.area()));
            masks.extend(rows.map(|(roi, values)| MaskLogits { rect: roi.rect, size, values: values.into() }));
        }
        Ok(masks)
    }

    /// Returns the cost of one RoI. It resets the cost that `tape` has counted.
    pub fn profile_roi(&self, tape: &mut Tape, pyramids: &[Pyramid]) -> Result<CostStats> {
        tape.take_cost_stats();
        self.forward(tape, pyramids, &[MaskRoi { image_index: 0, rect: Rect::new(0.0, 0.0, 8.0, 8.0), class: 0 }])?;
        Ok(tape.take_cost_stats())
    }

    /// Returns a placeholder for the features `[R, S, S, C]` of `boxes`.
    fn export_roi_features<'a>(
        &self,
        context: &mut ExportContext<'a>,
        pyramid: &Pyramid,
        boxes: Value<'a>,
    ) -> Result<Var> {
        let side = self.config.mask_roi_size;
        let row_groups = self.get_level_assignment(pyramid).export_row_groups(boxes);
        let mut level_features = Vec::new();
        for (level, (feature_map, &rows)) in pyramid.levels.iter().zip(&row_groups).enumerate() {
            let rois = boxes.gather(0, rows) * compute_level_scale(pyramid, level);
            level_features.push(export_roi_align(context.exporter.export(feature_map)?, rois, side));
        }
        let original_order = (boxes.graph.concat(row_groups, 0) * -1_i64).top_k_indices(usize::MAX);
        let features = boxes.graph.concat(level_features, 0).gather(0, original_order);
        context.exporter.create_placeholder(features, [0, side, side, pyramid.levels[0].tensor().channels()])
    }

    /// The ONNX form of [`predict`](Self::predict).
    pub fn export<'a>(
        &self,
        context: &mut ExportContext<'a>,
        pyramids: &[Pyramid],
        detections: &OnnxDetections<'a>,
    ) -> Result<OnnxMaskLogits<'a>> {
        let roi_features = pyramids.iter().map(|pyramid| self.export_roi_features(context, pyramid, detections.boxes));
        let roi_features = roi_features.collect::<Result<Vec<_>>>()?;
        let logits = self.predict_from_rois(&mut context.tape, &roi_features)?;
        let logits = context.exporter.export(&logits)?;
        let values = match self.first_class_output {
            Some(first_output) => {
                let side = self.get_mask_size().width as i64;
                let outputs = (detections.classes + first_output as i64)
                    .unsqueeze([1, 2, 3])
                    .apply("Expand", &[&[1, 1, side, side]]);
                logits.apply_with_attributes("GatherElements", &[&outputs], vec![("axis", Int(1))])
            }
            None => logits,
        };
        Ok(OnnxMaskLogits { rects: detections.boxes, values: values.gather(1, 0_i64) })
    }
}

/// Returns the factor from pixels to the locations of feature map `index` of `pyramid`.
fn compute_level_scale(pyramid: &Pyramid, index: usize) -> f32 {
    ((1 << (pyramid.min_level + index)) as f32).recip()
}
