//! The first format of `torch.save`: a tar archive with the members `storages`, `tensors` and `pickle`. torchvision's
//! original ImageNet weights have it. The layout is that which `legacy_load` in `torch/serialization.py` reads.

use std::collections::HashMap;
use std::io::{self, BufRead, Seek, SeekFrom};

use byteorder::{LE, ReadBytesExt};

use super::Archive;
use super::storage::{Storage, TensorView};
use crate::entry::{TensorEntry, invalid_data};
use crate::pickle::Pickle;

const MAGIC_OFFSET: usize = 257;

pub fn is_tar(start: &[u8]) -> bool {
    start.get(MAGIC_OFFSET..).is_some_and(|rest| rest.starts_with(b"ustar"))
}

pub(super) fn read_tar(mut reader: impl BufRead + Seek) -> io::Result<Archive> {
    let mut member_offsets = HashMap::new();
    for member in tar::Archive::new(&mut reader).entries_with_seek()? {
        let member = member?;
        member_offsets.insert(member.path_bytes().into_owned(), member.raw_file_position());
    }
    let find_member = |name: &str| {
        let offset = member_offsets.get(name.as_bytes()).copied().map(SeekFrom::Start);
        offset
            .ok_or_else(|| invalid_data(format!("it is a tar file without the `{name}` member that torch.save writes")))
    };
    reader.seek(find_member("storages")?)?;
    let storages = read_storages(&mut reader)?;
    reader.seek(find_member("tensors")?)?;
    let tensors = read_tensors(&mut reader, &storages)?;
    reader.seek(find_member("pickle")?)?;
    Ok(Archive { pickle: Pickle::read(&mut reader)?, storages, tensors })
}

fn read_record_count(reader: &mut impl BufRead) -> io::Result<usize> {
    let pickle = Pickle::read(reader)?;
    pickle.get_usize(pickle.root).ok_or_else(|| invalid_data("a tar member does not start with a record count"))
}

/// Each record is the pickle `(key, device, type)` and the data. A pickled list of views of them follows.
fn read_storages(reader: &mut (impl BufRead + Seek)) -> io::Result<HashMap<String, Storage>> {
    let mut storages = HashMap::new();
    for index in 0..read_record_count(reader)? {
        let header = Pickle::read(reader)?;
        let parse_header = || {
            let &[key, _, storage_type] = header.get_sequence(header.root) else { return None };
            header.get_key(key).zip(header.get_text(storage_type))
        };
        let (key, type_name) = parse_header().ok_or_else(|| invalid_data(format!("storage {index} is malformed")))?;
        storages.insert(key, Storage::read(reader, type_name)?);
    }
    let views = Pickle::read(reader)?;
    for (index, &view) in views.get_sequence(views.root).iter().enumerate() {
        let parse_view = || {
            let &[key, root_key, offset, element_count] = views.get_sequence(view) else { return None };
            let root = storages.get(&views.get_key(root_key)?)?;
            views.get_key(key).zip(root.slice(views.get_usize(offset)?, views.get_usize(element_count)?))
        };
        let (key, storage) = parse_view().ok_or_else(|| invalid_data(format!("storage view {index} is malformed")))?;
        storages.insert(key, storage);
    }
    Ok(storages)
}

/// Reads a 32-bit rank with 4 bytes of padding, and then the shape, the strides and the offset as 64-bit integers.
fn read_view(reader: &mut impl BufRead) -> io::Result<TensorView> {
    let rank = reader.read_u32::<LE>()? as usize;
    reader.read_u32::<LE>()?;
    if rank > TensorView::MAX_RANK {
        return Err(invalid_data(format!("a tensor's rank must be at most {}, got {rank}", TensorView::MAX_RANK)));
    }
    let mut read_size = || usize::try_from(reader.read_u64::<LE>()?).map_err(invalid_data);
    let shape = (0..rank).map(|_| read_size()).collect::<io::Result<_>>()?;
    let strides = (0..rank).map(|_| read_size()).collect::<io::Result<_>>()?;
    Ok(TensorView { shape, strides, offset: read_size()? })
}

/// Each record is the pickle `(key, storage_key, type)` and a view.
fn read_tensors(
    reader: &mut impl BufRead,
    storages: &HashMap<String, Storage>,
) -> io::Result<HashMap<String, TensorEntry>> {
    let mut tensors = HashMap::new();
    for index in 0..read_record_count(reader)? {
        let header = Pickle::read(reader)?;
        let view = read_view(reader)?;
        // Before PyTorch 0.4, rank 0 meant an empty tensor, which has no storage.
        if view.shape.is_empty() {
            continue;
        }
        let parse_tensor = || {
            let &[key, storage_key, _] = header.get_sequence(header.root) else { return None };
            header.get_key(key).zip(view.into_entry(storages.get(&header.get_key(storage_key)?)?))
        };
        let (key, entry) =
            parse_tensor().ok_or_else(|| invalid_data(format!("tensor {index} is outside its storage")))?;
        tensors.insert(key, entry);
    }
    Ok(tensors)
}
