"""Weight files that PyTorch wrote."""

import os
import re
from collections import OrderedDict

import h5py
import huggingface_hub
import pytest
import timm
import torch
import torchvision
from legacy_torch import save_as_python2, save_as_tar
from models.checkpoint import read_metadata
from models.faster_rcnn_fpn import load_faster_rcnn_fpn
from outputs import (
    get_error,
    join_transfer_notes,
    parse_loaded_percentage,
    parse_unused_tensor_count,
    read_config,
    read_findings,
)
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

CLASS_WEIGHT = "roi_heads.box_predictor.cls_score.weight"
BOX_WEIGHT = "roi_heads.box_predictor.bbox_pred.weight"
SHAPE_PATTERN = r"\[\d+(, \d+)*\]"


@pytest.fixture
def dataset(tmp_path):
    """Two of its three classes are COCO's."""
    directory = tmp_path / "pets"
    directory.mkdir()
    Image.new("RGB", (64, 64)).save(directory / "a.png")
    (directory / "boxes.txt").write_text("a.png,1,1,30,30,dog\na.png,31,1,60,30,Cat\na.png,1,31,30,60,axolotl\n")
    return directory


@pytest.fixture
def import_weights(run_checkrail, dataset, tmp_path):
    """A function that returns the directory of a run of zero steps from a weight file."""

    def train_zero_steps(path, *flags):
        # SGD has half of AdamW's state to write.
        flags = [*flags, "--set", "optimiser=sgd", "--steps", 0]
        run_checkrail("train", dataset, "--weights", path, *flags, "--out", tmp_path / "run")
        return tmp_path / "run"

    return train_zero_steps


@pytest.fixture
def get_mismatch_error(run_checkrail, dataset):
    """A function that returns the `weights-mismatch` error of `check` for a weight file."""

    def check_weights(path, *flags):
        [report] = run_checkrail("check", dataset, "--weights", path, *flags, "--json", expected_status=1)
        error = get_error(report)
        assert error["code"] == "weights-mismatch" and error["file"] == str(path), error
        return error

    return check_weights


def read_backbone(run_directory):
    weights = load_file(run_directory / "best.safetensors")
    return {name.removeprefix("backbone.body."): weight for name, weight in weights.items() if "body" in name}


def assert_backbone_equals(run_directory, state):
    backbone = read_backbone(run_directory)
    assert len(backbone) >= 75 and all(torch.equal(weight, state[name]) for name, weight in backbone.items())


def get_legacy_name(name):
    """Returns a tensor's name in torchvision before 0.13, which the published COCO file has."""
    if "rpn" in name:
        return name.replace("conv.0.0.", "conv.")
    return ".".join(name.rsplit(".0.", 1)) if "fpn" in name else name


def test_a_coco_detector_transfers_classes_by_name(import_weights, tmp_path):
    state = detection.fasterrcnn_resnet50_fpn(weights=None, weights_backbone=None).state_dict()
    legacy_state = {get_legacy_name(name): tensor for name, tensor in state.items()}
    assert "backbone.fpn.inner_blocks.0.weight" in legacy_state and "rpn.head.conv.weight" in legacy_state
    torch.save(legacy_state, tmp_path / "coco.pth")
    run_directory = import_weights(tmp_path / "coco.pth")
    assert "axolotl" in join_transfer_notes(read_findings(run_directory))
    weights = load_file(run_directory / "best.safetensors")
    classes = read_metadata(run_directory / "best.safetensors")["classes"]
    labels = {name.lower(): label for label, name in enumerate(classes, 1)}
    assert torch.equal(weights[CLASS_WEIGHT][[0, labels["cat"], labels["dog"]]], state[CLASS_WEIGHT][[0, 17, 18]])
    assert not any(torch.equal(weights[CLASS_WEIGHT][labels["axolotl"]], row) for row in state[CLASS_WEIGHT])
    assert torch.equal(weights[BOX_WEIGHT][4 * labels["dog"] :][:4], state[BOX_WEIGHT][72:76])
    assert read_config(run_directory)["norm_epsilon"] == 0
    assert all(torch.equal(weight, state[name]) for name, weight in weights.items() if "box_predictor" not in name)


@pytest.mark.parametrize("variant", ["zip", "legacy", "wrapped", "half", "channels-last"])
def test_a_backbone_loads_exactly(import_weights, tmp_path, variant):
    model = torchvision.models.resnet18()
    if variant == "half":
        model = model.half()
    elif variant == "channels-last":
        model = model.to(memory_format=torch.channels_last)
    state = model.state_dict()
    content = state
    if variant == "wrapped":
        content = {"epoch": 3, "state_dict": {f"module.{name}": tensor for name, tensor in state.items()}, "lr": [0.1]}
    torch.save(content, tmp_path / "backbone.pth", _use_new_zipfile_serialization=variant != "legacy")
    backbone = read_backbone(import_weights(tmp_path / "backbone.pth", "--model", "frcnn-r18-fpn"))
    assert len(backbone) == 100 and all(torch.equal(weight, state[name].float()) for name, weight in backbone.items())


