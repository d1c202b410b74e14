//! `--model auto`: a Faster R-CNN and a recipe fitted to the sizes, shapes and counts in the data.
//!
//! The *size* of an object or an image is the square root of its area.

use checkrail_config::Overrides;
use checkrail_engine::{Rect, Size};
use checkrail_findings::Result;

use crate::data::Sample;
use crate::models::backbone::mobilenet_v3::MOBILENET_V3;
use crate::models::{
    Architecture, BackboneConfig, BackboneSpec, BoxConfig, FamilyConfig, FasterRcnnConfig, MaskConfig, Recipe,
};
use crate::structures::Instance;
use crate::transforms::preprocess::{MAX_RESIZE_PERCENT, MAX_RESIZED_SIDE, PreprocessConfig, Resize};
use crate::transforms::{AugmentConfig, GeometricTransform};

/// Images are not downscaled so far that the small objects fall below this size.
const PREFERRED_MIN_OBJECT_SIZE: f32 = 24.0;
/// Images are upscaled until the small objects have this size.
const MIN_OBJECT_SIZE: f32 = 16.0;
const MAX_UPSCALE_FACTOR: f32 = 4.0;
/// Images are not resized to less than this size. ImageNet features suit objects of about half of it.
const PREFERRED_MIN_IMAGE_SIZE: f32 = 288.0;
/// An image is upscaled to this size even beyond [`MAX_UPSCALE_FACTOR`].
const MIN_IMAGE_SIZE: f32 = 64.0;
pub const CLASS_BALANCE: f64 = 0.5;
const MIN_WINDOW_SIDE: usize = 256;
const MAX_WINDOW_SIDE: usize = 4096;
const NO_RESIZE: Resize = Resize::Percent(100);

/// Returns the nearest-rank quantile of `values` at `fraction`, or 1 if there are none.
pub fn compute_quantile(values: impl Iterator<Item = f32>, fraction: f32) -> f32 {
    let mut values: Vec<f32> = values.collect();
    let Some(last_index) = values.len().checked_sub(1) else { return 1.0 };
    *values.select_nth_unstable_by((fraction * last_index as f32).round() as usize, f32::total_cmp).1
}

/// Lists the objects of `samples` that are not ignored, after `resize`.
pub fn list_resized_instances(resize: Resize, samples: &[Sample]) -> impl Iterator<Item = Instance> + Clone {
    samples.iter().flat_map(move |sample| {
        let transform = GeometricTransform::resize(sample.size, resize.apply(sample.size));
        let objects = sample.objects.iter().filter(|object| !object.is_ignored);
        objects.map(move |object| Instance::from_ground_truth(transform.apply_to_box(object.rect), object.class))
    })
}

/// Returns the quantile at `fraction` of `measure` over the boxes of `samples`, after `resize`.
fn compute_box_quantile(resize: Resize, samples: &[Sample], measure: fn(Rect) -> f32, fraction: f32) -> f32 {
    compute_quantile(list_resized_instances(resize, samples).map(|object| measure(object.rect)), fraction)
}

/// Returns the quantile at `fraction` of `measure` over the images of `samples`, after `resize`.
fn compute_image_quantile(resize: Resize, samples: &[Sample], measure: fn(Size) -> f32, fraction: f32) -> f32 {
    compute_quantile(samples.iter().map(|sample| measure(resize.apply(sample.size))), fraction)
}

fn measure_object_size(rect: Rect) -> f32 {
    rect.area().sqrt()
}

fn measure_image_size(size: Size) -> f32 {
    size.to_f32().area().sqrt()
}

fn measure_longer_side(size: Size) -> f32 {
    size.longer_side() as f32
}

/// Returns a low quantile, over the classes, of a low quantile of each class's object sizes. AP is a mean over classes,
/// so a rare class counts as much as a common one.
pub fn compute_small_object_size(resize: Resize, samples: &[Sample]) -> f32 {
    let mut objects: Vec<(usize, f32)> = list_resized_instances(resize, samples)
        .map(|object| (object.class, measure_object_size(object.rect)))
        .collect();
    objects.sort_by_key(|&(class, _)| class);
    let class_groups = objects.chunk_by(|first, second| first.0 == second.0);
    compute_quantile(class_groups.map(|group| compute_quantile(group.iter().map(|&(_, size)| size), 0.3)), 0.15)
}

fn compute_large_object_side(resize: Resize, samples: &[Sample]) -> f32 {
    compute_box_quantile(resize, samples, |rect| rect.width().max(rect.height()), 0.95)
}

