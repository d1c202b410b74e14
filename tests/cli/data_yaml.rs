//! A `data.yaml` defines its dataset as it does in Ultralytics.

use serde_json::json;

use crate::support::TestDirectory;

const YAML: &str = "train: images/train\nval: images/val\nnames: [cat]\n";

/// Returns a directory with 6 training and 3 validation images in `data`, and no YAML file.
fn create_yolo_dataset() -> TestDirectory {
    let test_dir = TestDirectory::new();
    test_dir.write_yolo(["data/images/train", "data/labels/train"], "a", 6, 1);
    test_dir.write_yolo(["data/images/val", "data/labels/val"], "b", 3, 1);
    test_dir
}

#[test]
fn paths_may_point_outside_the_directory_of_the_yaml_file() {
    let test_dir = create_yolo_dataset();
    let absolute = test_dir.path("data").display().to_string();
    for yaml in [
        "train: ../data/images/train\nvalidation: ../data/images/val\nnames: [cat]".to_string(),
        format!("path: data\n{YAML}"),
        format!("path: ../data\n{}", YAML.replace("names: [cat]", "nc: 1")),
        format!("path: {absolute}\n{YAML}"),
        format!("train: ['{absolute}/images/train']\nval: {absolute}/images/val\ntest: nowhere\nnames: {{0: cat}}"),
    ] {
        test_dir.write("configs/pets.yaml", yaml);
        test_dir.check("configs/pets.yaml").assert_counts(9, 9).assert_splits(6, 3);
    }
}

#[test]
fn paths_from_another_machine_are_repaired_with_a_finding() {
    let test_dir = create_yolo_dataset();
    test_dir.write("data/data.yaml", "train: /content/pets/images/train\nval: ../images/valid\nnames: [cat]");
    test_dir.check("data").assert_splits(6, 3).assert_repaired("splits", &["/content/pets/images/train"]);
}

#[test]
fn only_listed_directories_are_used_and_other_files_are_reported() {
    let test_dir = create_yolo_dataset();
    test_dir.write("data/data.yaml", YAML);
    test_dir.write_yolo(["data/images/train_rejected", "data/labels/train_rejected"], "c", 5, 1);
    test_dir.write("data/labels_backup/train/a0.txt", "0 0.7 0.5 0.2 0.2\n");
    for data in ["data", "data/data.yaml"] {
        let output = test_dir.check(data);
        output
            .assert_counts(9, 9)
            .assert_splits(6, 3)
            .assert_finding("unused-file", &["images/train_rejected", "5 files"]);
        let files = &output.json()["files"];
        assert_eq!((&files["used"], files["excluded"].as_array().unwrap().len()), (&json!(19), 11));
    }
}

#[test]
fn each_fold_is_a_separate_dataset() {
    let test_dir = TestDirectory::new();
    test_dir.write_yolo(["data/images", "data/labels"], "a", 6, 1);
    for fold in 0..2 {
        let format_list = |is_val: bool| {
            String::from_iter(
                (0..6).filter(|index| (index % 3 == fold) == is_val).map(|index| format!("../images/a{index}.png\n")),
            )
        };
        test_dir.write(&format!("data/fold{fold}/train.txt"), format_list(false));
        test_dir.write(&format!("data/fold{fold}/val.txt"), format_list(true));
    }
    test_dir.check_expecting_error("data").assert_error("splits", &["fold0", "fold1"]);
    (0..2).for_each(|fold| {
        test_dir.write(
            &format!("data/fold{fold}.yaml"),
            format!("train: fold{fold}/train.txt\nval: fold{fold}/val.txt\nnc: 1"),
        )
    });
    test_dir.check("data/fold1.yaml").assert_splits(4, 2);
    test_dir.check_expecting_error("data").assert_finding("ambiguous-format", &["fold0.yaml", "fold1.yaml"]);
}

#[test]
fn images_without_a_label_file_are_background_unless_a_label_failed_to_match() {
    let test_dir = create_yolo_dataset();
    test_dir.write("data/data.yaml", YAML.replace("images/train", "[images/train, images/empty]"));
    (0..12).for_each(|index| {
        test_dir.write_image(&format!("data/images/{}/sky{index}.png", ["empty", "train/sky"][index % 2]), [100, 80])
    });
    test_dir.check("data").assert_counts(21, 9).assert_splits(18, 3);
    test_dir.write("data/images/empty/sky0.xml", "<annotation/>");
    test_dir.check("data").assert_splits(17, 3).assert_skipped("unlabelled-image", &["sky0.png", "sky0.xml"]);
    test_dir.write("data/labels/train/renamed.txt", "0 0.5 0.5 0.2 0.2\n");
    test_dir
        .check_expecting_error("data")
        .assert_finding("missing-image", &["renamed.txt"])
        .assert_finding("too-much-skipped", &["train split"]);
}

#[test]
fn a_declared_split_that_cannot_be_read_stops_the_run() {
    for (removed, split) in
        [("labels/train", "train"), ("images/train", "train"), ("labels/val", "val"), ("images/val", "val")]
    {
        let test_dir = create_yolo_dataset();
        test_dir.write("data/data.yaml", YAML);
        test_dir.remove(&format!("data/{removed}"));
        test_dir.check_expecting_error("data").assert_error("unreadable-split", &[&format!("{split} split")]);
        test_dir.run_with_status(i32::from(split == "train"), "check data --val none");
    }
}

#[test]
fn inconsistent_class_fields_are_errors() {
    let test_dir = create_yolo_dataset();
    for classes in ["nc: 2\nnames: [cat]", "names: {1: cat}", "names: [cat"] {
        test_dir.write("data/data.yaml", YAML.replace("names: [cat]", classes));
        test_dir.check_expecting_error("data").assert_error("bad-label-file", &["data.yaml"]);
    }
}

#[test]
fn kpt_shape_distinguishes_keypoints_from_polygons() {
    let test_dir = TestDirectory::new();
    test_dir.write_image("data/images/a.png", [100, 80]);
    test_dir.write("data/labels/a.txt", "0 0.3 0.5 0.4 0.5 0.2 0.4 0.3 0.6 0.4 0.5\n");
    test_dir.write("data/data.yaml", "train: images\nval: images\nkpt_shape: [3, 2]\nnames: [cat]");
    assert_eq!(test_dir.load_boxes("data"), ["a cat 10 20 50 60"]);
    assert_eq!(test_dir.load_boxes("data/labels"), ["a cat 10 20 50 60"]);
    test_dir.check("data").assert_finding("reduced-shapes", &["keypoints"]);
}
