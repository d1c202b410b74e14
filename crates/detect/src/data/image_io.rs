//! The image decoder for validation, training and prediction. It detects the format from the content, never from the
//! file name.

use std::fmt::Display;
use std::io::{self, Cursor};
use std::path::Path;

use checkrail_dataset::SampleId;
use checkrail_engine::{RgbImage, Size};
use checkrail_findings::{Code, Finding, Result};
use image::codecs::jpeg::JpegEncoder;
use image::metadata::Orientation;
use image::{DynamicImage, GenericImageView, ImageDecoder, ImageFormat, ImageReader};
use zune_core::bytestream::ZCursor;
use zune_core::colorspace::ColorSpace;
use zune_core::options::{DecoderOptions, JpegScale};
use zune_jpeg::JpegDecoder;

use super::thumbnail::Thumbnail;
use crate::structures::PixelRange;
use crate::transforms::GeometricTransform;

const MAX_PIXEL_COUNT: usize = 500_000_000;
const UPRIGHT_JPEG_QUALITY: u8 = 95;
const MAX_BYTES: u64 = 4 << 30;

/// Returns `[min, max]` of the finite `values`.
fn find_min_max(values: impl Iterator<Item = f32>) -> Option<[f32; 2]> {
    let finite = values.filter(|value| value.is_finite()).map(|value| [value; 2]);
    finite.reduce(|[min, max], [value, _]| [min.min(value), max.max(value)])
}

/// Returns `[0, 1]` or `[0, 255]` if `[min, max]` spans most of that range, and otherwise `[min, max]`.
fn round_float_range([min, max]: [f32; 2]) -> [f32; 2] {
    let white =
        [1.0, 255.0].into_iter().find(|&white| min >= 0.0 && max <= white && (max - min > 0.5 * white || min == max));
    white.map_or([min, max.max(min.next_up())], |white| [0.0, white])
}

/// Returns the pixel range of a dataset's images, with one note for 16-bit and one for floating-point images.
pub fn fit_pixel_range<'a>(infos: impl Iterator<Item = &'a ImageInfo> + Clone) -> (PixelRange, Vec<Finding>) {
    let max_value = infos.clone().filter_map(|info| info.max_pixel_value).max();
    let white_level = max_value.map_or(u16::MAX, |max_value| u16::MAX >> max_value.max(255).leading_zeros());
    let float_range = find_min_max(infos.filter_map(|info| info.float_min_max).flatten()).map(round_float_range);
    let messages = [
        max_value.map(|max_value| format!("the 16-bit images reach {max_value}, so {white_level} counts as white")),
        float_range.map(|[black, white]| {
            format!("in the floating-point images, {black} counts as black and {white} as white")
        }),
    ];
    let create_note = |message: String| Finding::note(Code::DeepImage, message + ", in prediction too");
    (PixelRange { white_level, float_range }, messages.into_iter().flatten().map(create_note).collect())
}

pub fn report_unreadable_image(cause: impl Display) -> Finding {
    Finding::error(Code::UnreadableImage, format!("cannot read this image: {}", cause.to_string().trim()))
        .hint("replace or remove it; JPEG, PNG, TIFF, WebP, BMP, GIF and PNM are read")
}

pub fn read_image_file(path: &Path) -> io::Result<Vec<u8>> {
    if path.metadata()?.len() > MAX_BYTES {
        return Err(io::Error::other("it is larger than 4 GiB"));
    }
    std::fs::read(path)
}

fn to_size((width, height): (u32, u32)) -> Size {
    Size::new(width as usize, height as usize)
}

fn check_size(Size { width, height }: Size) -> Result<()> {
    match width.saturating_mul(height) {
        1..=MAX_PIXEL_COUNT => Ok(()),
        _ => Err(report_unreadable_image(format_args!(
            "it is {width}x{height}, and images may have 1 to {MAX_PIXEL_COUNT} pixels"
        ))),
    }
}

/// Decodes a single-channel TIFF as floating point. Scientific cameras write sample types that `image` lacks.
fn decode_gray_tiff(bytes: &[u8]) -> Result<(DynamicImage, Orientation)> {
    use tiff::decoder::{Decoder, DecodingResult};
    let mut decoder = Decoder::new(Cursor::new(bytes)).map_err(report_unreadable_image)?;
    let (width, height) = decoder.dimensions().map_err(report_unreadable_image)?;
    check_size(to_size((width, height)))?;
    let color_type = decoder.colortype().map_err(report_unreadable_image)?;
    let unsupported = || report_unreadable_image(format_args!("TIFFs of the type {color_type:?} are not supported"));
    let values: Vec<f32> = match (color_type, decoder.read_image().map_err(report_unreadable_image)?) {
        (tiff::ColorType::Gray(_), DecodingResult::F32(values)) => values,
        (tiff::ColorType::Gray(_), DecodingResult::F64(values)) => {
            values.into_iter().map(|value| value as f32).collect()
        }
        (tiff::ColorType::Gray(_), DecodingResult::I16(values)) => values.into_iter().map(f32::from).collect(),
        (tiff::ColorType::Gray(_), DecodingResult::I32(values)) => {
            values.into_iter().map(|value| value as f32).collect()
        }
        (tiff::ColorType::Gray(_), DecodingResult::U32(values)) => {
            values.into_iter().map(|value| value as f32).collect()
        }
        _ => return Err(unsupported()),
    };
    let image = image::Rgb32FImage::from_raw(width, height, values.into_iter().flat_map(|value| [value; 3]).collect());
    Ok((image.ok_or_else(unsupported)?.into(), Orientation::NoTransforms))
}

