//! Operations that move or convert elements without arithmetic. Tensors are always contiguous, so each but `reshape`
//! is a [`StridedCopy`]. Except for `flatten_tokens`, their ONNX nodes hold the traced lengths as constants.

use std::ops::Range;

use crate::error::{check_index, check_shape};
use crate::ops::binary::broadcast_shape;
use crate::{DType, Error, Result, Shape, Tape, Tensor, TracedValue, Var};

/// Maps a 4-D index to the flat index `offset + sum(index[axis] * strides[axis])`, in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StridedView {
    pub offset: usize,
    pub strides: [usize; 4],
}

impl StridedView {
    /// The row-major view of a tensor of `shape`.
    pub fn contiguous(shape: Shape) -> Self {
        Self { offset: 0, strides: std::array::from_fn(|axis| shape[axis + 1..].iter().product()) }
    }

    /// The row-major view with stride 0 on each axis of length 1, so that the axis broadcasts.
    pub fn broadcast(shape: Shape) -> Self {
        let Self { offset, strides } = Self::contiguous(shape);
        Self { offset, strides: std::array::from_fn(|axis| if shape[axis] == 1 { 0 } else { strides[axis] }) }
    }

    /// The view that starts `start` positions along `axis`.
    pub fn skip(self, axis: usize, start: usize) -> Self {
        Self { offset: self.offset + start * self.strides[axis], ..self }
    }

    #[inline(always)]
    pub fn flat_index(&self, index: [usize; 4]) -> usize {
        self.offset + (0..4).map(|axis| index[axis] * self.strides[axis]).sum::<usize>()
    }
}

/// For each index below `shape`: `output[target_view(index)] = source[source_view(index)]`.
#[derive(Clone, Copy, Debug)]
pub struct StridedCopy<'a> {
    pub source: &'a Tensor,
    pub shape: Shape,
    pub source_view: StridedView,
    pub target_view: StridedView,
}

impl<'a> StridedCopy<'a> {
    /// Reads `source_view` into a contiguous output of `shape`.
    pub fn from_view(source: &'a Tensor, shape: Shape, source_view: StridedView) -> Self {
        Self { source, shape, source_view, target_view: StridedView::contiguous(shape) }
    }

    /// Writes all of `source` to `target_view`.
    pub fn to_view(source: &'a Tensor, target_view: StridedView) -> Self {
        Self { source, shape: source.shape(), source_view: StridedView::contiguous(source.shape()), target_view }
    }

    /// Output axis `i` is axis `order[i]` of `source`.
    pub fn permute(source: &'a Tensor, order: [usize; 4]) -> Result<Self> {
        if (0..4).any(|axis| !order.contains(&axis)) {
            return Err(Error::Argument(format!("permute: `order` must hold each of 0..4 once, got {order:?}")));
        }
        let strides = StridedView::contiguous(source.shape()).strides;
        let view = StridedView { offset: 0, strides: order.map(|axis| strides[axis]) };
        Ok(Self::from_view(source, order.map(|axis| source.shape()[axis]), view))
    }

    /// The positions `range` of `source` along `axis`.
    pub fn slice(source: &'a Tensor, axis: usize, range: Range<usize>) -> Result<Self> {
        check_index("slice axis", axis, 4)?;
        check_index("slice end", range.end, source.shape()[axis] + 1)?;
        check_index("slice start", range.start, range.end + 1)?;
        let mut shape = source.shape();
        shape[axis] = range.len();
        Ok(Self::from_view(source, shape, StridedView::contiguous(source.shape()).skip(axis, range.start)))
    }

    /// Repeats each axis of `source` that has length 1, to `shape`.
    pub fn expand(source: &'a Tensor, shape: Shape) -> Result<Self> {
        check_shape("expand", shape, broadcast_shape(source.shape(), shape)?)?;
        Ok(Self::from_view(source, shape, StridedView::broadcast(source.shape())))
    }

    pub fn element_count(&self) -> usize {
        self.shape.iter().product()
    }

    /// Checks that the copy stays inside its source, and inside an output of `output_shape`.
    pub(crate) fn check_bounds(&self, output_shape: Shape) -> Result<()> {
        if self.element_count() == 0 {
            return Ok(());
        }
        let last = self.shape.map(|length| length - 1);
        check_index("strided copy source", self.source_view.flat_index(last), self.source.element_count())?;
        check_index("strided copy target", self.target_view.flat_index(last), output_shape.iter().product())
    }
}

fn to_i64s(values: &[usize]) -> Vec<i64> {
    values.iter().map(|&value| value as i64).collect()
}

