//! Audio containers. The tests write each one from its specification.

use checkrail_voice::audio::decode_file;
use rusty_opus::{Application, OpusEncoder};

use crate::support::{TestDirectory, synthesize_tones};

const SAMPLE_RATE: u32 = 16_000;

fn synthesize_pcm(text: &str) -> Vec<i16> {
    synthesize_tones(text, SAMPLE_RATE).iter().map(|sample| (32_767.0 * sample) as i16).collect()
}

/// Returns a 16-bit mono WAVE file with `chunks` before its `fmt ` chunk.
fn build_riff(magic: &[u8], riff_length: u32, chunks: &[u8], data_length: u32, pcm: &[i16]) -> Vec<u8> {
    let format = [16, 0x0001_0001, SAMPLE_RATE, 2 * SAMPLE_RATE, 0x0010_0002].map(u32::to_le_bytes).concat();
    let samples: Vec<u8> = pcm.iter().flat_map(|sample| sample.to_le_bytes()).collect();
    [
        magic,
        &riff_length.to_le_bytes(),
        b"WAVE",
        chunks,
        b"fmt ",
        &format,
        b"data",
        &data_length.to_le_bytes(),
        &samples,
    ]
    .concat()
}

fn build_rf64(pcm: &[i16]) -> Vec<u8> {
    let data_length = 2 * pcm.len() as u64;
    let lengths = [data_length + 84, data_length, pcm.len() as u64].map(u64::to_le_bytes).concat();
    let ds64 = [&b"ds64\x1c\0\0\0"[..], &lengths, &[0; 4]].concat();
    // A reader that ignores `ds64` decodes the trailing chunk as samples.
    [build_riff(b"RF64", u32::MAX, &ds64, u32::MAX, pcm), b"JUNK\x04\0\0\0abcd".into()].concat()
}

fn build_aiff(pcm: &[i16]) -> Vec<u8> {
    let build_chunk = |id: &[u8], content: &[u8]| [id, &(content.len() as u32).to_be_bytes(), content].concat();
    let rate_as_f80 = [0x40, 0x0c, 0xfa, 0, 0, 0, 0, 0, 0, 0];
    let common = [&[0, 1][..], &(pcm.len() as u32).to_be_bytes(), &[0, 16], &rate_as_f80].concat();
    let sample_data: Vec<u8> = [0; 4].iter().chain(pcm).flat_map(|sample| sample.to_be_bytes()).collect();
    build_chunk(b"FORM", &[b"AIFF".into(), build_chunk(b"COMM", &common), build_chunk(b"SSND", &sample_data)].concat())
}

fn encode_words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

fn build_atom(id: &str, parts: &[Vec<u8>]) -> Vec<u8> {
    let content = parts.concat();
    [encode_words(&[content.len() as u32 + 8]), id.into(), content].concat()
}

