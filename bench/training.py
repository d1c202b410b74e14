"""Starts training runs and reads their progress from metrics.jsonl."""

import json
import os
import signal
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from statistics import mean
from typing import Any

from processes import CHECKRAIL, Process, measure_command


def format_set_flags(settings: Iterable[str]) -> list[str]:
    return [f"--set={setting}" for setting in settings]


def create_initial_checkpoint(
    dataset: Path, settings: list[str], run_directory: Path, binary: Path = CHECKRAIL
) -> Path:
    """Returns the path of the model that a run with `settings`, each `KEY=VALUE`, starts from."""
    measure_command(binary, "train", dataset, *format_set_flags(settings), "--steps=0", "--out", run_directory)
    return run_directory / "best.safetensors"


def read_step_lines(run_directory: Path) -> list[str]:
    """Returns the complete lines of training steps, without those of validations."""
    path = run_directory / "metrics.jsonl"
    return [line for line in path.read_text().split("\n")[:-1] if '"loss"' in line] if path.exists() else []


def read_step_metrics(run_directory: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in read_step_lines(run_directory)]


def wait_for_step(trainer: Process, run_directory: Path, step: int, poll_seconds: float) -> None:
    """Waits until `trainer` has logged `step` steps. Exits the benchmark if it ends before that."""
    while len(read_step_lines(run_directory)) < step:
        if os.waitid(os.P_PID, trainer.popen.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            sys.exit(f"checkrail exited before step {step}: {trainer.wait().stdout}")
        time.sleep(poll_seconds)


def time_training_round(trainer: Process, run_directory: Path, last_step: int, step_count: int) -> float:
    """Resumes `trainer` for the `step_count` steps up to `last_step`, suspends it, and returns the seconds per step.

    The first of those steps includes the suspension before it, and is not counted.
    """
    os.kill(trainer.popen.pid, signal.SIGCONT)
    wait_for_step(trainer, run_directory, last_step, poll_seconds=0.005)
    os.kill(trainer.popen.pid, signal.SIGSTOP)
    timed_steps = read_step_metrics(run_directory)[last_step - step_count + 1 : last_step]
    return mean(float(step["seconds"]) for step in timed_steps)
