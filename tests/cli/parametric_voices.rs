//! The parametric voice: training, phonemes, alignment, speed and streaming.

use std::io::Read;
use std::process::Stdio;

use crate::support::{TEXTS, TINY_PARAMETRIC_VOICE, TINY_VOICE, TestDirectory, decode_tones};

const EMBEDDING: &str = "encoder.embedding.weight";
const ENGLISH_TEXTS: [&str; 4] =
    ["Dr. Fox had 12 of the hens.", "It was $5 for that.", "They have the new shawl.", "This is his car to go."];
const WAV_HEADER_LENGTH: usize = 44;

#[test]
fn a_voice_learns_the_order_and_the_duration_of_its_tones() {
    let test_dir = TestDirectory::with_tone_words();
    test_dir.run("train data --steps 800 --batch 8 --set width=64 --out run");
    assert!(
        ["attention.png", "speech.wav"]
            .iter()
            .all(|name| test_dir.path(&format!("run/samples/0000800-{name}")).exists())
    );
    // Each symbol lasts 800 samples, and the final pause 2000.
    let speech = test_dir.synthesize_speech("run", "dbca");
    assert_eq!(decode_tones(&speech), "dbca");
    assert!((4800..5600).contains(&speech.len()), "{} samples", speech.len());
    let slow_speech = test_dir.synthesize_speech("run --speed 0.5", "dbca");
    assert_eq!(decode_tones(&slow_speech), "dbca");
    assert!(slow_speech.len().abs_diff(2 * speech.len()) <= 80);
    test_dir.run_with_status(1, "speak run cab --speed 5 --out a.wav").assert_error("bad-setting", &["0.25..=4.0"]);
    test_dir.run("train data --steps 0 --set width=64 --out untrained");
    let [trained, untrained] = ["run", "untrained"]
        .map(|run| test_dir.run(&format!("eval {run} data --json")).json()["distortion"].as_f64().unwrap());
    assert!(trained < 0.5 * untrained, "{trained} dB against {untrained} dB");
}

/// DC-TTS fails to restore a checkpoint after its vocabulary changes.
#[test]
fn embeddings_transfer_by_symbol() {
    let test_dir = TestDirectory::with_speech(&TEXTS);
    test_dir.run_with_arguments(
        0,
        &format!("train data {TINY_PARAMETRIC_VOICE} --steps 5 --out base --vocab"),
        &["PE abcdef.?"],
    );
    test_dir.run_with_arguments(0, "train data --weights base --steps 0 --out reordered --vocab", &["?.fedcba "]);
    test_dir
        .run_with_arguments(0, "train data --weights base --steps 0 --out grown --vocab", &["PE abcdef.?,!-"])
        .assert_finding("transfer", &["11 symbols", ": `,` `!` `-`"]);
    let base_speech = test_dir.synthesize_speech("base", "a bad cab?");
    assert!(
        base_speech.iter().any(|&sample| sample != 0)
            && base_speech != test_dir.synthesize_speech("base", "a bad dab?")
    );
    assert!(["grown", "reordered"].iter().all(|run| test_dir.synthesize_speech(run, "a bad cab?") == base_speech));

    // Only the rows of new symbols are trained in a frozen embedding.
    let fine_tune = "train data --weights base --val none --freeze encoder";
    test_dir.run(&format!("{fine_tune} --steps 0 --out start")).assert_finding("transfer", &[": `!` `,`"]);
    test_dir.run(&format!("{fine_tune} --steps 2 --out tuned"));
    test_dir.run("train --resume tuned --steps 4");
    let [start, tuned] = ["start", "tuned"].map(|run| test_dir.read_best_tensor(run, EMBEDDING));
    let is_unchanged = Vec::from_iter(start.chunks(16).zip(tuned.chunks(16)).map(|(start, tuned)| start == tuned));
    assert_eq!(is_unchanged, [&[true; 11][..], &[false; 2]].concat());
}

#[test]
fn runs_resume_exactly() {
    let test_dir = TestDirectory::with_speech(&TEXTS);
    let train = format!("train data {TINY_PARAMETRIC_VOICE} --batch 2 --set schedule=steps");
    test_dir.run(&format!("{train} --steps 6 --out uninterrupted"));
    test_dir.run(&format!("{train} --steps 3 --out resumed"));
    test_dir.run("train --resume resumed --steps 6");
    test_dir.run("train --config uninterrupted/config.toml --out again");
    let read_last = |run: &str| test_dir.read_weights(&format!("{run}/last.safetensors"));
    assert!(["resumed", "again"].iter().all(|run| read_last(run) == read_last("uninterrupted")));
}

