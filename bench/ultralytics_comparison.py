"""Compares accuracy against CPU time with the `ultralytics` package, which must be installed.

Both trainers read one copy of each data set and use their default recipes. pycocotools scores their detections. A data
set without a val split is trained without validation, so that its test split selects no checkpoint.
"""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path

import yaml
from coco_scores import Scores, compute_scores, parse_predictions
from PIL import Image, ImageOps
from processes import CHECKRAIL, build_checkrail, measure_command, start_script, temporary_directory
from tables import print_header, print_row

# The input size of Ultralytics for each data set.
PEER_IMAGE_SIZES = {"bccd": 416, "raccoon": 416, "cat-faces": 416, "aquarium": 416, "hit-uav": 640, "newspapers": 416}
PEER_ENVIRONMENT = {"YOLO_OFFLINE": "true"}


def write_coco_labels(dataset: Path, split: str, output_path: Path) -> None:
    """Converts the YOLO labels of `split` to a COCO file."""
    images = []
    annotations: list[dict[str, object]] = []
    for image_id, path in enumerate(sorted((dataset / "images" / split).iterdir())):
        width, height = ImageOps.exif_transpose(Image.open(path)).size
        images.append({"id": image_id, "file_name": path.name})
        for line in (dataset / "labels" / split / f"{path.stem}.txt").read_text().splitlines():
            class_index, x, y, box_width, box_height = map(float, line.split())
            box = [(x - box_width / 2) * width, (y - box_height / 2) * height, box_width * width, box_height * height]
            ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": int(class_index)}
            annotations.append({**ids, "bbox": box, "area": box[2] * box[3], "iscrowd": 0})
    names = yaml.safe_load((dataset / "data.yaml").read_text())["names"]
    categories = [{"id": index, "name": name} for index, name in names.items()]
    output_path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))


def train_checkrail(dataset: Path, arguments: argparse.Namespace, flags: list[str]) -> tuple[float, str]:
    """Returns the seconds of training, and the detections as JSON lines."""
    val_flags = [] if (dataset / "images/val").is_dir() else ["--val", "none"]
    flags = [*val_flags, "--device", "cpu", "--seed", arguments.seed, *flags]
    with temporary_directory() as directory:
        seconds = measure_command(arguments.binary, "train", dataset, *flags, "--out", directory / "run").seconds
        images = dataset / "images" / arguments.split
        return seconds, measure_command(
            arguments.binary, "predict", directory / "run", images, "--conf=0.001", "--json"
        ).stdout


def train_ultralytics(dataset: Path, arguments: argparse.Namespace, options: Mapping[str, object]) -> tuple[float, str]:
    """The result is as for `train_checkrail`. `options` set the input size and the length of the run."""
    options = {"seed": arguments.seed, **options}
    with temporary_directory() as directory:
        script_arguments = [arguments.peer_weights.resolve(), dataset, arguments.split, directory, json.dumps(options)]
        output = start_script("ultralytics_baseline.py", *script_arguments, environment=PEER_ENVIRONMENT).wait()
        return float(output.stdout.splitlines()[-1]), (directory / "predictions.jsonl").read_text()


def compare_on_dataset(dataset: Path, arguments: argparse.Namespace, flags: list[str]) -> None:
    label_path = dataset.with_suffix(".json")
    write_coco_labels(dataset, arguments.split, label_path)

    def print_result(trainer: str, limit: str, seconds: float, json_lines: str) -> None:
        scores: Scores = compute_scores(label_path, parse_predictions(json_lines))
        print_row(dataset.name, trainer, limit, f"{seconds:.0f} s", f"{scores.ap:.3f}", f"{scores.ap50:.3f}")

    for limit in arguments.times:
        time_flags = [] if limit == "default" else ["--time", limit]
        print_result("checkrail", limit, *train_checkrail(dataset, arguments, [*time_flags, *flags]))
    peer_runs = [(f"{seconds}s", {"time": seconds / 3600}) for seconds in arguments.peer_seconds]
    peer_runs += [(f"{epochs} epochs", {"epochs": epochs}) for epochs in arguments.peer_epochs]
    for limit, length in peer_runs:
        options = {"imgsz": PEER_IMAGE_SIZES[dataset.name], **length}
        print_result("Ultralytics", limit, *train_ultralytics(dataset, arguments, options))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags, such as --model, are passed to checkrail train.", allow_abbrev=False
    )
    parser.add_argument("data_root", type=Path, help="the directory of real data sets")
    parser.add_argument("peer_weights", type=Path, help="an Ultralytics .pt file, or YOLOv5n layers as .safetensors")
    parser.add_argument("--sets", nargs="+", choices=PEER_IMAGE_SIZES, default=[*PEER_IMAGE_SIZES])
    parser.add_argument("--split", choices=["val", "test"], default="test", help="the split to score")
    parser.add_argument("--times", nargs="*", default=["150s"], help="checkrail's time limits, or `default`")
    parser.add_argument("--peer-seconds", nargs="*", type=int, default=[600], help="the time limits of Ultralytics")
    parser.add_argument("--peer-epochs", nargs="*", type=int, default=[], help="its run lengths in epochs")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--binary", type=Path, default=CHECKRAIL, help="another checkrail executable to train with")
    parser.add_argument("--no-build", action="store_true", help="use the binaries that are already built")
    arguments, flags = parser.parse_known_args()
    if not arguments.no_build:
        build_checkrail()
    print_header("Data", "Trainer", "Limit", "Time", "AP", "AP50")
    for name in arguments.sets:
        with temporary_directory() as directory:
            dataset = directory / name
            measure_command(CHECKRAIL, "convert", arguments.data_root / name, "--format", "yolo", "--out", dataset)
            if not (dataset / "images" / arguments.split).is_dir():
                parser.error(f"{name} has no {arguments.split} split")
            compare_on_dataset(dataset, arguments, flags)


if __name__ == "__main__":
    main()
