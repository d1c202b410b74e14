"""The functions and classes of the package."""

import json
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any, Literal, cast, overload

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._findings import Finding, warn_about_findings
from ._results import FilePath, Image, Result, create_result, is_path, to_pixels

LabelFormat = Literal["coco", "yolo", "voc", "cvat", "label-studio", "csv"]
# The number of images in one native call, which bounds the memory of their pixel copies.
PREDICT_CHUNK_SIZE = 64
PREDICTION_KEYS = ["conf", "iou", "max_det", "classes", "imgsz", "tile", "tile_overlap", "batch"]


@dataclass(frozen=True, eq=False)
class Speech:
    samples: NDArray[np.float32]
    sample_rate: int


@dataclass(frozen=True)
class Check:
    findings: list[Finding]
    counts: dict[str, Any]
    """`images`, `boxes` and `classes`; or `clips`, `seconds` and `symbols`."""
    plan: dict[str, Any] | None
    """The settings and the estimate, unless a finding stops the run."""

    @property
    def ok(self) -> bool:
        return self.plan is not None


def _to_json_value(value: Any) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"a setting cannot be a {type(value).__name__}")


def _encode_settings(settings: dict[str, object]) -> str:
    values = {key: value for key, value in settings.items() if value is not None}
    if isinstance(values.get("freeze"), str):
        values["freeze"] = [values["freeze"]]
    return json.dumps(values, default=_to_json_value, allow_nan=False)


def _encode_prediction_settings(settings: dict[str, Any]) -> str:
    """It also takes one class in place of a list, indices as classes, and one side as a tile."""
    values = dict(settings)
    if (classes := values.get("classes")) is not None:
        values["classes"] = [str(name) for name in np.atleast_1d(np.array(classes, object))]
        if not values["classes"]:
            raise ValueError("classes must not be empty; None means all")
    if isinstance(values.get("tile"), int):
        values["tile"] = [values["tile"]] * 2
    if isinstance(values.get("imgsz"), tuple | list):
        raise TypeError('imgsz is a side, or a string such as "640x480" with the width first')
    return _encode_settings(values)


def _split_settings(settings: dict[str, Any]) -> list[str]:
    """Returns the encoded settings for reading labels, and those for prediction."""
    prediction_settings = {key: settings.pop(key) for key in PREDICTION_KEYS if key in settings}
    return [_encode_settings(settings), _encode_prediction_settings(prediction_settings)]


def _parse_output(output: tuple[str, str]) -> dict[str, Any]:
    """`output` is a JSON object, and a JSON list of findings."""
    warn_about_findings(output[1], stack_level=4)
    values: dict[str, Any] = json.loads(output[0])
    return values


