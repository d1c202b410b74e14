//! The layers that a family of set-prediction models supplies.

use checkrail_engine::{Result, Size, Tape, Var};

use crate::models::export::ExportContext;

/// The output of an encoder.
pub struct FeatureMap {
    /// `[N, H, W, C]`
    pub features: Var,
    /// For each image, the number of columns and rows, from the top left, that are not padding.
    pub valid_sizes: Vec<Size>,
}

#[derive(Clone, Copy)]
pub struct DecodeOptions {
    /// `G`. The first `G` groups of queries are decoded.
    pub group_count: usize,
    /// Whether the outputs include every decoder layer and the proposals, for their auxiliary losses.
    pub returns_auxiliary: bool,
}

impl DecodeOptions {
    pub const INFERENCE: Self = Self { group_count: 1, returns_auxiliary: false };
}

/// The output of a decoder layer. An image's queries are ordered by group.
pub struct QueryFeatures {
    /// The input of the class layer, `[N, 1, G * Q, C]`.
    pub features: Var,
    /// f32 `[N, 1, G * Q, 4]`: center x, center y, width and height, as fractions of the box frame.
    pub boxes: Var,
}

/// [`QueryFeatures`] after a class layer.
pub struct QueryPredictions {
    /// f32 `[N, 1, G * Q, K]`
    pub logits: Var,
    pub features: Var,
    pub boxes: Var,
}

pub struct DecoderOutputs {
    pub last_layer: QueryFeatures,
    /// The earlier layers, if `returns_auxiliary`.
    pub auxiliary_layers: Vec<QueryFeatures>,
    /// The queries that a two-stage model selected, if `returns_auxiliary`.
    pub proposals: Option<QueryPredictions>,
    /// The feature map `[N, H, W, C]` that the queries attend to.
    pub memory: Var,
}

/// A network from images to the features and boxes of its queries. The class layer is not part of it.
pub trait QueryNetwork: Send + Sync {
    /// Runs the layers for which [`is_encoder_param`](Self::is_encoder_param) holds, on the padded `images`
    /// `[N, height, width, 3]`. `image_sizes` are their sizes before padding. While those layers are frozen, the
    /// output is computed for one image at a time, cached, and padded with zeros to form a batch.
    fn encode(&self, tape: &mut Tape, images: Var, image_sizes: &[Size]) -> Result<FeatureMap>;

    /// Runs all other layers.
    fn decode(&self, tape: &mut Tape, feature_map: &FeatureMap, options: DecodeOptions) -> Result<DecoderOutputs>;

    /// Whether [`encode`](Self::encode) uses the parameter `name`.
    fn is_encoder_param(&self, name: &str) -> bool;

    /// Returns the size in pixels of which boxes are fractions, for an image of `image_size` in a batch whose feature
    /// map has `map_size` locations.
    fn compute_box_frame(&self, image_size: Size, map_size: Size) -> Size;

    /// Traces `encode` and `decode` for inference on the graph's input. Returns the placeholder of that input, and the
    /// outputs, whose box frame must be the unpadded image.
    fn trace(&self, context: &mut ExportContext) -> Result<(Var, DecoderOutputs)>;
}
