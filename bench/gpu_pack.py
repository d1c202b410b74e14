"""Builds a directory in which `python3 gpu_check.py` tests the GPU back end without Rust or a network."""

import argparse
import json
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from processes import BENCH_DIRECTORY, BUILD_COMMAND, REFERENCE_DIRECTORY, ROOT, temporary_directory
from safetensors.numpy import load_file, save_file
from training import create_initial_checkpoint

BACKBONE_PREFIX = "backbone.body."


class CargoTarget(NamedTuple):
    name: str
    is_test: bool


TARGETS = {
    CargoTarget("checkrail", is_test=False),
    CargoTarget("operations", is_test=True),
    CargoTarget("gradients", is_test=True),
    CargoTarget("cli", is_test=True),
}


def copy_executables(output_directory: Path) -> None:
    messages = subprocess.check_output([*BUILD_COMMAND, "--message-format=json"], cwd=ROOT).splitlines()
    for artifact in map(json.loads, messages):
        if artifact.get("executable"):
            target = CargoTarget(artifact["target"]["name"], artifact["profile"]["test"])
            if target in TARGETS:
                subprocess.run(["strip", "-o", output_directory / target.name, artifact["executable"]], check=True)


def save_backbone_weights(bccd: Path, path: Path) -> None:
    """Saves ResNet-18's ImageNet weights in f16, which halves the size of the transfer."""
    with temporary_directory() as run_directory:
        settings = ["model=frcnn-r18-fpn", "device=cpu"]
        weights = load_file(create_initial_checkpoint(bccd, settings, run_directory))
    backbone = {
        name.removeprefix(BACKBONE_PREFIX): weight.astype("float16")
        for name, weight in weights.items()
        if name.startswith(BACKBONE_PREFIX)
    }
    save_file(backbone, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bccd", type=Path, help="the BCCD data set")
    parser.add_argument("output_directory", type=Path)
    arguments = parser.parse_args()
    output_directory = arguments.output_directory
    shutil.copytree(arguments.bccd, output_directory / "bccd", dirs_exist_ok=True, copy_function=shutil.copyfile)
    for script in BENCH_DIRECTORY.glob("*.py"):
        shutil.copy(script, output_directory)
    ignore_bytecode = shutil.ignore_patterns("__pycache__")
    shutil.copytree(
        REFERENCE_DIRECTORY / "models", output_directory / "models", dirs_exist_ok=True, ignore=ignore_bytecode
    )
    copy_executables(output_directory)
    save_backbone_weights(arguments.bccd, output_directory / "resnet18.safetensors")


if __name__ == "__main__":
    main()
