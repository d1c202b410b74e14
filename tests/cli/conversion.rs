//! `convert`, and `predict --labels`.

use checkrail::Summary;
use checkrail_detect::data::{Dataset, DatasetOptions};
use serde_json::json;

use crate::support::{LabeledBox, TestDirectory};

const FORMATS: [&str; 6] = ["coco", "yolo", "voc", "cvat", "label-studio", "csv"];
/// They are not in alphabetical order, one has no objects, and each needs escapes in some format.
const CLASSES: [&str; 5] = ["zebra", "a<b & \"c\", d", "=1+2", "unused", "猫 007"];

/// Returns the classes, and a line for each image with its split and its boxes.
#[track_caller]
fn describe_dataset(test_dir: &TestDirectory, data_path: &str) -> (Vec<String>, Vec<String>) {
    let dataset = Dataset::load(&test_dir.path(data_path), &DatasetOptions::default(), &mut Summary::default());
    let Dataset { classes, samples, .. } = dataset.unwrap_or_else(|finding| panic!("{data_path}: {finding}"));
    let mut lines = Vec::from_iter(samples.iter().map(|sample| {
        let boxes =
            sample.objects.iter().map(|object| format!("{} {:.1?}", object.class, <[f32; 4]>::from(object.rect)));
        format!("{:x} {} {:?}", sample.id.content, sample.splits.join_names(), Vec::from_iter(boxes))
    }));
    lines.sort();
    (classes, lines)
}

#[test]
fn every_pair_of_formats_keeps_boxes_classes_and_splits() {
    let test_dir = TestDirectory::new();
    test_dir.write(
        "data/data.yaml",
        format!("train: images/train\nval: images/val\ntest: images/test\nnames: {}", json!(CLASSES)),
    );
    for split in ["train", "val", "test"] {
        for (index, stem) in ["0001", "a b.c", "é&=x", "empty"].into_iter().enumerate() {
            test_dir.write_image(&format!("data/images/{split}/{stem}.png"), [100, 80]);
            let rows = format!("{index} 0.3 0.5 0.4 0.5\n4 0.9 0.1 0.2 0.125\n");
            test_dir.write(&format!("data/labels/{split}/{stem}.txt"), if stem == "empty" { "" } else { &rows });
        }
    }
    let expected = describe_dataset(&test_dir, "data");
    assert_eq!((expected.0.len(), expected.1.len()), (5, 12));
    for first in FORMATS {
        test_dir.run(&format!("convert data --format {first} --out {first}"));
        for second in FORMATS {
            let output = format!("{first}-to-{second}");
            test_dir.run(&format!("convert {first} --format {second} --out {output}"));
            assert_eq!(describe_dataset(&test_dir, &output), expected, "{output}");
        }
    }
}

#[test]
fn data_without_splits_gives_the_same_run_in_every_format() {
    let test_dir = TestDirectory::with_voc_images(20);
    let expected = test_dir.check("data --weights none").json()["splits"].clone();
    for format in FORMATS {
        test_dir.run(&format!("convert data --format {format} --out {format}"));
        assert_eq!(test_dir.check(&format!("{format} --weights none")).json()["splits"], expected, "{format}");
    }
}

