"""Times steps on one single-threaded rank and on several, at the same global batch size. Needs a build with `mpi`."""

import argparse
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from processes import CHECKRAIL, measure_command, temporary_directory
from tables import print_header, print_row
from training import read_step_metrics

WARMUP_STEP_COUNT = 3
TIMED_STEP_COUNT = 12


class RankCase(NamedTuple):
    model: str
    dataset_name: str
    batch_size: int
    flags: tuple[str, ...] = ()


class RunResult(NamedTuple):
    step_seconds: float
    first_loss: float


CASES = [
    RankCase("auto", "bccd", batch_size=8),
    RankCase("a fitted DC-TTS voice", "arctic-slt", batch_size=16, flags=("--stage=both",)),
]


def train_with_ranks(rank_count: int, dataset: Path, case: RankCase) -> RunResult:
    with temporary_directory() as run_directory:
        launcher = ["mpirun", "--allow-run-as-root", "-n", rank_count]
        flags = [
            f"--batch={case.batch_size}",
            "--device=cpu",
            "--threads=1",
            "--precision=f32",
            "--val=none",
            *case.flags,
        ]
        flags.append(f"--steps={WARMUP_STEP_COUNT + TIMED_STEP_COUNT}")
        measure_command(*launcher, CHECKRAIL, "train", dataset, *flags, "--out", run_directory)
        steps = read_step_metrics(run_directory)
    return RunResult(mean(step["seconds"] for step in steps[WARMUP_STEP_COUNT:]), steps[0]["loss"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_root", type=Path, help="the directory of real data sets")
    parser.add_argument("--ranks", type=int, default=2)
    arguments = parser.parse_args()
    print_header("Model", "1 rank", f"{arguments.ranks} ranks", "Speed-up", "Difference of the first loss")
    for case in CASES:
        dataset = arguments.data_root / case.dataset_name
        single = train_with_ranks(1, dataset, case)
        distributed = train_with_ranks(arguments.ranks, dataset, case)
        print_row(
            f"{case.model}, batch {case.batch_size}",
            f"{single.step_seconds:.2f} s",
            f"{distributed.step_seconds:.2f} s",
            f"{single.step_seconds / distributed.step_seconds:.2f}x",
            f"{abs(single.first_loss - distributed.first_loss):.0e}",
        )


if __name__ == "__main__":
    main()
