//! Random augmentation of a training image and its labels.

use std::sync::Arc;

use checkrail_config::{SettingGroup, ensure_setting, settings};
use checkrail_engine::{ColorTransform, ImageInput, Orientation, RgbImage, Rng, Size};
use checkrail_findings::Result;
use rand::RngExt;
use serde::{Deserialize, Serialize};

use super::color::ColorJitter;
use super::crop::{SsdCrop, crop_targets, fit_region_to_input, sample_input_crop, sample_window};
use super::geometry::GeometricTransform;
use super::mix::RenderedSample;
use super::preprocess::PreprocessConfig;
use crate::structures::{ImageLabels, Targets};

settings! {
    #[derive(Clone, Debug, Serialize, Deserialize)]
    pub struct AugmentConfig {
        /// The probability of a horizontal flip.
        #[setting(range = 0.0..=1.0)]
        pub flip: f64 = 0.5,
        /// The probability of a vertical flip.
        #[setting(range = 0.0..=1.0)]
        pub flip_vertical: f64 = 0.0,
        /// The probability of a rotation by 90, 180 or 270 degrees.
        #[setting(range = 0.0..=1.0)]
        #[serde(rename = "turn")]
        pub rotate90_probability: f64 = 0.0,
        /// The largest angle of a random rotation, in degrees.
        #[setting(range = 0.0..=180.0)]
        #[serde(rename = "rotate")]
        pub max_rotation_degrees: f32 = 0.0,
        /// The largest factor by which an image is randomly enlarged or shrunk. An enlarged image is cropped.
        #[setting(range = 1.0..=8.0)]
        #[serde(rename = "zoom")]
        pub scale_jitter: f32 = 1.0,
        /// The largest fraction by which brightness, contrast and saturation each vary.
        #[setting(range = 0.0..=1.0)]
        #[serde(rename = "colour")]
        pub color_jitter: f32 = 0.0,
        /// The largest hue rotation, as a fraction of the color wheel.
        #[setting(range = 0.0..=1.0)]
        pub hue: f32 = 0.0,
        /// The probability of padding the image to up to four times its width and height.
        #[setting(range = 0.0..=1.0)]
        #[serde(rename = "expand")]
        pub zoom_out_probability: f64 = 0.0,
        /// The probability of a random crop, which is then resized like a whole image.
        #[setting(range = 0.0..=1.0)]
        #[serde(rename = "crop")]
        pub crop_probability: f64 = 0.0,
        /// `[min, max]` of a crop's fraction of the image area.
        #[setting(range = 0.01..=1.0)]
        pub crop_area: [f32; 2] = [0.1, 1.0],
        /// `[min, max]` of a crop's width over its height.
        #[setting(range = 0.01..=100.0)]
        pub crop_aspect: [f32; 2] = [0.5, 2.0],
        /// The choices for the fraction of some object that a crop must cover.
        #[setting(range = 0.0..=1.0)]
        #[serde(rename = "crop_cover")]
        pub crop_min_object_covered: Vec<f32> = vec![0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0],
        /// The largest side of a training input. A larger image or tile is cropped, most often around an object.
        #[setting(range = 32..=8192, nullable)]
        #[serde(rename = "window")]
        pub window_side: Option<usize> = None,
        /// The probability of replacing a sampled image by one that has a uniformly chosen class.
        #[setting(range = 0.0..=1.0)]
        pub class_balance: f64 = 0.0,
        /// The probability that an input is a mosaic of four images.
        #[setting(range = 0.0..=1.0)]
        pub mosaic: f64 = 0.0,
        /// The probability of blending an input with another image.
        #[setting(range = 0.0..=1.0)]
        pub mixup: f64 = 0.0,
        /// The step from which `mosaic` and `mixup` no longer apply, or `none`.
        #[setting(range = 0..=1_u64 << 40, nullable)]
        pub close_mosaic_step: Option<u64> = None,
    }
}

/// The image that a part of a training input shows.
#[derive(Clone, Copy, PartialEq)]
pub enum SampleSource {
    /// The image that the sampler chose.
    Sampled,
    /// Any training image, at random.
    Random,
}

