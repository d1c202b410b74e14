//! Recovery from signals and lost data, and the state from which a resumed or fine-tuned run starts.

use std::fs;
use std::process::{Command, Stdio};

use crate::support::{TEXTS, TINY_DETECTOR, TINY_VOICE, TestDirectory, send_signal};

fn read_findings(test_dir: &TestDirectory) -> String {
    test_dir.read_text("run/findings.json")
}

#[cfg(target_os = "linux")]
#[test]
fn sighup_saves_the_run_unless_the_signal_is_ignored() {
    let test_dir = TestDirectory::with_shapes();
    for (run, disposition) in [("default", "--default-signal=HUP"), ("nohup", "--ignore-signal=HUP")] {
        let train = test_dir.build_command(&format!("train data {TINY_DETECTOR} --steps 1000000 --out {run}"));
        let mut command = Command::new("env");
        command.arg(disposition).arg(train.get_program()).args(train.get_args()).current_dir(test_dir.path(""));
        command.envs(train.get_envs().filter_map(|(name, value)| Some((name, value?))));
        let mut child = command.stderr(Stdio::null()).spawn().unwrap();
        test_dir.wait_for_step(run, 2);
        send_signal(&child, "HUP");
        if run == "nohup" {
            test_dir.wait_for_step(run, test_dir.read_steps(run).len() + 10);
            send_signal(&child, "TERM");
        }
        assert_eq!(child.wait().unwrap().code(), Some(130));
        assert_eq!(test_dir.read_saved_step(&format!("{run}/last.safetensors")), test_dir.read_steps(run).len());
    }
}

#[test]
fn losing_the_data_stops_the_run_after_a_checkpoint() {
    for directory in ["data", "data/train", "data/val"] {
        let test_dir = TestDirectory::with_shapes();
        let mut child =
            test_dir.spawn(&format!("train data {TINY_DETECTOR} --steps 1000000 --set validate_every=1 --out run"));
        test_dir.wait_for_step("run", 2);
        fs::rename(test_dir.path(directory), test_dir.path("unmounted")).unwrap();
        assert_eq!(child.wait().unwrap().code(), Some(1), "{directory}");
        let step_count = test_dir.read_steps("run").len();
        assert_eq!(test_dir.read_saved_step("run/last.safetensors"), step_count);
        assert!(read_findings(&test_dir).contains("data-lost"));
        fs::rename(test_dir.path("unmounted"), test_dir.path(directory)).unwrap();
        test_dir.run(&format!("train --resume run --steps {}", step_count + 2));
        assert!(test_dir.assert_trained("run", step_count + 2).iter().all(|step| step["loss"] != 0.0));
        assert!(!read_findings(&test_dir).contains("data-lost"));
    }
}

#[cfg(unix)]
#[test]
fn one_lost_image_is_skipped_even_if_it_is_the_whole_batch() {
    let test_dir = TestDirectory::with_shapes();
    let flags = TINY_DETECTOR.replace("--batch 2", "--batch 1");
    let mut child = test_dir.spawn(&format!("train data {flags} --steps 1000000 --set validate_every=1 --out run"));
    test_dir.wait_for_step("run", 1);
    ["train", "val"]
        .into_iter()
        .for_each(|split| fs::remove_file(test_dir.path(&format!("data/{split}/0001.png"))).unwrap());
    test_dir.wait_for_step("run", test_dir.read_steps("run").len() + 40);
    send_signal(&child, "INT");
    assert_eq!(child.wait().unwrap().code(), Some(130));
    assert!(test_dir.read_steps("run").iter().all(|step| step["loss"] != 0.0));
    assert_eq!(read_findings(&test_dir).matches("0001.png").count(), 2);
}

#[test]
fn a_validation_without_clips_is_not_logged() {
    let test_dir = TestDirectory::with_speech(&TEXTS);
    let mut child =
        test_dir.spawn(&format!("train data {TINY_VOICE} --steps 1000000 --set validate_every=1 --out run"));
    test_dir.wait_for_step("run", 10);
    ["data", "cache"]
        .into_iter()
        .for_each(|name| fs::rename(test_dir.path(name), test_dir.path(&format!("old-{name}"))).unwrap());
    assert_eq!(child.wait().unwrap().code(), Some(1));
    let validations = test_dir.read_validations("run");
    assert!(!validations.is_empty() && validations.iter().all(|line| line["val"]["clips"] != 0));
}

#[test]
fn the_time_flag_extends_a_run_by_any_fraction_of_a_second() {
    let test_dir = TestDirectory::with_shapes();
    test_dir.run(&format!("train data {TINY_DETECTOR} --steps 1 --out run"));
    for _ in 0..3 {
        test_dir.run("train --resume run --time 0.1234567891234s");
    }
}

