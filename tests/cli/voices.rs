//! Voices: training, invalid clips, synthesis, and fine-tuning with another vocabulary.

use std::fs::File;
use std::io::Seek;

use hound::{SampleFormat, WavSpec};

use crate::support::{
    MONO_WAV, TEXTS, TINY_DETECTOR, TINY_VOICE, TestDirectory, decode_tones, run_expecting_status, synthesize_tones,
};

const DEFAULT_VOCABULARY: &str = "PE abcdefghijklmnopqrstuvwxyz'.?";
const EMBEDDING: &str = "Text2Mel/TextEnc/embed_1.weight";

impl TestDirectory {
    fn append_transcript_line(&self, line: &str) {
        self.write("data/metadata.csv", [&self.read("data/metadata.csv"), line.as_bytes(), b"\n"].concat());
    }
}

/// DC-TTS fails to restore a checkpoint after its vocabulary changes; see also
/// <https://github.com/idiap/coqui-ai-TTS/pull/235>
#[test]
fn embeddings_transfer_by_symbol() {
    let test_dir = TestDirectory::with_speech(&TEXTS);
    test_dir.run_with_arguments(
        0,
        &format!("train data {TINY_VOICE} --steps 5 --out base --vocab"),
        &[DEFAULT_VOCABULARY],
    );
    let reordered: String = "PE".chars().chain(DEFAULT_VOCABULARY[2..].chars().rev()).collect();
    test_dir.run_with_arguments(0, "train data --weights base --steps 0 --out reordered --vocab", &[&reordered]);
    test_dir
        .run_with_arguments(
            0,
            "train data --weights base --steps 0 --out grown --vocab",
            &[&format!("{DEFAULT_VOCABULARY},!-")],
        )
        .assert_finding("transfer", &["32 symbols", ": `,` `!` `-`"]);
    assert_eq!(test_dir.run("inspect grown --json").json()["tensors"][EMBEDDING]["shape"], serde_json::json!([35, 16]));
    test_dir.run("inspect grown --against base").assert_output_contains(&["`,`: only in grown"]);
    let base_speech = test_dir.synthesize_speech("base", "a bad cab?");
    assert!(
        base_speech.iter().any(|&sample| sample != 0)
            && base_speech != test_dir.synthesize_speech("base", "a bad dab?")
    );
    assert!(["grown", "reordered"].iter().all(|run| test_dir.synthesize_speech(run, "a bad cab?") == base_speech));

    // Without --vocab the transcripts add their symbols, and only those rows of a frozen embedding are trained.
    let fine_tune = "train data --weights base --val none --freeze * --freeze !AudioDec/C_11";
    test_dir.run(&format!("{fine_tune} --steps 0 --out start")).assert_finding("transfer", &[": `!` `,`"]);
    test_dir.run(&format!("{fine_tune} --steps 2 --out tuned"));
    test_dir.run("train --resume tuned --steps 4");
    let [start, tuned] = ["start", "tuned"].map(|run| test_dir.read_best_tensor(run, EMBEDDING));
    assert!(
        start.chunks(16).zip(tuned.chunks(16)).enumerate().all(|(row, (start, tuned))| (start == tuned) == (row < 32))
    );
    for (name, is_trainable) in [("Text2Mel/AudioDec/C_11/conv1d.weight", true), ("SSRN/C_1/conv1d.weight", false)] {
        assert_eq!(test_dir.read_best_tensor("start", name) != test_dir.read_best_tensor("tuned", name), is_trainable);
    }
}

#[test]
fn a_voice_learns_the_tones_of_its_text() {
    let test_dir = TestDirectory::with_tone_words();
    test_dir.run("train data --steps 1000 --batch 8 --set dropout=0 --set embedding=32 --set width=32 --set ssrn_width=32 --set ssrn_hidden=64 --set crop_steps=4 --out run").assert_output_contains(&["distortion"]);
    assert!(
        ["attention.png", "speech.wav"]
            .iter()
            .all(|name| test_dir.path(&format!("run/samples/0001000-{name}")).exists())
    );
    let speech = test_dir.synthesize_speech("run", "dbca");
    assert_eq!(decode_tones(&speech), "dbca");
    assert!(speech.len() < 8000, "the decoder did not stop: {} samples", speech.len());
    assert!(test_dir.run("eval run data --json").json()["diagonal"].as_f64().unwrap() > 0.4);
}

