//! Class indices follow the order that the data declares, and conflicting declarations produce a finding.

use serde_json::{Value, json};

use crate::support::{TINY_DETECTOR, TestDirectory};

const YOLO_DIRECTORIES: [&str; 2] = ["data/images", "data/labels"];

fn write_coco(test_dir: &TestDirectory, split: &str, categories: &[(i64, &str)]) {
    test_dir.write_image(&format!("data/{split}/{split}.png"), [100, 80]);
    let annotations =
        categories.iter().skip(1).map(|(id, _)| json!({"image_id": 1, "category_id": id, "bbox": [id, 5, 30, 30]}));
    let labels = json!({
        "images": [{"id": 1, "file_name": format!("{split}.png")}],
        "annotations": Vec::from_iter(annotations),
        "categories": Value::from_iter(categories.iter().map(|(id, name)| json!({"id": id, "name": name}))),
    });
    test_dir.write(&format!("data/{split}/coco.json"), labels.to_string());
}

#[test]
fn the_declared_class_order_reaches_the_checkpoint_and_outputs_even_for_empty_classes() {
    let test_dir = TestDirectory::new();
    test_dir.write_yolo(YOLO_DIRECTORIES, "a", 4, 1);
    test_dir.write("data/labels/a0.txt", "3 0.3 0.5 0.4 0.5\n2 0.7 0.5 0.2 0.2\n");
    test_dir.write("data/data.yaml", "train: images\nval: images\nnames: {0: person, 1: bicycle, 2: helmet, 3: car}");
    let expected = json!(["person", "bicycle", "helmet", "car"]);
    assert_eq!(test_dir.check("data").json()["classes"], expected);
    test_dir.run(&format!("train data {TINY_DETECTOR} --steps 1 --out run"));
    assert_eq!(test_dir.run("inspect run --json").json()["classes"], expected);
    let prediction = test_dir.run("predict run data/images/a0.png --conf 0 --json --yolo out").json();
    assert_eq!(test_dir.read("out/classes.txt"), b"person\nbicycle\nhelmet\ncar\n");
    let rows = test_dir.read_text("out/a0.txt");
    let names = rows.lines().map(|row| expected[row[..1].parse::<usize>().unwrap()].clone());
    let labels = prediction["boxes"].as_array().unwrap().iter().map(|detection| detection["label"].clone());
    assert!(!rows.is_empty() && names.eq(labels));
    test_dir.run("export run --out model.onnx");
    assert!(String::from_utf8_lossy(&test_dir.read("model.onnx")).contains(&expected.to_string()));
}

#[test]
fn unnamed_classes_keep_their_indices() {
    let test_dir = TestDirectory::new();
    test_dir.write_yolo(YOLO_DIRECTORIES, "a", 12, 12);
    test_dir.write("data/labels/a5.txt", "");
    assert_eq!(test_dir.check("data").json()["classes"], Value::from_iter((0..12).map(|index| index.to_string())));
}

