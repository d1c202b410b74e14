//! Speech datasets through the command line: speakers, text columns, segments and splits. The parsers' own tests are in
//! `crates/voice/tests`.

use std::ops::Range;

use checkrail_voice::data::is_speech;
use hound::WavSpec;
use serde_json::{Value, json};

use crate::support::{CommandOutput, MONO_WAV, TINY_VOICE, TestDirectory, generate_text, synthesize_tones};

fn format_lines(indices: Range<usize>, format_line: impl Fn(usize, &str) -> String) -> String {
    indices.map(|index| format_line(index, &generate_text(index)) + "\n").collect()
}

fn format_table(indices: Range<usize>) -> String {
    format_lines(indices, |index, text| format!("c{index}|{text}"))
}

impl TestDirectory {
    /// Writes `DIRECTORY/cINDEX.wav` for each of `indices`.
    fn write_clips(&self, directory: &str, indices: Range<usize>) {
        indices.for_each(|index| {
            self.write_clip(
                &format!("{directory}/c{index}.wav"),
                MONO_WAV,
                &synthesize_tones(&generate_text(index), 8000),
            )
        });
    }

    fn with_clips(count: usize) -> Self {
        let test_dir = Self::new();
        test_dir.write_clips("data/wavs", 0..count);
        test_dir
    }
}

impl CommandOutput {
    fn has_symbol(&self, symbol: &str) -> bool {
        self.json()["symbols"].as_array().unwrap().contains(&symbol.into())
    }
}

#[test]
fn several_speakers_require_the_speaker_setting() {
    let test_dir = TestDirectory::with_clips(12);
    let get_speaker = |index: usize| if index.is_multiple_of(3) { "fox" } else { "zoe" };
    test_dir.write(
        "data/metadata.csv",
        format_lines(0..12, |index, text| format!("c{index}|{}|{text}", get_speaker(index))),
    );
    test_dir
        .check_expecting_error("data")
        .assert_error("speakers", &["`zoe` (8 clips)", "`fox` (4 clips)", "--set speaker=zoe"]);
    let report = test_dir.check("data --set speaker=fox");
    assert_eq!(report.assert_clip_count(4).json()["files"]["excluded"].as_array().unwrap().len(), 8);
    test_dir.check("data --set speaker=all").assert_clip_count(12);
    test_dir.check_expecting_error("data --set speaker=ann").assert_finding("bad-setting", &["`ann`", "`zoe`"]);
}

#[test]
fn the_choice_of_text_column_is_reported_and_configurable() {
    let test_dir = TestDirectory::with_clips(6);
    let rows = format_lines(0..6, |index, text| format!("c{index}|{text}|ˈ{text}"));
    test_dir.write("data/metadata.csv", &rows);
    assert!(
        test_dir.check("data").assert_finding("ambiguous-format", &["column 3", "--set text_column=2"]).has_symbol("ˈ")
    );
    assert!(!test_dir.check("data --set text_column=2").has_symbol("ˈ"));
    test_dir.check_expecting_error("data --set text_column=4").assert_finding("bad-setting", &["text_column", "2, 3"]);
}

#[test]
fn an_invalid_encoding_is_an_error_only_in_a_transcript() {
    let test_dir = TestDirectory::with_clips(6);
    test_dir.write("data/metadata.csv", format_table(0..6));
    test_dir.write("data/notes.txt", b"caf\xe9");
    test_dir
        .run(&format!("train data {TINY_VOICE} --steps 0 --vocab abcdefghé --out run"))
        .assert_finding("unused-file", &["notes.txt"]);
    test_dir.write("other/metadata.csv", [format_table(0..5).as_bytes(), b"c5|caf\xe9\n"].concat());
    test_dir.write_clips("other", 0..6);
    test_dir
        .check_expecting_error("other")
        .assert_finding("bad-encoding", &["metadata.csv", "line 6", "--set encoding="]);
    assert!(test_dir.check("other --set encoding=windows-1252").has_symbol("é"));
    test_dir.run_with_status(1, "eval run other").assert_error("bad-encoding", &[]);
    assert_eq!(test_dir.run("eval run other --set encoding=latin1 --split all --json").json()["clips"], 6);
    test_dir.run_with_status(1, "eval run data --set images=x").assert_error("unknown-setting", &["`images`"]);
}