#[test]
fn stages_train_one_at_a_time_and_runs_resume_exactly() {
    let test_dir = TestDirectory::with_speech(&TEXTS);
    test_dir.run(&format!("train data {TINY_VOICE} --stage text2mel --steps 2 --out first"));
    test_dir
        .run_with_status(1, "speak first cab --out a.wav")
        .assert_error("weights-mismatch", &["SSRN", "--stage ssrn"]);
    test_dir.run("train data --weights first --stage ssrn --steps 2 --out second");
    assert_eq!(test_dir.read_best_tensor("first", EMBEDDING), test_dir.read_best_tensor("second", EMBEDDING));
    assert!(!test_dir.synthesize_speech("second", "cab").is_empty());

    let train = format!("train data {TINY_VOICE} --batch 2 --set schedule=steps");
    test_dir.run(&format!("{train} --steps 6 --out uninterrupted"));
    test_dir.run(&format!("{train} --steps 3 --out resumed"));
    test_dir.run("train --resume resumed --steps 6");
    test_dir.run("train --config uninterrupted/config.toml --out again");
    test_dir.assert_trained("resumed", 6);
    let read_last = |run: &str| test_dir.read_weights(&format!("{run}/last.safetensors"));
    assert!(["resumed", "again"].iter().all(|run| read_last(run) == read_last("uninterrupted")));
}

/// <https://github.com/mozilla/TTS/issues/390>
#[test]
fn sample_rate_bit_depth_and_channel_count_do_not_change_the_loss() {
    let test_dir = TestDirectory::with_speech(&TEXTS);
    let compute_first_loss = |run: &str| {
        test_dir.run(&format!("train data {TINY_VOICE} --val none --set sample_rate=8000 --steps 1 --out {run}"));
        test_dir.read_steps(run)[0]["losses"]["mel"].as_f64().unwrap()
    };
    let expected_loss = compute_first_loss("uniform");
    for (index, (sample_rate, bits_per_sample, channels)) in
        [(16_000, 16, 2), (44_100, 24, 1), (48_000, 32, 6)].into_iter().enumerate()
    {
        let sample_format = if bits_per_sample == 32 { SampleFormat::Float } else { SampleFormat::Int };
        test_dir.write_clip(
            &format!("data/wavs/{index}.wav"),
            WavSpec { channels, sample_rate, bits_per_sample, sample_format },
            &synthesize_tones(TEXTS[index], sample_rate),
        );
    }
    assert!((compute_first_loss("mixed") / expected_loss - 1.0).abs() < 0.01);
}

/// <https://github.com/coqui-ai/TTS/issues/3050>
#[test]
fn transcript_layouts_give_the_same_data() {
    let test_dir = TestDirectory::with_speech(&TEXTS);
    let summarize = |data: &str| ["clips", "seconds", "symbols"].map(|key| test_dir.check(data).json()[key].clone());
    let expected = summarize("data");
    assert_eq!(expected[0], 6);
    let layouts: [fn(usize, &str) -> String; 4] = [
        |index, text| {
            format!("{}{index}|raw 1|{}\r\n\r\n", if index == 0 { "\u{feff}" } else { "" }, text.to_uppercase())
        },
        |index, text| format!("wavs/{index}.wav|unused|{text}|0|1.5\n"),
        |index, text| {
            format!("{}C:\\clips\\{index}.WAV,\"{text}\"\n", if index == 0 { "My voice\nFile Name,Text\n" } else { "" })
        },
        |index, text| format!("{index}\t{text}\n"),
    ];
    for layout in layouts {
        test_dir.write(
            "data/metadata.csv",
            String::from_iter(TEXTS.iter().enumerate().map(|(index, text)| layout(index, text))),
        );
        assert_eq!(
            [summarize("data"), summarize("data/metadata.csv")],
            [expected.clone(), expected.clone()],
            "{}",
            layout(0, "")
        );
    }
    test_dir.remove("data/metadata.csv");
    test_dir.check_expecting_error("data").assert_finding("no-labels", &["metadata.csv"]);
    TEXTS.iter().enumerate().for_each(|(index, text)| test_dir.write(&format!("data/wavs/{index}.txt"), text));
    assert_eq!(summarize("data"), expected);
}

