//! Decoding semantic and instance masks from PNG files.

use std::collections::{BTreeMap, HashMap};
use std::error::Error;
use std::io::Cursor;
use std::sync::Arc;

use checkrail_engine::Size;
use checkrail_findings::{Code, Finding, Result};

use super::source::ImageSource;
use crate::structures::rle::MAX_MASK_SIDE;
use crate::structures::{InstanceMask, Mask, PixelRun};

/// Set in a pixel value that is a packed RGB color, as opposed to a palette index or a gray level.
pub const RGB_FLAG: u32 = 1 << 24;
/// Pascal VOC's void label, as a palette index and as a color.
pub const VOID_VALUES: [u32; 2] = [255, RGB_FLAG | 0xe0_e0_c0];
/// The limits on a file of instance masks.
const MAX_PIXEL_COUNT: usize = 1 << 29;
const MAX_OBJECT_COUNT: usize = u16::MAX as usize;

#[derive(Clone, Debug)]
pub struct MaskFile {
    pub(super) source: ImageSource,
    /// The [`Mask`] label of each pixel value. Other values are void.
    pub(super) label_by_value: Arc<HashMap<u32, u8>>,
    pub content_hash: u64,
}

pub fn report_unusable_mask(source: &ImageSource, cause: impl std::fmt::Display) -> Finding {
    let finding =
        Finding::skipped(Code::Masks, format!("cannot use this mask, so its image trains boxes only: {cause}"));
    source.attach_location(
        finding
            .hint("save it as a PNG of its image's size, with one palette index, gray level or color for each class"),
    )
}

/// Returns the size of the file, and each pixel's palette index, gray level or packed color in row-major order. A
/// transparent pixel is 0. The file must have `expected_size`, if there is one.
pub fn decode_pixel_values(
    png_bytes: &[u8],
    expected_size: Option<Size>,
) -> std::result::Result<(Size, Vec<u32>), Box<dyn Error>> {
    let mut reader = png::Decoder::new(Cursor::new(png_bytes)).read_info()?;
    let (width, height) = reader.info().size();
    let image_size = Size::new(width as usize, height as usize);
    if let Some(expected_size) = expected_size.filter(|&size| size != image_size) {
        return Err(format!("it is {image_size}, and its image is {expected_size}").into());
    } else if expected_size.is_none()
        && (image_size.longer_side() > MAX_MASK_SIDE || image_size.area() > MAX_PIXEL_COUNT)
    {
        return Err(format!(
            "it is {image_size}, and the limit is {MAX_PIXEL_COUNT} pixels and {MAX_MASK_SIDE} on a side"
        )
        .into());
    }
    let mut buffer = vec![0; reader.output_buffer_size().ok_or("it is too large")?];
    let frame = reader.next_frame(&mut buffer)?;
    if (frame.width, frame.height) != (width, height) {
        return Err("it is animated".into());
    }
    let bit_depth = frame.bit_depth as usize;
    let channel_count = frame.color_type.samples();
    let read_channel = |row: &[u8], index: usize| match bit_depth {
        16 => u32::from(u16::from_be_bytes([row[2 * index], row[2 * index + 1]])),
        _ => u32::from(row[index * bit_depth / 8]) >> (8 - bit_depth - index * bit_depth % 8) & ((1 << bit_depth) - 1),
    };
    let read_pixel = |row: &[u8], column: usize| {
        let start = column * channel_count;
        let has_alpha = channel_count % 2 == 0;
        match [0, 1, 2].map(|channel| read_channel(row, start + if channel_count < 3 { 0 } else { channel })) {
            _ if has_alpha && read_channel(row, start + channel_count - 1) == 0 => 0,
            [red, green, blue] if red == green && green == blue => red,
            // The initial 1 is shifted up to become `RGB_FLAG`.
            color => color.iter().fold(1, |value, channel| value << 8 | channel >> (bit_depth - 8)),
        }
    };
    let mut values = Vec::with_capacity(image_size.area());
    for row in buffer.chunks_exact(frame.line_size) {
        match (bit_depth, channel_count) {
            (8, 1) => values.extend(row.iter().copied().map(u32::from)),
            (_, 1) => values.extend((0..image_size.width).map(|column| read_channel(row, column))),
            _ => values.extend((0..image_size.width).map(|column| read_pixel(row, column))),
        }
    }
    Ok((image_size, values))
}

/// Returns the size of a PNG file, and the mask of each of its pixel values other than 0.
pub fn decode_object_masks(png_bytes: &[u8]) -> std::result::Result<(Size, BTreeMap<u32, InstanceMask>), String> {
    let (size, values) = decode_pixel_values(png_bytes, None).map_err(|cause| cause.to_string())?;
    // These runs are horizontal, so their masks are transposed.
    let mut runs_by_value: BTreeMap<u32, Vec<PixelRun>> = BTreeMap::new();
    for (row, x) in values.chunks(size.width).zip(0..) {
        let mut y1 = 0;
        for run in row.chunk_by(PartialEq::eq) {
            let y2 = y1 + run.len() as u32;
            if run[0] != 0 {
                runs_by_value.entry(run[0]).or_default().push(PixelRun { x, y1, y2 });
            }
            y1 = y2;
        }
        if runs_by_value.len() > MAX_OBJECT_COUNT {
            return Err(format!("it has more than {MAX_OBJECT_COUNT} distinct values"));
        }
    }
    Ok((
        size,
        runs_by_value.into_iter().map(|(value, runs)| (value, InstanceMask::from_iter(runs).transpose())).collect(),
    ))
}

/// Returns the size of a PNG file, and the mask of its pixels other than 0.
pub fn decode_binary_mask(png_bytes: &[u8]) -> std::result::Result<(Size, InstanceMask), String> {
    let (size, masks) = decode_object_masks(png_bytes)?;
    Ok((size, masks.values().flat_map(InstanceMask::get_runs).copied().collect()))
}

impl MaskFile {
    pub fn decode(&self, image_size: Size) -> Result<Mask> {
        let (_, values) = decode_pixel_values(&self.source.read_mask_bytes()?, Some(image_size))
            .map_err(|cause| report_unusable_mask(&self.source, cause))?;
        let runs = values.chunk_by(|first, second| first == second);
        let labels = runs.flat_map(|run| {
            std::iter::repeat_n(self.label_by_value.get(&run[0]).copied().unwrap_or(Mask::VOID), run.len())
        });
        Ok(Mask { width: image_size.width, labels: labels.collect() })
    }
}
