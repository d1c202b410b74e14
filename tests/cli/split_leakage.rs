//! Validation and `eval` never score training samples without a finding.

use std::collections::BTreeSet;

use checkrail::{Overrides, Summary};
use image::RgbImage;

use crate::support::{CAT_LABELS, TINY_DETECTOR, TestDirectory, create_noise_image, format_voc_xml};

fn copy_sample(test_dir: &TestDirectory, source: &str, target: &str) {
    ["png", "xml"].into_iter().for_each(|extension| {
        test_dir.write(&format!("{target}.{extension}"), test_dir.read(&format!("{source}.{extension}")))
    });
}

/// Writes a near duplicate of `scene`: a smooth image that depends on `scene`, plus weak noise that depends on `stem`.
fn write_frame(test_dir: &TestDirectory, stem: &str, scene: usize) {
    let background = image::imageops::resize(
        &create_noise_image(&format!("scene{scene}"), [8, 6]),
        160,
        128,
        image::imageops::Triangle,
    );
    let pixel_noise = create_noise_image(stem, [160, 128]);
    let frame = RgbImage::from_fn(160, 128, |x, y| {
        image::Rgb(background[(x, y)].0.map(|value| value.saturating_add(pixel_noise[(x, y)][0] / 64)))
    });
    // Every other frame is in another format.
    frame
        .save(
            test_dir.create_parent_directories(&format!(
                "{stem}.{}",
                if stem.ends_with(['0', '2']) { "jpg" } else { "png" }
            )),
        )
        .unwrap();
    test_dir.write(&format!("{stem}.xml"), format_voc_xml([160, 128], &CAT_LABELS));
}

/// Returns the training and the validation images that a run on `data` would have.
fn list_splits(test_dir: &TestDirectory, weights: Option<&str>, seed: u64) -> [BTreeSet<String>; 2] {
    let mut settings = Overrides::default();
    settings
        .set("data", test_dir.path("data").to_string_lossy())
        .set("seed", seed)
        .set("backbone", "mini")
        .set("device", "cpu");
    settings.set("weights", weights.map_or("none".into(), |run| test_dir.path(run).display().to_string()));
    let mut summary = Summary::default();
    checkrail::check(&settings, &mut summary).map(drop).unwrap();
    [summary.splits.train, summary.splits.val].map(BTreeSet::from_iter)
}

#[test]
fn an_image_keeps_its_split_when_the_dataset_grows() {
    let test_dir = TestDirectory::with_voc_images(30);
    let before = [0, 1, 2].map(|seed| list_splits(&test_dir, None, seed));
    assert_ne!(before[0], before[1]);
    (0..20).for_each(|index| test_dir.write_voc_sample(&format!("data/added{index}"), [100, 80], &CAT_LABELS));
    for ([train, val], seed) in before.iter().zip(0..) {
        let [grown_train, grown_val] = list_splits(&test_dir, None, seed);
        assert!(!val.is_empty() && val.is_subset(&grown_val) && train.is_subset(&grown_train));
    }
}

#[test]
fn fine_tuning_never_validates_on_the_training_images_of_its_weights() {
    let test_dir = TestDirectory::with_voc_images(30);
    test_dir.run(&format!("train data {TINY_DETECTOR} --steps 0 --out base"));
    assert_eq!(list_splits(&test_dir, Some("base"), 9), list_splits(&test_dir, None, 0));
    test_dir.run(&format!("train data {TINY_DETECTOR} --val none --steps 0 --out everything"));
    assert!(list_splits(&test_dir, Some("everything"), 0)[1].is_empty());
}

#[test]
fn near_duplicates_stay_in_one_automatic_split() {
    let test_dir = TestDirectory::new();
    (0..48).for_each(|index| write_frame(&test_dir, &format!("data/scene{:02}_{}", index / 4, index % 4), index / 4));
    for seed in 0..4 {
        let [train, val] = list_splits(&test_dir, None, seed)
            .map(|names| BTreeSet::from_iter(names.into_iter().map(|name| name[..name.len() - 6].to_string())));
        assert!(!val.is_empty() && train.is_disjoint(&val));
    }
}

#[test]
fn near_duplicates_across_declared_splits_are_reported_by_train_and_eval() {
    let test_dir = TestDirectory::new();
    for (stem, scene) in [("train/a0", 0), ("train/b0", 1), ("val/a1", 0), ("val/c1", 2)] {
        write_frame(&test_dir, &format!("data/{stem}"), scene);
    }
    let output = test_dir.check("data");
    assert_eq!(
        output
            .assert_splits(2, 2)
            .assert_finding("near-duplicate", &["val/a1.png", "train/a0.jpg"])
            .findings_with_code("near-duplicate")
            .len(),
        1
    );
    test_dir.run(&format!("train data {TINY_DETECTOR} --steps 0 --out run"));
    test_dir.run("eval run data").assert_finding("near-duplicate", &["a1.png"]);
}

