"""The tuned PyTorch baseline of the detector benchmarks.

detector_step.py runs it as `pytorch_baseline.py CHECKPOINT DATA BATCH`.
"""

import random
import sys
import time
from collections.abc import Callable, Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import torch
from models.checkpoint import read_metadata
from models.factory import load_reference_detector
from models.faster_rcnn_fpn import load_faster_rcnn_fpn
from models.structures import Detections, ImageSize, Targets
from PIL import Image
from torch import Tensor
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torchvision.io import ImageReadMode, decode_image
from torchvision.models.detection import FasterRCNN
from torchvision.ops import FrozenBatchNorm2d
from torchvision.transforms.v2.functional import pil_to_tensor, resize

HAS_BF16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()


class Sample(NamedTuple):
    # `[3, H, W]` in uint8.
    image: Tensor
    targets: Targets


class TrainableModel(NamedTuple):
    compute_losses: Callable[[list[Sample]], dict[str, Tensor]]
    parameters: list[Tensor]


def read_train_names(dataset: Path) -> list[str]:
    return (dataset / "ImageSets/Main/train.txt").read_text().split()


def load_sample(dataset: Path, name: str, side: int | None, classes: list[str]) -> Sample:
    """Loads a Pascal VOC sample with a random horizontal flip, resized to `side` x `side` unless that is None."""
    image = decode_image(dataset / "JPEGImages" / f"{name}.jpg", ImageReadMode.RGB)
    objects = ElementTree.parse(dataset / "Annotations" / f"{name}.xml").findall("object")
    tags = ("xmin", "ymin", "xmax", "ymax")
    boxes = torch.tensor([[float(element.findtext(f"bndbox/{tag}", "")) for tag in tags] for element in objects])
    boxes = boxes.view(-1, 4)
    labels = torch.tensor([1 + classes.index(element.findtext("name", "")) for element in objects])
    mask = None
    if side:
        boxes *= side / torch.tensor([image.shape[2], image.shape[1]] * 2)
        image = resize(image, [side, side])
        mask_path = dataset / "SegmentationClass" / f"{name}.png"
        if mask_path.exists():
            mask = pil_to_tensor(Image.open(mask_path).resize((side, side), Image.Resampling.NEAREST))[0]
    instance_path = dataset / "SegmentationObject" / f"{name}.png"
    instance_ids = pil_to_tensor(Image.open(instance_path)) if instance_path.exists() else None
    if random.random() < 0.5:
        image = image.flip(2)
        instance_ids = None if instance_ids is None else instance_ids.flip(2)
        mask = None if mask is None else mask.flip(1)
        boxes[:, [0, 2]] = image.shape[2] - boxes[:, [2, 0]]
    has_area = (boxes[:, 2:] > boxes[:, :2]).all(1)
    object_ids = (1 + has_area.nonzero()[..., None]).to(torch.uint8)
    instance_masks = None if instance_ids is None else (instance_ids == object_ids).view(torch.uint8)
    return Sample(image, Targets(boxes[has_area], labels[has_area].long(), mask, instance_masks))


def parse_input_size(settings: dict[str, Any]) -> ImageSize:
    width, height = map(int, settings["imgsz"].split("x"))
    return ImageSize(height, width)


def load_torchvision_model(checkpoint: Path) -> FasterRCNN:
    settings = read_metadata(checkpoint)["settings"]
    size = parse_input_size(settings)
    model = load_faster_rcnn_fpn(settings["backbone"], checkpoint, size.height, size.width)
    return model.to(memory_format=torch.channels_last)


def fuse_batch_norms(model: torch.nn.Module) -> None:
    """Fuses each frozen batch norm into the convolution before it."""
    for module in [*model.modules()]:
        for (_, conv), (name, norm) in pairwise([*module.named_children()]):
            if isinstance(conv, torch.nn.Conv2d) and isinstance(norm, FrozenBatchNorm2d):
                conv.weight, conv.bias = fuse_conv_bn_weights(
                    conv.weight, None, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
                )
                setattr(module, name, torch.nn.Identity())


def create_predictor(checkpoint: Path, score_threshold: float) -> Callable[[Path], Detections]:
    """Returns a function from an image file to its detections."""
    settings = read_metadata(checkpoint)["settings"]
    is_fpn = settings["model"].endswith("fpn")
    if is_fpn:
        torchvision_model = load_torchvision_model(checkpoint).eval()
        torchvision_model.roi_heads.score_thresh = score_threshold
        fuse_batch_norms(torchvision_model)
    else:
        detector = load_reference_detector(checkpoint)
        detector.eval()

    def predict(path: Path) -> Detections:
        images = resize(decode_image(path, ImageReadMode.RGB), list(parse_input_size(settings)))[None]
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16, enabled=HAS_BF16):
            if not is_fpn:
                return detector.detect(images, score_threshold)
            [output] = torchvision_model(images / 255)
            return Detections(output["boxes"], output["scores"], output["labels"])

    return predict


def compute_torchvision_losses(model: FasterRCNN, samples: list[Sample]) -> dict[str, Tensor]:
    images = [sample.image / 255 for sample in samples]
    targets = [{"boxes": sample.targets.boxes, "labels": sample.targets.labels} for sample in samples]
    for target, sample in zip(targets, samples, strict=True):
        if sample.targets.instance_masks is not None:
            target["masks"] = sample.targets.instance_masks
    losses: dict[str, Tensor] = model(images, targets)
    assert ("loss_mask" in losses) == ("masks" in targets[0]), "the model and the data must both have masks, or neither"
    return losses


def load_trainable_model(model_name: str, checkpoint: Path) -> TrainableModel:
    if model_name.endswith("fpn"):
        model = load_torchvision_model(checkpoint).train()
        return TrainableModel(lambda samples: compute_torchvision_losses(model, samples), [*model.parameters()])
    detector = load_reference_detector(checkpoint)

    def compute_losses(samples: list[Sample]) -> dict[str, Tensor]:
        images = torch.stack([sample.image for sample in samples])
        return detector.compute_losses(images, [sample.targets for sample in samples])

    return TrainableModel(compute_losses, [*detector.weights.values()])


def create_optimizer(parameters: Iterable[Tensor]) -> torch.optim.SGD:
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    return torch.optim.SGD(trainable, lr=1e-4, momentum=0.9, weight_decay=1e-4, fused=True)


def time_steps(checkpoint: Path, dataset: Path, batch_size: int) -> None:
    """Takes a training step for each line of standard input, and prints its seconds."""
    random.seed(0)
    names = read_train_names(dataset)
    metadata = read_metadata(checkpoint)
    model_name = metadata["settings"]["model"]
    model = load_trainable_model(model_name, checkpoint)
    side = None if model_name.startswith("frcnn") else parse_input_size(metadata["settings"]).height
    optimizer = create_optimizer(model.parameters)
    for _ in sys.stdin:
        start_time = time.perf_counter()
        samples = [load_sample(dataset, name, side, metadata["classes"]) for name in random.sample(names, batch_size)]
        with torch.autocast("cpu", torch.bfloat16, enabled=HAS_BF16):
            losses = model.compute_losses(samples)
        optimizer.zero_grad()
        torch.autograd.backward(torch.stack(list(losses.values())).sum())
        optimizer.step()
        print(time.perf_counter() - start_time, flush=True)


if __name__ == "__main__":
    time_steps(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
