//! A model of any family, with the preprocessing that all families share.

use checkrail_engine::{ImageInput, Normalization, Params, Result, Size, Tape, Var};

use super::export::{ExportContext, OnnxOutputs};
use super::set_prediction::{ClassLogits, FrozenLayers, FrozenOutputCache, TrainedLayers};
use super::static_export::StaticOutputs;
use super::{Architecture, Batch, DetectionModel, ForwardCost, PredictOptions, RawPrediction, SampledTargets};
use crate::transforms::preprocess::NormalizationConfig;

/// The label of the background output. It cannot collide with a class name, since those are never empty.
const BACKGROUND_LABEL: &str = "";

/// Starts the label of a class output that is computed, as part of a softmax for example, but never reported.
const PLACEHOLDER_PREFIX: char = '\0';

pub struct Model {
    pub architecture: Architecture,
    normalization: Normalization,
    network: Box<dyn DetectionModel>,
}

pub fn prepend_background_class(classes: &[String]) -> Vec<String> {
    [BACKGROUND_LABEL.into()].into_iter().chain(classes.iter().cloned()).collect()
}

/// Returns the label of the unused class output `id` of an imported model. Such outputs follow those of the classes.
pub fn format_placeholder_label(id: usize) -> String {
    format!("{PLACEHOLDER_PREFIX}{id}")
}

pub fn is_placeholder_label(label: &str) -> bool {
    label.starts_with(PLACEHOLDER_PREFIX)
}

impl Model {
    /// Returns the model and its parameters, which the caller must initialize or load.
    pub fn build(
        architecture: &Architecture,
        normalization: NormalizationConfig,
        classes: &[String],
    ) -> Result<(Self, Params)> {
        let family = &architecture.family;
        let output_labels =
            if family.has_background_class() { prepend_background_class(classes) } else { classes.to_vec() };
        let mut params = Params::default();
        let network = family.build_model(&mut params, architecture, &output_labels)?;
        Ok((Self { architecture: architecture.clone(), normalization: normalization.into(), network }, params))
    }

    /// Normalizes `images` and pads them to one tensor `[N, height, width, 3]`.
    fn preprocess_images(&self, tape: &Tape, images: &[ImageInput], size_divisibility: Option<usize>) -> Result<Var> {
        let sizes = images.iter().map(ImageInput::size);
        let max_size = Size::new(
            sizes.clone().map(|size| size.width).max().unwrap_or(1),
            sizes.map(|size| size.height).max().unwrap_or(1),
        );
        let aligned_size = max_size.map(|side| side.next_multiple_of(size_divisibility.unwrap_or(1)));
        tape.preprocess_images(images, self.architecture.pad_size(aligned_size), &self.normalization)
    }

    /// Runs the forward pass and adds each loss to `tape`.
    pub fn compute_losses(&self, tape: &mut Tape, batch: &Batch) -> Result<SampledTargets> {
        let images = self.preprocess_images(tape, &batch.images, batch.size_divisibility)?;
        self.network.compute_losses(tape, images, batch)
    }

    /// Calls `run` with the model's frozen layers. Returns `None` for a model that is not trained in stages.
    fn with_frozen_layers<T>(&self, cache: &FrozenOutputCache, run: impl FnOnce(FrozenLayers) -> T) -> Option<T> {
        let preprocess = &|tape: &Tape, images: &[ImageInput]| self.preprocess_images(tape, images, None);
        Some(run(FrozenLayers { model: self.network.as_set_predictor()?, cache, preprocess }))
    }

    /// [`compute_losses`](Self::compute_losses) for a step that trains only `trained_layers`.
    pub(crate) fn compute_stage_losses(
        &self,
        tape: &mut Tape,
        batch: &Batch,
        trained_layers: TrainedLayers,
        cache: &FrozenOutputCache,
    ) -> Result<()> {
        cache.invalidate(trained_layers);
        let result = self.with_frozen_layers(cache, |frozen| match trained_layers {
            TrainedLayers::ClassLayer => Some(frozen.add_class_layer_losses(tape, batch)),
            TrainedLayers::Decoder => Some(frozen.add_decoder_losses(tape, batch)),
            TrainedLayers::All => None,
        });
        result.flatten().unwrap_or_else(|| self.compute_losses(tape, batch).map(drop))
    }

    /// Returns the smallest stage in which the parameter `name` is trained.
    pub(crate) fn find_first_stage(&self, name: &str) -> TrainedLayers {
        self.network.as_set_predictor().map_or(TrainedLayers::All, |model| model.find_first_stage(name))
    }

    /// Returns the detections in each of `images`, which have `options.image_size`. A `cache` is valid only while the
    /// encoder is frozen.
    pub fn predict(
        &self,
        tape: &mut Tape,
        images: &[ImageInput],
        options: &PredictOptions,
        cache: Option<&FrozenOutputCache>,
    ) -> Result<Vec<RawPrediction>> {
        let predict_cached = |cache| {
            self.with_frozen_layers(cache, |frozen| {
                images.iter().map(|image| frozen.predict(tape, image, options)).collect()
            })
        };
        cache.and_then(predict_cached).unwrap_or_else(|| {
            let inputs = self.preprocess_images(tape, images, None)?;
            self.network.predict(tape, inputs, options)
        })
    }

    /// Appends the outputs of a set-prediction model's class layers on `image` to `logits`.
    pub(crate) fn collect_class_logits(
        &self,
        tape: &mut Tape,
        image: ImageInput,
        logits: &mut ClassLogits,
    ) -> Result<()> {
        let Some(model) = self.network.as_set_predictor() else { return Ok(()) };
        let image_size = image.size();
        let images = self.preprocess_images(tape, &[image], None)?;
        model.collect_class_logits(tape, images, image_size, logits)
    }

    pub(crate) fn export<'a>(&self, context: &mut ExportContext<'a>) -> Result<OnnxOutputs<'a>> {
        self.network.export(context)
    }

    pub(crate) fn export_static<'a>(&self, context: &mut ExportContext<'a>) -> Result<StaticOutputs<'a>> {
        self.network.export_static(context)
    }

    /// Measures a forward pass on `image`, in the mode of `tape`.
    pub(crate) fn profile_forward(&self, mut tape: Tape, image: ImageInput) -> Result<ForwardCost> {
        let images = self.preprocess_images(&tape, &[image], None)?;
        self.network.profile_forward(&mut tape, images)
    }
}
