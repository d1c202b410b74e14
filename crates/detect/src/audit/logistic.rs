//! Logistic regression with a ridge penalty, fitted by Newton's method.

use rayon::prelude::*;

use crate::linear_solver::solve_positive_definite;

const MAX_ITERATION_COUNT: usize = 12;
/// The error after a step is about the square of that step.
const CONVERGED_STEP: f64 = 1e-3;
const JOB_EXAMPLES: usize = 4096;
/// The penalty on each squared weight. It keeps the weights finite on separable examples.
const RIDGE: f64 = 0.3;
/// Negative examples with higher odds of being positive are left out of the second fit.
const MAX_NEGATIVE_ODDS: f64 = 0.5;

/// The features of an example, and whether it is positive.
pub(super) type Example<const N: usize> = ([f32; N], bool);

/// The weights, and then the bias.
pub(super) struct Classifier(Vec<f64>);

impl Classifier {
    fn fit<const N: usize>(examples: &[Example<N>]) -> Option<Self> {
        let size = N + 1;
        let mut classifier = Self(vec![0.0; size]);
        for _ in 0..MAX_ITERATION_COUNT {
            let mut gradient = Vec::from_iter(classifier.0.iter().map(|weight| RIDGE * weight));
            let mut hessian =
                Vec::from_iter((0..size * size).map(|index| if index % (size + 1) == 0 { RIDGE } else { 0.0 }));
            let partial_sums: Vec<_> =
                examples.par_chunks(JOB_EXAMPLES).map(|chunk| classifier.sum_derivatives(chunk)).collect();
            for terms in partial_sums {
                for (totals, terms) in [&mut gradient, &mut hessian].into_iter().zip(terms) {
                    totals.iter_mut().zip(terms).for_each(|(total, term)| *total += term);
                }
            }
            let step = solve_positive_definite(hessian, gradient)?;
            classifier.0.iter_mut().zip(&step).for_each(|(weight, change)| *weight -= change);
            if step.iter().all(|change| change.abs() < CONVERGED_STEP) {
                break;
            }
        }
        Some(classifier)
    }

    /// Returns the gradient of the loss of `examples`, and the lower triangle of its Hessian.
    fn sum_derivatives<const N: usize>(&self, examples: &[Example<N>]) -> [Vec<f64>; 2] {
        let size = N + 1;
        let mut gradient = vec![0.0; size];
        let mut hessian = vec![0.0; size * size];
        let mut inputs = vec![1.0; size];
        for (features, is_positive) in examples {
            let probability = 1.0 - (1.0 + self.compute_odds(features)).recip();
            inputs[..N].copy_from_slice(&features.map(f64::from));
            for row in 0..size {
                gradient[row] += (probability - f64::from(*is_positive)) * inputs[row];
                let factor = probability * (1.0 - probability) * inputs[row];
                let terms = hessian[row * size..][..=row].iter_mut().zip(&inputs);
                terms.for_each(|(term, input)| *term += factor * input);
            }
        }
        [gradient, hessian]
    }

    /// Fits `examples` whose negatives include unknown positives. Returns `None` if none is marked positive.
    pub fn fit_with_noisy_negatives<const N: usize>(examples: &[Example<N>]) -> Option<Self> {
        examples.iter().find(|(_, is_positive)| *is_positive)?;
        let first = Self::fit(examples)?;
        let is_trusted =
            |(features, is_positive): &&Example<N>| *is_positive || first.compute_odds(features) < MAX_NEGATIVE_ODDS;
        Self::fit(&Vec::from_iter(examples.iter().filter(is_trusted).copied()))
    }

    pub fn compute_odds(&self, features: &[f32]) -> f64 {
        let inputs = features.iter().map(|&feature| f64::from(feature)).chain([1.0]);
        inputs.zip(&self.0).map(|(input, weight)| input * weight).sum::<f64>().clamp(-30.0, 30.0).exp()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_odds_are_those_of_the_examples() {
        let examples =
            Vec::from_iter((0..10_000).map(|index| ([(index % 2) as f32], index / 2 % 10 <= 6 * (index % 2))));
        let classifier = Classifier::fit(&examples).unwrap();
        let odds = [0.0, 1.0].map(|feature| classifier.compute_odds(&[feature]));
        assert!((odds[0] - 1.0 / 9.0).abs() < 0.01 && (odds[1] - 7.0 / 3.0).abs() < 0.01, "{odds:?}");
    }
}
