//! Invalid boxes and classes: a rare error is repaired or skipped with a finding, and a systematic one stops the run.

use serde_json::json;

use crate::support::{TINY_DETECTOR, TestDirectory, format_voc_xml};

/// <https://github.com/sovit-123/fasterrcnn-pytorch-training-pipeline/issues/44>
#[test]
fn an_empty_box_is_skipped_and_its_image_is_kept() {
    let test_dir = TestDirectory::with_voc_images(3);
    test_dir.write_voc_sample(
        "data/a",
        [100, 80],
        &[("cat", [1.0, 1.0, 20.0, 20.0]), ("cat", [30.0, 5.0, 30.0, 40.0])],
    );
    test_dir.write_voc_sample("data/b", [100, 80], &[("cat", [7.0, 7.0, 7.0, 7.0]), ("cat", [1.0, 1.0, 20.0, 20.0])]);
    test_dir
        .check("data")
        .assert_counts(5, 5)
        .assert_skipped("empty-box", &["a.xml, object 2"])
        .assert_finding("empty-box", &["b.xml, object 1"]);
}

/// <https://github.com/jwyang/faster-rcnn.pytorch/issues/594>
#[test]
fn a_zero_coordinate_is_valid_in_zero_based_and_one_based_labels() {
    let test_dir = TestDirectory::new();
    test_dir.write_voc_sample("data/a", [100, 80], &[("cat", [0.0, 0.0, 20.0, 20.0])]);
    assert_eq!(test_dir.load_boxes("data"), ["a cat 0 0 20 20"]);
    test_dir.check("data").assert_finding("format", &["from 0", "one_based"]);
    test_dir.check("data --set one_based=true").assert_counts(1, 1).assert_finding("clipped-box", &[" 1.00 px"]);
}

/// <https://github.com/smallcorgi/Faster-RCNN_TF/issues/173>, <https://github.com/tensorflow/models/issues/5474>
#[test]
fn out_of_bounds_boxes_are_clipped_in_every_split() {
    let test_dir = TestDirectory::new();
    test_dir.write_voc_sample(
        "data/train/a",
        [100, 80],
        &[("cat", [60.0, 10.0, 105.0, 50.0]), ("cat", [120.0, 10.0, 150.0, 50.0]), ("cat", [40.0, 30.0, 10.0, 5.0])],
    );
    test_dir.write_voc_sample("data/val/b", [100, 80], &[("cat", [60.0, 10.0, 115.0, 50.0])]);
    assert_eq!(test_dir.load_boxes("data"), ["a cat 10 5 40 30", "a cat 60 10 100 50", "b cat 60 10 100 50"]);
    let output = test_dir.check("data");
    output
        .assert_repaired("clipped-box", &["a.xml, object 1", " 5.00 px"])
        .assert_finding("clipped-box", &["b.xml", " 15.00 px"]);
    output.assert_skipped("box-outside", &["object 2"]).assert_finding("swapped-corners", &["object 3"]);
    test_dir.run(&format!("train data {TINY_DETECTOR} --set flip=1 --steps 2 --out run"));
    test_dir.assert_trained("run", 2);
}

/// <https://github.com/ultralytics/yolov5/issues/3656>
#[test]
fn yolo_coordinates_above_one_are_clipped_or_diagnosed() {
    let test_dir = TestDirectory::new();
    test_dir.write_image("data/a.png", [1000, 800]);
    let valid_rows: String = (0..10).map(|row| format!("0 0.{row}5 0.5 0.05 0.2\n")).collect();
    test_dir.write("data/a.txt", valid_rows.clone() + "0 0.5 0.5 1.001 0.2\n0 500 400 100 100\n");
    test_dir
        .check("data")
        .assert_counts(1, 11)
        .assert_finding("clipped-box", &["a.txt, line 11"])
        .assert_skipped("box-convention", &["line 12", "pixels"]);
    test_dir.run(&format!("train data {TINY_DETECTOR} --steps 0 --out run"));
    assert!(test_dir.read_text("run/findings.json").contains("line 12"));

    test_dir.write("data/a.txt", "0 500 400 100 100\n0 200 200 50 80\n");
    test_dir
        .check_expecting_error("data")
        .assert_error("box-convention", &["--set box_format=cxcywh --set box_units=pixels"]);
    test_dir.check("data --set box_units=pixels").assert_counts(1, 2);
}

