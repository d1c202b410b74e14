//! The two traits that a family of models implements, and the types in their signatures.

use std::collections::BTreeSet;

use checkrail_engine::{
    CostStats, ImageInput, ParamGroup, Params, Rect, Result, Rng, Shape, Size, Tape, Tensor, Var, derive_rng,
};
use rand::RngExt;

use super::export::{ExportContext, OnnxOutputs};
use super::set_prediction::{SetPredictor, StagingConfig};
use super::static_export::StaticOutputs;
use super::{Anchors, Architecture, BackboneConfig, Limits, SampledMatch, SelectedDetections};
use crate::structures::{MaskLogits, Targets};

/// The dimension of `C` in a feature map `[N, H, W, C]`.
pub(super) const CHANNEL_DIM: usize = 3;

/// The settings of a family, and everything that follows from them without running the network.
pub trait ModelConfig {
    /// Checks the rules between settings. Each setting is already within its declared range.
    fn check(&self, backbone_config: &BackboneConfig) -> checkrail_findings::Result<()>;

    /// Registers the model's parameters in `params`. `output_labels` names its `K` class outputs.
    fn build_model(
        &self,
        params: &mut Params,
        architecture: &Architecture,
        output_labels: &[String],
    ) -> Result<Box<dyn DetectionModel>>;

    fn get_weight_keys(&self) -> &'static WeightKeys;

    /// Returns the phrase that describes the layers in the plan, such as `levels 2 to 6`.
    fn format_summary(&self) -> String;

    /// Returns the side of the square image on which the cost of a forward pass is measured.
    fn get_profile_side(&self) -> usize;

    fn get_input_padding(&self, _backbone_config: &BackboneConfig) -> InputPadding {
        InputPadding::DEFAULT
    }

    /// Whether class output 0 is the background.
    fn has_background_class(&self) -> bool {
        false
    }

    /// Returns the anchors of an input that is padded to `input_size`, or `None` for an anchor-free model.
    fn generate_anchors(&self, _backbone_config: &BackboneConfig, _input_size: Size) -> Option<Anchors> {
        None
    }

    /// Returns `None` for a model without an RoI head.
    fn get_roi_counts(&self) -> Option<RoiCounts> {
        None
    }

    /// Returns the number of queries in inference, or `None` for a model without queries.
    fn count_queries(&self) -> Option<usize> {
        None
    }

    /// Returns `None` for a model that trains the same layers at every step.
    fn get_staging(&self) -> Option<&StagingConfig> {
        None
    }

    /// Lists the groups of `params` with their own learning rate or weight decay. The multiplier of the backbone's
    /// learning rate applies as well. `weight_decay` is the run's.
    fn list_param_groups(&self, _params: &Params, _weight_decay: f32) -> Vec<ParamGroup> {
        Vec::new()
    }

    /// Lists the keys of the settings that the choice of model determines, so that an override must not change them.
    fn list_fixed_keys(&self) -> &'static [&'static str] {
        &[]
    }

    /// Whether the ONNX graph stores the input's size, so that `imgsz` must be a width and a height.
    fn requires_fixed_export_size(&self) -> bool {
        false
    }

    fn predicts_boxes(&self) -> bool {
        true
    }

    /// Whether the model has a semantic segmentation head.
    fn predicts_masks(&self) -> bool {
        false
    }

    /// Whether the setting `instance_masks` may be true.
    fn supports_instance_masks(&self) -> bool {
        false
    }

    /// Removes the segmentation head. Returns `false`, and changes nothing, if the model has no other output.
    fn disable_masks(&mut self) -> bool {
        true
    }
}

/// The layers of a model. `images` is always the normalized, padded input `[N, height, width, 3]`.
pub trait DetectionModel: Send + Sync {
    /// Runs the forward pass and adds each loss to `tape`.
    fn compute_losses(&self, tape: &mut Tape, images: Var, batch: &Batch) -> Result<SampledTargets>;

    /// Returns the detections of each image, after the model's own NMS or top-k. The images have one size.
    fn predict(&self, tape: &mut Tape, images: Var, options: &PredictOptions) -> Result<Vec<RawPrediction>>;

    /// Adds the equivalent of [`predict`](Self::predict) to an ONNX graph.
    fn export<'a>(&self, context: &mut ExportContext<'a>) -> Result<OnnxOutputs<'a>>;

    /// Adds the layers and the box decoding to an ONNX graph with a fixed input size and a batch axis.
    fn export_static<'a>(&self, context: &mut ExportContext<'a>) -> Result<StaticOutputs<'a>>;

    /// Runs every layer once, and returns what `tape` measured.
    fn profile_forward(&self, tape: &mut Tape, images: Var) -> Result<ForwardCost>;

    /// Returns the model if it can be trained in stages.
    fn as_set_predictor(&self) -> Option<&SetPredictor> {
        None
    }
}

/// The constraints on the size of the network's input. Images are padded at the right and the bottom to satisfy them.
#[derive(Clone, Copy)]
pub struct InputPadding {
    pub size_divisibility: usize,
    pub min_side: usize,
}

impl InputPadding {
    /// On a smaller input, max pools without padding would give an empty feature map.
    pub const DEFAULT: Self = Self { size_divisibility: 1, min_side: 32 };
}

/// The maximum numbers of RoIs per image.
#[derive(Clone, Copy)]
pub struct RoiCounts {
    pub train: usize,
    pub inference: usize,
}

/// Returns the number of output channels of a layer in a weight file, or `None` if the file lacks the layer.
pub type OutChannelsFn<'a> = dyn Fn(&str) -> Option<usize> + 'a;

