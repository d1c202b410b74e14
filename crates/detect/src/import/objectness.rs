//! Approximates the logit of a union of classes, such as "any object", by a linear function of a class layer's logits.
//! That function of a linear layer is again a row of a linear layer.
//!
//! The exact logit is a log-sum-exp, which is close to a maximum. The mean of the classes is no substitute for it: most
//! classes have a low logit on any one object.

use crate::linear_solver::solve_positive_definite;

/// The weight of the squared coefficients in the loss.
const RIDGE_PENALTY: f64 = 30.0;
/// A sample's weight is its probability under the target plus this, since most queries are background.
const MIN_SAMPLE_WEIGHT: f64 = 0.05;

/// The logit `offset + Σ coefficients[k] * logits[k]`.
pub struct LogitCombination {
    pub coefficients: Vec<f64>,
    pub offset: f64,
}

impl LogitCombination {
    /// Returns the mean of `outputs`, out of `output_count`.
    pub fn from_mean(outputs: &[usize], output_count: usize) -> Self {
        let mut coefficients = vec![0.0; output_count];
        outputs.iter().for_each(|&output| coefficients[output] = 1.0 / outputs.len() as f64);
        Self { coefficients, offset: 0.0 }
    }

    /// Fits the log-sum-exp of `outputs` by weighted ridge regression, on `logits` `[sample_count, output_count]`. With
    /// `has_background`, only the differences from output 0 count, as in a softmax. Returns `None` without samples, or
    /// if a logit is not finite.
    pub fn fit_union(outputs: &[usize], logits: &[f32], output_count: usize, has_background: bool) -> Option<Self> {
        // The last feature is the constant 1, and has no penalty.
        let feature_count = output_count + 1;
        let mut gram_matrix = vec![0.0; feature_count * feature_count];
        let mut moments = vec![0.0; feature_count];
        (0..output_count).for_each(|index| gram_matrix[index * feature_count + index] = RIDGE_PENALTY);
        for sample in logits.chunks_exact(output_count) {
            let baseline = if has_background { sample[0] } else { 0.0 };
            let features: Vec<f64> = sample.iter().map(|logit| f64::from(logit - baseline)).chain([1.0]).collect();
            let target = compute_log_sum_exp(outputs.iter().map(|&output| features[output]));
            let weight = 1.0 / (1.0 + (-target).exp()) + MIN_SAMPLE_WEIGHT;
            for (index, row) in gram_matrix.chunks_exact_mut(feature_count).enumerate() {
                let weighted_feature = weight * features[index];
                row[..=index].iter_mut().zip(&features).for_each(|(sum, feature)| *sum += weighted_feature * feature);
                moments[index] += weighted_feature * target;
            }
        }
        let mut coefficients = solve_positive_definite(gram_matrix, moments)?;
        let offset = coefficients.pop()?;
        if has_background {
            coefficients[0] = 1.0 - coefficients[1..].iter().sum::<f64>();
        }
        Some(Self { coefficients, offset })
    }

    /// Combines one value of each output, without the offset.
    pub fn combine_values(&self, values: &[f32]) -> f64 {
        self.coefficients.iter().zip(values).map(|(coefficient, &value)| coefficient * f64::from(value)).sum()
    }
}

fn compute_log_sum_exp(values: impl Iterator<Item = f64> + Clone) -> f64 {
    let max_value = values.clone().fold(f64::NEG_INFINITY, f64::max);
    max_value + values.map(|value| (value - max_value).exp()).sum::<f64>().ln()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each sample is `[background, class, class]`, with a shift that a softmax ignores. The first class dominates.
    fn create_logits() -> Vec<f32> {
        let create_sample = |index: u16| {
            let [objectness, noise, shift] = [0.7, 1.3, 2.9].map(|frequency| (frequency * f32::from(index)).sin());
            [0.0, 6.0 * objectness, 4.0 * noise - 20.0].map(|logit| logit + 5.0 * shift)
        };
        (0..2000).flat_map(create_sample).collect()
    }

    #[test]
    fn the_fit_follows_the_dominant_class_where_the_mean_does_not() {
        let logits = create_logits();
        for has_background in [false, true] {
            let fitted = LogitCombination::fit_union(&[1, 2], &logits, 3, has_background).unwrap();
            let mean = LogitCombination::from_mean(&[1, 2], 3);
            for sample in logits.chunks(3) {
                let expected = f64::from(sample[1]);
                assert!((fitted.combine_values(sample) + fitted.offset - expected).abs() < 0.05, "{sample:?}");
                assert!((mean.combine_values(sample) - expected).abs() > 4.0);
            }
        }
    }

    #[test]
    fn there_is_no_fit_without_finite_samples() {
        for logits in [&[][..], &[0.0, f32::NAN], &[0.0, f32::INFINITY]] {
            assert!(LogitCombination::fit_union(&[1], logits, 2, true).is_none());
        }
    }
}
