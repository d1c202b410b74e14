//! The per-class IoU of semantic segmentation masks.

use crate::structures::Mask;

/// The pixel counts of one label.
#[derive(Clone, Copy, Debug, Default)]
struct PixelCounts {
    intersection: u64,
    union: u64,
}

/// Sums the intersection and the union of the ground truth and the prediction for each label.
#[derive(Clone, Debug)]
pub struct IouAccumulator {
    counts_by_label: Vec<PixelCounts>,
}

impl Default for IouAccumulator {
    fn default() -> Self {
        Self { counts_by_label: vec![PixelCounts::default(); 1 << u8::BITS] }
    }
}

impl IouAccumulator {
    /// Counts the pixels that are not void in `gt_mask`. `to_gt_label` maps a predicted label to the data set's label.
    pub fn from_masks(gt_mask: &Mask, predicted_mask: &Mask, to_gt_label: impl Fn(u8) -> u8) -> Self {
        let mut counts_by_label = Self::default().counts_by_label;
        let label_pairs = gt_mask.labels.iter().zip(&predicted_mask.labels);
        for (&gt_label, &predicted_label) in label_pairs.filter(|(gt_label, _)| **gt_label != Mask::VOID) {
            let predicted_label = to_gt_label(predicted_label);
            counts_by_label[usize::from(gt_label)].union += 1;
            let predicted_counts = &mut counts_by_label[usize::from(predicted_label)];
            if predicted_label == gt_label {
                predicted_counts.intersection += 1;
            } else {
                predicted_counts.union += 1;
            }
        }
        Self { counts_by_label }
    }

    pub fn add(&mut self, other: &Self) {
        for (counts, other_counts) in self.counts_by_label.iter_mut().zip(&other.counts_by_label) {
            counts.intersection += other_counts.intersection;
            counts.union += other_counts.union;
        }
    }

    /// Returns the fraction of the pixels that is misclassified.
    pub fn compute_error_rate(&self) -> f32 {
        let intersection: u64 = self.counts_by_label.iter().map(|counts| counts.intersection).sum();
        let union: u64 = self.counts_by_label.iter().map(|counts| counts.union).sum();
        // A misclassified pixel is in the unions of two labels.
        (union - intersection) as f32 / (union + intersection).max(1) as f32
    }

    /// Lists `(label, IoU)` for each label that occurs in the ground truth or the prediction.
    pub fn compute_ious(&self) -> impl Iterator<Item = (usize, f64)> {
        let present_labels = self.counts_by_label.iter().enumerate().filter(|(_, counts)| counts.union > 0);
        present_labels.map(|(label, counts)| (label, counts.intersection as f64 / counts.union as f64))
    }
}
