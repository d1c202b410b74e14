//! The description of a model's parameters, without their values.

use checkrail_engine::{Params, Shape, Tensor};
use checkrail_findings::Result;

/// Creates a model's parameters without building the model again. It holds no parameter memory.
pub struct ParamSpecs {
    /// Every value is an empty tensor.
    params: Params,
    shapes: Vec<Shape>,
}

impl ParamSpecs {
    pub(super) fn new(mut params: Params) -> Result<Self> {
        let empty = Tensor::full([0; 4], 0.0)?;
        let shapes =
            params.iter_mut().map(|param| std::mem::replace(&mut param.value, empty.clone()).shape()).collect();
        Ok(Self { params, shapes })
    }

    /// Returns the parameters, filled with zeros.
    pub fn create_params(&self) -> Result<Params> {
        let mut params = self.params.clone();
        for (param, &shape) in params.iter_mut().zip(&self.shapes) {
            param.value = Tensor::full(shape, 0.0)?;
        }
        Ok(params)
    }
}
