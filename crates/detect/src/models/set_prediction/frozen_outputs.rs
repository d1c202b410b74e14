//! Training and validation while the encoder, or the decoder too, is frozen.
//!
//! Frozen layers run on one image at a time, in inference mode. Their output therefore depends on that image alone, and
//! is the same whether it comes from the cache or is computed again.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use checkrail_engine::{ImageInput, Result, Shape, Size, Tape, Tensor, Var};

use super::{FeatureMap, QueryFeatures, SetPredictor, SetPredictorConfig, TrainedLayers, criterion};
use crate::models::{Batch, PredictOptions, RawPrediction};

/// One image's tensor `[1, H, W, C]`, in host memory.
struct HostTensor {
    shape: Shape,
    values: Vec<f32>,
}

impl HostTensor {
    fn copy_from(input: &Var) -> Result<Self> {
        Ok(Self { shape: input.shape(), values: input.tensor().to_vec()? })
    }

    fn get_spatial_size(&self) -> Size {
        Size::new(self.shape[2], self.shape[1])
    }
}

/// Returns the f32 batch of `images`, each padded with zeros at the right and the bottom.
fn stack_padded<'a>(images: impl ExactSizeIterator<Item = &'a HostTensor> + Clone, channels: usize) -> Result<Tensor> {
    let size = images.clone().fold(Size::square(1), |size, image| size.zip_with(image.get_spatial_size(), usize::max));
    let mut batch = Tensor::full([images.len(), size.height, size.width, channels], 0.0)?;
    for (target, image) in batch.as_f32_slice_mut()?.chunks_mut(size.area() * channels).zip(images) {
        let source_rows = image.values.chunks(image.shape[2] * channels);
        for (target_row, row) in target.chunks_mut(size.width * channels).zip(source_rows) {
            target_row[..row.len()].copy_from_slice(row);
        }
    }
    Ok(batch)
}

/// One image's [`QueryFeatures`].
struct DecodedImage {
    features: HostTensor,
    boxes: HostTensor,
    box_frame: Size<f32>,
}

/// Values by the hash of their image, up to a number of bytes. When it is full it admits no more: an epoch visits every
/// entry once, so evicting any would only cause a miss.
struct BoundedCache<T> {
    capacity_bytes: usize,
    state: Mutex<CacheState<T>>,
}

struct CacheState<T> {
    entries: HashMap<u128, Arc<T>>,
    used_bytes: usize,
}

impl<T> BoundedCache<T> {
    fn new(capacity_bytes: usize) -> Self {
        Self { capacity_bytes, state: Mutex::new(CacheState { entries: HashMap::new(), used_bytes: 0 }) }
    }

    fn lock(&self) -> MutexGuard<'_, CacheState<T>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn clear(&self) {
        *self.lock() = CacheState { entries: HashMap::new(), used_bytes: 0 };
    }

    /// `count_values` returns the number of f32 values in an entry.
    fn get_or_compute(
        &self,
        image: &ImageInput,
        compute: impl FnOnce() -> Result<T>,
        count_values: fn(&T) -> usize,
    ) -> Result<Arc<T>> {
        let key = image.compute_hash();
        if let Some(entry) = self.lock().entries.get(&key) {
            return Ok(entry.clone());
        }
        let entry = Arc::new(compute()?);
        let mut state = self.lock();
        let used_bytes = state.used_bytes + size_of::<f32>() * count_values(&entry);
        if used_bytes <= self.capacity_bytes && state.entries.insert(key, entry.clone()).is_none() {
            state.used_bytes = used_bytes;
        }
        Ok(entry)
    }
}

/// The limits on the memory for the outputs of the encoder and of the decoder.
#[derive(Clone, Copy, Default)]
pub struct CacheCapacity {
    pub encoder_bytes: usize,
    pub decoder_bytes: usize,
    /// Whether training inputs repeat. Otherwise only those of validation are cached.
    pub has_repeated_views: bool,
}

impl CacheCapacity {
    pub fn get_total_bytes(self) -> usize {
        self.encoder_bytes + self.decoder_bytes
    }
}

/// The outputs of one model's frozen layers.
pub struct FrozenOutputCache {
    encodings: BoundedCache<HostTensor>,
    queries: BoundedCache<DecodedImage>,
    has_repeated_views: bool,
}

impl FrozenOutputCache {
    pub fn new(CacheCapacity { encoder_bytes, decoder_bytes, has_repeated_views }: CacheCapacity) -> Self {
        Self {
            encodings: BoundedCache::new(encoder_bytes),
            queries: BoundedCache::new(decoder_bytes),
            has_repeated_views,
        }
    }

    /// Drops the outputs of `trained_layers`, which a step is about to change.
    pub fn invalidate(&self, trained_layers: TrainedLayers) {
        if trained_layers >= TrainedLayers::Decoder {
            self.queries.clear();
        }
        if trained_layers == TrainedLayers::All {
            self.encodings.clear();
        }
    }
}

