//! The stored confidence, the settings of `predict` and `eval`, globs, and `compare`.

use serde_json::{Value, json};

use crate::support::{TINY_DETECTOR, TestDirectory};

fn predict_boxes(test_dir: &TestDirectory, flags: &str) -> Vec<Value> {
    let output = test_dir.run(&format!("predict run data/00.png --json {flags}")).json();
    output["boxes"].as_array().unwrap().clone()
}

#[test]
fn the_confidence_with_the_best_validation_f1_is_the_default() {
    let test_dir = TestDirectory::from_fixture("format-4");
    let scores = test_dir.run("eval run data --json").json();
    let conf = scores["conf"].as_f64().unwrap();
    assert_eq!(test_dir.run("inspect run --json").json()["description"]["val"]["best_conf"], conf);
    assert_ne!(conf, 0.25);
    let predict_all = |flags: &str| test_dir.run(&format!("predict run data {flags}")).stdout;
    assert_eq!(predict_all(""), predict_all(&format!("--conf {conf}")));
    assert_ne!(predict_all(""), predict_all("--conf 0.25"));
    let other_scores = test_dir.run("eval run data --conf 0.05 --json").json();
    assert!(other_scores["ap"] == scores["ap"] && other_scores["f1"].as_f64() < scores["f1"].as_f64());
    assert_eq!(TestDirectory::from_fixture("format-3").run("eval run data --json").json()["conf"], 0.25);
}

#[test]
fn each_prediction_setting_takes_effect() {
    let test_dir = TestDirectory::from_fixture("format-3");
    let all_boxes = predict_boxes(&test_dir, "--conf 0.01");
    let weakest_class = (0..3)
        .find(|&class| all_boxes[0]["class"] != class && all_boxes.iter().any(|entry| entry["class"] == class))
        .unwrap();
    let expected = all_boxes.iter().find(|entry| entry["class"] == weakest_class).unwrap();
    for class in [weakest_class.to_string(), expected["label"].as_str().unwrap().to_uppercase()] {
        assert_eq!(
            predict_boxes(&test_dir, &format!("--conf 0.01 --max-det 1 --classes {class}")),
            std::slice::from_ref(expected)
        );
    }
    assert!(
        predict_boxes(&test_dir, "--conf 0.01 --iou 0.01").len()
            < predict_boxes(&test_dir, "--conf 0.01 --iou 0.9").len()
    );
    assert_ne!(predict_boxes(&test_dir, "--conf 0.01 --imgsz 96"), all_boxes);
    assert_ne!(predict_boxes(&test_dir, "--conf 0.01 --tile 40"), predict_boxes(&test_dir, "--conf 0.01 --imgsz 100%"));
    test_dir.run_with_status(1, "predict run data --classes sqare").assert_error("unknown-class", &["`square`"]);
    test_dir.run_with_status(1, "predict run data --imgsz 100000").assert_error("bad-setting", &["8192"]);
    let scores = test_dir.run("eval run data --split all --classes square --json").json();
    assert_eq!(Vec::from_iter(scores["per_class"].as_object().unwrap().keys()), ["square"]);
}

#[test]
fn batches_give_the_results_of_single_images() {
    let test_dir = TestDirectory::from_fixture("format-4");
    test_dir.write_image("data/04-other-size.png", [50, 70]);
    test_dir.write("data/02-damaged.png", "no image");
    for flags in ["", "--tile 40"] {
        let [single, batched] = [1, 4].map(|size| {
            test_dir.run_with_status(1, &format!("predict run data --precision f32 --batch {size} {flags}")).stdout
        });
        assert_eq!(single, batched);
    }
}

#[test]
fn drawings_mirror_the_directories_below_a_source_or_a_glob() {
    let test_dir = TestDirectory::from_fixture("format-3");
    ["day/a.png", "night/a.png", "night/late/b.jpg"]
        .iter()
        .for_each(|name| test_dir.write_image(&format!("photos/{name}"), [40, 30]));
    test_dir.run("predict run photos --draw all");
    assert!(
        ["day/a.png", "night/a.png", "night/late/b.jpg"].iter().all(|name| test_dir.path("all").join(name).is_file())
    );
    assert_eq!(test_dir.run("predict run ./photos/**/*.png --draw some --json").stdout.lines().count(), 2);
    assert!(test_dir.path("some/night/a.png").is_file());
    test_dir.run_with_status(1, "predict run photos/*.gif").assert_error("missing-image", &["glob"]);
    test_dir.run("predict run photos --draw photos/drawn");
    test_dir.run_with_status(1, "predict run photos --draw photos/drawn").assert_error("cannot-write", &["inside"]);
}

#[test]
fn eval_needs_no_data_and_compare_lists_the_differences() {
    let test_dir = TestDirectory::with_shapes();
    test_dir.run(&format!("train data {TINY_DETECTOR} --steps 2 --out first"));
    test_dir.run(&format!("train data {TINY_DETECTOR} --steps 2 --lr 0.003 --out second"));
    assert_eq!(
        test_dir.run("eval first --json --report page.html").json(),
        test_dir.run("eval first data --json").json()
    );
    assert!(test_dir.read_text("page.html").contains("F1 against confidence"));
    let comparison = test_dir.run("compare first second --json").json();
    assert_eq!(Vec::from_iter(comparison["settings"].as_object().unwrap().keys()), ["lr"]);
    assert_eq!(comparison["runs"][1]["scores"], test_dir.read_validations("second").last().unwrap()["val"]);
    test_dir.run(&format!("train data/train {TINY_DETECTOR} --steps 1 --out third"));
    test_dir
        .run("compare first third")
        .assert_note("splits", &["not comparable"])
        .assert_output_contains(&["triangle", "ap50"]);
    test_dir.remove("data");
    test_dir.run_with_status(1, "eval first").assert_error("no-labels", &["DATA"]);
}

#[test]
fn the_results_of_another_tool_are_scored_by_their_ids() {
    let test_dir = TestDirectory::with_voc_images(2);
    let write_results = |image_id: &str, category_id: u8| {
        let result =
            json!([{"image_id": image_id, "category_id": category_id, "bbox": [10, 20, 40, 40], "score": 0.9}]);
        test_dir.write("results.json", format!("\u{feff}{result}"));
    };
    write_results("cat1", 1);
    let scores = test_dir.run("eval results.json data --json").json();
    assert_eq!(
        [&scores["precision"], &scores["recall"], &scores["ap_small"]],
        [&json!(1.0), &json!(0.5), &Value::Null]
    );
    test_dir.run_with_status(1, "eval results.json data --imgsz 64").assert_error("bad-setting", &["imgsz"]);
    write_results("cat1", 0);
    test_dir.run_with_status(1, "eval results.json data").assert_error("unknown-class", &["result 1", "--ids"]);
    write_results("dog", 1);
    test_dir.run_with_status(1, "eval results.json data").assert_error("missing-image", &["dog"]);
}
