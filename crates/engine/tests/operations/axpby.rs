//! Scaled sums, and concatenation and slicing along the channels.

use checkrail_engine::*;

use crate::support::*;

#[test]
fn axpby_with_an_epilogue() {
    for shape in SHAPES {
        let bias = random_vector(shape[3], 3);
        assert_matches_reference(&format!("axpby {shape:?}"), |backend, cast| {
            let [x, y] = [1, 2].map(|seed| cast(&random_tensor(shape, seed)));
            let epilogue = Epilogue { bias: Some(&bias), relu_mask: Some(&y), ..Epilogue::default() };
            backend.axpby(ScaledOperand::with_scale(&x, &bias), Some(ScaledOperand::new(&y)), epilogue)
        });
    }
}

#[test]
fn concat_and_slice_channels() {
    for shape @ [batch_size, height, width, channels] in SHAPES {
        assert_matches_reference(&format!("channels {shape:?}"), |backend, cast| {
            let [x, y] = [1, 2].map(|seed| cast(&random_tensor(shape, seed)));
            let padding = cast(&random_tensor([batch_size, height, width, 19], 4));
            let padded = backend.concat_channels(&[&padding, &x, &padding])?;
            let epilogue = Epilogue { residual: Some(&y), ..Epilogue::default() };
            Ok([
                backend.concat_channels(&[&x, &padding, &y])?,
                backend.slice_channels(&padded, 19..19 + channels, epilogue)?,
            ])
        });
    }
}
