//! The parameters and the synthetic batch of the device self-test.

use checkrail_engine::{Params, Rect, RgbImage, Rng, WeightLayout, derive_rng};
use checkrail_findings::Result;
use rand::RngExt;

use crate::models::{Architecture, Batch};
use crate::structures::{Instance, InstanceMask, Mask, Targets};

const MIN_IMAGE_SIDE: usize = 128;
/// Batch statistics over fewer images amplify rounding errors on feature maps of 1x1.
const IMAGE_COUNT_WITH_BATCH_NORM: usize = 4;
/// The corners `[x1, y1, x2, y2]` of the objects in each image, as fractions of its side.
const OBJECT_BOXES: [[f32; 4]; 2] = [[0.07, 0.11, 0.43, 0.37], [0.31, 0.41, 0.93, 0.97]];

/// Sets the weights of the layers that drive top-k, NMS and hard negative mining to zero. Their outputs then equal
/// their biases on every back end, so all back ends select the same anchors and RoIs.
pub fn zero_selection_weights(architecture: &Architecture, params: &mut Params) -> Result<()> {
    let prefixes = architecture.family.get_weight_keys().selection_layers;
    for param in params.iter_mut() {
        if param.layout != WeightLayout::Vector && prefixes.iter().any(|prefix| param.name.starts_with(prefix)) {
            param.value.as_f32_slice_mut()?.fill(0.0);
        }
    }
    Ok(())
}

/// Returns an image of noise around a random color, in which each object has another random color.
fn generate_image(side: usize, rects: &[Rect], rng: &mut Rng) -> (RgbImage, Mask) {
    let colors: Vec<[u8; 3]> = (0..=rects.len()).map(|_| rng.random()).collect();
    let mut rgb = Vec::new();
    let mut labels = Vec::new();
    for (x, y) in (0..side * side).map(|index| ((index % side) as f32, (index / side) as f32)) {
        let pixel = Rect::new(x, y, x + 1.0, y + 1.0);
        let object_index = rects.iter().position(|rect| rect.intersection_area(&pixel) > 0.0);
        let color = colors[object_index.unwrap_or(rects.len())];
        rgb.extend(color.map(|value| value / 2 + rng.random::<u8>() / 2));
        labels.push(u8::from(object_index.is_some()));
    }
    (RgbImage { width: side, height: side, rgb }, Mask { width: side, labels })
}

/// Returns a batch whose objects all have class 0. It has no objects if `class_count` is 0.
pub fn create_batch(architecture: &Architecture, class_count: usize) -> Batch {
    let side = architecture.family.get_profile_side().max(MIN_IMAGE_SIDE);
    let boxes = OBJECT_BOXES.iter().filter(|_| class_count > 0);
    let rects: Vec<Rect> = boxes.map(|corners| corners.map(|fraction| fraction * side as f32).into()).collect();
    let create_instance = |&rect: &Rect| {
        let mask = architecture
            .predicts_instance_masks()
            .then(|| InstanceMask::from_rect(Rect { x1: rect.center()[0], ..rect }));
        Instance { mask, ..Instance::from_ground_truth(rect, 0) }
    };
    let image_count = if architecture.backbone_config.train_batch_norm { IMAGE_COUNT_WITH_BATCH_NORM } else { 1 };
    // The queries of an untrained model are nearly alike, so rounding would decide their matching.
    let mut batch = Batch { has_fixed_matching: true, ..Batch::default() };
    for image_index in 0..image_count {
        let mut rng = derive_rng(0, "self-test", [image_index as u64]);
        let (image, mask) = generate_image(side, &rects, &mut rng);
        batch.images.push(image.into());
        batch.targets.push(Targets {
            instances: rects.iter().map(create_instance).collect(),
            semantic_mask: architecture.predicts_masks().then_some(mask),
            ..Targets::default()
        });
        batch.rngs.push(rng);
    }
    batch
}
