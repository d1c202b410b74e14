"""The base class of the functional detectors: parameter loading, layers, ResNet and postprocessing."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torchvision.ops import batched_nms

from .checkpoint import read_metadata
from .structures import Detections, Targets

BACKBONE_PREFIX = "backbone.body."
# By the value of `frozen_stages`, which is 1 for VGG16 and 2 for ResNet.
FROZEN_LAYERS = {0: [], 1: [f"features.{index}." for index in (0, 2, 5, 7)], 2: ["conv1", "bn1", "layer1"]}


class Detector(ABC):
    def __init__(self, checkpoint: Path, memory_format: torch.memory_format) -> None:
        self.memory_format = memory_format
        self.is_training = True
        self.settings: dict[str, Any] = read_metadata(checkpoint)["settings"]
        self.weights = load_file(checkpoint)
        frozen_prefixes = tuple(BACKBONE_PREFIX + name for name in FROZEN_LAYERS[self.settings["frozen_stages"]])
        for name, weight in self.weights.items():
            is_batch_norm = name.rsplit(".", 1)[0] + ".running_mean" in self.weights
            is_trainable = (
                not name.startswith(frozen_prefixes)
                and "running" not in name
                and (self.settings["train_norms"] or not is_batch_norm)
            )
            weight = weight.contiguous(memory_format=memory_format) if weight.dim() == 4 else weight
            self.weights[name] = weight.requires_grad_(is_trainable)

    @abstractmethod
    def compute_losses(self, images: Tensor, targets: list[Targets], samples: Any = None) -> dict[str, Tensor]:
        """`samples` holds the anchors and RoIs that checkrail sampled, which replace random sampling."""

    @abstractmethod
    def detect(self, images: Tensor, score_threshold: float) -> Detections:
        """`images` is `[1, 3, H, W]`, from 0 to 255."""

    def eval(self) -> None:
        """Disables dropout. Each batch norm is fused into its convolution in the next forward pass."""
        self.is_training = False

    def normalize_images(self, images: Tensor) -> Tensor:
        mean = torch.tensor(self.settings["mean"])[:, None, None]
        std = torch.tensor(self.settings["deviation"])[:, None, None]
        return ((images / 255 - mean) / std).contiguous(memory_format=self.memory_format)

    def conv(self, name: str, x: Tensor, stride: int = 1) -> Tensor:
        weight = self.weights[f"{name}.weight"]
        bias = self.weights.get(f"{name}.bias")
        return functional.conv2d(x, weight, bias, stride, weight.shape[2] // 2, groups=x.shape[1] // weight.shape[1])

    def linear(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def conv_batch_norm(self, prefix: str, conv_name: str, norm_name: str, x: Tensor, stride: int = 1) -> Tensor:
        conv_name = prefix + conv_name
        mean, variance, gamma, beta = (
            self.weights[f"{prefix}{norm_name}.{suffix}"]
            for suffix in ("running_mean", "running_var", "weight", "bias")
        )
        if self.is_training:
            x = self.conv(conv_name, x, stride)
            return functional.batch_norm(x, mean, variance, gamma, beta, training=gamma.requires_grad)
        if f"{conv_name}.bias" not in self.weights:
            fused = fuse_conv_bn_weights(self.weights[f"{conv_name}.weight"], None, mean, variance, 1e-5, gamma, beta)
            self.weights[f"{conv_name}.weight"], self.weights[f"{conv_name}.bias"] = fused
        return self.conv(conv_name, x, stride)

    def forward_shortcut(self, prefix: str, x: Tensor, stride: int) -> Tensor:
        if f"{prefix}downsample.0.weight" in self.weights:
            return self.conv_batch_norm(prefix, "downsample.0", "downsample.1", x, stride)
        return x[:, :, ::stride, ::stride]

    def forward_bottleneck(self, prefix: str, x: Tensor, stride: int, stride_in_1x1: bool) -> Tensor:
        """Returns the residual branch of a bottleneck block."""
        x = self.conv_batch_norm(prefix, "conv1", "bn1", x, stride if stride_in_1x1 else 1).relu_()
        x = self.conv_batch_norm(prefix, "conv2", "bn2", x, 1 if stride_in_1x1 else stride).relu_()
        return self.conv_batch_norm(prefix, "conv3", "bn3", x)

    def forward_stage(self, name: str, x: Tensor, stride: int) -> Tensor:
        stride_in_1x1 = self.settings["strides"] == "caffe" or not name.startswith(BACKBONE_PREFIX)
        block_index = 0
        while f"{name}.{block_index}.conv1.weight" in self.weights:
            prefix = f"{name}.{block_index}."
            residual = self.forward_bottleneck(prefix, x, stride, stride_in_1x1)
            x = (residual + self.forward_shortcut(prefix, x, stride)).relu_()
            stride = 1
            block_index += 1
        return x

    def forward_resnet(self, x: Tensor, stage_count: int) -> list[Tensor]:
        """Returns the outputs of `layer1` to `layer{stage_count}`."""
        x = functional.max_pool2d(self.conv_batch_norm(BACKBONE_PREFIX, "conv1", "bn1", x, 2).relu_(), 3, 2, 1)
        feature_maps = []
        for number in range(1, stage_count + 1):
            x = self.forward_stage(f"{BACKBONE_PREFIX}layer{number}", x, min(number, 2))
            feature_maps.append(x)
        return feature_maps

    def postprocess_detections(self, boxes: Tensor, scores: Tensor, score_threshold: float) -> Detections:
        """Applies per-class NMS to `boxes` `[R, K, 4]` and `scores` `[R, K]`, whose class 0 is the background."""
        box_indices, class_indices = torch.where(scores[:, 1:] > score_threshold)
        labels = class_indices + 1
        boxes = boxes[box_indices, labels]
        scores = scores[box_indices, labels]
        keep = batched_nms(boxes, scores, class_indices, self.settings["detection_nms"])[: self.settings["detections"]]
        return Detections(boxes[keep], scores[keep], labels[keep])