impl Tape<'_> {
    /// Converts `input` to `dtype`. An ONNX graph stays in f32.
    pub fn cast(&mut self, input: &Var, dtype: DType) -> Result<Var> {
        if input.dtype() == dtype {
            return Ok(input.clone());
        }
        let edge = input.grad_edge();
        let output = self.backend.cast(input.tensor(), dtype)?;
        let output = self.record(&[input], output, move |context, grad| context.accumulate_grad(&edge, grad));
        Ok(output.with_onnx(|_, inputs| Ok(inputs[0])))
    }

    /// The same elements in row-major order, with `shape`. Nothing is copied.
    pub fn reshape(&mut self, input: &Var, shape: Shape) -> Result<Var> {
        let edge = input.grad_edge();
        let output = self.record(&[input], input.tensor().materialize()?.reshape(shape)?, move |context, grad| {
            context.accumulate_grad(&edge, grad.materialize()?.reshape(edge.shape)?)
        });
        Ok(output.with_onnx(move |exporter, inputs| Ok(exporter.export_reshape(inputs[0].to_nhwc(), shape))))
    }

    /// Reshapes a feature map `[N, H, W, C]` to tokens `[N, 1, H * W, C]`. Its ONNX node accepts any `N`, `H` and `W`.
    pub fn flatten_tokens(&mut self, input: &Var) -> Result<Var> {
        let [batch_size, height, width, channels] = input.shape();
        Ok(self.reshape(input, [batch_size, 1, height * width, channels])?.with_onnx(move |_, inputs| {
            Ok(TracedValue::nhwc(inputs[0].to_nhwc().reshape_keeping_batch(&[1, -1, channels as i64])))
        }))
    }

    /// Reshapes `input` to the shape of `like`. Its ONNX node accepts any shape.
    pub fn reshape_like(&mut self, input: &Var, like: &Var) -> Result<Var> {
        Ok(self.reshape(input, like.shape())?.with_trace_inputs(&[input, like]).with_onnx(|_, inputs| {
            Ok(TracedValue::nhwc(inputs[0].to_nhwc().reshape(inputs[1].to_nhwc().apply("Shape", &[]))))
        }))
    }

    /// Output axis `i` is axis `order[i]` of `input`.
    pub fn permute(&mut self, input: &Var, order: [usize; 4]) -> Result<Var> {
        let edge = input.grad_edge();
        let output = self.backend.copy(StridedCopy::permute(input.tensor(), order)?)?;
        let mut inverse = [0; 4];
        order.into_iter().enumerate().for_each(|(position, axis)| inverse[axis] = position);
        let output = self.record(&[input], output, move |context, grad| {
            context.accumulate_grad(&edge, context.backend.copy(StridedCopy::permute(&grad, inverse)?)?)
        });
        let order = order.map(|axis| axis as i64);
        Ok(output.with_onnx(move |_, inputs| Ok(TracedValue::nhwc(inputs[0].to_nhwc().transpose(order)))))
    }

    /// The positions `range` of `input` along `axis` (PyTorch's `narrow`).
    pub fn slice(&mut self, input: &Var, axis: usize, range: Range<usize>) -> Result<Var> {
        let edge = input.grad_edge();
        let copy = StridedCopy::slice(input.tensor(), axis, range.clone())?;
        let view = copy.source_view;
        let output = self.record(&[input], self.backend.copy(copy)?, move |context, grad| {
            let padded =
                context.backend.copy_strided(edge.shape, grad.dtype(), &[StridedCopy::to_view(&grad, view)])?;
            context.accumulate_grad(&edge, padded)
        });
        Ok(output.with_onnx(move |_, inputs| {
            let axes = [inputs[0].layout.onnx_axis(axis)];
            let value = inputs[0].value.apply("Slice", &[&[range.start as i64], &[range.end as i64], &axes]);
            Ok(TracedValue { value, ..inputs[0] })
        }))
    }

    /// Repeats `input` `[1, H, W, C]` to the batch size of `like`. Its ONNX node accepts any batch size.
    pub fn expand_batch(&mut self, input: &Var, like: &Var) -> Result<Var> {
        let mut shape = input.shape();
        shape[0] = like.shape()[0];
        Ok(self
            .expand(input, shape)?
            .with_trace_inputs(&[input, like])
            .with_onnx(|_, inputs| Ok(TracedValue::nhwc(inputs[0].to_nhwc().expand_batch(inputs[1].value)))))
    }

    /// Repeats each axis of `input` that has length 1, to `shape`.
    pub fn expand(&mut self, input: &Var, shape: Shape) -> Result<Var> {
        let edge = input.grad_edge();
        let output = self.backend.copy(StridedCopy::expand(input.tensor(), shape)?)?;
        let output = self.record(&[input], output, move |context, grad| context.accumulate_broadcast_grad(&edge, grad));
        Ok(output.with_onnx(move |_, inputs| {
            Ok(TracedValue::nhwc(inputs[0].to_nhwc().apply("Expand", &[&to_i64s(&shape)])))
        }))
    }
}
