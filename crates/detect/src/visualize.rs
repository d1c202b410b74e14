//! Draws boxes, labels and masks on an image.

use std::collections::BTreeMap;
use std::io::Cursor;
use std::ops::Range;
use std::path::Path;

use checkrail_engine::{Rect, RgbImage, Size};
use checkrail_findings::{Finding, Result};
use checkrail_report::get_palette_color;
use noto_sans_mono_bitmap::{FontWeight, RasterHeight, get_raster, get_raster_width};

use crate::structures::{Instance, InstanceMask, Mask, PixelRun, RectIndex};

/// Longer labels are truncated.
const MAX_LABEL_CHARS: usize = 60;
/// The fraction of an image that labels may cover, beyond the first [`MIN_LABEL_COUNT`].
const MAX_LABELED_FRACTION: f32 = 0.12;
const MIN_LABEL_COUNT: usize = 5;
/// The fraction of an image's height that the legend may take.
const MAX_LEGEND_FRACTION: f32 = 0.25;

pub struct BoxOverlay {
    pub rect: Rect,
    /// Determines the color.
    pub class: usize,
    pub text: String,
}

/// Fills the part of `columns` x `rows` that is inside `image`.
fn fill_rect(image: &mut RgbImage, columns: Range<usize>, rows: Range<usize>, color: [u8; 3]) {
    for row in rows.start..rows.end.min(image.height) {
        for column in columns.start..columns.end.min(image.width) {
            image.rgb[3 * (row * image.width + column)..][..3].copy_from_slice(&color);
        }
    }
}

/// Blends each class's color into its pixels with an alpha of 0.5. `mask` is resized to `image` by nearest neighbor.
pub fn overlay_mask(image: &mut RgbImage, mask: &Mask) {
    let image_size = image.size();
    let mask_height = mask.labels.len() / mask.width.max(1);
    for (index, pixel) in image.rgb.as_chunks_mut::<3>().0.iter_mut().enumerate() {
        let x = index % image_size.width * mask.width / image_size.width;
        let y = index / image_size.width * mask_height / image_size.height;
        let label = mask.get_label(x, y);
        if ![0, Mask::VOID].contains(&label) {
            let color = get_palette_color(usize::from(label - 1));
            *pixel = [0, 1, 2].map(|channel| pixel[channel].midpoint(color[channel]));
        }
    }
}

/// Blends the color of `class` into the pixels of `mask`, and draws its outline, which separates adjacent objects.
pub fn overlay_instance_mask(image: &mut RgbImage, mask: &InstanceMask, class: usize) {
    let color = get_palette_color(class);
    let Size { width, height } = image.size();
    let thickness = image.size().longer_side().div_ceil(1000);
    let rows = mask.transpose();
    for run in rows.get_runs().iter().filter(|run| (run.x as usize) < height) {
        let pixels = image.rgb.as_chunks_mut::<3>().0[run.x as usize * width..][..width].iter_mut();
        for pixel in pixels.take(run.y2 as usize).skip(run.y1 as usize) {
            *pixel =
                [0, 1, 2].map(|channel| ((5 * u16::from(pixel[channel]) + 3 * u16::from(color[channel])) / 8) as u8);
        }
    }
    let list_ends = |run: &PixelRun| {
        [run.y1 as usize, (run.y2 as usize).saturating_sub(thickness)]
            .map(|start| (run.x as usize..run.x as usize + 1, start..start + thickness))
    };
    mask.get_runs().iter().flat_map(list_ends).for_each(|(columns, rows)| fill_rect(image, columns, rows, color));
    rows.get_runs().iter().flat_map(list_ends).for_each(|(rows, columns)| fill_rect(image, columns, rows, color));
}

/// A bitmap font, magnified by a whole factor.
#[derive(Clone, Copy)]
struct Font {
    height: RasterHeight,
    scale: usize,
}

impl Font {
    /// Returns a font that is readable when the whole image is shown on a screen.
    fn for_image(size: Size) -> Self {
        let height = if size.longer_side() > 1500 { RasterHeight::Size32 } else { RasterHeight::Size16 };
        Self { height, scale: (size.longer_side() / 2000).min(size.shorter_side() / 500).max(1) }
    }

    /// Returns the bounds of `text` with its bottom left corner at `[x, y]`, or as near as fits in an image of `size`.
    fn place_text(self, text: &str, [x, y]: [f32; 2], size: Size) -> Rect {
        let width = self.scale
            * get_raster_width(FontWeight::Regular, self.height)
            * text.chars().take(MAX_LABEL_CHARS).count();
        let height = self.scale * self.height.val();
        let origin =
            [(x.round() as usize).min(size.width.saturating_sub(width)), (y.round() as usize).saturating_sub(height)];
        Rect::new(0.0, 0.0, width as f32, height as f32).translate(origin.map(|coordinate| coordinate as f32))
    }

