//! No command overwrites a user's file or an input, and every failed write and every unread file is reported.

use std::fs;

use serde_json::{Value, json};

use crate::support::{TINY_DETECTOR, TestDirectory};

/// Returns a directory with two labeled images in `data`, and an untrained model in `run`.
fn create_untrained_run() -> TestDirectory {
    let test_dir = TestDirectory::with_voc_images(2);
    test_dir.run(&format!("train data {TINY_DETECTOR} --steps 0 --out run"));
    test_dir
}

fn list_names(test_dir: &TestDirectory, directory: &str) -> Vec<String> {
    let entries = test_dir.path(directory).read_dir().unwrap();
    let mut names: Vec<String> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn every_output_overwrites_only_files_that_checkrail_wrote() {
    let test_dir = create_untrained_run();
    let segmenter = "--model blitznet300 --backbone mobilenet-v1 --set width_factor=0.1 --weights none --imgsz 64x64";
    for name in ["cat0", "cat1"] {
        let path = test_dir.create_parent_directories(&format!("data/SegmentationClass/{name}.png"));
        image::GrayImage::from_fn(100, 80, |x, _| [u8::from(x < 50)].into()).save(path).unwrap();
    }
    test_dir.run(&format!("train data {segmenter} --steps 0 --out segmenter"));
    for (command, output_path) in [
        ("predict run data --draw drawn", "drawn/cat1.png"),
        ("predict segmenter data --masks masks", "masks/cat1.png"),
        ("predict run data --yolo yolo", "yolo/cat1.txt"),
        ("predict run data --yolo yolo", "yolo/classes.txt"),
        ("predict run data --coco results.json", "results.json"),
        (&format!("check data {TINY_DETECTOR} --report data/report.html"), "data/report.html"),
        (&format!("check data {TINY_DETECTOR} --draw previews"), "previews/labels-01-cat0.jpg"),
        ("export run --out model.onnx", "model.onnx"),
    ] {
        test_dir.write(&format!("{output_path}.partial"), "the user's");
        test_dir.run(command);
        test_dir.run(command);
        test_dir.write(output_path, "corrected");
        test_dir.run_with_status(1, command).assert_error("cannot-write", &[output_path, "--overwrite"]);
        assert_eq!(test_dir.read(output_path), b"corrected");
        test_dir.run(&format!("{command} --overwrite"));
        assert_ne!(test_dir.read(output_path), b"corrected");
        assert_eq!(test_dir.read(&format!("{output_path}.partial")), b"the user's");
    }
    assert_eq!(list_names(&test_dir, "drawn"), ["cat0.png", "cat1.png", "cat1.png.partial"]);
}

#[test]
fn all_targets_are_checked_before_any_is_written() {
    let test_dir = create_untrained_run();
    test_dir.write_image("photos/cat1.png", [30, 30]);
    test_dir
        .run_with_status(1, "predict run data --yolo labels --draw photos")
        .assert_error("cannot-write", &["photos/cat1.png", "no record"]);
    assert_eq!(list_names(&test_dir, "photos"), ["cat1.png"]);
    assert!(list_names(&test_dir, "labels").is_empty());
}

#[cfg(unix)]
#[test]
fn no_input_is_replaced_through_a_link_even_with_overwrite() {
    let test_dir = create_untrained_run();
    let images = [0, 1].map(|id| json!({"id": id, "file_name": format!("cat{id}.png")}));
    test_dir.write("ids.json", json!({"images": images, "categories": [{"id": 1, "name": "cat"}]}).to_string());
    for (command, output_path, input) in [
        ("predict run data --draw drawn", "drawn/cat0.png", "data/cat1.png"),
        ("predict run data --yolo labels", "labels/cat0.txt", "run/best.safetensors"),
        ("predict run data --coco results.json --ids ids.json", "results.json", "ids.json"),
        ("export run --out model.onnx", "model.onnx", "run/best.safetensors"),
        (&format!("check data {TINY_DETECTOR} --report page.html"), "page.html", "data/cat0.xml"),
        (&format!("check data {TINY_DETECTOR} --draw previews"), "previews/labels-01-cat0.jpg", "data/cat0.xml"),
    ] {
        for create_link in [fs::hard_link, std::os::unix::fs::symlink] {
            create_link(test_dir.path(input), test_dir.create_parent_directories(output_path)).unwrap();
            test_dir
                .run_with_status(1, &format!("{command} --overwrite"))
                .assert_error("cannot-write", &[output_path, "an input"]);
            fs::remove_file(test_dir.path(output_path)).unwrap();
        }
    }
    std::os::unix::fs::symlink("data", test_dir.path("linked")).unwrap();
    test_dir
        .run_with_status(1, "predict run data --draw linked --overwrite")
        .assert_error("cannot-write", &["--draw", "another directory"]);
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_is_an_error() {
    let test_dir = create_untrained_run();
    test_dir.write_image("photo.jpg", [20, 20]);
    for (command, output_path) in [
        ("predict run photo.jpg --draw drawn", "drawn/photo.jpg"),
        ("predict run data --yolo labels", "labels/cat1.txt"),
        ("export run --out model.onnx", "model.onnx"),
    ] {
        std::os::unix::fs::symlink("/dev/full", test_dir.create_parent_directories(output_path)).unwrap();
        test_dir.run_with_status(1, command).assert_finding("cannot-write", &[output_path, "os error 28"]);
    }
}

#[test]
fn a_class_list_is_not_overwritten_while_other_label_files_use_it() {
    let test_dir = create_untrained_run();
    test_dir.write_voc_sample("dogs/dog", [100, 80], &[("dog", [10.0, 20.0, 50.0, 60.0])]);
    test_dir.run(&format!("train dogs {TINY_DETECTOR} --steps 0 --out other"));
    test_dir.run("predict run data --yolo labels");
    test_dir
        .run_with_status(1, "predict other dogs --yolo labels")
        .assert_error("cannot-write", &["classes.txt", "cat0.txt"]);
    test_dir.run("predict other data --yolo labels");
    assert_eq!(test_dir.read("labels/classes.txt"), b"dog\n");
}

#[test]
fn json_boxes_have_the_index_of_their_class() {
    let test_dir = TestDirectory::with_shapes();
    test_dir.run(&format!("train data {TINY_DETECTOR} --steps 0 --out run"));
    let classes = test_dir.run("inspect run --json").json()["classes"].clone();
    let prediction = test_dir.run("predict run data/val/0000.png --conf 0 --max-det 1000 --json").json();
    let boxes = prediction["boxes"].as_array().unwrap();
    assert!(boxes.iter().any(|detection| detection["class"] == 2));
    assert!(boxes.iter().all(|detection| classes[detection["class"].as_u64().unwrap() as usize] == detection["label"]));
}

#[test]
fn predict_reports_every_unread_file_and_groups_findings_by_cause() {
    let test_dir = create_untrained_run();
    ["data/photo.jxl", "data/clip.mp4", "data/scan"].into_iter().for_each(|name| test_dir.write(name, "content"));
    let output = test_dir.run_with_status(1, "predict run data --conf 1");
    output.assert_output_contains(&["photo.jxl", "clip.mp4", "data/scan", "2 label"]);
    assert_eq!(output.stderr.matches("skipped[").count(), 3);
    (0..300).for_each(|index| test_dir.write(&format!("damaged/{index}.jpg"), "no image"));
    let output = test_dir.run_with_status(1, "predict run damaged");
    assert!(
        output
            .assert_skipped("unreadable-image", &["299 more"])
            .assert_error("unreadable-image", &["300 of the 300 "])
            .stderr
            .lines()
            .count()
            < 8
    );
}

#[test]
fn a_run_records_its_splits_and_groups_its_findings() {
    let test_dir = TestDirectory::with_voc_images(200);
    (0..30).for_each(|index| test_dir.write(&format!("data/cat{index}.png"), "no image"));
    let output = test_dir.run(&format!("train data {TINY_DETECTOR} --steps 0 --out run"));
    assert_eq!(output.assert_finding("unreadable-image", &["29 more"]).findings_with_code("unreadable-image").len(), 1);
    test_dir.run("train --resume run --steps 1");
    let findings: Vec<Value> = serde_json::from_slice(&test_dir.read("run/findings.json")).unwrap();
    let unreadable: Vec<&Value> = findings.iter().filter(|finding| finding["code"] == "unreadable-image").collect();
    assert_eq!((unreadable.len(), unreadable[0]["occurrences"].as_array().unwrap().len()), (1, 29));
    let page = test_dir.read_text("run/report.html");
    assert!(page.contains("unreadable-image: 30") && page.contains("29 more"));
    let splits = test_dir.read_json("run/splits.json");
    let count_entries = |key: &str| splits[key].as_array().unwrap().len();
    assert_eq!(count_entries("train") + count_entries("val") + count_entries("test"), 170);
    assert!(count_entries("val") > 0 && count_entries("skipped") >= 30);
}

#[test]
fn check_does_not_draw_into_the_image_directory() {
    let test_dir = TestDirectory::new();
    test_dir.write_yolo(["data/images", "data/labels"], "a", 2, 1);
    for directory in ["data/images", "data/images/drawn"] {
        test_dir
            .run_with_status(1, &format!("check data {TINY_DETECTOR} --draw {directory} --overwrite"))
            .assert_error("cannot-write", &[]);
    }
    assert_eq!(fs::read_dir(test_dir.path("data/images")).unwrap().count(), 2);
}
