//! WAV and RF64 files, whose length fields are often wrong or absent, as well-formed WAV streams.

use std::fs::File;
use std::io::{self, Chain, Cursor, Read, Seek, SeekFrom, Take};

/// Writers that cannot seek back put a placeholder of at least this value in the length fields.
const MIN_PLACEHOLDER_LENGTH: u64 = 0x7fff_0000;
const MAX_FORMAT_CHUNK_BYTES: u64 = 1 << 16;
const MAX_CHUNK_COUNT: usize = 10_000;
/// Fewer bytes than this after the `data` chunk are padding, whatever their content.
const MAX_PADDING_BYTES: u64 = 1024;

pub struct WavStream {
    /// A header with only the `fmt ` and `data` chunks, and then the samples.
    pub bytes: Chain<Cursor<Vec<u8>>, Take<File>>,
    /// The `data` chunk declares fewer samples than the file contains.
    pub is_damaged: bool,
}

struct ChunkHeader {
    id: [u8; 4],
    length: u64,
}

fn read_chunk_header(file: &mut File) -> io::Result<ChunkHeader> {
    let id = read_array(file)?;
    Ok(ChunkHeader { id, length: u32::from_le_bytes(read_array(file)?).into() })
}

fn read_array<const LENGTH: usize>(file: &mut File) -> io::Result<[u8; LENGTH]> {
    let mut bytes = [0; LENGTH];
    file.read_exact(&mut bytes).map(|()| bytes)
}

/// Returns whether `file` starts with the header of a WAV, RF64 or BW64 file, and rewinds it.
pub fn is_wav(file: &mut File) -> io::Result<bool> {
    let header: [u8; 12] = read_array(file).unwrap_or_default();
    file.rewind()?;
    Ok(matches!(&header[..4], b"RIFF" | b"RF64" | b"BW64") && &header[8..] == b"WAVE")
}

/// Returns whether the bytes from `offset` on are samples that the `data` chunk's length excludes.
fn has_samples_at(file: &mut File, offset: u64, file_length: u64) -> io::Result<bool> {
    if file_length.saturating_sub(offset) <= MAX_PADDING_BYTES {
        return Ok(false);
    }
    // Not every writer pads a chunk of odd length.
    for start in [offset, offset.next_multiple_of(2)] {
        file.seek(SeekFrom::Start(start))?;
        let ChunkHeader { id, length } = read_chunk_header(file)?;
        let is_chunk = id.iter().all(|byte| (b' '..=b'~').contains(byte)) && length <= file_length - start;
        if is_chunk || id.starts_with(b"ID3") || &id == b"APET" {
            return Ok(false);
        }
    }
    Ok(true)
}

fn build_header(format_chunk: &[u8], data_length: u64) -> Vec<u8> {
    let encode_length = |length: u64| u32::try_from(length).unwrap_or(u32::MAX).to_le_bytes();
    let format_length = encode_length(format_chunk.len() as u64);
    let padding = &[0][..format_chunk.len() % 2];
    // A RIFF length of 2^32 - 1 means that it is unknown.
    let riff_header = b"RIFF\xff\xff\xff\xffWAVEfmt ";
    [&riff_header[..], &format_length, format_chunk, padding, b"data", &encode_length(data_length)].concat()
}

/// Returns the stream of a `file` for which [`is_wav`] holds. The RIFF length is ignored.
pub fn open_wav(mut file: File) -> io::Result<WavStream> {
    let file_length = file.metadata()?.len();
    let mut offset = 12;
    let mut format_chunk = Vec::new();
    let mut rf64_data_length = None;
    for _ in 0..MAX_CHUNK_COUNT {
        file.seek(SeekFrom::Start(offset))?;
        let Ok(ChunkHeader { id, length }) = read_chunk_header(&mut file) else { break };
        offset += 8;
        match &id {
            b"fmt " => {
                format_chunk.clear();
                file.by_ref().take(length.min(MAX_FORMAT_CHUNK_BYTES)).read_to_end(&mut format_chunk)?;
            }
            // EBU Tech 3306: the 64-bit lengths of the RIFF chunk and of the `data` chunk.
            b"ds64" => {
                file.seek_relative(8)?;
                rf64_data_length = Some(u64::from_le_bytes(read_array(&mut file)?));
            }
            b"data" => {
                let available_length = file_length.saturating_sub(offset);
                let declared_length = rf64_data_length.filter(|_| length == u64::from(u32::MAX)).unwrap_or(length);
                let is_streamed =
                    declared_length == 0 || declared_length >= MIN_PLACEHOLDER_LENGTH.max(available_length);
                let is_damaged = !is_streamed && has_samples_at(&mut file, offset + declared_length, file_length)?;
                let data_length = if is_streamed || is_damaged { available_length } else { declared_length };
                file.seek(SeekFrom::Start(offset))?;
                let bytes = Cursor::new(build_header(&format_chunk, data_length)).chain(file.take(data_length));
                return Ok(WavStream { bytes, is_damaged });
            }
            _ => {}
        }
        offset += length.next_multiple_of(2);
    }
    Err(io::Error::other("it has no `data` chunk"))
}