#[test]
fn duplicates_are_detected_for_declared_splits_the_val_flag_and_eval() {
    let test_dir = TestDirectory::new();
    ["data/train/a", "data/train/b", "data/val/c"]
        .into_iter()
        .for_each(|stem| test_dir.write_voc_sample(stem, [100, 80], &CAT_LABELS));
    copy_sample(&test_dir, "data/train/a", "data/val/copy");
    for arguments in ["data", "data/train --val data/val"] {
        test_dir.check(arguments).assert_splits(2, 1).assert_repaired("duplicate-image", &["copy.png", "train/a.png"]);
    }
    test_dir
        .check("data/train --val data/train")
        .assert_splits(2, 0)
        .assert_finding("duplicate-image", &["no validation"]);
    test_dir.run(&format!("train data {TINY_DETECTOR} --steps 0 --out run"));
    for data in ["data", "data/val"] {
        assert_eq!(
            test_dir.run(&format!("eval run {data} --json")).assert_finding("duplicate-image", &[]).json()["images"],
            1
        );
    }
}

#[test]
fn eval_scores_the_held_out_images_and_reports_training_images() {
    let test_dir = TestDirectory::with_voc_images(30);
    let [train_count, val_count] = list_splits(&test_dir, None, 0).map(|names| names.len());
    test_dir.run(&format!("train data {TINY_DETECTOR} --steps 1 --out run"));
    std::fs::rename(test_dir.path("data"), test_dir.path("moved")).unwrap();
    for (flags, expected_count, has_training_images) in [
        ("", val_count, false),
        ("--split val", val_count, false),
        ("--split train", train_count, true),
        ("--split all", 30, true),
    ] {
        let output = test_dir.run(&format!("eval run/best.safetensors moved {flags} --json"));
        assert_eq!(
            (
                output.json()["images"].as_u64().unwrap() as usize,
                !output.findings_with_code("training-samples").is_empty()
            ),
            (expected_count, has_training_images),
            "{flags}"
        );
    }
}

#[test]
fn a_run_does_not_resume_after_an_image_changes_its_split() {
    let test_dir = TestDirectory::with_voc_images(6);
    let write_lists = |train_count: usize| {
        let format_list =
            |indices: std::ops::Range<usize>| String::from_iter(indices.map(|index| format!("cat{index}\n")));
        test_dir.write("data/train.txt", format_list(0..train_count));
        test_dir.write("data/val.txt", format_list(train_count..6));
    };
    write_lists(3);
    test_dir.run(&format!("train data {TINY_DETECTOR} --steps 1 --out run"));
    write_lists(4);
    test_dir.run_with_status(1, "train --resume run --steps 2").assert_error("cannot-resume", &[]);
}

#[test]
fn a_missing_split_is_not_replaced_by_another() {
    let test_dir = TestDirectory::new();
    ["data/val/a", "data/test/b"].into_iter().for_each(|stem| test_dir.write_voc_sample(stem, [100, 80], &CAT_LABELS));
    test_dir.check_expecting_error("data").assert_error("no-such-split", &["train split"]);
    test_dir.write_voc_sample("data/train/c", [100, 80], &CAT_LABELS);
    test_dir.remove("data/val/a.xml");
    test_dir.check_expecting_error("data").assert_error("unreadable-split", &["val/a.png"]);
}

#[test]
fn fine_tuning_recognizes_its_earlier_images_in_another_format() {
    let test_dir = TestDirectory::new();
    (0..20).for_each(|scene| write_frame(&test_dir, &format!("data/{scene}-1"), scene));
    test_dir.run(&format!("train data {TINY_DETECTOR} --steps 0 --out run"));
    let [_, expected] = list_splits(&test_dir, None, 0);
    for scene in 0..20 {
        test_dir.remove(&format!("data/{scene}-1.png"));
        test_dir.remove(&format!("data/{scene}-1.xml"));
        write_frame(&test_dir, &format!("data/{scene}-2"), scene);
    }
    let [_, val] = list_splits(&test_dir, Some("run"), 3);
    assert_eq!(BTreeSet::from_iter(val.iter().map(|name| name.replace("-2.jpg", "-1.png"))), expected);
}

#[test]
fn roboflow_variants_of_one_image_in_two_splits_are_reported() {
    let test_dir = TestDirectory::new();
    for stem in ["train/a_jpg.rf.1", "train/b_jpg.rf.2", "valid/a_jpg.rf.3", "valid/c_jpg.rf.4"] {
        test_dir.write_voc_sample(&format!("data/{stem}"), [100, 80], &CAT_LABELS);
    }
    assert_eq!(
        test_dir
            .check("data")
            .assert_finding("near-duplicate", &["a_jpg.rf.3"])
            .findings_with_code("near-duplicate")
            .len(),
        1
    );
}
