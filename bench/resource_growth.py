"""Measures how memory grows with the step count, and time with the data set's size.

The model is very small, so that everything else dominates the measurements.
"""

import re
from pathlib import Path

from cases import write_yolo_dataset
from processes import CHECKRAIL, Process, measure_command
from tables import print_header, print_row
from training import wait_for_step

MODEL_FLAGS = ["--backbone=mini", "--weights=none", "--imgsz=64", "--batch=2", "--set=head_width=64", "--device=cpu"]
MEASURED_STEPS = [500, 1000, 2500, 5000]
IMAGE_COUNTS = [200, 2000]


def measure_memory_growth(dataset: Path, run_directory: Path) -> None:
    """The run includes images of many sizes, validations, checkpoints and the report."""
    trainer = Process(
        CHECKRAIL, "train", dataset, *MODEL_FLAGS, "--steps", MEASURED_STEPS[-1] + 100, "--out", run_directory
    )
    readings = []
    for step in MEASURED_STEPS:
        wait_for_step(trainer, run_directory, step, poll_seconds=0.1)
        [rss_kib] = re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{trainer.popen.pid}/status").read_text())
        readings.append(f"{int(rss_kib) / 1024:.0f} MiB at step {step:,}")
    trainer.wait()
    print(f"\nResident memory: {', '.join(readings)}.")


def measure_time_growth(photo_directory: Path, directory: Path) -> None:
    """`directory` is for temporary files."""
    print_header("Command", *(f"{image_count:,} images" for image_count in IMAGE_COUNTS), "Ratio")
    seconds: dict[str, list[float]] = {}
    for image_count in IMAGE_COUNTS:
        dataset = directory / f"data{image_count}"
        run_directory = directory / f"run{image_count}"
        dataset.mkdir()
        write_yolo_dataset(sorted(photo_directory.iterdir()), image_count, dataset)
        commands: dict[str, list[object]] = {
            "check": [dataset, *MODEL_FLAGS],
            "train": [dataset, *MODEL_FLAGS, "--epochs=1", "--out", run_directory],
            "eval": [run_directory, dataset, "--device=cpu"],
            "predict": [run_directory, dataset, "--device=cpu"],
        }
        for name, arguments in commands.items():
            seconds.setdefault(name, []).append(measure_command(CHECKRAIL, name, *arguments).seconds)
    for name, (small_seconds, large_seconds) in seconds.items():
        print_row(
            f"`{name}`", f"{small_seconds:.2f} s", f"{large_seconds:.2f} s", f"{large_seconds / small_seconds:.1f}"
        )
