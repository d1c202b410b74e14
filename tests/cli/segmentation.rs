//! SSD and BlitzNet: batches without objects, and semantic segmentation.

use image::{GrayImage, Luma, Rgb, RgbImage};

use crate::support::TestDirectory;

const BLITZNET: &str = "--model blitznet300 --backbone mini --weights none --imgsz 64x64 --threads 1";
const NO_CROP_FLAGS: &str = "--set crop=0 --set expand=0";

fn is_in_cat_box(x: u32, y: u32) -> bool {
    (10..50).contains(&x) && (20..60).contains(&y)
}

/// BlitzNet: `TopKV2_grad/Reshape` fails on an empty tensor, when no image of a batch has a box left.
#[test]
fn an_empty_batch_trains_the_background_class() {
    for model in [BLITZNET, "--model ssd-mobilenet-v1 --weights none --imgsz 64x64 --set width_factor=0.25"] {
        let test_dir = TestDirectory::with_voc_images(1);
        test_dir.write_voc_sample("data/background", [100, 80], &[]);
        test_dir.run(&format!("train data {model} {NO_CROP_FLAGS} --batch 1 --steps 20 --out run"));
        let steps = test_dir.assert_trained("run", 20);
        let background_losses: Vec<f64> = steps
            .iter()
            .filter(|step| step["losses"]["box"] == 0.0)
            .map(|step| step["losses"]["class"].as_f64().unwrap())
            .collect();
        assert!(
            background_losses.len() == 10 && background_losses[9] > 0.0 && background_losses[9] < background_losses[0],
            "{background_losses:?}"
        );
    }
}

#[test]
fn an_image_without_a_mask_is_void() {
    let test_dir = TestDirectory::with_voc_images(2);
    test_dir.check(&format!("data {BLITZNET}")).assert_note("masks", &["no training image"]);
    test_dir
        .check_expecting_error(&format!("data {BLITZNET} --set segment=true"))
        .assert_error("masks", &["no training image"]);
    GrayImage::from_fn(100, 80, |x, y| Luma([u8::from(is_in_cat_box(x, y))]))
        .save(test_dir.create_parent_directories("data/SegmentationClass/cat0.png"))
        .unwrap();
    test_dir
        .run(&format!("train data {BLITZNET} --batch 1 --steps 8 --out run"))
        .assert_finding("masks", &["1 image", "void"]);
    assert_eq!(test_dir.assert_trained("run", 8).iter().filter(|step| step["losses"]["segment"] == 0.0).count(), 4);
}

#[test]
fn mask_values_get_their_classes_from_the_boxes() {
    let test_dir = TestDirectory::new();
    test_dir.write_voc_sample(
        "data/JPEGImages/a",
        [100, 80],
        &[("face", [10.0, 20.0, 50.0, 60.0]), ("eye", [20.0, 30.0, 30.0, 40.0])],
    );
    let path = test_dir.create_parent_directories("data/SegmentationClass/a.png");
    let get_region = |x: u32, y: u32| {
        if x > 90 { 3 } else { usize::from(is_in_cat_box(x, y)) + usize::from(x / 10 == 2 && y / 10 == 3) }
    };
    let check = || test_dir.check(&format!("data {BLITZNET}"));
    GrayImage::from_fn(100, 80, |x, y| Luma([[0, 15, 4, 255][get_region(x, y)]])).save(&path).unwrap();
    check().assert_finding("masks", &["4 is eye, 15 is face"]);
    RgbImage::from_fn(100, 80, |x, y| Rgb([[0; 3], [128, 0, 0], [0, 128, 0], [0, 0, 9]][get_region(x, y)]))
        .save(&path)
        .unwrap();
    check().assert_finding("masks", &["#008000 is eye, #800000 is face"]).assert_skipped("masks", &["#000009", "void"]);
    GrayImage::from_fn(100, 80, |x, y| Luma([255 * u8::from(is_in_cat_box(x, y))])).save(&path).unwrap();
    check().assert_finding("masks", &["255 is face"]);
    GrayImage::new(50, 40).save(&path).unwrap();
    check().assert_finding("masks", &["a.png", "50x40", "100x80"]);
    test_dir.write_image("data/SegmentationClass/a.png", [100, 80]);
    check().assert_finding("masks", &["a.png", "256"]);
}

#[test]
fn a_segmentation_model_learns_and_its_masks_match_the_eval_score() {
    let test_dir = TestDirectory::with_voc_images(1);
    let gt_mask = GrayImage::from_fn(100, 80, |x, y| Luma([u8::from(is_in_cat_box(x, y))]));
    gt_mask.save(test_dir.create_parent_directories("data/SegmentationClass/cat0.png")).unwrap();
    // The image is noise, so the model must memorize the mask. With flips, that takes far more steps.
    let segmentation_flags = "--set detect=false --set stride4=true --set flip=0";
    test_dir.run(&format!(
        "train data {BLITZNET} {NO_CROP_FLAGS} {segmentation_flags} --batch 4 --steps 60 --lr 2e-3 --out run"
    ));
    test_dir.run("predict run data/cat0.png --masks masks --draw drawn").assert_output_contains(&["0 objects"]);
    let mask = image::open(test_dir.path("masks/cat0.png")).unwrap().into_rgb8();
    let pixel_pairs =
        || mask.pixels().zip(gt_mask.iter()).map(|(pixel, &gt_value)| (pixel.0 == [128, 0, 0], gt_value == 1));
    let intersection = pixel_pairs().filter(|&(is_predicted, is_gt)| is_predicted && is_gt).count();
    let union = pixel_pairs().filter(|&(is_predicted, is_gt)| is_predicted || is_gt).count();
    let iou = intersection as f64 / union as f64;
    let scores = test_dir.run("eval run data --json").json();
    assert!(mask.dimensions() == (100, 80) && iou > 0.7, "{iou}");
    assert!(scores["per_class"]["cat"]["iou"] == iou && scores["miou"].as_f64() > Some(iou));
    test_dir
        .run_with_status(1, "predict run data/cat0.png --masks data/SegmentationClass")
        .assert_error("cannot-write", &["SegmentationClass", "masks"]);
    test_dir
        .run_with_status(1, "predict run data/cat0.png --masks data")
        .assert_error("cannot-write", &["--masks", "another directory"]);
}

#[test]
fn a_setting_of_another_model_family_is_an_error() {
    let test_dir = TestDirectory::with_voc_images(1);
    for (flags, key) in [
        ("--model blitznet300 --set regions=32", "`regions`"),
        ("--model frcnn-r18-fpn --like keras-frcnn", "`like`"),
        ("--set stride4=true", "`stride4`"),
    ] {
        test_dir.check_expecting_error(&format!("data {flags}")).assert_finding("bad-setting", &[key, "not apply"]);
    }
}
