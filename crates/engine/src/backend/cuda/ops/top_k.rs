//! The anchors with the highest scores.

use crate::backend::cuda::launch::{BLOCK_SIZE, Cuda, Grid, words};
use crate::ops::top_k::list_score_segments;
use crate::{Result, ScoredAnchor, Tensor};

pub fn top_k_anchors(cuda: &Cuda, maps: &[[&Tensor; 2]], k: usize) -> Result<Vec<Vec<ScoredAnchor>>> {
    let mut segments = Vec::new();
    let mut output_lengths = Vec::new();
    let mut total_length = 0;
    for (map_index, start, length) in list_score_segments(maps)? {
        let [scores, deltas] = maps[map_index];
        let scores = cuda.f32_ptr(scores)? + (size_of::<f32>() * start) as u64;
        let deltas = cuda.f32_ptr(deltas)? + (size_of::<[f32; 4]>() * start) as u64;
        segments.extend(words![scores, deltas, length, length.min(k), total_length]);
        output_lengths.push(length.min(k));
        total_length += length.min(k);
    }
    let segments = cuda.device.upload(&segments)?;
    let keys = cuda.device.allocate(size_of::<u64>() * total_length)?;
    let anchors = cuda.device.allocate(size_of::<ScoredAnchor>() * total_length)?;
    cuda.launch(c"top_k_select", 1, Grid::with_large_blocks(output_lengths.len()), words![segments, keys])?;
    let max_length = output_lengths.iter().copied().max().unwrap_or(0);
    let grid = Grid::new([output_lengths.len(), max_length.div_ceil(BLOCK_SIZE), 1]);
    cuda.launch(c"top_k_sort", 1, grid, words![segments, keys, anchors])?;
    let mut anchors = cuda.device.download_vec::<ScoredAnchor>(&anchors, total_length)?.into_iter();
    Ok(output_lengths.into_iter().map(|length| anchors.by_ref().take(length).collect()).collect())
}