/// An M4A file with uncompressed ALAC frames.
fn build_m4a(pcm: &[i16]) -> Vec<u8> {
    const FRAME_LENGTH: u32 = 1600;
    let encode_frame = |samples: &[i16]| {
        // A single-channel element whose 23rd bit is the escape flag; the samples; the end element.
        let samples: String = samples.iter().map(|sample| format!("{sample:016b}")).collect();
        let bits = format!("{:023b}{samples}111000000", 1);
        (0..bits.len() / 8).map(|index| u8::from_str_radix(&bits[8 * index..][..8], 2).unwrap()).collect()
    };
    let frames: Vec<Vec<u8>> = pcm.chunks(FRAME_LENGTH as usize).map(encode_frame).collect();
    let frame_count = frames.len() as u32;
    let duration = frame_count * FRAME_LENGTH;
    let build_leaf = |id: &str, words: &[u32]| build_atom(id, &[encode_words(words)]);
    let file_type = build_atom("ftyp", &[b"M4A \0\0\0\0M4A isom".into()]);
    let cookie = build_leaf("alac", &[0, FRAME_LENGTH, 0x0010_280a, 0x0e01_00ff, 0, 0, SAMPLE_RATE]);
    let sample_entry = build_atom("alac", &[encode_words(&[0, 1, 0, 0, 0x0001_0010, 0, SAMPLE_RATE << 16]), cookie]);
    let sample_table = [
        build_atom("stsd", &[encode_words(&[0, 1]), sample_entry]),
        build_leaf("stts", &[0, 1, frame_count, FRAME_LENGTH]),
        build_leaf("stsc", &[0, 1, 1, frame_count, 1]),
        build_leaf("stsz", &[0, frames[0].len() as u32, frame_count]),
        build_leaf("stco", &[0, 1, file_type.len() as u32 + 8]),
    ];
    let media = [
        build_leaf("mdhd", &[0, 0, 0, SAMPLE_RATE, duration, 0x55c4_0000]),
        build_leaf("hdlr", &[0, 0, u32::from_be_bytes(*b"soun"), 0, 0, 0, 0]),
        build_atom("minf", &[build_leaf("smhd", &[0, 0]), build_atom("stbl", &sample_table)]),
    ];
    let track_header = build_atom("tkhd", &[encode_words(&[3, 0, 0, 1, 0, duration]), vec![0; 60]]);
    let movie_header = build_atom("mvhd", &[encode_words(&[0, 0, 0, SAMPLE_RATE, duration]), vec![0; 80]]);
    let movie = build_atom("moov", &[movie_header, build_atom("trak", &[track_header, build_atom("mdia", &media)])]);
    [file_type, build_atom("mdat", &frames), movie].concat()
}

fn build_ogg_page(packet: &[u8], flags: u8, granule_position: u64, page_index: u32) -> Vec<u8> {
    let lacing = [vec![255; packet.len() / 255], vec![(packet.len() % 255) as u8]].concat();
    let header = [&b"OggS\0"[..], &[flags], &granule_position.to_le_bytes(), &[1, 0, 0, 0], &page_index.to_le_bytes()];
    let mut page = [&header.concat()[..], &[0, 0, 0, 0, lacing.len() as u8], &lacing, packet].concat();
    let shift_bit = |crc: u32, _| crc << 1 ^ if crc >> 31 == 1 { 0x04c1_1db7 } else { 0 };
    let checksum = page.iter().fold(0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte) << 24, shift_bit));
    page[22..26].copy_from_slice(&checksum.to_le_bytes());
    page
}

fn build_ogg_opus(text: &str) -> Vec<u8> {
    const FRAME_LENGTH: usize = 960;
    // The delay of this encoder, in samples.
    const PRE_SKIP: u16 = 120;
    let mut waveform = synthesize_tones(text, 48_000);
    let end_position = waveform.len() + usize::from(PRE_SKIP);
    waveform.resize(end_position.next_multiple_of(FRAME_LENGTH), 0.0);
    let head = [&b"OpusHead\x01\x01"[..], &PRE_SKIP.to_le_bytes(), &48_000_u32.to_le_bytes(), &[0; 3]].concat();
    let mut file = [build_ogg_page(&head, 2, 0, 0), build_ogg_page(b"OpusTags\0\0\0\0\0\0\0\0", 0, 0, 1)].concat();
    let mut encoder = OpusEncoder::new(48_000, 1, Application::Audio).unwrap();
    for (index, frame) in waveform.as_chunks::<FRAME_LENGTH>().0.iter().enumerate() {
        let mut packet = [0; 1275];
        let length = encoder.encode(frame, FRAME_LENGTH, &mut packet).unwrap();
        let position = end_position.min((index + 1) * FRAME_LENGTH);
        let flags = if position == end_position { 4 } else { 0 };
        file.extend(build_ogg_page(&packet[..length], flags, position as u64, index as u32 + 2));
    }
    file
}

