//! Every file and sample is used, skipped or excluded, and a finding gives the reason.

use serde_json::{Value, json};

use crate::support::{CAT_LABELS, TINY_DETECTOR, TestDirectory, format_voc_xml};

const HEADER: &str = "filename,class,xmin,ymin,xmax,ymax\n";

/// Writes `count` images into `data/DIRECTORY`, and returns a CSV row for each.
fn write_rows(test_dir: &TestDirectory, directory: &str, count: usize) -> String {
    let write_row = |index| {
        test_dir.write_image(&format!("data/{directory}/{index}.png"), [100, 80]);
        format!("{directory}/{index}.png,cat,10,20,50,60\n")
    };
    (0..count).map(write_row).collect()
}

#[test]
fn the_file_report_covers_every_file() {
    let test_dir = TestDirectory::with_voc_images(6);
    test_dir.write("data/cat0.png", "not an image");
    test_dir.write_image("data/extra/new.png", [100, 80]);
    ["data/README.md", "data/.hidden", "data/notes.json"].into_iter().for_each(|name| test_dir.write(name, "{}"));
    let output = test_dir.check("data");
    output.assert_finding("unlabelled-image", &["extra/new.png"]).assert_finding("unused-file", &["notes.json"]);
    let files = &output.json()["files"];
    let list_files =
        |key: &str| Vec::from_iter(files[key].as_array().unwrap().iter().map(|note| note["file"].as_str().unwrap()));
    assert_eq!((&files["used"], list_files("skipped")), (&json!(10), vec!["data/cat0.png", "data/cat0.xml"]));
    assert_eq!(list_files("excluded"), ["data/.hidden", "data/README.md", "data/extra/new.png", "data/notes.json"]);
}

#[test]
fn an_unreadable_training_file_is_an_error_even_if_another_split_is_valid() {
    let test_dir = TestDirectory::new();
    let rows = write_rows(&test_dir, "a", 8);
    test_dir.write("data/val.csv", HEADER.to_string() + &write_rows(&test_dir, "b", 4));
    let unclosed_quote = HEADER.to_string() + &rows.replacen(",cat", ",\"cat", 1);
    let numeric_class_rows =
        rows.lines().zip(50..).map(|(row, y2)| row.replace("cat", "0").replace(",60", &format!(",{y2}\n")));
    for text in [&rows, "", "some notes", &unclosed_quote, &String::from_iter(numeric_class_rows)] {
        test_dir.write("data/train.csv", text);
        let findings = test_dir.check_expecting_error("data").json()["findings"].clone();
        let is_expected = |finding: &Value| finding["level"] == "error" && finding["file"] == "data/train.csv";
        assert!(findings.as_array().unwrap().iter().any(is_expected), "{findings:#}");
    }
    test_dir.remove("data/train.csv");
    test_dir.write("data/train.json", "{\"images\": [{\"id\": 1,");
    test_dir.check_expecting_error("data").assert_error("bad-label-file", &["train.json"]);
}

#[test]
fn splits_may_be_in_different_formats() {
    let test_dir = TestDirectory::new();
    test_dir.write("data/train.csv", HEADER.to_string() + &write_rows(&test_dir, "a", 4));
    test_dir.write_voc_sample("data/val/b", [100, 80], &CAT_LABELS);
    test_dir.check("data").assert_splits(4, 1);
}

#[test]
fn max_skipped_applies_to_each_split() {
    let test_dir = TestDirectory::new();
    test_dir.write("data/train.csv", HEADER.to_string() + &write_rows(&test_dir, "a", 20));
    test_dir.write("data/val.csv", HEADER.to_string() + &write_rows(&test_dir, "b", 4));
    ["data/b/0.png", "data/b/1.png"].into_iter().for_each(|name| test_dir.remove(name));
    test_dir
        .check_expecting_error("data")
        .assert_finding("too-much-skipped", &["2 of the 4 ", "val split", "max_skipped"]);
    test_dir.check("data --set max_skipped=1").assert_splits(20, 2);
}

