//! Importing a config's `model` message. The number after a field path is the API's default.

use checkrail_config::Overrides;
use checkrail_findings::Level;

use super::node::{ConfigNode, INSTANCE_MASKS_REASON, TENSORFLOW_ONLY_REASON};

const UNSUPPORTED_COMPONENT_REASON: &str = "that component is not supported; the model uses the default one";
/// Each supported feature extractor, and the name of the corresponding model.
const EXTRACTORS: [(&str, &str); 4] = [
    ("faster_rcnn_resnet50", "frcnn-r50-c4"),
    ("faster_rcnn_resnet101", "frcnn-r101-c4"),
    ("faster_rcnn_resnet152", "frcnn-r152-c4"),
    ("ssd_mobilenet_v1", "ssd-mobilenet-v1"),
];

/// Returns whether the config has a supported model.
pub fn read_model(config: ConfigNode, overrides: &Overrides) -> bool {
    let two_stage = config.get("model.faster_rcnn");
    let one_stage = config.get("model.ssd");
    let is_two_stage = two_stage.exists();
    let model = if is_two_stage { two_stage } else { one_stage };
    let fallback_model = if is_two_stage { "frcnn-r50-c4" } else { "ssd-mobilenet-v1" };
    let fallback_backbone = if is_two_stage { "resnet50" } else { "mobilenet-v1" };
    if !model.exists() {
        config.get("model").report(
            Level::Error,
            "this config has neither a `faster_rcnn` nor an `ssd` model",
            "the Object Detection API's other models are not supported",
        );
        return false;
    }
    let extractor = model.get("feature_extractor.type");
    let extractor_type = extractor.as_text().unwrap_or_default();
    let supported =
        EXTRACTORS.into_iter().find(|(name, _)| *name == extractor_type && name.starts_with("ssd") != is_two_stage);
    match (supported, overrides.get_str("backbone")) {
        (Some(_), _) => {}
        (None, Some(backbone)) => extractor.report(
            Level::Repaired,
            format!("the extractor `{extractor_type}` is not supported, and {backbone} replaces it"),
            "",
        ),
        (None, None) => {
            let hint = format!(
                "add --backbone {fallback_backbone} to keep the rest of the config, or train on the records with --model auto"
            );
            extractor.report(Level::Error, format!("the extractor `{extractor_type}` is not supported"), hint);
            return false;
        }
    }
    config.set("model", supported.map_or(fallback_model, |(_, model_name)| model_name));
    // The classes come from the data. Loading it compares their number with this field.
    model.get_number("num_classes", 0.0);
    model.ignore_fields(
        &["inplace_batchnorm_update", "use_static_shapes", "use_matmul_crop_and_resize"],
        TENSORFLOW_ONLY_REASON,
    );
    read_image_resizer(model.get("image_resizer"));
    if is_two_stage {
        read_faster_rcnn(model)
    } else {
        read_ssd(model, overrides.get_str("weights") == Some("none"))
    }
    true
}

fn read_image_resizer(node: ConfigNode) {
    let fixed = node.get("fixed_shape_resizer");
    let keep_aspect = node.get("keep_aspect_ratio_resizer");
    if fixed.exists() {
        node.set("imgsz", format!("{}x{}", fixed.get_number("width", 300.0), fixed.get_number("height", 300.0)));
    } else if keep_aspect.exists() {
        node.set(
            "imgsz",
            format!(
                "{}..{}",
                keep_aspect.get_number("min_dimension", 600.0),
                keep_aspect.get_number("max_dimension", 1024.0)
            ),
        );
    } else if node.get("identity_resizer").exists() {
        node.set("imgsz", "100%");
    }
    keep_aspect.ignore_fields(&["pad_to_max_dimension"], "a batch is padded only as far as its images need");
    [fixed, keep_aspect].iter().for_each(|resizer| {
        resizer.report_unless_equal(&[("resize_method", "BILINEAR"), ("convert_to_grayscale", "false")])
    });
}

/// Returns the L2 weight of a `Hyperparams` message, and reports an unsupported `operation` or `activation`.
fn read_hyperparams(node: ConfigNode, operation: &str, activation: &str) -> f64 {
    node.ignore_fields(&["initializer"], "new layers use checkrail's initializers");
    node.report_unless_equal(&[("op", operation), ("activation", activation)]);
    let regularizer = node.get("regularizer.l2_regularizer");
    regularizer.get_number("weight", if regularizer.exists() { 1.0 } else { 0.0 })
}