class Model:
    """A detector or a voice. Threads may share one."""

    def __init__(self, path: FilePath, **device_settings: object) -> None:
        self.path = Path(path)
        self._native = _native.Model(path, _encode_settings(device_settings))
        self.classes = self._native.classes
        self.conf = self._native.conf
        """The default confidence threshold of a detector."""

    def __repr__(self) -> str:
        return f"checkrail.load({str(self.path)!r})"

    def _predict_sources(
        self, sources: list[Any], settings: str, options: "_native._StreamOptions", finding_lists: list[str]
    ) -> Iterator[Result]:
        stream = self._native.predict_sources(sources, settings, options)
        try:
            while (message := stream.receive())[0] is not None:
                yield create_result(message[0], self.classes, options["track"])
        except (GeneratorExit, KeyboardInterrupt):
            stream.stop()
            while (options["draw"] or options["labels"]) and stream.receive()[0] is not None:
                pass
            raise
        finding_lists.append(message[1])

    def _generate_results(
        self, images: Iterable[Image], settings: str, options: "_native._StreamOptions"
    ) -> Generator[Result, None, None]:
        finding_lists: list[str] = []
        tracker = _native.Tracker() if options["track"] else None
        keeps_pixels = options["keeps_frames"] or isinstance(images, Sequence | np.ndarray)
        # A stream must not wait for frames that its source has not produced yet.
        chunk_size = 1 if options["keeps_frames"] else PREDICT_CHUNK_SIZE
        for are_paths, group in groupby(images, is_path):
            if are_paths:
                yield from self._predict_sources(list(group), settings, options, finding_lists)
                continue
            if options["draw"] or options["labels"]:
                raise ValueError("draw and labels need files or streams; for pixels, use each result's plot()")
            while chunk := [(to_pixels(image), image) for image in islice(group, chunk_size)]:
                predictions, findings = self._native.predict_pixels([pixels for pixels, _ in chunk], settings, tracker)
                if findings != "[]" and not (options["keeps_frames"] and finding_lists):
                    finding_lists.append(findings)
                for prediction, (_, image) in zip(predictions, chunk, strict=True):
                    yield create_result(prediction, self.classes, options["track"], image if keeps_pixels else None)
        warn_about_findings(*finding_lists, stack_level=3 if options["keeps_frames"] else 4)

    @overload
    def predict(
        self, images: Image | Iterable[Image], *, stream: Literal[False] = False, **settings: Any
    ) -> list[Result]: ...

    @overload
    def predict(
        self, images: Image | Iterable[Image], *, stream: Literal[True], **settings: Any
    ) -> Generator[Result, None, None]: ...

    def predict(
        self,
        images: Image | Iterable[Image],
        *,
        stream: bool = False,
        track: bool = False,
        draw: FilePath | None = None,
        labels: FilePath | None = None,
        format: LabelFormat | None = None,
        overwrite: bool = False,
        **settings: Any,
    ) -> list[Result] | Generator[Result, None, None]:
        """Returns a list with a result for each image and frame, or with `stream` a generator of them.

        `images` are arrays, files, directories, globs or URLs. The other keywords are the flags of `checkrail predict`:
        also `conf`, `iou`, `max_det`, `classes`, `imgsz`, `tile`, `tile_overlap` and `batch`.
        """
        if (labels is None) != (format is None):
            raise TypeError("give both labels and format, or neither")
        if isinstance(images, str | os.PathLike) or (isinstance(images, np.ndarray) and images.ndim < 4):
            images = [images]
        elif hasattr(images, "__array_interface__") and not isinstance(images, np.ndarray):
            images = [cast(Image, images)]
        options: _native._StreamOptions = {
            "track": track,
            "draw": draw,
            "labels": None if labels is None else (labels, str(format)),
            "overwrite": overwrite,
            "keeps_frames": stream,
        }
        results = self._generate_results(images, _encode_prediction_settings(settings), options)
        return results if stream else list(results)

    def eval(
        self,
        data: FilePath | None = None,
        *,
        split: str | None = None,
        report: FilePath | None = None,
        overwrite: bool = False,
        **settings: Any,
    ) -> dict[str, Any]:
        """Returns the scores of `checkrail eval --json`, by default on the run's data.

        `settings` are those of `predict`, and those for reading labels.
        """
        target = None if report is None else (report, overwrite)
        return _parse_output(self._native.eval(data, split, _split_settings(settings), target))

    def audit(
        self,
        data: FilePath | None = None,
        *,
        split: str | None = None,
        report: FilePath | None = None,
        overwrite: bool = False,
        **settings: Any,
    ) -> list[dict[str, Any]]:
        """Returns the `issues` of `checkrail audit --json`, most certain first."""
        target = None if report is None else (report, overwrite)
        return list(_parse_output(self._native.audit(data, split, _split_settings(settings), target))["issues"])

    def speak(self, text: str, *, speed: float = 1.0, out: FilePath | None = None, overwrite: bool = False) -> Speech:
        """With `out`, also writes a WAV file. `overwrite` lets it replace a file that checkrail did not write."""
        speech, findings = self._native.speak(text, speed, out, overwrite)
        warn_about_findings(findings)
        return Speech(np.frombuffer(bytearray(speech["samples"]), np.float32), speech["sample_rate"])

    def tokenize(self, text: str) -> list[list[int]]:
        """Returns the token ids of each sentence of `text`, which an exported voice takes as `tokens`."""
        sentences, findings = self._native.tokenize(text)
        warn_about_findings(findings)
        return sentences

    def export(
        self, out: FilePath, *, static: bool = False, half: bool = False, overwrite: bool = False, **settings: Any
    ) -> Path:
        """Writes the model as an ONNX file. A detector's `settings` are `conf`, `imgsz`, `tile` and `tile_overlap`.

        `overwrite` lets it replace a file that checkrail did not write.
        """
        warn_about_findings(self._native.export(out, _encode_prediction_settings(settings), static, half, overwrite))
        return Path(out)