#[test]
fn conflicting_class_lists_are_an_error_for_every_data_path() {
    let test_dir = TestDirectory::new();
    test_dir.write_yolo(YOLO_DIRECTORIES, "a", 3, 3);
    test_dir.write("data/data.yaml", "train: images\nval: images\nnames: [red, green, blue]");
    for (name, text) in
        [("labels/classes.txt", "blue\ngreen\nred"), ("notes.json", r#"{"categories": [{"id": 0, "name": "blue"}]}"#)]
    {
        test_dir.write(&format!("data/{name}"), text);
        for data in ["data", "data/data.yaml", "data/labels"] {
            test_dir
                .check_expecting_error(data)
                .assert_error("class-list", &["red, green, blue", name, "class_names="]);
        }
        assert_eq!(
            test_dir.check("data --set class_names=data/data.yaml").json()["classes"],
            json!(["red", "green", "blue"])
        );
        test_dir.remove(&format!("data/{name}"));
    }
    test_dir.write("data/classes.txt", "Red\r\ngreen\r\n");
    test_dir.check("data").assert_counts(3, 3);
}

#[test]
fn one_based_class_indices_are_an_error_whose_hint_fixes_them() {
    let test_dir = TestDirectory::new();
    test_dir.write_yolo(YOLO_DIRECTORIES, "a", 3, 3);
    test_dir.write("data/labels/a0.txt", "3 0.3 0.5 0.4 0.5\n");
    test_dir.write("data/classes.txt", "ant\nbee\ncat\n");
    test_dir.check_expecting_error("data").assert_error("class-list", &["--set first_class_index=1"]);
    let output = test_dir.check("data --set first_class_index=1");
    assert_eq!(output.assert_counts(3, 3).json()["classes"], json!(["ant", "bee", "cat"]));
}

#[test]
fn category_ids_give_the_class_order_and_each_id_has_one_name() {
    let test_dir = TestDirectory::new();
    write_coco(&test_dir, "train", &[(0, "unused"), (7, "dog"), (2, "zebra")]);
    write_coco(&test_dir, "val", &[(0, "unused"), (7, "zebra"), (2, "dog")]);
    let output = test_dir.check("data");
    assert_eq!(output.assert_repaired("class-list", &["by name"]).json()["classes"], json!(["unused", "zebra", "dog"]));
    write_coco(&test_dir, "val", &[(0, "unused"), (7, "hound")]);
    test_dir.check_expecting_error("data").assert_error("class-list", &["`hound`", "`dog`"]);
    write_coco(&test_dir, "val", &[(7, "zebra"), (7, "dog")]);
    test_dir.check_expecting_error("data").assert_error("bad-label-file", &["`7`", "`zebra`", "`dog`"]);
}

#[test]
fn fine_tuning_appends_new_classes_unless_the_data_declares_an_order() {
    let test_dir = TestDirectory::new();
    test_dir.write_yolo(YOLO_DIRECTORIES, "a", 2, 2);
    test_dir.write("data/classes.txt", "zebra\ntraffic light\n");
    test_dir.run(&format!("train data {TINY_DETECTOR} --steps 0 --out base"));
    test_dir.write_voc_sample(
        "more/a",
        [100, 80],
        &[("ant", [1.0, 1.0, 30.0, 30.0]), ("Traffic_Light", [40.0, 1.0, 70.0, 30.0])],
    );
    test_dir.run("train more --weights base --imgsz 64 --steps 1 --out tuned");
    test_dir.run("train --resume tuned --steps 2");
    assert_eq!(test_dir.run("inspect tuned --json").json()["classes"], json!(["zebra", "traffic light", "ant"]));
    test_dir.write("more/classes.txt", "ant\ntraffic light\n");
    assert_eq!(test_dir.check("more --weights base").json()["classes"], json!(["ant", "traffic light"]));
}

#[test]
fn class_names_are_compared_in_nfc_and_contain_no_newline() {
    let test_dir = TestDirectory::new();
    test_dir.write_image("data/cafe\u{301}.png", [100, 80]);
    let rows = ["caf\u{e9}", "cafe\u{301}", "\"sea\nlion\""].map(|class| format!("caf\u{e9}.png,{class},1,1,30,30\n"));
    test_dir.write(
        "data/boxes.csv",
        format!("filename,class,xmin,ymin,xmax,ymax\n{}", rows.concat().replace("\"sea\nlion\",1", "\"sea\nlion\",2")),
    );
    assert_eq!(test_dir.check("data").assert_counts(1, 3).json()["classes"], json!(["caf\u{e9}", "sea lion"]));
}

#[test]
fn an_invalid_encoding_is_an_error_that_names_the_file_and_the_setting() {
    let test_dir = TestDirectory::new();
    test_dir.write_yolo(YOLO_DIRECTORIES, "a", 2, 2);
    test_dir.write("data/notes.txt", b"caf\xe9 photos");
    test_dir.write("data/classes.txt", b"\xc8\xcb\n\xb3\xb5\n");
    test_dir.check_expecting_error("data").assert_error("bad-encoding", &["classes.txt, line 1", "--set encoding="]);
    assert_eq!(test_dir.check("data --set encoding=gbk").json()["classes"], json!(["人", "车"]));
    test_dir.write("data/classes.txt", "cat\ndog\n");
    test_dir.check("data").assert_finding("unused-file", &["notes.txt"]);

    test_dir.write_voc_sample("voc/a", [100, 80], &[("cat", [1.0, 1.0, 30.0, 30.0])]);
    test_dir.write_image("voc/b.png", [100, 80]);
    test_dir.write("voc/b.xml", b"<annotation><folder>\xc8\xcb</folder></annotation>");
    test_dir.check_expecting_error("voc").assert_error("bad-encoding", &["b.xml"]);
    test_dir.check("voc --set encoding=gbk").assert_counts(2, 1);
}
