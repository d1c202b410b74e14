//! The limits on the numbers of images, proposals and detections in inference.

use super::BoxConfig;
use crate::data::Sample;
use crate::transforms::preprocess::PreprocessConfig;

/// The maximum number of images or tiles in the network at once. Each has its own activations, so this bounds the
/// memory of inference.
pub const MAX_CONCURRENT_IMAGES: usize = 8;

/// The maximum numbers of detections that are kept.
#[derive(Clone, Copy, Debug)]
pub struct DetectionLimit {
    pub total: usize,
    pub per_class: usize,
}

/// The limits for one image, and for each of its tiles.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub tile: DetectionLimit,
    pub image: DetectionLimit,
    /// Multiplies the number of proposals of a two-stage model.
    pub proposal_multiplier: usize,
}

impl Limits {
    /// The limits of `config` apply to each of `tile_count` tiles. `max_detections` replaces them with one limit for
    /// the image, and if it is higher, raises the number of proposals in proportion.
    pub fn new(config: &BoxConfig, tile_count: usize, max_detections: Option<usize>) -> Self {
        let tile = config.get_detection_limit();
        let image = DetectionLimit { total: tile.total * tile_count, per_class: tile.per_class * tile_count };
        let Some(total) = max_detections else { return Self { tile, image, proposal_multiplier: 1 } };
        // A tile also reports fragments of objects, which do not count toward the image's limit.
        let tile_total = total.max(tile.total);
        Self {
            tile: DetectionLimit { total: tile_total, per_class: tile_total },
            image: DetectionLimit { total, per_class: total },
            proposal_multiplier: total.div_ceil(image.total).max(1),
        }
    }

    /// Returns these limits with at most `max_detections` in the image.
    pub fn clamp_image_limit(self, max_detections: usize) -> Self {
        let total = self.image.total.min(max_detections);
        Self { image: DetectionLimit { total, per_class: self.image.per_class.min(total) }, ..self }
    }
}

/// Returns a number of detections that can cover the objects of `sample`, with room for false positives.
pub fn count_required_detections(sample: &Sample) -> usize {
    (3 * sample.objects.len() / 2).next_multiple_of(100)
}

/// Returns the number of detections that evaluation keeps per image. That is `config.max_detections`, unless a tiled
/// image has too many objects for it. Keeping the detections of every tile would hold millions of low scores in memory.
pub fn compute_scoring_limit(config: &BoxConfig, input: &PreprocessConfig, samples: &[Sample]) -> usize {
    let compute_required_count = |sample: &Sample| {
        let available_count = config.max_detections * input.compute_tiles(sample.size).len();
        count_required_detections(sample).min(available_count)
    };
    samples.iter().map(compute_required_count).fold(config.max_detections, usize::max)
}