#[test]
fn segments_of_one_recording_train_like_separate_clips() {
    let test_dir = TestDirectory::with_clips(6);
    test_dir.write("data/metadata.csv", format_table(0..6));
    let compute_first_loss = |data: &str| {
        test_dir.run(&format!("train {data} {TINY_VOICE} --val none --steps 1 --out {data}-run"));
        test_dir.read_steps(&format!("{data}-run"))[0]["loss"].clone()
    };
    let expected = compute_first_loss("data");
    // Each text takes 0.5 s, and they are in the recording in reverse order.
    let recording: Vec<f32> = (0..6).rev().flat_map(|index| synthesize_tones(&generate_text(index), 8000)).collect();
    let get_start = |index: usize| 0.5 * (5 - index) as f64;
    test_dir.write_clip("nemo/long.wav", MONO_WAV, &recording);
    let create_record = |index, text: &str| json!({"audio_filepath": "long.wav", "offset": get_start(index), "duration": 0.5, "text": text});
    test_dir.write("nemo/manifest.json", format_lines(0..6, |index, text| create_record(index, text).to_string()));
    assert_eq!(compute_first_loss("nemo"), expected);

    test_dir.write_clip("kaldi/long.wav", MONO_WAV, &recording);
    test_dir.write("kaldi/wav.scp", "long long.wav\n");
    test_dir.write("kaldi/text", format_lines(0..6, |index, text| format!("u{index} {text}")));
    let get_end = |index: usize| if index == 0 { -1.0 } else { get_start(index) + 0.5 };
    let segments = format_lines(0..6, |index, _| format!("u{index} long {} {}", get_start(index), get_end(index)));
    test_dir.write("kaldi/segments", &segments);
    assert_eq!(compute_first_loss("kaldi"), expected);
    test_dir.write("kaldi/segments", segments.replace("2.5 -1", "2500 3000"));
    test_dir.check("kaldi").assert_clip_count(5).assert_finding("unreadable-clip", &["long.wav", "2500 s", "3.00 s"]);
}

