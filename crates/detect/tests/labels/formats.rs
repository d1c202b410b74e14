//! The same labels in each format, with the variations that real files have.

use checkrail_findings::{Code, Level};
use serde_json::json;

use crate::support::{IMAGE_SIZE, TestDirectory, format_voc};
use crate::tfrecord_writer::encode_image_record;

const EXPECTED: [&str; 3] = ["a cat 10 20 50 60", "a sea lion 60 8 90 40", "b cat 0 0 25 80"];
const CSV: &str = "filename,width,height,class,xmin,ymin,xmax,ymax\na.png,100,80,cat,10,20,50,60\na.png,100,80,sea lion,60,8,90,40\nb.png,100,80,cat,0,0,25,80\n";
const KERAS_FRCNN: &str = "C:\\old\\a.png,10,20,50,60,cat\nC:\\old\\a.png,60.0,8,90,40,sea lion\nC:\\old\\b.png,0,0,25,80,cat\nC:\\old\\b.png,50,50,60,60,bg\n";
const YOLO: [(&str, &str); 2] =
    [("labels/a.txt", "1 0.3 0.5 0.4 0.5\n0 0.75 0.3 0.3 0.4\n"), ("labels/b.txt", "1 0 0 0.25 0 0.25 1 0.1 0.9\n")];

fn create_two_images() -> TestDirectory {
    let directory = TestDirectory::new();
    ["data/images/a.png", "data/images/b.png"].into_iter().for_each(|name| directory.write_image(name, IMAGE_SIZE));
    directory
}

/// Asserts that `files`, as `(name, text)`, give [`EXPECTED`] with each byte order mark, encoding and line ending.
#[track_caller]
fn assert_parses_in_all_encodings(files: &[(&str, &str)]) {
    let encoders: [fn(&str) -> Vec<u8>; 4] = [
        |text| text.into(),
        |text| format!("\u{feff}{}\r\n\r\n", text.replace('\n', "\r\n")).into(),
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        |text| text.trim_end().replace('\n', "\r").into(),
    ];
    for encode in encoders {
        let directory = create_two_images();
        files.iter().for_each(|(name, text)| directory.write_file(&format!("data/{name}"), encode(text)));
        assert_eq!(directory.load("data").list_boxes(), EXPECTED, "{files:?}");
    }
}

#[test]
fn parses_pascal_voc() {
    let a = format_voc(&[("cat", [10, 20, 50, 60]), ("sea lion", [60, 8, 90, 40])]);
    let b = format_voc(&[("cat", [0, 0, 25, 80])]);
    assert_parses_in_all_encodings(&[("Annotations/a.xml", &a), ("Annotations/b.xml", &b)]);
    let stale = a.replace("<size>", "<filename>b.png</filename><size>");
    let with_part = b.replace("</name>", "</name><part><name>head</name><bndbox><xmin>1</xmin></bndbox></part>");
    assert_parses_in_all_encodings(&[
        ("images/a.XML", &stale),
        ("images/b.xml", &format!("\n<?xml version=\"1.0\"?>{}", with_part.replace("xmin", "Xmin"))),
    ]);
}

#[test]
fn parses_coco() {
    let labels = json!({
        "images": [{"id": "first", "file_name": "a.png", "width": 100, "height": 80}, {"id": 2, "file_name": "elsewhere/b.png"}],
        "categories": [{"id": 1, "name": "cat"}, {"id": "2", "name": "sea lion"}],
        "annotations": [
            {"id": 1, "image_id": "first", "category_id": 1, "bbox": [10, 20, 40, 40], "segmentation": {"counts": "a1", "size": [80, 100]}},
            {"id": 2, "image_id": "first", "category_id": 2, "bbox": ["60", "8", "30.0", "32"], "iscrowd": false},
            {"id": 3, "image_id": "2", "category_id": 1.0, "segmentation": [[0, 0, 25, 0, 20, 80]]},
        ],
    });
    let mut detections = labels.clone();
    detections["annotations"] = json!([{"id": 1, "image_id": 2, "category_id": 1, "bbox": [3, 3, 9, 9], "score": 0.4}]);
    assert_parses_in_all_encodings(&[
        ("annotations/all.json", &format!("{labels:#}")),
        ("results.json", &detections.to_string()),
        ("package.json", "{\"name\": 1}"),
    ]);
}

#[test]
fn parses_yolo() {
    for names in [
        ("data.yaml", "nc: 2\nnames: ['sea lion', cat]\n"),
        ("data.yaml", "names:\n  0: sea lion\n  1: cat\n"),
        ("obj.names", "sea lion\ncat\n"),
        ("labels/classes.txt", "sea lion\ncat\n"),
    ] {
        assert_parses_in_all_encodings(&[names, YOLO[0], YOLO[1], ("README.txt", "Cats and sea lions.\n")]);
    }
    assert_parses_in_all_encodings(&[
        ("classes.txt", "sea lion\ncat\n"),
        ("labels/a.txt", "1\t0,3\t0,5\t0,4\t0,5\n\n0.0, 0.75, 0.3, 0.3, 0.4 \n"),
        YOLO[1],
    ]);
}

#[test]
fn parses_cvat() {
    let labels = r#"<annotations><version>1.1</version>
        <image name="a.png" width="100" height="80">
          <box label="cat" xtl="10" ytl="20" xbr="50" ybr="60"/><box label="sea lion" xtl="59" ytl="9" xbr="91" ybr="39" rotation="90"/>
        </image>
        <image name="b.png" width="100" height="80"><polygon label="cat" points="0,0;25,0;20,80"/><points label="cat" points="1,2"/></image>
        </annotations>"#;
    assert_parses_in_all_encodings(&[("annotations.xml", labels)]);
}

