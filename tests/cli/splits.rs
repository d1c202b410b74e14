//! How images are located and assigned to splits.

use crate::support::{CommandOutput, TINY_DETECTOR, TestDirectory, format_voc_xml};

const YOLO_ROW: &str = "0 0.3 0.5 0.4 0.5\n";

/// Runs `check`, and asserts the sizes of the splits in the printed plan.
#[track_caller]
fn assert_planned_splits(
    test_dir: &TestDirectory,
    arguments: &str,
    train_count: usize,
    val_count: usize,
) -> CommandOutput {
    let output = test_dir.run(&format!("check {arguments}"));
    output.assert_output_contains(&[
        &format!("input   {train_count} image"),
        &format!("to train, {val_count} to validate"),
    ]);
    output
}

#[test]
fn voc_image_sets_define_the_splits() {
    let test_dir = TestDirectory::new();
    for name in ["a", "b", "c", "d", "e"] {
        test_dir.write_image(&format!("data/JPEGImages/{name}.jpg"), [100, 80]);
        test_dir.write_image(&format!("data/masks/{name}.png"), [9, 9]);
        test_dir.write(
            &format!("data/Annotations/{name}.xml"),
            format_voc_xml([100, 80], &[("train", [1.0, 1.0, 30.0, 30.0])]),
        );
    }
    for (list, names) in
        [("trainval", "a\nb\nc"), ("val", "c\r\n"), ("test", "d\nmissing\n"), ("train_train", "a 1\ne 1\n")]
    {
        test_dir.write(&format!("data/ImageSets/Main/{list}.txt"), names);
    }
    assert_planned_splits(&test_dir, "data", 2, 1)
        .assert_skipped("splits", &["e.jpg"])
        .assert_output_contains(&["`missing`"]);
    test_dir.run(&format!("train data {TINY_DETECTOR} --steps 0 --out run"));
    for (flag, image_count) in [("", 1), ("--split train", 2), ("--split trainval", 3), ("--split all", 4)] {
        assert_eq!(test_dir.run(&format!("eval run data {flag} --json")).json()["images"], image_count);
    }
    test_dir
        .run_with_status(1, "eval run data --split night")
        .assert_error("no-such-split", &["`night`", "train, val, test"]);
}

#[test]
fn ultralytics_directories_may_repeat_file_names_and_have_background_images() {
    let test_dir = TestDirectory::new();
    for (directory, size) in [("first", [100, 80]), ("second", [200, 160])] {
        test_dir.write_image(&format!("data/images/{directory}/1.jpg"), size);
        test_dir.write(&format!("data/labels/{directory}/1.txt"), YOLO_ROW);
    }
    test_dir.write_image("data/images/first/sky.jpg", [100, 80]);
    test_dir.write("data/pets.yaml", "path: ../datasets/pets\ntrain: images/first\nval: images/second\nnames: [no]\n");
    assert_eq!(test_dir.load_boxes("data"), ["1 no 10 20 50 60", "1 no 20 40 100 120"]);
    assert_planned_splits(&test_dir, "data", 2, 1).assert_note("unlabelled-image", &["sky.jpg"]);
    assert_planned_splits(&test_dir, "data/pets.yaml", 2, 1);
}

#[test]
fn the_test_split_validates_only_without_a_val_split_and_with_a_finding() {
    let test_dir = TestDirectory::new();
    for stem in ["train/a", "train/b", "test/c"] {
        test_dir.write_voc_sample(&format!("data/{stem}"), [100, 80], &[("cat", [1.0, 1.0, 30.0, 30.0])]);
    }
    assert_planned_splits(&test_dir, "data", 2, 1).assert_note("splits", &["test split", "best model"]);
    assert_planned_splits(&test_dir, "data --val none", 2, 0);
    assert_planned_splits(&test_dir, "data/train --val data/test", 2, 1);
}

#[test]
fn copies_of_training_images_are_removed_from_validation() {
    let test_dir = TestDirectory::new();
    for stem in ["train/a", "valid/b", "valid/c"] {
        test_dir.write_voc_sample(&format!("data/{stem}"), [100, 80], &[("cat", [1.0, 1.0, 30.0, 30.0])]);
    }
    test_dir.write("data/valid/c.png", test_dir.read("data/train/a.png"));
    assert_planned_splits(&test_dir, "data", 1, 1)
        .assert_repaired("duplicate-image", &["valid/c.png", "data/train/a.png"]);
}

#[test]
fn without_splits_a_fraction_is_held_out() {
    let splits = TestDirectory::with_voc_images(200).check("data").json()["splits"].clone();
    let [train_count, val_count] = ["train", "val"].map(|split| splits[split].as_u64().unwrap());
    // Three standard deviations around 15%.
    assert!(train_count + val_count == 200 && (15..=45).contains(&val_count), "{splits}");
    assert_planned_splits(&TestDirectory::with_voc_images(3), "data", 3, 0).assert_note("splits", &["too few"]);
}

#[test]
fn images_in_another_directory_need_the_flag_and_an_ambiguous_name_is_an_error() {
    let test_dir = TestDirectory::new();
    test_dir.write("lists/boxes.txt", "train_images/a.png,1,1,30,30,cat\n");
    test_dir.write_image("store/one/a.png", [100, 80]);
    test_dir
        .run_with_status(1, "check lists/boxes.txt")
        .assert_finding("missing-image", &["train_images/a.png", "--images"]);
    test_dir.check("lists/boxes.txt --images store").assert_counts(1, 1);
    test_dir.write_image("store/two/a.png", [100, 80]);
    test_dir
        .check_expecting_error("lists/boxes.txt --images store")
        .assert_finding("ambiguous-image", &["one/a.png", "two/a.png"]);
    test_dir.write_image("train_images/a.png", [100, 80]);
    test_dir.check("lists/boxes.txt").assert_counts(1, 1);
}
