//! The header of a safetensors file, with the metadata and the checksum that a checkpoint adds to it.

use std::io::{self, BufRead};
use std::ops::Range;

use byteorder::{LE, ReadBytesExt};
use safetensors::Dtype;

use crate::entry::{StoredDType, TensorEntry, TensorIndex, invalid_data};

pub const METADATA_KEY: &str = "checkrail";
pub const CHECKSUM_KEY: &str = "crc32";
/// The size of the integer that starts the file and gives the length of the header.
pub const LENGTH_PREFIX_BYTES: u64 = 8;
/// The offsets of the checksum's digits in the header. The checksum is computed with zeros there.
pub const CHECKSUM_RANGE: Range<usize> = {
    let start = r#"{"__metadata__":{"crc32":""#.len();
    start..start + 8
};
const MAX_HEADER_BYTES: u64 = 100 << 20;

pub struct Header {
    pub tensors: TensorIndex,
    /// The JSON of a checkpoint's metadata.
    pub metadata_json: Option<String>,
}

/// Whether a file whose first bytes are `start` has a safetensors header.
pub fn is_safetensors(start: &[u8]) -> bool {
    start.get(LENGTH_PREFIX_BYTES as usize) == Some(&b'{')
}

/// Reads the header of a file of `file_length` bytes, and verifies the checksum of a checkpoint.
pub fn read_header(mut reader: impl BufRead, file_length: u64) -> io::Result<Header> {
    let header_length = reader.read_u64::<LE>()?;
    if header_length > MAX_HEADER_BYTES.min(file_length) {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let mut header_bytes = vec![0; header_length as usize];
    reader.read_exact(&mut header_bytes)?;
    let header: safetensors::tensor::Metadata = serde_json::from_slice(&header_bytes).map_err(invalid_data)?;
    let data_offset = LENGTH_PREFIX_BYTES + header_length;
    if data_offset.checked_add(header.data_len() as u64) != Some(file_length) {
        return Err(invalid_data(format!(
            "it has {file_length} bytes, and its header declares {} bytes of tensor data after offset {data_offset}",
            header.data_len()
        )));
    }
    let get_metadata_value = |key: &str| header.metadata().as_ref()?.get(key);
    // Another tool may have rewritten the header. The checksum is valid only at the offset where it was written.
    if let Some(checksum) = get_metadata_value(CHECKSUM_KEY)
        && header_bytes.get(CHECKSUM_RANGE) == Some(checksum.as_bytes())
    {
        header_bytes[CHECKSUM_RANGE].fill(b'0');
        if compute_checksum(&header_bytes, reader)? != *checksum {
            return Err(invalid_data("its checksum is wrong"));
        }
    }
    let tensors = header.tensors().into_iter().map(|(key, info)| {
        let dtype = match info.dtype {
            Dtype::F32 => StoredDType::F32,
            Dtype::F16 => StoredDType::F16,
            Dtype::BF16 => StoredDType::Bf16,
            Dtype::F64 => StoredDType::F64,
            dtype => StoredDType::other(&dtype.to_string().to_lowercase(), dtype.bitsize() / 8),
        };
        let (start, end) = info.data_offsets;
        let byte_range = data_offset + start as u64..data_offset + end as u64;
        (key, TensorEntry { shape: info.shape.clone(), dtype, byte_range, strides: None, shard: None })
    });
    Ok(Header { tensors: tensors.collect(), metadata_json: get_metadata_value(METADATA_KEY).cloned() })
}

fn compute_checksum(header_bytes: &[u8], mut data: impl BufRead) -> io::Result<String> {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(header_bytes);
    while let chunk @ [_, ..] = data.fill_buf()? {
        hasher.update(chunk);
        let byte_count = chunk.len();
        data.consume(byte_count);
    }
    Ok(format!("{:08x}", hasher.finalize()))
}
