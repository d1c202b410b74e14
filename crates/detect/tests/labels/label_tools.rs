//! The conventions of particular labeling tools and datasets.

use checkrail_detect::data::{BoxFormat, DatasetOptions, Splits};
use checkrail_engine::Size;
use checkrail_findings::{Code, Level};
use image::ImageEncoder;
use serde_json::{Value, json};

use crate::support::{IMAGE_SIZE, TestDirectory};

/// Returns a black JPEG whose stored pixels have `size`, with the EXIF orientation `tag`.
fn encode_oriented_jpeg(size: Size<u32>, tag: u8) -> Vec<u8> {
    let exif = [&b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0"[..], &[tag, 0, 0, 0, 0, 0, 0, 0]].concat();
    let mut bytes = Vec::new();
    let mut encoder = image::codecs::jpeg::JpegEncoder::new(&mut bytes);
    encoder.set_exif_metadata(exif).unwrap();
    encoder.encode_image(&image::RgbImage::new(size.width, size.height)).unwrap();
    bytes
}

/// Writes the image `data/a.png`, and `labels` to `data/NAME`.
fn create_dataset(name: &str, labels: impl ToString) -> TestDirectory {
    let directory = TestDirectory::new();
    directory.write_image("data/a.png", IMAGE_SIZE);
    directory.write_file(&format!("data/{name}"), labels.to_string());
    directory
}

#[test]
fn labelme_groups_are_one_object_and_ignore_is_not_a_class() {
    let shape = |label: &str, x: u32, group: Value| json!({"label": label, "points": [[x, 10], [x + 20, 10], [x, 40]], "group_id": group});
    let shapes = [
        shape("sofa", 10, json!(0)),
        shape("__ignore__", 30, json!(null)),
        shape("sofa", 60, json!(0)),
        shape("sofa", 5, json!(null)),
    ];
    let directory = create_dataset("a.json", json!({"shapes": shapes}));
    assert_eq!(directory.load("data").list_boxes(), ["a sofa 10 10 80 40", "a sofa 5 10 25 40"]);
    let outcome = directory.load("data");
    outcome.assert_finding(Code::IgnoredRegions, Level::Note, &[": 1"]);
    outcome.assert_finding(Code::InstanceMasks, Level::Note, &["polygon"]);
    assert_eq!(outcome.get_dataset().classes, ["sofa"]);
}

#[test]
fn cvat_coco_has_rotations_and_masks_that_are_not_crowds() {
    let rle = json!({"counts": [0, 5, 7995], "size": [80, 100]});
    let annotations = json!([
        {"image_id": 1, "category_id": 1, "bbox": [20, 35, 60, 10], "segmentation": [], "attributes": {"occluded": false, "rotation": 90}},
        {"image_id": 1, "category_id": 1, "bbox": [1, 1, 9, 9], "segmentation": rle, "iscrowd": 1, "attributes": {"occluded": false}},
        {"image_id": 1, "category_id": 1, "bbox": [2, 2, 9, 9], "segmentation": rle, "iscrowd": 1},
    ]);
    let labels = json!({"images": [{"id": 1, "file_name": "a.png"}], "categories": [{"id": 1, "name": "pen"}], "annotations": annotations});
    assert_eq!(
        create_dataset("coco.json", labels).load("data").list_boxes(),
        ["a pen 1 1 10 10", "a pen 2 2 11 11 ignored", "a pen 45 10 55 70"]
    );
}

#[test]
fn label_studio_boxes_are_exif_oriented_although_it_declares_the_stored_size() {
    // Without the tool's name, a box that fits only the oriented image is the evidence.
    for (contributor, last_box) in [("Label Studio", [10, 20, 30, 40]), ("someone", [10, 100, 30, 50])] {
        let directory = TestDirectory::new();
        ["a", "b"].into_iter().for_each(|name| {
            directory.write_file(&format!("data/{name}.jpg"), encode_oriented_jpeg(Size::new(160, 90), 6))
        });
        let labels = json!({
            "info": {"contributor": contributor},
            "images": (["a", "b"].map(|name| json!({"id": name, "file_name": format!("{name}.jpg"), "width": 160, "height": 90}))),
            "categories": [{"id": 0, "name": "cat"}],
            "annotations": [{"image_id": "a", "category_id": 0, "bbox": [10, 20, 30, 40]}, {"image_id": "b", "category_id": 0, "bbox": last_box}],
        });
        directory.write_file("data/result.json", labels.to_string());
        assert_eq!(directory.load("data").list_boxes()[0], "a cat 10 20 40 60");
    }
}

#[test]
fn label_studio_tasks_give_rotated_boxes_and_only_submitted_annotations() {
    let region = |value: Value| json!({"original_width": 100, "original_height": 80, "value": value});
    let rotated =
        region(json!({"x": 50, "y": 25, "width": 40, "height": 12.5, "rotation": 90, "rectanglelabels": ["pen"]}));
    let polygon = region(json!({"points": [[10, 10], [30, 10], [20, 50]], "polygonlabels": ["cat"]}));
    let tasks = json!([
        {"data": {"photo": "/data/local-files/?d=photos/a.png"}, "annotations": [{"result": [rotated, polygon]}, {"was_cancelled": true, "result": []}]},
        {"data": {"photo": "b.png"}, "annotations": [], "predictions": [{"result": [rotated]}]},
    ]);
    let directory = create_dataset("tasks.json", tasks);
    directory.write_image("data/b.png", IMAGE_SIZE);
    assert_eq!(directory.load("data").list_boxes(), ["a cat 10 8 30 40", "a pen 40 20 50 60"]);
    directory.load("data").assert_counts(1, 2).assert_finding(Code::UnlabelledImage, Level::Note, &["b.png"]);
}

#[test]
fn via_requires_class_field_if_the_class_attribute_is_ambiguous() {
    let region = json!({"shape_attributes": {"name": "circle", "cx": 50, "cy": 40, "r": 10}, "region_attributes": {"species": {"cat": true}, "age": "3"}});
    let directory = create_dataset(
        "via.json",
        json!({"_via_img_metadata": {"a.png1": {"filename": "a.png", "regions": {"0": region}}}}),
    );
    let values = ["`age`, `species`", "class_field"];
    directory.load("data").assert_finding(Code::BadLabelFile, Level::Error, &values).get_error(Code::BadLabelFile);
    let options = DatasetOptions { class_field: Some("species".into()), ..DatasetOptions::default() };
    assert_eq!(directory.load_with("data", &options).assert_counts(1, 1).get_dataset().classes, ["cat"]);
}

#[test]
fn kitti_and_visdrone_have_ignored_regions() {
    let kitti = "Car 0 0 0 10 20 50 60 1 1 1 0 0 0 0\nDontCare -1 -1 -10 60 5 90 30 -1 -1 -1 -1000 -1000 -1000 -10\n";
    let visdrone = "60,5,30,25,0,0,0,0\n10,20,40,40,1,4,0,0,\n";
    for (rows, expected) in [(kitti, "a Car 10 20 50 60"), (visdrone, "a car 10 20 50 60")] {
        let directory = create_dataset("label_2/a.txt", rows);
        directory.write_file("data/calib/a.txt", "P0: 7.2 0 6.0 0 0 7.2 1.7 0 0 0 1 0\n");
        assert_eq!(directory.load("data").list_boxes(), [expected]);
        directory.load("data").assert_finding(Code::IgnoredRegions, Level::Note, &[": 1"]);
    }
}

#[test]
fn rows_in_an_unknown_format_get_no_box_format_hint() {
    let directory =
        create_dataset("a.txt", String::from_iter((0..6).map(|row| format!("{} 30 70 50 1\n", 40 + 3 * row))));
    assert!(!directory.load("data").get_error(Code::BoxConvention).hint.contains("--set"));
}

#[test]
fn yolo_boxes_from_the_top_left_corner_are_an_error_whose_hint_gives_the_right_boxes() {
    let rows = (0..40).map(|row| format!("0 {} {} 0.2 0.2\n", f64::from(row) / 50.0, f64::from(row * 7 % 40) / 50.0));
    let directory = create_dataset("a.txt", String::from_iter(rows));
    assert!(directory.load("data").get_error(Code::BoxConvention).hint.contains("--set box_format=xywh"));
    let options = DatasetOptions { box_format: Some(BoxFormat::Xywh), ..DatasetOptions::default() };
    assert!(!directory.load_with("data", &options).assert_counts(1, 40).has_finding(Code::ClippedBox));
}

#[test]
fn video_frames_are_matched_by_number_and_an_offset_is_an_error() {
    let boxes =
        (0..3).map(|frame| format!("<box frame='{frame}' outside='0' xtl='{frame}' ytl='1' xbr='30' ybr='30'/>"));
    let labels = format!(
        "<annotations><meta><task><size>3</size></task></meta><track label='cart'>{}</track></annotations>",
        String::from_iter(boxes)
    );
    let directory = TestDirectory::new();
    for (name, first_number) in [("zero", 0), ("one", 1)] {
        directory.write_file(&format!("{name}/annotations.xml"), &labels);
        (0..3).for_each(|frame| {
            directory.write_image(&format!("{name}/images/img{}.png", frame + first_number), IMAGE_SIZE)
        });
    }
    assert_eq!(directory.load("zero").list_boxes(), [0, 1, 2].map(|frame| format!("img{frame} cart {frame} 1 30 30")));
    assert!(directory.load("one").get_error(Code::MissingImage).hint.contains("--set first_frame_number=1"));
    let options = DatasetOptions { first_frame_number: Some(1), ..DatasetOptions::default() };
    directory.load_with("one", &options).assert_counts(3, 3);
}

#[test]
fn a_label_studio_region_has_one_box_however_many_controls_and_annotators() {
    let fields = |key: &str, value: Value| json!({"x": 10, "y": 25, "width": 40, "height": 50, key: value});
    let results = [("choices", json!(["occluded"])), ("rotation", json!(0)), ("labels", json!(["cat"]))]
        .map(|(key, value)| json!({"id": "r", "value": fields(key, value)}));
    let full = json!([{"data": {"image": "a.png"}, "annotations": [{"result": results}]}]);
    let create_entry = |annotation_id: usize, class: &str| {
        json!({
            "id": 1, "image": "a.png", "annotation_id": annotation_id, "updated_at": format!("202{annotation_id}"),
            "box": [fields("original_width", json!(100))], "state": [fields("choices", json!(["occluded"]))],
            "label": [fields("labels", json!([class]))],
        })
    };
    for tasks in [full, json!([create_entry(2, "cat"), create_entry(1, "dog")])] {
        assert_eq!(create_dataset("tasks.json", tasks).load("data").list_boxes(), ["a cat 10 20 50 60"]);
    }
}

#[test]
fn a_polygon_at_the_image_edge_is_not_a_pose() {
    let polygon = create_dataset("a.txt", "0 0.6 0.7 0.7 0.5 0.9 0.5 1 0.6 1 1");
    assert_eq!(polygon.load("data").list_boxes(), ["a 0 60 40 100 80"]);
    let pose = create_dataset("a.txt", "0 0.3 0.5 0.4 0.5 0.2 0.4 1 0 0 0");
    assert_eq!(pose.load("data").list_boxes(), ["a 0 10 20 50 60"]);
}

#[test]
fn crowd_flags_and_names_with_spaces_are_read() {
    let objects = json!({"bbox": [[10, 20, 40, 40], [60, 5, 30, 25]], "category": ["cat", "cat"], "iscrowd": [0, 1]});
    let directory = create_dataset("metadata.jsonl", json!({"file_name": "a.png", "objects": objects}));
    assert_eq!(directory.load("data").list_boxes(), ["a cat 10 20 50 60", "a cat 60 5 90 30 ignored"]);
    let directory = create_dataset("a.txt", "10 20 50 20 50 60 10 60 small car 0");
    assert_eq!(directory.load("data").list_boxes(), ["a small car 10 20 50 60"]);
}

#[test]
fn keras_retinanet_and_roboflow_keep_their_class_order() {
    let directory = create_dataset("labels.csv", "a.png,10,20,50,60,ant\na.png,60,5,90,30,zebra\n");
    directory.write_file("data/classes.csv", "ant,1\nzebra,0\n");
    assert_eq!(directory.load("data").get_dataset().classes, ["zebra", "ant"]);

    let categories = [(0, "helmet", "none"), (1, "head", "helmet"), (2, "helmet", "helmet")];
    let labels = json!({
        "images": [{"id": 0, "file_name": "a.png"}],
        "categories": categories.map(|(id, name, parent)| json!({"id": id, "name": name, "supercategory": parent})),
        "annotations": [{"image_id": 0, "category_id": 2, "bbox": [10, 20, 30, 40]}],
    });
    let outcome = create_dataset("labels.json", labels).load("data");
    assert_eq!(outcome.get_dataset().classes, ["helmet (0)", "head", "helmet"]);
}

#[test]
fn a_cvat_project_numbers_the_frames_of_each_subset() {
    let directory = TestDirectory::new();
    let tracks = [("Train", 10), ("Validation", 30)].map(|(subset, left)| {
        directory.write_image(&format!("data/images/{subset}/frame_000000.png"), IMAGE_SIZE);
        format!(
            r#"<track label="cat" subset="{subset}"><box frame="0" xtl="{left}" ytl="20" xbr="50" ybr="60"/></track>"#
        )
    });
    directory.write_file(
        "data/annotations.xml",
        format!("<annotations><version>1.1</version>{}</annotations>", tracks.concat()),
    );
    let outcome = directory.load("data");
    outcome.assert_counts(2, 2);
    assert_eq!([Splits::TRAIN, Splits::VAL].map(|split| outcome.count_samples(split)), [1, 1]);
}
