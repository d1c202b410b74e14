"""The models and the inputs that the benchmarks time."""

import random
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw

IMAGE_COUNT = 28
# These start from a checkpoint of random weights, which costs as much to train and needs no download.
RANDOMLY_INITIALIZED_MODELS = ["frcnn-r101-fpn", "frcnn-r101-c4", "frcnn-r152-c4"]
MODEL_SETTINGS = {
    "frcnn-r18-fpn": [],
    "frcnn-r50-fpn": [],
    "frcnn-r101-fpn": [],
    "frcnn-r50-c4": [],
    "frcnn-r101-c4": [],
    "frcnn-r152-c4": [],
    "frcnn-vgg16": ["like=tf-faster-rcnn"],
    "ssd-mobilenet-v1": ["weights=none"],
    "blitznet300": [],
    "blitznet512": [],
}
TEXTS = {"small": "Hello.", "large": "The birch canoe slid on the smooth planks, and sank in a storm. " * 9}


class Size(NamedTuple):
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


@dataclass(frozen=True)
class Case:
    batch_size: int
    image_size: Size
    class_count: int
    objects_per_image: int
    has_instance_masks: bool = False

    def __str__(self) -> str:
        return f"{self.batch_size} x {self.image_size}"

    def adapt_to_model(self, model: str) -> "Case":
        """Single-shot models take square images. A small one ends in a 1x1 feature map, for which PyTorch's batch
        norm needs a batch size of 2."""
        if not model.startswith(("ssd", "blitznet")):
            return self
        side = self.image_size.height
        return replace(self, batch_size=max(self.batch_size, 2 if side <= 512 else 1), image_size=Size(side, side))

    def write_dataset(self, photo_directory: Path, output_directory: Path) -> None:
        """Writes Pascal VOC with masks: resized photos, with boxes at random positions."""
        random.seed(0)
        mask_directory = "SegmentationObject" if self.has_instance_masks else "SegmentationClass"
        for subdirectory in ("JPEGImages", "Annotations", mask_directory, "ImageSets/Main"):
            (output_directory / subdirectory).mkdir(parents=True)
        for index, path in enumerate(sorted(photo_directory.iterdir())[:IMAGE_COUNT]):
            Image.open(path).convert("RGB").resize(self.image_size).save(output_directory / f"JPEGImages/{index}.jpg")
            mask = Image.new("L", self.image_size)
            objects = ""
            for object_index in range(self.objects_per_image):
                width, height = (random.randint(side // 12, side // 3) for side in self.image_size)
                x = random.randrange(self.image_size.width - width)
                y = random.randrange(self.image_size.height - height)
                class_index = (index * self.objects_per_image + object_index) % self.class_count
                if self.has_instance_masks:
                    # An outline, so that later objects leave the bounds of this one visible.
                    ImageDraw.Draw(mask).ellipse((x, y, x + width, y + height), outline=1 + object_index, width=2)
                else:
                    ImageDraw.Draw(mask).ellipse((x, y, x + width, y + height), 1 + class_index)
                box = f"<xmin>{x}</xmin><ymin>{y}</ymin><xmax>{x + width}</xmax><ymax>{y + height}</ymax>"
                objects += f"<object><name>c{class_index:02}</name><bndbox>{box}</bndbox></object>"
            mask.save(output_directory / f"{mask_directory}/{index}.png")
            annotation = f"<annotation><filename>{index}.jpg</filename>{objects}</annotation>"
            (output_directory / f"Annotations/{index}.xml").write_text(annotation)
        (output_directory / "ImageSets/Main/train.txt").write_text("\n".join(map(str, range(IMAGE_COUNT))))


class Input(NamedTuple):
    dataset: Path
    case: Case


CASES = {
    "small": Case(1, Size(333, 251), class_count=3, objects_per_image=2),
    "crowded": Case(7, Size(211, 157), class_count=80, objects_per_image=40),
    "large": Case(1, Size(1031, 773), class_count=80, objects_per_image=40),
}


def write_input(data_root: Path, model: str, case: Case, output_directory: Path) -> Input:
    case = case.adapt_to_model(model)
    case.write_dataset(data_root / "people/JPEGImages", output_directory)
    return Input(output_directory, case)


def get_published_input(data_root: Path, model: str) -> Input:
    """Returns a real data set, with the batch size and image size that `model` is typically trained at."""
    if model.startswith("frcnn"):
        return Input(data_root / "bccd", Case(2, Size(640, 480), class_count=3, objects_per_image=13))
    side = 512 if model == "blitznet512" else 300
    dataset = data_root / ("people" if model.startswith("blitznet") else "bccd")
    return Input(dataset, Case(8, Size(side, side), class_count=3, objects_per_image=13))


def write_yolo_dataset(images: list[Path], image_count: int, output_directory: Path) -> None:
    """Writes `image_count` symlinks that cycle through `images`, each with ten YOLO boxes."""
    labels = "".join(f"{index % 3} {0.14 + 0.08 * index:.2f} 0.5 0.2 0.3\n" for index in range(10))
    for index in range(image_count):
        image = images[index % len(images)]
        (output_directory / f"{index}{image.suffix}").symlink_to(image.resolve())
        (output_directory / f"{index}.txt").write_text(labels)


def write_speech_batch(dataset: Path, clip_count: int, output_directory: Path) -> None:
    """Writes a data set of the clips whose texts are nearest the median length, like one length-bucketed batch."""
    lines = sorted((dataset / "metadata.csv").read_text().splitlines(), key=len)
    lines = lines[len(lines) // 2 :][:clip_count]
    (output_directory / "metadata.csv").write_text("\n".join(lines))
    for line in lines:
        clip = next((dataset / "wavs").glob(line.split("|")[0] + ".*"))
        (output_directory / clip.name).symlink_to(clip.resolve())
