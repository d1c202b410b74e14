//! Runs a model on the tiles of an image, and maps its outputs back to the image.

use checkrail_engine::{Backend, ImageInput, Params, Rect, RgbImage, Size, Tape};
use checkrail_findings::{Code, Finding, Result};
use rayon::prelude::*;

use super::segmentation::upsample_argmax;
use super::settings::MAX_UNTILED_SIDE;
use super::tile_merge::{TileDetections, merge_tile_detections};
use crate::models::set_prediction::FrozenOutputCache;
use crate::models::{
    Architecture, DetectionFilter, DetectionLimit, FamilyConfig, Limits, MAX_CONCURRENT_IMAGES, Model, PredictOptions,
    RawPrediction, SelectedDetections, select_detections,
};
use crate::structures::{Instances, Mask, MaskLogits};
use crate::transforms::GeometricTransform;
use crate::transforms::preprocess::PreprocessConfig;

/// The minimum score of a reported detection, for a model that stores none.
pub const DEFAULT_SCORE_THRESHOLD: f32 = 0.25;

/// An image or a tile probably has more objects than queries if this fraction of the queries scores above
/// [`CONFIDENT_SCORE`].
const SATURATED_QUERY_FRACTION: f32 = 0.8;
const CONFIDENT_SCORE: f32 = 0.5;

/// Returns the number of batches of `batch_size` images that may be in the network at once.
pub(super) fn count_concurrent_batches(batch_size: usize) -> usize {
    (MAX_CONCURRENT_IMAGES / batch_size).clamp(1, 2 * rayon::current_num_threads())
}

/// Maps `items` with `function` in parallel, in chunks small enough to bound the memory of inference. The results are
/// in the order of `items`.
pub fn par_map_bounded<T: Sync, R: Send>(items: &[T], function: impl Fn(&T) -> R + Sync) -> impl Iterator<Item = R> {
    items.chunks(count_concurrent_batches(1)).flat_map(move |chunk| chunk.par_iter().map(&function).collect::<Vec<_>>())
}

/// A model with borrowed parameters, which may be those of a run in progress.
pub struct Predictor<'a> {
    pub backend: &'a dyn Backend,
    pub params: &'a Params,
    pub model: &'a Model,
    pub input: &'a PreprocessConfig,
    /// Replaces the model's limits on detections.
    pub max_detections: Option<usize>,
    pub filter: &'a DetectionFilter,
    /// The number of tiles that the network takes at once.
    pub batch_size: usize,
    /// The outputs of the model's encoder, while a run keeps it frozen.
    pub frozen_output_cache: Option<&'a FrozenOutputCache>,
}

/// A model's output for one image, in pixels of that image.
pub struct Prediction {
    /// In descending order of score. Each has a mask if the model has a mask head.
    pub detections: Instances,
    /// The output of a model with a semantic segmentation head.
    pub mask: Option<Mask>,
    /// Reports that a limit on detections, proposals or queries dropped results. It names no file.
    pub limit_finding: Option<Finding>,
}

/// Returns the finding for an image in which `limits` dropped detections with scores of up to `max_dropped_score`, or
/// else proposals.
fn report_limit(family: &FamilyConfig, limits: &Limits, max_dropped_score: Option<f32>) -> Finding {
    let effect = match max_dropped_score {
        Some(score) => format!("the limit on detections dropped results with scores of up to {score:.2}"),
        None => "the lowest-ranked proposals match objects, so the limit on proposals probably dropped others".into(),
    };
    let raised_limits = match family.get_roi_counts() {
        Some(_) => "the limits on both detections and proposals",
        None => "the limit",
    };
    Finding::note(Code::DetectionLimit, format!("{effect}; try --max-det {}", limits.image.total.saturating_mul(4)))
        .hint(format!("--max-det (max_det in Python) raises {raised_limits}"))
}

