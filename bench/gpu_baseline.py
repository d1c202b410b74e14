"""The torchvision baseline of gpu_speed.py: `gpu_baseline.py CHECKPOINT DATA BACKBONE WIDTH HEIGHT BATCH MODE`.

MODE is `eager` or `compiled`. The images are resized and on the GPU before timing starts. The script prints an empty
line after its first step, and its measurements as JSON at the end.
"""

import json
import random
import sys
import time
from pathlib import Path

import torch
from models.faster_rcnn_fpn import load_faster_rcnn_fpn
from models.structures import ImageSize, Targets
from pytorch_baseline import Sample, compute_torchvision_losses, create_optimizer, load_sample, read_train_names
from torchvision.transforms.v2.functional import resize

BCCD_CLASSES = ["Platelets", "RBC", "WBC"]
WARMUP_STEP_COUNT = 10
TIMED_STEP_COUNT = 40
IMAGE_COUNT = 16


def load_sample_to_gpu(dataset: Path, name: str, size: ImageSize) -> Sample:
    image, targets = load_sample(dataset, name, None, BCCD_CLASSES)
    boxes = targets.boxes * torch.tensor([size.width / image.shape[2], size.height / image.shape[1]] * 2)
    return Sample(resize(image.cuda(), list(size)), Targets(boxes.cuda(), targets.labels.cuda()))


def main(checkpoint: Path, dataset: Path, backbone: str, size: ImageSize, batch_size: int, is_compiled: bool) -> None:
    random.seed(0)
    torch.backends.cudnn.benchmark = True
    model = load_faster_rcnn_fpn(backbone, checkpoint, size.height, size.width)
    model = model.to("cuda", memory_format=torch.channels_last).train()
    if is_compiled:
        model.backbone.compile()
    optimizer = create_optimizer(model.parameters())
    samples = [load_sample_to_gpu(dataset, name, size) for name in read_train_names(dataset)[:IMAGE_COUNT]]

    def time_steps(step_count: int) -> float:
        start_time = time.perf_counter()
        for _ in range(step_count):
            with torch.autocast("cuda", torch.bfloat16):
                losses = compute_torchvision_losses(model, random.sample(samples, batch_size))
            optimizer.zero_grad()
            torch.autograd.backward(torch.stack(list(losses.values())).sum())
            optimizer.step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start_time) / step_count

    time_steps(1)
    print(flush=True)
    time_steps(WARMUP_STEP_COUNT)
    # The workspaces of cuDNN's algorithm search are excluded from the memory figures.
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    time_steps(2)
    step_seconds = time_steps(TIMED_STEP_COUNT)
    image_bytes = sum(sample.image.nbytes for sample in samples)
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    measurements = {
        "step_seconds": step_seconds,
        "tensor_bytes": torch.cuda.max_memory_allocated() - image_bytes,
        "device_bytes": total_bytes - free_bytes - image_bytes,
    }
    print(json.dumps(measurements))


if __name__ == "__main__":
    checkpoint, dataset, backbone, width, height, batch_size, mode = sys.argv[1:]
    size = ImageSize(height=int(height), width=int(width))
    main(Path(checkpoint), Path(dataset), backbone, size, int(batch_size), mode == "compiled")
