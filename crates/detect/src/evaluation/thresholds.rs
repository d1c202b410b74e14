//! Precision, recall and F1 of the detections above a score threshold, at an IoU of 0.5.

use serde::{Deserialize, Serialize};

use super::matching::{MatchOutcome, MatchedDetection};

/// The thresholds that are searched for the best F1 are multiples of 1 / this.
const THRESHOLD_STEP_COUNT: u8 = 100;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ThresholdScores {
    /// The fraction of the detections that is correct, or 0 if there are none.
    pub precision: f64,
    /// The fraction of the objects that is detected.
    pub recall: f64,
    pub f1: f64,
    /// The number of objects.
    pub instances: usize,
}

/// The scores of correct and of wrong detections, each in ascending order.
pub struct ScoreDistribution {
    true_scores: Vec<f32>,
    false_scores: Vec<f32>,
    object_count: usize,
}

/// Returns the f64 with the shortest decimal form of `threshold`, so that JSON shows 0.43 and not 0.430000007.
pub fn widen_threshold(threshold: f32) -> f64 {
    threshold.to_string().parse().unwrap_or(threshold.into())
}

impl ScoreDistribution {
    pub fn new<'a>(matches: impl Iterator<Item = &'a MatchedDetection> + Clone, object_count: usize) -> Self {
        let [true_scores, false_scores] = [MatchOutcome::TruePositive, MatchOutcome::FalsePositive].map(|outcome| {
            let selected = matches.clone().filter(|matched| matched.coco_outcomes[0][0] == outcome);
            let mut scores = Vec::from_iter(selected.map(|matched| matched.score));
            scores.sort_unstable_by(f32::total_cmp);
            scores
        });
        Self { true_scores, false_scores, object_count }
    }

    pub fn compute_scores(&self, threshold: f32) -> ThresholdScores {
        let [true_count, false_count] = [&self.true_scores, &self.false_scores]
            .map(|scores| scores.len() - scores.partition_point(|&score| score <= threshold));
        let divide = |divisor: usize| true_count as f64 / divisor.max(1) as f64;
        ThresholdScores {
            precision: divide(true_count + false_count),
            recall: divide(self.object_count),
            f1: 2.0 * divide(true_count + false_count + self.object_count),
            instances: self.object_count,
        }
    }

    /// Returns the scores at each threshold from `min_threshold` to 0.99.
    pub fn compute_curve(&self, min_threshold: f32) -> Vec<(f32, ThresholdScores)> {
        let thresholds = (1..THRESHOLD_STEP_COUNT).map(|step| f32::from(step) / f32::from(THRESHOLD_STEP_COUNT));
        thresholds
            .filter(|&threshold| threshold >= min_threshold)
            .map(|threshold| (threshold, self.compute_scores(threshold)))
            .collect()
    }
}

/// Returns the point of `curve` with the highest F1, and of several the middle one. Returns `None` if that F1 is 0.
pub fn find_best_threshold(curve: &[(f32, ThresholdScores)]) -> Option<(f32, ThresholdScores)> {
    let max_f1 = curve.iter().map(|(_, scores)| scores.f1).fold(0.0, f64::max);
    let best_points = Vec::from_iter(curve.iter().filter(|(_, scores)| max_f1 > 0.0 && scores.f1 == max_f1));
    best_points.get(best_points.len() / 2).map(|&&point| point)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_best_threshold_is_in_the_middle_of_the_gap() {
        let distribution = ScoreDistribution {
            true_scores: vec![0.1, 0.805, 0.9],
            false_scores: vec![0.2, 0.3, 0.395],
            object_count: 4,
        };
        let (threshold, scores) = find_best_threshold(&distribution.compute_curve(0.05)).unwrap();
        assert_eq!((widen_threshold(threshold), scores.precision, scores.recall), (0.6, 1.0, 0.5));
        assert_eq!(find_best_threshold(&distribution.compute_curve(0.95)), None);
    }
}
