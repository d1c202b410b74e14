//! Writing checkpoints, which are safetensors files with metadata and a checksum.

use std::borrow::Cow;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::Path;

use checkrail_engine::{Param, Tensor};
use checkrail_findings::{Finding, Result, write_atomically};
use serde::Serialize;
use serde_json::json;

use crate::layout::{get_pytorch_shape, to_pytorch_layout};
use crate::safetensors_header::{CHECKSUM_KEY, CHECKSUM_RANGE, LENGTH_PREFIX_BYTES, METADATA_KEY};

pub enum CheckpointTensor<'a> {
    /// A model's parameter, which is stored in PyTorch's layout.
    Weight(&'a Param),
    /// A key and a tensor that only checkrail reads, which is stored in the engine's layout.
    State(String, &'a Tensor),
}

/// Replaces the file at `path` atomically. `tensors` are converted and written one at a time, to limit memory use.
pub fn save_checkpoint(path: &Path, metadata: &impl Serialize, tensors: &[CheckpointTensor]) -> Result<()> {
    let metadata = serde_json::to_string(metadata).map_err(|cause| Finding::cannot_write(path, cause))?;
    let mut header = json!({"__metadata__": {CHECKSUM_KEY: "00000000", METADATA_KEY: metadata}});
    let mut offset = 0;
    for tensor in tensors {
        let (key, shape) = match tensor {
            CheckpointTensor::Weight(param) => (&param.name, get_pytorch_shape(param)),
            CheckpointTensor::State(key, tensor) => (key, tensor.shape().to_vec()),
        };
        let byte_count = size_of::<f32>() * shape.iter().product::<usize>();
        header[key] = json!({"dtype": "F32", "shape": shape, "data_offsets": [offset, offset + byte_count]});
        offset += byte_count;
    }
    let mut header = header.to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    write_atomically(path, |file| {
        let mut hasher = crc32fast::Hasher::new();
        file.write_all(&(header.len() as u64).to_le_bytes())?;
        file.write_all(&header)?;
        hasher.update(&header);
        for tensor in tensors {
            let values = match tensor {
                CheckpointTensor::Weight(param) => to_pytorch_layout(param).map(Cow::from),
                CheckpointTensor::State(_, tensor) => tensor.as_f32_slice().map(Cow::from),
            };
            let values = values.map_err(io::Error::other)?;
            file.write_all(bytemuck::cast_slice(&values))?;
            hasher.update(bytemuck::cast_slice(&values));
        }
        file.seek(SeekFrom::Start(LENGTH_PREFIX_BYTES + CHECKSUM_RANGE.start as u64))?;
        write!(file, "{:08x}", hasher.finalize())
    })
}