/// Sets `weight_decay`, which applies to all layers, to `l2_weight`, and reports a different `head_l2_weight`.
fn set_weight_decay(head_hyperparams: ConfigNode, [l2_weight, head_l2_weight]: [f64; 2]) {
    head_hyperparams.set("weight_decay", l2_weight);
    if head_hyperparams.exists() && (l2_weight - head_l2_weight).abs() > 1e-3 * l2_weight {
        head_hyperparams.report(
            Level::Note,
            format!("the L2 weight {} is not applied: all layers decay by {}", head_l2_weight, l2_weight),
            "",
        );
    }
}

fn read_dropout(predictor: ConfigNode, is_enabled_by_default: bool, keep_probability: f64) {
    let keep_probability = predictor.get_number("dropout_keep_probability", keep_probability);
    predictor.set(
        "dropout",
        if predictor.get_bool("use_dropout", is_enabled_by_default) { 1.0 - keep_probability } else { 0.0 },
    );
}

fn read_post_processing(node: ConfigNode, sigmoid: bool) {
    node.set("sigmoid", sigmoid);
    node.report_unless_equal(&[("score_converter", if sigmoid { "SIGMOID" } else { "SOFTMAX" }), ("logit_scale", "1")]);
    node.get("batch_non_max_suppression").map_fields(&[
        ("score_threshold", "score_threshold", 0.0),
        ("detection_nms", "iou_threshold", 0.6),
        ("class_detections", "max_detections_per_class", 100.0),
        ("detections", "max_total_detections", 100.0),
    ]);
}

/// Returns whether the classification loss uses a sigmoid for each class, or `None` if the config declares no loss.
fn read_classification_loss(node: ConfigNode) -> Option<bool> {
    let [softmax, sigmoid, focal] =
        ["weighted_softmax", "weighted_sigmoid", "weighted_sigmoid_focal"].map(|kind| node.get(kind));
    if focal.exists() {
        focal.map_fields_to_list("focal", &[("alpha", 0.5), ("gamma", 2.0)]);
    }
    [softmax, sigmoid, focal]
        .iter()
        .for_each(|kind| kind.ignore_fields(&["anchorwise_output"], TENSORFLOW_ONLY_REASON));
    softmax.report_unless_equal(&[("logit_scale", "1")]);
    (softmax.exists() || sigmoid.exists() || focal.exists()).then_some(!softmax.exists())
}

