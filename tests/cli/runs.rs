//! A run survives divergence, SIGKILL, SIGINT and a full disk, and resumes exactly.

use std::time::Duration;

use checkrail_engine::derive_rng;
use rand::RngExt;
use serde_json::Value;

use crate::support::{TINY_DETECTOR, TestDirectory, send_signal};

/// Returns the lines of `metrics.jsonl` without their `seconds`.
fn read_untimed_metrics(test_dir: &TestDirectory, run: &str) -> Vec<Value> {
    let mut lines = test_dir.read_metrics(run);
    lines.iter_mut().for_each(|line| _ = line.as_object_mut().unwrap().remove("seconds"));
    lines
}

#[track_caller]
fn assert_same_runs(test_dir: &TestDirectory, runs: [&str; 2]) {
    assert_eq!(read_untimed_metrics(test_dir, runs[0]), read_untimed_metrics(test_dir, runs[1]));
    for file in ["last", "best"] {
        let [first, second] = runs.map(|run| test_dir.read_weights(&format!("{run}/{file}.safetensors")));
        assert!(first == second, "{file} differs");
    }
}

/// <https://github.com/ultralytics/yolov5/issues/292>
#[test]
fn a_run_killed_twenty_times_matches_an_uninterrupted_run() {
    let test_dir = TestDirectory::with_shapes();
    // With a checkpoint after every step, many of the kills interrupt a write.
    let train = format!("train data {TINY_DETECTOR} --set threads=2 --steps 140 --set validate_every=2");
    test_dir.run(&format!("{train} --out uninterrupted"));
    let mut rng = derive_rng(0, "kills", []);
    for kill_index in 0..20 {
        let interval = if kill_index % 4 == 3 { "1h" } else { "1ms" };
        let mut child = test_dir.spawn(&format!(
            "{} --set checkpoint_every={interval}",
            if kill_index == 0 { format!("{train} --out killed") } else { "train --resume killed".into() }
        ));
        test_dir.wait_for_step("killed", 1 + 4 * kill_index);
        std::thread::sleep(Duration::from_micros(rng.random_range(0..60_000)));
        child.kill().unwrap();
        assert_eq!(child.wait().unwrap().code(), None, "kill {kill_index} came too late");
    }
    test_dir.run("train --resume killed");
    assert_same_runs(&test_dir, ["uninterrupted", "killed"]);
}

#[cfg(unix)]
#[test]
fn sigint_saves_the_current_step() {
    let test_dir = TestDirectory::with_shapes();
    let mut child = test_dir.spawn(&format!("train data {TINY_DETECTOR} --steps 100000 --out run"));
    test_dir.wait_for_step("run", 3);
    test_dir.run_with_status(1, "train --resume run").assert_error("run-exists", &["is training"]);
    send_signal(&child, "INT");
    assert_eq!(child.wait().unwrap().code(), Some(130));
    assert_eq!(test_dir.read_saved_step("run/last.safetensors"), test_dir.read_steps("run").len());
}

/// <https://github.com/ultralytics/ultralytics/issues/5793>
#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_leaves_the_previous_checkpoint_intact() {
    let test_dir = TestDirectory::with_shapes();
    test_dir.run(&format!("train data {TINY_DETECTOR} --steps 2 --out run"));
    let previous_checkpoint = test_dir.read("run/last.safetensors");
    std::os::unix::fs::symlink("/dev/full", test_dir.path("run/last.safetensors.partial")).unwrap();
    test_dir
        .run_with_status(1, "train --resume run --steps 4")
        .assert_error("cannot-write", &["last.safetensors", "os error 28", "disk space"]);
    assert!(test_dir.read("run/last.safetensors") == previous_checkpoint);
    test_dir.run("train --resume run --steps 4");
    test_dir.assert_trained("run", 4);
}

/// <https://github.com/ultralytics/ultralytics/issues/15812>
#[test]
fn resuming_applies_or_rejects_every_flag() {
    let test_dir = TestDirectory::with_shapes();
    test_dir.run(&format!("train data {TINY_DETECTOR} --epochs 1 --out run"));
    test_dir.run("train --resume run --epochs 3").assert_output_contains(&["18 steps (3 epochs)", "from step 6"]);
    test_dir.assert_trained("run", 18);
    test_dir.run_with_status(1, "train --resume run --epochs 2").assert_error("cannot-resume", &["18 steps"]);
    test_dir.run_with_status(1, "train --resume run --lr 0.1").assert_error("bad-setting", &["setting `lr`", "resume"]);
    std::fs::rename(test_dir.path("data"), test_dir.path("moved")).unwrap();
    test_dir.run("train moved --resume run --steps 19");
    test_dir.remove("moved/train/0000.xml");
    test_dir
        .run_with_status(1, "train --resume run --steps 20")
        .assert_error("cannot-resume", &["changed", "--weights"]);
}