def test_resnet101_has_torchvisions_layers(import_weights, get_mismatch_error, tmp_path):
    path = tmp_path / "backbone.pth"
    torch.save(torchvision.models.resnet101().state_dict(), path)
    run_directory = import_weights(path, "--model", "frcnn-r101-fpn", "--imgsz", 64)
    assert len(load_faster_rcnn_fpn("resnet101", run_directory / "best.safetensors", 64, 64).backbone.body.layer3) == 23
    assert "resnet101" in get_mismatch_error(path, "--model", "frcnn-r50-fpn", "--imgsz", 64)["message"]


def test_loading_runs_no_code(run_checkrail, tmp_path):
    class CreatesDirectoryWhenUnpickled:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    torch.save({"weight": torch.ones(2, 3), "extra": CreatesDirectoryWhenUnpickled()}, tmp_path / "model.pth")
    [listing] = run_checkrail("inspect", tmp_path / "model.pth", "--json")
    assert listing["tensors"] == {"weight": {"shape": [2, 3], "dtype": "f32"}}
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize("save_state", [save_as_python2, save_as_tar])
def test_legacy_formats_load_exactly(run_checkrail, import_weights, tmp_path, save_state):
    path = tmp_path / "backbone.pth"
    state = torchvision.models.resnet18().state_dict()
    save_state(state, path)
    reloaded = torch.load(path, weights_only=False)
    assert len(reloaded) == 102 and all(torch.equal(tensor, state[name]) for name, tensor in reloaded.items())
    assert_backbone_equals(import_weights(path, "--model", "frcnn-r18-fpn"), state)
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2])
    assert "error[bad-weights]" in run_checkrail("inspect", path, expected_status=1)


@pytest.mark.parametrize(
    ("architecture", "message_pattern"),
    [
        ("seresnet18", r"se\.fc1"),
        ("resnet26", SHAPE_PATTERN),
        ("resnet18d", SHAPE_PATTERN),
        ("mobilenetv2_050", "backbone"),
        ("resnext50_32x4d", SHAPE_PATTERN),
    ],
)
def test_unsupported_backbones_are_rejected(get_mismatch_error, tmp_path, architecture, message_pattern):
    torch.save(timm.create_model(architecture).state_dict(), tmp_path / "backbone.pth")
    for model in ["auto", "frcnn-r101-fpn"]:
        error = get_mismatch_error(tmp_path / "backbone.pth", "--model", model)
        assert re.search(message_pattern, error["message"]) and "--backbone" not in error["hint"], error


def test_timm_config_gives_the_normalization(import_weights, tmp_path):
    model = timm.create_model("resnet18", pretrained_cfg_overlay={"mean": (0.5,) * 3, "std": (0.5,) * 3})
    timm.models._hub.save_for_hf(model, tmp_path / "model", safe_serialization=True)
    run_directory = import_weights(tmp_path / "model")
    config = read_config(run_directory)
    assert config["mean"] == config["deviation"] == [0.5] * 3
    assert parse_unused_tensor_count(join_transfer_notes(read_findings(run_directory))) == 0


@pytest.mark.parametrize(("class_count", "is_frozen", "expected"), [(91, True, 0), (91, False, 1e-5), (3, True, 1e-5)])
def test_only_coco_v1_has_epsilon_zero(run_checkrail, dataset, tmp_path, class_count, is_frozen, expected):
    norm_layer = torchvision.ops.FrozenBatchNorm2d if is_frozen else nn.BatchNorm2d
    backbone = resnet_fpn_backbone(backbone_name="resnet50", weights=None, norm_layer=norm_layer, trainable_layers=5)
    torch.save(detection.FasterRCNN(backbone, class_count).state_dict(), tmp_path / "model.pth")
    flags = ["--weights", tmp_path / "model.pth", "--imgsz", 64, "--json"]
    [report] = run_checkrail("check", dataset, *flags)
    assert report["plan"]["settings"]["norm_epsilon"] == expected
    [report] = run_checkrail("check", dataset, *flags, "--set", "train_norms=true")
    assert report["plan"]["settings"]["norm_epsilon"] == 1e-5