/// What the weight loader needs to know about a family's parameter names.
pub struct WeightKeys {
    /// The table that maps the parameter names to the tensor names of other frameworks.
    pub key_map: &'static str,
    /// The name prefixes of the layers whose outputs determine top-k, NMS or hard negative mining.
    pub selection_layers: &'static [&'static str],
    /// Returns the number of classes, without the background, in a weight file of this family.
    pub count_classes: fn(&OutChannelsFn) -> Option<usize>,
}

/// The inputs of a training step. Each list has one entry per image.
#[derive(Default)]
pub struct Batch {
    pub images: Vec<ImageInput>,
    pub targets: Vec<Targets>,
    /// For sampling anchors, RoIs and dropout masks.
    pub rngs: Vec<Rng>,
    /// The padded sides are also multiples of this, so that a GPU sees few distinct shapes.
    pub size_divisibility: Option<usize>,
    /// Matches object `i` to query `i` whatever the outputs, so that rounding errors cannot change the assignment.
    pub has_fixed_matching: bool,
}

impl Batch {
    /// Returns the generators for [`Tape::dropout`]. `row_counts` gives each image's length along the batch axis.
    pub(super) fn derive_dropout_rngs(&self, row_counts: impl Iterator<Item = usize>) -> Vec<(usize, Rng)> {
        row_counts.zip(self.derive_rngs("dropout")).collect()
    }

    /// Returns a generator for each image that is independent of those for any other `purpose`.
    pub(super) fn derive_rngs(&self, purpose: &'static str) -> impl Iterator<Item = Rng> {
        self.rngs.iter().map(move |rng| derive_rng(rng.clone().random(), purpose, []))
    }
}

/// A box that contributes to the losses of an RoI head.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct SampledRoi {
    pub rect: Rect,
    /// An index into the image's ground-truth instances; `None` for background.
    pub target_index: Option<usize>,
}

/// The random samples of a training step, for each image, so that a reference implementation can repeat the step.
#[derive(Default, serde::Serialize)]
pub struct SampledTargets {
    pub anchors: Vec<Vec<SampledMatch>>,
    pub rois: Vec<Vec<SampledRoi>>,
    /// The points `[x, y]` of RF-DETR-Seg's mask losses, which all images share.
    pub mask_points: Vec<[f32; 2]>,
}

/// The choices that a user makes at prediction time about which candidates become detections.
#[derive(Clone, Debug, Default)]
pub struct DetectionFilter {
    /// Replaces the model's NMS threshold. A set-prediction model applies NMS only with it.
    pub iou_threshold: Option<f32>,
    /// The indices of the classes to detect, or `None` for all.
    pub classes: Option<BTreeSet<usize>>,
}

impl DetectionFilter {
    pub const NONE: &Self = &Self { iou_threshold: None, classes: None };

    pub(crate) fn accepts_class(&self, class: usize) -> bool {
        self.classes.as_ref().is_none_or(|classes| classes.contains(&class))
    }
}

#[derive(Clone, Copy)]
pub struct PredictOptions<'a> {
    /// The size of the image before padding. Boxes are clipped to it.
    pub image_size: Size<f32>,
    /// Detections must score above this.
    pub score_threshold: f32,
    pub limits: Limits,
    pub filter: &'a DetectionFilter,
}

/// A model's output for one image or tile, in pixels of the network's input.
pub struct RawPrediction {
    pub selected: SelectedDetections,
    /// Whether more proposals would probably have found more objects.
    pub is_proposal_limited: bool,
    /// `[1, H, W, K]`. They cover the padded input.
    pub segmentation_logits: Option<Tensor>,
    /// For each of the selected detections, if the model has a mask head.
    pub mask_logits: Vec<MaskLogits>,
}

impl From<SelectedDetections> for RawPrediction {
    fn from(selected: SelectedDetections) -> Self {
        Self { selected, is_proposal_limited: false, segmentation_logits: None, mask_logits: Vec::new() }
    }
}

/// The cost of a forward pass.
#[derive(Clone, Copy, Default)]
pub struct ForwardCost {
    /// Of the layers that run on the whole image.
    pub per_image: CostStats,
    pub per_roi: CostStats,
    /// Of the layers of a set-prediction model's mask branch that run on the whole image.
    pub mask_features: CostStats,
    /// Of the mask head on one RoI.
    pub per_mask: CostStats,
    /// Of a transformer decoder, whose cost depends little on the size of the image.
    pub decoder: CostStats,
    /// The size of a set-prediction model's encoder output, in f32.
    pub encoding_bytes: f64,
    /// The size of the features and the boxes of its queries in inference, in f32.
    pub query_bytes: f64,
}

/// Returns `W x H` of a tensor `[N, H, W, C]`.
pub(super) fn get_spatial_size([_, height, width, _]: Shape) -> Size {
    Size::new(width, height)
}

/// Calls `predict` for each image of the batch, with its part `[1, H, W, C]` of each of `maps`.
pub(super) fn predict_each_image(
    tape: &mut Tape,
    maps: Vec<Var>,
    mut predict: impl FnMut(&mut Tape, Vec<Var>) -> Result<RawPrediction>,
) -> Result<Vec<RawPrediction>> {
    let image_count = maps.first().map_or(0, |map| map.shape()[0]);
    if image_count == 1 {
        return Ok(vec![predict(tape, maps)?]);
    }
    let predict_image = |index: usize| {
        let image_maps = maps.iter().map(|map| tape.slice(map, 0, index..index + 1)).collect::<Result<_>>()?;
        predict(tape, image_maps)
    };
    (0..image_count).map(predict_image).collect()
}
