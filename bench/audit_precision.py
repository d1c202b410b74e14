"""Corrupts a data set's labels in four ways, trains on them, and counts the corruptions among audit's top issues."""

import argparse
import json
import random
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from processes import CHECKRAIL, measure_command, temporary_directory
from tables import print_header, print_row

KINDS = ["missing-label", "wrong-class", "bad-box", "spurious-label"]
# A box is [x, y, width, height].
Box = list[float]


class Corruption(NamedTuple):
    file_name: str
    kind: str
    box: Box


def compute_iou(first: Box, second: Box) -> float:
    width, height = (
        max(0.0, min(first[axis] + first[axis + 2], second[axis] + second[axis + 2]) - max(first[axis], second[axis]))
        for axis in range(2)
    )
    return width * height / (first[2] * first[3] + second[2] * second[3] - width * height)


def clip_box(box: Box, image: dict[str, Any]) -> Box:
    x, y = max(0.0, box[0]), max(0.0, box[1])
    right, bottom = min(image["width"], box[0] + box[2]), min(image["height"], box[1] + box[3])
    return [x, y, max(1.0, right - x), max(1.0, bottom - y)]


def distort_box(box: Box, image: dict[str, Any], rng: random.Random) -> Box:
    """Shifts and scales `box` until its IoU with the original is from 0.3 to 0.55."""
    while True:
        sides = [side * 2 ** rng.uniform(-0.4, 1) for side in box[2:]]
        corner = [box[axis] + box[axis + 2] * rng.uniform(0.15, 0.85) - sides[axis] / 2 for axis in range(2)]
        distorted = clip_box(corner + sides, image)
        if 0.3 <= compute_iou(box, distorted) <= 0.55:
            return distorted


def place_box(size: Box, image: dict[str, Any], others: list[Box], rng: random.Random) -> Box:
    """Returns a box of `size` at a random position, with an IoU under 0.2 with `others` if 100 tries find one."""
    for _ in range(100):
        box = [rng.uniform(0, image["width"] - size[0]), rng.uniform(0, image["height"] - size[1]), *size]
        if all(compute_iou(box, other) < 0.2 for other in others):
            break
    return box


def corrupt_labels(path: Path, fraction: float, rng: random.Random) -> list[Corruption]:
    """Rewrites the COCO file at `path` with `fraction` of its boxes corrupted in each way."""
    labels = json.loads(path.read_text())
    images = {image["id"]: image for image in labels["images"]}
    annotations = labels["annotations"]
    category_ids = sorted({annotation["category_id"] for annotation in annotations})
    originals = [dict(annotation) for annotation in annotations]
    corruptions = []
    chosen = rng.sample(annotations, len(KINDS) * round(fraction * len(annotations)))
    for index, annotation in enumerate(chosen):
        kind = KINDS[index % len(KINDS)]
        image = images[annotation["image_id"]]
        if kind == "missing-label":
            annotations.remove(annotation)
        elif kind == "wrong-class":
            annotation["category_id"] = rng.choice([id_ for id_ in category_ids if id_ != annotation["category_id"]])
        elif kind == "bad-box":
            annotation["bbox"] = distort_box(annotation["bbox"], image, rng)
        else:
            others = [other["bbox"] for other in originals if other["image_id"] == image["id"]]
            annotation = annotation | {"id": -index, "bbox": place_box(annotation["bbox"][2:], image, others, rng)}
            annotations.append(annotation)
        corruptions.append(Corruption(image["file_name"], kind, annotation["bbox"]))
    path.write_text(json.dumps(labels))
    return corruptions


def count_found(issues: list[dict[str, Any]], corruptions: list[Corruption]) -> Counter[str]:
    """Counts by kind the corruptions that `issues` point at. Each counts once, whatever kind its issue has."""
    remaining = list(corruptions)
    found: Counter[str] = Counter()
    for issue in issues:
        x1, y1, x2, y2 = issue["box"]
        for corruption in remaining:
            is_same_image = corruption.file_name == Path(issue["file"]).name
            if is_same_image and compute_iou([x1, y1, x2 - x1, y2 - y1], corruption.box) >= 0.5:
                found[corruption.kind] += 1
                remaining.remove(corruption)
                break
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--time", default="150s", help="the training time")
    parser.add_argument("--fraction", type=float, default=0.05, help="of the boxes, for each kind of corruption")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="keep the corrupted data and the runs here")
    arguments = parser.parse_args()
    print_header("Data", "Corruptions", "Among as many top issues", *KINDS)
    with temporary_directory() as root:
        for data in arguments.data:
            directory = (arguments.out or root) / data.name
            measure_command(CHECKRAIL, "convert", data, "--format", "coco", "--out", directory / "data")
            rng = random.Random(arguments.seed)
            paths = sorted((directory / "data/annotations").iterdir())
            corruptions = [entry for path in paths for entry in corrupt_labels(path, arguments.fraction, rng)]
            (directory / "corruptions.json").write_text(json.dumps(corruptions))
            measure_command(
                CHECKRAIL, "train", directory / "data", "--time", arguments.time, "--out", directory / "run"
            )
            issues = json.loads(measure_command(CHECKRAIL, "audit", directory / "run", "--json").stdout)["issues"]
            found = count_found(issues[: len(corruptions)], corruptions)
            fractions = [found.total() / len(corruptions)]
            fractions += [len(KINDS) * found[kind] / len(corruptions) for kind in KINDS]
            print_row(data.name, len(corruptions), *(f"{fraction:.0%}" for fraction in fractions))


if __name__ == "__main__":
    main()
