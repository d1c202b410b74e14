//! DETR and RF-DETR end to end, on tiny models with random weights.

use std::process::Stdio;

use serde_json::{Value, json};

use crate::support::{CAT_LABELS, LabeledBox, TestDirectory, send_signal};

const TRANSFORMER_FLAGS: &str = "--weights none --batch 2 --threads 1 --set hidden_dim=16 --set attention_heads=2 \
                                 --set ffn_dim=32 --set decoder_layers=2";
const DETR_FLAGS: &str = "--model detr-r50 --backbone mini --set encoder_layers=1";
const RF_DETR_FLAGS: &str =
    "--model rf-detr-nano --backbone vit-mini --set query_groups=2 --set cross_attention_heads=2";

/// Returns the flags of a tiny model of each family, with its default input size and number of queries.
fn list_default_models() -> [String; 2] {
    [DETR_FLAGS, RF_DETR_FLAGS].map(|flags| format!("{flags} {TRANSFORMER_FLAGS}"))
}

/// Returns the flags of a tiny model of each family, with an input of 64 pixels and 6 queries.
pub fn list_tiny_models() -> [String; 2] {
    list_default_models().map(|flags| format!("{flags} --imgsz 64 --set queries=6"))
}

/// Writes a square image with a grid of `side_count` by `side_count` objects, 8 pixels apart.
fn write_grid(test_dir: &TestDirectory, stem: &str, side_count: u32) {
    let corners =
        (0..side_count.pow(2)).map(|index| [index % side_count, index / side_count].map(|cell| 8.0 * cell as f32));
    let objects: Vec<LabeledBox> = corners.map(|[x, y]| ("cat", [x + 1.0, y + 1.0, x + 7.0, y + 7.0])).collect();
    test_dir.write_voc_sample(stem, [8 * side_count; 2], &objects);
}

/// Returns the boxes that `run` predicts for `image` at any score.
#[track_caller]
fn predict_boxes(test_dir: &TestDirectory, run: &str, image: &str, flags: &str) -> Vec<[f32; 4]> {
    let output = test_dir.run(&format!("predict {run} {image} --conf 0 --json {flags}")).json();
    let boxes = output["boxes"].as_array().unwrap().iter();
    boxes.map(|detection| serde_json::from_value(detection["box"].clone()).unwrap()).collect()
}

#[test]
fn a_run_reports_predicts_evaluates_exports_and_resumes() {
    for model in list_tiny_models() {
        let test_dir = TestDirectory::with_shapes();
        test_dir
            .run(&format!("train data {model} --steps 2 --out run"))
            .assert_note("learned-little", &["random weights", "--model auto"]);
        let page = test_dir.read_text("run/report.html");
        assert!(page.contains("<h2>Object sizes</h2>") && page.contains("<h2>Confusion</h2>"));
        assert!(!page.contains("anchors"));

        assert_eq!(predict_boxes(&test_dir, "run", "data/val/0000.png", "--max-det 3").len(), 3);
        let scores = test_dir.run("eval run data --json").json();
        assert_eq!(scores["images"], 4);
        assert_eq!(scores["ap"], test_dir.read_validations("run").last().unwrap()["val"]["ap"]);
        test_dir.run("export run --out model.onnx");
        assert!(test_dir.read("model.onnx").windows(4).any(|bytes| bytes == b"TopK"));

        test_dir.run("train --resume run --steps 3");
        test_dir.assert_trained("run", 3);
        test_dir.run("train --config run/config.toml --steps 1 --out repeated");
        assert_eq!(test_dir.read_steps("repeated")[0]["loss"], test_dir.read_steps("run")[0]["loss"]);
    }
}

