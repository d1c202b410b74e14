//! Elementwise functions of two tensors, with broadcasting. Only the innermost loop is compiled for each function.

use super::strided::{StridedLayout, for_each_chunk};
use crate::backend::cpu::fusion::{InputValues, OutputValues};
use crate::backend::cpu::isa::Isa;
use crate::ops::binary::{BinaryVisitor, broadcast_shape};
use crate::{BinaryOp, DType, Result, StridedView, Tensor};

struct BinaryLoop<'a, I> {
    isa: I,
    lhs: &'a [f32],
    rhs: &'a [f32],
    output: &'a mut [f32],
}

impl<I: Isa> BinaryVisitor for BinaryLoop<'_, I> {
    type Output = ();

    fn visit(self, function: impl Fn(f32, f32) -> f32 + Copy) {
        let Self { isa, lhs, rhs, output } = self;
        isa.vectorize(
            #[inline(always)]
            move || {
                for ((output, &lhs), &rhs) in output.iter_mut().zip(lhs).zip(rhs) {
                    *output = function(lhs, rhs);
                }
            },
        );
    }
}

pub fn apply<I: Isa>(isa: I, op: BinaryOp, lhs: &Tensor, rhs: &Tensor, output_dtype: DType) -> Result<Tensor> {
    let shape = broadcast_shape(lhs.shape(), rhs.shape())?;
    let mut output = Tensor::empty(shape, output_dtype)?;
    let lhs_layout = StridedLayout::new(shape, StridedView::broadcast(lhs.shape()));
    let rhs_layout = StridedLayout::new(shape, StridedView::broadcast(rhs.shape()));
    let lhs_values = InputValues::new(lhs)?;
    let rhs_values = InputValues::new(rhs)?;
    let output_values = OutputValues::new(&mut output)?;
    for_each_chunk(shape.iter().product(), &|range, [lhs_buffer, rhs_buffer, output_buffer]| {
        let lhs = lhs_layout.read(lhs_values, range.clone(), lhs_buffer);
        let rhs = rhs_layout.read(rhs_values, range.clone(), rhs_buffer);
        // SAFETY: chunks do not overlap.
        unsafe {
            output_values.write(range, output_buffer, &mut |output| op.dispatch(BinaryLoop { isa, lhs, rhs, output }))
        };
    });
    Ok(output)
}
