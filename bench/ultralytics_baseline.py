"""Trains with the default recipe of Ultralytics, and writes its detections as `predict --json` does.

ultralytics_comparison.py runs it as `ultralytics_baseline.py WEIGHTS DATA SPLIT OUTPUT_DIRECTORY OPTIONS`, where
OPTIONS are arguments of `train` as JSON. With the task `segment` it trains the segmentation model. It prints the
seconds that training took.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import pycocotools.mask
import torch
import yaml
from safetensors.torch import load_file
from ultralytics import YOLO
from ultralytics.nn.tasks import yaml_model_load

# The threshold of Ultralytics' own validation.
MIN_SCORE = 0.001


def write_segmentation_config(output_directory: Path) -> Path:
    """Writes YOLOv5n's layers with the head of YOLOv8n-seg, and returns the file's path."""
    config = yaml_model_load("yolov5n.yaml")
    config["head"][-1][2:] = yaml_model_load("yolov8n-seg.yaml")["head"][-1][2:]
    path = output_directory / "yolov5n-seg.yaml"
    path.write_text(json.dumps(config))
    return path


def load_model(weights: Path, output_directory: Path, task: str) -> Any:
    """`weights` is an Ultralytics checkpoint, or a state dict with some layers of YOLOv5n."""
    if weights.suffix != ".safetensors":
        return YOLO(weights)
    model = YOLO(write_segmentation_config(output_directory) if task == "segment" else "yolov5n.yaml")
    unexpected_keys = model.model.load_state_dict(load_file(weights), strict=False).unexpected_keys
    if unexpected_keys:
        sys.exit(f"{weights} has tensors that YOLOv5n lacks, such as {unexpected_keys[0]}")
    # `train` starts from a model's weights only if they come from a checkpoint.
    model.save(output_directory / "initial.pt")
    return YOLO(output_directory / "initial.pt")


def encode_mask(mask: torch.Tensor) -> dict[str, Any]:
    rle = pycocotools.mask.encode(np.asfortranarray(mask.numpy(), np.uint8))
    return {"size": rle["size"], "counts": rle["counts"].decode()}


def main(weights: Path, dataset: Path, split: str, output_directory: Path, options: dict[str, Any]) -> None:
    has_validation = (dataset / "images/val").is_dir()
    names = [*yaml.safe_load((dataset / "data.yaml").read_text())["names"].values()]
    # Ultralytics needs a validation path even with `val=False`. JSON is valid YAML.
    splits = {"train": "images/train", "val": "images/val" if has_validation else f"images/{split}"}
    data_path = output_directory / "data.yaml"
    data_path.write_text(json.dumps({"path": str(dataset), "names": names, **splits}))
    model = load_model(weights, output_directory, options.pop("task", "detect"))
    # Its default leaves one core unused.
    model.add_callback("on_train_start", lambda _: torch.set_num_threads(len(os.sched_getaffinity(0))))
    start_time = time.perf_counter()
    model.train(data=data_path, device="cpu", val=has_validation, plots=False, project=output_directory, **options)
    seconds = time.perf_counter() - start_time

    trained_model = YOLO(model.trainer.best if has_validation else model.trainer.last)
    images = dataset / "images" / split
    with (output_directory / "predictions.jsonl").open("w") as output:
        predict_options = {"conf": MIN_SCORE, "imgsz": options["imgsz"], "retina_masks": True}
        for result in trained_model.predict(images, stream=True, verbose=False, **predict_options):
            rows = result.boxes.data.tolist()
            boxes = [{"box": box, "score": score, "label": names[int(index)]} for *box, score, index in rows]
            for detection, mask in zip(boxes, result.masks.data if result.masks else [], strict=False):
                detection["segmentation"] = encode_mask(mask)
            print(json.dumps({"image": result.path, "boxes": boxes}), file=output)
    print(seconds)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], Path(sys.argv[4]), json.loads(sys.argv[5]))
