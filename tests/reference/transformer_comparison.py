"""The inputs and assertions that the DETR and RF-DETR tests share."""

import re

import numpy
import pytest
import torch
from gradient_comparison import TokenReluMaskOverride, compute_max_relative_error, decode_target_masks, dump_step
from models.set_prediction import pad_batch
from models.structures import Targets
from PIL import Image
from scipy.optimize import linear_sum_assignment
from torchvision.transforms.v2.functional import pil_to_tensor

MAX_BOX_DISTANCE = 0.5
MAX_RELATIVE_ERROR = 1e-3
# These train every layer from step 0.
UNFROZEN_FLAGS = ["--set=class_layer_steps=0", "--set=unfreeze_step=0", "--set=frozen_stages=0"]
# In alphabetical order, which is not COCO's.
CLASS_NAMES = ["bicycle", "dog", "person"]
# The YOLO labels of each training image. The last has no objects.
YOLO_LABELS = [
    "2 0.52 0.45 0.36 0.5\n0 0.3 0.7 0.4 0.33\n2 0.85 0.2 0.11 0.17\n",
    "1 0.47 0.55 0.7 0.62\n",
    "",
]


def write_photos(data_root, sizes, output_directory):
    """Writes a photo at each `(width, height)` of `sizes` as PNG, so that both sides decode the same pixels."""
    output_directory.mkdir(exist_ok=True)
    sources = sorted((data_root / "voc100/images").iterdir())[10:]
    paths = [output_directory / f"{index}.png" for index in range(len(sizes))]
    for source, size, path in zip(sources, sizes, paths, strict=False):
        Image.open(source).convert("RGB").resize(size).save(path)
    return paths


def write_dataset(data_root, sizes, output_directory):
    for path, labels in zip(write_photos(data_root, sizes, output_directory), YOLO_LABELS, strict=True):
        path.with_suffix(".txt").write_text(labels)
    (output_directory / "classes.txt").write_text("\n".join(CLASS_NAMES))
    return output_directory


def rename_tensors(tensors, substitutions):
    """Applies each `pattern: replacement` of `substitutions`, in order, to the keys of `tensors`."""
    renamed = {}
    for name, tensor in tensors.items():
        for pattern, replacement in substitutions.items():
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor
    assert len(renamed) == len(tensors)
    return renamed


def assert_equal_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    assert [name for name, tensor in expected.items() if not torch.equal(actual[name], tensor)] == []


def assert_same_detections(actual, expected, score_threshold):
    """Pairs `actual` with the detections of `expected` above `score_threshold`, and returns the largest score
    difference. Both are lists as in `predict --json`."""
    expected = [detection for detection in expected if detection["score"] > score_threshold]
    assert len(actual) == len(expected) >= 5
    distances = numpy.array(
        [[numpy.abs(numpy.subtract(row["box"], column["box"])).max() for column in expected] for row in actual]
    )
    is_other_label = numpy.array([[row["label"] != column["label"] for column in expected] for row in actual])
    costs = distances + 1e6 * is_other_label
    rows, columns = linear_sum_assignment(costs)
    print(f"{len(actual)} detections within {costs[rows, columns].max():.1e} px")
    assert costs[rows, columns].max() < MAX_BOX_DISTANCE
    return max(abs(actual[row]["score"] - expected[column]["score"]) for row, column in zip(rows, columns, strict=True))


def select_score_threshold(detections, min_count, max_count):
    """Returns a threshold in the widest gap between scores, so that rounding error moves no detection across it."""
    scores = sorted((detection["score"] for detection in detections), reverse=True)[min_count - 1 : max_count + 1]
    index = numpy.diff(scores).argmin()
    return (scores[index] + scores[index + 1]) / 2


def assert_same_step(run_directory, dataset, reference, convert_gradients, zero_gradient_pattern, masks_padding=True):
    """Compares the losses and gradients of a step on all of `dataset`.

    `convert_gradients` gives the reference's gradients checkrail's names and layouts. Those whose names match
    `zero_gradient_pattern` are zero in exact arithmetic, so they have no relative error, and must be negligible.
    """
    step = dump_step(run_directory, dataset, run_directory / "step", "precision=f32")
    images = [pil_to_tensor(Image.open(path)) for path in sorted(dataset.glob("*.png"))]
    targets = [
        Targets(
            torch.tensor(target["boxes"]).view(-1, 4),
            torch.tensor(target["classes"]).long() + 1,
            instance_masks=decode_target_masks(target),
        )
        for target in step.targets
    ]
    assert [len(image_targets.boxes) for image_targets in targets] == [3, 1, 0]
    with TokenReluMaskOverride(step.relu_outputs) as override:
        losses = reference.compute_losses(pad_batch(images, targets, masks_padding))
        sum(losses.values()).backward()
    expected_losses = {name: loss.item() for name, loss in losses.items()}
    assert step.losses == pytest.approx(expected_losses, rel=MAX_RELATIVE_ERROR)

    parameters = reference.model.named_parameters()
    expected = convert_gradients({name: tensor.grad for name, tensor in parameters if tensor.grad is not None})
    actual = dict(step.gradients)
    negligible_norm = 1e-6 * torch.stack([gradient.norm() for gradient in expected.values()]).norm()
    for name in [name for name in expected if re.search(zero_gradient_pattern, name)]:
        assert expected.pop(name).norm() < negligible_norm, name
        assert actual.pop(name, torch.zeros(1)).norm() < negligible_norm, name
    error, parameter_name = compute_max_relative_error(actual, expected)
    loss_error = max(abs(step.losses[name] / loss - 1) for name, loss in expected_losses.items())
    print(f"losses within {loss_error:.1e}; {len(expected)} gradients within {error:.1e} ({parameter_name})")
    print(f"{override.sign_flip_count} ReLU sign flips")
    assert error < MAX_RELATIVE_ERROR, parameter_name
