//! Crowded images: no limit drops detections without a finding, and memory stays within the plan's estimate.

use image::GrayImage;

use crate::support::{CommandOutput, LabeledBox, TINY_DETECTOR, TestDirectory, format_voc_xml};

fn count_boxes(output: &CommandOutput) -> usize {
    output.json()["boxes"].as_array().unwrap().len()
}

/// Writes an image with a grid of `side_count` by `side_count` squares, `spacing` pixels apart, and its labels.
fn write_grid(test_dir: &TestDirectory, stem: &str, side_count: u32, spacing: u32, background: u8) {
    let is_inside = |coordinate: u32| (2..14).contains(&(coordinate % spacing));
    let side = side_count * spacing;
    let image =
        GrayImage::from_fn(side, side, |x, y| [if is_inside(x) && is_inside(y) { 255 } else { background }].into());
    image.save(test_dir.create_parent_directories(&format!("{stem}.png"))).unwrap();
    let corners = (0..side_count.pow(2))
        .map(|index| [index % side_count, index / side_count].map(|cell| (cell * spacing) as f32));
    let objects: Vec<LabeledBox> = corners.map(|[x, y]| ("square", [x + 2.0, y + 2.0, x + 14.0, y + 14.0])).collect();
    test_dir.write(&format!("{stem}.xml"), format_voc_xml([side; 2], &objects));
}

/// Trains on images with 4 squares, so that the detection limits stay at 100.
fn train_on_squares(flags: &str) -> TestDirectory {
    let test_dir = TestDirectory::new();
    (0..4).for_each(|index| write_grid(&test_dir, &format!("data/{index}"), 2, 32, 10 * index));
    test_dir.run(&format!(
        "train data {TINY_DETECTOR} --val none --steps 150 --lr 0.002 --set imgsz=100% {flags} --out run"
    ));
    write_grid(&test_dir, "large/grid", 20, 32, 15);
    test_dir
}

#[test]
fn a_tiled_model_reports_all_objects_of_a_large_image() {
    let test_dir = train_on_squares("--set tile=[64,64] --set tile_overlap=30");
    let output = test_dir.run("predict run large/grid.png --conf 0.6 --json");
    assert!((400..440).contains(&count_boxes(&output)), "{}", count_boxes(&output));
    let output = test_dir.run("predict run large/grid.png --conf 0.6 --max-det 150 --json");
    assert_eq!(count_boxes(output.assert_finding("detection-limit", &["grid.png"])), 150);
}

#[test]
fn a_limit_that_drops_detections_is_reported_and_max_det_raises_it() {
    for flags in ["--set proposals=3000", "--set proposals=100 --set detections=1000"] {
        let test_dir = train_on_squares(&format!("--set tile=none {flags}"));
        test_dir.run("predict run data/0.png --conf 0.6").assert_no_finding("detection-limit");
        let output = test_dir.run("predict run large/grid.png --conf 0.6 --json");
        assert!(count_boxes(output.assert_finding("detection-limit", &["--max-det"])) <= 100);
        let limited_ap = test_dir.run("eval run large --json").assert_finding("detection-limit", &[]).json()["ap50"]
            .as_f64()
            .unwrap();
        let limit = if flags.contains("detections") { 30_000 } else { 2000 };
        let output = test_dir.run(&format!("predict run large/grid.png --conf 0.6 --max-det {limit} --json"));
        assert!(count_boxes(output.assert_no_finding("detection-limit")) >= 390, "{}", output.stderr);
        let scores = test_dir.run(&format!("eval run large --max-det {limit} --json")).json();
        assert!(limited_ap < 0.3 && scores["ap50"].as_f64().unwrap() > 0.9);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn an_image_with_20_000_boxes_trains_and_validates_within_the_estimate() {
    let test_dir = TestDirectory::new();
    write_grid(&test_dir, "data/train/a", 142, 16, 0);
    write_grid(&test_dir, "data/val/b", 142, 16, 60);
    for thread_count in [1, 16] {
        let model =
            TINY_DETECTOR.replace("--imgsz 64", "").replace("--threads 1", &format!("--threads {thread_count}"));
        assert_within_estimate(
            &test_dir,
            &format!("data {model} --device cpu --steps 2"),
            &format!("run{thread_count}"),
        );
    }
}

#[cfg(target_os = "linux")]
fn assert_within_estimate(test_dir: &TestDirectory, flags: &str, run: &str) {
    let estimate = test_dir.check(flags).json()["plan"]["estimate"]["memory"].as_u64().unwrap();
    let mut child = test_dir.spawn(&format!("train {flags} --out {run}"));
    let mut peak_bytes = 0;
    while child.try_wait().unwrap().is_none() {
        let status = std::fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap_or_default();
        let kibibytes =
            status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse::<u64>().ok());
        peak_bytes = peak_bytes.max(1024 * kibibytes.unwrap_or(0));
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    assert!(child.wait().unwrap().success());
    assert!(test_dir.read_metrics(run).iter().any(|line| line["val"]["images"] == 1));
    assert!((estimate / 3..=estimate).contains(&peak_bytes), "peak {peak_bytes}, estimate {estimate}");
}
