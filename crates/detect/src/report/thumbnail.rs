//! The images of a report, with boxes drawn over them.

use checkrail_engine::{Rect, RgbImage, Size};
use checkrail_findings::Result;
use checkrail_report::{BoxOverlay, Stroke, Thumbnail};
use image::ExtendedColorType;
use image::codecs::jpeg::JpegEncoder;

use crate::transforms::GeometricTransform;
use crate::transforms::preprocess::Resize;

/// The longer side of a thumbnail on the page, in CSS pixels.
const DISPLAYED_SIDE: usize = 295;
/// The longer side of the encoded image. It is larger so that the image can be enlarged, but small enough that a page
/// of pure noise stays under 15 MB.
const ENCODED_SIDE: usize = 2 * DISPLAYED_SIDE;
const JPEG_QUALITY: u8 = 75;
const IGNORED_REGION_COLOR_INDEX: usize = 3;
/// Bluish green, vermilion and yellow, which remain distinct with color blindness.
pub const TRUE_COLOR_INDEX: usize = 2;
pub const FALSE_COLOR_INDEX: usize = 5;
pub const MISSED_COLOR_INDEX: usize = 3;

/// `rect` is in pixels of an image of `image_size`.
pub fn create_overlay(rect: Rect, image_size: Size, color_index: usize, stroke: Stroke, label: String) -> BoxOverlay {
    BoxOverlay { xyxy: rect.scale(image_size.to_f32().map(f32::recip).into()).into(), color_index, stroke, label }
}

pub fn create_ignored_region_overlays(regions: &[Rect], image_size: Size) -> impl Iterator<Item = BoxOverlay> {
    regions.iter().map(move |&rect| {
        create_overlay(rect, image_size, IGNORED_REGION_COLOR_INDEX, Stroke::Dashed, "ignored".into())
    })
}

pub fn create_thumbnail(image: &RgbImage, overlays: impl IntoIterator<Item = BoxOverlay>) -> Result<Thumbnail> {
    let encoded_size = Resize::Longest(ENCODED_SIDE).apply(image.size());
    let RgbImage { width, height, rgb } =
        GeometricTransform::resize(image.size(), encoded_size).apply_to_image(image)?;
    let mut jpeg = Vec::new();
    // Writing to memory does not fail.
    let _ = JpegEncoder::new_with_quality(&mut jpeg, JPEG_QUALITY).encode(
        &rgb,
        width as u32,
        height as u32,
        ExtendedColorType::Rgb8,
    );
    let displayed_size = Resize::Longest(DISPLAYED_SIDE).apply(image.size());
    Ok(Thumbnail::new(jpeg, displayed_size.width, displayed_size.height, overlays.into_iter().collect()))
}
