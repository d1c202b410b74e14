//! Selection by indices that the host holds. An ONNX graph stores them as constants.

use crate::error::{check_index, check_shape};
use crate::geometry::conv::unravel_index;
use crate::{Embedding, Result, Shape, StridedView, Tape, TracedValue, Var};

/// `shape` with `indices.len()` positions along `axis`. Each index must be below `shape[axis]`.
pub(crate) fn index_select_shape(mut shape: Shape, axis: usize, indices: &[usize]) -> Result<Shape> {
    check_index("index axis", axis, 4)?;
    indices.iter().try_for_each(|&index| check_index("index_select", index, shape[axis]))?;
    shape[axis] = indices.len();
    Ok(shape)
}

impl Tape<'_> {
    /// The positions `indices` of `input` along `axis`. An index may repeat.
    pub fn index_select(&mut self, input: &Var, axis: usize, indices: &[usize]) -> Result<Var> {
        let edge = input.grad_edge();
        let saved_indices = indices.to_vec();
        let output = self.backend.index_select(input.tensor(), axis, indices)?;
        let output = self.record(&[input], output, move |context, grad| {
            context.accumulate_grad(&edge, context.backend.index_add(&grad, axis, &saved_indices, edge.shape)?)
        });
        let indices: Vec<i64> = indices.iter().map(|&index| index as i64).collect();
        Ok(output.with_onnx(move |_, inputs| {
            let value = inputs[0].value.gather(inputs[0].layout.onnx_axis(axis), indices.clone());
            Ok(TracedValue { value, ..inputs[0] })
        }))
    }

    /// PyTorch's `gather`: each output element takes its position along `axis` from `indices`, a row-major array of
    /// `index_shape`. The other axes of `index_shape` are those of `input`.
    pub fn gather(&mut self, input: &Var, axis: usize, indices: &[usize], index_shape: Shape) -> Result<Var> {
        let mut expected = index_select_shape(input.shape(), axis, indices)?;
        expected[axis] = index_shape[axis];
        check_shape("gather", expected, index_shape)?;
        check_shape("gather indices", [1, 1, 1, index_shape.iter().product()], [1, 1, 1, indices.len()])?;
        let view = StridedView::contiguous(input.shape());
        let flat_indices = indices.iter().enumerate().map(|(element, &index)| {
            let [image, y, x] = unravel_index(element / index_shape[3], index_shape);
            let mut position = [image, y, x, element % index_shape[3]];
            position[axis] = index;
            view.flat_index(position)
        });
        let flat_input = self.reshape(input, [1, 1, 1, input.tensor().element_count()])?;
        let selected = self.index_select(&flat_input, 3, &flat_indices.collect::<Vec<_>>())?;
        self.reshape(&selected, index_shape)
    }

    /// The rows `ids` of the layer's table, as `[1, 1, ids.len(), embedding_dim]` in the activation dtype.
    pub fn embedding(&mut self, layer: &Embedding, ids: &[usize]) -> Result<Var> {
        let table = self.param(layer.weight);
        let rows = self.index_select(&table, 2, ids)?;
        self.cast(&rows, self.backend.dtype())
    }
}