/// Returns a finding if nearly all of a set-prediction model's queries find distinct objects in `detections`, those of
/// one tile. The queries of a barely trained model are confident too, but their boxes overlap.
fn report_saturated_queries(
    backend: &dyn Backend,
    architecture: &Architecture,
    detections: &Instances,
) -> Result<Option<Finding>> {
    let Some(query_count) = architecture.family.count_queries() else { return Ok(None) };
    let is_saturated = |count: usize| count as f32 >= SATURATED_QUERY_FRACTION * query_count as f32;
    let confident: Instances =
        detections.iter().filter(|detection| detection.score > CONFIDENT_SCORE).cloned().collect();
    if !is_saturated(confident.len()) {
        return Ok(None);
    }
    let limit = DetectionLimit { total: confident.len(), per_class: confident.len() };
    let nms_threshold = Some(architecture.box_config.box_nms_threshold);
    let object_count = select_detections(backend, confident, nms_threshold, limit)?.detections.len();
    Ok(is_saturated(object_count).then(|| {
        let message = format!(
            "{object_count} objects score above {CONFIDENT_SCORE} and the model has {query_count} queries, so it has \
             probably missed others"
        );
        Finding::note(Code::DetectionLimit, message)
            .hint("--max-det adds no queries; fine-tune with a higher --set queries=N, or with --set tile=[W,H]")
    }))
}

impl<'a> Predictor<'a> {
    pub fn new(backend: &'a dyn Backend, params: &'a Params, model: &'a Model, input: &'a PreprocessConfig) -> Self {
        Self {
            backend,
            params,
            model,
            input,
            max_detections: None,
            filter: DetectionFilter::NONE,
            batch_size: 1,
            frozen_output_cache: None,
        }
    }

    pub fn compute_limits(&self, image_size: Size) -> Limits {
        let tile_count = self.input.compute_tiles(image_size).len();
        Limits::new(&self.model.architecture.box_config, tile_count, self.max_detections)
    }

    /// Returns the detections in `image` that score above `score_threshold`. A detection that `limits` drop causes a
    /// finding if its score is above `min_reported_score`.
    pub fn predict(
        &self,
        image: &RgbImage,
        score_threshold: f32,
        limits: Limits,
        min_reported_score: f32,
    ) -> Result<Prediction> {
        let mut predictions = self.predict_batch(&[image], score_threshold, limits, min_reported_score)?;
        predictions.pop().ok_or_else(|| Finding::internal("a batch of one image gave no prediction"))
    }

    /// Does the same as [`predict`](Self::predict) for each of `images`, which have one size.
    pub fn predict_batch(
        &self,
        images: &[&RgbImage],
        score_threshold: f32,
        limits: Limits,
        min_reported_score: f32,
    ) -> Result<Vec<Prediction>> {
        let Some(image_size) = images.first().map(|image| image.size()) else { return Ok(Vec::new()) };
        let input_size = self.input.compute_input_size(image_size);
        if input_size.area() > MAX_UNTILED_SIDE.pow(2) {
            let message = format!("the model's input would be {input_size}, more than {MAX_UNTILED_SIDE} squared");
            return Err(Finding::error(Code::OutOfMemory, message).hint("lower --imgsz, or add --tile 1024"));
        }
        let tiles = self.input.compute_tiles(image_size);
        let options =
            PredictOptions { image_size: tiles[0].crop_size.to_f32(), score_threshold, limits, filter: self.filter };
        let image_tiles = Vec::from_iter(images.iter().flat_map(|&image| tiles.iter().map(move |tile| (image, tile))));
        let mut outputs = Vec::new();
        for chunk in image_tiles.chunks(count_concurrent_batches(self.batch_size) * self.batch_size) {
            let batches = chunk.par_chunks(self.batch_size).map(|batch| self.predict_tiles(batch, &options));
            outputs.extend(batches.collect::<Result<Vec<_>>>()?.into_iter().flatten());
        }
        let mut outputs = outputs.into_iter();
        let merge_image =
            |_| self.merge_tiles(image_size, &tiles, outputs.by_ref().take(tiles.len()), limits, min_reported_score);
        images.iter().map(merge_image).collect()
    }

