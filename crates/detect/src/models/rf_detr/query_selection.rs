//! The first stage: each group of queries scores every token, and proposes boxes at its `Q` best tokens.

use checkrail_engine::{Conv2d, LayerNorm, Params, Result, Size, Tape, Tensor, TokenSelection, Var};

use super::RfDetrConfig;
use super::box_head::{apply_deltas, build_delta_head};
use crate::models::interface::{CHANNEL_DIM, get_spatial_size};
use crate::models::set_prediction::{QueryPredictions, build_class_layer};
use crate::models::transformer::{LAYER_NORM_EPSILON, Mlp, build_xavier_linear};

/// The prefix of the names of the groups' class layers, whose scores select the tokens.
pub const SCORER_PREFIX: &str = "enc_out_class_embed.";
const TOKEN_DIM: usize = 2;
/// The width and the height of each token's anchor, as a fraction of the feature map's.
const ANCHOR_SIDE: f32 = 0.05;

/// The inputs that all groups share.
struct Candidates {
    /// `[N, 1, H * W, C]`
    tokens: Var,
    /// f32 `[1, 1, H * W, 4]`
    anchors: Var,
}

impl Candidates {
    /// A token whose center is within 1% of the border is zeroed, and so is its anchor. It can still be selected. Only
    /// a map with a side of at least 50 has such tokens.
    fn new(tape: &mut Tape, memory: &Var) -> Result<Self> {
        let Size { width, height } = get_spatial_size(memory.shape());
        let token_count = width * height;
        let mut anchors = vec![[0.0; 4]; token_count];
        let mut validity_mask = vec![0.0; token_count];
        for index in 0..token_count {
            let x = ((index % width) as f32 + 0.5) / width as f32;
            let y = ((index / width) as f32 + 0.5) / height as f32;
            if x.min(y) > 0.01 && x.max(y) < 0.99 {
                anchors[index] = [x, y, ANCHOR_SIDE, ANCHOR_SIDE];
                validity_mask[index] = 1.0;
            }
        }
        let mut tokens = tape.flatten_tokens(memory)?;
        if validity_mask.contains(&0.0) {
            tokens = tape.mul(&tokens, &Var::constant(Tensor::new([1, 1, token_count, 1], &validity_mask)?))?;
        }
        Ok(Self { tokens, anchors: Var::constant(Tensor::new([1, 1, token_count, 4], anchors.as_flattened())?) })
    }
}

/// The layers of one group.
struct ProposalHead {
    projection: Conv2d,
    norm: LayerNorm,
    class_layer: Conv2d,
    box_head: Mlp,
}

impl ProposalHead {
    fn new(params: &mut Params, group: usize, config: &RfDetrConfig, output_labels: &[String]) -> Result<Self> {
        let channels = config.transformer.hidden_dim;
        let class_layer_name = format!("{SCORER_PREFIX}{group}");
        Ok(Self {
            projection: build_xavier_linear(params, &format!("enc_output.{group}"), [channels; 2])?,
            norm: LayerNorm::new(params, &format!("enc_output_norm.{group}"), channels, LAYER_NORM_EPSILON)?,
            class_layer: build_class_layer(params, &class_layer_name, config.to_predictor_config(), output_labels)?,
            box_head: build_delta_head(params, &format!("enc_out_bbox_embed.{group}"), channels)?,
        })
    }

    /// Returns `[features, logits]` of `tokens`.
    fn classify_tokens(&self, tape: &mut Tape, tokens: &Var) -> Result<[Var; 2]> {
        let projected = tape.conv(&self.projection, tokens)?;
        let features = tape.layer_norm(&self.norm, &projected)?;
        let logits = tape.conv(&self.class_layer, &features)?;
        Ok([features, logits])
    }

    /// Returns each token's highest logit, `[N, 1, H * W, 1]`, without a gradient.
    fn score_tokens(&self, tape: &mut Tape, tokens: &Var) -> Result<Var> {
        tape.with_no_grad(|tape| {
            let [_, logits] = self.classify_tokens(tape, tokens)?;
            tape.amax(&logits, &[CHANNEL_DIM])
        })
    }

    /// Runs the layers again, with gradients, on only the tokens of `selection`.
    fn propose(
        &self,
        tape: &mut Tape,
        candidates: &Candidates,
        selection: &TokenSelection,
    ) -> Result<QueryPredictions> {
        let tokens = tape.gather_tokens(&candidates.tokens, selection)?;
        let anchors = tape.gather_tokens(&candidates.anchors, selection)?;
        let [features, logits] = self.classify_tokens(tape, &tokens)?;
        let deltas = self.box_head.forward(tape, &features)?;
        Ok(QueryPredictions { logits, features, boxes: apply_deltas(tape, &anchors, &deltas)? })
    }
}

pub struct QuerySelector {
    /// One for each group.
    heads: Vec<ProposalHead>,
    query_count: usize,
}

impl QuerySelector {
    pub fn new(params: &mut Params, config: &RfDetrConfig, output_labels: &[String]) -> Result<Self> {
        let heads = (0..config.group_count).map(|group| ProposalHead::new(params, group, config, output_labels));
        Ok(Self { heads: heads.collect::<Result<_>>()?, query_count: config.transformer.query_count })
    }

    /// Returns the `G * Q` proposals of the first `group_count` groups for `memory` `[N, H, W, C]`. If there are fewer
    /// than `Q` tokens, they repeat.
    pub fn propose(&self, tape: &mut Tape, memory: &Var, group_count: usize) -> Result<QueryPredictions> {
        let candidates = Candidates::new(tape, memory)?;
        let heads = self.heads.iter().take(group_count);
        let scores = heads.map(|head| head.score_tokens(tape, &candidates.tokens)).collect::<Result<Vec<_>>>()?;
        // The host selects the tokens, and so waits for a GPU once for all groups.
        Tensor::copy_to_host(&Vec::from_iter(scores.iter().map(Var::tensor)))?;
        let mut logits = Vec::new();
        let mut features = Vec::new();
        let mut boxes = Vec::new();
        for (head, group_scores) in self.heads.iter().zip(&scores) {
            let selection = tape.top_k_tokens(group_scores, self.query_count)?;
            let proposals = head.propose(tape, &candidates, &selection)?;
            logits.push(proposals.logits);
            features.push(proposals.features);
            boxes.push(proposals.boxes);
        }
        Ok(QueryPredictions {
            logits: tape.cat(&logits, TOKEN_DIM)?,
            features: tape.cat(&features, TOKEN_DIM)?,
            boxes: tape.cat(&boxes, TOKEN_DIM)?,
        })
    }
}
