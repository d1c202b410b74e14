//! Top-k selection of scored boxes. It has no gradient.

use rayon::prelude::*;

use crate::error::check_shape;
use crate::{Result, Tensor};

/// One anchor of one image's feature map.
#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct ScoredAnchor {
    pub score: f32,
    /// The flat index into that image's scores `[H, W, A]`.
    pub index: u32,
    /// The predicted box deltas.
    pub deltas: [f32; 4],
}

/// Keeps the `k` highest of the `(score, index)` pairs, in descending order. Ties go to the lower index.
pub fn retain_top_k(scored: &mut Vec<(f32, usize)>, k: usize) {
    let descending = |lhs: &(f32, usize), rhs: &(f32, usize)| rhs.0.total_cmp(&lhs.0).then(lhs.1.cmp(&rhs.1));
    if scored.len() > k {
        scored.select_nth_unstable_by(k, descending);
        scored.truncate(k);
    }
    scored.sort_unstable_by(descending);
}

/// Checks the `[scores, deltas]` of each level, and returns `(level, offset, length)` of each image's scores in it,
/// in the order of [`Backend::top_k_anchors`](crate::Backend::top_k_anchors).
pub(crate) fn list_score_segments(levels: &[[&Tensor; 2]]) -> Result<Vec<(usize, usize, usize)>> {
    let batch_size = levels.first().map_or(0, |[scores, _]| scores.shape()[0]);
    for [scores, deltas] in levels {
        let [_, height, width, anchor_count] = scores.shape();
        check_shape("top-k scores", [batch_size, height, width, anchor_count], scores.shape())?;
        check_shape("top-k deltas", [batch_size, height, width, 4 * anchor_count], deltas.shape())?;
    }
    let segments = (0..batch_size).flat_map(|image| {
        levels.iter().enumerate().map(move |(level, [scores, _])| {
            let length = scores.shape()[1..].iter().product();
            (level, image * length, length)
        })
    });
    Ok(segments.collect())
}

/// [`Backend::top_k_anchors`](crate::Backend::top_k_anchors) on the host.
pub(crate) fn top_k_anchors(levels: &[[&Tensor; 2]], k: usize) -> Result<Vec<Vec<ScoredAnchor>>> {
    let select = |(level, offset, length): (usize, usize, usize)| {
        let [scores, deltas] = levels[level];
        let mut scored: Vec<_> = scores.as_f32_slice()?[offset..][..length].iter().copied().zip(0..).collect();
        retain_top_k(&mut scored, k);
        let deltas = &deltas.as_f32_slice()?.as_chunks().0[offset..];
        let to_anchor =
            |(score, index): (f32, usize)| ScoredAnchor { score, index: index as u32, deltas: deltas[index] };
        Ok(scored.into_iter().map(to_anchor).collect())
    };
    list_score_segments(levels)?.into_par_iter().map(select).collect()
}
