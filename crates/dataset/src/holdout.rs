//! Holding validation samples out of data that declares none.
//!
//! A hash of a sample's content decides its split, which therefore does not depend on the other samples and is stable
//! as the dataset grows.

use std::collections::{BTreeSet, HashMap};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::leakage::{SimilarityIndex, TrainingSet};
use crate::{SplitRecord, SplitSample, Splits};

/// Union-find, in which the lowest index represents a set.
struct DisjointSets(Vec<usize>);

impl DisjointSets {
    fn find_root(&mut self, mut index: usize) -> usize {
        while self.0[index] != index {
            self.0[index] = self.0[self.0[index]];
            index = self.0[index];
        }
        index
    }

    fn merge(&mut self, first: usize, second: usize) {
        let [first, second] = [first, second].map(|index| self.find_root(index));
        self.0[first.max(second)] = first.min(second);
    }
}

/// Returns the indices of `samples` in groups that must stay in one split, each in ascending order.
fn group_samples<S: SplitSample>(samples: &[S], joins_near_duplicates: bool) -> Vec<Vec<usize>> {
    let mut sets = DisjointSets((0..samples.len()).collect());
    let mut similarity = SimilarityIndex::default();
    let mut index_by_group_key = HashMap::new();
    for (index, sample) in samples.iter().enumerate() {
        let id = sample.get_id();
        if let Some(original) = similarity.find_copy(id) {
            sets.merge(index, original);
        } else if joins_near_duplicates {
            similarity
                .find_near_duplicates(id, S::MEDIA.near_duplicate_distance)
                .for_each(|other| sets.merge(index, other));
        }
        if let Some(key) = sample.get_group_key() {
            sets.merge(index, *index_by_group_key.entry(key).or_insert(index));
        }
        similarity.insert(id, index);
    }
    let mut groups = vec![Vec::new(); samples.len()];
    (0..samples.len()).for_each(|index| groups[sets.find_root(index)].push(index));
    groups.retain(|group| !group.is_empty());
    groups
}

struct HoldoutSelection<'a, S> {
    samples: &'a [S],
    is_held_out: Vec<bool>,
    held_out_count: usize,
    has_scorable: bool,
    /// For each class, the number of training samples that have it.
    class_counts: HashMap<usize, usize>,
}

fn count_classes<'a, S: SplitSample + 'a>(samples: impl Iterator<Item = &'a S>) -> HashMap<usize, usize> {
    let mut counts = HashMap::new();
    let classes = samples.flat_map(|sample| BTreeSet::from_iter(sample.list_classes().unwrap_or_default()));
    classes.for_each(|class| *counts.entry(class).or_default() += 1);
    counts
}

impl<S: SplitSample> HoldoutSelection<'_, S> {
    fn hold_out(&mut self, group: &[usize]) {
        for (class, count) in count_classes(group.iter().map(|&index| &self.samples[index])) {
            self.class_counts.entry(class).and_modify(|remaining| *remaining -= count);
        }
        group.iter().for_each(|&index| self.is_held_out[index] = true);
        self.held_out_count += group.len();
        self.has_scorable |= group.iter().any(|&index| self.samples[index].is_scorable());
    }

    /// Whether half of the samples, and a sample of each class, would be left to train on.
    fn can_hold_out(&self, group: &[usize]) -> bool {
        let class_counts = count_classes(group.iter().map(|&index| &self.samples[index]));
        2 * (self.held_out_count + group.len()) <= self.samples.len()
            && class_counts.iter().all(|(class, count)| self.class_counts[class] > *count)
    }
}

/// Returns the split that each of `samples` had in `record`: `TRAIN`, `VAL` or `NONE`. With `matches_near_duplicates`,
/// a sample that the record lacks takes the split of a near-duplicate, such as the same image in another encoding.
fn find_recorded_splits<S: SplitSample>(
    samples: &[S],
    record: &SplitRecord,
    matches_near_duplicates: bool,
) -> Vec<Splits> {
    let sets = [(Splits::TRAIN, &record.trained), (Splits::VAL, &record.validated)];
    let sets = sets.map(|(split, ids)| (split, TrainingSet::<S>::new(&[], ids.as_slice())));
    let find_split = |sample: &S| {
        let find_similar =
            || sets.iter().find(|(_, set)| matches_near_duplicates && set.find_near_duplicate(sample).is_some());
        sets.iter()
            .find(|(_, set)| set.contains(sample))
            .or_else(find_similar)
            .map_or(Splits::NONE, |(split, _)| *split)
    };
    samples.iter().map(find_split).collect()
}

/// Returns, for each of `samples`, whether it is held out. Samples that `history` lists, and their near-duplicates,
/// keep their recorded split.
pub(crate) fn choose_holdout<S: SplitSample>(samples: &[S], history: Option<&SplitRecord>, seed: u64) -> Vec<bool> {
    let media = S::MEDIA;
    let mut groups = group_samples(samples, true);
    // With a fixed camera, near-duplicates chain nearly all samples together, and no split can avoid them.
    let largest_size = groups.iter().map(Vec::len).max().unwrap_or(0);
    let is_chained = ((samples.len() - largest_size) as f64) < 0.5 * media.holdout_fraction * samples.len() as f64;
    if is_chained {
        groups = group_samples(samples, false);
    }
    let recorded_splits: Vec<Splits> =
        history.map(|record| find_recorded_splits(samples, record, !is_chained)).unwrap_or_default();
    let get_content = |index: usize| samples[index].get_id().content;
    let was_trained = |&index: &usize| recorded_splits.get(index) == Some(&Splits::TRAIN);
    let was_validated = |&index: &usize| recorded_splits.get(index) == Some(&Splits::VAL);
    let mut selection = HoldoutSelection {
        samples,
        is_held_out: vec![false; samples.len()],
        held_out_count: 0,
        has_scorable: false,
        class_counts: count_classes(samples.iter()),
    };
    // Data that consists of earlier validation samples is meant for training.
    let keeps_validated = !(0..samples.len()).all(|index| was_validated(&index));
    let mut candidates = Vec::new();
    for group in groups {
        if group.iter().any(was_trained) {
            selection.hold_out(&Vec::from_iter(group.into_iter().filter(was_validated)));
        } else if keeps_validated && group.iter().any(was_validated) {
            selection.hold_out(&group);
        } else {
            candidates.push((xxh3_64_with_seed(&get_content(group[0]).to_le_bytes(), seed), group));
        }
    }
    candidates.sort_unstable();
    let threshold = (media.holdout_fraction * u64::MAX as f64) as u64;
    for (rank, group) in candidates.iter().filter(|_| samples.len() >= media.min_count_for_holdout) {
        let is_selected = *rank < threshold && selection.held_out_count + group.len() <= media.max_holdout_count;
        let is_needed = !selection.has_scorable && group.iter().any(|&index| samples[index].is_scorable());
        if (is_selected || is_needed) && selection.can_hold_out(group) {
            selection.hold_out(group);
        }
    }
    if selection.has_scorable { selection.is_held_out } else { vec![false; samples.len()] }
}
