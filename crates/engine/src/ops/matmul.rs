//! Batched matrix multiplication. The last two axes are a matrix, and the first two are batch axes that broadcast.

use crate::error::check_shape;
use crate::ops::binary::broadcast_shape;
use crate::{DType, Result, Shape, Tape, Tensor, TracedValue, Var};

/// A batch of matrices, read as stored or transposed.
#[derive(Clone, Copy, Debug)]
pub struct MatmulOperand<'a> {
    pub tensor: &'a Tensor,
    pub transpose: bool,
}

impl<'a> MatmulOperand<'a> {
    pub fn new(tensor: &'a Tensor) -> Self {
        Self { tensor, transpose: false }
    }

    pub fn transposed(self) -> Self {
        Self { transpose: !self.transpose, ..self }
    }

    /// The shape after the transposition.
    pub fn shape(&self) -> Shape {
        let [outer, inner, rows, columns] = self.tensor.shape();
        if self.transpose { [outer, inner, columns, rows] } else { [outer, inner, rows, columns] }
    }
}

/// `alpha * lhs @ rhs`, for `lhs` of `[.., M, K]` and `rhs` of `[.., K, N]`. Each operand may have either dtype.
#[derive(Clone, Copy, Debug)]
pub struct MatmulArgs<'a> {
    pub lhs: MatmulOperand<'a>,
    pub rhs: MatmulOperand<'a>,
    pub alpha: f32,
    pub output_dtype: DType,
}

impl MatmulArgs<'_> {
    /// `[.., M, N]`, with the broadcast batch axes.
    pub(crate) fn output_shape(&self) -> Result<Shape> {
        let [lhs_outer, lhs_inner, m, k] = self.lhs.shape();
        let [rhs_outer, rhs_inner, _, n] = self.rhs.shape();
        check_shape("matmul", [rhs_outer, rhs_inner, k, n], self.rhs.shape())?;
        broadcast_shape([lhs_outer, lhs_inner, m, 1], [rhs_outer, rhs_inner, 1, n])
    }
}

#[derive(Clone, Copy, Debug)]
pub struct MatmulOptions {
    pub transpose_lhs: bool,
    pub transpose_rhs: bool,
    /// Multiplies the result.
    pub alpha: f32,
    /// `None` is the dtype of `lhs`.
    pub output_dtype: Option<DType>,
}

impl Default for MatmulOptions {
    fn default() -> Self {
        Self { transpose_lhs: false, transpose_rhs: false, alpha: 1.0, output_dtype: None }
    }
}

impl Tape<'_> {
    /// `[.., M, K] @ [.., K, N]` gives `[.., M, N]`, multiplied in the device's compute type.
    pub fn matmul(&mut self, lhs: &Var, rhs: &Var) -> Result<Var> {
        self.matmul_with(lhs, rhs, MatmulOptions::default())
    }

    /// [`matmul`](Self::matmul) with transpositions and a scale, which take no extra pass over memory.
    pub fn matmul_with(&mut self, lhs: &Var, rhs: &Var, options: MatmulOptions) -> Result<Var> {
        let MatmulOptions { transpose_lhs, transpose_rhs, alpha, output_dtype } = options;
        let args = MatmulArgs {
            lhs: MatmulOperand { tensor: lhs.tensor(), transpose: transpose_lhs },
            rhs: MatmulOperand { tensor: rhs.tensor(), transpose: transpose_rhs },
            alpha,
            output_dtype: output_dtype.unwrap_or(lhs.dtype()),
        };
        let output = self.backend.matmul(args)?;
        self.count_flops(output.element_count() * args.lhs.shape()[3], [lhs.requires_grad(), rhs.requires_grad()]);

        let saved_lhs = lhs.clone();
        let saved_rhs = rhs.clone();
        let output = self.record(&[lhs, rhs], output, move |context, grad| {
            let grad = MatmulOperand::new(&grad);
            let lhs = MatmulOperand { tensor: saved_lhs.tensor(), transpose: transpose_lhs };
            let rhs = MatmulOperand { tensor: saved_rhs.tensor(), transpose: transpose_rhs };
            let products = [
                (&saved_lhs, transpose_lhs, grad, rhs.transposed()),
                (&saved_rhs, transpose_rhs, lhs.transposed(), grad),
            ];
            for (input, transpose, lhs, rhs) in products.into_iter().filter(|(input, ..)| input.requires_grad()) {
                // A transposed input needs the transposed gradient: (A B)^T = B^T A^T.
                let [lhs, rhs] = if transpose { [rhs.transposed(), lhs.transposed()] } else { [lhs, rhs] };
                let input_grad = context.backend.matmul(MatmulArgs { lhs, rhs, alpha, output_dtype: input.dtype() })?;
                context.accumulate_broadcast_grad(&input.grad_edge(), input_grad)?;
            }
            Ok(())
        });
        Ok(output.with_onnx(move |_, inputs| {
            let [lhs, rhs] = [(inputs[0], transpose_lhs), (inputs[1], transpose_rhs)].map(|(input, transpose)| {
                if transpose { input.to_nhwc().transpose([0, 1, 3, 2]) } else { input.to_nhwc() }
            });
            let product = lhs.apply("MatMul", &[&rhs]);
            Ok(TracedValue::nhwc(if alpha == 1.0 { product } else { product * alpha }))
        }))
    }
}
