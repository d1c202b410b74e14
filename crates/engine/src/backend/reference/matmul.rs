//! Batched matrix multiplication.

use super::values::{list_indices, to_f64, to_tensor};
use crate::{MatmulArgs, MatmulOperand, Result, StridedView, Tensor};

/// The view of `operand` after its transposition, with broadcast batch axes.
fn get_view(operand: MatmulOperand) -> StridedView {
    let mut view = StridedView::broadcast(operand.tensor.shape());
    if operand.transpose {
        view.strides.swap(2, 3);
    }
    view
}

pub fn matmul(args: MatmulArgs) -> Result<Tensor> {
    let shape = args.output_shape()?;
    let lhs = to_f64(args.lhs.tensor)?;
    let rhs = to_f64(args.rhs.tensor)?;
    let lhs_view = get_view(args.lhs);
    let rhs_view = get_view(args.rhs);
    let values = list_indices(shape).map(|[outer, inner, m, n]| {
        let products = (0..args.lhs.shape()[3])
            .map(|k| lhs[lhs_view.flat_index([outer, inner, m, k])] * rhs[rhs_view.flat_index([outer, inner, k, n])]);
        f64::from(args.alpha) * products.sum::<f64>()
    });
    to_tensor(shape, args.output_dtype, &values.collect::<Vec<_>>())
}
