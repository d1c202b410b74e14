//! Layer norm over the last axis.

use checkrail_engine::*;

use crate::support::*;

#[test]
fn layer_norm_and_its_gradients() {
    for shape in ROW_SHAPES {
        let [gamma, beta] = &[3, 4].map(|seed| random_vector(shape[3], seed));
        let params = LayerNormParams { gamma, beta, epsilon: 1e-2 };
        for (dtype, residual_dtype) in [(DType::F32, DType::Bf16), (DType::Bf16, DType::F32)] {
            let [input, grad] = [1, 2].map(|seed| to_dtype(&random_tensor(shape, seed), dtype));
            let residual = to_dtype(&random_tensor(shape, 5), residual_dtype);
            assert_matches_reference_in_dtype(&format!("layer_norm {input:?}"), |backend| {
                let grads = backend.layer_norm_backward(&grad, &input, params, None)?;
                let accumulated = backend.layer_norm_backward(&grad, &input, params, Some(&residual))?.input;
                Ok([backend.layer_norm(&input, params)?, grads.input, grads.gamma, grads.beta, accumulated])
            });
        }
    }
}
