//! Fused scaled dot-product attention and its gradient. No `[T, S]` matrix is stored.
//!
//! `N` sequences have `T` queries and `S` keys, in `H` heads of `D` channels. Each head is read and written in place in
//! the token-major tensors. Heads run in parallel, and each divides its work into further jobs.

mod backward;
mod forward;
mod head;

use backward::{HeadGradInputs, HeadGrads, backward_head};
use forward::forward_head;
use head::{Head, HeadMask, HeadOutput, RowStats};

use super::copy::{cast_to, copy_strided};
use crate::backend::cpu::gemm::MatrixView;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::runtime::{DisjointSlice, parallel_map};
use crate::error::check_shape;
use crate::ops::attention::AttentionDims;
use crate::tensor::Element;
use crate::{AttentionArgs, AttentionInputs, AttentionOutput, DType, Error, Result, Shape, StridedView, Tensor};

/// The inputs must have `isa`'s activation dtype.
pub fn forward<I: Isa>(isa: I, args: AttentionArgs) -> Result<AttentionOutput> {
    let dims = args.dims()?;
    let shape = dims.output_shape();
    if is_empty(dims) {
        let output = copy_strided(shape, I::Elem::DTYPE, &[])?;
        return Ok(AttentionOutput { output, row_stats: None });
    }
    let mut output = Tensor::empty(shape, I::Elem::DTYPE)?;
    let mut row_stats = Tensor::empty(get_row_stats_shape(dims), DType::F32)?;
    let output_values = DisjointSlice::new(output.as_slice_mut()?);
    let all_row_stats = DisjointSlice::<RowStats>::new(bytemuck::cast_slice_mut(row_stats.as_f32_slice_mut()?));
    for_each_head(isa, args, &|head, index| {
        // SAFETY: each job has a distinct head.
        unsafe {
            let row_stats = all_row_stats.slice_mut(index.flat_index() * dims.query_count, dims.query_count);
            forward_head(head, index.output(output_values, shape, 0), row_stats)
        }
    })?;
    Ok(AttentionOutput { output, row_stats: Some(row_stats) })
}

/// Returns the gradients of `args.inputs`, which must have `isa`'s activation dtype.
pub fn backward<I: Isa>(
    isa: I,
    grad: &Tensor,
    args: AttentionArgs,
    saved: &AttentionOutput,
) -> Result<AttentionInputs<Tensor>> {
    let dims = args.dims()?;
    let shape = dims.output_shape();
    check_shape("attention_backward", shape, grad.shape())?;
    check_shape("attention output", shape, saved.output.shape())?;
    let allocate = |input: &Tensor| match is_empty(dims) {
        true => copy_strided(input.shape(), I::Elem::DTYPE, &[]),
        false => Tensor::empty(input.shape(), I::Elem::DTYPE),
    };
    let mut grads = match args.inputs {
        AttentionInputs::Packed(packed) => AttentionInputs::Packed(allocate(packed)?),
        AttentionInputs::Separate { query, key, value } => {
            AttentionInputs::Separate { query: allocate(query)?, key: allocate(key)?, value: allocate(value)? }
        }
    };
    if is_empty(dims) {
        return Ok(grads);
    }
    let row_stats = (saved.row_stats.as_ref())
        .ok_or_else(|| Error::Argument("attention_backward: the forward pass ran on another back end".into()))?;
    check_shape("attention row statistics", get_row_stats_shape(dims), row_stats.shape())?;
    let row_stats: &[RowStats] = bytemuck::cast_slice(row_stats.as_f32_slice()?);
    let grad_values = match &mut grads {
        AttentionInputs::Packed(packed) => [DisjointSlice::new(packed.as_slice_mut()?); 3],
        AttentionInputs::Separate { query, key, value } => {
            [query.as_slice_mut()?, key.as_slice_mut()?, value.as_slice_mut()?].map(DisjointSlice::new)
        }
    };
    let grad = cast_to(grad, I::Elem::DTYPE)?;
    let operands = args.operands();
    for_each_head(isa, args, &|head, index| {
        let inputs = HeadGradInputs {
            output: index.input(&saved.output, 0)?,
            output_grad: index.input(&grad, 0)?,
            row_stats: &row_stats[index.flat_index() * dims.query_count..],
        };
        let [query, key, value] = [0, 1, 2].map(|part| {
            let (input, first_channel) = operands[part];
            index.output(grad_values[part], input.shape(), first_channel)
        });
        // SAFETY: each job has a distinct head.
        unsafe { backward_head(head, inputs, HeadGrads { query, key, value }) }
    })?;
    Ok(grads)
}

fn get_row_stats_shape(dims: AttentionDims) -> Shape {
    [dims.batch_size, dims.head_count, dims.query_count, size_of::<RowStats>() / size_of::<f32>()]
}

fn is_empty(dims: AttentionDims) -> bool {
    dims.key_count == 0 || dims.output_shape().contains(&0)
}

/// Locates one head of one sequence in token-major tensors.
#[derive(Clone, Copy)]
struct HeadIndex {
    dims: AttentionDims,
    sequence: usize,
    head: usize,
}

impl HeadIndex {
    fn flat_index(self) -> usize {
        self.sequence * self.dims.head_count + self.head
    }

    fn offset(self, view: StridedView) -> usize {
        view.flat_index([self.sequence, self.head, 0, 0])
    }

    fn input<T: Element>(self, tensor: &Tensor, first_channel: usize) -> Result<MatrixView<'_, T>> {
        let shape @ [_, _, token_count, channels] = tensor.shape();
        let values = &tensor.as_slice()?[self.offset(self.dims.head_view(shape, first_channel))..];
        Ok(MatrixView::row_major(values, token_count, self.dims.head_dim, channels))
    }

    fn output<T>(self, values: DisjointSlice<T>, shape: Shape, first_channel: usize) -> HeadOutput<T> {
        let offset = self.offset(self.dims.head_view(shape, first_channel));
        HeadOutput { values, offset, token_stride: shape[3], head_dim: self.dims.head_dim }
    }

    fn mask(self, mask: &Tensor) -> Result<HeadMask<'_>> {
        let view @ StridedView { strides: [.., query_stride, key_stride], .. } = StridedView::broadcast(mask.shape());
        Ok(HeadMask { values: &mask.as_f32_slice()?[self.offset(view)..], query_stride, key_stride })
    }
}

fn for_each_head<I: Isa>(
    isa: I,
    args: AttentionArgs,
    body: &(dyn Fn(Head<I>, HeadIndex) -> Result<()> + Sync),
) -> Result<()> {
    let dims = args.dims()?;
    let results = parallel_map(dims.batch_size * dims.head_count, |job| {
        let index = HeadIndex { dims, sequence: job / dims.head_count, head: job % dims.head_count };
        let [query, key, value] = args.operands().map(|(tensor, first_channel)| index.input(tensor, first_channel));
        let mask = args.mask.map(|mask| index.mask(mask)).transpose()?;
        body(Head { isa, query: query?, key: key?, value: value?, mask, scale: dims.scale() }, index)
    });
    results.into_iter().collect()
}
