"""Selects the functional detector for a checkpoint."""

from pathlib import Path

import torch

from .checkpoint import read_metadata
from .detector import Detector
from .faster_rcnn_c4 import FasterRcnnC4
from .single_shot import SingleShotDetector


def load_reference_detector(checkpoint: Path, memory_format: torch.memory_format = torch.channels_last) -> Detector:
    """For every named model except the FPN ones, which `faster_rcnn_fpn` loads."""
    is_faster_rcnn = read_metadata(checkpoint)["settings"]["model"].startswith("frcnn")
    return (FasterRcnnC4 if is_faster_rcnn else SingleShotDetector)(checkpoint, memory_format)
