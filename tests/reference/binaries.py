"""The paths of the repository and of its release build."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
RELEASE_DIRECTORY = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release"
CHECKRAIL = RELEASE_DIRECTORY / "checkrail"
