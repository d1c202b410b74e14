//! Concatenation along one axis.

use std::ops::Range;

use crate::error::{check_index, check_shape};
use crate::{Result, Shape, StridedCopy, StridedView, Tape, Tensor, TracedValue, Var};

/// The shape of `parts` joined along `axis`. There must be at least one part, and their other axes must agree.
pub(crate) fn concat_shape(parts: &[&Tensor], axis: usize) -> Result<Shape> {
    check_index("concat axis", axis, 4)?;
    check_index("concat part", 0, parts.len())?;
    let mut shape = parts[0].shape();
    for part in parts {
        shape[axis] = part.shape()[axis];
        check_shape("concat", shape, part.shape())?;
    }
    shape[axis] = parts.iter().map(|part| part.shape()[axis]).sum();
    Ok(shape)
}

/// The copies that fill an output of `shape` with `parts`, in order along `axis`.
pub(crate) fn list_concat_copies<'a>(parts: &[&'a Tensor], shape: Shape, axis: usize) -> Vec<StridedCopy<'a>> {
    let ranges = list_part_ranges(parts, axis);
    let view = StridedView::contiguous(shape);
    parts.iter().zip(ranges).map(|(part, range)| StridedCopy::to_view(part, view.skip(axis, range.start))).collect()
}

fn list_part_ranges(parts: &[&Tensor], axis: usize) -> Vec<Range<usize>> {
    let mut end = 0;
    let lengths = parts.iter().map(|part| part.shape()[axis]);
    lengths
        .map(|length| {
            end += length;
            end - length..end
        })
        .collect()
}

impl Tape<'_> {
    /// Joins `parts` along `axis`. The result has the dtype of the first part.
    pub fn cat(&mut self, parts: &[Var], axis: usize) -> Result<Var> {
        let tensors: Vec<&Tensor> = parts.iter().map(Var::tensor).collect();
        let shape = concat_shape(&tensors, axis)?;
        // Feature maps take the kernels that fuse the gradient's accumulation and ReLU mask.
        let is_fused = axis == 3 && parts.iter().all(|part| part.dtype() == self.backend.dtype());
        let output = match is_fused {
            true => self.backend.concat_channels(&tensors)?,
            false => self.backend.copy_strided(shape, parts[0].dtype(), &list_concat_copies(&tensors, shape, axis))?,
        };
        let edges: Vec<_> = parts.iter().map(Var::grad_edge).zip(list_part_ranges(&tensors, axis)).collect();
        let output = self.record(&Vec::from_iter(parts), output, move |context, grad| {
            let backend = context.backend;
            edges.into_iter().filter(|(edge, _)| edge.requires_grad()).try_for_each(|(edge, range)| match is_fused {
                true => context.accumulate_grad_fused(&edge, |epilogue| backend.slice_channels(&grad, range, epilogue)),
                false => context.accumulate_grad(&edge, backend.copy(StridedCopy::slice(&grad, axis, range)?)?),
            })
        });
        Ok(output.with_onnx(move |exporter, inputs| {
            let layout = inputs[0].layout;
            let values = inputs.iter().map(|input| input.to_layout(layout));
            Ok(TracedValue { value: exporter.graph.concat(values, layout.onnx_axis(axis)), layout })
        }))
    }
}
