//! The work and the cache memory of a model that is fine-tuned in stages.

use checkrail_engine::{ParamKind, Params};
use checkrail_train::planner::{PHASE_COUNT, Phase};

use super::estimate::{MaskCounts, ModelProfile, compute_mask_flops, count_tiles};
use super::image_cache::count_epoch_samples;
use super::run_data::RunData;
use crate::models::Model;
use crate::models::set_prediction::{CacheCapacity, StagingConfig, TrainedLayers};
use crate::settings::Settings;

/// Feature maps round their sides up, and augmentation changes the size of an input.
const ENCODING_SIZE_MARGIN: f64 = 1.3;

/// Costs are for a mean sample.
#[derive(Clone, Copy, Default)]
pub struct StageCosts {
    pub epoch_sample_count: usize,
    pub batch_size: usize,
    /// The inputs of one validation, in units of a mean training sample's area.
    pub validation_area: f64,
    pub validation_tile_count: usize,
    pub encoder_inference_flops: f64,
    pub encoder_training_flops: f64,
    pub decoder_inference_flops: f64,
    pub decoder_training_flops: f64,
    /// The size of the trainable parameters outside the encoder.
    pub decoder_param_bytes: f64,
    pub encoder_param_bytes: f64,
    /// The size of one sample's cached encoder output.
    pub encoding_bytes: f64,
    /// The size of one sample's cached decoder output.
    pub query_bytes: f64,
}

impl StageCosts {
    pub fn new(settings: &Settings, model: &Model, params: &Params, profile: &ModelProfile, data: &RunData) -> Self {
        let train = &data.partition.train;
        let val = &data.partition.val;
        let area_ratio = profile.compute_mean_area_ratio(settings, train);
        let sum_param_bytes = |is_encoder: bool| {
            let trainable = params.iter().filter(|param| param.kind == ParamKind::Trainable);
            let part =
                trainable.filter(|param| (model.find_first_stage(&param.name) == TrainedLayers::All) == is_encoder);
            part.map(|param| param.value.size_in_bytes() as f64).sum()
        };
        let validation_areas = val
            .iter()
            .map(|sample| count_tiles(settings, sample) as f64 * profile.compute_area_ratio(settings, sample));
        Self {
            epoch_sample_count: train.iter().map(|sample| count_epoch_samples(settings, sample)).sum(),
            batch_size: settings.training.batch,
            validation_area: validation_areas.sum::<f64>() / area_ratio,
            validation_tile_count: val.iter().map(|sample| count_tiles(settings, sample)).sum(),
            encoder_inference_flops: area_ratio * profile.inference.per_image.flop_count,
            encoder_training_flops: area_ratio * profile.training.per_image.flop_count,
            decoder_inference_flops: profile.inference.decoder.flop_count,
            decoder_training_flops: profile.training.decoder.flop_count
                + compute_mask_flops(&profile.training, area_ratio, MaskCounts::estimate(settings, train).mean_train),
            decoder_param_bytes: sum_param_bytes(false),
            encoder_param_bytes: sum_param_bytes(true),
            encoding_bytes: ENCODING_SIZE_MARGIN * area_ratio * profile.inference.encoding_bytes,
            query_bytes: profile.inference.query_bytes,
        }
    }

    pub fn count_epoch_steps(&self) -> u64 {
        self.epoch_sample_count.div_ceil(self.batch_size) as u64
    }

    /// Returns the number of views of every training sample whose encodings fit in `max_bytes`, beside those of the
    /// validation images.
    pub fn count_fitting_views(&self, max_bytes: usize) -> usize {
        let encoding_count = max_bytes as f64 / self.encoding_bytes - self.validation_area;
        (encoding_count / self.epoch_sample_count as f64) as usize
    }

    /// Returns the memory that the cache of a run with `staging` needs, up to `max_bytes` in all.
    pub fn compute_cache_capacity(&self, staging: &StagingConfig, max_bytes: usize) -> CacheCapacity {
        if staging.get_trained_layers(0) == TrainedLayers::All {
            return CacheCapacity::default();
        }
        let class_layer_samples = staging.class_layer_steps as f64 * self.batch_size as f64;
        let decoded_count = class_layer_samples.min((staging.cached_views.min(1) * self.epoch_sample_count) as f64);
        let decoder_bytes = ((decoded_count * self.query_bytes) as usize).min(max_bytes / 2);
        let encoding_count = staging.cached_views as f64 * self.epoch_sample_count as f64 + self.validation_area;
        let encoder_bytes = ((encoding_count * self.encoding_bytes) as usize).min(max_bytes - decoder_bytes);
        CacheCapacity { encoder_bytes, decoder_bytes, has_repeated_views: staging.cached_views > 0 }
    }

    /// Lists the phases before the encoder is trained: the class layer's and the decoder's, each while it fills the
    /// cache and after.
    pub fn list_phases(&self, staging: &StagingConfig, max_cache_bytes: usize) -> [Phase; PHASE_COUNT] {
        let decoder_start = staging.class_layer_steps;
        let decoder_end = staging.get_first_step(TrainedLayers::All).unwrap_or(u64::MAX);
        let is_cached = (1..=self.count_fitting_views(max_cache_bytes)).contains(&staging.cached_views);
        let count_filling_steps =
            |view_count: usize| if is_cached { view_count as u64 * self.count_epoch_steps() } else { u64::MAX };
        let class_filling_steps = count_filling_steps(1).min(decoder_start);
        let decoder_filling_steps = count_filling_steps(staging.cached_views) - class_filling_steps;
        let create_phase = |end_step, sample_flops, trained_bytes| Phase {
            end_step,
            sample_flops,
            validation_flops: self.validation_tile_count as f64 * self.decoder_inference_flops,
            trained_bytes,
        };
        let encoder_flops = self.encoder_inference_flops;
        [
            create_phase(class_filling_steps, encoder_flops + self.decoder_inference_flops, 0.0),
            create_phase(decoder_start, 0.0, 0.0),
            create_phase(
                decoder_start.saturating_add(decoder_filling_steps).min(decoder_end),
                encoder_flops + self.decoder_training_flops,
                self.decoder_param_bytes,
            ),
            create_phase(decoder_end, self.decoder_training_flops, self.decoder_param_bytes),
        ]
    }
}