#[test]
fn images_in_no_split_count_towards_max_skipped() {
    let test_dir = TestDirectory::with_voc_images(10);
    test_dir.write("data/train.txt", "cat0\ncat1\n");
    test_dir.check_expecting_error("data").assert_finding("too-much-skipped", &["8 of the 10 "]);
    std::fs::rename(test_dir.path("data/train.txt"), test_dir.path("data/test.txt")).unwrap();
    test_dir.write("data/train.txt", "missing0\nmissing1\n");
    test_dir.check_expecting_error("data").assert_error("unreadable-split", &["train.txt"]);
}

#[test]
fn a_split_column_assigns_splits_and_an_unknown_value_is_an_error() {
    let test_dir = TestDirectory::new();
    let rows = write_rows(&test_dir, "a", 6);
    let write_table = |third_split: &str| {
        let rows = rows
            .lines()
            .zip(["train", "train", third_split].into_iter().cycle())
            .map(|(row, split)| format!("{row},{split}\n"));
        test_dir.write("data/boxes.csv", HEADER.replace('\n', ",split\n") + &String::from_iter(rows));
    };
    write_table("dev");
    test_dir.check("data").assert_splits(4, 2);
    write_table("spare");
    test_dir.check_expecting_error("data").assert_error("no-such-split", &["line 4", "spare"]);
}

#[test]
fn a_missing_image_is_not_replaced_by_one_with_the_same_file_name() {
    let test_dir = TestDirectory::new();
    let rows = write_rows(&test_dir, "cam1", 6);
    write_rows(&test_dir, "cam2", 6);
    test_dir.remove("data/cam1/0.png");
    for rows in [rows.clone(), rows.replace("cam1", "C:\\old\\cam1")] {
        test_dir.write("data/boxes.csv", HEADER.to_string() + &rows);
        test_dir.check("data").assert_counts(5, 5).assert_finding("missing-image", &["cam1/0.png"]);
    }
    test_dir.remove("data/boxes.csv");
    test_dir.write("data/cam1/boxes.csv", HEADER.to_string() + &rows.replace("cam1/", ""));
    test_dir.check("data").assert_counts(5, 5).assert_finding("missing-image", &["0.png"]);
    test_dir.remove("data/cam1/boxes.csv");
    (0..6).for_each(|index| test_dir.write(&format!("data/cam1/{index}.xml"), format_voc_xml([100, 80], &CAT_LABELS)));
    test_dir.check("data").assert_counts(5, 5).assert_finding("missing-image", &["cam1/0.xml"]);
    test_dir.remove("data/cam1");
    test_dir.write("data/boxes.csv", HEADER.to_string() + &rows);
    test_dir.check("data").assert_counts(6, 6).assert_repaired("moved-image", &["cam1/0.png", "cam2/0.png"]);
}

#[test]
fn a_bare_file_name_does_not_match_an_image_of_another_split() {
    let test_dir = TestDirectory::new();
    test_dir.write("data/train.csv", HEADER.to_string() + &write_rows(&test_dir, "train", 6).replace("train/", ""));
    write_rows(&test_dir, "val", 6);
    test_dir.remove("data/train/0.png");
    test_dir.check("data/train.csv").assert_counts(5, 5).assert_finding("missing-image", &["line 2"]);
}

