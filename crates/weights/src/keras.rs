//! Keras's HDF5 files. Every HDF5 dataset is a tensor, whose key is its path.

use std::io;

use hdf5_reader::{Datatype, Hdf5File};

use crate::entry::{StoredDType, TensorEntry, TensorIndex, invalid_data};

pub const MAGIC: &[u8] = b"\x89HDF\r\n\x1a\n";
/// Links between groups may form a cycle.
const MAX_GROUPS: usize = 20_000;
const MAX_DEPTH: usize = 32;
/// Weights compress poorly, so a tensor with more elements for each byte of the file has a corrupt header.
const MAX_ELEMENTS_PER_BYTE: u64 = 64;

pub fn read_index(file: &Hdf5File, file_length: u64) -> io::Result<TensorIndex> {
    let mut tensors = TensorIndex::new();
    let mut pending_groups = vec![(String::new(), 0, file.root_group().map_err(invalid_data)?)];
    let mut group_count = 0;
    while let Some((path, depth, group)) = pending_groups.pop() {
        let (subgroups, datasets) = group.members().map_err(invalid_data)?;
        group_count += subgroups.len();
        if group_count > MAX_GROUPS || depth > MAX_DEPTH {
            return Err(invalid_data(format!(
                "it has more than {MAX_GROUPS} groups, or groups nested more than {MAX_DEPTH} deep"
            )));
        }
        pending_groups
            .extend(subgroups.into_iter().map(|group| (format!("{path}{}/", group.name()), depth + 1, group)));
        for dataset in datasets {
            let key = format!("{path}{}", dataset.name());
            let dtype = match dataset.dtype() {
                Datatype::FloatingPoint { size: 4, .. } => StoredDType::F32,
                Datatype::FloatingPoint { size: 8, .. } => StoredDType::F64,
                _ => StoredDType::other("other", 0),
            };
            let element_count = dataset.shape().iter().fold(1, |count: u64, &length| count.saturating_mul(length));
            if element_count > file_length.saturating_mul(MAX_ELEMENTS_PER_BYTE) {
                return Err(invalid_data(format!("{key} is larger than the file")));
            }
            let shape = dataset.shape().iter().map(|&length| length as usize).collect();
            tensors.insert(key, TensorEntry { shape, dtype, byte_range: 0..0, strides: None, shard: None });
        }
    }
    Ok(tensors)
}

pub fn read_tensor(file: &Hdf5File, key: &str, dtype: &StoredDType) -> io::Result<Vec<f32>> {
    let dataset = file.dataset(key).map_err(invalid_data)?;
    Ok(match dtype {
        StoredDType::F64 => {
            dataset.read_array::<f64>().map_err(invalid_data)?.iter().map(|&value| value as f32).collect()
        }
        _ => dataset.read_array::<f32>().map_err(invalid_data)?.into_iter().collect(),
    })
}
