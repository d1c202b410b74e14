//! Each format's polygons and masks, and the checks on them.

use std::io::Cursor;

use base64::prelude::{BASE64_STANDARD, Engine};
use checkrail_detect::structures::InstanceMask;
use checkrail_engine::{Rect, Size};
use checkrail_findings::{Code, Level};
use image::GrayImage;
use serde_json::{Value, json};

use crate::support::{IMAGE_SIZE, LoadOutcome, TestDirectory, format_voc};
use crate::tfrecord_writer::{RecordObject, encode_record_with_masks};

/// An L, whose box is 10, 20, 50, 60.
const VERTICES: [[u32; 2]; 6] = [[10, 20], [30, 20], [30, 44], [50, 44], [50, 60], [10, 60]];

fn is_in_object(x: u32, y: u32) -> bool {
    (10..50).contains(&x) && (20..60).contains(&y) && (x < 30 || y >= 44)
}

fn create_expected_mask() -> InstanceMask {
    InstanceMask::from_rect(Rect::new(10.0, 20.0, 30.0, 60.0))
        .union(&InstanceMask::from_rect(Rect::new(10.0, 44.0, 50.0, 60.0)))
}

fn list_masks(outcome: &LoadOutcome) -> Vec<Option<InstanceMask>> {
    let samples = outcome.get_dataset().samples.iter();
    samples
        .flat_map(|sample| sample.objects.iter().map(|object| Some(object.segmentation.as_ref()?.to_mask(sample.size))))
        .collect()
}

fn encode_png(Size { width, height }: Size<u32>, get_value: impl Fn(u32, u32) -> u8) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    GrayImage::from_fn(width, height, |x, y| [get_value(x, y)].into())
        .write_to(&mut bytes, image::ImageFormat::Png)
        .unwrap();
    bytes.into_inner()
}

/// Returns the alternating lengths of `flags`, which start with a false one.
fn count_runs(flags: impl Iterator<Item = bool>) -> Vec<usize> {
    let flags = Vec::from_iter(flags);
    flags[0].then_some(0).into_iter().chain(flags.chunk_by(PartialEq::eq).map(<[bool]>::len)).collect()
}

/// Encodes the object as Label Studio does, with repeats of at most 2^16 values.
fn encode_brush() -> Vec<u8> {
    let mut bits = format!("{:032b}{:05b}{}", 4 * IMAGE_SIZE.area(), 7, "1111".repeat(4));
    for (index, length) in
        count_runs((0..8000).map(|index| is_in_object(index % 100, index / 100))).into_iter().enumerate()
    {
        bits += &format!("100{:016b}{:08b}", 4 * length - 1, 255 * (index % 2));
    }
    bits.as_bytes()
        .chunks(8)
        .map(|byte| u8::from_str_radix(&format!("{:0<8}", str::from_utf8(byte).unwrap()), 2).unwrap())
        .collect()
}

