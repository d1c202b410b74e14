"""Compares two checkrail binaries: whether their training losses are bit-identical, and how their speeds differ.

The exit status is 1 if any losses differ. Losses are comparable only between runs on the same CPU model and core count.
"""

import argparse
import json
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from cases import CASES, MODEL_SETTINGS, RANDOMLY_INITIALIZED_MODELS, Case, Size, write_input, write_speech_batch
from processes import Process, measure_command, temporary_directory
from tables import print_header, print_row
from training import create_initial_checkpoint, format_set_flags, read_step_metrics, time_training_round

PARTS = ["losses", "speed"]
VOICE_STAGES = {"dctts-text2mel": "text2mel", "dctts-ssrn": "ssrn"}
MODELS = ["auto", *MODEL_SETTINGS, *VOICE_STAGES]
ALL_CASES = {"tiny": Case(2, Size(131, 97), class_count=3, objects_per_image=2)} | CASES
LOSS_STEP_COUNT = 20
STEPS_PER_ROUND = 3
SPEECH_TEXT = "The birch canoe slid on the smooth planks, and sank in a storm."

# For each step: the total loss and each of its terms, by name.
LossHistory = list[dict[str, float]]


class Binaries(NamedTuple):
    baseline: Path
    candidate: Path


@dataclass
class Workload:
    model: str
    case_name: str
    # The batch size and input size, for the tables.
    description: str
    dataset: Path
    # Each `KEY=VALUE`.
    settings: list[str]
    # A temporary directory for this workload's outputs.
    directory: Path

    def start_training(self, binary: Path, run_directory: Path, step_count: int) -> Process:
        # Each binary computes its own audio features, instead of reading the other's from the cache.
        environment = {"CHECKRAIL_CACHE": f"{run_directory}-cache"} if self.model in VOICE_STAGES else None
        flags = [*format_set_flags(self.settings), f"--steps={step_count}"]
        return Process(binary, "train", self.dataset, *flags, "--out", run_directory, environment=environment)


class Timing(NamedTuple):
    operation: str
    baseline_seconds: float
    candidate_seconds: float


def get_detector_settings(model: str, case_name: str) -> list[str]:
    settings = [*MODEL_SETTINGS.get(model, [])]
    if model in [*RANDOMLY_INITIALIZED_MODELS, "frcnn-vgg16"]:
        settings += ["weights=none", "optimiser=sgd", "lr=1e-4"]
    # The cost of a box head does not shrink with the image.
    if case_name == "tiny" and model.startswith("frcnn"):
        settings.append("regions=64" if model.endswith("fpn") else "regions=16")
        if model == "frcnn-vgg16":
            settings.append("head_width=512")
    return settings


def generate_workloads(arguments: argparse.Namespace, default_case: str) -> Iterator[Workload]:
    """A workload's files exist until the next one is requested."""
    case_names = arguments.cases or [default_case]
    for model in arguments.models:
        # Speech has only two sizes: `tiny`, and one for all other cases.
        for case_name in case_names[:1] if model in VOICE_STAGES else case_names:
            with temporary_directory() as directory:
                dataset = directory / "data"
                if model in VOICE_STAGES:
                    clip_count = 4 if case_name == "tiny" else 16
                    dataset.mkdir()
                    write_speech_batch(arguments.data_root / "arctic-slt", clip_count, dataset)
                    description = f"{clip_count} clips"
                    settings = ["model=dctts", f"stage={VOICE_STAGES[model]}", f"batch={clip_count}"]
                else:
                    case = write_input(arguments.data_root, model, ALL_CASES[case_name], dataset).case
                    description = str(case)
                    settings = [f"model={model}", f"imgsz={case.image_size}", f"batch={case.batch_size}"]
                    settings += get_detector_settings(model, case_name)
                settings += ["val=none", "device=cpu", f"precision={arguments.precision}"]
                yield Workload(model, case_name, description, dataset, settings, directory)


def record_losses(binary: Path, workload: Workload) -> LossHistory:
    with temporary_directory() as directory:
        workload.start_training(binary, directory / "run", LOSS_STEP_COUNT).wait()
        return [{"loss": step["loss"], **step["losses"]} for step in read_step_metrics(directory / "run")]


def describe_difference(expected: LossHistory, actual: LossHistory) -> str:
    """Requires `expected != actual`."""
    if [step.keys() for step in expected] != [step.keys() for step in actual]:
        return (
            f"DIFFERENT steps or terms: {len(expected)} steps of {[*expected[0]]}, and {len(actual)} of {[*actual[0]]}"
        )
    first_step = math.inf
    max_difference = 0.0
    for step, (expected_losses, actual_losses) in enumerate(zip(expected, actual, strict=True), 1):
        for name, expected_loss in expected_losses.items():
            actual_loss = actual_losses[name]
            if actual_loss != expected_loss:
                first_step = min(first_step, step)
                difference = abs(actual_loss - expected_loss) / max(abs(actual_loss), abs(expected_loss))
                max_difference = max(max_difference, difference)
    return f"DIFFERENT from step {first_step}, largest relative difference {max_difference:.1e}"


