"""Tests and times the GPU back end. Run it in a directory that gpu_pack.py created."""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from statistics import mean

from gpu_speed import compare_step_times, time_transformers
from gpu_transformers import TRANSFORMER_MODELS, check_transformer
from processes import BENCH_DIRECTORY, measure_command, temporary_directory

CHECKRAIL = BENCH_DIRECTORY / "checkrail"
BCCD = BENCH_DIRECTORY / "bccd"
BACKBONE_WEIGHTS = BENCH_DIRECTORY / "resnet18.safetensors"
# The CPU's score with the same recipe: see docs/accuracy.md.
CPU_AP = 0.562
AP_TOLERANCE = 0.02
CONVOLUTIONAL_MODELS = [
    "auto",
    "lite",
    "frcnn-r50-fpn",
    "frcnn-r101-c4",
    "frcnn-vgg16",
    "ssd-mobilenet-v1",
    "blitznet300",
]
# Name filters for the tests of the detectors' and the voice's crash reports, and of interrupting and resuming runs.
CLI_TEST_FILTERS = [
    "failure_reports::keras",
    "failure_reports::tf_",
    "failure_reports::object_detection_api",
    "segmentation::an_empty_batch",
    "voices::",
    "checkpoint_formats::a_format_1_voice",
    "instance_masks::",
    "devices::",
    "runs::",
]


def run_test_command(*command: object, **environment: str) -> bool:
    """Prints the end of the command's output, and returns whether it succeeded."""
    completed = subprocess.run(
        [str(argument) for argument in command],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    lines = completed.stdout.decode().strip().splitlines()
    print(*lines[-1 if completed.returncode == 0 else -60 :], sep="\n", flush=True)
    return completed.returncode == 0


def check_operations() -> bool:
    return all([run_test_command(BENCH_DIRECTORY / name, "--quiet") for name in ("operations", "gradients")])


def check_memory_accesses() -> bool:
    """Without the memory pool, each tensor is an allocation whose bounds compute-sanitizer checks."""

    def run_sanitized(command: list[object]) -> bool:
        sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no"]
        return run_test_command(*sanitizer, *command, CHECKRAIL_CUDA_UNPOOLED="1")

    with temporary_directory() as run_directory, ThreadPoolExecutor() as pool:
        train_command = [CHECKRAIL, "train", BCCD, "--device=cuda", "--imgsz=320", "--val=none", "--steps=3"]
        weights_by_model = {"frcnn-r18-fpn": BACKBONE_WEIGHTS, **dict.fromkeys(TRANSFORMER_MODELS, "none")}
        commands: list[list[object]] = [
            [*train_command, "--model", model, "--weights", weights, "--out", run_directory / model]
            for model, weights in weights_by_model.items()
        ]
        commands.append([BENCH_DIRECTORY / "operations", "--quiet"])
        return all([*pool.map(run_sanitized, commands)])


def check_crash_reports() -> bool:
    return run_test_command(BENCH_DIRECTORY / "cli", "--quiet", *CLI_TEST_FILTERS)


def check_auto_device() -> bool:
    """`--device auto` must select the GPU, so each model's test step must match the CPU's."""

    def selects_gpu(model: str) -> bool:
        completed = measure_command(CHECKRAIL, "check", BCCD, f"--model={model}", "--weights=none", "--json")
        notes = [finding for finding in json.loads(completed.stdout)["findings"] if finding["code"] == "no-device"]
        print(f"{model}: {notes[0]['message'] if notes else 'uses the GPU'}", flush=True)
        return not notes

    return all([selects_gpu(model) for model in CONVOLUTIONAL_MODELS + TRANSFORMER_MODELS])


def check_transformers() -> bool:
    return all([check_transformer(CHECKRAIL, BCCD, model) for model in TRANSFORMER_MODELS])


def measure_ap(seed: int) -> float:
    with temporary_directory() as run_directory:
        recipe = ["--model=frcnn-r18-fpn", "--imgsz=640", "--batch=2", "--epochs=5", f"--seed={seed}", "--device=cuda"]
        measure_command(CHECKRAIL, "train", BCCD, *recipe, "--weights", BACKBONE_WEIGHTS, "--out", run_directory)
        evaluation = measure_command(CHECKRAIL, "eval", run_directory, BCCD, "--split=test", "--device=cuda", "--json")
    scores = json.loads(evaluation.stdout)
    print(f"seed {seed}: AP {scores['ap']:.3f}, AP50 {scores['ap50']:.3f}", flush=True)
    return float(scores["ap"])


def check_accuracy() -> bool:
    return mean(map(measure_ap, range(3))) >= CPU_AP - AP_TOLERANCE


CHECKS = {
    "operations": check_operations,
    "sanitizer": check_memory_accesses,
    "reports": check_crash_reports,
    "auto": check_auto_device,
    "transformers": check_transformers,
    "accuracy": check_accuracy,
}
PARTS = [*CHECKS, "speed"]
BASELINES = ["eager", "compiled"]


def run_check(part: str) -> bool:
    """A command that fails ends only its own part."""
    try:
        return CHECKS[part]()
    except SystemExit as failure:
        print(failure, flush=True)
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--baselines", nargs="*", choices=BASELINES, default=BASELINES, help="torchvision's modes")
    arguments = parser.parse_args()
    parts = [part for part in CHECKS if part in arguments.parts]
    with temporary_directory() as cache_directory:
        os.environ.update(
            CHECKRAIL_TEST_DEVICE="cuda", CHECKRAIL_TEST_BINARY=str(CHECKRAIL), CHECKRAIL_CACHE=str(cache_directory)
        )
        cold_start = measure_command(CHECKRAIL, "check", BCCD, "--device=cuda")
        print(f"`check` with an empty kernel cache: {cold_start.seconds:.1f} s\n{cold_start.stdout}", flush=True)
        with ThreadPoolExecutor() as pool:
            results = [*pool.map(run_check, parts)]
        for part, has_passed in zip(parts, results, strict=True):
            print(f"{part}: {'passed' if has_passed else 'FAILED'}", flush=True)
        if "speed" in arguments.parts:
            time_transformers(CHECKRAIL, BCCD)
            compare_step_times(CHECKRAIL, BCCD, arguments.baselines)
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
