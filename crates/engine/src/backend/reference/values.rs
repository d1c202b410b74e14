//! Conversions between tensors and the f64 arrays that the reference computes on.

use half::bf16;

use crate::{DType, Epilogue, Result, Shape, Tensor};

pub fn zeros(shape: Shape) -> Vec<f64> {
    vec![0.0; shape.iter().product()]
}

pub fn to_f64(tensor: &Tensor) -> Result<Vec<f64>> {
    Ok(tensor.to_vec()?.into_iter().map(f64::from).collect())
}

pub fn optional_to_f64(tensor: Option<&Tensor>) -> Result<Option<Vec<f64>>> {
    tensor.map(to_f64).transpose()
}

/// Rounds `values`, which have the element count of `shape`, to `dtype`.
pub fn to_tensor(shape: Shape, dtype: DType, values: &[f64]) -> Result<Tensor> {
    let mut tensor = Tensor::empty(shape, dtype)?;
    match dtype {
        DType::F32 => tensor.as_f32_slice_mut()?.iter_mut().zip(values).for_each(|(to, &from)| *to = from as f32),
        DType::Bf16 => {
            tensor.as_slice_mut()?.iter_mut().zip(values).for_each(|(to, &from)| *to = bf16::from_f32(from as f32))
        }
    }
    Ok(tensor)
}

/// Applies `epilogue` to `accumulators`, and returns an f32 tensor of `shape`.
pub fn apply_epilogue(shape: Shape, mut accumulators: Vec<f64>, epilogue: Epilogue) -> Result<Tensor> {
    epilogue.check_shapes(shape)?;
    let bias = optional_to_f64(epilogue.bias)?;
    let residual = optional_to_f64(epilogue.residual)?;
    let relu_mask = optional_to_f64(epilogue.relu_mask)?;
    let relu_max = epilogue.relu_max.map_or(f64::INFINITY, f64::from);
    for (index, value) in accumulators.iter_mut().enumerate() {
        *value += bias.as_ref().map_or(0.0, |bias| bias[index % shape[3]]);
        *value += residual.as_ref().map_or(0.0, |residual| residual[index]);
        if epilogue.relu {
            *value = value.clamp(0.0, relu_max);
        }
        if relu_mask.as_ref().is_some_and(|mask| mask[index] <= 0.0 || mask[index] >= relu_max) {
            *value = 0.0;
        }
    }
    to_tensor(shape, DType::F32, &accumulators)
}

/// Each 4-D index of `shape`, in row-major order.
pub fn list_indices(shape: Shape) -> impl Iterator<Item = [usize; 4]> {
    let strides = crate::StridedView::contiguous(shape).strides;
    (0..shape.iter().product())
        .map(move |element: usize| std::array::from_fn(|axis| element / strides[axis] % shape[axis]))
}
