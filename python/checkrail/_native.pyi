from collections.abc import Callable
from pathlib import Path
from typing import TypedDict

from ._results import FilePath, _Pixels

# The path of a page, and whether it may replace a file that checkrail did not write.
_Report = tuple[FilePath, bool] | None

class Drawing:
    def draw(self, source: FilePath | _Pixels, file_name: str | None) -> bytes: ...
    def expand_masks(self) -> bytes | None: ...
    def list_polygons(self) -> list[list[list[float]]] | None: ...

class _Prediction(TypedDict):
    source: str | None
    frame: int | None
    shape: list[int]
    rgb: bytes | None
    boxes: list[list[float]]
    scores: list[float]
    class_indices: list[int]
    track_ids: list[int]
    mask: bytes | None
    drawing: Drawing

class _StreamOptions(TypedDict):
    track: bool
    draw: FilePath | None
    labels: tuple[FilePath, str] | None
    overwrite: bool
    keeps_frames: bool

class _Speech(TypedDict):
    sample_rate: int
    samples: bytes

class Tracker: ...

class PredictionStream:
    def receive(self) -> tuple[_Prediction | None, str]: ...
    def stop(self) -> None: ...

class Model:
    def __init__(self, path: FilePath, settings: str) -> None: ...
    @property
    def classes(self) -> list[str]: ...
    @property
    def conf(self) -> float | None: ...
    def predict_pixels(
        self, images: list[_Pixels], settings: str, tracker: Tracker | None
    ) -> tuple[list[_Prediction], str]: ...
    def predict_sources(self, sources: list[FilePath], settings: str, options: _StreamOptions) -> PredictionStream: ...
    def eval(
        self, data_path: FilePath | None, split: str | None, settings: list[str], report: _Report
    ) -> tuple[str, str]: ...
    def audit(
        self, data_path: FilePath | None, split: str | None, settings: list[str], report: _Report
    ) -> tuple[str, str]: ...
    def tokenize(self, text: str) -> tuple[list[list[int]], str]: ...
    def speak(self, text: str, speed: float, output_path: FilePath | None, overwrite: bool) -> tuple[_Speech, str]: ...
    def export(self, output_path: FilePath, settings: str, is_static: bool, is_half: bool, overwrite: bool) -> str: ...

def check(settings: str, report_path: FilePath | None, overwrite: bool) -> str: ...
def train(
    settings: str,
    output_directory: FilePath | None,
    resume_path: FilePath | None,
    on_progress: Callable[[str], object] | None,
) -> Path: ...
def compare(paths: list[FilePath]) -> tuple[str, str]: ...
def convert_dataset(
    data_path: FilePath, format: str, output_directory: FilePath, settings: str, overwrite: bool
) -> str: ...
def evaluate_results(
    paths: list[FilePath], split: str | None, settings: list[str], report: _Report
) -> tuple[str, str]: ...
def group_findings(findings: str) -> str: ...
def main(arguments: list[str]) -> int: ...