/// Whether object sizes vary less in pixels than relative to their images, as in scans and aerial images. In photos that
/// were cropped around their subjects they do too, but there an object fills much of its image.
fn has_fixed_scale(samples: &[Sample]) -> bool {
    let compute_spread = |resize: Resize| {
        compute_box_quantile(resize, samples, measure_object_size, 0.9)
            / compute_box_quantile(resize, samples, measure_object_size, 0.1)
    };
    let relative_resize = Resize::Longest(1000);
    let has_small_objects = compute_box_quantile(relative_resize, samples, measure_object_size, 0.5) < 150.0;
    has_small_objects && 1.2 * compute_spread(NO_RESIZE) < compute_spread(relative_resize)
}

fn to_percent_resize(scale: f32) -> Resize {
    Resize::Percent(((100.0 * scale).round() as usize).clamp(1, MAX_RESIZE_PERCENT))
}

/// Returns the resize for `samples`, and the factor by which it scales the median image.
fn fit_resize(samples: &[Sample]) -> (Resize, f32) {
    let median_longer_side = compute_image_quantile(NO_RESIZE, samples, measure_longer_side, 0.5);
    let is_fixed_scale = has_fixed_scale(samples);
    let base_resize = if is_fixed_scale { NO_RESIZE } else { Resize::Longest(median_longer_side as usize) };
    let small_object_size = compute_small_object_size(base_resize, samples);
    let median_image_size = compute_image_quantile(base_resize, samples, measure_image_size, 0.5);
    let scale = (PREFERRED_MIN_OBJECT_SIZE / small_object_size)
        .min(1.0)
        .max(MIN_OBJECT_SIZE / small_object_size)
        .max(PREFERRED_MIN_IMAGE_SIZE / median_image_size)
        .min(MAX_UPSCALE_FACTOR)
        .max(MIN_IMAGE_SIZE / median_image_size.max(median_longer_side / 16.0));
    let longer_side = ((median_longer_side * scale / 32.0).round() as usize).clamp(2, MAX_RESIZED_SIDE / 32) * 32;
    (if is_fixed_scale { to_percent_resize(scale) } else { Resize::Longest(longer_side) }, scale)
}

/// Returns `input` with its resize and its tiles fitted to `samples`. An `imgsz` in `overrides` is kept.
pub fn fit_preprocessing(mut input: PreprocessConfig, overrides: &Overrides, samples: &[Sample]) -> PreprocessConfig {
    let fits_resize = !overrides.contains_key("imgsz");
    let mut scale = 1.0;
    if fits_resize {
        (input.imgsz, scale) = fit_resize(samples);
    }
    // A tile spans several large objects and overlaps its neighbors by one, so most objects are inside some tile.
    let large_object_side = compute_large_object_side(input.imgsz, samples);
    let tile_side = ((4.0 * large_object_side) as usize).clamp(320, 1280).next_multiple_of(32);
    let max_image_side = compute_image_quantile(input.imgsz, samples, measure_longer_side, 1.0);
    let max_image_size = compute_image_quantile(input.imgsz, samples, measure_image_size, 1.0);
    let needs_tiles = max_image_side > 1.4 * tile_side as f32 && (max_image_side > 1024.0 || max_image_size > 720.0);
    let has_one_longer_side = samples.windows(2).all(|pair| pair[0].size.longer_side() == pair[1].size.longer_side());
    if needs_tiles && fits_resize && has_one_longer_side {
        // The data cannot show whether its scale is fixed. With images this large, a larger one more probably shows a
        // larger area at the same scale.
        input.imgsz = to_percent_resize(scale);
    }
    // A fixed scale does not bound the size of the images in inference, so it always comes with tiles.
    if needs_tiles {
        input.tile = input.tile.or(Some(Size::square(tile_side)));
    } else if fits_resize && matches!(input.imgsz, Resize::Percent(_)) {
        input.tile = input.tile.or(Some(Size::square((max_image_side as usize).next_multiple_of(32).max(tile_side))));
    }
    let max_overlap = input.tile.map_or(tile_side, Size::shorter_side) / 2;
    PreprocessConfig { tile_overlap: ((1.25 * large_object_side) as usize + 16).min(max_overlap), ..input }
}

/// Whether a horizontal flip would turn one of `classes` into another, or into something that never occurs.
fn has_flip_sensitive_classes(classes: &[String]) -> bool {
    let names_a_side = |class: &String| {
        let lowercase = class.to_lowercase();
        lowercase.split(|character: char| !character.is_alphabetic()).any(|word| matches!(word, "left" | "right"))
    };
    let single_character_count = classes.iter().filter(|class| class.chars().count() == 1).count();
    classes.iter().any(names_a_side) || single_character_count >= 10
}

pub fn fit_augmentation(classes: &[String]) -> AugmentConfig {
    let flip = if has_flip_sensitive_classes(classes) { 0.0 } else { 0.5 };
    AugmentConfig { flip, scale_jitter: 1.3, color_jitter: 0.2, ..AugmentConfig::default() }
}

