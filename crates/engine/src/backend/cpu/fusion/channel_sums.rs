//! Per-channel sums over all pixels, for batch norm. The kernel that writes a tensor can accumulate them in its
//! epilogue.

use crate::backend::cpu::isa::{Isa, Vector, for_each_vector_group};
use crate::backend::cpu::runtime::{Partition, parallel_map, row_blocks};
use crate::error::check_shape;
use crate::{Backend, Reference, Result, Tensor};

const CACHE_KEY: &str = "channel sums";
type ChannelSums = [Vec<f64>; 2];

/// One job's part of [`Backend::channel_sums`]. The division into jobs must depend only on the shape.
#[derive(Default)]
pub struct PartialChannelSums([Vec<f32>; 2]);

impl PartialChannelSums {
    pub fn new(channels: usize) -> Self {
        Self([vec![0.0; channels], vec![0.0; channels]])
    }

    #[inline(always)]
    pub fn add<I: Isa, const N: usize>(
        &mut self,
        isa: I,
        offset: usize,
        width: usize,
        increments: [[Vector<I>; N]; 2],
    ) {
        for (sums, increments) in self.0.iter_mut().zip(increments) {
            let sums = &mut sums[offset..][..width];
            isa.store_group_f32(sums, isa.add_group(isa.load_group_f32(sums, width), increments));
        }
    }
}

/// Returns `[sum + first, product_sum + first * second]`.
#[inline(always)]
pub fn accumulate_row<I: Isa, const N: usize>(
    isa: I,
    [sum, product_sum]: [[Vector<I>; N]; 2],
    first: [Vector<I>; N],
    second: [Vector<I>; N],
) -> [[Vector<I>; N]; 2] {
    [isa.add_group(sum, first), isa.mul_add_group(first, second, product_sum)]
}

/// Whether `tensor` has enough pixels for f32 sums. The variance of a few values can be far below their squares, and
/// would be lost.
pub fn allows_f32_sums(tensor: &Tensor) -> bool {
    tensor.row_count() > 64
}

fn reduce_channel_sums(job_sums: &[PartialChannelSums], channels: usize) -> ChannelSums {
    [0, 1].map(|sum_index| {
        let mut totals = vec![0.0; channels];
        for PartialChannelSums(sums) in job_sums {
            totals.iter_mut().zip(&sums[sum_index]).for_each(|(total, &sum)| *total += f64::from(sum));
        }
        totals
    })
}

/// Caches the total of `job_sums` on `first`, where [`get_or_compute_channel_sums`] finds it for the same `second`.
pub fn cache_channel_sums(first: &Tensor, second: &Tensor, job_sums: &[PartialChannelSums]) {
    first.insert_cached(CACHE_KEY, &[second], reduce_channel_sums(job_sums, first.channels()));
}

/// Returns the per-channel sums of `first` and of `first * second`: from the cache if an epilogue has computed them.
pub fn get_or_compute_channel_sums<I: Isa>(isa: I, first: &Tensor, second: &Tensor) -> Result<ChannelSums> {
    check_shape("channel_sums", first.shape(), second.shape())?;
    let channels = first.channels();
    // A reshaped tensor shares the cache of the original, but may have another channel count.
    if let Some(cached) = first.get_cached::<ChannelSums>(CACHE_KEY, &[second]).filter(|sums| sums[0].len() == channels)
    {
        return Ok(ChannelSums::clone(&cached));
    }
    if !allows_f32_sums(first) {
        return Reference.channel_sums(first, second);
    }
    let parts = Partition::new(first.row_count(), ((1 << 17) / channels.max(1)).clamp(256, 2048));
    let first = first.as_slice::<I::Elem>()?;
    let second = second.as_slice::<I::Elem>()?;
    let job_sums = parallel_map(parts.count(), |part| {
        let pixels = parts.get(part);
        let mut partial_sums = PartialChannelSums::new(channels);
        isa.vectorize(
            #[inline(always)]
            || {
                for block_rows in row_blocks(pixels.len(), channels) {
                    for_each_vector_group!(I, channels, |offset, width, N| {
                        let mut sums = [[isa.splat(0.0); N]; 2];
                        for pixel in block_rows.clone() {
                            let index = (pixels.start + pixel) * channels + offset;
                            let values = isa.load_group(&first[index..], width);
                            sums = accumulate_row(isa, sums, values, isa.load_group(&second[index..], width));
                        }
                        partial_sums.add(isa, offset, width, sums);
                    });
                }
            },
        );
        partial_sums
    });
    Ok(reduce_channel_sums(&job_sums, channels))
}
