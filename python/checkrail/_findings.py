"""Findings, as values, exceptions and warnings."""

import json
import warnings
from dataclasses import dataclass, field
from typing import Literal

from . import _native

# Notes that change what a result means.
WARNING_NOTE_CODES = {"unknown-class", "detection-limit", "training-samples", "cannot-export"}


@dataclass(frozen=True)
class Finding:
    """Fields that do not apply are empty."""

    code: str
    level: Literal["note", "repaired", "skipped", "error"]
    file: str
    place: str
    message: str
    hint: str
    occurrences: list[dict[str, str]] = field(default_factory=list, hash=False)
    """The `file`, `place` and `message` of each further location, where one cause has many."""

    def __str__(self) -> str:
        location = ", ".join(filter(None, [self.file, self.place]))
        more = f"; and {len(self.occurrences)} more like it" if self.occurrences else ""
        hint = f" ({self.hint})" if self.hint else ""
        return ": ".join(filter(None, [location, self.message])) + more + hint


class CheckrailError(Exception):
    """The input cannot be used. `finding` has the location, the cause and the fix."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding


class SettingError(CheckrailError, ValueError):
    """A setting is unknown, or has an invalid value."""


class FileError(CheckrailError, OSError):
    """A file cannot be read or written."""


class CheckrailWarning(UserWarning):
    """Part of the input was repaired or skipped."""


ERROR_TYPES = {
    "bad-setting": SettingError,
    "unknown-setting": SettingError,
    "cannot-read": FileError,
    "cannot-write": FileError,
}


def create_error(finding_json: str) -> CheckrailError:
    finding = Finding(**json.loads(finding_json))
    return ERROR_TYPES.get(finding.code, CheckrailError)(finding)


def warn_about_findings(*finding_lists: str, stack_level: int = 3) -> None:
    """Warns once for each cause among the findings. Each of `finding_lists` is a JSON list of them."""
    findings = [fields for finding_list in finding_lists for fields in json.loads(finding_list)]
    for finding in (Finding(**fields) for fields in json.loads(_native.group_findings(json.dumps(findings)))):
        if finding.level != "note" or finding.code in WARNING_NOTE_CODES:
            warnings.warn(str(finding), CheckrailWarning, stacklevel=stack_level)