    /// Draws `text` in black on `background`, within the `bounds` from [`place_text`](Self::place_text).
    fn draw_text(self, image: &mut RgbImage, text: &str, bounds: Rect, background: [u8; 3]) {
        let get_glyph = |character: char| get_raster(character, FontWeight::Regular, self.height);
        let mut left = bounds.x1 as usize;
        for glyph in
            text.chars().take(MAX_LABEL_CHARS).filter_map(|character| get_glyph(character).or_else(|| get_glyph('?')))
        {
            for (row, coverages) in (bounds.y1 as usize..).step_by(self.scale).zip(glyph.rows()) {
                for (column, &coverage) in (left..).step_by(self.scale).zip(coverages.iter()) {
                    let color = background.map(|value| (u16::from(value) * u16::from(255 - coverage) / 255) as u8);
                    fill_rect(image, column..column + self.scale, row..row + self.scale, color);
                }
            }
            left += self.scale * glyph.width();
        }
    }
}

/// Draws the box of each of `overlays`, and the labels that cover no earlier label, up to a fraction of the image. If
/// that leaves boxes without a label, a legend names the colors.
pub fn draw_boxes(image: &mut RgbImage, overlays: &[BoxOverlay], classes: &[String]) {
    let size = image.size();
    let max_thickness = size.longer_side().div_ceil(500).min(image.height / 50);
    for BoxOverlay { rect, class, .. } in overlays.iter().rev() {
        let color = get_palette_color(*class);
        let thickness = max_thickness.min(rect.width().min(rect.height()) as usize / 8).max(max_thickness / 2).max(1);
        let [x1, y1, x2, y2] = <[f32; 4]>::from(*rect).map(|edge| edge.round() as usize);
        fill_rect(image, x1..x2, y1..y1 + thickness, color);
        fill_rect(image, x1..x2, y2.saturating_sub(thickness)..y2, color);
        fill_rect(image, x1..x1 + thickness, y1..y2, color);
        fill_rect(image, x2.saturating_sub(thickness)..x2, y1..y2, color);
    }
    let font = Font::for_image(size);
    let box_index = RectIndex::new(overlays.iter().map(|overlay| overlay.rect));
    let mut label_index = RectIndex::default();
    let mut free_area = MAX_LABELED_FRACTION * size.area() as f32;
    let mut label_counts = BTreeMap::<usize, [usize; 2]>::new();
    for (index, BoxOverlay { rect, class, text }) in overlays.iter().enumerate() {
        let bounds = font.place_text(text, [rect.x1, rect.y1], size);
        let is_hidden_box = |&other: &usize| {
            other != index && 2.0 * bounds.intersection_area(&overlays[other].rect) > overlays[other].rect.area()
        };
        let is_drawn = (free_area > 0.0 || index < MIN_LABEL_COUNT)
            && label_index.find_intersecting(&bounds).next().is_none()
            && box_index.find_intersecting(&bounds).all(|other| !is_hidden_box(&other));
        if is_drawn {
            font.draw_text(image, text, bounds, get_palette_color(*class));
            label_index.insert(&bounds, index);
            free_area -= bounds.area();
        }
        label_counts.entry(*class).or_default()[usize::from(is_drawn)] += 1;
    }
    let mut bottom = image.height as f32;
    for (&class, [unlabeled_count, labeled_count]) in
        label_counts.iter().filter(|(_, [unlabeled_count, _])| *unlabeled_count > 0)
    {
        let text = format!("{}: {}", classes[class], unlabeled_count + labeled_count);
        let bounds = font.place_text(&text, [0.0, bottom], size);
        if bounds.y1 >= (1.0 - MAX_LEGEND_FRACTION) * image.height as f32 {
            font.draw_text(image, &text, bounds, get_palette_color(class));
            bottom = bounds.y1;
        }
    }
}

/// Draws a model's results. `track_ids` is empty, or has an entry for each of `detections`.
pub fn draw_detections(
    image: &mut RgbImage,
    detections: &[Instance],
    track_ids: &[u64],
    mask: Option<&Mask>,
    classes: &[String],
) {
    mask.inspect(|mask| overlay_mask(image, mask));
    for Instance { class, mask, .. } in detections.iter().rev() {
        mask.iter().for_each(|mask| overlay_instance_mask(image, mask, *class));
    }
    let overlays = detections.iter().enumerate().map(|(index, &Instance { rect, class, score, .. })| {
        let prefix = track_ids.get(index).map_or(String::new(), |id| format!("#{id} "));
        BoxOverlay { rect, class, text: format!("{prefix}{} {score:.2}", classes[class]) }
    });
    draw_boxes(image, &Vec::from_iter(overlays), classes);
}

/// Returns the content of an image file in the format that the extension of `path` names.
pub fn encode_image(image: &RgbImage, path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Cursor::new(Vec::new());
    let result = image::ImageFormat::from_path(path).and_then(|format| {
        let RgbImage { width, height, rgb } = image;
        image::write_buffer_with_format(&mut bytes, rgb, *width as u32, *height as u32, image::ColorType::Rgb8, format)
    });
    result.map(|()| bytes.into_inner()).map_err(|cause| Finding::cannot_write(path, cause))
}
