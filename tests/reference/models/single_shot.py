"""The single-shot detectors: SSD on MobileNet v1, and BlitzNet."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models.detection._utils import BoxCoder
from torchvision.ops import box_iou, clip_boxes_to_image

from .detector import BACKBONE_PREFIX, Detector
from .ops import flatten_anchor_outputs, generate_anchors, resize_bilinear_legacy
from .structures import Detections, Targets

BOX_CODER = BoxCoder((10, 10, 5, 5))
MOBILENET_BLOCK_COUNTS = [1, 2, 2, 6, 2]
IGNORE_LABEL = 255


class FeaturePyramid(NamedTuple):
    # By the name of each level's predictor, from the finest level.
    feature_maps: dict[str, Tensor]
    # As fractions of the image's side: one for each level, and one more for the last level's interpolated anchor.
    anchor_scales: list[float]


@dataclass
class HeadOutput:
    feature_maps: list[Tensor]
    # `[A, 4]`
    anchors: Tensor
    # `[B, A, 4]`
    deltas: Tensor
    # `[B, A, K]`
    logits: Tensor


def compute_anchor_sizes(scale: float, next_scale: float) -> list[tuple[float, float]]:
    """Returns the `(width, height)` of a level's anchors, as fractions of the image's side."""
    interpolated_scale = (scale * next_scale) ** 0.5
    sizes = [(scale * ratio**0.5, scale / ratio**0.5) for ratio in (1, 2, 1 / 2, 3, 1 / 3)]
    return [*sizes, (interpolated_scale, interpolated_scale)]


class SingleShotDetector(Detector):
    @property
    def is_ssd(self) -> bool:
        return bool(self.settings["model"] == "ssd-mobilenet-v1")

    def conv_batch_norm_relu6(self, prefix: str, conv_name: str, norm_name: str, x: Tensor, stride: int = 1) -> Tensor:
        return functional.relu6(self.conv_batch_norm(prefix, conv_name, norm_name, x, stride), True)

    def forward_mobilenet(self, x: Tensor) -> FeaturePyramid:
        x = self.conv_batch_norm_relu6(BACKBONE_PREFIX, "conv_stem", "bn1", x, 2)
        outputs = []
        for stage_index, block_count in enumerate(MOBILENET_BLOCK_COUNTS):
            for block_index in range(block_count):
                prefix = f"{BACKBONE_PREFIX}blocks.{stage_index}.{block_index}."
                x = self.conv_batch_norm_relu6(prefix, "conv_dw", "bn1", x, 2 if stage_index and not block_index else 1)
                x = self.conv_batch_norm_relu6(prefix, "conv_pw", "bn2", x)
            outputs.append(x)
        for extra_index in range(4):
            x = self.conv_batch_norm_relu6(f"neck.extra.{extra_index}.", "conv1", "bn1", x)
            x = self.conv_batch_norm_relu6(f"neck.extra.{extra_index}.", "conv2", "bn2", x, 2)
            outputs.append(x)
        feature_maps = {str(level): feature_map for level, feature_map in enumerate(outputs[3:])}
        return FeaturePyramid(feature_maps, [0.2, 0.35, 0.5, 0.65, 0.8, 0.95, 1])

    def forward_blitznet(self, x: Tensor) -> FeaturePyramid:
        last_stage = 8 if self.settings["model"] == "blitznet512" else 7
        outputs = self.forward_resnet(x, 4)
        for number in range(5, last_stage + 1):
            outputs.append(self.forward_stage(f"neck.down.{number}", outputs[-1], 2))
        x = outputs[-1]
        feature_maps: dict[str, Tensor] = {}
        for number in range(len(outputs) - 1, 0 if self.settings["stride4"] else 1, -1):
            prefix = f"neck.up.{number}."
            skip = outputs[number - 1]
            upsampled = resize_bilinear_legacy(x, skip.shape[2])
            shortcut = self.forward_shortcut(prefix, upsampled, 1)
            x = (self.forward_bottleneck(prefix, torch.cat([upsampled, skip], 1), 1, True) + shortcut).relu_()
            feature_maps = {str(number): x} | (feature_maps or {"pooled": shortcut.mean((2, 3), keepdim=True)})
        level_count = len(feature_maps)
        first_scale, min_scale = {6: (0.1, 0.2), 7: (0.04, 0.1), 8: (0.02, 0.08)}[level_count]
        scales = [min_scale + level * (0.95 - min_scale) / (level_count - 2) for level in range(level_count)]
        return FeaturePyramid(feature_maps, [first_scale, *scales])

    def forward_segmentation_head(self, feature_maps: list[Tensor]) -> Tensor:
        """Returns `[B, K, H, W]` logits at the size of the finest level."""
        side = feature_maps[0].shape[2]
        upsampled = [
            functional.interpolate(self.conv(f"segment.{level}", x).relu_(), side)
            for level, x in enumerate(feature_maps)
        ]
        return self.conv(f"segment.{len(feature_maps)}", torch.cat(upsampled, 1)).float()

    def forward(self, images: Tensor) -> HeadOutput:
        forward_pyramid = self.forward_mobilenet if self.is_ssd else self.forward_blitznet
        feature_maps, scales = forward_pyramid(self.normalize_images(images))
        sizes = [compute_anchor_sizes(scale, next_scale) for scale, next_scale in pairwise(scales)]
        if self.is_ssd:
            sizes[0] = [(0.1, 0.1), *sizes[0][1:3]]
        level_anchors = []
        for level_sizes, x in zip(sizes, feature_maps.values(), strict=True):
            centers = (torch.arange(x.shape[2]) + 0.5) / x.shape[2]
            level_anchors.append(generate_anchors(torch.tensor(level_sizes), centers, centers))
        anchors = images.shape[2] * torch.cat(level_anchors)
        deltas = [flatten_anchor_outputs(self.conv(f"head.offsets.{name}", x), 4) for name, x in feature_maps.items()]
        logits = [
            self.conv(f"head.logits.{name}", x).permute(0, 2, 3, 1).flatten(1) for name, x in feature_maps.items()
        ]
        return HeadOutput(
            feature_maps=[*feature_maps.values()],
            anchors=anchors,
            deltas=torch.cat(deltas, 1),
            logits=torch.cat(logits, 1).float().view(len(images), len(anchors), -1),
        )

    def detect(self, images: Tensor, score_threshold: float) -> Detections:
        output = self.forward(images)
        [deltas] = output.deltas
        [logits] = output.logits
        boxes = clip_boxes_to_image(BOX_CODER.decode_single(deltas, output.anchors), images.shape[2:])
        scores = logits.sigmoid() if self.settings["sigmoid"] else logits.softmax(1)
        detections = self.postprocess_detections(boxes[:, None].expand(*scores.shape, 4), scores, score_threshold)
        if self.settings["segment"]:
            mask_logits = self.forward_segmentation_head(output.feature_maps)
            detections.mask = functional.interpolate(mask_logits, images.shape[2:], mode="bilinear").argmax(1)
        return detections

    def compute_class_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Mines hard negatives in each image for SSD, and in the whole batch for BlitzNet."""
        if self.is_ssd:
            one_hot = functional.one_hot(labels, logits.shape[2]).float()
            losses = functional.binary_cross_entropy_with_logits(logits, one_hot, reduction="none").sum(2)
        else:
            losses = functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(labels)
        positive_counts = (labels > 0).sum(1)
        negative_counts = torch.where(positive_counts > 0, 3 * positive_counts, 16).tolist()
        negative_losses = losses.masked_fill(labels > 0, 0)
        if not self.is_ssd:
            negative_losses = negative_losses.flatten()[None]
            negative_counts = [sum(negative_counts)]
        hard_negative_losses = [
            candidates.topk(min(count, len(candidates))).values
            for candidates, count in zip(negative_losses, negative_counts, strict=True)
        ]
        return (losses[labels > 0].sum() + torch.cat(hard_negative_losses).sum()) / positive_counts.sum()

    def compute_segmentation_loss(self, feature_maps: list[Tensor], targets: list[Targets], side: int) -> Tensor:
        ignored_mask = torch.full((side, side), IGNORE_LABEL, dtype=torch.uint8)
        masks = torch.stack([ignored_mask if target.mask is None else target.mask for target in targets])
        labels = functional.interpolate(masks[:, None], feature_maps[0].shape[2])[:, 0].long()
        return functional.cross_entropy(self.forward_segmentation_head(feature_maps), labels, ignore_index=IGNORE_LABEL)

    def compute_losses(self, images: Tensor, targets: list[Targets], samples: Any = None) -> dict[str, Tensor]:
        output = self.forward(images)
        labels = torch.zeros(output.logits.shape[:2], dtype=torch.long)
        image_errors = []
        for image_index, target in enumerate(targets):
            if not len(target.boxes):
                continue
            ious = box_iou(target.boxes, output.anchors)
            if samples:
                # The anchors that contain a small box tie up to rounding error, so checkrail's positives win ties.
                sampled_anchors = samples["anchors"][image_index]
                ious[:, [anchor["index"] for anchor in sampled_anchors if anchor["target_index"] is not None]] *= (
                    1 + 1e-5
                )
            max_ious, gt_indices = ious.max(0)
            best_anchor_indices = ious.argmax(1)
            max_ious[best_anchor_indices] = 1
            gt_indices[best_anchor_indices] = torch.arange(len(ious))
            is_positive = max_ious >= 0.5
            labels[image_index, is_positive] = target.labels[gt_indices[is_positive]]
            target_deltas = BOX_CODER.encode_single(target.boxes[gt_indices[is_positive]], output.anchors[is_positive])
            image_errors.append(output.deltas[image_index, is_positive] - target_deltas)
        errors = torch.cat(image_errors)
        losses = {
            "class": self.compute_class_loss(output.logits, labels),
            "box": functional.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="sum") / (labels > 0).sum(),
        }
        if self.settings["segment"]:
            losses["segment"] = self.compute_segmentation_loss(output.feature_maps, targets, images.shape[2])
        return losses