#[test]
fn percent_encoded_and_prefixed_label_names_match_their_images() {
    for yaml in [None, Some("train: images\nval: images\nnames: [cat]")] {
        let test_dir = TestDirectory::new();
        yaml.inspect(|yaml| test_dir.write("data/data.yaml", yaml));
        for (image, label) in
            [("a", "a"), ("été 1", "%C3%A9t%C3%A9%201"), ("b", "0a1b2c3d-b"), ("c", "0a1b2c3d__c"), ("d", "d.png")]
        {
            test_dir.write_image(&format!("data/images/{image}.png"), [100, 80]);
            test_dir.write(&format!("data/labels/{label}.txt"), "0 0.3 0.5 0.4 0.5\n");
        }
        test_dir.check("data").assert_counts(5, 5);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn non_utf8_names_stay_distinct_and_symlinks_are_visited_once() {
    use std::os::unix::ffi::OsStrExt;
    let test_dir = TestDirectory::with_voc_images(2);
    for (index, extension) in [(0, "png"), (0, "xml"), (1, "png"), (1, "xml")] {
        let name =
            test_dir.path("data").join(std::ffi::OsStr::from_bytes(&[0xc8, 0xc0 + index])).with_extension(extension);
        std::fs::rename(test_dir.path(&format!("data/cat{index}.{extension}")), name).unwrap();
    }
    for (source, target) in (0..12).flat_map(|source| (0..12).map(move |target| (source, target))) {
        std::os::unix::fs::symlink(
            format!("../web{target}"),
            test_dir.create_parent_directories(&format!("data/web{source}/{target}")),
        )
        .unwrap();
    }
    test_dir.check("data").assert_counts(2, 2);
}

#[test]
fn a_label_backup_is_not_merged_and_two_label_directories_conflict() {
    let test_dir = TestDirectory::new();
    test_dir.write_yolo(["data/images", "data/labels"], "a", 3, 1);
    (0..3).for_each(|index| test_dir.write(&format!("data/labels_old/a{index}.txt"), "0 0.7 0.5 0.2 0.2\n"));
    test_dir.check("data").assert_counts(3, 3).assert_finding("ambiguous-format", &["labels_old/a0.txt"]);
    std::fs::rename(test_dir.path("data/labels_old"), test_dir.path("data/annotations")).unwrap();
    test_dir.check_expecting_error("data").assert_skipped("duplicate-image", &["annotations/a0.txt", "labels/a0.txt"]);
}

#[test]
fn detection_results_are_not_labels_but_coco_labels_with_scores_are() {
    let test_dir = TestDirectory::new();
    test_dir.write("data/export.csv", HEADER.to_string() + &write_rows(&test_dir, "a", 3));
    let detections = write_rows(&test_dir, "b", 5).replace('\n', ",0.4\n");
    test_dir.write("data/detections.csv", HEADER.replace('\n', ",confidence\n") + &detections);
    test_dir.check("data").assert_counts(3, 3).assert_finding("ambiguous-format", &["detections.csv"]);

    for (split, score) in [("train", json!(0.9)), ("valid", json!(null))] {
        test_dir.write_image(&format!("coco/{split}/{split}.png"), [100, 80]);
        let annotation = json!({"image_id": 1, "category_id": 1, "bbox": [1, 1, 30, 30], "score": score});
        let labels = json!({"images": [{"id": 1, "file_name": format!("{split}.png")}], "annotations": [annotation], "categories": [{"id": 1, "name": "cat"}]});
        test_dir.write(&format!("coco/{split}/coco.json"), labels.to_string());
    }
    test_dir.check("coco").assert_splits(1, 1);
}

#[test]
fn one_cause_in_many_files_is_one_grouped_finding() {
    let test_dir = TestDirectory::new();
    (0..40).for_each(|index| {
        test_dir.write_voc_sample(&format!("data/{index}"), [100, 80], &[("cat", [60.0, 10.0, 103.0, 50.0])])
    });
    let findings = test_dir.check("data").json()["findings"].clone();
    let clipped =
        Vec::from_iter(findings.as_array().unwrap().iter().filter(|finding| finding["code"] == "clipped-box"));
    assert_eq!((clipped.len(), clipped[0]["occurrences"].as_array().unwrap().len()), (1, 39));
    assert!(test_dir.run("check data").assert_finding("clipped-box", &["39 more"]).stderr.lines().count() < 30);
}

#[test]
fn masks_match_images_by_directory_and_require_a_segmentation_model() {
    let test_dir = TestDirectory::new();
    for (split, size) in [("train", [100, 80]), ("val", [90, 70])] {
        test_dir.write_voc_sample(&format!("data/{split}/a"), size, &CAT_LABELS);
        let mask = image::GrayImage::from_fn(size[0], size[1], |x, y| {
            image::Luma([u8::from((10..50).contains(&x) && (20..60).contains(&y))])
        });
        mask.save(test_dir.create_parent_directories(&format!("data/SegmentationClass/{split}/a.png"))).unwrap();
    }
    let model = "--model blitznet300 --backbone mini --weights none --imgsz 64x64 --batch 2 --threads 1";
    let output = test_dir.check(&format!("data {model}"));
    assert_eq!(
        (output.findings_with_code("masks").len(), &output.json()["files"]["used"]),
        (1, &json!(6)),
        "{}",
        output.stdout
    );
    test_dir
        .run_with_status(1, &format!("train data {TINY_DETECTOR} --set masks=data/SegmentationClass"))
        .assert_error("bad-setting", &["setting `masks`", "segment"]);

    test_dir.run(&format!("train data {model} --steps 1 --out run"));
    image::GrayImage::new(100, 80).save(test_dir.path("data/SegmentationClass/train/a.png")).unwrap();
    test_dir.run_with_status(1, "train --resume run --steps 2").assert_error("cannot-resume", &[]);
}

#[test]
fn a_class_directory_does_not_override_its_parent_split() {
    let by_class = ["train/Bus", "train/Train", "train/Van", "validation/Bus", "validation/Train"];
    let by_long_class = ["train/beaker", "train/flask", "train/test_tube", "val/flask", "val/test_tube"];
    let in_project = ["test/train/a", "test/train/b", "test/train/c", "test/val/a", "test/val/b"];
    let in_training = ["training/a", "training/b", "training/c", "training/val/a", "training/val/b", "testing"];
    for directories in [&by_class[..], &by_long_class, &in_project, &in_training] {
        let test_dir = TestDirectory::new();
        for (index, directory) in directories.iter().enumerate() {
            test_dir.write_voc_sample(&format!("data/{directory}/image{index}"), [100, 80], &CAT_LABELS);
        }
        test_dir.check("data").assert_splits(3, 2);
    }
}

#[test]
fn an_image_whose_labels_are_in_another_directory_is_not_background() {
    let test_dir = TestDirectory::new();
    test_dir.write_yolo(["data/images/train", "data/labels/train"], "a", 4, 1);
    test_dir.write_yolo(["data/images/val", "data/labels/val"], "b", 2, 1);
    test_dir.write_yolo(["data/extra/images", "data/extra/Annotations"], "c", 3, 1);
    test_dir.write("data/data.yaml", "train: [images/train, extra/images]\nval: images/val\nnames: [cat]\n");
    test_dir.check_expecting_error("data").assert_finding("too-much-skipped", &["Annotations"]);
}

#[test]
fn split_lists_select_the_labeled_image_and_an_empty_list_is_an_error() {
    let test_dir = TestDirectory::new();
    for id in 0..3 {
        ["training/image_2", "training/image_3", "testing/image_2"]
            .into_iter()
            .for_each(|directory| test_dir.write_image(&format!("data/{directory}/{id}.png"), [100, 80]));
        test_dir.write(&format!("data/training/label_2/{id}.txt"), "Car 0 0 0 10 20 50 60 1 1 1 0 0 0 0\n");
    }
    for (list, ids) in [("train", "0\n1\n"), ("val", "2\n"), ("test", "0\n1\n2\n")] {
        test_dir.write(&format!("data/ImageSets/{list}.txt"), ids);
    }
    test_dir.check("data").assert_splits(2, 1);
    test_dir.write("data/ImageSets/val.txt", "");
    test_dir.check_expecting_error("data").assert_finding("unreadable-split", &["val.txt"]);
}
