//! Hard negative mining: the loss uses every positive anchor, and the negative anchors with the highest loss.

use checkrail_engine::retain_top_k;

use super::{MiningScope, SsdConfig};
use crate::models::SampledMatch;
use crate::models::matcher::Match;

/// The minimum number of negatives for an image without positives, for which the ratio would give none.
const MIN_NEGATIVES_OF_EMPTY_IMAGE: usize = 16;

fn list_positives(matches: &[Match]) -> Vec<SampledMatch> {
    let samples =
        matches.iter().enumerate().map(|(index, state)| SampledMatch { index, target_index: state.get_target_index() });
    samples.filter(|sample| sample.target_index.is_some()).collect()
}

fn compute_negative_count(positive_count: usize, config: &SsdConfig) -> usize {
    let empty_image_count = if positive_count == 0 { MIN_NEGATIVES_OF_EMPTY_IMAGE } else { 0 };
    let min_count = config.min_negatives_per_image.max(empty_image_count);
    let max_count = config.max_hard_examples.map_or(usize::MAX, |total| total.saturating_sub(positive_count));
    ((config.negatives_per_positive * positive_count as f32) as usize).min(max_count).max(min_count)
}

/// Returns each image's positive anchors, followed by its mined negatives.
///
/// `matches` and `background_losses` are indexed by image and then by anchor. The latter holds the classification loss
/// of each anchor as background, and its lists may be empty if mining is off.
pub fn mine_hard_negatives(
    matches: &[Vec<Match>],
    background_losses: &[Vec<f32>],
    config: &SsdConfig,
) -> Vec<Vec<SampledMatch>> {
    let mut samples: Vec<Vec<SampledMatch>> =
        matches.iter().map(|image_matches| list_positives(image_matches)).collect();
    let negative_counts: Vec<usize> =
        samples.iter().map(|positives| compute_negative_count(positives.len(), config)).collect();
    let anchor_count = matches.first().map_or(1, Vec::len);
    let images_per_pool = if config.mining == MiningScope::Batch { matches.len().max(1) } else { 1 };
    // Lists `(loss, image_index * anchor_count + anchor_index)`.
    let list_negatives = |image_index: usize| {
        let indices = (0..anchor_count).filter(move |&index| matches[image_index][index] == Match::Background);
        indices.map(move |index| {
            (background_losses[image_index].get(index).copied().unwrap_or(0.0), image_index * anchor_count + index)
        })
    };
    for first_image in (0..matches.len()).step_by(images_per_pool) {
        let image_indices = first_image..first_image + images_per_pool;
        let mut pool: Vec<(f32, usize)> = image_indices.clone().flat_map(list_negatives).collect();
        if config.mining != MiningScope::Off {
            retain_top_k(&mut pool, negative_counts[image_indices].iter().sum());
        }
        for (_, flat_index) in pool {
            samples[flat_index / anchor_count]
                .push(SampledMatch { index: flat_index % anchor_count, target_index: None });
        }
    }
    samples
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Mines two images. The loss rises with the anchor index, and is higher throughout the first image.
    fn mine_negatives(positive_counts: [usize; 2], anchor_count: usize, mining: MiningScope) -> Vec<Vec<usize>> {
        let matches = positive_counts.map(|positive_count| {
            let get_match = |index| if index < positive_count { Match::Foreground(0) } else { Match::Background };
            (0..anchor_count).map(get_match).collect()
        });
        let losses = [1000.0, 0.0].map(|offset| (0..anchor_count).map(|index| offset + index as f32).collect());
        let list_negative_indices = |samples: Vec<SampledMatch>| {
            samples.iter().filter(|sample| sample.target_index.is_none()).map(|sample| sample.index).collect()
        };
        let config = SsdConfig { mining, ..SsdConfig::default() };
        mine_hard_negatives(&matches, &losses, &config).into_iter().map(list_negative_indices).collect()
    }

    #[test]
    fn the_highest_losses_are_selected_per_image_or_per_batch() {
        assert_eq!(mine_negatives([1, 1], 100, MiningScope::Image), [[99, 98, 97], [99, 98, 97]]);
        assert_eq!(mine_negatives([1, 1], 100, MiningScope::Batch), [vec![99, 98, 97, 96, 95, 94], vec![]]);
    }

    #[test]
    fn empty_images_get_negatives_and_the_count_is_bounded_by_the_pool() {
        let count_negatives = |positive_counts| mine_negatives(positive_counts, 100, MiningScope::Batch).concat().len();
        assert_eq!([[0, 0], [90, 95], [100, 100]].map(count_negatives), [32, 15, 0]);
    }
}
