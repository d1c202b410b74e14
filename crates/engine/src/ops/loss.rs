//! Losses. Any variable can be one; the common ones have fused kernels that compute their gradient in the same pass.
//!
//! Each loss is a sum, so over zero elements it is zero.

use std::ops::Add;

use rayon::prelude::*;

use super::iou_loss::{compute_giou_loss, compute_iou_aware_bce};
use crate::autograd::tape::RecordedLoss;
use crate::error::{check_index, check_shape};
use crate::math::{exp, sigmoid, softplus, sum_pairs};
use crate::{LossReduction, ReduceOp, Result, Shape, Tape, Tensor, Var};

/// The `target` for the predictions from `column` on in `row`, with the predictions viewed as `[N * H * W, C]`.
#[derive(Clone, Copy, Debug)]
pub struct SparseTarget<T> {
    pub row: usize,
    pub column: usize,
    pub target: T,
}

impl<T> SparseTarget<T> {
    /// Checks that `width` values from this position on are inside `predictions`, and returns the first's flat index.
    pub(crate) fn flat_offset(&self, predictions: &Tensor, width: usize) -> Result<usize> {
        check_index("loss row", self.row, predictions.row_count())?;
        check_index("loss column", self.column + width.max(1) - 1, predictions.channels())?;
        Ok(self.row * predictions.channels() + self.column)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ClassificationLoss {
    Softmax,
    /// Binary cross-entropy of each logit.
    Sigmoid,
    /// Sigmoid focal loss (Lin et al. 2017). `alpha` weights the target class, and `1 - alpha` the others.
    Focal {
        alpha: f32,
        gamma: f32,
    },
}

fn logsumexp(logits: &[f32]) -> f32 {
    let max = logits.iter().copied().fold(f32::MIN, f32::max);
    max + sum_pairs(logits, logits, |logit, _| exp(logit - max)).ln()
}

/// `log_sum` is the `logsumexp` of a softmax, or `None` for a sigmoid.
#[inline]
fn compute_probability(logit: f32, log_sum: Option<f32>) -> f32 {
    log_sum.map_or_else(|| sigmoid(logit), |log_sum| (logit - log_sum).exp())
}

impl ClassificationLoss {
    pub fn probabilities(self, logits: &[f32]) -> impl Iterator<Item = f32> {
        let log_sum = (self == Self::Softmax).then(|| logsumexp(logits));
        logits.iter().map(move |&logit| compute_probability(logit, log_sum))
    }

    /// Returns the index and the value of each of [`probabilities`](Self::probabilities) above `threshold`. It compares
    /// logits first, since most are far below.
    pub fn select_probabilities(self, logits: &[f32], threshold: f32) -> impl Iterator<Item = (usize, f32)> {
        let log_sum = (self == Self::Softmax).then(|| logsumexp(logits));
        // A sigmoid is below `exp(logit)`. The margin covers rounding.
        let min_logit = log_sum.unwrap_or(0.0) + threshold.max(0.0).ln() - 0.01;
        let candidates = logits.iter().enumerate().filter(move |&(_, &logit)| logit > min_logit);
        candidates
            .map(move |(index, &logit)| (index, compute_probability(logit, log_sum)))
            .filter(move |&(_, probability)| probability > threshold)
    }

    /// The loss of `logits` for the target `class`; `logits.len()` means no class. Calls `emit_grad` with each logit's
    /// index and derivative.
    #[inline]
    pub fn loss(self, logits: &[f32], class: usize, mut emit_grad: impl FnMut(usize, f32)) -> f32 {
        match self {
            Self::Softmax => {
                let log_sum = logsumexp(logits);
                for (index, logit) in logits.iter().enumerate() {
                    emit_grad(index, exp(logit - log_sum) - f32::from(index == class));
                }
                logits.get(class).map_or(0.0, |logit| log_sum - logit)
            }
            Self::Sigmoid => sum_binary_losses(logits, class, emit_grad, |logit, _| [softplus(logit), sigmoid(logit)]),
            Self::Focal { alpha, gamma } => sum_binary_losses(logits, class, emit_grad, |logit, is_target| {
                let cross_entropy = softplus(logit);
                let error = sigmoid(logit);
                let focal_weight = if is_target { alpha } else { 1.0 - alpha } * error.powf(gamma);
                [focal_weight * cross_entropy, focal_weight * (error + gamma * (1.0 - error) * cross_entropy)]
            }),
        }
    }
}

/// [`ClassificationLoss::loss`] for independent logits. `compute_term(logit, is_target)` returns `[loss, derivative]`
/// for the logit of the incorrect label, which gives positives and negatives one formula.
#[inline(always)]
fn sum_binary_losses(
    logits: &[f32],
    class: usize,
    mut emit_grad: impl FnMut(usize, f32),
    compute_term: impl Fn(f32, bool) -> [f32; 2],
) -> f32 {
    let mut sum = 0.0_f32;
    for (index, logit) in logits.iter().enumerate() {
        // A 32-bit comparison has the lanes of the f32 values, so the loop is vectorized.
        let is_target = index as u32 == class as u32;
        let sign = if is_target { -1.0 } else { 1.0 };
        let [loss, derivative] = compute_term(sign * logit, is_target);
        emit_grad(index, sign * derivative);
        sum = sum.algebraic_add(loss);
    }
    sum
}

/// The fused losses.
#[derive(Clone, Debug)]
pub enum Loss {
    /// Each target is the class of `class_count` logits; see [`ClassificationLoss::loss`].
    CrossEntropy { targets: Vec<SparseTarget<usize>>, class_count: usize, kind: ClassificationLoss },
    /// Each target has four values. The loss is quadratic within `beta` of them, and linear beyond.
    SmoothL1 { targets: Vec<SparseTarget<[f32; 4]>>, beta: f32 },
    /// Each target has four values. The gradient is zero where a prediction equals its target.
    L1 { targets: Vec<SparseTarget<[f32; 4]>> },
    /// `1 - GIoU` of each target and its four predictions; see [`Rect::from_cxcywh`](crate::Rect::from_cxcywh).
    GeneralizedIou { targets: Vec<SparseTarget<[f32; 4]>> },
    /// IoU-aware binary cross-entropy (Cai et al. 2023) of every logit outside `ignored_rows`. Each target is the IoU
    /// of a positive, whose soft label is `max(probability^alpha * iou^(1 - alpha), 0.01)`, without a gradient. Of
    /// several targets for one logit, the last counts. Every other logit has the label 0 and the weight
    /// `probability^gamma`, with a gradient.
    IouAwareBce { targets: Vec<SparseTarget<f32>>, ignored_rows: Vec<usize>, alpha: f32, gamma: f32 },
    /// Dense binary cross-entropy with logits, plus `l1_weight * |sigmoid(logit) - target|`. The logits and the f32
    /// `targets`, in 0..=1, are `[N, 1, T, C]`. Only the first `lengths[n]` rows of each sample count.
    BinaryCrossEntropy { targets: Tensor, lengths: Vec<usize>, l1_weight: f32 },
}

/// One row of [`Loss::BinaryCrossEntropy`]. Writes `grad_scale` times the derivatives to `grads`.
fn compute_bce_row(logits: &[f32], targets: &[f32], l1_weight: f32, grad_scale: f32, grads: &mut [f32]) -> f32 {
    let mut losses = vec![0.0; logits.len()];
    for ((grad, loss), (&logit, target)) in grads.iter_mut().zip(&mut losses).zip(logits.iter().zip(targets)) {
        let probability = sigmoid(logit);
        let error = probability - target;
        *grad = grad_scale * (error + l1_weight * (probability * (1.0 - probability)).copysign(error));
        *loss = l1_weight * error.abs() + softplus(logit) - target * logit;
    }
    sum_pairs(&losses, &losses, |loss, _| loss)
}

/// Returns the sum of [`Loss::SmoothL1`], and adds `grad_scale` times its derivatives to `grads`.
fn add_smooth_l1(
    predictions: &Tensor,
    targets: &[SparseTarget<[f32; 4]>],
    beta: f32,
    grad_scale: f32,
    grads: &mut [f32],
) -> Result<f64> {
    let values = predictions.as_f32_slice()?;
    let mut sum = 0.0;
    for target in targets {
        for (index, expected) in (target.flat_offset(predictions, 4)?..).zip(target.target) {
            let error = values[index] - expected;
            let is_quadratic = error.abs() < beta;
            let sign = if error == 0.0 { 0.0 } else { error.signum() };
            sum += f64::from(if is_quadratic { 0.5 * error * error / beta } else { error.abs() - 0.5 * beta });
            grads[index] += grad_scale * if is_quadratic { error / beta } else { sign };
        }
    }
    Ok(sum)
}

impl Loss {
    /// Checks the dense targets and the ignored rows against predictions of `shape`.
    pub(crate) fn check_shapes(&self, shape: Shape) -> Result<()> {
        match self {
            Self::BinaryCrossEntropy { targets, lengths, .. } => {
                check_shape("loss", [lengths.len(), 1, shape[2], shape[3]], shape)?;
                check_shape("loss targets", shape, targets.shape())
            }
            Self::IouAwareBce { ignored_rows, .. } => ignored_rows
                .iter()
                .try_for_each(|&row| check_index("ignored loss row", row, shape[..3].iter().product())),
            Self::CrossEntropy { .. } | Self::SmoothL1 { .. } | Self::L1 { .. } | Self::GeneralizedIou { .. } => Ok(()),
        }
    }

    /// Computes on the host the summed loss of f32 `predictions`, and `grad_scale` times its gradient.
    pub(crate) fn evaluate(&self, predictions: &Tensor, grad_scale: f32) -> Result<(f64, Tensor)> {
        self.check_shapes(predictions.shape())?;
        let values = predictions.as_f32_slice()?;
        let mut grad = Tensor::full(predictions.shape(), 0.0)?;
        let grads = grad.as_f32_slice_mut()?;
        let mut sum = 0.0;
        match self {
            Self::BinaryCrossEntropy { targets, lengths, l1_weight } => {
                let padded_length = predictions.shape()[2];
                let width = predictions.channels().max(1);
                let target_rows = targets.as_f32_slice()?.par_chunks(width);
                let rows = grads.par_chunks_mut(width).zip(values.par_chunks(width)).zip(target_rows);
                let losses = rows.enumerate().map(|(row, ((grads, logits), targets))| {
                    let is_padding = row % padded_length >= lengths[row / padded_length];
                    if is_padding {
                        0.0
                    } else {
                        compute_bce_row(logits, targets, *l1_weight, grad_scale, grads).into()
                    }
                });
                sum = losses.collect::<Vec<f64>>().iter().sum();
            }
            Self::CrossEntropy { targets, class_count, kind } => {
                for target in targets {
                    let offset = target.flat_offset(predictions, *class_count)?;
                    let grads = &mut grads[offset..][..*class_count];
                    let add_grad = |index: usize, derivative: f32| grads[index] += grad_scale * derivative;
                    sum += f64::from(kind.loss(&values[offset..][..*class_count], target.target, add_grad));
                }
            }
            Self::SmoothL1 { targets, beta } => sum = add_smooth_l1(predictions, targets, *beta, grad_scale, grads)?,
            Self::L1 { targets } => sum = add_smooth_l1(predictions, targets, 0.0, grad_scale, grads)?,
            Self::GeneralizedIou { targets } => {
                for target in targets {
                    let offset = target.flat_offset(predictions, 4)?;
                    let prediction = std::array::from_fn(|index| values[offset + index]);
                    let (loss, derivatives) = compute_giou_loss(prediction, target.target);
                    sum += f64::from(loss);
                    for (grad, derivative) in grads[offset..].iter_mut().zip(derivatives) {
                        *grad += grad_scale * derivative;
                    }
                }
            }
            Self::IouAwareBce { targets, ignored_rows, alpha, gamma } => {
                sum = compute_iou_aware_bce(predictions, targets, ignored_rows, *alpha, *gamma, grad_scale, grads)?;
            }
        }
        Ok((sum, grad))
    }
}

impl Tape<'_> {
    /// Adds the sum of all elements of `loss`, usually a scalar, to the total loss.
    pub fn add_scalar_loss(&mut self, reduction: LossReduction, loss: &Var) -> Result<()> {
        let partial_sums = self.backend.reduce(ReduceOp::Sum, loss.tensor(), &[0, 1, 2, 3])?;
        self.losses.push(RecordedLoss { reduction, partial_sums, edge: loss.grad_edge(), grad: None });
        Ok(())
    }

    /// Adds the fused `loss` of the f32 `predictions` to the total loss.
    pub fn add_loss(&mut self, mut reduction: LossReduction, predictions: &Var, loss: &Loss) -> Result<()> {
        if let Some(group) = self.process_group {
            reduction.normalizer = group.all_reduce_with(&[reduction.normalizer as f64], f64::add)?[0] as usize;
        }
        let [partial_sums, grad] = self.backend.compute_loss(loss, predictions.tensor(), reduction.grad_scale())?;
        self.losses.push(RecordedLoss { reduction, partial_sums, edge: predictions.grad_edge(), grad: Some(grad) });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selected_probabilities_are_those_above_the_threshold() {
        let logits = Vec::from_iter((-60..60).map(|index| index as f32 / 4.0));
        for kind in [ClassificationLoss::Softmax, ClassificationLoss::Sigmoid] {
            for threshold in kind.probabilities(&logits).flat_map(|value| [value, value.next_down()]).chain([0.0, 1.0])
            {
                let expected = kind.probabilities(&logits).enumerate().filter(|&(_, value)| value > threshold);
                assert!(kind.select_probabilities(&logits, threshold).eq(expected), "{kind:?} at {threshold}");
            }
        }
    }
}
