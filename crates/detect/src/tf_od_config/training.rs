//! Importing a config's `train_config` and `eval_config`. The number after a field path is the API's default.

use checkrail_config::Overrides;
use checkrail_findings::Level;

use super::node::{ConfigNode, NO_BOX_LIMIT_REASON, TENSORFLOW_ONLY_REASON};

/// The scopes that `freeze_variables` can name, each with the prefixes of its parameter names.
const FREEZABLE_SCOPES: [(&str, &[&str]); 6] = [
    ("FirstStageFeatureExtractor", &["body.conv1", "body.layer1", "body.layer2", "body.layer3"]),
    ("SecondStageFeatureExtractor", &["body.layer4"]),
    ("FeatureExtractor", &["backbone.body"]),
    ("MobilenetV1", &["backbone.body"]),
    ("FirstStageBoxPredictor", &["rpn.head.cls_logits", "rpn.head.bbox_pred"]),
    ("SecondStageBoxPredictor", &["roi_heads.box_predictor"]),
];

pub fn read_training(config: ConfigNode, overrides: &Overrides) {
    let train = config.get("train_config");
    let eval = config.get("eval_config");
    train.map_fields(&[("batch", "batch_size", 32.0)]);
    if train.get_number("num_steps", 0.0) > 0.0 {
        train.map_fields(&[("steps", "num_steps", 0.0)]);
    }
    match train.get_number("gradient_clipping_by_norm", 0.0) {
        0.0 => train.set("clip_norm", "none"),
        norm => train.set("clip_norm", norm),
    }
    read_optimizer(train.get("optimizer"), overrides);
    read_augmentation(train);
    read_freeze_variables(train);
    let trains_ema = train.get_bool("optimizer.use_moving_average", true);
    let evaluates_ema = eval.get_bool("use_moving_averages", false);
    train.set("averaging", if trains_ema && evaluates_ema { 0.1 } else { 0.0 });
    train.ignore_fields(
        &["optimizer.moving_average_decay"],
        "an average covers the last tenth of the steps, and is kept only if evaluation uses it",
    );
    train.ignore_fields(
        &["sync_replicas", "startup_delay_steps", "replicas_to_aggregate"],
        "replicas are configured by --device and the launcher",
    );
    train.ignore_fields(&["max_number_of_boxes", "merge_multiple_label_boxes"], NO_BOX_LIMIT_REASON);
    let performance_fields = [
        "unpad_groundtruth_tensors",
        "batch_queue_capacity",
        "num_batch_queue_threads",
        "prefetch_queue_capacity",
        "keep_checkpoint_every_n_hours",
    ];
    train.ignore_fields(&performance_fields, TENSORFLOW_ONLY_REASON);
    let evaluation_fields = [
        "num_examples",
        "max_evals",
        "metrics_set",
        "eval_interval_secs",
        "num_visualizations",
        "retain_original_images",
    ];
    eval.ignore_fields(
        &evaluation_fields,
        "every validation image is scored after each epoch, by COCO's and VOC's metrics",
    );
    config.ignore_fields(&["graph_rewriter"], "quantization is not supported");
}

fn read_optimizer(node: ConfigNode, overrides: &Overrides) {
    let [sgd, rms_prop, adam] =
        ["momentum_optimizer", "rms_prop_optimizer", "adam_optimizer"].map(|kind| node.get(kind));
    let Some((optimizer, name)) =
        [(sgd, "sgd"), (rms_prop, "rmsprop"), (adam, "adamw")].into_iter().find(|(kind, _)| kind.exists())
    else {
        return;
    };
    node.set("optimiser", name);
    optimizer.map_fields(&[("momentum", "momentum_optimizer_value", 0.9)]);
    if name == "rmsprop" {
        optimizer.map_fields(&[("square_decay", "decay", 0.9), ("epsilon", "epsilon", 1.0)]);
    } else if name == "adamw" {
        optimizer.report(Level::Note, "Adam runs as AdamW, so the L2 weight decays the weights directly", "");
    }
    if overrides.contains_key("schedule") {
        optimizer.ignore_fields(&["learning_rate"], "another schedule is given");
    } else {
        read_learning_rate(optimizer.get("learning_rate"));
    }
}

