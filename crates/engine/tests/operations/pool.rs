//! Max pooling.

use checkrail_engine::*;

use crate::support::*;

#[test]
fn max_pool_and_its_gradient() {
    let square = ConvGeometry::square;
    for shape in SHAPES {
        for geometry in [square(3, 2), square(1, 2), square(2, 2).without_padding()] {
            assert_matches_reference(&format!("max_pool {shape:?} by {geometry:?}"), |backend, cast| {
                let input = cast(&random_tensor(shape, 1));
                let output = backend.max_pool(&input, geometry)?;
                let grad = cast(&random_tensor(output.shape(), 2));
                let input_grad = backend.max_pool_backward(&grad, geometry, &input, &output)?;
                Ok([output, input_grad])
            });
        }
    }
}
