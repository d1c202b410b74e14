//! TensorFlow checkpoints. `PREFIX.index` is a LevelDB table that maps each variable's name to a byte range in a shard,
//! such as `PREFIX.data-00000-of-00001`.

use std::io;
use std::path::{Path, PathBuf};

use prost::Message;
use prost::encoding::decode_varint;

use crate::entry::{Shard, StoredDType, TensorEntry, TensorIndex, invalid_data};

/// The last bytes of a LevelDB table.
pub const MAGIC: [u8; 8] = 0xdb47_7524_8b80_fb57_u64.to_le_bytes();
const FOOTER_BYTES: usize = 48;
/// The size limit of an index, both compressed and decompressed.
pub const MAX_INDEX_BYTES: usize = 100 << 20;

#[derive(Message)]
struct BundleHeader {
    #[prost(uint32, tag = 1)]
    shard_count: u32,
    #[prost(bool, tag = 2)]
    big_endian: bool,
}

#[derive(Message)]
struct BundleEntry {
    #[prost(uint32, tag = 1)]
    dtype: u32,
    #[prost(message, required, tag = 2)]
    shape: TensorShape,
    #[prost(uint32, tag = 3)]
    shard: u32,
    #[prost(uint64, tag = 4)]
    offset: u64,
    #[prost(uint64, tag = 5)]
    size: u64,
    #[prost(fixed32, tag = 6)]
    checksum: u32,
    #[prost(bytes = "vec", repeated, tag = 7)]
    slices: Vec<Vec<u8>>,
}

#[derive(Message)]
struct TensorShape {
    #[prost(message, repeated, tag = 2)]
    axes: Vec<Axis>,
}

#[derive(Message)]
struct Axis {
    #[prost(uint64, tag = 1)]
    length: u64,
}

/// Returns the checksum that TensorFlow stores in checkpoints and TFRecord files.
pub fn compute_masked_crc32c(bytes: &[u8]) -> u32 {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8)
}

/// Returns the index file of the checkpoint that `path` identifies. `path` is the checkpoint's prefix, any of its
/// files, or a directory, whose checkpoint with the highest step is chosen.
pub fn find_tensorflow_index(path: &Path) -> Option<PathBuf> {
    if path.is_dir() {
        let parse_step = |path: &PathBuf| {
            let mut digit_runs = path.file_stem()?.to_str()?.rsplit(|character: char| !character.is_ascii_digit());
            digit_runs.find_map(|digits| digits.parse::<u64>().ok())
        };
        let paths = path.read_dir().ok()?.flatten().map(|entry| entry.path());
        return paths
            .filter(|path| path.extension().is_some_and(|extension| extension == "index"))
            .max_by_key(|path| (parse_step(path), path.clone()));
    }
    let extension = path.extension().unwrap_or_default().to_string_lossy();
    let is_checkpoint_file = matches!(&*extension, "index" | "meta") || extension.starts_with("data-");
    let index_path = if is_checkpoint_file { path.with_extension("index") } else { path.with_added_extension("index") };
    Some(index_path).filter(|index_path| index_path.is_file() && (is_checkpoint_file || !path.exists()))
}

fn take_bytes<'a>(bytes: &mut &'a [u8], count: usize) -> io::Result<&'a [u8]> {
    bytes.split_off(..count).ok_or(io::ErrorKind::UnexpectedEof.into())
}

fn read_varint(bytes: &mut &[u8]) -> io::Result<usize> {
    decode_varint(bytes).map(|number| number as usize).map_err(invalid_data)
}

struct TableRecord {
    key: Vec<u8>,
    value: Vec<u8>,
}