fn read_faster_rcnn(model: ConfigNode) {
    model.set("like", "od-api");
    let extractor = model.get("feature_extractor");
    let stride_field = "first_stage_features_stride";
    let stride_value = if extractor.get_number(stride_field, 16.0) == 8.0 { "8" } else { "16" };
    extractor.report_unless_equal(&[(stride_field, stride_value)]);
    model.set("dilate", stride_value == "8");
    if extractor.get_bool("batch_norm_trainable", false) {
        model.set("train_norms", true);
    }

    let anchors = model.get("first_stage_anchor_generator.grid_anchor_generator");
    let base = anchors.get_number("height", 256.0);
    let offset = anchors.get_number("height_offset", 0.0);
    anchors.report_unless_equal(&[
        ("width", &base.to_string()),
        ("width_offset", &offset.to_string()),
        ("height_stride", stride_value),
        ("width_stride", stride_value),
    ]);
    if let (scales @ [_, ..], ratios @ [_, ..]) =
        (&anchors.get_numbers("scales")[..], &anchors.get_numbers("aspect_ratios")[..])
    {
        model.set("anchor_sizes", vec![scales.iter().map(|scale| base * scale).collect::<Vec<_>>()]);
        model.set_numbers("anchor_ratios", ratios.iter().map(|ratio| ratio.recip()));
    } else {
        model.report(
            Level::Error,
            "this model has no anchors",
            "give `grid_anchor_generator` its `scales` and `aspect_ratios`",
        );
    }
    model.set("anchor_offset", offset);

    model.map_fields(&[
        ("rpn_dilation", "first_stage_atrous_rate", 1.0),
        ("rpn_kernel", "first_stage_box_predictor_kernel_size", 3.0),
        ("rpn_width", "first_stage_box_predictor_depth", 512.0),
        ("anchor_samples", "first_stage_minibatch_size", 256.0),
        ("anchor_share", "first_stage_positive_balance_fraction", 0.5),
        ("proposal_nms", "first_stage_nms_iou_threshold", 0.7),
        ("train_proposals", "first_stage_max_proposals", 300.0),
        ("proposals", "first_stage_max_proposals", 300.0),
        ("crop_size", "initial_crop_size", 14.0),
        ("regions", "second_stage_batch_size", 64.0),
        ("object_share", "second_stage_balance_fraction", 0.25),
    ]);
    model.map_fields_to_list("crop_pool", &[("maxpool_kernel_size", 2.0), ("maxpool_stride", 2.0)]);
    model.map_fields_to_list(
        "rpn_weights",
        &[("first_stage_objectness_loss_weight", 1.0), ("first_stage_localization_loss_weight", 1.0)],
    );
    model.map_fields_to_list(
        "loss_weights",
        &[("second_stage_classification_loss_weight", 1.0), ("second_stage_localization_loss_weight", 1.0)],
    );
    model.report_unless_equal(&[
        ("first_stage_nms_score_threshold", "0"),
        ("number_of_stages", "2"),
        ("first_stage_only", "false"),
    ]);
    model.ignore_fields(&["clip_anchors_to_image"], "anchors that cross the edge are always kept");

    let predictor = model.get("second_stage_box_predictor.mask_rcnn_box_predictor");
    read_dropout(predictor, false, 0.5);
    let rpn_hyperparams = model.get("first_stage_box_predictor_conv_hyperparams");
    let head_hyperparams = predictor.get("fc_hyperparams");
    set_weight_decay(
        head_hyperparams,
        [read_hyperparams(rpn_hyperparams, "CONV", "RELU_6"), read_hyperparams(head_hyperparams, "FC", "NONE")],
    );
    let mask_fields = [
        "predict_instance_masks",
        "mask_height",
        "mask_width",
        "mask_prediction_conv_depth",
        "mask_prediction_num_conv_layers",
        "conv_hyperparams",
    ];
    predictor.ignore_fields(&mask_fields, INSTANCE_MASKS_REASON);
    model.ignore_fields(&["second_stage_mask_prediction_loss_weight"], INSTANCE_MASKS_REASON);
    model.ignore_fields(
        &["second_stage_box_predictor.rfcn_box_predictor", "hard_example_miner"],
        UNSUPPORTED_COMPONENT_REASON,
    );
    read_post_processing(
        model.get("second_stage_post_processing"),
        read_classification_loss(model.get("second_stage_classification_loss")).unwrap_or(false),
    );
}

fn read_ssd_anchors(node: ConfigNode) {
    node.report_unless_equal(&[("num_layers", "6"), ("base_anchor_height", "1"), ("base_anchor_width", "1")]);
    let min_scale = node.get_number("min_scale", 0.2);
    let max_scale = node.get_number("max_scale", 0.95);
    let mut scales = node.get_numbers("scales");
    if scales.is_empty() {
        scales.extend((0..6).map(|level| min_scale + (max_scale - min_scale) * f64::from(level) / 5.0));
    }
    node.set_numbers("anchor_scales", scales.into_iter().chain([1.0]));
    if node.exists() {
        node.set_numbers("anchor_ratios", node.get_numbers("aspect_ratios").into_iter().map(f64::recip));
    }
    node.set("few_fine_anchors", node.get_bool("reduce_boxes_in_lowest_layer", true));
    match node.get_number("interpolated_scale_aspect_ratio", 1.0) {
        0.0 => node.set("between_ratio", "none"),
        ratio => node.set("between_ratio", ratio.recip()),
    }
}

fn read_ssd_loss(model: ConfigNode) {
    let loss = model.get("loss");
    let miner = loss.get("hard_example_miner");
    let coordinate_weight = if model.get_bool("normalize_loc_loss_by_codesize", false) { 0.25 } else { 1.0 };
    // The API's Huber loss is `delta` times smooth L1.
    let huber = loss.get("localization_loss.weighted_smooth_l1");
    let weights = ["classification_weight", "localization_weight"];
    let [class_weight, box_weight] = weights.map(|weight| loss.get_number(weight, 1.0));
    let delta = huber.get_number("delta", 1.0);
    huber.ignore_fields(&["anchorwise_output"], TENSORFLOW_ONLY_REASON);
    model.set("box_beta", delta);
    model.set_numbers("loss_weights", [class_weight, box_weight * coordinate_weight * delta]);
    model.set("zero_background", model.get_bool("encode_background_as_zeros", false));
    model.report_unless_equal(&[("normalize_loss_by_num_matches", "true"), ("negative_class_weight", "1")]);
    model.set("mining", if miner.exists() { "image" } else { "off" });
    miner.map_fields(&[("least_negatives", "min_negatives_per_image", 0.0)]);
    miner.report_unless_equal(&[("loss_type", "CLASSIFICATION"), ("iou_threshold", "0.99")]);
    // Zero means no limit for both.
    model.set(
        "negatives_per_positive",
        Some(miner.get_number("max_negatives_per_positive", 0.0)).filter(|&ratio| ratio > 0.0).unwrap_or(1e6),
    );
    match miner.get_number("num_hard_examples", 64.0) as u64 {
        0 => model.set("hard_examples", "none"),
        count => model.set("hard_examples", count),
    }
    read_post_processing(
        model.get("post_processing"),
        read_classification_loss(loss.get("classification_loss")).unwrap_or(true),
    );
}

