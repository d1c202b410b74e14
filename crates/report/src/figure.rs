//! Images with box overlays, and audio players.

use std::ops::Range;

use base64::prelude::{BASE64_STANDARD, Engine};
use maud::{Markup, Render, html};

use crate::palette::format_css_color;
use crate::text::truncate_text;

const MAX_OVERLAY_COUNT: usize = 300;
/// With more boxes than this, labels would cover the image, so they appear only as tooltips and when it is enlarged.
const MAX_LABELED_OVERLAY_COUNT: usize = 12;
const MAX_LABEL_CHARS: usize = 40;
/// In pixels. An invalid box is visible at this size even if it has zero area or is outside the image.
const MIN_ERROR_BOX_SIZE: f32 = 10.0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stroke {
    Solid,
    Dashed,
    /// Thin, and labeled only by its tooltip, for a box that gives context.
    Faint,
    /// Thick and red, for a box that a finding refers to.
    Error,
}

pub struct BoxOverlay {
    /// `[x1, y1, x2, y2]`, normalized by the width and the height of the image.
    pub xyxy: [f32; 4],
    /// An index for [`get_palette_color`](crate::get_palette_color).
    pub color_index: usize,
    pub stroke: Stroke,
    pub label: String,
}

pub struct Thumbnail {
    encoded_image: Vec<u8>,
    width: usize,
    height: usize,
    overlays: Vec<BoxOverlay>,
}

#[derive(Default)]
pub struct Figure {
    /// Shown in one row.
    pub thumbnails: Vec<Thumbnail>,
    /// A WAV file, which is shown as an audio player.
    pub wav_bytes: Option<Vec<u8>>,
    pub caption: String,
}

/// The extent of a box along one axis, in pixels.
struct PixelSpan {
    start: f32,
    length: f32,
}

fn to_data_url(media_type: &str, bytes: &[u8]) -> String {
    format!("data:{media_type};base64,{}", BASE64_STANDARD.encode(bytes))
}

impl PixelSpan {
    /// Scales `normalized` to `image_length` pixels, clamps it to the image, and widens it to `min_length`.
    fn new(normalized: Range<f32>, image_length: usize, min_length: f32) -> Self {
        let image_length = image_length as f32;
        // Unlike `clamp`, this maps NaN to 0.
        let to_pixels = |coordinate: f32| (coordinate * image_length).max(0.0).min(image_length);
        let round_to_tenths = |value: f32| (10.0 * value).round() / 10.0;
        let start = to_pixels(normalized.start);
        let end = to_pixels(normalized.end);
        let length = (end - start).max(min_length);
        let start = (start.midpoint(end) - 0.5 * length).min(image_length - length).max(0.0);
        Self { start: round_to_tenths(start), length: round_to_tenths(length) }
    }
}

impl Thumbnail {
    /// `encoded_image` is a JPEG or PNG file. It is displayed at `width` by `height` pixels.
    pub fn new(encoded_image: Vec<u8>, width: usize, height: usize, overlays: Vec<BoxOverlay>) -> Self {
        Self { encoded_image, width, height, overlays }
    }

    fn render_overlay(&self, overlay: &BoxOverlay, is_crowded: bool) -> Markup {
        let min_length = if overlay.stroke == Stroke::Error { MIN_ERROR_BOX_SIZE } else { 1.0 };
        let [x1, y1, x2, y2] = overlay.xyxy;
        let PixelSpan { start: x, length: width } = PixelSpan::new(x1..x2, self.width, min_length);
        let PixelSpan { start: y, length: height } = PixelSpan::new(y1..y2, self.height, min_length);
        let color = format_css_color(overlay.color_index);
        let label: String = truncate_text(&overlay.label).chars().take(MAX_LABEL_CHARS).collect();
        html! {
            rect.dashed[overlay.stroke == Stroke::Dashed].faint[overlay.stroke == Stroke::Faint].invalid[overlay.stroke == Stroke::Error]
                x=(x) y=(y) width=(width) height=(height) stroke=(color) pointer-events="all" { title { (label) } }
            @if overlay.stroke != Stroke::Faint && !label.is_empty() {
                text.crowded[is_crowded] x=(x + 1.0) y=((y - 2.0).max(9.0)) fill=(color) { (label) }
            }
        }
    }
}

impl Render for Thumbnail {
    fn render(&self) -> Markup {
        let media_type = if self.encoded_image.starts_with(b"\x89PNG") { "image/png" } else { "image/jpeg" };
        let url = to_data_url(media_type, &self.encoded_image);
        let is_crowded =
            self.overlays.iter().filter(|overlay| overlay.stroke != Stroke::Faint).count() > MAX_LABELED_OVERLAY_COUNT;
        // The checkbox enlarges the image through CSS alone.
        html! {
            label.zoom style={ "width:" (self.width) "px;height:" (self.height) "px" } {
                input type="checkbox" aria-label="enlarge";
                svg viewBox={ "0 0 " (self.width) " " (self.height) } {
                    image width=(self.width) height=(self.height) preserveAspectRatio="none" href=(url) {}
                    @for overlay in self.overlays.iter().take(MAX_OVERLAY_COUNT) { (self.render_overlay(overlay, is_crowded)) }
                }
            }
        }
    }
}

impl Render for Figure {
    fn render(&self) -> Markup {
        html! {
            figure style="min-width:200px" {
                div.thumbnails { @for thumbnail in &self.thumbnails { (thumbnail) } }
                @if let Some(bytes) = &self.wav_bytes { audio controls src=(to_data_url("audio/wav", bytes)) {} }
                figcaption { (truncate_text(&self.caption)) }
            }
        }
    }
}
