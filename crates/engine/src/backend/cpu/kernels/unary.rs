//! Elementwise functions of one tensor. Only the innermost loop is compiled for each function.

use super::strided::for_each_chunk;
use crate::backend::cpu::fusion::{InputValues, OutputValues};
use crate::backend::cpu::isa::Isa;
use crate::error::check_shape;
use crate::ops::unary::UnaryVisitor;
use crate::{Result, Tensor, UnaryOp};

/// Stores `function(input)`, or `grad * derivative(input)` if there is a `grad`.
struct UnaryLoop<'a, I> {
    isa: I,
    input: &'a [f32],
    grad: Option<&'a [f32]>,
    output: &'a mut [f32],
}

impl<I: Isa> UnaryVisitor for UnaryLoop<'_, I> {
    type Output = ();

    fn visit(self, function: impl Fn(f32) -> f32 + Copy, derivative: impl Fn(f32) -> f32 + Copy) {
        let Self { isa, input, grad, output } = self;
        isa.vectorize(
            #[inline(always)]
            move || match grad {
                None => {
                    for (output, &value) in output.iter_mut().zip(input) {
                        *output = function(value);
                    }
                }
                Some(grad) => {
                    for ((output, &value), grad) in output.iter_mut().zip(input).zip(grad) {
                        *output = grad * derivative(value);
                    }
                }
            },
        );
    }
}

/// Returns `op(input)`, or the input gradient if `grad` is given. The result has the dtype of `input`.
pub fn apply<I: Isa>(isa: I, op: UnaryOp, input: &Tensor, grad: Option<&Tensor>) -> Result<Tensor> {
    grad.map_or(Ok(()), |grad| check_shape("unary_backward", input.shape(), grad.shape()))?;
    let mut output = Tensor::empty(input.shape(), input.dtype())?;
    let input_values = InputValues::new(input)?;
    let grad_values = grad.map(InputValues::new).transpose()?;
    let output_values = OutputValues::new(&mut output)?;
    for_each_chunk(input.element_count(), &|range, [input_buffer, grad_buffer, output_buffer]| {
        let input = input_values.read(range.clone(), input_buffer);
        let grad = grad_values.map(|values| values.read(range.clone(), grad_buffer));
        // SAFETY: chunks do not overlap.
        unsafe {
            output_values.write(range, output_buffer, &mut |output| op.dispatch(UnaryLoop { isa, input, grad, output }))
        };
    });
    Ok(output)
}
