"""The Faster R-CNNs of the Object Detection API and of tf-faster-rcnn."""

import numpy
import tensorflow as tf

from .boxes import Candidates, clip_boxes, crop_and_resize, decode_boxes, generate_anchors, select_proposals, swap_xy

# The channels and the convolution count of each stage.
VGG_STAGES = [(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)]


def run_od_api_faster_rcnn(slim, image, class_count, proposal_count, stride=16):
    x = image - [123.68, 116.779, 103.939]
    features = slim.resnet50_c4("FirstStageFeatureExtractor/resnet_v1_50", x, stride)
    hidden = tf.nn.relu6(slim.conv_bias("Conv", features, 512, 3, output_std=4, dilation=16 // stride))
    rpn_logits = slim.conv_bias("FirstStageBoxPredictor/ClassPredictor", hidden, 24, 1)
    rpn_scores = tf.nn.softmax(tf.reshape(rpn_logits, [-1, 2]))[:, 1]
    rpn_deltas = swap_xy(slim.conv_bias("FirstStageBoxPredictor/BoxEncodingPredictor", hidden, 48, 1))
    sizes = [
        (256 * scale * ratio**0.5, 256 * scale / ratio**0.5) for ratio in (0.5, 1, 2) for scale in (0.25, 0.5, 1, 2)
    ]
    centers = [stride * numpy.arange(length) for length in features.shape[1:3]]
    anchors = clip_boxes(generate_anchors(*centers, sizes), image)
    rois = select_proposals(decode_boxes(anchors, rpn_deltas, 10, 5, image), rpn_scores, proposal_count)
    normalized_rois = rois / ([image.shape[2], image.shape[1]] * 2)
    x = tf.nn.max_pool2d(crop_and_resize(features, normalized_rois, 14), 2, 2, "VALID")
    x = tf.reduce_mean(slim.resnet_block("SecondStageFeatureExtractor/resnet_v1_50/block4", x, 512, 3), [1, 2])
    scores = tf.nn.softmax(slim.dense("SecondStageBoxPredictor/ClassPredictor", x, class_count + 1))
    deltas = swap_xy(slim.dense("SecondStageBoxPredictor/BoxEncodingPredictor", x, 4 * class_count))
    return Candidates(decode_boxes(rois[:, None], deltas.reshape(-1, class_count, 4), 10, 5, image), scores[:, 1:])


def run_tf_faster_rcnn(slim, image, class_count, proposal_count, scope):
    """`scope` is `vgg_16` or `resnet_v1_50`."""
    x = image[..., ::-1] - [102.9801, 115.9465, 122.7717]
    if scope == "vgg_16":
        for stage, (channels, conv_count) in enumerate(VGG_STAGES, 1):
            x = tf.nn.max_pool2d(x, 2, 2, "SAME") if stage > 1 else x
            for number in range(1, conv_count + 1):
                x = tf.nn.relu(slim.conv_bias(f"vgg_16/conv{stage}/conv{stage}_{number}", x, channels, 3))
    else:
        x = slim.resnet50_c4(scope, x, pool_padding=[[0, 0], [1, 1], [1, 1], [0, 0]])
    hidden = tf.nn.relu(slim.conv_bias(f"{scope}/rpn_conv/3x3", x, 512, 3))
    rpn_logits = tf.reshape(slim.conv_bias(f"{scope}/rpn_cls_score", hidden, 18, 1), [-1, 2, 9])
    rpn_scores = tf.reshape(tf.nn.softmax(rpn_logits, 1)[:, 1], [-1])
    rpn_deltas = tf.reshape(slim.conv_bias(f"{scope}/rpn_bbox_pred", hidden, 36, 1, output_std=0.3), [-1, 4])
    sizes = [
        (width * scale, height * scale) for width, height in ((23, 12), (16, 16), (11, 22)) for scale in (8, 16, 32)
    ]
    anchors = generate_anchors(*(16 * numpy.arange(length) + 8 for length in x.shape[1:3]), sizes)
    rois = select_proposals(decode_boxes(anchors, rpn_deltas, 1, 1, image), rpn_scores, proposal_count)
    normalized_rois = rois / ([16 * (x.shape[2] - 1), 16 * (x.shape[1] - 1)] * 2)
    if scope == "vgg_16":
        x = tf.reshape(tf.nn.max_pool2d(crop_and_resize(x, normalized_rois, 14), 2, 2, "SAME"), [len(rois), -1])
        x = tf.nn.relu(slim.dense("vgg_16/fc6", x, 256))
        x = tf.nn.relu(slim.dense("vgg_16/fc7", x, 256))
    else:
        x = tf.reduce_mean(slim.resnet_block(f"{scope}/block4", crop_and_resize(x, normalized_rois, 7), 512, 3), [1, 2])
    scores = tf.nn.softmax(slim.dense(f"{scope}/cls_score", x, class_count + 1))
    deltas = tf.reshape(slim.dense(f"{scope}/bbox_pred", x, 4 * (class_count + 1)), [-1, class_count + 1, 4])
    boxes = decode_boxes((rois + [0, 0, 1, 1])[:, None], deltas, 10, 5, image)
    return Candidates(boxes[:, 1:], scores[:, 1:])
