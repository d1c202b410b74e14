//! Fine-tuning: which weights transfer, which are frozen, and which files are rejected.

use checkrail_findings::ClassIndex;
use checkrail_weights::TaskMetadata;
use serde_json::json;

use crate::support::{R18_FPN, StoredTensor, TIMM_CONFIG, TINY_DETECTOR, TestDirectory};

const CLASS_BIAS: &str = "roi_heads.box_predictor.cls_score.bias";

fn read_classes(test_dir: &TestDirectory, run: &str) -> Vec<String> {
    match test_dir.open_best_checkpoint(run).metadata.unwrap().task {
        TaskMetadata::Detect { classes } => classes,
        _ => panic!("{run} is not a detector"),
    }
}

fn write_sample_with_classes(test_dir: &TestDirectory, directory: &str, classes: &[&str]) {
    let objects: Vec<_> = classes.iter().map(|&class| (class, [10.0, 20.0, 50.0, 60.0])).collect();
    test_dir.write_voc_sample(&format!("{directory}/a"), [100, 80], &objects);
}

/// <https://github.com/matterport/Mask_RCNN/issues/849>
#[test]
fn predictor_rows_transfer_by_class_name() {
    let test_dir = TestDirectory::new();
    write_sample_with_classes(&test_dir, "old", &["ant", "cat", "dog"]);
    write_sample_with_classes(&test_dir, "new", &["dog", "emu"]);
    test_dir.write("new/classes.txt", "dog\nemu\n");
    test_dir.run(&format!("train old {TINY_DETECTOR} --steps 2 --out first"));
    test_dir
        .run("train new --weights first --seed 1 --steps 0 --out second")
        .assert_finding("transfer", &[": dog;", ": emu"]);
    let [first, second] = ["first", "second"].map(|run| test_dir.read_weights(&format!("{run}/best.safetensors")));
    assert_eq!(first.len(), second.len());
    for ((name, old), (_, new)) in first.iter().zip(&second) {
        if name.contains("box_predictor") {
            let old_rows = Vec::from_iter(old.chunks(old.len() / 4));
            let new_rows = Vec::from_iter(new.chunks(new.len() / 3));
            assert!(
                new_rows[0] == old_rows[0] && new_rows[1] == old_rows[3] && !old_rows.contains(&new_rows[2]),
                "{name}"
            );
        } else {
            assert!(old == new, "{name}");
        }
    }
    let difference = &test_dir.run("inspect first --against second --json").json()["difference"];
    assert_eq!(
        (&difference["classes_only_in"], &difference["classes_moved"]),
        (&json!([["ant", "cat"], ["emu"]]), &json!(["dog"]))
    );
    test_dir.run("inspect first --against second").assert_output_contains(&["cls_score.bias: shape [4] against [3]"]);
}

/// <https://github.com/matterport/Mask_RCNN/issues/1741>
#[test]
fn a_checkpoint_is_self_contained_and_a_corrupt_one_is_an_error() {
    let test_dir = TestDirectory::with_voc_images(1);
    test_dir.run(&format!("train data {TINY_DETECTOR} --steps 1 --out run"));
    let expected = test_dir.run("predict run data --conf 0 --json").json();
    let bytes = test_dir.read("run/best.safetensors");
    test_dir.write("copy.safetensors", &bytes);
    assert_eq!(test_dir.run("predict copy.safetensors data --conf 0 --json").json(), expected);
    let mut flipped = bytes.clone();
    flipped[bytes.len() / 2] ^= 1;
    for corrupt_bytes in [&flipped[..], &bytes[..bytes.len() / 2], &bytes[..20], b"", b"<html>log in</html>"] {
        test_dir.write("bad.safetensors", corrupt_bytes);
        for command in
            ["predict bad.safetensors data", "inspect bad.safetensors", "train data --weights bad.safetensors"]
        {
            test_dir.run_with_status(1, command).assert_error("bad-weights", &["bad.safetensors"]);
        }
    }
}

