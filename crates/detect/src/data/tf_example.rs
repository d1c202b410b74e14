//! The framing of TFRecord files, and the `tf.train.Example` messages in them.
//!
//! A record is its length (8 bytes), that length's checksum (4), the example, and the example's checksum (4).

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;

use prost::Message;
use prost::bytes::Bytes;

#[derive(Message)]
pub struct Example {
    #[prost(message, required, tag = 1)]
    features: Features,
}

#[derive(Message)]
struct Features {
    #[prost(map = "string, message", tag = 1)]
    by_name: HashMap<String, Feature>,
}

#[derive(Clone, PartialEq, Message)]
struct Feature {
    #[prost(message, required, tag = 1)]
    bytes: BytesList,
    #[prost(message, required, tag = 2)]
    floats: FloatList,
    #[prost(message, required, tag = 3)]
    integers: IntegerList,
}

#[derive(Clone, PartialEq, Message)]
struct BytesList {
    #[prost(bytes = "bytes", repeated, tag = 1)]
    values: Vec<Bytes>,
}

#[derive(Clone, PartialEq, Message)]
struct FloatList {
    #[prost(float, repeated, tag = 1)]
    values: Vec<f32>,
}

#[derive(Clone, PartialEq, Message)]
struct IntegerList {
    #[prost(int64, repeated, tag = 1)]
    values: Vec<i64>,
}

impl Example {
    pub fn get_bytes(&self, key: &str) -> &[Bytes] {
        self.features.by_name.get(key).map_or(&[], |feature| &feature.bytes.values)
    }

    pub fn get_floats(&self, key: &str) -> &[f32] {
        self.features.by_name.get(key).map_or(&[], |feature| &feature.floats.values)
    }

    pub fn get_integers(&self, key: &str) -> &[i64] {
        self.features.by_name.get(key).map_or(&[], |feature| &feature.integers.values)
    }

    pub fn get_text(&self, key: &str, index: usize) -> String {
        self.get_bytes(key).get(index).map(|bytes| String::from_utf8_lossy(bytes).into()).unwrap_or_default()
    }
}

fn compute_checksum(bytes: &[u8]) -> [u8; 4] {
    checkrail_weights::compute_masked_crc32c(bytes).to_le_bytes()
}

pub fn read_length(reader: &mut impl Read) -> io::Result<u64> {
    let mut length = [0; 8];
    let mut stored_checksum = [0; 4];
    reader.read_exact(&mut length).and_then(|()| reader.read_exact(&mut stored_checksum))?;
    if compute_checksum(&length) == stored_checksum {
        Ok(u64::from_le_bytes(length))
    } else {
        Err(io::Error::other("its length has a wrong checksum"))
    }
}

/// Consumes `length` bytes and their checksum, even if they are invalid.
pub fn read_example(reader: &mut impl Read, length: u64) -> io::Result<Example> {
    let mut bytes = Vec::with_capacity(length.min(1 << 26) as usize);
    let mut stored_checksum = [0; 4];
    reader.take(length).read_to_end(&mut bytes).and_then(|_| reader.read_exact(&mut stored_checksum))?;
    if compute_checksum(&bytes) != stored_checksum {
        return Err(io::Error::other("its checksum is wrong"));
    }
    Example::decode(Bytes::from(bytes)).map_err(io::Error::other)
}

/// Returns the first value of the feature `key` in the example at `range` of the file, or no bytes if it has none.
pub fn read_embedded_bytes(path: &Path, range: Range<u64>, key: &str) -> io::Result<Vec<u8>> {
    let mut file = File::open(path)?;
    file.seek(SeekFrom::Start(range.start))?;
    let example = read_example(&mut file, range.end - range.start)?;
    Ok(example.get_bytes(key).first().map(|bytes| bytes.to_vec()).unwrap_or_default())
}