/// Returns `true` with `probability`. At 0 it leaves `rng` unchanged, so that an unused augmentation affects no other.
pub fn sample_event(probability: f64, rng: &mut Rng) -> bool {
    probability > 0.0 && rng.random_bool(probability)
}

fn get_fill_color(preprocess: &PreprocessConfig) -> [u8; 3] {
    preprocess.normalization.mean.map(|mean| (255.0 * mean) as u8)
}

impl AugmentConfig {
    pub fn check(&self) -> Result<()> {
        self.check_ranges()?;
        for (key, [min, max]) in [("crop_area", self.crop_area), ("crop_aspect", self.crop_aspect)] {
            ensure_setting(min <= max, key, format!("must be [min, max] with min <= max, got [{min}, {max}]"))?;
        }
        Ok(())
    }

    /// Returns the largest factor by which augmentation enlarges an image beyond `imgsz`.
    pub fn compute_max_magnification(&self) -> f32 {
        self.scale_jitter / if self.crop_probability > 0.0 { self.crop_area[0].sqrt() } else { 1.0 }
    }

    /// Returns the size of a training input from an image of `image_size`, before zooming out and padding.
    pub fn compute_training_size(&self, preprocess: &PreprocessConfig, image_size: Size) -> Size {
        preprocess.compute_input_size(image_size).map(|side| side.min(self.window_side.unwrap_or(side)))
    }

    pub fn mixes_images(&self) -> bool {
        self.mosaic + self.mixup > 0.0
    }

    /// Returns the training input of `step` and its targets. `augment_image` must call [`apply`](Self::apply) on an
    /// image from the given source, with the given `output_size`.
    pub fn build_input(
        &self,
        preprocess: &PreprocessConfig,
        step: u64,
        rng: &mut Rng,
        augment_image: impl Fn(SampleSource, Option<Size>, &mut Rng) -> Result<(ImageInput, Targets)>,
    ) -> Result<(ImageInput, Targets)> {
        let (input, targets) = augment_image(SampleSource::Sampled, None, rng)?;
        let is_mixing = self.close_mosaic_step.is_none_or(|close_step| step < close_step);
        let [has_mosaic, has_mixup] =
            [self.mosaic, self.mixup].map(|probability| is_mixing && sample_event(probability, rng));
        if !has_mosaic && !has_mixup && self.max_rotation_degrees == 0.0 {
            // The training device renders it.
            return Ok((input, targets));
        }
        let size = input.size();
        let render = |source, size, rng: &mut Rng| RenderedSample::render(augment_image(source, Some(size), rng)?);
        let mut sample = match has_mosaic {
            true => RenderedSample::build_mosaic(size, rng, |cell_index, cell_size, rng| {
                render(if cell_index == 0 { SampleSource::Sampled } else { SampleSource::Random }, cell_size, rng)
            })?,
            false => RenderedSample::render((input, targets))?,
        };
        if has_mixup {
            sample.mix_up(render(SampleSource::Random, size, rng)?, rng);
        }
        if self.max_rotation_degrees > 0.0 {
            sample = sample.rotate(self.max_rotation_degrees * rng.random_range(-1.0..1.0), get_fill_color(preprocess));
        }
        Ok((sample.image.into(), sample.targets))
    }

    /// Returns one augmented image and its targets. `image` is the whole image of `labels`, at any resolution. With an
    /// `output_size`, the result is cropped or padded to it at a random position.
    pub fn apply(
        &self,
        preprocess: &PreprocessConfig,
        labels: ImageLabels,
        image: Arc<RgbImage>,
        output_size: Option<Size>,
        rng: &mut Rng,
    ) -> (ImageInput, Targets) {
        let mut crop = self.sample_crop(preprocess, labels, rng);
        let orientation = self.sample_orientation(rng);
        let color_transform = self.sample_color_transform(&image, rng);
        if let Some(size) = output_size {
            crop = sample_window(crop, if orientation.transpose { size.transpose() } else { size }, rng);
        }
        // Visibility is decided before the orientation is applied, so that the rounding of a flip cannot change it.
        let mut targets = crop_targets(labels, &crop);
        let orient = GeometricTransform::identity(crop.crop_size).with_orientation(orientation);
        targets.rects_mut().for_each(|rect| *rect = orient.apply_to_box(*rect));
        targets.instances.map_masks(|mask| mask.orient(orientation, crop.crop_size));
        targets.semantic_mask = labels.semantic_mask.map(|mask| crop.with_orientation(orientation).apply_to_mask(mask));
        let fill_color = get_fill_color(preprocess);
        (ImageInput::new(image, crop.to_resize_crop(), fill_color, orientation, color_transform), targets)
    }

