//! The hash of a run's data, by which a resumed run detects that the data has changed.

use checkrail_dataset::SplitRule;
use checkrail_engine::Rect;
use xxhash_rust::xxh3::Xxh3;

use super::sample::Sample;
use crate::structures::Segmentation;

fn hash_rect(rect: Rect, hasher: &mut Xxh3) {
    <[f32; 4]>::from(rect).iter().for_each(|edge| hasher.update(&edge.to_le_bytes()));
}

fn hash_image_and_objects(sample: &Sample, hasher: &mut Xxh3) {
    hasher.update(&sample.id.content.to_le_bytes());
    for object in &sample.objects {
        hash_rect(object.rect, hasher);
        [object.class as u32, object.is_ignored.into()].iter().for_each(|word| hasher.update(&word.to_le_bytes()));
    }
}

fn hash_segmentation(segmentation: &Segmentation, hasher: &mut Xxh3) {
    let mut hash_word = |word: u32| hasher.update(&word.to_le_bytes());
    match segmentation {
        Segmentation::Polygons(polygons) => {
            polygons.iter().flatten().flatten().for_each(|value| hash_word(value.to_bits()))
        }
        Segmentation::Mask(mask) => mask.get_runs().iter().flat_map(|run| [run.x, run.y1, run.y2]).for_each(hash_word),
    }
}

/// Returns a hash of the images, labels, masks and splits, but not of their paths: data may move before a run resumes.
///
/// A run with the `rule` of checkpoint format 1 keeps that format's hash, which covers only images and objects.
pub fn compute_fingerprint(train: &[Sample], val: &[Sample], rule: SplitRule) -> String {
    let mut hasher = Xxh3::new();
    if rule == SplitRule::Shuffle {
        train.iter().chain(val).for_each(|sample| hash_image_and_objects(sample, &mut hasher));
    } else {
        hasher.update(&(train.len() as u64).to_le_bytes());
        for sample in train.iter().chain(val) {
            hash_image_and_objects(sample, &mut hasher);
            for regions in [&sample.ignored_regions, &sample.hard_negative_boxes] {
                hasher.update(&(regions.len() as u64).to_le_bytes());
                regions.iter().for_each(|&rect| hash_rect(rect, &mut hasher));
            }
            sample
                .objects
                .iter()
                .filter_map(|object| object.segmentation.as_ref())
                .for_each(|segmentation| hash_segmentation(segmentation, &mut hasher));
            hasher.update(&sample.mask.as_ref().map_or(0, |mask| mask.content_hash).to_le_bytes());
        }
    }
    format!("{:016x}", hasher.digest())
}
