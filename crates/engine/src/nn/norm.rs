//! Normalization layers. Each registers `{name}.weight` (gamma, initially 1) and `{name}.bias` (beta, initially 0).

use std::sync::Arc;

use crate::{BatchNormParams, Init, ParamId, ParamKind, Params, Result, Tensor};

/// Returns `[gamma, beta]`.
fn register_affine_params(params: &mut Params, name: &str, channels: usize) -> Result<[ParamId; 2]> {
    Ok([
        params.register_vector(format!("{name}.weight"), channels, Init::Constant(1.0))?,
        params.register_vector(format!("{name}.bias"), channels, Init::Constant(0.0))?,
    ])
}

/// The batch norm of a [`Conv2d`](crate::Conv2d). If it is frozen, or the tape is in inference mode, it is folded into
/// the convolution's weights.
#[derive(Clone, Copy, Debug)]
pub struct BatchNorm2d {
    pub gamma: ParamId,
    pub beta: ParamId,
    pub running_mean: ParamId,
    pub running_var: ParamId,
    pub epsilon: f32,
}

impl BatchNorm2d {
    /// Without `trainable`, this is torchvision's `FrozenBatchNorm2d`.
    pub fn new(params: &mut Params, name: &str, channels: usize, trainable: bool) -> Result<Self> {
        let [gamma, beta] = register_affine_params(params, name, channels)?;
        let running_mean = params.register_vector(format!("{name}.running_mean"), channels, Init::Constant(0.0))?;
        let running_var = params.register_vector(format!("{name}.running_var"), channels, Init::Constant(1.0))?;
        for id in [running_mean, running_var] {
            params[id].kind = ParamKind::Buffer;
        }
        if !trainable {
            [gamma, beta, running_mean, running_var].into_iter().for_each(|id| params[id].kind = ParamKind::Frozen);
        }
        Ok(Self { gamma, beta, running_mean, running_var, epsilon: 1e-5 })
    }

    pub(crate) fn affine_params<'a>(&self, params: &'a Params) -> BatchNormParams<'a> {
        BatchNormParams { gamma: &params[self.gamma].value, beta: &params[self.beta].value, epsilon: self.epsilon }
    }

    /// Returns `[scale, bias]` for the running statistics. They are cached until a parameter changes.
    pub(crate) fn fold_running_stats(&self, params: &Params) -> Result<Arc<[Tensor; 2]>> {
        let [gamma, beta, mean, variance] =
            [self.gamma, self.beta, self.running_mean, self.running_var].map(|id| &params[id].value);
        gamma.get_or_compute_cached("folded batch norm", &[beta, mean, variance], || {
            self.affine_params(params).compute_affine(mean, variance)
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct LayerNorm {
    pub gamma: ParamId,
    pub beta: ParamId,
    pub epsilon: f32,
}

impl LayerNorm {
    pub fn new(params: &mut Params, name: &str, channels: usize, epsilon: f32) -> Result<Self> {
        let [gamma, beta] = register_affine_params(params, name, channels)?;
        Ok(Self { gamma, beta, epsilon })
    }
}

/// A layer norm that is fused with what follows it; see [`GatedLayerNormArgs`](crate::GatedLayerNormArgs).
#[derive(Clone, Debug)]
pub struct GatedLayerNorm {
    /// `[gamma, beta]` pairs.
    pub(crate) affine_params: Vec<[ParamId; 2]>,
    pub epsilon: f32,
    pub relu: bool,
    /// The probability of zeroing an output in training mode.
    pub dropout: f32,
    pub output_f32: bool,
}

impl GatedLayerNorm {
    /// `names` has one name, or two for a gated layer: the gate's norm and the candidate's.
    pub fn new(params: &mut Params, names: &[String], channels: usize, epsilon: f32) -> Result<Self> {
        let affine_params =
            names.iter().map(|name| register_affine_params(params, name, channels)).collect::<Result<_>>()?;
        Ok(Self { affine_params, epsilon, relu: false, dropout: 0.0, output_f32: false })
    }

    pub fn is_gated(&self) -> bool {
        self.affine_params.len() == 2
    }

    /// The beta of the gate's norm.
    pub fn gate_bias(&self) -> Option<ParamId> {
        self.is_gated().then(|| self.affine_params[0][1])
    }
}
