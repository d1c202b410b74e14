"""What the wrappers of the DETR and RF-DETR reference implementations share.

Shapes: B images of at most H x W pixels, Q queries, K class logits, G objects.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.ops import box_convert, clip_boxes_to_image

from .structures import ImageSize, Targets

IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
# The prefix of each loss in the references. The rest of a name gives the decoder layer, or the proposals.
LOSS_PREFIXES = {"class": "loss_ce", "box_l1": "loss_bbox", "box_giou": "loss_giou"}
MASK_LOSS_PREFIXES = {"mask": "loss_mask_ce", "mask_dice": "loss_mask_dice"}


class PaddedBatch(NamedTuple):
    # `[B, 3, H, W]`, normalized, and 0 in the padding.
    pixels: Tensor
    # `[B, H, W]`, false in the padding.
    is_valid: Tensor
    # For each image, `[G, 4]` centers and sizes as fractions of that image's size.
    boxes: list[Tensor]
    # For each image, `[G]` classes from 0.
    classes: list[Tensor]
    # For each image, `[G, H, W]`. Without instance masks, G is 0.
    masks: list[Tensor]

    def to_transformers_labels(self) -> list[dict[str, Tensor]]:
        pairs = zip(self.boxes, self.classes, strict=True)
        return [{"boxes": boxes, "class_labels": classes} for boxes, classes in pairs]


def normalize_image(image: Tensor) -> Tensor:
    """`image` is `[..., 3, H, W]` in uint8."""
    return (image / 255 - IMAGENET_MEAN) / IMAGENET_STD


def pad_batch(images: Sequence[Tensor], targets: Sequence[Targets], masks_padding: bool = True) -> PaddedBatch:
    """Pads `images`, each `[3, H, W]` in uint8, at the bottom and right. Without `masks_padding`, the padding becomes
    part of each image."""
    height, width = (max(image.shape[axis] for image in images) for axis in (1, 2))
    pixels = torch.zeros(len(images), 3, height, width)
    is_valid = torch.zeros(len(images), height, width, dtype=torch.bool)
    boxes = []
    masks = []
    for index, (image, image_targets) in enumerate(zip(images, targets, strict=True)):
        size = ImageSize(*image.shape[1:])
        pixels[index, :, : size.height, : size.width] = normalize_image(image)
        instance_masks = torch.zeros(0, *size) if image_targets.instance_masks is None else image_targets.instance_masks
        masks.append(nn.functional.pad(instance_masks, (0, width - size.width, 0, height - size.height)).bool())
        size = size if masks_padding else ImageSize(height, width)
        is_valid[index, : size.height, : size.width] = True
        boxes.append(box_convert(image_targets.boxes, "xyxy", "cxcywh") / torch.tensor([size.width, size.height] * 2))
    return PaddedBatch(pixels, is_valid, boxes, [image_targets.labels - 1 for image_targets in targets], masks)


def sum_losses(
    terms: Mapping[str, Tensor], weights: Sequence[float], prefixes: Mapping[str, str] = LOSS_PREFIXES
) -> dict[str, Tensor]:
    """Sums a reference's `terms` over its layers. `weights` and the result are in the order of `prefixes`."""
    return {
        name: weight * torch.stack([term for key, term in terms.items() if key.startswith(prefix)]).sum()
        for (name, prefix), weight in zip(prefixes.items(), weights, strict=True)
    }


def format_detections(
    result: Mapping[str, Tensor], class_names: Mapping[int, str], image: Image.Image
) -> list[dict[str, Any]]:
    """Converts a reference's post-processed `result` to the `boxes` of `predict --json`, clipped to `image`.
    Like `predict`, it drops those outside the image."""
    boxes = clip_boxes_to_image(result["boxes"], (image.height, image.width))
    masks = result["masks"][:, 0].numpy() if "masks" in result else [None] * len(boxes)
    rows = zip(boxes.tolist(), result["labels"].tolist(), result["scores"].tolist(), masks, strict=True)
    return [
        {"box": [x1, y1, x2, y2], "label": class_names[label], "score": score, "mask": mask}
        for (x1, y1, x2, y2), label, score, mask in rows
        if x1 < x2 and y1 < y2
    ]


def randomize_parameters(model: nn.Module, seed: int = 0) -> None:
    """Adds noise to every parameter of a new RF-DETR `model`, so that no initial zero or identity hides an error."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_matrix = parameter.dim() > 1 and name.endswith("weight")
            std = 0.5 / parameter[0].numel() ** 0.5 if is_matrix else 0.1
            parameter.add_(std * torch.randn(parameter.shape, generator=generator))
            # Enlarges the proposals to a third of the image. Otherwise the class loss would get only IoUs near 0.
            if "enc_out_bbox_embed" in name and name.endswith("layers.2.bias"):
                parameter[2:] += 2


class SetPredictionReference(ABC):
    """A model of a reference implementation, with its criterion and its pre- and post-processing."""

    model: Any

    @abstractmethod
    def compute_losses(self, batch: PaddedBatch) -> dict[str, Tensor]:
        """Returns the weighted losses of a training step, under checkrail's names."""

    @abstractmethod
    def detect(self, image: Image.Image, score_threshold: float) -> list[dict[str, Any]]:
        """Returns the detections in `image`, as `format_detections` does."""

    @abstractmethod
    def export_onnx(self, size: ImageSize, output_path: Path) -> None:
        """Writes a graph from normalized `[B, 3, H, W]` pixels to `[B, Q, 4]` boxes and `[B, Q, K]` logits."""


class TransformersExport(nn.Module):
    """Reduces the output of a transformers detector to its boxes and logits."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        output = self.model(pixels)
        return output.pred_boxes, output.logits


class TransformersReference(SetPredictionReference):
    processor: Any

    def detect(self, image: Image.Image, score_threshold: float) -> list[dict[str, Any]]:
        with torch.inference_mode():
            output = self.model.eval()(**self.processor(images=image, return_tensors="pt"))
        [result] = self.processor.post_process_object_detection(output, score_threshold, [(image.height, image.width)])
        return format_detections(result, self.model.config.id2label, image)

    def export_onnx(self, size: ImageSize, output_path: Path) -> None:
        torch.onnx.export(
            TransformersExport(self.model).eval(),
            (torch.zeros(1, 3, *size),),
            output_path,
            input_names=["input"],
            dynamic_axes={"input": {0: "batch"}},
            dynamo=False,
        )
