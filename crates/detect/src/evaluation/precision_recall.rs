//! One class's precision-recall curve, and the averages that COCO and Pascal VOC take of it.

use crate::evaluation::matching::MatchOutcome;

/// COCO samples the curve at the recalls 0, 0.01, ..., 1.
const RECALL_STEP_COUNT: usize = 100;

pub struct PrecisionCurve {
    /// The interpolated precision of each true positive: the highest precision at its recall or above.
    precisions: Vec<f64>,
    object_count: usize,
}

impl PrecisionCurve {
    /// `outcomes` are in descending order of score, and `object_count` is above 0.
    pub fn new(outcomes: impl Iterator<Item = MatchOutcome>, object_count: usize) -> Self {
        let mut precisions = Vec::new();
        for (rank, outcome) in outcomes.filter(|&outcome| outcome != MatchOutcome::Ignored).enumerate() {
            if outcome == MatchOutcome::TruePositive {
                precisions.push((precisions.len() + 1) as f64 / (rank + 1) as f64);
            }
        }
        for index in (1..precisions.len()).rev() {
            precisions[index - 1] = f64::max(precisions[index - 1], precisions[index]);
        }
        Self { precisions, object_count }
    }

    /// Returns the interpolated precision at each of COCO's 101 recalls.
    pub fn sample_coco_points(&self) -> Vec<f64> {
        let get_recall = |index: usize| (index + 1) as f64 / self.object_count as f64;
        let mut index = 0;
        let get_precision = |step: usize| {
            // pycocotools compares rounded values, so that a recall of 35/100 does not reach 35 * 0.01.
            while index < self.precisions.len() && get_recall(index) < step as f64 * 0.01 {
                index += 1;
            }
            self.precisions.get(index).copied().unwrap_or(0.0)
        };
        (0..=RECALL_STEP_COUNT).map(get_precision).collect()
    }

    /// Returns the area under the curve, which is VOC's AP from 2010 on.
    pub fn compute_area(&self) -> f64 {
        self.precisions.iter().fold(0.0, |sum, precision| sum + precision) / self.object_count as f64
    }

    /// Returns the mean precision at 11 recalls, which is VOC's AP of 2007.
    pub fn compute_eleven_point_mean(&self) -> f64 {
        let get_precision = |tenths: usize| {
            let true_positive_count = (tenths * self.object_count).div_ceil(10).max(1);
            self.precisions.get(true_positive_count - 1).copied().unwrap_or(0.0)
        };
        (0..=10).map(get_precision).sum::<f64>() / 11.0
    }
}
