//! Image uploads, and their conversion to a network's input.

use std::ops::Range;
use std::sync::Arc;

use crate::backend::cuda::device::Buffer;
use crate::backend::cuda::launch::{Cuda, Grid, words};
use crate::{Epilogue, ImageInput, Normalization, Orientation, ResizeCrop, Result, Size, Tensor};

/// The part of a source image that its crop reads, on the device.
pub struct DeviceImage {
    buffer: Buffer,
    columns: Range<usize>,
    rows: Range<usize>,
}

/// Along one axis, the source pixels that the filter reads for `length` resized pixels from `start` on.
fn find_source_range(source_length: usize, resized_length: usize, start: usize, length: usize) -> Range<usize> {
    let resized_length = resized_length.max(1);
    let margin = source_length.div_ceil(resized_length) + 1;
    let [start, end] = [start, start + length].map(|position| position * source_length / resized_length);
    start.saturating_sub(margin)..source_length.min(end + margin)
}

/// Uploads `image` on the loader stream, unless it is already on this device.
pub fn prefetch_image(cuda: &Cuda, image: &ImageInput) -> Result<Arc<DeviceImage>> {
    let cached = image.device_image.get().and_then(|cached| cached.clone().downcast::<DeviceImage>().ok());
    if let Some(device_image) = cached.filter(|cached| std::ptr::eq(cached.buffer.device, cuda.device)) {
        return Ok(device_image);
    }
    let source = &image.source;
    let resized = image.resize_crop.resized;
    let ([left, top], visible) = image.resize_crop.visible_region();
    let columns = find_source_range(source.width, resized.width, left, visible.width);
    let rows = find_source_range(source.height, resized.height, top, visible.height);
    let get_row = |y: usize| &source.rgb[3 * (y * source.width + columns.start)..][..3 * columns.len()];
    let buffer = cuda.device.upload_on_loader_stream(&rows.clone().map(get_row).collect::<Vec<_>>())?;
    let device_image = Arc::new(DeviceImage { buffer, columns, rows });
    let _ = image.device_image.set(device_image.clone());
    Ok(device_image)
}

/// `ImageInput` in preprocess.cu.
fn encode_image(image: &ImageInput, DeviceImage { buffer, columns, rows }: &DeviceImage) -> Vec<u64> {
    let ResizeCrop { resized, origin, size } = image.resize_crop;
    let Orientation { transpose, flip_horizontal, flip_vertical } = image.orientation;
    let color = image.color_transform;
    words![
        words![*buffer, columns.len(), columns.start, rows.start],
        words![image.source.width, image.source.height, resized.width, resized.height],
        words![origin, size.width, size.height],
        words![transpose, flip_horizontal, flip_vertical],
        words![image.fill_color.map(usize::from), color.color_matrix, color.offset]
    ]
}

pub fn preprocess_images(
    cuda: &Cuda,
    images: &[ImageInput],
    size: Size,
    normalization: &Normalization,
) -> Result<Tensor> {
    cuda.compute_output([images.len(), size.height, size.width, 3], Epilogue::default(), |writer| {
        let device_images = images.iter().map(|image| prefetch_image(cuda, image)).collect::<Result<Vec<_>>>()?;
        let encoded = images.iter().zip(&device_images).flat_map(|(image, uploaded)| encode_image(image, uploaded));
        let table = cuda.device.upload(&encoded.collect::<Vec<_>>())?;
        let arguments = words![table, normalization.mean, normalization.deviation, writer.shape, writer.output.address];
        cuda.launch(c"preprocess_images", 1, Grid::with_threads(images.len() * size.area()), arguments)?;
        cuda.device.stream_state().map(|mut state| state.retained_buffers.push(Arc::new(device_images)))
    })
}
