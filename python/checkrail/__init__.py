"""Trains object detectors and voices on your own data, and says what is wrong with it before step 1."""

import os
import sys

from ._api import Check, Model, Speech, check, compare, convert, eval_results, load, train
from ._findings import CheckrailError, CheckrailWarning, FileError, Finding, SettingError
from ._results import Result

# NVIDIA's libraries are among this Python's packages, even where it is not the one on the PATH.
os.environ.setdefault("CHECKRAIL_PYTHON", sys.executable)

__all__ = [
    "Check",
    "CheckrailError",
    "CheckrailWarning",
    "FileError",
    "Finding",
    "Model",
    "Result",
    "SettingError",
    "Speech",
    "check",
    "compare",
    "convert",
    "eval_results",
    "load",
    "train",
]
