//! The train/val split of runs that began in checkpoint format 1, which recorded no samples. Its result must not
//! change, or those runs will not resume.

use std::collections::{HashMap, HashSet};

use checkrail_dataset::{Partition, SplitRule, ValidationSource};
use checkrail_engine::derive_rng;
use rand::seq::SliceRandom;

use super::{Sample, Splits};

fn hold_out(train: &mut Vec<Sample>, seed: u64) -> Vec<Sample> {
    let mut classes_by_image: HashMap<u64, HashSet<usize>> = HashMap::new();
    for sample in train.iter() {
        let classes = sample.objects.iter().filter(|object| !object.is_ignored).map(|object| object.class);
        classes_by_image.entry(sample.id.content).or_default().extend(classes);
    }
    let mut image_counts: HashMap<usize, usize> = HashMap::new();
    classes_by_image.values().flatten().for_each(|&class| *image_counts.entry(class).or_default() += 1);
    let mut order: Vec<u64> = classes_by_image.keys().copied().collect();
    order.sort_unstable();
    order.shuffle(&mut derive_rng(seed, "hold out", []));
    let count = if order.len() < 10 { 0 } else { ((0.15 * order.len() as f64).round() as usize).min(500) };
    let can_hold_out = |content: &u64| {
        let classes = &classes_by_image[content];
        let can_hold_out = classes.iter().all(|class| image_counts[class] > 1);
        classes.iter().filter(|_| can_hold_out).for_each(|&class| *image_counts.entry(class).or_default() -= 1);
        can_hold_out
    };
    let mut held_out: HashSet<u64> = order.into_iter().filter(can_hold_out).take(count).collect();
    if held_out.iter().all(|content| classes_by_image[content].is_empty()) {
        held_out.clear();
    }
    train.extract_if(.., |sample| held_out.contains(&sample.id.content)).collect()
}

pub fn partition_by_shuffle(samples: Vec<Sample>, source: ValidationSource<Sample>, seed: u64) -> Partition<Sample> {
    let declared: Splits = samples.iter().map(|sample| sample.splits).collect();
    let select = |(split, _): (Splits, &str)| {
        Vec::from_iter(samples.iter().filter(|sample| sample.splits.intersects(split)).cloned())
    };
    let mut splits = declared.iter().filter(|_| declared.count() > 1).map(select);
    let mut train = splits.next().unwrap_or_else(|| samples.clone());
    let may_hold_out = matches!(source, ValidationSource::Data);
    let mut val = match source {
        ValidationSource::Disabled => Vec::new(),
        ValidationSource::External(samples) => samples,
        ValidationSource::Data => {
            let trained: HashSet<u64> = train.iter().map(|sample| sample.id.content).collect();
            splits.next().into_iter().flatten().filter(|sample| !trained.contains(&sample.id.content)).collect()
        }
    };
    if !val.iter().any(Sample::has_objects) {
        val.clear();
    }
    let is_held_out = val.is_empty() && may_hold_out;
    if is_held_out {
        val = hold_out(&mut train, seed);
    }
    Partition::new(train, val, SplitRule::Shuffle, is_held_out, None)
}