#[test]
fn english_is_spoken_by_its_phonemes() {
    let test_dir = TestDirectory::with_speech(&ENGLISH_TEXTS);
    test_dir
        .run(&format!("train data {TINY_PARAMETRIC_VOICE} --steps 1 --out run"))
        .assert_output_contains(&["phonemes"]);
    test_dir.run("train --resume run --steps 2");
    assert!(
        test_dir.synthesize_speech("run", "They knew 4 hens.")
            == test_dir.synthesize_speech("run", "They new four hens.")
    );
    test_dir
        .run_with_arguments(0, "speak run --out a.wav", &["That azure car."])
        .assert_repaired("unknown-symbol", &["`ʒ`"]);
    test_dir
        .run_with_arguments(1, "speak run --out b.wav", &["The м of θ."])
        .assert_error("unknown-symbol", &["`θ` `м`"]);
    test_dir.run_with_status(1, "speak run ... --out b.wav").assert_error("unknown-symbol", &["nothing"]);
    let has_phonemes =
        |flags: &str| test_dir.check(&format!("data {flags}")).json()["symbols"].to_string().contains('ð');
    let flags = ["", "--weights run", "--set phonemes=false", "--set language=other", "--model dctts"];
    assert_eq!(flags.map(has_phonemes), [true, true, false, false, false]);
}

#[test]
fn auto_is_dctts_only_for_its_settings_and_weights() {
    let test_dir = TestDirectory::with_speech(&TEXTS);
    test_dir.run(&format!("train data {TINY_VOICE} --steps 0 --out dctts"));
    test_dir.run(&format!("train data {TINY_PARAMETRIC_VOICE} --steps 0 --out parametric"));
    let is_parametric =
        |flags: &str| test_dir.check(&format!("data {flags}")).json()["plan"]["settings"]["model"] == "parametric";
    assert_eq!(
        ["", "--weights parametric", "--stage ssrn", "--weights dctts"].map(is_parametric),
        [true, true, false, false]
    );
    test_dir.check("data --freeze TextEnc").assert_note("model-choice", &["`freeze`"]);
    test_dir.check_expecting_error("data --weights parametric --stage ssrn").assert_error("bad-setting", &["DC-TTS"]);
    test_dir
        .check_expecting_error("data --weights parametric --model dctts")
        .assert_error("weights-mismatch", &["--model"]);
    test_dir.run_with_status(1, "speak dctts cab --speed 2 --out a.wav").assert_error("bad-setting", &["DC-TTS"]);
    test_dir.run_with_status(1, "export parametric --static --out a.onnx").assert_error("bad-setting", &["voice"]);
}

#[test]
fn a_wrong_transcript_is_reported() {
    let test_dir = TestDirectory::with_tone_words();
    let count_mismatches =
        || test_dir.check("data").json()["findings"].to_string().matches("transcript-mismatch").count();
    assert_eq!(count_mismatches(), 0);
    let transcript = test_dir.read_text("data/metadata.csv");
    test_dir.write("data/metadata.csv", transcript.replace("\n1|bbca", "\n1|cada"));
    test_dir.check("data").assert_note("transcript-mismatch", &["line 2", "1.wav"]);
    assert_eq!(count_mismatches(), 1);
}

#[test]
fn speech_streams_to_standard_output() {
    let test_dir = TestDirectory::with_speech(&TEXTS);
    test_dir.run(&format!("train data {TINY_PARAMETRIC_VOICE} --steps 2 --out run"));
    let text = "a bad cab. dab a bed! ".repeat(10);
    test_dir.run_with_arguments(0, "speak run --out a.wav", &[&text]);
    let streamed = test_dir.build_command("speak run --out -").arg(&text).output().unwrap().stdout;
    assert!(
        streamed.starts_with(b"RIFF") && streamed[WAV_HEADER_LENGTH..] == test_dir.read("a.wav")[WAV_HEADER_LENGTH..]
    );

    // A reader that closes the pipe stops the synthesis.
    let mut command = test_dir.build_command("speak run --out -");
    let mut child = command.arg(text.repeat(400)).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut first_bytes = [0; 2000];
    child.stdout.take().unwrap().read_exact(&mut first_bytes).unwrap();
    assert!(first_bytes == streamed[..first_bytes.len()]);
    let output = child.wait_with_output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    let seconds: f64 = log.split_once("wrote ").unwrap().1.split(' ').next().unwrap().parse().unwrap();
    assert!(output.status.success() && seconds < 100.0, "{log}");
}