/// Returns a `window_side` that contains the large objects, unless no input exceeds it. A step's cost is proportional to
/// its area, and on a CPU the number of steps limits the accuracy.
pub fn fit_window_side(input: &PreprocessConfig, samples: &[Sample]) -> Option<usize> {
    let large_object_side = compute_large_object_side(input.imgsz, samples);
    let side = ((1.4 * large_object_side) as usize).clamp(MIN_WINDOW_SIDE, MAX_WINDOW_SIDE).next_multiple_of(32);
    samples.iter().any(|sample| input.compute_input_size(sample.size).longer_side() > side).then_some(side)
}

/// Returns three anchor sizes for each of the levels `min_level..=max_level`, which together span `min_size..max_size`.
fn fit_anchor_sizes([min_level, max_level]: [usize; 2], min_size: f32, max_size: f32) -> Vec<Vec<f32>> {
    let level_sizes = (min_level.min(7)..=max_level.min(7)).map(|level| {
        let level_min = if level == min_level { min_size } else { (4 << level) as f32 };
        let level_max = if level == max_level { max_size } else { (8 << level) as f32 };
        let start = level_min.min(level_max / 1.3);
        let end = level_max.max(level_min * 1.3);
        // These are the centers of three equal intervals on a logarithmic scale.
        [1.0, 3.0, 5.0].map(|sixths| (start * (end / start).powf(sixths / 6.0)).round().max(2.0)).into()
    });
    level_sizes.collect()
}

/// Returns three aspect ratios that span those of the boxes of `samples` after `resize`.
fn fit_anchor_ratios(resize: Resize, samples: &[Sample]) -> Vec<f32> {
    let [low, median, high] = [0.08, 0.5, 0.92].map(|fraction| {
        compute_box_quantile(resize, samples, |rect| rect.height() / rect.width(), fraction).clamp(0.02, 50.0)
    });
    [low.min(median / 1.4), median, high.max(median * 1.4)].map(|ratio| (1000.0 * ratio).round() / 1000.0).into()
}

/// Returns the size of the small objects of `samples` in the network's input, and a function that gives any quantile of
/// all objects' sizes.
fn measure_object_sizes(input: &PreprocessConfig, samples: &[Sample]) -> (f32, impl Fn(f32) -> f32) {
    let input_sides = samples.iter().map(|sample| measure_longer_side(input.compute_input_size(sample.size)));
    let max_input_side = compute_quantile(input_sides, 1.0).max(4.0);
    let compute_size_quantile = move |fraction: f32| {
        compute_box_quantile(input.imgsz, samples, measure_object_size, fraction).clamp(4.0, max_input_side)
    };
    (compute_small_object_size(input.imgsz, samples).clamp(4.0, compute_size_quantile(0.5)), compute_size_quantile)
}

/// Returns the FPN levels that cover the objects of `samples`, unless `overrides` give them.
fn fit_levels(input: &PreprocessConfig, overrides: &Overrides, samples: &[Sample]) -> Result<[usize; 2]> {
    let (small_object_size, compute_size_quantile) = measure_object_sizes(input, samples);
    // An object is detected best on the level where it spans four to eight locations.
    let select_level = |object_size: f32| (object_size / 4.0).log2() as usize;
    let min_level = select_level(1.6 * small_object_size).clamp(2, 4);
    let max_level = select_level(compute_size_quantile(0.95)).clamp(min_level, 5);
    Ok(overrides
        .resolve(FasterRcnnConfig { fpn_levels: [min_level, max_level], ..FasterRcnnConfig::default() })?
        .fpn_levels)
}

/// Stage 5 has most of a backbone's parameters, and a receptive field far larger than small objects.
fn fit_last_stage(backbone_config: &BackboneConfig, max_level: usize) -> usize {
    if max_level <= 4 { 4 } else { backbone_config.spec.stage_count }
}

/// Sets the levels of an anchor-free `architecture`, and the stages of its backbone.
pub fn fit_anchor_free_levels(
    architecture: &mut Architecture,
    input: &PreprocessConfig,
    overrides: &Overrides,
    samples: &[Sample],
) -> Result<()> {
    let FamilyConfig::AnchorFree(config) = &mut architecture.family else { return Ok(()) };
    let stage_count = architecture.backbone_config.spec.stage_count;
    let max_level =
        overrides.resolve(BackboneConfig { last_stage: stage_count, ..BackboneConfig::default() })?.last_stage;
    config.fpn_levels = fit_levels(input, overrides, samples)?.map(|level| level.min(max_level));
    architecture.backbone_config.last_stage = fit_last_stage(&architecture.backbone_config, config.fpn_levels[1]);
    Ok(())
}

