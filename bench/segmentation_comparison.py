"""Compares mask AP against CPU time with the `ultralytics` package, which must be installed.

Both trainers use their default recipes, and pycocotools scores their detections. checkrail then trains on boxes alone
for as many steps, which shows what the mask head costs in box AP.
"""

import argparse
import json
import shutil
from pathlib import Path

from coco_scores import compute_scores, parse_predictions
from processes import CHECKRAIL, build_checkrail, measure_command, temporary_directory
from tables import print_header, print_row
from ultralytics_comparison import train_ultralytics

DATASET_NAMES = ["facades-seg", "wagons-seg"]
SPLITS = ["train", "val", "test"]
PEER_IMAGE_SIZE = 416


def get_label_path(dataset: Path, split: str) -> Path:
    return dataset / f"annotations/instances_{split}.json"


def write_yolo_dataset(dataset: Path, output_directory: Path) -> None:
    """Copies the COCO data set `dataset`, whose objects have one polygon each, into YOLO's layout."""
    shutil.copytree(dataset / "images", output_directory / "images", copy_function=shutil.copyfile)
    for split in SPLITS:
        labels = json.loads(get_label_path(dataset, split).read_text())
        category_ids = [category["id"] for category in labels["categories"]]
        label_directory = output_directory / "labels" / split
        label_directory.mkdir(parents=True)
        for image in labels["images"]:
            sides = [image["width"], image["height"]]
            lines = []
            for annotation in labels["annotations"]:
                if annotation["image_id"] == image["id"]:
                    [polygon] = annotation["segmentation"]
                    fractions = [min(max(value / sides[index % 2], 0), 1) for index, value in enumerate(polygon)]
                    lines.append(" ".join(map(str, [category_ids.index(annotation["category_id"]), *fractions])))
            (label_directory / image["file_name"]).with_suffix(".txt").write_text("\n".join(lines))
    names = [category["name"] for category in labels["categories"]]
    (output_directory / "data.yaml").write_text(json.dumps({"names": dict(enumerate(names))}))


def train_checkrail(dataset: Path, arguments: argparse.Namespace, flags: list[str]) -> tuple[float, str, int]:
    """Returns the seconds of training, the detections as JSON lines, and the number of steps."""
    with temporary_directory() as directory:
        run = directory / "run"
        flags = ["--device", "cpu", "--seed", str(arguments.seed), *flags]
        seconds = measure_command(arguments.binary, "train", dataset, *flags, "--out", run).seconds
        images = dataset / "images" / arguments.split
        json_lines = measure_command(arguments.binary, "predict", run, images, "--conf=0.001", "--json").stdout
        step_count = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["step"]
        return seconds, json_lines, step_count


def compare_on_dataset(dataset: Path, arguments: argparse.Namespace, flags: list[str]) -> None:
    label_path = get_label_path(dataset, arguments.split)

    def print_result(trainer: str, limit: str, seconds: float, json_lines: str, has_masks: bool = True) -> None:
        predictions = parse_predictions(json_lines)
        mask_scores = compute_scores(label_path, predictions, iou_type="segm") if has_masks else None
        mask_cells = [f"{score:.3f}" for score in mask_scores] if mask_scores else ["", ""]
        box_ap = compute_scores(label_path, predictions).ap
        print_row(dataset.name, trainer, limit, f"{seconds:.0f} s", *mask_cells, f"{box_ap:.3f}")

    for limit in arguments.times:
        seconds, json_lines, step_count = train_checkrail(dataset, arguments, ["--time", limit, *flags])
        print_result("checkrail", limit, seconds, json_lines)
        box_flags = ["--steps", str(step_count), "--set", "instance_masks=false", *flags]
        seconds, json_lines, _ = train_checkrail(dataset, arguments, box_flags)
        print_result("checkrail, boxes alone", f"{step_count} steps", seconds, json_lines, has_masks=False)
    for limit in arguments.peer_seconds:
        with temporary_directory() as directory:
            write_yolo_dataset(dataset, directory)
            options = {"task": "segment", "imgsz": PEER_IMAGE_SIZE, "time": limit / 3600}
            print_result("Ultralytics", f"{limit}s", *train_ultralytics(directory, arguments, options))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags, such as --model, are passed to checkrail train.", allow_abbrev=False
    )
    parser.add_argument("data_root", type=Path, help="the directory of real data sets")
    parser.add_argument("peer_weights", type=Path, help="an Ultralytics .pt file, or YOLOv5n layers as .safetensors")
    parser.add_argument("--sets", nargs="+", default=DATASET_NAMES, help="COCO data sets with polygons")
    parser.add_argument("--split", choices=["val", "test"], default="test", help="the split to score")
    parser.add_argument("--times", nargs="*", default=["300s"], help="checkrail's time limits")
    parser.add_argument("--peer-seconds", nargs="*", type=int, default=[1200], help="the time limits of Ultralytics")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--binary", type=Path, default=CHECKRAIL, help="another checkrail executable to train with")
    parser.add_argument("--no-build", action="store_true", help="use the binaries that are already built")
    arguments, flags = parser.parse_known_args()
    if not arguments.no_build:
        build_checkrail()
    print_header("Data", "Trainer", "Limit", "Time", "Mask AP", "Mask AP50", "Box AP")
    for name in arguments.sets:
        compare_on_dataset(arguments.data_root / name, arguments, flags)


if __name__ == "__main__":
    main()
