//! `audit`

use checkrail::Shapes;

use crate::support::{TINY_DETECTOR, TestDirectory, format_voc_xml};

#[test]
fn each_kind_of_label_error_is_ranked_first() {
    let test_dir = TestDirectory::new();
    Shapes { size: [64, 64], sides: 20..=26, objects: 1..=1, seed: 2 }
        .write(&test_dir.path("data"), "train", 150)
        .unwrap();
    test_dir.run(&format!("train data {TINY_DETECTOR} --steps 900 --val none --out run"));
    let boxes = test_dir.load_boxes("data");
    let mut expected = Vec::new();
    for (line, kind) in boxes.iter().zip(["missing-label", "wrong-class", "bad-box", "spurious-label"]) {
        let fields = Vec::from_iter(line.split(' '));
        let class = fields[1];
        let rect @ [x1, y1, x2, y2] = [2, 3, 4, 5].map(|index| fields[index].parse().unwrap());
        let far_x = if x1 > 19.0 { 0.0 } else { 46.0 };
        let objects = match kind {
            "missing-label" => vec![],
            "wrong-class" => vec![(if class == "disc" { "triangle" } else { "disc" }, rect)],
            "bad-box" => vec![(class, [x1, y1, x2, y1 + 0.45 * (y2 - y1)])],
            _ => vec![(class, rect), (class, [far_x, 20.0, far_x + 18.0, 38.0])],
        };
        test_dir.write(&format!("data/train/{}.xml", fields[0]), format_voc_xml([64, 64], &objects));
        expected.push(format!("{}.png {kind}", fields[0]));
    }
    let audit = test_dir.run("audit run --json --report audit.html").json();
    let issues = audit["issues"].as_array().unwrap().iter().take(expected.len());
    let mut actual = Vec::from_iter(issues.map(|issue| {
        format!("{} {}", issue["file"].as_str().unwrap().rsplit('/').next().unwrap(), issue["kind"].as_str().unwrap())
    }));
    actual.sort();
    assert_eq!(actual, expected, "{audit:#}");
    assert!(test_dir.read_text("audit.html").contains("0003.png"));
}
