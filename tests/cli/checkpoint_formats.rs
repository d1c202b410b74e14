//! Runs of every released format open, predict and resume. See tests/fixtures/README.md.

use std::collections::BTreeSet;

use checkrail_config::to_json_map;
use checkrail_weights::{FORMAT, WeightFile};
use serde_json::{Value, json};

use crate::support::TestDirectory;

#[test]
fn a_format_1_detector_predicts_and_resumes() {
    let test_dir = TestDirectory::from_fixture("format-1");
    let expected = test_dir.read_json("predicted.json");
    let actual = test_dir.run("predict run data/0000.png --precision f32 --json").json();
    let [expected_values, actual_values] = [&expected, &actual].map(|prediction| {
        let detections = prediction["boxes"].as_array().unwrap().iter();
        let values =
            detections.flat_map(|detection| detection["box"].as_array().unwrap().iter().chain([&detection["score"]]));
        Vec::from_iter(values.map(|value| value.as_f64().unwrap()))
    });
    assert!(!expected_values.is_empty() && actual_values.len() == expected_values.len());
    assert!(actual_values.iter().zip(expected_values).all(|(actual, expected)| (actual - expected).abs() < 0.01));
    assert_eq!(actual["boxes"][0]["label"], expected["boxes"][0]["label"]);
    test_dir.run("train data --resume run --steps 62").assert_output_contains(&["from step 60"]);
    test_dir.assert_trained("run", 62);
}

#[test]
fn a_format_1_detector_keeps_its_class_order_and_its_held_out_images() {
    let test_dir = TestDirectory::from_fixture("format-1-holdout");
    let stored_scores = test_dir.run("inspect run --json").json()["description"]["val"].clone();
    let assert_same_validation = |model: &str| {
        let scores = test_dir.run(&format!("eval {model} data --precision f32 --json")).json();
        assert_eq!(scores["images"], stored_scores["images"]);
        assert!((scores["ap"].as_f64().unwrap() - stored_scores["ap"].as_f64().unwrap()).abs() < 1e-6);
    };
    assert_same_validation("run");
    test_dir.write("old.safetensors", test_dir.read("run/best.safetensors"));
    test_dir.run("train data --weights old.safetensors --seed 3 --steps 0 --out tuned");
    // The second resume starts from a checkpoint in the current format.
    for steps in [91, 92] {
        test_dir.run(&format!("train data --resume run --steps {steps}"));
        test_dir.assert_trained("run", steps);
    }
    let description = test_dir.run("inspect run/last.safetensors --json").json()["description"].clone();
    assert_eq!((&description["format"], &description["classes"]), (&json!(FORMAT), &json!(["disc", "square"])));
    let [resumed, tuned]: [Value; 2] =
        ["run", "tuned"].map(|run| test_dir.read_json(&format!("{run}/splits.json"))["val"].clone());
    assert_eq!((resumed.as_array().unwrap().len(), &resumed), (3, &tuned));
    assert_same_validation("old.safetensors");
    test_dir.write("data/00.txt", "2 0.5 0.5 0.2 0.2\n");
    test_dir.run_with_status(1, "train data --resume run --steps 93").assert_error("cannot-resume", &[]);
}

#[test]
fn a_format_1_voice_is_scored_and_resumes() {
    let test_dir = TestDirectory::from_fixture("voice-1");
    let expected = test_dir.read_json("scores.json");
    let actual = test_dir.run("eval run data --precision f32 --json").json();
    for metric in ["distortion", "diagonal", "magnitude_error"] {
        assert!((actual[metric].as_f64().unwrap() - expected[metric].as_f64().unwrap()).abs() < 1e-3, "{actual}");
    }
    test_dir.run("train data --resume run --steps 42").assert_output_contains(&["from step 40"]);
    test_dir.assert_trained("run", 42);
}

#[test]
fn a_format_1_voice_keeps_its_held_out_clip() {
    let test_dir = TestDirectory::from_fixture("voice-1-holdout");
    let expected = test_dir.read_validations("run").pop().unwrap();
    let output = test_dir.run("eval run data --precision f32 --set speaker=all --json");
    output.assert_output_contains(&["1 clip of 6", "held out"]);
    let error =
        output.json()["magnitude_error"].as_f64().unwrap() - expected["val"]["magnitude_error"].as_f64().unwrap();
    assert!(error.abs() < 1e-3, "{error}");
    test_dir.check("data --weights run --set speaker=all").assert_split_sizes(5, 1, 0);

    // The table has two speakers, which format 1 accepted. The second resume starts from a checkpoint in the current format.
    test_dir.run("train data --resume run --steps 3").assert_output_contains(&["from step 2", "1 to validate"]);
    test_dir.run("train --resume run --steps 4").assert_output_contains(&["from step 3"]);
    test_dir.run("eval run data").assert_output_contains(&["1 clip of 6", "held out"]);

    let test_dir = TestDirectory::from_fixture("voice-1-holdout");
    test_dir.write("data/metadata.csv", test_dir.read_text("data/metadata.csv").replace("|ab", "|ba"));
    test_dir.run_with_status(1, "train data --resume run --steps 3").assert_error("cannot-resume", &[]);
    test_dir.run("eval run data --set speaker=all").assert_note("training-samples", &["checkpoint", "training clips"]);
}

#[test]
fn a_run_of_each_later_format_is_scored_and_resumes() {
    for format in 2..=FORMAT {
        let test_dir = TestDirectory::from_fixture(&format!("format-{format}"));
        let description = test_dir.run("inspect run --json").json()["description"].clone();
        assert_eq!(description["classes"], json!(["square", "triangle", "disc"]));
        let scores = test_dir.run("eval run data --precision f32 --json").json();
        assert!((scores["ap"].as_f64().unwrap() - description["val"]["ap"].as_f64().unwrap()).abs() < 1e-6);
        test_dir.run("train data --resume run --steps 91");
        test_dir.assert_trained("run", 91);

        let test_dir = TestDirectory::from_fixture(&format!("voice-{format}"));
        test_dir.run("speak run abba --out speech.wav");
        test_dir.run("train data --resume run --steps 5");
        test_dir.assert_trained("run", 5);
    }
}

#[test]
fn a_stored_parametric_voice_speaks_as_it_did() {
    let test_dir = TestDirectory::from_fixture("voice-5");
    let expected = hound::WavReader::open(test_dir.path("abba.wav")).unwrap().into_samples::<i16>().map(Result::unwrap);
    let expected = Vec::from_iter(expected);
    let actual = test_dir.synthesize_speech("run --precision f32", "abba");
    assert_eq!(actual.len(), expected.len());
    let peak = expected.iter().map(|sample| sample.unsigned_abs()).max().unwrap();
    assert!(actual.iter().zip(expected).all(|(actual, expected)| actual.abs_diff(expected) < peak / 100));
}

/// Fails when a setting is added, removed or renamed without a new format, a migration step and a new fixture.
#[test]
fn the_newest_fixtures_have_exactly_the_current_settings() {
    let current_settings =
        [to_json_map(&checkrail_detect::Settings::default()), to_json_map(&checkrail_voice::Settings::default())];
    for (kind, current) in ["format", "voice"].into_iter().zip(current_settings) {
        let test_dir = TestDirectory::from_fixture(&format!("{kind}-{FORMAT}"));
        let file = WeightFile::open(&test_dir.path("run/best.safetensors"));
        let stored = file.unwrap().metadata.unwrap().settings;
        let [stored_keys, current_keys] = [&stored, &current].map(|settings| BTreeSet::from_iter(settings.keys()));
        assert_eq!(stored_keys, current_keys);
    }
}
