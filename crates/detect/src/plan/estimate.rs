//! The workload of a detector's run, from profiling passes on one small image and one RoI.

use checkrail_engine::{Backend, CostStats, Params, RgbImage, Size, Tape};
use checkrail_findings::Result;
use checkrail_train::planner::{CostEstimate, Workload};

use super::image_cache::{ImageCachePolicy, count_epoch_samples};
use super::run_data::RunData;
use crate::data::Sample;
use crate::models::mask_head::{MASK_CHUNK_SIZE, MAX_ROIS_PER_OBJECT};
use crate::models::{
    FamilyConfig, ForwardCost, MAX_CONCURRENT_IMAGES, MAX_ROI_CHUNK_ELEMENTS, Model, RoiCounts, compute_scoring_limit,
};
use crate::settings::Settings;
use crate::structures::PixelRun;

/// The memory of a detection from prediction to scoring, with its copies and its entry in a spatial index.
const BYTES_PER_DETECTION: usize = 100;
/// The memory for parsing one annotation. The allocator may retain it for the rest of the run.
const BYTES_PER_PARSED_OBJECT: usize = 1000;
/// The memory for decoding one pixel, which covers two RGB copies.
const BYTES_PER_DECODED_PIXEL: usize = 6;
/// A trained RPN proposes about this many positive RoIs for an object.
const POSITIVE_ROIS_PER_OBJECT: f64 = 15.0;
/// The number of RF-DETR-Seg's pixel feature maps that are alive at once in inference.
const MASK_FEATURE_TENSOR_COUNT: f64 = 8.0;

#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Estimate {
    #[serde(flatten)]
    pub cost: CostEstimate,
    /// The largest width and the largest height of a training input, in that order.
    pub largest_input: [usize; 2],
}

impl Estimate {
    pub(super) fn new(cost: CostEstimate, settings: &Settings, train: &[Sample]) -> Self {
        let largest_size =
            find_bounding_size(train.iter().map(|sample| settings.input.compute_input_size(sample.size)));
        Self { cost, largest_input: largest_size.into() }
    }
}

/// Returns the largest width and the largest height among `sizes`.
fn find_bounding_size(sizes: impl Iterator<Item = Size>) -> Size {
    sizes.fold(Size::square(0), |bound, size| bound.zip_with(size, usize::max))
}

pub(super) fn count_tiles(settings: &Settings, sample: &Sample) -> usize {
    settings.input.compute_tiles(sample.size).len()
}

/// Returns the host memory for parsing the annotations of the most crowded images, one on each thread.
fn estimate_annotation_bytes(train: &[Sample], val: &[Sample]) -> usize {
    let mut object_counts: Vec<usize> = train.iter().chain(val).map(|sample| sample.objects.len()).collect();
    object_counts.sort_unstable();
    BYTES_PER_PARSED_OBJECT * object_counts.iter().rev().take(rayon::current_num_threads()).sum::<usize>()
}

/// Returns the host memory for the detections of one validation: those kept for all images, and those of one image's
/// tiles.
fn estimate_detection_bytes(settings: &Settings, val: &[Sample], class_count: usize) -> usize {
    let Settings { input, architecture, .. } = settings;
    let candidate_count =
        architecture.family.get_roi_counts().map_or(usize::MAX, |counts| counts.inference * class_count);
    let tile_limit = architecture.box_config.max_detections.min(candidate_count);
    let image_limit = compute_scoring_limit(&architecture.box_config, input, val);
    let counts = val.iter().map(|sample| tile_limit * count_tiles(settings, sample));
    let kept_count: usize = counts.clone().map(|count| count.min(image_limit)).sum();
    // A mask has about one run for each column of its box, which is about as wide as the labeled ones.
    let widths = val.iter().flat_map(|sample| &sample.objects).map(|object| object.rect.width() as usize);
    let mean_width = widths.clone().sum::<usize>() / widths.count().max(1);
    let mask_bytes = usize::from(architecture.predicts_instance_masks()) * mean_width * size_of::<PixelRun>();
    (BYTES_PER_DETECTION + mask_bytes) * (kept_count + counts.max().unwrap_or(0))
}

/// Returns the host memory for decoding `concurrency` of the largest of `samples`.
fn estimate_decoding_bytes(samples: &[Sample], concurrency: usize) -> usize {
    let max_pixel_count = samples.iter().map(|sample| sample.size.area()).max().unwrap_or(0);
    BYTES_PER_DECODED_PIXEL * max_pixel_count * concurrency.min(rayon::current_num_threads())
}

