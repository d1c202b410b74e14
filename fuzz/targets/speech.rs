//! The input as an audio file in any container, and as a transcript in each format.
#![no_main]

use std::fs;

use checkrail_voice::audio::{AudioReader, Segment, decode_file};
use checkrail_voice::data::{DatasetIndex, ReadOptions, Rules, is_speech};

const KALDI_FILES: [&str; 4] = ["wav.scp", "text", "segments", "utt2spk"];

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let directory = tempfile::tempdir().unwrap();
    let write_file = |name: &str, bytes: &[u8]| {
        let path = directory.path().join(name);
        fs::write(&path, bytes).unwrap();
        path
    };
    let clip = write_file("a.wav", input);
    if let Ok(recording) = decode_file(&clip, 8000) {
        assert!(recording.waveform.iter().all(|sample| sample.is_finite()));
    }
    if let Ok(mut reader) = AudioReader::open(&clip, Some(input.len() % 2)) {
        for segment in [Segment::from_seconds(0.01, Some(0.05)), Segment::from_seconds(0.03, None)] {
            let _ = reader.read_segment(segment.unwrap(), reader.sample_rate);
        }
    }

    let selection_options =
        ReadOptions { speaker: Some("x".into()), text_column: Some("2".into()), ..ReadOptions::default() };
    let read_index = |path: &std::path::Path| {
        is_speech(path, |path| path.extension().is_some_and(|extension| extension == "png"));
        let _ = DatasetIndex::read(path, &ReadOptions::default(), Rules::Current);
        let _ = DatasetIndex::read(path, &selection_options, Rules::Current);
        let _ = DatasetIndex::read(path, &ReadOptions::default(), Rules::Format1);
    };
    write_file("a.txt", input);
    read_index(directory.path());
    read_index(&write_file("train.csv", input));
    read_index(&write_file("val.jsonl", input));
    read_index(directory.path());
    // Form feeds separate the files of a Kaldi directory.
    for (name, content) in KALDI_FILES.iter().zip(input.split(|&byte| byte == 0x0c)) {
        write_file(name, content);
    }
    read_index(&directory.path().join(KALDI_FILES[0]));
});