fn read_ssd(model: ConfigNode, from_scratch: bool) {
    let coder = model.get("box_coder.faster_rcnn_box_coder");
    let matcher = model.get("matcher.argmax_matcher");
    let factors = [coder.get_number("x_scale", 10.0), coder.get_number("width_scale", 5.0)];
    coder.report_unless_equal(&[("y_scale", &factors[0].to_string()), ("height_scale", &factors[1].to_string())]);
    model.set_numbers("box_factors", factors);
    matcher.map_fields_to_list("anchor_ious", &[("unmatched_threshold", 0.5), ("matched_threshold", 0.5)]);
    matcher.report_unless_equal(&[
        ("ignore_thresholds", "false"),
        ("negatives_lower_than_unmatched", "true"),
        ("force_match_for_each_row", "true"),
    ]);
    matcher.ignore_fields(&["use_matmul_gather"], TENSORFLOW_ONLY_REASON);
    model.get("similarity_calculator.iou_similarity");
    read_ssd_anchors(model.get("anchor_generator.ssd_anchor_generator"));
    read_ssd_loss(model);

    let predictor = model.get("box_predictor.convolutional_box_predictor");
    let extractor = model.get("feature_extractor");
    predictor
        .map_fields(&[("predictor_kernel", "kernel_size", 1.0), ("class_bias", "class_prediction_bias_init", 0.0)]);
    let supported_values =
        [("min_depth", "0"), ("max_depth", "0"), ("num_layers_before_predictor", "0"), ("box_code_size", "4")];
    predictor.report_unless_equal(
        &[&supported_values[..], &[("apply_sigmoid_to_scores", "false"), ("use_depthwise", "false")]].concat(),
    );
    read_dropout(predictor, predictor.exists(), 0.8);
    model.ignore_fields(
        &["box_predictor.weight_shared_convolutional_box_predictor", "anchor_generator.multiscale_anchor_generator"],
        UNSUPPORTED_COMPONENT_REASON,
    );

    extractor.map_fields(&[("width_factor", "depth_multiplier", 1.0), ("least_width", "min_depth", 16.0)]);
    extractor.report_unless_equal(&[
        ("use_depthwise", "false"),
        ("use_explicit_padding", "false"),
        ("pad_to_multiple", "1"),
    ]);
    extractor.ignore_fields(
        &["override_base_feature_extractor_hyperparams"],
        "the extractor's hyperparameters always hold for all its layers",
    );
    let extractor_hyperparams = extractor.get("conv_hyperparams");
    let head_hyperparams = predictor.get("conv_hyperparams");
    set_weight_decay(
        head_hyperparams,
        [extractor_hyperparams, head_hyperparams].map(|node| read_hyperparams(node, "CONV", "RELU_6")),
    );
    head_hyperparams.ignore_fields(&["batch_norm"], "the predictors have no hidden layers");
    let batch_norm = extractor_hyperparams.get("batch_norm");
    batch_norm.report_unless_equal(&[("scale", "true"), ("center", "true")]);
    model.set("norm_momentum", 1.0 - batch_norm.get_number("decay", 0.999));
    // Pretrained weights need the epsilon that they were trained with.
    match (from_scratch, batch_norm.get_number("epsilon", 1e-3)) {
        (true, epsilon) => model.set("norm_epsilon", epsilon),
        (false, epsilon) if (epsilon - 1e-3).abs() > 1e-8 => {
            batch_norm.ignore_fields(&["epsilon"], "the pretrained weights determine it")
        }
        _ => {}
    }
    let trainable_flags = [
        batch_norm.get_bool("train", true),
        extractor.get_bool("batch_norm_trainable", true),
        !model.get_bool("freeze_batchnorm", false),
    ];
    if trainable_flags.contains(&false) && !from_scratch {
        model.set("train_norms", false);
    }
}
