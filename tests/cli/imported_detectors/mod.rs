//! DETR, RF-DETR and DINOv2 files of other trainers, as a model and as initial weights.

pub mod files;

use files::{
    CLASSES, HIDDEN_DIM, add_prefix, convert_to_dinov2, create_package_settings, create_rf_detr, write_data,
    write_detr, write_detr_config, write_pth,
};
use serde_json::{Value, json};

use crate::support::{StoredTensor, TestDirectory};

const CONVERSION_FLAGS: &str = "--val none --threads 1 --steps 0";

/// Returns the label, the score and the box of every detection of `model` except those of `ignored_class`.
fn predict_all(test_dir: &TestDirectory, model: &str, ignored_class: &str) -> Vec<(Value, f64, Value)> {
    let command = format!("predict {model} source/a.png --conf 0 --max-det 100 --precision f32 --threads 1 --json");
    let record = test_dir.run(&command).json();
    let detections = record["boxes"].as_array().unwrap().iter().filter(|found| found["label"] != ignored_class);
    detections.map(|found| (found["label"].clone(), found["score"].as_f64().unwrap(), found["box"].clone())).collect()
}

/// Asserts that `model` has the detections of the run `template`, without those of `unused_class`.
#[track_caller]
fn assert_predicts_like_template(test_dir: &TestDirectory, model: &str, unused_class: &str) {
    let expected = predict_all(test_dir, "template", unused_class);
    let actual = predict_all(test_dir, model, "");
    assert!(!expected.is_empty() && actual.len() == expected.len(), "{actual:?} != {expected:?}");
    for (label, score, rect) in &expected {
        let is_match =
            |found: &(Value, f64, Value)| (&found.0, &found.2) == (label, rect) && (found.1 - score).abs() < 1e-6;
        assert!(actual.iter().any(is_match), "{model} lacks {label} {score} {rect}: {actual:?}");
    }
}

fn get_rows(tensor: &StoredTensor) -> Vec<&[f32]> {
    tensor.values.chunks(tensor.values.len() / tensor.shape[0]).collect()
}

fn sum_scores(test_dir: &TestDirectory, model: &str) -> f64 {
    predict_all(test_dir, model, "").iter().map(|(_, score, _)| score).sum()
}

#[test]
fn a_transformers_detr_predicts_without_its_placeholder_classes() {
    let test_dir = TestDirectory::new();
    write_detr(&test_dir, "detr");
    let detections = predict_all(&test_dir, "detr", "");
    assert!(!detections.is_empty() && detections.iter().all(|(label, ..)| label == "airplane" || label == "couch"));
    assert_eq!(test_dir.run("inspect detr --json").json()["classes"], json!(["airplane", "couch"]));
    test_dir.run("export detr/model.safetensors --out detr.onnx");

    write_data(&test_dir, "voc", &["sofa", "aeroplane", "emu"]);
    test_dir
        .run("eval detr voc --threads 1")
        .assert_note("transfer", &["2 of the model's 2 classes", "sofa (couch), aeroplane (airplane)"])
        .assert_note("unknown-class", &["not emu"])
        .assert_no_finding("training-samples");

    // A query reports its best class, which in the template is never `couch`.
    write_detr_config(&test_dir, "detr", ["airplane", "cat", "N/A"]);
    assert_predicts_like_template(&test_dir, "detr", "");
}

#[test]
fn detr_class_rows_move_by_name() {
    let test_dir = TestDirectory::new();
    write_detr(&test_dir, "detr");
    write_data(&test_dir, "data", &["emu", "sofa"]);
    let template = test_dir.read_state_dict("template");
    for weights in ["detr", "template"] {
        test_dir
            .run(&format!("train data --weights {weights} {CONVERSION_FLAGS} --out from-{weights}"))
            .assert_output_contains(&["model   detr-r50", "imgsz 64..96"])
            .assert_note("transfer", &["kept: sofa (couch);", "objectness: emu"]);
        let tensors = test_dir.read_state_dict(&format!("from-{weights}"));
        assert!(tensors.keys().eq(template.keys()));
        for (name, tensor) in &tensors {
            if !name.starts_with("class_embed") {
                assert!(tensor.values == template[name].values, "{name}");
                continue;
            }
            let [rows, stored_rows] = [tensor, &template[name]].map(get_rows);
            assert!(rows[0] == stored_rows[0] && rows[2] == stored_rows[3], "{name}");
        }
    }
    test_dir
        .check("data --weights detr --model frcnn-r18-fpn --backbone mini --imgsz 64 --threads 1")
        .assert_note("transfer", &["a DETR, of which only the backbone fits"]);
}

