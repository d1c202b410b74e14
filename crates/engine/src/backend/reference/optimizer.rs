//! The optimizers' updates, and the moving average.

use super::values::{to_f64, to_tensor};
use crate::{DType, OptimizerKind, ParamUpdate, Result, Tensor};

pub fn update_param(ParamUpdate { weight, grad, state, hyperparams }: &mut ParamUpdate) -> Result<()> {
    let learning_rate = f64::from(hyperparams.learning_rate);
    let weight_decay = f64::from(hyperparams.weight_decay);
    let mut weights = to_f64(weight)?;
    let mut moments = state.iter().map(to_f64).collect::<Result<Vec<_>>>()?;
    for (index, (weight, grad)) in weights.iter_mut().zip(to_f64(grad)?).enumerate() {
        let grad = grad * f64::from(hyperparams.gradient_scale);
        match hyperparams.kind {
            OptimizerKind::Sgd { momentum } => {
                moments[0][index] = momentum * moments[0][index] + grad + weight_decay * *weight;
                *weight -= learning_rate * moments[0][index];
            }
            OptimizerKind::RmsProp { momentum, decay, epsilon } => {
                let grad = grad + weight_decay * *weight;
                moments[1][index] = decay * moments[1][index] + (1.0 - decay) * grad * grad;
                moments[0][index] =
                    momentum * moments[0][index] + learning_rate * grad / (moments[1][index] + epsilon).sqrt();
                *weight -= moments[0][index];
            }
            OptimizerKind::AdamW { betas, epsilon } => {
                moments[0][index] = betas[0] * moments[0][index] + (1.0 - betas[0]) * grad;
                moments[1][index] = betas[1] * moments[1][index] + (1.0 - betas[1]) * grad * grad;
                let [mean, mean_square] =
                    [0, 1].map(|order| moments[order][index] / (1.0 - betas[order].powf(hyperparams.step as f64)));
                *weight -= learning_rate * (weight_decay * *weight + mean / (mean_square.sqrt() + epsilon));
            }
        }
    }
    for (tensor, values) in state.iter_mut().zip(&moments).chain([(&mut **weight, &weights)]) {
        *tensor = to_tensor(tensor.shape(), DType::F32, values)?;
    }
    Ok(())
}

pub fn lerp(target: &mut Tensor, source: &Tensor, weight: f32) -> Result<()> {
    for (target, source) in target.as_f32_slice_mut()?.iter_mut().zip(source.as_f32_slice()?) {
        *target = (1.0 - weight) * *target + weight * source;
    }
    Ok(())
}