#[test]
fn a_batch_without_objects_has_only_a_class_loss() {
    for model in list_tiny_models() {
        let test_dir = TestDirectory::with_voc_images(1);
        (0..3).for_each(|index| test_dir.write_voc_sample(&format!("data/empty{index}"), [100, 80], &[]));
        test_dir.run(&format!("train data {model} --val none --steps 2 --out run"));
        let steps = test_dir.assert_trained("run", 2);
        let has_no_box_loss = |step: &&Value| step["losses"]["box_l1"] == 0.0 && step["losses"]["box_giou"] == 0.0;
        assert_eq!(steps.iter().filter(has_no_box_loss).count(), 1, "{steps:?}");
        assert!(steps.iter().all(|step| step["losses"]["class"].as_f64().unwrap() > 0.0));
    }
}

#[test]
fn single_pixel_and_strip_images_train_and_predict() {
    let images = [("pixel", [1, 1]), ("wide", [900, 2]), ("tall", [2, 900])];
    for model in list_tiny_models() {
        let test_dir = TestDirectory::with_voc_images(1);
        for (name, size) in images {
            let [width, height] = size.map(|side: u32| side.min(300) as f32);
            test_dir.write_voc_sample(&format!("data/{name}"), size, &[("cat", [0.0, 0.0, width, height])]);
        }
        test_dir.run(&format!("train data {model} --val none --steps 2 --out run"));
        test_dir.assert_trained("run", 2);
        for (name, [width, height]) in images {
            let boxes = predict_boxes(&test_dir, "run", &format!("data/{name}.png"), "");
            let is_inside = |&[x1, y1, x2, y2]: &[f32; 4]| {
                0.0 <= x1 && x1 <= x2 && x2 <= width as f32 && 0.0 <= y1 && y1 <= y2 && y2 <= height as f32
            };
            assert!(!boxes.is_empty() && boxes.iter().all(is_inside), "{name}: {boxes:?}");
        }
    }
}

#[test]
fn a_crowded_image_adds_queries_and_then_tiles() {
    let test_dir = TestDirectory::new();
    write_grid(&test_dir, "crowded/grid", 20);
    write_grid(&test_dir, "dense/grid", 40);
    for model in list_default_models() {
        let output = test_dir.check(&format!("crowded {model} --val none"));
        let settings =
            &output.assert_note("crowded", &["grid.png", "400 objects", "500 queries"]).json()["plan"]["settings"];
        assert_eq!(
            [&settings["queries"], &settings["detections"], &settings["tile"]],
            [&json!(500), &json!(500), &Value::Null]
        );

        let output = test_dir.check(&format!("dense {model} --val none"));
        let settings = &output.assert_note("crowded", &["1600 objects", "tiles of"]).json()["plan"]["settings"];
        assert!(settings["tile"].is_array() && (400..=900).contains(&settings["queries"].as_u64().unwrap()));
        assert!(output.findings_with_code("crowded").iter().all(|finding| !finding.contains("neither")));

        test_dir
            .check(&format!("dense {model} --val none --set tile=none"))
            .assert_note("crowded", &["1600 objects", "`queries`=900", "700 of them"]);
    }
}

#[test]
fn more_objects_than_explicit_queries_train_with_a_finding() {
    for model in list_tiny_models() {
        let test_dir = TestDirectory::with_voc_images(1);
        write_grid(&test_dir, "data/grid", 4);
        test_dir
            .run(&format!("train data {model} --val none --steps 2 --out run"))
            .assert_note("crowded", &["grid.png", "16 objects", "`queries`=6", "--set queries=50"]);
        test_dir.assert_trained("run", 2);
    }
}

#[test]
fn the_hint_for_small_objects_removes_its_finding() {
    let test_dir = TestDirectory::new();
    test_dir.write_voc_sample("data/small", [400, 300], &[("cat", [100.0, 100.0, 110.0, 110.0])]);
    for model in list_tiny_models() {
        let output = test_dir.check(&format!("data {model} --val none"));
        let finding =
            output.assert_note("small-objects", &["under 16 px"]).findings_with_code("small-objects").concat();
        let (_, hint) = finding.split_once("images with ").unwrap();
        let (hinted_flags, _) = hint.split_once(", or").unwrap();
        let flags = model.replace("--imgsz 64", hinted_flags);
        test_dir.check(&format!("data {flags} --val none")).assert_no_finding("small-objects");
    }
}