@pytest.mark.parametrize(
    ("builder", "model_name", "unused_module", "loads_heads"),
    [
        ("fasterrcnn_resnet50_fpn_v2", "Faster R-CNN v2", "roi_heads.box_predictor", False),
        ("maskrcnn_resnet50_fpn", "Mask R-CNN", None, True),
        ("maskrcnn_resnet50_fpn_v2", "Mask R-CNN v2", "backbone.fpn", False),
        ("retinanet_resnet50_fpn", "RetinaNet", "head.classification_head", False),
    ],
)
def test_other_detectors_are_identified(import_weights, tmp_path, builder, model_name, unused_module, loads_heads):
    state = getattr(detection, builder)(weights=None, weights_backbone=None).state_dict()
    torch.save(state, tmp_path / "model.pth")
    run_directory = import_weights(tmp_path / "model.pth", "--model", "frcnn-r50-fpn")
    notes = join_transfer_notes(read_findings(run_directory))
    assert re.search(f"torchvision's {model_name}(?! v2)", notes), notes
    assert unused_module is None or unused_module in notes, notes
    assert parse_loaded_percentage(notes) < 100 and ("dog" in notes) == loads_heads, notes
    weights = load_file(run_directory / "best.safetensors")
    for name in ["backbone.fpn.layer_blocks.0.0.weight", "backbone.body.layer4.2.conv3.weight"]:
        assert torch.equal(weights[name], state[name]) == (loads_heads or "body" in name)
    if loads_heads:
        assert torch.equal(weights["roi_heads.mask_head.3.0.weight"], state["roi_heads.mask_head.3.0.weight"])


def test_an_ultralytics_checkpoint_is_identified(get_mismatch_error, tmp_path):
    """Ultralytics pickles the whole module, whose `model` attribute is a sequence of blocks."""
    block = nn.Sequential(OrderedDict(conv=nn.Conv2d(3, 16, 3, bias=False), bn=nn.BatchNorm2d(16)))
    model = nn.Sequential(OrderedDict(model=nn.Sequential(block))).half()
    torch.save({"epoch": -1, "model": model, "ema": None}, tmp_path / "best.pt")
    error = get_mismatch_error(tmp_path / "best.pt")
    assert "Ultralytics YOLO" in error["message"] and "--model" not in error["hint"]


def test_matterport_mask_rcnn_keeps_rgb_order(import_weights, tmp_path):
    state = torchvision.models.resnet50().state_dict()
    norm_variables = {
        "weight": "gamma",
        "bias": "beta",
        "running_mean": "moving_mean",
        "running_var": "moving_variance",
    }
    with h5py.File(tmp_path / "mask_rcnn.h5", "w") as file:
        for name, tensor in state.items():
            *module_path, suffix = name.split(".")
            if module_path == ["fc"] or suffix not in norm_variables:
                continue
            is_conv = tensor.dim() == 4
            keras_layer = "conv1" if is_conv else "bn_conv1"
            if len(module_path) > 1:
                stage, block_index, module = module_path[:3]
                branch = "1" if module == "downsample" else "2" + "abc"[int(module[-1]) - 1]
                block = f"{int(stage[-1]) + 1}{'abcdef'[int(block_index)]}"
                keras_layer = f"{'res' if is_conv else 'bn'}{block}_branch{branch}"
            variable = "kernel" if is_conv else norm_variables[suffix]
            file[f"{keras_layer}/{keras_layer}/{variable}:0"] = tensor.permute(2, 3, 1, 0) if is_conv else tensor
        file["mrcnn_class_logits/mrcnn_class_logits/kernel:0"] = torch.zeros(1024, 81)
    run_directory = import_weights(tmp_path / "mask_rcnn.h5")
    notes = join_transfer_notes(read_findings(run_directory))
    assert "Matterport's Mask R-CNN" in notes, notes
    assert parse_unused_tensor_count(notes) == 1 and "mrcnn_class_logits" in notes, notes
    assert_backbone_equals(run_directory, state)


def test_hub_cache_is_shared_with_huggingface_hub(run_checkrail, dataset, tmp_path, monkeypatch):
    repository = "timm/resnet18.tv_in1k"
    flags = ["--weights", repository, "--imgsz", 64]
    monkeypatch.setenv("CHECKRAIL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "rust"))
    assert "downloading" in run_checkrail("check", dataset, *flags)
    path = huggingface_hub.hf_hub_download(
        repository, "model.safetensors", cache_dir=tmp_path / "rust", local_files_only=True
    )
    expected_path = huggingface_hub.hf_hub_download(repository, "model.safetensors", cache_dir=tmp_path / "python")
    assert os.path.relpath(path, tmp_path / "rust") == os.path.relpath(expected_path, tmp_path / "python")
    assert os.readlink(path) == os.readlink(expected_path)
    assert not huggingface_hub.scan_cache_dir(tmp_path / "rust").warnings

    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "python"))
    for is_offline in ["0", "1"]:
        monkeypatch.setenv("HF_HUB_OFFLINE", is_offline)
        stderr = run_checkrail("check", dataset, *flags)
        assert re.search(r"note\[transfer\].*\d%", stderr) and "downloading" not in stderr