def load(
    path: FilePath,
    *,
    device: str = "auto",
    precision: Literal["auto", "f32", "bf16", "int16"] = "auto",
    threads: int | None = None,
) -> Model:
    """Loads the checkpoint at `path`, or the best checkpoint of the run directory `path`.

    `path` can also be a DETR or an RF-DETR from transformers or rfdetr: a hub name, a directory or a weight file.
    """
    return Model(path, device=device, precision=precision, threads=threads)


def check(data: FilePath, *, report: FilePath | None = None, overwrite: bool = False, **settings: object) -> Check:
    """Lists every problem and plans the run. A problem that would stop it is a finding too, and is not raised."""
    result = json.loads(_native.check(_encode_settings({"data": data, **settings}), report, overwrite))
    findings = [Finding(**fields) for fields in result.pop("findings")]
    plan = result.pop("plan", None)
    return Check(findings, counts=result, plan=plan)


def compare(*runs: FilePath) -> dict[str, Any]:
    """Returns what `checkrail compare --json` prints."""
    return _parse_output(_native.compare(list(runs)))


def convert(data: FilePath, *, format: LabelFormat, out: FilePath, overwrite: bool = False, **settings: object) -> Path:
    """Writes `data` into the directory `out` in another format. `settings` are those for reading labels."""
    warn_about_findings(_native.convert_dataset(data, format, out, _encode_settings(settings), overwrite))
    return Path(out)


def eval_results(
    results: FilePath,
    data: FilePath,
    *,
    split: str | None = None,
    conf: float | None = None,
    max_det: int | None = None,
    ids: FilePath | None = None,
    report: FilePath | None = None,
    overwrite: bool = False,
    **settings: object,
) -> dict[str, Any]:
    """Scores another tool's COCO results, as `checkrail eval RESULTS.json DATA` does."""
    encoded_settings = [_encode_settings(settings), _encode_settings({"conf": conf, "max_det": max_det, "ids": ids})]
    target = None if report is None else (report, overwrite)
    return _parse_output(_native.evaluate_results([results, data], split, encoded_settings, target))


def train(
    data: FilePath | None = None,
    *,
    out: FilePath | None = None,
    resume: FilePath | None = None,
    progress: Callable[[dict[str, Any]], object] | None = None,
    **settings: object,
) -> Model:
    """Trains, and returns the best model. Every flag of `checkrail train`, and every setting, is a keyword.

    `progress` is called on this thread with each line of metrics.jsonl, which also has `epoch` and `progress`, the
    completed fraction. Ctrl-C, or an exception from `progress`, saves the run before it is raised.
    """
    if data is None and resume is None and "config" not in settings:
        raise TypeError("give data, resume or config")
    if out is not None and resume is not None:
        raise TypeError("a resumed run stays in its run directory, so it takes no `out`")
    on_progress = None if progress is None else lambda record: progress(json.loads(record))
    run_path = _native.train(_encode_settings({"data": data, **settings}), out, resume, on_progress)
    return Model(run_path, **{key: settings.get(key) for key in ["device", "precision", "threads"]})
