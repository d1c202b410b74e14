//! Conversion of RGB images to a normalized batch.

use bytemuck::Zeroable;

use crate::backend::cpu::runtime::parallel_chunks_mut;
use crate::tensor::Element;
use crate::{Normalization, Result, RgbImage, Size, Tensor};

/// Normalizes `images` into the top left corners of a zero-padded batch `[N, H, W, 3]`.
pub fn normalize_images<T: Element>(
    images: &[RgbImage],
    Size { width: columns, height: rows }: Size,
    normalization: &Normalization,
) -> Result<Tensor> {
    let lookup_tables: [[T; 256]; 3] = std::array::from_fn(|channel| {
        std::array::from_fn(|value| T::from_f32(normalization.apply(channel, value as u8)))
    });
    let mut batch = Tensor::empty([images.len(), rows, columns, 3], T::DTYPE)?;
    parallel_chunks_mut(batch.as_slice_mut::<T>()?, 3 * columns, 1, |row_index, destination| {
        let RgbImage { width, rgb, .. } = &images[row_index / rows];
        destination.fill(Zeroable::zeroed());
        let source = rgb.get(row_index % rows * width * 3..(row_index % rows + 1) * width * 3).unwrap_or_default();
        for (destination, source) in destination.as_chunks_mut::<3>().0.iter_mut().zip(source.as_chunks::<3>().0) {
            *destination = [0, 1, 2].map(|channel| lookup_tables[channel][usize::from(source[channel])]);
        }
    });
    Ok(batch)
}