/// Returns a Faster R-CNN whose FPN levels and anchors cover the objects of `samples`.
pub fn fit_architecture(
    backbone_config: BackboneConfig,
    input: &PreprocessConfig,
    overrides: &Overrides,
    samples: &[Sample],
) -> Result<Architecture> {
    let (small_object_size, compute_size_quantile) = measure_object_sizes(input, samples);
    let fpn_levels @ [min_level, max_level] = fit_levels(input, overrides, samples)?;
    let min_anchor_size = compute_size_quantile(0.02).min(small_object_size) / 1.15;
    let max_anchor_size = compute_size_quantile(0.98) * 1.15;
    let config = FasterRcnnConfig {
        fpn_levels,
        fpn_channels: if min_level == 2 { 64 } else { 128 },
        anchor_sizes: fit_anchor_sizes(fpn_levels, min_anchor_size, max_anchor_size),
        anchor_ratios: fit_anchor_ratios(input.imgsz, samples),
        canonical_box_size: 128.0,
        box_head_dim: 512,
        ..FasterRcnnConfig::default()
    };
    let last_stage = fit_last_stage(&backbone_config, max_level);
    Ok(Architecture {
        backbone_config: BackboneConfig { last_stage, ..backbone_config },
        box_config: BoxConfig { score_threshold: 0.01, ..BoxConfig::default() },
        mask_config: MaskConfig::LIGHT,
        family: FamilyConfig::FasterRcnn(config),
    })
}

/// Sets the sampling of anchors and RoIs, the limits on proposals and detections, and the refinement of boxes.
/// No parameter depends on them.
pub fn fit_sample_counts(architecture: &mut Architecture, input: &PreprocessConfig, samples: &[Sample]) {
    let max_objects_per_image = samples.iter().map(|sample| sample.objects.len()).max().unwrap_or(0);
    architecture.box_config.max_detections =
        (3 * max_objects_per_image / 2).clamp(100, 1_000_000).next_multiple_of(100);
    architecture.box_config.voting_iou_threshold = Some(0.5);
    let FamilyConfig::FasterRcnn(config) = &mut architecture.family else { return };
    let objects_per_tile = samples.iter().filter(|sample| sample.has_objects()).map(|sample| {
        let resized_area = input.imgsz.apply(sample.size).area() as f32;
        let tile_area = input.compute_input_size(sample.size).area() as f32;
        // Objects cluster, so a tile may hold twice the number that its area implies.
        sample.objects.len() as f32 * (2.0 * tile_area / resized_area).min(1.0)
    });
    let typical_object_count = compute_quantile(objects_per_tile.clone(), 0.8).ceil() as usize;
    let max_object_count = compute_quantile(objects_per_tile, 1.0).ceil() as usize;
    let roi_count = (8 * typical_object_count).clamp(64, 512).next_multiple_of(32);
    *config = FasterRcnnConfig {
        box_batch_size_per_image: roi_count,
        box_positive_fraction: 0.5,
        rpn_batch_size_per_image: roi_count.max(128),
        anchor_top_k: 9,
        rpn_hard_negative_fraction: 0.5,
        gt_jitter_count: 4,
        rpn_post_nms_top_n_train: 4 * roi_count,
        rpn_post_nms_top_n_test: (6 * max_object_count).clamp(100, 30_000).next_multiple_of(50),
        refine_proposals: true,
        ..config.clone()
    };
}

pub fn fit_recipe(backbone: BackboneSpec, input: &PreprocessConfig, samples: &[Sample]) -> Recipe {
    let input_areas = samples.iter().map(|sample| input.compute_input_size(sample.size).area() as f32);
    let is_mobilenet_v3 = backbone == MOBILENET_V3;
    // A batch has enough pixels that the optimizer step is a small fraction of the step time.
    let batch_area = if is_mobilenet_v3 { 150_000.0 } else { 450_000.0 };
    let batch_size = ((batch_area / compute_quantile(input_areas, 0.5)).round() as usize).clamp(2, 8);
    Recipe {
        batch_size,
        warmup_steps: 50,
        max_grad_norm: Some(10.0),
        ema_window_fraction: 0.1,
        adamw_learning_rate: if is_mobilenet_v3 { 4e-4 } else { 2e-4 },
        backbone_lr_multiplier: 1.0,
        adamw_weight_decay: 0.05,
        default_epochs: if is_mobilenet_v3 { 60 } else { 30 },
        min_sample_count: if is_mobilenet_v3 { 6000 } else { 3000 },
        min_epochs: 12,
    }
}

/// Returns the number of epochs between validations. An epoch of a few images is too short to be worth one, unless
/// `overrides` count in epochs.
pub fn fit_validation_interval(overrides: &Overrides, samples_per_epoch: usize) -> u64 {
    let counts_epochs = overrides.contains_key("epochs") || overrides.contains_key("patience");
    if counts_epochs { 1 } else { 150_usize.div_ceil(samples_per_epoch) as u64 }
}
