"""The inputs and outputs of the detectors."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class ImageSize(NamedTuple):
    """In the order of a tensor's axes, as torchvision takes it."""

    height: int
    width: int


@dataclass
class Targets:
    """The ground truth of one image."""

    # `[G, 4]`
    boxes: Tensor
    # `[G]`, from 1; 0 is the background.
    labels: Tensor
    # `[H, W]` labels.
    mask: Tensor | None = None
    # `[G, H, W]` of 0 and 1.
    instance_masks: Tensor | None = None


@dataclass
class Detections:
    """The predictions for one image, by descending score."""

    # `[D, 4]`
    boxes: Tensor
    # `[D]`
    scores: Tensor
    # `[D]`, from 1.
    labels: Tensor
    # `[1, H, W]` labels, if the model has a segmentation head.
    mask: Tensor | None = None