#[test]
fn image_labels_are_not_detected_as_speech() {
    let test_dir = TestDirectory::new();
    test_dir
        .write("jsonl/metadata.jsonl", r#"{"file_name": "a.jpg", "objects": {"bbox": [[1, 2, 3, 4]]}, "text": "a|b"}"#);
    test_dir.write("csv/metadata.csv", "file_name,text\na.png,a cat\n");
    test_dir.write("ids/metadata.csv", "image_id,xmin,ymin,xmax,ymax\na,1,2,3,4\n");
    test_dir.write("bars/metadata.csv", "a|cat\n");
    test_dir.write_image("bars/a.png", [8, 8]);
    for data in [
        "jsonl",
        "jsonl/metadata.jsonl",
        "csv",
        "csv/metadata.csv",
        "ids",
        "ids/metadata.csv",
        "bars",
        "bars/metadata.csv",
    ] {
        assert!(!is_speech(&test_dir.path(data), checkrail_detect::data::is_image), "{data}");
    }
}

#[test]
fn splits_come_from_file_names() {
    let test_dir = TestDirectory::with_clips(12);
    test_dir.write("data/train.txt", format_table(0..7));
    test_dir.write("data/dev.txt", format_table(7..10));
    test_dir.write("data/test.txt", format_table(10..12));
    test_dir.check("data").assert_split_sizes(7, 3, 2);
}

#[test]
fn a_split_that_cannot_be_read_stops_the_run() {
    let test_dir = TestDirectory::with_clips(40);
    test_dir.write("data/val.txt", format_table(36..40));
    for content in [&b""[..], b"not a transcript", b"c0|caf\xe9", b"missing.wav|a b"] {
        test_dir.write("data/train.txt", content);
        test_dir.run_with_status(1, "check data").assert_output_contains(&["train.txt"]);
    }
    test_dir.write("data/train.txt", format_table(0..36));
    test_dir.write("data/val.txt", "not a transcript");
    test_dir.check_expecting_error("data").assert_finding("unreadable-split", &["val.txt", "--val none"]);
    test_dir.check("data --val none").assert_split_sizes(36, 0, 0);

    // Two of 40 clips are under the limit, and two of the 4 validation clips are over it.
    test_dir.write("data/val.txt", format_table(38..42));
    test_dir
        .check_expecting_error("data")
        .assert_finding("too-much-skipped", &["2 of the 4 ", "val split", "max_skipped"]);
    test_dir.check("data --set max_skipped=0.5").assert_split_sizes(36, 2, 0);
}

#[test]
fn a_copy_of_a_training_clip_is_removed_from_validation() {
    let test_dir = TestDirectory::with_clips(10);
    std::fs::copy(test_dir.path("data/wavs/c0.wav"), test_dir.path("data/wavs/copy.wav")).unwrap();
    let quieter: Vec<f32> = synthesize_tones(&generate_text(2), 16_000).iter().map(|sample| 0.3 * sample).collect();
    test_dir.write_clip("data/wavs/resampled.wav", WavSpec { sample_rate: 16_000, ..MONO_WAV }, &quieter);
    test_dir.write("data/train.txt", format_table(0..8));
    let copies = format!("copy|{}\n{}resampled|{}\n", generate_text(0), format_table(1..2), generate_text(2));
    test_dir.write("data/dev.txt", copies + &format_table(8..10));
    for arguments in ["data", "data/train.txt --val data/dev.txt"] {
        let output = test_dir.check(arguments);
        output
            .assert_split_sizes(8, 3, 0)
            .assert_finding("duplicate-clip", &["copy.wav", "c0.wav"])
            .assert_finding("duplicate-clip", &["c1.wav"]);
        output.assert_finding("near-duplicate", &["resampled.wav", "c2.wav"]);
    }
    let output = test_dir.check("data/train.txt --val data/train.txt");
    output.assert_split_sizes(8, 0, 0).assert_finding("duplicate-clip", &["no validation"]);
}

#[test]
fn external_validation_adds_its_symbols_and_near_duplicates_need_equal_words() {
    let test_dir = TestDirectory::with_clips(6);
    test_dir.write("data/metadata.csv", format_table(0..6));
    let quieter: Vec<f32> = synthesize_tones(&generate_text(0), 8000).iter().map(|sample| 0.5 * sample).collect();
    test_dir.write_clip("other/a.wav", MONO_WAV, &quieter);
    test_dir.write("other/metadata.csv", "a|xy zw\n");
    test_dir.check("data --val other").assert_split_sizes(6, 1, 0).assert_no_finding("near-duplicate");
    test_dir.write("other/metadata.csv", format!("a|{}!\n", generate_text(0).to_uppercase()));
    test_dir.check("data --val other").assert_finding("near-duplicate", &["a.wav", "c0.wav"]);
}

#[test]
fn eval_and_fine_tuning_keep_the_held_out_clips() {
    let test_dir = TestDirectory::with_clips(90);
    test_dir.write("data/metadata.csv", format_table(0..60));
    let held_out_count = test_dir.check("data").json()["splits"]["val"].as_u64().unwrap();
    assert!((1..10).contains(&held_out_count));
    test_dir.run(&format!("train data {TINY_VOICE} --steps 1 --out base"));
    let count_scored = |arguments: &str| test_dir.run(&format!("eval {arguments} --json")).json()["clips"].clone();
    assert_eq!(count_scored("base data"), held_out_count);
    test_dir
        .run("eval base data --split train")
        .assert_note("training-samples", &[&format!(" {} of", 60 - held_out_count)]);

    // Another seed would hold out other clips, which the initial weights were trained on.
    test_dir.write("data/metadata.csv", format_table(0..90));
    test_dir.run("train data --weights base --seed 1 --steps 1 --out tuned");
    test_dir.write("data/old.csv", format_table(0..60));
    assert_eq!(count_scored("tuned data/old.csv"), held_out_count);
    let get_distortion =
        |data: &str| -> Value { test_dir.run(&format!("eval tuned {data} --json")).json()["distortion"].clone() };
    let validation = test_dir.read_validations("tuned").pop().unwrap();
    assert_eq!(get_distortion("data"), validation["val"]["distortion"]);
}

#[test]
fn a_run_does_not_resume_after_a_clip_changes_its_split() {
    let test_dir = TestDirectory::with_clips(8);
    test_dir.write("data/train.txt", format_table(0..5));
    test_dir.write("data/val.txt", format_table(5..8));
    test_dir.run(&format!("train data {TINY_VOICE} --steps 1 --out run"));
    test_dir.run("train --resume run --steps 2");
    test_dir.write("data/train.txt", format_table(0..6));
    test_dir.write("data/val.txt", format_table(6..8));
    test_dir.run_with_status(1, "train --resume run --steps 3").assert_error("cannot-resume", &[]);
}
