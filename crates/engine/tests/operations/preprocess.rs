//! Image preprocessing.

use checkrail_engine::*;

use crate::support::*;

fn create_test_image(width: usize, height: usize) -> RgbImage {
    RgbImage { width, height, rgb: (0..3 * width * height).map(|index| (index * 7) as u8).collect() }
}

#[test]
fn images_are_normalized_and_padded() {
    let normalization = Normalization { mean: [0.4, 0.5, 0.6], deviation: [0.2, 0.3, 0.4] };
    let size = Size::new(13, 8);
    assert_matches_reference("three images", |backend, _| {
        let images = [create_test_image(1, 1), create_test_image(13, 7), create_test_image(5, 8)];
        backend.preprocess_images(&images.map(ImageInput::from), size, &normalization)
    });
    assert_matches_reference("no images", |backend, _| backend.preprocess_images(&[], size, &normalization));
}

#[test]
fn images_are_resized_cropped_flipped_and_color_transformed() {
    let normalization = Normalization { mean: [0.0; 3], deviation: [1.0; 3] };
    let color_transform = ColorTransform { color_matrix: [[700, 200, 100], [0, 900, 0], [-100, 0, 900]], offset: 9000 };
    for resize_crop in [
        ResizeCrop { resized: Size::new(61, 47), origin: [0, 0], size: Size::new(61, 47) },
        ResizeCrop { resized: Size::new(150, 101), origin: [31, 40], size: Size::new(64, 37) },
        ResizeCrop { resized: Size::new(17, 23), origin: [-9, 5], size: Size::new(40, 30) },
        ResizeCrop { resized: Size::new(17, 23), origin: [30, -70], size: Size::new(9, 9) },
    ] {
        // The host resizes one axis at a time, and rounds to 8 bits after each.
        assert_matches_reference_with_tolerance(1.0 / 255.0, &format!("{resize_crop:?}"), |backend, _| {
            let images: [_; 8] = std::array::from_fn(|bits| {
                let orientation =
                    Orientation { transpose: bits & 1 > 0, flip_horizontal: bits & 2 > 0, flip_vertical: bits & 4 > 0 };
                ImageInput::new(
                    create_test_image(61, 47).into(),
                    resize_crop,
                    [9, 99, 199],
                    orientation,
                    color_transform,
                )
            });
            backend.prefetch_image(&images[1])?;
            backend.preprocess_images(&images, Size::new(67, 64), &normalization)
        });
    }
}
