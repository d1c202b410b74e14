"""Faster R-CNN on one stride-16 feature map of ResNet (C4) or VGG16, in the variants of three trainers."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models.detection._utils import BalancedPositiveNegativeSampler, BoxCoder, Matcher
from torchvision.ops import box_iou, clip_boxes_to_image, nms

from .detector import BACKBONE_PREFIX, Detector
from .ops import compute_bilinear_weights, flatten_anchor_outputs, generate_anchors
from .structures import Detections, ImageSize, Targets

# The indices of the convolutions in torchvision's `features`, for each stage.
VGG_STAGES = [[0, 2], [5, 7], [10, 12, 14], [17, 19, 21], [24, 26, 28]]
SQRT_2 = 2**0.5


@dataclass
class VariantConfig:
    # `(width, height)` in pixels.
    anchor_sizes: list[tuple[float, float]]
    anchor_offset: int
    rpn_coder_weights: tuple[int, ...]
    box_coder_weights: tuple[int, ...]
    rpn_smooth_l1_beta: float
    box_loss_weight: int
    train_proposal_count: int
    rois_per_image: int
    roi_positive_fraction: float


# By the value of the setting `like`.
VARIANTS = {
    "od-api": VariantConfig(
        anchor_sizes=[
            (side * factor, side / factor) for factor in (1 / SQRT_2, 1, SQRT_2) for side in (64, 128, 256, 512)
        ],
        anchor_offset=0,
        rpn_coder_weights=(10, 10, 5, 5),
        box_coder_weights=(10, 10, 5, 5),
        rpn_smooth_l1_beta=1,
        box_loss_weight=2,
        train_proposal_count=300,
        rois_per_image=64,
        roi_positive_fraction=0.25,
    ),
    "tf-faster-rcnn": VariantConfig(
        anchor_sizes=[
            (width * scale, height * scale) for width, height in ((23, 12), (16, 16), (11, 22)) for scale in (8, 16, 32)
        ],
        anchor_offset=8,
        rpn_coder_weights=(1, 1, 1, 1),
        box_coder_weights=(10, 10, 5, 5),
        rpn_smooth_l1_beta=1 / 9,
        box_loss_weight=1,
        train_proposal_count=2000,
        rois_per_image=256,
        roi_positive_fraction=0.25,
    ),
    "keras-frcnn": VariantConfig(
        anchor_sizes=[(side * factor, side / factor) for side in (128, 256, 512) for factor in (1, 1 / SQRT_2, SQRT_2)],
        anchor_offset=8,
        rpn_coder_weights=(4, 4, 4, 4),
        box_coder_weights=(8, 8, 4, 4),
        rpn_smooth_l1_beta=1,
        box_loss_weight=1,
        train_proposal_count=300,
        rois_per_image=32,
        roi_positive_fraction=0.5,
    ),
}


@dataclass
class RpnOutput:
    # `[B, C, H, W]`
    features: Tensor
    # `[B, A, 1]`
    logits: Tensor
    # `[B, A, 4]`
    deltas: Tensor
    # `[A, 4]`
    anchors: Tensor
    # `[A, 4]`: the boxes that `deltas` are relative to. The Object Detection API clips its anchors for this.
    reference_boxes: Tensor
    proposals: list[Tensor]


class BoxHeadOutput(NamedTuple):
    # `[R, K]`
    logits: Tensor
    # `[R, K, 4]`
    deltas: Tensor


class LossInputs(NamedTuple):
    """The values at the sampled anchors and RoIs, which are concatenated over the batch."""

    rpn_logits: Tensor
    rpn_labels: Tensor
    # Predicted minus target deltas, at the positive anchors.
    rpn_errors: Tensor
    roi_features: Tensor
    roi_labels: Tensor
    roi_target_deltas: Tensor


def sample_matches(matches: Tensor, count: int, positive_fraction: float) -> Tensor:
    """Returns the indices of up to `count` random positives and negatives among a `Matcher`'s `matches`."""
    labels = torch.where(matches == Matcher.BETWEEN_THRESHOLDS, -1, (matches >= 0).long())
    [is_positive], [is_negative] = BalancedPositiveNegativeSampler(count, positive_fraction)([labels])
    return torch.where(is_positive | is_negative)[0]


