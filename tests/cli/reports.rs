//! The HTML report, and results in the formats of other tools.

use serde_json::json;

use crate::support::{TINY_DETECTOR, TestDirectory};

const MARKUP: &str = "<img src=x onerror=alert(1)>";

#[test]
fn the_report_of_a_run_escapes_names() {
    let test_dir = TestDirectory::with_voc_images(3);
    let class = MARKUP.replace('<', "&lt;").replace('>', "&gt;");
    test_dir.write_voc_sample(&format!("data/{MARKUP}"), [100, 80], &[(&class, [10.0, 20.0, 150.0, 60.0])]);
    test_dir.write_voc_sample(&format!("other/{MARKUP}"), [100, 80], &[(&class, [10.0, 20.0, 50.0, 60.0])]);
    test_dir.run(&format!("train data {TINY_DETECTOR} --val other --steps 3 --out run"));
    let page = test_dir.read_text("run/report.html");
    assert!(!page.contains(MARKUP) && page.contains(&class));
    let titles = ["Training", "Findings", "Precision and recall", "Confusion", "The worst images"];
    for title in titles.into_iter().chain(["Images with findings", "Augmented samples", "Objects of each class"]) {
        assert!(page.contains(&format!("<h2>{title}</h2>")), "{title}");
    }
    assert!(page.contains("Finished after 3 steps") && page.contains(r#"invalid""#));
    // Resuming a finished run rewrites the same report.
    test_dir.run("train --resume run");
    assert_eq!(test_dir.read_text("run/report.html"), page);
    // A directory at the temporary path makes the write fail.
    test_dir.create_parent_directories("run/report.html.partial/file");
    test_dir
        .run("train --resume run --steps 5")
        .assert_skipped("cannot-write", &[])
        .assert_output_contains(&["after 5 steps"]);
}

#[test]
fn the_report_of_a_failed_check_shows_the_error() {
    let test_dir = TestDirectory::new();
    for index in 0..6 {
        test_dir.write_voc_sample(&format!("data/{index}"), [100, 80], &[("cat", [60.0, 50.0, 20.0, 10.0])]);
    }
    test_dir.run_with_status(1, "check data --report page.html");
    let page = test_dir.read_text("page.html");
    assert!(page.contains("Cannot train") && page.contains("box-convention") && page.contains("data:image/jpeg"));
    test_dir.run_with_status(2, "check data --report data/0.xml").assert_output_contains(&["--report", ".html"]);
}

#[test]
fn a_model_with_a_low_score_gets_a_diagnosis() {
    let test_dir = TestDirectory::with_voc_images(2);
    test_dir.write_voc_sample("dogs/one", [100, 80], &[("dog", [10.0, 20.0, 50.0, 60.0])]);
    test_dir.write_voc_sample("dogs/two", [100, 80], &[("cat", [70.0, 60.0, 73.0, 63.0])]);
    test_dir.write_voc_sample("tiny/one", [100, 80], &[("cat", [70.0, 60.0, 73.0, 63.0])]);
    let cases = [
        ("data --val dogs --steps 2", "2 steps from random weights"),
        ("tiny --val dogs --steps 2", "under 8 px"),
        ("data --val dogs --steps 150 --set validate_every=1000", "on training images"),
    ];
    for (index, (flags, reason)) in cases.into_iter().enumerate() {
        test_dir
            .run(&format!("train {flags} {TINY_DETECTOR} --out run{index}"))
            .assert_finding("learned-little", &[reason]);
        assert!(test_dir.read_text(&format!("run{index}/report.html")).contains(reason));
    }
}

#[test]
fn predictions_are_written_as_yolo_labels_and_coco_results() {
    let test_dir = TestDirectory::from_fixture("format-1");
    let prediction =
        test_dir.run("predict run data/0001.png --conf 0.01 --json --yolo labels --coco results.json").json();
    let detections = prediction["boxes"].as_array().unwrap();
    let results = test_dir.read_json("results.json");
    let classes = test_dir.read_text("labels/classes.txt");
    let labels = test_dir.read_text("labels/0001.txt");
    let size = image::image_dimensions(test_dir.path("data/0001.png")).map(<[u32; 2]>::from).unwrap().map(f64::from);
    assert!(!detections.is_empty() && labels.lines().count() == detections.len());
    for (index, (detection, label)) in detections.iter().zip(labels.lines()).enumerate() {
        let fields: Vec<f64> = label.split(' ').map(|field| field.parse().unwrap()).collect();
        let [x1, y1, x2, y2] = [0, 1, 2, 3].map(|edge| detection["box"][edge].as_f64().unwrap());
        let result = &results[index];
        assert_eq!(detection["label"], classes.lines().nth(fields[0] as usize).unwrap());
        assert_eq!((&result["image_id"], &result["category_id"]), (&json!(1), &json!(fields[0] as u64 + 1)));
        let cxcywh = [x1.midpoint(x2), y1.midpoint(y2), x2 - x1, y2 - y1];
        let xywh = [x1, y1, x2 - x1, y2 - y1];
        for component in 0..4 {
            assert!((fields[1 + component] * size[component % 2] - cxcywh[component]).abs() < 1e-3);
            assert!((result["bbox"][component].as_f64().unwrap() - xywh[component]).abs() < 1e-3);
        }
    }

    let categories: Vec<_> = classes.lines().zip(40..).map(|(name, id)| json!({"id": id, "name": name})).collect();
    let images = [json!({"id": 77, "file_name": "photos\\0001.png"})];
    test_dir.write("ids.json", json!({"images": images, "categories": categories}).to_string());
    test_dir.run("predict run data/0001.png --conf 0.01 --coco mapped.json --ids ids.json");
    let mapped_results = test_dir.read_json("mapped.json");
    assert_eq!(mapped_results[0]["image_id"], 77);
    assert_eq!(mapped_results[0]["category_id"], results[0]["category_id"].as_u64().unwrap() + 39);
    test_dir
        .run_with_status(1, "predict run data --coco other.json --ids ids.json")
        .assert_error("missing-image", &["0000.png", "--ids"]);
    test_dir.write_image("more/0001.png", [64, 48]);
    test_dir
        .run_with_status(1, "predict run data more --coco new/same.json")
        .assert_error("ambiguous-image", &["0001.png", "id, 1"]);
    test_dir.run_with_status(1, "predict run data more --yolo same").assert_error("cannot-write", &["0001", "stem"]);
    test_dir.write("labels/0001.txt", "");
    for flags in ["--yolo labels", "--coco ids.json"] {
        test_dir
            .run_with_status(1, &format!("predict run data {flags}"))
            .assert_error("cannot-write", &["--overwrite"]);
    }
}

#[test]
fn dctts_voices_are_not_exported() {
    let test_dir = TestDirectory::from_fixture("voice-1");
    test_dir.run_with_status(1, "export run --out model.onnx").assert_error("cannot-export", &["DC-TTS"]);
    assert!(!test_dir.path("model.onnx").exists());
}
