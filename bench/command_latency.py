"""Times whole processes, start-up included: each command, and the equivalent call of the Python API."""

import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from cases import TEXTS
from processes import CHECKRAIL, measure_command
from tables import print_row

ROUND_COUNT = 2


class Invocation(NamedTuple):
    cli_arguments: list[object]
    python_call: str


def time_invocation(label: str, invocation: Invocation, output_directory: Path) -> None:
    """Prints the fastest round of each form. Each finds `output_directory` empty."""
    commands: dict[str, list[object]] = {
        "cli": [CHECKRAIL, *invocation.cli_arguments],
        "python": [sys.executable, "-c", f"from checkrail import *; {invocation.python_call}"],
    }
    seconds: dict[str, list[float]] = {form: [] for form in commands}
    for _ in range(ROUND_COUNT):
        for form, command in commands.items():
            output_directory.mkdir()
            seconds[form].append(measure_command(*command).seconds)
            shutil.rmtree(output_directory)
    print_row(label, *(f"{min(rounds):.2f} s" for rounds in seconds.values()))


def time_detector_commands(case_name: str, dataset: Path, directory: Path) -> None:
    """Uses the model that `auto` builds for `dataset`. `directory` is for temporary files."""
    run_directory = directory / "run"
    output_directory = directory / "output"
    image_directory = dataset / "JPEGImages"
    onnx_path = output_directory / "model.onnx"
    measure_command(CHECKRAIL, "train", dataset, "--val=none", "--steps=0", "--out", run_directory)
    dataset_code = repr(str(dataset))
    model_code = f"load({str(run_directory)!r})"
    images_code = repr(str(image_directory))
    output_code = repr(str(output_directory))
    report_path = output_directory / "report.html"
    invocations = {
        "check": Invocation(["check", dataset], f"check({dataset_code})"),
        "convert": Invocation(
            ["convert", dataset, "--format=coco", "--out", output_directory],
            f"convert({dataset_code}, format='coco', out={output_code})",
        ),
        "train": Invocation(
            ["train", dataset, "--val=none", "--steps=3", "--out", output_directory],
            f"train({dataset_code}, val='none', steps=3, out={output_code})",
        ),
        "predict": Invocation(["predict", run_directory, image_directory], f"{model_code}.predict({images_code})"),
        "predict --draw": Invocation(
            ["predict", run_directory, image_directory, "--draw", output_directory],
            f"{model_code}.predict({images_code}, draw={output_code})",
        ),
        "eval": Invocation(
            ["eval", run_directory, dataset, "--split=train"], f"{model_code}.eval({dataset_code}, split='train')"
        ),
        "eval --report": Invocation(
            ["eval", run_directory, dataset, "--split=train", "--report", report_path],
            f"{model_code}.eval({dataset_code}, split='train', report={str(report_path)!r})",
        ),
        "audit": Invocation(["audit", run_directory, dataset], f"{model_code}.audit({dataset_code})"),
        "export": Invocation(["export", run_directory, "--out", onnx_path], f"{model_code}.export({str(onnx_path)!r})"),
        "export --static": Invocation(
            ["export", run_directory, "--static", "--out", onnx_path],
            f"{model_code}.export({str(onnx_path)!r}, static=True)",
        ),
    }
    for label, invocation in invocations.items():
        time_invocation(f"`{label}`, {case_name}", invocation, output_directory)


def time_voice_commands(dataset: Path, directory: Path) -> None:
    """`directory` is for temporary files."""
    run_directory = directory / "run"
    output_directory = directory / "output"
    wav_path = output_directory / "speech.wav"
    # An untrained voice predicts durations that are far too short.
    measure_command(CHECKRAIL, "train", dataset, "--val=none", "--steps=100", "--out", run_directory)
    time_invocation("Start-up", Invocation(["--version"], ""), output_directory)
    for case_name, text in TEXTS.items():
        python_call = f"load({str(run_directory)!r}).speak({text!r}, out={str(wav_path)!r})"
        invocation = Invocation(["speak", run_directory, text, "--out", wav_path], python_call)
        time_invocation(f"`speak`, {case_name}", invocation, output_directory)