#[test]
fn lossless_containers_decode_to_the_exact_samples() {
    let test_dir = TestDirectory::new();
    let pcm = synthesize_pcm("a bad cab");
    let length = 2 * pcm.len() as u32;
    let files = [
        ("short-riff.wav", build_riff(b"RIFF", length + 32, b"", length, &pcm)),
        ("long-riff.wav", build_riff(b"RIFF", 3 * length, b"", length, &pcm)),
        ("unfinished.wav", build_riff(b"RIFF", 0, b"", 0, &pcm)),
        ("ffmpeg-pipe.wav", build_riff(b"RIFF", u32::MAX, b"", u32::MAX, &pcm)),
        ("sox-pipe.wav", build_riff(b"RIFF", 0x7fff_f024, b"", 0x7fff_f000, &pcm)),
        ("odd-chunk.wav", build_riff(b"RIFF", length + 48, b"LIST\x03\0\0\0abc\0", length, &pcm)),
        ("rf64.wav", build_rf64(&pcm)),
        ("clip.aif", build_aiff(&pcm)),
        ("clip.m4a", build_m4a(&pcm)),
    ];
    let expected: Vec<f32> = pcm.iter().map(|&sample| f32::from(sample) / 32_768.0).collect();
    for (name, bytes) in files {
        test_dir.write(name, bytes);
        let recording =
            decode_file(&test_dir.path(name), SAMPLE_RATE as usize).unwrap_or_else(|error| panic!("{name}: {error}"));
        assert!(recording.waveform == expected && !recording.is_damaged, "{name}");
    }
}

#[test]
fn a_data_length_that_contradicts_the_file_is_reported() {
    let test_dir = TestDirectory::new();
    let pcm = synthesize_pcm("a bad cab");
    for data_length in [pcm.len() as u32, 4 * pcm.len() as u32] {
        test_dir.write("clip.wav", build_riff(b"RIFF", data_length + 36, b"", data_length, &pcm));
        let recording = decode_file(&test_dir.path("clip.wav"), SAMPLE_RATE as usize).unwrap();
        assert!(recording.is_damaged);
        assert_eq!(recording.waveform.len(), pcm.len());
    }
}

#[test]
fn an_m4a_file_with_an_out_of_range_offset_is_a_finding() {
    let test_dir = TestDirectory::new();
    let mut bytes = build_m4a(&synthesize_pcm("cab"));
    // `stco` is the file's last atom. It becomes its 64-bit form, so it and the five atoms around it grow by 4 bytes.
    for id in ["moov", "trak", "mdia", "minf", "stbl", "stco"] {
        let offset = bytes.windows(4).rposition(|window| window == id.as_bytes()).unwrap();
        let length = u32::from_be_bytes(*bytes[..offset].last_chunk().unwrap());
        bytes[offset - 4..offset].copy_from_slice(&(length + 4).to_be_bytes());
    }
    bytes.splice(bytes.len() - 16.., [&b"co64"[..], &encode_words(&[0, 1, u32::MAX, 0])].concat());
    test_dir.write("data/a.m4a", bytes);
    test_dir.write("data/metadata.csv", "a|cab\n");
    test_dir.check_expecting_error("data").assert_finding("unreadable-clip", &["a.m4a", "none of its samples"]);
}

#[test]
fn opus_is_decoded_without_its_encoder_delay() {
    let test_dir = TestDirectory::new();
    test_dir.write("clip.opus", build_ogg_opus("a bad cab"));
    let recording = decode_file(&test_dir.path("clip.opus"), 48_000).unwrap();
    let expected = synthesize_tones("a bad cab", 48_000);
    assert_eq!(recording.waveform.len(), expected.len());
    let error_energy: f32 =
        recording.waveform.iter().zip(&expected).map(|(actual, expected)| (actual - expected).powi(2)).sum();
    let energy: f32 = expected.iter().map(|sample| sample * sample).sum();
    assert!(error_energy < 0.1 * energy, "{error_energy} of {energy}");
}

#[test]
fn every_container_is_accepted_as_speech_data() {
    let test_dir = TestDirectory::new();
    test_dir.write("data/0.aiff", build_aiff(&synthesize_pcm("a bad cab")));
    test_dir.write("data/1.m4a", build_m4a(&synthesize_pcm("dab a bed")));
    test_dir.write("data/2.opus", build_ogg_opus("a face"));
    test_dir.write("data/3.rf64", build_rf64(&synthesize_pcm("cede")));
    test_dir.write("data/list.csv", "0,a bad cab\n1,dab a bed\n2,a face\n3,cede\n");
    let output = test_dir.check("data");
    output.assert_clip_count(4).assert_no_finding("unreadable-clip");
}