#[test]
fn outlines_and_difficult_flags_are_kept_or_reported() {
    let test_dir = TestDirectory::new();
    test_dir.write_image("data/a.png", [40, 30]);
    let annotations = json!([
        {"image_id": 1, "category_id": 1, "segmentation": [[2, 2, 12, 2, 2, 12], [20, 2, 30, 2, 30, 12]]},
        {"image_id": 1, "category_id": 1, "segmentation": {"size": [30, 40], "counts": [75, 5, 25, 9, 1086]}},
        {"image_id": 1, "category_id": 1, "bbox": [30, 20, 8, 8], "iscrowd": 1},
    ]);
    let images = json!([{"id": 1, "file_name": "a.png", "width": 40, "height": 30}]);
    test_dir.write(
        "data/labels.json",
        json!({"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "leaf"}]}).to_string(),
    );
    let count_pixels = |data_path: &str| {
        let dataset =
            Dataset::load(&test_dir.path(data_path), &DatasetOptions::default(), &mut Summary::default()).unwrap();
        let sample = &dataset.samples[0];
        [0, 1].map(|index| {
            sample.objects[index].segmentation.as_ref().map(|outline| outline.to_mask(sample.size).count_pixels())
        })
    };
    for format in FORMATS {
        let output = test_dir.run(&format!("convert data --format {format} --out {format}"));
        match format {
            "voc" | "csv" => output.assert_repaired("conversion", &["outlines", "2"]),
            "yolo" | "label-studio" => output.assert_repaired("conversion", &["crowd", "1"]),
            _ => output.assert_no_finding("conversion"),
        };
        if !["yolo", "label-studio"].contains(&format) {
            assert_eq!(test_dir.load_boxes(format), test_dir.load_boxes("data"), "{format}");
        }
        if ["coco", "cvat"].contains(&format) {
            assert_eq!(count_pixels(format), count_pixels("data"), "{format}");
        }
    }
}

#[test]
fn the_output_directory_is_separate_from_other_files() {
    let test_dir = TestDirectory::with_voc_images(3);
    test_dir.run_with_status(1, "convert data --format coco --out data/coco").assert_error("cannot-write", &["inside"]);
    test_dir.run("convert data --format coco --out out");
    test_dir.run("convert data --format coco --out out");
    test_dir
        .run_with_status(1, "convert data --format csv --out out")
        .assert_error("cannot-write", &["instances_default.json"]);
    test_dir.write("out/annotations/instances_default.json", "corrected");
    test_dir.run_with_status(1, "convert data --format coco --out out").assert_error("cannot-write", &["--overwrite"]);
    assert_eq!(test_dir.read_text("out/annotations/instances_default.json"), "corrected");
}

#[test]
fn pre_labels_read_back_as_the_predictions() {
    let test_dir = TestDirectory::from_fixture("format-3");
    let prediction = test_dir.run("predict run data/00.png --conf 0.1 --json").json();
    let expected = Vec::from_iter(prediction["boxes"].as_array().unwrap().iter().map(|entry| {
        (entry["class"].as_u64().unwrap() as usize, serde_json::from_value::<[f32; 4]>(entry["box"].clone()).unwrap())
    }));
    assert!(!expected.is_empty());
    for format in FORMATS {
        test_dir.run(&format!("predict run data/00.png --conf 0.1 --labels {format} --format {format}"));
        let dataset =
            Dataset::load(&test_dir.path(format), &DatasetOptions::default(), &mut Summary::default()).unwrap();
        assert_eq!(dataset.samples[0].objects.len(), expected.len(), "{format}");
        for (object, &(class, rect)) in dataset.samples[0].objects.iter().zip(&expected) {
            assert!(object.class == class && object.rect.iou(&rect.into()) > 0.999, "{format}: {object:?}");
        }
    }
    assert!(test_dir.read_json("label-studio/default.json")[0]["predictions"][0]["result"][0]["score"].is_number());
}

#[test]
fn check_flags_near_identical_boxes_and_a_box_with_two_classes() {
    let test_dir = TestDirectory::with_voc_images(2);
    let objects: [LabeledBox; 5] = [
        ("cat", [10.0, 10.0, 50.0, 50.0]),
        ("cat", [10.5, 10.0, 50.0, 51.0]),
        ("cat", [20.0, 20.0, 40.0, 40.0]),
        ("cat", [60.0, 10.0, 90.0, 50.0]),
        ("dog", [60.0, 10.0, 90.0, 50.0]),
    ];
    test_dir.write_voc_sample("data/twice", [100, 80], &objects);
    let output = test_dir.check("data --weights none");
    output
        .assert_note("duplicate-box", &["object 2", "object 1"])
        .assert_note("conflicting-classes", &["object 5", "`cat`", "object 4"]);
    assert_eq!(output.findings_with_code("duplicate-box").len(), 1);
}