#[test]
fn new_classes_share_the_objectness_and_the_background_absorbs_dropped_classes() {
    let test_dir = TestDirectory::new();
    write_detr(&test_dir, "detr");
    let class_scores = CLASSES.map(|class| {
        write_detr_config(&test_dir, "detr", CLASSES.map(|name| if name == class { name } else { "N/A" }));
        sum_scores(&test_dir, "detr")
    });
    // A query reports only one of the two new classes.
    let cases: [(&[&str], f64); 2] =
        [(&["emu", "yak"], class_scores.iter().sum::<f64>() / 2.0), (&["couch"], class_scores[2])];
    for (classes, expected) in cases {
        write_data(&test_dir, classes[0], classes);
        test_dir.write(&format!("{}/a.png", classes[0]), test_dir.read("source/a.png"));
        test_dir.run(&format!("train {0} --weights template {CONVERSION_FLAGS} --out run-{0}", classes[0]));
        let actual = sum_scores(&test_dir, &format!("run-{}", classes[0]));
        assert!(
            (actual / expected - 1.0).abs() < 0.02,
            "the scores of {classes:?} sum to {actual}, expected {expected}"
        );
    }
}

#[test]
fn a_malformed_or_unsupported_config_is_an_error_that_names_the_key() {
    let test_dir = TestDirectory::new();
    write_detr(&test_dir, "detr");
    let cases = [
        ("config.json", "{\"id2label\": ", "bad-weights", "line 1"),
        ("config.json", "[]", "bad-weights", "expected a map"),
        ("config.json", r#"{"id2label": {"first": "cat"}}"#, "bad-weights", "id2label"),
        ("config.json", r#"{"id2label": {"0": "cat"}}"#, "bad-weights", "3 outputs"),
        ("config.json", r#"{"decoder_attention_heads": "two"}"#, "bad-weights", "decoder_attention_heads"),
        ("config.json", r#"{"dilation": true}"#, "weights-mismatch", "`dilation`=false, got true"),
        ("config.json", r#"{"model_type": "yolos"}"#, "weights-mismatch", "yolos"),
        ("preprocessor_config.json", r#"{"size": {"height": 0, "width": 9}}"#, "bad-weights", "size"),
        ("preprocessor_config.json", r#"{"image_std": [0, 0, 0]}"#, "bad-weights", "deviation"),
    ];
    for (file_name, content, code, fact) in cases {
        let path = format!("detr/{file_name}");
        let original = test_dir.read(&path);
        test_dir.write(&path, content);
        test_dir.run_with_status(1, "predict detr source/a.png").assert_error(code, &[&path, fact]);
        test_dir.write(&path, original);
    }
    test_dir.write("detr/config.json", r#"{"decoder_attention_heads": 0}"#);
    test_dir.run_with_status(1, "predict detr source/a.png").assert_error("bad-weights", &["attention_heads", "0"]);
    test_dir.remove("detr/config.json");
    test_dir
        .run("predict detr source/a.png --threads 1")
        .assert_note("transfer", &["no config.json"])
        .assert_note("transfer", &["does not name its classes"]);
}

#[test]
fn rf_detr_loads_from_transformers_and_from_each_checkpoint_of_the_package() {
    let test_dir = TestDirectory::new();
    let tensors = create_rf_detr(&test_dir);
    test_dir.write_tensors("hub/model.safetensors", &tensors);
    let config = json!({
        "decoder_self_attention_heads": 2,
        "decoder_cross_attention_heads": 4,
        "backbone_config": {"out_indices": [2, 4], "num_windows": 2},
        "id2label": {"0": "N/A", "1": "cat", "2": "couch"},
    });
    test_dir.write("hub/config.json", config.to_string());
    assert_predicts_like_template(&test_dir, "hub", "airplane");

    let settings = create_package_settings();
    let zeros = tensors.iter().map(|(key, tensor)| (key.clone(), StoredTensor::full(&tensor.shape, 0.0))).collect();
    for (name, prefix, average_prefix) in [
        ("output/checkpoint_best_total.pth", "model.", "ema_model."),
        ("last.ckpt", "state_dict.model._orig_mod.", "callbacks.EMA.average_model_state_dict.module.model."),
    ] {
        let entries = add_prefix(prefix, &tensors).into_iter().chain(add_prefix(average_prefix, &zeros)).collect();
        write_pth(&test_dir, name, &settings, &entries);
    }
    assert_predicts_like_template(&test_dir, "output", "couch");
    assert_predicts_like_template(&test_dir, "last.ckpt", "couch");
    test_dir
        .check("source --weights last.ckpt --threads 1")
        .assert_note("transfer", &["kept: airplane, cat;", "objectness: couch"])
        .assert_note("transfer", &["no part in detection: mask_token"])
        .assert_note("transfer", &["not loaded: callbacks"]);
}

#[test]
fn an_rf_detr_with_91_outputs_is_indexed_by_coco_category_id() {
    let test_dir = TestDirectory::new();
    let mut tensors = create_rf_detr(&test_dir);
    for (_, tensor) in tensors.iter_mut().filter(|(key, _)| key.contains("class_embed")) {
        let row_length = tensor.values.len() / tensor.shape[0];
        tensor.shape[0] = 91;
        tensor.values = (0..91 * row_length).map(|index| (index / row_length) as f32).collect();
    }
    write_pth(&test_dir, "coco.pth", &json!({"model_config": create_package_settings()["model_config"]}), &tensors);
    let classes = test_dir.run("inspect coco.pth --json").json()["classes"].clone();
    assert_eq!(
        (classes.as_array().unwrap().len(), &classes[0], &classes[79]),
        (80, &json!("person"), &json!("toothbrush"))
    );
    write_data(&test_dir, "data", &["dog", "toothbrush"]);
    test_dir
        .run(&format!("train data --weights coco.pth {CONVERSION_FLAGS} --out run"))
        .assert_note("transfer", &["COCO's"]);
    let converted = test_dir.read_state_dict("run");
    for layer in ["class_embed", "enc_out_class_embed.0", "enc_out_class_embed.2"] {
        assert_eq!(converted[&format!("{layer}.bias")].values, [18.0, 90.0], "{layer}");
    }
}

#[test]
fn query_rows_follow_their_groups_and_new_rows_are_perturbed_copies() {
    let test_dir = TestDirectory::new();
    let tensors = create_rf_detr(&test_dir);
    write_pth(&test_dir, "model.pth", &create_package_settings(), &tensors);
    let stored_rows = get_rows(&tensors["query_feat.weight"]);
    // The first layout has the file's number of rows.
    for (weights, group_count, query_count) in [("model.pth", 2, 9), ("template", 4, 4)] {
        let flags = format!("--set query_groups={group_count} --set queries={query_count} --out run{group_count}");
        test_dir
            .run(&format!("train source --weights {weights} {CONVERSION_FLAGS} {flags}"))
            .assert_note("transfer", &["the file 3 groups of 6 queries", "perturbed copies"]);
        let converted = test_dir.read_state_dict(&format!("run{group_count}"));
        for (index, row) in converted["query_feat.weight"].values.chunks(HIDDEN_DIM).enumerate() {
            let [group, query] = [index / query_count, index % query_count];
            let stored_row = stored_rows[group % 3 * 6 + query % 6];
            let squared_distance: f32 = row.iter().zip(stored_row).map(|(new, old)| (new - old).powi(2)).sum();
            let squared_norm: f32 = stored_row.iter().map(|value| value * value).sum();
            assert_eq!(squared_distance == 0.0, group < 3 && query < 6, "row {index}");
            assert!(squared_distance < 0.2 * squared_norm, "row {index}");
        }
        let stored_group = (group_count - 1) % 3;
        let last_layer = &converted[&format!("enc_output.{}.weight", group_count - 1)];
        assert!(last_layer.values == tensors[&format!("transformer.enc_output.{stored_group}.weight")].values);
    }
}

#[test]
fn rf_detr_variants_that_checkrail_lacks_are_errors() {
    let test_dir = TestDirectory::new();
    let tensors = create_rf_detr(&test_dir);
    let patch_kernel = "backbone.0.encoder.encoder.embeddings.patch_embeddings.projection.weight";
    let cases: [(&str, &[usize], &str); 4] = [
        ("segmentation_bias", &[1], "a segmentation head"),
        ("keypoint_embed.layers.0.bias", &[8], "a keypoint head"),
        (patch_kernel, &[768, 3, 2, 2], "DINOv2-small"),
        ("transformer.decoder.extra.weight", &[1], "extra.weight would be unused"),
    ];
    for (key, shape, fact) in cases {
        let mut variant = tensors.clone();
        variant.insert(key.into(), StoredTensor::full(shape, 0.0));
        write_pth(&test_dir, "variant.pth", &create_package_settings(), &variant);
        test_dir.run_with_status(1, "predict variant.pth source/a.png").assert_error("weights-mismatch", &[fact]);
    }
    write_pth(&test_dir, "variant.pth", &json!({"model_config": {"bbox_reparam": false}}), &tensors);
    test_dir.check_expecting_error("source --weights variant.pth").assert_error("weights-mismatch", &["bbox_reparam"]);
}

#[test]
fn dinov2_is_resampled_to_the_patch_size_and_the_position_grid() {
    let test_dir = TestDirectory::new();
    create_rf_detr(&test_dir);
    let template = test_dir.read_state_dict("template");
    let mut tensors = convert_to_dinov2(&template);
    tensors.insert("embeddings.patch_embeddings.projection.weight".into(), StoredTensor::full(&[32, 3, 14, 14], 0.5));
    let mut positions = StoredTensor::full(&[1, 1 + 7 * 7, 32], 2.0);
    positions.values[..32].fill(-1.0);
    tensors.insert("embeddings.position_embeddings".into(), positions);
    test_dir.write_tensors("dinov2/model.safetensors", &tensors);
    let flags = "--model rf-detr-nano --backbone vit-mini --imgsz 64x64 --set position_grid=4 --set query_groups=1";
    test_dir
        .run(&format!("train source --weights dinov2 {flags} {CONVERSION_FLAGS} --set ffn_dim=8 --out run"))
        .assert_note("transfer", &["loaded the backbone"])
        .assert_note("transfer", &["from 14x14 pixels to 16x16"])
        .assert_note("transfer", &["7x7 to 4x4"])
        .assert_note("transfer", &["mask_token"]);
    let converted = test_dir.read_state_dict("run");
    for name in ["cls_token", "blocks.3.attn.qkv.weight", "blocks.0.attn.qkv.bias", "blocks.1.attn.proj.weight"] {
        let name = format!("backbone.body.{name}");
        assert!(converted[&name].values == template[&name].values, "{name}");
    }
    // Resizing keeps a constant patch, so the response to one, which is the sum of a kernel, is unchanged.
    let kernel_sum: f32 = converted["backbone.body.patch_embed.proj.weight"].values[..16 * 16].iter().sum();
    assert!((kernel_sum - 0.5 * 14.0 * 14.0).abs() < 1e-3, "{kernel_sum}");
    let (class_position, grid) = converted["backbone.body.pos_embed"].values.split_at(32);
    assert!(class_position == [-1.0; 32] && grid.iter().all(|value| (value - 2.0).abs() < 1e-5));
}