    /// Runs the network once. Boxes are in pixels of each tile, and masks in those of its image.
    fn predict_tiles(
        &self,
        tiles: &[(&RgbImage, &GeometricTransform)],
        options: &PredictOptions,
    ) -> Result<Vec<RawPrediction>> {
        let tape = &mut Tape::inference(self.backend, self.params);
        let inputs = tiles.par_iter().map(|(image, tile)| self.input.render_tile(image, tile).map(ImageInput::from));
        let mut outputs =
            self.model.predict(tape, &inputs.collect::<Result<Vec<_>>>()?, options, self.frozen_output_cache)?;
        for (output, (_, tile)) in outputs.iter_mut().zip(tiles) {
            let to_source = |rect: Rect| tile.invert_crop(rect).scale(tile.get_scale().map(f32::recip));
            let region = tile.invert_resize(tile.get_crop_rect());
            (&mut **output.selected.detections, std::mem::take(&mut output.mask_logits)).into_par_iter().for_each(
                |(detection, logits)| {
                    detection.mask = Some(MaskLogits { rect: to_source(logits.rect), ..logits }.to_mask(region));
                },
            );
        }
        Ok(outputs)
    }

    /// `outputs` has an entry for each of the `tiles` of one image.
    fn merge_tiles(
        &self,
        image_size: Size,
        tiles: &[GeometricTransform],
        outputs: impl Iterator<Item = RawPrediction>,
        limits: Limits,
        min_reported_score: f32,
    ) -> Result<Prediction> {
        let architecture = &self.model.architecture;
        let mut tile_detections = Vec::new();
        let mut dropped_scores = Vec::new();
        let mut is_proposal_limited = false;
        let mut query_finding = None;
        let mut segmentation_logits = None;
        for (&tile, output) in tiles.iter().zip(outputs) {
            let mut detections = output.selected.detections;
            detections.rects_mut().for_each(|rect| *rect = tile.invert_crop(*rect));
            if query_finding.is_none() {
                query_finding = report_saturated_queries(self.backend, architecture, &detections)?;
            }
            tile_detections.push(TileDetections { tile, detections });
            dropped_scores.extend(output.selected.max_dropped_score);
            is_proposal_limited |= output.is_proposal_limited;
            segmentation_logits = output.segmentation_logits;
        }
        // Overlapping tiles detect the same objects. Within one tile, the model has removed its own duplicates.
        let nms_threshold =
            (tiles.len() > 1).then_some(self.filter.iou_threshold.unwrap_or(architecture.box_config.box_nms_threshold));
        let SelectedDetections { mut detections, max_dropped_score, .. } =
            select_detections(self.backend, merge_tile_detections(tile_detections), nms_threshold, limits.image)?;
        dropped_scores.extend(max_dropped_score);
        let max_dropped_score = dropped_scores.into_iter().reduce(f32::max).filter(|&score| score > min_reported_score);
        let is_limited = max_dropped_score.is_some() || is_proposal_limited;
        let limit_finding =
            is_limited.then(|| report_limit(&architecture.family, &limits, max_dropped_score)).or(query_finding);

        // All tiles share the resize, and a model that predicts masks has only one tile.
        let first_tile = tiles[0];
        detections.rects_mut().for_each(|rect| *rect = first_tile.invert_resize(*rect));
        let padded_size = architecture.pad_size(first_tile.crop_size);
        let valid_fraction = first_tile.crop_size.zip_with(padded_size, |side, padded| side as f32 / padded as f32);
        let mask =
            segmentation_logits.map(|logits| upsample_argmax(&logits, valid_fraction, image_size)).transpose()?;
        Ok(Prediction { detections, mask, limit_finding })
    }
}

#[cfg(test)]
mod tests {
    use checkrail_engine::Reference;

    use super::*;
    use crate::models::DetrConfig;
    use crate::structures::Instance;

    #[test]
    fn queries_are_saturated_only_by_distinct_confident_objects() {
        let architecture =
            Architecture { family: FamilyConfig::Detr(DetrConfig::default()), ..Architecture::default() };
        for (count, spacing, score, expected) in
            [(80, 10.0, 0.9, true), (79, 10.0, 0.9, false), (100, 0.01, 0.9, false), (100, 10.0, 0.4, false)]
        {
            let rects = (0..count).map(|index| Rect::new(0.0, 0.0, 8.0, 8.0).translate([spacing * index as f32, 0.0]));
            let detections: Instances = rects.map(|rect| Instance::new(rect, 0, score)).collect();
            let finding = report_saturated_queries(&Reference, &architecture, &detections).unwrap();
            assert_eq!(finding.is_some(), expected, "{count} boxes, {spacing} px apart, with the score {score}");
        }
    }
}