class FasterRcnnC4(Detector):
    @property
    def variant(self) -> str:
        return str(self.settings["like"])

    @property
    def config(self) -> VariantConfig:
        return VARIANTS[self.variant]

    @property
    def is_vgg(self) -> bool:
        return bool(self.settings["backbone"] == "vgg16")

    def forward_backbone(self, x: Tensor) -> Tensor:
        if not self.is_vgg:
            return self.forward_resnet(x, 3)[-1]
        for stage_index, conv_indices in enumerate(VGG_STAGES):
            x = functional.max_pool2d(x, 2) if stage_index else x
            for conv_index in conv_indices:
                x = self.conv(f"{BACKBONE_PREFIX}features.{conv_index}", x).relu_()
        return x

    def forward_rpn(self, images: Tensor, post_nms_count: int) -> RpnOutput:
        image_size = ImageSize(*images.shape[2:])
        is_od_api = self.variant == "od-api"
        features = self.forward_backbone(self.normalize_images(images))
        hidden = self.conv("rpn.head.conv.0.0", features).clamp(0, 6 if is_od_api else None)
        logits = flatten_anchor_outputs(self.conv("rpn.head.cls_logits", hidden), 1)
        deltas = flatten_anchor_outputs(self.conv("rpn.head.bbox_pred", hidden), 4)
        centers = [16.0 * torch.arange(length) + self.config.anchor_offset for length in features.shape[2:]]
        anchors = generate_anchors(torch.tensor(self.config.anchor_sizes), *centers)
        reference_boxes = clip_boxes_to_image(anchors, image_size) if is_od_api else anchors
        pre_nms_count = len(anchors)
        if self.variant == "tf-faster-rcnn":
            pre_nms_count = min(pre_nms_count, 12_000 if self.is_training else 6000)
        proposals = []
        for image_logits, image_deltas in zip(logits.detach(), deltas.detach(), strict=True):
            scores, indices = image_logits[:, 0].topk(pre_nms_count)
            coder = BoxCoder(self.config.rpn_coder_weights)
            boxes = clip_boxes_to_image(
                coder.decode_single(image_deltas[indices], reference_boxes[indices]), image_size
            )
            proposals.append(boxes[nms(boxes, scores, 0.7)[:post_nms_count]])
        return RpnOutput(features, logits, deltas, anchors, reference_boxes, proposals)

    def extract_roi_features(self, features: Tensor, rois: Tensor, image_size: ImageSize) -> Tensor:
        """Samples one image's `[C, H, W]` `features` bilinearly in each of `rois`, as two matrix products."""
        side = 7 if self.variant == ("keras-frcnn" if self.is_vgg else "tf-faster-rcnn") else 14
        axis_weights = []
        for axis, length in enumerate(features.shape[1:]):
            scale = (length - 1) / image_size[axis] if self.variant == "od-api" else 1 / 16
            start = scale * rois[:, [1 - axis]]
            end = scale * rois[:, [3 - axis]]
            if self.variant == "keras-frcnn":
                coordinates = (start + torch.arange(side) * (end - start) / side).minimum(end - 1).maximum(start)
                axis_weights.append(compute_bilinear_weights(coordinates.clamp(max=length - 1), length))
            else:
                coordinates = start + torch.arange(side) * (end - start) / (side - 1)
                is_inside = (coordinates < length - 0.9999)[..., None]
                axis_weights.append(compute_bilinear_weights(coordinates, length) * is_inside)
        y_weights, x_weights = axis_weights
        rows = y_weights.flatten(0, 1) @ features.permute(1, 2, 0).flatten(1)
        sampled = (x_weights[:, None] @ rows.view(len(rois), side, features.shape[2], -1)).permute(0, 3, 1, 2)
        return functional.max_pool2d(sampled, 2) if side == 14 and self.variant != "keras-frcnn" else sampled

    def forward_box_head(self, x: Tensor) -> BoxHeadOutput:
        if self.is_vgg:
            for layer in ("fc6", "fc7"):
                x = self.linear(f"roi_heads.box_head.{layer}", x.flatten(1)).relu()
                x = functional.dropout(x, self.settings["dropout"], self.is_training)
        else:
            stride = 2 if self.variant == "keras-frcnn" else 1
            x = self.forward_stage(f"{BACKBONE_PREFIX}layer4", x, stride).mean((2, 3))
        logits = self.linear("roi_heads.box_predictor.cls_score", x).float()
        deltas = self.linear("roi_heads.box_predictor.bbox_pred", x).float()
        return BoxHeadOutput(logits, deltas.view(len(x), -1, 4))

    def detect(self, images: Tensor, score_threshold: float) -> Detections:
        image_size = ImageSize(*images.shape[2:])
        rpn = self.forward_rpn(images, self.settings["proposals"])
        [rois] = rpn.proposals
        logits, deltas = self.forward_box_head(self.extract_roi_features(rpn.features[0], rois, image_size))
        boxes = BoxCoder(self.config.box_coder_weights).decode_single(deltas.flatten(1), rois).view_as(deltas)
        return self.postprocess_detections(clip_boxes_to_image(boxes, image_size), logits.softmax(1), score_threshold)

    def gather_loss_inputs(
        self, rpn: RpnOutput, image_index: int, image_size: ImageSize, targets: Targets, samples: Any
    ) -> LossInputs:
        anchor_matches = Matcher(0.7, 0.3, allow_low_quality_matches=True)(box_iou(targets.boxes, rpn.anchors))
        roi_matcher = Matcher(0.5, 0.5)
        candidates = torch.cat([rpn.proposals[image_index], targets.boxes])
        if samples:
            sampled_anchors = samples["anchors"][image_index]
            anchor_indices = torch.tensor([anchor["index"] for anchor in sampled_anchors])
            rois = torch.tensor([roi["rect"] for roi in samples["rois"][image_index]])
            is_positive = [anchor["target_index"] is not None for anchor in sampled_anchors]
            assert (anchor_matches[anchor_indices] >= 0).tolist() == is_positive
            assert (torch.cdist(rois, candidates, p=torch.inf).amin(1) < 0.1).float().mean() > 0.9
        else:
            anchor_indices = sample_matches(anchor_matches, 256, 0.5)
            matches = roi_matcher(box_iou(targets.boxes, candidates))
            rois = candidates[sample_matches(matches, self.config.rois_per_image, self.config.roi_positive_fraction)]
        positive_indices = anchor_indices[anchor_matches[anchor_indices] >= 0]
        rpn_target_deltas = BoxCoder(self.config.rpn_coder_weights).encode_single(
            targets.boxes[anchor_matches[positive_indices]], rpn.reference_boxes[positive_indices]
        )
        roi_matches = roi_matcher(box_iou(targets.boxes, rois))
        gt_indices = roi_matches.clamp(min=0)
        # tf-faster-rcnn counts both end pixels in a width or height.
        reference_rois = rois + torch.tensor([0, 0, 1, 1]) * (self.variant == "tf-faster-rcnn")
        box_coder = BoxCoder(self.config.box_coder_weights)
        return LossInputs(
            rpn_logits=rpn.logits[image_index, anchor_indices, 0],
            rpn_labels=(anchor_matches[anchor_indices] >= 0).float(),
            rpn_errors=rpn.deltas[image_index, positive_indices] - rpn_target_deltas,
            roi_features=self.extract_roi_features(rpn.features[image_index], rois, image_size),
            roi_labels=torch.where(roi_matches >= 0, targets.labels[gt_indices], 0),
            roi_target_deltas=box_coder.encode_single(targets.boxes[gt_indices], reference_rois),
        )

    def compute_box_loss(self, errors: Tensor, beta: float, sample_count: int) -> Tensor:
        total = functional.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="sum", beta=beta)
        normalizer = errors.numel() if self.variant == "keras-frcnn" else sample_count
        return self.config.box_loss_weight * total / normalizer

    def compute_losses(self, images: Tensor, targets: list[Targets], samples: Any = None) -> dict[str, Tensor]:
        image_size = ImageSize(*images.shape[2:])
        rpn = self.forward_rpn(images, self.config.train_proposal_count)
        per_image = [
            self.gather_loss_inputs(rpn, image_index, image_size, image_targets, samples)
            for image_index, image_targets in enumerate(targets)
        ]
        inputs = LossInputs(*(torch.cat(field) for field in zip(*per_image, strict=True)))
        logits, deltas = self.forward_box_head(inputs.roi_features)
        labels = inputs.roi_labels
        errors = (deltas[torch.arange(len(labels)), labels] - inputs.roi_target_deltas)[labels > 0]
        return {
            "rpn_class": functional.binary_cross_entropy_with_logits(inputs.rpn_logits, inputs.rpn_labels),
            "rpn_box": self.compute_box_loss(inputs.rpn_errors, self.config.rpn_smooth_l1_beta, len(inputs.rpn_logits)),
            "class": functional.cross_entropy(logits, labels),
            "box": self.compute_box_loss(errors, 1, len(labels)),
        }