/// Returns [`Workload::host_bytes`]. `batch_size` is that of one rank.
pub fn estimate_host_bytes(
    settings: &Settings,
    data: &RunData,
    cache_policy: ImageCachePolicy,
    batch_size: usize,
) -> usize {
    let train = &data.partition.train;
    let val = &data.partition.val;
    let cache_bytes: usize = cache_policy.compute_cached_bytes(settings, train).iter().sum();
    let decoding_bytes = estimate_decoding_bytes(train, batch_size)
        .max(estimate_decoding_bytes(val, val.len().min(MAX_CONCURRENT_IMAGES)));
    cache_bytes
        + decoding_bytes
        + estimate_detection_bytes(settings, val, data.classes.len())
        + estimate_annotation_bytes(train, val)
}

/// Returns the peak memory of a training pass: the saved activations, and two gradients of the largest one.
fn compute_training_bytes(cost: CostStats) -> f64 {
    cost.saved_activation_bytes + 2.0 * cost.max_tensor_bytes
}

/// The cost of a model's forward passes on a square image of `side`.
pub struct ModelProfile {
    side: usize,
    pub training: ForwardCost,
    pub inference: ForwardCost,
}

fn compute_padded_size(settings: &Settings, sample: &Sample) -> Size {
    settings.architecture.pad_size(settings.input.compute_input_size(sample.size))
}

fn compute_padded_training_size(settings: &Settings, sample: &Sample) -> Size {
    settings.architecture.pad_size(settings.augment.compute_training_size(&settings.input, sample.size))
}

impl ModelProfile {
    pub fn measure(model: &Model, params: &Params, backend: &dyn Backend) -> Result<Self> {
        let side = model.architecture.family.get_profile_side();
        let image = RgbImage { width: side, height: side, rgb: vec![0; 3 * side * side] };
        let mut training = model.profile_forward(Tape::training(backend, params), image.clone().into())?;
        let mut inference = model.profile_forward(Tape::inference(backend, params), image.into())?;
        for cost in [&mut training, &mut inference] {
            cost.per_image.flop_count *= model.architecture.backbone_config.spec.relative_flop_time;
        }
        Ok(Self { side, training, inference })
    }

    fn divide_by_area(&self, size: Size) -> f64 {
        size.area() as f64 / (self.side * self.side) as f64
    }

    /// Returns the area of the network's input for `sample`, over that of the profiled image.
    pub fn compute_area_ratio(&self, settings: &Settings, sample: &Sample) -> f64 {
        self.divide_by_area(compute_padded_size(settings, sample))
    }

    /// Returns the mean area of the training inputs from `samples`, over that of the profiled image.
    pub fn compute_mean_area_ratio(&self, settings: &Settings, samples: &[Sample]) -> f64 {
        samples.iter().map(|sample| self.divide_by_area(compute_padded_training_size(settings, sample))).sum::<f64>()
            / samples.len() as f64
    }
}

/// The numbers of RoIs in one input that run through the mask head.
pub struct MaskCounts {
    pub mean_train: f64,
    pub max_train: f64,
    pub inference: f64,
}

impl MaskCounts {
    pub fn estimate(settings: &Settings, train: &[Sample]) -> Self {
        let Settings { input, augment, architecture, .. } = settings;
        let (max_train, rois_per_object) = match (architecture.mask_config.max_mask_roi_count, &architecture.family) {
            (Some(count), _) => (count as f64, MAX_ROIS_PER_OBJECT as f64),
            (None, FamilyConfig::FasterRcnn(config)) => (
                config.box_batch_size_per_image as f64 * f64::from(config.box_positive_fraction),
                POSITIVE_ROIS_PER_OBJECT,
            ),
            (None, _) => (0.0, 0.0),
        };
        let count_rois = |sample: &Sample| {
            let visible_fraction = augment.compute_training_size(input, sample.size).area() as f64
                / input.compute_resized_size(sample.size).area() as f64;
            max_train.min(rois_per_object * (visible_fraction * sample.objects.len() as f64).ceil())
        };
        let mean_train = train.iter().map(count_rois).sum::<f64>() / train.len() as f64;
        Self { mean_train, max_train, inference: architecture.box_config.max_detections as f64 }
    }
}

