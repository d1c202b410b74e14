"""Anchors, box decoding and RoI extraction. Boxes are `(x1, y1, x2, y2)` in pixels."""

from typing import Any, NamedTuple

import numpy
import tensorflow as tf


class Candidates(NamedTuple):
    """N boxes for each of K classes, without the background."""

    # `[N, K, 4]`
    boxes: Any
    # `[N, K]`
    scores: Any
    # `[H, W]` labels, if the model has a segmentation head.
    mask: Any = None


def generate_anchors(center_ys, center_xs, sizes):
    anchors = [
        [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        for y in center_ys
        for x in center_xs
        for width, height in sizes
    ]
    return numpy.array(anchors, numpy.float32)


def clip_boxes(boxes, image):
    return numpy.clip(boxes, 0, [image.shape[2], image.shape[1]] * 2).astype(numpy.float32)


def decode_boxes(reference_boxes, deltas, center_weight, size_weight, image):
    """`deltas` are `(x, y, width, height)`, multiplied by the weights. The result is clipped to `image`."""
    deltas = numpy.asarray(deltas) / numpy.repeat([center_weight, size_weight], 2)
    sizes = reference_boxes[..., 2:] - reference_boxes[..., :2]
    centers = reference_boxes[..., :2] + sizes * (0.5 + deltas[..., :2])
    half_sizes = sizes * numpy.exp(deltas[..., 2:]) / 2
    return clip_boxes(numpy.concatenate([centers - half_sizes, centers + half_sizes], -1), image)


def swap_xy(values):
    """Reshapes to `[N, 4]`, and converts to or from TensorFlow's order, which has y before x."""
    return numpy.reshape(values, [-1, 4])[:, [1, 0, 3, 2]]


def select_proposals(boxes, scores, count):
    has_area = (boxes[:, 2:] > boxes[:, :2]).all(1)
    return boxes[has_area][tf.image.non_max_suppression(boxes[has_area], numpy.asarray(scores)[has_area], count, 0.7)]


def crop_and_resize(features, normalized_boxes, side):
    """In `normalized_boxes`, 0 is the first location of `features` and 1 is the last."""
    # TensorFlow returns zeros for a last sample that rounding error puts past the feature map's edge.
    boxes = numpy.where(normalized_boxes == 1, 1 - 1e-6, normalized_boxes)
    return tf.image.crop_and_resize(features, swap_xy(boxes).astype(numpy.float32), [0] * len(boxes), [side, side])
