//! Non-maximum suppression.

use crate::backend::cuda::launch::{Cuda, Grid, words};
use crate::{Rect, Result};

pub fn batched_nms(cuda: &Cuda, lists: &[Vec<Rect>], iou_threshold: f32, max_count: usize) -> Result<Vec<Vec<usize>>> {
    let boxes = lists.concat();
    let mut starts = vec![0_u32];
    for list in lists {
        starts.push(starts[starts.len() - 1] + list.len() as u32);
    }
    let device_boxes = cuda.device.upload(&boxes)?;
    let device_starts = cuda.device.upload(&starts)?;
    let keep_flags = cuda.device.allocate(boxes.len())?;
    let arguments = words![device_boxes, device_starts, iou_threshold, max_count.min(boxes.len()), keep_flags];
    cuda.launch(c"batched_nms", 1, Grid::with_large_blocks(lists.len()), arguments)?;
    let keep_flags: Vec<u8> = cuda.device.download_vec(&keep_flags, boxes.len())?;
    let collect_kept_indices = |(list, start): (&Vec<Rect>, u32)| {
        (0..list.len()).filter(|index| keep_flags[start as usize + index] != 0).collect()
    };
    Ok(lists.iter().zip(starts).map(collect_kept_indices).collect())
}