fn decode_unoriented(bytes: &[u8]) -> Result<(DynamicImage, Orientation)> {
    let unknown = if bytes.is_empty() { "the file is empty" } else { "its content is in no known image format" };
    let format = image::guess_format(bytes).map_err(|_| report_unreadable_image(unknown))?;
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    let mut limits = image::Limits::default();
    limits.max_alloc = Some(MAX_BYTES);
    reader.limits(limits);
    let mut decoder = match reader.into_decoder() {
        Err(image::ImageError::Unsupported(_)) if format == ImageFormat::Tiff => return decode_gray_tiff(bytes),
        decoder => decoder.map_err(report_unreadable_image)?,
    };
    check_size(to_size(decoder.dimensions()))?;
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    Ok((DynamicImage::from_decoder(decoder).map_err(report_unreadable_image)?, orientation))
}

fn is_16_bit(image: &DynamicImage) -> bool {
    image.color().bytes_per_pixel() == 2 * image.color().channel_count()
}

fn is_float(image: &DynamicImage) -> bool {
    image.color().bytes_per_pixel() == 4 * image.color().channel_count()
}

/// Decodes `bytes` to 8-bit RGB, with the EXIF orientation applied and transparency composited over white.
pub fn decode_image(bytes: &[u8], PixelRange { white_level, float_range }: PixelRange) -> Result<RgbImage> {
    let (mut image, orientation) = decode_unoriented(bytes)?;
    image.apply_orientation(orientation);
    let width = image.width() as usize;
    let height = image.height() as usize;
    let composite_over_white = |pixel: [u32; 4], white: u32, opaque: u32| {
        let to_8_bit = |value: u32| (255 * value.min(white) + white / 2) / white;
        [0, 1, 2].map(|channel| ((to_8_bit(pixel[channel]) * pixel[3] + 255 * (opaque - pixel[3])) / opaque) as u8)
    };
    let rgb = if is_16_bit(&image) {
        let white = white_level.max(1).into();
        image
            .into_rgba16()
            .pixels()
            .flat_map(|pixel| composite_over_white(pixel.0.map(u32::from), white, 65_535))
            .collect()
    } else if is_float(&image) {
        let pixels = image.into_rgba32f();
        let find_image_range =
            || find_min_max(pixels.pixels().flat_map(|pixel| pixel.0.into_iter().take(3))).map(round_float_range);
        let [black, white] = float_range.or_else(find_image_range).unwrap_or([0.0, 1.0]);
        let quantize = |fraction: f32| (255.0 * fraction.clamp(0.0, 1.0)).round() as u32;
        let scale = |[red, green, blue, alpha]: [f32; 4]| {
            let [red, green, blue] = [red, green, blue].map(|value| (value - black) / (white - black));
            [red, green, blue, alpha].map(quantize)
        };
        pixels.pixels().flat_map(|pixel| composite_over_white(scale(pixel.0), 255, 255)).collect()
    } else if image.color().has_alpha() {
        image.into_rgba8().pixels().flat_map(|pixel| composite_over_white(pixel.0.map(u32::from), 255, 255)).collect()
    } else {
        image.into_rgb8().into_raw()
    };
    Ok(RgbImage { width, height, rgb })
}

/// Returns the image file `bytes` with its EXIF orientation applied to the pixels, and its extension. An image without
/// an orientation is returned unchanged, with its format's extension.
pub fn encode_upright(bytes: Vec<u8>) -> Result<(Vec<u8>, &'static str)> {
    let format = image::guess_format(&bytes).map_err(report_unreadable_image)?;
    let decoder = ImageReader::with_format(Cursor::new(&bytes), format).into_decoder();
    let orientation = decoder.and_then(|mut decoder| decoder.orientation()).unwrap_or(Orientation::NoTransforms);
    let extension = format.extensions_str().first().copied().unwrap_or_default();
    if orientation == Orientation::NoTransforms {
        return Ok((bytes, extension));
    }
    let (mut image, _) = decode_unoriented(&bytes)?;
    image.apply_orientation(orientation);
    let mut output = Cursor::new(Vec::new());
    let result = match format {
        ImageFormat::Jpeg => image.write_with_encoder(JpegEncoder::new_with_quality(&mut output, UPRIGHT_JPEG_QUALITY)),
        _ => image.write_to(&mut output, format),
    };
    result.map(|()| (output.into_inner(), extension)).map_err(report_unreadable_image)
}

