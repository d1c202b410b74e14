"""Compares gradients despite the discontinuous derivative of ReLU.

Of the tens of millions of pre-activations in a step, a few are within rounding error of zero, and two correct programs
give them different signs. Each sign flip changes a gradient by about 1e-3, which would hide a real error of that size.
So PyTorch takes checkrail's ReLU outputs, wherever they equal its own up to rounding error.
"""

import subprocess
from typing import Any, NamedTuple

import torch
from binaries import RELEASE_DIRECTORY
from models.checkpoint import read_metadata
from pycocotools import mask as coco_mask
from safetensors.torch import load_file
from torch.nn import functional
from torch.overrides import TorchFunctionMode

RELU_MAXIMA = {
    **dict.fromkeys([functional.relu, torch.relu, torch.Tensor.relu, torch.Tensor.relu_], float("inf")),
    functional.relu6: 6,
}
RELATIVE_TOLERANCE = 1e-3
# checkrail records the RPN's ReLU at the sampled anchors only.
MAX_SAMPLED_ROW_COUNT = 512


class DumpedStep(NamedTuple):
    """One training step of a detector in checkrail."""

    losses: dict[str, float]
    # For each image, its `boxes`, `classes` and `masks`, which are COCO RLE.
    targets: list[dict[str, Any]]
    # The sampled `anchors` and `rois` of each image.
    samples: dict[str, Any]
    gradients: dict[str, torch.Tensor]
    # Each `[B * H * W, C]`.
    relu_outputs: list[torch.Tensor]


class GradientError(NamedTuple):
    relative_error: float
    parameter_name: str


def decode_target_masks(targets):
    """Returns `[G, H, W]` for an entry of `DumpedStep.targets`, or None if it has no masks."""
    return torch.from_numpy(coco_mask.decode(targets["masks"])).permute(2, 0, 1) if targets["masks"] else None


def dump_step(run_directory, dataset, output_path, *settings):
    command = [RELEASE_DIRECTORY / "examples/dump-step", run_directory, dataset, output_path, *settings]
    subprocess.run(command, check=True)
    metadata = read_metadata(output_path)
    tensors = load_file(output_path)
    return DumpedStep(
        losses=metadata["losses"],
        targets=metadata["targets"],
        samples=metadata["sampled_targets"],
        gradients={name: tensor for name, tensor in tensors.items() if not name.startswith("relu.")},
        relu_outputs=[tensor.flatten(0, 2) for name, tensor in tensors.items() if name.startswith("relu.")],
    )


class ReluMaskOverride(TorchFunctionMode):
    """Replaces the outputs and the gradient masks of PyTorch's ReLUs with checkrail's."""

    def __init__(self, relu_outputs):
        super().__init__()
        self.relu_outputs = relu_outputs
        self.sign_flip_count = 0

    def get_channel_axis(self):
        return 1

    def substitute_recorded_rows(self, rows):
        """Returns `rows`, `[N, C]`, with each row that checkrail recorded replaced by the recorded one."""
        tolerance = RELATIVE_TOLERANCE * rows.max()
        candidates = [output for output in self.relu_outputs if output.shape[1] == rows.shape[1]]
        for recorded in candidates:
            # The first rows reject most candidates cheaply.
            if (
                len(recorded) == len(rows)
                and (recorded[:16] - rows[:16]).abs().max() <= tolerance
                and (recorded - rows).abs().max() <= tolerance
            ):
                return recorded
        for recorded in candidates:
            if len(recorded) <= MAX_SAMPLED_ROW_COUNT:
                nearest_indices = torch.cdist(recorded, rows).argmin(1)
                is_match = (recorded - rows[nearest_indices]).abs().amax(1) <= tolerance
                rows = rows.index_put((nearest_indices[is_match],), recorded[is_match])
        return rows

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function not in RELU_MAXIMA or not arguments[0].requires_grad:
            return function(*arguments, **keywords or {})
        channel_axis = self.get_channel_axis()
        x = arguments[0].movedim(channel_axis, -1)
        maximum = RELU_MAXIMA[function]
        pytorch_output = x.detach().clamp(0, maximum)
        output = self.substitute_recorded_rows(pytorch_output.reshape(-1, x.shape[-1])).view_as(x)
        self.sign_flip_count += ((output > 0) != (pytorch_output > 0)).sum().item()
        return (output + (x - x.detach()) * ((output > 0) & (output < maximum))).movedim(-1, channel_axis).contiguous()


class TokenReluMaskOverride(ReluMaskOverride):
    """For transformers, whose linear layers put the channels last. checkrail may compute such a layer on some of the
    tokens, or in another order, so each token takes the nearest recorded row."""

    # The nearest row is searched for on this many channels, and then compared on all.
    SEARCH_CHANNEL_COUNT = 64

    def __init__(self, relu_outputs):
        super().__init__(relu_outputs)
        self.is_conv_output = False

    def get_channel_axis(self):
        return 1 if self.is_conv_output else -1

    def substitute_recorded_rows(self, rows):
        if self.is_conv_output:
            return super().substitute_recorded_rows(rows)
        recorded = torch.cat([output for output in self.relu_outputs if output.shape[1] == rows.shape[1]])
        distances = torch.cdist(rows[:, : self.SEARCH_CHANNEL_COUNT], recorded[:, : self.SEARCH_CHANNEL_COUNT])
        nearest = recorded[distances.argmin(1)]
        return nearest.where((nearest - rows).abs().amax(1, keepdim=True) <= RELATIVE_TOLERANCE * rows.max(), rows)

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function in (functional.conv2d, functional.linear):
            self.is_conv_output = function is functional.conv2d
        return super().__torch_function__(function, types, arguments, keywords)


class ReluSignFlipper(TorchFunctionMode):
    """For ReLUs whose outputs checkrail does not record. It enumerates the pre-activations within f32 rounding error of
    zero, and inverts the mask at those in `flipped_indices`."""

    MAX_MAGNITUDE = 3e-6

    def __init__(self, flipped_indices):
        super().__init__()
        self.flipped_indices = flipped_indices
        self.ambiguous_count = 0

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function is not torch.Tensor.relu:
            return function(*arguments, **keywords or {})
        is_active = arguments[0] > 0
        for position in (arguments[0].abs() < self.MAX_MAGNITUDE).nonzero().tolist():
            is_active[tuple(position)] ^= self.ambiguous_count in self.flipped_indices
            self.ambiguous_count += 1
        return arguments[0] * is_active


def compute_max_relative_error(actual, expected):
    """Returns the largest relative L2 error between two dicts of gradients by parameter name."""
    assert actual.keys() == expected.keys()
    return max(
        GradientError(((actual[name] - gradient).norm() / gradient.norm().clamp(1e-30)).item(), name)
        for name, gradient in expected.items()
    )
