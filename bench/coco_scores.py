"""Scores the output of `predict --json` with pycocotools."""

import io
import json
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

# For each image's stem, the `boxes` of `predict --json`.
Predictions = dict[str, list[dict[str, Any]]]


class Scores(NamedTuple):
    ap: float
    ap50: float


def parse_predictions(json_lines: str) -> Predictions:
    return {Path(record["image"]).stem: record["boxes"] for record in map(json.loads, json_lines.splitlines())}


def compute_scores(
    label_path: Path,
    predictions: Predictions,
    label_names: dict[str, str] | None = None,
    iou_type: Literal["bbox", "segm"] = "bbox",
) -> Scores:
    """`label_names` maps predicted class names to those of the COCO file. Classes that the file lacks are left out."""
    with redirect_stdout(io.StringIO()):
        labels = COCO(label_path)
        category_ids = {category["name"]: category["id"] for category in labels.cats.values()}
        results = []
        for image in labels.imgs.values():
            for detection in predictions[Path(image["file_name"]).stem]:
                category_id = category_ids.get((label_names or {}).get(detection["label"], detection["label"]))
                x1, y1, x2, y2 = detection["box"]
                if category_id is not None:
                    ids = {"image_id": image["id"], "category_id": category_id}
                    box = {"bbox": [x1, y1, x2 - x1, y2 - y1]}
                    geometry = box if iou_type == "bbox" else {"segmentation": detection["segmentation"]}
                    results.append({**ids, **geometry, "score": detection["score"]})
        if not results:
            return Scores(0, 0)
        evaluation = COCOeval(labels, labels.loadRes(results), iou_type)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return Scores(*map(float, evaluation.stats[:2]))