/// Reads an image for prediction, with the same validation as for training. The finding reports a truncated JPEG that
/// is still usable.
pub fn read_picture(path: &Path, pixel_range: impl Into<PixelRange>) -> Result<(RgbImage, Option<Finding>)> {
    let pixel_range = pixel_range.into();
    let read = || {
        let bytes = read_image_file(path).map_err(report_unreadable_image)?;
        let truncation_finding = if is_jpeg(&bytes) { probe_jpeg(&bytes)?.truncation_finding } else { None };
        Ok((decode_image(&bytes, pixel_range)?, truncation_finding.map(|finding| finding.file(path))))
    };
    read().map_err(|finding: Finding| finding.file(path))
}

/// The properties of an image that validation uses.
pub struct ImageInfo {
    /// Before `orientation` is applied.
    pub stored_size: Size,
    pub orientation: Orientation,
    /// The largest value of a 16-bit image.
    pub max_pixel_value: Option<u16>,
    /// `[min, max]` of a floating-point image.
    pub float_min_max: Option<[f32; 2]>,
    pub truncation_finding: Option<Finding>,
    pub id: SampleId,
}

impl ImageInfo {
    fn new(bytes: &[u8], stored_size: Size, orientation: Orientation, thumbnail: &Thumbnail) -> Self {
        let id =
            SampleId { content: xxhash_rust::xxh3::xxh3_64(bytes), perceptual: thumbnail.compute_hash(orientation) };
        Self { stored_size, orientation, max_pixel_value: None, float_min_max: None, truncation_finding: None, id }
    }

    pub fn get_exif_transform(&self) -> GeometricTransform {
        GeometricTransform::from_exif(self.stored_size, self.orientation.to_exif())
    }

    pub fn get_oriented_size(&self) -> Size {
        self.get_exif_transform().get_output_size()
    }
}

fn is_jpeg(bytes: &[u8]) -> bool {
    image::guess_format(bytes).is_ok_and(|format| format == ImageFormat::Jpeg)
}

/// Decodes the whole image, so that a corrupt one is found before training.
pub fn probe_image(bytes: &[u8]) -> Result<ImageInfo> {
    if is_jpeg(bytes) {
        return probe_jpeg(bytes);
    }
    let (image, orientation) = decode_unoriented(bytes)?;
    let stored_size = to_size(image.dimensions());
    let max_pixel_value = is_16_bit(&image).then(|| image.to_rgb16().iter().copied().max().unwrap_or(0));
    let float_min_max = is_float(&image).then(|| find_min_max(image.to_rgb32f().iter().copied())).flatten();
    Ok(ImageInfo {
        max_pixel_value,
        float_min_max,
        ..ImageInfo::new(bytes, stored_size, orientation, &Thumbnail::from_image(&image))
    })
}

/// Corruption always affects the entropy-coded data, so a strict decode of one luma value per block detects it.
fn probe_jpeg(bytes: &[u8]) -> Result<ImageInfo> {
    let options = DecoderOptions::default().set_max_width(usize::MAX).set_max_height(usize::MAX);
    let luma_options = options.jpeg_set_out_colorspace(ColorSpace::Luma).jpeg_set_scale(JpegScale::Eighth);
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(bytes), luma_options.set_strict_mode(true));
    if let (Ok(()), Some((width, height))) = (decoder.decode_headers(), decoder.dimensions()) {
        let size = Size::new(width, height);
        check_size(size)?;
        let orientation = decoder.exif().and_then(|exif| Orientation::from_exif_chunk(exif));
        // One value for each block would be too coarse a thumbnail of a small image.
        let downscale_factor = if size.shorter_side() < 100 { 2 } else { 8 };
        if downscale_factor == 2 {
            decoder = JpegDecoder::new_with_options(
                ZCursor::new(bytes),
                luma_options.jpeg_set_scale(JpegScale::Half).set_strict_mode(true),
            );
        }
        if let Ok(luma) = decoder.decode() {
            let thumbnail = Thumbnail::from_scaled_luma(&luma, size, downscale_factor);
            return Ok(ImageInfo::new(bytes, size, orientation.unwrap_or(Orientation::NoTransforms), &thumbnail));
        }
    }
    // The lenient decoder fills missing rows with the gray value 128.
    let (image, orientation) = decode_unoriented(bytes)?;
    let stored_size @ Size { height, .. } = to_size(image.dimensions());
    let gray_byte_count = image.as_bytes().iter().rev().take_while(|&&value| value == 128).count();
    let missing_row_count = gray_byte_count / (image.as_bytes().len() / height);
    let message = format!("this JPEG is truncated or corrupt: {missing_row_count} of its {height} rows are missing");
    // A few missing bytes lose a whole row of blocks, which is 16 pixels high.
    if missing_row_count > (height / 20).max(16.min(height / 3)) {
        return Err(Finding::error(Code::TruncatedImage, message).hint("copy or download it again"));
    }
    let has_end_marker = bytes.windows(2).rev().take(bytes.len() / 2).any(|marker| marker == [0xFF, 0xD9]);
    let truncation_finding = (missing_row_count > 0 || !has_end_marker)
        .then(|| Finding::repaired(Code::TruncatedImage, message).hint("the rest is used"));
    Ok(ImageInfo {
        truncation_finding,
        ..ImageInfo::new(bytes, stored_size, orientation, &Thumbnail::from_image(&image))
    })
}
