//! A synthetic dataset of discs, squares and triangles, for the demo and for tests.

use std::fmt::Write;
use std::ops::RangeInclusive;
use std::path::Path;

use checkrail_engine::{Rect, RgbImage, Rng, derive_rng};
use checkrail_findings::{OutputWriter, Result};
use rand::RngExt;
use rayon::prelude::*;

use crate::visualize::encode_image;

const CLASSES: [&str; 3] = ["disc", "square", "triangle"];

/// The parameters of the synthetic dataset.
#[derive(Clone, Debug)]
pub struct Shapes {
    /// The `[width, height]` of each image, in pixels.
    pub size: [usize; 2],
    /// The side of an object, in pixels.
    pub sides: RangeInclusive<usize>,
    /// The number of objects in an image. One that would overlap another is dropped.
    pub objects: RangeInclusive<usize>,
    pub seed: u64,
}

/// Returns whether the shape of `class` contains a point of the unit square.
fn contains_point(class: usize, [x, y]: [f32; 2]) -> bool {
    match class {
        0 => (x - 0.5).hypot(y - 0.5) <= 0.5,
        1 => true,
        _ => (x - 0.5).abs() <= 0.5 * y,
    }
}

impl Shapes {
    /// Writes `count` images into `directory/split`, each with a Pascal VOC file beside it.
    pub fn write(&self, directory: &Path, split: &str, count: usize) -> Result<()> {
        self.write_with(&OutputWriter::new(false), directory, split, count)
    }

    /// Does the same as [`write`](Self::write), through `writer`.
    pub fn write_with(&self, writer: &OutputWriter, directory: &Path, split: &str, count: usize) -> Result<()> {
        let directory = directory.join(split);
        writer.create_directory(&directory)?;
        (0..count).into_par_iter().try_for_each(|index| {
            let (image, objects) = self.generate_image(&mut derive_rng(self.seed, split, [index as u64]));
            let [width, height] = self.size;
            let mut xml = format!("<annotation>\n<size><width>{width}</width><height>{height}</height></size>\n");
            for (class, Rect { x1, y1, x2, y2 }) in objects {
                let corners = format!("<xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax>");
                let _ = writeln!(xml, "<object><name>{}</name><bndbox>{corners}</bndbox></object>", CLASSES[class]);
            }
            let label_path = directory.join(format!("{index:04}.xml"));
            let image_path = label_path.with_extension("png");
            writer.write_file(&label_path, (xml + "</annotation>\n").as_bytes())?;
            writer.write_file(&image_path, &encode_image(&image, &image_path)?)
        })
    }

    /// Returns light shapes on a dark, noisy gradient, with their classes and boxes. Color is independent of the class.
    fn generate_image(&self, rng: &mut Rng) -> (RgbImage, Vec<(usize, Rect)>) {
        let [width, height] = self.size;
        let [left, right] = [(); 2].map(|()| [(); 3].map(|()| rng.random_range(10..90_usize)));
        let mut rgb = Vec::with_capacity(3 * width * height);
        for x in (0..width * height).map(|pixel| pixel % width) {
            let noise = rng.random_range(0..20);
            rgb.extend(
                [0, 1, 2].map(|channel| ((left[channel] * (width - x) + right[channel] * x) / width + noise) as u8),
            );
        }
        let mut objects: Vec<(usize, Rect)> = Vec::new();
        for _ in 0..rng.random_range(self.objects.clone()) {
            let side = rng.random_range(self.sides.clone()).min(width).min(height);
            let [x1, y1] = self.size.map(|length| rng.random_range(0..=length - side));
            let rect = Rect::from([x1, y1, x1 + side, y1 + side].map(|edge| edge as f32));
            if objects.iter().any(|(_, other)| other.intersection_area(&rect) > 0.0) {
                continue;
            }
            let class = rng.random_range(0..CLASSES.len());
            let color = [(); 3].map(|()| rng.random_range(120..=255_u8));
            for (x, y) in (0..side * side).map(|pixel| (pixel % side, pixel / side)) {
                if contains_point(class, [x, y].map(|offset| (offset as f32 + 0.5) / side as f32)) {
                    rgb[3 * ((y1 + y) * width + x1 + x)..][..3].copy_from_slice(&color);
                }
            }
            objects.push((class, rect));
        }
        (RgbImage { width, height, rgb }, objects)
    }
}