/// <https://github.com/OHF-Voice/piper1-gpl/issues/155> and <https://github.com/keithito/tacotron/issues/92>
#[test]
fn invalid_clips_are_reported_and_the_rest_trains() {
    let texts: Vec<String> =
        (0..40).map(|index| format!("{} {}", TEXTS[index % 6], "a".repeat(index / 6 + 1))).collect();
    let test_dir = TestDirectory::with_speech(&texts.iter().map(String::as_str).collect::<Vec<_>>());
    let measure_seconds = || test_dir.check("data").json()["seconds"].as_f64().unwrap();
    let original_seconds = measure_seconds();
    test_dir.write_clip("data/wavs/0.wav", MONO_WAV, &[vec![0.0003; 9600], synthesize_tones(&texts[0], 8000)].concat());
    assert!((measure_seconds() - original_seconds).abs() < 0.1, "the leading silence was not trimmed");

    let clipped = synthesize_tones("dead", 8000).iter().map(|sample| (9.0 * sample).clamp(-1.0, 1.0)).collect();
    let clips = [
        ("silent", vec![0.0; 8000]),
        ("empty", vec![]),
        ("loud", clipped),
        ("long", synthesize_tones(&"ab".repeat(110), 8000)),
        ("brief", synthesize_tones("bee", 8000)),
        ("slow", synthesize_tones(&"e".repeat(50), 8000)),
    ];
    for (name, waveform) in clips {
        test_dir.write_clip(&format!("data/wavs/{name}.wav"), MONO_WAV, &waveform);
        test_dir.append_transcript_line(&format!("{name}|{name}"));
    }
    test_dir.write("data/wavs/broken.wav", "RIFF");
    test_dir.write_clip("data/wavs/unlisted.wav", MONO_WAV, &synthesize_tones("stray", 8000));
    ["broken|a", "missing|a \" mark", "nothing", &format!("1|{}", texts[1])]
        .into_iter()
        .for_each(|line| test_dir.append_transcript_line(line));
    let output = test_dir.check("data");
    output
        .assert_finding("silent-clip", &["silent.wav"])
        .assert_finding("silent-clip", &["empty.wav"])
        .assert_note("clipped-clip", &["loud.wav"]);
    output
        .assert_finding("long-clip", &["long.wav", "22.0 s"])
        .assert_finding("text-length", &["line 46", "slow.wav"])
        .assert_finding("unreadable-clip", &["broken.wav"]);
    output
        .assert_finding("missing-clip", &["line 48", "`missing`"])
        .assert_finding("bad-label-file", &["line 49"])
        .assert_finding("duplicate-clip", &["line 50", "line 2"]);
    assert_eq!(output.assert_finding("unlabelled-clip", &["unlisted.wav"]).json()["clips"], 42);
    test_dir.run(&format!("train data {TINY_VOICE} --epochs 1 --val none --out run"));
    test_dir.assert_trained("run", 3);
}

/// <https://github.com/mobassir94/comprehensive-bangla-tts/issues/6>
#[test]
fn an_english_voice_expands_its_text_in_training_and_in_speech() {
    let texts = ["Dr. Fox had 12 of the hens.", "It was $5 for that.", "They have the new wall.", "This is his car."];
    let test_dir = TestDirectory::with_speech(&texts);
    test_dir.run(&format!("train data {TINY_VOICE} --steps 1 --out run")).assert_output_contains(&["are English"]);
    test_dir.run("train --resume run --steps 2");
    test_dir.run("eval run data");
    test_dir.run_with_arguments(0, "speak run --out written.wav", &["Dr. Fox had $10."]);
    test_dir.run_with_arguments(0, "speak run --out spoken.wav", &["Doctor Fox had ten dollars."]);
    let [written, spoken] = ["written.wav", "spoken.wav"].map(|name| std::fs::read(test_dir.path(name)).unwrap());
    assert!(written == spoken);
    let has_digit = |flags: &str| test_dir.check(&format!("data {flags}")).json()["symbols"].to_string().contains('5');
    assert_eq!(["", "--set language=other", "--model dctts"].map(has_digit), [false, true, true]);
}

