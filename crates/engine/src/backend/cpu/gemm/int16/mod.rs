//! The int16 GEMM, for CPUs without bf16. Operands and accumulators are f32 outside this module.
//!
//! Each row of the left operand and each column of the right is scaled to a fixed L2 norm, and rounded to int16. By the
//! Cauchy-Schwarz inequality no dot product then overflows, and its error is about a quarter of bf16's. A *word* is two
//! int16 values.

mod avx2;
mod driver;
mod kernel;
mod layout;
mod macrokernel;
mod quantize;
mod vnni;

pub use avx2::Avx2;
pub use driver::detect;
pub use vnni::Vnni;