/// <https://github.com/facebookresearch/detectron2/issues/5080>
#[test]
fn random_weights_require_trainable_batch_norms() {
    let test_dir = TestDirectory::with_voc_images(1);
    test_dir
        .run(&format!("train data {R18_FPN} --imgsz 32 --steps 1 --out run"))
        .assert_finding("transfer", &["random", "trainable"]);
    let weights = test_dir.read_weights("run/best.safetensors");
    assert!(weights.iter().any(|(name, values)| name == "backbone.body.bn1.running_mean" && values[0] != 0.0));
    test_dir
        .run_with_status(1, &format!("train data {R18_FPN} --set train_norms=false"))
        .assert_error("bad-setting", &["`train_norms`"]);
}

#[test]
fn frozen_weights_do_not_change() {
    let test_dir = TestDirectory::with_voc_images(1);
    test_dir.run(&format!("train data {TINY_DETECTOR} --steps 0 --out start"));
    test_dir.run(&format!("train data {TINY_DETECTOR} --steps 2 --freeze backbone --out run"));
    let changed =
        test_dir.run("inspect start --against run --json").json()["difference"]["values"].as_object().unwrap().clone();
    assert!(
        changed.contains_key("roi_heads.box_head.fc6.weight")
            && changed.keys().all(|name| !name.starts_with("backbone"))
    );
    test_dir
        .run_with_status(1, &format!("train data {TINY_DETECTOR} --freeze backbome"))
        .assert_error("bad-setting", &["`freeze`", "`backbome`"]);
}

#[test]
fn predictor_rows_match_across_class_spellings() {
    let test_dir = TestDirectory::new();
    write_sample_with_classes(&test_dir, "old", &["traffic light", "caf\u{e9}", "a"]);
    write_sample_with_classes(&test_dir, "new", &["Traffic_Light", "CAFE\u{301}", "A"]);
    test_dir.run(&format!("train old {TINY_DETECTOR} --steps 0 --out first"));
    let output = test_dir.run("train new --weights first --seed 1 --steps 0 --out second");
    output.assert_finding("transfer", &[": A\n"]);
    let [first, second] =
        ["first", "second"].map(|run| test_dir.read_state_dict(run).remove(CLASS_BIAS).unwrap().values);
    let first_classes = read_classes(&test_dir, "first");
    let second_classes = read_classes(&test_dir, "second");
    let find_row = |classes: &[String], name: &str| 1 + ClassIndex::new(classes).find(name).unwrap();
    for name in ["Traffic_Light", "CAF\u{c9}"] {
        assert_eq!(second[find_row(&second_classes, name)], first[find_row(&first_classes, name)], "{name}");
    }
}

#[test]
fn unused_class_ids_match_no_class() {
    let test_dir = TestDirectory::new();
    write_sample_with_classes(&test_dir, "data", &["-", "dog"]);
    let mut tensors = test_dir.create_detector();
    tensors.insert("roi_heads.box_predictor.cls_score.weight".into(), StoredTensor::full(&[91, 32], 0.1));
    tensors.insert(CLASS_BIAS.into(), StoredTensor::full(&[91], 0.1));
    test_dir.write_tensors("coco.safetensors", &tensors);
    test_dir
        .run("check data --weights coco.safetensors")
        .assert_finding("transfer", &["COCO"])
        .assert_finding("transfer", &[": -\n"]);
}

#[test]
fn unused_backbone_tensors_are_an_error() {
    let test_dir = TestDirectory::with_voc_images(1);
    let backbone = test_dir.create_backbone();
    let check_with = |status: i32, names: &[&str], flags: &str| {
        let mut tensors = backbone.clone();
        tensors.extend(names.iter().map(|&name| (name.into(), StoredTensor::full(&[4], 1.0))));
        test_dir.write_tensors("variant.safetensors", &tensors);
        test_dir.run_with_status(status, &format!("check data --weights variant.safetensors --imgsz 64 {flags}"))
    };
    for name in ["layer2.0.se.fc1.weight", "conv1.bias", "layer1.1.conv1.weight", "attention.gate.weight"] {
        check_with(1, &[name], "").assert_error("weights-mismatch", &["1 tensor", "unused", name]);
    }
    let expected_names = ["fc.weight", "head.fc.bias", "bn1.num_batches_tracked", "layer4.0.se.fc1.weight"];
    let shallow_flags = "--set deepest_stage=4 --set levels=[3,4]";
    let output = check_with(0, &expected_names, shallow_flags);
    output.assert_finding("transfer", &["loaded the backbone"]);
    // These tensors are expected to be unused, so they add no finding.
    assert_eq!(output.findings_with_code("transfer"), check_with(0, &[], shallow_flags).findings_with_code("transfer"));
    check_with(1, &expected_names, "--set deepest_stage=5")
        .assert_error("weights-mismatch", &["layer4.0.se.fc1.weight"]);

    // Another backbone is suggested only if the file would load into it.
    check_with(1, &[], "--backbone resnet18").assert_error("weights-mismatch", &["--backbone mini"]);
    let output = check_with(1, &["layer2.0.se.fc1.weight"], "--backbone resnet18");
    output.assert_error("weights-mismatch", &["unused"]);
    assert!(!output.stderr.contains("--backbone mini"), "{}", output.stderr);
}