fn format_coco(annotations: &[Value]) -> String {
    let mut annotations = annotations.to_vec();
    for (annotation, id) in annotations.iter_mut().zip(1..) {
        annotation
            .as_object_mut()
            .unwrap()
            .extend([("id", id), ("image_id", 1), ("category_id", 1)].map(|(key, value)| (key.into(), value.into())));
    }
    let images = json!([{"id": 1, "file_name": "a.png", "width": 100, "height": 80}]);
    json!({"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "cat"}]}).to_string()
}

fn load_label_file(name: &str, content: impl AsRef<[u8]>) -> LoadOutcome {
    let test_dir = TestDirectory::new();
    test_dir.write_image("data/a.png", IMAGE_SIZE);
    test_dir.write_file(&format!("data/{name}"), content);
    test_dir.load("data")
}

#[test]
fn every_format_gives_the_same_mask() {
    let flat = VERTICES.as_flattened();
    let column_runs = count_runs((0..8000).map(|index| is_in_object(index / 80, index % 80)));
    let box_runs = count_runs((0..1600).map(|index| is_in_object(10 + index % 40, 20 + index / 40)));
    let box_png = BASE64_STANDARD.encode(encode_png(Size::square(40), |x, y| is_in_object(10 + x, 20 + y).into()));
    let percentages = VERTICES.map(|[x, y]| [x as f32, y as f32 / 0.8]);
    let format_cvat = |shapes: String| {
        format!(
            r#"<annotations><version>1.1</version><image id="0" name="a.png" width="100" height="80">{shapes}</image></annotations>"#
        )
    };
    let format_labelme = |shape: Value| json!({"shapes": [shape], "imagePath": "a.png"}).to_string();
    let format_label_studio = |value: Value| {
        json!([{"data": {"image": "a.png"}, "annotations": [{"result": [{"original_width": 100, "original_height": 80, "value": value}]}]}]).to_string()
    };
    let via_shape =
        json!({"name": "polygon", "all_points_x": VERTICES.map(|[x, _]| x), "all_points_y": VERTICES.map(|[_, y]| y)});
    let files = [
        ("labels.json", format_coco(&[json!({"bbox": [10, 20, 40, 40], "segmentation": [flat]})])),
        ("labels.json", format_coco(&[json!({"segmentation": flat})])),
        ("labels.json", format_coco(&[json!({"segmentation": VERTICES})])),
        ("labels.json", format_coco(&[json!({"segmentation": {"size": [80, 100], "counts": column_runs}})])),
        ("labels.json", format_coco(&[json!({"segmentation": create_expected_mask().to_coco_rle(Size::new(100, 80))})])),
        ("a.txt", format!("0 {}", percentages.map(|[x, y]| format!("{} {}", x / 100.0, y / 100.0)).join(" "))),
        ("a.json", format_labelme(json!({"label": "cat", "shape_type": "polygon", "points": VERTICES}))),
        ("a.json", format_labelme(json!({"label": "cat", "shape_type": "mask", "points": [[10, 20], [49, 59]], "mask": box_png}))),
        ("labels.xml", format_cvat(format!(r#"<mask label="cat" rle="{}" left="10" top="20" width="40" height="40"/>"#, format!("{box_runs:?}").trim_matches(['[', ']'])))),
        (
            "labels.xml",
            format_cvat(r#"<polygon label="cat" group_id="1" points="10,20;30,20;30,60;10,60"/><mask label="cat" group_id="1" rle="0, 320" left="30" top="44" width="20" height="16"/>"#.into()),
        ),
        ("labels.json", format_label_studio(json!({"points": percentages, "polygonlabels": ["cat"]}))),
        ("labels.json", format_label_studio(json!({"format": "rle", "rle": encode_brush(), "brushlabels": ["cat"]}))),
        ("labels.json", json!({"a": {"filename": "a.png", "regions": [{"shape_attributes": via_shape, "region_attributes": {}}]}}).to_string()),
    ];
    for (name, content) in files {
        assert_eq!(list_masks(&load_label_file(name, &content)), [Some(create_expected_mask())], "{content}");
    }
    let png = encode_png(IMAGE_SIZE, |x, y| is_in_object(x, y).into());
    let object = RecordObject { class_text: "cat", class_id: 1, corners: [0.1, 0.25, 0.5, 0.75] };
    let outcome = load_label_file("train.record", encode_record_with_masks("image/encoded", &png, &[object], &[&png]));
    assert_eq!(list_masks(&outcome), [Some(create_expected_mask())]);
}

#[test]
fn a_bad_outline_is_reported_and_its_box_is_kept() {
    let segmentations = [
        json!([[10, 20, 30, 40, 50, 60]]),
        json!([[10, 20, 50, 60, 50, 20, 10, 60]]),
        json!([[60, 5, 90, 5, 90, 30]]),
        json!({"size": [80, 100], "counts": [7990, 20]}),
        json!([]),
        json!([[10, 20, 1e30, 20, 50, 60]]),
    ];
    let annotations = segmentations.map(|segmentation| json!({"bbox": [10, 20, 40, 40], "segmentation": segmentation}));
    let outcome = load_label_file("labels.json", format_coco(&annotations));
    outcome
        .assert_counts(1, 6)
        .assert_finding(Code::DegeneratePolygon, Level::Skipped, &["labels.json", "annotation 1"])
        .assert_finding(Code::SelfCrossingPolygon, Level::Note, &["annotation 2"])
        .assert_finding(Code::MaskMismatch, Level::Skipped, &["annotation 3", "[60, 5, 90, 30]"])
        .assert_finding(Code::BadMask, Level::Skipped, &["annotation 4", "8010"])
        .assert_finding(Code::InstanceMasks, Level::Note, &["1 of the 6", "annotation 1"]);
    assert_eq!(
        Vec::from_iter(list_masks(&outcome).iter().map(Option::is_some)),
        [false, true, false, false, false, false]
    );
}

/// Returns a file with the object as value 2, a square as value 1, and a void border.
fn encode_instance_ids() -> Vec<u8> {
    encode_png(IMAGE_SIZE, |x, y| match (x, y) {
        _ if is_in_object(x, y) => 2,
        (70..90, 0..20) => 1,
        (9, _) => 255,
        _ => 0,
    })
}

#[test]
fn voc_objects_take_the_masks_that_fit_their_boxes() {
    let test_dir = TestDirectory::new();
    test_dir.write_image("data/JPEGImages/a.png", IMAGE_SIZE);
    test_dir.write_file("data/Annotations/a.xml", format_voc(&[("cat", [10, 20, 50, 60]), ("dog", [60, 50, 70, 70])]));
    test_dir.write_file("data/SegmentationObject/a.png", encode_instance_ids());
    let outcome = test_dir.load("data");
    outcome.assert_finding(Code::MaskMismatch, Level::Skipped, &["SegmentationObject", "1 mask"]);
    assert_eq!(list_masks(&outcome), [Some(create_expected_mask()), None]);
}

#[test]
fn boxes_come_from_a_directory_of_instance_ids() {
    for [images, masks] in [
        ["PNGImages/SPLIT/a.png", "PedMasks/SPLIT/a_mask.png"],
        ["SPLIT/images/a.jpg", "SPLIT/instances/A.PNG"],
        ["SPLIT/JPEGImages/a.jpg", "SPLIT/SegmentationObject/a.png"],
    ] {
        let test_dir = TestDirectory::new();
        for split in ["train", "val"] {
            test_dir.write_image(&format!("data/{}", images.replace("SPLIT", split)), IMAGE_SIZE);
            test_dir.write_file(&format!("data/{}", masks.replace("SPLIT", split)), encode_instance_ids());
        }
        let outcome = test_dir.load("data");
        assert_eq!(outcome.list_boxes()[1..3], ["a object 10 20 50 60", "a object 70 0 90 20"], "{masks}");
        assert_eq!(list_masks(outcome.assert_counts(2, 4))[1], Some(create_expected_mask()));
    }
}

#[test]
fn class_masks_are_not_taken_for_instance_ids() {
    let test_dir = TestDirectory::new();
    test_dir.write_image("data/images/a.png", IMAGE_SIZE);
    test_dir.write_file("data/masks/a.png", encode_png(IMAGE_SIZE, |x, y| 255 * u8::from(x % 40 < 10 && y < 30)));
    assert!(test_dir.load("data").get_error(Code::BadLabelFile).message.contains("classes"));
}