fn read_learning_rate(node: ConfigNode) {
    let [manual, exponential, cosine] =
        ["manual_step_learning_rate", "exponential_decay_learning_rate", "cosine_decay_learning_rate"]
            .map(|kind| node.get(kind));
    node.set("warmup_steps", 0);
    if cosine.exists() {
        let peak = cosine.get_number("learning_rate_base", 0.002);
        node.set("schedule", "cosine");
        node.set("lr", peak);
        node.set("warmup_start", (cosine.get_number("warmup_learning_rate", 0.0002) / peak).clamp(0.0, 1.0));
        cosine.map_fields(&[("warmup_steps", "warmup_steps", 10_000.0)]);
        cosine.map_fields_to_list("decay_steps", &[("total_steps", 4e6)]);
        cosine.report_unless_equal(&[("hold_base_rate_steps", "0")]);
    } else if exponential.exists() {
        node.set("schedule", if exponential.get_bool("staircase", true) { "staircase" } else { "exponential" });
        exponential.map_fields(&[("lr", "initial_learning_rate", 0.002)]);
        exponential.map_fields_to_list("decay_steps", &[("decay_steps", 4e6)]);
        exponential.map_fields_to_list("decay_factors", &[("decay_factor", 0.95)]);
    } else {
        let constant = node.get_number("constant_learning_rate.learning_rate", 0.002);
        let initial_rate = manual.get_number("initial_learning_rate", constant);
        let changes = manual.get_all("schedule");
        node.set("schedule", "steps");
        node.set("lr", initial_rate);
        node.set_numbers("decay_steps", changes.iter().map(|change| change.get_number("step", 0.0)));
        node.set_numbers(
            "decay_factors",
            changes.iter().map(|change| change.get_number("learning_rate", 0.002) / initial_rate),
        );
        manual.report_unless_equal(&[("warmup", "false")]);
    }
}

fn read_augmentation(train: ConfigNode) {
    let get_option = |name: &str| train.get(&format!("data_augmentation_options.{name}"));
    for (key, name) in
        [("flip", "random_horizontal_flip"), ("flip_vertical", "random_vertical_flip"), ("turn", "random_rotation90")]
    {
        train.set(key, if get_option(name).exists() { get_option(name).get_number("probability", 0.5) } else { 0.0 });
    }
    let ssd = get_option("ssd_random_crop");
    let generic_crop = get_option("random_crop_image");
    train.set("crop", if ssd.exists() { 0.85 } else { 0.0 });
    if generic_crop.exists() && !ssd.exists() {
        train.set("crop", 1.0 - generic_crop.get_number("random_coef", 0.0));
        generic_crop.map_fields_to_list("crop_area", &[("min_area", 0.1), ("max_area", 1.0)]);
        generic_crop.map_fields_to_list("crop_aspect", &[("min_aspect_ratio", 0.75), ("max_aspect_ratio", 1.33)]);
        generic_crop.map_fields_to_list("crop_cover", &[("min_object_covered", 1.0)]);
        generic_crop
            .ignore_fields(&["overlap_thresh"], "a crop keeps each object of which at least a quarter is visible");
    } else if generic_crop.exists() {
        train.ignore_fields(&["data_augmentation_options.random_crop_image"], "an image is cropped once");
    }
    let color_options = ["adjust_brightness", "adjust_contrast", "adjust_saturation", "distort_color"]
        .map(|name| get_option(&format!("random_{name}")));
    let color_option = color_options.into_iter().find(|option| option.exists());
    color_option.inspect(|option| {
        option.report(
            Level::Note,
            "brightness, contrast and saturation all vary by up to 20%",
            "--set colour=FRACTION changes that",
        )
    });
    train.set("colour", if color_option.is_some() { 0.2 } else { 0.0 });
    train.set(
        "hue",
        if get_option("random_adjust_hue").exists() {
            get_option("random_adjust_hue").get_number("max_delta", 0.02)
        } else {
            0.0
        },
    );
}

fn read_freeze_variables(train: ConfigNode) {
    let mut frozen: Vec<&str> = Vec::new();
    for field in train.get_all("freeze_variables") {
        let pattern = field.as_text().unwrap_or_default();
        match FREEZABLE_SCOPES.iter().find(|(scope, _)| *scope == pattern.trim_matches(['.', '*', '^', '/'])) {
            Some((_, names)) => frozen.extend(*names),
            None => field.report(
                Level::Error,
                format!("`{pattern}` is not a whole scope, such as FeatureExtractor"),
                "remove it, and name the layers with --freeze",
            ),
        }
    }
    train.set("freeze", frozen);
}
