//! Writes and loads detection datasets.

use checkrail::{Shapes, Summary};
use checkrail_detect::data::{Dataset, DatasetOptions};
use checkrail_engine::derive_rng;
use image::RgbImage;
use rand::RngExt;

use super::TestDirectory;

/// A class name and an `xyxy` box in pixels.
pub type LabeledBox<'a> = (&'a str, [f32; 4]);

pub const CAT_LABELS: [LabeledBox; 1] = [("cat", [10.0, 20.0, 50.0, 60.0])];

/// Returns an image of uniform noise, seeded by `name`.
pub fn create_noise_image(name: &str, [width, height]: [u32; 2]) -> RgbImage {
    let mut rng = derive_rng(0, name, []);
    RgbImage::from_fn(width, height, |_, _| image::Rgb(rng.random()))
}

pub fn format_voc_xml([width, height]: [u32; 2], objects: &[LabeledBox]) -> String {
    let elements = String::from_iter(objects.iter().map(|(name, [x1, y1, x2, y2])| {
        format!("<object><name>{name}</name><bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n")
    }));
    format!("<annotation><size><width>{width}</width><height>{height}</height></size>\n{elements}</annotation>")
}

impl TestDirectory {
    /// Returns a directory with `image_count` 100x80 images `data/cat0.png`, ..., each with [`CAT_LABELS`].
    pub fn with_voc_images(image_count: usize) -> Self {
        let test_dir = Self::new();
        (0..image_count)
            .for_each(|index| test_dir.write_voc_sample(&format!("data/cat{index}"), [100, 80], &CAT_LABELS));
        test_dir
    }

    /// Returns a directory with 12 images of synthetic shapes in `data/train`, and 4 in `data/val`.
    pub fn with_shapes() -> Self {
        let test_dir = Self::new();
        let shapes = Shapes { size: [64, 64], sides: 16..=30, objects: 1..=3, seed: 1 };
        for (split, image_count) in [("train", 12), ("val", 4)] {
            shapes.write(&test_dir.path("data"), split, image_count).unwrap();
        }
        test_dir
    }

    /// Writes a noise image.
    pub fn write_image(&self, name: &str, size: [u32; 2]) {
        create_noise_image(name, size).save(self.create_parent_directories(name)).unwrap();
    }

    /// Writes `STEM.png` and `STEM.xml`.
    pub fn write_voc_sample(&self, stem: &str, size: [u32; 2], objects: &[LabeledBox]) {
        self.write_image(&format!("{stem}.png"), size);
        self.write(&format!("{stem}.xml"), format_voc_xml(size, objects));
    }

    /// Writes `image_count` 100x80 images `IMAGES/PREFIX0.png`, ..., each with the box 10, 20, 50, 60 in
    /// `LABELS/PREFIX0.txt`. Their classes cycle through `0..class_count`.
    pub fn write_yolo(&self, [images, labels]: [&str; 2], prefix: &str, image_count: usize, class_count: usize) {
        for index in 0..image_count {
            self.write_image(&format!("{images}/{prefix}{index}.png"), [100, 80]);
            self.write(&format!("{labels}/{prefix}{index}.txt"), format!("{} 0.3 0.5 0.4 0.5\n", index % class_count));
        }
    }

    /// Returns the boxes of the dataset at `data_path` as sorted lines `STEM CLASS X1 Y1 X2 Y2`, rounded to 0.1 pixels.
    #[track_caller]
    pub fn load_boxes(&self, data_path: &str) -> Vec<String> {
        let dataset =
            Dataset::load(&self.path(data_path), &DatasetOptions::default(), &mut Summary::default()).unwrap();
        let mut lines = Vec::new();
        for sample in &dataset.samples {
            lines.extend(sample.objects.iter().map(|object| {
                let [x1, y1, x2, y2] = <[f32; 4]>::from(object.rect).map(|edge| (10.0 * edge).round() / 10.0);
                let stem = sample.source.path.file_stem().unwrap().display();
                let class = &dataset.classes[object.class];
                format!("{stem} {class} {x1} {y1} {x2} {y2}{}", if object.is_ignored { " ignored" } else { "" })
            }));
        }
        lines.sort();
        lines
    }
}
