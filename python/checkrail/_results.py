"""A detector's results, and the images that it takes."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import _native

if TYPE_CHECKING:
    import supervision

FilePath = str | os.PathLike[str]
Image = FilePath | NDArray[np.uint8]


class _Pixels(NamedTuple):
    height: int
    width: int
    rgb: bytes


def is_path(image: object) -> bool:
    return isinstance(image, str | os.PathLike)


def to_pixels(image: object) -> _Pixels:
    # The array of a PIL image in another mode holds palette indices or another color space.
    if getattr(image, "mode", None) in ("P", "1", "YCbCr", "HSV", "CMYK") and hasattr(image, "convert"):
        image = image.convert("RGB")
    pixels = np.asarray(image)
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in [(), (3,)]:
        raise ValueError(
            f"an image is a path, or uint8 of shape (height, width, 3) in RGB order or (height, width); "
            f"got {pixels.dtype} of shape {pixels.shape}"
        )
    height, width = pixels.shape[:2]
    return _Pixels(height, width, np.broadcast_to(np.atleast_3d(pixels), (height, width, 3)).tobytes())


def _to_array(content: bytes, *shape: int) -> NDArray[np.uint8]:
    return np.frombuffer(bytearray(content), np.uint8).reshape(shape)


@dataclass(frozen=True, eq=False)
class Result:
    """The detections in one image or frame, by descending score."""

    boxes: NDArray[np.float32]
    """Shape (count, 4): x1, y1, x2, y2 in pixels of the input image."""
    scores: NDArray[np.float32]
    labels: list[str]
    mask: NDArray[np.uint8] | None
    """Shape (height, width), from a semantic segmentation model: 0 for background, and 1 for the first class."""
    class_indices: NDArray[np.int64]
    track_ids: NDArray[np.int64] | None
    """None without `track`."""
    shape: tuple[int, int]
    """The height and the width of the image."""
    source: str | None
    """The file or the URL, or None for pixels."""
    frame: int | None
    """The index of a video's frame."""

    def __getstate__(self) -> dict[str, object]:
        """A pickled result keeps its values, and cannot be drawn."""
        values = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return values | {"masks": self.masks, "polygons": self.polygons}

    def _get_drawing(self) -> _native.Drawing:
        if "_drawing" not in vars(self):
            raise ValueError("a pickled or copied result cannot be drawn")
        drawing: _native.Drawing = vars(self)["_drawing"]
        return drawing

    @cached_property
    def masks(self) -> NDArray[np.bool_] | None:
        """Shape (count, height, width), from a model with instance masks. It is expanded on first use."""
        content = self._get_drawing().expand_masks()
        return None if content is None else _to_array(content, len(self.labels), *self.shape).view(np.bool_)

    @cached_property
    def polygons(self) -> list[NDArray[np.float32]] | None:
        """The vertices (x, y) of each outline, from a model with instance masks."""
        polygons = self._get_drawing().list_polygons()
        return None if polygons is None else [np.array(polygon, np.float32).reshape(-1, 2) for polygon in polygons]

    def _draw_image(self, image: Image | None, file_name: str | None) -> bytes:
        drawing = self._get_drawing()
        source = vars(self)["_image"] if image is None else image
        if source is None:
            raise ValueError("a list of results does not keep these pixels; give them, or predict with stream=True")
        return drawing.draw(source if isinstance(source, str | os.PathLike) else to_pixels(source), file_name)

    def plot(self, image: Image | None = None) -> NDArray[np.uint8]:
        """Returns the predicted image, or else `image`, as RGB with the results drawn."""
        return _to_array(self._draw_image(image, None), *self.shape, 3)

    def _repr_png_(self) -> bytes | None:
        """A notebook shows this."""
        return None if vars(self).get("_image") is None else self._draw_image(None, "result.png")

    def to_supervision(self) -> "supervision.Detections":
        """It needs the package `supervision`."""
        import supervision

        return supervision.Detections(
            xyxy=self.boxes,
            mask=self.masks,
            confidence=self.scores,
            class_id=self.class_indices,
            tracker_id=self.track_ids,
            data={"class_name": np.array(self.labels, str)},
        )


def create_result(prediction: "_native._Prediction", classes: list[str], is_tracked: bool, image: Any = None) -> Result:
    """`image` is the caller's array, if the result may keep it."""
    height, width = prediction["shape"]
    result = Result(
        boxes=np.array(prediction["boxes"], np.float32).reshape(-1, 4),
        scores=np.array(prediction["scores"], np.float32),
        labels=[classes[index] for index in prediction["class_indices"]],
        mask=None if prediction["mask"] is None else _to_array(prediction["mask"], height, width),
        class_indices=np.array(prediction["class_indices"], np.int64),
        track_ids=np.array(prediction["track_ids"], np.int64) if is_tracked else None,
        shape=(height, width),
        source=prediction["source"],
        frame=prediction["frame"],
    )
    if prediction["rgb"] is not None:
        image = np.frombuffer(prediction["rgb"], np.uint8).reshape(height, width, 3)
    elif result.source is not None and result.frame is None:
        image = os.path.abspath(result.source)
    vars(result).update(_drawing=prediction["drawing"], _image=image)
    return result
