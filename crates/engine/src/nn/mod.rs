//! Parameters, and layers that hold their ids. A [`Tape`](crate::Tape) runs the layers.

pub mod conv;
pub mod embedding;
pub mod norm;
pub mod params;