/// Returns the operations of the mask layers on an input of `area_ratio` with `mask_count` RoIs.
pub fn compute_mask_flops(cost: &ForwardCost, area_ratio: f64, mask_count: f64) -> f64 {
    area_ratio * cost.mask_features.flop_count + mask_count * cost.per_mask.flop_count
}

/// Returns the workload, without `host_bytes` and `phases`. The cost of the dense layers is scaled by the input's area,
/// and that of the RoI head by the number of RoIs.
pub fn compute_workload(settings: &Settings, profile: &ModelProfile, data: &RunData) -> Workload {
    let architecture = &settings.architecture;
    let train = &data.partition.train;
    let val = &data.partition.val;
    let training_cost = profile.training;
    let inference_cost = profile.inference;
    let roi_counts = architecture.family.get_roi_counts().unwrap_or(RoiCounts { train: 0, inference: 0 });
    let train_roi_count = roi_counts.train as f64;
    let inference_roi_count = roi_counts.inference as f64;

    let mean_area_ratio = profile.compute_mean_area_ratio(settings, train);
    let mask_counts = MaskCounts::estimate(settings, train);
    let compute_inference_flops = |sample: &Sample| {
        let area_ratio = profile.compute_area_ratio(settings, sample);
        let tile_flops = area_ratio * inference_cost.per_image.flop_count
            + compute_mask_flops(&inference_cost, area_ratio, mask_counts.inference)
            + inference_roi_count * inference_cost.per_roi.flop_count
            + inference_cost.decoder.flop_count;
        count_tiles(settings, sample) as f64 * tile_flops
    };

    // The widest and the tallest image may be in one batch, which is padded to cover both.
    let mut max_size = find_bounding_size(train.iter().chain(val).map(|sample| compute_padded_size(settings, sample)));
    if settings.augment.rotate90_probability > 0.0 && settings.training.batch > 1 {
        max_size = Size::square(max_size.longer_side());
    }
    let max_area_ratio = profile.divide_by_area(max_size);
    let window_size = settings.augment.window_side.map_or(max_size, |side| architecture.pad_size(Size::square(side)));
    let max_training_area_ratio = profile.divide_by_area(max_size.zip_with(window_size, usize::min));
    // Inference holds the input and the output of one layer, and then one chunk of RoI features.
    let roi_chunk_bytes = (inference_roi_count * inference_cost.per_roi.max_tensor_bytes)
        .min((MAX_ROI_CHUNK_ELEMENTS * size_of::<f32>()) as f64);
    let mask_bytes = 2.0 * MASK_CHUNK_SIZE as f64 * inference_cost.per_mask.max_tensor_bytes
        + MASK_FEATURE_TENSOR_COUNT * max_area_ratio * inference_cost.mask_features.max_tensor_bytes;
    let tile_bytes =
        2.0 * max_area_ratio * inference_cost.per_image.max_tensor_bytes + mask_bytes.max(1.25 * roi_chunk_bytes);
    let validation_tile_count: usize = val.iter().map(|sample| count_tiles(settings, sample)).sum();
    let concurrent_tile_count = validation_tile_count.min(MAX_CONCURRENT_IMAGES).min(rayon::current_num_threads());

    Workload {
        epoch_sample_count: train.iter().map(|sample| count_epoch_samples(settings, sample)).sum(),
        sample_flops: mean_area_ratio * training_cost.per_image.flop_count
            + train_roi_count * training_cost.per_roi.flop_count
            + compute_mask_flops(&training_cost, mean_area_ratio, mask_counts.mean_train)
            + training_cost.decoder.flop_count,
        sample_activation_bytes: max_training_area_ratio * compute_training_bytes(training_cost.per_image)
            + train_roi_count * compute_training_bytes(training_cost.per_roi)
            + max_training_area_ratio * compute_training_bytes(training_cost.mask_features)
            + mask_counts.max_train * compute_training_bytes(training_cost.per_mask)
            + compute_training_bytes(training_cost.decoder),
        validation_flops: val.iter().map(compute_inference_flops).sum(),
        prediction_flops: train.iter().map(compute_inference_flops).sum::<f64>() / train.len() as f64,
        validation_pass_count: val.len(),
        validation_activation_bytes: concurrent_tile_count as f64 * tile_bytes,
        ..Workload::default()
    }
}
