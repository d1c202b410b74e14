"""Tensor functions that the detectors share."""

import torch
from torch import Tensor


def generate_anchors(sizes: Tensor, center_ys: Tensor, center_xs: Tensor) -> Tensor:
    """Returns a box of each `(width, height)` in `sizes` at each center, ordered by row, column and size."""
    centers = torch.cartesian_prod(center_ys, center_xs).flip(1)[:, None]
    return torch.cat([centers - sizes / 2, centers + sizes / 2], 2).flatten(0, 1)


def flatten_anchor_outputs(output: Tensor, values_per_anchor: int) -> Tensor:
    """Reshapes a predictor's `[B, C, H, W]` output to `[B, A, values_per_anchor]` in f32."""
    return output.permute(0, 2, 3, 1).reshape(len(output), -1, values_per_anchor).float()


def compute_bilinear_weights(coordinates: Tensor, length: int) -> Tensor:
    """Returns `[..., length]` interpolation weights for sampling an axis of `length` elements at `coordinates`."""
    return (1 - (coordinates[..., None] - torch.arange(length)).abs()).clamp(min=0)


def resize_bilinear_legacy(x: Tensor, side: int) -> Tensor:
    """Resizes a square feature map to `side` as TensorFlow 1 does, without half-pixel centers."""
    coordinates = (torch.arange(side) * x.shape[2] / side).clamp(max=x.shape[2] - 1)
    weights = compute_bilinear_weights(coordinates, x.shape[2])
    rows = weights @ x.permute(0, 2, 3, 1).flatten(2)
    return (weights @ rows.view(len(x), side, x.shape[3], -1)).permute(0, 3, 1, 2)
