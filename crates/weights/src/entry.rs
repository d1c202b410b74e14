//! The index entry of a stored tensor, which the reader of every format produces.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io;
use std::ops::Range;
use std::path::PathBuf;

/// The tensors of a file, by key.
pub(crate) type TensorIndex = BTreeMap<String, TensorEntry>;

/// The element type of a stored tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StoredDType {
    F32,
    F16,
    Bf16,
    F64,
    /// A type that is listed but never loaded.
    Other {
        name: String,
        element_size: usize,
    },
}

impl StoredDType {
    pub(crate) fn other(name: &str, element_size: usize) -> Self {
        Self::Other { name: name.into(), element_size }
    }

    pub fn get_name(&self) -> String {
        match self {
            Self::Other { name, .. } => name.clone(),
            float => format!("{float:?}").to_lowercase(),
        }
    }

    /// Returns the size of an element in bytes.
    pub(crate) fn get_element_size(&self) -> usize {
        match self {
            Self::F16 | Self::Bf16 => 2,
            Self::F32 => 4,
            Self::F64 => 8,
            Self::Other { element_size, .. } => *element_size,
        }
    }
}

#[derive(Clone, Debug)]
pub struct TensorEntry {
    pub shape: Vec<usize>,
    pub dtype: StoredDType,
    /// The offsets of the tensor's data in its file.
    pub(crate) byte_range: Range<u64>,
    /// In elements; `None` for row-major order.
    pub(crate) strides: Option<Vec<usize>>,
    pub(crate) shard: Option<Shard>,
}

/// The file that holds a TensorFlow variable, and the checksum of the variable's bytes.
#[derive(Clone, Debug)]
pub(crate) struct Shard {
    pub path: PathBuf,
    pub checksum: u32,
}

pub(crate) fn invalid_data(cause: impl Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.to_string())
}
