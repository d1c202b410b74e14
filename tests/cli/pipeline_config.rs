//! The Object Detection API's `pipeline.config`.

use serde_json::{Value, json};

use crate::support::{TestDirectory, encode_image_record};

const KEEP_ASPECT: &str = "keep_aspect_ratio_resizer { min_dimension: 600 max_dimension: 1024 }";
const MINI_BACKBONE: &str = "--backbone mini --weights none --threads 1";
const READERS: &str = "train_input_reader { tf_record_input_reader { input_path: 'D:\\work\\train.record-?????-of-00002' } label_map_path: 'map.pbtxt' }";

fn format_faster_rcnn_config(resizer: &str, train_fields: &str) -> String {
    format!(
        "model {{ faster_rcnn {{ num_classes: 1\nimage_resizer {{ {resizer} }}\nfeature_extractor {{ type: 'faster_rcnn_resnet50' }}
        first_stage_anchor_generator {{ grid_anchor_generator {{ scales: [0.25, 0.5, 1, 2] aspect_ratios: [0.5, 1, 2] }} }} }} }}
        train_config {{ batch_size: 1 {train_fields} }}\n{READERS}"
    )
}

/// Returns a directory with two TFRecord shards in `job`, each with one image of `size`.
fn create_tfrecord_shards(size: [u32; 2]) -> TestDirectory {
    let test_dir = TestDirectory::new();
    for shard in 0..2 {
        test_dir.write_image(&format!("{shard}.png"), size);
        test_dir.write(
            &format!("job/train.record-0000{shard}-of-00002"),
            encode_image_record(&test_dir.read(&format!("{shard}.png")), &[("", 1)]),
        );
    }
    test_dir.write("job/map.pbtxt", "item { id: 1 name: 'flaw' }");
    test_dir
}

/// The Object Detection API fails with `Reduction axis 1 is empty in shape [1,0]` where no anchor is inside the image.
#[test]
fn check_counts_the_anchors_inside_the_image() {
    let format_fixed = |width: u32, height: u32| format!("fixed_shape_resizer {{ height: {height} width: {width} }}");
    let identity = "identity_resizer {}";
    let full_size = "keep_aspect_ratio_resizer { min_dimension: 250 max_dimension: 5000 }";
    let cases = [
        ([5000, 250], KEEP_ASPECT, "1024x51", "64x4", "0 of 3,072"),
        ([500, 250], KEEP_ASPECT, "1024x512", "64x32", "11,597 of 24,576"),
        ([5000, 250], &format_fixed(5000, 250), "5000x250", "313x16", "18,637 of 60,096"),
        ([5000, 250], full_size, "5000x250", "313x16", "18,637 of 60,096"),
        ([64, 64], KEEP_ASPECT, "600x600", "38x38", "7,260 of 17,328"),
        ([50, 50], KEEP_ASPECT, "600x600", "38x38", "7,260 of 17,328"),
        ([70, 50], KEEP_ASPECT, "840x600", "53x38", "11,235 of 24,168"),
        ([64, 64], identity, "64x64", "4x4", "1 of 192"),
        ([70, 70], identity, "70x70", "5x5", "1 of 300"),
        ([63, 63], identity, "63x63", "4x4", "0 of 192"),
        ([70, 50], identity, "70x50", "5x4", "0 of 240"),
        ([300, 200], &format_fixed(256, 256), "256x256", "16x16", "647 of 3,072"),
        ([300, 200], &format_fixed(1024, 1024), "1024x1024", "64x64", "29,816 of 49,152"),
        ([19, 1], KEEP_ASPECT, "1024x54", "64x4", "0 of 3,072"),
    ];
    for (image_size, resizer, input_size, feature_map_size, anchor_counts) in cases {
        let test_dir = create_tfrecord_shards(image_size);
        test_dir.write("job/pipeline.config", format_faster_rcnn_config(resizer, ""));
        let output = test_dir.check(&format!("job/pipeline.config {MINI_BACKBONE}"));
        // The delimiters keep a number from matching part of another.
        let facts = [format!(" {input_size},"), format!(" {feature_map_size} "), format!(" {anchor_counts} ")];
        output.assert_finding("anchors-inside", &facts.each_ref().map(String::as_str));
        assert_eq!(
            output.findings_with_code("anchors-inside")[0].contains("TensorFlow"),
            anchor_counts.starts_with("0 ")
        );
        test_dir.run(&format!("train job/pipeline.config {MINI_BACKBONE} --steps 1 --out run"));
        let steps = test_dir.assert_trained("run", 1);
        assert!(steps[0]["losses"].as_object().unwrap().values().all(|loss| loss.as_f64() > Some(0.0)));
    }
}

