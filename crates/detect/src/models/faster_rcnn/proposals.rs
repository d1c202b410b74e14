//! Turns the RPN's dense outputs into proposals: top-k, box decoding and NMS on each level, then top-k over the levels.

use checkrail_engine::{Backend, Rect, Result, ScoredAnchor, Size};
use rayon::prelude::*;

use super::FasterRcnnConfig;
use super::proposal_limit::is_marginal_rank;
use super::rpn::RpnOutput;
use crate::models::anchors::AnchorGrid;
use crate::models::nms::apply_batched_nms;

/// Proposals with a shorter side, in pixels, are dropped.
pub const MIN_PROPOSAL_SIDE: f32 = 1e-3;

#[derive(Clone, Copy)]
pub struct Proposal {
    pub rect: Rect,
    logit: f32,
    /// Whether it ranks in the last tenth that a limit kept: its level's before NMS, or its image's after NMS.
    pub is_marginal: bool,
}

pub struct ProposalGenerator<'a> {
    config: &'a FasterRcnnConfig,
    rpn_output: &'a RpnOutput<'a>,
    /// Per level.
    pre_nms_top_n: usize,
    /// Per image.
    post_nms_top_n: usize,
}

impl<'a> ProposalGenerator<'a> {
    pub fn for_training(config: &'a FasterRcnnConfig, rpn_output: &'a RpnOutput<'a>) -> Self {
        let post_nms_top_n = config.rpn_post_nms_top_n_train;
        let pre_nms_top_n = config.variant.get_constants().pre_nms_top_n_train.max(post_nms_top_n);
        Self { config, rpn_output, pre_nms_top_n, post_nms_top_n }
    }

    /// `multiplier` raises both limits of `config`, up to the number of anchors.
    pub fn for_inference(config: &'a FasterRcnnConfig, rpn_output: &'a RpnOutput<'a>, multiplier: usize) -> Self {
        let scale_limit = |limit: usize| limit.saturating_mul(multiplier).min(limit.max(rpn_output.anchors.count));
        Self {
            config,
            rpn_output,
            pre_nms_top_n: scale_limit(config.get_pre_nms_top_n_test()),
            post_nms_top_n: scale_limit(config.rpn_post_nms_top_n_test),
        }
    }

    /// Returns the logits and the boxes of those `scored_anchors` of `grid` that decode to a valid box.
    fn decode_boxes(
        &self,
        scored_anchors: Vec<ScoredAnchor>,
        grid: &AnchorGrid,
        image_size: Size<f32>,
    ) -> (Vec<f32>, Vec<Rect>) {
        let constants = self.config.variant.get_constants();
        let decoded = scored_anchors.into_iter().filter_map(|ScoredAnchor { score, index, deltas }| {
            let reference = constants.get_anchor_reference_box(grid.get_anchor(index as usize), image_size);
            Some((score, constants.rpn_box_coder.decode(&reference, deltas, image_size, MIN_PROPOSAL_SIDE)?))
        });
        decoded.unzip()
    }

    /// Returns the proposals of each image in descending order of objectness. `image_sizes` are before padding.
    pub fn generate(&self, backend: &dyn Backend, image_sizes: &[Size<f32>]) -> Result<Vec<Vec<Proposal>>> {
        let RpnOutput { anchors, levels } = self.rpn_output;
        let grids = anchors.grids();
        let level_count = grids.len();
        let level_tensors: Vec<_> = levels.iter().map(|level| [level.logits.tensor(), level.deltas.tensor()]).collect();
        // These lists have one entry for each image and level, at `image_index * level_count + level`.
        let (logits, boxes): (Vec<_>, Vec<_>) = (backend.top_k_anchors(&level_tensors, self.pre_nms_top_n)?)
            .into_par_iter()
            .enumerate()
            .map(|(list_index, scored_anchors)| {
                self.decode_boxes(
                    scored_anchors,
                    &grids[list_index % level_count],
                    image_sizes[list_index / level_count],
                )
            })
            .unzip();
        let keep_indices = apply_batched_nms(backend, &boxes, self.config.rpn_nms_threshold, self.post_nms_top_n)?;

        let merge_levels = |image_index: usize| {
            let mut proposals = Vec::new();
            for (list_index, grid) in (image_index * level_count..).zip(grids) {
                let is_level_truncated = grid.count_anchors() > self.pre_nms_top_n;
                proposals.extend(keep_indices[list_index].iter().map(|&rank| Proposal {
                    rect: boxes[list_index][rank],
                    logit: logits[list_index][rank],
                    is_marginal: is_level_truncated && is_marginal_rank(rank, boxes[list_index].len()),
                }));
            }
            proposals.sort_by(|first, second| second.logit.total_cmp(&first.logit));
            proposals.truncate(self.post_nms_top_n);
            for (rank, proposal) in proposals.iter_mut().enumerate() {
                proposal.is_marginal |=
                    anchors.count > self.post_nms_top_n && is_marginal_rank(rank, self.post_nms_top_n);
            }
            proposals
        };
        Ok((0..image_sizes.len()).into_par_iter().map(merge_levels).collect())
    }
}