/// <https://github.com/roboflow/rf-detr/pull/1318>
#[test]
fn a_worse_model_never_replaces_the_best() {
    let test_dir = TestDirectory::with_shapes();
    test_dir.run(&format!("train data {TINY_DETECTOR} --epochs 25 --set validate_every=1 --out run"));
    test_dir
        .run_with_status(1, "train --resume run/best.safetensors")
        .assert_error("cannot-resume", &["optimizer state", "last.safetensors"]);
    // Extending the run raises the learning rate again, which lowers the scores.
    test_dir.run("train --resume run --epochs 40");
    let scores: Vec<f64> = test_dir.read_metrics("run").iter().filter_map(|line| line["val"]["ap"].as_f64()).collect();
    let best_ap = scores.iter().copied().fold(0.0, f64::max);
    assert!(scores.len() == 40 && best_ap > 0.0 && scores[25..].iter().any(|&score| score < best_ap));
    assert_eq!(test_dir.run("eval run data --json").json()["ap"], best_ap);
}

/// <https://github.com/facebookresearch/detectron2/issues/508>, <https://github.com/ultralytics/ultralytics/issues/1299>
#[test]
fn divergence_rolls_back_with_a_lower_learning_rate_and_fails_after_five_rollbacks() {
    let test_dir = TestDirectory::with_shapes();
    let train = format!("train data {TINY_DETECTOR} --steps 30 --set optimiser=sgd --set clip_norm=none");
    test_dir.run(&format!("{train} --lr 20 --out recovered")).assert_repaired("diverged", &["to step"]);
    assert_eq!(test_dir.read_steps("recovered").len(), 30);
    test_dir
        .run_with_status(1, &format!("{train} --lr 1e30 --out failed"))
        .assert_error("diverged", &["5 times", ".png", "--lr"]);
    for run in ["recovered", "failed"] {
        test_dir.assert_finite_weights(run);
        assert!(test_dir.read_text(&format!("{run}/findings.json")).contains("diverged"));
    }
}

#[test]
fn training_and_validation_use_the_same_precision() {
    let test_dir = TestDirectory::with_shapes();
    test_dir.run(&format!("train data {TINY_DETECTOR} --epochs 10 --precision f32 --out run"));
    let scores = test_dir.run("eval run data --precision f32 --json").json();
    assert!(
        scores["ap"].as_f64().unwrap() > 0.0 && test_dir.read_metrics("run").iter().any(|line| line["val"] == scores)
    );
}

#[test]
fn config_toml_reproduces_a_run_and_no_run_is_overwritten() {
    let test_dir = TestDirectory::with_shapes();
    test_dir.run(&format!("train data {TINY_DETECTOR} --steps 8 --seed 5"));
    test_dir.run("train --config runs/train/config.toml");
    assert_same_runs(&test_dir, ["runs/train", "runs/train2"]);
    test_dir.run_with_status(1, "train data --out runs/train").assert_error("run-exists", &["runs/train", "--resume"]);
}

#[test]
fn patience_and_time_end_a_run() {
    let test_dir = TestDirectory::with_shapes();
    let flags = "--epochs 500 --patience 2 --set validate_every=1";
    test_dir.run(&format!("train data {TINY_DETECTOR} {flags} --out stopped")).assert_finding("stopped-early", &[]);
    assert!(test_dir.read_steps("stopped").len() < 3000);
    // Initializing a GPU that other tests share takes seconds, which count towards `--time`.
    let seconds = if std::env::var_os("CHECKRAIL_TEST_DEVICE").is_some() { 10 } else { 3 };
    test_dir.run(&format!("train data {TINY_DETECTOR} --time {seconds}s --out timed"));
    let learning_rates: Vec<f64> =
        test_dir.read_steps("timed").iter().map(|step| step["lr"].as_f64().unwrap()).collect();
    assert!(learning_rates.last().unwrap() < &(0.5 * learning_rates.iter().copied().fold(0.0, f64::max)));
}