/// A model whose encoder is frozen.
pub struct FrozenLayers<'a> {
    pub model: &'a SetPredictor,
    pub cache: &'a FrozenOutputCache,
    /// Maps images to the network's input.
    pub preprocess: &'a dyn Fn(&Tape, &[ImageInput]) -> Result<Var>,
}

impl FrozenLayers<'_> {
    fn encode(&self, tape: &Tape, images: &[ImageInput]) -> Result<FeatureMap> {
        let tape = &mut tape.fork_inference();
        let image_sizes = Vec::from_iter(images.iter().map(ImageInput::size));
        let inputs = (self.preprocess)(tape, images)?;
        self.model.network.encode(tape, inputs, &image_sizes)
    }

    fn load_feature_map(&self, tape: &Tape, images: &[ImageInput]) -> Result<FeatureMap> {
        let load_encoding = |image: &ImageInput| {
            let encode = || HostTensor::copy_from(&self.encode(tape, std::slice::from_ref(image))?.features);
            if tape.is_training() && !self.cache.has_repeated_views {
                return encode().map(Arc::new);
            }
            self.cache.encodings.get_or_compute(image, encode, |encoding| encoding.values.len())
        };
        let encodings = images.iter().map(load_encoding).collect::<Result<Vec<_>>>()?;
        let Some(channels) = encodings.first().map(|encoding| encoding.shape[3]) else {
            return self.encode(tape, images);
        };
        Ok(FeatureMap {
            features: tape.constant(&stack_padded(encodings.iter().map(Arc::as_ref), channels)?)?,
            valid_sizes: encodings.iter().map(|encoding| encoding.get_spatial_size()).collect(),
        })
    }

    fn load_queries(&self, tape: &Tape, image: &ImageInput) -> Result<Arc<DecodedImage>> {
        let decode = || {
            let feature_map = self.load_feature_map(tape, std::slice::from_ref(image))?;
            let queries = self.model.decode_for_inference(&mut tape.fork_inference(), &feature_map)?;
            Ok(DecodedImage {
                features: HostTensor::copy_from(&queries.features)?,
                boxes: HostTensor::copy_from(&queries.boxes)?,
                box_frame: self.model.compute_box_frame(image.size(), &feature_map),
            })
        };
        self.cache.queries.get_or_compute(image, decode, |entry| entry.features.values.len() + entry.boxes.values.len())
    }

    /// Adds the losses of a step that trains the decoder and the class layer.
    pub fn add_decoder_losses(&self, tape: &mut Tape, batch: &Batch) -> Result<()> {
        tape.enable_compact_activations();
        let feature_map = self.load_feature_map(tape, &batch.images)?;
        self.model
            .add_decoder_losses(tape, &feature_map, batch, |tape| (self.preprocess)(tape, &batch.images))
            .map(drop)
    }

    /// Adds the losses of a step that trains only the class layer, on the queries that inference uses.
    pub fn add_class_layer_losses(&self, tape: &mut Tape, batch: &Batch) -> Result<()> {
        let config = SetPredictorConfig { group_count: 1, ..self.model.config };
        let images = batch.images.iter().map(|image| self.load_queries(tape, image)).collect::<Result<Vec<_>>>()?;
        let queries = QueryFeatures {
            features: tape.constant(&stack_padded(images.iter().map(|image| &image.features), config.hidden_dim)?)?,
            boxes: Var::constant(stack_padded(images.iter().map(|image| &image.boxes), 4)?),
        };
        let predictions = self.model.classify(tape, queries)?;
        let box_frames = Vec::from_iter(images.iter().map(|image| image.box_frame));
        criterion::add_losses(tape, &[predictions], batch, &box_frames, config, None)
    }

    /// Returns what the model predicts for `image` without a cache.
    pub fn predict(&self, tape: &mut Tape, image: &ImageInput, options: &PredictOptions) -> Result<RawPrediction> {
        let images = std::slice::from_ref(image);
        let feature_map = self.load_feature_map(tape, images)?;
        self.model.predict_from_feature_map(tape, &feature_map, options, |tape| (self.preprocess)(tape, images))
    }
}

#[cfg(test)]
mod tests {
    use checkrail_engine::RgbImage;

    use super::*;

    #[test]
    fn a_full_cache_keeps_its_entries_and_computes_the_others_again() {
        let cache = BoundedCache::new(2 * size_of::<f32>());
        let mut computed_values = Vec::new();
        for value in [1, 2, 3, 1, 2, 3] {
            let image = RgbImage { width: 1, height: 1, rgb: vec![value; 3] }.into();
            let compute = || {
                computed_values.push(value);
                Ok(value)
            };
            assert_eq!(*cache.get_or_compute(&image, compute, |_| 1).unwrap(), value);
        }
        assert_eq!(computed_values, [1, 2, 3, 3]);
    }
}
