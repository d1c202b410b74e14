"""The Object Detection API's SSD on MobileNet v1, and BlitzNet."""

from itertools import pairwise

import numpy
import tensorflow as tf

from .boxes import Candidates, decode_boxes, generate_anchors, swap_xy


def generate_ssd_anchors(feature_maps, scales, image_side, reduce_boxes_in_lowest_layer):
    anchors = []
    for level, (feature_map, (scale, next_scale)) in enumerate(zip(feature_maps, pairwise(scales), strict=True)):
        interpolated_scale = (scale * next_scale) ** 0.5
        sizes = [(scale * ratio**0.5, scale / ratio**0.5) for ratio in (1, 2, 1 / 2, 3, 1 / 3)]
        sizes.append((interpolated_scale, interpolated_scale))
        if reduce_boxes_in_lowest_layer and level == 0:
            sizes = [(0.1, 0.1), *sizes[1:3]]
        centers = (numpy.arange(feature_map.shape[1]) + 0.5) / feature_map.shape[1]
        anchors.append(image_side * generate_anchors(centers, centers, sizes))
    return numpy.concatenate(anchors)


def concatenate_levels(outputs, values_per_anchor):
    return numpy.concatenate([numpy.reshape(output, [-1, values_per_anchor]) for output in outputs])


def run_od_api_ssd(slim, image, class_count):
    prefix = "FeatureExtractor/MobilenetV1/Conv2d_"

    def conv(name, x, channels, kernel_size, stride=1):
        x = slim.conv(prefix + name, x, channels, kernel_size, stride)
        return tf.nn.relu6(slim.batch_norm(prefix + name, x, gamma_mean=3))

    def depthwise_conv(name, x, stride):
        weights = slim.create_variable(f"{prefix}{name}/depthwise_weights", [3, 3, x.shape[-1], 1], 0, 0.1)
        x = tf.nn.depthwise_conv2d(x, weights, [1, stride, stride, 1], "SAME")
        return tf.nn.relu6(slim.batch_norm(prefix + name, x, gamma_mean=3))

    x = conv("0", image * 2 / 255 - 1, 32, 3, 2)
    feature_maps = []
    for number, channels in enumerate([64, 128, 128, 256, 256, *[512] * 6, 1024, 1024], 1):
        x = depthwise_conv(f"{number}_depthwise", x, 2 if number in (2, 4, 6, 12) else 1)
        x = conv(f"{number}_pointwise", x, channels, 1)
        if number in (11, 13):
            feature_maps.append(x)
    for number, channels in enumerate([512, 256, 256, 128], 2):
        x = conv(f"13_pointwise_1_Conv2d_{number}_1x1_{channels // 2}", x, channels // 2, 1)
        x = conv(f"13_pointwise_2_Conv2d_{number}_3x3_s2_{channels}", x, channels, 3, 2)
        feature_maps.append(x)

    def run_predictor(name, values_per_anchor):
        outputs = [
            slim.conv_bias(f"BoxPredictor_{level}/{name}", feature_map, (6 if level else 3) * values_per_anchor, 1)
            for level, feature_map in enumerate(feature_maps)
        ]
        return concatenate_levels(outputs, values_per_anchor)

    logits = run_predictor("ClassPredictor", class_count + 1)
    deltas = run_predictor("BoxEncodingPredictor", 4)
    scales = [0.2, 0.35, 0.5, 0.65, 0.8, 0.95, 1]
    anchors = generate_ssd_anchors(feature_maps, scales, 300, reduce_boxes_in_lowest_layer=True)
    boxes = decode_boxes(anchors, swap_xy(deltas), 10, 5, image)
    return Candidates(boxes[:, None].repeat(class_count, 1), tf.sigmoid(logits)[:, 1:])


def run_blitznet(slim, image, class_count, has_stride4_level):
    side = image.shape[1]
    resize_bilinear = tf.compat.v1.image.resize_bilinear
    outputs = [slim.resnet_stem("resnet_v1_50", image[..., ::-1] - [103.063, 115.903, 123.152])]
    for number, unit_count in enumerate([3, 4, 6, 3, 2, 2, 2, 2][: 7 if side == 300 else 8], 1):
        scope = f"{'resnet_v1_50' if number < 5 else 'ssd'}/block{number}"
        width = min(32 << number, 512)
        outputs.append(slim.resnet_block(scope, outputs[-1], width, unit_count, first_stride=min(number, 2)))
    x = outputs[-1]
    feature_maps = {}
    for number in range(len(outputs) - 2, 0 if has_stride4_level else 1, -1):
        scope = f"ssd_back/block_rev{number}"
        x = resize_bilinear(x, outputs[number].shape[1:3])
        shortcut = x if feature_maps else slim.conv_batch_norm(f"{scope}/shortcut", x, 512, 1)
        x = tf.nn.relu(shortcut + slim.bottleneck(scope, tf.concat([x, outputs[number]], 3), 128))
        feature_maps = {scope: x} | (feature_maps or {"ssd/pool6": tf.reduce_mean(shortcut, [1, 2], keepdims=True)})

    def run_predictor(name, values_per_anchor):
        level_outputs = [
            slim.conv_bias(f"ssd/{name}/{level_scope}", feature_map, 6 * values_per_anchor, 3)
            for level_scope, feature_map in feature_maps.items()
        ]
        return concatenate_levels(level_outputs, values_per_anchor)

    logits = run_predictor("confidence", class_count + 1)
    deltas = run_predictor("location", 4)
    level_count = len(feature_maps)
    mask_scopes = ["ssd/Conv", *(f"ssd/Conv_{number}" for number in range(1, 9))]
    upsampled = [
        tf.compat.v1.image.resize_nearest_neighbor(tf.nn.relu(slim.conv_bias(scope, feature_map, 64, 1)), x.shape[1:3])
        for scope, feature_map in zip(mask_scopes, feature_maps.values(), strict=False)
    ]
    mask_logits = slim.conv_bias(mask_scopes[level_count], tf.concat(upsampled, 3), class_count + 1, 3)
    mask = numpy.argmax(resize_bilinear(mask_logits, [side, side])[0], -1)
    first_scale, min_scale = {6: (0.1, 0.2), 7: (0.04, 0.1), 8: (0.02, 0.08)}[level_count]
    scales = [
        first_scale,
        *(min_scale + level * (0.95 - min_scale) / (level_count - 2) for level in range(level_count)),
    ]
    anchors = generate_ssd_anchors(feature_maps.values(), scales, side, reduce_boxes_in_lowest_layer=False)
    boxes = decode_boxes(anchors, deltas, 10, 5, image)
    return Candidates(boxes[:, None].repeat(class_count, 1), tf.nn.softmax(logits)[:, 1:], mask)
