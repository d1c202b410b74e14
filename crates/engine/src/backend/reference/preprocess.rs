//! Image normalization and batching.

use super::values::list_indices;
use crate::{ImageInput, Normalization, Result, Size, Tensor};

pub fn preprocess_images(images: &[ImageInput], size: Size, normalization: &Normalization) -> Result<Tensor> {
    let images = images.iter().map(ImageInput::render).collect::<Result<Vec<_>>>()?;
    let shape = [images.len(), size.height, size.width, 3];
    let values = list_indices(shape).map(|[index, y, x, channel]| {
        let image = &images[index];
        let is_padding = y >= image.height || x >= image.width;
        if is_padding { 0.0 } else { normalization.apply(channel, image.rgb[(y * image.width + x) * 3 + channel]) }
    });
    Tensor::new(shape, &values.collect::<Vec<_>>())
}
