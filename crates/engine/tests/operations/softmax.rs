//! Softmax over the last axis.

use checkrail_engine::*;

use crate::support::*;

#[test]
fn softmax_and_its_gradient() {
    for shape in ROW_SHAPES {
        // Without subtracting the maximum, these logits would overflow. Every fifth one is masked.
        let mut logits = random_tensor(shape, 1);
        for (index, logit) in logits.as_f32_slice_mut().unwrap().iter_mut().enumerate() {
            *logit = if index % 5 == 4 { -1e9 } else { 100.0 + 4.0 * *logit };
        }
        for dtype in DTYPES {
            let [logits, grad] = [&logits, &random_tensor(shape, 2)].map(|tensor| to_dtype(tensor, dtype));
            let probabilities = Reference.softmax(&logits).unwrap();
            assert_matches_reference_in_dtype(&format!("softmax {logits:?}"), |backend| {
                Ok([backend.softmax(&logits)?, backend.softmax_backward(&grad, &probabilities)?])
            });
        }
    }
}