    fn sample_crop(&self, preprocess: &PreprocessConfig, labels: ImageLabels, rng: &mut Rng) -> GeometricTransform {
        let zoom = self.scale_jitter.powf(rng.random_range(-1.0..1.0));
        let is_cropped = preprocess.tile.is_some() || self.window_side.is_some();
        if is_cropped || self.crop_probability + self.zoom_out_probability == 0.0 {
            let max_size = self.compute_training_size(preprocess, labels.image_size);
            return sample_input_crop(labels, zoom, preprocess, max_size, is_cropped, rng);
        }
        let ssd_crop = SsdCrop {
            zoom_out_probability: self.zoom_out_probability,
            crop_probability: self.crop_probability,
            area_range: self.crop_area,
            aspect_ratio_range: self.crop_aspect,
            min_object_covered: &self.crop_min_object_covered,
        };
        fit_region_to_input(ssd_crop.sample_region(labels, rng), labels.image_size, zoom, preprocess)
    }

    fn sample_orientation(&self, rng: &mut Rng) -> Orientation {
        let flip_horizontal = rng.random_bool(self.flip);
        let flip_vertical = rng.random_bool(self.flip_vertical);
        let rotation_count = if sample_event(self.rotate90_probability, rng) { rng.random_range(1..4) } else { 0 };
        // A clockwise rotation by 90 degrees is a transposition and a horizontal flip.
        Orientation {
            transpose: rotation_count % 2 == 1,
            flip_horizontal: flip_horizontal != matches!(rotation_count, 1 | 2),
            flip_vertical: flip_vertical != (rotation_count >= 2),
        }
    }

    fn sample_color_transform(&self, image: &RgbImage, rng: &mut Rng) -> ColorTransform {
        if self.color_jitter + self.hue == 0.0 {
            return ColorTransform::IDENTITY;
        }
        let [brightness, contrast, saturation] =
            [(); 3].map(|()| 1.0 + self.color_jitter * rng.random_range(-1.0..1.0));
        let hue = if self.hue > 0.0 { self.hue * rng.random_range(-1.0..1.0) } else { 0.0 };
        ColorJitter { brightness, contrast, saturation, hue }.to_transform(image)
    }
}

#[cfg(test)]
mod tests {
    use checkrail_engine::{Normalization, Rect, derive_rng};

    use super::*;
    use crate::structures::{Annotation, InstanceMask, Mask, Segmentation};
    use crate::transforms::preprocess::Resize;

