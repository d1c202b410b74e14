"""keras-frcnn's Faster R-CNN on VGG16 or ResNet-50."""

import numpy
import tensorflow as tf
import tf_keras
from tf_keras import layers

from .boxes import Candidates, decode_boxes, generate_anchors, select_proposals
from .faster_rcnn import VGG_STAGES

SQRT_2 = 2**0.5


def create_batch_norm(name, gamma_mean):
    def create_uniform_initializer(mean):
        return tf_keras.initializers.RandomUniform(0.8 * mean, 1.2 * mean)

    return layers.BatchNormalization(
        name=name,
        gamma_initializer=create_uniform_initializer(gamma_mean),
        beta_initializer="random_normal",
        moving_mean_initializer="random_normal",
        moving_variance_initializer=create_uniform_initializer(1),
    )


def build_resnet_stage(x, stage, width, block_count, first_stride, wrap_layer):
    def conv_batch_norm(x, name, channels, kernel_size, stride=1, gamma_mean=1.0):
        initializers = {"kernel_initializer": "he_normal", "bias_initializer": "random_normal"}
        x = wrap_layer(layers.Conv2D(channels, kernel_size, stride, "same", name=f"res{name}", **initializers))(x)
        return wrap_layer(create_batch_norm(f"bn{name}", gamma_mean))(x)

    for block in "abcdef"[:block_count]:
        prefix = f"{stage}{block}_branch"
        stride = first_stride if block == "a" else 1
        residual = layers.ReLU()(conv_batch_norm(x, f"{prefix}2a", width, 1, stride))
        residual = layers.ReLU()(conv_batch_norm(residual, f"{prefix}2b", width, 3))
        residual = conv_batch_norm(residual, f"{prefix}2c", 4 * width, 1, gamma_mean=0.2)
        shortcut = conv_batch_norm(x, f"{prefix}1", 4 * width, 1, stride, gamma_mean=0.7) if block == "a" else x
        x = layers.ReLU()(residual + shortcut)
    return x


def build_vgg_backbone(x):
    for stage, (channels, conv_count) in enumerate(VGG_STAGES, 1):
        x = layers.MaxPooling2D()(x) if stage > 1 else x
        for number in range(1, conv_count + 1):
            initializer = "he_normal" if stage > 1 else tf_keras.initializers.RandomNormal(0, 0.01)
            name = f"block{stage}_conv{number}"
            x = layers.Conv2D(channels, 3, 1, "same", activation="relu", kernel_initializer=initializer, name=name)(x)
    return x


def build_vgg_head(x):
    for layer in (layers.Flatten(), layers.Dense(256, "relu"), layers.Dropout(0.5), layers.Dense(256, "relu")):
        x = layers.TimeDistributed(layer)(x)
    return x


def build_resnet_backbone(x):
    x = layers.Conv2D(64, 7, 2, bias_initializer="random_normal", name="conv1")(layers.ZeroPadding2D(3)(x))
    x = layers.MaxPooling2D(3, 2)(layers.ReLU()(create_batch_norm("bn_conv1", 0.05)(x)))
    for stage, block_count in {2: 3, 3: 4, 4: 6}.items():
        x = build_resnet_stage(x, stage, 16 << stage, block_count, min(stage - 1, 2), lambda layer: layer)
    return x


def build_resnet_head(x):
    x = build_resnet_stage(x, 5, 512, 3, 2, lambda layer: layers.TimeDistributed(layer, name=layer.name))
    return layers.TimeDistributed(layers.GlobalAveragePooling2D())(x)


def extract_roi_features(features, roi, side):
    """Resizes the region `roi`, in units of the locations of `features` `[H, W, C]`, to `[side, side, C]`."""

    def compute_bilinear_weights(start, end, length):
        coordinates = numpy.clip(start + numpy.arange(side) * (end - start) / side, start, max(start, end - 1))
        coordinates = numpy.minimum(coordinates, length - 1)
        return numpy.maximum(1 - abs(coordinates[:, None] - numpy.arange(length)), 0)

    x1, y1, x2, y2 = roi
    y_weights = compute_bilinear_weights(y1, y2, features.shape[0])
    x_weights = compute_bilinear_weights(x1, x2, features.shape[1])
    return numpy.einsum("ih,jw,hwc->ijc", y_weights, x_weights, features, optimize=True)


def run_keras_frcnn(output_path, image, class_count, proposal_count, is_vgg):
    """Also saves the model to `output_path`. RoIs are not rounded to whole locations, as they are in keras-frcnn."""
    tf_keras.backend.clear_session()
    tf_keras.utils.set_random_seed(0)
    roi_side = 7 if is_vgg else 14
    image_input = layers.Input((None, None, 3))
    roi_input = layers.Input((None, roi_side, roi_side, 512 if is_vgg else 1024))
    backbone_output = (build_vgg_backbone if is_vgg else build_resnet_backbone)(image_input)
    head_output = (build_vgg_head if is_vgg else build_resnet_head)(roi_input)
    hidden = layers.Conv2D(512, 3, 1, "same", activation="relu", name="rpn_conv1")(backbone_output)
    rpn_outputs = [
        backbone_output,
        layers.Conv2D(9, 1, name="rpn_out_class")(hidden),
        layers.Conv2D(36, 1, name="rpn_out_regress")(hidden),
    ]
    box_outputs = [
        layers.TimeDistributed(layers.Dense(channels), name=f"dense_{name}_{class_count + 1}")(head_output)
        for name, channels in {"class": class_count + 1, "regress": 4 * class_count}.items()
    ]
    model = tf_keras.Model([image_input, roi_input], rpn_outputs + box_outputs)
    if is_vgg:
        model.save(output_path)
    else:
        model.save_weights(output_path)

    features, rpn_logits, rpn_deltas = tf_keras.Model(image_input, rpn_outputs)(image - [103.939, 116.779, 123.68])
    sizes = [(side * factor, side / factor) for side in (128, 256, 512) for factor in (1, 1 / SQRT_2, SQRT_2)]
    anchors = generate_anchors(*(16 * numpy.arange(length) + 8 for length in features.shape[1:3]), sizes)
    proposals = decode_boxes(anchors, tf.reshape(rpn_deltas, [-1, 4]), 4, 4, image)
    rois = select_proposals(proposals, tf.reshape(rpn_logits, [-1]), proposal_count)
    roi_features = [extract_roi_features(features[0], roi, roi_side) for roi in rois / 16]
    logits, deltas = tf_keras.Model(roi_input, box_outputs)(numpy.array([roi_features], numpy.float32))
    boxes = decode_boxes(rois[:, None], tf.reshape(deltas, [-1, class_count, 4]), 8, 4, image)
    return Candidates(boxes, tf.nn.softmax(logits[0])[:, :-1])
