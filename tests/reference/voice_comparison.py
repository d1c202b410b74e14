"""What the tests of both voice models share."""

import subprocess

import pytest
import torch
from binaries import RELEASE_DIRECTORY
from gradient_comparison import ReluSignFlipper, compute_max_relative_error
from safetensors.torch import load_file

MAX_AMBIGUOUS_RELU_COUNT = 10


@pytest.fixture(autouse=True)
def isolate_feature_cache(monkeypatch, tmp_path):
    """Applies to every test of a module that imports it."""
    monkeypatch.setenv("CHECKRAIL_CACHE", str(tmp_path / "cache"))


def dump_voice_step(output_path, *settings):
    subprocess.run([RELEASE_DIRECTORY / "examples/dump-voice", output_path, "precision=f32", *settings], check=True)
    return load_file(output_path)


def assert_gradients_match(gradients, weights, compute_losses):
    """Compares checkrail's `gradients` with those of the sum of `compute_losses()` with respect to `weights`."""

    def compare_gradients(flipper):
        with flipper:
            loss = sum(compute_losses().values())
        expected = torch.autograd.grad(loss, [*weights.values()])
        return compute_max_relative_error(gradients, dict(zip(weights, expected, strict=True)))

    flipped_indices = set()
    counter = ReluSignFlipper(set())
    error = compare_gradients(counter)
    assert counter.ambiguous_count <= MAX_AMBIGUOUS_RELU_COUNT, counter.ambiguous_count
    for index in range(counter.ambiguous_count):
        flipped_error = compare_gradients(ReluSignFlipper(flipped_indices | {index}))
        if flipped_error.relative_error < error.relative_error:
            error = flipped_error
            flipped_indices.add(index)
    print(f"{len(gradients)} gradients within {error.relative_error:.1e} ({error.parameter_name})")
    print(f"{len(flipped_indices)} sign flips among {counter.ambiguous_count} ambiguous ReLU inputs")
    assert error.relative_error < 1e-3, error