/// Returns the records of the block of `table` that `handle` points to, and subtracts their size from
/// `remaining_bytes`.
fn read_block(table: &[u8], mut handle: &[u8], remaining_bytes: &mut usize) -> io::Result<Vec<TableRecord>> {
    let mut reserve_bytes = |byte_count: usize| -> io::Result<()> {
        *remaining_bytes =
            remaining_bytes.checked_sub(byte_count).ok_or_else(|| invalid_data("its index is larger than 100 MiB"))?;
        Ok(())
    };
    let offset = read_varint(&mut handle)?;
    let length = read_varint(&mut handle)?;
    let mut rest = table.get(offset..).unwrap_or_default();
    // One byte for the compression type follows the block.
    let stored = take_bytes(&mut rest, length.saturating_add(1))?;
    let checksum = take_bytes(&mut rest, 4)?;
    reserve_bytes(stored.len())?;
    if compute_masked_crc32c(stored).to_le_bytes() != checksum {
        return Err(invalid_data("a checksum of its index is wrong"));
    }
    let content = match stored.split_at(length) {
        (uncompressed, [0]) => uncompressed.to_vec(),
        (compressed, _) => {
            reserve_bytes(snap::raw::decompress_len(compressed)?)?;
            snap::raw::Decoder::new().decompress_vec(compressed)?
        }
    };
    // The block ends with the offsets of its restart points and their count, as 32-bit integers.
    let restart_count = content.last_chunk().map_or(0, |&count| u32::from_le_bytes(count) as usize);
    let mut rest = &content[..content.len().saturating_sub(4 * restart_count + 4)];
    let mut records = Vec::new();
    let mut key = Vec::new();
    while !rest.is_empty() {
        // A key is stored as the length of the prefix that it shares with the previous key, and its suffix.
        let prefix_length = read_varint(&mut rest)?;
        let suffix_length = read_varint(&mut rest)?;
        let value_length = read_varint(&mut rest)?;
        key.truncate(prefix_length);
        key.extend(take_bytes(&mut rest, suffix_length)?);
        reserve_bytes(key.len() + size_of::<TensorEntry>())?;
        records.push(TableRecord { key: key.clone(), value: take_bytes(&mut rest, value_length)?.to_vec() });
    }
    Ok(records)
}

/// `code` is a value of TensorFlow's `DataType` enum.
fn parse_dtype(code: u32) -> StoredDType {
    match code {
        1 => StoredDType::F32,
        2 => StoredDType::F64,
        14 => StoredDType::Bf16,
        19 => StoredDType::F16,
        3 => StoredDType::other("i32", 4),
        9 => StoredDType::other("i64", 8),
        7 => StoredDType::other("string", 0),
        10 => StoredDType::other("bool", 1),
        _ => StoredDType::other(&format!("type {code}"), 0),
    }
}

/// Returns the variables of the index file at `path`, whose content is `table`.
pub fn read_index(path: &Path, table: &[u8]) -> io::Result<TensorIndex> {
    let mut footer = table
        .get(table.len().wrapping_sub(FOOTER_BYTES)..)
        .filter(|footer| footer.ends_with(&MAGIC))
        .ok_or(io::ErrorKind::UnexpectedEof)?;
    // Skips the handle of the table's metadata block, which precedes that of its index block.
    read_varint(&mut footer).and_then(|_| read_varint(&mut footer))?;
    let mut remaining_bytes = MAX_INDEX_BYTES;
    let mut header = BundleHeader::default();
    let mut tensors = TensorIndex::new();
    for TableRecord { value: handle, .. } in read_block(table, footer, &mut remaining_bytes)? {
        for TableRecord { key, value } in read_block(table, &handle, &mut remaining_bytes)? {
            if key.is_empty() {
                header = BundleHeader::decode(&*value)?;
                continue;
            }
            let BundleEntry { dtype, shape, shard, offset, size, checksum, slices } = BundleEntry::decode(&*value)?;
            let shape: Vec<usize> = shape.axes.iter().map(|axis| axis.length as usize).collect();
            let mut dtype = parse_dtype(dtype);
            let expected_size =
                shape.iter().fold(dtype.get_element_size(), |size, &length| size.saturating_mul(length));
            if header.big_endian || !slices.is_empty() {
                dtype = StoredDType::other("partitioned or big-endian", 0);
            } else if expected_size as u64 != size && !matches!(dtype, StoredDType::Other { .. }) {
                return Err(invalid_data(format!(
                    "a variable of shape {shape:?} must have {expected_size} bytes, got {size}"
                )));
            }
            let shard_path = path.with_extension(format!("data-{shard:05}-of-{:05}", header.shard_count));
            let shard = Some(Shard { path: shard_path, checksum });
            let entry =
                TensorEntry { shape, dtype, byte_range: offset..offset.saturating_add(size), strides: None, shard };
            tensors.insert(String::from_utf8_lossy(&key).into(), entry);
        }
    }
    Ok(tensors)
}
