//! Elementwise functions of two tensors, with broadcasting. A function is one row of the table below, and one arm of
//! its gradient.

use checkrail_onnx::{ElementType, Value};

use crate::{Backend, DType, Error, Result, Shape, Tape, Tensor, TracedValue, UnaryOp, Var};

/// Receives a function as a closure, so that a loop over it is compiled for each function.
pub(crate) trait BinaryVisitor {
    type Output;

    fn visit(self, function: impl Fn(f32, f32) -> f32 + Copy + Send + Sync) -> Self::Output;
}

/// Each row has a function in branch-free Rust, in CUDA and as an ONNX graph.
macro_rules! binary_ops {
    ($x:ident, $y:ident; $($(#[$doc:meta])* $name:ident $method:ident: $rust:expr, $cuda:literal, $onnx:expr;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum BinaryOp {
            $($(#[$doc])* $name,)*
        }

        impl BinaryOp {
            /// In the order of their discriminants.
            pub const ALL: &[Self] = &[$(Self::$name),*];

            #[inline(always)]
            pub(crate) fn dispatch<V: BinaryVisitor>(self, visitor: V) -> V::Output {
                match self {
                    $(Self::$name => visitor.visit(#[inline(always)] |$x: f32, $y: f32| $rust),)*
                }
            }

            /// The function as a CUDA expression of `float x` and `float y`.
            pub fn cuda_expression(self) -> &'static str {
                match self {
                    $(Self::$name => $cuda,)*
                }
            }

            fn to_onnx<'a>(self, $x: Value<'a>, $y: Value<'a>) -> Value<'a> {
                match self {
                    $(Self::$name => $onnx,)*
                }
            }
        }

        impl Tape<'_> {
            $(
                $(#[$doc])*
                pub fn $method(&mut self, lhs: &Var, rhs: &Var) -> Result<Var> {
                    self.binary(BinaryOp::$name, lhs, rhs)
                }
            )*
        }
    };
}

binary_ops! { x, y;
    Add add: x + y, "x + y", x + y;
    Sub sub: x - y, "x - y", x - y;
    Mul mul: x * y, "x * y", x * y;
    Div div: x / y, "x / y", x / y;
    /// NaN propagates. Equal operands each get half of the gradient.
    Maximum maximum: if x > y || x.is_nan() { x } else { y }, "x > y || x != x ? x : y", x.max(y);
    /// NaN propagates. Equal operands each get half of the gradient.
    Minimum minimum: if x < y || x.is_nan() { x } else { y }, "x < y || x != x ? x : y", x.min(y);
    /// 1 where `lhs == rhs`, else 0. It has no gradient.
    Equal equal: f32::from(x == y), "x == y ? 1.f : 0.f", x.apply("Equal", &[&y]).cast(ElementType::F32);
    /// 1 where `lhs > rhs`, else 0. It has no gradient.
    Greater greater: f32::from(x > y), "x > y ? 1.f : 0.f", x.apply("Greater", &[&y]).cast(ElementType::F32);
}

/// The shape that `lhs` and `rhs` broadcast to. On each axis their lengths must be equal, or one must be 1.
pub(crate) fn broadcast_shape(lhs: Shape, rhs: Shape) -> Result<Shape> {
    if (0..4).any(|axis| lhs[axis] != rhs[axis] && lhs[axis] != 1 && rhs[axis] != 1) {
        return Err(Error::Broadcast { lhs, rhs });
    }
    Ok(std::array::from_fn(|axis| if lhs[axis] == 1 { rhs[axis] } else { lhs[axis] }))
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Lhs,
    Rhs,
}

impl BinaryOp {
    /// The gradient of the operand on `side`, with the broadcast shape of `grad`.
    fn backward(self, backend: &dyn Backend, grad: &Tensor, side: Side, lhs: &Tensor, rhs: &Tensor) -> Result<Tensor> {
        let apply = |op, lhs: &Tensor, rhs: &Tensor| backend.binary(op, lhs, rhs, grad.dtype());
        let [operand, other] = if side == Side::Lhs { [lhs, rhs] } else { [rhs, lhs] };
        match (self, side) {
            (Self::Add, _) | (Self::Sub, Side::Lhs) => Ok(grad.clone()),
            (Self::Sub, Side::Rhs) => backend.unary(UnaryOp::Neg, grad),
            (Self::Mul, _) => apply(Self::Mul, grad, other),
            (Self::Div, Side::Lhs) => apply(Self::Div, grad, rhs),
            (Self::Div, Side::Rhs) => {
                let product = apply(Self::Mul, &apply(Self::Div, grad, rhs)?, &apply(Self::Div, lhs, rhs)?)?;
                backend.unary(UnaryOp::Neg, &product)
            }
            (Self::Maximum | Self::Minimum, _) => {
                let [larger, smaller] = if self == Self::Maximum { [operand, other] } else { [other, operand] };
                let ties = apply(Self::Mul, &apply(Self::Equal, lhs, rhs)?, &Tensor::scalar(0.5)?)?;
                apply(Self::Mul, grad, &apply(Self::Add, &apply(Self::Greater, larger, smaller)?, &ties)?)
            }
            (Self::Equal | Self::Greater, _) => Tensor::full(grad.shape(), 0.0),
        }
    }
}

impl Tape<'_> {
    /// Applies `op` to each pair of elements. An axis of length 1 broadcasts, and the result has the dtype of `lhs`.
    pub fn binary(&mut self, op: BinaryOp, lhs: &Var, rhs: &Var) -> Result<Var> {
        let output = self.backend.binary(op, lhs.tensor(), rhs.tensor(), lhs.dtype())?;
        let edges = [(Side::Lhs, lhs.grad_edge()), (Side::Rhs, rhs.grad_edge())];
        // The gradient of a sum does not read its operands, so they are not kept alive.
        let [saved_lhs, saved_rhs] = match op {
            BinaryOp::Add | BinaryOp::Sub => [Tensor::empty([0; 4], DType::F32)?, Tensor::empty([0; 4], DType::F32)?],
            _ => [lhs.tensor().clone(), rhs.tensor().clone()],
        };
        let output = self.record(&[lhs, rhs], output, move |context, grad| {
            edges.iter().filter(|(_, edge)| edge.requires_grad()).try_for_each(|(side, edge)| {
                let operand_grad = op.backward(context.backend, &grad, *side, &saved_lhs, &saved_rhs)?;
                context.accumulate_broadcast_grad(edge, operand_grad)
            })
        });
        let output = if matches!(op, BinaryOp::Equal | BinaryOp::Greater) { output.detach() } else { output };
        Ok(output.with_onnx(move |_, inputs| {
            let value = op.to_onnx(inputs[0].value, inputs[1].to_layout(inputs[0].layout));
            Ok(TracedValue { value, ..inputs[0] })
        }))
    }

    /// `input + value`
    pub fn add_scalar(&mut self, input: &Var, value: f32) -> Result<Var> {
        self.add(input, &Var::scalar(value)?)
    }

    /// `input * value`
    pub fn mul_scalar(&mut self, input: &Var, value: f32) -> Result<Var> {
        self.mul(input, &Var::scalar(value)?)
    }

    /// Limits each element to `min..=max`. The gradient passes wherever the element is unchanged, also at the limits.
    pub fn clamp(&mut self, input: &Var, min: f32, max: f32) -> Result<Var> {
        let dtype = input.dtype();
        let floored = self.backend.binary(BinaryOp::Maximum, input.tensor(), &Tensor::scalar(min)?, dtype)?;
        let clamped = self.backend.binary(BinaryOp::Minimum, &floored, &Tensor::scalar(max)?, dtype)?;
        let saved_input = input.clone();
        let output = self.record(&[input], clamped.clone(), move |context, grad| {
            let mask = context.backend.binary(BinaryOp::Equal, &clamped, saved_input.tensor(), dtype)?;
            context
                .accumulate_grad(&saved_input.grad_edge(), context.backend.binary(BinaryOp::Mul, &grad, &mask, dtype)?)
        });
        Ok(output.with_onnx(move |_, inputs| {
            Ok(TracedValue { value: inputs[0].value.apply("Clip", &[&min, &max]), ..inputs[0] })
        }))
    }
}
