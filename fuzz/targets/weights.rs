//! The readers of safetensors files, PyTorch's archives and pickles, TensorFlow's indexes, Keras's files and
//! timm's configs.
#![no_main]

use checkrail_weights::{TimmConfig, WeightFile, compute_masked_crc32c};

/// Returns a TensorFlow index table with one block of `entries`, and valid checksums, which a fuzzer cannot generate.
fn build_table(entries: &[u8]) -> Vec<u8> {
    let encode_block = |content: &[u8]| {
        let block = [content, &[0; 5]].concat();
        [&block[..], &compute_masked_crc32c(&block).to_le_bytes()].concat()
    };
    let encode_varint = |value: usize| [value as u8 | 128, (value >> 7) as u8 | 128, (value >> 14) as u8];
    let index = [&[0, 0, 4, 0][..], &encode_varint(entries.len() + 4)].concat();
    let mut footer = [&[0, 0][..], &encode_varint(entries.len() + 9), &encode_varint(index.len() + 4)].concat();
    footer.resize(40, 0);
    [encode_block(entries), encode_block(&index), footer, 0xdb47_7524_8b80_fb57_u64.to_le_bytes().into()].concat()
}

/// Returns a tar archive in the first format of `torch.save`, with valid header checksums. `input` holds the content of its
/// members, separated by `~~`.
fn build_tar(input: &[u8]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    let mut rest = input;
    for name in ["storages", "tensors", "pickle"] {
        let length = rest.windows(2).position(|pair| pair == b"~~").unwrap_or(rest.len());
        let mut header = tar::Header::new_ustar();
        header.set_size(length as u64);
        builder.append_data(&mut header, name, &rest[..length]).unwrap();
        rest = rest.get(length + 2..).unwrap_or_default();
    }
    builder.into_inner().unwrap()
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("model.data-00000-of-00001"), [0; 64]).unwrap();
    let files = [
        ("weights", input),
        ("raw.index", input),
        ("model.index", &build_table(input)),
        ("legacy.pth", &build_tar(input)),
    ];
    for (name, content) in files {
        std::fs::write(directory.path().join(name), content).unwrap();
        let Ok(file) = WeightFile::open(&directory.path().join(name)) else { continue };
        for (name, entry) in &file.tensors {
            if let Ok(values) = file.read_tensor(name) {
                assert_eq!(values.len(), entry.shape.iter().product::<usize>());
            }
        }
    }
    let _ = TimmConfig::read(&directory.path().join("weights"));
});
