"""Times every model and command on the CPU, against tuned PyTorch and ONNX Runtime. Needs `pip install .`."""

import argparse
import json
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import geometric_mean

from cases import CASES, MODEL_SETTINGS, RANDOMLY_INITIALIZED_MODELS, get_published_input, write_input
from command_latency import time_detector_commands, time_voice_commands
from detector_step import MALLOC_ENVIRONMENT, compare_training_steps
from processes import build_checkrail, start_script, temporary_directory
from resource_growth import measure_memory_growth, measure_time_growth
from tables import print_header, print_row
from training import create_initial_checkpoint

MASK_MODELS = ["frcnn-r18-fpn", "frcnn-r50-fpn"]
PARTS = ["steps", "prediction", "masks", "voices", "commands", "growth"]
STEP_COLUMNS = ["Step time", "Speed-up", "FLOPS utilization", "Memory", "PyTorch memory"]
PREDICTION_COLUMNS = ["Prediction time", "Speed-up over PyTorch", "Speed-up over ONNX Runtime"]


def time_prediction(checkpoint: Path, dataset: Path, round_count: int, onnx_path: Path) -> list[str]:
    """Returns the cells of `PREDICTION_COLUMNS`."""
    images = sorted((dataset / "JPEGImages").iterdir())[: 2 + round_count]
    worker = start_script("prediction_latency.py", checkpoint, onnx_path, *images, environment=MALLOC_ENVIRONMENT)
    seconds = json.loads(worker.wait().stdout)
    speedups = [f"{seconds[runtime] / seconds['checkrail']:.1f}x" for runtime in ("pytorch", "onnxruntime")]
    return [f"{1e3 * seconds['checkrail']:.0f} ms", *speedups]


def time_detectors(
    data_root: Path,
    models: list[str],
    case_names: list[str],
    parts: list[str],
    round_count: int,
    has_instance_masks: bool = False,
) -> None:
    step_columns = STEP_COLUMNS if "steps" in parts else []
    prediction_columns = PREDICTION_COLUMNS if "prediction" in parts else []
    print_header("Model", "Batch", *step_columns, *prediction_columns)
    fpn_speedups = []
    for model, case_name in product(models, case_names):
        with temporary_directory() as directory:
            if case_name == "published":
                dataset, case = get_published_input(data_root, model)
            else:
                case = replace(CASES[case_name], has_instance_masks=has_instance_masks)
                dataset, case = write_input(data_root, model, case, directory / "data")
            settings = [*MODEL_SETTINGS[model], f"data={dataset}", f"model={model}", f"imgsz={case.image_size}"]
            settings += ["val=none", f"batch={case.batch_size}", "optimiser=sgd", "lr=1e-4", "device=cpu"]
            settings += ["instance_masks=true"] if has_instance_masks else []
            if model in RANDOMLY_INITIALIZED_MODELS:
                random_weights = create_initial_checkpoint(dataset, [*settings, "weights=none"], directory / "random")
                settings.append(f"weights={random_weights}")
            checkpoint = create_initial_checkpoint(dataset, settings, directory / "initial")
            cells = [f"`{model}`", str(case)]
            if "steps" in parts:
                step = compare_training_steps(
                    checkpoint, dataset, case.batch_size, settings, round_count, directory / "run"
                )
                cells += [f"{step.seconds:.2f} s", f"{step.speedup:.1f}x", f"{step.peak_flops_utilization:.0%}"]
                cells += [f"{step.peak_rss_gib:.1f} GiB", f"{step.baseline_peak_rss_gib:.1f} GiB"]
                if model.endswith("fpn"):
                    fpn_speedups.append(step.speedup)
            if "prediction" in parts:
                cells += time_prediction(checkpoint, dataset, round_count, directory / "model.onnx")
        print_row(*cells)
    if fpn_speedups:
        print(f"\nThe geometric mean of the FPN models' speed-ups is {geometric_mean(fpn_speedups):.2f}x.")


def time_commands(data_root: Path) -> None:
    print_header("Command", "CLI", "Python")
    with temporary_directory() as directory:
        time_voice_commands(data_root / "arctic-bdl", directory)
    for case_name in ("small", "large"):
        with temporary_directory() as directory:
            dataset = write_input(data_root, "auto", CASES[case_name], directory / "data").dataset
            time_detector_commands(case_name, dataset, directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_root", type=Path, help="the directory of real data sets")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--models", nargs="+", choices=MODEL_SETTINGS, default=[*MODEL_SETTINGS])
    parser.add_argument("--cases", nargs="+", choices=[*CASES, "published"], default=[*CASES])
    parser.add_argument("--rounds", type=int, default=2, help="timed rounds for each side; the fastest counts")
    arguments = parser.parse_args()
    data_root = arguments.data_root
    build_checkrail()
    if {"steps", "prediction"} & {*arguments.parts}:
        time_detectors(data_root, arguments.models, arguments.cases, arguments.parts, arguments.rounds)
    if "masks" in arguments.parts:
        models = [model for model in arguments.models if model in MASK_MODELS]
        case_names = [name for name in arguments.cases if name in CASES]
        time_detectors(data_root, models, case_names, ["steps"], arguments.rounds, has_instance_masks=True)
    if "voices" in arguments.parts:
        worker = start_script("voice_step.py", data_root / "arctic-slt", environment=MALLOC_ENVIRONMENT)
        print(worker.wait().stdout, end="")
    if "commands" in arguments.parts:
        time_commands(data_root)
    if "growth" in arguments.parts:
        with temporary_directory() as directory:
            measure_memory_growth(data_root / "raccoon", directory / "long-run")
            measure_time_growth(data_root / "bccd/JPEGImages", directory)


if __name__ == "__main__":
    main()