#[test]
fn parses_labelme_and_create_ml() {
    let shape =
        |label: &str, points: [[u32; 2]; 2]| json!({"label": label, "points": points, "shape_type": "rectangle"});
    let [a, b] = [
        vec![shape("cat", [[50, 60], [10, 20]]), shape("sea lion", [[60, 8], [90, 40]])],
        vec![shape("cat", [[0, 0], [25, 80]])],
    ];
    assert_parses_in_all_encodings(&[
        ("images/a.json", &json!({"shapes": a}).to_string()),
        ("images/b.json", &json!({"shapes": b}).to_string()),
    ]);
    let object = |label: &str, [x, y, width, height]: [f32; 4]| json!({"label": label, "coordinates": {"x": x, "y": y, "width": width, "height": height}});
    let a = json!({"image": "a.png", "annotations": [object("cat", [30.0, 40.0, 40.0, 40.0]), object("sea lion", [75.0, 24.0, 30.0, 32.0])]});
    assert_parses_in_all_encodings(&[(
        "labels.json",
        &json!([a, {"image": "b.png", "annotations": [object("cat", [12.5, 40.0, 25.0, 80.0])]}]).to_string(),
    )]);
}

#[test]
fn parses_csv_and_keras_frcnn() {
    let reordered = "Y2;X2;Y1;X1;Label;Image Name\n60;50,0;20;10;cat;a.png\n;;;;;\n40;90;8;60;\"sea lion\";A.PNG\n80;25;0;0;cat;b\n";
    let sized = "image_id,x,y,width,height,category\na,10,20,40,40,cat\na,60,8,30,32,sea lion\nb,0,0,25,80,cat\n";
    let packed =
        "image,bbox,label\na,\"[10, 20, 40, 40]\",cat\na,\"[60, 8, 30, 32]\",sea lion\nb,\"[0, 0, 25, 80]\",cat\n";
    for table in
        [CSV, &CSV.replace(',', "\t"), &format!("My labels,,\n\n{}", CSV.replace(',', ", ")), reordered, sized, packed]
    {
        assert_parses_in_all_encodings(&[("labels.csv", table)]);
    }
    assert_parses_in_all_encodings(&[("annotate.txt", KERAS_FRCNN)]);
    assert_parses_in_all_encodings(&[("annotate.txt", &KERAS_FRCNN.replace("old", "old, but good"))]);
}

#[test]
fn an_invalid_row_is_reported_with_its_line() {
    let directory = create_two_images();
    directory.write_file("data/labels.csv", format!("{CSV}\n\nb.png,100,80,cat,\"1,234\",0,25,80\n"));
    let values = ["labels.csv, line 7", "1.234", "1234"];
    directory.load("data").assert_counts(2, 3).assert_finding(Code::BadObject, Level::Skipped, &values);
}

#[test]
fn a_malformed_file_skips_its_image_or_fails_the_load() {
    let directory = TestDirectory::new();
    (0..6).for_each(|index| directory.write_voc_sample(&format!("data/cat{index}"), "cat"));
    directory.write_file("data/cat0.xml", "<annotation>\n<object></annotation>");
    directory.load("data").assert_counts(5, 5).assert_finding(Code::BadLabelFile, Level::Skipped, &["cat0.xml", "2:9"]);
    directory.write_file("data/cat0.xml", "<a>".repeat(200_000));
    directory.load("data").assert_counts(5, 5).assert_finding(Code::BadLabelFile, Level::Skipped, &["cat0.xml"]);
    directory.write_file("other/labels.json", "{\"images\": [{\"id\": 1,");
    let outcome = directory.load("other");
    outcome.assert_finding(Code::BadLabelFile, Level::Error, &["labels.json", "line 1"]).get_error(Code::BadLabelFile);
}

/// <https://github.com/tensorflow/models/issues/7305>
#[test]
fn tfrecord_classes_are_checked_against_the_label_map() {
    let directory = create_two_images();
    let image = std::fs::read(directory.get_path("data/images/a.png")).unwrap();
    let record = encode_image_record(&image, &[("racoon", 1), ("racoon", 1), ("", 2), ("emu", 2)]);
    directory.write_file("records/all.record", &record);
    directory.write_file(
        "records/map.pbtxt",
        "# pets\nitem {\n  id: 1\n  name: 'raccoon'\n}\nitem { name: \"/m/01\", id: 2, display_name: \"dog\" }",
    );
    assert_eq!(
        directory.load("records/all.record").list_boxes(),
        ["dog", "emu", "raccoon", "raccoon"].map(|class| format!("all {class} 10 20 50 60"))
    );
    directory
        .load("records")
        .assert_finding(Code::UnknownClass, Level::Repaired, &["2 objects", "`racoon`", "`raccoon`"])
        .assert_finding(Code::UnknownClass, Level::Note, &["`emu`"]);

    let mut corrupt = record.repeat(12);
    corrupt[record.len() + 100] ^= 1;
    directory.write_file("records/all.record", &corrupt[..corrupt.len() - 50]);
    directory
        .load("records")
        .assert_counts(10, 40)
        .assert_finding(Code::BadLabelFile, Level::Skipped, &["record 2:", "checksum"])
        .assert_finding(Code::BadLabelFile, Level::Skipped, &["record 12:", &(record.len() - 50).to_string()]);
}
