//! Behavior that all commands share, `demo`, `predict`, and the list of finding codes in the docs.

use std::process::Stdio;

use checkrail::Code;

use crate::support::{TINY_DETECTOR, TestDirectory};

#[test]
fn the_demo_trains_an_accurate_model() {
    let test_dir = TestDirectory::new();
    test_dir.run("demo").assert_output_contains(&["test images", "runs/demo/predictions"]);
    assert!(test_dir.run("eval runs/demo runs/demo/data --split test --json").json()["ap50"].as_f64().unwrap() >= 0.8);
    assert!(image::open(test_dir.path("runs/demo/predictions/0000.png")).is_ok());
}

#[test]
fn a_usage_error_exits_with_2_and_invalid_input_with_1() {
    let test_dir = TestDirectory::with_voc_images(1);
    for usage in [
        "",
        "train",
        "train data --imgsz big",
        "train data --time soon",
        "train data --lr nan",
        "predict run a.png --conf 2",
    ] {
        test_dir.run_with_status(2, usage);
    }
    for (arguments, code, facts) in [
        ("train nowhere", "cannot-read", &["nowhere"][..]),
        ("train data --images nowhere", "cannot-read", &["nowhere"]),
        ("train data --config nowhere.toml", "cannot-read", &["nowhere.toml"]),
        ("train data --weights data/nowhere.pth", "cannot-read", &["nowhere.pth"]),
        ("train data --model frcnn-r18", "bad-setting", &["`model`", "did you mean frcnn-r18-fpn"]),
        ("train data --batch 0", "bad-setting", &["`batch`", "got 0"]),
        ("train --resume nowhere", "cannot-resume", &["nowhere"]),
        ("eval data data", "bad-weights", &["best.safetensors"]),
        ("check data/cat0.png", "no-labels", &["cat0.png"]),
    ] {
        test_dir.run_with_status(1, arguments).assert_error(code, facts);
    }
    assert!(!test_dir.path("runs").exists());
}

#[test]
fn predict_skips_an_unreadable_image_and_never_overwrites_an_input() {
    let test_dir = TestDirectory::with_voc_images(2);
    test_dir.run(&format!("train data {TINY_DETECTOR} --steps 0 --out run"));
    test_dir.write("bad.jpg", "no image");
    test_dir.write_image("more/cat0.png", [7, 300]);
    let output = test_dir.run_with_status(1, "predict run data bad.jpg more --conf 0 --json --draw out");
    output.assert_skipped("unreadable-image", &["bad.jpg"]).assert_error("unreadable-image", &["1 of the 4 "]);
    let lines: Vec<serde_json::Value> = output.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(
        lines.iter().map(|line| line["image"].as_str().unwrap()).collect::<Vec<_>>(),
        ["data/cat0.png", "data/cat1.png", "more/cat0.png"]
    );
    assert!(lines[2]["boxes"].as_array().unwrap().iter().all(|detection| detection["box"][2].as_f64().unwrap() <= 7.0));
    assert_eq!(test_dir.path("out").read_dir().unwrap().count(), 3);
    let original_image = test_dir.read("data/cat0.png");
    for input in ["data", "data/cat0.png", "."] {
        test_dir.run_with_status(1, &format!("predict run {input} --draw ./data")).assert_error("cannot-write", &[]);
    }
    assert!(test_dir.read("data/cat0.png") == original_image);
}

#[test]
fn a_closed_pipe_is_not_an_error() {
    let test_dir = TestDirectory::with_voc_images(2);
    for arguments in [
        &format!("train data {TINY_DETECTOR} --steps 1 --out run"),
        "check data",
        "predict run data",
        "inspect run",
        "eval run data",
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let status = test_dir
            .build_command(arguments)
            .stdout(Stdio::from(writer.try_clone().unwrap()))
            .stderr(Stdio::from(writer))
            .status();
        assert!(status.unwrap().success(), "{arguments}");
    }
}

#[test]
fn control_characters_in_class_names_are_escaped() {
    let test_dir = TestDirectory::new();
    test_dir.write_image("data/a.png", [100, 80]);
    test_dir.write("data/boxes.txt", "a.png,1,1,30,30,\u{1b}[2Jcat\n");
    for arguments in [
        &format!("train data {TINY_DETECTOR} --steps 0 --out run"),
        "check data",
        "predict run data --conf 0",
        "inspect run",
        "eval run data",
    ] {
        let output = test_dir.run(arguments);
        assert!(!(output.assert_output_contains(&["[2Jcat"]).stdout.clone() + &output.stderr).contains('\u{1b}'));
    }
}

#[test]
fn the_docs_list_every_finding_code() {
    let page = include_str!("../../docs/findings.md");
    Code::ALL.iter().for_each(|code| assert!(page.contains(&format!("| `{code}` |")), "{code}"));
}

#[test]
fn every_command_has_an_example_and_completions() {
    let test_dir = TestDirectory::new();
    let script = test_dir.run("completions bash").stdout;
    for command in ["demo", "check", "train", "eval", "predict", "speak", "export", "inspect", "explain"] {
        test_dir
            .run(&format!("{command} --help"))
            .assert_output_contains(&[&format!("Example:\n  checkrail {command} ")]);
        assert!(script.contains(command));
    }
}
