//! Builds and serializes ONNX graphs.

mod graph;
mod half_precision;
mod proto;
mod value;

pub use graph::{Attribute, ElementType, Graph, Operand, Value};
