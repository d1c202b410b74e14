"""Times training steps of the voice models in checkrail and in tuned PyTorch, on one batch of 16 clips.

checkrail loads the batch for every step, and PyTorch keeps it in memory.
"""

import argparse
import json
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
from cases import write_speech_batch
from models.dctts import DcTts
from models.parametric import ParametricModel
from processes import RELEASE_DIRECTORY, measure_command, temporary_directory
from pytorch_baseline import HAS_BF16
from tables import print_header, print_row
from training import create_initial_checkpoint, read_step_metrics

BATCH_SIZE = 16
WARMUP_STEP_COUNT = 3
STEP_COUNT = WARMUP_STEP_COUNT + 10
# The networks that are timed separately, by model.
NETWORKS = {"parametric": ["all"], "dctts": ["text2mel", "ssrn"]}

LossFunction = Callable[[], dict[str, torch.Tensor]]


def load_baseline(
    model: str, network: str, checkpoint: Path, batch_path: Path
) -> tuple[list[torch.Tensor], LossFunction]:
    """Returns the parameters of `network` in PyTorch, and the function that computes its losses."""
    if model == "parametric":
        parametric = ParametricModel(checkpoint, batch_path)
        return [*parametric.weights.values()], lambda: parametric.forward().losses
    dctts = DcTts(checkpoint, batch_path)
    forward = dctts.forward_ssrn if network == "ssrn" else dctts.forward_text2mel
    parameters = [weight for name, weight in dctts.weights.items() if name.lower().startswith(network)]
    return parameters, lambda: forward().losses


def time_baseline_step(parameters: list[torch.Tensor], compute_losses: LossFunction) -> float:
    optimizer = torch.optim.AdamW(parameters, 1e-4, fused=True)
    seconds = []
    for _ in range(STEP_COUNT):
        start_time = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=HAS_BF16):
            losses = compute_losses()
        optimizer.zero_grad()
        torch.autograd.backward(list(losses.values()))
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        seconds.append(time.perf_counter() - start_time)
    return median(seconds[WARMUP_STEP_COUNT:])


def compare_training_steps(dataset: Path, model: str, network: str, directory: Path) -> None:
    """`directory` is for temporary files."""
    settings = [f"data={dataset}", f"model={model}", "val=none", *(["width=192"] if model == "parametric" else [])]
    checkpoint = create_initial_checkpoint(dataset, settings, directory / "initial")
    subprocess.run([RELEASE_DIRECTORY / "examples/dump-voice", directory / "batch", *settings], check=True)
    settings += [f"steps={STEP_COUNT}", "averaging=0", *([f"stage={network}"] if model == "dctts" else [])]
    counters = json.loads(
        measure_command(RELEASE_DIRECTORY / "examples/time-steps", directory / "run", *settings).stdout
    )
    seconds = median(step["seconds"] for step in read_step_metrics(directory / "run")[WARMUP_STEP_COUNT:])
    baseline_seconds = time_baseline_step(*load_baseline(model, network, checkpoint, directory / "batch"))
    utilization = counters["flop_count"] / STEP_COUNT / seconds / counters["peak_flops"]
    times = [f"{seconds:.3f} s", f"{baseline_seconds:.3f} s"]
    print_row(f"`{model}`", network, *times, f"{baseline_seconds / seconds:.1f}x", f"{utilization:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path, help="a speech data set in LJ Speech's layout")
    parser.add_argument("--models", nargs="+", choices=NETWORKS, default=[*NETWORKS])
    arguments = parser.parse_args()
    print_header("Model", "Network", "checkrail", "PyTorch", "Speed-up", "FLOPS utilization")
    with temporary_directory() as batch_directory:
        write_speech_batch(arguments.dataset, BATCH_SIZE, batch_directory)
        for model in arguments.models:
            for network in NETWORKS[model]:
                with temporary_directory() as directory:
                    compare_training_steps(batch_directory, model, network, directory)


if __name__ == "__main__":
    main()