#[test]
fn learning_rates_follow_the_config_and_the_run_resumes_and_reproduces() {
    let schedules = [
        (
            "momentum",
            "manual_step_learning_rate { initial_learning_rate: .004 schedule { step: 1 learning_rate: .002 } schedule { step: 3 learning_rate: 1e-4 } }",
            [0.004, 0.002, 0.002, 1e-4],
        ),
        (
            "rms_prop",
            "exponential_decay_learning_rate { initial_learning_rate: .004 decay_steps: 2 decay_factor: .5 }",
            [0.004, 0.004, 0.002, 0.002],
        ),
        (
            "adam",
            "exponential_decay_learning_rate { initial_learning_rate: .004 decay_steps: 2 decay_factor: .25 staircase: false }",
            [0.004, 0.002, 0.001, 0.0005],
        ),
        (
            "momentum",
            "cosine_decay_learning_rate { learning_rate_base: .004 total_steps: 3 warmup_steps: 0 }",
            [0.004, 0.003, 0.001, 0.0],
        ),
        ("momentum", "constant_learning_rate { learning_rate: .003 }", [0.003; 4]),
    ];
    for (optimizer, schedule, expected_lrs) in schedules {
        let test_dir = create_tfrecord_shards([64, 48]);
        let train_fields =
            format!("num_steps: 3 optimizer {{ {optimizer}_optimizer {{ learning_rate {{ {schedule} }} }} }}");
        test_dir.write("job/pipeline.config", format_faster_rcnn_config("identity_resizer {}", &train_fields));
        test_dir
            .run(&format!("train job/pipeline.config {MINI_BACKBONE} --out run"))
            .assert_output_contains(&["1 class: flaw", "after 3 steps"]);
        test_dir.run("train --config run/config.toml --steps 4 --out again");
        test_dir.run("train --resume run --steps 4");
        for (step, expected_lr) in test_dir.assert_trained("run", 4).iter().zip(expected_lrs) {
            assert!((step["lr"].as_f64().unwrap() - expected_lr).abs() < 1e-9, "{schedule}: {step}");
        }
        assert!(test_dir.read_weights("run/last.safetensors") == test_dir.read_weights("again/last.safetensors"));
        test_dir.run("eval run job/pipeline.config").assert_output_contains(&["flaw"]);
    }
}

#[test]
fn each_field_of_an_ssd_config_is_applied_or_reported() {
    let test_dir = TestDirectory::with_voc_images(2);
    let config = "model { ssd {
        image_resizer { fixed_shape_resizer { height: 96 width: 128 resize_method: BICUBIC } }
        feature_extractor { type: 'ssd_mobilenet_v1' depth_multiplier: 0.25
            conv_hyperparams { regularizer { l2_regularizer { weight: 4e-5 } } batch_norm { decay: 0.75 } } }
        anchor_generator { ssd_anchor_generator { min_scale: 0.1 max_scale: 0.6 aspect_ratios: 1 aspect_ratios: 4 } }
        box_predictor { convolutional_box_predictor { kernel_size: 3 } }
        loss { classification_loss { weighted_sigmoid_focal { alpha: 0.75 } } localization_weight: 2 }
        normalize_loc_loss_by_codesize: true
        explicit_background_class: true } }
        train_config { batch_size: 2 freeze_variables: '.*FeatureExtractor.*'
            data_augmentation_options { ssd_random_crop {} } data_augmentation_options { random_black_patches {} } }";
    test_dir.write("ssd.txt", format!("\u{feff}{}", config.replace('\n', "\r\n")));
    let output = test_dir.check("data --config ssd.txt --weights none");
    let expected = json!({"imgsz": "128x96", "width_factor": 0.25, "weight_decay": 4e-5, "norm_momentum": 0.25, "anchor_ratios": [1.0, 0.25],
        "anchor_scales": [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 1.0], "predictor_kernel": 3, "dropout": 0.2, "focal": [0.75, 2.0], "loss_weights": [1.0, 0.5],
        "mining": "off", "batch": 2, "flip": 0.0, "crop": 0.85, "freeze": ["backbone.body"]});
    let settings: &Value = &output.json()["plan"]["settings"];
    expected.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(&settings[key], value, "{key}"));
    output
        .assert_finding("not-applied", &["line 2", "BICUBIC"])
        .assert_finding("not-applied", &["line 9", "explicit_background_class"])
        .assert_finding("not-applied", &["line 11", "random_black_patches"]);
    test_dir.run("train data --config ssd.txt --weights none --steps 2 --out run");
    test_dir.assert_trained("run", 2);
}

#[test]
fn an_invalid_config_is_an_error_with_its_line() {
    let test_dir = create_tfrecord_shards([64, 48]);
    let valid_config = format_faster_rcnn_config("fixed_shape_resizer { height: 250 width: 500 }", "");
    let cases = [
        (valid_config.replace("width", "widith"), ["line 2", "`widith`", "`width`"]),
        (valid_config.replace("250", "tall"), ["line 2", "`tall`", "number"]),
        (valid_config.replace("'faster_rcnn_resnet50'", "‘resnet’"), ["line 3", "curly", "straight"]),
        (valid_config.replace("resnet50", "nas"), ["line 3", "`faster_rcnn_nas`", "--backbone resnet50"]),
        (valid_config.replace("train.record", "other.record"), ["line 6", "other.record", "--config"]),
        (
            valid_config.replace("batch_size: 1", "fine_tune_checkpoint: 'mine/model.ckpt-9'"),
            ["line 5", "mine/model.ckpt-9", "--weights"],
        ),
    ];
    for (config, facts) in cases {
        test_dir.write("job/pipeline.config", config);
        test_dir.check_expecting_error("job/pipeline.config").assert_finding("bad-config", &facts);
    }
}