#[test]
fn any_script_trains_and_no_symbol_is_dropped_without_a_finding() {
    let test_dir = TestDirectory::with_speech(&["বাংলা ভাষা", "Ça va?", "room 101", "你好世界", "привет"]);
    let output = test_dir.check("data");
    assert!(
        ["ং", "ç", "1", "界", "п"]
            .iter()
            .all(|symbol| output.json()["symbols"].as_array().unwrap().contains(&(*symbol).into()))
    );
    output.assert_finding("digits", &["line 3"]);
    let output = test_dir.run_with_arguments(1, "check data --json --vocab", &[DEFAULT_VOCABULARY]);
    output
        .assert_finding("too-much-skipped", &["4 of the 5 "])
        .assert_finding("unknown-symbol", &["line 3", "`0` `1`"])
        .assert_repaired("unknown-symbol", &["`Ç`"]);
    test_dir.run(&format!("train data {TINY_VOICE} --steps 1 --out run"));
    test_dir
        .run_with_arguments(0, "speak run --out a.wav", &["привет, room 1"])
        .assert_repaired("unknown-symbol", &["`,`"]);
    test_dir.run_with_status(1, "speak run xyz --out b.wav").assert_error("unknown-symbol", &["`x` `y` `z`"]);
    for symbol in ["7", "z", "%", "$", "&", "+", "°", "€", "="] {
        let text = format!("room 101 room 101 {symbol} room 101");
        test_dir
            .run_with_arguments(1, "speak run --out b.wav", &[&text])
            .assert_error("unknown-symbol", &[&format!("`{symbol}`")]);
    }
    assert!(!test_dir.path("b.wav").exists());
}

#[test]
fn a_checkpoint_of_the_other_task_is_an_error() {
    let test_dir = TestDirectory::with_speech(&TEXTS);
    test_dir.write_voc_sample("images/a", [64, 64], &[("cat", [5.0, 5.0, 40.0, 40.0])]);
    test_dir.run(&format!("train data {TINY_VOICE} --steps 0 --out voice"));
    test_dir.run(&format!("train images {TINY_DETECTOR} --steps 0 --out detector"));
    test_dir.run_with_status(1, "predict voice images").assert_error("weights-mismatch", &["checkrail speak"]);
    test_dir.run_with_status(1, "train images --weights voice").assert_error("weights-mismatch", &["checkrail speak"]);
    test_dir
        .run_with_status(1, "speak detector cab --out a.wav")
        .assert_error("weights-mismatch", &["checkrail predict"]);
    test_dir
        .run_with_status(1, "train data --weights detector")
        .assert_error("weights-mismatch", &["checkrail predict"]);
    test_dir
        .run_with_status(1, "train data --weights voice --set width=24")
        .assert_error("weights-mismatch", &["TextEnc/C_2"]);
}

#[test]
fn speak_writes_only_wav_and_replaces_only_its_own_output() {
    let test_dir = TestDirectory::with_speech(&TEXTS);
    test_dir.run(&format!("train data {TINY_VOICE} --steps 0 --out voice"));
    test_dir.run_with_status(1, "speak voice cab --out a.mp3").assert_error("cannot-write", &["WAV", ".mp3"]);
    assert!(!test_dir.path("a.mp3").exists());

    test_dir.run("speak voice dab --out a.wav");
    test_dir.run("speak voice cab --out a.wav");
    assert_eq!(test_dir.build_command("speak voice cab --out -").output().unwrap().stdout, test_dir.read("a.wav"));
    assert!(!test_dir.path("-").exists());

    let recording = test_dir.read("data/wavs/0.wav");
    test_dir.run_with_status(1, "speak voice cab --out data/wavs/0.wav").assert_error("cannot-write", &["--overwrite"]);
    assert_eq!(test_dir.read("data/wavs/0.wav"), recording);
    test_dir.run("speak voice cab --out data/wavs/0.wav --overwrite");
    assert_eq!(test_dir.read("data/wavs/0.wav"), test_dir.read("a.wav"));

    std::fs::hard_link(test_dir.path("voice/best.safetensors"), test_dir.path("model.wav")).unwrap();
    test_dir
        .run_with_status(1, "speak voice cab --out model.wav --overwrite")
        .assert_error("cannot-write", &["an input"]);
}

#[test]
fn an_oversized_text_is_rejected_before_it_is_read_in_full() {
    let test_dir = TestDirectory::from_fixture("voice-1");
    test_dir.write("book.txt", "ab ".repeat(1_000_000));
    let mut book = File::open(test_dir.path("book.txt")).unwrap();
    let mut command = test_dir.build_command("speak run - --out a.wav");
    run_expecting_status(1, command.stdin(book.try_clone().unwrap())).assert_error("text-length", &["100000"]);
    assert!(book.stream_position().unwrap() < 500_000);
    test_dir
        .run_with_arguments(1, "speak run --out a.wav", &[&"a".repeat(100_001)])
        .assert_error("text-length", &["100000"]);
}
