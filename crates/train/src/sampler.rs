//! The samples of each step. They are a function of the seed and the step alone, so a run can resume at any step.

use checkrail_engine::derive_rng;
use rand::seq::SliceRandom;

/// The maximum number of consecutive batches whose samples are sorted together by bucketing key.
const BATCHES_PER_WINDOW: usize = 8;

/// One occurrence of a sample in a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SampleRef {
    pub sample_index: usize,
    /// The index in the concatenation of all shuffled epochs. It seeds this occurrence's augmentation and sampling.
    pub global_index: u64,
}

struct ShuffledEpoch {
    epoch: u64,
    sample_indices: Vec<usize>,
}

pub struct BatchSampler<'a> {
    bucketing_keys: &'a [f32],
    batch_size: usize,
    seed: u64,
    cached_epoch: Option<ShuffledEpoch>,
}

impl<'a> BatchSampler<'a> {
    /// `bucketing_keys` has one element for each sample.
    pub fn new(bucketing_keys: &'a [f32], batch_size: usize, seed: u64) -> Self {
        Self { bucketing_keys, batch_size, seed, cached_epoch: None }
    }

    fn sample_at(&mut self, global_index: u64) -> SampleRef {
        let sample_count = self.bucketing_keys.len();
        let epoch = global_index / sample_count as u64;
        self.cached_epoch.take_if(|cached| cached.epoch != epoch);
        let shuffled = self.cached_epoch.get_or_insert_with(|| {
            let mut sample_indices: Vec<usize> = (0..sample_count).collect();
            sample_indices.shuffle(&mut derive_rng(self.seed, "epoch", [epoch]));
            ShuffledEpoch { epoch, sample_indices }
        });
        SampleRef { sample_index: shuffled.sample_indices[(global_index % sample_count as u64) as usize], global_index }
    }

    /// Returns the samples of the batch at `batch_index`, counted from 0, sorted by bucketing key.
    pub fn sample_batch(&mut self, batch_index: u64) -> Vec<SampleRef> {
        let keys = self.bucketing_keys;
        if keys.is_empty() {
            return Vec::new();
        }
        let batches_per_window = (keys.len() / (4 * self.batch_size)).clamp(1, BATCHES_PER_WINDOW) as u64;
        let window_index = batch_index / batches_per_window;
        let window_length = batches_per_window * self.batch_size as u64;
        let global_indices = window_index * window_length..(window_index + 1) * window_length;
        let mut samples: Vec<SampleRef> = global_indices.map(|global_index| self.sample_at(global_index)).collect();
        samples.sort_by(|left, right| keys[left.sample_index].total_cmp(&keys[right.sample_index]));
        let mut batches: Vec<&[SampleRef]> = samples.chunks(self.batch_size).collect();
        batches.shuffle(&mut derive_rng(self.seed, "window", [window_index]));
        batches[(batch_index % batches_per_window) as usize].to_vec()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_are_uniform_and_batches_do_not_depend_on_earlier_calls() {
        for (sample_count, batch_size) in [(1, 4), (9, 4), (97, 3)] {
            let keys: Vec<f32> = (0..sample_count).map(|sample_index| (sample_index % 5) as f32).collect();
            let mut sampler = BatchSampler::new(&keys, batch_size, 1);
            let mut use_counts = vec![0; sample_count];
            for batch_index in 0..8 * sample_count as u64 {
                let samples = sampler.sample_batch(batch_index);
                assert_eq!(samples, BatchSampler::new(&keys, batch_size, 1).sample_batch(batch_index));
                samples.iter().for_each(|sample| use_counts[sample.sample_index] += 1);
            }
            assert_eq!(use_counts, vec![8 * batch_size; sample_count]);
        }
    }
}
