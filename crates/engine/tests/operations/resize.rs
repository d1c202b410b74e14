//! Nearest-neighbor resizing.

use checkrail_engine::*;

use crate::support::*;

#[test]
fn resize_nearest_and_its_gradient() {
    for shape @ [batch_size, height, width, channels] in SHAPES {
        for size in [Size::new(2 * width, 2 * height), Size::new(3 * width + 1, 2 * height - 1)] {
            assert_matches_reference(&format!("resize_nearest {shape:?} to {size}"), |backend, cast| {
                let input = cast(&random_tensor(shape, 1));
                let grad = cast(&random_tensor([batch_size, size.height, size.width, channels], 3));
                let epilogue = Epilogue { residual: Some(&input), ..Epilogue::default() };
                Ok([backend.resize_nearest(&input, size)?, backend.resize_nearest_backward(&grad, shape, epilogue)?])
            });
        }
    }
}
