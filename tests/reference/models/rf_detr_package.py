"""RF-DETR in the rfdetr package."""

import runpy
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import rfdetr
import torch
from PIL import Image
from rfdetr import config as configs
from rfdetr._namespace import _namespace_from_configs
from rfdetr.models.lwdetr import build_criterion_from_config, build_model_from_config
from rfdetr.utilities.tensors import NestedTensor
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor

from .set_prediction import (
    LOSS_PREFIXES,
    MASK_LOSS_PREFIXES,
    PaddedBatch,
    SetPredictionReference,
    format_detections,
    normalize_image,
    randomize_parameters,
    sum_losses,
)
from .structures import ImageSize

# The package's class layers have one more row than there are classes. Training drives its logit far below zero.
UNUSED_ROW_BIAS = -30.0


class Hyperparameters(NamedTuple):
    learning_rate: float
    weight_decay: float


def get_class_name(size: str) -> str:
    return "RFDETR" + size.title().replace("-", "")


def create_config(size: str, **overrides: Any) -> Any:
    """`size` is `nano`, `small`, `medium`, `base` or `seg-SIZE`. Only `base` loads facebook/dinov2-small."""
    with warnings.catch_warnings(action="ignore", category=configs.PretrainWeightsCompatibilityWarning):
        return getattr(configs, f"{get_class_name(size)}Config")(pretrain_weights=None, device="cpu", **overrides)


class RfDetrPackageReference(SetPredictionReference):
    def __init__(self, size: str, class_names: list[str], **overrides: Any) -> None:
        self.size = size
        self.class_names = class_names
        self.config = create_config(size, num_classes=len(class_names), **overrides)
        config_type = configs.SegmentationTrainConfig if self.config.segmentation_head else configs.TrainConfig
        self.train_config = config_type(dataset_dir=".", class_names=class_names)
        torch.manual_seed(0)
        self.model = build_model_from_config(self.config, self.train_config)
        self.criterion, self.postprocess = build_criterion_from_config(self.config, self.train_config)

    def randomize(self, keeps_vit: bool = False) -> None:
        modules = [self.model.backbone[0].projector] if keeps_vit else [self.model.backbone]
        modules += [module for name, module in self.model.named_children() if name != "backbone"]
        randomize_parameters(torch.nn.ModuleList(modules))
        for layer in [self.model.class_embed, *self.model.transformer.enc_out_class_embed]:
            layer.bias.data[-1] = UNUSED_ROW_BIAS

    def save_checkpoint(self, path: Path) -> None:
        """Writes the entries that describe the model in the package's `checkpoint_best_total.pth`."""
        description = {
            "args": self.train_config.model_dump(mode="json"),
            "model_name": get_class_name(self.size),
            "model_config": self.config.model_dump(),
        }
        torch.save({"model": self.model.state_dict(), **description}, path)

    def get_hyperparameters(self) -> dict[str, Hyperparameters]:
        """Returns those of the package's parameter groups, by parameter name."""
        # Importing `rfdetr.training` needs PyTorch Lightning, which this one file of it does not.
        get_groups = runpy.run_path(str(Path(rfdetr.__file__).parent / "training/param_groups.py"))["get_param_dict"]
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        return {
            names[parameter]: Hyperparameters(group["lr"], group.get("weight_decay", self.train_config.weight_decay))
            for group in get_groups(_namespace_from_configs(self.config, self.train_config), self.model)
            for parameter in group["params"]
        }

    def compute_losses(self, batch: PaddedBatch) -> dict[str, Tensor]:
        output = self.model.train()(NestedTensor(batch.pixels, ~batch.is_valid, bool(batch.is_valid.all())))
        pairs = zip(batch.boxes, batch.classes, strict=True)
        targets = [{"boxes": boxes, "labels": classes} for boxes, classes in pairs]
        prefixes = LOSS_PREFIXES
        if self.config.segmentation_head:
            targets = [{**target, "masks": masks} for target, masks in zip(targets, batch.masks, strict=True)]
            prefixes = LOSS_PREFIXES | MASK_LOSS_PREFIXES
        weights = [self.criterion.weight_dict[prefix] for prefix in prefixes.values()]
        return sum_losses(self.criterion(output, targets), weights, prefixes)

    def detect(self, image: Image.Image, score_threshold: float) -> list[dict[str, Any]]:
        """`image` is not resized, so it must have the model's input size."""
        with torch.inference_mode():
            output = self.model.eval()(normalize_image(pil_to_tensor(image))[None])
            [result] = self.postprocess(output, torch.tensor([[image.height, image.width]]), score_threshold)
        return format_detections(result, dict(enumerate(self.class_names)), image)

    def export_onnx(self, size: ImageSize, output_path: Path) -> None:
        """Uses the package's exporter, which leaves `model` in its export mode."""
        from rfdetr.export._onnx.exporter import OnnxConfig, OnnxExporter
        from rfdetr.export.prepare import prepare_export_graph

        graph = prepare_export_graph(self.model, self.config, shape=size, device="cpu", dynamic_batch=True)
        exporter = OnnxExporter(OnnxConfig(output_dir=output_path.parent, dynamic_batch=True, verbose=False))
        exporter(graph).rename(output_path)