#[test]
fn resuming_never_overwrites_the_files_of_another_directory() {
    let test_dir = TestDirectory::with_shapes();
    test_dir.run(&format!("train data {TINY_DETECTOR} --steps 2 --out run"));
    let checkpoint = test_dir.read("run/last.safetensors");
    for name in ["config.toml", "report.html", "metrics.jsonl", "best.safetensors", "findings.json", "splits.json"] {
        let directory = name.replace('.', "-");
        test_dir.write(&format!("{directory}/last.safetensors"), &checkpoint);
        test_dir.write(&format!("{directory}/{name}"), "the user's");
        test_dir
            .run_with_status(1, &format!("train --resume {directory} --steps 3"))
            .assert_error("cannot-resume", &[name]);
        test_dir
            .run(&format!("train --resume {directory}/last.safetensors --steps 3"))
            .assert_output_contains(&["runs/train", "from step 2"]);
        assert_eq!(test_dir.read(&format!("{directory}/{name}")), b"the user's");
        assert_eq!(test_dir.path(&directory).read_dir().unwrap().count(), 2);
    }
    test_dir.write("run/backup.safetensors", &checkpoint);
    test_dir.run("train --resume run/last.safetensors --steps 5");
    test_dir.run("train --resume run/backup.safetensors --steps 3");
    assert_eq!(test_dir.read_saved_step("run/last.safetensors"), 5);
}

#[test]
fn a_findings_file_that_does_not_parse_is_reported() {
    let test_dir = TestDirectory::with_shapes();
    test_dir.run(&format!("train data {TINY_DETECTOR} --steps 1 --out run"));
    test_dir.write("run/findings.json", "[{");
    test_dir.run("train --resume run --steps 2").assert_skipped("cannot-read", &["findings.json"]);
    assert!(read_findings(&test_dir).contains("cannot-read"));
}

#[test]
fn fine_tuning_validates_the_initial_weights_and_can_keep_them_as_the_best() {
    let test_dir = TestDirectory::with_shapes();
    test_dir.run(&format!("train data {TINY_DETECTOR} --epochs 25 --out start"));
    assert_ne!(test_dir.read_validations("start")[0]["step"], 0);
    let flags = TINY_DETECTOR.replace("--weights none", "--weights start");
    let high_lr_flags = "--epochs 1 --lr 0.02 --set warmup_steps=1";
    test_dir
        .run(&format!("train data {flags} {high_lr_flags} --out run"))
        .assert_note("learned-little", &["best.safetensors", "last.safetensors"]);
    let validations = test_dir.read_validations("run");
    assert_eq!([&validations[0]["step"], &validations[1]["step"]], [0, 6]);
    assert!(validations[0]["val"]["ap"].as_f64() > validations[1]["val"]["ap"].as_f64());
    assert!(test_dir.read_weights("run/best.safetensors") == test_dir.read_weights("start/best.safetensors"));

    for name in ["train/a", "train/b", "val/c"] {
        test_dir.write_voc_sample(&format!("cats/{name}"), [64, 64], &[("cat", [10.0, 20.0, 50.0, 60.0])]);
    }
    test_dir.write("names.txt", "cat\n");
    test_dir.run(&format!("train cats {flags} --set class_names=names.txt --steps 1 --out new-classes"));
    test_dir.run(&format!("train data {flags} --set load_predictors=false --steps 1 --out backbone"));
    ["new-classes", "backbone"].into_iter().for_each(|run| assert_eq!(test_dir.read_validations(run)[0]["step"], 1));
}

#[test]
fn fine_tuning_a_voice_validates_the_initial_weights() {
    let test_dir = TestDirectory::with_speech(&TEXTS);
    test_dir.run(&format!("train data {TINY_VOICE} --steps 2 --out start"));
    test_dir.run("train data --weights start --steps 1 --threads 1 --out run");
    assert_ne!(test_dir.read_validations("start")[0]["step"], 0);
    assert_eq!(test_dir.read_validations("run")[0]["step"], 0);
}

#[test]
fn patience_needs_validation_data() {
    let test_dir = TestDirectory::with_shapes();
    let flags = format!("data {TINY_DETECTOR} --val none --steps 1 --out run");
    test_dir
        .run_with_status(1, &format!("train {flags} --patience 2"))
        .assert_error("bad-setting", &["`patience`", "--val"]);
    test_dir.check_expecting_error(&format!("{flags} --patience 2")).assert_finding("bad-setting", &["`patience`"]);
    test_dir.run(&format!("train {flags}"));
    test_dir
        .run_with_status(1, "train --resume run --steps 2 --patience 2")
        .assert_error("bad-setting", &["`patience`"]);
}
