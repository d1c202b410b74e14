//! The engine's errors.

use checkrail_findings::Finding;

use crate::{DType, Shape};

pub type Result<T> = std::result::Result<T, Error>;

/// `OutOfMemory` depends on the user's input, and `Gpu`, `Distributed` and `PeerExited` on the machines. The others are
/// bugs in a model's code.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot allocate {} MiB for a tensor", bytes >> 20)]
    OutOfMemory { bytes: usize },
    #[error("the GPU failed: {0}")]
    Gpu(String),
    #[error("{0}")]
    Distributed(String),
    #[error("another rank has stopped")]
    PeerExited,
    #[error("cannot resize {0}")]
    Resize(String),
    #[error("{operation}: expected shape {expected:?}, got {actual:?}")]
    Shape { operation: &'static str, expected: Shape, actual: Shape },
    #[error("cannot broadcast shapes {lhs:?} and {rhs:?}")]
    Broadcast { lhs: Shape, rhs: Shape },
    #[error("expected dtype {expected}, got {actual}")]
    DType { expected: DType, actual: DType },
    #[error("{operation}: expected an index below {length}, got {index}")]
    Index { operation: &'static str, index: usize, length: usize },
    #[error("{0}")]
    Argument(String),
    #[error("the exported value depends on no input, or on an operation without an ONNX node")]
    Untraced,
}

impl From<Error> for Finding {
    fn from(error: Error) -> Self {
        match error {
            Error::OutOfMemory { .. } => Self::out_of_memory(error),
            Error::Gpu(_) => Self::device_failure(error),
            Error::Distributed(_) | Error::PeerExited => Self::rank_failure(error),
            _ => Self::internal(error),
        }
    }
}

pub(crate) fn check_shape(operation: &'static str, expected: Shape, actual: Shape) -> Result<()> {
    if expected == actual { Ok(()) } else { Err(Error::Shape { operation, expected, actual }) }
}

/// Checks that `index < length`.
pub(crate) fn check_index(operation: &'static str, index: usize, length: usize) -> Result<()> {
    if index < length { Ok(()) } else { Err(Error::Index { operation, index, length }) }
}