#[test]
fn timm_config_beside_the_weights_sets_the_normalization() {
    let test_dir = TestDirectory::with_voc_images(1);
    test_dir.write_tensors("timm/model.safetensors", &test_dir.create_backbone());
    let read_mean = |flags: &str| test_dir.check(&format!("data {flags}")).json()["plan"]["settings"]["mean"].clone();
    assert_eq!(read_mean("--weights timm/model.safetensors"), json!([0.485, 0.456, 0.406]));

    test_dir.write("timm/config.json", TIMM_CONFIG);
    let settings = test_dir.check("data --weights timm/model.safetensors").json()["plan"]["settings"].clone();
    assert_eq!(settings["mean"], json!([0.5, 0.5, 0.5]));
    assert_eq!(settings["deviation"], json!([0.25, 0.25, 0.25]));
    assert_eq!(read_mean("--weights timm"), json!([0.5, 0.5, 0.5]));
    assert_eq!(read_mean("--weights timm --set mean=[0.1,0.2,0.3]"), json!([0.1, 0.2, 0.3]));

    test_dir.write("timm/other.safetensors", test_dir.read("timm/model.safetensors"));
    test_dir
        .run("check data --weights timm/other.safetensors")
        .assert_note("transfer", &["config.json", "not applied"]);
    assert_eq!(read_mean("--weights timm/other.safetensors"), json!([0.485, 0.456, 0.406]));

    test_dir.write("timm/config.json", r#"{"architecture": "resnet10", "mean": [0, 0, 0], "std": [1, 1, 1]}"#);
    assert_eq!(read_mean("--weights timm"), json!([0.0, 0.0, 0.0]));
    test_dir.write("timm/config.json", &TIMM_CONFIG[..40]);
    test_dir.run_with_status(1, "check data --weights timm").assert_error("bad-weights", &["config.json"]);
    test_dir.write("timm/config.json", r#"{"architecture": "resnetblur18"}"#);
    test_dir
        .run_with_status(1, "check data --weights timm")
        .assert_error("weights-mismatch", &["resnetblur18", "anti-aliasing"]);
}

#[test]
fn zero_steps_keep_the_predictions_of_a_run() {
    let test_dir = TestDirectory::with_voc_images(1);
    test_dir.write_voc_sample("other/large", [400, 300], &[("cat", [10.0, 20.0, 22.0, 30.0])]);
    test_dir.run(&format!("train data {TINY_DETECTOR} --steps 2 --out first"));
    test_dir.run("train other --weights first --steps 0 --out second");
    let [first, second] =
        ["first", "second"].map(|run| test_dir.run(&format!("predict {run} other --conf 0 --json")).json());
    assert!(!first["boxes"].as_array().unwrap().is_empty());
    assert_eq!(first, second);
    test_dir.run("check other --weights first --steps 1").assert_note("transfer", &["`imgsz`", " 64"]);
}

#[test]
fn zero_variance_needs_a_positive_epsilon() {
    let test_dir = TestDirectory::with_voc_images(1);
    let mut tensors = test_dir.create_backbone();
    tensors.get_mut("bn1.running_var").unwrap().values[3] = 0.0;
    test_dir.write_tensors("body.safetensors", &tensors);
    test_dir.run("check data --weights body.safetensors");
    test_dir
        .run_with_status(1, "check data --weights body.safetensors --set norm_epsilon=0")
        .assert_error("bad-weights", &["bn1.running_var"]);
    test_dir
        .run_with_status(1, &format!("check data {TINY_DETECTOR} --set norm_epsilon=0"))
        .assert_error("bad-setting", &["`norm_epsilon`"]);
}
