//! Instance segmentation. tests/reference/test_instance_masks.py compares its numbers with those of other programs.

use checkrail_engine::derive_rng;
use rand::RngExt;

use crate::support::{TINY_DETECTOR, TestDirectory, create_noise_image};

const TINY_TRANSFORMER: &str = "--weights none --imgsz 48x48 --threads 1 --set hidden_dim=32 --set ffn_dim=32 --set queries=8 --set decoder_layers=2";

/// Writes `image_count` images of `size` to `data`, with YOLO polygons. Each has a bright triangle of 14 to 24 pixels
/// in each of its `cell_counts` grid cells.
fn write_triangles(test_dir: &TestDirectory, image_count: usize, size: [u32; 2], cell_counts: [u32; 2]) {
    for index in 0..image_count {
        let mut rng = derive_rng(0, "triangles", [index as u64]);
        let mut image = create_noise_image(&index.to_string(), size);
        image.iter_mut().for_each(|value| *value /= 4);
        let mut labels = String::new();
        for cell in 0..cell_counts[0] * cell_counts[1] {
            let side = rng.random_range(14..=24);
            let position = [cell % cell_counts[0], cell / cell_counts[0]];
            let [left, top] = [0, 1].map(|axis| {
                let cell_side = size[axis] / cell_counts[axis];
                position[axis] * cell_side + rng.random_range(0..=cell_side - side)
            });
            for (x, y) in (0..side).flat_map(|y| (0..y).map(move |x| (x, y))) {
                image.put_pixel(left + x, top + y, image::Rgb([250; 3]));
            }
            let vertices = [[left, top], [left + side, top + side], [left, top + side]];
            let numbers = vertices.map(|[x, y]| format!("{} {}", x as f32 / size[0] as f32, y as f32 / size[1] as f32));
            labels += &format!("0 {}\n", numbers.join(" "));
        }
        image.save(test_dir.create_parent_directories(&format!("data/{index}.png"))).unwrap();
        test_dir.write(&format!("data/{index}.txt"), labels);
    }
    test_dir.write("data/classes.txt", "triangle\n");
}

#[test]
fn masks_are_learned_by_default_and_reach_every_output() {
    let test_dir = TestDirectory::new();
    write_triangles(&test_dir, 14, [64, 64], [2, 1]);
    let flags = "--lr 0.003 --set rotate=20 --set mosaic=0.2 --set turn=0.3";
    test_dir
        .run(&format!("train data {TINY_DETECTOR} {flags} --steps 250 --out run"))
        .assert_output_contains(&["instance masks", "mask AP"]);
    let scores = test_dir.run("eval run data --split all --json").json();
    assert!(scores["mask_ap50"].as_f64().unwrap() > 0.7, "{scores}");
    assert_eq!(scores["per_class"]["triangle"]["mask_ap"], scores["mask_ap"]);
    assert!(test_dir.read_text("run/report.html").contains("mask AP"));

    let prediction =
        test_dir.run("predict run data/0.png --json --yolo labels --coco results.json --draw drawn").json();
    let detection = &prediction["boxes"][0];
    assert_eq!(detection["segmentation"], test_dir.read_json("results.json")[0]["segmentation"]);
    let vertex_count = detection["polygon"].as_array().unwrap().len();
    assert!(vertex_count >= 3);
    assert_eq!(test_dir.read_text("labels/0.txt").lines().next().unwrap().split(' ').count(), 1 + 2 * vertex_count);
}

#[test]
fn every_mask_head_trains_on_empty_batches_and_single_pixels_and_resumes_exactly() {
    let test_dir = TestDirectory::new();
    write_triangles(&test_dir, 1, [64, 64], [2, 1]);
    for (name, labels) in
        [("empty", ""), ("pixel", "0 0.5 0.5 0.52 0.5 0.52 0.52 0.5 0.52"), ("box", "0 0.5 0.5 0.3 0.3")]
    {
        test_dir.write_image(&format!("data/{name}.png"), [50, 50]);
        test_dir.write(&format!("data/{name}.txt"), labels);
    }
    let small = "--backbone mini --weights none --imgsz 64 --threads 1 --set pyramid_width=16";
    for (index, flags) in [
        format!("--model frcnn-r18-fpn {small} --set head_width=16 --set regions=16 --set mask_channels=8"),
        format!("--model lite {small}"),
        format!("--model detr-r50 --backbone mini {TINY_TRANSFORMER} --set encoder_layers=1"),
        format!("--model rf-detr-seg-nano --backbone vit-mini {TINY_TRANSFORMER} --set query_groups=2"),
    ]
    .iter()
    .enumerate()
    {
        let train = format!("train data {flags} --batch 1 --val none --set schedule=steps");
        test_dir.run(&format!("{train} --steps 4 --out run{index}"));
        let steps = test_dir.assert_trained(&format!("run{index}"), 4);
        let has_mask_loss = |step: &&serde_json::Value| step["losses"]["mask"].as_f64().unwrap() > 0.0;
        assert!((1..=2).contains(&steps.iter().filter(has_mask_loss).count()), "{flags}: {steps:?}");
        test_dir.run(&format!("{train} --steps 2 --out resumed{index}"));
        test_dir.run(&format!("train --resume resumed{index} --steps 4"));
        assert_eq!(test_dir.read_steps(&format!("resumed{index}"))[3]["loss"], steps[3]["loss"], "{flags}");
        let prediction = test_dir.run(&format!("predict run{index} data/0.png --conf 0 --json")).json();
        assert_eq!(prediction["boxes"][0]["segmentation"]["size"], serde_json::json!([64, 64]), "{flags}");
        test_dir.run(&format!("export run{index} --out {index}.onnx"));
    }
}

#[test]
fn the_default_follows_the_labels_and_the_model() {
    let test_dir = TestDirectory::new();
    write_triangles(&test_dir, 3, [64, 64], [2, 1]);
    let trains_masks = |flags: &str| {
        test_dir.check(&format!("data --weights none {flags}")).json()["plan"]["settings"]["instance_masks"] == true
    };
    assert!(
        trains_masks("") && !trains_masks("--set instance_masks=false") && !trains_masks("--model ssd-mobilenet-v1")
    );
    test_dir
        .check_expecting_error("data --model ssd-mobilenet-v1 --set instance_masks=true")
        .assert_error("bad-setting", &["instance_masks"]);
    test_dir.write("data/0.txt", "0 0.5 0.5 0.3 0.3\n".repeat(5));
    assert!(!trains_masks("") && trains_masks("--set instance_masks=true"));
    (0..3).for_each(|index| test_dir.write(&format!("data/{index}.txt"), "0 0.1 0.1 0.5 0.1 0.5 0.5 0.1 0.5"));
    assert!(!trains_masks(""));
    (0..3).for_each(|index| test_dir.write(&format!("data/{index}.txt"), "0 0.5 0.5 0.3 0.3"));
    test_dir
        .check_expecting_error("data --set instance_masks=true")
        .assert_error("instance-masks", &["no training object"]);
}