#[test]
fn a_tiled_model_predicts_with_the_queries_of_every_tile() {
    for model in list_tiny_models() {
        let test_dir = TestDirectory::new();
        test_dir.write_voc_sample("data/large", [200, 70], &CAT_LABELS);
        test_dir.write_voc_sample("data/smaller_than_a_tile", [50, 61], &CAT_LABELS);
        let flags = model.replace("--imgsz 64", "--imgsz 100% --set tile=[64,64] --set tile_overlap=16");
        test_dir.run(&format!("train data {flags} --val none --steps 2 --out run"));
        test_dir.assert_trained("run", 2);
        let boxes = predict_boxes(&test_dir, "run", "data/large.png", "");
        assert!(
            boxes.iter().any(|&[_, _, x2, _]| x2 <= 64.0) && boxes.iter().any(|&[x1, ..]| x1 >= 136.0),
            "{boxes:?}"
        );
        test_dir.run("export run --imgsz 200x70 --out model.onnx").assert_output_contains(&["wrote model.onnx"]);
    }
}

#[test]
fn two_ranks_match_one_when_a_rank_has_no_object() {
    for model in list_tiny_models() {
        let test_dir = TestDirectory::with_voc_images(1);
        test_dir.write_voc_sample("data/background", [200, 80], &[]);
        test_dir.assert_matches_single_rank(2, &format!("data {model} --val none"));
    }
}

#[test]
fn a_rank_whose_only_image_is_lost_takes_part_in_the_step() {
    for model in list_tiny_models() {
        let test_dir = TestDirectory::with_shapes();
        let mut command = test_dir
            .build_command(&format!("train data {model} --device cpu,cpu --val none --steps 1000000 --out run"));
        let child = command.stderr(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
        test_dir.wait_for_step("run", 1);
        // These images are no larger than the input, so they are not cached. An epoch has 6 steps.
        test_dir.remove("data/train/0000.png");
        test_dir.wait_for_step("run", test_dir.read_steps("run").len() + 16);
        send_signal(&child, "INT");
        let output = child.wait_with_output().unwrap();
        assert_eq!(output.status.code(), Some(130));
        assert!(String::from_utf8_lossy(&output.stderr).contains("0000.png"));
        let steps = test_dir.assert_trained("run", test_dir.read_saved_step("run/last.safetensors"));
        assert!(steps.iter().all(|step| step["losses"]["class"].as_f64().unwrap() > 0.0));
    }
}

#[test]
fn a_setting_that_the_family_ignores_is_an_error() {
    let test_dir = TestDirectory::with_voc_images(2);
    let [detr, rf_detr] = list_tiny_models();
    let cases = [
        (&detr, "box_beta", "0.5"),
        (&detr, "sigmoid", "true"),
        (&detr, "anchor_ratios", "[1]"),
        (&detr, "query_groups", "2"),
        (&rf_detr, "dropout", "0.1"),
        (&rf_detr, "train_norms", "true"),
        (&rf_detr, "encoder_layers", "1"),
    ];
    for (model, key, value) in cases {
        test_dir
            .check_expecting_error(&format!("data {model} --set {key}={value}"))
            .assert_error("bad-setting", &[key, "does not apply"]);
    }
    let output = test_dir.check(&format!("data {detr} --set dropout=0"));
    assert_eq!(output.json()["plan"]["settings"]["weight_decay"], 1e-4);
}

#[test]
fn rf_detr_takes_a_square_that_its_windows_divide() {
    let test_dir = TestDirectory::with_voc_images(2);
    let [_, rf_detr] = list_default_models();
    for (imgsz, expected, is_rounded) in [("96", "96x96", false), ("100", "96x96", true), ("5x120", "32x128", true)] {
        let output = test_dir.check(&format!("data {rf_detr} --imgsz {imgsz}"));
        assert_eq!(output.json()["plan"]["settings"]["imgsz"], expected);
        assert_eq!(output.findings_with_code("rounded-size").len(), usize::from(is_rounded));
    }
}