#[test]
fn a_wrong_box_format_is_an_error_whose_hint_gives_the_right_one() {
    let xywh_boxes = [[60.0, 50.0, 30.0, 20.0], [40.0, 45.0, 20.0, 30.0], [2.0, 3.0, 90.0, 70.0]];
    let normalized_boxes = [[0.1, 0.2, 0.5, 0.6], [0.6, 0.5, 0.9, 0.95], [0.7, 0.1, 0.8, 0.9]];
    for (boxes, settings) in [
        (xywh_boxes, "--set box_format=xywh --set box_units=pixels"),
        (normalized_boxes, "--set box_format=xyxy --set box_units=shares"),
    ] {
        let test_dir = TestDirectory::new();
        (0..3).for_each(|index| {
            test_dir.write_voc_sample(
                &format!("data/{index}"),
                [100, 80],
                &boxes.map(|coordinates| ("cat", coordinates)),
            )
        });
        test_dir.check_expecting_error("data").assert_error("box-convention", &[settings]);
        test_dir.run_with_status(1, &format!("train data {TINY_DETECTOR} --out run"));
        assert!(!test_dir.path("run").exists());
        test_dir.check(&format!("data {settings}")).assert_counts(3, 9);
    }
}

#[test]
fn an_image_with_only_unreadable_objects_is_not_background() {
    let test_dir = TestDirectory::with_voc_images(6);
    test_dir.write(
        "data/cat0.xml",
        format_voc_xml([100, 80], &[("cat", [10.0, 20.0, 50.0, 60.0])]).replace(">10<", ">ten<"),
    );
    test_dir.check("data").assert_counts(5, 5).assert_finding("bad-object", &["cat0.xml, object 1", "`ten`"]);
}

/// <https://github.com/roboflow/rf-detr/issues/413>, <https://github.com/tensorflow/models/issues/3868>
#[test]
fn sparse_category_ids_map_to_dense_class_indices() {
    let test_dir = TestDirectory::new();
    test_dir.write_image("data/a.png", [100, 80]);
    let categories =
        [(90, "cat"), (3, "dog"), (7, "emu"), (0, "unused")].map(|(id, name)| json!({"id": id, "name": name}));
    let annotations =
        [3, 7, 90, 5].map(|id| json!({"id": id, "image_id": 1, "category_id": id, "bbox": [id / 2, 5, 30, 30]}));
    test_dir.write(
        "data/labels.json",
        json!({"images": [{"id": 1, "file_name": "a.png"}], "annotations": annotations, "categories": categories})
            .to_string(),
    );
    assert_eq!(test_dir.load_boxes("data"), ["a cat 45 5 75 35", "a dog 1 5 31 35", "a emu 3 5 33 35"]);
    test_dir
        .run(&format!("train data {TINY_DETECTOR} --steps 1 --out run"))
        .assert_skipped("unknown-class", &["annotation 5", "`5`"]);
    let checkpoint = test_dir.run("inspect run --json").json();
    assert_eq!(
        (&checkpoint["classes"], &checkpoint["tensors"]["roi_heads.box_predictor.cls_score.bias"]["shape"]),
        (&json!(["unused", "dog", "emu", "cat"]), &json!([5]))
    );
    let prediction = test_dir.run("predict run data --conf 0 --json").json();
    assert!(prediction["boxes"].as_array().is_some_and(|boxes| !boxes.is_empty()
        && boxes.iter().all(|detection| checkpoint["classes"].as_array().unwrap().contains(&detection["label"]))));
}

#[test]
fn spelling_variants_of_a_class_are_merged_and_similar_names_are_reported() {
    let test_dir = TestDirectory::with_voc_images(2);
    let names = ["Cat", " cat ", "raccoon", "raccoon", "racoon", "a", "A"];
    test_dir.write_voc_sample("data/more", [100, 80], &names.map(|name| (name, [1.0, 1.0, 9.0, 9.0])));
    let output = test_dir.check("data");
    output
        .assert_repaired("class-spelling", &["`Cat`", "`cat`"])
        .assert_note("class-spelling", &["`racoon` (1 object)", "`raccoon` (2)"]);
    assert_eq!(output.json()["classes"], json!(["A", "a", "cat", "raccoon", "racoon"]));
}

/// <https://github.com/open-mmlab/mmdetection/issues/4199>
#[test]
fn unknown_settings_and_missing_images_are_errors_with_hints() {
    let test_dir = TestDirectory::with_voc_images(2);
    test_dir.write("settings.toml", "[train]\nepochs = 3\n");
    test_dir
        .run_with_status(1, "check data --config settings.toml")
        .assert_error("unknown-setting", &["`train.epochs`", "`epochs`", "top level"]);
    test_dir
        .run_with_status(1, "check data --set anchor_ratio=[1]")
        .assert_error("unknown-setting", &["`anchor_ratio`", "`anchor_ratios`"]);
    (0..2).for_each(|index| std::fs::remove_file(test_dir.path(&format!("data/cat{index}.png"))).unwrap());
    test_dir.check_expecting_error("data").assert_finding("too-much-skipped", &["2 of the 2 ", "`cat0`", "--images"]);
}