def compare_losses(arguments: argparse.Namespace) -> bool:
    """Returns whether the candidate's losses equal the baseline's for every workload."""
    cache_path: Path | None = arguments.loss_cache
    cache: dict[str, LossHistory] = json.loads(cache_path.read_text()) if cache_path and cache_path.exists() else {}
    is_identical = True
    print_header("Model", "Batch", "Baseline's last loss", f"Losses of {LOSS_STEP_COUNT} steps")
    for workload in generate_workloads(arguments, default_case="tiny"):
        key = f"{workload.model} {workload.case_name} {arguments.precision}"
        if key not in cache:
            cache[key] = record_losses(arguments.baseline, workload)
            if cache_path:
                cache_path.write_text(json.dumps(cache))
        expected = cache[key]
        if arguments.candidate is None:
            result = "stored"
        elif (actual := record_losses(arguments.candidate, workload)) == expected:
            result = "bit-identical"
        else:
            result = describe_difference(expected, actual)
            is_identical = False
        print_row(f"`{workload.model}`", workload.description, f"{expected[-1]['loss']:.6f}", result)
    return is_identical


def time_alternately(operation: str, round_count: int, time_round: Callable[[int, int], float]) -> Timing:
    """Returns each binary's minimum of `time_round(binary_index, round_index)`. They alternate in going first."""
    seconds = [math.inf, math.inf]
    for round_index in range(round_count):
        for binary_index in (1, 0) if round_index % 2 else (0, 1):
            seconds[binary_index] = min(seconds[binary_index], time_round(binary_index, round_index))
    return Timing(operation, *seconds)


def time_training_step(binaries: Binaries, workload: Workload, round_count: int) -> Timing:
    """Both binaries run the same steps, and each is suspended during the other's rounds."""
    trainers: dict[int, Process] = {}
    with ExitStack() as stack:

        def time_round(binary_index: int, round_index: int) -> float:
            run_directory = workload.directory / f"run{binary_index}"
            if binary_index not in trainers:
                # The run is killed before its last step, which would write checkpoints.
                step_count = (round_count + 2) * STEPS_PER_ROUND
                trainers[binary_index] = workload.start_training(binaries[binary_index], run_directory, step_count)
                stack.callback(trainers[binary_index].kill)
            last_step = (round_index + 1) * STEPS_PER_ROUND
            return time_training_round(trainers[binary_index], run_directory, last_step, STEPS_PER_ROUND)

        return time_alternately("training step", round_count, time_round)


def time_inference(binaries: Binaries, workload: Workload, round_count: int, precision: str) -> Timing:
    """Times whole processes, start-up included, on a checkpoint that the baseline wrote."""
    settings = [setting for setting in workload.settings if not setting.startswith("stage=")]
    checkpoint = create_initial_checkpoint(
        workload.dataset, settings, workload.directory / "initial", binaries.baseline
    )
    command: list[object]
    if workload.model in VOICE_STAGES:
        operation = "`speak`"
        command = ["speak", checkpoint, SPEECH_TEXT, "--out", workload.directory / "speech.wav", "--overwrite"]
    else:
        # A C4 model runs a ResNet stage on every proposal, so an image takes several times as long.
        images = sorted((workload.dataset / "JPEGImages").iterdir())[: 3 if workload.model.endswith("c4") else 12]
        operation = f"`predict`, {len(images)} images"
        command = ["predict", checkpoint, *images, "--json"]
    command += ["--device=cpu", f"--precision={precision}"]
    return time_alternately(operation, round_count, lambda index, _: measure_command(binaries[index], *command).seconds)


def compare_speed(arguments: argparse.Namespace) -> None:
    binaries = Binaries(arguments.baseline, arguments.candidate)
    # `speak` runs both networks, so it is timed with only one of them.
    skipped_inference = [model for model in arguments.models if model in VOICE_STAGES][1:]
    ratios = []
    print_header("Model", "Batch", "Operation", "Baseline", "Candidate", "Candidate / baseline")
    for workload in generate_workloads(arguments, default_case="small"):
        timings = [time_training_step(binaries, workload, arguments.rounds)]
        if workload.model not in skipped_inference:
            timings.append(time_inference(binaries, workload, arguments.rounds, arguments.precision))
        for operation, baseline_seconds, candidate_seconds in timings:
            ratios.append(candidate_seconds / baseline_seconds)
            times = [f"{1e3 * seconds:.0f} ms" for seconds in (baseline_seconds, candidate_seconds)]
            print_row(f"`{workload.model}`", workload.description, operation, *times, f"{ratios[-1]:.3f}")
    print(
        f"\nThe geometric mean of the time ratios is {geometric_mean(ratios):.3f}, and the largest {max(ratios):.3f}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_root", type=Path, help="the directory of real data sets")
    parser.add_argument("baseline", type=Path, help="a checkrail binary")
    parser.add_argument("candidate", type=Path, nargs="?", help="another one; omit it to fill --loss-cache only")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--cases", nargs="+", choices=ALL_CASES, help="default: tiny for losses, small for speed")
    parser.add_argument("--precision", default="auto", help="passed to checkrail")
    parser.add_argument("--rounds", type=int, default=3, help="timed rounds for each binary; the fastest counts")
    parser.add_argument(
        "--loss-cache", type=Path, help="a JSON file that stores and supplies the losses of one baseline binary"
    )
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {arguments.rounds}")
    if arguments.candidate is None and not (arguments.loss_cache and "losses" in arguments.parts):
        parser.error("without a candidate, --loss-cache and the part `losses` are required")
    is_identical = "losses" not in arguments.parts or compare_losses(arguments)
    if "speed" in arguments.parts and arguments.candidate:
        compare_speed(arguments)
    sys.exit(0 if is_identical else 1)


if __name__ == "__main__":
    main()
