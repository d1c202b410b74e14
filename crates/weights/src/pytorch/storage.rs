//! PyTorch's storages, which are flat arrays in a file, and the tensors that view them.

use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;

use byteorder::{LE, ReadBytesExt};

use crate::entry::{StoredDType, TensorEntry, invalid_data};

/// A broadcast tensor has more elements than it stores. This limit keeps a small file from exhausting memory.
const MAX_BROADCAST_ELEMENTS: usize = 1 << 16;

pub struct Storage {
    pub dtype: StoredDType,
    /// Offsets in the file.
    pub byte_range: Range<u64>,
}

/// Returns the element type of a class such as `torch.cuda.FloatStorage`.
pub fn parse_storage_type(type_name: &str) -> Option<StoredDType> {
    Some(match type_name.rsplit('.').next()? {
        "FloatStorage" => StoredDType::F32,
        "HalfStorage" => StoredDType::F16,
        "BFloat16Storage" => StoredDType::Bf16,
        "DoubleStorage" => StoredDType::F64,
        "LongStorage" => StoredDType::other("i64", 8),
        "IntStorage" => StoredDType::other("i32", 4),
        "ShortStorage" => StoredDType::other("i16", 2),
        "CharStorage" => StoredDType::other("i8", 1),
        "ByteStorage" => StoredDType::other("u8", 1),
        "BoolStorage" => StoredDType::other("bool", 1),
        _ => return None,
    })
}

impl Storage {
    /// Reads a 64-bit element count, and seeks past the elements that follow it.
    pub fn read(reader: &mut (impl Read + Seek), type_name: &str) -> io::Result<Self> {
        let dtype = parse_storage_type(type_name)
            .ok_or_else(|| invalid_data(format!("unsupported storage type `{type_name}`")))?;
        let byte_count = reader.read_u64::<LE>()?.saturating_mul(dtype.get_element_size() as u64);
        let start = reader.stream_position()?;
        let end = reader.seek(SeekFrom::Start(start.saturating_add(byte_count)))?;
        Ok(Self { dtype, byte_range: start..end })
    }

    /// Returns `element_count` elements from the element `offset` on, or `None` if they are out of bounds.
    pub fn slice(&self, offset: usize, element_count: usize) -> Option<Self> {
        let element_size = self.dtype.get_element_size() as u64;
        let start = self.byte_range.start.checked_add((offset as u64).checked_mul(element_size)?)?;
        let end = start.checked_add((element_count as u64).checked_mul(element_size)?)?;
        (end <= self.byte_range.end).then(|| Self { dtype: self.dtype.clone(), byte_range: start..end })
    }
}

/// `offset` and `strides` are in elements.
pub struct TensorView {
    pub offset: usize,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
}

impl TensorView {
    pub const MAX_RANK: usize = 16;

    /// Returns the number of elements from the first that the view reads to the last.
    fn compute_span(&self) -> Option<usize> {
        if self.shape.contains(&0) {
            return Some(0);
        }
        let mut axes = self.shape.iter().zip(&self.strides);
        axes.try_fold(1, |span: usize, (length, &stride)| span.checked_add((length - 1).checked_mul(stride)?))
    }

    fn is_contiguous(&self) -> bool {
        let mut axes = self.shape.iter().zip(&self.strides).rev();
        let check_axis = |expected_stride: usize, (&length, &stride): (&usize, &usize)| {
            (length == 1 || stride == expected_stride).then_some(expected_stride.saturating_mul(length))
        };
        axes.try_fold(1, check_axis).is_some()
    }

    /// Returns `None` if the view reaches outside `storage`.
    pub fn into_entry(self, storage: &Storage) -> Option<TensorEntry> {
        let element_count = self.shape.iter().try_fold(1, |count: usize, &length| count.checked_mul(length))?;
        let span = self.compute_span()?;
        if self.shape.len() != self.strides.len() || element_count > span.max(MAX_BROADCAST_ELEMENTS) {
            return None;
        }
        let Storage { dtype, byte_range } = storage.slice(self.offset, span)?;
        let strides = (!self.is_contiguous()).then_some(self.strides);
        Some(TensorEntry { shape: self.shape, dtype, byte_range, strides, shard: None })
    }
}
