"""The metadata of safetensors files that checkrail wrote."""

import json
from pathlib import Path
from typing import Any

from safetensors import safe_open


def read_metadata(path: Path) -> Any:
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["checkrail"])