    #[test]
    fn boxes_and_masks_stay_aligned_with_pixels_and_crops_may_be_empty() {
        let is_object = |pixel: usize| (2..30).contains(&(pixel % 200)) && (6..26).contains(&(pixel / 200));
        let mask = Mask { width: 200, labels: (0..24_000).map(|pixel| u8::from(is_object(pixel))).collect() };
        let rgb = mask.labels.iter().flat_map(|label| [255 * label; 3]).collect();
        let source = Arc::new(RgbImage { width: 200, height: 120, rgb });
        let rect = Rect::new(2.0, 6.0, 30.0, 26.0);
        let polygon = vec![[2.0, 6.0], [30.0, 6.0], [30.0, 26.0], [2.0, 26.0]];
        let segmentations =
            [Segmentation::Polygons([polygon].into()), Segmentation::Mask(InstanceMask::from_rect(rect))];
        let objects = segmentations
            .map(|segmentation| [Annotation { segmentation: Some(segmentation), ..Annotation::new(rect, 0) }]);
        let labels = ImageLabels { image_size: source.size(), semantic_mask: Some(&mask), ..ImageLabels::default() };
        let tiled = PreprocessConfig {
            imgsz: Resize::Percent(150),
            tile: Some(Size::new(150, 90)),
            // The mean is also the fill color, which must be black here.
            normalization: Normalization { mean: [0.0; 3], deviation: [1.0; 3] }.into(),
            ..PreprocessConfig::default()
        };
        let untiled = PreprocessConfig { imgsz: Resize::Exact(Size::new(70, 50)), tile: None, ..tiled.clone() };
        let augment = AugmentConfig {
            flip_vertical: 0.5,
            rotate90_probability: 0.5,
            scale_jitter: 1.5,
            zoom_out_probability: 0.5,
            crop_probability: 0.5,
            hue: 0.1,
            mosaic: 0.3,
            ..AugmentConfig::default()
        };
        let mut empty_count = 0;
        let mut mask_count = 0;
        for (seed, preprocess) in (0..400).zip([&tiled, &untiled].into_iter().cycle()) {
            let labels = ImageLabels { objects: &objects[seed as usize / 2 % 2], ..labels };
            let augment_image =
                |_, size, rng: &mut Rng| Ok(augment.apply(preprocess, labels, source.clone(), size, rng));
            let (input, targets) =
                augment.build_input(preprocess, 0, &mut derive_rng(seed, "test", []), augment_image).unwrap();
            let image = input.render().unwrap();
            let rects: Vec<Rect> = targets.instances.rects().chain(targets.ignored_regions.clone()).collect();
            empty_count += usize::from(rects.is_empty());
            assert!(rects.iter().all(|rect| rect.area() > 0.0));
            for instance in &targets.instances {
                let edges = instance.mask.as_ref().map_or(instance.rect, |mask| mask.compute_bounds().unwrap());
                let errors = <[f32; 4]>::from(edges).into_iter().zip(<[f32; 4]>::from(instance.rect));
                assert!(
                    errors.map(|(actual, expected)| (actual - expected).abs()).all(|error| error < 0.7),
                    "seed {seed}"
                );
                mask_count += usize::from(instance.mask.is_some());
            }
            for (index, pixel) in image.rgb.chunks(3).enumerate() {
                let x = index % image.width;
                let y = index / image.width;
                let neighborhood = Rect::from_center_size([x as f32 + 0.5, y as f32 + 0.5], Size::square(4.0));
                let overlap: f32 = rects.iter().map(|rect| rect.intersection_area(&neighborhood)).sum();
                assert!((overlap < 15.9 || pixel[0] > 200) && (overlap > 0.0 || pixel[0] < 100), "seed {seed}");
                let label = targets.semantic_mask.as_ref().unwrap().get_label(x, y);
                assert!((overlap < 15.9 || label == 1) && (overlap > 0.0 || label == 0), "seed {seed}");
            }
        }
        assert!((1..200).contains(&empty_count) && mask_count > 200);
    }

    #[test]
    fn mixing_combines_pixels_boxes_and_masks_until_its_last_step() {
        let size = Size::new(8, 6);
        let augment = AugmentConfig { mixup: 1.0, close_mosaic_step: Some(5), flip: 0.0, ..AugmentConfig::default() };
        let preprocess = PreprocessConfig { imgsz: Resize::Percent(100), ..PreprocessConfig::default() };
        let augment_image = |source, output_size, rng: &mut Rng| {
            let class = usize::from(source == SampleSource::Random);
            let mask = Mask { width: 8, labels: (0..48).map(|index| (class * (index % 2)) as u8).collect() };
            let labels = ImageLabels {
                image_size: size,
                objects: &[Annotation::new(Rect::new(1.0, 1.0, 5.0, 4.0), class)],
                semantic_mask: Some(&mask),
                ..ImageLabels::default()
            };
            let image = RgbImage { width: 8, height: 6, rgb: vec![200 * class as u8; 3 * size.area()] };
            Ok(augment.apply(&preprocess, labels, image.into(), output_size, rng))
        };
        for (step, expected_classes, expected_values, odd_label) in
            [(4, &[0, 1][..], 80..120, Mask::VOID), (5, &[0], 0..1, 0)]
        {
            let (input, targets) =
                augment.build_input(&preprocess, step, &mut derive_rng(0, "test", []), augment_image).unwrap();
            assert!(input.render().unwrap().rgb.iter().all(|value| expected_values.contains(value)));
            assert_eq!(Vec::from_iter(targets.instances.iter().map(|instance| instance.class)), expected_classes);
            assert_eq!(targets.semantic_mask.unwrap().labels, [0, odd_label].repeat(24));
        }
    }
}
